"""Defines the one call that every API's request becomes, its result, its errors, and who answers it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pitstop.errors import PitstopError
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message

# The model ended its turn, called tools, wrote a stop string, or was cut off at a limit of tokens.
Ending = Literal["end", "tool_calls", "stop_string", "length"]


@dataclass(frozen=True)
class Call:
    """Asks for the replies to a conversation.

    Every message has a `role` (system, user, assistant or tool) and a `content`, which is text and may be empty. The
    assistant's may have `reasoning_content`, and `tool_calls` as `{"type": "function", "id": ..., "function": {"name":
    ..., "arguments": {...}}}`. A tool's has the `tool_call_id` of the call that it answers. One turn of the assistant's
    is one message. If it is the last message, the reply goes on from it.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # each is {"type": "function", "function": {"name": ...}}
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    n: int = 1  # how many replies
    # What else the caller has set that would change which tokens are drawn, such as temperature, top_p, top_k, seed,
    # frequency_penalty, logit_bias, response_format, or a tool_choice other than auto.
    sampling: dict[str, Any] = field(default_factory=dict)
    template_args: dict[str, Any] = field(default_factory=dict)  # the request's chat_template_kwargs
    images: ImageFiles = field(default_factory=dict)  # whose marks the messages of the user and of tools have


@dataclass(frozen=True)
class ToolUse:
    """Holds one call of a tool, as the caller gets it."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """Holds one reply."""

    content: str  # without the reasoning, the tool calls and the stop string
    reasoning: str
    tool_calls: list[ToolUse]
    ending: Ending
    tokens: int  # that were sampled
    stop_string: str | None = None  # that ended it


@dataclass(frozen=True)
class Result:
    """Holds the `n` replies to a call."""

    choices: list[Choice]
    prompt_tokens: int


class CallError(PitstopError):
    """A call gets no result. The server says so in the form of the caller's API."""


class BadRequestError(CallError):
    """The call is malformed, or the chat template refuses it. It has changed nothing."""


class ContextTooLongError(BadRequestError):
    """The prompt leaves no room for a reply."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(tokens, limit)
        self.tokens, self.limit = tokens, limit

    def __str__(self) -> str:
        return f"the prompt's {self.tokens} tokens leave no room for a reply in a context of {self.limit}"


class EpisodeLimitError(BadRequestError):
    """The episode has had all its replies, so it is of no use to call again."""


class UnknownKeyError(CallError):
    """The key opens nothing: it never did, or its episode has ended."""


class UnavailableError(CallError):
    """The engines have failed. The caller is not at fault."""


Handler = Callable[[Call], Awaitable[Result]]  # raises a CallError; cancelling it gives the call up
Handlers = Callable[[str], Handler]  # returns the handler that a request's key opens, or raises UnknownKeyError
