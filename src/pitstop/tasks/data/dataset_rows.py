"""Rows that the `datasets` library reads: Parquet, its own saved folders, and the hub's datasets."""

import glob
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.data.limits import Rows

_ON_THE_HUB = re.compile(r"hf:(?P<path>[^:\[]+)(:(?P<name>[^:\[]+))?:(?P<split>[^:\[]+(\[.*)?)")


def parquet_rows(path: Path) -> Rows:
    # Not load_dataset(): it reports each use to a download counter, and leaves a copy of the file in its cache.
    with tempfile.TemporaryDirectory(prefix="pitstop-") as cache:
        yield from _rows(
            str(path), lambda library: library.Dataset.from_parquet(glob.escape(str(path)), cache_dir=cache)
        )


def saved_rows(folder: Path) -> Rows:
    return _rows(str(folder), lambda library: library.Dataset.load_from_disk(str(folder)))


def hub_rows(source: str) -> Rows:
    if not (parts := _ON_THE_HUB.fullmatch(source)):
        raise InputError(f"write {source} as hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT, as in hf:openai/gsm8k:main:train")
    return _rows(source, lambda library: library.load_dataset(**parts.groupdict()))


def _rows(name: str, load: Callable[[Any], Any]) -> Rows:
    import datasets

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        rows = load(datasets).to_list()
    except Exception as error:  # the library's, Arrow's and the hub's have no class in common
        raise InputError(f"cannot read the tasks in {name}: {error.__cause__ or error}") from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
