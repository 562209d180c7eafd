"""A spreadsheet's sheet as CSV, so that it is laid out and typed like any text."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from typing import IO, Any
from xml.etree import ElementTree

import fastexcel

from betahat.base import limits, tuning
from betahat.base.errors import DataError, LimitError, listing, quoted, suggestion
from betahat.sources.csv.cells import TextFile, text_file
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.files.paths import File

_TIMESTAMP = re.compile(r"(\d{4}-[01]\d-[0-3]\d) (\d\d)(:\d\d:[\d.]+)")

_DECLARED = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,10})"')
# A cell that has only a format closes its own tag.
_FILLED = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,10})"[^<>/]*>(?!</)')


def sheet_file(file: File, options: Options) -> tuple[TextFile, list[str]]:
    """Open one sheet, with a note of which if there was a choice."""
    with file.open() as stream, file.watched(fastexcel.FastExcelError):
        try:
            book = fastexcel.read_excel(content := stream.read())
        except fastexcel.FastExcelError:
            raise DataError(
                f"{file.name} cannot be read as a spreadsheet. If it is a zip archive, unpack it; "
                "otherwise save it again as xlsx or CSV, without a password."
            ) from None
        names = book.sheet_names
        if options.sheet is None:
            name = _first_table(book, content, file)
        else:
            name = _named(options.sheet, names, file)
        _require_compact(content, name, file.name)
        text = io.StringIO()
        csv.writer(text).writerows(zip(*_columns(book, name, options.decimal), strict=True))
    notes = []
    if options.sheet is None and len(names) > 1:
        other = next(sheet for sheet in names if sheet != name)
        notes = [
            f"Read sheet {name!r} of {listing(names)}. "
            f"Choose another with {how_to_set('sheet', other)}."
        ]
    data = text.getvalue().encode()
    sheet = File(f"sheet {name!r} of {file.name}", lambda: io.BytesIO(data))
    opened = text_file(sheet, replace(options, separator=",", encoding="utf-8"))
    return replace(opened, layout=replace(opened.layout, from_sheet=True)), notes


def _named(sheet: str | int, names: list[str], file: File) -> str:
    for matches in (str.__eq__, lambda a, b: a.strip().casefold() == b.strip().casefold()):
        for name in names:
            if isinstance(sheet, str) and matches(name, sheet):
                return name
    if str(sheet).isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise DataError(
        f"{file.name} has no sheet {quoted(sheet)}.{suggestion(str(sheet), names)} "
        f"Its sheets, counted from 1, are {listing(names)}."
    )


def _first_table(book: fastexcel.ExcelReader, content: bytes, file: File) -> str:
    """Find the first sheet with a table, skipping hidden sheets, charts and cover pages."""
    for name in book.sheet_names if len(book.sheet_names) > 1 else ():
        _require_compact(content, name, file.name)
        with suppress(fastexcel.FastExcelError):
            sheet = book.load_sheet(name, header_row=None, dtypes="string")
            if sheet.visible == "visible" and sheet.width > 1 and sheet.height > 1:
                return name
    return book.sheet_names[0]


def _columns(book: fastexcel.ExcelReader, name: str, decimal: str | None) -> Iterator[list[str]]:
    def load(dtype: Any) -> Any:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype, eager=True).columns

    # Read as text, numbers are rounded to nine decimals; read as numbers, text is lost.
    for texts, numbers in zip(load("string"), load("float"), strict=True):
        pairs = zip(_with_times(texts.to_pylist()), numbers.to_pylist(), strict=True)
        yield [_cell(text or "", number, decimal or ".") for text, number in pairs]


def _with_times(texts: list[str | None]) -> list[str | None]:
    """Write out times and durations, which a sheet holds as dates from the last day of 1899."""
    timestamps = [_TIMESTAMP.fullmatch(text) if text and ":" in text else None for text in texts]
    if not "" < max((found[1] for found in timestamps if found), default="") < "1901":
        return texts

    def written(day: str, hour: str, rest: str) -> str:
        # Spreadsheets count a 29 February 1900.
        days = (date.fromisoformat(day) - date(1899, 12, 31)).days + (day >= "1900-03")
        return f"{24 * days + int(hour):02}{rest}"

    return [written(*m.groups()) if m else text for m, text in zip(timestamps, texts, strict=True)]


def _cell(text: str, number: float | None, decimal: str) -> str:
    if number is None or not text[-1:].isdigit() or ":" in text:
        return text.removesuffix(" 00:00:00")
    with suppress(ValueError):
        return (text if float(text) == number else repr(number)).replace(".", decimal)
    return text


def _require_compact(workbook: bytes, sheet: str, file: str) -> None:
    """Refuse an xlsx sheet whose few cells span a vast rectangle.

    fastexcel allocates the whole rectangle, and aborts the process if it cannot.
    """
    # Other formats, and damage, are left to the reader.
    errors = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ElementTree.ParseError
    with suppress(*errors), zipfile.ZipFile(io.BytesIO(workbook)) as archive:
        with archive.open(_part_of(archive, sheet)) as stream:
            column, row, n_filled = _extent(stream)
        if _column_number(column) * row > max(
            limits.WORKBOOK_AREA, limits.WORKBOOK_AREA_PER_CELL * n_filled
        ):
            raise LimitError(
                f"Sheet {sheet!r} of {file} reaches column {column.decode()} and row {row:,}, but "
                f"has only {n_filled:,} filled cells. Delete the stray cells outside the table."
            )


def _part_of(archive: zipfile.ZipFile, sheet: str) -> str:
    """Find the member of the archive that holds a sheet."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = {each.get("name"): each.attrib for each in sheets}[sheet]
    link = {key.rpartition("}")[2]: value for key, value in attributes.items()}["id"]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _extent(stream: IO[bytes]) -> tuple[bytes, int, int]:
    """Find the last column and row in use, and count filled cells unless the sheet is small."""
    text = stream.read(tuning.WORKBOOK_BLOCK_BYTES)
    declared = _DECLARED.search(text, 0, 4096)
    if declared and _column_number(declared[1]) * int(declared[2]) <= limits.WORKBOOK_AREA:
        return declared[1], int(declared[2]), 0
    columns, last_row, n_filled = {b"A"}, 0, 0
    while text:
        more = stream.read(tuning.WORKBOOK_BLOCK_BYTES)
        end = max(text.rfind(b"<"), 0) or len(text) if more else len(text)
        cells = _FILLED.findall(text, 0, end)
        columns.update(column for column, _ in cells)
        last_row = max([last_row, *(int(row) for _, row in cells)])
        n_filled += len(cells)
        text = text[end:] + more
    return max(columns, key=_column_number), last_row, n_filled


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
