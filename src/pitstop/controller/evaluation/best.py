"""Keeps the model of a run's best evaluation in `best/`.

A run that goes back to a checkpoint loses its later rows, and then needs the model that was best before them. So a
model that has been beaten waits in `earlier-best/` for as long as a checkpoint could bring it back. Each model's folder
has a copy of its row, and counts only while that row is in eval.jsonl. So `settle` can mend what any kill has left.
"""

import asyncio
import ctypes
import json
import os
import shutil
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pitstop.controller.checkpoint import checkpoints_of, step_of, sync
from pitstop.errors import InputError
from pitstop.run_folder import BEST, BEST_ROW, Row, RunFolder, is_finite

Save = Callable[[Path], Awaitable[None]]  # writes the evaluated model's weights into that folder
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_loss(metric: str) -> bool:
    """Says whether less of the metric is better."""
    return metric.rpartition("/")[2] == "loss"


def best_of(rows: Iterable[Row], metric: str) -> Row | None:
    """Returns the best of the rows that have the metric. Of equal ones, it is the first."""
    sign = -1 if is_loss(metric) else 1
    return max((row for row in rows if is_finite(row.get(metric))), key=lambda row: sign * row[metric], default=None)


class BestModel:
    """Writes the models that are best so far, and puts the right one in `best/`."""

    def __init__(self, folder: RunFolder, metric: str | None) -> None:
        """Without a `metric`, the models that the run has kept before are ranked as they were then."""
        self._folder, self._metric = folder, metric
        self._best, self._earlier = folder.path / BEST, folder.path / f"earlier-{BEST}"

    def row(self) -> Row | None:
        """Returns the row of the model in `best/`."""
        return _row_in(self._best)

    async def add(self, row: Row, save: Save) -> None:
        """Writes a model beside `best/`. Call `settle` once its row is in eval.jsonl."""
        with self._folder.model(path := self._earlier / "new") as partial:
            await save(partial)
        await asyncio.to_thread(self._seal, path, row)

    def settle(self) -> None:
        """Puts the model of the best row in `best/`, and removes those that can never be best again."""
        folders = [self._best, *self._earlier.glob("*")]
        rows = {path: row for path in folders if (row := _row_in(path))}
        if self._metric and self._best.exists() and self._best not in rows:
            raise InputError(f"eval.keep_best needs the place of {self._best}, which it has not written; move that")
        stands = {_key(row) for row in self._folder.rows("eval")} if rows else set()
        kept = sorted((row for row in rows.values() if _key(row) in stands), key=_key)
        best = self._best_of(kept)
        for path, row in rows.items():
            if row is best and path != self._best:
                self._folder.flush()  # or a power cut could take the row and leave the model
                _exchange(path, self._best)
        if not best and self._best in rows:
            self._earlier.mkdir(exist_ok=True)
            self._best.rename(self._earlier / "undone")

        steps = map(step_of, checkpoints_of(self._folder.path))
        needed = {_key(row) for step in steps if (row := self._best_of([r for r in kept if r["step"] <= step]))}
        for path in list(self._earlier.glob("*")):
            if not ((found := _row_in(path)) and _key(found) in needed):
                (path / BEST_ROW).unlink(missing_ok=True)  # first, so that half a model is never taken for one
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.rename(path.with_name(f"step-{found['step']:06}"))
        with suppress(OSError):  # it is not empty, or was never made
            self._earlier.rmdir()

    def _seal(self, path: Path, row: Row) -> None:
        """Adds the row to a model's folder once all else is on disk."""
        for each in path.rglob("*"):
            sync(each)
        (path / BEST_ROW).write_text(json.dumps(row | {"keep_best": self._metric}) + "\n")
        for each in (path / BEST_ROW, path, path.parent):
            sync(each)

    def _best_of(self, rows: list[Row]) -> Row | None:
        """Falls back on the newest, which was the best by the metric that the run had then."""
        return (best_of(rows, self._metric) if self._metric else None) or (rows[-1] if rows else None)


def restore_best(folder: RunFolder, metric: str | None, say: Callable[[str], None]) -> None:
    """Makes `best/` agree with the rows that a rewind has left."""
    best = BestModel(folder, metric)
    best.settle()
    if metric and (row := best_of(folder.rows("eval"), metric)) and row[metric] != (best.row() or {}).get(metric):
        say(f"step {row['step']} has the best {metric} so far, but its model was not kept, so best/ will not have it")


def _key(row: Row) -> tuple[int, float]:
    """Tells a row from any other. A step may be evaluated twice, or taken again."""
    return row["step"], row.get("time/began", 0.0)


def _row_in(folder: Path) -> Row | None:
    try:
        return json.loads((folder / BEST_ROW).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _exchange(new: Path, old: Path) -> None:
    """Moves `new` to the place of `old`, and `old` beside where `new` was. Most file systems do it in one step."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(old), _RENAME_EXCHANGE) == 0:
        return
    with suppress(FileNotFoundError):
        old.rename(new.with_name(f"{new.name}.beaten"))
    new.rename(old)
