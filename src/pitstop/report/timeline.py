"""Works out when a run did what, in seconds from the first step shown."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pitstop.run_folder import Row, is_finite

MAX_STEPS = 300
_PAUSE_STEPS = 3  # an interval between two steps is a pause, and is closed up, once it is this many steps long
_NOTICEABLE = 0.01  # of a step


@dataclass(frozen=True)
class PhaseSpan:
    """Says when one phase of one step ran. The page draws it as a bar."""

    phase: str
    step: int
    start: float
    seconds: float
    lane: int = 0  # batches that are generated at the same time each have their own


@dataclass
class Timeline:
    """Holds the bars of a run's last steps, and the pauses that were closed up between them."""

    spans: list[PhaseSpan] = field(default_factory=list)
    pauses: list[tuple[float, float]] = field(default_factory=list)  # where, and how long it really was


def timeline_of(rows: Sequence[Row], evaluations: Sequence[Row] = ()) -> Timeline:
    """Lays out the steps, and the evaluations among them, by their clock times. A row that lacks those is left out."""
    steps = _timed(rows, "step")
    if not steps:
        return Timeline()
    usual = statistics.median(times["step"] for _, times in steps)
    validated = [each for each in _timed(evaluations, "eval") if each[0] >= steps[0][0] - 1]
    timeline, end, origin = Timeline(), 0.0, None
    lanes: list[float] = []  # when each is free
    for step, times in sorted(steps + validated, key=lambda each: each[0]):
        began = times["began"]
        asked = min(began, times.get("generation_began", began))
        if origin is None or began - origin < end - _PAUSE_STEPS * usual:  # another machine's clock may be behind
            origin, end = asked - end, end + began - asked
        elif (pause := asked - origin - end) > _PAUSE_STEPS * usual:
            timeline.pauses.append((end, pause))
            origin, end = origin + pause, end + began - asked
        if times.keys() >= {"generation_began", "generation_ended"}:
            start, stop = times["generation_began"] - origin, times["generation_ended"] - origin
            lane = next((lane for lane, free in enumerate(lanes) if free <= start), len(lanes))
            lanes[lane : lane + 1] = [stop]
            timeline.spans.append(PhaseSpan("generation", step, start, stop - start, lane))
        for phase, start, seconds in _phases(times, began - origin, end):
            if start - end > _NOTICEABLE * usual:
                timeline.spans.append(PhaseSpan("other", step, end, start - end))
            if seconds:
                timeline.spans.append(PhaseSpan(phase, step, start, seconds))
            end = max(end, start + seconds)
    return timeline


def _phases(times: dict[str, float], start: float, free: float) -> Iterator[tuple[str, float, float]]:
    """Yields each phase of a step or an evaluation, with its start and its length. The one before ended at `free`."""
    if "step" not in times:
        yield "validation", start, times["eval"]
        return
    end, refit = start + times["step"], times.get("refit", 0.0)
    early = min(refit, max(0.0, free - start))  # the wait for a background refit that came before an evaluation
    start, refit = start + early, refit - early
    for phase in ("rollout", "train", "checkpoint"):
        yield phase, start, times.get(phase, 0.0)
        start += times.get(phase, 0.0)
    yield "refit", end - refit, refit


def _timed(rows: Sequence[Row], whole: str) -> list[tuple[int, dict[str, float]]]:
    """Returns the step and the times of each row that says when it began, and how long its `whole` took."""
    timed = []
    for row in rows:
        times = {key.removeprefix("time/"): v for key, v in row.items() if key.startswith("time/") and is_finite(v)}
        if times.keys() >= {"began", whole}:
            timed.append((row["step"], times))
    return timed
