"""Finds the files that `data.train` names, and the reader for each."""

import glob
import gzip
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pitstop.config import GYM_PREFIX, HUB_PREFIX, DataConfig
from pitstop.errors import InputError
from pitstop.tasks import gym
from pitstop.tasks.reading.csv_rows import csv_rows
from pitstop.tasks.reading.dataset_rows import hub_rows, parquet_rows, saved_rows
from pitstop.tasks.reading.json_rows import json_rows
from pitstop.tasks.reading.limits import Rows

Sources = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class Table:
    name: str
    rows: Rows
    is_json: bool = False  # only there can a backslash have been taken for an escape


def tables(sources: Sources, config: DataConfig) -> Iterator[Table]:
    """Yields a table for each file, each split on the hub and each generator."""
    for source in map(str, [sources] if isinstance(sources, str | Path) else sources):
        if source.startswith(HUB_PREFIX):
            yield Table(source, hub_rows(source))
        elif source.startswith(GYM_PREFIX):
            yield Table(source, gym.rows(source))
        else:
            yield from (_table(path, config) for path in _paths(source))


def _paths(source: str) -> list[Path]:
    if Path(source).exists():
        return [Path(source)]
    # Only * and ? are wildcards: a folder's name may well have brackets.
    if found := sorted(glob.glob(source.replace("[", "[[]"), recursive=True)):  # noqa: PTH207
        return list(map(Path, found))
    hint = "" if Path(source).suffix else "; for a dataset on the hub, write hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT"
    raise InputError(f"cannot read the tasks in {source}: there is no such file{hint}")


def _table(path: Path, config: DataConfig) -> Table:
    if (path / "state.json").is_file():
        return Table(str(path), saved_rows(path))
    if path.is_dir():
        inside = ", ".join(sorted(child.name for child in path.iterdir())[:10]) or "nothing"
        raise InputError(
            f"{path} is a folder, which may hold held-out tasks too; name what to read, as in {path}/train*\n"
            f"  It has {inside}."
        )
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
    if kind in (".parquet", ".pq"):
        return Table(str(path), parquet_rows(path))
    is_table = kind in (".csv", ".tsv")
    return Table(str(path), _text_rows(path, is_table, config), is_json=not is_table)


def _text_rows(path: Path, is_table: bool, config: DataConfig) -> Rows:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield from csv_rows(file, str(path), config) if is_table else json_rows(file, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read the tasks in {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as UTF-8, or name it .gz or .parquet if that is what it is"
        ) from None
