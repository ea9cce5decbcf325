"""Speaks Anthropic's Messages API."""

import dataclasses
import secrets
from collections.abc import Iterator
from typing import Literal

import msgspec

from pitstop.gateway.apis import reading
from pitstop.gateway.apis.exchange import anthropic_error, json_text, named_event
from pitstop.gateway.apis.reading import Content, Count, Json, Name
from pitstop.gateway.calls import BadRequestError, Call, CallError, Choice, Result
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.task import Message

_STOP_REASONS = {"end": "end_turn", "stop_string": "stop_sequence", "tool_calls": "tool_use", "length": "max_tokens"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class _Thinking(msgspec.Struct):
    thinking: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Json


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content = None


class _Message(msgspec.Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Json]


class _Tool(msgspec.Struct):
    name: Name
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(msgspec.Struct):
    type: str


class _OutputConfig(msgspec.Struct):
    format: Json | None = None
    effort: str | None = None


class _Request(reading.CommonFields):
    messages: list[_Message]
    system: Content = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    max_tokens: Count | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    output_format: Json | None = None


class Messages:
    """Implements `Exchange` for `POST /v1/messages`."""

    def __init__(self, body: Json, model: str) -> None:
        reading.refuse(body, "mcp_servers", "container")
        request = reading.typed(body, _Request)
        choice, output = request.tool_choice or _ToolChoice(), request.output_config or _OutputConfig()
        offered = [] if choice.type == "none" else request.tools or []
        tools = [reading.tool_schema(tool.name, tool.description, tool.input_schema) for tool in offered]
        system = reading.text_of(request.system)
        images: ImageFiles = {}
        pieces = reading.conversation(piece for message in request.messages for piece in _pieces(message, images))
        self.call = Call(
            messages=reading.conversation([reading.said("system", system), *pieces]) if system else pieces,
            tools=tools,
            stop=reading.stop_strings(request.stop_sequences, "stop_sequences"),
            max_tokens=request.max_tokens,
            sampling=reading.sampling(
                request,
                body,
                response_format=output.format or request.output_format,
                reasoning_effort=output.effort,
                thinking=request.thinking.type != "disabled" if request.thinking else None,
                **reading.tool_settings(tools, choice.type, not choice.disable_parallel_tool_use),
            ),
            template_args=request.chat_template_kwargs or {},
            images=images,
        )
        self.stream, self._model = bool(request.stream), model

    def reply(self, result: Result) -> Json:
        [choice] = result.choices
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(_blocks(choice)),
            "stop_reason": _STOP_REASONS[choice.ending],
            "stop_sequence": choice.stop_string if choice.ending == "stop_string" else None,
            "usage": {"input_tokens": result.prompt_tokens, "output_tokens": choice.tokens},
        }

    def events(self, reply: Json) -> Iterator[bytes]:
        ending = {key: reply[key] for key in ("stop_reason", "stop_sequence")}
        begun: Json = reply | dict.fromkeys(ending) | {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
        yield named_event("message_start", message=begun)
        for index, block in enumerate(reply["content"]):
            emptied, deltas = _in_pieces(block)
            yield named_event("content_block_start", index=index, content_block=block | emptied)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=ending, usage=reply["usage"])
        yield named_event("message_stop")

    def failure(self, error: CallError) -> bytes:
        return named_event(**anthropic_error(error))


class TokenCount(Messages):
    """Implements `Exchange` for `POST /v1/messages/count_tokens`, as a call for no replies."""

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self.call, self.stream = dataclasses.replace(self.call, n=0), False

    def reply(self, result: Result) -> Json:
        return {"input_tokens": result.prompt_tokens}


def _pieces(message: _Message, images: ImageFiles) -> Iterator[Message]:
    """Yields the messages that one of Anthropic's holds. The results of tools come before the text beside them."""
    if isinstance(message.content, str):
        yield reading.said(message.role, message.content)
        return
    parts = []
    for block in message.content:
        match message.role, block.get("type"):
            case "assistant", "thinking":
                yield reading.assistant(reasoning=reading.typed(block, _Thinking, "a thinking block").thinking)
            case "assistant", "tool_use":
                use = reading.typed(block, _ToolUse, "a tool_use block")
                yield reading.assistant(tool_calls=[reading.tool_call(use.id, use.name, use.input)])
            case "user", "tool_result":
                result = reading.typed(block, _ToolResult, "a tool_result block")
                yield reading.tool_result(result.tool_use_id, reading.text_of(result.content, images))
            case role, ("thinking" | "tool_use" | "tool_result") as kind:
                raise BadRequestError(f"a message with the role {role!r} cannot have a {kind} block")
            case _:
                parts.append(reading.typed(block, reading.ContentPart, "a content block"))
    if parts or not message.content:
        yield reading.said(message.role, reading.text_of(parts, reading.shown_by(message.role, images)))


def _blocks(choice: Choice) -> Iterator[Json]:
    if choice.reasoning:
        yield {"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE}
    if choice.content or not choice.tool_calls:
        yield {"type": "text", "text": choice.content}
    for use in choice.tool_calls:
        yield {"type": "tool_use", "id": use.id, "name": use.name, "input": use.arguments}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """Returns the fields that are empty as a block starts, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json_text(block["input"])}]
    return {"thinking": "", "signature": ""}, [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
