"""Plays a conversation whose replies are given, so that it has the tokens of an episode that sampled those replies."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo
from pitstop.tasks.chat.codec import EscapingCodec
from pitstop.tasks.chat.history import History, Prompt
from pitstop.tasks.chat.images import ImageTokens
from pitstop.tasks.chat.renderer import Renderer
from pitstop.tasks.chat.reply_format import reply_message, result_message
from pitstop.tasks.chat.thinking import CLOSE, OPEN, THOUGHT_KEYS
from pitstop.tasks.data.demonstrations import is_learned
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Message, Task
from pitstop.trajectory import NO_VERSION, Sample, TokenSpan, Trajectory

_QUESTION, _NEXT = "The question stands here.", "The next turn stands here."
_ASKING = {"role": "user", "content": _QUESTION}
_INLINE_THOUGHT = re.compile(rf"\s*{OPEN}(.*?){CLOSE}\s*", re.DOTALL)


class Demonstrator(Renderer):
    """Renders the tasks of supervised fine-tuning. The chat template says how the model would write each reply."""

    def __init__(
        self,
        model: ModelInfo,
        system: str | None = None,
        template_args: dict[str, Any] | None = None,
        images: ImageTokens | None = None,
    ) -> None:
        super().__init__(
            model, system, (), template_args, multi_turn=bool(model.tokenizer.chat_template), images=images
        )
        if not self._multi_turn:
            self._codec = EscapingCodec(model.tokenizer)
        ends = [*self._template.turns.stop_tokens, model.tokenizer.eos_token_id, *self.stop_tokens]
        if not (usable := [token for token in ends if token in self.stop_tokens]):
            raise InputError("the model has no token that ends a reply; set eos_token in its tokenizer_config.json")
        self.end_of_turn = usable[0]  # of a reply for which the template writes no other
        self._stops = {self._codec.decode([token]).strip(): token for token in self.stop_tokens}
        self._stop = re.compile("|".join(map(re.escape, filter(None, self._stops))) or "(?!)")
        self._asked: dict[str, str] = {}  # what follows a question, by the template's arguments

    def segments(self, task: Task) -> list[Trajectory]:
        """Returns the contexts in which a task's replies are learned. Raises InputError, which names the row."""
        first = self.render(task)
        if len(task.answer) == 1:
            return [Trajectory.of(first.tokens, self._sample(first, task.answer[0]), first.images)]
        if not self._multi_turn:
            raise InputError(f"{task.where} is a conversation, but the model has no chat template")
        while not (history := self._played(first, task.answer)).followed_template():
            pass  # from now on, every prompt is rendered whole
        return history.segments

    def marked(self, segment: Trajectory) -> list[tuple[str, bool]]:
        """Returns a segment's text in pieces, each with whether it is learned."""
        edges = sorted({0, *(edge for span in segment.spans for edge in (span.start, span.stop))})
        pieces, starts = np.split(segment.tokens, edges[1:-1]), {span.start for span in segment.spans}
        return [
            (self.images.folded(self._codec.decode(each.tolist())), at in starts)
            for at, each in zip(edges, pieces, strict=False)
        ]

    def _played(self, first: Prompt, turns: Sequence[Message]) -> History:
        """Takes the turns as a session takes an environment's, with calls and results numbered as they are there."""
        history, unseen = self.new_history(first), list[Message]()
        calls: list[ToolCall] = []
        waiting: list[tuple[str | None, int]] = []  # the id and the number of each call that has no result yet
        for turn in turns:
            if is_learned(turn):
                prompt, unseen = self.bridge(history, unseen), []
                sample = self._sample(prompt, turn, len(calls))
                reply = self.parse(prompt, sample) if "tool_calls" in turn else None
                said = reply_message(reply.raw_content, reply.tool_calls, len(calls)) if reply else reply_message("")
                history.add_reply(prompt, sample, said)
                waiting = [(call.get("id"), n) for n, call in enumerate(turn.get("tool_calls", ()), len(calls))]
                calls += _calls_of(turn)
            elif turn["role"] == "tool" and waiting:
                answered = next((each for each in waiting if each[0] == turn.get("tool_call_id")), waiting[0])
                waiting.remove(answered)
                unseen.append(result_message(turn["content"], calls[answered[1]], answered[1]))
            else:
                unseen.append(turn)
        return history

    def _sample(self, prompt: Prompt, reply: Message, earlier_calls: int = 0) -> Sample:
        """Returns what an engine would give, had it written the reply. A given token is certain: its logprob is 0."""
        try:
            text, end = self._written(prompt, reply, earlier_calls)
        except Exception as error:  # a template can raise anything
            where = prompt.first.task.where
            raise InputError(f"{where}: cannot render the reply {reply['content']!r:.60}: {error}") from None
        tokens = np.array([*self._codec.encode(text), end], np.int32)
        return Sample(tokens, np.zeros(len(tokens), np.float32), [TokenSpan(0, len(tokens), NO_VERSION)], stopped=True)

    def _written(self, prompt: Prompt, reply: Message, earlier_calls: int) -> tuple[str, int]:
        """Returns the text with which a reply goes on from the prompt, and the token that ends it."""
        content, thought = (
            self._without_stops(reply["content"]),
            self._without_stops(reply.get("reasoning_content", "")),
        )
        calls, task = _calls_of(reply), prompt.first.task
        prefilled = prompt.first.prefilled and prompt.text == prompt.first.text
        if calls and not self._multi_turn:
            raise ValueError("it has tool calls, but the model has no chat template to write them")
        if not self._multi_turn or (prefilled and not (calls or thought)):
            return _after(prompt.begun, _inline(thought) + content, must=False), self.end_of_turn

        inline = _inline(thought)
        if not thought and self._template.thinking.unclosed(prompt.begun) and OPEN not in content and CLOSE in content:
            content = prompt.begun + content  # it was sampled after such a prompt
        if not thought and (found := _INLINE_THOUGHT.match(content)):
            thought, inline, content = found[1].strip(), found[0].lstrip(), content[found.end() :]
        message = reply_message(content, calls, earlier_calls)
        lead, held = self._opening(task)
        text, end = self._turn(task, lead, message)
        if not self._template.omissions.shows(text, message) or any(call.name not in text for call in calls):
            raise ValueError("the model's chat template leaves out its text or its tool calls")
        closed = bool(held) and not self._template.thinking.unclosed(held)
        if thought and closed:
            raise ValueError(
                "it has reasoning, but the chat template is set not to think; see data.template_args, or remove it"
            )
        if closed:
            return text.removeprefix(held), end
        shown = self._turn(task, lead, message | dict.fromkeys(THOUGHT_KEYS, thought))[0] if thought else text
        if shown != text:
            text = shown
        elif inline:  # the template knows no thinking, or keeps it only in a reply's text
            text = inline + (text[found.end() :] if (found := _INLINE_THOUGHT.match(text)) else text)
        return _after(prompt.begun, text, must=not prefilled), end

    def _opening(self, task: Task) -> tuple[str, str]:
        """Returns what the template writes to ask for a reply: up to any mark of thinking, and from there on."""
        key = repr((task.template_args, bool(task.tools)))
        if key not in self._asked:
            self._asked[key] = self._after_question(task, [], ask=True)
        lead = self._template.thinking.before_marks(self._asked[key])
        return lead, self._asked[key][len(lead) :]

    def _turn(self, task: Task, lead: str, reply: Message) -> tuple[str, int]:
        """Returns how the template writes a reply that ends a conversation, and the token that ends it."""
        whole = self._after_question(task, [reply])
        start = len(os.path.commonprefix([lead, whole]))  # noqa: RUF071 - these are not paths
        if lead[start:].strip():
            raise ValueError("the model's chat template starts it otherwise than it asks for a reply")
        if found := self._stop.search(whole, start):
            return whole[start : found.start()], self._stops[found[0]]
        # GLM's reply ends with the token that starts the next turn.
        follower: Message = {"role": "user", "content": _NEXT}
        if calls := _calls_of(reply):
            follower = result_message(_NEXT, calls[0], 0)
        found = self._stop.search(self._after_question(task, [reply, follower]).partition(_NEXT)[0], start)
        return whole[start:], self._stops[found[0]] if found else self.end_of_turn

    def _after_question(self, task: Task, turns: list[Message], ask: bool = False) -> str:
        text = self._template.apply([_ASKING, *turns], self._template.tools_of(task), ask, task.template_args)
        return text.partition(_QUESTION)[2]

    def _without_stops(self, text: str) -> str:
        """Removes an end of turn that the data has added, and makes plain text of any that a reply only spells."""
        text = next((text.rstrip().removesuffix(stop) for stop in self._stops if text.rstrip().endswith(stop)), text)
        return self._stop.sub(lambda found: self._codec.escape(found[0]), text)


def _calls_of(reply: Message) -> list[ToolCall]:
    return [ToolCall(**call["function"]) for call in reply.get("tool_calls", ())]


def _inline(thought: str) -> str:
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n" if thought else ""


def _after(begun: str, text: str, must: bool) -> str:
    """Returns a reply without its start, which the prompt holds. Thinking that it `must` go on with is closed."""
    mark = begun.strip()
    if not (mark and (must or mark == OPEN)):
        return text
    if text.lstrip().startswith(mark):
        return text.lstrip().removeprefix(mark).removeprefix(begun[len(begun.rstrip()) :])
    if must and mark != OPEN:
        raise ValueError("the model's chat template opens the thinking, and the reply has none; add reasoning_content")
    return f"\n{CLOSE}\n\n{text}" if must else text
