"""Where one group's requests go."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from pitstop.errors import UnreachableError, WorkerError
from pitstop.loop.fleet import GRACE_S, Fleet
from pitstop.loop.replica import Replica
from pitstop.protocols import Engine

T = TypeVar("T")
_REFUSALS = 3  # of one request, by replicas that stay alive, after which the request is at fault


class Route:
    """It stays on the replica that was least busy, where its prefixes are cached, for as long as that one serves."""

    def __init__(self, fleet: Fleet, samples: int) -> None:
        self._fleet, self._samples = fleet, samples
        self._replica: Replica | None = None

    @property
    def name(self) -> str:
        """Of the replica that answered last."""
        return self._replica.name if self._replica else ""

    async def __aenter__(self) -> Self:
        await self._fleet.room.acquire()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._move(None)
        self._fleet.room.release()

    async def ask(self, request: Callable[[Engine], Awaitable[T]]) -> T:
        """A request whose replica is lost starts again on another. While there is none, it waits."""
        refusals = itertools.count(1)
        while True:
            await self._fleet.until(lambda: self._fleet.replicas)
            replica = self._replica
            if replica is None or replica not in self._fleet.replicas:
                self._move(replica := min(self._fleet.replicas, key=lambda replica: replica.load))
            try:
                return await self._fleet.call(replica, request(replica.engine))
            except UnreachableError:
                pass
            except WorkerError:
                await asyncio.sleep(GRACE_S)
                if replica in self._fleet.replicas and next(refusals) == _REFUSALS:
                    raise

    def _move(self, replica: Replica | None) -> None:
        for each, change in ((self._replica, -self._samples), (replica, self._samples)):
            if each:
                each.load += change
        self._replica = replica
