"""B-splines and natural cubic splines, with the columns of R's bs and ns."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from betahat.arrays import Floats
from betahat.design.quantiles import Learner, Values, quantiles
from betahat.design.transforms import learn_moments
from betahat.errors import DataError
from betahat.formula import Call, setting

_MOST_KNOTS_TO_SCAN = 64  # up to here, comparing with every knot beats a binary search


def spline_width(call: Call) -> int:
    """Count the columns of a call of ns or bs."""
    knots = setting(call, "knots")
    if knots is None:
        return int(setting(call, "df") or _width_without_knots(call))
    return _width_without_knots(call) + np.size(knots)


def _width_without_knots(call: Call) -> int:
    return int((setting(call, "degree") or 1) + setting(call, "intercept"))


def learn_knots(call: Call, values: Values) -> Learner[Floats]:
    """Learn the knots in order, the two at the boundary included."""
    given, ends = setting(call, "knots"), setting(call, "Boundary.knots")
    count = spline_width(call) - _width_without_knots(call)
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


def spline_columns(call: Call, numbers: Floats, knots: tuple[float, ...]) -> Floats:
    """Evaluate the basis of a call of ns or bs, a row for each of its columns."""
    anchors, coefficients = _pieces(call, knots)
    if len(knots) > _MOST_KNOTS_TO_SCAN:
        piece = np.searchsorted(knots, numbers, side="right")
    else:
        piece = (numbers >= anchors[1:, None]).sum(axis=0, dtype=np.uint8).astype(np.intp)
    distance = (numbers - anchors.take(piece)) / (knots[-1] - knots[0])
    columns = np.empty((len(coefficients), len(numbers)))
    for column, (*lower, highest) in zip(columns, coefficients, strict=True):
        highest.take(piece, out=column, mode="clip")  # clipping is quicker than checking bounds
        for coefficient in reversed(lower):
            column *= distance
            column += coefficient.take(piece, mode="clip")
    return columns


@lru_cache(maxsize=32)
def _pieces(call: Call, knots: tuple[float, ...]) -> tuple[Floats, Floats]:
    """Write the basis as polynomials: one before the first knot, then one from each knot on.

    Returns each piece's anchor, and coefficients by column, power and piece. They multiply powers
    of the distance from the anchor, as a share of the distance between the boundary knots.
    """
    anchors = np.array([knots[0], *knots])
    basis = _b_splines(knots, anchors, int(setting(call, "degree") or 3))
    if not setting(call, "intercept"):
        basis = basis[1:]
    if call.function == "ns":
        # Keep the combinations with no curvature at either end, and carry them on straight.
        straight = np.linalg.qr(basis[:, 2, [0, -1]] + 0.0, mode="complete").Q[:, 2:]
        basis = np.tensordot(straight.T, basis, axes=1)
        basis[:, 2:, [0, -1]] = 0
    return anchors, basis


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
