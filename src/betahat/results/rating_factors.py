"""What a term varies with, as a person would look it up: a factor's level, or a column's value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.bands import in_reading_order
from betahat.base.errors import BetahatError, DataError
from betahat.base.levels import date_text, label_text
from betahat.design import Encoding
from betahat.design.layout import Placed
from betahat.design.profile import Profile, Tally
from betahat.design.variables import Variable
from betahat.formula import columns_of
from betahat.results.summaries import marks_gaps_in
from betahat.sources import Batch

_PLAIN_POINTS = 5  # along a column of which only the range is known
_NEARLY_HALF = 0.45  # rounding a median can move a few rows above it


@dataclass(frozen=True, eq=False)
class RatingFactor:
    """A factor of the formula or a numeric column, with the points at which to show it."""

    name: str
    variable: Variable | None  # None for a column of numbers
    points: Array  # level codes, or values
    labels: Sequence[str]
    baseline: int  # the place of the first level, or of the median
    rows: Floats  # behind each point; NaN where not known
    exposures: Floats

    @property
    def columns(self) -> Sequence[str]:
        """The columns of the data that it comes from."""
        return list(dict.fromkeys(columns_of(self.variable.expr))) if self.variable else [self.name]


def rating_factors(
    design: Encoding,
    profile: Profile | None,
    terms: Sequence[Placed],
    verb: str,
    at: Mapping[str, Floats] | None = None,
) -> dict[Placed, tuple[RatingFactor, ...]]:
    """Find what each term varies with. Terms share their factors, and list them in one order."""
    known: dict[Variable | str, RatingFactor] = {}
    factors, numbers = (profile.factors, profile.numbers) if profile else ({}, {})
    found = {}
    for item in terms:
        keys: list[Variable | str] = []
        for variable in item.variables:
            keys += [variable] if variable.levels else _numbers_of(design, variable, verb)
        for key in keys:
            if key in known:
                continue
            if isinstance(key, Variable):
                known[key] = _of_levels(key, factors.get(key.expr.text))
            else:
                known[key] = _of_column(design, key, numbers.get(key), (at or {}).get(key))
        found[item] = keys
    places = {key: place for place, key in enumerate(known)}
    return {
        item: tuple(known[key] for key in sorted(set(keys), key=places.__getitem__))
        for item, keys in found.items()
    }


def values_at(
    design: Encoding, item: Placed, codes: Mapping[Variable, Array], batch: Batch
) -> dict[int, Array]:
    """Compute a term's variables in made-up rows, from its factors' codes and numeric columns."""
    values = {}
    for index, variable in zip(item.term.variables, item.variables, strict=True):
        try:
            values[index] = (
                codes[variable] if variable.levels else variable.values(batch, design.state)
            )
        except DataError:
            raise DataError(
                f"{variable.expr.text} is undefined where its columns are varied one at a time. "
                "Make it a column of the data, and refit."
            ) from None
    return values


def _numbers_of(design: Encoding, variable: Variable, verb: str) -> Sequence[str]:
    names = list(columns_of(variable.expr))
    for name in names:
        field = design.fields[name]
        if field.width or field.kind not in ("number", "date") or name not in design.ranges:
            raise BetahatError(
                f"{verb} needs each term to be made of factors and single columns of numbers, "
                f"and {variable.expr.text} is not. Make it such a column of the data and refit, "
                "or use contributions."
            )
    return names


def _of_levels(variable: Variable, tally: Tally | None) -> RatingFactor:
    levels = variable.levels or ()
    places, shown = {level: code for code, level in enumerate(levels)}, in_reading_order(levels)
    codes, labels = np.array([places[level] for level in shown]), list(map(label_text, shown))
    if marks_gaps_in(variable):
        labels = ["missing" if level else "known" for level in shown]
    amounts = _amounts(tally, len(levels))[:, codes]
    return RatingFactor(variable.expr.text, variable, codes, labels, int(codes.argmin()), *amounts)


def _amounts(tally: Tally | None, size: int) -> Floats:
    """Return the rows and the exposures, as (2, size)."""
    amounts = np.full((2, size), np.nan)
    if tally:
        amounts[0], amounts[1] = tally.counts, tally.exposures or np.nan
    return amounts


def _of_column(design: Encoding, name: str, tally: Tally | None, at: Floats | None) -> RatingFactor:
    """Show a column at the top of each band of rows, and also at its least value."""
    low, high = design.ranges[name]
    write: Any = date_text if design.fields[name].kind == "date" else "{:.15g}".format
    usual = tally.median if tally else None
    if at is not None or not (tally and tally.edges):
        points = _spread(low, high) if at is None else at
        baseline = len(points) // 2 if at is None else 0
        if at is None and usual is not None:
            points = np.union1d(points, usual)
            baseline = int(points.searchsorted(usual))
        labels = list(map(write, points.tolist()))
        return RatingFactor(name, None, points, labels, baseline, *_amounts(None, len(points)))
    amounts = _amounts(tally, len(tally.counts))
    tops = np.minimum([*tally.edges, _rounded_towards(high, tally.edges[-1])], high)
    points, amounts = tops[amounts[0] > 0], amounts[:, amounts[0] > 0]
    median = int(np.searchsorted(amounts[0].cumsum(), _NEARLY_HALF * amounts[0].sum()))
    labels = [f"up to {write(top)}" for top in points.tolist()]
    if usual is not None and median == len(points) - 1 and tally.edges[-1] < usual < points[-1]:
        # Most rows have one value, and those above it were too few for a band.
        points[-1], labels[-1] = usual, f"over {write(tally.edges[-1])}"
    if low < points[0]:
        least = _rounded_towards(low, points[0])
        points, amounts = np.append(least, points), np.insert(amounts, 0, np.nan, axis=1)
        labels, median = [f"from {write(least)}", *labels], median + 1
    return RatingFactor(name, None, points, labels, median, *amounts)


def _spread(low: float, high: float) -> Floats:
    points = np.linspace(low, high, _PLAIN_POINTS).tolist()
    inwards = (_rounded_towards(x, low if 2 * x > low + high else high) for x in points)
    return np.unique(list(inwards))


def _rounded_towards(value: float, other: float) -> float:
    """Round to within a tenth of the way to another value, and so stay in the training range."""
    if value == other:
        return value
    digits = 1 - math.floor(math.log10(abs(other - value)))
    nearest = round(float(value), digits)
    if (nearest - value) * (other - value) >= 0:
        return nearest
    return round(nearest + math.copysign(10.0**-digits, other - value), digits)
