"""Renders a prompt, parses a reply, and bridges to the next turn.

An episode goes like this:

    prompt = renderer.render(task)
    history = renderer.new_history(prompt)
    while ...:
        prompt = renderer.bridge(history, new_messages)
        sample = ...  # from an engine, after prompt.tokens
        reply = renderer.parse(prompt, sample)
        history.add_reply(prompt, sample, reply_message(reply.raw_content, reply.tool_calls))

A single reply needs only `render` and `parse`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pitstop.errors import InputError
from pitstop.images import IMAGE_MARK, mark_of
from pitstop.models.huggingface import ModelInfo
from pitstop.tasks.chat.codec import MARK, CompletionDecoder, EscapingCodec
from pitstop.tasks.chat.history import History, Prompt
from pitstop.tasks.chat.images import ImageTokens
from pitstop.tasks.chat.reply_format import ReplyFormat
from pitstop.tasks.chat.template import ChatTemplate
from pitstop.tasks.chat.thinking import thought_and_answer
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Message, Task
from pitstop.trajectory import Sample, token_array


@dataclass(frozen=True)
class ParsedReply:
    """Holds a sampled reply as text, and the tool calls that it makes."""

    completion: str  # all of it, as rewards read it: without special tokens, and with its thinking in <think>
    content: str  # the same, without the text of its tool calls
    raw_content: str  # for the chat template: what a reply with calls says besides them, in the model's own marks
    tool_calls: list[ToolCall]

    @property
    def reasoning(self) -> str:
        """Returns the thinking in `content`, without its marks."""
        return thought_and_answer(self.content)[0]

    @property
    def answer(self) -> str:
        """Returns `content` without its thinking."""
        return thought_and_answer(self.content)[1]


class Renderer:
    """Converts between one model's tokens and messages, with three verbs: `render`, `parse` and `bridge`.

    Tool calls and later turns need `multi_turn`, which refuses a model whose template or tokenizer cannot serve them.
    """

    def __init__(
        self,
        model: ModelInfo,
        system: str | None = None,
        tools: Sequence[dict[str, Any]] = (),
        template_args: dict[str, Any] | None = None,
        multi_turn: bool = False,
        images: ImageTokens | None = None,
    ) -> None:
        self._template = ChatTemplate(model, system, tools, template_args, multi_turn, images)
        self.images = self._template.images
        self._completions = CompletionDecoder(model.tokenizer, self._template.thinking)
        self._has_tools, self._multi_turn = bool(tools), multi_turn
        self._formats: dict[bool, ReplyFormat] = {}  # by whether there are tools, which a task may bring
        self.stop_tokens = self._template.stop_tokens
        if multi_turn:
            if not model.tokenizer.chat_template:
                raise InputError(
                    "an environment needs a chat template, and the model has none; use its instruct version"
                )
            self._codec = EscapingCodec(model.tokenizer)
            self._formats[self._has_tools] = ReplyFormat(self._template, self._codec, self._has_tools)

    def render(self, task: Task) -> Prompt:
        """Renders a task's messages and tools as the prompt of a first reply.

        Raises InputError, which names the row, if the model would not see all of it or its calls could not be read.
        """
        return self.render_all([task])[0]

    def render_all(self, tasks: Sequence[Task]) -> list[Prompt]:
        """Renders several tasks, and tokenises them as one batch."""
        firsts = []
        for task in tasks:
            firsts.append(self._template.first_prompt(task))
            if self._multi_turn:
                self._format_of(task)
        encoded = zip(firsts, self._template.encode(firsts), strict=True)
        return [Prompt(first, first.text, first.begun, token_array(ids), images) for first, (ids, images) in encoded]

    def parse(self, prompt: Prompt, sample: Sample) -> ParsedReply:
        """Parses the tokens that were sampled after a prompt. A reply that was cut off makes no calls."""
        body = sample.without_end(self.stop_tokens)
        completion = self._completions.decode(body, prompt.begun)
        if self._multi_turn and sample.stopped:
            written = prompt.begun + self._codec.decode(body)
            task = prompt.first.task
            said, calls = self._format_of(task).parse_calls(written, self._template.tools_of(task))
            if calls:
                return ParsedReply(completion, self._template.thinking.rewritten(said), said, calls)
        return ParsedReply(completion, completion, raw_content="", tool_calls=[])

    def bridge(self, history: History, messages: Sequence[Message] = ()) -> Prompt:
        """Adds messages to a history, and returns the prompt of the next reply. Sampled text keeps its tokens.

        Raises InputError if the template leaves a message out.
        """
        for message in messages:
            history.add(message)
        return history.next_prompt()

    def last_turn_text(self, history: History) -> str:
        """Returns all of the model's last turn, with the text that extended it, in the form of a completion."""
        return self._completions.decode(*history.last_turn)

    def new_history(self, prompt: Prompt) -> History:
        """Starts a conversation from a prompt that `render` made."""
        return History(self._format_of(prompt.first.task), prompt.first)

    def history_of(self, task: Task) -> History:
        """Starts a conversation from a task, without tokenising its prompt. Raises InputError as `render` does."""
        first = self._template.first_prompt(task)
        if MARK in first.text or first.text.encode(errors="replace").decode() != first.text:
            raise InputError(f"{task.where}: cannot tokenise the prompt: it has a lone surrogate, or U+{ord(MARK):X}")
        return History(self._format_of(task), first)

    def shorten(self, text: str, limit: int) -> str:
        """Cuts the text of a tool's result to at most `limit` tokens. Its images stay, and do not count."""
        pieces = IMAGE_MARK.split(text)
        if (short := self._codec.shorten(words := "".join(pieces[::2]), limit)) == words:
            return text
        return "".join(map(mark_of, pieces[1::2])) + short

    def messages(self, task: Task) -> list[Message]:
        """Returns a task's messages, with the system message that applies."""
        return self._template.messages(task)

    def kind(self, task: Task) -> int:
        """Returns a hash that tasks share if the template treats them alike, without rendering them."""
        return self._template.kind(task)

    def text(self, task: Task) -> str:
        """Returns a task's prompt as the model reads it, with its special tokens spelled out."""
        tokens = self.render(task).tokens.tolist()
        return self.images.folded(self._template.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _format_of(self, task: Task) -> ReplyFormat:
        with_tools = self._has_tools or bool(task.tools)
        if with_tools not in self._formats:
            try:
                self._formats[with_tools] = ReplyFormat(self._template, self._codec, with_tools)
            except InputError as error:
                raise InputError(f"{task.where} has tools, but {error}") from None
        return self._formats[with_tools]
