"""One step's learning, for every algorithm: from a batch of groups to the trainer's updates."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from pitstop.algorithms.catalogue import algorithm_of, roles_of
from pitstop.algorithms.credit import Assessor
from pitstop.algorithms.objective import Objective, token_weights
from pitstop.algorithms.schedule import lr_factor
from pitstop.config import Config
from pitstop.loop.lessons import Lesson, by_lesson, diagnostics
from pitstop.loop.proof import Proof
from pitstop.loop.rollouts import Group, is_tied
from pitstop.protocols import Role, Trainer

Lessons = list[Lesson]


class Learning:
    def __init__(self, config: Config, trainer: Trainer) -> None:
        self._config, self._trainer = config, trainer
        self._algorithm, self._roles = algorithm_of(config), roles_of(config)
        self._assess, self._needs_all = Assessor(config), Objective(config).needs_all

    async def step(self, step: int, batch: Sequence[Group], proof: Proof) -> tuple[Lessons, dict[str, Any]]:
        """Returns a lesson for each rollout, and the step's metrics."""
        groups = [[Lesson(rollout, reference=rollout.teacher) for rollout in group] for group in batch]
        kept = [ours for ours, group in zip(groups, batch, strict=True) if not self._left_out(group)]
        await self._assign_credit(kept)
        mini_batches = list(self._mini_batches(kept))
        first, *later = with_signal = [list(filter(self._has_signal, lessons)) for lessons in mini_batches]

        for lesson, logprobs in await self._score(_joined(later), "policy"):
            lesson.old = logprobs
        for lesson, logprobs in await self._accumulate(first, "policy"):
            lesson.old = logprobs  # the policy has not moved yet, so these need no pass of their own
        lessons = _joined(groups)
        gap = await proof.check({lesson.rollout: lesson.old for lesson in lessons})

        settings, epochs = self._config.trainer, self._config.algorithm.epochs
        factor = lr_factor(step, self._config.steps, settings.warmup_steps, settings.schedule)
        norms = [await self._trainer.update(lr := settings.lr * factor)]
        for some in (with_signal * epochs)[1:]:
            for lesson, logprobs in await self._accumulate(some, "policy"):
                lesson.latest = logprobs
            norms.append(await self._trainer.update(lr))
        for some in mini_batches * epochs if self._algorithm.critic else ():
            await self._accumulate(some, "value")
            await self._trainer.update(self._config.algorithm.value_lr * factor, "value")

        silent = [not (self._algorithm.teacher or any(any(each.advantages) for each in group)) for group in groups]
        return lessons, {
            "grad_norm": statistics.fmean(norms),
            "lr": lr,
            "logprob_gap/max": gap.max,
            "logprob_gap/mean": gap.mean,
            "groups/tied": statistics.fmean(silent),
            **diagnostics(lessons, "teacher" if self._algorithm.teacher else "reference"),
        }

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
        credits = self._assess([[lesson.outcome for lesson in group] for group in groups])
        for lesson, credit in zip(lessons, credits, strict=True):
            lesson.advantages, lesson.returns = credit.advantages, credit.returns

    def _mini_batches(self, groups: list[Lessons]) -> Iterator[Lessons]:
        """Of whole groups, so that a prompt is still computed once. Each is averaged on its own."""
        count = max(1, min(self._config.algorithm.mini_batches, len(groups)))
        for start, stop in itertools.pairwise(len(groups) * index // count for index in range(count + 1)):
            lessons = _joined(groups[start:stop])
            lengths = [len(lesson.advantages) for lesson in lessons]
            weights = token_weights(lengths, self._algorithm.average, self._config.rollout.max_tokens)
            for lesson, weight in zip(lessons, weights, strict=True):
                lesson.weight = weight
            yield lessons

    async def _score(self, lessons: Lessons, role: Role) -> list[tuple[Lesson, list[float]]]:
        """Nothing, if the trainer holds no such model."""
        if not (lessons and role in self._roles):
            return []
        segments = [segment for lesson in lessons for segment in lesson.segments]
        return list(by_lesson(lessons, await self._trainer.score(segments, role)))

    async def _accumulate(self, lessons: Lessons, role: Role) -> list[tuple[Lesson, list[float]]]:
        examples = [example for lesson in lessons for example in lesson.examples()]
        return list(by_lesson(lessons, await self._trainer.accumulate(examples, role)))


def _joined(groups: Sequence[Lessons]) -> Lessons:
    return list(itertools.chain(*groups))
