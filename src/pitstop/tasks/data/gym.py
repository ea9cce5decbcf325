"""Generates tasks with reasoning-gym, for a source written as `gym:NAME?key=value&key=value`."""

import dataclasses
import difflib
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import pydantic

from pitstop.config.schema import GYM_PREFIX
from pitstop.errors import InputError
from pitstop.tasks.data.json_rows import decoded_if_json


def rows(source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each generated task's location, for error messages, and its columns."""
    dataset = generator_of(source)
    for index in range(len(dataset)):
        where = f"{source}, task {index}"
        try:
            entry = dataset[index]
        except Exception as error:
            raise InputError(f"{where}: reasoning-gym raised {type(error).__name__}: {error}") from None
        yield where, {name: entry[name] for name in ("question", "answer", "metadata")} | {"gym": source}


@functools.cache
def generator_of(source: str) -> Any:
    """Returns the reasoning-gym dataset that a source names, with the settings in its query."""
    try:
        from reasoning_gym.factory import DATASETS
    except ModuleNotFoundError:
        raise InputError(f"{source} needs a library: pip install reasoning-gym") from None
    name, _, query = source.removeprefix(GYM_PREFIX).partition("?")
    if name not in DATASETS:
        nearest = difflib.get_close_matches(name, DATASETS, n=3) or sorted(DATASETS)
        raise InputError(f"reasoning-gym has no task {name!r}; it has {', '.join(nearest)}")
    generator, settings = DATASETS[name]
    kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(settings)}
    # Task i is drawn from seed + i, so sources must be far apart to share no tasks.
    given: dict[str, Any] = {"seed": zlib.crc32(source.encode()) >> 1}
    for key, _, text in (pair.partition("=") for pair in query.split("&") if pair):
        if key not in kinds:
            raise InputError(f"{source}: {name} has no setting {key!r}; it has {', '.join(kinds)}")
        value = text if kinds[key] is str else decoded_if_json(text)
        try:
            given[key] = pydantic.TypeAdapter(kinds[key]).validate_python(value)
        except pydantic.ValidationError as error:
            raise InputError(f"{source}: {key} {error.errors()[0]['msg'].removeprefix('Input ')}") from None
    try:
        return generator(config=settings(**given))
    except Exception as error:  # it checks its settings with assertions
        raise InputError(f"{source}: {error}") from None
