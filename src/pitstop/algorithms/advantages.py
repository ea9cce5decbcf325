"""Computes advantages: how much better a sample, or a token, did than was to be expected."""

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


def standardised(rewards: Sequence[float], eps: float = 1e-4) -> list[float]:
    """Centres the rewards and divides them by the group's standard deviation, as GRPO does."""
    deviation = statistics.stdev(rewards)
    return [advantage / (deviation + eps) for advantage in centred(rewards)]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Subtracts the mean of the other rewards from each, as RLOO does."""
    return [advantage * len(rewards) / (len(rewards) - 1) for advantage in centred(rewards)]


def leave_one_out_standardised(rewards: Sequence[float], eps: float = 1e-4) -> list[float]:
    """Divides RLOO's advantage by the standard deviation of the other rewards, unless they are tied, as in NeMo RL."""
    advantages = leave_one_out(rewards)
    for place in range(len(rewards)):
        others = np.delete(rewards, place)
        if not tied([others.min(), others.max()]):
            advantages[place] /= float(others.std(ddof=1)) + eps
    return advantages


def no_advantage(rewards: Sequence[float]) -> list[float]:
    """Returns zeros. Distillation uses it, since only the teacher counts there."""
    return [0.0] * len(rewards)


def ones(rewards: Sequence[float]) -> list[float]:
    """Returns ones. Supervised fine-tuning uses it, since every reply counts alike there."""
    return [1.0] * len(rewards)


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Computes generalised advantage estimates from a reward and a value for each token of a finished episode."""
    values = np.asarray(values, float)
    sums = rewards + gamma * np.append(values[1:], 0.0) - values
    # Each token holds the discounted sum of the next `reach` errors, and each round doubles that.
    reach = 1
    while reach < len(sums):
        sums[:-reach] += (gamma * lam) ** reach * sums[reach:]
        reach *= 2
    return sums


def whitened(episodes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Scales advantages to mean 0 and standard deviation 1 over all tokens of the batch."""
    if not episodes or tied([min(map(np.min, episodes)), max(map(np.max, episodes))]):
        return [np.zeros(len(episode)) for episode in episodes]
    tokens = sum(map(len, episodes))
    mean = np.sum([episode.sum() for episode in episodes]) / tokens
    variance = np.sum([np.square(episode - mean).sum() for episode in episodes]) / (tokens - 1)
    return [(episode - mean) / np.sqrt(variance + 1e-8) for episode in episodes]


def stretched(reward: float, low: float, high: float) -> float:
    """Clamps a reward to between 0 and 1, and maps those two to `low` and `high`."""
    return low + (high - low) * min(max(reward, 0.0), 1.0)


def overlong_penalty(length: int, limit: int, margin: int) -> float:
    """Returns DAPO's length penalty, which falls from 0 to -1 over the last `margin` tokens before the limit."""
    return min(0.0, (limit - margin - length) / margin) if margin else 0.0
