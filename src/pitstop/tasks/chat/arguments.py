"""Gives a call's arguments the types that its tool declares, where a format writes `5` and `"5"` alike."""

import ast
import json
import warnings
from collections.abc import Sequence
from typing import Any

_JSON_NAMES = {"true": True, "false": False, "null": None}
NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


def typed(name: str, arguments: dict[str, Any], tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Decodes each argument that its schema does not allow to be text. What cannot be decoded stays as it is."""
    schema = next((tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name), None)
    declared = _object(_object(schema).get("properties"))
    return {
        key: _as_declared(value, _types(declared[key], schema)) if key in declared and isinstance(value, str) else value
        for key, value in arguments.items()
    }


def python_expression(text: str) -> ast.expr:
    """Parses Python without running it. Raises one of NOT_A_LITERAL."""
    with warnings.catch_warnings(action="ignore"):  # of an escape such as \d, which stays as it is
        return ast.parse(text.strip(), mode="eval").body


def literal(node: ast.expr) -> Any:
    """Returns the value of a Python literal that JSON can hold. Raises one of NOT_A_LITERAL."""
    return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(node))))


class _JsonNames(ast.NodeTransformer):
    """Reads true, false and null, which models mix into Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _as_declared(text: str, types: set[str]) -> Any:
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        return literal(python_expression(text))  # templates write True and None as Python does
    except NOT_A_LITERAL:
        return text


def _types(schema: Any, root: Any) -> set[str]:
    """Returns the types that a schema names, through its unions and references. It may be any JSON."""
    types: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        part = _object(waiting.pop())
        types.update(name for name in [part.get("type"), *_array(part.get("type"))] if isinstance(name, str))
        if any(isinstance(choice, str) for choice in [part.get("const"), *_array(part.get("enum"))]):
            types.add("string")
        if part.get("nullable"):  # as transformers writes an optional argument
            types.add("null")
        waiting += [choice for union in ("anyOf", "oneOf", "allOf") for choice in _array(part.get(union))]
        reference = part.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            target = root
            for key in reference.split("/")[1:]:
                target = _object(target).get(key)
            waiting.append(target)
    return types


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
