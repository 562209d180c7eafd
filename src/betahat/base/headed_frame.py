"""A result that is a Polars frame. Import this module late, as it loads Polars."""

from dataclasses import replace
from typing import Any

import polars as pl

from betahat.base.display import Grid, Summary


class HeadedFrame(pl.DataFrame):
    """A Polars frame that prints every row, under a heading that says what they are.

    A frame derived from it has no heading, which might no longer be true, and prints as any other.
    """

    _heading: Summary | None = None
    _is_numbered = False  # whether the heading refers to the rows by number

    def _summary(self) -> Summary | None:
        if self._heading is None:
            return None
        numbers = {"": range(1, self.height + 1)} if self._is_numbered else {}
        grid = Grid(numbers | self.to_dict(as_series=False), most_rows=self.height)
        return replace(self._heading, grids=[grid])

    def __str__(self) -> str:
        return str(self._summary() or super().__str__())

    def _repr_html_(self, **options: Any) -> str:
        summary = self._summary()
        return summary._repr_html_() if summary else super()._repr_html_(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        return headed, (pl.DataFrame(self), self._heading, self._is_numbered)


def headed(rows: pl.DataFrame, heading: Summary | None, is_numbered: bool = False) -> HeadedFrame:
    """Put a heading over a frame."""
    shown = HeadedFrame(rows)
    shown._heading, shown._is_numbered = heading, is_numbered
    return shown
