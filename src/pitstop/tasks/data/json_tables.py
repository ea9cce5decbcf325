"""Finds the rows of a JSON file that is a single object: pandas' layouts, and a list under a key such as "data"."""

import itertools
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.cells import holds_messages
from pitstop.tasks.data.table import MAX_COLUMNS, Row, Rows, matching_columns, plain, prompt_names, value_at

_WRAPPERS = ("data", "rows", "tasks", "examples", "questions", "items")
_FOR_THE_MODEL = ("system", "system_prompt", "system_message", "tools", "chat_template_kwargs", "instructions")


def unwrapped(rows: Rows, name: str, config: DataConfig) -> Rows:
    """Yields the rows inside a file's only object, if it wraps a table, and otherwise the file's own rows."""
    first = list(itertools.islice(rows, 2))
    inner = _inner_rows(first[0][1], name, config) if len(first) == 1 else None
    if inner is None:
        yield from itertools.chain(first, rows)
    else:
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(inner, 1))


def _inner_rows(whole: Row, name: str, config: DataConfig) -> list[Row] | None:
    """Returns the rows that an object wraps, or None if the object is itself a task."""
    if whole.keys() - {"index"} == {"columns", "data"} and not _are_rows(whole["data"]):
        return _records(name, whole["data"], columns=whole["columns"])
    prompts = _prompts(whole, config)
    is_task = any(holds_messages(prompt) or not isinstance(prompt, dict | list) for prompt in prompts)
    if is_task and not any(plain(key) in _WRAPPERS for key, value in whole.items() if _are_rows(value)):
        return None
    lists = [key for key, value in whole.items() if _are_rows(value)]
    with_tasks = [key for key in lists if _prompts(whole[key][0], config)]
    if len(with_tasks) > 1:
        raise InputError(
            f"{name} has tasks under {', '.join(map(repr, with_tasks))}, of which some may be for validation; "
            "save each list as a file of its own"
        )
    if with_tasks and (prompts or any(plain(key) in _FOR_THE_MODEL for key in whole)):
        raise InputError(
            f"{name} has tasks under {with_tasks[0]!r}, and beside them text that the model would not see; "
            "move it into each task, or to data.system or data.prompt_template"
        )
    if is_task:
        return None
    if with_tasks or (len(lists) == 1 and not prompts):
        return whole[(with_tasks or lists)[0]]
    if _are_rows(list(whole.values())) and _prompts(next(iter(whole.values())), config):  # each row under its id
        return list(whole.values())
    if 0 < len(whole) <= MAX_COLUMNS and any(
        all(isinstance(value, kind) for value in whole.values()) for kind in (dict, list)
    ):
        return _records(name, whole)
    return None


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value) and bool(value)


def _prompts(row: Row, config: DataConfig) -> list[Any]:
    return [value_at(row, column) for wanted in prompt_names(config) for column in matching_columns([row], row, wanted)]


def _records(name: str, data: Any, columns: Any = None) -> list[Row]:
    """Turns one of pandas' layouts into rows."""
    import pandas

    index = None
    if isinstance(data, dict) and _are_rows(list(data.values())):  # or pandas would sort the rows, and 3 would be 3.0
        index = list(dict.fromkeys(itertools.chain(*data.values())))
        data = {key: pandas.Series(cells, dtype=object) for key, cells in data.items()}
    try:
        frame = pandas.DataFrame(data, index, columns, dtype=object).rename(columns=str)
        if not frame.columns.is_unique:
            raise ValueError("two columns have one name")
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is a single JSON object, and its columns do not make a table: {error}") from None
    # Not to_dict(), which would respell 1.50 as 1.5.
    return [dict(zip(frame.columns, cells, strict=True)) for cells in frame.to_numpy(na_value=None)]
