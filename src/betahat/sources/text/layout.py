"""Where the table is in a text file: its separator, header and decimal mark."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from betahat.errors import DataError, counted
from betahat.sources.options import Options, how_to_set
from betahat.sources.text.lines import Chunk, Record, not_a_table, records
from betahat.sources.text.survey import MISSING, NO_NUMBER

_ABSENT = MISSING | NO_NUMBER
_SAMPLE_BYTES = 1 << 16
_SAMPLE_RECORDS = 200
MARGIN_RECORDS = 50  # the most that titles or remarks take up

NUMBER = re.compile(r"[-+(]?[$€£]?[\d.,]*\d(?:[eE][-+]?\d+)?\s?[%€)]?")
# Numbers in which a mark cannot be grouping thousands.
_DECIMALS = {
    mark: re.compile(
        rf"[^\w.,]*(?:0?[{mark}]\d+|\d{{4,}}[{mark}]\d+|[\d{other}]+[{mark}](?:\d\d?|\d{{4,}})"
        rf"|\d+(?:[{other}]\d{{3}})+[{mark}]\d+|\d+(?:[{other}]\d{{3}}){{2}})[^\w.,]*"
    )
    for mark, other in (".,", ",.")
}
_OTHER_FORMAT = re.compile(rb'[^\n]*\0|\s*(?:[\[{]\s*["{\[]|<[?!]|<html|%PDF)')
_UNNAMED = re.compile(r"|Unnamed: \d+|\.\.\.\d+")


@dataclass(frozen=True, eq=False)
class Layout:
    """What the top of a file says about the rest."""

    separator: str
    header: Sequence[str]  # as written
    first_line: int  # of the rows
    spare: bool  # rows end with a separator that the header lacks
    sample: Sequence[Sequence[str]]  # the first rows
    decimal: str
    decimal_is_sure: bool
    notes: Sequence[str]
    from_sheet: bool = False  # its true numbers were written with a point, whatever its text has

    @property
    def names(self) -> list[str]:
        """The columns' names, with one made up for each that has none."""
        names = [unicodedata.normalize("NFC", name) for name in self.header]
        return [name or f"column{place}" for place, name in enumerate(names, 1)]

    @property
    def unnamed(self) -> list[int]:
        """The places of row labels and of empty columns, which their author did not name."""
        return [
            place
            for place, name in enumerate(self.header)
            if _UNNAMED.fullmatch(name)
            and (name or not place or not any(row[place] for row in self.sample))
        ]


def find_layout(start: bytes, options: Options, name: str) -> Layout:
    """Work out the layout from the first block of text."""
    declared = re.match(rb'"?sep=([ -~\t])"?\r?\n', start)
    above = options.header - 1 if options.header else int(bool(declared))
    start = start.split(b"\n", above)[-1] if start.count(b"\n") >= above else b""
    # Wide tables need more bytes to show a few rows.
    size = max(_SAMPLE_BYTES, 20 * start.find(b"\n"))
    top = Chunk(start[: start.find(b"\n", size) + 1 or None], above + 1)
    if _OTHER_FORMAT.match(top.data):
        raise not_a_table(name)
    separator = options.separator or (declared[1].decode() if declared else _separator(top))
    found = list(islice(records(top, separator), _SAMPLE_RECORDS))
    if not any(any(record.cells) for record in found):
        where = f" from line {options.header} on" if options.header else ""
        raise DataError(f"{name} is empty{where}: it has no header and no rows.")
    place = 0 if options.header else _header_place(found)
    header, below = found[place], found[place + 1 :]
    rows = [record.cells for record in below if any(record.cells)]
    if not options.header and _is_data(header.cells):
        raise DataError(
            f"Line {header.line} of {name} holds numbers where the columns' names should be. Add "
            f"a line of names, or point to it with {how_to_set('header', header.line)}."
        )
    titles = [record for record in found[:place] if any(record.cells)]
    notes = [skipped_note(titles, "above the header")] if titles else []
    # Only quotes tell a row's name from a number that a decimal comma has cut in two.
    may_name_rows = separator != "," or top.data.count(b'\n"') >= len(rows)
    names, spare = _fit_header(header.cells, rows, may_name_rows)
    if len(names) > len(header.cells):
        notes.append("The header is one name short, so the first column is taken as row names.")
    first_line = below[0].line if below else header.line + 1 + "".join(names).count("\n")
    rows = [row for row in rows if len(row) == len(names) + spare]
    decimal, sure = (options.decimal, True) if options.decimal else _decimal(rows, separator)
    return Layout(separator, names, first_line, spare, rows, decimal, sure, notes)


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
        rows = [r.cells for r in islice(records(top, separator), _SAMPLE_RECORDS) if r.cells]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            continue
        heads, most = len(rows[0]) > 1, 2 * widths.total() > len(rows)
        # Spaces also occur inside the cells of a single column.
        if (heads and most and any(map(has_number, rows))) if separator == " " else heads or most:
            agreeing[separator] = max(widths.values())
    return max(agreeing, key=agreeing.__getitem__, default=",")


def has_number(cells: Sequence[str]) -> bool:
    """Whether any cell looks like a number."""
    return any(map(NUMBER.fullmatch, cells))


def _is_data(cells: Sequence[str]) -> bool:
    return all(map(NUMBER.fullmatch, cells)) and not all(map(str.isdigit, cells))


def _header_place(found: Sequence[Record]) -> int:
    """Choose the first line that is no title, unless a later one is clearly the header."""
    rows = [record.cells for record in found]
    width = Counter(len(row) for row in reversed(rows) if any(row)).most_common(1)[0][0]
    # The first cell always counts, as a column of row numbers has no name.
    filled = [any(row) + sum(map(bool, row[1:width])) for row in rows]
    full = max(filled)
    wide = [place for place, count in enumerate(filled) if 2 * count > full]
    first = next((p for p in wide if not _is_comment(rows[p], rows[p + 1 : p + 2], width)), wide[0])
    if full == 1:
        return first

    def heads_numbers(place: int) -> bool:
        below = (cell for row in rows[place + 1 : place + 4] for cell in row)
        return has_number(list(below)) and rows[place] != rows[first]

    def may_be_header(place: int) -> bool:
        """Whether the line cannot be a row, which taking it for the header would lose."""
        cells = rows[place]
        if has_number(cells) or not _ABSENT.isdisjoint(cells):
            return False
        recurs = any(
            a == b != "" for row in rows[place + 1 :] for a, b in zip(cells, row, strict=False)
        )
        return not recurs and (heads_numbers(place) or len(rows[first]) < len(cells))

    def merit(place: int) -> tuple[int, bool]:
        set_apart = place > 0 and not filled[place - 1]
        return filled[place], set_apart and heads_numbers(place) and all(rows[place][1:width])

    # Titles are narrower than the table, so three full lines in a row are already part of it.
    last = next(
        (p for p in range(first, len(rows) - 2) if min(filled[p : p + 3]) == full), len(rows)
    )
    later = range(first + 1, min(last + 1, len(rows), first + MARGIN_RECORDS))
    return max([first, *filter(may_be_header, later)], key=merit)


def _is_comment(cells: Sequence[str], following: Sequence[Sequence[str]], width: int) -> bool:
    """Tell a comment from a header that starts with a name such as "# of rooms"."""
    return cells[0].startswith("#") and len(cells) != width and not any(map(has_number, following))


def _fit_header(
    names: list[str], rows: list[list[str]], may_name_rows: bool
) -> tuple[list[str], bool]:
    """Allow for a header that is one cell longer or shorter than all its rows."""
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(names)
    if width == len(names) - 1 and not names[-1]:
        return names[:-1], False
    if width == len(names) - 1 and names[0] == "#":  # as NumPy's savetxt writes it
        return names[1:], False
    if width == len(names) + 1:
        if not any(row[-1] for row in rows if len(row) == width):
            return names, True
        # R's write.table leaves out the cell above row names.
        if may_name_rows and len({row[0] for row in rows}) == len(rows):
            return ["", *names], False
    return names, False


def _decimal(rows: Sequence[Sequence[str]], separator: str) -> tuple[str, bool]:
    """Return the decimal mark, and whether the numbers show it or only custom suggests it."""
    cells = [cell for row in rows[: max(2000 // len(rows[0]), 5)] for cell in row] if rows else []
    cells = [cell for cell in cells if not re.match(r"0\d", cell)]  # such as a day and month
    shown = [mark for mark, form in _DECIMALS.items() if any(map(form.fullmatch, cells))]
    if len(shown) == 1:
        # Beside semicolons, a point may be that of a version or a date in a column not used.
        return shown[0], shown != ["."] or separator != ";"
    if not shown and any(re.match(r"-?[$£]\d", cell) for cell in cells):
        return ".", True
    return "," if separator == ";" else ".", False
