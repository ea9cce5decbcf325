"""A checkpoint as it is stored: its folder's name, its position, and the digests that show it to be whole."""

import hashlib
import os
from pathlib import Path

import msgspec
import xxhash

from pitstop.errors import InputError

FORMAT = 1
# Reading a damaged checkpoint raises one of these. Any other OSError is a fault of the storage, which may pass.
DAMAGE = (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, msgspec.DecodeError)
_MANIFEST, _POSITION = "checkpoint.json", "position.json"


class Position(msgspec.Struct, frozen=True):
    """All that the controller needs to go on. The order of tasks and every seed follow from it and the config."""

    step: int = 0
    prompts: int = 0  # that those steps took; any that were in flight come next


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    digests: dict[str, str]


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def entries_of(run: Path) -> list[Path]:
    """Lists all that is in `checkpoints/`. A glob would take a folder that cannot be read for an empty one."""
    try:
        return [path for path in (run / "checkpoints").iterdir() if path.name.startswith("step-")]
    except FileNotFoundError:
        return []


def checkpoints_of(run: Path) -> list[Path]:
    """Lists the checkpoints that have their name, the oldest first."""
    return sorted((path for path in entries_of(run) if path.name.removeprefix("step-").isdecimal()), key=step_of)


def is_checkpoint(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file()


def describe(folder: Path, position: Position) -> None:
    (folder / _POSITION).write_bytes(msgspec.json.encode(position))
    digests = {str(path.relative_to(folder)): _digest(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(FORMAT, digests)))
    for path in (*folder.rglob("*"), folder):
        sync(path)


def verify(folder: Path, part: str = "") -> None:
    """The files whose paths in it start with `part`."""
    text = (folder / _MANIFEST).read_bytes()
    if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
        raise InputError(f"{folder} has format {found}, and this Pitstop reads up to {FORMAT}; upgrade it")
    for name, digest in msgspec.json.decode(text, type=_Manifest).digests.items():
        if name.startswith(part) and _digest(folder / name) != digest:
            raise ValueError(f"{name} has changed")


def position_of(folder: Path) -> Position:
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
