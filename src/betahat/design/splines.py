"""B-splines and natural cubic splines, with the columns of R's bs and ns."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from betahat.arrays import Floats
from betahat.design.quantiles import Learner, Values, quantiles
from betahat.design.transforms import learn_moments
from betahat.errors import DataError
from betahat.formula import Call, setting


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
    basis = _basis(call, knots)
    if call.function == "bs":  # its end pieces carry on past the boundary
        return basis(numbers).T
    inside = numbers.clip(knots[0], knots[-1])
    columns = basis(inside)
    outside = np.flatnonzero(inside != numbers)
    if len(outside):
        columns[outside] += basis(inside[outside], 1) * (numbers - inside)[outside, None]
    return columns.T


@lru_cache(maxsize=32)
def _basis(call: Call, knots: tuple[float, ...]) -> Callable[..., Floats]:
    from scipy.interpolate import BSpline

    degree = int(setting(call, "degree") or 3)
    padded = np.pad(knots, degree, mode="edge")
    mixture = np.eye(len(knots) + degree - 1)[:, 0 if setting(call, "intercept") else 1 :]
    if call.function == "ns":
        # Keep the combinations that have no curvature at either end.
        curvature = BSpline(padded, mixture, degree)([knots[0], knots[-1]], 2)
        mixture = mixture @ np.linalg.qr(curvature.T, mode="complete").Q[:, 2:]
    basis: Callable[..., Floats] = BSpline(padded, mixture, degree)
    return basis
