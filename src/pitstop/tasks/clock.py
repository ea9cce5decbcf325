"""Limits the time of a user's coroutine, even if that blocks the event loop or ignores its cancellation.

Killing the process would also do, but would cost every other episode in it, and the model would never see that its
call of a tool took too long.
"""

import asyncio
import concurrent.futures
import contextvars
import math
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

TICKS = 10
_GRACE_S = 5.0  # for a cancelled coroutine to clean up
_RUNNING: contextvars.ContextVar["Clock | None"] = contextvars.ContextVar("clock", default=None)


class Overdue(Exception):
    """The time limit has passed."""


class Cancelled(Exception):
    """The coroutine ended in a CancelledError, though its caller was not cancelled."""


class _Interrupt(BaseException):
    """Raised inside code that blocks. It is not an Exception, so as to pass the user's handlers."""


class Clock:
    """Holds a coroutine to a time limit.

    It counts ticks of the event loop, so that a stall which something else causes costs one tick at most.
    """

    # A fork shows its parent here that it lives, since many blocking steps may pass before its loop has a turn.
    before_step: ClassVar[Callable[[], None]] = lambda: None

    def __init__(self, limit_s: float, waited_at: Callable[[], float] = lambda: -math.inf) -> None:
        """`waited_at` gives the monotonic time up to which the coroutine has waited for us in another process."""
        self._limit_s, self._waited_at = limit_s, waited_at
        self._ticks = self._pauses = 0
        self._interrupted = self.given_up = False

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        if loop.get_task_factory() is None:
            loop.set_task_factory(_watched_task)
            loop.set_default_executor(_Threads())
        context.run(_RUNNING.set, self)
        task = asyncio.Task(_Watched(coroutine, self), context=context)
        try:
            while not (task.done() or self._interrupted) and self._ticks < TICKS:
                self._ticks, began = self._ticks + 1, time.monotonic()
                await asyncio.wait([task], timeout=self._limit_s / TICKS)
                if self._pauses or self._waited_at() >= began:
                    self._ticks = 0
            if self._interrupted or not task.done():
                raise Overdue(f"did not finish within {self._limit_s:g} s")
            if task.cancelled():
                raise Cancelled("raised CancelledError")
            return task.result()
        finally:
            await self._end(task)

    def call(self, function: Callable[[], T]) -> T:
        """Holds a plain function to the limit, by an exception that it does not expect."""
        outside = _RUNNING.set(self)
        try:
            with suppress(_Interrupt), self.alarmed():
                result = function()
        finally:
            _RUNNING.reset(outside)
        if self._interrupted:
            raise Overdue(f"did not finish within {self._limit_s:g} s")
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock while the coroutine waits for us. Afterwards it has its whole limit again."""
        self._pauses += 1
        outside = _RUNNING.set(None)
        try:
            yield
        finally:
            _RUNNING.reset(outside)
            self._pauses -= 1
            self._ticks = 0

    @contextmanager
    def alarmed(self) -> Iterator[None]:
        """Interrupts code that blocks beyond the limit. That takes a signal, which only the main thread gets."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        handler = signal.signal(signal.SIGALRM, self._interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, self._limit_s, self._limit_s)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    def _interrupt(self, *_: object) -> None:
        if _RUNNING.get() is not self:
            return
        if time.monotonic() - self._waited_at() >= self._limit_s:
            self._interrupted = True
            raise _Interrupt
        Clock.before_step()

    async def _end(self, task: asyncio.Task[Any]) -> None:
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            if task.cancel():
                await asyncio.wait([task], timeout=min(self._limit_s, _GRACE_S))
        finally:
            self.given_up = task.cancel()


class _Watched(Coroutine[Any, Any, Any]):
    """Wraps a coroutine, which then takes each step under the clock's alarm, and none once that has given up."""

    def __init__(self, coroutine: Any, clock: Clock) -> None:
        self._coroutine, self._clock = coroutine, clock

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coroutine.throw, *error)

    def close(self) -> None:
        with suppress(RuntimeError):  # it has ignored this too
            self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # anyio, and so httpx, look at a task's frame

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        Clock.before_step()
        with self._clock.alarmed():
            if not self._clock.given_up:
                return resume(*arguments)
            self.close()
        raise asyncio.CancelledError


def _watched_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """Makes a task. One that the user's coroutine starts is under the same clock."""
    clock = _RUNNING.get()
    return asyncio.Task(_Watched(coroutine, clock) if clock else coroutine, loop=loop, **options)


class _Threads(concurrent.futures.ThreadPoolExecutor):
    """The user's `asyncio.to_thread` gets a daemon thread, because Python waits for a pool's threads at exit."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> concurrent.futures.Future[T]:
        if _RUNNING.get() is None:
            return super().submit(function, *arguments, **named)
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(function(*arguments, **named))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome
