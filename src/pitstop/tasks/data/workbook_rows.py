"""Reads rows of an Excel workbook. Every cell is text, or None if it is empty, as in the CSV that Excel would save."""

import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pitstop.config.schema import DataConfig
from pitstop.errors import InputError
from pitstop.tasks.data.csv_rows import HEADER_LINES, column_names, is_header
from pitstop.tasks.data.table import Rows

MAX_UNPACKED_BYTES = 1 << 28

Sheet = list[tuple[int, list[Any]]]  # the number and the cells of each row that is not blank


def workbook_rows(path: Path, config: DataConfig) -> Rows:
    """Reads the one visible sheet that has a prompt column."""
    sheets = _sheets(path)
    headers = {title: place for title, sheet in sheets.items() if (place := _header(sheet, config)) is not None}
    if len(headers) > 1:
        raise InputError(
            f"{path} has tasks on the sheets {', '.join(map(repr, headers))}, of which some may be for validation; "
            "save each as a file of its own"
        )
    if sheets and not headers:  # with no prompt column anywhere, the first sheet gives the names for the error
        headers = {next(iter(sheets)): 0}
    for title, place in headers.items():
        yield from _rows(f"{path}, sheet {title!r}", sheets[title][place:])


def _sheets(path: Path) -> dict[str, Sheet]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: list(_filled(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # zipfile's, the XML parser's and the library's have no class in common
        raise InputError(f"cannot read the workbook {path}: {error}; save its sheet as CSV") from None
    return {title: sheet for title, sheet in sheets.items() if sheet}


def _filled(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # some programs state too few rows, and the rest would be dropped
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if any(_text(cell).strip() for cell in cells):
            yield number, list(cells)


def _header(sheet: Sheet, config: DataConfig) -> int | None:
    widest = 0
    for place, (_, cells) in enumerate(sheet[:HEADER_LINES]):
        filled = list(filter(str.strip, map(_text, cells)))
        if is_header(filled, widest, config):
            return place
        widest = max(widest, len(filled))
    return None


def _rows(name: str, sheet: Sheet) -> Rows:
    names = column_names(list(map(_text, sheet[0][1])), f"{name}, row {sheet[0][0]}")
    for number, cells in sheet[1:]:
        where, texts = f"{name}, row {number}", list(map(_text, cells))
        if failed := [cell for cell in cells if cell.data_type == "e"]:
            raise InputError(f"{where} has the error {failed[0].value} in {failed[0].coordinate}; mend its formula")
        if "".join(texts[len(names) :]).strip():
            raise InputError(f"{where} has a cell to the right of the header's last; name its column, or clear it")
        row = {key: text or None for key, text in itertools.zip_longest(names, texts[: len(names)])}
        if list(row.values()) != names:
            yield where, row


def _text(cell: Any) -> str:
    """Spells a value as Excel does, which keeps 15 digits. Of a number's format, only a percent sign is kept."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
