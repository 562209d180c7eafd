"""Functions that learn from all the rows: summaries, centring, scaling and polynomials."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError, counted
from betahat.engine.quantiles import Learner, Values, quantiles
from betahat.formula.functions.arithmetic import power, same_kind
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
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Column, Field

_Learn = Callable[[Bound, Values], Learner[Floats]]
_PROBABILITIES = Parameter(
    "from 0 to 1",
    lambda value: (
        value != () and all(isinstance(x, float) and 0 <= x <= 1 for x in as_tuple(value))
    ),
    (0.0, 0.25, 0.5, 0.75, 1.0),
)


class Scaling(NamedTuple):
    """What to subtract from each column, and what then to divide it by."""

    centres: Floats
    scales: Floats


class Recurrence(NamedTuple):
    """The three-term recurrence of orthonormal polynomials in (x - centre) / unit."""

    centre: float
    unit: float
    shifts: Floats
    norms: Floats

    @classmethod
    def restore(cls, numbers: Floats) -> "Recurrence":
        """Rebuild it from one flat array."""
        end = 2 + (len(numbers) - 3) // 2  # of the shifts
        return cls(numbers[0], numbers[1], numbers[2:end], numbers[end:])


@dataclass(frozen=True, eq=False)
class ColumnMoments:
    """Each column's mean, spread and range. Means are held relative to one of the rows."""

    count: float
    origin: Floats
    shift: Floats  # the mean less the origin, which keeps its digits under a large offset
    squares: Floats  # about the mean
    low: Floats
    high: Floats

    @property
    def mean(self) -> Floats:
        """The mean of each column."""
        return self.origin + self.shift

    @np.errstate(all="ignore")
    def merge(self, other: "ColumnMoments") -> "ColumnMoments":
        """Combine the moments of two sets of rows."""
        count = self.count + other.count
        gap = (other.origin - self.origin) + (other.shift - self.shift)
        return ColumnMoments(
            count,
            self.origin,
            self.shift + gap * (other.count / count),
            self.squares + other.squares + gap**2 * (self.count * other.count / count),
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )


@dataclass(frozen=True, eq=False)
class _Powers:
    """The R factor of a QR of a variable's powers, and up to degree + 1 of its distinct values."""

    r: Floats
    distinct: Floats

    def merge(self, other: "_Powers") -> "_Powers":
        r = _r_factor(np.vstack([self.r, other.r]))
        return _Powers(r, np.union1d(self.distinct, other.distinct)[: r.shape[1]])


def _r_factor(rows: Floats) -> Floats:
    return np.asarray(np.linalg.qr(rows, mode="r"))


def learn_moments(call: Bound, values: Values) -> Learner[ColumnMoments]:
    """Learn the moments of a call's argument."""
    moments: ColumnMoments | None = yield partial(_moments, values)
    if moments is None:
        raise DataError(f"There are no rows for {call.text} to learn from.")
    return moments


@np.errstate(all="ignore")
def _moments(values: Values, *rows: Any) -> ColumnMoments | None:
    numbers, counts = values(*rows)
    if not len(numbers):
        return None
    columns = np.atleast_2d(numbers.T)
    count = len(numbers) if counts is None else float(counts.sum())
    origin = columns[:, 0].copy()
    deviations = columns - origin[:, None]
    shift = np.average(deviations, axis=1, weights=counts)
    deviations -= shift[:, None]
    squares = count * np.average(deviations**2, axis=1, weights=counts)
    return ColumnMoments(count, origin, shift, squares, columns.min(axis=1), columns.max(axis=1))


def _learn_mean(call: Bound, values: Values) -> Learner[Floats]:
    """Learn the mean of each column."""
    moments = yield from learn_moments(call, values)
    return moments.mean


def _learn_scale(call: Bound, values: Values) -> Learner[Scaling]:
    """Learn each column's centre, then each one's root mean square about it, as R's scale does."""
    moments = yield from learn_moments(call, values)
    center, scale = call.settings["center"], call.settings["scale"]
    centres = moments.mean if center is True else np.full_like(moments.mean, center)
    if scale is not True:
        return Scaling(centres, np.full_like(centres, scale or 1))
    with np.errstate(all="ignore"):
        squares = moments.squares + moments.count * (moments.mean - centres) ** 2
    if not squares.all():
        raise DataError(f"{call.text} cannot be computed: its column does not vary. Leave it out.")
    return Scaling(centres, np.sqrt(squares / max(moments.count - 1, 1)))


def _learn_poly(call: Bound, values: Values) -> Learner[Recurrence]:
    """Learn a centre, a unit, and the three-term recurrence of the orthonormal polynomials."""
    degree = int(call.settings["degree"])
    moments = yield from learn_moments(call, values)
    centre = float(moments.mean[0])
    unit = max(float(moments.high[0]) - centre, centre - float(moments.low[0])) or 1.0
    if not np.isfinite([centre, unit]).all():
        raise DataError(f"{call.text} overflows. Rescale its column.")
    powers = yield partial(_powers, values, centre, unit, degree)
    if len(powers.distinct) <= degree:
        raise DataError(
            f"{call.text} needs more than {counted(degree, 'distinct value')}, and its column has "
            f"{len(powers.distinct)}. Lower the degree."
        )
    pivots = np.diag(powers.r)
    if (np.abs(pivots) <= 1e-12 * np.linalg.norm(powers.r, axis=0)).any():
        raise DataError(f"{call.text} is lost to rounding. Lower the degree, or use ns().")
    # Golub and Welsch (1969): the recurrence can be read off the factor of the moment matrix.
    shifts = np.diff(np.diag(powers.r, 1) / pivots[:-1], prepend=0)
    norms = np.abs(pivots / np.concatenate([[1], pivots[:-1]]))
    return Recurrence(centre, unit, shifts, norms)


def _powers(values: Values, centre: float, unit: float, degree: int, *rows: Any) -> _Powers | None:
    numbers, counts = values(*rows)
    if not len(numbers):
        return None
    scaled = (numbers - centre) / unit
    powers = np.empty((degree + 1, len(numbers)))
    powers[0] = 1 if counts is None else np.sqrt(counts)
    for step in range(degree):
        np.multiply(powers[step], scaled, out=powers[step + 1])
    distinct = np.unique(numbers[: 4 * degree])  # the first few rows nearly always settle it
    if len(distinct) <= degree:
        distinct = np.unique(numbers)
    return _Powers(_r_factor(powers.T), distinct[: degree + 1])


def _poly(call: Bound, value: Column) -> Floats:
    """Evaluate the polynomials, a row for each degree from 1."""
    numbers, degree = as_numbers(value), int(call.settings["degree"])
    if call.settings["raw"]:
        return np.stack([power(numbers, k) for k in np.arange(1.0, degree + 1)[:, None]])
    centre, unit, shifts, norms = call.learned
    scaled = (numbers - centre) / unit
    columns = np.empty((len(shifts), len(numbers)))
    previous, current = 0.0, 1 / norms[0]
    for step, column in enumerate(columns):
        np.subtract(scaled, shifts[step], out=column)
        column *= current
        column -= norms[step] * previous
        column /= norms[step + 1]
        previous, current = current, column
    return columns


def _centred(value: Column, centres: Floats) -> Floats:
    numbers = as_numbers(value)
    return numbers - centres.reshape(*numbers.shape[:-1], 1)


def _scale(call: Bound, value: Column) -> Floats:
    centred = _centred(value, call.learned.centres)
    return np.asarray(centred / call.learned.scales.reshape(*centred.shape[:-1], 1))


def powers_span(call: Bound, degree: int) -> ColumnSpace:
    """Describe columns that span the powers of the call's operand, up to a constant."""
    return ColumnSpace([(call.operands[0], k + 1) for k in range(degree)], True)


def _poly_field(call: Bound, field: Field) -> Field:
    return replace(number(call, field), width=int(call.settings["degree"]))


_CENTER = Parameter("TRUE, FALSE or a number", lambda value: isinstance(value, bool | float), True)
_SCALE = Parameter(
    "TRUE, FALSE or a positive number",
    lambda value: isinstance(value, bool) or (isinstance(value, float) and value > 0),
    True,
)

TRANSFORMS = {
    "center": Function(
        lambda call, value: _centred(value, call.learned),
        matrices=True,
        learning=Learning(_learn_mean, np.asarray),
        span=lambda call, width: powers_span(call, 1),
    ),
    "scale": Function(
        _scale,
        parameters={"center": _CENTER, "scale": _SCALE},
        matrices=True,
        learning=Learning(_learn_scale, lambda numbers: Scaling(*np.split(numbers, 2))),
        span=lambda call, width: powers_span(call, 1),
    ),
    "poly": Function(
        _poly,
        _poly_field,
        parameters={"degree": whole(1, limits.POLYNOMIAL_DEGREE, 1), "raw": FLAG},
        learning=Learning(_learn_poly, Recurrence.restore, lambda call: not call.settings["raw"]),
        span=powers_span,
    ),
}


def _from_moments(
    pick: Callable[[ColumnMoments], Floats], call: Bound, values: Values
) -> Learner[Floats]:
    return pick((yield from learn_moments(call, values)))


def _variance(moments: ColumnMoments) -> Floats:
    if moments.count <= 1:
        raise DataError("sd() and var() need at least two rows with a value.")
    return moments.squares / (moments.count - 1)


def _learn_quantiles(call: Bound, values: Values) -> Learner[Floats]:
    try:
        return (yield from quantiles(values, as_tuple(call.settings.get("probs", 0.5))))
    except DataError as error:
        raise DataError(f"There are no rows for {call.text} to learn from.") from error


def _one_quantile(call: Bound, field: Field) -> Field:
    if len(as_tuple(call.settings["probs"])) > 1:
        raise FormulaError(
            f"{call.text} gives several numbers, which serve only as the breaks of cut(). "
            "Give one probability, as in quantile(x, 0.9)."
        )
    return same_kind(call, field)


def _summary(
    learn: _Learn, result: Callable[..., Field] = same_kind, **more: Parameter
) -> Function:
    return Function(
        lambda call, value: call.learned,
        result,
        parameters={**more, "na.rm": FLAG},
        learning=Learning(learn, np.asarray),
        summary=True,
        missing="never",
    )


SUMMARIES = {
    "mean": _summary(_learn_mean),
    "min": _summary(partial(_from_moments, lambda moments: moments.low)),
    "max": _summary(partial(_from_moments, lambda moments: moments.high)),
    "var": _summary(partial(_from_moments, _variance), number),
    "sd": _summary(partial(_from_moments, lambda moments: np.sqrt(_variance(moments))), number),
    "median": _summary(_learn_quantiles),
    "quantile": _summary(_learn_quantiles, _one_quantile, probs=_PROBABILITIES),
}
