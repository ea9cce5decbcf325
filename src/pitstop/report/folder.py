"""A run's folder. docs/training.md describes what it holds."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w

from pitstop.config import Config
from pitstop.errors import InputError

FORMAT = 1
_MARKER = "run.json"


def holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in ("metrics.jsonl", "model", "checkpoints"))


def check_writable(path: Path) -> None:
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"out = {path} cannot be written: {nearest} is " + ("read-only" if nearest.is_dir() else "a file")
        )


def check_vacant(path: Path) -> None:
    """A folder may be used if it is new, empty, or left by a run that never finished a step."""
    if path.is_dir() and any(path.iterdir()):
        if not (path / _MARKER).exists():
            raise InputError(f"{path} holds other files; choose a new or empty folder with out=...")
        if holds_a_run(path):
            raise InputError(f"{path} already holds a run; choose another folder with out=..., or remove that one")


class RunFolder:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self.path = Path(config.out)
        self.logs = self.path / "logs"
        self._config, self._tokenizer = config, tokenizer

    def __enter__(self) -> Self:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from None
        try:
            self._claim()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def append(self, name: Literal["metrics", "rollouts", "eval"], rows: Iterable[dict[str, Any]]) -> None:
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def model(self, name: str) -> Iterator[Path]:
        """A folder to write weights into. It gets the tokenizer, and its name only once it is whole."""
        final = self.path / name
        partial = final.with_suffix(".partial")
        partial.mkdir(parents=True)
        try:
            yield partial
            self._tokenizer.save_pretrained(partial)
            partial.rename(final)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {self.path}; choose another folder with out=...") from None
        check_vacant(self.path)
        (self.path / _MARKER).write_text(json.dumps({"format": FORMAT}) + "\n")
        (self.path / "config.toml").write_text(tomli_w.dumps(self._config.model_dump(exclude_none=True)), "utf-8")
        for name in ("rollouts", "eval"):  # of an attempt that never finished a step
            (self.path / f"{name}.jsonl").unlink(missing_ok=True)
        shutil.rmtree(self.path / "published", ignore_errors=True)
        self.logs.mkdir(exist_ok=True)
