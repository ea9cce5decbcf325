"""Parses tool calls from a reply, in the formats of the common open models. No text makes a parser raise."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from pitstop.tasks.data.json_rows import decoded_if_json
from pitstop.tasks.session import ToolCall

Parsed = tuple[str, list[ToolCall]]  # what the reply says besides its calls, and the calls
ToolParser = Callable[[str], Parsed]

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_NAMED = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name"|type"\s*:\s*"function")))(.*)', re.DOTALL)
_PYTHONIC = re.compile(r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|(?=<\|tool_call_start\|>)|\Z)", re.DOTALL)
_JSON_NAMES = {"true": True, "false": False, "null": None}
_SEPARATOR = re.compile(r"[\s;]*")


def hermes(text: str) -> Parsed:
    """Parses `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Hermes and Qwen write."""
    return _TAGGED.sub("", text), [call for body in _TAGGED.findall(text) for call in _from_json(body)]


def qwen_xml(text: str) -> Parsed:
    """Parses `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`. Every value is text."""
    calls = []
    for body in _TAGGED.findall(text):
        if found := _FUNCTION.fullmatch(body):
            calls.append(ToolCall(found[1], dict(_PARAMETER.findall(found[2]))))
        else:
            calls.append(_malformed("it has no <function=NAME> ... </function>"))
    return _TAGGED.sub("", text), calls


def mistral(text: str) -> Parsed:
    """Parses `[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or later models' `[TOOL_CALLS]name[ARGS]{...}`."""
    said, *bodies = text.split("[TOOL_CALLS]")
    calls = []
    for body in bodies:
        named = _NAMED.fullmatch(body)
        calls += [_call({"name": named[1], "arguments": named[2]})] if named else _from_json(body)
    return said, calls


def llama(text: str) -> Parsed:
    """Parses a reply that is nothing but `{"name": ..., "parameters": ...}`, perhaps after `<|python_tag|>`."""
    found = _BARE.fullmatch(text)
    is_call = found and any(sign in text for sign in ("<|python_tag|>", '"parameters"', '"arguments"'))
    return ("", _from_json(found[1])) if found and is_call else (text, [])


def lfm2(text: str) -> Parsed:
    """Parses `<|tool_call_start|>[f(x=1), g()]<|tool_call_end|>`. On request, LFM2 writes JSON there instead."""
    calls = []
    for body in _PYTHONIC.findall(text):
        calls += _from_json(body) if body.lstrip("[ \n").startswith("{") else _from_python(body)
    return _PYTHONIC.sub("", text), calls


PARSERS: list[ToolParser] = [hermes, qwen_xml, mistral, llama, lfm2]


def declared_by(tokenizer: Any) -> ToolParser:
    """Returns a parser for the format that the tokenizer's own `response_template` describes."""

    def parse(text: str) -> Parsed:
        try:
            message = tokenizer.parse_response(text, prefix="")
            calls = [_call(call.get("function", call)) for call in message.get("tool_calls") or []]
        except Exception as error:  # it has no error type of its own for text that does not fit
            return text, [_malformed(str(error).partition("\n")[0])]
        return message.get("content") or "", calls

    return parse


def _from_json(text: str) -> list[ToolCall]:
    """Reads one call, a list of them, or several with semicolons between."""
    values, at, text = [], 0, text.strip()
    try:
        while at < len(text):
            value, end = json.JSONDecoder(strict=False).raw_decode(text, at)
            values += value if isinstance(value, list) else [value]
            gap = _SEPARATOR.match(text, end)
            at = gap.end() if gap else end
    except (ValueError, RecursionError) as error:
        return [_malformed(f"it is not JSON ({error})")]
    return [_call(value) for value in values] or [_malformed("it is empty")]


def _from_python(text: str) -> list[ToolCall]:
    """Reads one call or a list of them. Nothing is evaluated but literals."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of an escape such as \d, which stays as it is
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return [_malformed(f"it is not Python ({error})")]
    nodes = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
    return [_python_call(node) for node in nodes] or [_malformed("it is empty")]


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        return _malformed("it is not written as name(argument=value)")
    try:
        arguments = {keyword.arg: ast.literal_eval(_JsonNames().visit(keyword.value)) for keyword in node.keywords}
        return ToolCall(ast.unparse(node.func), json.loads(json.dumps(arguments)))
    except (ValueError, TypeError, RecursionError, OverflowError):
        return _malformed("its arguments are not plain text, numbers, lists and dicts")


class _JsonNames(ast.NodeTransformer):
    """Reads true, false and null, which models mix into Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _call(value: Any) -> ToolCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return _malformed('it has no "name"')
    arguments = decoded_if_json(value.get("arguments", value.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        return _malformed("its arguments are not a JSON object")
    return ToolCall(value["name"], arguments)


def _malformed(reason: str) -> ToolCall:
    return ToolCall("", error=f"the tool call cannot be read: {reason}")
