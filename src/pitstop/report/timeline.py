"""When a run generated, trained and refitted, in seconds from the first step shown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from pitstop.run_folder import Row, is_finite

MAX_STEPS = 300
_PAUSE_STEPS = 3  # an interval between two steps is a pause, and is closed up, once it is this many steps long


@dataclass(frozen=True)
class PhaseSpan:
    phase: str
    step: int
    start: float
    seconds: float
    lane: int = 0  # batches that are generated at the same time each have their own


@dataclass
class Timeline:
    spans: list[PhaseSpan] = field(default_factory=list)
    pauses: list[tuple[float, float]] = field(default_factory=list)  # where, and how long it really was


def timeline_of(rows: Sequence[Row]) -> Timeline:
    """Steps without a clock time are laid end to end, and generate while the trainer waits."""
    timed = [(row["step"], times) for row in rows if "step" in (times := _times(row))]
    timeline, end, origin = Timeline(), 0.0, None
    lanes: list[float] = []  # when each is free
    longest = _PAUSE_STEPS * statistics.median([times["step"] for _, times in timed] or [0])
    for step, times in timed:
        wait, train, refit = (times.get(phase, 0.0) for phase in ("rollout", "train", "refit"))
        start, generation = end, (end, wait)
        if (began := times.get("began")) is not None:
            asked = times.get("generation_began", began)
            if origin is None or began - origin < end - longest:  # another machine's clock may be behind
                origin = min(began, asked) - end
            elif (pause := min(began, asked) - origin - end) > longest:
                timeline.pauses.append((end, pause))
                origin += pause
            start, generation = began - origin, (asked - origin, times.get("generation_ended", began + wait) - asked)
        end = start + times["step"]
        lane = next((lane for lane, free in enumerate(lanes) if free <= generation[0]), len(lanes))
        lanes[lane : lane + 1] = [sum(generation)]
        timeline.spans += [
            PhaseSpan("generation", step, *generation, lane),
            PhaseSpan("rollout", step, start, wait),
            PhaseSpan("train", step, start + wait, train),
            PhaseSpan("refit", step, end - refit, refit),
        ]
    return timeline


def _times(row: Row) -> dict[str, float]:
    return {key[5:]: value for key, value in row.items() if key.startswith("time/") and is_finite(value)}
