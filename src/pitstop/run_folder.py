"""Reads and writes a run's folder: its files of rows, its run.json, its lock and its final model.

docs/training.md describes what the folder holds.
"""

import fcntl
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeGuard

import msgspec
import tomli_w

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.end_of_turn import add_end_of_turn
from pitstop.models.huggingface import add_tokenizer

Row = dict[str, Any]
FORMAT, OLDEST_FORMAT = 3, 2
START_ANEW = "choose another folder with out=..., or remove that one"
_MARKER = "run.json"
BEST, BEST_ROW = "best", "best.json"  # the folder of the best model, and the file in it that has its row
Rows = Literal["metrics", "rollouts", "eval", "eval_samples"]


class RowFile:
    """Reads a JSON Lines file of a run, which may still be growing, and counts its damaged lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = 0  # lines that were not rows

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the whole lines from `offset` on. A last line without its end is still being written."""
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(offset)
                yield from (line for line in file if line.endswith(b"\n"))

    def parsed(self, line: bytes) -> Row | None:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
        if line.strip():
            self.damaged += 1
        return None

    def __iter__(self) -> Iterator[Row]:
        return filter(None, map(self.parsed, self.lines()))


def numbers(row: Row) -> dict[str, float]:
    """Returns the values that belong on a chart over steps, which words and clock times do not."""
    return {key: v for key, v in row.items() if isinstance(v, int | float) and not key.endswith(("began", "_ended"))}


def rows_by_set(row: Row) -> dict[str, Row]:
    """Returns each set's part of a row of eval.jsonl, without the `sets/NAME/` before its keys."""
    prefixes = [key.removesuffix("tasks") for key in row if key.startswith("sets/") and key.endswith("/tasks")]
    return {
        prefix[len("sets/") : -1]: {key.removeprefix(prefix): v for key, v in row.items() if key.startswith(prefix)}
        for prefix in prefixes
    }


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


class Change(msgspec.Struct, frozen=True):
    """Records that a resumed run gave a setting a new value."""

    step: int  # the first that has the new value
    key: str
    was: Any
    now: Any

    def __str__(self) -> str:
        was, now = ("its default" if value in (None, []) else json.dumps(value) for value in (self.was, self.now))
        return f"{self.key} changes from {was} to {now} at step {self.step}"


class Marker(msgspec.Struct):
    """Holds the content of run.json."""

    format: int
    identity: dict[str, Any] = {}  # what a resumed run must keep
    finished: int = 0  # the step at which the run finished, or 0 while it has not
    published: str | None = None  # the `refit.folder` in which it has stored versions
    settings: dict[str, Any] = {}  # the current values of the settings that a resumed run may change
    changes: list[Change] = []

    def resumed(self, step: int, settings: dict[str, Any]) -> "Marker":
        """Returns the marker of a run that has `settings` after `step`. Changes at later steps are undone with them."""
        before = self.settings | {change.key: change.was for change in reversed(self.changes) if change.step > step}
        changes = [change for change in self.changes if change.step <= step]
        for key, now in settings.items():
            if step and before.get(key, now) != now:
                changes.append(Change(step + 1, key, before[key], now))
        return msgspec.structs.replace(self, settings=settings, changes=changes)


def read_marker(path: Path) -> Marker:
    try:
        return msgspec.json.decode((path / _MARKER).read_bytes(), type=Marker)
    except msgspec.DecodeError as error:
        raise InputError(f"{path / _MARKER} is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path / _MARKER}: {error.strerror}") from None


def check_unused(path: Path) -> None:
    if path.is_dir() and in_use(path):
        raise _used(path)


def in_use(path: Path) -> bool:
    """Says whether a run is going in that folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not _locked(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def is_run(path: Path) -> bool:
    """Says whether the folder has a run.json, which a run writes before anything else."""
    return (path / _MARKER).is_file()


def is_best(path: Path) -> bool:
    """Says whether the folder is a model that `eval.keep_best` has kept."""
    return (path / BEST_ROW).is_file()


def thumbnail_path(run: Path, name: str) -> Path:
    """Returns where a run keeps a small copy of the image with this name."""
    return run / "thumbnails" / f"{name}.jpg"


def holds_a_run(path: Path) -> bool:
    """Says whether the folder has results that a new run would overwrite."""
    return any((path / name).exists() for name in ("metrics.jsonl", "model", "checkpoints"))


def check_writable(path: Path) -> None:
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"out = {path} cannot be written: {nearest} is " + ("read-only" if nearest.is_dir() else "a file")
        )
    if path.is_dir() and any(path.iterdir()) and not is_run(path):
        raise InputError(f"{path} holds other files; choose a new or empty folder with out=...")


def repeated(runs: Iterable[tuple[int, int]]) -> msgspec.Raw:
    """Returns a field for a row: the list in which each number comes so many times. It is quick for long runs."""
    numbers = "".join(f"{number}, " * count for number, count in runs)
    return msgspec.Raw(f"[{numbers.removesuffix(', ')}]")


def _line(row: Row) -> str:
    values = (bytes(value).decode() if isinstance(value, msgspec.Raw) else json.dumps(value) for value in row.values())
    return "{" + ", ".join(f"{json.dumps(key)}: {value}" for key, value in zip(row, values, strict=True)) + "}\n"


class RunFolder:
    """Locks the folder of a run, and writes its files. Set `marker` before anything is written."""

    def __init__(self, config: Config, tokenizer: Any, end_of_turn: int | None = None) -> None:
        """`end_of_turn` is a token at which the saved models must stop, whether or not their source does."""
        self.path = Path(config.out)
        self.logs = self.path / "logs"
        self.tokenizer, self._end_of_turn = tokenizer, end_of_turn
        self.marker = Marker(FORMAT)
        self._config = config

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from None
        try:
            if not _locked(self._lock, fcntl.LOCK_EX):
                raise _used(self.path)
            check_writable(self.path)
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # a process that was forked meanwhile has the descriptor too
        os.close(self._lock)

    def rewind(self, step: int) -> int:
        """Makes it the folder of a run that goes on after `step`. Returns how many later steps it moves to `logs/`."""
        if self.marker.published and self.marker.published == self._config.refit.folder:
            for version in Path(self.marker.published).glob("version-*"):
                shutil.rmtree(version, ignore_errors=True)
        self.finish(step if self.marker.finished == step == self._config.steps else 0)
        self.logs.mkdir(exist_ok=True)
        self._replace("config.toml", tomli_w.dumps(self._config.model_dump(exclude_none=True)).encode())
        shutil.rmtree(self.path / "published", ignore_errors=True)
        self._undo_after("eval", step or -1)  # a run that starts at step 0 evaluates there again
        # An evaluation's samples are written before its row, so a kill may have left them without one.
        self._undo_after("eval_samples", max((row["step"] for row in self.rows("eval")), default=-1))
        self._undo_after("rollouts", step)
        return self._undo_after("metrics", step)

    def published(self) -> None:
        """Says that a refit has succeeded, so any versions in `refit.folder` are this run's to replace."""
        self.marker.published = self._config.refit.folder
        self.finish(self.marker.finished)

    def finish(self, step: int) -> None:
        """Writes run.json, with the step at which the run finished, or 0 if it has not."""
        self.marker.finished = step
        self._replace(_MARKER, msgspec.json.encode(self.marker) + b"\n")

    def append(self, name: Rows, rows: Iterable[dict[str, Any]]) -> None:
        """Writes all of the rows, or none."""
        path = self.path / f"{name}.jsonl"
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.writelines(map(_line, rows))
        except BaseException:
            with suppress(OSError):
                os.truncate(path, size)
            raise

    def rows(self, name: Rows) -> Iterator[Row]:
        return iter(RowFile(self.path / f"{name}.jsonl"))

    def flush(self) -> None:
        """Syncs the rows to disk, so that they outlast a power cut as the checkpoint that follows them will."""
        for path in self.path.glob("*.jsonl"):
            with path.open("rb") as file:
                os.fsync(file)

    @contextmanager
    def model(self, final: Path) -> Iterator[Path]:
        """Gives a folder for a model's weights. It gets the tokenizer, and replaces `final` only once it is whole."""
        partial = final.with_name(f"{final.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            self.complete(partial)
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def complete(self, model: Path) -> None:
        """Finishes a model that the trainer has written, with what only the controller knows."""
        (model / BEST_ROW).unlink(missing_ok=True)  # of a source that was another run's best model
        add_tokenizer(self.tokenizer, model, replace=bool(self._config.tokenizer))
        if self._end_of_turn is not None:
            add_end_of_turn(model, self._end_of_turn)

    def _undo_after(self, name: Rows, step: int) -> int:
        path = self.path / f"{name}.jsonl"
        return _cut(path, step, self.logs / f"undone-{name}.jsonl") if path.exists() else 0

    def _replace(self, name: str, content: bytes) -> None:
        draft = self.path / f"{name}.partial"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        draft.replace(self.path / name)


def _used(path: Path) -> InputError:
    return InputError(f"another run is using {path}; choose another folder with out=...")


def _locked(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _cut(path: Path, step: int, undone: Path) -> int:
    """Moves the rows from the first that is torn or after `step` to `undone`, and returns how many they are."""
    with path.open("r+b") as file:
        kept = sum(map(len, itertools.takewhile(lambda line: _is_kept(line, step), file)))
        if kept == path.stat().st_size:
            return 0
        file.seek(kept)
        moved = 0
        with undone.open("ab") as rest:
            for line in file:
                rest.write(line.rstrip(b"\n") + b"\n")
                moved += 1
        file.truncate(kept)
    return moved


def _is_kept(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
