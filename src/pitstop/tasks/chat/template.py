"""Applies a model's chat template to a task, and to the later turns of its episode."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pitstop.errors import InputError
from pitstop.images import Image
from pitstop.models.huggingface import ModelInfo
from pitstop.tasks.chat.images import ANCHORS, ImageTokens, in_parts
from pitstop.tasks.chat.omissions import OmissionCheck, Tools
from pitstop.tasks.chat.template_code import TemplateCode
from pitstop.tasks.chat.thinking import ThinkingMarks
from pitstop.tasks.chat.turns import TurnMarks
from pitstop.tasks.task import Message, Task, messages_of

_STAND_IN = "The prompt stands here."


@dataclass(frozen=True)
class FirstPrompt:
    """Holds a task's first prompt as text, and what an episode needs to go on from it."""

    task: Task
    text: str
    messages: list[Message]  # the turns before the first reply
    begun: str = ""  # the start of that reply, if `text` has one: a prefill, or thinking that the template opened
    prefilled: bool = False  # `begun` is the task's own text
    head: str = ""  # if the task's text already held the template: all before `begun`, and `messages` are a stand-in


class ChatTemplate:
    """Renders messages as text by the model's chat template, or as plain text if it has none.

    It continues a prefill, does not template a prompt twice, and refuses what the template would leave out.
    """

    def __init__(
        self,
        model: ModelInfo,
        system: str | None,
        tools: Sequence[dict[str, Any]] = (),
        template_args: dict[str, Any] | None = None,
        multi_turn: bool = False,
        images: ImageTokens | None = None,
    ) -> None:
        self.tokenizer, self.system, self.images = model.tokenizer, system, images or ImageTokens(model)
        self._tools, self._args = list(tools), template_args or {}
        source = self.tokenizer.chat_template or ""
        self._source = "\n".join(source.values()) if isinstance(source, dict) else source  # some models have several
        self._code = TemplateCode(self._source)
        self._window_allowed = not self._code.counts
        self._reserved = {"messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters} - {"documents"}
        self._checked_args: set[frozenset[str]] = set()
        self._check_args(self._args, "data.template_args")
        self._takes_only_parts = False  # as SmolVLM's does, which shows nothing of a content that is plain text
        if model.image_token is not None:
            with suppress(Exception):  # a template can raise anything
                self._takes_only_parts = _STAND_IN not in self.apply([{"role": "user", "content": _STAND_IN}], [])
        self.thinking = ThinkingMarks(self.tokenizer.get_added_vocab(), self._source)
        self.turns = TurnMarks(self.tokenizer, self.thinking, lambda messages, ask: self.apply(messages, [], ask))
        call_stops = self.turns.call_stops if multi_turn else []
        self.stop_tokens = sorted({*model.stop_tokens, *self.turns.stop_tokens, *call_stops})
        self.omissions = OmissionCheck(self._source, self.thinking)

    def messages(self, task: Task) -> list[Message]:
        return messages_of(task, self.system)

    def first_prompt(self, task: Task) -> FirstPrompt:
        """Renders a task. Raises InputError, which names the row, if the model would not see all of it."""
        self._check_args(self._args | task.template_args, task.where)
        messages = [self.images.anchored(message, task.images, task.where) for message in self.messages(task)]
        try:
            return self._templated(task, messages) if self._source else self._untemplated(task, messages)
        except Exception as error:  # a template can raise anything
            raise InputError(f"{task.where}: cannot render the prompt: {error}") from None

    def kind(self, task: Task) -> int:
        """Returns a hash that tasks share if the template treats them alike, so that one can be checked for the rest.

        They have the same turns, tools and arguments, and their texts hold the same strings of the template's.
        """
        turns = []
        for message in self.messages(task):
            content = message.get("content") or ""
            named = [literal for literal in self._code.literals if literal in content]
            alike = content if self.turns.has_marks(content) else bool(content.strip())
            turns.append(message | {"content": (alike, named)})
        return hash(repr((turns, task.tools, task.template_args)))

    def later_prompt(
        self, prompt: FirstPrompt, messages: Sequence[Message], sampled: Collection[int]
    ) -> tuple[str, str]:
        """Renders a later turn of an episode, and returns its text and the thinking that the template has opened.

        `messages` start with the prompt's, and `sampled` are the places of the model's replies among them.
        """
        text = self._later(prompt, lambda: self._apply_checked(prompt.task, messages, sampled))
        return text, self._opened_thinking(text, messages[-1])

    def later_text(self, prompt: FirstPrompt, messages: Sequence[Message]) -> str:
        """Returns the text that `later_prompt` would, without the check that it shows every message."""
        task = prompt.task
        return self._later(prompt, lambda: self.apply(messages, self.tools_of(task), args=task.template_args))

    def allows_window(self, task: Task) -> bool:
        """Tells whether a `Window` may stand for the task's conversation. A number as argument could count turns."""
        args = (self._args | task.template_args).values()
        return self._window_allowed and not any(type(value) in (int, float) and value not in (0, 1) for value in args)

    def forbid_window(self) -> None:
        self._window_allowed = False

    def cues_in(self, text: str) -> tuple[str, ...]:
        """Returns the strings in a text that the template searches for, and the text if the template names it."""
        found = tuple(cue for cue in self._code.cues if cue in text)
        return (*found, text.strip()) if text.strip() in self._code.literals else found

    def encode(self, prompts: Sequence[FirstPrompt]) -> list[tuple[list[int], list[Image]]]:
        """Returns each prompt's tokens and images. Raises InputError, which names the row, if one has no tokens."""
        if any(prompt.task.images for prompt in prompts):
            return list(map(self._with_images, prompts))
        return [(tokens, []) for tokens in self._tokenised(prompts)]

    def _with_images(self, prompt: FirstPrompt) -> tuple[list[int], list[Image]]:
        def encode(text: str) -> list[int]:
            return self._tokenised([replace(prompt, text=text)])[0]

        return self.images.encode(prompt.text, prompt.task.images, encode)

    def _tokenised(self, prompts: Sequence[FirstPrompt]) -> list[list[int]]:
        """Tokenises the prompts' texts as one batch."""
        texts = [prompt.text for prompt in prompts]
        try:
            encoded = self.tokenizer(texts, add_special_tokens=not self._source, return_attention_mask=False)
        except Exception as error:
            if len(prompts) == 1:
                raise InputError(f"{prompts[0].task.where}: cannot tokenise the prompt: {error}") from None
            return [self._tokenised([prompt])[0] for prompt in prompts]  # to find the one at fault
        if self._source:
            return encoded["input_ids"]
        twice = [self.tokenizer.bos_token_id] * 2  # the text had one, and the tokenizer added another
        return [tokens[1:] if tokens[:2] == twice else tokens for tokens in encoded["input_ids"]]

    def apply(
        self, messages: Sequence[Message], tools: Tools, ask: bool = True, args: dict[str, Any] | None = None
    ) -> str:
        """Applies the template, and checks nothing. `ask` adds the generation prompt."""
        settings = {"tools": tools or None, "add_generation_prompt": ask, "tokenize": False} | self._args | (args or {})

        def render(given: list[Message]) -> str:
            given = list(map(in_parts, given)) if self._takes_only_parts else given
            return self.tokenizer.apply_chat_template(given, **settings)

        return self.images.templated(messages, render)

    def _later(self, prompt: FirstPrompt, render: Callable[[], str]) -> str:
        """Renders a later turn. A prompt that already held the template takes the place of its stand-in."""
        try:
            text = render()
        except Exception as error:
            raise InputError(f"{prompt.task.where}: cannot render the episode's next turn: {error}") from None
        if not prompt.head:
            return text
        after = text.partition(_STAND_IN)[2]
        return prompt.head + after[self.turns.header_end(after, last=False) :]

    def _templated(self, task: Task, messages: list[Message]) -> FirstPrompt:
        if task.images and self.images.enabled:
            self.images.check_unspelled(messages)
        *earlier, last = messages
        if last["role"] == "assistant":
            return self._prefilled(task, earlier, last)
        if last["role"] == "user" and all(message["role"] == "system" for message in earlier):
            text = self.turns.already_rendered(last["content"])
            if text is not None:
                return self._already_templated(task, text, earlier)
        text = self._apply_checked(task, messages)
        return FirstPrompt(task, text, messages, self._opened_thinking(text, last))

    def _prefilled(self, task: Task, earlier: list[Message], last: Message) -> FirstPrompt:
        """Renders a task whose last message is the start of the assistant's reply."""
        prefill = last.get("content") or ""
        if last.get("tool_calls"):
            raise ValueError("it ends with the assistant's tool call; add the tool's result, or remove the call")
        if not earlier:
            raise ValueError("its only message is the assistant's; add the user's question")
        text = self._apply_checked(task, earlier)
        opened = self._opened_thinking(text, earlier[-1])
        if not prefill.strip():
            return FirstPrompt(task, text, earlier, opened)
        if self.thinking.before_marks(prefill) != prefill:
            # Given as a message, thinking would be dropped, or be put behind an empty one. It displaces the template's.
            asked = self._after_header(text, earlier[-1]) or opened
            text = text.removesuffix(asked) + self.thinking.before_marks(asked) + prefill
        else:
            args = task.template_args | {"continue_final_message": True}
            text = self.apply([*earlier, last], self.tools_of(task), ask=False, args=args)
            if self.thinking.just_opened(text.rstrip().removesuffix(prefill.strip())):
                prefill = self.thinking.unclosed(text)  # the template puts a reply's text in its thinking
        return FirstPrompt(task, text, earlier, prefill, prefilled=True)

    def _already_templated(self, task: Task, text: str, system: list[Message]) -> FirstPrompt:
        absent = ["the system message" for message in system if not self.omissions.shows(text, message)]
        absent += ["an image"] if ANCHORS.search(text) else []
        names = [tool["function"]["name"] for tool in self.tools_of(task)]
        absent += [f"the tool {name}" for name in names if name not in text]
        if absent:
            raise ValueError(
                f"it already holds the chat template, so {absent[0]} cannot be added to it; give its messages instead"
            )
        at = self.turns.header_end(text)
        stand_in = [{"role": "user", "content": _STAND_IN}]
        return FirstPrompt(task, text, stand_in, text[at:].lstrip(), prefilled=True, head=text[:at])

    def _untemplated(self, task: Task, messages: list[Message]) -> FirstPrompt:
        if task.images:
            raise ValueError("it has images, but the model has no chat template to place them")
        if [message["role"] for message in messages] not in (["user"], ["system", "user"]):
            raise ValueError("it is a conversation, but the model has no chat template")
        if task.tools:
            raise ValueError("it has tools, but the model has no chat template to describe them")
        text = "\n\n".join(message["content"] for message in messages if message["content"])
        return FirstPrompt(task, text, messages, self.thinking.just_opened(text))

    def _apply_checked(self, task: Task, messages: Sequence[Message], sampled: Collection[int] = ()) -> str:
        def render(messages: Sequence[Message], tools: Tools) -> str:
            return self.apply(messages, tools, args=task.template_args)

        tools = self.tools_of(task)
        text = render(messages, tools)
        self.omissions.check(text, messages, tools, task.template_args, render, sampled)
        return text

    def tools_of(self, task: Task) -> Tools:
        """Returns the environment's tools and the task's. Where both have a name, the task's description stands."""
        own: Tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in task.tools]
        return list({tool["function"]["name"]: tool for tool in [*self._tools, *own]}.values())

    def _opened_thinking(self, text: str, last: Message) -> str:
        """Returns the thinking that the template has opened. A `<think>` in a message opens nothing."""
        return self.thinking.unclosed(self._after_header(text, last)) or self.thinking.just_opened(text)

    def _after_header(self, text: str, last: Message) -> str:
        """Returns what the template has written of the reply that follows the last message."""
        pieces = map(str.strip, reversed(ANCHORS.split(last.get("content") or "")))
        content = next(filter(None, pieces), "")  # the last of its texts and images
        at = self.turns.header_end(text)
        return text[at:] if at is not None and content and content in text[:at] and content not in text[at:] else ""

    def _check_args(self, args: dict[str, Any], where: str) -> None:
        """Refuses a template argument that Pitstop sets itself, or that looks like a misspelling."""
        if frozenset(args) in self._checked_args:
            return
        words = set(re.findall(r"\w+", self._source))
        for name in args:
            if name in self._reserved:
                raise InputError(f"{where}: {name} is not an argument for the chat template; Pitstop sets it itself")
            if name not in words and (near := difflib.get_close_matches(name, words - set(args), 1, cutoff=0.85)):
                raise InputError(f"{where}: the model's chat template has no argument {name}; did you mean {near[0]}?")
        self._checked_args.add(frozenset(args))
