"""Turns what happens in a run into rows, for its folder, its display and its trackers."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pitstop.controller.train_step import Examples
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.rollout.episode import summary
from pitstop.run_folder import Rows, RunFolder, repeated
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example


class MetricsLogger:
    """Times a step's phases, and sends its rows to the run's folder, the console and the trackers."""

    def __init__(self, folder: RunFolder, progress: Progress, trackers: Trackers, multi_turn: bool) -> None:
        self.folder, self._progress, self._trackers, self._multi_turn = folder, progress, trackers, multi_turn
        self._unwritten: list[tuple[Rows, list[dict[str, Any]]]] = []
        self.begin_step()

    def begin_step(self) -> None:
        self._began, self._times = time.perf_counter(), {"time/began": time.time()}

    @contextmanager
    def timed(self, phase: str, key: str | None = None) -> Iterator[None]:
        self._progress.doing(phase)
        began = time.perf_counter()
        try:
            yield
        finally:
            self._times[key or f"time/{phase}"] = time.perf_counter() - began

    def stepped(self, step: int, examples: Examples, metrics: dict[str, Any]) -> None:
        episodes = list(examples)
        row = {
            "step": step,
            "samples": len(episodes),
            **summary(episodes, self._multi_turn),
            **metrics,
            "staleness/max": step - 1 - min(min(episode.distinct_versions) for episode in episodes),
            **self._times,
            "time/step": time.perf_counter() - self._began,
            "time/generation_began": min(episode.began for episode in episodes),
            "time/generation_ended": max(episode.ended for episode in episodes),
        }
        self._unwritten += [("rollouts", [self._sample(step, *pair) for pair in examples.items()]), ("metrics", [row])]
        self.write()
        self._progress.stepped(row)
        self._trackers.stepped(row)

    def write(self) -> None:
        """Writes the last step's rows, or those of them that an earlier attempt could not."""
        while self._unwritten:
            self.folder.append(*self._unwritten[0])
            del self._unwritten[0]

    def evaluated(self, step: int, episodes: Sequence[Episode], left_out: int) -> None:
        sound = [episode for episode in episodes if not episode.failed]
        counts = {"tasks": len(sound), "left_out": left_out, "episode/failed": len(episodes) - len(sound)}
        row = {"step": step} | counts | summary(sound, self._multi_turn)
        self.folder.append("eval", [row])
        self._progress.evaluated(row)
        self._trackers.evaluated(row)

    def _sample(self, step: int, episode: Episode, example: Example) -> dict[str, Any]:
        return {
            "step": step,
            **episode.row(self._multi_turn),
            "advantage": example.mean_advantage,
            "versions": repeated((s.version, s.stop - s.start) for each in episode.segments for s in each.spans),
        }
