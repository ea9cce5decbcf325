"""Keeps the tokens of a conversation, so that the trainer gets exactly what the engine saw on each turn.

The template renders the conversation with a mark at the end of each reply. If the text before the last mark is what
the model has seen and said, only the text after it is tokenised and appended. Otherwise the template has rewritten
history, and a new segment starts. In a long conversation a `Window` gives the text that a turn appends, so that a turn
costs only its own tokens.

A turn of the model's is usually one reply. If given text extends it, the next reply goes on in that turn, and the
template is not asked until the turn is over.
"""

import bisect
import copy
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pitstop.images import Image
from pitstop.tasks.chat.codec import MARK
from pitstop.tasks.chat.reply_format import ReplyFormat
from pitstop.tasks.chat.template import FirstPrompt
from pitstop.tasks.chat.window import Window
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message
from pitstop.trajectory import Sample, Trajectory, token_array

_MARKS = re.compile(f"{MARK}(\\d+){MARK}")
_Context = tuple[np.ndarray, list[Image]]  # tokens, and the images among them


@dataclass(frozen=True, eq=False)
class Prompt:
    """Holds what the model reads before one reply, as text and as tokens."""

    first: FirstPrompt  # the task's own, with which the conversation began
    text: str  # as the template rendered it; if `windowed`, only what follows the last prompt's
    begun: str  # the start of the reply that `text` already holds
    tokens: np.ndarray  # int32
    images: Sequence[Image] = ()  # with their places among the tokens
    continues: bool = False  # the last segment is the start of `tokens`
    windowed: bool = False
    same_turn: bool = False  # the reply goes on in the last one's turn; then only an open thinking mark is `begun`
    given: tuple[int, ...] = ()  # the end of `tokens`, which is not in `text`: a start that the reply was given


class History:
    """Holds a conversation so far: its messages for the template, and its `segments` of tokens for the trainer."""

    def __init__(self, reply_format: ReplyFormat, first: FirstPrompt) -> None:
        self.segments: list[Trajectory] = []
        self._format, self._codec = reply_format, reply_format.codec
        self._first, self._images = first, reply_format.template.images
        self.files = first.task.images  # that its messages may show; a branch may share the dict
        self._messages = list(first.messages)  # as the template gets them
        self._sampled: list[int] = []  # the places of the replies among them
        self._replies: list[list[int]] = []  # each turn's tokens, without the one that ended it
        self._stop: list[int] = []  # the token with which the model ended its last turn, if it did
        self._extension: list[int] | None = None  # the given tokens that follow the last reply in its turn
        self._begun = ""  # the start of that turn, which its prompt held
        self._asked: list[str] = []  # the text that the last reply followed, in pieces
        self._said: Message = {}  # the last reply, with its thinking in its content
        self._window = Window(reply_format.template, first, self._messages, self._sampled)
        self._used_window = False

    def branch(self) -> Self:
        """Returns a copy that goes on by itself. It shares all text and tokens so far."""
        other = copy.copy(self)
        other.segments, other._messages, other._sampled = self.segments[:], self._messages[:], self._sampled[:]
        other._replies, other._asked = self._replies[:], self._asked[:]
        other._window = self._window.branch(other._messages, other._sampled)
        return other

    def add(self, message: Message) -> None:
        """Adds a message that the model did not sample."""
        if self._first.prefilled and self._at_start():  # the model is not asked to continue it, so it is a whole turn
            self._messages.append({"role": "assistant", "content": self._first.begun})
        message = self._images.anchored(self._codec.escape(message), self.files, self._first.task.where)
        self._messages.append(self._format.as_given(message))

    def offer(self, files: ImageFiles) -> None:
        """Lets the messages that are added from now on show these images."""
        if files:
            self.files = self.files | files

    def extend(self, text: str) -> None:
        """Adds given text to the model's turn, which must be the last message. That reopens a turn which had ended."""
        tokens = self._codec.encode(self._codec.escape(text))
        self._extension = [*(self._extension or ()), *tokens]
        self._replies[-1] = self._replies[-1] + tokens  # a branch may share the list
        self._say(self._last_turn_as_text())

    @property
    def last_turn(self) -> tuple[list[int], str]:
        """Returns the tokens of the model's last turn, and the start of it that its prompt held."""
        return self._replies[-1], self._begun

    def next_prompt(self) -> Prompt:
        """Returns the prompt of the next reply, which continues the last segment if it can."""
        continues = self._extension is None or not self._stop  # a reopened turn lacks its segment's last token
        if self._extension is not None and self._sampled[-1] == len(self._messages) - 1:
            begun = self._format.template.thinking.unclosed_mark(self._begun + self._said["content"])
            return Prompt(
                self._first, "", begun, self._followed_by([]), self.segments[-1].images, continues, same_turn=True
            )
        if addition := self._window.addition(self._asked):
            asked = self._asked[-1][len(self._asked[-1].rstrip()) :]
            if context := self._continued(asked, addition.text):
                return Prompt(self._first, addition.text, addition.begun, *context, continues, windowed=True)
        if self._at_start():
            text, begun = self._first.text, self._first.begun
        else:
            text, begun = self._format.template.later_prompt(self._first, self._messages, set(self._sampled))
        if self.segments and (context := self._continued("".join(self._asked), text)):
            return Prompt(self._first, text, begun, *context, continues)
        return Prompt(self._first, text, begun, *self._new_segment(text), continues=False)

    def prefilled(self, prompt: Prompt, text: str) -> Prompt:
        """Returns the prompt of a new turn whose reply must go on from this text."""
        given = self._codec.encode(self._codec.escape(text))
        return replace(prompt, tokens=np.concatenate([prompt.tokens, token_array(given)]), given=tuple(given))

    def add_reply(self, prompt: Prompt, sample: Sample, message: Message) -> None:
        """Adds a sampled reply. `message` has its tool calls, and its other text from `prompt.begun` on."""
        if prompt.continues:
            last = self.segments.pop()
            self.segments.append(
                last.extended(prompt.tokens[len(last.tokens) :], sample, prompt.images[len(last.images) :])
            )
        else:
            self.segments.append(Trajectory.of(prompt.tokens, sample, prompt.images))
        if not prompt.same_turn:
            self._start_turn(prompt)
        earlier, body = self._replies[-1], sample.without_end(self._format.template.stop_tokens)
        self._replies[-1], self._stop, self._extension = earlier + body, sample.tokens[len(body) :].tolist(), None
        if self._format.rewrites_calls and "tool_calls" in message:
            if not (prompt.same_turn or message["content"].startswith(prompt.begun.strip())):
                self._begun = ""  # a prefill began the call itself
            said = self._format.escape(message | {"content": message["content"].removeprefix(prompt.begun.strip())})
            self._say(said | {"content": self._codec.decode_escaped(earlier) + said["content"]})
        else:
            self._say(self._last_turn_as_text())

    def followed_template(self) -> bool:
        """Says whether the prompts of an ended conversation were the template's. If not, it must be played again."""
        self._compare_windowed_prompt()
        return self._window.allowed or not self._used_window

    def _start_turn(self, prompt: Prompt) -> None:
        if prompt.windowed:
            self._asked[-1:] = self._asked[-1].rstrip(), prompt.text
            self._used_window = True
        else:
            self._compare_windowed_prompt()
            self._asked = [prompt.text]
        self._begun = prompt.begun
        self._replies.append(list(prompt.given))
        self._sampled.append(len(self._messages))

    def _say(self, said: Message) -> None:
        """Makes this the message of the model's last turn."""
        self._said = said
        self._messages[self._sampled[-1] :] = [self._format.with_thinking(said, self._begun)]

    def _last_turn_as_text(self) -> Message:
        return {"role": "assistant", "content": self._codec.decode_escaped(self._replies[-1]) + self._last_mark()}

    def _compare_windowed_prompt(self) -> None:
        if len(self._asked) > 1:
            self._window.compare(self._messages[: self._sampled[-1]], "".join(self._asked))

    def _at_start(self) -> bool:
        return len(self._messages) == len(self._first.messages)

    def _last_mark(self) -> str:
        return f"{MARK}{len(self._replies) - 1}{MARK}"

    def _continued(self, asked: str, text: str) -> _Context | None:
        """Returns the last segment and the text after its reply, as one context, or None if history was rewritten.

        `asked` is the last prompt and `text` the new one, both from the same place on.
        """
        if (appended := self._after_last_reply(asked, text)) is None:
            return None
        own, images = self._images.encode(appended, self.files, self._codec.encode)
        tokens = self._followed_by(own)
        return tokens, [*self.segments[-1].images, *_shifted(images, len(tokens) - len(own))]

    def _followed_by(self, appended: list[int]) -> np.ndarray:
        """Returns the tokens of the conversation as far as the model's last turn has come, and then these."""
        seen = self.segments[-1].tokens
        if self._extension is None:
            return np.concatenate([seen, token_array(self._after_stop(appended))])
        return np.concatenate([seen[: len(seen) - len(self._stop)], token_array(self._extension + appended)])

    def _after_last_reply(self, asked: str, text: str) -> str | None:
        """Returns the text that follows the last reply, or None if the template has rewritten what came before.

        A change of white space, or of the way in which a call is written, does not count as rewriting.
        """
        if "tool_calls" in self._said:
            end = self._format.end_of_reply(text, len(asked)) if text.startswith(asked) else None
            if end is None:
                return None
            written, given = _without_spaces(self._begun + text[len(asked) : end]), self._messages[self._sampled[-1]]
            kept = all(_without_spaces(given.get(key, "")) in written for key in ("reasoning_content", "content"))
            return text[end:] if kept else None
        if text.startswith(asked):  # as it mostly does; then only the reply needs a closer look
            text, asked = text[len(asked) :], ""
        before, mark, after = text.partition(self._last_mark())
        return after if _without_spaces(before + mark) == _without_spaces(asked + self._said["content"]) else None

    def _after_stop(self, appended: list[int]) -> list[int]:
        """Drops the template's end of turn if the reply sampled a stop token, even if that was another token."""
        if not (self._stop and appended):
            return appended
        at = next((at for at, token in enumerate(appended) if self._codec.decode([token]).strip()), 0)
        return appended[at + 1 :] if appended[at] in (*self._stop, *self._format.end_of_turn) else appended

    def _new_segment(self, text: str) -> _Context:
        """Tokenises a rewritten conversation. What the template kept of each reply's end keeps its sampled tokens."""
        *pieces, rest = _MARKS.split(text)
        tokens, images = list[int](), list[Image]()

        def add(given: str) -> None:
            encode = functools.partial(self._codec.encode, first=not tokens)
            own, shown = self._images.encode(given, self.files, encode)
            images.extend(_shifted(shown, len(tokens)))
            tokens.extend(own)

        for piece, number in zip(pieces[::2], pieces[1::2], strict=True):
            kept = self._kept_suffix(self._replies[int(number)], piece)
            add(piece.removesuffix(self._codec.decode_escaped(kept)))
            tokens.extend(kept)
        add(rest)
        return token_array(tokens), images

    def _kept_suffix(self, reply: list[int], piece: str) -> list[int]:
        """Returns the longest suffix of a reply's tokens with whose text `piece` ends."""

        def ends_with(start: int) -> bool:
            # A cut inside a character decodes to replacement characters, which would mislead the search.
            return piece.endswith(self._codec.decode_escaped(reply[start:]).lstrip("\ufffd"))

        start = bisect.bisect_left(range(len(reply)), True, key=ends_with)
        while not piece.endswith(self._codec.decode_escaped(reply[start:])):
            start += 1
        return reply[start:]


def _shifted(images: list[Image], by: int) -> list[Image]:
    return [image.at(image.start + by, image.stop + by) for image in images]


def _without_spaces(text: str) -> str:
    return "".join(text.split())
