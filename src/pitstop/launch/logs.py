"""Picks the lines of a log that explain a failure."""

import re
from pathlib import Path

_CAUSE = re.compile(r"^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b|: error: ")
_BEFORE, _AFTER, _WIDTH = 6, 4, 400


def excerpt(log: Path) -> str:
    """The lines round the last error that the log names, or else its last lines."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 16)))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip(" ^~")]
    if not lines:
        return f"Its log, {log}, is empty."
    recent = range(len(lines) - 1, max(-1, len(lines) - 60), -1)
    cause = next((index for index in recent if _CAUSE.search(lines[index])), len(lines) - 1)
    shown = lines[max(0, cause - _BEFORE) : cause + _AFTER + 1]
    return "\n".join([f"From {log}:", *(f"  | {line[:_WIDTH]}" for line in shown)])
