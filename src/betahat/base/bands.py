"""The order in which to show bands such as "<25", "25-29" and ">35"."""

import re
from collections.abc import Sequence

from betahat.base.levels import Label, order_labels

_BAND = re.compile(
    r"""\s*(?:(?P<below><=?|≤|under|below|less\ than|fewer\ than|up\ to)
           |(?P<above>>(?!=)|over|above|more\ than)|>=|≥|at\ least)?
    [\s(\[$€£¥]*(?P<number>[-−]?(?:inf\b|\d+(?:,\d{3}(?![\d\])]))*(?:\.\d+)?))
    (?:(?:\s*(?:-|–|to)\s*[\d.]+)?\s*(?P<unit>[km])\b)?""",
    re.IGNORECASE | re.VERBOSE,
)
_UNITS = {"": 1.0, "k": 1e3, "m": 1e6}


def in_reading_order(levels: Sequence[Label]) -> tuple[Label, ...]:
    """Sort bands by size, with other levels after them. An order that someone chose is kept.

    This is only for display: a fit's baseline is still the first level in the alphabet, as in R.
    """
    starts = {level: start for level in levels if (start := _start_of(level))}
    if 2 * len(starts) <= len(levels):
        return tuple(levels)
    bands = tuple(starts)
    if bands not in (order_labels(bands), tuple(sorted(bands, key=str))):
        return tuple(levels)
    return (*sorted(bands, key=starts.__getitem__), *(x for x in levels if x not in starts))


def _start_of(level: Label) -> tuple[float, int] | None:
    """Return a band's first number, and whether the band lies below, from or above it."""
    if not isinstance(level, str) or not (found := _BAND.match(level)):
        return None
    size = float(found["number"].replace(",", "").replace("−", "-"))
    return size * _UNITS[(found["unit"] or "").lower()], bool(found["above"]) - bool(found["below"])
