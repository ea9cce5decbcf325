"""Checks a row's prompt and its answer, and gives each one form."""

import math
import re
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.reading.json_rows import decoded

Message = dict[str, Any]

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
_LATEX_ESCAPES = re.compile("[\b\f]|\t(ext{|imes\\b|heta\\b)|\right\\b")


def as_prompt(value: Any, column: str, where: str) -> str | list[Message]:
    if isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and value.rstrip().endswith("]"):
        try:
            value = decoded(value, where)
        except ValueError as error:
            raise InputError(f"{where}: {column!r} holds messages, but they are not written as JSON: {error}") from None
    if isinstance(value, str) and value.strip():
        return value
    if not (isinstance(value, list) and value and all(turns := list(map(_turn, value)))):
        found = "is missing" if value is None else f"is {value!r:.60}"
        raise InputError(f"{where}: {column!r} {found}; it must be text, or messages with role and content")
    if turns[-1]["role"] == "assistant":
        raise InputError(f"{where}: the messages end with the assistant's reply; move that to an answer column")
    return value if turns == value else turns


def as_answer(value: Any, where: str) -> Any:
    if isinstance(value, str) and _LATEX_ESCAPES.search(value):
        raise InputError(
            f"{where}: the answer {value!r:.60} has a control character; in JSON, write \\frac as \\\\frac"
        )
    return None if isinstance(value, float) and math.isnan(value) else value  # NaN is pandas' empty cell


def _turn(given: Any) -> Message:
    """Empty if it is not one. Parquet gives each message every key that any has, and a template may test for a key."""
    if not isinstance(given, dict):
        return {}
    turn = {key.lower(): value for key, value in given.items() if value is not None or key == "content"}
    if isinstance(turn.get("role"), str) and (isinstance(turn.get("content"), str | list) or turn.get("tool_calls")):
        return turn | {"role": turn["role"].lower()}
    return {}
