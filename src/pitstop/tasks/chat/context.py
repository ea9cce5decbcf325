"""The tokens of a conversation: what the engine sees on each turn, and the same for the trainer.

The template renders the whole conversation for every turn, with a mark at the end of each reply. If the text before the
last mark is what the model has seen and said, only the text after it is tokenised and appended. Otherwise the template
has rewritten history, and a new segment starts.
"""

import bisect
import re
from dataclasses import dataclass

from pitstop.protocols import NO_VERSION, Sample, Trajectory
from pitstop.tasks.chat.codec import MARK
from pitstop.tasks.chat.prompts import Prompt
from pitstop.tasks.chat.template import Template
from pitstop.tasks.task import Message

_MARKS = re.compile(f"{MARK}(\\d+){MARK}")


@dataclass(frozen=True)
class Turn:
    """What the model is about to be asked."""

    text: str  # as the template rendered it
    begun: str  # the start of the reply that `text` already holds
    tokens: list[int]
    continues: bool  # the last segment is the start of `tokens`


class Context:
    def __init__(self, template: Template, prompt: Prompt) -> None:
        self.segments: list[Trajectory] = []
        self._template, self._codec = template, template.codec
        self._prompt = prompt
        self._messages = list(prompt.messages)  # as the template gets them
        self._sampled: set[int] = set()  # the places of the replies among them
        self._replies: list[list[int]] = []  # without their stop tokens
        self._stop: list[int] = []  # of the last reply, unless it was cut off
        self._asked = ""  # the text that the last reply followed
        self._said: Message = {}  # the last reply, with its thinking in its content

    def add(self, message: Message) -> None:
        if self._prompt.prefilled and self._at_start():  # the model is not asked to continue it, so it is a whole turn
            self._messages.append({"role": "assistant", "content": self._prompt.begun})
        self._messages.append(self._codec.escape(message))

    def next_turn(self) -> Turn:
        if self._at_start():
            text, begun = self._prompt.text, self._prompt.begun
        else:
            text, begun = self._template.chat.later(self._prompt, self._messages, self._sampled)
        if self.segments and (glue := self._after_last_reply(text)) is not None:
            tokens = self.segments[-1].tokens + self._after_stop(self._codec.encode(glue))
            return Turn(text, begun, tokens, continues=True)
        return Turn(text, begun, self._rebuilt(text), continues=False)

    def record(self, turn: Turn, sample: Sample, message: Message) -> None:
        """Adds a reply. `message` is the reply as it was read for tool calls, from `turn.begun` on."""
        earlier = self.segments.pop() if turn.continues else Trajectory([], [], [], [])
        unsampled = len(turn.tokens) - len(earlier.tokens)
        self.segments.append(
            Trajectory(
                tokens=turn.tokens + sample.tokens,
                sampled=earlier.sampled + [False] * unsampled + [True] * len(sample.tokens),
                logprobs=earlier.logprobs + [0.0] * unsampled + sample.logprobs,
                versions=earlier.versions + [NO_VERSION] * unsampled + sample.versions,
            )
        )
        body, self._stop = (sample.tokens[:-1], sample.tokens[-1:]) if sample.stopped else (sample.tokens, [])
        self._replies.append(body)
        begun = turn.begun
        if self._template.rewrites_calls and "tool_calls" in message:
            if not message["content"].startswith(begun.strip()):  # a prefill began the call itself
                begun = ""
            self._said = self._codec.escape(message | {"content": message["content"].removeprefix(begun.strip())})
        else:
            self._said = {"role": "assistant", "content": self._codec.decode_escaped(body) + self._last_mark()}
        self._asked = turn.text
        self._sampled.add(len(self._messages))
        self._messages.append(self._template.with_thinking(self._said, begun))

    def _at_start(self) -> bool:
        return len(self._messages) == len(self._prompt.messages)

    def _last_mark(self) -> str:
        return f"{MARK}{len(self._replies) - 1}{MARK}"

    def _after_last_reply(self, text: str) -> str | None:
        """None if the template has changed more than white space, or the way in which a call is written."""
        if "tool_calls" in self._said:
            end = self._template.end_of_reply(text, len(self._asked)) if text.startswith(self._asked) else None
            kept = end is not None and _squeezed(self._said["content"]) in _squeezed(text[len(self._asked) : end])
            return text[end:] if kept else None
        before, mark, after = text.partition(self._last_mark())
        return after if _squeezed(before + mark) == _squeezed(self._asked + self._said["content"]) else None

    def _after_stop(self, glue: list[int]) -> list[int]:
        """The stop token that was sampled stands for the template's end of turn, even if it is another token."""
        at = next((at for at, token in enumerate(glue) if self._codec.decode([token]).strip()), 0)
        closes = self._stop and set(glue[at : at + 1]) & {*self._stop, *self._template.end_of_turn}
        return glue[at + 1 :] if closes else glue

    def _rebuilt(self, text: str) -> list[int]:
        """What the template kept of the end of each reply keeps its sampled tokens."""
        *pieces, rest = _MARKS.split(text)
        tokens: list[int] = []
        for piece, number in zip(pieces[::2], pieces[1::2], strict=True):
            kept = self._kept(self._replies[int(number)], piece)
            tokens += self._codec.encode(piece.removesuffix(self._codec.decode_escaped(kept)), first=not tokens) + kept
        return tokens + self._codec.encode(rest, first=not tokens)

    def _kept(self, reply: list[int], piece: str) -> list[int]:
        def ends_with(start: int) -> bool:
            # A cut inside a character decodes to replacement characters, which would mislead the search.
            return piece.endswith(self._codec.decode_escaped(reply[start:]).lstrip("\ufffd"))

        start = bisect.bisect_left(range(len(reply)), True, key=ends_with)
        while not piece.endswith(self._codec.decode_escaped(reply[start:])):
            start += 1
        return reply[start:]


def _squeezed(text: str) -> str:
    return "".join(text.split())
