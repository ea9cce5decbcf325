"""The verbs of a run, on the table model. tests/end_to_end/test_start.py has them on real workers."""

import asyncio
import io
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console

from pitstop.controller import loop
from pitstop.controller.checkpoint import Checkpoints, Position
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.run import Run
from pitstop.controller.steps import Steps
from pitstop.controller.watchdog import Watchdog
from pitstop.errors import InputError, LogprobGapError
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import RefitStats, Replica
from pitstop.fleet.trainer_group import TrainerGroup
from pitstop.messages import EngineInfo, GenerateRequest, SamplingParams
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.rollout.pool import RolloutPool
from pitstop.run_folder import RunFolder
from pitstop.tasks import Task
from pitstop.trajectory import Trajectory
from tests.controller.table import TableEngine, TableTrainer, episode_of, random_table
from tests.support.cluster import config_for


async def forever():
    await asyncio.Event().wait()


class Trainer(TableTrainer):
    ping = staticmethod(forever)

    async def address(self):
        return "here"

    async def checkpoint(self, folder):
        self.calls.append(("checkpoint",))

    async def save(self, folder):
        await asyncio.sleep(0.05)
        torch.save(self.tables["policy"].detach(), folder / "table")
        self.calls.append(("save",))

    checkpointed = staticmethod(forever)

    async def publish(self, version):
        self.calls.append(("publish", version))
        self.published = self.tables["policy"].detach().clone()


class TableReplica(Replica):
    """Takes the published table once `transferred` returns."""

    async def attach(self, address):
        pass

    async def released(self, _):
        await asyncio.sleep(0.01)
        self.trainer.calls.append(("released",))

    async def refit(self, version):
        self._released = False
        await self.transferred(version)
        self.trainer.calls.append(("served", version))
        self.engine.table, self.engine.version = self.trainer.published, version
        self.latest = RefitStats(0.0, 0.0, 1, 0, "shm", self.mode)
        return self.latest


class Pool(RolloutPool):
    """Rewards a sample by its first token. The tasks in `failing` each have one episode that fails."""

    left_out, multi_turn = (), False

    def __init__(self, engine, failing):
        self.engine, self.failing = engine, failing

    async def play(self, task, index):
        request = GenerateRequest([task.id], [4 * index + n for n in range(4)], SamplingParams(8))
        wholes = [Trajectory.of([task.id], sample) for sample in await self.engine.generate(request)]
        group = [replace(episode_of(whole, whole.tokens[1] / 256), task=task) for whole in wholes]
        return [replace(group[0], error="the judge is down"), *group[1:]] if task.id in self.failing else group

    async def validate(self, task, settings):
        return await self.play(task, -1 - task.id)

    def probe(self, task):
        return [7], []

    def stepped(self):
        pass


@asynccontextmanager
async def started(
    out, mode="staged", transferred=lambda _: asyncio.sleep(0), failing=(), colocate=False, evaluation=None, **algorithm
):
    rollout = {"prompts": 2, "samples": 4, "max_tokens": 8, "max_failed": 0.2}
    config = config_for("m", algorithm=algorithm, rollout=rollout, trainer={"lr": 5.0}, cluster={"colocate": colocate})
    config = config.model_copy(update={"out": str(out), "steps": 3, "checkpoint_every": 2 if colocate else 0})
    tasks = [Task(n, f"task {n}", "", None, {}) for n in range(9)]
    config = config.model_copy(update={"eval": evaluation or config.eval})
    plan = SimpleNamespace(config=config, tasks=tasks, eval_tasks=tasks[:2] if evaluation else [], eval=config.eval)
    trainer, replica = Trainer(), TableReplica("engine-0", "", TableEngine(None), EngineInfo(1, "float32"), 10)
    replica.trainer, replica.mode, replica.transferred = trainer, mode, transferred
    replica.engine.release = replica.released
    pool, progress = Pool(replica.engine, failing), Progress(3, Console(file=io.StringIO()))
    with RunFolder(config, None) as folder, Trackers(config, 0, print) as trackers:
        async with Watchdog(TrainerGroup(trainer, SimpleNamespace(failure=forever), 60), []) as watchdog:
            logger = MetricsLogger(folder, progress, trackers, False)
            checkpoints = Checkpoints(folder, trainer, 1, print)
            steps = Steps(plan, trainer, Fleet([replica]), pool, watchdog, checkpoints, logger, Position())
            await steps.begin()
            run = Run(plan, steps, pool, watchdog, logger)
            run.trainer, run.engine, run.rows = trainer, replica.engine, lambda name: list(folder.rows(name))
            try:
                yield run
            finally:
                await steps.close()


def flat(groups):
    return [episode for group in groups for episode in group]


def test_the_trainer_learns_during_a_transfer_and_updates_only_after_it(tmp_path):
    async def steps():
        async def transferred(version):  # it ends only once the next step has its gradient
            while 0 < version == sum(call[0] == "forward_backward" for call in run.trainer.calls) < 3:
                await asyncio.sleep(0.001)

        async with started(tmp_path, transferred=transferred, max_staleness=1) as run:
            for _ in range(3):
                await loop.learn(run, await run.rollout())
                await run.refit(wait=False)
            await run.refit()
            return run

    run = asyncio.run(asyncio.wait_for(steps(), 60))
    calls = [call[0] for call in run.trainer.calls if call[0] != "forward"]
    assert calls[4:] == ["publish", "forward_backward", "served", "optim_step"] * 2 + ["publish", "served"]
    assert [(row["step"], row["refit/bytes"]) for row in run.rows("metrics")] == [(1, 1), (2, 1), (3, 1)]


def test_a_streamed_refit_has_the_trainer_to_itself(tmp_path):
    async def steps():
        async with started(tmp_path, "streamed", lambda _: asyncio.sleep(0.05), max_staleness=1) as run:
            for _ in range(2):
                await loop.learn(run, await run.rollout())
                with pytest.raises(InputError, match="the engines wait"):
                    await run.rollout(run.tasks[:1])
                await run.refit(wait=False)
            return [call[0] for call in run.trainer.calls]

    assert asyncio.run(steps())[4:7] == ["publish", "served", "forward_backward"]


def test_an_error_of_a_refit_in_the_background_ends_the_wait_for_a_batch(tmp_path):
    async def transferred(version):
        if version:
            raise ZeroDivisionError

    async def steps():
        async with started(tmp_path, transferred=transferred, max_staleness=1) as run:
            for _ in range(3):
                await run.rollout()
                await run.refit(wait=False)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(steps())


def clipped(logprobs, old_logprobs, advantages):
    ratios = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)


@pytest.mark.parametrize("algorithm", [{}, {"kl": 0.1, "importance_cap": 2.0}])
def test_a_function_teaches_what_the_same_loss_does_in_the_trainer(tmp_path, algorithm):
    async def table(name, **loss):
        async with started(tmp_path / name, **algorithm) as run:
            episodes = flat(await run.rollout(run.tasks[:2]))
            for _ in range(3):
                await run.forward_backward(episodes, [episode.reward - 0.5 for episode in episodes], **loss)
                await run.optim_step(lr=50)  # so that ratios reach the clip
            return run.trainer.tables["policy"]

    built_in = asyncio.run(table("built-in"))
    torch.testing.assert_close(asyncio.run(table("function", loss=clipped)), built_in)
    torch.testing.assert_close(asyncio.run(table("file", loss=f"{__file__}:clipped")), built_in)
    assert not torch.allclose(asyncio.run(table("other", loss="cispo")), built_in)


def test_gradients_add_up_and_the_rate_is_the_callers(tmp_path):
    async def step():
        async with started(tmp_path) as run:
            [[first, second, *_]] = await run.rollout(run.tasks[:1])
            [logprobs] = await run.forward([first])
            np.testing.assert_allclose(logprobs, first.logprobs, atol=1e-5)
            await run.forward_backward([first], [1])
            await run.forward_backward([second], {second: torch.arange(8.0)})
            assert await run.optim_step(lr=0.5) > 0 and await run.refit() == await run.refit() == run.step == 1
            return run, first, second

    run, first, second = asyncio.run(step())
    by_hand = TableTrainer()
    logprobs = [by_hand.outputs(episode.segments[0], "policy", 1.0) for episode in (first, second)]
    (logprobs[0].mean() + (logprobs[1] * torch.arange(8.0)).mean()).backward()
    torch.testing.assert_close(run.trainer.tables["policy"].data, random_table() + 0.5 * by_hand.tables["policy"].grad)
    assert [row["advantage"] for row in run.rows("rollouts")] == [1, 3.5, 0, 0] and run.rows("metrics")[0]["lr"] == 0.5


def test_failed_episodes_are_left_out_and_counted_until_there_are_too_many(tmp_path):
    async def steps():
        async with started(tmp_path, failing={0, 2, 3}) as run:
            groups = await run.rollout(run.tasks[:2])
            await loop.learn(run, groups)
            await run.refit()
            with pytest.raises(Exception, match=r"(?s)2 of 8 episodes failed.*the judge is down"):
                await run.rollout(run.tasks[2:4])
            return list(map(len, groups)), run.rows("metrics")

    sizes, [row] = asyncio.run(steps())
    assert sizes == [3, 4] and (row["samples"], row["episode/failed"]) == (7, 1)


def test_a_step_logs_the_episodes_that_the_loop_removes_from_its_groups(tmp_path):
    async def step():
        async with started(tmp_path) as run:
            groups = await run.rollout()
            del groups[1], groups[0][2:]
            await loop.learn(run, groups)
            await run.refit()
            return run.rows("metrics")

    assert [row["samples"] for row in asyncio.run(step())] == [8]


def test_a_last_step_without_a_refit_is_logged_even_if_it_needs_no_checkpoint(tmp_path, monkeypatch):
    async def step():
        async with started(tmp_path) as run:
            await loop.learn(run, await run.rollout())
            run.trainer.save = lambda _: asyncio.sleep(0)
            await run.save()
            await run._steps.end()
            return run.rows("metrics"), names_of(run)

    monkeypatch.setattr("pitstop.run_folder.add_tokenizer", lambda *_, **__: None)
    metrics, calls = asyncio.run(step())
    assert [row["step"] for row in metrics] == [1] and "checkpoint" not in calls


def test_episodes_past_the_bound_on_staleness_are_not_learned_from(tmp_path):
    async def steps():
        async with started(tmp_path) as run:
            episodes = flat(await run.rollout(run.tasks[:1]))
            for _ in range(2):
                await run.forward_backward(episodes, [1, 0, 0, 0])
                await run.optim_step()
                await run.refit()

    with pytest.raises(LogprobGapError, match=r"raise algorithm\.max_staleness"):
        asyncio.run(steps())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run, groups: run.forward_backward(groups, [1.0]), "a list of groups"),
        (lambda run, groups: run.forward_backward(groups[0], [1.0]), "1 advantages for 4 episodes"),
        (lambda run, groups: run.forward_backward(groups[0]), "needs advantages"),
        (lambda run, groups: run.forward_backward(groups[0], [0, 1, np.nan, 0]), "episode 2 is nan"),
        (lambda run, groups: run.forward_backward(groups[0], [0, [1, 2], 0, 0]), "each of its 8 sampled tokens"),
        (lambda run, groups: run.forward_backward(groups[0] * 2, [1] * 8), "the same episode twice"),
        (lambda run, groups: run.forward_backward(groups[0], [1] * 4, loss="ppo2"), "one of grpo, "),
        (lambda run, groups: run.forward_backward(groups[0], [1] * 4, loss=lambda x: x), "cannot be called"),
        (lambda run, groups: run.forward_backward(groups[0], model="value"), "value model with ppo"),
        (lambda run, groups: run.forward(groups[0], "reference"), "algorithm.kl"),
        (lambda run, groups: run.optim_step(), "no gradient to apply"),
        (lambda run, groups: run.rollout(), "has had its batch"),
        (lambda run, groups: run.rollout(run.tasks[99:]), "one or more tasks"),
        (lambda run, groups: run.rollout(run.tasks[0]), "one or more tasks"),
        (lambda run, groups: run.save(__file__), "already exists"),
    ],
)
def test_a_mistake_is_named_and_the_step_can_go_on(tmp_path, mistake, message):
    async def table(name, mistake=None):
        async with started(tmp_path / name) as run:
            groups = await run.rollout()
            if mistake:
                with pytest.raises(InputError, match=message):
                    await mistake(run, groups)
            await loop.learn(run, groups)
            return run.trainer.tables["policy"]

    assert torch.equal(asyncio.run(table("mistaken", mistake)), asyncio.run(table("calm")))


async def slowly(_):
    await asyncio.sleep(0.02)


def names_of(run):
    return [call[0] for call in run.trainer.calls if call[0] != "forward"]


@pytest.mark.parametrize("colocate", [False, True])
def test_verbs_that_are_gathered_take_their_turns_in_order(tmp_path, colocate):
    async def steps():
        async with started(tmp_path, transferred=slowly, colocate=colocate) as run:
            [group] = await run.rollout(run.tasks[:1])
            learning = run.forward_backward(group, [1, 0, 0, 0]), run.optim_step(), run.refit()
            *_, [group] = await asyncio.gather(*learning, run.rollout(run.tasks[:1]))
            return names_of(run), group[0].distinct_versions

    calls, versions = asyncio.run(steps())
    assert calls[2:] == [*(["released"] if colocate else []), "forward_backward", "optim_step", "publish", "served"]
    assert versions == {1}


def test_colocated_engines_are_not_taken_from_a_rollout_and_make_way_for_any_checkpoint(tmp_path):
    async def steps():
        async def play(task, index):
            await slowly(task)
            run.trainer.calls.append(("played",))
            return group

        async with started(tmp_path, colocate=True) as run:
            [group] = await run.rollout(run.tasks[:1])
            run._pool.play = play
            await asyncio.gather(run.rollout(run.tasks[:1]), run.forward(group))
            await run.refit()
            await run.rollout(run.tasks[:1])
            await run.refit()
            return names_of(run)

    assert asyncio.run(steps())[2:9] == ["played", "released", "publish", "served", "played", "released", "checkpoint"]


def test_a_refit_goes_on_after_a_timeout(tmp_path):
    async def steps():
        async with started(tmp_path, transferred=slowly) as run:
            await loop.learn(run, await run.rollout())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run.refit(), 0.001)
            return await asyncio.wait_for(run.rollout(), 10), run.rows("metrics")

    groups, [row] = asyncio.run(steps())
    assert groups[0][0].distinct_versions == {1} and "refit/bytes" in row


def test_a_step_has_one_batch_however_it_is_asked_for_and_an_ended_run_has_none(tmp_path):
    async def steps():
        async with started(tmp_path) as run:
            with pytest.raises(InputError, match="has had its batch"):
                await asyncio.wait_for(asyncio.gather(run.rollout(), run.rollout()), 10)
        for verb in (run.rollout, run.save):
            with pytest.raises(InputError, match="the run has ended"):
                await verb()

    asyncio.run(steps())


def test_a_rollout_made_ahead_counts_once_and_in_the_step_that_learns_from_it(tmp_path):
    async def steps():
        async with started(tmp_path, max_staleness=1) as run:
            groups = await run.rollout(run.tasks[:1])
            for step in (1, 2):
                ahead = await run.rollout(run.tasks[step : step + 1])
                await loop.learn(run, groups)
                assert await run.refit() == await run.refit() == step
                groups = ahead
            return run.rows("rollouts")

    assert [(row["step"], row["task_id"]) for row in asyncio.run(steps())[::4]] == [(1, 0), (2, 1)]


def test_old_episodes_may_be_scored_but_not_learned_from_even_after_the_first_update(tmp_path):
    async def steps():
        async with started(tmp_path) as run:
            [old] = await run.rollout(run.tasks[:1])
            await run.refit()
            await run.forward(old)
            await loop.learn(run, await run.rollout(run.tasks[1:2]))
            with pytest.raises(LogprobGapError, match="sampled with version 0"):
                await run.forward_backward(old, [1, 0, 0, 0])
            await run.refit()
            return run.rows("metrics")

    assert [(row["samples"], row["staleness/max"]) for row in asyncio.run(steps())] == [(4, 0), (4, 0)]


def test_a_step_on_other_tasks_leaves_the_next_batch_fresh_and_whole(tmp_path):
    async def tasks(name, *steps):
        async with started(tmp_path / name) as run:
            for given in steps:
                await loop.learn(run, groups := await run.rollout(given and run.tasks[:given]))
                await run.refit()
            return [group[0].task.id for group in groups]

    assert asyncio.run(tasks("mixed", None, 1, None)) == asyncio.run(tasks("plain", None, None))


def test_rollouts_that_overlap_are_timed_once(tmp_path):
    async def step():
        async with started(tmp_path) as run:
            await asyncio.gather(*(run.rollout([task]) for task in run.tasks))
            await run.refit()
            return run.rows("metrics")

    [row] = asyncio.run(step())
    assert 0 < row["time/rollout"] < row["time/step"]
