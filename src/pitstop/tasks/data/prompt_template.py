"""Makes a prompt from several columns. A template only names columns; nothing in it is evaluated."""

import json
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pitstop.errors import InputError

_MARKS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_AFTER_A_COMMAND = re.compile(r"\\[a-zA-Z]+\Z")
_LABELS: dict[str, Sequence[Any]] = {"A": string.ascii_uppercase, "0": range(10**6), "1": range(1, 10**6)}
_LABELLED = re.compile(r"\(?[A-Z](\)|[.:] )")
_WRITTEN_LIST = re.compile(r"\s*[\[{]")

BRACES_HINT = r"Double a brace that is text, as in \frac{{1}}{{2}}; an empty {} needs no doubling."


@dataclass(frozen=True)
class Slot:
    """Marks where a column's value goes in a template."""

    name: str
    first_label: str = ""  # A in {choices:A}


def parse_template(template: str) -> list[str | Slot]:
    """Splits a template into text and slots as `str.format` would, but `{}` is text and a name is only a column's."""
    pieces = list(template_pieces(template, "data.prompt_template"))
    if not any(isinstance(piece, Slot) for piece in pieces):
        raise InputError(f"data.prompt_template = {template!r:.80} names no column; write one as {{question}}")
    return pieces


def slot_text(slot: Slot, value: Any, where: str) -> str:
    """Returns a cell as the prompt shows it. A list has a line for each item, and labels if it has or is given any."""
    if slot.first_label and isinstance(value, str):
        value = _written_list(slot, value, where)
    if isinstance(value, dict) and value.keys() == {"label", "text"} and isinstance(value["text"], list):  # ARC's
        value = dict(zip(value["label"], value["text"], strict=False))
    if slot.first_label and isinstance(value, list) and not all(_LABELLED.match(str(item)) for item in value):
        labels = _LABELS[slot.first_label]
        if len(value) > len(labels):
            raise InputError(f"{where}: {slot.name!r} has more items than there are letters; write {{{slot.name}:1}}")
        value = dict(zip(labels, value, strict=False))
    if isinstance(value, dict):
        return "\n".join(f"{label}: {_text(item)}" for label, item in value.items() if item is not None)
    return "\n".join(map(_text, value)) if isinstance(value, list) else _text(value)


def template_pieces(template: str, key: str) -> Iterator[str | Slot]:
    """Yields the text and the slots of the setting `key`."""
    start = 0
    for mark in _MARKS.finditer(template):
        before = template[start : mark.start()]
        yield before
        start = mark.end()
        if mark[0] in ("{", "}"):
            near = template[max(mark.start() - 20, 0) : start + 20]
            raise InputError(f"{key} has a lone {mark[0]} in {near!r}. {BRACES_HINT}")
        if not mark[1]:
            yield "{}" if mark[0] == "{}" else mark[0][0]
            continue
        if command := _AFTER_A_COMMAND.search(before):
            raise _ambiguous(key, command[0], mark[1])
        name, colon, label = mark[1].rpartition(":")
        yield Slot(name, label) if colon and label in _LABELS else Slot(mark[1])
    yield template[start:]


def _ambiguous(key: str, command: str, name: str) -> InputError:
    if command == "\\n":
        return InputError(
            f'{key} has a backslash and an n where a newline may be meant; put the template in "double '
            "quotes\", which on a command line go inside 'single' ones"
        )
    return InputError(
        f"{key} has {command}{{{name}}}; write {command}{{{{{name}}}}} for that very text, or "
        f"{command}{{{{{{{name}}}}}}} for a column's value inside the braces"
    )


def _written_list(slot: Slot, text: str, where: str) -> Any:
    try:
        if _WRITTEN_LIST.match(text):
            return json.loads(text, parse_float=str)
    except (ValueError, RecursionError):
        pass
    raise InputError(f"{where}: {slot.name!r} is {text!r:.60}, which is not a list in JSON; write {{{slot.name}}}")


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)  # NaN is pandas' empty cell
