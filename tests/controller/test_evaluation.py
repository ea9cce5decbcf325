"""An evaluation's figures, and its place among the verbs of a run."""

import asyncio
import dataclasses

import pytest
import torch

from pitstop import run_folder
from pitstop.config.schema import EvalConfig
from pitstop.controller import loop
from pitstop.controller.evaluation.evaluator import Evaluation, estimates
from pitstop.errors import InputError, WorkerError
from pitstop.rollout.episode import summary
from pitstop.tasks.episode import Episode
from tests.controller.test_run import started
from tests.support.episodes import TASK

KEEPING = EvalConfig(every=2, samples=4, pass_reward="r", keep_best="reward/mean")


def test_a_task_with_fewer_than_k_samples_left_does_not_count_in_pass_at_k():
    blank = Episode(TASK, [], "", [], stopped=True)
    rewards = [[0], [1, 0], [0, 0, 0, 1]]
    groups = [[dataclasses.replace(blank, reward=r, rewards={"f": r}) for r in each] for each in rewards]
    found = {
        name: estimate.value for name, estimate in estimates(groups, EvalConfig(samples=4, pass_reward="f")).items()
    }
    assert found == {"reward/mean": 0.25, "rewards/f": 0.25, "avg@4": 0.25, "pass@1": 0.25, "pass@2": 0.75, "pass@4": 1}


def test_a_sample_counts_only_in_the_figures_of_the_rewards_that_apply_to_it():
    blank = Episode(TASK, [], "", [], stopped=True)
    settings = EvalConfig(pass_reward="f")
    unscored = dataclasses.replace(blank, reward=0.0, unscored=True)
    judged, other = (dataclasses.replace(blank, reward=r, rewards={name: r}) for name, r in [("f", 1), ("g", 3)])
    found = {name: each.value for name, each in estimates([[judged], [other], [unscored]], settings).items()}
    assert found == {"reward/mean": 2, "rewards/f": 1, "rewards/g": 3, "avg@1": 1, "pass@1": 1}
    assert summary([judged, other, unscored], multi_turn=False)["reward/mean"] == 2
    assert estimates([[unscored]], settings) == {} and "reward/mean" not in summary([unscored], multi_turn=False)


def test_an_episode_to_which_the_environment_gave_no_reward_does_not_pass():
    cut_off = Episode(TASK, [], "", [], stopped=False, reward=1, rewards={"format": 1})
    assert estimates([[cut_off]], EvalConfig(pass_reward="environment"))["pass@1"].value == 0


def evaluation_of(*described):
    """Each task is described by its set, its data_source and its rewards, where None is a failure."""
    tasks = [dataclasses.replace(TASK, set_name=name, columns={"data_source": source}) for name, source, _ in described]
    blank = Episode(TASK, [], "", [], stopped=True)
    groups = [
        [
            Episode.unplayed(TASK, "down") if r is None else dataclasses.replace(blank, reward=r, rewards={"f": r})
            for r in rs
        ]
        for _, _, rs in described
    ]
    return Evaluation(tasks, groups, EvalConfig(samples=2, pass_reward="f"), multi_turn=False)


def test_each_named_set_has_its_own_figures_and_so_has_each_of_several_sources_in_it():
    evaluation = evaluation_of(("a", "x", [1, 0]), ("a", "x", []), ("b", "x", [1, None]), ("b", "org/y", [0, 0]))
    row = evaluation.metrics()
    shown = ("tasks", "left_out", "episode/failed", "avg@2", "pass@2")
    assert [row[key] for key in shown] == [3, 1, 1, 0.5, 0.5]
    assert {name: [part.get(key) for key in shown] for name, part in run_folder.rows_by_set(row).items()} == {
        "a": [1, 1, 0, 0.5, 1],
        "b": [2, 0, 1, 0.5, 0],
        "b/x": [1, 0, 1, 1, None],
        "b/org/y": [1, 0, 0, 0, 0],
    }
    assert [sample["set"] for sample in evaluation.samples()] == ["a", "a", "b/x", "b/org/y", "b/org/y"]


def test_tasks_without_a_named_set_are_broken_down_by_their_source():
    row = evaluation_of((None, "x", [1, 1]), (None, None, [0, 0]), (None, "y", [0, 1]), (None, "x", [0, 1])).metrics()
    assert {name: part["reward/mean"] for name, part in run_folder.rows_by_set(row).items()} == {"x": 0.75, "y": 0.5}
    assert row["reward/mean"] == 0.5


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder.RunFolder, "complete", lambda *_: None)
    return tmp_path


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_the_loop_evaluates_on_schedule_and_only_once_the_refit_has_arrived(out, max_staleness):
    async def steps():
        slow = {"transferred": lambda _: asyncio.sleep(0.05), "max_staleness": max_staleness}
        async with started(out, evaluation=KEEPING, **slow) as run:
            await loop.train(run)
            return run

    run = asyncio.run(steps())
    assert [row["step"] for row in run.rows("eval")] == [0, 2, 3]  # another version would have been an error
    if not max_staleness:  # no training request runs beside an evaluation
        groups = [request for request in run.engine.requests if len(getattr(request, "seeds", ())) == 4]
        assert "".join("e" if group.seeds[0] < 0 else "t" for group in groups) == "eetttteettee"


def test_a_version_other_than_the_steps_is_never_recorded(out):
    async def steps():
        async with started(out, evaluation=KEEPING) as run:
            run.engine.version = 9
            with pytest.raises(WorkerError, match="version 9 in the evaluation of version 0"):
                await run.evaluate()
            assert not run.rows("eval") and run.evaluation_due

    asyncio.run(steps())


def test_only_the_served_model_on_the_validation_tasks_can_be_best(out):
    async def steps():
        async with started(out, evaluation=KEEPING) as run:
            await loop.learn(run, await run.rollout())
            with pytest.raises(InputError, match="call `evaluate` after `refit`"):
                await run.evaluate()
            assert (await run.evaluate(run.tasks[:3]))["tasks"] == 3 and not (out / "best").exists()

    asyncio.run(steps())


def test_the_trainer_waits_for_the_best_model_to_be_saved_even_if_the_evaluation_is_cancelled(out):
    async def steps():
        async with started(out, evaluation=KEEPING) as run:
            groups, before = await run.rollout(), run.trainer.published
            evaluating = asyncio.create_task(run.evaluate())
            while not (evaluating.done() or list(out.glob("earlier-best/*"))):
                await asyncio.sleep(0.001)
            assert evaluating.cancel(), evaluating.result()
            await loop.learn(run, groups)
            assert torch.load(out / "best/table").equal(before) and not run.trainer.tables["policy"].equal(before)

    asyncio.run(steps())
