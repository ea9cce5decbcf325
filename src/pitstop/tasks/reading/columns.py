"""Finds the columns that hold the prompt and the answer."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from pitstop.config import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.reading.limits import Row

_PROMPTS = ("prompt", "question", "problem", "messages")
_ANSWERS = ("answer", "label", "ground_truth", "solution", "reward_model.ground_truth")

Column = tuple[str, ...]  # a name, and then the names within it


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold().replace(" ", "_").replace("-", "_")


def prompt_candidates(names: Iterable[str], config: DataConfig) -> list[str]:
    return [name for name in names if plain(name) in _wanted(config.prompt_column, _PROMPTS)]


def answer_candidates(names: Iterable[str], config: DataConfig) -> list[str]:
    return [name for name in names if plain(name) in _wanted(config.answer_column, _ANSWERS)]


def find_columns(table: str, rows: Sequence[Row], names: list[str], config: DataConfig) -> tuple[Column, Column | None]:
    prompt = _column(table, rows, names, config.prompt_column, _PROMPTS, "data.prompt_column")
    if prompt is None:
        raise InputError(f"{table} has no prompt column; set data.prompt_column to one of {_listed(names)}")
    return prompt, _column(table, rows, names, config.answer_column, _ANSWERS, "data.answer_column")


def value_at(row: Any, column: Column) -> Any:
    for name in column:
        row = row.get(name) if isinstance(row, dict) else None
    return row


def _wanted(chosen: str | None, usual: Sequence[str]) -> Sequence[str]:
    return [plain(chosen)] if chosen else usual


def _column(
    table: str, rows: Sequence[Row], names: list[str], chosen: str | None, usual: Sequence[str], key: str
) -> Column | None:
    found = [column for wanted in _wanted(chosen, usual) for column in _matches(rows, names, wanted)]
    if chosen and not found:
        raise InputError(f"{table} has no column {chosen!r} ({key}); it has {_listed(names)}")
    found = [column for column in found if ".".join(column) == chosen] or found
    if len(found) > 1:  # one that is empty throughout cannot serve
        found = [column for column in found if any(value_at(row, column) is not None for row in rows)] or found[:1]
    if len(found) > 1:
        listed = ", ".join(repr(".".join(column)) for column in found)
        raise InputError(f"{table} has the columns {listed}; set {key} to the one to use")
    return found[0] if found else None


def _matches(rows: Sequence[Row], names: Iterable[str], wanted: str) -> list[Column]:
    found: list[Column] = []
    for name in names:
        if plain(name) == wanted:
            found.append((name,))
        elif wanted.startswith(outer := f"{plain(name)}."):
            inner = [value for row in rows if isinstance(value := row.get(name), dict)]
            within = dict.fromkeys(key for value in inner for key in value)
            found += [(name, *rest) for rest in _matches(inner, within, wanted.removeprefix(outer))]
    return found


def _listed(names: list[str]) -> str:
    return ", ".join(name if name.isprintable() and len(name) < 60 else f"{name!r:.60}" for name in names[:20])
