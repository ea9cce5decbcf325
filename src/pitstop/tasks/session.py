"""Defines all that an environment sees of its episode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pitstop.tasks.task import Message


@dataclass(frozen=True)
class ToolCall:
    """Holds one call that the model wrote: the tool's name and arguments, or why it could not be parsed."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the model's text is not a call, if it is not


@dataclass(frozen=True)
class Reply:
    """Holds one turn of the model's: its text, and the tool calls in it."""

    text: str  # all that was sampled, as rewards get it: without special tokens, and with its thinking in <think>
    stopped: bool = True  # at the end of its turn, or at a stop string or token; a reply that was cut off has no calls
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop: str | None = None  # the stop string that ended it, if one did


class LimitReached(BaseException):
    """The episode has no turns or tokens left. An environment may catch this to return a reward.

    It is not an Exception, so that a loop which retries on any error still ends.
    """


class Session(Protocol):
    """Lets an environment sample replies, run their tool calls, and add messages to its episode."""

    @property
    def messages(self) -> list[Message]:
        """Returns a copy of the conversation so far, with the prompt."""

    async def reply(self, *, stop: str | Sequence[str] | None = None) -> Reply:
        """Samples the model's next reply. Raises LimitReached if there is no room for one.

        `stop` replaces the strings of `rollout.stop` for this reply.
        """

    def extend(self, text: str) -> None:
        """Adds text to the turn of the last reply, in which the next reply then goes on. It is not trained on."""

    async def call_tools(self, reply: Reply) -> list[str]:
        """Runs the reply's calls in order, adds each result or error as a message, and returns them."""

    def add(self, role: str, content: str | list[Any]) -> None:
        """Adds a message, as text or as parts of text and images. The model sees it and is not trained on it."""
