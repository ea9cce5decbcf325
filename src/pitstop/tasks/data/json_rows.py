"""Reads rows of JSON: objects one after another, or in an array.

The standard library parses each row, and this module only finds where the next starts. `datasets` would give a column
one type: 1.50 becomes 1.5, 3 becomes 3.0, and a date a timestamp. Streaming parsers such as ijson name no line in their
errors, set no limit on a row, and refuse the NaN that Python writes.
"""

import json
import re
import sys
from collections import Counter
from typing import Any, Self, TextIO

from pitstop.errors import InputError
from pitstop.tasks.data.table import MAX_DEPTH, MAX_ROW_CHARS, Row, Rows, too_deep, too_long

_CHUNK_CHARS = 1 << 20
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_FORMS = "write one JSON object on each line, or an array of them, or name the file .csv, .tsv, .xlsx or .parquet"


class SpelledFloat(float):
    """Holds a number that prints as its file spells it, such as 1.50."""

    __slots__ = ("_spelling",)
    _spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number._spelling = spelling
        return number

    def __repr__(self) -> str:
        return self._spelling


def json_rows(file: TextIO, name: str) -> Rows:
    window, in_array = _JsonWindow(file), False
    while character := window.skip_to_next():
        where = f"{name}, line {window.line}"
        if character == "{":
            row = _checked(*window.decode(name), where)
            yield f"{name}, row {window.rows}" if in_array else where, row
        elif character == ("]" if in_array else "["):
            in_array = not in_array
            window.advance(1)
        elif character == "[":
            raise InputError(f"{where} has arrays nested too deeply to be rows; {_FORMS}")
        else:
            raise InputError(f"{where} is not a JSON object, but starts {window.ahead(30)!r}; {_FORMS}")
    if in_array:
        raise InputError(f"{name} ends before its array does; was it cut short?")


def decoded(text: str, where: str) -> Any:
    """Decodes a cell that holds JSON, under the limits of a row."""
    try:
        return _checked(_DECODER.decode(text), text, where)
    except RecursionError:
        raise too_deep(where) from None


def decoded_if_json(value: Any) -> Any:
    """Decodes a value that is JSON text, and returns any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


class _JsonWindow:
    """Moves through a file of JSON, counting its lines and rows.

    It holds little more than one row, since an array is often one line of any length.
    """

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line, self.rows = 1, 0

    def ahead(self, count: int) -> str:
        return self._text[self._at : self._at + count].partition("\n")[0]

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def skip_to_next(self) -> str:
        """Skips what separates rows, and returns the next character, or nothing at the end of the file."""
        while True:
            blank = _BETWEEN_ROWS.match(self._text, self._at)
            assert blank
            self.advance(blank.end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def decode(self, name: str) -> tuple[Row, str]:
        """Returns the object that starts here and its text, and moves past it."""
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                if held <= MAX_ROW_CHARS and self._read_more():
                    continue
                raise self._refusal(name, error, held) from None
            except RecursionError:
                raise too_deep(f"{name}, line {self.line}") from None
            except ValueError as error:
                raise InputError(f"{name}, line {self.line}: {error}") from None
        text = self._text[self._at : end]
        self.advance(len(text))
        self.rows += 1
        return row, text

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK_CHARS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _refusal(self, name: str, error: json.JSONDecodeError, held: int) -> InputError:
        where, reason = f"{name}, line {self.line}", error.msg.removesuffix(" at").removesuffix(" starting")
        if (held if reason == "Unterminated string" else error.pos - self._at) > MAX_ROW_CHARS:
            return InputError(f"{too_long(where)}; if that object holds all the tasks, write one on each line")
        self.advance(error.pos - self._at)
        found = f"{self.ahead(30)!r} on line {self.line}" if self.ahead(1) else f"the end of line {self.line}"
        advice = r"; in JSON, double each backslash, as in \\sqrt" if reason.endswith("escape") else ""
        if self.ahead(1) in ("}", "]") and self._text[: self._at].rstrip().endswith(","):
            advice = "; remove the comma before it"
        return InputError(f"{where} is not JSON: {reason}, at {found}{advice}")


def _checked(value: Any, text: str, where: str) -> Any:
    """Returns the value, unless it is too long, too deep or has half of a surrogate pair."""
    if len(text) > MAX_ROW_CHARS:
        raise too_long(where)
    if text.count("{") + text.count("[") > MAX_DEPTH and _is_too_deep(value):
        raise too_deep(where)
    if _SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} has {error.object[error.start]!r}, which is half of a character") from None
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def _number(spelling: str) -> float:
    number = float(spelling)
    return number if repr(number) == spelling else SpelledFloat(spelling)


def _object(pairs: list[tuple[str, Any]]) -> Row:
    found = {sys.intern(key): value for key, value in pairs}  # or every row holds its own copy of the names
    if len(found) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r:.60} is there twice")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)
