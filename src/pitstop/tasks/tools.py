"""Loads the user's tools and runs calls to them. Whatever a call does wrong becomes text for the model."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic

from pitstop.errors import InputError
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.forks import Died, Forks, awaited
from pitstop.tasks.reading.cells import joined_parts
from pitstop.tasks.session import ToolCall
from pitstop.tasks.tool_calls import decoded
from pitstop.tasks.tool_schema import schema_of
from pitstop.user_code import load_function

_PROCESSES = 64  # for plain tools; one starts only when all the others are busy
_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Result:
    text: str
    failed: bool = False


class Toolbox:
    def __init__(self, specs: Sequence[str], timeout_s: float) -> None:
        self.timeout_s = timeout_s
        tools: dict[str, _Tool] = {}
        for spec in specs:
            name = spec.rpartition(":")[2]
            if name in tools:
                raise InputError(f"two tools are named {name}; the model calls each by its name, so rename one")
            tools[name] = _Tool(load_function(spec, "tool"), name)
        self._tools, self.schemas = tools, [tool.schema for tool in tools.values()]
        if not all(tool.is_async for tool in tools.values()):
            self._forks = Forks(lambda call: tools[call.name].run(call.arguments), size=_PROCESSES)

    async def run(self, call: ToolCall) -> Result:
        if call.error:
            return _failure(call.error)
        if call.name not in self._tools:
            return _failure(f"there is no tool {call.name!r}; the tools are: {', '.join(self._tools)}")
        try:
            if self._tools[call.name].is_async:
                return await Clock(self.timeout_s).run(self._tools[call.name].run_async(call.arguments))
            return await self._forks.call(self.timeout_s, call)
        except Overdue as error:
            return _failure(f"{call.name} {error}")
        except Died as error:
            return _failure(f"{call.name} did not return: {error}")
        except Cancelled:
            return _failure(f"{call.name} was cancelled")
        except RecursionError:
            return _failure(f"{call.name}: the arguments are nested too deeply")


class _Tool:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.schema = schema_of(function, name)
        self._name, self.is_async = name, inspect.iscoroutinefunction(function)
        self._function = pydantic.validate_call(config=_LENIENT)(function)
        properties = self.schema["function"]["parameters"]["properties"]
        self._not_text = {key for key, kind in properties.items() if "string" not in kind.get("type", "")}

    def run(self, given: dict[str, Any]) -> Result:
        try:
            return _success(awaited(self._start(given)))
        except (Exception, SystemExit) as error:
            return self._explained(error)

    async def run_async(self, given: dict[str, Any]) -> Result:
        try:
            return _success(await self._start(given))
        except (Exception, SystemExit) as error:
            return self._explained(error)

    def _start(self, given: dict[str, Any]) -> Any:
        return self._function(**{k: decoded(value) if k in self._not_text else value for k, value in given.items()})

    def _explained(self, error: BaseException) -> Result:
        if not isinstance(error, pydantic.ValidationError):
            return _failure(f"{type(error).__name__}: {error}")
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        return _failure(f"{self._name}: {'; '.join(problems)}")


def _success(value: Any) -> Result:
    if isinstance(value, list) and value and all(map(_is_text_part, value)):
        value = joined_parts(value, "the tool's result")
    return Result(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def _is_text_part(item: Any) -> bool:
    """Tells a part of a message from a record that has more to say, which is written as JSON."""
    return isinstance(item, dict) and item == {"type": "text", "text": str(item.get("text"))}


def _failure(reason: str) -> Result:
    return Result(f"Error: {reason}", failed=True)
