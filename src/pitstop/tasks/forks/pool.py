"""Decides how many forks share some work: one for all its async calls, or one for each call while cores are free."""

import asyncio
import functools
import gc
import logging
import math
import os
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import psutil

from pitstop.tasks.forks.link import Method
from pitstop.tasks.forks.nursery import Fork, Nursery

Load = Callable[[Fork], Awaitable[Any]]  # makes a new process ready, as by importing a file
_PAUSES_S = 0.01, 0.1  # between two looks at the cores: after a change, and at most
_FAILED_STARTS = 3  # in a row, after which a pool keeps to the processes that it has
_LARGE_BYTES = 1 << 28
log = logging.getLogger("pitstop")


class ForkPool:
    """Runs up to `size` calls at once, each alone in a process. The wait for one is not part of a call's time.

    One more call runs only while a core is free, so calls that wait run side by side, and calls that compute do not
    slow each other into their time limits. One more process starts only if that is quicker than waiting for the others.
    """

    def __init__(self, nursery: Nursery, name: str, size: int, load: Load | None = None, served: object = None) -> None:
        """`served` answers the calls that a process makes."""
        self.size = size
        self._nursery, self._name, self._load, self._served = nursery, name, load, served
        self._idle: list[Fork] = []
        self._busy: dict[Fork, float] = {}  # with when its call began
        self._starting: set[asyncio.Task[Fork]] = set()
        self._waiting: deque[asyncio.Future[Fork]] = deque()
        self._dispatcher: asyncio.Task[None] | None = None
        self._start_s, self._call_s = math.inf, 0.0  # as they last took
        self._crowded, self._failed_starts = False, 0

    async def call(self, method: Method, *arguments: Any, patience_s: float, busy_s: float = 0) -> Any:
        """Returns or raises as `Fork.call` does. A caller that leaves does not cost the process what it has loaded."""
        fork = await self._take()
        call = asyncio.create_task(fork.call(method, *arguments, patience_s=patience_s, busy_s=busy_s))
        call.add_done_callback(functools.partial(self._finished, fork))
        return await asyncio.shield(call)

    @asynccontextmanager
    async def lent(self) -> AsyncIterator[Fork]:
        """Gives a process for async calls, which end when they are cancelled."""
        fork = await self._take()
        try:
            yield fork
        finally:
            self._release(fork)

    async def detach(self) -> Fork:
        """Takes a process out of the pool for good."""
        fork = await self._take()
        del self._busy[fork]
        return fork

    def close(self) -> None:
        """Kills the processes that are at work. Idle ones end with their nursery, which lets them clean up."""
        for task in filter(None, [self._dispatcher, *self._starting]):
            task.cancel()
        for fork in self._busy:
            fork.kill()

    async def _take(self) -> Fork:
        turn: asyncio.Future[Fork] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        if not self._busy:
            self._hand_over()
        dispatcher = self._dispatcher
        if not turn.done() and (not dispatcher or dispatcher.done() or dispatcher.get_loop() is not turn.get_loop()):
            self._dispatcher = asyncio.create_task(self._dispatch())
        try:
            return await turn
        except asyncio.CancelledError:
            if not (turn.cancelled() or turn.exception()):
                self._release(turn.result())
            raise

    def _hand_over(self) -> bool:
        """Gives an idle process to the first caller that waits, and says whether there were both."""
        self._idle = [fork for fork in self._idle if not fork.ended]
        if not (self._idle and self._anyone_waits()):
            return False
        fork = self._idle.pop()
        self._busy[fork] = time.monotonic()
        self._waiting.popleft().set_result(fork)
        return True

    def _anyone_waits(self) -> bool:
        while self._waiting and self._waiting[0].done():
            self._waiting.popleft()
        return bool(self._waiting)

    def _finished(self, fork: Fork, call: asyncio.Task[Any]) -> None:
        self._call_s = time.monotonic() - self._busy[fork]
        if call.cancelled():  # as when the event loop closes; the process is still at work
            fork.kill()
        else:
            call.exception()  # marks it as seen
        self._release(fork)

    def _release(self, fork: Fork) -> None:
        self._busy.pop(fork, None)
        self._idle.append(fork)
        if not (self._crowded and self._busy):
            self._hand_over()

    async def _dispatch(self) -> None:
        """Sets more calls going while any wait. A call that ends hands its process on without this."""
        pause_s = 0.0
        while self._anyone_waits():
            free = len(os.sched_getaffinity(0)) - self._nursery.running()
            self._crowded, before = free < 0, len(self._busy) + len(self._starting)
            # A free core shows that the calls in flight mostly wait, so their number may double.
            for _ in range(max(free, len(self._busy) // 2) if free > 0 else int(not self._busy)):
                self._hand_over()
            for _ in range(max(free, 1)):
                if self._needs_another(free):
                    start = asyncio.create_task(started(self._nursery, self._name, self._load, self._served))
                    start.add_done_callback(functools.partial(self._started, time.monotonic()))
                    self._starting.add(start)
            changed = len(self._busy) + len(self._starting) > before
            pause_s = _PAUSES_S[0] if changed else min(pause_s + _PAUSES_S[0], _PAUSES_S[1])
            await asyncio.sleep(pause_s)
        self._crowded = False

    def _needs_another(self, free_cores: int) -> bool:
        count = len(self._busy) + len(self._starting)
        if self._idle or count >= self.size or len(self._waiting) <= len(self._starting):
            return False
        if not count:
            return True
        call_s = max([self._call_s, *(time.monotonic() - began for began in self._busy.values())])
        return free_cores > 0 and call_s * max(1, len(self._waiting) / count) > self._start_s

    def _started(self, began: float, start: asyncio.Task[Fork]) -> None:
        self._starting.remove(start)
        if start.cancelled():
            return
        if not (error := start.exception()):
            self._start_s, self._failed_starts = time.monotonic() - began, 0
            self._release(start.result())
            return
        self._failed_starts += 1
        others = len(self._idle) + len(self._busy) + len(self._starting)
        if not others:
            while self._anyone_waits():
                self._waiting.popleft().set_exception(error)
        elif self._failed_starts >= _FAILED_STARTS:  # as when importing a file takes a port
            self.size = others
            log.warning("warning: %s goes on with %d of its processes, as more fail: %s", self._name, others, error)


class SharedFork:
    """Holds one process that answers many async calls at once, and starts another when that one has ended."""

    def __init__(self, start: Callable[[], Awaitable[Fork]]) -> None:
        self._start = start
        self._starting: asyncio.Future[Fork] | None = None
        self._fork: Fork | None = None

    async def get(self) -> Fork:
        """Returns the process. All who wait for a start get its error if it fails, and the next caller tries again."""
        if self._fork and not self._fork.ended:
            return self._fork
        if not self._starting:
            self._starting = asyncio.ensure_future(self._start())
            self._starting.add_done_callback(self._started)
        return await asyncio.shield(self._starting)

    def close(self) -> None:
        if self._starting:
            self._starting.cancel()

    def _started(self, starting: asyncio.Future[Fork]) -> None:
        self._starting = None
        if not (starting.cancelled() or starting.exception()):
            self._fork = starting.result()


async def started(nursery: Nursery, name: str, load: Load | None, served: object = None) -> Fork:
    """Returns a new process once `load` has made it ready. One for which that fails is ended."""
    fork = await nursery.fork(name, served)
    try:
        if load:
            await load(fork)
    except BaseException:
        fork.kill()
        raise
    return fork


def loaded_model() -> str:
    """Says what this fork has done that makes a second copy of it costly, such as "starts CUDA", or else nothing."""
    grown = psutil.Process().memory_info().rss - psutil.Process(os.getppid()).memory_info().rss
    if torch := sys.modules.get("torch"):
        if torch.cuda.is_initialized():
            return "starts CUDA"
        if any(issubclass(type(each), torch.nn.Parameter) for each in gc.get_objects()):  # inherited ones are frozen
            return "loads a model"
    return f"loads {grown / 1e9:.1f} GB" if grown > _LARGE_BYTES else ""
