"""Finds the columns that reach neither the model nor a reward."""

from collections.abc import Sequence

from pitstop.config.schema import Config
from pitstop.tasks.data.cells import is_empty
from pitstop.tasks.data.row_layout import half_a_prompt, missing_parts
from pitstop.tasks.data.table import plain
from pitstop.tasks.rewards.conventions import Signature
from pitstop.tasks.task import Task

_SHOWN = 20


def unused_columns(
    tasks: Sequence[Task], signatures: Sequence[Signature], config: Config, has_class: bool = False
) -> str:
    """Returns a line that names them, which is empty if there are none.

    Raises InputError if nothing can read one that is named like a part of the prompt, such as `context`. With
    `has_class`, the `reset` of a class of tools gets every column.
    """
    asked_for = {name for signature in signatures for name in signature.takes}
    unused = {name: task for name, task in _not_taken(tasks).items() if not {name, plain(name)} & asked_for}
    readers = ["the environment"] if config.environment.own_code or has_class else []
    if any(signature.takes_all and not signature.is_verl for signature in signatures):
        readers.append("a reward's **kwargs")
    if not (readers or config.data.prompt_template):
        for name, task in unused.items():
            if missing_parts(("prompt",), [name], [task.columns | {"prompt": task.prompt}]):
                raise half_a_prompt(task.where, task.taken_from[0], [name], task.columns)
    names = ", ".join(name if name.isprintable() else repr(name) for name in list(unused)[:_SHOWN])
    if len(unused) > _SHOWN:
        names += f" and {len(unused) - _SHOWN:,} more"
    if names and readers:
        return f"{names} (unless read by {' or '.join(readers)})"
    return names


def _not_taken(tasks: Sequence[Task]) -> dict[str, Task]:
    """Returns each column that some task was not made from, with the first such task that has a value in it."""
    found: dict[str, Task] = {}
    for task in tasks:
        for name, value in task.columns.items():
            if name in found or name in task.taken_from or is_empty(value):
                continue
            if not any(taken.startswith(f"{name}.") for taken in task.taken_from):
                found[name] = task
    return found
