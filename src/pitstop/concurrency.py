"""Runs coroutines side by side so that none outlives its caller, and runs them from plain code or a notebook."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0  # before a retry
RunSync = Callable[[Coroutine], Any]  # runs a coroutine to its end, from plain code


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancels the tasks, and returns once they have ended, however they do."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all at once. The first error cancels the rest and is raised as it is."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def first(calls: Iterable[Awaitable[T]]) -> T:
    """Returns or raises as the first call to end does, or the earliest listed among several. Cancels the rest."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def retried(call: Callable[[], Awaitable[T]], errors: type[E], retries: int, report: Callable[[E], None]) -> T:
    """Calls again after each of those errors, up to `retries` times, with a pause that doubles. It reports each."""
    pause_s = FIRST_PAUSE_S
    while True:
        try:
            return await call()
        except errors as error:
            report(error)
            if not retries:
                raise
        await asyncio.sleep(pause_s)
        retries, pause_s = retries - 1, min(2 * pause_s, _LONGEST_PAUSE_S)


def event_loop() -> AbstractContextManager[RunSync]:
    """Gives a function that runs coroutines on one event loop.

    Where this thread already runs a loop, as in a notebook, the new one gets a thread of its own.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _here()
    return event_loop_on_a_thread()


@contextmanager
def _here() -> Iterator[RunSync]:
    with asyncio.Runner() as runner:
        yield runner.run


@contextmanager
def event_loop_on_a_thread() -> Iterator[RunSync]:
    """Gives a function that runs coroutines on another thread's event loop, whatever this one is running."""
    runner, interrupted = asyncio.Runner(), asyncio.Event()

    def run(coroutine: Coroutine) -> Any:
        outcome = thread.submit(runner.run, first([coroutine, interrupted.wait()]))
        try:
            return outcome.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(interrupted.set)
            wait([outcome])  # for the workers to be stopped
            loop.call_soon_threadsafe(interrupted.clear)  # before the next call's first step
            raise

    with ThreadPoolExecutor(1) as thread:
        loop = thread.submit(runner.get_loop).result()
        try:
            yield run
        finally:
            thread.submit(runner.close).result()
