"""Runs plain functions in other processes, since only a process can be stopped whatever it is doing.

They are forks, so that a closure needs no pickling. Only the first, the nursery, is a fork of the controller, made
before that has a run's sockets, locks and threads. It forks a process for each socket it is handed, and kills that
process, with all it has started, when the controller's end closes.
"""

import asyncio
import ctypes
import functools
import gc
import inspect
import io
import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pitstop.errors import PitstopError
from pitstop.tasks.clock import Clock

_LENGTH = struct.Struct("Q")
_PR_SET_PDEATHSIG = 1
_POLL_MS = 100
_GRACE_S = 1.0


class Died(Exception):
    """The process ended in the middle of a call."""


class Forks:
    """Up to `size` processes, each with one call at a time. They end when this object or its process does."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self._room, self._idle = asyncio.Semaphore(size), list[socket.socket]()
        self._nursery, theirs = socket.socketpair()
        controller = os.getpid()
        with theirs:
            nursery = _fork(lambda: _nurse(theirs, function, controller), closing=[self._nursery])
        weakref.finalize(self, _end, controller, nursery, self._nursery, self._idle)

    async def call(self, limit_s: float | None, *arguments: Any) -> Any:
        """Raises Overdue, Died, or the function's PitstopError. The wait for a free process is not counted."""
        request = _framed(arguments)
        await self._room.acquire()
        exchange = asyncio.create_task(self._exchange(request, limit_s))
        exchange.add_done_callback(self._release)
        return await asyncio.shield(exchange)  # a caller that leaves does not cost the process what it has loaded

    def _release(self, exchange: asyncio.Task[Any]) -> None:
        self._room.release()
        if not exchange.cancelled():
            exchange.exception()  # marks it as seen

    async def _exchange(self, request: bytes, limit_s: float | None) -> Any:
        link = self._idle.pop() if self._idle else self._new_link()
        try:
            answer = await (Clock(limit_s).run(_ask(link, request)) if limit_s else _ask(link, request))
        except BaseException:
            _hang_up(link)
            raise
        self._idle.append(link)
        if isinstance(answer, PitstopError):
            raise answer
        return answer

    def _new_link(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # the link then ends at once, which says as much
            socket.send_fds(self._nursery, [b"+"], [theirs.fileno()])
        ours.setblocking(False)
        return ours


def awaited(result: Any) -> Any:
    """In a fork, the outcome of what a plain function returned, which may be a coroutine."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


async def _ask(link: socket.socket, request: bytes) -> Any:
    loop, received = asyncio.get_running_loop(), bytearray()
    with suppress(ConnectionError):
        await loop.sock_sendall(link, request)
    with suppress(ConnectionError):
        while part := await loop.sock_recv(link, 1 << 20):
            received += part
            if len(received) >= _LENGTH.size and len(received) >= _LENGTH.size + _LENGTH.unpack_from(received)[0]:
                if isinstance(answer := pickle.loads(received[_LENGTH.size :]), Died):
                    raise answer
                return answer
    raise PitstopError("the process that runs rewards or tools could not be started, or is gone; is memory short?")


def _framed(message: Any) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


def _end(controller: int, nursery: int, control: socket.socket, idle: list[socket.socket]) -> None:
    if os.getpid() == controller:
        _hang_up(control)
        with suppress(ChildProcessError):
            os.waitpid(nursery, 0)
        for link in idle:
            link.close()


def _hang_up(link: socket.socket) -> None:
    with link, suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)  # a later fork has a copy, so closing alone would not be noticed


def _fork(life: Callable[[], None], closing: Iterable[socket.socket]) -> int:
    _flush([sys.stdout, sys.stderr])
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        for link in closing:
            link.close()
        life()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _nurse(control: socket.socket, function: Callable[..., Any], controller: int) -> None:
    gc.freeze()  # what was inherited is neither copied by a collection nor flushed a second time
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and its next use would hang
    links: dict[int, socket.socket] = {}
    try:
        while os.getppid() == controller:
            events = select.poll()
            events.register(control, select.POLLIN)
            for link in links.values():
                events.register(link, select.POLLHUP)
            ready = dict(events.poll(_POLL_MS))
            if control.fileno() in ready:
                if not (handed := socket.recv_fds(control, 1, 1)[1]):
                    break
                link = socket.socket(fileno=handed[0])
                link.set_inheritable(False)
                links[_fork(functools.partial(_serve, link, function), closing=[control, *links.values()])] = link
            for pid in [pid for pid, link in links.items() if link.fileno() in ready or _has_ended(pid)]:
                _bury(pid, links.pop(pid))
    finally:
        for link in links.values():
            link.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _GRACE_S
        while not all(map(_has_ended, links)) and time.monotonic() < deadline:
            time.sleep(0.005)
        for pid, link in links.items():
            _bury(pid, link)


def _has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _bury(pid: int, link: socket.socket) -> None:
    os.kill(pid, signal.SIGKILL)  # it may not lead a group yet
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
    with link, suppress(OSError):
        link.send(_framed(Died(f"its process {how}")), socket.MSG_DONTWAIT)


def _serve(link: socket.socket, function: Callable[..., Any]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    asyncio.set_event_loop(_loop())  # the inherited one shares its selector with the controller's
    with link.makefile("rb") as requests, suppress(ConnectionError):
        while requests.read(_LENGTH.size):
            try:
                answer = function(*pickle.load(requests))
            except PitstopError as error:
                answer = error
            _flush([sys.stdout, sys.stderr])
            link.sendall(_framed(answer))
    # A fork must not run the interpreter's exit, which is what would write out a log that the user keeps open.
    _flush(each for each in gc.get_objects() if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter))


def _flush(files: Iterable[Any]) -> None:
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()
