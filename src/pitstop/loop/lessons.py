"""A lesson: a rollout, and what one step finds out about it before learning from it."""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from pitstop.algorithms.credit import Outcome
from pitstop.loop.rollouts import Rollout
from pitstop.protocols import Example, Trajectory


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
