"""Renders a few turns of a long conversation in place of all, where that gives the same text.

A turn is a reply and the messages that follow it. The window holds the messages before the first reply, the newest
turn, and for each kind of message the last earlier turn that has one. So a template still finds the last user message
or the last call, and if it rewrites old messages of some kind, it rewrites one in the window too. The window is
rendered without and with the newest turn, and the difference is what the template appends. Of a run of like turns it
keeps the first, so that the text without the newest turn seldom changes, and is seldom rendered again.

Three guards check that this is the text of a full rendering:

1. A template whose code counts, or that is given a number, gets no window.
2. For each kind of message that is left out, and each kind of newest turn, a turn that is left out is put back once. It
   must make no difference. That finds a template which numbers its turns, or carries other state from one to the next.
3. The whole conversation is rendered and compared: at the window's first use, for each new kind of turn, whenever the
   conversation has doubled, and at the window's last use. On average that adds a constant to the cost of a turn.

A template that fails the second or the third gets no window from then on, and each episode that is then using one is
played again.
"""

import copy
import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from pitstop.errors import InputError
from pitstop.tasks.chat.template import ChatTemplate, FirstPrompt
from pitstop.tasks.task import Message

log = logging.getLogger("pitstop")

Kind = Hashable  # of a message; a template is expected to treat messages of one kind alike


@dataclass(frozen=True)
class Addition:
    """Holds the text that a turn adds to the prompt before it."""

    text: str  # it replaces the white space with which that prompt ends
    begun: str  # the start of the next reply, with which `text` ends


class Window:
    """Follows one conversation, and renders what its newest turn adds to the last prompt."""

    def __init__(
        self, template: ChatTemplate, first: FirstPrompt, messages: Sequence[Message], replies: Sequence[int]
    ) -> None:
        """`messages`, and the places of the `replies` among them, are the conversation's own lists, which grow."""
        self._template, self._first, self._messages, self._replies = template, first, messages, replies
        self._finished = 0  # how many turns `_kept` and `_left_out` cover
        self._kept: dict[Kind, int] = {}  # the last finished turn with each kind of message, or the first of its run
        self._before: dict[frozenset[int], str] = {}  # the text of the turns that were last rendered without the newest
        self._left_out: dict[Kind, int] = {}  # a turn that is no longer kept, for each kind of message
        self._put_back: set[tuple[Kind, frozenset[Kind]]] = set()  # what guard 2 has tried
        self._compared: set[frozenset[Kind]] = set()  # the kinds of turn that guard 3 has seen
        self._compared_at = 0  # the number of turns at its last comparison

    def branch(self, messages: Sequence[Message], replies: Sequence[int]) -> Self:
        """Returns a window that follows a copy of the conversation."""
        other = copy.copy(self)
        other._messages, other._replies = messages, replies
        other._kept, other._left_out = dict(self._kept), dict(self._left_out)
        other._put_back, other._compared = set(self._put_back), set(self._compared)
        return other

    def addition(self, asked: Iterable[str]) -> Addition | None:
        """Returns what the template appends to the last prompt, whose text is in the pieces `asked`.

        Returns None if the whole conversation must be rendered, or if that would be as quick.
        """
        if not self.allowed:
            return None
        self._note_finished_turns()
        kept, turns = set(self._kept.values()), len(self._replies)
        if turns <= 2 * (len(kept) + 1) or (addition := self._addition_after(kept)) is None:
            return None
        kinds = self._kinds(turns - 1)
        if not self._same_with_a_turn_put_back(addition, kept, kinds):
            self._template.forbid_window()
            return None
        if kinds in self._compared and turns < 2 * self._compared_at:
            return addition
        self._compared.add(kinds)
        self._compared_at = turns
        self.compare(self._messages, "".join(asked).rstrip() + addition.text)
        return addition if self.allowed else None

    @property
    def allowed(self) -> bool:
        return self._template.allows_window(self._first.task)

    def compare(self, messages: Sequence[Message], text: str) -> None:
        """Forbids windows, unless the text that they have given is that of a full rendering of the messages."""
        if self.allowed and self._template.later_text(self._first, messages) != text:
            log.warning(
                "%s: the chat template depends on turns far back; from now on every prompt is rendered whole, and the "
                "long episodes in flight are played again",
                self._first.task.where,
            )
            self._template.forbid_window()

    def _note_finished_turns(self) -> None:
        for turn in range(self._finished, len(self._replies) - 1):
            before = set(self._kept.values())
            if not before or self._shape(max(before)) != self._shape(turn):
                self._kept |= dict.fromkeys(self._kinds(turn), turn)
            for displaced in sorted((before | {turn}).difference(self._kept.values())):
                self._left_out |= dict.fromkeys(self._kinds(displaced), displaced)
            self._finished += 1

    def _same_with_a_turn_put_back(self, addition: Addition, kept: set[int], kinds: frozenset[Kind]) -> bool:
        untried = {turn for kind, turn in self._left_out.items() if (kind, kinds) not in self._put_back}
        self._put_back |= {(kind, kinds) for kind in self._left_out}
        return all(self._addition_after(kept | {turn}) == addition for turn in untried)

    def _addition_after(self, earlier: set[int]) -> Addition | None:
        """Returns what the newest turn adds to these turns, or None if the template rewrites or refuses them."""
        messages, sampled = list(self._messages[: self._replies[0]]), set()
        for turn in sorted(earlier):
            sampled.add(len(messages))
            messages += self._messages_of(turn)
        newest = self._messages_of(len(self._replies) - 1)
        try:
            if (before := self._before.get(frozenset(earlier))) is None:
                before = self._template.later_text(self._first, messages).rstrip()
                self._before = {frozenset(earlier): before}
            text, begun = self._template.later_prompt(self._first, [*messages, *newest], sampled | {len(messages)})
        except InputError:
            return None
        return Addition(text[len(before) :], begun) if text.startswith(before) else None

    def _messages_of(self, turn: int) -> Sequence[Message]:
        end = self._replies[turn + 1] if turn + 1 < len(self._replies) else None
        return self._messages[self._replies[turn] : end]

    def _kinds(self, turn: int) -> frozenset[Kind]:
        return frozenset(self._shape(turn))

    def _shape(self, turn: int) -> tuple[Kind, ...]:
        """Tells messages apart by their role, the fields that they fill, and the template's cues in their text."""
        return tuple(
            (
                message["role"],
                tuple((field, bool(value)) for field, value in message.items()),
                self._template.cues_in(message["content"]),
            )
            for message in self._messages_of(turn)
        )
