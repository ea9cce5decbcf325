"""Parses tool calls from a reply, in the formats of the common open models.

No text makes a parser raise, and its time is linear in the text: a pattern for a block also ends at the end of the
text, so that no search runs there twice. A call that cannot be read says why, and leaves the other calls as they are.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from pitstop.tasks.chat.arguments import NOT_A_LITERAL, literal, python_expression, typed
from pitstop.tasks.chat.thinking import CHANNEL_HEADER
from pitstop.tasks.data.json_rows import decoded_if_json
from pitstop.tasks.session import ToolCall

Parsed = tuple[str, list[ToolCall]]  # what the reply says besides its calls, and the calls
ToolParser = Callable[[str], Parsed]

_MAX_DEPTH = 32  # of arguments; Gemma's template writes them by recursion


def _blocks(start: str, end: str) -> re.Pattern[str]:
    """Returns the pattern of a block, which also ends where the next starts. Its group is the block's body."""
    start, end = re.escape(start), re.escape(end)
    return re.compile(rf"{start}(.*?)(?:{end}|(?={start})|\Z)", re.DOTALL)


def _deepseek(word: str) -> str:
    return f"<\uff5c{word.replace(' ', chr(0x2581))}\uff5c>"


_TAGGED = _blocks("<tool_call>", "</tool_call>")
_FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_NAMED = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name"|type"\s*:\s*"function")))(.*)', re.DOTALL)
_PYTHONIC = _blocks("<|tool_call_start|>", "<|tool_call_end|>")
_NAME = re.compile(r"[\w.:/-]+")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_GEMMA = _blocks("<|tool_call>", "<tool_call|>")
_GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
_GEMMA_WORD = re.compile(
    r'<\|"\|>(?P<text>.*?)(?:<\|"\|>|\Z)|"(?:[^"\\]|\\.)*"?|(?<=[{,])(?P<key>[^][{},:"<]+)(?=:)|\bNone\b', re.DOTALL
)
_DEEPSEEK = _blocks(_deepseek("tool call begin"), _deepseek("tool call end"))
_DEEPSEEK_GROUP = re.compile(f"{_deepseek('tool calls begin')}|{_deepseek('tool calls end')}")
_SPACE = "(?:atem:|\uff5cDSML\uff5c)"  # Muse's and DeepSeek's name spaces for the same tags
_INVOKE = re.compile(rf"<{_SPACE}invoke\b(.*?)(?:</{_SPACE}invoke>|(?=<{_SPACE}invoke\b)|\Z)", re.DOTALL)
_INVOKE_GROUP = re.compile(rf"</?{_SPACE}(?:function|tool)_calls>")
_INVOKE_NAME = re.compile(r' name="([^"]+)">(.*)', re.DOTALL)
_INVOKE_ARGUMENT = re.compile(
    rf'<{_SPACE}parameter name="([^"<]+)"(?: string="(true|false)")?>(.*?)(?:</{_SPACE}parameter>|\Z)', re.DOTALL
)
_HEADER = re.compile(f"({CHANNEL_HEADER})")
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_PLAIN_HEADER = "<|end|><|message|>"  # of a channel that is neither thinking nor a call
_SEPARATOR = re.compile(r"[\s;]*")


def hermes(text: str) -> Parsed:
    """Parses `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Hermes and Qwen write."""
    return _TAGGED.sub("", text), [call for body in _TAGGED.findall(text) for call in _from_json(body)]


def qwen_xml(text: str) -> Parsed:
    """Parses `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, as Qwen3.5 writes."""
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


def glm(text: str) -> Parsed:
    """Parses `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""
    calls = []
    for body in _TAGGED.findall(text):
        name = _GLM_ARGUMENT.sub(" ", body).strip()
        if _NAME.fullmatch(name):
            calls.append(ToolCall(name, {key.strip(): value for key, value in _GLM_ARGUMENT.findall(body)}))
        else:
            calls.append(_malformed("it is not a name and pairs of <arg_key> and <arg_value>"))
    return _TAGGED.sub("", text), calls


def gemma(text: str) -> Parsed:
    """Parses `<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`."""
    calls = []
    for body in _GEMMA.findall(text):
        if found := _GEMMA_CALL.fullmatch(body):
            calls.append(_named_call(found[1], _GEMMA_WORD.sub(_gemma_word_as_json, found[2])))
        else:
            calls.append(_malformed("it is not written as call:NAME{...}"))
    return _GEMMA.sub("", text), calls


def deepseek(text: str) -> Parsed:
    """Parses V3.1's calls, which are a name and JSON, and those of V3 and R1, which have the JSON in a code fence."""
    calls = []
    for body in _DEEPSEEK.findall(text):
        name, _, arguments = (part.strip() for part in body.partition(_deepseek("tool sep")))
        if name == "function" and not arguments.startswith("{"):
            name, _, fenced = arguments.partition("\n")
            arguments = fenced.strip().removeprefix("```json").removesuffix("```")
        calls.append(_named_call(name.strip(), arguments))
    return _DEEPSEEK_GROUP.sub("", _DEEPSEEK.sub("", text)), calls


def dsml(text: str) -> Parsed:
    """Parses `invoke` tags with `parameter` tags inside, as DeepSeek writes from V3.2 on."""
    return _INVOKE_GROUP.sub("", _INVOKE.sub("", text)), [_invoked(body) for body in _INVOKE.findall(text)]


def harmony(text: str) -> Parsed:
    """Parses gpt-oss's `to=functions.f`, before or after the name of the channel, and the JSON in that channel."""
    return _from_channels(text, lambda recipient, body: [_named_call(recipient.removeprefix("functions."), body)])


def muse(text: str) -> Parsed:
    """Parses the `invoke` tags in each channel that is addressed to a tool."""
    return _from_channels(text, lambda _, body: dsml(body)[1] or [_malformed("it has no <atem:invoke>")])


PARSERS: list[ToolParser] = [hermes, qwen_xml, mistral, llama, lfm2, glm, gemma, deepseek, harmony, muse, dsml]
IN_CHANNELS: list[ToolParser] = [harmony, muse]
_WITH_TYPES: list[ToolParser] = [hermes, mistral, llama, lfm2, gemma, deepseek, harmony]  # they tell 5 from "5"


def read(parser: ToolParser, text: str, tools: Sequence[dict[str, Any]]) -> Parsed:
    """Parses a text into calls whose arguments have their types, and are shallow enough to be copied and rendered."""
    said, calls = parser(text)
    if parser not in _WITH_TYPES:
        calls = [ToolCall(call.name, typed(call.name, call.arguments, tools), call.error) for call in calls]
    return said, [_unless_too_deep(call) for call in calls]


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
        tree = python_expression(text)
    except NOT_A_LITERAL as error:
        return [_malformed(f"it is not Python ({error})")]
    nodes = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
    return [_python_call(node) for node in nodes] or [_malformed("it is empty")]


def _python_call(node: ast.expr) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
        return _malformed("it is not written as name(argument=value)")
    try:
        return ToolCall(ast.unparse(node.func), {str(each.arg): literal(each.value) for each in node.keywords})
    except NOT_A_LITERAL:
        return _malformed("its arguments are not plain text, numbers, lists and dicts")


def _from_channels(text: str, calls_in: Callable[[str, str], list[ToolCall]]) -> Parsed:
    """Reads the channels that are addressed to a tool. `calls_in` gets the recipient and the text of each."""
    first, *rest = _HEADER.split(text)
    said, calls = [first], []
    for header, body in zip(rest[::2], rest[1::2], strict=True):
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] not in ("user", "self"):
            calls += calls_in(recipient[1], body.removesuffix("<|end|>"))
            said.append(_PLAIN_HEADER)  # the call has ended any thinking
        else:
            said += [header, body]
    return "".join(said), calls


def _gemma_word_as_json(word: re.Match[str]) -> str:
    if word["text"] is not None:
        return json.dumps(word["text"])
    if word["key"] is not None:
        return json.dumps(word["key"].strip())
    return "null" if word[0] == "None" else word[0]


def _invoked(body: str) -> ToolCall:
    found = _INVOKE_NAME.fullmatch(body)
    if not found or _INVOKE_ARGUMENT.sub("", found[2]).strip():
        return _malformed("it is not an invoke tag with a name, and parameter tags inside")
    given = _INVOKE_ARGUMENT.findall(found[2])
    return ToolCall(found[1], {key: decoded_if_json(value) if text == "false" else value for key, text, value in given})


def _named_call(name: str, arguments: str) -> ToolCall:
    """Reads a call whose name stands apart from the JSON of its arguments."""
    if not _NAME.fullmatch(name):
        return _malformed("it has no name")
    try:
        return _call({"name": name, "arguments": json.loads(arguments.strip() or "{}", strict=False)})
    except (ValueError, RecursionError) as error:
        return _malformed(f"its arguments are not JSON ({error})")


def _call(value: Any) -> ToolCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return _malformed('it has no "name"')
    arguments = decoded_if_json(value.get("arguments", value.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        return _malformed("its arguments are not a JSON object")
    return ToolCall(value["name"], arguments)


def _unless_too_deep(call: ToolCall) -> ToolCall:
    level: list[Any] = [call.arguments]
    for _ in range(_MAX_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in nested for item in items]
    return _malformed("its arguments are nested too deeply") if level else call


def _malformed(reason: str) -> ToolCall:
    return ToolCall("", error=f"the tool call cannot be read: {reason}")
