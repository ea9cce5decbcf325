"""Waits for the trainer or the engines on behalf of a run, and ends the wait when the run must end."""

import asyncio
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, NoReturn, Self, TypeVar

from pitstop.concurrency import cancel, first
from pitstop.fleet.trainer_group import TrainerGroup

T = TypeVar("T")


class Watchdog:
    """Turns a lost trainer, a lost fleet or a signal into an error of whichever verb is waiting.

    Only a lost trainer ends a call to the trainer. Cut short, such a call might have reached only some ranks, and the
    others could then save nothing. So a step that has begun to learn finishes, and the run ends at its next wait for
    the engines.
    """

    def __init__(self, trainer_group: TrainerGroup, endings: Iterable[Awaitable[NoReturn]]) -> None:
        """Each of the `endings` raises when the run must end."""
        self._trainer_group = trainer_group
        self._failure: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self._ending = asyncio.create_task(first([*endings, self._failure]))
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(self._ending, *self._tasks)

    def check(self) -> None:
        """Raises if the run must end."""
        if self._ending.done():
            self._ending.result()

    async def trainer(self, call: Coroutine[Any, Any, T]) -> T:
        """Makes a call to the trainer. It goes on even if the caller is cancelled."""
        task = asyncio.create_task(self._trainer_group.watching(call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        return await asyncio.shield(task)

    async def trainer_idle(self) -> None:
        """Waits for the calls whose callers have been cancelled."""
        await asyncio.shield(asyncio.gather(*self._tasks, return_exceptions=True))

    async def engines(self, call: Awaitable[T], grace_s: float = 0.0) -> T:
        """Awaits something that needs the engines. Once the run must end, that has only `grace_s` more."""

        async def ending() -> NoReturn:
            await asyncio.wait([self._ending])
            if grace_s:
                await asyncio.sleep(grace_s)
            self._ending.result()

        return await self._trainer_group.watching(first([call, ending()]))

    def in_background(self, call: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a call whose error ends the run."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        task = asyncio.create_task(call)
        task.add_done_callback(ended)
        return task
