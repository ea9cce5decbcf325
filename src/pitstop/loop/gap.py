"""How far the trainer's logprobs are from an engine's, and what it means if that is too far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pitstop.config import Config
from pitstop.errors import LogprobGapError

# Limits on the mean over a step's tokens, at temperature 1. In half precision, a sound run's mean depends on its model.
_FLOAT32_LIMIT = 1e-3
_FIRST_LIMIT = 0.25  # while there is no baseline; a sound 8B model has 0.05, and other weights give more than 1
_JUMP = 4  # times the baseline
_LOWEST_LIMIT, _HIGHEST_LIMIT = 0.05, 0.5
_OUTLIER = 4.0  # one token can be this far off in a sound run, as when a router's choice flips


@dataclass(frozen=True)
class Gap:
    """Sums the logprob differences on tokens that the trainer's version sampled, and that the trainer could score."""

    tokens: int = 0
    total: float = 0.0
    max: float = 0.0

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float], versions: Sequence[int], version: int) -> Self:
        gaps = np.abs(np.subtract(ours, theirs))[np.equal(versions, version) & np.isfinite(ours)]
        return cls(len(gaps), float(gaps.sum()), float(gaps.max(initial=0)))

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else 0.0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tokens + other.tokens, self.total + other.total, max(self.max, other.max))


class Baseline:
    """Remembers the highest mean gap of the run's earlier steps, which is what rounding alone has been seen to give."""

    def __init__(self, earlier: Iterable[float] = ()) -> None:
        self.highest = max(earlier, default=0.0)

    def add(self, gap: Gap) -> None:
        self.highest = max(self.highest, gap.mean)


def gap_tolerance(config: Config, engine_dtypes: Iterable[str], baseline: Baseline, tokens: int) -> float:
    """Returns the largest mean gap over so many tokens that passes."""
    if config.algorithm.max_logprob_gap:
        return config.algorithm.max_logprob_gap
    sharpening = 1 / min(1, config.rollout.temperature)
    if all(dtype in ("float32", "float") for dtype in (config.dtype, *engine_dtypes)):
        return _FLOAT32_LIMIT * sharpening
    if baseline.highest:
        limit = min(max(_JUMP * baseline.highest, _LOWEST_LIMIT * sharpening), _HIGHEST_LIMIT * sharpening)
    else:
        limit = _FIRST_LIMIT * sharpening
    return limit + min(_OUTLIER / tokens, limit)


def check_gap(gap: Gap, tolerance: float, step: int, replica: str) -> None:
    if gap.mean <= tolerance:
        return
    if step == 1:
        cause = (
            "it computes another model from the same weights (quantisation, another config, a wrong mapping of "
            "tensors), or it changes the distribution it samples (penalties, top-p, logprobs before temperature)"
        )
    else:
        cause = (
            "it kept something from older weights, such as a cache or a repacked copy, or something else wrote to it"
        )
    raise LogprobGapError(
        f"step {step}: {replica}'s logprobs differ from the trainer's by {gap.mean:.3g} on average "
        f"(at most {gap.max:.3g}, over {gap.tokens} tokens), past the tolerance of {tolerance:.3g}.\n"
        f"Most likely {cause}. If the gap is expected, raise algorithm.max_logprob_gap."
    )
