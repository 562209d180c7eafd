"""Noticing rows of totals by their sums."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError, listing
from betahat.sources.csv.footer import size_of
from betahat.sources.csv.layout import NUMBER, Layout
from betahat.sources.files.options import how_to_set

_FEWEST_ADDENDS = 5
_SUBTOTAL = re.compile(r"(?i)(?:.* )?(?:sub-?)?total\b.*|.*(?:summe|ergebnis):?")


class Totals:
    """The running sums of numeric columns."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._last_run: Mapping[str, Array] = {}
        self._first_run: Mapping[str, Array] = {}

    def add(self, columns: Mapping[str, Array]) -> None:
        """Take in the next rows."""
        with np.errstate(all="ignore"):
            for name, values in columns.items():
                total = values.sum(dtype=float)
                total = np.nansum(values) if np.isnan(total) else total
                self._sums[name] = self._sums.get(name, 0.0) + float(total)
        self._first_run, self._last_run = self._first_run or columns, columns

    def refuse_if_at_an_end(self, first_file: str, last_file: str) -> None:
        """Refuse if the first or last row is the sum of the others."""
        if summed := self._totalled_by(self._last_run, -1):
            raise DataError(
                f"The last row of {last_file} is the total of the others in {listing(summed)}. "
                f"Leave it out with {how_to_set('footer', 1)}, or keep it with a footer of 0."
            )
        if summed := self._totalled_by(self._first_run, 0):
            raise DataError(
                f"The first row of {first_file} is the total of the others in {listing(summed)}. "
                f"Delete it, or keep it with {how_to_set('footer', 0)}."
            )

    def _totalled_by(self, run: Mapping[str, Array], row: int) -> list[str]:
        """List the columns in which a row is the sum of the rest, unless chance explains that."""
        own = {name: float(values[row]) for name, values in run.items()}
        summed = [
            name
            for name, value in own.items()
            if abs(self._sums[name] - 2 * value) < 1e-9 * abs(value)
            and np.count_nonzero(self._first_run[name] > 0) > _FEWEST_ADDENDS
            and not (self._first_run[name] < 0).any()
        ]
        return summed if len(summed) > 1 or any(own[name] % 1 for name in summed) else []


def refuse_subtotals(layout: Layout, file: str) -> None:
    """Refuse rows near the top that are labelled as totals, and sum the groups above them."""
    rows = layout.sample
    ends = [place for place, row in enumerate(rows[:-1]) if any(map(_SUBTOTAL.fullmatch, row))]
    sums = [
        _count_sums(rows[end], rows[before + 1 : end], layout.decimal)
        for before, end in pairwise([-1, *ends])
    ]
    # Where "total" is a level, a row may still be a sum by chance.
    if sum(sums) > 1 and sums[0] and 3 * np.count_nonzero(sums) > 2 * len(sums):
        shown = ", ".join(filter(None, rows[ends[0]]))[:60]
        raise DataError(
            f"{file} has subtotals among its rows, such as {shown!r}. Delete them, or keep them "
            f"as rows with {how_to_set('footer', 0)}."
        )


def _count_sums(row: Sequence[str], group: Sequence[Sequence[str]], decimal: str) -> int:
    """Count a row's numbers if each is the sum of two or more in the group; otherwise give 0."""
    columns = [cells for cells in zip(row, *group, strict=True) if NUMBER.fullmatch(cells[0])]
    for cells in columns:
        total, *parts = (size_of(cell, decimal) for cell in cells if NUMBER.fullmatch(cell))
        if len(parts) < 2 or abs(sum(parts) - total) > 1e-9 * total:
            return 0
    return len(columns)
