"""Reads a run's folder into what its page shows."""

import base64
import json
import tomllib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.errors import InputError
from pitstop.images import IMAGE_MARK
from pitstop.report.curves import Curves, read_curves
from pitstop.report.samples import EVERYTHING, Samples, Selection, embedded, read_samples
from pitstop.report.settings import flat_settings
from pitstop.report.timeline import MAX_STEPS, Timeline, timeline_of
from pitstop.run_folder import (
    BEST,
    BEST_ROW,
    FORMAT,
    OLDEST_FORMAT,
    Row,
    RowFile,
    is_finite,
    read_marker,
    rows_by_set,
    thumbnail_path,
)


@dataclass(frozen=True)
class Best:
    """Says which evaluation's model is in best/, and by what it was chosen."""

    step: int
    metric: str
    value: float


@dataclass(frozen=True)
class Record:
    """Holds all that a page shows of one run, apart from its settings."""

    name: str
    folder: str  # as it was given, for the commands that the page suggests
    finished: bool
    metrics: Curves
    validation: Curves
    sets: list[str]  # of validation
    best: Best | None
    timeline: Timeline
    samples: Samples
    validation_samples: Samples
    notes: list[str]  # which settings changed, and what was left out
    thumbnails: dict[str, str]  # as data URLs, by their images' names


def read_record(path: Path, name: str, room: int, selection: Selection = EVERYTHING) -> Record:
    """Reads the run in `path`. Its samples may take `room` bytes of the page, and those of validation a third of it."""
    finished = _is_finished(path)
    settings, changes = read_settings(path), read_marker(path).changes
    names = ("metrics", "eval", "rollouts", "eval_samples")
    files = metrics, validation, rollouts, answers = [RowFile(path / f"{rows}.jsonl") for rows in names]
    curves, evaluations = read_curves(metrics), read_curves(validation)
    timeline = timeline_of(_last_rows(metrics), _last_rows(validation))

    def group_size(step: int) -> Any:
        later = (change.was for change in changes if change.key == "rollout.samples" and change.step > step)
        return next(later, settings.get("rollout.samples"))

    validation_samples = read_samples(answers, lambda _: None, room // 3, selection)
    samples = read_samples(rollouts, group_size, room - len(embedded(validation_samples)), selection)
    notes = [*(f"{change}." for change in changes), *_notes(curves, evaluations, files)]
    sets, best = list(rows_by_set(evaluations.figures)), _best(path / BEST / BEST_ROW)
    thumbnails = _thumbnails(path, [*samples.groups, *validation_samples.groups], room // 3)
    return Record(
        name,
        str(path),
        finished,
        curves,
        evaluations,
        sets,
        best,
        timeline,
        samples,
        validation_samples,
        notes,
        thumbnails,
    )


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the run's settings by dotted key, with their secrets."""
    config = path / "config.toml"
    return flat_settings(_loaded(config, tomllib.loads)) if config.exists() else {}


def _thumbnails(run: Path, groups: list[Row], room: int) -> dict[str, str]:
    """Returns those that the run has kept of the groups' images, as far as they fit, from the last step back."""
    found = {}
    for name in dict.fromkeys(IMAGE_MARK.findall(str(sorted(groups, key=lambda group: -group["step"])))):
        with suppress(OSError):
            url = f"data:image/jpeg;base64,{base64.b64encode(thumbnail_path(run, name).read_bytes()).decode()}"
            if (room := room - len(url)) < 0:
                break
            found[name] = url
    return found


def _best(path: Path) -> Best | None:
    with suppress(OSError, ValueError):  # a run that is going may be replacing it
        match json.loads(path.read_bytes()):
            case {"step": int(step), "keep_best": str(metric), **row} if is_finite(value := row.get(metric)):
                return Best(step, metric, value)
    return None


def _last_rows(file: RowFile) -> list[Row]:
    again = RowFile(file.path)  # its damaged lines are counted already
    return list(filter(None, map(again.parsed, deque(again.lines(), MAX_STEPS))))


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


def _notes(curves: Curves, validation: Curves, files: list[RowFile]) -> Iterator[str]:
    for prefix, each in (("", curves), ("In validation, ", validation)):
        for metric, step in each.not_finite.items():
            yield f"{prefix}{metric} was NaN or infinite, first at step {step:,}. Such values are not drawn."
    for rows, each in (("steps", curves), ("evaluations", validation)):
        if each.rows_per_point > 1:
            yield f"Each point of a curve stands for {each.rows_per_point:,} {rows}."
    if len(curves.points) > MAX_STEPS:
        yield f"The timeline has the last {MAX_STEPS} steps."
    yield from (f"Damaged lines left out of {file.path.name}: {file.damaged:,}." for file in files if file.damaged)
