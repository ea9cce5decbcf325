"""Speaks OpenAI's Chat Completions API."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from pitstop.gateway.apis import reading
from pitstop.gateway.apis.exchange import event, json_text, openai_error
from pitstop.gateway.apis.reading import Content, Count, Json, Name
from pitstop.gateway.calls import BadRequestError, Call, CallError, Choice, Result
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message

_FINISH_REASONS = {"end": "stop", "stop_string": "stop", "tool_calls": "tool_calls", "length": "length"}


class _Function(msgspec.Struct):
    name: Name
    description: str | None = None
    parameters: Json | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


class _Called(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(msgspec.Struct):
    id: str
    function: _Called


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as some clients call it
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Request(reading.CommonFields):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=128)] | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    stream_options: _StreamOptions | None = None


class ChatCompletion:
    """Implements `Exchange` for `POST /v1/chat/completions`."""

    def __init__(self, body: Json, model: str) -> None:
        reading.refuse(body, "logprobs", "top_logprobs", "functions", "audio", "web_search_options")
        request = reading.typed(body, _Request)
        tools = body["tools"] if request.tools and request.tool_choice != "none" else []
        images: ImageFiles = {}
        self.call = Call(
            messages=reading.conversation(_message(message, images) for message in request.messages),
            tools=tools,
            stop=reading.stop_strings(request.stop, "stop"),
            max_tokens=request.max_completion_tokens or request.max_tokens,
            n=request.n or 1,
            sampling=reading.sampling(
                request,
                body,
                response_format=reading.constraining(request.response_format),
                reasoning_effort=request.reasoning_effort,
                **reading.tool_settings(tools, request.tool_choice, request.parallel_tool_calls),
            ),
            template_args=request.chat_template_kwargs or {},
            images=images,
        )
        self.stream = bool(request.stream)
        self._streams_usage = request.stream_options and request.stream_options.include_usage
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def reply(self, result: Result) -> Json:
        sampled = sum(choice.tokens for choice in result.choices)
        choices = [
            {"index": index, "message": _reply(each), "logprobs": None, "finish_reason": _FINISH_REASONS[each.ending]}
            for index, each in enumerate(result.choices)
        ]
        usage = {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": result.prompt_tokens + sampled,
        }
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage}

    def events(self, reply: Json) -> Iterator[bytes]:
        head = self._head | {"object": "chat.completion.chunk"}
        for choice in reply["choices"]:
            for delta in _deltas(choice["message"]):
                yield event(head | {"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]})
            last = {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
            yield event(head | {"choices": [last]})
        if self._streams_usage:
            yield event(head | {"choices": [], "usage": reply["usage"]})
        yield b"data: [DONE]\n\n"

    def failure(self, error: CallError) -> bytes:
        return event(openai_error(error))


def _message(given: _Message, images: ImageFiles) -> Message:
    text = reading.text_of(given.content, reading.shown_by(given.role, images))
    if given.role == "assistant":
        calls = [reading.tool_call(c.id, c.function.name, c.function.arguments) for c in given.tool_calls or ()]
        return reading.assistant(text, given.reasoning_content or given.reasoning or "", calls)
    if given.role != "tool":
        return reading.said(given.role, text)
    if given.tool_call_id is None:
        raise BadRequestError("a message with the role 'tool' needs a tool_call_id")
    return reading.tool_result(given.tool_call_id, text)


def _reply(choice: Choice) -> Json:
    calls = [
        {"id": use.id, "type": "function", "function": {"name": use.name, "arguments": json_text(use.arguments)}}
        for use in choice.tool_calls
    ]
    message = reading.assistant(choice.content, choice.reasoning, calls)
    return message | {"content": None} if calls and not choice.content else message


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    for key in ("reasoning_content", "content"):
        if message.get(key):
            yield {key: message[key]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": call["function"]["arguments"]}}]}
