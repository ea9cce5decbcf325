"""Works out when a run generated, trained and refitted, in seconds from the first step shown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from pitstop.run_folder import Row, is_finite

MAX_STEPS = 300
_PAUSE_STEPS = 3  # an interval between two steps is a pause, and is closed up, once it is this many steps long
_NEEDED = {"step", "began", "generation_began", "generation_ended"}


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


def timeline_of(rows: Sequence[Row]) -> Timeline:
    """Lays out the steps by their clock times. A row that lacks those is left out."""
    timed = [(row["step"], times) for row in rows if (times := _times(row)).keys() >= _NEEDED]
    timeline, end, origin = Timeline(), 0.0, None
    lanes: list[float] = []  # when each is free
    longest = _PAUSE_STEPS * statistics.median([times["step"] for _, times in timed] or [0])
    for step, times in timed:
        wait, train, refit = (times.get(phase, 0.0) for phase in ("rollout", "train", "refit"))
        began, asked = times["began"], times["generation_began"]
        if origin is None or began - origin < end - longest:  # another machine's clock may be behind
            origin = min(began, asked) - end
        elif (pause := min(began, asked) - origin - end) > longest:
            timeline.pauses.append((end, pause))
            origin += pause
        start, generation = began - origin, (asked - origin, times["generation_ended"] - asked)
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
    return {
        key.removeprefix("time/"): value for key, value in row.items() if key.startswith("time/") and is_finite(value)
    }
