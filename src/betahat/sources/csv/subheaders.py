"""Whether a line is a row, or units or more headings, by how it fits the rows below it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from betahat.sources.csv.missing import is_no_number

CellRows = Sequence[Sequence[str]]
_MOST_SUBHEADERS = 4
_FEWEST_ROWS_BELOW = 2
_ROWS_PER_LEVEL = 4  # with fewer, a column is taken for free text
# A number, date or time, in any spelling that has no words.
_NUMERIC = re.compile(r"\W*\d[\d\WTZeE]*|[-+]?(?i:inf|infinity)")
_CODE = re.compile(r"\d+[a-zA-Z]")  # as 4b is among 1, 2 and 3
_UNIT_SIGN = re.compile(r"[%‰°$€£¥]")


class _Match(Enum):
    """How a cell compares with the column below it."""

    TYPICAL = auto()  # a number among numbers, or a value that recurs
    WORD = auto()  # a word among numbers
    NEW_LEVEL = auto()  # none of the column's few levels
    BLANK = auto()  # the only blank among numbers
    CHECKBOX = auto()  # a questionnaire's checkbox, whose one value also heads its column
    FREE_TEXT = auto()  # any text might stand there


def could_be_a_row(cells: Sequence[str], below: CellRows) -> bool:
    """Whether a line has a cell that fits its column, and no word among numbers."""
    if not below:
        return any(map(_NUMERIC.fullmatch, cells))
    fitting = False
    for match in _matches(cells, below):
        if match is _Match.WORD:
            return False
        fitting |= match in (_Match.TYPICAL, _Match.CHECKBOX)
    return fitting


def count_subheaders(rows: CellRows, width: int, spaced: bool) -> int:
    """Count the first lines in which no cell fits its column: units, or more lines of headings."""

    def heads(row: Sequence[str], below: CellRows) -> bool:
        # With spaces as separators, a short line may lack its first cells or its last.
        gaps = [""] * (width - len(row))
        alignments = [[*row, *gaps], [*gaps, *row]][: 1 + (spaced and bool(gaps))]
        return len(row) <= width and any(_is_subheader(cells, below) for cells in alignments)

    # One cell is too little to go by.
    for count in range(min(_MOST_SUBHEADERS, len(rows)) if width > 1 else 0, 0, -1):
        below = [row for row in rows[count:] if len(row) == width]
        if len(below) >= _FEWEST_ROWS_BELOW and all(heads(row, below) for row in rows[:count]):
            return count
    return 0


def _is_subheader(cells: Sequence[str], below: CellRows) -> bool:
    found: Counter[_Match] = Counter()
    for match in _matches(cells, below):
        if match is _Match.TYPICAL:
            return False
        found[match] += 1
    mismatches = found[_Match.WORD] + found[_Match.NEW_LEVEL] + found[_Match.BLANK]
    if found[_Match.WORD]:
        # One word beside free text, as in "Ann, absent", is more likely a row with a bad cell.
        return mismatches > 1 or not found[_Match.FREE_TEXT]
    return found[_Match.NEW_LEVEL] > 1 and mismatches > 2


def _matches(cells: Sequence[str], below: CellRows) -> Iterator[_Match]:
    """Compare each cell with its column, skipping cells that are ordinary missing values."""
    for cell, *column in zip(cells, *below, strict=True):
        if is_no_number(cell) and not _UNIT_SIGN.search(cell):
            if not cell and all(map(_NUMERIC.fullmatch, column)):
                yield _Match.BLANK
        elif cell in column:
            is_tick = set(column) == {cell, ""} and not _NUMERIC.fullmatch(cell)
            yield _Match.CHECKBOX if is_tick else _Match.TYPICAL
        else:
            yield _match_of_new(cell, [other for other in column if not is_no_number(other)])


def _match_of_new(cell: str, filled: Sequence[str]) -> _Match:
    n_numeric = sum(map(bool, map(_NUMERIC.fullmatch, filled)))
    if _NUMERIC.fullmatch(cell):
        return _Match.TYPICAL if n_numeric else _Match.FREE_TEXT
    if n_numeric > 0.9 * len(filled):
        return _Match.FREE_TEXT if _CODE.fullmatch(cell) else _Match.WORD
    has_few_levels = 0 < _ROWS_PER_LEVEL * len(set(filled)) <= len(filled)
    return _Match.NEW_LEVEL if has_few_levels else _Match.FREE_TEXT
