"""Refusing a sheet whose cells lie so far apart that loading it would exhaust the memory.

The reader fills in the whole rectangle that holds them, and aborts the process if it cannot.
"""

import io
import re
import zipfile
import zlib
from contextlib import suppress
from typing import IO
from xml.etree import ElementTree

from betahat.base.errors import LimitError

_ANY_AREA = 5_000_000  # cells, filled or not, that load in a few seconds
_AREA_PER_CELL = 50  # past that
_BLOCK_BYTES = 1 << 22
_DECLARED = re.compile(rb'dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,10})"')
# A cell that has only a format closes its own tag.
_FILLED = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,10})"[^<>/]*>(?!</)')


def require_compact(workbook: bytes, sheet: str, file: str) -> None:
    """Refuse an xlsx sheet that is a vast rectangle with next to nothing in it."""
    # Other formats, and damage, are left to the reader.
    faults = zipfile.BadZipFile, zlib.error, EOFError, KeyError, ElementTree.ParseError
    with suppress(*faults), zipfile.ZipFile(io.BytesIO(workbook)) as archive:
        with archive.open(_part_of(archive, sheet)) as stream:
            column, row, n_filled = _extent(stream)
        if _column_number(column) * row > max(_ANY_AREA, _AREA_PER_CELL * n_filled):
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
    text = stream.read(_BLOCK_BYTES)
    declared = _DECLARED.search(text, 0, 4096)
    if declared and _column_number(declared[1]) * int(declared[2]) <= _ANY_AREA:
        return declared[1], int(declared[2]), 0
    columns, last_row, n_filled = {b"A"}, 0, 0
    while text:
        more = stream.read(_BLOCK_BYTES)
        end = max(text.rfind(b"<"), 0) or len(text) if more else len(text)
        cells = _FILLED.findall(text, 0, end)
        columns.update(column for column, _ in cells)
        last_row = max([last_row, *(int(row) for _, row in cells)])
        n_filled += len(cells)
        text = text[end:] + more
    return max(columns, key=_column_number), last_row, n_filled


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
