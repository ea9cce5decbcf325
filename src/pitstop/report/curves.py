"""Reduces a run's metrics to a bounded size: curves over steps, and figures for the whole run."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from pitstop.run_folder import RowFile, numbers

MAX_POINTS = 1000
MAX_BYTES = 1_200_000  # rows with many metrics, as for many validation sets, make fewer points


@dataclass
class MetricSummary:
    """Sums up one metric over the rows that have it."""

    last: float = math.nan
    max: float = -math.inf
    mean: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.last, self.max = value, max(self.max, value)
        self.mean += (value - self.mean) / self.count


@dataclass
class Curves:
    """Holds the points to draw, and a summary of each metric."""

    rows_per_point: int
    points: list[dict[str, float]] = field(default_factory=list)
    figures: dict[str, MetricSummary] = field(default_factory=lambda: defaultdict(MetricSummary))
    not_finite: dict[str, int] = field(default_factory=dict)  # the first step at which a metric was not


def read_curves(file: RowFile) -> Curves:
    """Reads a file of metrics into at most MAX_POINTS points, of about MAX_BYTES at most.

    A point that stands for several steps has their mean, or the largest of a metric that is itself a maximum.
    """
    filled = sum(max(MAX_BYTES // MAX_POINTS, len(line)) for line in file.lines())
    curves, rows = Curves(math.ceil(filled / MAX_BYTES) or 1), iter(file)
    while True:
        point: dict[str, MetricSummary] = defaultdict(MetricSummary)
        for row in itertools.islice(rows, curves.rows_per_point):
            for key, value in numbers(row).items():
                if math.isfinite(value):
                    point[key].add(value)
                    curves.figures[key].add(value)
                else:
                    curves.not_finite.setdefault(key, row["step"])
        if not point:
            return curves
        curves.points.append(
            {key: each.max if key == "step" or key.endswith("/max") else each.mean for key, each in point.items()}
        )
