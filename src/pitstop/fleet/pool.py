"""Tracks which replicas are in service, and which version of the weights they serve."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, closing
from typing import Any, NoReturn, TypeVar

from pitstop import descriptors
from pitstop.concurrency import first, together
from pitstop.errors import UnreachableError, WorkerError
from pitstop.fleet.replica import RefitStats, Replica
from pitstop.fleet.service_period import ServicePeriod
from pitstop.refit import RefitError

T = TypeVar("T")
FAULTS = (WorkerError, RefitError)
GRACE_S = 1  # for a death to be noticed, which explains a failure better than the call that met it
# A fleet's requests take a quarter of the descriptors. The rest are for a teacher's, health checks, refits and tools.
_DESCRIPTORS_PER_REQUEST = 4


class Fleet:
    """Holds the replicas in service, refits them, and drops any that fails. HealthMonitor brings those back.

    Replicas join only between a refit and the next `hold`, while the version on offer cannot change.
    """

    def __init__(self, replicas: Sequence[Replica] = (), has_weights: bool = False) -> None:
        """Replicas that have their weights, as a teacher's do, serve without a refit."""
        self._periods = {replica: _period_among(len(replicas)) for replica in replicas}
        self.has_weights, self._size = has_weights, len(replicas)
        self.admission = asyncio.Lock()  # new routes queue here for room on a replica
        self._address: str | None = None
        self._version: int | None = None  # on offer to those who join
        self.dtypes = {replica.info.dtype for replica in replicas}  # of every replica that has served
        self._joining = 0
        self._starting: set[object] = set()  # colocated replicas that have taken their memory, and have yet to join
        self._refusals: list[RefitError] = []  # failed attempts to join an empty fleet, since the last that succeeded
        self._released = False
        self._suspects = 0  # requests that have, or wait for, a replica to themselves
        self._reserved: Replica | None = None  # the replica that is kept free for those requests
        self._isolation = asyncio.Lock()
        self._change = asyncio.Event()

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replica, period in self._periods.items() if not period.error]

    def open_replicas(self) -> list[Replica]:
        """Returns those in service that take new requests."""
        reserved = self._reserve()
        return [replica for replica in self.replicas if replica is not reserved]

    @asynccontextmanager
    async def isolated(self) -> AsyncIterator[Replica]:
        """Gives one caller at a time a replica that has no other request. It waits for those in flight there to end."""
        self._suspects += 1
        try:
            async with self._isolation:
                while not (replica := self._reserve()) or self._periods[replica].requests:
                    await (self._periods[replica].idle.wait() if replica else self._change.wait())
                yield replica
        finally:
            self._suspects -= 1
            if not self._suspects:
                self._reserved = None
                self.changed()

    def _reserve(self) -> Replica | None:
        if self._suspects and self._reserved not in self.replicas:
            self._reserved = min(self.replicas, key=lambda replica: self._periods[replica].requests, default=None)
        return self._reserved

    async def until(self, condition: Callable[[], Any]) -> None:
        """Waits until the condition holds. It is tested again at each change of the fleet."""
        while not condition():
            await self._change.wait()

    def changed(self) -> None:
        """Wakes all who wait in `until`."""
        self._change.set()
        self._change = asyncio.Event()

    async def attach(self, address: str) -> None:
        self._address = address
        await self._each(lambda replica: replica.attach(address))

    async def detach(self, release: bool) -> None:
        """Says that the trainer has gone. With `release`, it makes room for the next."""
        self._address = None
        await self.hold()
        self._refusals = []
        self.changed()
        if release:
            await self.release()

    async def hold(self) -> None:
        """Waits for the replicas that are joining, and lets no more join. Call it before the weights change."""
        self._version = None
        await self.until(lambda: not self._joining)

    async def take_gpus(self, starter: object) -> None:
        """Waits for the engines' turn on the GPUs that they share with the trainer, and prolongs it until `started`."""
        await self.until(lambda: self._version is not None)
        self._starting.add(starter)

    def started(self, starter: object) -> None:
        """Says that the replica has joined, and so releases its memory with the others, or that it has ended."""
        self._starting.discard(starter)
        self.changed()

    async def await_starters(self) -> None:
        """Waits for the replicas that are starting, unless they must wait for a version to join with."""
        await self.until(lambda: not self._starting or self._version is None)

    async def release(self) -> None:
        self._released = True
        await self._each(Replica.release)

    def stepped(self) -> None:
        """Counts a training step for each replica in service."""
        for replica in self.replicas:
            self._periods[replica].steps += 1
        self.changed()

    async def refit(self, version: int) -> RefitStats:
        """Returns once every replica serves `version` or has been dropped. If all have, it waits for one to join."""
        await self._each(lambda replica: replica.refit(version))
        self._version, self._released = version, False
        self.changed()
        await self.until(lambda: self.replicas)
        return RefitStats.of_all([replica.latest for replica in self.replicas if replica.latest])

    async def join(self, replica: Replica) -> None:
        """Returns once the replica is in service."""
        while not self.has_weights:
            await self.until(lambda: self._version is not None)
            address = self._address
            try:
                return await self._bring_up_to_date(replica)
            except FAULTS as error:
                if isinstance(error, RefitError) and not self.replicas:
                    self._refusals.append(error)
                    self.changed()
                if self._refits_are_failing():
                    await self.until(lambda: not self._refits_are_failing())
                await asyncio.sleep(GRACE_S)
                if self._address == address:  # or else it was the trainer that failed
                    raise
        return self._add(replica)

    async def refit_failure(self) -> NoReturn:
        """Raises when no replica serves and a second attempt to refit one has failed, which points at the trainer."""
        await self.until(self._refits_are_failing)
        raise UnreachableError(f"no replica can take the trainer's weights: {self._refusals[-1]}")

    def drop(self, replica: Replica, error: Exception) -> None:
        """Takes a replica out of service. Calls that it has not answered fail with `error`."""
        if replica in self.replicas:
            self._periods[replica].end(error)

    def forget(self, replica: Replica, error: Exception) -> None:
        """Drops a replica and removes it, so that it may join again. `error` replaces any earlier cause."""
        self.drop(replica, error)
        if period := self._periods.pop(replica, None):
            period.error = error
            self.changed()

    def knows(self, replica: Replica) -> bool:
        """Says whether the replica is in service, or has been dropped and not yet forgotten."""
        return replica in self._periods

    def period_of(self, replica: Replica) -> ServicePeriod:
        """Returns the replica's service period, or one that has ended if the fleet does not know it."""
        if not (period := self._periods.get(replica)):
            period = ServicePeriod()
            period.end(WorkerError("it has left"))
        return period

    def waits_for(self, replica: Replica) -> bool:
        """Says whether the replica has requests, and this run has not paused it."""
        return bool(self.period_of(replica).requests) and not (self._released or replica.blocked)

    async def dropped(self, replica: Replica) -> Exception:
        """Waits until the replica is dropped, and returns the cause."""
        period = self.period_of(replica)
        await period.ended.wait()
        assert period.error
        return period.error

    async def call(self, replica: Replica, request: Coroutine[Any, Any, T]) -> T:
        """Sends a request to generate or score. It has no deadline: the monitor watches the replica's progress."""
        period = self.period_of(replica)

        async def in_turn() -> T:
            async with period.connections:
                return await request

        with period.counting_a_request(), closing(request):  # it is closed in case it never gets its turn
            return await self._unless_dropped(replica, in_turn())

    async def _unless_dropped(self, replica: Replica, call: Awaitable[T]) -> T:
        """Ends early if the replica is dropped, and drops one that cannot be reached."""

        async def interruption() -> T:
            raise UnreachableError(f"{replica.name} is out of service: {await self.dropped(replica)}")

        try:
            return await first([call, interruption()])
        except UnreachableError as error:
            self.drop(replica, error)
            raise

    def _refits_are_failing(self) -> bool:
        return len(self._refusals) > 1

    async def _each(self, action: Callable[[Replica], Awaitable[Any]]) -> None:
        async def attempt(replica: Replica) -> None:
            try:
                await self._unless_dropped(replica, descriptors.retry_if_exhausted(lambda: action(replica)))
            except FAULTS as error:
                self.drop(replica, error)

        await together(map(attempt, self.replicas))

    async def _bring_up_to_date(self, replica: Replica) -> None:
        address, version = self._address, self._version
        assert address and version is not None
        self._joining += 1
        try:
            await replica.attach(address)
            await descriptors.retry_if_exhausted(lambda: replica.refit(version))
            self._add(replica)
        finally:
            self._joining -= 1
            self.changed()

    def _add(self, replica: Replica) -> None:
        self._periods[replica], self._refusals = _period_among(max(self._size, len(self._periods) + 1)), []
        self.dtypes.add(replica.info.dtype)
        self.changed()


def _period_among(replicas: int) -> ServicePeriod:
    return ServicePeriod(connections=max(1, descriptors.limit() // _DESCRIPTORS_PER_REQUEST // replicas))
