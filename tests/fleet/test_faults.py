"""Long queues, stalls and failing tasks, with the real fleet, monitor, worker and buffer on simulated engines."""

import asyncio
import functools
import itertools
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import numpy as np
import pytest

from pitstop.concurrency import first, together
from pitstop.config.schema import EvalConfig
from pitstop.controller.buffer import Buffer, Schedule
from pitstop.controller.checkpoint import Position
from pitstop.errors import UnreachableError, WorkerError
from pitstop.fleet import monitor, pool, router
from pitstop.fleet.monitor import HEALTHY_STEPS, HealthMonitor, ManagedReplica
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import RefitStats, Replica
from pitstop.messages import EngineInfo, GenerateRequest, SamplingParams
from pitstop.tasks.data.dataset import in_training_order
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample
from tests.support.cluster import config_for
from tests.support.episodes import model_with, template
from tests.support.rollouts import local, local_pool

TOKENS = 5
TIMEOUT_S = 0.05


@functools.cache
def model():
    return model_with(template())


class Simulated:
    """Is an engine and its process. Words in a prompt say what the prompt does to it."""

    timeout_s = TIMEOUT_S

    def __init__(self, world):
        self.world, self.tokens, self.stalled = world, 0, False
        self.dead, self.turn = asyncio.Event(), asyncio.Lock()

    async def info(self): ...

    async def release(self, timeout_s):
        self.stalled = True

    async def progress(self):
        return self.tokens

    async def generate(self, request):
        await first([self._disconnection(), self._work(request.prompt, request.params.max_tokens, "engine")])
        count = request.params.max_tokens
        return [Sample.of([1] * count, [-1.0] * count, [0] * count) for _ in request.seeds]

    async def score(self, request):
        await first([self._disconnection(), self._work(request.prompt, TOKENS, "teacher")])
        return [np.full(len(tokens), -1.0) for tokens in request.continuations]

    async def failure(self):
        await self.dead.wait()
        raise UnreachableError("it failed: IndexError")

    async def stop(self):
        self.dead.set()

    async def _disconnection(self):
        await self.dead.wait()
        raise UnreachableError("disconnected")

    async def _work(self, prompt, count, role):
        text = model().tokenizer.decode(prompt) if role == self.world.at_fault else ""
        if "refused" in text or self.world.refuses(self):
            raise WorkerError("too long")
        for token in range(count):
            async with self.turn:
                await asyncio.sleep(self.world.token_s)
                self.stalled |= "hangs" in text
                if "crashes" in text or "errs" in text or ("later" in text and token == 3) or self.world.broken:
                    self.world.crashes += not self.dead.is_set()
                    if "errs" in text:  # as vLLM answers when its core has died
                        self.world.refuses = lambda engine: engine is self
                        raise WorkerError("500")
                    self.dead.set()
                await asyncio.sleep(1000 if self.stalled or self.dead.is_set() else 0)
                self.tokens += 1


async def play(task, session):
    await session.reply()
    return 1.0


@dataclass
class World:
    """Sets up a fleet of simulated engines with its monitor and a rollout worker, and says how they misbehave."""

    prompts: list
    replicas: int = 1
    restarts: int = 1
    token_s: float = 0
    at_fault: str = "engine"  # whose requests the prompts' words act on
    broken: bool = False
    crashes: int = 0
    refuses: object = lambda engine: False
    said: list = field(default_factory=list)

    async def __aenter__(self):
        self.tasks = [Task(n, f"tasks.jsonl, line {n + 1}", text, None, {}) for n, text in enumerate(self.prompts)]
        self.config = config_for(
            "unused",
            rollout={"samples": 2, "max_tokens": TOKENS},
            environment={"function": f"{__name__}:play"},
            cluster={"restarts": self.restarts},
        )
        self._stack = AsyncExitStack()
        await self._stack.enter_async_context(asyncio.timeout(30))
        self.monitors = [await self._monitor(role) for role in dict.fromkeys(["engine", self.at_fault])]
        self.fleet, *teachers = (monitor.fleet for monitor in self.monitors)
        self.managed = [managed for monitor in self.monitors for managed in monitor.managed]
        pool = local_pool(self.config, model(), self.fleet, next(iter(teachers), None), self.tasks, self.said.append)
        self.pool = await self._stack.enter_async_context(pool)
        return self

    async def __aexit__(self, *error):
        await self._stack.__aexit__(*error)

    async def _monitor(self, role):
        async def start(name):
            return local(Replica(name, "", engine := Simulated(self), EngineInfo(1, "float32"), 10, engine))

        starts = [functools.partial(start, f"{role}-{n}") for n in range(self.replicas)]
        replicas = [ManagedReplica(await each(), each) for each in starts]
        fleet = Fleet([managed.replica for managed in replicas], has_weights=True)
        monitor = await self._stack.enter_async_context(HealthMonitor(fleet, self.config.cluster, self.said.append))
        for managed in replicas:
            monitor.add(managed)
        return monitor

    async def watched(self, work):
        return await first([work, *(monitor.failure() for monitor in self.monitors)])

    async def greedy(self, task):
        return await self.pool.validate(task, EvalConfig(max_tokens=self.config.rollout.max_tokens))

    async def greedy_all(self):
        return [group[0] for group in await together(map(self.greedy, self.tasks)) if group]

    async def train(self, steps=4, prompts=6, max_staleness=0):
        """Returns the prompts of each batch."""
        buffer = Buffer(self.tasks, self.pool.play, bool, Schedule(prompts, steps, max_staleness), Position())
        batches = []
        try:
            for version in range(steps):
                buffer.admit(version)
                batches.append([group[0].task.prompt for group in await self.watched(buffer.take(version + 1))])
        finally:
            await buffer.close()
        return batches

    async def lose(self, fleet=None):
        """Kills the first replica, and waits for the next."""
        fleet = fleet or self.fleet
        await (lost := fleet.replicas[0]).engine.stop()
        await self.watched(fleet.until(lambda: any(each.name == lost.name for each in set(fleet.replicas) - {lost})))

    @property
    def left_out(self):
        return sorted(line.split(" (")[0].removeprefix("leaving out ") for line in self.said if "leaving out" in line)


@pytest.fixture(autouse=True)
def brief_grace(monkeypatch):
    for module in (pool, router, monitor):
        monkeypatch.setattr(module, "GRACE_S", 0.01)


def synchronous(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


def fine(count):
    return [f"fine {n}" for n in range(count)]


@synchronous
async def test_a_queue_that_takes_many_timeouts_costs_nothing():
    async with World(fine(20), token_s=TIMEOUT_S / 10) as world:
        assert len(await world.watched(world.greedy_all())) == 20 and not world.said


@synchronous
async def test_a_replica_that_answers_health_checks_but_produces_nothing_is_replaced_and_no_task_is_blamed():
    async with World(fine(6)) as world:
        world.fleet.replicas[0].engine.stalled = True
        await asyncio.sleep(4 * TIMEOUT_S)
        assert not world.said  # it has had nothing to do
        assert sorted((await world.train(steps=1))[0]) == fine(6)
        assert "engine-0 has requests, and has made no progress for 0.05 s" in world.said[0] and not world.left_out


@synchronous
async def test_a_probe_counts_as_work():
    async with World(fine(1)) as world:
        (replica := world.fleet.replicas[0]).engine.stalled = True
        with pytest.raises(UnreachableError, match="no progress"):
            await world.fleet.call(replica, replica.engine.generate(GenerateRequest([1], [0], SamplingParams(1, 1.0))))


@pytest.mark.parametrize("pause", ["release", "commit"])
@synchronous
async def test_a_pause_that_the_run_asked_for_is_no_stall(pause):
    async with World(fine(1)) as world:
        (replica := world.fleet.replicas[0]).engine.stalled = True
        waiting = asyncio.create_task(world.greedy(world.tasks[0]))
        if pause == "release":
            await world.fleet.release()
            await asyncio.sleep(5 * TIMEOUT_S)
        else:
            await replica._blocking(asyncio.sleep(5 * TIMEOUT_S))
        assert world.fleet.replicas == [replica] and not waiting.done()
        waiting.cancel()


@pytest.mark.parametrize("max_staleness", [0, 2])
@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(("word", "crashes"), [("crashes", 2), ("later", 3), ("refused", 0), ("hangs", 0)])
@synchronous
async def test_a_task_that_fails_is_named_once_and_left_out_and_uses_no_restart(word, crashes, replicas, max_staleness):
    async with World([*fine(4), word, "last"], replicas) as world:
        batches = await world.train(max_staleness=max_staleness)
        others = (task.prompt for task in in_training_order(world.tasks, 0) if task.prompt != word)
        assert [len(batch) for batch in batches] == [6] * 4
        assert sorted(itertools.chain(*batches)) == sorted(itertools.islice(others, 24))
        assert world.left_out == ["tasks.jsonl, line 5"] and len(world.pool.left_out) == 1
        await world.fleet.until(lambda: len(world.fleet.replicas) == replicas)
        assert [managed.restarts for managed in world.managed] == [0] * replicas
        if not max_staleness:
            assert world.crashes == crashes


@synchronous
async def test_many_groups_of_one_task_that_crashes_engines_cost_no_replica():
    async with World(["fine", "later", "last"], replicas=3) as world:
        await world.train(max_staleness=2)
        assert world.left_out == ["tasks.jsonl, line 2"] and len(world.monitors[0].managed) == 3


@synchronous
async def test_a_crash_is_found_when_the_server_outlives_its_model_and_answers_with_errors():
    async with World([*fine(5), "errs"]) as world:
        await world.train()
        assert world.left_out == ["tasks.jsonl, line 6"] and world.managed[0].restarts == 0


@synchronous
async def test_several_tasks_that_fail_are_each_found_also_in_validation():
    async with World(["crashes 1", *fine(3), "refused", "crashes 2", "later"]) as world:
        for _ in range(2):
            rollouts = await world.watched(world.greedy_all())
            assert [rollout.task.prompt for rollout in rollouts] == fine(3)
            assert world.left_out == [f"tasks.jsonl, line {n}" for n in (1, 5, 6, 7)]
        assert world.managed[0].restarts == 0


@synchronous
async def test_a_task_that_crashes_the_teacher_is_left_out():
    async with World([*fine(5), "crashes"], at_fault="teacher") as world:
        assert "crashes" not in itertools.chain(*await world.train())
        assert world.left_out == ["tasks.jsonl, line 6"] and world.crashes == 2


@synchronous
async def test_requests_in_flight_at_losses_that_they_did_not_cause_are_all_answered():
    async with World(fine(6), restarts=2, token_s=0.002) as world:
        training = asyncio.create_task(world.train(steps=1))
        for _ in range(2):
            while world.fleet.period_of(world.fleet.replicas[0]).requests < 6:
                await asyncio.sleep(0)
            await world.lose()
        assert sorted((await training)[0]) == fine(6) and not world.left_out and world.managed[0].restarts == 2


@synchronous
async def test_a_replica_that_refuses_everything_gets_no_task_left_out():
    async with World(fine(6), replicas=2) as world:
        sick = world.fleet.replicas[0].engine
        world.refuses = lambda engine: engine is sick
        assert sorted((await world.train(steps=1))[0]) == fine(6) and not world.left_out


@synchronous
async def test_an_engine_that_crashes_on_anything_uses_up_its_restarts_and_no_task_is_blamed():
    async with World(fine(6), restarts=3, broken=True) as world:
        with pytest.raises(WorkerError, match="IndexError"):
            await world.train()
        assert world.crashes == 4 and not world.left_out


@pytest.mark.parametrize(
    ("word", "tasks", "reason"),
    [
        ("crashes", 3, r"every task has failed.*tasks.jsonl, line \d.*IndexError"),
        ("crashes", 100, "8 tasks in a row have crashed an engine.*IndexError"),
        ("refused", 100, "8 of the last 8 tasks have failed.*too long"),
    ],
)
@synchronous
async def test_a_run_in_which_every_task_fails_stops_with_the_cause(word, tasks, reason):
    async with World([f"{word} {n}" for n in range(tasks)]) as world:
        with pytest.raises(WorkerError, match=reason) as error:
            await world.train()
        assert not isinstance(error.value, UnreachableError)  # which would restart the trainer


@pytest.mark.parametrize("role", ["engine", "teacher"])
@synchronous
async def test_the_count_of_restarts_resets_after_healthy_steps_and_not_before(role):
    async with World(fine(1), at_fault=role) as world:
        fleet = world.monitors[-1].fleet
        for steps in (HEALTHY_STEPS, HEALTHY_STEPS, HEALTHY_STEPS - 1):
            await world.lose(fleet)
            assert world.managed[-1].restarts == 1
            for _ in range(steps):
                world.pool.stepped()
                await asyncio.sleep(0)
        with pytest.raises(WorkerError, match="IndexError"):
            await world.lose(fleet)


def test_a_colocated_replica_starts_again_in_the_engines_turn_and_the_trainer_waits_for_it():
    starting, may_finish = asyncio.Event(), asyncio.Event()

    class Refittable(Replica):
        async def attach(self, address): ...

        async def refit(self, version):
            self.latest = RefitStats(0, 0, 0, 0, "shm", "staged")

    def replica():
        return Refittable("engine", "", engine := Simulated(None), EngineInfo(1, "float32"), 10, engine)

    async def start():
        starting.set()
        await may_finish.wait()
        return replica()

    async def run():
        fleet, settings = Fleet([lost := replica(), replica()]), config_for("unused", cluster={"colocate": True})
        async with asyncio.timeout(10), HealthMonitor(fleet, settings.cluster, print) as watching:
            watching.add(ManagedReplica(lost, start))
            await fleet.attach("somewhere")
            await fleet.refit(0)
            await fleet.hold()  # the trainer's turn
            await lost.engine.stop()
            await fleet.until(lambda: not fleet.knows(lost))
            await asyncio.sleep(0.1)
            assert not starting.is_set()

            await fleet.refit(1)
            await starting.wait()
            trainers_turn = asyncio.create_task(fleet.await_starters())
            await asyncio.sleep(0.1)
            assert not trainers_turn.done()
            may_finish.set()
            await trainers_turn
            assert len(fleet.replicas) == 2

    asyncio.run(run())
