"""What a row is, and how large one of a text file may be."""

from collections.abc import Iterator
from typing import Any

from pitstop.errors import InputError

MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 64
MAX_COLUMNS = 1000

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each after its place, such as "tasks.csv, line 2"


def too_long(where: str) -> InputError:
    return InputError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested too deeply; the limit is {MAX_DEPTH} levels")
