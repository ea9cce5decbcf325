"""Turns a call into the tokens of a prompt, and a sample into the reply that the caller gets."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pitstop.errors import InputError
from pitstop.gateway.calls import BadRequestError, Call, Choice, Ending, ToolUse
from pitstop.tasks.chat import History, ParsedReply, Prompt, Renderer, reply_message, result_message
from pitstop.tasks.chat.thinking import thought_and_answer
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Message, Task
from pitstop.trajectory import Sample


class Replier:
    """Renders calls and parses their samples with a `Renderer` that has `multi_turn` and no tools of its own."""

    def __init__(
        self, renderer: Renderer, template_args: dict[str, Any] | None = None, images: ImageFiles | None = None
    ) -> None:
        """A call's own template arguments override `template_args`. Its text may have marks of `images`."""
        self._renderer, self._template_args, self._images = renderer, template_args or {}, images or {}

    def prompt(self, call: Call) -> Prompt:
        """Renders a whole call. Raises BadRequestError if the chat template refuses it, or would leave a part out."""
        return self.start(call, for_template(call.messages))[1]

    def choice(self, prompt: Prompt, sample: Sample, stop_string: str | None = None) -> Choice:
        """Returns the reply. If a stop string ended it, the sample must end with the token that completes that."""
        return self.parse(prompt, sample, stop_string)[0]

    def start(self, call: Call, messages: list[Message]) -> tuple[History, Prompt]:
        """Starts a conversation with the call's messages, as `for_template` gave them, and returns its prompt too."""
        end = opening_length(messages)
        if end == len(messages) - 1 and messages[end]["role"] == "assistant":
            end += 1  # the template knows best where the start of a first reply goes
        args = self._template_args | call.template_args
        images = self._images | call.images
        task = Task(
            0, "the request", messages[:end], None, {}, tools=tuple(call.tools), template_args=args, images=images
        )
        with _as_bad_request():
            history = self._renderer.history_of(task)
        return history, self.go_on(history, messages[end:])

    def go_on(self, history: History, messages: Sequence[Message]) -> Prompt:
        """Adds messages to a conversation, and returns its prompt. A last one of the assistant's starts the reply."""
        with _as_bad_request():
            if messages and messages[-1]["role"] == "assistant":
                return history.prefilled(self._renderer.bridge(history, messages[:-1]), messages[-1]["content"])
            return self._renderer.bridge(history, messages)

    def parse(self, prompt: Prompt, sample: Sample, stop_string: str | None) -> tuple[Choice, ParsedReply]:
        """Returns the reply for the caller, and as it was parsed. Calls that cannot be read are not made."""
        parsed = self._renderer.parse(prompt, sample)
        if calls := [call for call in parsed.tool_calls if not call.error]:
            uses = list(map(_tool_use, calls))
            return Choice(parsed.answer.strip(), parsed.reasoning, uses, "tool_calls", len(sample.tokens)), parsed
        text = parsed.completion
        if stop_string and stop_string in text:
            text = text.rpartition(stop_string)[0]
        reasoning, content = thought_and_answer(text)
        ending: Ending = "stop_string" if stop_string else "end" if sample.stopped else "length"
        return Choice(content, reasoning, [], ending, len(sample.tokens), stop_string), parsed


def for_template(messages: Sequence[Message]) -> list[Message]:
    """Returns a call's messages in one form, however the caller has written them.

    Tool calls are numbered in place of their ids, each result has its tool's name, and reasoning stands apart.
    """
    if not messages:
        raise BadRequestError("the request has no messages")
    if messages[-1].get("tool_calls"):
        raise BadRequestError("the request ends with the assistant's tool call; add the tool's result")
    converted: list[Message] = []
    unanswered: list[tuple[str | None, ToolCall, int]] = []  # of the last reply: each call's id, the call, its number
    count = 0
    for place, message in enumerate(messages):
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            named = (at for at, each in enumerate(unanswered) if each[0] == message.get("tool_call_id"))
            _, call, number = unanswered.pop(next(named, 0)) if unanswered else (None, ToolCall(""), count)
            converted.append(result_message(content, call, number))
        elif role == "assistant" and place < len(messages) - 1:
            unanswered = [
                (each.get("id"), ToolCall(each["function"]["name"], each["function"]["arguments"]), number)
                for number, each in enumerate(message.get("tool_calls") or (), count)
            ]
            inline, content = thought_and_answer(content)
            converted.append(reply_message(content, [call for _, call, _ in unanswered], count))
            if reasoning := message.get("reasoning_content") or inline:
                converted[-1]["reasoning_content"] = reasoning
            count += len(unanswered)
        else:
            converted.append({"role": role, "content": content})
    return converted


def opening_length(messages: Sequence[Message]) -> int:
    """Counts the messages that stand for a task's prompt: those before the first reply or result after a question."""
    asked = False
    for place, message in enumerate(messages):
        if asked and message["role"] in ("assistant", "tool"):
            return place
        asked = asked or message["role"] == "user"
    return len(messages)


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise BadRequestError(str(error)) from None
    except RecursionError:
        raise BadRequestError("the request is nested too deeply") from None


def _tool_use(call: ToolCall) -> ToolUse:
    """Gives a call an id, and rids it of what JSON cannot hold: lone surrogates, and numbers that are not finite."""
    written = json.dumps([call.name, call.arguments], ensure_ascii=False).encode(errors="replace")
    name, arguments = json.loads(written, parse_constant=lambda _: None)
    return ToolUse(f"call_{secrets.token_hex(12)}", name, arguments)
