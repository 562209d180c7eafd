"""Where the table is in a text file: its separator, header and decimal mark."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from betahat.base.errors import DataError, counted
from betahat.sources.csv.lines import MARGIN_RECORDS, Chunk, Record, records, require_few_columns
from betahat.sources.csv.missing import MISSING, NO_NUMBER
from betahat.sources.csv.subheaders import (
    CellRows,
    could_be_a_row,
    count_subheaders,
)
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.files.paths import not_a_table

_ABSENT = MISSING | NO_NUMBER
_SAMPLE_BYTES = 1 << 16
_SAMPLE_RECORDS = 200

NUMBER = re.compile(r"[-+(]?[$€£]?[\d.,]*\d(?:[eE][-+]?\d+)?\s?[%€)]?")
# For each decimal mark, the numbers that prove it, as it cannot be grouping thousands in them.
_DECIMALS = {
    mark: re.compile(
        rf"[^\w.,]*(?:0?[{mark}]\d+|\d{{4,}}[{mark}]\d+|[\d{other}]+[{mark}](?:\d\d?|\d{{4,}})"
        rf"|\d+(?:[{other}]\d{{3}})+[{mark}]\d+|\d+(?:[{other}]\d{{3}}){{2}})[^\w.,]*"
    )
    for mark, other in (".,", ",.")
}
_OTHER_FORMAT = re.compile(rb'[^\n]*\0|\s*(?:[\[{]\s*["{\[]|<[?!]|<html|%PDF)')
_SPACED = re.compile(r"\D?\d{1,3}(?:\s\d{3})+(?:[.,]\d+)?\D?")  # one number, as 1 234,5
_COMMENTS = re.compile(rb"(?:[ \t]*(?:(?:[#%!*]|//)[^\n]*)?\r?\n)*")
_COMMENT_MARKS = ("#", "##", "%", "!", "*", "//")
_UNNAMED = re.compile(r"|Unnamed: \d+|\.\.\.\d+")


@dataclass(frozen=True, eq=False)
class FileLayout:
    """The layout of a text file, as inferred from its first lines."""

    separator: str
    header: Sequence[str]  # as written
    first_line: int  # of the data, below the header
    skip: int  # lines between the header and the rows
    trailing_separator: bool  # rows end with a separator that the header lacks
    sample: CellRows  # the first rows
    decimal: str
    decimal_is_sure: bool
    notes: Sequence[str]
    doubt: str  # a note, if the line taken for the header could be a row
    commented: bool  # the header is a line that could be a comment
    from_sheet: bool = False  # numeric cells were written with a point, unlike some text cells

    @property
    def names(self) -> list[str]:
        """The columns' names, with one made up for each that has none."""
        names = [unicodedata.normalize("NFC", name) for name in self.header]
        return [name or f"column{index}" for index, name in enumerate(names, 1)]

    @property
    def widths(self) -> range:
        """How many cells a row may have. An empty last one with no name may be left out."""
        width = len(self.header) + self.trailing_separator
        optional = self.trailing_separator or (width > 2 and width - 1 in self.unnamed)
        return range(width - optional, width + 1)

    @cached_property
    def usual_numbers(self) -> int:
        """The median count of numbers in a row."""
        return sorted(map(count_numbers, self.sample or [[]]))[len(self.sample) // 2]

    @cached_property
    def unnamed(self) -> list[int]:
        """The indices of unnamed columns that hold row names, or nothing."""
        return [
            index
            for index, name in enumerate(self.header)
            if _UNNAMED.fullmatch(name)
            and (name or not index or not any(row[index] for row in self.sample))
        ]


def find_layout(start: bytes, options: Options, name: str) -> FileLayout:
    """Work out the layout from the first block of text."""
    declared = re.match(rb'"?sep=([ -~\t])"?\r?\n', start)
    above = options.header - 1 if options.header else int(bool(declared))
    start = b"".join(start.split(b"\n", above)[above:])
    leading = None if options.header else _COMMENTS.match(start, 0, _SAMPLE_BYTES)
    comment_bytes = leading.end() if leading else 0
    # Wide tables need more bytes to show a few rows.
    line_bytes = start.find(b"\n", comment_bytes) - comment_bytes
    size = comment_bytes + max(_SAMPLE_BYTES, 20 * line_bytes)
    top = Chunk(start[: start.find(b"\n", size) + 1 or None], above + 1)
    if _OTHER_FORMAT.match(top.data):
        raise not_a_table(name)
    require_few_columns(top.data, name)
    has_body = bool(top.data[comment_bytes:].strip())
    commented = top.data[:comment_bytes].splitlines(keepends=True) if has_body else []
    body = Chunk(top.data[sum(map(len, commented)) :], top.line + len(commented))
    separator = options.separator or (declared[1].decode() if declared else _separator(body))
    found = _sample(body, separator)
    # One at a time, as a comment may have a lone quote.
    comments = [
        r for k, x in enumerate(commented, top.line) for r in records(Chunk(x, k), separator)
    ]
    n_comments = _count_comments(comments, found, options.header != 0)
    comments, found = comments[:n_comments], comments[n_comments:] + found
    if not any(any(record.cells) for record in found):
        where = f" from line {options.header} on" if options.header else ""
        raise DataError(f"{name} is empty{where}: it has no header and no rows.")
    notes: list[str]
    if options.header == 0:
        index = _find_first_row(found)
        titles, below = found[:index], found[index:]
        names, trailing_separator, notes = _numbered_names(below), False, []
        first_line, doubt = below[0].line, ""
    else:
        index = 0 if options.header else _find_header(found)
        titles, header, below = found[:index], found[index], found[index + 1 :]
        names, trailing_separator, notes = _written_names(header, below, top, separator)
        first_line = below[0].line if below else header.line + 1 + "".join(names).count("\n")
        doubt = "" if options.header else _header_doubt(header, below, name)
    if titles := [record for record in comments + titles if any(record.cells)]:
        notes.insert(0, skipped_note(titles, "above the header"))
    filled = [record for record in below if any(record.cells)]
    width, skip = len(names) + trailing_separator, options.skip or 0
    count = count_subheaders([r.cells for r in filled], width, separator == " ")
    if options.skip is None and count:
        skip = below[below.index(filled[count - 1]) + 1].line - first_line
    first_line += skip
    if skipped := [r for r in filled if r.line < first_line]:
        notes.append(skipped_note(skipped, "above the first row"))
    sample = [r.cells for r in filled if r.line >= first_line and len(r.cells) == width]
    decimal, sure = (options.decimal, True) if options.decimal else _decimal(sample, separator)
    guesses = decimal, sure, notes, doubt, options.header is None and n_comments < len(commented)
    return FileLayout(separator, names, first_line, skip, trailing_separator, sample, *guesses)


def _sample(text: Chunk, separator: str) -> list[Record]:
    return list(islice(records(text, separator), _SAMPLE_RECORDS))


def _count_comments(commented: Sequence[Record], below: Sequence[Record], named: bool) -> int:
    """Count the leading comment lines, but not one that is the header, or a row such as #N/A,3."""
    count, rows = len(commented), [record.cells for record in below if any(record.cells)]
    width = _usual_width(rows) if rows else 0
    is_words = rows and not count_numbers(rows[0]) and _ABSENT.union([""]).isdisjoint(rows[0][1:])
    if is_words and any(map(count_numbers, rows)):
        return count  # the names are below them
    for index, cells in reversed([*enumerate(record.cells for record in commented)]):
        is_bare = bool(cells) and cells[0] in _COMMENT_MARKS  # as NumPy's savetxt writes it
        if len(cells) > is_bare:
            is_row = not is_bare and " " not in cells[0] and count_numbers(cells)
            if len(cells) not in (width, width + is_bare) or not (named or is_row):
                break
            count = index
            if is_bare or " " in cells[0]:
                break
    return count


def _usual_width(rows: CellRows) -> int:
    return Counter(len(row) for row in reversed(rows) if any(row)).most_common(1)[0][0]


def _find_first_row(found: Sequence[Record]) -> int:
    """Find the first row of a file with no header, skipping titles and comments."""
    rows = [record.cells for record in found]
    width = _usual_width(rows)
    fits = (len(row) == width or (count_numbers(row[:1]) and len(row) > 1) for row in rows)
    return next(index for index, match in enumerate(fits) if match and any(rows[index]))


def _numbered_names(below: Sequence[Record]) -> list[str]:
    """Name columns by their indices. Empty ones get no name, so that `.` leaves them out."""
    width = _usual_width([record.cells for record in below])
    columns = zip(*(record.cells for record in below if len(record.cells) == width), strict=True)
    return [f"column{index}" if any(cells) else "" for index, cells in enumerate(columns, 1)]


def _written_names(
    header: Record, below: Sequence[Record], top: Chunk, separator: str
) -> tuple[list[str], bool, list[str]]:
    """Return the names, whether rows end with an extra separator, and any note."""
    names, rows = header.cells, [record.cells for record in below if any(record.cells)]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(names)
    if width == len(names) - 1 and not names[-1]:
        return names[:-1], any(len(row) == len(names) and not row[-1] for row in rows), []
    if width == len(names) - 1 and names[0] in _COMMENT_MARKS:
        return names[1:], False, []
    if width == len(names) + 1:
        if not any(row[-1] for row in rows if len(row) == width):
            return names, True, []
        # R's write.table leaves out the cell above row names. Only quotes tell a row's name from a
        # number that a decimal comma has cut in two.
        may_name_rows = separator != "," or top.data.count(b'\n"') >= len(rows)
        if may_name_rows and len({row[0] for row in rows}) == len(rows):
            note = "The header is one name short, so the first column is taken as row names."
            return ["", *names], False, [note]
    return names, False, []


def _header_doubt(header: Record, below: Sequence[Record], name: str) -> str:
    rows = [r.cells for r in below if any(r.cells) and len(r.cells) == len(header.cells)]
    if not could_be_a_row(header.cells, rows):
        return ""
    return (
        f"Line {header.line} of {name} looks like a row, but is read as the names. If there is no "
        f"header, call the columns column1, column2 and so on, or use {how_to_set('header', 0)}."
    )


def skipped_note(lines: Sequence[Record], where: str) -> str:
    """Report lines that are not part of the table."""
    first = ", ".join(filter(None, lines[0].cells))[:60]
    return f"Skipped {counted(len(lines), 'line')} {where}, starting with {first!r}."


def _separator(top: Chunk) -> str:
    """Choose the separator that cuts the most lines into the same number of cells."""
    agreeing: dict[str, int] = {}
    for separator in "\t;|, ":
        if separator.encode() not in top.data or (separator == " " and agreeing):
            continue
        rows = [r.cells for r in _sample(top, separator) if r.cells]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            continue
        heads, most = len(rows[0]) > 1, 2 * widths.total() > len(rows)
        # Spaces also occur inside the cells of a single column.
        if heads and most and any(map(count_numbers, rows)) if separator == " " else heads or most:
            agreeing[separator] = max(widths.values())
    best = max(agreeing, key=agreeing.__getitem__, default=",")
    return " " if best == "\t" and _tabs_only_align(top) else best


def _tabs_only_align(top: Chunk) -> bool:
    """Whether runs of spaces and tabs give rows of one width, and tabs alone make a worse table."""
    tabbed, spaced = ([r.cells for r in _sample(top, mark) if any(r.cells)] for mark in "\t ")
    # Lines with no tab are titles, except a header just above the first row.
    first = next((index for index, row in enumerate(tabbed) if len(row) > 1), 0)
    if first and count_numbers(tabbed[first]):
        first -= 1
    tabbed, spaced = tabbed[first:], spaced[first:]
    if len(set(map(len, spaced))) != 1 or not any(map(count_numbers, spaced)):
        return False
    cells = (cell for row in tabbed[:20] for cell in row)
    return len(set(map(len, tabbed))) > 1 or any(map(_holds_several_numbers, cells))


def _holds_several_numbers(cell: str) -> bool:
    words = cell.split()
    return len(words) > 1 and all(map(NUMBER.fullmatch, words)) and not _SPACED.fullmatch(cell)


def count_numbers(cells: Sequence[str]) -> int:
    """Count the cells that look like numbers."""
    return sum(map(bool, map(NUMBER.fullmatch, cells)))


def _find_header(found: Sequence[Record]) -> int:
    """Find the header: the first line that is not a title, unless a later one clearly suits."""
    rows = [record.cells for record in found]
    width = _usual_width(rows)
    # The first cell always counts, as a column of row numbers has no name.
    filled = [any(row) + sum(map(bool, row[1:width])) for row in rows]
    full = max(filled)
    first = next(index for index, count in enumerate(filled) if 2 * count > full)
    if full == 1:
        return first

    def is_above_numbers(index: int) -> bool:
        return any(map(count_numbers, rows[index + 1 : index + 4])) and rows[index] != rows[first]

    def may_be_header(index: int) -> bool:
        """Whether the line cannot be a row, which taking it for the header would lose."""
        cells = rows[index]
        if count_numbers(cells) or not _ABSENT.isdisjoint(cells):
            return False
        recurs = any(
            a == b != "" for row in rows[index + 1 :] for a, b in zip(cells, row, strict=False)
        )
        return not recurs and (is_above_numbers(index) or len(rows[first]) < len(cells))

    def score(index: int) -> tuple[int, bool]:
        set_apart = index > 0 and not filled[index - 1]
        return filled[index], set_apart and is_above_numbers(index) and all(rows[index][1:width])

    # Titles are narrower than the table, so three full lines in a row are already part of it.
    last = next(
        (p for p in range(first, len(rows) - 2) if min(filled[p : p + 3]) == full), len(rows)
    )
    later = range(first + 1, min(last + 1, len(rows), first + MARGIN_RECORDS))
    best = max([first, *filter(may_be_header, later)], key=score)
    return best - 1 if best and _continues_header(rows[best], rows[best - 1]) else best


def _continues_header(cells: Sequence[str], above: Sequence[str]) -> bool:
    """Whether a line only adds to the header above it, as in a survey's export."""
    if cells[0] or len(cells) != len(above) or sum(map(bool, above)) < 2:
        return False
    # Its blanks or repeats show that it cannot name the columns by itself.
    return len(set(cells)) < len(cells) and all(a or b for a, b in zip(cells, above, strict=True))


def _decimal(rows: CellRows, separator: str) -> tuple[str, bool]:
    """Return the decimal mark, and whether the numbers prove it or it is only a guess."""
    cells = [cell for row in rows[: max(2000 // len(rows[0]), 5)] for cell in row] if rows else []
    cells = [cell for cell in cells if not re.match(r"0\d", cell)]  # such as a day and month
    shown = [mark for mark, form in _DECIMALS.items() if any(map(form.fullmatch, cells))]
    if len(shown) == 1:
        # In a file with semicolons, a point may come from a version or a date in an unused column.
        return shown[0], shown != ["."] or separator != ";"
    if not shown and any(re.match(r"-?[$£]\d", cell) for cell in cells):
        return ".", True
    return "," if separator == ";" else ".", False
