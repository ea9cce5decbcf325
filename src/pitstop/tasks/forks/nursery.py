"""Forks processes on request, and ends each with all that it has started."""

import asyncio
import atexit
import ctypes
import functools
import gc
import io
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from inspect import isawaitable
from pathlib import Path
from typing import Any

import psutil

from pitstop import descriptors
from pitstop.errors import PitstopError
from pitstop.tasks.clock import TICKS, Clock, Overdue
from pitstop.tasks.forks.imports import PinnedImports
from pitstop.tasks.forks.link import BEAT_S, Died, Link, Method, framed, hang_up

UNLIMITED_S = math.inf  # as `busy_s`, for an import, which may download a model
_JOB_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_POLL_MS = 100
_GRACE_S = 5.0  # for a fork to finish its cancelled calls and its exit handlers


class Fork(Link):
    """Is the link to a process that a nursery has forked. Ending the link kills the process."""

    pid = 0

    async def call(self, method: Method, *arguments: Any, patience_s: float, busy_s: float = 0) -> Any:
        """Returns the answer. Raises Died, or Overdue once it has killed a process that was silent for `patience_s`.

        A process is silent during a plain call. During async ones it is silent only while something blocks its event
        loop, which has `busy_s` more unless the process is suspended. Silence is counted in ticks of this loop, so
        that a stall of the caller is not held against it.
        """
        answer, reads, silent = self.request(method, *arguments), self.reads, 0
        try:
            while not (await asyncio.wait([answer], timeout=patience_s / TICKS))[0]:
                silent, reads = silent + 1 if reads == self.reads else 0, self.reads
                limit_s = patience_s if _state(Path(f"/proc/{self.pid}")) == "T" else patience_s + busy_s
                if silent >= TICKS * (limit_s / patience_s):
                    self.end(Overdue(f"has not answered for {limit_s:g} s"))
            return answer.result()
        finally:
            answer.cancel()

    def kill(self) -> None:
        self.end(Died("was ended"))


class Nursery:
    """Is a fork of this process, which does nothing but fork further ones. In each, `served(link)` answers the calls.

    Make it before this process has a run's lock, sockets and threads; its forks then never have them. They ignore the
    signals that end a job, so that the controller can save first. They end when this object or its process does.
    """

    def __init__(
        self, served: Callable[[Link], object], imports: PinnedImports | None = None, daemons: bool = True
    ) -> None:
        """Without `daemons`, a process that has left its parent and its group still ends with its fork."""
        self._control, theirs = socket.socketpair()
        self._unborn = 0  # forks that have been asked for, and have not yet answered
        parent = os.getpid()
        with theirs:
            self._pid = _fork(lambda: _nurse(theirs, served, parent, imports, daemons), closing=[self._control])
        self.close = weakref.finalize(self, _close, parent, self._pid, self._control)

    async def fork(self, name: str, served: object = None) -> Fork:
        """Starts a process, which `ps` and `top` show as `name`. `served` answers the calls that it makes."""
        self._unborn += 1
        try:
            fork = await descriptors.retry_if_exhausted(self._new_link)
            fork.served = served
            try:
                fork.pid = await fork.request(_take_name, name)
            except BaseException:
                fork.kill()
                raise
            return fork
        finally:
            self._unborn -= 1

    def running(self) -> int:
        """Counts the threads that use or wait for a core, in all forks and in the processes that they have started."""
        return self._unborn + sum(_state(thread) == "R" for _, thread in _threads_below(self._pid))

    async def _new_link(self) -> Fork:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"+"], [theirs.fileno()])
            except OSError:
                ours.close()
                raise PitstopError(
                    "the process that starts rollout workers, rewards or tools is gone; is memory short?"
                ) from None
        return Fork(ours)


def awaited(result: Any) -> Any:
    """Returns the outcome of what a plain function returned in a fork, which may be a coroutine."""
    return _loop(os.getpid()).run_until_complete(result) if isawaitable(result) else result


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Returns that process's own loop. An inherited one shares its selector with the parent's."""
    return asyncio.new_event_loop()


def _close(parent: int, nursery: int, control: socket.socket) -> None:
    if os.getpid() == parent:
        hang_up(control)
        with suppress(ChildProcessError):
            os.waitpid(nursery, 0)


def _fork(life: Callable[[], None], closing: Iterable[socket.socket]) -> int:
    _flush([sys.stdout, sys.stderr])
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for end in closing:
            end.close()
        life()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _nurse(
    control: socket.socket, served: Callable[[Link], object], parent: int, imports: PinnedImports | None, daemons: bool
) -> None:
    """Forks a process for each socket that arrives, and buries it when it ends or that socket is hung up."""
    _disinherit()
    if imports:
        imports.install()
    if not daemons:
        _adopt_orphans()
    ends: dict[int, socket.socket] = {}
    try:
        while os.getppid() == parent:
            events = select.poll()
            events.register(control, select.POLLIN)
            for end in ends.values():
                events.register(end, select.POLLHUP)
            ready = dict(events.poll(_POLL_MS))
            for pid in [pid for pid, end in ends.items() if end.fileno() in ready or _has_ended(pid)]:
                _bury(pid, ends.pop(pid))  # first, so that its successor has its memory
                if not daemons:
                    _bury_orphans(spared=ends)
            if control.fileno() in ready:
                if not (handed := socket.recv_fds(control, 1, 1)[1]):
                    break
                end = socket.socket(fileno=handed[0])
                end.set_inheritable(False)
                ends[_fork(functools.partial(_serve, end, served, daemons), closing=[control, *ends.values()])] = end
    finally:
        for end in ends.values():
            end.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _GRACE_S
        while not all(map(_has_ended, ends)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for pid, end in ends.items():
            _bury(pid, end)
        if not daemons:
            _bury_orphans(spared=())


def _disinherit() -> None:
    """Gives up what a fork must not share with its parent."""
    gc.freeze()  # what was inherited is neither copied by a collection nor flushed a second time
    atexit._clear()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number in _JOB_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        elif callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    # Forks that shared a closure's open connection would read each other's replies. Its client now connects again.
    with socket.socketpair()[0] as hung_up:
        for connection in psutil.Process().net_connections("tcp"):
            if connection.fd > 2:
                os.dup2(hung_up.fileno(), connection.fd, inheritable=False)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and its next use would hang
    descriptors.raise_limit()
    _take_name("pitstop-nursery")


def _has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _bury(pid: int, end: socket.socket) -> None:
    leaders = {pid, *(process for process, _ in _threads_below(pid))}  # some may lead groups of their own
    os.kill(pid, signal.SIGKILL)  # it may not lead a group yet
    for leader in leaders:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    with end, suppress(OSError):
        end.send(framed("end", 0, how), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _adopt_orphans() -> None:
    """Makes this process the parent of each descendant whose own parent ends, unless a nearer one adopts it."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _bury_orphans(spared: Iterable[int]) -> None:
    """Kills the children of this process, and then theirs, which it adopts."""
    children, seen = Path(f"/proc/self/task/{os.getpid()}/children"), set(spared)
    while orphans := set(map(int, children.read_bytes().split())) - seen:
        seen |= orphans
        for pid in orphans:
            with suppress(PermissionError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _threads_below(pid: int) -> Iterator[tuple[int, Path]]:
    """Yields each thread of a process's descendants, with its process. psutil would read all of /proc for that."""
    for thread in _threads_of(pid):
        with suppress(OSError):
            for child in map(int, (thread / "children").read_bytes().split()):
                yield from ((child, each) for each in _threads_of(child))
                yield from _threads_below(child)


def _threads_of(pid: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def _state(thread: Path) -> str:
    """Returns the letter that `ps` shows, or nothing if the thread has ended."""
    try:
        return (thread / "stat").read_bytes().rpartition(b") ")[2][:1].decode()
    except OSError:
        return ""


def _serve(end: socket.socket, served: Callable[[Link], object], daemons: bool) -> None:
    """Answers calls until the link ends. Plain functions run outside the event loop, so that they may start one."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if not daemons:
        _adopt_orphans()  # so that the nursery gets them only when this fork ends
    # Programs and forks that the user's code starts would inherit SIG_IGN, and `terminate()` must still end them.
    _handle_job_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: _handle_job_signals(signal.SIG_DFL))
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or every fork would draw the same numbers
    loop, link = _loop(os.getpid()), Link(end)
    asyncio.set_event_loop(loop)
    link.served, Clock.before_step = served(link), link.beat
    link.listen(loop)
    beating = loop.create_task(_keep_beating(link))
    while waiting := loop.run_until_complete(link.plain_calls.get()):
        number, call = waiting
        try:
            result = call()
            _flush([sys.stdout, sys.stderr])
            link.answer(number, result)
        except Exception as error:
            link.answer(number, error=error)
    beating.cancel()
    loop.run_until_complete(asyncio.wait([beating, *link.answering.values()]))
    # A fork must not run the interpreter's exit, which is what would write out a log that the user keeps open.
    atexit._run_exitfuncs()
    _flush([sys.stdout, sys.stderr])
    _flush(each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter))


async def _keep_beating(link: Link) -> None:
    while True:
        await asyncio.sleep(BEAT_S)
        link.beat()
        _flush([sys.stdout, sys.stderr])


def _handle_job_signals(handler: Any) -> None:
    for number in _JOB_SIGNALS:
        signal.signal(number, handler)


def _take_name(name: str) -> int:
    """Names this process, and returns its id."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())
    return os.getpid()


def _flush(files: Iterable[Any]) -> None:
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()
