"""Describes a Python function to the model."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

from pitstop.errors import InputError


def schema_of(function: Callable[..., Any], name: str) -> dict[str, Any]:
    """transformers' schema. That insists on a docstring with a line for each argument, so it is given a stand-in."""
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
