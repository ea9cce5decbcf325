"""Advantages: how much better each sample did than the others of its group."""

import math
import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """GRPO's: each reward less the group's mean, over the group's standard deviation.

    Rewards that differ only by rounding give exactly zero, because Adam would scale any residue up to a full step.
    """
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-4) for reward in rewards]
