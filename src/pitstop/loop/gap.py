"""How far the trainer's logprobs are from an engine's, and what it means if that is too far."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pitstop.config import Config
from pitstop.errors import LogprobGapError

# On the mean over a step's tokens. One token can be far off in a sound run, as when a router's choice flips.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


@dataclass(frozen=True)
class Gap:
    """On tokens that the trainer's version sampled."""

    tokens: int = 0
    total: float = 0.0
    max: float = 0.0

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float], versions: Sequence[int], version: int) -> Self:
        gaps = np.abs(np.subtract(ours, theirs))[np.equal(versions, version)]
        return cls(len(gaps), float(gaps.sum()), float(gaps.max(initial=0)))

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else 0.0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tokens + other.tokens, self.total + other.total, max(self.max, other.max))


def gap_tolerance(config: Config, engine_dtypes: Iterable[str]) -> float:
    if config.algorithm.max_logprob_gap:
        return config.algorithm.max_logprob_gap
    exact = all(dtype in ("float32", "float") for dtype in (config.dtype, *engine_dtypes))
    return (_FLOAT32_TOLERANCE if exact else _HALF_TOLERANCE) / min(1, config.rollout.temperature)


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
