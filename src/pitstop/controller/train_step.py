"""Turns a batch of groups into the trainer's updates, for every algorithm: credit, mini-batches and diagnostics."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pitstop.algorithms.credit import AdvantageEstimator
from pitstop.algorithms.losses import EPISODE_REDUCTIONS, episode_log_ratio
from pitstop.algorithms.objective import lr_factor, needs_all, token_weights
from pitstop.algorithms.registry import algorithm_of, loss_of, roles_of
from pitstop.config.schema import Config
from pitstop.controller.logprob_check import LogprobCheck
from pitstop.errors import PitstopError
from pitstop.protocols import Role, Trainer
from pitstop.rollout.episode import Group, is_tied
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example

MAX_SKIPPED_STEPS = 3

Examples = dict[Episode, Example]


class NotFiniteError(PitstopError):
    """Step after step, a model has had no update that was finite."""


class TrainStep:
    """Takes steps. If one is cut short while `moved` is false, the trainer's state is that of the step before."""

    def __init__(self, config: Config, trainer: Trainer) -> None:
        self._config, self._trainer = config, trainer
        self._algorithm, self._roles = algorithm_of(config), roles_of(config)
        self._assess, self._loss = AdvantageEstimator(config), loss_of(config)
        self._reduction = EPISODE_REDUCTIONS.get(self._loss.name)
        self._skipped_steps: dict[Role, int] = {"policy": 0, "value": 0}  # in a row
        self.moved = False

    async def step(
        self, step: int, batch: Sequence[Group], logprob_check: LogprobCheck
    ) -> tuple[Examples, dict[str, Any]]:
        """Returns each episode's example, and the step's metrics."""
        self.moved = False
        by_episode = {episode: episode.example() for group in batch for episode in group}
        groups = [[by_episode[episode] for episode in group] for group in batch]
        kept = [ours for ours, group in zip(groups, batch, strict=True) if not self._left_out(group)]
        await self._assign_credit(kept)
        mini_batches = list(self._mini_batches(kept))
        first, *later = with_signal = [list(filter(self._has_signal, examples)) for examples in mini_batches]

        for example, logprobs in await self._score(_joined(later), "policy"):
            example.old = logprobs
        accumulated = all(example.is_finite for example in first)
        for example, logprobs in await self._accumulate(first, "policy") if accumulated else ():
            example.old = logprobs  # the policy has not moved yet, so these need no pass of their own
        gap = await logprob_check.check({episode: example.old for episode, example in by_episode.items()})

        settings, epochs = self._config.trainer, self._config.algorithm.epochs
        factor = lr_factor(step, self._config.steps, settings.warmup_steps, settings.schedule)
        lr = settings.lr * factor
        norms, value_norms = [await self._update(lr, "policy") if accumulated else math.nan], []
        for some in (with_signal * epochs)[1:]:
            await self._find_episode_ratios(some)
            norms.append(await self._learn(some, lr, "policy"))
        for some in mini_batches * epochs if self._algorithm.critic else ():
            value_norms.append(await self._learn(some, self._config.algorithm.value_lr * factor, "value"))
        skipped = self._count_skipped(norms, "policy") + self._count_skipped(value_norms, "value")
        applied = list(filter(math.isfinite, norms))

        silent = [not (self._algorithm.teacher or any(np.any(each.advantages) for each in group)) for group in groups]
        return by_episode, {
            **({"grad_norm": statistics.fmean(applied)} if applied else {}),
            "updates/skipped": skipped,
            "lr": lr,
            "logprob_gap/max": gap.max,
            "logprob_gap/mean": gap.mean,
            "groups/tied": statistics.fmean(silent),
            **diagnostics(_joined(groups), "teacher" if self._algorithm.teacher else "reference"),
        }

    def check_finite(self) -> None:
        """Raises NotFiniteError after several steps in a row whose updates were skipped. Call it between steps."""
        roles = [role for role, steps in self._skipped_steps.items() if steps >= MAX_SKIPPED_STEPS]
        if not roles:
            return
        models = " and the ".join(f"{role} model" for role in roles)
        keys = " or ".join("algorithm.value_lr" if role == "value" else "trainer.lr" for role in roles)
        advice = f"run the command again with a lower {keys}"
        if "policy" in roles and (loss := self._config.algorithm.loss):
            advice = f"mend any division by zero, logarithm of zero or overflow in {loss}, or {advice}"
        raise NotFiniteError(
            f"for {MAX_SKIPPED_STEPS} steps in a row, the gradient, loss or outputs of the {models} were not finite. "
            f"None of those updates was applied. To go on with the next prompts, {advice}. If the weights had already "
            f"diverged, first remove the newest folders in {Path(self._config.out, 'checkpoints')} to go back further."
        )

    def _count_skipped(self, norms: Sequence[float], role: Role) -> int:
        """Returns how many of a step's updates were skipped. One without a gradient does not end a row of steps."""
        skipped = sum(not math.isfinite(norm) for norm in norms)
        if any(0 < norm < math.inf for norm in norms):
            self._skipped_steps[role] = 0
        elif skipped:
            self._skipped_steps[role] += 1
        return skipped

    async def _learn(self, examples: list[Example], lr: float, role: Role) -> float:
        """Makes one update, and returns the gradient's norm, which is not finite if the update was skipped."""
        if not all(example.is_finite for example in examples):
            return math.nan
        for example, outputs in await self._accumulate(examples, role):
            if role == "policy":
                example.latest = outputs
        return await self._update(lr, role)

    async def _update(self, lr: float, role: Role) -> float:
        had_moved, self.moved = self.moved, True  # a call that fails may have been carried out
        norm = await self._trainer.optim_step(lr, role)
        self.moved = had_moved or math.isfinite(norm)
        return norm

    async def _find_episode_ratios(self, examples: list[Example]) -> None:
        """An episode's segments may fall into different micro-batches and ranks, so its ratio takes a pass ahead."""
        if self._reduction:
            split = [example for example in examples if len(example.segments) > 1 and example.old is not None]
            for example, logprobs in await self._score(split, "policy"):
                assert example.old is not None
                example.log_ratio = episode_log_ratio(logprobs, example.old, self._reduction)

    def _left_out(self, group: Group) -> bool:
        """Where tied groups are sampled again, they do not count even in the average."""
        return bool(self._algorithm.resamples) and is_tied(group)

    def _has_signal(self, example: Example) -> bool:
        return needs_all(self._loss) or bool(np.any(example.advantages))

    async def _assign_credit(self, groups: list[list[Example]]) -> None:
        examples = _joined(groups)
        for example, logprobs in await self._score(examples, "reference"):
            example.reference = logprobs
        for example, values in await self._score(examples, "value"):
            example.values = values
        if not all(finite(example.reference, example.values) for example in examples):
            for example in examples:  # advantages may be normalised over the batch, so none is sound
                example.advantages = math.nan
            return
        self._assess(groups)

    def _mini_batches(self, groups: list[list[Example]]) -> Iterator[list[Example]]:
        """Splits the batch between groups, so that a prompt is still computed once. Each part has its own mean."""
        count = max(1, min(self._config.algorithm.mini_batches, len(groups)))
        for start, stop in itertools.pairwise(len(groups) * index // count for index in range(count + 1)):
            examples = _joined(groups[start:stop])
            lengths = [example.sampled_count for example in examples]
            weights = token_weights(lengths, self._algorithm.average, self._config.rollout.max_tokens)
            for example, weight in zip(examples, weights, strict=True):
                example.weight = weight
            yield examples

    async def _score(self, examples: list[Example], role: Role) -> list[tuple[Example, np.ndarray]]:
        """Returns each example with that model's outputs, or nothing if the trainer holds no such model."""
        if not (examples and role in self._roles):
            return []
        return list(zip(examples, await self._trainer.forward(examples, role, self._loss.temperature), strict=True))

    async def _accumulate(self, examples: list[Example], role: Role) -> list[tuple[Example, np.ndarray]]:
        return list(zip(examples, await self._trainer.forward_backward(examples, self._loss, role), strict=True))


def finite(*arrays: np.ndarray | None) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array is not None)


@np.errstate(invalid="ignore", over="ignore")
def diagnostics(examples: Sequence[Example], reference_name: str) -> dict[str, float]:
    """Returns means over tokens, of whatever the step has computed and found finite."""

    def differences(ours: str, theirs: str) -> Iterator[np.ndarray]:
        pairs = ((getattr(example, ours), getattr(example, theirs)) for example in examples)
        return (np.subtract(one, other, dtype=float) for one, other in pairs if one is not None and other is not None)

    means = {
        "entropy": _finite_mean(-example.logprobs for example in examples),
        f"kl/{reference_name}": _finite_mean(differences("logprobs", "reference")),
        "drift/sampling": _finite_mean(map(np.abs, differences("old", "logprobs"))),
        "drift/updates": _finite_mean(map(np.abs, differences("latest", "old"))),
        "value/loss": _finite_mean(errors**2 / 2 for errors in differences("values", "returns")),
    }
    return {name: mean for name, mean in means.items() if mean is not None}


def _finite_mean(arrays: Iterable[np.ndarray]) -> float | None:
    total, count = 0.0, 0
    for array in arrays:
        values = array[np.isfinite(array)]
        total, count = total + float(values.sum(dtype=float)), count + len(values)
    return total / count if count else None


def _joined(groups: Sequence[list[Example]]) -> list[Example]:
    return list(itertools.chain(*groups))
