"""Keeps a fleet's replicas in service: watches each, refits one that has fallen behind, restarts one that is lost.

It also has the two health checks, `watch_pings` and `watch_progress`. The trainer gets the first one too.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from pitstop import descriptors
from pitstop.concurrency import cancel, first
from pitstop.config.schema import ClusterConfig
from pitstop.errors import InputError, UnreachableError, WorkerError
from pitstop.fleet.pool import FAULTS, GRACE_S, Fleet
from pitstop.fleet.replica import Replica
from pitstop.fleet.service_period import ServicePeriod
from pitstop.protocols import ReportsProgress

_TICKS = 10
Start = Callable[[], Awaitable[Replica]]  # starts the replica again, or waits for whoever owns it to
HEALTHY_STEPS = 20  # in a row, after which a worker's earlier losses no longer count against cluster.restarts


@dataclass(eq=False)
class ManagedReplica:
    """Follows one replica across its restarts, and knows how to start it again."""

    replica: Replica
    start: Start
    has_served: bool = False  # one that never could serve has a fault that no restart would mend
    period: ServicePeriod = field(default_factory=ServicePeriod)  # its current or latest one
    losses: list[ServicePeriod] = field(default_factory=list)  # since it last served for HEALTHY_STEPS

    @property
    def restarts(self) -> int:
        """Counts the losses that no task has been found to have caused."""
        return sum(not period.explained for period in self.losses)


class HealthMonitor:
    """Runs a task for each replica, which checks its health, and refits or restarts it when it is dropped."""

    def __init__(self, fleet: Fleet, config: ClusterConfig, say: Callable[[str], None]) -> None:
        self.fleet, self._config, self._say = fleet, config, say
        self.managed: dict[ManagedReplica, asyncio.Task[None]] = {}
        self.ending = False  # set once the run is ending; a replica that is lost is then not started again
        self._failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self.managed.values())

    def add(self, managed: ManagedReplica) -> None:
        """Starts to watch a replica that is already in the fleet."""
        managed.has_served = self.fleet.has_weights
        self.managed[managed] = asyncio.create_task(self._manage(managed))

    async def admit(self, managed: ManagedReplica) -> None:
        """Brings a new replica into service. If it cannot serve, the error is the caller's, and the run goes on."""
        await self.fleet.join(managed.replica)
        self.add(managed)
        self._say(f"{managed.replica.name} ({managed.replica.url}) has joined")

    async def remove(self, name: str) -> None:
        """Takes out the replica with that name or URL. Its requests go on elsewhere."""
        found = [managed for managed in self.managed if name.rstrip("/") in (managed.replica.name, managed.replica.url)]
        if not found:
            raise InputError(f"no replica is {name}; there are {', '.join(each.replica.name for each in self.managed)}")
        if len(self.managed) == 1:
            raise InputError(f"{name} is the last replica; let another join first")
        task = self.managed.pop(found[0])
        task.cancel()
        await asyncio.wait([task])
        self._say(f"{found[0].replica.name} has left")

    async def failure(self) -> NoReturn:
        """Raises when the fleet is beyond repair."""
        error = await asyncio.shield(self._failure)
        raise WorkerError(str(error)) if isinstance(error, FAULTS) else error

    async def _manage(self, managed: ManagedReplica) -> None:
        try:
            await self._restart_until_spent(managed)
        except Exception as error:
            del self.managed[managed]
            if self.managed and managed.has_served and isinstance(error, FAULTS):
                self._say(f"giving up on {managed.replica.name}: {error}")
            elif not self._failure.done():
                self._failure.set_result(error)

    async def _restart_until_spent(self, managed: ManagedReplica) -> None:
        for attempt in itertools.count():
            managed.period = ServicePeriod()  # for a loss before it has joined
            try:
                if attempt:
                    if self._config.colocate and not self.fleet.has_weights:
                        await self.fleet.take_gpus(managed)
                    managed.replica = await managed.start()
                await self._watch(managed)
            except FAULTS as error:
                managed.losses.append(managed.period)
                if self.ending or not managed.has_served or not (count := self._reason_to_restart(managed)):
                    raise
                doing = "restarting it" if managed.replica.process else "waiting for it"
                self._say(f"{error}\n{managed.replica.name} is lost; {doing} ({count})")
            finally:
                self.fleet.started(managed)

    def _reason_to_restart(self, managed: ManagedReplica) -> str | None:
        """Says why the replica may have another restart, if it may."""
        most = self._config.restarts
        if most and managed.period.explained:
            return "a task caused that, so it does not count"
        if managed.restarts <= most:
            return f"{managed.restarts} of {most}" if most else None
        if most and managed.period.suspicious and managed.restarts == most + 1:
            return "once more, to see whether a task causes that"
        return None

    async def _watch(self, managed: ManagedReplica) -> NoReturn:
        """Keeps the replica in service until it is lost, and then stops it and raises the cause."""
        replica = managed.replica
        error: Exception = WorkerError("it has left")
        try:
            deaths = [replica.process.failure()] if replica.process else []
            await first([*deaths, self._unhealthy(replica), self._serve(managed), self._reset_losses(managed)])
        except FAULTS as cause:
            error = cause
        finally:
            managed.has_served |= replica.latest is not None
            self.fleet.forget(replica, error)
            if replica.process:
                await replica.process.stop()
        raise error

    async def _unhealthy(self, replica: Replica) -> NoReturn:
        """Raises when the replica does not answer, or answers but gets nowhere with its requests."""
        name, engine, fleet = replica.name, replica.engine, self.fleet
        ping = engine.progress if isinstance(engine, ReportsProgress) else engine.info

        async def progress() -> object:
            return await ping(), fleet.period_of(replica).answers

        checks = [watch_pings(name, ping, self._config.patience_s, lambda: replica.blocked)]
        if isinstance(engine, ReportsProgress):
            checks.append(watch_progress(name, progress, lambda: fleet.waits_for(replica), engine.timeout_s))
        try:
            await first(checks)
        except WorkerError as error:
            lost = UnreachableError(str(error))
            fleet.drop(replica, lost)
        await asyncio.sleep(GRACE_S)
        raise lost

    async def _reset_losses(self, managed: ManagedReplica) -> NoReturn:
        while True:
            await self.fleet.until(lambda: managed.losses and managed.period.steps >= HEALTHY_STEPS)
            managed.losses.clear()

    async def _serve(self, managed: ManagedReplica) -> NoReturn:
        """Has the replica join again whenever it is dropped, unless it has managed no refit since it last did."""
        replica, joined_with = managed.replica, None
        while True:
            if not self.fleet.knows(replica):
                await self.fleet.join(replica)
                self.fleet.started(managed)
                joined_with = replica.latest
                self._say(f"{replica.name} is in service")
            managed.period = self.fleet.period_of(replica)
            error = await self.fleet.dropped(replica)
            await asyncio.sleep(2 * GRACE_S)
            if replica.latest is joined_with:
                raise error
            self.fleet.forget(replica, error)
            self._say(f"{error}\n{replica.name} is out of service until it has been refitted")


async def watch_pings(
    name: str, ping: Callable[[], Awaitable[Any]], patience_s: float, blocked: Callable[[], bool] = lambda: False
) -> NoReturn:
    """Raises when a ping fails, or goes unanswered for `patience_s`.

    Patience is counted in ticks of this loop, so that time for which the controller itself stood still is not held
    against the worker.
    """
    while True:
        answer, silent = asyncio.ensure_future(ping()), 0
        try:
            while not (await asyncio.wait([answer], timeout=patience_s / _TICKS))[0]:
                silent = 0 if blocked() or descriptors.exhausted() else silent + 1
                if silent == _TICKS:
                    raise UnreachableError(f"{name} has not answered for {patience_s:g} s (cluster.patience_s)")
        finally:
            answer.cancel()
        answer.result()
        await asyncio.sleep(patience_s / _TICKS)


async def watch_progress(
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
