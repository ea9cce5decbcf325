"""Which ratio an update takes for an episode of several segments, and which updates are skipped."""

import asyncio
import json
import math

import pytest
import torch

from pitstop.controller.loop import learn
from pitstop.controller.skipped_steps import NotFiniteError, SkippedSteps
from pitstop.errors import LogprobGapError
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.trajectory import Trajectory
from tests.controller.table import TableEngine, TableTrainer, begun, episode_of, fleet_of, random_table
from tests.support.cluster import config_for

REWARDS, LENGTH = [0.0, 1.0, 3.0, 0.5], 8
LOSSES = """
import torch

def infinite_gradient(logprobs):
    return (logprobs - logprobs.detach()).sqrt()

def infinite_value(logprobs, advantages):
    return torch.inf - advantages * logprobs

def finite_whatever_the_outputs(logprobs):
    return logprobs.clamp(min=-30)
"""


class Run:
    """Takes steps on two groups. Its episodes are cut into segments at `cuts`, and some are left whole."""

    def __init__(self, lr=1.0, cuts=(), **algorithm):
        self.config = config_for("m", algorithm=algorithm, rollout={"max_tokens": LENGTH}, trainer={"lr": lr})
        self.trainer, self.engine = TableTrainer(), TableEngine(random_table())
        self.skipped, self.cuts, self.number = SkippedSteps(self.config), cuts, 0

    def step(self, rewards=REWARDS):
        self.engine.version, self.number = self.number, self.number + 1
        asyncio.run(self._step(rewards))
        examples, metrics = self.train_step.examples, self.train_step.metrics()
        self.engine.table = self.trainer.tables["policy"].detach().clone().nan_to_num()
        json.dumps([metrics, [example.mean_advantage for example in examples.values()]], allow_nan=False)
        return metrics

    async def _step(self, rewards):
        fleet, batch, self.sampled = fleet_of(self.engine), [], []
        for prompt in (256, 257):  # tokens that are never sampled
            samples = await self.engine.generate(GenerateRequest([prompt], [*range(4)], SamplingParams(LENGTH, 1.0)))
            wholes = [Trajectory.of([prompt], sample) for sample in samples]
            cuts = [(), *[self.cuts] * 3]
            batch.append([episode_of(w, r, cuts=c) for w, r, c in zip(wholes, rewards, cuts, strict=True)])
            self.sampled.append([torch.tensor(whole.tokens).long() for whole in wholes])
        self.train_step = await begun(self.config, self.trainer, fleet, batch, self.number)
        await learn(self.train_step, batch)

    def check_finite(self):
        if self.number:
            self.skipped.check(self.train_step)


def as_in_the_paper(name, mini_batches, lr, clip):
    """Returns the table after SGD on each mini-batch of groups in turn, and whether each ratio was clipped."""
    table, rewards, clipped = random_table().requires_grad_(), torch.tensor(REWARDS), []
    centred = rewards - rewards.mean()
    advantages = centred / (rewards.std() + 1e-4) if name == "gspo" else centred * 4 / 3
    for groups in mini_batches:
        gains = []
        for tokens, advantage in (pair for group in groups for pair in zip(group, advantages, strict=True)):
            change = (table.log_softmax(-1) - random_table().log_softmax(-1))[tokens[:-1], tokens[1:]]
            ratio = (change.mean() if name == "gspo" else change.sum()).exp()
            gains.append(torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage))
            clipped.append(bool(gains[-1] != ratio * advantage))
        table.data += lr * torch.autograd.grad(torch.stack(gains).mean(), table)[0]
    return table, clipped


@pytest.mark.parametrize("cuts", [(), (3,), (2, 4, 8)])
@pytest.mark.parametrize("mini_batches", [1, 2])
@pytest.mark.parametrize(("name", "lr"), [("gspo", 5.0), ("rloo", 0.1)])
def test_an_episode_has_one_ratio_however_it_is_cut(name, lr, mini_batches, cuts):
    run = Run(lr, cuts, name=name, epochs=3, mini_batches=mini_batches, clip_low=0.2, clip_high=0.2)
    run.step()
    one_epoch = [run.sampled] if mini_batches == 1 else [[group] for group in run.sampled]
    expected, clipped = as_in_the_paper(name, one_epoch * 3, lr, 0.2)
    assert any(clipped) and not all(clipped[8:])
    torch.testing.assert_close(run.trainer.tables["policy"], expected)


@pytest.mark.parametrize(
    ("algorithm", "cuts"), [({"name": "gspo"}, (3,)), ({"name": "gspo", "epochs": 2}, ()), ({"epochs": 2}, (3,))]
)
def test_no_other_update_pays_for_a_pass_ahead(algorithm, cuts):
    run = Run(cuts=cuts, **algorithm)
    run.step()
    assert {call[0] for call in run.trainer.calls} == {"forward_backward", "optim_step"}


@pytest.mark.parametrize("loss", ["infinite_gradient", "infinite_value", "finite_whatever_the_outputs"])
def test_updates_that_are_not_finite_are_skipped_and_three_such_steps_stop_the_run(loss, tmp_path):
    (tmp_path / "mine.py").write_text(LOSSES)
    run = Run(loss=f"{tmp_path}/mine.py:{loss}", epochs=2)
    if loss == "finite_whatever_the_outputs":
        outputs = run.trainer.outputs
        run.trainer.outputs = lambda *given: outputs(*given) - torch.tensor([0.0] * (LENGTH - 1) + [math.inf])
    for _ in range(3):
        run.check_finite()
        metrics = run.step()
        assert metrics["updates/skipped"] == 2 and "grad_norm" not in metrics and not run.train_step.moved
    assert torch.equal(run.trainer.tables["policy"], random_table())
    with pytest.raises(NotFiniteError, match=rf"3 steps in a row.* policy model .*mine.py:{loss}.*lower trainer.lr"):
        run.check_finite()


@pytest.mark.parametrize(
    ("algorithm", "role", "skipped"),
    [
        ({"name": "gspo", "mini_batches": 2, "epochs": 2}, "policy", 2),
        ({"name": "grpo", "kl": 0.1}, "reference", 1),
        ({"name": "rloo", "kl": 0.1}, "reference", 1),
        ({"name": "ppo"}, "value", 2),
    ],
)
def test_a_step_on_which_a_model_gives_nan_is_whole_and_the_next_one_learns(algorithm, role, skipped):
    run = Run(cuts=(3,), **algorithm)
    table = run.trainer.tables[role].data
    for _ in range(2):
        sound, table[257] = table[257].clone(), math.nan  # only the second group meets it
        for _ in range(2):
            metrics = run.step()
            assert metrics["updates/skipped"] == skipped and metrics["groups/tied"] == 0
            run.check_finite()
        table[257] = sound
        run.engine.table = run.trainer.tables["policy"].detach().clone()
        metrics = run.step()
        assert metrics["updates/skipped"] == 0 and metrics["grad_norm"] > 0
        run.check_finite()
    assert all(each.isfinite().all() for each in run.trainer.tables.values())


def test_a_step_without_a_gradient_does_not_hide_that_nothing_is_learned():
    run = Run(name="dr_grpo")
    beyond_float32 = [0.0, 1e60, 0.0, 0.0]
    for rewards in (beyond_float32, beyond_float32, [1.0] * 4, beyond_float32):
        run.check_finite()
        run.step(rewards)
    with pytest.raises(NotFiniteError):
        run.check_finite()


def test_a_step_that_is_cut_short_says_whether_the_trainer_has_moved():
    run = Run(epochs=2)
    run.step()
    run.engine.table = random_table(5)
    with pytest.raises(LogprobGapError):
        run.step()
    assert not run.train_step.moved

    run = Run(epochs=2)
    accumulate = run.trainer.forward_backward

    async def fail_after_an_update(*given):
        if ("optim_step", "policy") in run.trainer.calls:
            raise MemoryError
        return await accumulate(*given)

    run.trainer.forward_backward = fail_after_an_update
    with pytest.raises(MemoryError):
        run.step()
    assert run.train_step.moved
