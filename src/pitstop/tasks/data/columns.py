"""Finds a file's columns by name."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.limits import Row
from pitstop.tasks.data.prompt_template import Slot, parse_template

_PROMPTS = ("prompt", "question", "problem", "messages")
_INSTRUCTION = "instruction"  # the prompt only where none of those is
_ANSWERS = ("answer", "label", "ground_truth", "solution", "reward_model.ground_truth")

Column = tuple[str, ...]  # a name, and then the names within it
RewardParameters = Callable[[], Collection[str]]  # called only where a column is in doubt, since it imports the rewards


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold().replace(" ", "_").replace("-", "_")


def prompt_names(config: DataConfig) -> Sequence[str]:
    """Returns the plain names that a column of the prompt may have."""
    if config.prompt_template:
        return [plain(piece.name) for piece in parse_template(config.prompt_template) if isinstance(piece, Slot)]
    return [plain(config.prompt_column)] if config.prompt_column else (*_PROMPTS, _INSTRUCTION)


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

    def answer(self, config: DataConfig, but: Sequence[Column] = ()) -> Column | None:
        if config.answer_column:
            return self._chosen(config.answer_column, "data.answer_column")
        return self.find(_ANSWERS, "set data.answer_column to the one to use", but)

    def find(self, wanted: Sequence[str], remedy: str, but: Sequence[Column | None] = ()) -> Column | None:
        """Returns the column that has one of some plain names. `remedy` ends the error if several do."""
        found = [column for name in wanted for column in matches(self.rows, self.names, name) if column not in but]
        return self._only(found, remedy)

    def named(self, name: str, remedy: str) -> Column | None:
        found = matches(self.rows, self.names, plain(name))
        return self._only([column for column in found if ".".join(column) == name] or found, remedy)

    def _chosen(self, name: str, key: str) -> Column:
        if column := self.named(name, f"set {key} to the one to use"):
            return column
        raise InputError(f"{self.table} has no column {name!r} ({key}); it has {self.listed}")

    def _only(self, found: list[Column], remedy: str) -> Column | None:
        if len(found) > 1:  # one that is empty throughout cannot serve
            found = [each for each in found if any(value_at(row, each) is not None for row in self.rows)] or found[:1]
        if any(value_at(row, each) != value_at(row, found[0]) for each in found[1:] for row in self.rows):
            listed = ", ".join(repr(".".join(column)) for column in found)
            raise InputError(f"{self.table} has the columns {listed}; {remedy}")
        return found[0] if found else None


def matches(rows: Sequence[Row], names: Iterable[str], wanted: str) -> list[Column]:
    found: list[Column] = []
    for name in names:
        if plain(name) == wanted:
            found.append((name,))
        elif wanted.startswith(outer := f"{plain(name)}."):
            inner = [value for row in rows if isinstance(value := row.get(name), dict)]
            within = dict.fromkeys(key for value in inner for key in value)
            found += [(name, *rest) for rest in matches(inner, within, wanted.removeprefix(outer))]
    return found
