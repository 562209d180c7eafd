"""Whether a line at the top of a table is a row, judged by the rows below it."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from betahat.sources.text.survey import is_no_number

Rows = Sequence[Sequence[str]]

_MOST_SUBHEADERS = 4
_FEWEST_ROWS_BELOW = 2
_ROWS_PER_LEVEL = 4  # with fewer, a column is taken for free text
# A number, date or time, in any spelling that has no words.
_FIGURE = re.compile(r"\W*\d[\d\WTZeE]*|[-+]?(?i:inf|infinity)")


class _Fit(Enum):
    """How a cell compares with the column below it."""

    FITS = auto()  # a figure among figures, or a value that recurs
    WORD = auto()  # among figures
    ODD = auto()  # none of the column's few levels, or the only gap in its figures
    FREE = auto()  # any text might stand there


def could_be_a_row(cells: Sequence[str], below: Rows) -> bool:
    """Whether a line has some cell that fits its column, and no word among figures."""
    if not below:
        return any(map(_FIGURE.fullmatch, cells))
    fitting = False
    for fit in _fits(cells, below, range(len(cells))):
        if fit is _Fit.WORD:
            return False
        fitting |= fit is _Fit.FITS
    return fitting


def count_subheaders(names: Sequence[str], rows: Rows) -> int:
    """Count the first rows in which no cell fits its column: units, or more lines of headings."""
    # Under an empty heading, a second line may name the column by the one answer that it holds.
    named = [place for place, name in enumerate(names) if name]
    for count in range(min(_MOST_SUBHEADERS, len(rows) - _FEWEST_ROWS_BELOW), 0, -1):
        if all(_is_subheader(row, rows[count:], named) for row in rows[:count]):
            return count
    return 0


def _is_subheader(cells: Sequence[str], below: Rows, places: Sequence[int]) -> bool:
    found = []
    for fit in _fits(cells, below, places):
        if fit is _Fit.FITS:
            return False
        found.append(fit)
    words, odd = found.count(_Fit.WORD), found.count(_Fit.ODD)
    # One word beside free text, as in "Ann, absent", is more likely a row with a bad cell.
    return words + odd > 1 or _Fit.FREE not in found if words else odd > 2


def _fits(cells: Sequence[str], below: Rows, places: Sequence[int]) -> Iterator[_Fit]:
    """Judge the cells at `places`, passing over those that are missing as others may be."""
    for place in places:
        cell, column = cells[place], [row[place] for row in below]
        if is_no_number(cell):
            if not cell and all(map(_FIGURE.fullmatch, column)):
                yield _Fit.ODD
        elif cell in column:
            yield _Fit.FITS
        else:
            yield _fit_of_new(cell, [other for other in column if not is_no_number(other)])


def _fit_of_new(cell: str, filled: Sequence[str]) -> _Fit:
    n_figures = sum(map(bool, map(_FIGURE.fullmatch, filled)))
    if _FIGURE.fullmatch(cell):
        return _Fit.FITS if n_figures else _Fit.FREE
    if n_figures > 0.9 * len(filled):
        return _Fit.WORD
    return _Fit.ODD if 0 < _ROWS_PER_LEVEL * len(set(filled)) <= len(filled) else _Fit.FREE
