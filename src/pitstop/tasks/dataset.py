"""Tasks, from the rows of the user's files. docs/data.md says what is understood."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pitstop.config import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.reading.cells import Message, as_answer, as_prompt
from pitstop.tasks.reading.columns import find_columns, plain, value_at
from pitstop.tasks.reading.limits import Row, Rows
from pitstop.tasks.reading.sources import Sources, tables

MAX_COLUMNS = 1000
_ASKED_FOR_BY_NAME = ("data_source", "extra_info")  # by verl's rewards
_MEDIA = ("image", "images", "video", "videos")


@dataclass(frozen=True, slots=True)
class Task:
    id: int  # its place among the tasks of all the files, from 0
    where: str  # file and line, for error messages
    prompt: str | list[Message]  # as the file has it
    answer: Any
    columns: dict[str, Any]  # the whole row; a column that only other rows have is None
    taken_from: tuple[str, ...] = ()  # the columns that are the prompt and the answer
    tools: tuple[dict[str, Any], ...] = ()  # schemas from the row's `tools`, for the chat template
    template_args: dict[str, Any] = field(default_factory=dict)  # data.template_args, then the row's own


def read_tasks(sources: Sources, config: DataConfig) -> list[Task]:
    """Each file's columns are found on their own, so that files of several layouts can be mixed."""
    tasks: list[Task] = []
    for table, rows in tables(sources, config):
        tasks += _tasks(table, rows, config, first_id=len(tasks))
    names = _names("the tasks", (task.columns for task in tasks))
    for task in tasks:
        if len(task.columns) < len(names):
            task.columns.update({name: None for name in names if name not in task.columns})
    return tasks


def messages_of(task: Task, system: str | None) -> list[Message]:
    """A task's own system turn stands. An empty `system` is still a turn: it displaces the template's default."""
    turns = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    if system is None or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]


def in_training_order(tasks: Sequence[Task], seed: int) -> Iterator[Task]:
    """Every task once in each epoch, shuffled anew, without end."""
    for epoch in itertools.count():
        yield from random.Random(f"{seed} {epoch}").sample(tasks, len(tasks))


def _tasks(table: str, placed_rows: Rows, config: DataConfig, first_id: int) -> Iterator[Task]:
    places, rows = [], []
    for where, row in placed_rows:
        if any(value is not None for value in row.values()):  # a blank row of a sheet, after it was converted
            places.append(where)
            rows.append(row)
    if not rows:
        raise InputError(f"{table} has no tasks")
    names = _names(table, rows)
    prompt_column, answer_column = find_columns(table, rows, names, config)
    taken = tuple(column[0] for column in (prompt_column, answer_column) if column and len(column) == 1)
    renamed = [name for name in names if plain(name) in _ASKED_FOR_BY_NAME and plain(name) not in names]
    media = [name for name in names if plain(name) in _MEDIA]

    for number, (where, row) in enumerate(zip(places, rows, strict=True), first_id):
        for name in media:
            if row.get(name) and isinstance(row[name], dict | list):
                raise InputError(f"{where} has {name!r}, which the model would not see: Pitstop trains on text only")
        prompt = as_prompt(value_at(row, prompt_column), ".".join(prompt_column), where)
        answer = as_answer(value_at(row, answer_column), where) if answer_column else None
        for name in renamed:
            if name in row:
                row[plain(name)] = row.pop(name)
        yield Task(number, where, prompt, answer, row, taken)


def _names(table: str, rows: Iterable[Row]) -> list[str]:
    """Every row is given every column, so without a limit rows with names of their own would cost their square."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if len(names) > MAX_COLUMNS:
        raise InputError(f"there are {len(names):,} columns in {table}, and the limit is {MAX_COLUMNS:,}")
    return names
