"""Breaks an evaluation down by its sets of tasks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from pitstop.tasks.task import Task

T = TypeVar("T")
V = TypeVar("V")


def sets_of(tasks: Sequence[Task]) -> dict[str, list[int]]:
    """Returns the places of each set's tasks. A set comes before its parts.

    The sets are those that `data.eval` names, or else the values of `data_source`. A named set that has several of
    those also has a part for each, which is called `SET/SOURCE`.
    """
    places: dict[str | None, list[int]] = defaultdict(list)
    for place, task in enumerate(tasks):
        places[task.set_name].append(place)
    sets: dict[str, list[int]] = {}
    for name, members in places.items():
        parts: dict[str, list[int]] = defaultdict(list)
        for place in members:
            if (source := tasks[place].columns.get("data_source")) not in (None, ""):
                parts[f"{name}/{source}" if name else str(source)].append(place)
        if name:
            sets[name] = members
        if not name or len(parts) > 1:
            sets |= parts
    return sets


def by_set(items: Sequence[T], tasks: Sequence[Task], measure: Callable[[Sequence[T]], dict[str, V]]) -> dict[str, V]:
    """Measures the items, one for each task, all together and then under `sets/NAME/` for each set."""
    found = dict(measure(items))
    for name, places in sets_of(tasks).items():
        found |= {f"sets/{name}/{key}": value for key, value in measure([items[place] for place in places]).items()}
    return found
