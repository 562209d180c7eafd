"""Split the chunks of a text file into cells, and name the row at fault in an error."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from betahat.base import tuning
from betahat.base.arrays import Bools
from betahat.base.errors import DataError, counted
from betahat.sources.batch import is_missing
from betahat.sources.csv.footer import without_footer
from betahat.sources.csv.layout import FileLayout, count_numbers, find_layout
from betahat.sources.csv.lines import (
    Chunk,
    Record,
    chunks,
    records,
    remove_unquoted,
    unpadded,
    with_final_separators,
)
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.files.paths import File, utf8_blocks
from betahat.sources.frames.arrow_columns import arrow_column, dictionary_codes

_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_TITLE_LINES = 3  # from an empty line to the header of a second table
_LIKELY_INSTEAD = {",": ";", "\t": "space", " ": "tab"}


@dataclass(frozen=True, eq=False)
class TextFile:
    """A file whose layout is known."""

    file: File
    options: Options
    layout: FileLayout

    @property
    def n_bytes(self) -> int:
        """The size on disk, or 0 for a stream."""
        return self.file.stamp[0] if self.file.stamp else 0

    def chunks(self, notes: list[str], size: int) -> Iterator["FileChunk"]:
        """Yield the rows' text, `size` bytes at a time, and add to `notes` what is skipped."""
        notes += self.layout.notes
        blocks = utf8_blocks(self.file, self.options.encoding, size)
        layout, name, last = self.layout, self.file.name, None
        number = 0
        for number, chunk in enumerate(chunks(blocks, layout.separator, layout.first_line, name)):
            if last:
                yield FileChunk(self, size, number - 1, last)
            last = chunk
        if last:
            last_line = last.line + last.data.rstrip(b"\r\n").count(b"\n")
            last, footer = without_footer(last, layout, self.options.footer, name)
            notes += footer
            yield FileChunk(self, size, number, replace(last, last_line=last_line))

    def without_header(self) -> "TextFile":
        """Read the top again, taking the line of names as a row."""
        layout = text_file(self.file, replace(self.options, header=0)).layout
        return replace(self, layout=replace(layout, from_sheet=self.layout.from_sheet))


@dataclass(eq=False)
class FileChunk:
    """A chunk on its way through the parser, with what an error needs to name one of its rows."""

    text: TextFile
    size: int  # of the blocks in which the file was read
    number: int  # in its file
    held: Chunk | None  # let go once parsed, as each column's evidence may point to another chunk
    rows_before: int = 0  # known once the earlier chunks are done
    n_rows: int | None = None  # stays None if the rows are ragged
    n_empty: int = 0

    @property
    def chunk(self) -> Chunk:
        """The text, read again if it is no longer held."""
        again = islice(self.text.chunks([], self.size), self.number, None)
        self.held = self.held or next(again).chunk
        return self.held

    def row_name(self, row: int) -> str:
        """Name a row by its number in the data and its line in the file."""
        record = next(islice(self._rows(), row, None), None)
        line = f"line {record.line} of " if record else ""
        return f"row {self.rows_before + row + 1} ({line}{self.text.file.name})"

    def how_to_skip(self, row: int) -> str:
        """Name the option that leaves a row out, if it seems to be above or below the table."""
        rows, chunk, layout = list(self._rows()), self.chunk, self.text.layout
        if row >= len(rows):
            return ""
        line = rows[row].line
        is_top = chunk.line == layout.first_line and row + 1 < len(rows)
        if is_top and not any(map(self._is_like_a_row, rows[: row + 1])):
            skip = layout.skip + rows[row + 1].line - layout.first_line
            return f"If the rows start below it, use {how_to_set('skip', skip)}."
        if chunk.last_line is None or not row:
            return ""
        gaps = (r.line for r in records(chunk, layout.separator) if not any(r.cells))
        gap = max((gap for gap in gaps if line - _TITLE_LINES <= gap < line), default=None)
        if gap is None and any(map(self._is_like_a_row, rows[row:])):
            return ""
        while gap is None and row > 1 and not self._is_like_a_row(rows[row - 1]):
            row -= 1
        first = rows[row].line if gap is None else gap + 1
        footer = how_to_set("footer", chunk.last_line - first + 1)
        return f"If the table ends above line {first}, use {footer}."

    def ragged_error(self) -> DataError:
        """Make the error for a chunk in which some row has too many or too few cells."""
        layout = self.text.layout
        width, separator, trailing = len(layout.header), layout.separator, layout.trailing_separator
        for row, record in enumerate(self._rows()):
            cells = record.cells
            if (cells and len(cells) not in layout.widths) or (trailing and any(cells[width:])):
                option = self.how_to_skip(row) or (
                    "If the separator is another, name it, as in "
                    f"{how_to_set('separator', _LIKELY_INSTEAD.get(separator, ','))}."
                )
                return DataError(
                    f"There {'is' if len(cells) == 1 else 'are'} {counted(len(cells), 'cell')} in "
                    f"{self.row_name(row)}, but the header has {width}"
                    f"{' and other rows end with a separator' if trailing else ''}: "
                    f"{separator.join(cells)[:80]!r}. Correct the row, and put quotes around "
                    f"text that holds {separator!r}. {option}"
                )
        return DataError(
            f"A row of {self.text.file.name} at or after line {self.chunk.line} does not have the "
            f"header's {counted(width, 'cell')}. Correct it."
        )

    def _rows(self) -> Iterator[Record]:
        """Yield the records that are rows. This is slow, and serves only for messages."""
        layout = self.text.layout
        found = records(self.chunk, layout.separator)
        return (row for row in found if any(row.cells) or len(layout.header) == 1)

    def _is_like_a_row(self, record: Record) -> bool:
        """Whether it has the header's width, and at least half as many numbers as is usual."""
        cells, layout = record.cells, self.text.layout
        return len(cells) in layout.widths and 2 * count_numbers(cells) >= layout.usual_numbers


def text_file(file: File, options: Options) -> TextFile:
    """Read the top of a file."""
    start = next(utf8_blocks(file, options.encoding, tuning.CSV_CHUNK_BYTES))
    return TextFile(file, options, find_layout(start, options, file.name))


def split(
    chunk: Chunk,
    layout: FileLayout,
    indices: Sequence[int],
    plain: Mapping[int, pa.DataType] | None = None,
    missing: Collection[str] = (),
    text: pa.DataType = _DICTIONARY,
) -> tuple[pa.Table, int] | None:
    """Parse the columns at `indices`, and count the empty rows skipped. None if rows are ragged.

    Columns are named by their index. Those in `plain` get that type if Arrow can parse all their
    cells as it, or as `missing`. All others get the type `text`. Each is one array, except for
    floats, which are left in pieces for the caller to copy once.
    """
    data = unpadded(chunk, layout.separator)
    as_text = {str(index): text for index in indices or [0]}
    typed = as_text | {str(index): dtype for index, dtype in (plain or {}).items()}
    parse = partial(_parse, layout=layout, missing=missing, is_plain=chunk.is_plain)
    table = parse(data, typed)
    if isinstance(table, str) and len(layout.widths) > 1:
        data = with_final_separators(data, layout.separator, layout.widths[-1])
        table = parse(data, typed)
    n_empty = 0
    # Searching the text for empty rows is slow, so it is done only if there may be some.
    if len(layout.header) > 1 and (isinstance(table, str) or _has_blank_row(table)):
        empty_row = rf'\n(?:[ \t{re.escape(layout.separator)}]|"")++(?=\r?\n)'
        filled = remove_unquoted(empty_row, b"\n" + data, layout.separator)
        if len(filled) <= len(data):
            n_empty = data.count(b"\n") + 1 - filled.count(b"\n")
            data = filled
            table = parse(data, typed)
    # Text is many times slower to examine, so the other columns keep their types, unless their text
    # may be needed to settle the decimal mark. Each try costs a parse, so only a few are made.
    for _ in range(len(typed).bit_length() if layout.decimal_is_sure else 0):
        if isinstance(table, str) and typed.get(table, text) != text:
            typed[table] = text
            table = parse(data, typed)
    if isinstance(table, str) and typed != as_text:
        table = parse(data, as_text)
    return None if isinstance(table, str) else (table, n_empty)


def _has_blank_row(table: pa.Table) -> bool:
    blank = np.ones(table.num_rows, bool)
    for column in sorted(table.columns, key=lambda column: column.type != pa.float64()):
        if not blank.any():
            break
        blank &= np.concatenate([_are_blank(cells) for cells in column.chunks if len(cells)])
    return bool(blank.any())


def _are_blank(cells: pa.Array) -> Bools:
    if cells.type == _DICTIONARY:
        blank = [not text.strip() for text in cells.dictionary.to_pylist()]
        return np.array(blank)[dictionary_codes(cells.indices)]
    if cells.type != pa.string():
        return is_missing(arrow_column(cells))
    from betahat.sources.csv.spellings import matches

    return matches(cells, r"^[ \t]*$")


def _block_bytes(data: bytes, width: int, is_plain: bool) -> int:
    """Choose how much Arrow parses at once. It cuts at any line end, and needs one in a block."""
    size = max(tuning.CSV_PARSED_BYTES, tuning.CSV_PARSED_COLUMN_BYTES * width)
    has_ends = all(data.find(b"\n", at, at + size) >= 0 for at in range(0, len(data), size))
    return size if is_plain and has_ends else len(data) + 1


def _parse(
    data: bytes,
    types: dict[str, pa.DataType],
    layout: FileLayout,
    missing: Collection[str],
    is_plain: bool,
) -> pa.Table | str:
    """Parse text. On failure, give the name of the column at fault, or "" if there is none."""
    width = len(layout.header)
    wanted = types | ({str(width): pa.null()} if layout.trailing_separator else {})
    if not data:
        return pa.table([pa.nulls(0, dtype) for dtype in types.values()], names=list(types))
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(
                column_names=list(map(str, range(width + layout.trailing_separator))),
                use_threads=False,
                block_size=_block_bytes(data, width, is_plain),
            ),
            # In a single column, an empty line is a missing value.
            csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=width > 1),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=wanted,
                include_columns=list(wanted),
                null_values=["", *missing],
                decimal_point=layout.decimal,
            ),
        )
    except pa.ArrowInvalid as error:
        found = re.match(r"In CSV column #(\d+)", str(error))
        return found[1] if found else ""
    table = table.select(list(types))
    if table.column(0).num_chunks < 2:
        return table
    joined = [c if c.type == pa.float64() else c.combine_chunks() for c in table.columns]
    return pa.table(joined, names=list(types))
