"""Loads the user's tools and runs calls to them. Whatever a call does wrong becomes text for the model."""

import asyncio
import inspect
import json
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import PIL.Image
import pydantic

from pitstop.errors import InputError
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.data.cells import is_image_part, joined_parts
from pitstop.tasks.data.json_rows import decoded_if_json
from pitstop.tasks.forks import Died, ForkPool, Nursery, awaited
from pitstop.tasks.image_file import ImageFile, ImageFiles
from pitstop.tasks.session import ToolCall
from pitstop.user_code import load_function

_PROCESSES = 64  # for plain tools, in each rollout worker
_IMAGE_FIELDS = ({"type", "image"}, {"type", "image_url"}, {"type", "source"})  # TRL's, OpenAI's and Anthropic's
_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class ToolResult:
    """Holds the text that the model gets back from a call, and whether the call failed."""

    text: str
    failed: bool = False
    images: ImageFiles = field(default_factory=dict)  # whose marks the text has


class Toolbox:
    """Holds a run's functions and their schemas, and runs calls to them under a time limit.

    Async tools run on the event loop, and plain ones in forks of this process, which have what it has imported.
    """

    def __init__(self, specs: Sequence[str], timeout_s: float) -> None:
        self.timeout_s = timeout_s
        tools: dict[str, Tool] = {}
        for spec in specs:
            name = spec.rpartition(":")[2]
            if name in tools:
                raise InputError(f"two tools are named {name}; the model calls each by its name, so rename one")
            tools[name] = Tool(load_function(spec, "tool"), name)
        self._tools, self.schemas = tools, [tool.schema for tool in tools.values()]
        self._nursery: Nursery | None = None
        if not all(tool.is_async for tool in tools.values()):
            served = SimpleNamespace(run=lambda call: tools[call.name].run(call.arguments))
            self._nursery = Nursery(lambda _: served)
            self._forks = ForkPool(self._nursery, "tool", _PROCESSES)

    def close(self) -> None:
        """Ends the processes of plain tools."""
        if self._nursery:
            self._forks.close()
            self._nursery.close()

    async def run(self, call: ToolCall) -> ToolResult:
        if call.error:
            return failure(call.error)
        if call.name not in self._tools:
            return failure(f"there is no tool {call.name!r}; the tools are: {', '.join(self._tools)}")
        try:
            if self._tools[call.name].is_async:
                return await Clock(self.timeout_s).run(self._tools[call.name].run_async(call.arguments))
            return await self._forks.call("run", call, patience_s=self.timeout_s)
        except Overdue:
            return failure(f"{call.name} did not finish within {self.timeout_s:g} s")
        except Died as error:
            return failure(f"{call.name} did not return: its process {error}")
        except Cancelled:
            return failure(f"{call.name} was cancelled")
        except RecursionError:
            return failure(f"{call.name}: the arguments are nested too deeply")


class Tool:
    """Calls one of the user's functions, with the model's arguments converted to the types that it declares."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.schema = _schema_of(function, name)
        self._name, self.is_async = name, inspect.iscoroutinefunction(function)
        self._function = pydantic.validate_call(config=_LENIENT)(function)
        properties = self.schema["function"]["parameters"]["properties"]
        self._not_text = {key for key, kind in properties.items() if "string" not in kind.get("type", "")}

    def run(self, given: dict[str, Any]) -> ToolResult:
        try:
            return success(awaited(self._start(given)))
        except BaseException as error:  # some libraries' timeouts are not Exceptions
            return self._as_failure(error)

    async def run_async(self, given: dict[str, Any]) -> ToolResult:
        try:
            return success(await self._start(given))
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            return self._as_failure(error)

    def _start(self, given: dict[str, Any]) -> Any:
        arguments = {key: decoded_if_json(value) if key in self._not_text else value for key, value in given.items()}
        return self._function(**arguments)

    def _as_failure(self, error: BaseException) -> ToolResult:
        if not isinstance(error, pydantic.ValidationError):
            return failure(f"{type(error).__name__}: {error}")
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        return failure(f"{self._name}: {'; '.join(problems)}")


def names_in(schemas: Sequence[dict[str, Any]]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _schema_of(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """Returns a function's JSON schema, as transformers writes it.

    transformers insists on a docstring with a line for each argument, so it is given a stand-in that has one.
    """
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise InputError(f"the tool {name} is a {type(function).__name__}; wrap it in a function")
    parameters = inspect.signature(function).parameters
    for parameter in parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InputError(f"the tool {name} takes {parameter}, but a model passes each argument by its name")
        if parameter.annotation is parameter.empty:
            raise InputError(f"the tool {name} needs a type hint on its argument, as in `{parameter.name}: str`")
    summary, notes, _ = parse_google_format_docstring(inspect.getdoc(function) or "")
    lines = "".join(f"    {key}: {(notes or {}).get(key) or key}\n" for key in parameters)

    def stand_in() -> None: ...

    stand_in.__name__, stand_in.__doc__ = name, f"{summary or name}\n\nArgs:\n{lines}" if lines else summary or name
    vars(stand_in)["__signature__"] = inspect.signature(function)
    try:
        stand_in.__annotations__ = {k: hint for k, hint in typing.get_type_hints(function).items() if k != "return"}
        return get_json_schema(stand_in)
    except Exception as error:
        raise InputError(f"the tool {name} cannot be described to the model: {error}") from None


def success(value: Any) -> ToolResult:
    """Returns what a tool has returned as text: joined if it is parts of a message, and otherwise as JSON."""
    if isinstance(value, PIL.Image.Image | ImageFile):
        value = [value]
    if isinstance(value, list | tuple) and _are_parts(value):
        images: ImageFiles = {}
        return ToolResult(joined_parts(list(value), "the tool's result", images), images=images)
    if isinstance(value, str):
        return ToolResult(str.__str__(value))  # a subclass, such as a node of a parsed page, may not pickle
    return ToolResult(json.dumps(value, ensure_ascii=False, default=_as_text))


def _are_parts(items: Sequence[Any]) -> bool:
    """Tells whether a list is the parts of a message. Plain strings are parts only beside an image."""
    if any(map(_is_image, items)):
        return all(isinstance(item, str) or _is_text_part(item) or _is_image(item) for item in items)
    return bool(items) and all(map(_is_text_part, items))


def _as_text(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        raise TypeError("the result has an image that the model would not see; return a list of texts and images")
    return str(value)


def _is_text_part(item: Any) -> bool:
    """Tells a part of a message from a record that has more to say, which is written as JSON."""
    return isinstance(item, dict) and item == {"type": "text", "text": str(item.get("text"))}


def _is_image(item: Any) -> bool:
    """Tells an image from a record of one, such as a result of a search, which has further fields."""
    return is_image_part(item) and (not isinstance(item, dict) or item.keys() in _IMAGE_FIELDS)


def failure(reason: str) -> ToolResult:
    return ToolResult(f"Error: {reason}", failed=True)
