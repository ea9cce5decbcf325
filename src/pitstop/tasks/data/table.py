"""Defines the table that every reader returns, limits its size, and finds its columns by name."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.prompt_template import Slot, parse_template

MAX_ROW_CHARS = 1 << 24
MAX_DEPTH = 64
MAX_COLUMNS = 1000

_PROMPTS = ("prompt", "question", "problem", "messages")
_INSTRUCTION = "instruction"  # the prompt only where none of those is
CONVERSATIONS = "conversations"  # ShareGPT's, which only supervised fine-tuning reads
_ANSWERS = ("answer", "label", "ground_truth", "solution", "reward_model.ground_truth")

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each row follows its location, such as "tasks.csv, line 2"
Column = tuple[str, ...]  # a column's name, and then the keys that lead into a nested value
RewardParameters = Callable[[], Collection[str]]  # called only where a column is in doubt, since it imports the rewards


@dataclass(frozen=True)
class Table:
    """Holds the rows of one file, split on the hub or generator. They are read as they are asked for."""

    name: str
    rows: Rows
    is_json: bool = False  # only there can a backslash have been taken for an escape
    folder: Path = Path()  # from which the paths of its images start


def too_long(where: str) -> InputError:
    return InputError(f"{where}: the row is longer than the limit of {MAX_ROW_CHARS:,} characters")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the row is nested too deeply; the limit is {MAX_DEPTH} levels")


def plain(name: str) -> str:
    """Returns a column's name in the form in which names are compared: `Max Words` becomes `max_words`."""
    return unicodedata.normalize("NFC", name).strip().casefold().replace(" ", "_").replace("-", "_")


def prompt_names(config: DataConfig) -> Sequence[str]:
    """Returns the plain names that a column of the prompt may have."""
    if config.prompt_template:
        return [plain(piece.name) for piece in parse_template(config.prompt_template) if isinstance(piece, Slot)]
    return [plain(config.prompt_column)] if config.prompt_column else (*_PROMPTS, _INSTRUCTION, CONVERSATIONS)


def prompt_candidates(names: Iterable[str], config: DataConfig) -> list[str]:
    wanted = prompt_names(config)
    return [name for name in names if plain(name) in wanted]


def answer_candidates(names: Iterable[str], config: DataConfig) -> list[str]:
    wanted = [plain(config.answer_column)] if config.answer_column else _ANSWERS
    return [name for name in names if plain(name) in wanted]


def value_at(row: Any, column: Column) -> Any:
    for name in column:
        row = row.get(name) if isinstance(row, dict) else None
    return row


@dataclass(frozen=True)
class Columns:
    """Looks up the columns of one file, however their names are spelled."""

    table: str
    rows: Sequence[Row]
    names: list[str]
    reward_parameters: RewardParameters

    def is_for_a_reward(self, name: str) -> bool:
        return not {name, plain(name)}.isdisjoint(self.reward_parameters())

    @property
    def listed(self) -> str:
        """Lists the first columns' names, for an error message."""
        names = self.names[:20]
        return ", ".join(name if name.isprintable() and len(name) < 60 else f"{name!r:.60}" for name in names)

    def prompt(self, config: DataConfig) -> Column:
        if config.prompt_column:
            return self._chosen(config.prompt_column, "data.prompt_column")
        remedy = "set data.prompt_column to the one to use, or data.prompt_template to join them"
        if column := self.find(_PROMPTS, remedy) or self.find([_INSTRUCTION], remedy):
            return column
        raise InputError(
            f"{self.table} has no prompt column; set data.prompt_column to one of {self.listed}, or "
            "data.prompt_template to join several"
        )

    def answer(self, config: DataConfig, exclude: Sequence[Column] = ()) -> Column | None:
        if config.answer_column:
            return self._chosen(config.answer_column, "data.answer_column")
        return self.find(_ANSWERS, "set data.answer_column to the one to use", exclude)

    def find(self, wanted: Sequence[str], remedy: str, exclude: Sequence[Column | None] = ()) -> Column | None:
        """Returns the column that has one of some plain names. `remedy` ends the error if several do."""
        found = [
            column
            for name in wanted
            for column in matching_columns(self.rows, self.names, name)
            if column not in exclude
        ]
        return self._only(found, remedy)

    def named(self, name: str, remedy: str) -> Column | None:
        """Returns the column of this name. The exact spelling wins over others."""
        found = matching_columns(self.rows, self.names, plain(name))
        return self._only([column for column in found if ".".join(column) == name] or found, remedy)

    def _chosen(self, name: str, key: str) -> Column:
        if column := self.named(name, f"set {key} to the one to use"):
            return column
        raise InputError(f"{self.table} has no column {name!r} ({key}); it has {self.listed}")

    def _only(self, found: list[Column], remedy: str) -> Column | None:
        """Returns the one column that was found. Several are an error, unless they hold the same values."""
        if len(found) > 1:  # one that is empty throughout cannot serve
            found = [each for each in found if any(value_at(row, each) is not None for row in self.rows)] or found[:1]
        if any(value_at(row, each) != value_at(row, found[0]) for each in found[1:] for row in self.rows):
            listed = ", ".join(repr(".".join(column)) for column in found)
            raise InputError(f"{self.table} has the columns {listed}; {remedy}")
        return found[0] if found else None


def matching_columns(rows: Sequence[Row], names: Iterable[str], wanted: str) -> list[Column]:
    """Returns the columns whose plain name is `wanted`, in which a dot reaches into a nested value."""
    found: list[Column] = []
    for name in names:
        if plain(name) == wanted:
            found.append((name,))
        elif wanted.startswith(outer := f"{plain(name)}."):
            inner = [value for row in rows if isinstance(value := row.get(name), dict)]
            within = dict.fromkeys(key for value in inner for key in value)
            found += [(name, *rest) for rest in matching_columns(inner, within, wanted.removeprefix(outer))]
    return found
