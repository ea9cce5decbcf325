"""Refuses rows that come with images, audio or video, since the model would be asked about what it cannot see."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from pitstop.errors import InputError
from pitstop.tasks.data.columns import Columns, plain

_NAME = re.compile(
    r"(decoded_)?(image|img|picture|photo|video|audio)s?(_?(path|url|file|filename|bytes|base64|\d+)s?)?"
)
_FILE = re.compile(
    r"""data:(image|audio|video)/.*
    | [^\n]{1,2000}\.(png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)(\?\S*|["']\])?""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
# A column called `image` may also hold the tag of a container, such as python:3.11.
_NO_MEDIA = re.compile(r"\s*(\[\]|none|null|n/a|no|false)?\s*|[\w./-]+:\w[\w.-]*", re.IGNORECASE)


def text_only(where: str, what: str) -> InputError:
    return InputError(f"{where} has {what}, which the model would not see: Pitstop trains on text only")


def check_no_media(places: Sequence[str], columns: Columns, taken: Collection[str]) -> None:
    """Refuses a column that is named for media, and one that holds only such files and that nothing reads."""
    for name in columns.names:
        named = _NAME.fullmatch(plain(name))
        rows = zip(places, columns.rows, strict=True)
        cells = ((where, row[name]) for where, row in rows if _holds_any(row.get(name)))
        if not ((named or name not in taken) and (first := next(cells, None))):
            continue
        where, value = first
        problem = f"{text_only(where, f'{value!r:.60} in {name!r}')}; remove the rows that need it, and the column"
        if named:
            raise InputError(problem)
        if _is_file(value) and all(_is_file(other) for _, other in cells) and not columns.is_for_a_reward(name):
            raise InputError(f"{problem}. If it is only for a reward, name it among that reward's parameters")


def _holds_any(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_any, value.values() if isinstance(value, dict) else value))
    return not _NO_MEDIA.fullmatch(value) if isinstance(value, str) else isinstance(value, bytes) and bool(value)


def _is_file(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_file, value))
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}  # as `datasets` stores an image or a recording
    return isinstance(value, str) and bool(_FILE.fullmatch(value.strip()))
