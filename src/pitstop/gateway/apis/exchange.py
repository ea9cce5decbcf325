"""Defines what the server needs of an API, and the forms in which the APIs write events and errors."""

from collections.abc import Iterator
from typing import Protocol

import msgspec

from pitstop.gateway.apis.reading import Json
from pitstop.gateway.calls import (
    BadRequestError,
    Call,
    CallError,
    ContextTooLongError,
    EpisodeLimitError,
    Result,
    UnavailableError,
    UnknownKeyError,
)


class Exchange(Protocol):
    """Holds one request that has been read, and writes the answer to it."""

    call: Call
    stream: bool

    def reply(self, result: Result) -> Json:
        """Returns the body of the answer."""

    def events(self, reply: Json) -> Iterator[bytes]:
        """Yields the same answer as a stream."""

    def failure(self, error: CallError) -> bytes:
        """Returns the event that ends a stream with an error."""


class TooLargeError(BadRequestError):
    """The request's body is over the limit."""


class NotFoundError(BadRequestError):
    """There is no such route."""


class NotStoredError(BadRequestError):
    """The request refers to a response that its key has not had, or that is no longer kept."""


# For each kind of error, before the kinds that include it: the status, OpenAI's code, and Anthropic's type.
# The clients repeat a request only after a 408, a 409, a 429 or a 5xx.
_FORMS: dict[type[CallError], tuple[int, str | None, str]] = {
    ContextTooLongError: (400, "context_length_exceeded", "invalid_request_error"),
    EpisodeLimitError: (400, "episode_limit_reached", "invalid_request_error"),
    NotStoredError: (400, "previous_response_not_found", "invalid_request_error"),
    NotFoundError: (404, "unknown_url", "not_found_error"),
    TooLargeError: (413, "request_too_large", "request_too_large"),
    BadRequestError: (400, None, "invalid_request_error"),
    UnknownKeyError: (401, "invalid_api_key", "authentication_error"),
    UnavailableError: (503, "server_error", "api_error"),
    CallError: (500, "server_error", "api_error"),
}


def status_of(error: CallError) -> int:
    return _form(error)[0]


def openai_error(error: CallError) -> Json:
    status, code, _ = _form(error)
    message = str(error)
    if isinstance(error, ContextTooLongError):  # frameworks look for these words
        message = (
            f"This model's maximum context length is {error.limit} tokens. However, your messages resulted in "
            f"{error.tokens} tokens. Please reduce the length of the messages."
        )
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(error: CallError) -> Json:
    message = str(error)
    if isinstance(error, ContextTooLongError):  # and for these; the longest prompt leaves room for one token
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    return {"type": "error", "error": {"type": _form(error)[2], "message": message}}


def event(data: Json) -> bytes:
    """Returns a server-sent event without a name."""
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(type: str, **fields: object) -> bytes:
    """Returns a server-sent event that is named for its type."""
    return b"event: %b\n%b" % (type.encode(), event({"type": type, **fields}))


def json_text(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def _form(error: CallError) -> tuple[int, str | None, str]:
    return next(form for kind, form in _FORMS.items() if isinstance(error, kind))
