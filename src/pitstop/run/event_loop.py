"""One event loop for a whole run, also for a caller such as a notebook, whose own loop is running."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pitstop.rpc import first

Run = Callable[[Coroutine], Any]


def event_loop() -> AbstractContextManager[Run]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _here()
    return _on_a_thread()


@contextmanager
def _here() -> Iterator[Run]:
    with asyncio.Runner() as runner:
        yield runner.run


@contextmanager
def _on_a_thread() -> Iterator[Run]:
    runner, interrupted = asyncio.Runner(), asyncio.Event()

    def run(coroutine: Coroutine) -> Any:
        outcome = thread.submit(runner.run, first([coroutine, interrupted.wait()]))
        try:
            return outcome.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(interrupted.set)
            wait([outcome])  # for the workers to be stopped
            raise

    with ThreadPoolExecutor(1) as thread:
        loop = thread.submit(runner.get_loop).result()
        try:
            yield run
        finally:
            thread.submit(runner.close).result()
