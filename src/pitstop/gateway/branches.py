"""Keeps the replies of one episode as a tree, so that a call which repeats one goes on from its sampled tokens.

A caller sends its whole conversation each time, with the model's replies as it has parsed and rewritten them. A call
goes on from the last of them that is known with all that came before it, and only the later messages are rendered. Any
other call is rendered whole. A reply is trained in one segment: its parent's, if its prompt continues all of that, and
otherwise a new one, in which the earlier replies are only context.
"""

import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pitstop.gateway.calls import Call, Choice
from pitstop.gateway.replies import Replier, for_template, opening_length
from pitstop.images import images_before, images_key
from pitstop.tasks.chat import History, Prompt, reply_message
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message
from pitstop.trajectory import Sample, Trajectory


class Origin(NamedTuple):
    """Says what a reply follows."""

    parent: "_Reply | None"
    settings: list[Any]  # without a parent: the call's tools and its arguments for the template
    extension: str  # the text that the caller added to the parent's turn
    given: list[Message]  # the messages after that turn
    place: int  # of the reply among the messages
    begun: str  # the start of its turn, if the caller sent one


@dataclass(frozen=True, eq=False)
class Turn:
    """Holds a call that waits for its samples."""

    prompt: Prompt
    history: History
    origin: Origin
    earlier_calls: int  # of tools, in the call's messages


@dataclass(eq=False)
class _Reply:
    """Holds a sampled reply, and the conversation up to its end."""

    origin: Origin
    choice: Choice
    message: Message  # for the transcript
    unsaid: str  # what was sampled after the last word that the caller knows of: white space, or the rest of a token
    history: History  # without its tokens, which are the first `length` of a segment
    segment: int
    length: int
    continued: bool = False

    def conversation(self) -> tuple[list[Message], list[Message]]:
        """Returns the opening messages, and the later ones up to this reply."""
        path: list[_Reply] = [self]
        while parent := path[-1].origin.parent:
            path.append(parent)
        messages: list[Message] = []
        for reply in reversed(path):
            if extension := reply.origin.extension:
                messages[-1] = messages[-1] | {"content": messages[-1]["content"] + extension}
            messages[reply.origin.place :] = [*reply.origin.given, reply.message]
        opening = min(opening_length(messages), path[-1].origin.place)
        return messages[:opening], messages[opening:]

    def extension_in(self, message: Message) -> str | None:
        """Returns the text that follows this reply in a message, or None if that does not begin with the reply."""
        reasoning = message.get("reasoning_content")
        if reasoning and not self.origin.begun and reasoning.split() != self.choice.reasoning.split():
            return None
        rest = _after(message["content"], self.origin.begun, self.choice.content)
        if self.choice.tool_calls:  # some callers keep only the calls
            return "" if not (message["content"] if rest is None else rest).strip() else None
        if rest and rest.strip() and self.choice.stop_string:
            rest = _after(rest, self.choice.stop_string)
        return rest and rest[len(os.path.commonprefix([rest, self.unsaid])) :]  # noqa: RUF071 - these are not paths

    def has_calls_of(self, message: Message) -> bool:
        own = [{"name": use.name, "arguments": use.arguments} for use in self.choice.tool_calls]
        return own == [call["function"] for call in message.get("tool_calls", ())]

    def ids_in(self, sent: Message) -> int:
        """Counts the ids of this reply's tool calls in a message as the caller sent it."""
        ids = [call.get("id") for call in sent.get("tool_calls") or ()]
        return sum(use.id in ids for use in self.choice.tool_calls)


class _Match(NamedTuple):
    """Says how a call repeats a reply."""

    extension: str | None  # None if the turn's tool calls are not this reply's, though they may be a later one's
    ids: int  # how many it has kept, of the tool calls of this reply and those before it


class Branches:
    """Holds all that the model has sampled in one episode. Each sampled token is in exactly one of its `segments`."""

    def __init__(self, replier: Replier) -> None:
        self.segments: list[Trajectory] = []
        self.completion = ""  # the text of the reply that was added last
        self.tool_calls = self.tool_errors = 0  # that the model wrote, and that could not be read
        self.files: ImageFiles = {}  # the images that calls have sent, each once however often it came
        self._replier = replier
        self._replies: list[_Reply] = []  # each after its parent

    @property
    def choices(self) -> list[Choice]:
        return [reply.choice for reply in self._replies]

    def turn(self, call: Call) -> Turn:
        """Renders what is new in a call. Raises BadRequestError if the chat template refuses that."""
        if call.images:
            call = replace(call, images={name: self.files.setdefault(name, file) for name, file in call.images.items()})
        messages = for_template(call.messages)
        prefilled = messages[-1]["role"] == "assistant"
        place, begun = (len(messages) - 1, messages[-1]["content"]) if prefilled else (len(messages), "")
        if found := self._last_repeated(call, messages):
            parent, extension = found
            history, start = parent.history.branch(), parent.origin.place + 1
            whole = self.segments[parent.segment]
            images = images_before(whole.images, parent.length)
            history.segments = [Trajectory(whole.tokens[: parent.length], [], np.zeros(0), images=images)]
            history.offer(call.images)
            if extension or start == len(messages):
                history.extend(extension)
            prompt = self._replier.go_on(history, messages[start:])
            origin = Origin(parent, [], extension, messages[start:place], place, begun)
            parent.continued |= call.n > 0
        else:
            history, prompt = self._replier.start(call, messages)
            origin = Origin(None, [call.tools, call.template_args], "", messages[:place], place, begun)
        return Turn(prompt, history, origin, sum(len(message.get("tool_calls", ())) for message in messages))

    def add(self, turn: Turn, sample: Sample, stop_string: str | None) -> Choice:
        """Adds one of a turn's samples, and returns it as the caller gets it."""
        choice, parsed = self._replier.parse(turn.prompt, sample, stop_string)
        calls = [call for call in parsed.tool_calls if not call.error]
        history = turn.history.branch()
        said = reply_message(parsed.raw_content, calls, turn.earlier_calls)
        history.add_reply(replace(turn.prompt, continues=False), sample, said)
        history.segments = []  # or an episode would hold its context once for each of its replies
        segment, text = self._keep(turn, sample), parsed.content if calls else parsed.completion
        message = reply_message(turn.origin.begun + text, calls, turn.earlier_calls)
        last_word = (choice.content + (stop_string or "")).rstrip()
        unsaid = text.rpartition(last_word)[2] if last_word else choice.content
        length = len(self.segments[segment].tokens)
        self._replies.append(_Reply(turn.origin, choice, message, unsaid, history, segment, length))
        self.completion = parsed.completion
        self.tool_calls += len(parsed.tool_calls)
        self.tool_errors += len(parsed.tool_calls) - len(calls)
        return choice

    def transcript(self) -> list[Message]:
        """Returns the conversation that led to the reply which was added last, without its opening messages."""
        return self._replies[-1].conversation()[1]

    def others(self) -> list[dict[str, Any]]:
        """Returns each other conversation, as how many messages it has `shared` with the transcript, and the rest."""
        opening, transcript = self._replies[-1].conversation()
        others = []
        for own_opening, own in (leaf.conversation() for leaf in self._leaves()[:-1]):
            shared = 0
            if own_opening == opening:
                while shared < min(len(own) - 1, len(transcript)) and own[shared] == transcript[shared]:
                    shared += 1
            others.append({"shared": shared, "messages": own[shared:] if own_opening == opening else own_opening + own})
        return others

    def followed_template(self) -> bool:
        """Says whether every prompt was the chat template's. If not, the episode must be played again."""
        return all(leaf.history.followed_template() for leaf in self._leaves())

    def _leaves(self) -> list[_Reply]:
        parents = {reply.origin.parent for reply in self._replies}
        return [reply for reply in self._replies if reply not in parents]

    def _last_repeated(self, call: Call, messages: list[Message]) -> tuple[_Reply, str] | None:
        """Returns the reply that a call goes on from, and the text that the caller has added to its turn.

        Of replies that read alike, it takes the one whose ids the call has, or else the latest that no other call has
        gone on from.
        """
        matches: dict[_Reply, _Match] = {}
        best, best_rank = None, (-1, 0, 0, False)
        for reply in self._replies:
            if not (match := _match(reply, matches, call, messages)):
                continue
            matches[reply] = match
            if match.extension is not None:
                rank = (reply.origin.place, -len(match.extension), match.ids, not reply.continued)
                if rank >= best_rank:
                    best, best_rank = (reply, match.extension), rank
        return best

    def _keep(self, turn: Turn, sample: Sample) -> int:
        """Puts a sample in a segment, and returns that segment's number."""
        tokens, images, parent = turn.prompt.tokens, turn.prompt.images, turn.origin.parent
        if parent:
            earlier = self.segments[parent.segment]
            length, seen = len(earlier.tokens), images_before(images, len(earlier.tokens))
            if np.array_equal(tokens[:length], earlier.tokens) and images_key(seen) == images_key(earlier.images):
                self.segments[parent.segment] = earlier.extended(tokens[length:], sample, images[len(seen) :])
                return parent.segment
        self.segments.append(Trajectory.of(tokens, sample, images))
        return len(self.segments) - 1


def _match(reply: _Reply, matches: dict[_Reply, _Match], call: Call, messages: list[Message]) -> _Match | None:
    """Says how a call repeats a reply and all before it, if it does. `matches` has that for the earlier replies."""
    parent, settings, extension, given, place, _ = reply.origin
    if place >= len(messages) or messages[place]["role"] != "assistant":
        return None
    if parent is None:
        follows = settings == [call.tools, call.template_args]
    else:
        follows = parent in matches and (parent.origin.place == place or matches[parent].extension == extension)
    if not follows or messages[place - len(given) : place] != given:
        return None
    if (added := reply.extension_in(messages[place])) is None:
        return None
    if place < len(messages) - 1 and not added.strip():
        added = ""
    ids = reply.ids_in(call.messages[place]) + (matches[parent].ids if parent else 0)
    return _Match(added if reply.has_calls_of(messages[place]) else None, ids)


def _after(text: str, *pieces: str) -> str | None:
    """Returns what follows the pieces with which a text starts, whatever white space is around each, or else None."""
    for piece in filter(None, map(str.strip, pieces)):
        text = text.lstrip()
        if not text.startswith(piece):
            return None
        text = text[len(piece) :]
    return text
