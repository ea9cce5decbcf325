"""Speaks OpenAI's Responses API."""

import secrets
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from pitstop.gateway.apis import reading
from pitstop.gateway.apis.exchange import json_text, named_event, openai_error
from pitstop.gateway.apis.reading import Content, ContentPart, Count, Json, Name
from pitstop.gateway.apis.stored_responses import StoredResponses
from pitstop.gateway.calls import BadRequestError, Call, CallError, Choice, Result
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Reasoning(msgspec.Struct):
    content: list[ContentPart] | None = None
    summary: list[ContentPart] | None = None


class _FunctionCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(msgspec.Struct):
    call_id: str
    output: Content


class _Reference(msgspec.Struct):
    id: str


class _Tool(msgspec.Struct):
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _TextConfig(msgspec.Struct):
    format: Json | None = None


class _ReasoningConfig(msgspec.Struct):
    effort: str | None = None


class _Request(reading.CommonFields):
    input: str | list[Json] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = None  # not OpenAI's, but vLLM and SGLang take it
    max_output_tokens: Count | None = None
    text: _TextConfig | None = None
    reasoning: _ReasoningConfig | None = None
    metadata: dict[str, str] | None = None


class Response:
    """Implements `Exchange` for `POST /v1/responses`."""

    def __init__(self, body: Json, model: str, stored: StoredResponses) -> None:
        reading.refuse(body, "background", "conversation", "prompt", "top_logprobs")
        request = self._request = reading.typed(body, _Request)
        self._model, self._stored = model, stored
        earlier = stored.conversation(request.previous_response_id) if request.previous_response_id else []
        given = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
        self._items = earlier + [_resolved(item, stored) for item in given or ()]
        if not self._items:
            raise BadRequestError("the request has no input")
        system = [reading.said("system", request.instructions)] if request.instructions else []
        offered = [] if request.tool_choice == "none" else request.tools or []
        tools = [reading.tool_schema(tool.name, tool.description, tool.parameters) for tool in offered]
        images: ImageFiles = {}
        self.call = Call(
            messages=reading.conversation([*system, *(_piece(item, images) for item in self._items)]),
            tools=tools,
            stop=reading.stop_strings(request.stop, "stop"),
            max_tokens=request.max_output_tokens,
            sampling=reading.sampling(
                request,
                body,
                response_format=reading.constraining(request.text.format if request.text else None),
                reasoning_effort=request.reasoning.effort if request.reasoning else None,
                **reading.tool_settings(tools, request.tool_choice, request.parallel_tool_calls),
            ),
            template_args=request.chat_template_kwargs or {},
            images=images,
        )
        self.stream = bool(request.stream)

    def reply(self, result: Result) -> Json:
        """Returns the response, and keeps it for later requests unless this one says not to."""
        [choice], request, name = result.choices, self._request, secrets.token_hex(12)
        cut_off = choice.ending == "length"
        output = list(_output(choice, name, "incomplete" if cut_off else "completed"))
        if request.store is not False:
            self._stored.add(f"resp_{name}", self._items, output)
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "error": None,
            "output": output,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata or {},
            "tools": request.tools or [],
            "tool_choice": "none" if request.tool_choice == "none" else "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "usage": {
                "input_tokens": result.prompt_tokens,
                "output_tokens": choice.tokens,
                "total_tokens": result.prompt_tokens + choice.tokens,
                # The clients require these, which are not counted.
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }

    def events(self, reply: Json) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(_events(reply)):
            yield named_event(f"response.{kind}", sequence_number=number, **fields)

    def failure(self, error: CallError) -> bytes:
        """Returns the event as the API's reference has it, and with the `error` at which OpenAI's clients raise."""
        details = openai_error(error)["error"]
        return named_event(**details | {"type": "error"}, sequence_number=0, error=details)


def _resolved(item: Json, stored: StoredResponses) -> Json:
    """Returns the item, or the one to which it refers."""
    if item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item):
        return stored.item(reading.typed(item, _Reference, "an item without a role").id)
    return item


def _piece(item: Json, images: ImageFiles) -> Message:
    match item.get("type"):
        case "message" | None:
            message = reading.typed(item, _Message, "a message")
            return reading.said(message.role, reading.text_of(message.content, reading.shown_by(message.role, images)))
        case "reasoning":
            reasoning = reading.typed(item, _Reasoning, "a reasoning item")
            return reading.assistant(reasoning=reading.text_of(reasoning.content or reasoning.summary))
        case "function_call":
            call = reading.typed(item, _FunctionCall, "a function_call")
            return reading.assistant(tool_calls=[reading.tool_call(call.call_id, call.name, call.arguments)])
        case "function_call_output":
            output = reading.typed(item, _FunctionOutput, "a function_call_output")
            return reading.tool_result(output.call_id, reading.text_of(output.output, images))
        case kind:
            raise BadRequestError(f"input of the type {kind!r:.60} is not supported")


def _output(choice: Choice, name: str, status: str) -> Iterator[Json]:
    """Yields a reply's items. Their ids hold the response's `name`, by which `StoredResponses` finds them."""
    if choice.reasoning:
        thought = {"type": "reasoning_text", "text": choice.reasoning}
        yield {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [thought]}
    if choice.content or not choice.tool_calls:
        text = {"type": "output_text", "text": choice.content, "annotations": [], "logprobs": []}
        yield {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [text]}
    for index, use in enumerate(choice.tool_calls):
        called = {"call_id": use.id, "name": use.name, "arguments": json_text(use.arguments)}
        yield {"type": "function_call", "id": f"fc_{name}_{index}", "status": "completed"} | called


def _events(reply: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = reply | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(reply["output"]):
        where = {"item_id": item["id"], "output_index": index}
        emptied: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | emptied | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
            yield "function_call_arguments.done", where | {"name": item["name"], "arguments": item["arguments"]}
        else:
            yield from _part_events(item["content"][0], where | {"content_index": 0})
        yield "output_item.done", {"output_index": index, "item": item}
    yield reply["status"], {"response": reply}


def _part_events(part: Json, where: Json) -> Iterator[tuple[str, Json]]:
    about_text = where | {"logprobs": []} if "logprobs" in part else where
    yield "content_part.added", where | {"part": part | {"text": ""}}
    yield f"{part['type']}.delta", about_text | {"delta": part["text"]}
    yield f"{part['type']}.done", about_text | {"text": part["text"]}
    yield "content_part.done", where | {"part": part}
