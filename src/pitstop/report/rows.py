"""Reads a JSON Lines file of a run that may still be writing it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeGuard

Row = dict[str, Any]


class RowFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = 0  # lines that were not rows

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """A last line without its end is still being written, and is left for next time."""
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
        self.damaged += bool(line.strip())
        return None

    def __iter__(self) -> Iterator[Row]:
        return filter(None, map(self.parsed, self.lines()))


def numbers(row: Row) -> dict[str, float]:
    """What belongs on a chart over steps, which words and clock times do not."""
    return {key: v for key, v in row.items() if isinstance(v, int | float) and not key.endswith(("began", "_ended"))}


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
