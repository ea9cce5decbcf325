"""Finds, by trial conversations, how a chat template treats an episode's replies, tool calls and results."""

import os
import re
from collections.abc import Sequence

from pitstop.errors import InputError
from pitstop.tasks.chat import tool_parsers
from pitstop.tasks.chat.codec import EscapingCodec
from pitstop.tasks.chat.omissions import Tools
from pitstop.tasks.chat.template import ChatTemplate
from pitstop.tasks.chat.thinking import THOUGHT_KEYS
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Message

_QUESTION = {"role": "user", "content": "A question."}
_CALL = ToolCall("trial_tool", {"trial_argument": "trial value"})
_ARGUMENTS = {"type": "object", "properties": {"trial_argument": {"type": "string", "description": "An argument."}}}
_TOOL = {"type": "function", "function": {"name": "listed_tool", "description": "A tool.", "parameters": _ARGUMENTS}}
_RESULT, _THOUGHT, _REMARK = "trial result", "trial thought", "trial remark"
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")  # <think> and <tool_call> begin alike


class ReplyFormat:
    """Knows how one model writes tool calls, and how its template wants a reply and its thinking handed back."""

    def __init__(self, template: ChatTemplate, codec: EscapingCodec, with_tools: bool) -> None:
        self.template, self.codec = template, codec
        self._tools = [_TOOL] if with_tools else []
        try:
            asked = self._render([_QUESTION])
            answer = reply_message("An answer.") | {"reasoning_content": _THOUGHT}
            thought = self._render([_QUESTION, answer], ask=False)
        except Exception as error:
            raise InputError(f"the model's chat template cannot render a question and its answer: {error}") from None
        if with_tools and "listed_tool" not in asked:
            raise InputError(
                "the model's chat template ignores tools, so the model would never hear of them; "
                "use a model whose template takes them, such as Qwen3"
            )
        self._takes_thought_apart = _THOUGHT in thought
        self.end_of_turn = template.turns.end_of_turn
        self._stops = re.compile(
            "|".join(re.escape(self.codec.decode([stop]).strip()) for stop in template.stop_tokens) or "(?!)"
        )
        self._parser = self._find_parser(asked) if with_tools else None
        # Most templates take a reply's calls as the text that was sampled. The rest write them out anew.
        called = reply_message("", [_CALL])
        self.rewrites_calls = with_tools and not self._takes_calls_as_text(called)
        if self.rewrites_calls and not self._shows_results(called):
            raise InputError("the model's chat template takes tools, but does not show messages with the role `tool`")
        thought_out = called | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)
        self._takes_thought_with_calls = self.rewrites_calls and _THOUGHT in self._answered(thought_out)
        # gpt-oss's template refuses text beside thinking and calls. Gemma's puts it after the results, and then ends
        # the turn without asking for a reply.
        remarked = self._answered(thought_out | {"content": _REMARK}) if self._takes_thought_with_calls else _RESULT
        self._text_joins_thought = not remarked or _REMARK in remarked.partition(_RESULT)[2]

    def parse_calls(self, text: str, tools: Tools) -> tool_parsers.Parsed:
        """Returns what a reply says besides its tool calls, and the calls, with arguments of the tools' types."""
        return self._after_thinking(self._parser, text, tools) if self._parser else (text, [])

    def escape(self, reply: Message) -> Message:
        """Escapes the control tokens in a parsed reply, other than the marks of its thinking."""
        content = self.template.thinking.between_marks(self.codec.escape, reply["content"])
        return self.codec.escape(reply) | {"content": content}

    def with_thinking(self, reply: Message, begun: str) -> Message:
        """Returns the reply with its thinking where the template looks for it. The prompt held its start, `begun`."""
        content = begun + reply["content"]
        if "tool_calls" in reply and self._takes_thought_with_calls:
            marks = self.template.thinking
            return self._with_calls(reply, *marks.channels(content) or marks.apart(content) or ("", content))
        if channels := self.template.thinking.channels(content):  # the template writes the headers itself
            return reply | {"reasoning_content": channels[0], "content": channels[1]}
        thought, end, rest = content.partition("</think>")
        if self._takes_thought_apart and end and thought.lstrip().startswith("<think>"):
            return reply | {"reasoning_content": thought.partition("<think>")[2].strip(), "content": rest.lstrip("\n")}
        return reply | {"content": content}

    def as_given(self, message: Message) -> Message:
        """Returns a message that the model did not sample, with the thinking of its calls where the template looks."""
        if message.get("tool_calls") and self._takes_thought_with_calls:
            return self._with_calls(message, message.get("reasoning_content") or "", message.get("content") or "")
        return message

    def end_of_reply(self, text: str, start: int) -> int | None:
        """Returns where the model would have stopped, had it written the text from `start` on."""
        found = self._stops.search(text, start)
        return found.start() if found else None

    def _render(self, messages: Sequence[Message], ask: bool = True) -> str:
        return self.template.apply(messages, self._tools, ask)

    def _with_calls(self, reply: Message, thought: str, said: str) -> Message:
        """Returns a reply with calls, with what it thinks and says in the fields that the template takes."""
        if self._text_joins_thought:
            thought, said = "\n".join(filter(None, [thought, said])), ""
        return reply | {"content": said} | (dict.fromkeys(THOUGHT_KEYS, thought) if thought else {})

    def _after_thinking(self, parser: tool_parsers.ToolParser, text: str, tools: Tools) -> tool_parsers.Parsed:
        """Reads the calls after the thinking. One that the model only considers while it thinks is not made."""
        marks = self.template.thinking
        thought, rest = ("", text) if parser in tool_parsers.IN_CHANNELS else marks.split(text)
        if (end := marks.first_thought_end(text)) < len(thought):  # a mark within a call's argument closes nothing
            said, calls = tool_parsers.read(parser, text[end:], tools)
            if marks.before_marks(said) == said and not any(call.error for call in calls):
                return (text[:end] + said).strip(), calls
        said, calls = tool_parsers.read(parser, rest, tools)
        return (thought + said).strip(), calls

    def _find_parser(self, asked: str) -> tool_parsers.ToolParser:
        """Returns the first parser that reads back a call which the template wrote."""
        try:
            text = self._render([_QUESTION, reply_message("", [_CALL])], ask=False)
        except Exception as error:
            raise InputError(f"the model's chat template cannot render a tool call: {error}") from None
        tokenizer = self.template.tokenizer
        declared = [tool_parsers.declared_by(tokenizer)] if getattr(tokenizer, "response_template", None) else []
        if _CALL.name not in text:  # it leaves calls to the reply's text
            return declared[0] if declared else self._described_parser(asked + (self.template.system or ""))
        start = len(_HALF_A_TAG.sub("", os.path.commonprefix([asked, text])))  # noqa: RUF071 - these are not paths
        written = text[start : self.end_of_reply(text, text.index(_CALL.name))]
        for parser in tool_parsers.PARSERS + declared:
            if self._after_thinking(parser, written, [])[1] == [_CALL]:
                return parser
        raise InputError(
            f"the model writes tool calls as {written!r:.200}, which Pitstop cannot read; "
            "describe the format with a response_template in its tokenizer_config.json"
        )

    def _described_parser(self, asked: str) -> tool_parsers.ToolParser:
        """Returns the parser of the format that the prompt asks for, or for which the model has tokens."""
        if "<tool_call>" in asked and "<function=" in asked:
            return tool_parsers.qwen_xml
        if "<tool_call>" in asked and "arguments" in asked:
            return tool_parsers.hermes
        if "<|tool_list_start|>" in asked or "<|tool_call_start|>" in self.codec.controls.values():
            return tool_parsers.lfm2
        raise InputError(
            "the model's chat template neither writes tool calls nor describes a format that Pitstop reads, so no call "
            "would be run; describe the format with a response_template in its tokenizer_config.json, or ask in "
            'data.system for calls as <tool_call>{"name": ..., "arguments": ...}</tool_call>'
        )

    def _takes_calls_as_text(self, called: Message) -> bool:
        """Tells whether the template goes on from a call that it gets as text as it does from one that it writes."""
        as_text = reply_message(_REMARK)
        if self._parser in tool_parsers.IN_CHANNELS or not self._shows_results(as_text):
            return False
        after_text = self._stops.search(self._answered(as_text).partition(_REMARK)[2])
        after_call = self._stops.search(self._answered(called).partition(_CALL.name)[2].partition(_RESULT)[0])
        return not (after_text and after_call) or after_text[0] == after_call[0]

    def _answered(self, reply: Message) -> str:
        """Renders a reply with a call and its result, or returns nothing if the template refuses them."""
        try:
            return self._render([_QUESTION, reply, result_message(_RESULT, _CALL, 0)])
        except Exception:
            return ""

    def _shows_results(self, reply: Message) -> bool:
        result = result_message(_RESULT, _CALL, 0)
        try:
            return self._render([_QUESTION, reply, result, reply, result]).count(_RESULT) == 2
        except Exception:
            return False


def reply_message(content: str, calls: Sequence[ToolCall] = (), first: int = 0) -> Message:
    """Returns an assistant's message. `first` is the number of calls that the episode made before these."""
    listed = [
        {"type": "function", "id": _call_id(number), "function": {"name": call.name, "arguments": call.arguments}}
        for number, call in enumerate(calls, first)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def result_message(content: str, call: ToolCall, number: int) -> Message:
    """Returns the message with the result of a call, which is the episode's `number`th from 0."""
    return {"role": "tool", "content": content, "name": call.name, "tool_call_id": _call_id(number)}


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's template insists on nine letters and digits
