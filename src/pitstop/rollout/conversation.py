"""Implements the session behind one episode, which keeps the bounds and counts what happened."""

import copy
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from pitstop.errors import InputError
from pitstop.images import Image
from pitstop.rollout.episode_tools import EpisodeTools
from pitstop.stop_strings import checked_strings
from pitstop.tasks.chat import Prompt, Renderer, reply_message, result_message
from pitstop.tasks.clock import Clock
from pitstop.tasks.data.cells import joined_parts
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.session import LimitReached, Reply, ToolCall
from pitstop.tasks.task import Message
from pitstop.trajectory import Sample

# Takes a context, max_tokens, stop strings and the context's images, and gives one sample.
Generate = Callable[[np.ndarray, int, tuple[str, ...], Sequence[Image]], Awaitable[Sample]]
# Is a `Generate` whose sample is cut at its first stop string, which it also returns.
GenerateToStop = Callable[[np.ndarray, int, tuple[str, ...], Sequence[Image]], Awaitable[tuple[Sample, str | None]]]


@dataclass(frozen=True)
class Bounds:
    """Limits an episode's turns, and the tokens of a reply, of its context and of a tool's result."""

    turns: int
    turn_tokens: int
    context_tokens: int
    tool_tokens: int
    stop: tuple[str, ...]  # strings that end a reply

    def room(self, context: np.ndarray) -> int:
        return min(self.turn_tokens, self.context_tokens - len(context))


class Abandoned(BaseException):
    """Unwinds the environment after a failure of ours. It is not an Exception, so as to pass the user's handlers."""


class Conversation:
    """Implements `Session` for one episode: it samples replies within the bounds, runs tools and keeps counts."""

    def __init__(
        self, prompt: Prompt, renderer: Renderer, tools: EpisodeTools, bounds: Bounds, generate: GenerateToStop
    ) -> None:
        task = prompt.first.task
        self._renderer, self._prompt, self._where = renderer, renderer.messages(task), task.where
        self._tools, self._bounds, self._generate = tools, bounds, generate
        self._calls: list[ToolCall] = []  # all that the model has made
        self._answered = 0  # the number of the call that the next result belongs to
        self._unseen: list[Message] = []  # added since the last prompt
        self._turn: Message = {}  # the last of the model's, in the transcript
        self._replying = False
        self.clock = Clock(tools.timeout_s)  # the environment's own time
        self.history = renderer.new_history(prompt)
        self.transcript: list[Message] = []
        self.turns = self.longest_turn = 0
        self.stopped = False  # the last reply ended by itself
        self.completion = ""  # the last reply's text
        self.tool_calls = self.tool_errors = 0
        self.limited = False
        self.failure: Exception | None = None  # ours; it stands whatever the environment does about it

    @property
    def messages(self) -> list[Message]:
        return copy.deepcopy(self._prompt + self.transcript)

    async def reply(self, *, stop: str | Sequence[str] | None = None) -> Reply:
        self._check_idle()
        strings = self._bounds.stop if stop is None else checked_strings(stop, "stop")
        # A pause restarts the clock, so a loop that kept asking after a limit would never end.
        with nullcontext() if self.limited else self.clock.paused():
            prompt = self._next_prompt() if self.turns < self._bounds.turns else None
        if prompt is None or self._bounds.room(prompt.tokens) < 1:
            self.limited = True
            raise LimitReached
        with self.clock.paused():
            return await self._reply(prompt, strings)

    async def _reply(self, prompt: Prompt, stop: tuple[str, ...]) -> Reply:
        self._replying = True
        try:
            sample, found = await self._generate(prompt.tokens, self._bounds.room(prompt.tokens), stop, prompt.images)
        except Exception as error:
            raise self._abandon(error) from None
        finally:
            self._replying = False

        reply = self._renderer.parse(prompt, sample)
        self.completion, calls = reply.completion, reply.tool_calls
        self.history.add_reply(prompt, sample, reply_message(reply.raw_content, calls, len(self._calls)))
        message = reply_message(reply.content, calls, len(self._calls))
        if prompt.same_turn:
            self._rewrite_last_turn(message.get("tool_calls", []))
        else:
            self._turn = message
            self.transcript.append(message)
        self.turns, self.stopped = self.turns + 1, sample.stopped
        self.longest_turn = max(self.longest_turn, len(sample.tokens))
        self._answered = len(self._calls)
        self._calls += calls
        return Reply(reply.completion, sample.stopped, copy.deepcopy(calls), found)

    def extend(self, text: str) -> None:
        self._check_idle()
        if not isinstance(text, str):
            raise TypeError(f"a turn is extended with text, not {type(text).__name__}")
        if not self.transcript or self.transcript[-1] is not self._turn:
            raise RuntimeError("`extend` adds to the turn of a reply, so it must follow one, with no message between")
        self.history.extend(text)
        self._rewrite_last_turn([])

    def _rewrite_last_turn(self, new_calls: list[dict[str, Any]]) -> None:
        """Gives the message of the model's last turn all the text and all the calls that the turn now has."""
        self._turn["content"] = self._renderer.last_turn_text(self.history)
        if new_calls:
            self._turn["tool_calls"] = self._turn.get("tool_calls", []) + new_calls

    def _next_prompt(self) -> Prompt:
        messages, self._unseen = self._unseen, []
        try:
            return self._renderer.bridge(self.history, messages)
        except InputError as error:
            raise self._abandon(error) from None

    async def call_tools(self, reply: Reply) -> list[str]:
        self._check_idle()
        results = []
        for call in reply.tool_calls:
            try:
                with self.clock.paused():
                    result = await self._tools.run(call)
            except Exception as error:
                raise self._abandon(error) from None
            self.tool_calls += 1
            self.tool_errors += result.failed
            self.history.offer(result.images)
            self.add("tool", result.text)
            results.append(self.transcript[-1]["content"])
        return results

    def add(self, role: str, content: str | list[Any]) -> None:
        self._check_idle()
        if role not in ("user", "tool", "system", "assistant"):
            raise ValueError(f"the role of a message is user, tool, system or assistant, not {role!r:.60}")
        if isinstance(content, list):
            images: ImageFiles = {}
            try:
                where = f"{self._where}: the environment's {role} message"
                content = joined_parts(content, where, None if role == "assistant" else images)
            except InputError as error:
                raise self._abandon(error) from None
            self.history.offer(images)
        if not isinstance(content, str):
            raise TypeError(f"the content of a message is text, not {type(content).__name__}")
        content = str.__str__(content)  # a subclass, such as a node of a parsed page, may not pickle
        message: Message = {"role": role, "content": content}
        if role == "tool":
            call = self._calls[self._answered] if self._answered < len(self._calls) else ToolCall("")
            content = self._renderer.shorten(content, self._bounds.tool_tokens)
            message = result_message(content, call, self._answered)
            self._answered += 1
        self._unseen.append(message)
        self.transcript.append(message)

    def _check_idle(self) -> None:
        if self.failure:
            raise Abandoned
        if self._replying:
            raise RuntimeError("the session is still sampling a reply; await that before using it again")

    def _abandon(self, error: Exception) -> Abandoned:
        self.failure = error
        return Abandoned()
