"""Reads rows that hold the replies to learn, for supervised fine-tuning. docs/sft.md lists the layouts.

Such a task's `prompt` is all that comes before the first reply to learn. Its `answer` is the rest, as messages.
"""

from dataclasses import replace
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.cells import as_messages, as_template_args, from_json, holds_messages, is_empty, without_nulls
from pitstop.tasks.data.row_layout import RowLayout
from pitstop.tasks.data.table import CONVERSATIONS, Column, Columns, plain, prompt_candidates, value_at
from pitstop.tasks.task import Message, Task, turns_of

# The first that a file has holds its replies. A worked solution comes before an answer, which may be only a number.
_REPLIES = ("completion", "response", "output", "solution", "answer", "extra_info.answer")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THINKING = "enable_thinking"  # verl's column, and an argument of chat templates


def naming_the_replies(columns: Columns, config: DataConfig) -> DataConfig:
    """Returns the config with the column of the replies as `answer_column`. A conversation's is the prompt's too."""
    if config.answer_column:
        return config
    found = (columns.find([name], "set data.answer_column to the one to use") for name in _REPLIES)
    replies, chats = next(filter(None, found), None), _chats(columns, config)
    if chats and (not replies or (plain(replies[0]) != "completion" and _any_ends_with_a_reply(columns, chats))):
        return config.model_copy(update=dict.fromkeys(("prompt_column", "answer_column"), ".".join(chats)))
    if not replies:
        raise InputError(
            f"{columns.table} has no replies for sft to learn. Give it `messages` with turns of the assistant, or "
            f"`prompt` and `completion`. Or set data.answer_column, or for whole conversations data.prompt_column, to "
            f"one of {columns.listed}"
        )
    changes = {"answer_column": ".".join(replies)}
    if not (config.prompt_column or config.prompt_template or prompt_candidates(columns.names, config)):
        changes |= {"prompt_column": "input"} if "input" in columns.names else {}
    return config.model_copy(update=changes)


def demonstration(task: Task, layout: RowLayout, is_json: bool) -> Task:
    """Divides a task at its first reply to learn. If it has none, its `answer` is empty."""
    assert layout.answer
    given: str | list[Message] = []
    if layout.prompt == [layout.answer] and not layout.template:
        rest = turns_of(task.prompt)
    else:
        given, rest = task.prompt, _as_replies(value_at(task.columns, layout.answer), layout.answer, task.where)
    rest = [_checked(turn, task.where, is_json) for turn in rest]
    if isinstance(given, list):
        given = [_checked(turn, task.where, is_json) for turn in given]

    # A greeting with which the assistant opens a conversation answers nothing, so no episode could have sampled it.
    asked = 0 if given else next((place + 1 for place, turn in enumerate(rest) if turn["role"] == "user"), 1)
    places = [place for place, turn in enumerate(rest) if place >= asked and is_learned(turn)]
    first, last = (places[0], places[-1] + 1) if any(_says_something(rest[at]) for at in places) else (len(rest), 0)
    if first:
        given = [*turns_of(given), *rest[:first]]

    args, taken = task.template_args, task.taken_from
    if not is_empty(thinking := task.columns.get(_THINKING)):
        args, taken = args | as_template_args({_THINKING: thinking}, _THINKING, task.where), (*taken, _THINKING)
    return replace(task, prompt=given, answer=rest[first:last], template_args=args, taken_from=taken)


def is_learned(turn: Message) -> bool:
    """Tells whether a message is a reply to learn. In OpenAI's files, a `weight` of 0 makes one mere context."""
    return turn["role"] == "assistant" and turn.get("weight") != 0


def _chats(columns: Columns, config: DataConfig) -> Column | None:
    """Returns the column of messages that may hold whole conversations."""
    if config.prompt_template:
        return None
    remedy = "set data.prompt_column to the one to use"
    column = columns.prompt(config) if config.prompt_column else columns.find(("messages", CONVERSATIONS), remedy)
    return column if column and any(holds_messages(value_at(row, column)) for row in columns.rows) else None


def _any_ends_with_a_reply(columns: Columns, chats: Column) -> bool:
    cells = (as_messages(value_at(row, chats), ".".join(chats), columns.table) for row in columns.rows)
    return any(turns and turns[-1]["role"] == "assistant" for turns in cells)


def _as_replies(value: Any, column: Column, where: str) -> list[Message]:
    if is_empty(value) or value == []:
        return []
    if isinstance(value, str | int | float) and not holds_messages(value):
        return [{"role": "assistant", "content": str(value)}]
    if not (turns := as_messages([value] if isinstance(value, dict) else value, ".".join(column), where)):
        raise InputError(
            f"{where}: {'.'.join(column)!r} is {value!r:.60}; it must be text, or messages with role and content"
        )
    return turns


def _says_something(reply: Message) -> bool:
    return bool(reply["content"].strip() or reply.get("tool_calls") or reply.get("reasoning_content"))


def _checked(turn: Message, where: str, is_json: bool) -> Message:
    """Returns a message with text as its content, any thinking in `reasoning_content`, and its calls in one form."""
    if turn["role"] not in _ROLES:
        raise InputError(f"{where} has a message with the role {turn['role']!r:.60}; use one of {', '.join(_ROLES)}")
    if len(turn) == 2 and isinstance(turn.get("content"), str):
        return turn
    if turn.get("weight", 1) not in (0, 1):
        raise InputError(f"{where} has a message with the weight {turn['weight']!r:.60}; it must be 0 or 1")
    checked = turn | {"content": turn.get("content") or ""}
    if thought := turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking"):
        if not isinstance(thought, str):
            raise InputError(f"{where} has the reasoning {thought!r:.60}, which is not text")
        checked["reasoning_content"] = thought
    if calls := from_json(checked.pop("tool_calls", None) or [], "tool_calls", "calls", where):
        checked["tool_calls"] = [
            _call(call, where, is_json) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return checked


def _call(call: Any, where: str, is_json: bool) -> dict[str, Any]:
    """Returns a tool call with its arguments as an object. Parquet gives each call every argument that any has."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    given = function.get("arguments") or {} if isinstance(function, dict) else None
    arguments = from_json(given, "tool_calls", "arguments", where)
    if not (function and isinstance(arguments, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"{where} has the tool call {call!r:.60}; it needs a name, and arguments that are an object")
    if not (is_json or isinstance(given, str)):
        arguments = without_nulls(arguments)
    named = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **named, "function": {"name": function["name"], "arguments": arguments}}
