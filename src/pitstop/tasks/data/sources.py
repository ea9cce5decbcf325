"""Opens the files and datasets that `data.train` names, each with the reader for its format."""

import codecs
import functools
import glob
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pitstop.config.schema import GYM_PREFIX, HUB_PREFIX, DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data import gym
from pitstop.tasks.data.csv_rows import csv_rows
from pitstop.tasks.data.json_rows import json_rows
from pitstop.tasks.data.json_tables import unwrapped
from pitstop.tasks.data.table import Rows, Table
from pitstop.tasks.data.workbook_rows import workbook_rows

Sources = str | Path | Sequence[str | Path]

_ON_THE_HUB = re.compile(r"hf:(?P<path>[^:\[]+)(:(?P<name>[^:\[]+))?:(?P<split>[^:\[]+(\[.*)?)")
_SLICED = re.compile(r"(?P<files>.+)\[(?P<start>(-?\d+%?)?):(?P<stop>(-?\d+%?)?)\]")
_SAMPLE_BYTES = 1 << 24
_BYTES_AT_ONCE = 1 << 21  # of a table of Arrow's, whose rows may hold images
_MOST_ROWS_AT_ONCE = 2048  # Parquet's size counts a repeated value only once
# chardet is offered the last five so that Cyrillic, Greek or Chinese is refused, and not read as Western accents.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "cp949", "big5", "gb18030")
_BESIDES_UTF_8 = ("utf-16", "cp1252")  # Excel's Unicode text and its plain CSV


def tables(sources: Sources, config: DataConfig) -> Iterator[Table]:
    """Yields a table for each file, each split on the hub and each generator."""
    for source in map(str, [sources] if isinstance(sources, str | Path) else sources):
        if source.startswith(HUB_PREFIX):
            yield Table(source, _hub_rows(source))
        elif source.startswith(GYM_PREFIX):
            yield Table(source, gym.rows(source))
        elif (part := _SLICED.fullmatch(source)) and not Path(source).exists():
            yield from (_sliced(functools.partial(_table, path, config), part) for path in _paths(part["files"]))
        else:
            yield from (_table(path, config) for path in _paths(source))


def _sliced(opened: Callable[[], Table], part: re.Match[str]) -> Table:
    """Keeps a range of a file's rows, which is written as for a split on the hub: in rows or in percent."""
    table, count = opened(), sys.maxsize
    if re.search("[-%]", part["start"] + part["stop"]):  # it is read twice, since its rows may be too large to hold
        count = sum(1 for _ in opened().rows)
    start, stop = (
        (round(count * int(edge[:-1]) / 100) if edge.endswith("%") else int(edge)) if edge else None
        for edge in (part["start"], part["stop"])
    )
    rows = itertools.islice(table.rows, *slice(start, stop).indices(count))
    return replace(table, name=f"{table.name}[{part['start']}:{part['stop']}]", rows=rows)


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
        return Table(str(path), _saved_rows(path), folder=path)
    if path.is_dir():
        inside = ", ".join(sorted(child.name for child in path.iterdir())[:10]) or "nothing"
        raise InputError(
            f"{path} is a folder, which may hold validation tasks too; name what to read, as in {path}/train*\n"
            f"  It has {inside}."
        )
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook of a kind that Pitstop does not read; save it as .xlsx or as CSV")
    if kind in (".xlsx", ".xlsm"):
        return Table(str(path), workbook_rows(path, config), folder=path.parent)
    if kind in (".parquet", ".pq"):
        return Table(str(path), _parquet_rows(path), folder=path.parent)
    if kind in (".csv", ".tsv") or (kind == ".txt" and not _starts_as_json(path)):
        return Table(str(path), _csv_rows(path, config), folder=path.parent)
    return Table(str(path), _json_rows(path, config), is_json=True, folder=path.parent)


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
    """Opens a file, through gzip if it is named so, and turns a failure to read or decode it into an InputError."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read the tasks in {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in Excel, as CSV UTF-8), or name it .gz, .parquet or .xlsx "
            "if that is what it is"
        ) from None


def _parquet_rows(path: Path) -> Rows:
    # Not the library's own reader, which makes a copy of the whole file.
    def pieces(library: Any) -> Iterator[Any]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(path, buffer_size=_BYTES_AT_ONCE, pre_buffer=False) as file:
            size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
            for batch in file.iter_batches(_rows_at_once(file.metadata.num_rows, size), use_threads=False):
                yield library.Dataset(pyarrow.Table.from_batches([batch], file.schema_arrow), fingerprint="piece")

    return _library_rows(str(path), pieces)


def _saved_rows(folder: Path) -> Rows:
    return _library_rows(str(folder), lambda library: _pieces(library.Dataset.load_from_disk(str(folder))))


def _hub_rows(source: str) -> Rows:
    if not (parts := _ON_THE_HUB.fullmatch(source)):
        raise InputError(f"write {source} as hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT, as in hf:openai/gsm8k:main:train")
    return _library_rows(source, lambda library: _pieces(library.load_dataset(**parts.groupdict())))


def _pieces(dataset: Any) -> Iterator[Any]:
    step = _rows_at_once(len(dataset.data), dataset.data.nbytes)
    for start in range(0, len(dataset), step):
        yield dataset.select(range(start, min(start + step, len(dataset))), new_fingerprint="piece")


def _rows_at_once(rows: int, size: int) -> int:
    return min(_MOST_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * rows // (size or 1))


def _library_rows(name: str, pieces: Callable[[Any], Iterator[Any]]) -> Rows:
    """Reads rows through the `datasets` library, which is passed to `pieces`. That gives a few rows at a time."""
    import datasets

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        rows = (row for piece in pieces(datasets) for row in piece.to_list())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # the library's, Arrow's and the hub's have no class in common
        raise InputError(f"cannot read the tasks in {name}: {error.__cause__ or error}") from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
