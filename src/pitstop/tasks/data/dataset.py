"""Makes tasks from the rows of the user's files. docs/data.md says what is understood."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import countOf
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.cells import as_answer, as_system, as_template_args, as_tools, check_backslashes
from pitstop.tasks.data.checks import check_no_media, check_no_totals, check_prefills
from pitstop.tasks.data.demonstrations import demonstration, naming_the_replies
from pitstop.tasks.data.row_images import ImageFinder, RowImages, check_no_places
from pitstop.tasks.data.row_layout import RowLayout, find_layout
from pitstop.tasks.data.sources import Sources, tables
from pitstop.tasks.data.table import MAX_COLUMNS, Column, Columns, RewardParameters, Row, Table, plain, value_at
from pitstop.tasks.task import Task

_VERL_COLUMNS = ("data_source", "extra_info")  # verl's rewards ask for these by their exact names


def read_tasks(
    sources: Sources | Mapping[str, Sources],
    config: DataConfig,
    reward_parameters: RewardParameters = tuple,
    supervised: bool = False,
) -> list[Task]:
    """Reads each file with a layout of its own, so that layouts can be mixed. A mapping names sets of tasks.

    A column that is among the `reward_parameters` is not taken for media, or for a part of the prompt. The tasks of
    a `supervised` run are demonstrations, whose answers are the replies to learn.
    """
    tasks: list[Task] = []
    as_template_args(config.template_args, "data.template_args", "the config")
    for set_name, source in sources.items() if isinstance(sources, Mapping) else [("", sources)]:
        for table in tables(source, config):
            read = _tasks(table, config, reward_parameters, supervised, first_id=len(tasks))
            tasks += [replace(task, set_name=set_name) for task in read] if set_name else read
    names = _column_names("the tasks", (task.columns for task in tasks))
    for task in tasks:
        if len(task.columns) < len(names):
            task.columns.update({name: None for name in names if name not in task.columns})
    return tasks


def in_training_order(tasks: Sequence[Task], seed: int, shuffle: bool = True) -> Iterator[Task]:
    """Yields every task once in each epoch, shuffled anew, without end."""
    for epoch in itertools.count():
        yield from random.Random(f"{seed} {epoch}").sample(tasks, len(tasks)) if shuffle else tasks


def _tasks(
    table: Table, config: DataConfig, reward_parameters: RewardParameters, supervised: bool, first_id: int
) -> list[Task]:
    places, rows, finder = [], [], ImageFinder(table.folder, config.image_column)
    images: list[RowImages | None] = []
    for where, row in table.rows:
        if countOf(row.values(), None) < len(row):  # or it is a blank row of a sheet, after that was converted
            places.append(where)
            images.append(finder.take(row, where))
            rows.append(row)
    if not rows:
        raise InputError(f"{table.name} has no tasks")
    names = _column_names(table.name, rows)
    columns = Columns(table.name, rows, names, reward_parameters)
    layout = find_layout(columns, naming_the_replies(columns, config) if supervised else config)
    if config.image_column and plain(config.image_column) not in map(plain, names):
        raise InputError(
            f"{table.name} has no column {config.image_column!r} (data.image_column); it has {columns.listed}"
        )
    check_no_media(places, columns, layout.taken, chosen=bool(config.image_column))
    renamed = [name for name in names if plain(name) in _VERL_COLUMNS and plain(name) not in names]
    texts = (*layout.prompt, layout.system, layout.answer if supervised else None)
    escaped = [column for column in dict.fromkeys(texts) if column and table.is_json]

    tasks = []
    for number, (where, row, own) in enumerate(zip(places, rows, images, strict=True), first_id):
        for column in escaped:
            _cell(check_backslashes, column, row, where)
        task = _task(number, where, row, layout, config, supervised)
        if own or finder.column:
            if supervised and layout.answer and layout.prompt != [layout.answer]:
                check_no_places(value_at(row, layout.answer), ".".join(layout.answer), where, bool(finder.column))
            task = (own or RowImages()).placed_in(task, finder.column)
        tasks.append(demonstration(task, layout, table.is_json) if supervised else task)
        for name in renamed:
            if name in row:
                row[plain(name)] = row.pop(name)
    if not table.is_json and len(tasks) > 1:
        check_no_totals(tasks[-1])
    if supervised:  # a prefill gives nothing away there
        return tasks
    chats = ((task.where, task.prompt, task.answer) for task in tasks if isinstance(task.prompt, list))
    check_prefills([chat for chat in chats if chat[1][-1]["role"] == "assistant"])
    return tasks


def _task(number: int, where: str, row: Row, layout: RowLayout, config: DataConfig, supervised: bool) -> Task:
    prompt, taken = layout.prompt_of(row, where), layout.taken
    system = _cell(as_system, layout.system, row, where)
    own_args = _cell(as_template_args, layout.template_args, row, where)
    if system and isinstance(prompt, list) and prompt[0]["role"] == "system":
        if system != prompt[0].get("content"):  # so that `check` names the column as unused
            taken = tuple(name for name in taken if (name,) != layout.system)
        system = None
    return Task(
        id=number,
        where=where,
        prompt=prompt,
        answer=None if supervised else _cell(as_answer, layout.answer, row, where),  # `demonstration` reads replies
        columns=row,
        taken_from=taken,
        tools=_cell(as_tools, layout.tools, row, where) or (),
        template_args=config.template_args | own_args if own_args else config.template_args,
        system=system,
    )


def _cell(read: Callable[[Any, str, str], Any], column: Column | None, row: Row, where: str) -> Any:
    return read(value_at(row, column), ".".join(column), where) if column else None


def _column_names(table: str, rows: Iterable[Row]) -> list[str]:
    """Returns every name that any row has, and refuses too many.

    Every row is given every column, so without a limit rows with names of their own would cost their square.
    """
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if len(names) > MAX_COLUMNS:
        raise InputError(f"there are {len(names):,} columns in {table}, and the limit is {MAX_COLUMNS:,}")
    return names
