"""Picks the lines of a log that explain a failure which the worker could not announce."""

import re
from pathlib import Path

from pitstop.announcement import LISTENING

_CAUSE = re.compile(r"^(\[rank\d+\]: |\(\w+ pid=\d+\) )?[\w.]*(Error|Exception)\b|: error: ")
_BEFORE, _AFTER, _WIDTH = 6, 4, 400
_RECENT_BYTES = 1 << 16


def recent_lines(log: Path, offset: int) -> list[str]:
    """Returns the last lines of the log. Those before `offset` are an earlier command's."""
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - _RECENT_BYTES))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip(" ^~")]


def errors_in(lines: list[str]) -> list[int]:
    """Returns the indices of the lines that name an error, but not of those that the worker survived at its start."""
    started = max((index for index, line in enumerate(lines) if LISTENING in line), default=0)
    return [index for index in range(started, len(lines)) if _CAUSE.search(lines[index])]


def excerpt(log: Path, lines: list[str]) -> str:
    """Shows the lines round the first error and then the last error, or else the last lines."""
    if not lines:
        return f"Its log, {log}, is empty."
    errors = errors_in(lines) or [len(lines) - 1]
    shown = lines[max(0, errors[0] - _BEFORE) : errors[0] + _AFTER + 1]
    if errors[-1] > errors[0] + _AFTER:
        shown += ["...", lines[errors[-1]]]
    return "\n".join([f"From {log}:", *(f"  | {line[:_WIDTH]}" for line in shown)])
