"""Writes a run's checkpoints, verifies them, and finds the one to resume from.

A checkpoint is written in the background, and gets its name only once it is whole. Its manifest has a digest of every
file.
"""

import asyncio
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec
import xxhash

from pitstop.concurrency import cancel
from pitstop.errors import InputError, UnreachableError
from pitstop.protocols import Trainer
from pitstop.run_folder import RunFolder

FORMAT = 2  # in format 1, Megatron's state also has files of Megatron's own, which are not needed to read it
# Reading a damaged checkpoint raises one of these. Any other OSError is a fault of the storage, which may pass.
DAMAGE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, msgspec.DecodeError)
_MANIFEST, _POSITION = "checkpoint.json", "position.json"
_READS, _REREAD_S = 4, 1.0


class Position(msgspec.Struct, frozen=True):
    """Says how far a run has come. The order of tasks and every seed follow from it and the config."""

    step: int = 0
    prompts: int = 0  # how far into the order of tasks those steps reached
    pending: tuple[int, ...] = ()  # the places before that which no step took, because their episodes were slow


class _Versioned(msgspec.Struct):
    """Holds the one field that a manifest of any format has."""

    format: int


class _Manifest(_Versioned):
    """Holds the digest of each file, by its path in the checkpoint."""

    digests: dict[str, str]


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _entries_of(run: Path) -> list[Path]:
    """Lists all that is in `checkpoints/`. A glob would take a folder that cannot be read for an empty one."""
    try:
        return [path for path in (run / "checkpoints").iterdir() if path.name.startswith("step-")]
    except FileNotFoundError:
        return []


def checkpoints_of(run: Path) -> list[Path]:
    """Lists the checkpoints that have their name, the oldest first."""
    return sorted((path for path in _entries_of(run) if path.name.removeprefix("step-").isdecimal()), key=step_of)


def is_checkpoint(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def write_manifest(folder: Path, position: Position) -> None:
    """Adds the position and the manifest to a checkpoint, and syncs all of it to disk."""
    (folder / _POSITION).write_bytes(msgspec.json.encode(position))
    digests = {str(path.relative_to(folder)): _digest(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(FORMAT, digests)))
    for path in (*folder.rglob("*"), folder):
        sync(path)


def verify(folder: Path, part: str = "") -> None:
    """Checks the digests of the files whose paths start with `part`. Raises one of DAMAGE if any is wrong."""
    text = (folder / _MANIFEST).read_bytes()
    if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
        raise InputError(f"{folder} has format {found}, and this Pitstop reads up to {FORMAT}; upgrade it")
    for name, digest in msgspec.json.decode(text, type=_Manifest).digests.items():
        if name.startswith(part) and _digest(folder / name) != digest:
            raise ValueError(f"{name} has changed")


def _position_of(folder: Path) -> Position:
    return msgspec.json.decode((folder / _POSITION).read_bytes(), type=Position)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def newest_whole(run: Path, say: Callable[[str], None], tidy: bool = True) -> Position:
    """Returns where the run goes on from. It raises if the run has checkpoints and none is whole.

    With `tidy`, half-written checkpoints are removed, and damaged ones that are newer are set aside.
    """
    for left in reversed(range(_READS)):
        try:
            at, damaged = _find_whole(run)
            break
        except OSError as error:
            if not left:
                raise InputError(
                    f"cannot read the checkpoints in {run}: {error}. Nothing has been changed; give the same command "
                    "again once the storage answers"
                ) from None
            time.sleep(_REREAD_S)
    for folder, damage in damaged.items():
        aside = folder.with_suffix(f".damaged-{len(_set_aside(run)) + 1}")
        moved = f"; it is now {folder.rename(aside).name}" if tidy else ""
        say(f"checkpoint {folder.name} is damaged ({damage}){moved}. Falling back to {folder_of(run, at.step).name}.")
    for path in _entries_of(run) if tidy else ():
        if path.suffix == ".partial":
            shutil.rmtree(path, ignore_errors=True)
    return at


def _find_whole(run: Path) -> tuple[Position, dict[Path, str]]:
    """Returns the newest whole checkpoint's position, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for folder in reversed(checkpoints_of(run)):
        try:
            verify(folder)
            return _position_of(folder), damaged
        except DAMAGE as error:
            damaged[folder] = str(error)
    damaged |= dict.fromkeys(_set_aside(run), "it was set aside earlier; take the suffix off to have it checked again")
    if damaged:
        listed = "".join(f"\n  {folder.name} is damaged ({damage})" for folder, damage in damaged.items())
        raise InputError(
            f"the run in {run} has no whole checkpoint:{listed}\nNothing has been changed. Restore one from a copy or, "
            f"to start again from step 0, remove {run / 'checkpoints'}"
        )
    return Position(), {}


def _set_aside(run: Path) -> list[Path]:
    return sorted(path for path in _entries_of(run) if path.suffix.startswith(".damaged-"))


class Checkpoints:
    """Takes and restores a run's checkpoints. One is written at a time, and a failed write does not end the run."""

    def __init__(self, folder: RunFolder, trainer: Trainer, keep: int, say: Callable[[str], None]) -> None:
        self._folder, self._trainer, self._keep, self._say = folder, trainer, keep, say
        self._taken: Position | None = None
        self._writing: asyncio.Task[None] | None = None
        self._needs_trainer = False  # the trainer has yet to finish its part of the one being written

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._writing:
            await cancel(self._writing)

    async def restore(self, position: Position) -> None:
        if position.step:
            await self._trainer.restore(folder_of(self._folder.path, position.step))

    async def take(self, position: Position) -> None:
        """Starts a checkpoint, and returns once the trainer has a copy of its state and may go on."""
        await self.written()
        if not self.has(position) and self._taken != position:
            await self._trainer.checkpoint(self._partial(position))
            self._taken = position

    def seal(self) -> None:
        """Finishes the checkpoint in the background. Call it once the step's rows are in the run's files."""
        if self._taken:
            self._writing, self._taken = asyncio.create_task(self._write(self._taken)), None
            self._needs_trainer = True

    async def written(self) -> None:
        """Waits for the checkpoint that is being written, if there is one."""
        if self._writing:
            await asyncio.shield(self._writing)  # a step that is cut short must not take the write with it

    async def salvage(self) -> None:
        """Finishes a write if the lost trainer had done its part. A call to that trainer might never end."""
        if not self._needs_trainer:
            await self.written()

    def has(self, position: Position) -> bool:
        return folder_of(self._folder.path, position.step).exists()

    def _partial(self, position: Position) -> Path:
        return folder_of(self._folder.path, position.step).with_suffix(".partial")

    async def _write(self, position: Position) -> None:
        partial = self._partial(position)
        try:
            await self._trainer.checkpointed()
            self._needs_trainer = False
            self._folder.complete(partial / "model")
            await asyncio.to_thread(write_manifest, partial, position)
            self._folder.flush()
        except UnreachableError:
            raise
        except Exception as error:  # the tokenizer's are of no particular type
            self._say(f"the checkpoint of step {position.step} could not be written: {error}")
            await asyncio.to_thread(shutil.rmtree, partial, ignore_errors=True)
            return
        partial.rename(partial.with_suffix(""))
        sync(partial.parent)
        for old in checkpoints_of(self._folder.path)[: -self._keep]:
            # Renamed first, so that half of one is never a checkpoint.
            await asyncio.to_thread(shutil.rmtree, old.rename(old.with_suffix(".old.partial")), ignore_errors=True)
