"""Computes advantages: how much better a sample, or a token, did than was to be expected."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np


def tied(rewards: Sequence[float]) -> bool:
    """Tells whether rewards are equal but for rounding, whose residue Adam would scale up to a full step."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)


def centred(rewards: Sequence[float]) -> list[float]:
    """Subtracts the group's mean from each reward, as Dr. GRPO does."""
    mean = statistics.fmean(rewards)
    return [0.0] * len(rewards) if tied(rewards) else [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    """Centres the rewards and divides them by the group's standard deviation, as GRPO does."""
    deviation = statistics.stdev(rewards)
    return [advantage / (deviation + 1e-4) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Subtracts the mean of the other rewards from each, as RLOO does."""
    return [advantage * len(rewards) / (len(rewards) - 1) for advantage in centred(rewards)]


def no_advantage(rewards: Sequence[float]) -> list[float]:
    """Returns zeros. Distillation uses it, since only the teacher counts there."""
    return [0.0] * len(rewards)


def gae(rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Computes generalised advantage estimates from a reward and a value for each token of a finished episode."""
    errors = [r + gamma * after - value for r, value, after in zip(rewards, values, [*values[1:], 0.0], strict=True)]
    return list(itertools.accumulate(reversed(errors), lambda later, error: error + gamma * lam * later))[::-1]


def whitened(episodes: Sequence[Sequence[float]]) -> list[list[float]]:
    """Scales advantages to mean 0 and standard deviation 1 over all tokens of the batch."""
    tokens = np.concatenate(episodes)
    if tied([tokens.min(), tokens.max()]):
        return [[0.0] * len(episode) for episode in episodes]
    mean, deviation = tokens.mean(), tokens.std() + 1e-8
    return [((np.array(episode) - mean) / deviation).tolist() for episode in episodes]


def overlong_penalty(length: int, limit: int, margin: int) -> float:
    """Returns DAPO's length penalty, which falls from 0 to -1 over the last `margin` tokens before the limit."""
    return min(0.0, (limit - margin - length) / margin) if margin else 0.0
