"""A chat template, and what trial conversations show of its habits."""

import os
import re
from collections.abc import Sequence
from typing import Any

from pitstop.errors import InputError
from pitstop.models import ModelInfo
from pitstop.tasks import tool_calls
from pitstop.tasks.codec import MARK, Codec
from pitstop.tasks.dataset import Message
from pitstop.tasks.session import ToolCall

_QUESTION = {"role": "user", "content": "A question."}
_CALL = ToolCall("trial_tool", {"trial_argument": "trial value"})
_RESULT, _THOUGHT = "trial result", "trial thought"
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_HALF_A_TAG = re.compile(r"<\w*\Z")  # <think> and <tool_call> begin alike


class Template:
    def __init__(self, model: ModelInfo, tools: list[dict[str, Any]]) -> None:
        if not model.tokenizer.chat_template:
            raise InputError("an environment needs a chat template, and the model has none; use its instruct version")
        self._tokenizer, self._tools = model.tokenizer, tools
        self.codec = Codec(model.tokenizer)
        try:
            asked = self.render([_QUESTION])
            answered = self.render([_QUESTION, reply_message(MARK)], ask=False)
            thought = self.render([_QUESTION, reply_message("An answer.") | {"reasoning_content": _THOUGHT}], ask=False)
        except Exception as error:
            raise InputError(f"the model's chat template cannot render a question and its answer: {error}") from None
        if any(tool["function"]["name"] not in asked for tool in tools) or (tools and asked == self._without_tools()):
            raise InputError(
                "the model's chat template ignores tools, so the model would never hear of environment.tools; "
                "use a model whose template takes them, such as Qwen3"
            )
        self._takes_thought_apart = _THOUGHT in thought
        closing = self.codec.encode(answered.partition(MARK)[2].strip())[:1]
        self.end_of_turn = [token for token in closing if token in self.codec.controls]  # none, or one
        self.stop_tokens = sorted({*model.stop_tokens, *self.end_of_turn})
        self._stops = re.compile(
            "|".join(re.escape(self.codec.decode([stop]).strip()) for stop in self.stop_tokens) or "(?!)"
        )
        self._reader = self._find_reader(asked) if tools else None
        # Most templates take a reply's calls as the text that was sampled. The rest write them out anew.
        self.rewrites_calls = bool(tools) and not self._shows_results(reply_message("A call."))
        if self.rewrites_calls and not self._shows_results(reply_message("", [_CALL])):
            raise InputError("the model's chat template takes tools, but does not show messages with the role `tool`")

    def render(self, messages: Sequence[Message], ask: bool = True) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=self._tools or None, add_generation_prompt=ask, tokenize=False
        )

    def read(self, text: str) -> tool_calls.Parsed:
        return tool_calls.after_thinking(self._reader, text) if self._reader else (text, [])

    def with_thinking(self, reply: Message, asked: str) -> Message:
        """The reply with its thinking where the template looks for it. The text `asked` may have opened the thought."""
        content = (opened[0] if (opened := _OPEN_THOUGHT.search(asked)) else "") + reply["content"]
        thought, end, rest = content.partition("</think>")
        if self._takes_thought_apart and end and thought.lstrip().startswith("<think>"):
            return reply | {"reasoning_content": thought.partition("<think>")[2].strip(), "content": rest.lstrip("\n")}
        return reply | {"content": content}

    def end_of_reply(self, text: str, start: int) -> int | None:
        """Where the model would have stopped, had it written the text from `start` on."""
        return found.start() if (found := self._stops.search(text, start)) else None

    def _without_tools(self) -> str:
        return self._tokenizer.apply_chat_template([_QUESTION], add_generation_prompt=True, tokenize=False)

    def _find_reader(self, asked: str) -> tool_calls.Reader:
        """The first that reads back a call which the template wrote."""
        try:
            text = self.render([_QUESTION, reply_message("", [_CALL])], ask=False)
        except Exception as error:
            raise InputError(f"the model's chat template cannot render a tool call: {error}") from None
        if _CALL.name not in text:  # it leaves calls to the reply's text, and can only have described their format
            return tool_calls.qwen_xml if "<function=" in asked else tool_calls.hermes
        start = len(_HALF_A_TAG.sub("", os.path.commonprefix([asked, text])))  # noqa: RUF071 - of text
        written = text[start : self.end_of_reply(text, text.index(_CALL.name))]
        declared = getattr(self._tokenizer, "response_template", None)
        for reader in [tool_calls.declared_by(self._tokenizer)] * bool(declared) + tool_calls.READERS:
            if tool_calls.after_thinking(reader, written)[1] == [_CALL]:
                return reader
        raise InputError(
            f"the model writes tool calls as {written!r:.200}, which Pitstop cannot read; "
            "describe the format with a response_template in its tokenizer_config.json"
        )

    def _shows_results(self, reply: Message) -> bool:
        result = result_message(_RESULT, _CALL, 0)
        try:
            return self.render([_QUESTION, reply, result, reply, result]).count(_RESULT) == 2
        except Exception:
            return False


def reply_message(content: str, calls: Sequence[ToolCall] = (), first: int = 0) -> Message:
    """`first` is the number of calls that the episode made before these."""
    listed = [
        {"type": "function", "id": _call_id(number), "function": {"name": call.name, "arguments": call.arguments}}
        for number, call in enumerate(calls, first)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def result_message(content: str, call: ToolCall, number: int) -> Message:
    return {"role": "tool", "content": content, "name": call.name, "tool_call_id": _call_id(number)}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template insists on nine letters and digits
