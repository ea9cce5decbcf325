"""Finds text that a chat template leaves out. Most templates skip what they do not expect, and raise nothing."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pitstop.tasks.chat.images import ANCHORS
from pitstop.tasks.chat.thinking import ThinkingMarks
from pitstop.tasks.task import Message

Tools = list[dict[str, Any]]

_SWITCH = re.compile(r"</?\w+>|/(?:no_?)?think")  # such as /no_think, which a template may act on and remove
_REMEMBERED_SHAPES = 4096


class OmissionCheck:
    """Checks that a rendered prompt shows every message, tool and tool call that it was given."""

    def __init__(self, template: str, thinking: ThinkingMarks) -> None:
        self._template, self._thinking = template, thinking
        self._shown: set[str] = set()  # shapes of conversations, of which the template shows every part

    def check(
        self,
        text: str,
        messages: Sequence[Message],
        tools: Tools,
        args: dict[str, Any],
        render: Callable[[Sequence[Message], Tools], str],
        sampled: Collection[int] = (),
    ) -> None:
        """Raises ValueError if `text`, which `render` made, lacks a message or a tool.

        `sampled` are the places of the model's own replies, which a template is free to shorten.
        """
        given = {place: message for place, message in enumerate(messages) if place not in sampled}
        for message in given.values():
            if not self.shows(text, message):
                raise _left_out(_described(message))
        for tool in tools:
            if tool["function"]["name"] not in text:
                raise _left_out(f"the tool {tool['function']['name']}")

        # Short or repeated text may be there by chance, so each shape is also rendered once with a label on every part.
        parts = [(turn["role"], bool(turn.get("content")), len(turn.get("tool_calls") or ())) for turn in messages]
        shape = repr((parts, list(given), len(tools), args))
        if shape not in self._shown:
            _check_labelled(messages, given, tools, render)
            if len(self._shown) < _REMEMBERED_SHAPES:
                self._shown.add(shape)

    def shows(self, text: str, message: Message) -> bool:
        """Tells whether the text has the message's content. A template may respace it, or quote it as JSON."""
        content = message.get("content") or ""
        if content.strip() in text:
            return True
        if len(pieces := ANCHORS.split(content)) > 1:  # the template writes its own text around an image
            return all(self.shows(text, message | {"content": piece}) for piece in pieces)
        if message["role"] == "assistant":  # templates drop the thinking of earlier turns on purpose
            content = self._thinking.split(content)[1]
        content, shown = content.strip(), self._without_spaces(text)
        forms = [content, json.dumps(content, ensure_ascii=False)[1:-1], json.dumps(content)[1:-1]]
        return any(self._without_spaces(form) in shown for form in forms)

    def _without_spaces(self, text: str) -> str:
        """Removes white space, and the switches that the template names."""
        return "".join(_SWITCH.sub(lambda found: "" if found[0] in self._template else found[0], text).split())


def _check_labelled(
    messages: Sequence[Message],
    given: dict[int, Message],
    tools: Tools,
    render: Callable[[Sequence[Message], Tools], str],
) -> None:
    """Renders the conversation with a unique label on each part, and raises ValueError if one is missing."""
    labels: dict[str, str] = {}

    def label(what: str) -> str:
        name = f"label{len(labels)}x"
        labels[name] = what
        return name

    def renamed(entry: dict[str, Any], what: str) -> dict[str, Any]:
        function = entry.get("function", entry)
        named = function | {"name": label(f"{what} {function.get('name')}")}
        return entry | {"function": named} if "function" in entry else named

    labelled = [dict(message) for message in messages]
    for place, message in given.items():
        if (message.get("content") or "").strip():
            labelled[place]["content"] += label(_described(message))
        if message.get("tool_calls"):
            labelled[place]["tool_calls"] = [renamed(call, "the call to") for call in message["tool_calls"]]
    text = render(labelled, [renamed(tool, "the tool") for tool in tools])
    for name, what in labels.items():
        if name not in text:
            raise _left_out(what)


def _described(message: Message) -> str:
    return f"the {message['role']} message {ANCHORS.sub('<image>', message['content'])!r:.60}"


def _left_out(what: str) -> ValueError:
    return ValueError(
        f"the model's chat template leaves out {what}, so the model would not see all of it; "
        "put it in a user message, or use a model whose template shows it"
    )
