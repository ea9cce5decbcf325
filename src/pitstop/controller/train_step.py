"""Turns a batch of groups into the trainer's updates, for every algorithm: credit, mini-batches and diagnostics."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pitstop.algorithms.credit import AdvantageEstimator, Outcome
from pitstop.algorithms.losses import EPISODE_REDUCTIONS, episode_log_ratio
from pitstop.algorithms.objective import Objective, lr_factor, token_weights
from pitstop.algorithms.registry import algorithm_of, roles_of
from pitstop.config.schema import Config
from pitstop.controller.logprob_check import LogprobCheck
from pitstop.errors import PitstopError
from pitstop.protocols import Example, Role, Trainer, Trajectory
from pitstop.rollout.episode import Group, Rollout, is_tied

MAX_SKIPPED_STEPS = 3


@dataclass(eq=False)
class Lesson:
    """Each list is empty, or has a value for each sampled token, one segment after another."""

    rollout: Rollout
    reference: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    old: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)  # logprobs, as the last update that took it found them
    weight: float = 0.0
    log_ratio: float | None = None  # of the whole episode before an update, where the trainer cannot compute it

    @property
    def segments(self) -> list[Trajectory]:
        return self.rollout.episode.segments

    @property
    def advantage(self) -> float:
        return statistics.fmean(self.advantages) if self.advantages and finite(self.advantages) else 0.0

    @property
    def is_finite(self) -> bool:
        """Says whether all is finite that its examples would give the trainer."""
        return finite(self.advantages, self.old, self.reference, self.returns, [self.log_ratio or 0.0])

    @property
    def outcome(self) -> Outcome:
        rollout = self.rollout
        return Outcome(rollout.reward, rollout.episode.longest_turn, rollout.logprobs, self.reference, self.values)

    def examples(self) -> Iterator[Example]:
        start = 0
        for segment in self.segments:
            span = slice(start, start := start + sum(segment.sampled))
            advantages, old, reference = self.advantages[span], self.old[span], self.reference[span]
            yield Example(segment, self.weight, advantages, old, reference, self.returns[span], self.log_ratio)


Lessons = list[Lesson]


class NotFiniteError(PitstopError):
    """Step after step, a model has had no update that was finite."""


class TrainStep:
    """Takes steps. If one is cut short while `moved` is false, the trainer's state is that of the step before."""

    def __init__(self, config: Config, trainer: Trainer) -> None:
        self._config, self._trainer = config, trainer
        self._algorithm, self._roles = algorithm_of(config), roles_of(config)
        self._assess, self._needs_all = AdvantageEstimator(config), Objective(config).needs_all
        self._reduction = None if config.algorithm.loss else EPISODE_REDUCTIONS.get(self._algorithm.loss)
        self._skipped_steps: dict[Role, int] = {"policy": 0, "value": 0}  # in a row
        self.moved = False

    async def step(
        self, step: int, batch: Sequence[Group], logprob_check: LogprobCheck
    ) -> tuple[Lessons, dict[str, Any]]:
        """Returns a lesson for each rollout, and the step's metrics."""
        self.moved = False
        groups = [[Lesson(rollout, reference=rollout.teacher) for rollout in group] for group in batch]
        kept = [ours for ours, group in zip(groups, batch, strict=True) if not self._left_out(group)]
        await self._assign_credit(kept)
        mini_batches = list(self._mini_batches(kept))
        first, *later = with_signal = [list(filter(self._has_signal, lessons)) for lessons in mini_batches]

        for lesson, logprobs in await self._score(_joined(later), "policy"):
            lesson.old = logprobs
        accumulated = all(lesson.is_finite for lesson in first)
        for lesson, logprobs in await self._accumulate(first, "policy") if accumulated else ():
            lesson.old = logprobs  # the policy has not moved yet, so these need no pass of their own
        lessons = _joined(groups)
        gap = await logprob_check.check({lesson.rollout: lesson.old for lesson in lessons})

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

        silent = [not (self._algorithm.teacher or any(any(each.advantages) for each in group)) for group in groups]
        return lessons, {
            **({"grad_norm": statistics.fmean(applied)} if applied else {}),
            "updates/skipped": skipped,
            "lr": lr,
            "logprob_gap/max": gap.max,
            "logprob_gap/mean": gap.mean,
            "groups/tied": statistics.fmean(silent),
            **diagnostics(lessons, "teacher" if self._algorithm.teacher else "reference"),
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

    async def _learn(self, lessons: Lessons, lr: float, role: Role) -> float:
        """Makes one update, and returns the gradient's norm, which is not finite if the update was skipped."""
        if not all(lesson.is_finite for lesson in lessons):
            return math.nan
        for lesson, outputs in await self._accumulate(lessons, role):
            if role == "policy":
                lesson.latest = outputs
        return await self._update(lr, role)

    async def _update(self, lr: float, role: Role) -> float:
        had_moved, self.moved = self.moved, True  # a call that fails may have been carried out
        norm = await self._trainer.optim_step(lr, role)
        self.moved = had_moved or math.isfinite(norm)
        return norm

    async def _find_episode_ratios(self, lessons: Lessons) -> None:
        """An episode's segments may fall into different micro-batches and ranks, so its ratio takes a pass ahead."""
        if self._reduction:
            split = [lesson for lesson in lessons if len(lesson.segments) > 1 and lesson.old]
            for lesson, logprobs in await self._score(split, "policy"):
                lesson.log_ratio = episode_log_ratio(logprobs, lesson.old, self._reduction)

    def _left_out(self, group: Group) -> bool:
        """Where tied groups are sampled again, they do not count even in the average."""
        return bool(self._algorithm.resamples) and is_tied(group)

    def _has_signal(self, lesson: Lesson) -> bool:
        return self._needs_all or any(lesson.advantages)

    async def _assign_credit(self, groups: list[Lessons]) -> None:
        lessons = _joined(groups)
        for lesson, logprobs in await self._score(lessons, "reference"):
            lesson.reference = logprobs
        for lesson, values in await self._score(lessons, "value"):
            lesson.values = values
        if not all(finite(lesson.reference, lesson.values) for lesson in lessons):
            for lesson in lessons:  # advantages may be normalised over the batch, so none is sound
                lesson.advantages = [math.nan] * len(lesson.rollout.logprobs)
            return
        credits = self._assess([[lesson.outcome for lesson in group] for group in groups])
        for lesson, credit in zip(lessons, credits, strict=True):
            lesson.advantages, lesson.returns = credit.advantages, credit.returns

    def _mini_batches(self, groups: list[Lessons]) -> Iterator[Lessons]:
        """Splits the batch between groups, so that a prompt is still computed once. Each part has its own mean."""
        count = max(1, min(self._config.algorithm.mini_batches, len(groups)))
        for start, stop in itertools.pairwise(len(groups) * index // count for index in range(count + 1)):
            lessons = _joined(groups[start:stop])
            lengths = [len(lesson.advantages) for lesson in lessons]
            weights = token_weights(lengths, self._algorithm.average, self._config.rollout.max_tokens)
            for lesson, weight in zip(lessons, weights, strict=True):
                lesson.weight = weight
            yield lessons

    async def _score(self, lessons: Lessons, role: Role) -> list[tuple[Lesson, list[float]]]:
        """Returns each lesson with that model's outputs, or nothing if the trainer holds no such model."""
        if not (lessons and role in self._roles):
            return []
        segments = [segment for lesson in lessons for segment in lesson.segments]
        return list(by_lesson(lessons, await self._trainer.forward(segments, role)))

    async def _accumulate(self, lessons: Lessons, role: Role) -> list[tuple[Lesson, list[float]]]:
        examples = [example for lesson in lessons for example in lesson.examples()]
        return list(by_lesson(lessons, await self._trainer.forward_backward(examples, role)))


def finite(*lists: Iterable[float]) -> bool:
    return all(map(math.isfinite, itertools.chain(*lists)))


def by_lesson(lessons: Sequence[Lesson], outputs: Iterable[list[float]]) -> Iterator[tuple[Lesson, list[float]]]:
    """Joins the trainer's outputs, which come by segment."""
    rest = iter(outputs)
    return ((lesson, [value for _ in lesson.segments for value in next(rest)]) for lesson in lessons)


def diagnostics(lessons: Sequence[Lesson], reference_name: str) -> dict[str, float]:
    """Returns means over tokens, of whatever the step has computed and found finite."""

    def differences(ours: str, theirs: str) -> np.ndarray:
        tables = [vars(lesson) | {"sampled": lesson.rollout.logprobs} for lesson in lessons]
        return np.concatenate([[], *(np.subtract(t[ours], t[theirs]) for t in tables if t[ours] and t[theirs])])

    found = {
        "entropy": -np.fromiter(itertools.chain(*(lesson.rollout.logprobs for lesson in lessons)), float),
        f"kl/{reference_name}": differences("sampled", "reference"),
        "drift/sampling": abs(differences("old", "sampled")),
        "drift/updates": abs(differences("latest", "old")),
        "value/loss": differences("values", "returns") ** 2 / 2,
    }
    found = {name: values[np.isfinite(values)] for name, values in found.items()}
    return {name: float(values.mean()) for name, values in found.items() if len(values)}


def _joined(groups: Sequence[Lessons]) -> Lessons:
    return list(itertools.chain(*groups))
