"""Noticing a row of totals that no label gives away."""

from collections.abc import Mapping

import numpy as np

from betahat.arrays import Array
from betahat.errors import DataError, listing
from betahat.sources.options import how_to_set

_FEWEST_ADDENDS = 5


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

    def refuse_if_last_row_is_one(self, file: str) -> None:
        """Refuse if the last row is the sum of the others, beyond what chance would explain."""
        lasts = {name: float(values[-1]) for name, values in self._last_run.items()}
        summed = [
            name
            for name, last in lasts.items()
            if abs(self._sums[name] - 2 * last) < 1e-9 * abs(last)
            and np.count_nonzero(self._first_run[name] > 0) > _FEWEST_ADDENDS
            and not (self._first_run[name] < 0).any()
        ]
        if len(summed) > 1 or any(lasts[name] % 1 for name in summed):
            raise DataError(
                f"The last row of {file} is the total of the others in {listing(summed)}. Leave "
                f"it out with {how_to_set('footer', 1)}, or keep it with a footer of 0."
            )
