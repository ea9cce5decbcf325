"""Reads rows of CSV and TSV. Every cell is text, or None if it is empty.

The standard library splits the cells. `datasets` would pad a short row, and shift or cut a long one, without an error.
The delimiter is the one that yields a header with a prompt column, since `csv.Sniffer` gives up on ordinary tables.
"""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.table import MAX_ROW_CHARS, Row, Rows, answer_candidates, prompt_candidates, too_long

_DELIMITERS = ",;\t|"
_REST_OF_A_QUESTION = re.compile(r"(\d{3}\b| [a-z]).*\?")  # of "What is 1,000 + 1?", in a row that omits a cell
_THOUSANDS = re.compile(r"[-$]*[1-9]\d{0,2},\d{3}(\.\d+)?")
HEADER_LINES = 20  # a title and notes may stand above the header


def csv_rows(file: TextIO, name: str, config: DataConfig) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(file, name)
    top = list(itertools.islice(lines, HEADER_LINES))
    skipped, delimiter = _header(top, config)
    # A space after a delimiter is the cell's own, as in indented code, unless the header has one too.
    padded = any(f"{delimiter} " in line or f" {delimiter}" in line for line in top[skipped : skipped + 1])
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] = []
    checker = None
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells] if padded else cells
            if "".join(cells).strip() and cells != header:  # files that were joined repeat their header
                if checker:
                    yield where, checker.row(cells, where)
                else:
                    header, checker = cells, _RowChecker(cells, delimiter, where, config)
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise InputError(
            f'{where} has a stray quote ({error}); put the whole cell in "quotes", and double those inside it'
        ) from None
    if checker:
        checker.finish()


class _RowChecker:
    """Checks each row against the header, so that a delimiter in an unquoted cell cannot shift the later cells."""

    def __init__(self, header: list[str], delimiter: str, where: str, config: DataConfig) -> None:
        self._names, self._delimiter = column_names(header, where), delimiter
        # A delimiter at the end of every row looks like a shift of an empty last cell, unless that is the answer.
        self._most_cells = math.inf if answer_candidates(self._names[-1:], config) else len(header)
        self._prompts = [self._names.index(name) for name in prompt_candidates(self._names[:-1], config)]
        self._answers = [self._names.index(name) for name in answer_candidates(self._names[:-1], config)]
        self._first: tuple[str, int] | None = None  # the location and the width of the first row
        self._after_answers: dict[str, str] = {}  # each kind of cell that follows an answer, and where it first did

    def row(self, cells: list[str], where: str) -> Row:
        count = len(self._names)
        if cells == ["```"] and count > 1:
            raise InputError(f"{where} is the fence of a Markdown code block; remove it")
        if not count <= len(cells) <= self._most_cells or "".join(cells[count:]).strip():
            raise self._refusal(f"{where} has {len(cells)} cells, but the header names {count} columns")
        if self._first is None:
            self._first = where, len(cells)
        first, width = self._first
        if len(cells) != width:
            longer, most = (where, len(cells)) if len(cells) > width else (first, width)
            raise self._refusal(f"{longer} has {most} cells, but another row has {min(len(cells), width)}")
        if self._delimiter == ",":
            self._check_commas(cells, where)
        return {key: cell or None for key, cell in zip(self._names, cells, strict=False)}

    def _check_commas(self, cells: list[str], where: str) -> None:
        """Refuses a prompt that an unquoted comma has cut, and notes what follows each answer for `finish`."""
        for place in self._prompts:
            prompt, following = cells[place : place + 2]
            if prompt[-1:].isalnum() and _REST_OF_A_QUESTION.fullmatch(following):
                raise self._refusal(f"{where} seems to have its prompt cut in two, before {following!r:.60}")
        for place in self._answers:
            answer, following = cells[place : place + 2]
            if _THOUSANDS.fullmatch(f"{answer},{following}"):
                kind = "thousands"
            else:
                kind = "number" if following[:1].isdigit() else "other"
            self._after_answers.setdefault(kind, where)

    def finish(self) -> None:
        """Refuses an answer such as 1,000 that has spilled into a column which otherwise holds no numbers."""
        if self._after_answers.keys() == {"thousands", "other"}:
            raise self._refusal(
                f"{self._after_answers['thousands']} seems to have its answer cut in two at a thousands separator (if "
                "those are two cells, move the answer's column to the end)"
            )

    def _refusal(self, problem: str) -> InputError:
        return InputError(
            f'{problem}; put a cell that holds {self._delimiter!r} in "quotes", and remove rows that are not tasks'
        )


def is_header(cells: list[str], widest_above: int, config: DataConfig) -> bool:
    """Tells whether a line is the header. Below a line as wide, a cell that says "question" is more likely data."""
    return bool(prompt_candidates(cells, config) and (len(cells) > widest_above or answer_candidates(cells, config)))


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _header(top: list[str], config: DataConfig) -> tuple[int, str]:
    """Returns the index of the line that names the prompt's column, and the delimiter with which it does."""
    widest = 0
    for place, line in enumerate(top):
        splits = {delimiter: _filled(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in splits.items():
            if is_header(cells, widest, config):
                return place, delimiter
        widest = max(widest, *map(len, splits.values()))
    # There is none. The first of the widest lines gives the names for the error.
    widths = {(place, mark): len(_filled(line, mark)) for place, line in enumerate(top[:3]) for mark in _DELIMITERS}
    return max(widths, key=widths.__getitem__, default=(0, ","))


def _filled(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]


def column_names(header: list[str], where: str) -> list[str]:
    """Returns the names in a header, and refuses a repeated one.

    Unnamed columns at the end, which spreadsheets leave, are dropped. Others, such as pandas' index, get a name.
    """
    last = max(place for place, cell in enumerate(header) if cell.strip())
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header[: last + 1], 1)]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"{where} has {count} columns named {commonest!r:.60}; rename all but one")
    return names
