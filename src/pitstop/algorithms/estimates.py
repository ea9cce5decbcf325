"""Estimates a model's mean reward and pass@k from several samples of each task, with confidence intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    """Holds a value and its 95% confidence interval.

    Samples of one task are alike, so it is the tasks that count as independent.
    """

    value: float
    low: float | None
    high: float | None


def mean_of(by_task: Sequence[Sequence[float]]) -> Estimate:
    """Estimates the mean, with an interval by the normal approximation. One task gives no interval."""
    means = [statistics.fmean(values) for values in by_task]
    mean = statistics.fmean(means)
    if len(means) < 2:
        return Estimate(mean, None, None)
    margin = _Z * statistics.stdev(means) / math.sqrt(len(means))
    return Estimate(mean, mean - margin, mean + margin)


def pass_at(k: int, by_task: Sequence[Sequence[bool]]) -> Estimate:
    """Estimates without bias the chance that one of k samples passes.

    The interval is Wilson's, which stays wide where all tasks agree.
    """
    share = statistics.fmean(1 - math.comb(len(each) - sum(each), k) / math.comb(len(each), k) for each in by_task)
    weight = _Z**2 / len(by_task)
    centre, margin = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return Estimate(share, max(0, (centre - margin) / (1 + weight)), min(1, (centre + margin) / (1 + weight)))
