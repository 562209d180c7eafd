"""Whether a line at the top of a table is a row, judged by the rows below it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from betahat.sources.csv.missing import is_no_number

Rows = Sequence[Sequence[str]]

_MOST_SUBHEADERS = 4
_FEWEST_ROWS_BELOW = 2
_ROWS_PER_LEVEL = 4  # with fewer, a column is taken for free text
# A number, date or time, in any spelling that has no words.
_FIGURE = re.compile(r"\W*\d[\d\WTZeE]*|[-+]?(?i:inf|infinity)")
_CODE = re.compile(r"\d+[a-zA-Z]")  # as 4b is among 1, 2 and 3
_UNIT_SIGN = re.compile(r"[%‰°$€£¥]")


class _Fit(Enum):
    """How a cell compares with the column below it."""

    FITS = auto()  # a figure among figures, or a value that recurs
    WORD = auto()  # among figures
    ODD = auto()  # none of the column's few levels
    GAP = auto()  # the only one among figures
    TICK = auto()  # the one answer in a column of a survey, which also heads it
    FREE = auto()  # any text might stand there


def could_be_a_row(cells: Sequence[str], below: Rows) -> bool:
    """Whether a line has some cell that fits its column, and no word among figures."""
    if not below:
        return any(map(_FIGURE.fullmatch, cells))
    fitting = False
    for fit in _fits(cells, below):
        if fit is _Fit.WORD:
            return False
        fitting |= fit in (_Fit.FITS, _Fit.TICK)
    return fitting


def count_subheaders(rows: Rows, width: int, spaced: bool) -> int:
    """Count the first lines in which no cell fits its column: units, or more lines of headings."""

    def heads(row: Sequence[str], below: Rows) -> bool:
        # Between spaces, the cells that a short line lacks may as well be its first.
        gaps = [""] * (width - len(row))
        ways = [[*row, *gaps], [*gaps, *row]][: 1 + (spaced and bool(gaps))]
        return len(row) <= width and any(_is_subheader(way, below) for way in ways)

    # One cell is too little to go by.
    for count in range(min(_MOST_SUBHEADERS, len(rows)) if width > 1 else 0, 0, -1):
        below = [row for row in rows[count:] if len(row) == width]
        if len(below) >= _FEWEST_ROWS_BELOW and all(heads(row, below) for row in rows[:count]):
            return count
    return 0


def _is_subheader(cells: Sequence[str], below: Rows) -> bool:
    found: Counter[_Fit] = Counter()
    for fit in _fits(cells, below):
        if fit is _Fit.FITS:
            return False
        found[fit] += 1
    misfits = found[_Fit.WORD] + found[_Fit.ODD] + found[_Fit.GAP]
    if found[_Fit.WORD]:
        # One word beside free text, as in "Ann, absent", is more likely a row with a bad cell.
        return misfits > 1 or not found[_Fit.FREE]
    return found[_Fit.ODD] > 1 and misfits > 2


def _fits(cells: Sequence[str], below: Rows) -> Iterator[_Fit]:
    """Judge each cell, passing over those that are missing as others may be."""
    for cell, *column in zip(cells, *below, strict=True):
        if is_no_number(cell) and not _UNIT_SIGN.search(cell):
            if not cell and all(map(_FIGURE.fullmatch, column)):
                yield _Fit.GAP
        elif cell in column:
            is_tick = set(column) == {cell, ""} and not _FIGURE.fullmatch(cell)
            yield _Fit.TICK if is_tick else _Fit.FITS
        else:
            yield _fit_of_new(cell, [other for other in column if not is_no_number(other)])


def _fit_of_new(cell: str, filled: Sequence[str]) -> _Fit:
    n_figures = sum(map(bool, map(_FIGURE.fullmatch, filled)))
    if _FIGURE.fullmatch(cell):
        return _Fit.FITS if n_figures else _Fit.FREE
    if n_figures > 0.9 * len(filled):
        return _Fit.FREE if _CODE.fullmatch(cell) else _Fit.WORD
    return _Fit.ODD if 0 < _ROWS_PER_LEVEL * len(set(filled)) <= len(filled) else _Fit.FREE
