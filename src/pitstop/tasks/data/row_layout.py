"""Decides what each column of a file is for, and makes each row's whole prompt."""

import functools
import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.cells import as_prompt, holds_messages, is_empty
from pitstop.tasks.data.prompt_template import BRACES_HINT, Slot, parse_template, slot_text
from pitstop.tasks.data.table import Column, Columns, Row, plain, value_at
from pitstop.tasks.task import Message

# Published datasets keep part of the task in columns of these names.
_PASSAGES = ("context", "passage", "paragraph", "story", "article")
_BEFORE = ("instruction", "instructions", "body", *_PASSAGES, "contexts", "passages", "paragraphs", "premise", "table")
_AFTER = ("input", "hypothesis", "starter_code")
_CHOICES = re.compile(r"(answer_)?(choices|options)|(choice|option)_?[a-j\d]|op[a-e]")
_LETTERS = ("a", "b", "c", "d", "e")


@dataclass(frozen=True)
class RowLayout:
    """Says which columns of a file hold the prompt, the answer, the system turn, the tools and template arguments."""

    prompt: list[Column]  # the columns that make the prompt, in their order
    template: list[str | Slot] | None  # it has a slot for each of them
    answer: Column | None
    system: Column | None
    tools: Column | None
    template_args: Column | None

    @functools.cached_property
    def taken(self) -> tuple[str, ...]:
        """Names the columns that have one of these uses."""
        columns = (*self.prompt, self.answer, self.system, self.tools, self.template_args)
        return tuple(dict.fromkeys(".".join(column) for column in columns if column))

    def prompt_of(self, row: Row, where: str) -> str | list[Message]:
        values = [value_at(row, column) for column in self.prompt]
        if self.template:
            return self._filled(self.template, row, values, where)
        if len(values) == 1:
            return as_prompt(values[0], ".".join(self.prompt[0]), where)
        for (name,), value in zip(self.prompt, values, strict=True):
            if plain(name) not in (*_PASSAGES, "input"):  # only these may be empty
                as_prompt(value, name, where)
        texts = [str(value) for value in values if not is_empty(value)]
        if plain(self.prompt[0][0]) == "body":  # SVAMP and ASDiv split one paragraph
            return " ".join(map(str.strip, texts))
        return "\n\n".join(texts)

    def _filled(self, template: list[str | Slot], row: Row, values: list[Any], where: str) -> str | list[Message]:
        for column, value in zip(self.prompt, values, strict=True):
            name = ".".join(column)
            if column[0] not in row:
                raise InputError(f'{where} has no {name!r}, which data.prompt_template names; give it, if only as ""')
            if holds_messages(value):
                raise InputError(f"{where}: {name!r} holds messages, and data.prompt_template takes text")
        slots = [piece for piece in template if isinstance(piece, Slot)]
        texts = [slot_text(slot, value, where) for slot, value in zip(slots, values, strict=True)]
        if not "".join(texts).strip():
            raise InputError(f"{where}: every column that data.prompt_template names is empty")
        remaining = iter(texts)
        return "".join(piece if isinstance(piece, str) else next(remaining) for piece in template)


def find_layout(columns: Columns, config: DataConfig) -> RowLayout:
    template = parse_template(config.prompt_template) if config.prompt_template else None
    if template and config.prompt_column:
        raise InputError("data.prompt_template and data.prompt_column both say what the prompt is; remove one")
    if template:
        prompt = [_named_by(piece, columns) for piece in template if isinstance(piece, Slot)]
        answer = _answer_beside(prompt, columns, config)
    else:
        main = columns.prompt(config)
        answer = columns.answer(config)
        if not (answer or config.prompt_column) and plain(main[0]) == "instruction":  # Alpaca's and Dolly's
            answer = columns.find(("output", "response"), "set data.answer_column to the one to use")
        prompt = _with_its_parts(main, answer, columns)

    def setting(*names: str, unless: Callable[[Any], bool] = lambda cell: False) -> Column | None:
        """Returns the column of one of these names, unless all that it holds is of another kind."""
        column = columns.find(names, "rename all but one", exclude=[*prompt, answer])
        cells = [value_at(row, column) for row in columns.rows] if column else []
        filled = [cell for cell in cells if not is_empty(cell)]
        return None if filled and all(map(unless, filled)) else column

    return RowLayout(
        prompt=prompt,
        template=template,
        answer=answer,
        system=setting("system", "system_prompt", "system_message", unless=lambda cell: isinstance(cell, int | float)),
        tools=setting("tools", unless=lambda cell: "{" not in str(cell)),  # only their names, with no schema
        template_args=setting("chat_template_kwargs"),
    )


def missing_parts(prompt: Column, names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Returns those columns that are named like a part of a task, and whose text some row's prompt lacks."""
    letters = {"a", "b", "c", "d"} <= set(map(plain, names))
    known = [name for name in names if plain(name) in _BEFORE + _AFTER or _is_choices(name, letters)]
    return [name for name in known if any(_lacks(value_at(row, prompt), row.get(name)) for row in rows)]


def half_a_prompt(table: str, prompt: str, parts: Sequence[str], row: Row, answers: Iterable[Any] = ()) -> InputError:
    """Returns the error for a table whose prompt lacks `parts`, with a template that would show them."""
    spelled = set(map(str, answers))
    first = "0" if "0" in spelled and spelled <= set(string.digits) else "A"  # MMLU's answers count from 0

    def slot(name: str) -> str:
        if plain(name) in _LETTERS:
            return f"{name}: {{{name}}}"
        return f"{{{name}:{first}}}" if _is_choices(name) and isinstance(row.get(name), list) else f"{{{name}}}"

    before = [name for name in parts if plain(name) in _BEFORE]
    whole = "\\n".join(map(slot, [*before, prompt, *(name for name in parts if name not in before)]))
    message = (
        f"{table} seems to keep part of each task in {', '.join(map(repr, parts))}, which the model would not see\n"
        f'  To show it all, set data.prompt_template = "{whole}"\n'
        f'  To show {prompt!r} alone, set data.prompt_template = "{{{prompt}}}"'
    )
    if f":{first}}}" in whole:
        message += "\n  {name:A} labels a list from A. Where answers count from 0 or 1, write {name:0} or {name:1}."
    return InputError(message)


def _named_by(slot: Slot, columns: Columns) -> Column:
    if column := columns.named(slot.name, "spell the one to use exactly in data.prompt_template"):
        return column
    raise InputError(
        f"{columns.table} has no column {slot.name!r:.60} (data.prompt_template); it has {columns.listed}\n"
        f"  {BRACES_HINT}"
    )


def _answer_beside(prompt: list[Column], columns: Columns, config: DataConfig) -> Column | None:
    """Returns the answer's column, and refuses a template that would show it to the model."""
    if answer := columns.answer(config, exclude=prompt):
        return answer
    if not (shown := columns.answer(config)):
        return None
    name = ".".join(shown)
    raise InputError(
        f"data.prompt_template would show the model the answer, {name!r} of {columns.table}; take it out, or if that "
        f"is meant, set data.answer_column = {name!r}"
    )


def _with_its_parts(main: Column, answer: Column | None, columns: Columns) -> list[Column]:
    """Joins the layouts that have only one reading, and refuses the rest."""
    others = [name for name in columns.names if (name,) not in (main, answer)]
    parts, name = missing_parts(main, others, columns.rows), ".".join(main)
    parts = [part for part in parts if _is_never_hidden(part, name) or not columns.is_for_a_reward(part)]
    # Beside a column called `prompt` these may be for a reward's **kwargs, which only the run's plan can tell.
    if not parts or (plain(name) == "prompt" and not any(_is_choices(part, letters=True) for part in parts)):
        return [main]
    cells = [row.get(parts[0]) for row in columns.rows]
    if len(parts) == 1 and not any(isinstance(cell, dict | list) for cell in cells):
        if plain(parts[0]) in ("body", *_PASSAGES) and plain(name) in ("question", "problem", "instruction"):
            return [(parts[0],), main]
        if (plain(name), plain(parts[0])) == ("instruction", "input"):
            return [main, (parts[0],)]
    answers = [value_at(row, answer) for row in columns.rows] if answer else []
    raise half_a_prompt(columns.table, name, parts, columns.rows[0], answers)


def _is_never_hidden(part: str, main: str) -> bool:
    """Tells whether the task makes no sense without this column, so that it is shown even if a reward reads it."""
    return plain(part) == "body" or _is_choices(part) or (plain(main), plain(part)) == ("instruction", "input")


def _is_choices(name: str, letters: bool = False) -> bool:
    return bool(_CHOICES.fullmatch(plain(name))) or (letters and plain(name) in _LETTERS)


def _lacks(prompt: Any, part: Any) -> bool:
    """Tells whether a prompt's text lacks any text of `part`."""
    if isinstance(part, dict | list):
        return any(_lacks(prompt, item) for item in (part.values() if isinstance(part, dict) else part))
    return isinstance(prompt, str) and not (is_empty(part) or holds_messages(prompt) or str(part).strip() in prompt)
