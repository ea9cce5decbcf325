"""Notices a worker that is alive but stuck."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from pitstop import descriptors
from pitstop.errors import UnreachableError

_TICKS = 10


async def stuck(
    name: str, ping: Callable[[], Awaitable[Any]], patience_s: float, excused: Callable[[], bool] = bool
) -> NoReturn:
    """Raises when a ping fails, or goes unanswered for `patience_s`.

    Patience is counted in ticks of this loop, so that time for which the controller itself stood still is not held
    against the worker.
    """
    while True:
        answer, silent = asyncio.ensure_future(ping()), 0
        try:
            while not (await asyncio.wait([answer], timeout=patience_s / _TICKS))[0]:
                if (silent := 0 if excused() or descriptors.exhausted() else silent + 1) == _TICKS:
                    raise UnreachableError(f"{name} has not answered for {patience_s:g} s (cluster.patience_s)")
        finally:
            answer.cancel()
        answer.result()
        await asyncio.sleep(patience_s / _TICKS)


async def stalled(
    name: str, progress: Callable[[], Awaitable[object]], has_work: Callable[[], bool], timeout_s: float
) -> NoReturn:
    """Raises when a worker has had work for `timeout_s`, and `progress` has given the same answer all that time."""
    last, still = None, 0
    while still < _TICKS:
        await asyncio.sleep(timeout_s / _TICKS)
        now = await progress() if has_work() and not descriptors.exhausted() else None
        still = still + 1 if now is not None and now == last else 0
        last = now
    raise UnreachableError(f"{name} has requests, and has made no progress for {timeout_s:g} s (its timeout_s)")
