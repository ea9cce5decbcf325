"""Rows of CSV and TSV. Every cell is text, or None if it is empty.

Not read by `datasets`, whose loader pads a short row, and shifts or cuts a long one, without an error.
"""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from pitstop.config import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.reading.columns import answer_candidates, prompt_candidates
from pitstop.tasks.reading.limits import MAX_ROW_CHARS, Rows, too_long

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20  # a title and notes may stand above the header


def csv_rows(file: TextIO, name: str, config: DataConfig) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = _lines(file, name)
    top = list(itertools.islice(lines, _HEADER_LINES))
    skipped, delimiter = _header(top, config)
    # A space after a delimiter is the cell's own, as in indented code, unless the header has one too.
    padded = any(f"{delimiter} " in line or f" {delimiter}" in line for line in top[skipped : skipped + 1])
    reader = csv.reader(
        itertools.chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header: list[str] = []
    names: list[str] = []
    where = f"{name}, line {skipped + 1}"
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells] if padded else cells
            if "".join(cells).strip() and cells != header:  # files that were joined repeat their header
                if not header:
                    header, names = cells, _names(cells, where)
                elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                    raise InputError(
                        f"{where} has {len(cells)} cells, but the header names {len(names)} columns; put a cell that "
                        f'holds {delimiter!r} in "quotes", and remove rows that are not tasks'
                    )
                else:
                    yield where, {key: cell or None for key, cell in zip(names, cells, strict=False)}
            where = f"{name}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise InputError(
            f'{where} has a stray quote ({error}); put the whole cell in "quotes", and double those inside it'
        ) from None


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_long(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _header(top: list[str], config: DataConfig) -> tuple[int, str]:
    """The place of the line that names the prompt's column, and the delimiter with which it does."""
    widest = 0
    for place, line in enumerate(top):
        splits = {delimiter: _filled(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in splits.items():
            # Below a line as wide as itself, a cell that says "question" is more likely data.
            if prompt_candidates(cells, config) and (len(cells) > widest or answer_candidates(cells, config)):
                return place, delimiter
        widest = max(widest, *map(len, splits.values()))
    # There is none. The first of the widest lines gives the names for the error.
    widths = {(place, mark): len(_filled(line, mark)) for place, line in enumerate(top[:3]) for mark in _DELIMITERS}
    return max(widths, key=widths.__getitem__, default=(0, ","))


def _filled(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) if cell.strip()]


def _names(header: list[str], where: str) -> list[str]:
    """Spreadsheets leave columns without a name at the end, and pandas leaves one at the start."""
    last = max(place for place, cell in enumerate(header) if cell.strip())
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header[: last + 1], 1)]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise InputError(f"{where} has {count} columns named {commonest!r:.60}; rename all but one")
    return names
