"""The fleet, its monitor and its routes, with replicas that fail on cue. tests/end_to_end has real ones."""

import asyncio
import functools
from dataclasses import dataclass, field

import pytest

from pitstop.config.schema import ClusterConfig
from pitstop.errors import UnreachableError, WorkerError
from pitstop.fleet import monitor, pool, router
from pitstop.fleet.monitor import HealthMonitor, ManagedReplica
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import RefitStats
from pitstop.fleet.router import Route
from pitstop.messages import EngineInfo
from pitstop.refit import RefitError


@dataclass(eq=False)
class Scripted:
    """A replica, and its own engine."""

    name: str
    refusals: int = 0  # of its next refits
    version: int | None = None
    latest: RefitStats | None = None
    load: int = 0
    awake: asyncio.Event = field(default_factory=asyncio.Event)
    url, process, blocked, info, max_sequences = "", None, False, EngineInfo(1, "float32"), 8

    def __post_init__(self):
        self.awake.set()
        self.engine = _Engine(self)

    async def attach(self, address): ...

    async def refit(self, version):
        await self.awake.wait()
        if self.refusals:
            self.refusals -= 1
            raise RefitError("wrong digest")
        self.version, self.latest = version, RefitStats(0, 0, 1, 0, "shm", "staged")


@dataclass
class _Engine:
    replica: Scripted

    async def info(self):
        await self.replica.awake.wait()
        return self.replica.name, self.replica.version

    async def generate(self, request):
        await self.replica.awake.wait()


@pytest.fixture(autouse=True)
def brief_grace(monkeypatch):
    for module in (pool, router, monitor):
        monkeypatch.setattr(module, "GRACE_S", 0.001)


def on_a_fleet(names, restarts=1):
    """Runs the test on replicas that serve version 0. One that is started again has a + after its name."""

    def decorate(test):
        async def run():
            replicas = [Scripted(name) for name in names]

            async def start(name):
                return Scripted(f"{name}+")

            config = ClusterConfig(restarts=restarts, patience_s=0.2)
            async with asyncio.timeout(30), HealthMonitor(fleet := Fleet(replicas), config, print) as monitor:
                for replica in replicas:
                    monitor.add(ManagedReplica(replica, functools.partial(start, replica.name)))
                await fleet.attach("trainer")
                await fleet.refit(0)
                await test(fleet, monitor, *replicas)

        return lambda: asyncio.run(run())

    return decorate


async def ask(fleet):
    async with Route(fleet, 1) as route:
        return await route.ask(lambda replica: replica.engine.info())


@on_a_fleet("ab")
async def test_a_stuck_replicas_request_goes_elsewhere_and_its_successor_is_refitted_first(fleet, monitor, a, b):
    a.awake.clear()
    assert await ask(fleet) == ("b", 0)
    await fleet.until(lambda: len(fleet.replicas) == 2)
    assert [(each.name, each.version, each.load) for each in fleet.replicas] == [("b", 0, 0), ("a+", 0, 0)]


@on_a_fleet("ab")
async def test_a_replica_that_misses_a_version_serves_nothing_until_it_has_it(fleet, monitor, a, b):
    a.refusals = 1
    await fleet.refit(1)
    assert fleet.replicas == [b] and await ask(fleet) == ("b", 1)
    await fleet.until(lambda: a in fleet.replicas)
    assert a.version == 1


@on_a_fleet("a")
async def test_no_replica_joins_while_the_trainers_weights_change(fleet, monitor, a):
    await fleet.hold()
    joining = asyncio.create_task(monitor.admit(ManagedReplica(late := Scripted("b"), None)))
    assert not (await asyncio.wait([joining], timeout=0.05))[0] and late.version is None
    await fleet.refit(1)
    await joining
    assert late.version == 1 and fleet.replicas == [a, late]


@on_a_fleet("ab", restarts=0)
async def test_the_run_goes_on_without_a_spent_replica_and_ends_with_the_last(fleet, monitor, a, b):
    a.awake.clear()
    await fleet.refit(1)
    assert await ask(fleet) == ("b", 1)
    b.awake.clear()
    with pytest.raises(WorkerError, match=r"b has not answered for 0\.2 s"):
        await monitor.failure()


@on_a_fleet("ab")
async def test_when_no_replica_can_take_its_weights_the_trainer_is_blamed(fleet, monitor, a, b):
    a.refusals = b.refusals = 100
    refitting = asyncio.create_task(fleet.refit(1))
    with pytest.raises(UnreachableError, match="no replica can take the trainer's weights: wrong digest"):
        await fleet.refit_failure()
    refitting.cancel()


@on_a_fleet("a")
async def test_a_request_that_a_healthy_replica_keeps_refusing_is_an_error(fleet, monitor, a):
    async def refused(replica):
        raise WorkerError("too long")

    with pytest.raises(WorkerError, match="too long"):
        async with Route(fleet, 1) as route:
            await route.ask(refused)
    assert fleet.replicas == [a] and a.load == 0
