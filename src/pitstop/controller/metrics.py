"""Turns what happens in a run into rows, for its folder, its display and its trackers."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pitstop.controller.thumbnails import save_thumbnails
from pitstop.controller.train_step import TrainStep
from pitstop.messages import Usage
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.rollout.episode import summary
from pitstop.run_folder import Rows, RunFolder, repeated
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example


class Stopwatch:
    """Adds up the time that one step spends in each phase, and shows the phase on the console."""

    def __init__(self, progress: Progress) -> None:
        self.times = {"time/began": time.time()}
        self._progress, self._began = progress, time.perf_counter()
        self._open: Counter[str] = Counter()
        self._since: dict[str, float] = {}

    @contextmanager
    def timed(self, phase: str, key: str | None = None) -> Iterator[None]:
        """Times a phase. Where it overlaps itself, as rollouts may, the time counts once."""
        self._progress.doing(phase)
        key = key or f"time/{phase}"
        self._since.setdefault(key, time.perf_counter())
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                self.times[key] = self.times.get(key, 0.0) + time.perf_counter() - self._since.pop(key)

    @contextmanager
    def paused(self, phase: str) -> Iterator[None]:
        """Leaves the time of a phase that is no part of a step out of the step's."""
        self._progress.doing(phase)
        times, began = dict(self.times), time.perf_counter()
        try:
            yield
        finally:
            pause = time.perf_counter() - began
            self.times, self._began = times | {"time/began": times["time/began"] + pause}, self._began + pause

    def stop(self) -> None:
        """Ends the step's time, unless it has ended already."""
        self.times.setdefault("time/step", time.perf_counter() - self._began)


def trainer_metrics(usage: Usage, seconds: float) -> dict[str, float]:
    """Returns the metrics of what the trainer has done in so many seconds."""
    metrics = {}
    if usage.tokens:
        metrics["tokens/trained_per_s"] = usage.tokens / seconds
        if usage.peak_flops:
            metrics["mfu"] = usage.flops / seconds / sum(usage.peak_flops.values())
    total, tokens = usage.entropy
    if tokens:
        metrics["entropy"] = total / tokens
    if usage.peak_bytes:
        metrics["memory/trainer_gib"] = usage.peak_bytes / 2**30
    return metrics


def generation_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Returns when the episodes were sampled, and how fast. Time in which none was under way does not count."""
    spans = sorted({(episode.began, episode.ended) for episode in episodes})
    seconds, reached = 0.0, spans[0][0]
    for began, ended in spans:
        seconds += max(0.0, ended - max(began, reached))
        reached = max(reached, ended)
    metrics = {"time/generation_began": spans[0][0], "time/generation_ended": reached}
    if seconds:
        metrics["tokens/generated_per_s"] = sum(episode.sampled_count for episode in episodes) / seconds
    return metrics


class MetricsLogger:
    """Sends a run's rows to its folder, the console and the trackers."""

    def __init__(self, folder: RunFolder, progress: Progress, trackers: Trackers, multi_turn: bool) -> None:
        self.folder, self.progress, self._trackers, self._multi_turn = folder, progress, trackers, multi_turn
        self._unwritten: list[tuple[Rows, list[dict[str, Any]]]] = []

    def stepped(self, step: TrainStep, metrics: dict[str, Any]) -> None:
        examples = step.counted()
        episodes = list(examples)
        row: dict[str, Any] = {"step": step.number, "samples": len(episodes)}
        if episodes:  # a user's own loop may take a step without any
            staleness = step.number - 1 - min(min(episode.distinct_versions) for episode in episodes)
            row |= summary(episodes, self._multi_turn) | {"staleness/max": staleness} | generation_metrics(episodes)
        row |= step.metrics() | metrics
        samples = [self._sample(step.number, *pair) for pair in examples.items()]
        self._unwritten.append(("rollouts", samples))
        save_thumbnails(self.folder.path, episodes)
        self._log_step(row)

    def _log_step(self, row: dict[str, Any]) -> None:
        self._unwritten.append(("metrics", [row]))
        self.write()
        self.progress.stepped(row)
        self._trackers.stepped(row)

    def write(self) -> None:
        """Writes the last step's rows, or those of them that an earlier attempt could not."""
        while self._unwritten:
            self.folder.append(*self._unwritten[0])
            del self._unwritten[0]

    def evaluated(self, row: dict[str, Any], samples: Sequence[dict[str, Any]]) -> None:
        if samples:
            self.folder.append("eval_samples", ({"step": row["step"]} | sample for sample in samples))
        self.folder.append("eval", [row])
        self.progress.evaluated(row)
        self._trackers.evaluated(row)

    def _sample(self, step: int, episode: Episode, example: Example) -> dict[str, Any]:
        return {
            "step": step,
            **episode.row(self._multi_turn),
            "advantage": example.mean_advantage,
            "versions": repeated((s.version, s.stop - s.start) for each in episode.segments for s in each.spans),
        }
