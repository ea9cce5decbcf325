"""Checks the cells of a row that the model and the rewards depend on, and gives each one form."""

import math
import re
import unicodedata
from typing import Any

import PIL.Image

from pitstop.errors import InputError
from pitstop.escapes import eaten_command
from pitstop.images import IMAGE_MARK
from pitstop.tasks.data.json_rows import decoded
from pitstop.tasks.image_file import ImageFile, ImageFiles
from pitstop.tasks.task import Message

_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "ai": "assistant", "bot": "assistant"}
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's
_TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
_MESSAGE_MEDIA = ("image", "images", "audio", "video", "videos")
# A column called `image` may also hold the tag of a container, such as python:3.11.
_TAG = r"(?!.*\.(png|jpe?g|gif|webp|bmp|tiff?)$)[\w./-]+:\w[\w.-]*"
_NO_MEDIA = re.compile(rf"\s*(\[\]|none|null|n/a|no|false)?\s*|{_TAG}", re.IGNORECASE)


def is_empty(value: Any) -> bool:
    """Tells whether a cell holds nothing. NaN is pandas' empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def may_hold_media(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(may_hold_media, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return not _NO_MEDIA.fullmatch(value)
    return isinstance(value, bytes) and bool(value)


def holds_messages(value: Any) -> bool:
    """Tells whether a cell holds a list of messages, which may be written as text."""
    if isinstance(value, str):
        return bool(_WRITTEN_MESSAGES.match(value)) and value.rstrip().endswith("]")
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in map(str.lower, map(str, first)) or _KEYS.keys() <= first.keys())


def as_prompt(value: Any, column: str, where: str) -> str | list[Message]:
    """Returns a prompt's cell as text, or as messages with the usual roles and text as their content."""
    if isinstance(value, str) and value.strip() and not holds_messages(value):
        return value
    if not (turns := as_messages(value, column, where)):
        found = "is missing" if value is None else f"is {value!r:.60}"
        raise InputError(f"{where}: {column!r} {found}; it must be text, or messages with role and content")
    if turns[-1]["role"] == "assistant" and _is_blank(turns[-1]):  # it only marks where the reply goes
        turns.pop()
    from_user = [turn for turn in turns if turn["role"] == "user"]
    if all(map(_is_blank, from_user or turns)):
        raise InputError(f"{where}: the messages in {column!r} hold no text from the user")
    return value if turns == value else turns


def as_messages(value: Any, column: str, where: str) -> list[Message]:
    """Returns a cell's messages in their usual form, or none if it holds anything else."""
    if isinstance(value, str) and holds_messages(value):
        value = from_json(value, column, "messages", where)
        check_backslashes(value, column, where)
    turns = [_message(given, where) for given in value] if isinstance(value, list) else []
    return turns if all(turns) else []


def as_answer(value: Any, column: str, where: str) -> Any:
    check_backslashes(value, column, where)
    return None if isinstance(value, float) and math.isnan(value) else value


def as_system(value: Any, column: str, where: str) -> str | None:
    text = joined_parts(value, where) if isinstance(value, list) else value
    if is_empty(text):
        return None
    if not isinstance(text, str):
        raise InputError(f"{where}: {column!r} is {value!r:.60}, but a system turn is text; {_or_rename(column)}")
    return text


def as_tools(value: Any, column: str, where: str) -> tuple[dict[str, Any], ...]:
    """Returns the schemas of a list, which may be written as JSON, as may each of its items."""
    if is_empty(value):
        return ()
    given = from_json(value, column, "tools", where) or []
    tools = [from_json(tool, column, "tools", where) for tool in (given if isinstance(given, list) else [given])]
    for tool in tools:
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(
                f"{where}: {column!r} holds {tool!r:.60}, which is not the schema of a function with a name; "
                f"{_or_rename(column)}"
            )
    return tuple(map(without_nulls, tools))


def as_template_args(value: Any, column: str, where: str) -> dict[str, Any]:
    if is_empty(value):
        return {}
    given = from_json(value, column, "arguments", where) or {}
    if not isinstance(given, dict):
        raise InputError(f'{where}: {column!r} is {value!r:.60}; write an object, as in {{"enable_thinking": false}}')
    for name, argument in given.items():
        if isinstance(argument, str) and argument.lower() in ("true", "false"):
            raise InputError(
                f"{where}: {name} in {column!r} is the text {argument!r}, which a chat template does not take for "
                f"{argument.lower()}; write {argument.lower()} without quotes"
            )
    return {name: argument for name, argument in given.items() if argument is not None}


def check_backslashes(value: Any, column: str, where: str) -> None:
    """Refuses text in which JSON has taken a LaTeX command's backslash for an escape."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            check_backslashes(inner, column, where)
    elif isinstance(value, str) and not value.isprintable() and (command := eaten_command(value)):
        raise InputError(
            f"{where}: {column!r} has a control character where {command} was meant; in JSON, write {command} as "
            f"\\{command}, and double every other backslash of LaTeX too"
        )


def unseen_error(where: str, what: str) -> InputError:
    return InputError(f"{where} has {what}, which the model would not see: it reads only text, and images in messages")


def from_json(value: Any, column: str, what: str, where: str) -> Any:
    try:
        return decoded(value, where) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(
            f"{where}: {column!r} must hold {what}, but {value!r:.60} is not written as JSON: {error}"
        ) from None


def _or_rename(column: str) -> str:
    return f"rename the column {column!r} if it is not for the model"


def respelled(given: dict[str, Any]) -> Message:
    """Returns a message with the usual names for its keys and its role.

    Keys that are null are dropped: Parquet gives each message every key that any has, and a template may test for a
    key.
    """
    if _KEYS.keys() <= given.keys() and "role" not in given:
        given = {_KEYS.get(key, key): value for key, value in given.items()}
    turn = {str(key).lower(): value for key, value in given.items() if value is not None or key == "content"}
    if isinstance(turn.get("role"), str):
        role = unicodedata.normalize("NFKC", turn["role"]).strip(" .:").lower()
        turn["role"] = _ROLES.get(role, role)
    return turn


def _message(given: Any, where: str) -> Message:
    """Returns a message in its usual form, or an empty dict if `given` is not a message."""
    if not isinstance(given, dict):
        return {}
    turn = respelled(given)
    if media := [key for key in _MESSAGE_MEDIA if turn.get(key)]:
        raise unseen_error(where, f"a message with {media[0]!r}")
    if isinstance(turn.get("content"), list):
        turn["content"] = joined_parts(turn["content"], where)
    if isinstance(turn.get("role"), str) and (isinstance(turn.get("content"), str) or turn.get("tool_calls")):
        return turn
    return {}


def _is_blank(turn: Message) -> bool:
    return is_empty(turn.get("content")) and not turn.get("tool_calls")


def joined_parts(parts: list[Any], where: str, images: ImageFiles | None = None) -> str:
    """Returns the text of a list of parts, with a newline between two texts that would otherwise run together.

    An image becomes its mark, and is added to `images`. Without those it is refused.
    """
    pieces: list[str] = []
    for text in filter(None, (_text_of(part, where, images) for part in parts)):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace() or beside_an_image(pieces[-1], text)):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def beside_an_image(*pieces: str) -> bool:
    return any(map(IMAGE_MARK.fullmatch, pieces))


def is_image_part(part: Any) -> bool:
    return isinstance(part, ImageFile | PIL.Image.Image) or str(_kind_of(_fields_of(part))).lower() in IMAGE_PARTS


def _fields_of(part: Any) -> dict[str, Any]:
    return (
        {str(key).lower(): value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
    )


def _kind_of(fields: dict[str, Any]) -> Any:
    return fields.get("type") or next((key for key in fields if key != "text"), "text")


def _text_of(part: Any, where: str, images: ImageFiles | None) -> str:
    if isinstance(part, str):
        return part
    if images is not None and is_image_part(part):
        file = ImageFile.of(part, f"{where}: an image")
        return images.setdefault(file.name, file).mark
    if str(kind := _kind_of(fields := _fields_of(part))).lower() not in _TEXT_PARTS:
        raise unseen_error(where, f"a part of the type {kind!r:.60}")
    if not isinstance(fields.get("text"), str):
        raise InputError(f'{where} has the part {part!r:.60}; write it as {{"type": "text", "text": "..."}}')
    return fields["text"]


def without_nulls(schema: Any) -> Any:
    """Drops the nulls with which Parquet gives each tool every parameter that any has. A null default stays."""
    if isinstance(schema, dict):
        return {key: without_nulls(value) for key, value in schema.items() if value is not None or key == "default"}
    return list(map(without_nulls, schema)) if isinstance(schema, list) else schema
