"""B-splines and natural cubic splines, with the columns of R's bs and ns."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError
from betahat.engine.quantiles import Learner, Values, quantiles
from betahat.formula.functions.record import (
    FLAG,
    Bound,
    ColumnSpace,
    Function,
    Learning,
    Parameter,
    as_tuple,
    number,
    whole,
)
from betahat.formula.functions.transforms import learn_moments, powers_span
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Column


def _width(call: Bound) -> int:
    """Count the columns of a call of ns or bs."""
    knots = call.settings["knots"]
    if knots is None:
        return int(call.settings["df"] or _width_without_knots(call))
    return _width_without_knots(call) + np.size(knots)


def _width_without_knots(call: Bound) -> int:
    return int(call.settings.get("degree", 1) + call.settings["intercept"])


def _learn_knots(call: Bound, values: Values) -> Learner[Floats]:
    """Learn the knots in order, the two at the boundary included."""
    given, ends = call.settings["knots"], call.settings["Boundary.knots"]
    count = _width(call) - _width_without_knots(call)
    if given is None and count:
        inside = partial(_within, values, min(ends), max(ends)) if ends else values
        try:
            found = yield from quantiles(inside, np.linspace(0, 1, count + 2))
        except DataError as error:
            raise DataError(f"{call.text} has no rows between its boundary knots.") from error
        low, high = sorted(ends) if ends else found[[0, -1]]
        inner = _off_the_boundary(found[1:-1], low, high)
    else:
        if ends is None:
            moments = yield from learn_moments(call, values)
            ends = moments.low[0], moments.high[0]
        low, high = sorted(ends)
        inner = np.sort(np.ravel(() if given is None else given))
    if low == high:
        raise DataError(f"{call.text} cannot be computed: its column does not vary. Leave it out.")
    if ((inner <= low) | (inner >= high)).any():
        remedy = (
            "Its column has too many ties: lower df, or give knots=."
            if given is None
            else "Move the knots, or widen Boundary.knots=."
        )
        raise DataError(f"{call.text} needs knots strictly between {low:g} and {high:g}. {remedy}")
    return np.concatenate([[low], inner, [high]])


def _within(values: Values, low: float, high: float, *rows: Any) -> tuple[Floats, Floats | None]:
    numbers, counts = values(*rows)
    inside = (low <= numbers) & (numbers <= high)
    return numbers[inside], None if counts is None else counts[inside]


def _off_the_boundary(knots: Floats, low: float, high: float) -> Floats:
    """Move knots that ties put on the boundary an eighth of the way to the next, as R does."""
    if (knots > low).any():
        knots = np.where(knots == low, low + (knots[knots > low].min() - low) / 8, knots)
    if (knots < high).any():
        knots = np.where(knots == high, high - (high - knots[knots < high].max()) / 8, knots)
    return knots


def _columns(call: Bound, value: Column) -> Floats:
    """Evaluate the basis of a call of ns or bs, a row for each of its columns."""
    knots, settings = tuple(call.learned.tolist()), call.settings
    coefficients = spline_pieces(knots, settings.get("degree"), settings["intercept"])
    return piecewise(call.learned, coefficients, as_numbers(value))


def locate(knots: Floats, numbers: Floats) -> tuple[Ints, Floats]:
    """Find each number's piece, and its distance from that piece's anchor; see `piecewise`."""
    if len(knots) > tuning.SCANNED_KNOTS:
        piece = np.searchsorted(knots, numbers, side="right")
    else:
        piece = (numbers >= knots[:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)
    anchors = np.append(knots[0], knots)
    return piece, (numbers - anchors.take(piece)) / (knots[-1] - knots[0])


def piecewise(knots: Floats, coefficients: Floats, numbers: Floats) -> Floats:
    """Evaluate polynomials in pieces: one before the first knot, then one from each knot on.

    Coefficients are by column, power and piece. They multiply powers of the distance from the
    piece's anchor, which is its knot, as a share of the distance between the boundary knots.
    """
    piece, distance = locate(knots, numbers)
    columns, taken = np.empty((len(coefficients), len(numbers))), np.empty(len(numbers))
    for column, (*lower, highest) in zip(columns, coefficients, strict=True):
        highest.take(piece, out=column, mode="wrap")  # wrapping is quicker than checking bounds
        for coefficient in reversed(lower):
            column *= distance
            column += coefficient.take(piece, out=taken, mode="wrap")
    return columns


@lru_cache(maxsize=32)
def spline_pieces(knots: tuple[float, ...], degree: float | None, intercept: bool) -> Floats:
    """Write the basis as `piecewise` polynomials. With no `degree`, it is natural and cubic."""
    anchors = np.array([knots[0], *knots])
    basis = _b_splines(knots, anchors, int(degree or 3))
    if not intercept:
        basis = basis[1:]
    if degree is None:
        # Keep the combinations with no curvature at either end, and carry them on straight.
        straight = np.linalg.qr(basis[:, 2, [0, -1]] + 0.0, mode="complete").Q[:, 2:]
        basis = np.tensordot(straight.T, basis, axes=1)
        basis[:, 2:, [0, -1]] = 0
    return basis


def _b_splines(knots: tuple[float, ...], anchors: Floats, degree: int) -> Floats:
    """Run the Cox-de Boor recursion on the coefficients of each piece."""
    padded, unit = np.pad(knots, degree, mode="edge"), knots[-1] - knots[0]
    pieces = np.arange(len(anchors))
    basis = np.zeros((len(padded) - 1, degree + 1, len(anchors)))
    # The two pieces outside the boundary continue their neighbours.
    basis[degree + pieces.clip(1, len(knots) - 1) - 1, 0, pieces] = 1
    for order in range(1, degree + 1):
        starts, ends = padded[:-order, None, None], padded[order:, None, None]
        widths = np.where(ends > starts, ends - starts, np.inf)
        raised = np.roll(basis, 1, axis=1) * (unit / widths)  # times the distance
        rising = basis * ((anchors - starts) / widths) + raised
        falling = basis * ((ends - anchors) / widths) - raised
        basis = rising[:-1] + falling[1:]
    return basis


def _problem(call: Bound) -> str | None:
    least = _width_without_knots(call)
    if _width(call) < least:
        return f"In this {call.expr.function}(), df must be at least {least}."
    return None


def spline_span(call: Bound, degree: int) -> ColumnSpace:
    """Describe a spline, whose columns span the polynomials of a `degree` and more."""
    return ColumnSpace([*powers_span(call, degree).parts, (call.expr, 1)], True)


def _are_finite(value: Any) -> bool:
    return all(isinstance(x, float) and np.isfinite(x) for x in as_tuple(value))


_KNOTS = Parameter(
    f"up to {limits.SPLINE_COLUMNS:,} numbers, as in c(10, 20)",
    lambda value: _are_finite(value) and np.size(value) <= limits.SPLINE_COLUMNS,
)
ENDS = Parameter(
    "two different numbers, as in c(0, 100)",
    lambda value: _are_finite(value) and np.size(value) == len(set(as_tuple(value))) == 2,
)


def _spline(**degree: Parameter) -> Function:
    first = {"df": whole(1, limits.SPLINE_COLUMNS), "knots": _KNOTS}
    return Function(
        _columns,
        lambda call, field: replace(number(call, field), width=_width(call)),
        parameters={**first, **degree, "intercept": FLAG, "Boundary.knots": ENDS},
        problem=_problem,
        learning=Learning(_learn_knots, np.asarray),
        span=lambda call, width: spline_span(call, int(call.settings.get("degree", 1))),
    )


SPLINES = {"ns": _spline(), "bs": _spline(degree=whole(1, 10, 3))}
