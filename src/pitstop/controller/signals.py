"""Turns Ctrl-C, SIGHUP and SIGTERM into a request to stop, so that a run can save before it ends."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, ClassVar, NoReturn, Self, cast

from pitstop.concurrency import cancel
from pitstop.errors import PitstopError, TerminatedError

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_POLL_S = 0.02
_ECHO_S = 0.1  # a wrapper such as `timeout` passes on a Ctrl-C that this process also got from the terminal
_BLOCKED_S = 1.0


class StopSignals:
    """Handles the signals while it is entered, and on leaving raises for the first that came.

    Enter it on the main thread. The event loop, which may be on another as in a notebook, polls it. Runs that share a
    process all get each signal, and may end in any order.
    """

    _entered: ClassVar[list["StopSignals"]] = []
    _displaced: ClassVar[dict[signal.Signals, Any]] = {}  # the handlers from before the first was entered

    def __init__(self, say: Callable[[str], None]) -> None:
        self.received: signal.Signals | None = None
        self._say, self._pid = say, os.getpid()
        self._interrupted_at: float | None = None
        self.forced, self._polled_at = False, time.monotonic()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._entered.append(self)
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # `nohup` still works
                    self._displaced.setdefault(number, signal.signal(number, self._handle))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self in self._entered:
            self._entered.remove(self)
            if not self._entered:
                self._restore()
        if not self.received or (error and not (self.forced or isinstance(error, PitstopError))):
            return
        if isinstance(error, PitstopError) and not isinstance(error, TerminatedError):
            self._say(str(error))  # often of a worker that got the same signal
        if self.received == signal.SIGINT or self.forced:
            raise KeyboardInterrupt from None
        raise TerminatedError(self.received) from None

    async def stop(self) -> NoReturn:
        """Raises TerminatedError once a signal has come."""
        while not self.received:
            await asyncio.sleep(_POLL_S)
        raise TerminatedError(self.received)

    @asynccontextmanager
    async def cancelling_if_forced(self) -> AsyncIterator[None]:
        """Cancels the task that enters it at a second Ctrl-C."""

        async def watch(task: asyncio.Task[Any]) -> None:
            while not self.forced:
                self._polled_at = time.monotonic()
                await asyncio.sleep(_POLL_S)
            task.cancel()

        watching = asyncio.create_task(watch(cast(asyncio.Task[Any], asyncio.current_task())))
        try:
            yield
        finally:
            await cancel(watching)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # this is a fork that the user's code made
            self._restore()
            signal.raise_signal(number)
            return
        for each in self._entered:
            each._receive(number)

    def _receive(self, number: int) -> None:
        self.received, now = self.received or signal.Signals(number), time.monotonic()
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = now
        elif now - self._interrupted_at > _ECHO_S:
            self.forced = True
            if now - self._polled_at > _BLOCKED_S:  # the event loop would not notice
                raise KeyboardInterrupt

    def _restore(self) -> None:
        while self._displaced:
            signal.signal(*self._displaced.popitem())


@contextmanager
def exiting_if_terminated() -> Iterator[None]:
    """Turns SIGHUP and SIGTERM into SystemExit on the main thread, so that a command with nothing to save tidies up."""
    pid = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() == pid:
            raise SystemExit(128 + number)
        signal.signal(number, signal.SIG_DFL)  # a fork must not tidy up for its parent
        signal.raise_signal(number)

    numbers = [number for number in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
