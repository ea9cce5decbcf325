"""Reads what the requests of all the APIs have in common: JSON within limits, text, turns, tools and settings."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from pitstop import codec
from pitstop.errors import InputError
from pitstop.gateway.calls import BadRequestError
from pitstop.stop_strings import checked_strings
from pitstop.tasks.data.cells import IMAGE_PARTS, beside_an_image
from pitstop.tasks.image_file import MAX_IMAGES, ImageFile, ImageFiles
from pitstop.tasks.task import Message

MAX_DEPTH = 64  # of arrays and objects

T = TypeVar("T")
Json = dict[str, Any]
Name = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")

# Settings that are only passed on, with the values at which they change nothing. Most are vLLM's and SGLang's own.
_OTHER_SETTINGS: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
    "ebnf": (),
}


class ContentPart(msgspec.Struct):
    """Holds one piece of a message's content."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | Json | None = None  # OpenAI's
    source: str | Json | None = None  # Anthropic's


Content = str | list[ContentPart] | None


class CommonFields(msgspec.Struct, kw_only=True):
    """Holds the fields that mean the same in every API. A request's fields that no struct names are ignored."""

    stream: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, le=2**24)] | None = None
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    chat_template_kwargs: Json | None = None


def json_object(data: bytes, name: str) -> Json:
    """Decodes a JSON object that is nested at most `MAX_DEPTH` deep."""
    too_deep = f"{name} is nested more than {MAX_DEPTH} levels deep"
    try:
        value = codec.decode_json(data, object)
    except codec.MalformedError as error:
        raise BadRequestError(too_deep if "recursion" in str(error) else f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise BadRequestError(f"{name} is not a JSON object")
    if len(data) <= 2 * MAX_DEPTH:  # as most calls' arguments are; each level takes two brackets
        return value
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inner = (each for outer in level for each in (outer.values() if type(outer) is dict else outer))
        if not (level := [each for each in inner if type(each) in (dict, list)]):
            return value
    raise BadRequestError(too_deep)


def typed(value: Any, expected: type[T], name: str = "the request") -> T:
    try:
        return msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        raise BadRequestError(f"{name} is malformed: {error!s:.300}") from None


def refuse(body: Json, *fields: str) -> None:
    """Raises if a request sets any of these fields, whose absence from the reply would mislead the caller."""
    for field in fields:
        if body.get(field):
            raise BadRequestError(f"{field} is not supported; leave it out")


def text_of(content: str | Sequence[ContentPart] | None, images: ImageFiles | None = None) -> str:
    """Returns a message's text. Its parts are put on lines of their own.

    An image becomes its mark, and is added to `images`. Without those it is refused.
    """
    if content is None or isinstance(content, str):
        return content or ""
    pieces: list[str] = []
    for text in filter(None, (_text_of(part, images) for part in content)):
        pieces += ["\n", text] if pieces and not beside_an_image(pieces[-1], text) else [text]
    return "".join(pieces)


def shown_by(role: str, images: ImageFiles) -> ImageFiles | None:
    """Returns `images` for `text_of`, if a message with this role may have any."""
    return images if role in ("user", "tool") else None


def _text_of(part: ContentPart, images: ImageFiles | None) -> str:
    if part.type in IMAGE_PARTS and images is not None:
        try:
            file = ImageFile.of(part.image_url or part.source, "an image of the request")  # it opens no path or URL
        except InputError as error:
            raise BadRequestError(str(error)) from None
        images[file.name] = file
        if len(images) > MAX_IMAGES:
            raise BadRequestError(f"a request may have at most {MAX_IMAGES} images")
        return file.mark
    if part.type not in _TEXT_TYPES:
        raise BadRequestError(
            f"content of the type {part.type!r:.60} is not supported here; send text, or images from the user or a tool"
        )
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise BadRequestError(f"content of the type {part.type!r} has no text")
    return text


def assistant(content: str = "", reasoning: str = "", tool_calls: Sequence[Json] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = list(tool_calls)
    return message


def tool_call(id: str, name: str, arguments: str | Json | None) -> Json:
    if not isinstance(arguments, dict):
        arguments = json_object((arguments or "{}").encode(), f"`arguments` of the tool call {id!r:.60}")
    return {"type": "function", "id": id, "function": {"name": name, "arguments": arguments}}


def tool_result(id: str, content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": id}


def said(role: str, content: str) -> Message:
    """Returns a message that is only text. Chat templates know OpenAI's developer as the system."""
    return {"role": "system" if role == "developer" else role, "content": content}


def conversation(pieces: Iterable[Message]) -> list[Message]:
    """Returns the messages, with neighbouring pieces of the system's, or of the assistant's, joined into one."""
    messages: list[Message] = []
    for piece in pieces:
        if not messages or piece["role"] != messages[-1]["role"] or piece["role"] in ("user", "tool"):
            messages.append(piece)
            continue
        last = messages[-1]
        for key, value in piece.items():
            if key == "tool_calls":
                last.setdefault(key, []).extend(value)
            elif key != "role":
                last[key] = _joined(last.get(key, ""), value)
    if not messages:
        raise BadRequestError("the request has no messages")
    return messages


def tool_schema(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def stop_strings(given: object, name: str) -> tuple[str, ...]:
    try:
        return checked_strings(given or (), name)
    except ValueError as error:
        raise BadRequestError(str(error)) from None


def sampling(request: CommonFields, body: Json, **own: Any) -> Json:
    """Returns what a request sets that bears on which tokens are drawn. `own` are its API's settings, or None."""
    top_k = request.top_k if (request.top_k or 0) > 0 else None  # 0 and -1 both stand for no limit
    settings = {"temperature": request.temperature, "top_p": request.top_p, "top_k": top_k, "seed": request.seed}
    others = {name: body[name] for name, idle in _OTHER_SETTINGS.items() if name in body and body[name] not in idle}
    return {name: value for name, value in (settings | others | own).items() if value is not None}


def tool_settings(tools: list[Json], choice: Any, parallel: bool | None) -> Json:
    """Returns the settings that would constrain calls of these tools, under their names in OpenAI's APIs."""
    if not tools:
        return {}
    return {
        "tool_choice": None if choice == "auto" else choice,
        "parallel_tool_calls": False if parallel is False else None,
    }


def constraining(response_format: Json | None) -> Json | None:
    """Returns a format for the reply, unless it is plain text."""
    return response_format if response_format and response_format.get("type") != "text" else None


def _joined(*texts: str) -> str:
    return "\n".join(filter(None, texts))
