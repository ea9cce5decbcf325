"""Advantages: how much better a sample, or a token, did than was to be expected."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np


def tied(rewards: Sequence[float]) -> bool:
    """Rewards that differ only by rounding count as equal, because Adam would scale any residue up to a full step."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def centred(rewards: Sequence[float]) -> list[float]:
    """Dr. GRPO's: each reward less its group's mean."""
    mean = statistics.fmean(rewards)
    return [0.0] * len(rewards) if tied(rewards) else [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    """GRPO's: the same, over the group's standard deviation."""
    deviation = statistics.stdev(rewards)
    return [advantage / (deviation + 1e-4) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """RLOO's: each reward less the mean of the others."""
    return [advantage * len(rewards) / (len(rewards) - 1) for advantage in centred(rewards)]


def no_advantage(rewards: Sequence[float]) -> list[float]:
    """Distillation's: only the teacher counts."""
    return [0.0] * len(rewards)


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Generalised advantage estimation, from a reward and a value for each token of a finished episode."""
    errors = [r + gamma * after - value for r, value, after in zip(rewards, values, [*values[1:], 0.0], strict=True)]
    return list(itertools.accumulate(reversed(errors), lambda later, error: error + gamma * lam * later))[::-1]


def whitened(episodes: Sequence[Sequence[float]]) -> list[list[float]]:
    """With mean 0 and deviation 1 over all tokens of the batch."""
    tokens = np.concatenate(episodes)
    if tied([tokens.min(), tokens.max()]):
        return [[0.0] * len(episode) for episode in episodes]
    mean, deviation = tokens.mean(), tokens.std() + 1e-8
    return [((np.array(episode) - mean) / deviation).tolist() for episode in episodes]


def overlong_penalty(length: int, limit: int, margin: int) -> float:
    """DAPO's: it falls from 0 to -1 over the last `margin` tokens before the limit."""
    return min(0.0, (limit - margin - length) / margin) if margin else 0.0
