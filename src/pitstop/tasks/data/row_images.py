"""Finds the images of a row as it is read, and puts their marks in its prompt. docs/images.md lists the layouts."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pitstop.errors import InputError
from pitstop.images import NAME_DIGITS, mark_of
from pitstop.tasks.data.cells import from_json, holds_messages, is_image_part, may_hold_media, respelled
from pitstop.tasks.data.table import Row, plain
from pitstop.tasks.image_file import SOURCE_KEYS, ImageFile, ImageFiles
from pitstop.tasks.task import Message, Task, turns_of

IMAGE_COLUMN = re.compile(r"(decoded_)?(image|img|picture|photo)s?(_?(path|url|file|filename|bytes|base64)s?)?")
_WRITTEN = "<image>"  # verl's and LLaVA's mark for the next image of the column
_EMPTY_PART = mark_of("0" * NAME_DIGITS)  # stands for TRL's, which is a part without a source
_SIZE_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")  # of verl's and Qwen's images


@dataclass(slots=True)
class RowImages:
    """Holds the images of one row."""

    column: str | None = None
    listed: list[ImageFile] = field(default_factory=list)  # those of the column
    files: ImageFiles = field(default_factory=dict)  # these, and those within its messages
    has_parts: bool = False  # a message has a part that is an image, or that asks for one

    def placed_in(self, task: Task, column: str | None) -> Task:
        """Returns the row's task with its images. In a file without a `column` of them, `<image>` is only text."""
        prompt = self._placed(task.prompt, task.where, bool(column))
        taken = (*task.taken_from, self.column or column) if column else task.taken_from
        return replace(task, prompt=prompt, images=self.files, taken_from=taken)

    def _placed(self, prompt: str | list[Message], where: str, has_column: bool) -> str | list[Message]:
        """Puts the column's images where the prompt asks for them, or else before the user's first text."""
        turns = turns_of(prompt)
        shown = [place for place, turn in enumerate(turns) if turn["role"] != "assistant" and turn.get("content")]
        slot = _EMPTY_PART if any(_EMPTY_PART in turns[place]["content"] for place in shown) else _WRITTEN
        slots = sum(turns[place]["content"].count(slot) for place in shown)
        if not self.listed and not (slots and (has_column or slot == _EMPTY_PART)):
            return prompt
        turns, marks = list(map(dict, turns)), [file.mark for file in self.listed]
        if slots == len(marks):
            for place in shown:
                first, *rest = turns[place]["content"].split(slot)
                turns[place]["content"] = first + "".join(marks.pop(0) + text for text in rest)
        elif not slots and (asking := next((turn for turn in turns if turn["role"] == "user"), None)):
            lacking = (mark for mark in marks if mark not in asking["content"])  # data.prompt_template may name them
            asking["content"] = "".join(lacking) + asking["content"]
        else:
            what = _WRITTEN if slot == _WRITTEN else "an image part without a source"
            raise InputError(
                f"{where}: the number of images is {len(marks)}, but the number of places for them in the prompt "
                f"({what}) is {slots}"
            )
        return turns[0]["content"] if isinstance(prompt, str) else turns


def check_no_places(replies: Any, column: str, where: str, has_column: bool) -> None:
    """Refuses a place for an image in SFT's own column of replies, since only a prompt's places are filled."""
    text = str(replies)
    if _EMPTY_PART in text or (has_column and _WRITTEN in text):
        raise InputError(
            f"{where}: {column!r} has a place for an image ({_WRITTEN}, or an image part without a source), but only "
            "those in the prompt are filled. Move it there, or put the whole conversation in one column of messages"
        )


class ImageFinder:
    """Replaces the images in the rows of one table, so that no row holds an image's bytes."""

    def __init__(self, folder: Path, chosen: str | None) -> None:
        """Paths start from `folder`. `chosen` is `data.image_column`."""
        self._folder, self._chosen = folder, chosen
        self._names: set[str] = set()  # of all columns so far
        self._for_images: set[str] = set()  # those of them that are named for images
        self.column: str | None = None  # in which the last row with any had its images

    def take(self, row: Row, where: str) -> RowImages | None:
        """Replaces the images in a row's column with `ImageFile`s, and those in its messages with marks.

        Returns them, or None for a row of text.
        """
        if not self._names.issuperset(row):
            self._for_images.update(filter(self._is_for_images, row.keys() - self._names))
            self._names.update(row)
        if not self._for_images and _is_plainly_text(row):
            return None
        found = RowImages()
        for name, value in row.items():
            if name in self._for_images and may_hold_media(value):
                if found.column:
                    raise InputError(f"{where} has images in {found.column!r} and {name!r}; set data.image_column")
                if isinstance(value, str) and value.startswith("["):  # a list, in CSV
                    value = from_json(value, name, "images", where)
                given = filter(None, value if isinstance(value, list) else [value])
                found.column, found.listed = name, [self._file(each, where, found) for each in given]
                row[name], self.column = found.listed if isinstance(value, list) else found.listed[0], name
            elif isinstance(value, list) and holds_messages(value):
                row[name] = [self._message(turn, where, found) for turn in value]
            elif isinstance(value, str) and holds_messages(value) and re.search(r'"(input_)?image(s|_url)?"', value):
                row[name] = [self._message(turn, where, found) for turn in from_json(value, name, "messages", where)]
        return found if found.column or found.has_parts else None

    def _is_for_images(self, name: str) -> bool:
        return plain(name) == plain(self._chosen) if self._chosen else bool(IMAGE_COLUMN.fullmatch(plain(name)))

    def _message(self, given: Any, where: str, found: RowImages) -> Any:
        if not isinstance(given, dict):
            return given
        turn = respelled(given)
        content, own = turn.get("content"), turn.get("images") or turn.get("image") or []  # as Ollama has them
        if not (own or (isinstance(content, list) and any(map(is_image_part, content)))):
            return given
        if turn.get("role") == "assistant":
            raise InputError(f"{where} has an image in a message of the assistant's, who writes only text")
        found.has_parts = True
        parts: list[Any] = [{"type": "image", "image": each} for each in (own if isinstance(own, list) else [own])]
        parts += content if isinstance(content, list) else [content or ""]
        parts = [self._mark(part, where, found) if is_image_part(part) else part for part in parts]
        return {key: value for key, value in turn.items() if key not in ("image", "images")} | {"content": parts}

    def _mark(self, part: dict[str, Any], where: str, found: RowImages) -> str:
        return self._file(part, where, found).mark if any(map(part.get, SOURCE_KEYS)) else _EMPTY_PART

    def _file(self, given: Any, where: str, found: RowImages) -> ImageFile:
        file = ImageFile.of(given, f"{where}: an image", self._folder)
        if isinstance(given, dict):
            file.ignored_keys = tuple(key for key in _SIZE_KEYS if given.get(key))
        return found.files.setdefault(file.name, file)


def _is_plainly_text(row: Row) -> bool:
    """Tells at a glance that no message of a row has an image. It runs for every row, and so it calls nothing."""
    for value in row.values():
        if isinstance(value, str):
            if "image" in value:  # the messages may be written as JSON
                return False
        elif isinstance(value, list):
            for turn in value:
                if isinstance(turn, dict) and (len(turn) != 2 or not isinstance(turn.get("content"), str)):
                    return False
    return True
