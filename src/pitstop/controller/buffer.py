"""The bounded buffer between generation and training."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Generic, Self, TypeVar

from pitstop.concurrency import cancel, together
from pitstop.tasks.task import Task

T = TypeVar("T")


class Buffer(Generic[T]):
    """Holds the groups that are in flight or waiting to be trained on, in the order of their prompts.

    The bound is kept when a prompt is admitted, so nothing is ever thrown away for being stale: the batch that version
    v trains on starts only once the engines serve version v - max_staleness. At 0, generation and training take turns.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        sample: Callable[[Task, int], Coroutine[Any, Any, T | None]],
        *,
        prompts: int,
        steps: int,
        max_staleness: int,
        step: int = 0,
        taken: int = 0,
    ) -> None:
        """It goes on from where `step` steps have `taken` so many tasks. `sample` gives None to leave one out."""
        self._tasks, self._sample = itertools.islice(tasks, taken, None), sample
        self._prompts, self._steps, self._max_staleness = prompts, steps, max_staleness
        self._groups: deque[asyncio.Task[T | None]] = deque()
        self._admitted, self._replaced = taken, taken - step * prompts

    @property
    def taken(self) -> int:
        """Counts the prompts that the batches so far have used up, with those that were left out."""
        return self._admitted - len(self._groups)

    def admit(self, served: int) -> None:
        """Starts every prompt that may be sampled now that all engines serve version `served`."""
        self._start(min(served + self._max_staleness + 1, self._steps) * self._prompts + self._replaced)

    async def take(self, useless: Callable[[T], bool], resamples: int) -> list[T]:
        """Waits for the next batch. The engines unblock it.

        In up to `resamples` rounds, each useless group brings one more into the batch. The others in the queue only
        move forward by that, so the bound holds.
        """
        batch = newest = await self._next(self._prompts)
        for _ in range(resamples):
            missing = sum(map(useless, newest))
            self._replace(missing)
            newest = await self._next(missing)
            batch = batch + newest
        return batch

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._groups)

    def _start(self, until: int) -> None:
        while self._admitted < until:
            self._groups.append(asyncio.create_task(self._sample(next(self._tasks), self._admitted)))
            self._admitted += 1

    def _replace(self, count: int) -> None:
        self._replaced += count
        self._start(self._admitted + count)

    async def _next(self, count: int) -> list[T]:
        """Returns so many groups. The next prompt takes the place of each one that is left out."""
        found: list[T] = []
        while len(found) < count:
            groups = await together([self._groups.popleft() for _ in range(count - len(found))])
            found += [group for group in groups if group is not None]
            self._replace(count - len(found))
        return found
