"""Finds the files that `data.train` names, and the reader for each."""

import codecs
import glob
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.config.schema import GYM_PREFIX, HUB_PREFIX, DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data import gym
from pitstop.tasks.data.csv_rows import csv_rows
from pitstop.tasks.data.dataset_rows import hub_rows, parquet_rows, saved_rows
from pitstop.tasks.data.json_rows import json_rows
from pitstop.tasks.data.json_tables import unwrapped
from pitstop.tasks.data.limits import Rows
from pitstop.tasks.data.workbook_rows import workbook_rows

Sources = str | Path | Sequence[str | Path]

_SAMPLE_BYTES = 1 << 24
# chardet is offered the last five so that Cyrillic, Greek or Chinese is refused, and not read as Western accents.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "cp949", "big5", "gb18030")
_BESIDES_UTF_8 = ("utf-16", "cp1252")  # Excel's Unicode text and its plain CSV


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
    if kind in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook of a kind that Pitstop does not read; save it as .xlsx or as CSV")
    if kind in (".xlsx", ".xlsm"):
        return Table(str(path), workbook_rows(path, config))
    if kind in (".parquet", ".pq"):
        return Table(str(path), parquet_rows(path))
    if kind in (".csv", ".tsv") or (kind == ".txt" and not _starts_as_json(path)):
        return Table(str(path), _csv_rows(path, config))
    return Table(str(path), _json_rows(path, config), is_json=True)


def _starts_as_json(path: Path) -> bool:
    with _opened(path) as file:
        return file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))


def _json_rows(path: Path, config: DataConfig) -> Rows:
    with _opened(path) as file:
        yield from unwrapped(json_rows(io.TextIOWrapper(file, "utf-8-sig"), str(path)), str(path), config)


def _csv_rows(path: Path, config: DataConfig) -> Rows:
    import chardet

    with _opened(path) as file:
        sample = file.read(_SAMPLE_BYTES)
        found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
        encoding = found["encoding"] if found["encoding"] in _BESIDES_UTF_8 else "utf-8-sig"
        file.seek(0)
        yield from csv_rows(io.TextIOWrapper(file, encoding), str(path), config)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read the tasks in {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, as CSV UTF-8), or name it .gz, .parquet or .xlsx "
            "if that is what it is"
        ) from None
