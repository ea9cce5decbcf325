"""Notices a worker that is alive but stuck."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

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
                if (silent := 0 if excused() else silent + 1) == _TICKS:
                    raise UnreachableError(f"{name} has not answered for {patience_s:g} s (cluster.patience_s)")
        finally:
            answer.cancel()
        answer.result()
        await asyncio.sleep(patience_s / _TICKS)
