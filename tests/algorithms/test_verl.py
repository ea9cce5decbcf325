"""Imported recipes against the installed verl: the same arguments and batches must give the same updates.

verl takes its steps in `tests/rigs/verl/steps.py`. Pitstop takes them with its own loop, on the imported config.
Both train one table with AdamW, so that every update after the first meets a policy that has moved.
"""

import asyncio
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import AsyncMock

import numpy as np
import pytest
import torch

from pitstop import codec
from pitstop.algorithms.objective import Objective, lr_factor
from pitstop.controller.loop import learn
from pitstop.controller.train_step import TrainStep
from pitstop.importers.rules import Carry, matches
from pitstop.importers.verl import import_verl, learning
from pitstop.importers.verl.table import VERL
from pitstop.tasks.episode import Episode
from pitstop.trainers.client import _trimmed
from pitstop.trajectory import Example, Sample, Trajectory

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TOKENS, LIMIT = 7, 12
REWARDS = [[0.0, 1.0, 1.0, 0.0], [1.0] * 4, [0.25, -1.0, 3.0, 0.5], [0.0, 0.0, 1 / 1024, 0.0]]
PREFIXES = {
    "actor": "actor_rollout_ref.actor",
    "rollout": "actor_rollout_ref.rollout",
    "optim": "actor_rollout_ref.actor.optim",
    "correction": "algorithm.rollout_correction",
    "+overlong": "+reward.reward_kwargs.overlong_buffer_cfg",
    "distill": "distillation.distillation_loss",
}
BASE = f"""data.train_batch_size=4 data.max_response_length={LIMIT} rollout.n=4 rollout.name=vllm
    actor.ppo_mini_batch_size=2 actor.ppo_micro_batch_size_per_gpu=4 algorithm.adv_estimator=grpo optim.lr=0.5"""


@dataclass(frozen=True)
class Case:
    """Holds verl's arguments beyond `BASE`, with `PREFIXES` for short. At a larger `scale`, all is far apart."""

    line: str
    steps: int = 1
    scale: float = 1.0

    @property
    def settings(self):
        line = f"{BASE} optim.lr={0.5 * self.scale**2} trainer.total_training_steps={self.steps} {self.line}"
        pairs = ((key.partition("."), value) for key, value in (word.split("=") for word in line.split()))
        return {PREFIXES.get(first, first) + dot + rest: value for (first, dot, rest), value in pairs}

    @property
    def arguments(self):
        return [f"{key}={value}" for key, value in self.settings.items()]


PPO = "algorithm.adv_estimator=gae critic.optim.lr=0.3 critic.ppo_micro_batch_size_per_gpu=4"
IN_LOSS = "actor.use_kl_loss=True actor.kl_loss_coef=0.3"
IN_REWARD = "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.1"
DISTILL = """distillation.enabled=True distillation.nnodes=1 distillation.teacher_models.teacher_model.model_path=t
    distill.loss_mode=k1 distill.use_policy_gradient=True distill.use_task_rewards=False"""
OVERLONG = "reward.reward_manager.name=dapo +overlong.enable=True +overlong.log=False +overlong.len=4"
NO_CLIPS = "{0}.clip_ratio=0.1 {0}.clip_ratio_low=null {0}.clip_ratio_high=null"
ADAMW = "{0}.betas=[0.5,0.7] {0}.weight_decay=0.2 {0}.clip_grad=0.05 {0}.optimizer=AdamW"
COSINE = "{0}.lr_scheduler_type=cosine {0}.lr_warmup_steps_ratio=0.5 {0}.min_lr_ratio=0.3"
WARM_UP = "{0}.lr_warmup_steps=2 {0}.warmup_style=cosine"
CONSTANT = "{0}.loss_agg_mode=seq-mean-token-sum-norm {0}.loss_scale_factor=" + str(LIMIT)
LOSS = "actor.policy_loss.loss_mode={} actor.loss_agg_mode=seq-mean-token-mean"

# One case for each value that the importer takes, so that a new one gets a case by itself.
CASES = {
    **{name: Case(f"{PPO} algorithm.adv_estimator={name}") for name in learning._ESTIMATORS},
    **{name: Case(LOSS.format(name)) for name in learning._LOSSES},
    **{f"{name}, far": Case(f"{LOSS.format(name)} {IN_LOSS}", scale=6) for name in learning._LOSSES},
    **{name: Case(f"actor.loss_agg_mode={name} actor.loss_scale_factor={LIMIT}") for name in learning._AVERAGES},
    **{f"{name} in loss": Case(f"{IN_LOSS} actor.kl_loss_type={name}", scale=3) for name in learning._KL},
    **{f"{name} in reward": Case(f"{IN_REWARD} algorithm.kl_penalty={name}", scale=3) for name in learning._KL},
    "one update": Case(f"actor.ppo_mini_batch_size=4 {IN_LOSS} rollout.temperature=0.7", steps=2),
    "epochs": Case("actor.ppo_epochs=2 actor.ppo_mini_batch_size=1 algorithm.norm_adv_by_std_in_grpo=False"),
    "clips": Case("actor.clip_ratio_low=0.1 actor.clip_ratio_high=0.6 actor.clip_ratio_c=1.3"),
    "one clip": Case(NO_CLIPS.format("actor")),
    "cispo's clips": Case(f"{LOSS.format('cispo')} actor.clip_ratio_low=10 actor.clip_ratio_high=0.5"),
    "dppo's clips": Case(f"{LOSS.format('dppo_tv')} actor.clip_ratio_low=0.03 actor.clip_ratio_c=1.3"),
    "dppo_kl's clips": Case(f"{LOSS.format('dppo_kl')} actor.clip_ratio_low=0.02 actor.clip_ratio_high=0.002"),
    "sapo's temperatures": Case("actor.policy_loss.loss_mode=sapo actor.tau_pos=0.5 actor.tau_neg=3"),
    "entropy": Case(f"actor.entropy_coeff=0.2 rollout.temperature=0.7 correction.rollout_is=token {IN_LOSS}"),
    "entropy by sequence": Case(f"actor.entropy_coeff=0.2 {LOSS.format('gspo')}"),
    "token weights": Case("correction.rollout_is=token correction.rollout_is_threshold=1.2"),
    "sequence weights": Case(f"correction.rollout_is=sequence {LOSS.format('gspo')}"),
    "masked token weights": Case("correction.rollout_is=token correction.rollout_is_threshold='0.8_1.3'"),
    "masked sequence weights": Case("correction.rollout_is=sequence correction.rollout_is_threshold='0.5_2'"),
    "weights, far": Case("correction.rollout_is=sequence", scale=6),
    "no engine's logprobs": Case("correction.rollout_is=token rollout.calculate_log_probs=False"),
    "overlong": Case(f"{OVERLONG} +overlong.penalty_factor=1.0 +reward.reward_kwargs.max_resp_len={LIMIT}"),
    "overlong, sooner": Case(f"{OVERLONG} +overlong.penalty_factor=0.7 +reward.reward_kwargs.max_resp_len=9"),
    "rloo with kl": Case(f"algorithm.adv_estimator=rloo {IN_REWARD} algorithm.kl_ctrl.type=fixed", steps=2),
    "reinforce++ with kl": Case(f"algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9 {IN_REWARD}"),
    "baseline with kl": Case(f"algorithm.adv_estimator=reinforce_plus_plus_baseline {IN_REWARD}"),
    "ppo": Case(f"{PPO} algorithm.gamma=0.9 algorithm.lam=0.8 critic.cliprange_value=0.1 {IN_REWARD}", steps=2),
    "ppo's twins": Case(
        f"""{PPO} {IN_LOSS} critic.enable=True critic.ppo_mini_batch_size=2 actor.ppo_epochs=2 critic.ppo_epochs=2
        {CONSTANT.format("actor")} {CONSTANT.format("critic")}
        {ADAMW.format("optim")} {ADAMW.format("critic.optim")}"""
    ),
    "critic warm-up": Case(
        f"{PPO} trainer.critic_warmup=2 {COSINE.format('optim')} {COSINE.format('critic.optim')}", steps=4
    ),
    "warm-up": Case(
        f"{PPO} {WARM_UP.format('optim')} {WARM_UP.format('critic.optim')} {CONSTANT.format('actor')}", steps=4
    ),
    "distill": Case(
        f"{DISTILL} distill.policy_loss_mode=vanilla distill.clip_ratio_low=0.1 distill.clip_ratio_high=0.4"
    ),
    "distill, far": Case(f"{DISTILL} distill.loss_max_clamp=10 {NO_CLIPS.format('distill')}", scale=3),
}
MEGATRON_SCHEDULES = {
    name: Case(f"model_engine=megatron optim.lr_decay_style={name} optim.min_lr=0.1 {line}", steps=6)
    for name, line in {
        "constant": "optim.lr_warmup_steps=2",
        "linear": "optim.lr_warmup_steps_ratio=0.5 optim.lr_decay_steps=6",
        "cosine": "optim.lr_warmup_steps=2 optim.lr_warmup_init=0.2",
    }.items()
}
# These repeat another case's arithmetic under another name or in another pairing.
ONLY_IN_ALL = {
    *("grpo", "grpo_vectorized", "rloo", "rloo_vectorized", "gae", "reinforce_plus_plus", "token-mean", "warm-up"),
    *("reinforce_plus_plus_baseline", "vanilla", "cispo", "sapo", "dppo_tv", "dppo_kl", "seq-mean-token-mean"),
    *("gspo", "one clip", "overlong", "distill", "entropy by sequence", "masked sequence weights", "k3 in loss"),
    *(f"{name} in loss" for name, ours in learning._KL.items() if name != ours),
    *(f"{name} in reward" for name in learning._KL if name != "low_var_kl"),
}
# The settings of learning that have no case, and why.
UNCOMPARED = {
    "algorithm.filter_groups.* data.gen_batch_size": "they choose the batch",
    "algorithm.kl_ctrl.horizon algorithm.kl_ctrl.target_kl": "only an adaptive KL reads them, which is refused",
    "reward_model.* actor_rollout_ref.actor.grad_clip": "verl 0.9.1 does not read these older names",
    "critic.model.* critic.optim.lr_decay_* critic.optim.*_init critic.optim.min_lr": "they must be the actor's",
}


def tables_and_groups(scale):
    """Returns the models, and a batch of ragged replies. One group is tied, and one nearly so."""
    draws, generator = random.Random(0), torch.Generator().manual_seed(0)
    policy, shift, teacher = scale * torch.randn(3, TOKENS, TOKENS, generator=generator)
    tables = {"policy": policy, "reference": policy + shift, "value": torch.randn(TOKENS, generator=generator)}

    def episode(prompt, reward):
        tokens = torch.randint(TOKENS, [draws.choice([1, 2, 5, 7, 10, LIMIT])], generator=generator)
        before, noise = torch.cat([prompt[-1:], tokens[:-1]]), torch.randn(len(tokens), generator=generator)
        logprobs, teachers = (each.log_softmax(-1)[before, tokens] for each in (policy, teacher))
        logprobs = (logprobs + 0.3 * scale**2 * noise).clamp(max=0)
        return {"prompt": prompt, "tokens": tokens, "logprobs": logprobs, "teacher": teachers, "reward": reward}

    prompts = [torch.arange(length + 1) for length in range(len(REWARDS))]
    groups = [[episode(prompt, reward) for reward in each] for prompt, each in zip(prompts, REWARDS, strict=True)]
    return {"tables": tables, "groups": groups}


class Trainer:
    """Trains the tables as Pitstop's trainers do a model, on what their client sends, and records each update.

    Adam magnifies rounding in gradients near zero, so it records its own gradient and then steps with verl's.
    """

    def __init__(self, settings, tables, verls):
        self._verls = verls
        self._tables = {role: table.clone().requires_grad_() for role, table in tables.items()}
        adamw = {"betas": tuple(settings.betas), "weight_decay": settings.weight_decay}
        self._optimizers = {role: torch.optim.AdamW([table], **adamw) for role, table in self._tables.items()}
        self._max_norm, self._loss, self.updates = settings.max_grad_norm, 0.0, {"policy": [], "value": []}

    def _outputs(self, examples, role, temperature):
        """Returns each sampled token's logprob and entropy, or its value."""
        segments = [segment for example in examples for segment in example.segments]
        before, tokens = (np.concatenate([s.tokens[cut][s.mask[1:]] for s in segments]) for cut in np.s_[:-1, 1:])
        rows = self._tables[role][before]
        if role == "value":
            return [rows]
        choices = torch.distributions.Categorical(logits=rows / temperature)
        return [choices.log_prob(torch.tensor(tokens)), choices.entropy()]

    async def forward(self, examples, role="policy", temperature=1.0):
        return [self._outputs([example], role, temperature)[0].detach().numpy() for example in examples]

    async def forward_backward(self, examples, loss, role="policy"):
        parts = [_trimmed(part, loss, role) for example in examples for part in example.by_segment()]
        for start in range(0, len(parts), 3):
            some = codec.decode(codec.encode(parts[start : start + 3]), list[Example])
            share = getattr(Objective(loss), role)(some, *self._outputs(some, role, loss.temperature))
            share.backward()
            self._loss += share.item()
        return await self.forward(examples, role, loss.temperature)

    async def optim_step(self, lr, role="policy"):
        table, optimizer = self._tables[role], self._optimizers[role]
        update = {
            "loss": self._loss,
            "gradient": torch.zeros_like(table) if table.grad is None else table.grad,
            "lr": lr,
        }
        table.grad = self._verls[role][len(self.updates[role])]["gradient"].reshape(table.shape).clone()
        norm = torch.nn.utils.clip_grad_norm_(table, self._max_norm).item()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        self.updates[role].append(update | {"weights": table.detach().clone()})
        table.grad, self._loss = None, 0.0
        return norm


def episode_from(row, version, has_teacher):
    sample = Sample.of(row["tokens"].tolist(), row["logprobs"].tolist(), [version] * len(row["tokens"]))
    whole = Trajectory.of(row["prompt"].tolist(), sample)
    teacher = row["teacher"].numpy() if has_teacher else None
    scores = {"reward": row["reward"], "longest_turn": whole.sampled_count, "teacher": teacher}
    return Episode(None, [whole], "", [], stopped=True, **scores)


async def pitstops(config, steps, verls, tables, groups):
    trainer, advantages = Trainer(config.trainer, tables, verls), []
    for number in range(1, steps + 1):
        batch = [[episode_from(row, number - 1, bool(config.teacher.model)) for row in group] for group in groups]
        step = TrainStep(config, trainer, number, logprob_check=AsyncMock())
        step.step = number - 1  # as a run has it
        await learn(step, batch)
        each = [np.broadcast_to(example.advantages, example.sampled_count) for example in step.examples.values()]
        advantages.append(torch.tensor(np.concatenate(each), dtype=torch.float32))
    return {"advantages": advantages} | trainer.updates


@pytest.fixture(scope="module")
def verls(request, tmp_path_factory):
    """Gives verl's results for the selected cases, from one process."""
    items = [item for item in request.session.items if "verls" in item.fixturenames]
    runs_all, inputs = request.config.getoption("--all"), {}
    for name in (item.callspec.params["name"] for item in items if runs_all or not item.get_closest_marker("all")):
        case = (CASES | MEGATRON_SCHEDULES)[name]
        batch = tables_and_groups(case.scale) if name in CASES else {}
        inputs[name] = {"arguments": case.arguments, "steps": case.steps, **batch}
    given, results = (tmp_path_factory.mktemp("verl") / name for name in ("cases", "results"))
    torch.save(inputs, given)
    done = subprocess.run(
        [sys.executable, ROOT / "tests/rigs/verl/steps.py", given, results],
        env=os.environ | {"PYTHONPATH": str(ROOT / ".engines/verl"), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert not done.returncode, done.stderr[-5000:]
    return torch.load(results)


def assert_equal(ours, theirs, what):
    """Allows for the rounding of float32, relative to the largest entry."""
    ours, theirs = torch.as_tensor(ours).float(), torch.as_tensor(theirs).float().squeeze(-1)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=2e-5 * theirs.abs().max() + 1e-7, msg=lambda m: f"{what}: {m}"
    )


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.all] if n in ONLY_IN_ALL else []) for n in CASES])
def test_an_imported_recipe_has_verls_advantages_losses_gradients_and_weights(name, verls):
    case, theirs = CASES[name], verls[name]
    config = import_verl(case.arguments).config
    ours = asyncio.run(pitstops(config, case.steps, theirs, **tables_and_groups(case.scale)))
    if not config.teacher.model:  # with which verl computes advantages that it does not use
        assert_equal(torch.cat(ours["advantages"]), torch.cat(theirs["advantages"]), "advantages")
    assert theirs["policy"][0]["gradient"].norm() > 1e-3
    for role in ("policy", "value"):
        for number, (our, their) in enumerate(zip(ours[role], theirs[role], strict=True), 1):
            for what in ("lr", "loss", "gradient", "weights"):
                assert_equal(our[what], their[what], f"{what} of the {role} model in update {number}")


@pytest.mark.all
@pytest.mark.parametrize("name", MEGATRON_SCHEDULES)
def test_an_imported_schedule_has_the_learning_rates_of_verl_on_megatron(name, verls):
    config = import_verl(MEGATRON_SCHEDULES[name].arguments).config
    factors = [lr_factor(step, config.steps, config.trainer) for step in range(1, config.steps + 1)]
    assert [config.trainer.lr * factor for factor in factors] == pytest.approx(verls[name])


def test_every_setting_of_learning_that_the_importer_carries_over_has_a_case():
    learns = ("algorithm.", "trainer.lr ", "trainer.schedule")
    rules = [rule for rule in VERL.rules if isinstance(rule, Carry) and any(each in rule.ours for each in learns)]
    carried = {key for rule in rules for key in rule.keys}
    given = {key.lstrip("+") for case in (CASES | MEGATRON_SCHEDULES).values() for key in case.settings}
    assert len(carried) > 60
    assert {key for key in carried - given if not matches(key, " ".join(UNCOMPARED).split())} == set()
