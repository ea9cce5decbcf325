"""Makes tools of a class's public methods, with an instance for each episode, as TRL's `environment_factory` does."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.data.cells import joined_parts
from pitstop.tasks.forks import awaited
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Task
from pitstop.tasks.tools import Tool

_NOT_TOOLS = ("reset", "get_reward")


def class_of(factory: Callable[..., Any]) -> type | None:
    """Returns the class that an entry of `environment.tools` makes instances of, or None if it is a function."""
    made = factory.func if isinstance(factory, functools.partial) else factory
    return made if inspect.isclass(made) else None


class ToolClass:
    """Describes a class's tools without making an instance, which may be costly."""

    def __init__(self, factory: Callable[..., Any], name: str) -> None:
        kind = class_of(factory)
        self.factory, self.name, self.gives_reward = factory, name, hasattr(kind, "get_reward")
        try:
            with suppress(ValueError):  # a built-in base may have no signature
                inspect.signature(factory).bind()
        except TypeError as error:
            raise InputError(f"each episode calls {name}() with no arguments, but it is {error}") from None
        self.schemas = [
            Tool(inspect.getattr_static(kind, key).__get__(object(), kind), key).schema
            for key, _ in inspect.getmembers(kind, inspect.isfunction)
            if not key.startswith("_") and key not in _NOT_TOOLS
        ]


def entered(instance: Any, stack: ExitStack) -> None:
    """Enters an instance that is a context manager, plain or async. The stack leaves it."""
    if hasattr(instance, "__aenter__"):
        awaited(instance.__aenter__())
        stack.callback(lambda: awaited(instance.__aexit__(None, None, None)))
    elif hasattr(instance, "__enter__"):
        stack.enter_context(instance)


def observation_of(instance: Any, task: Task, images: ImageFiles) -> str:
    """Calls `reset` with those of the row's columns that it takes, and returns the text that it adds to the prompt.

    The images that it shows are added to `images`.
    """
    if not hasattr(instance, "reset"):
        return ""
    row, parameters = {"prompt": task.prompt} | task.columns, inspect.signature(instance.reset).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        row = {name: value for name, value in row.items() if name in parameters}
    observation = awaited(instance.reset(**row))
    if isinstance(observation, list):
        return joined_parts(observation, "what reset returned", images)
    if not isinstance(observation, str | None):
        raise TypeError(f"reset returned {observation!r:.60}, not text, a list of parts or None")
    return str.__str__(observation or "")
