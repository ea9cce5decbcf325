"""The replicas that are in service: where requests go, and which version they serve."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn, TypeVar

from pitstop.errors import UnreachableError, WorkerError
from pitstop.loop.replica import Refit, Replica
from pitstop.refit import RefitError
from pitstop.rpc import first, together

T = TypeVar("T")
MAX_GROUPS = 128  # in flight, for each replica that the fleet starts with
FAULTS = (WorkerError, RefitError)
GRACE_S = 1  # for a death to be noticed, which explains a failure better than the call that met it


class Fleet:
    """A replica that fails is dropped, and that is all: bringing it back is the warden's job.

    Replicas join only between a refit and the next `hold`, while the version on offer cannot change.
    """

    def __init__(self, replicas: Sequence[Replica] = (), has_weights: bool = False) -> None:
        """Replicas that have their weights, as a teacher's do, serve without a refit."""
        self._faults = {replica: _Fault() for replica in replicas}
        self.has_weights = has_weights
        self.room = asyncio.Semaphore(MAX_GROUPS * max(1, len(replicas)))
        self._address: str | None = None
        self._version: int | None = None  # on offer to those who join
        self.dtypes = {replica.info.dtype for replica in replicas}  # of all that have served
        self._joining = 0
        self._refusals: list[RefitError] = []  # since a replica last joined
        self._change = asyncio.Event()

    @property
    def replicas(self) -> list[Replica]:
        return [replica for replica, fault in self._faults.items() if not fault.error]

    async def until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            await self._change.wait()

    def _changed(self) -> None:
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
        self._changed()
        if release:
            await self.release()

    async def hold(self) -> None:
        """Call it before the trainer's weights change. Waits for the replicas that are joining."""
        self._version = None
        await self.until(lambda: not self._joining)

    async def release(self) -> None:
        await self._each(Replica.release)

    async def refit(self, version: int) -> Refit:
        """Returns once every replica serves `version` or has been dropped. If all have, it waits for one to join."""
        await self._each(lambda replica: replica.refit(version))
        self._version = version
        self._changed()
        await self.until(lambda: self.replicas)
        return Refit.of_all([replica.latest for replica in self.replicas if replica.latest])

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
                    self._changed()
                if self._at_impasse():
                    await self.until(lambda: not self._at_impasse())
                await asyncio.sleep(GRACE_S)
                if self._address == address:  # or else it was the trainer that failed
                    raise
        return self._add(replica)

    async def impasse(self) -> NoReturn:
        """Raises when no replica serves and a second attempt to refit one has failed, which points at the trainer."""
        await self.until(self._at_impasse)
        raise UnreachableError(f"no replica can take the trainer's weights: {self._refusals[-1]}")

    def drop(self, replica: Replica, error: Exception) -> None:
        """Calls that it has not answered fail with `error`."""
        if replica in self.replicas:
            self._faults[replica].error = error
            self._faults[replica].happened.set()

    def forget(self, replica: Replica, error: Exception) -> None:
        self.drop(replica, error)
        self._faults.pop(replica, None)

    def knows(self, replica: Replica) -> bool:
        """Whether it is in service, or has been dropped and not yet forgotten."""
        return replica in self._faults

    async def dropped(self, replica: Replica) -> Exception:
        if not (fault := self._faults.get(replica)):
            return WorkerError("it has left")
        await fault.happened.wait()
        assert fault.error
        return fault.error

    async def call(self, replica: Replica, call: Awaitable[T]) -> T:
        """Ends early if the replica is dropped, and drops one that cannot be reached."""

        async def interruption() -> T:
            raise UnreachableError(f"{replica.name} is out of service: {await self.dropped(replica)}")

        try:
            return await first([call, interruption()])
        except UnreachableError as error:
            self.drop(replica, error)
            raise

    def _at_impasse(self) -> bool:
        return len(self._refusals) > 1

    async def _each(self, action: Callable[[Replica], Awaitable[Any]]) -> None:
        async def attempt(replica: Replica) -> None:
            try:
                await self.call(replica, action(replica))
            except FAULTS as error:
                self.drop(replica, error)

        await together(map(attempt, self.replicas))

    async def _bring_up_to_date(self, replica: Replica) -> None:
        address, version = self._address, self._version
        assert address and version is not None
        self._joining += 1
        try:
            await replica.attach(address)
            await replica.refit(version)
            self._add(replica)
        finally:
            self._joining -= 1
            self._changed()

    def _add(self, replica: Replica) -> None:
        self._faults[replica], self._refusals = _Fault(), []
        self.dtypes.add(replica.info.dtype)
        self._changed()


class _Fault:
    """What ends one stay in service."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.happened = asyncio.Event()
