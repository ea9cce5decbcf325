"""Reads a run's folder into what its page shows."""

import json
import tomllib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.errors import InputError
from pitstop.report.curves import Curves, read_curves
from pitstop.report.samples import Samples, read_samples
from pitstop.report.settings import public_settings
from pitstop.report.timeline import MAX_STEPS, Timeline, timeline_of
from pitstop.run_folder import FORMAT, OLDEST_FORMAT, RowFile, read_marker


@dataclass(frozen=True)
class Record:
    """Holds all that a page shows of one run."""

    name: str
    finished: bool
    settings: dict[str, str]
    metrics: Curves
    validation: Curves
    timeline: Timeline
    samples: Samples
    notes: list[str]  # which settings changed, and what was left out


def read_record(path: Path, name: str, room: int) -> Record:
    """Reads the run in `path`. Its samples may take `room` bytes of the page."""
    finished = _is_finished(path)
    config = path / "config.toml"
    settings = public_settings(_loaded(config, tomllib.loads)) if config.exists() else {}
    files = metrics, validation, rollouts = [
        RowFile(path / f"{rows}.jsonl") for rows in ("metrics", "eval", "rollouts")
    ]
    curves, evaluations = read_curves(metrics), read_curves(validation)
    again = RowFile(metrics.path)  # its damaged lines are counted already
    timeline = timeline_of(list(filter(None, map(again.parsed, deque(again.lines(), MAX_STEPS)))))
    samples = read_samples(rollouts, settings.get("rollout.samples"), room)
    texts = {
        key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False, default=str) for key, v in settings.items()
    }
    notes = [*(f"{change}." for change in read_marker(path).changes), *_notes(curves, samples, files)]
    return Record(name, finished, texts, curves, evaluations, timeline, samples, notes)


def _is_finished(path: Path) -> bool:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder; give the folder that the run's `out` names")
    if not (path / "run.json").exists():
        inside = " ".join(sorted(str(marker.parent) for marker in path.glob("*/run.json"))[:5])
        hint = f". These are: {inside}" if inside else ""
        raise InputError(f"{path} is not a run: it has no run.json{hint}")
    match _loaded(path / "run.json", json.loads):
        case {"format": int(found)} if found > FORMAT:
            raise InputError(f"{path} holds a run of format {found}, and this Pitstop reads up to {FORMAT}; upgrade it")
        case {"format": int(found)} if found < OLDEST_FORMAT:
            raise InputError(f"{path} holds a run of format {found}, and this Pitstop reads from {OLDEST_FORMAT} on")
        case {"format": int(), **rest}:
            return bool(rest.get("finished"))
    raise InputError(f"{path} is not a run: its run.json gives no format")


def _loaded(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _notes(curves: Curves, samples: Samples, files: list[RowFile]) -> Iterator[str]:
    for metric, step in curves.not_finite.items():
        yield f"{metric} was NaN or infinite, first at step {step:,}. Such values are not drawn."
    if curves.rows_per_point > 1:
        yield f"Each point of a curve stands for {curves.rows_per_point:,} steps."
    if len(curves.points) > MAX_STEPS:
        yield f"The timeline has the last {MAX_STEPS} steps."
    if (shown := sum(len(group["samples"]) for group in samples.groups)) < samples.total:
        steps = len({group["step"] for group in samples.groups})
        yield (
            f"This page has {shown:,} of the {samples.total:,} samples in rollouts.jsonl: "
            f"the first groups of {steps:,} of its {samples.steps:,} steps."
        )
    yield from (f"Damaged lines left out of {file.path.name}: {file.damaged:,}." for file in files if file.damaged)
