"""Defines what an agent is to Pitstop, and calls one that is a function."""

import asyncio
import ctypes
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from pitstop.errors import InputError
from pitstop.rollout.failures import raised_by, returned_reward
from pitstop.tasks.task import Task
from pitstop.user_code import load_function

_OFFERED = ("task", "base_url", "api_key", "model")


@dataclass(frozen=True)
class Access:
    """Holds what an agent needs to call the model in one episode."""

    base_url: str  # it ends in /v1
    api_key: str
    model: str


# Plays one episode, and returns its reward or None. It raises EpisodeError if it fails. It is cancelled at its time
# limit or when its episode is given up, and must then clean up.
Agent = Callable[[Task, Access], Awaitable[float | None]]


class FunctionAgent:
    """Calls the user's function with those of the task, the URL, the key and the model's name that it declares."""

    def __init__(self, spec: str) -> None:
        self._function, self._label = load_function(spec, "agent"), f"the agent {spec}"
        signature = inspect.signature(self._function)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._names = [name for name in _OFFERED if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._names))
        except TypeError as error:
            raise InputError(
                f"{self._label} cannot be called ({error}); it gets by name what it declares of {', '.join(_OFFERED)}"
            ) from None

    async def __call__(self, task: Task, access: Access) -> float | None:
        offered = {"task": task} | asdict(access)
        call = functools.partial(self._function, **{name: offered[name] for name in self._names})
        try:
            result = call() if inspect.iscoroutinefunction(self._function) else await _on_a_thread(call)
            if inspect.isawaitable(result):
                result = await result
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # some libraries' timeouts are not Exceptions
            raise raised_by(self._label, self._function, error, task) from None
        return returned_reward(self._label, result, task)


async def _on_a_thread(call: Callable[[], Any]) -> Any:
    """Runs a plain function. If that is cancelled, the function gets SystemExit at its next line of Python."""
    running: set[int] = set()

    def run() -> Any:
        running.add(threading.get_ident())
        try:
            return call()
        finally:
            running.clear()

    try:
        return await asyncio.to_thread(run)
    finally:
        for thread in tuple(running):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
