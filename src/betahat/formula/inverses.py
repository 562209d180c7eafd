"""Invert a transform of one column, such as log(y + 1), to return to the original scale."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.formula.calls import bind
from betahat.formula.functions.record import InverseStep
from betahat.formula.nodes import Call, Expr, Name, Number, columns_of, walk


class InverseTransform(NamedTuple):
    """The steps from an expression's value back to its column, outermost first."""

    column: Name
    steps: tuple[InverseStep, ...]

    @property
    def is_linear(self) -> bool:
        """Whether it is linear, so that the inverse of a mean is the mean of the inverses."""
        return all(step.curve == "line" for step in self.steps)

    def split(self) -> tuple[tuple[InverseStep, ...], InverseStep, tuple[InverseStep, ...]]:
        """Return the steps before the one nonlinear step, that step, and those after it."""
        index = next(k for k, step in enumerate(self.steps) if step.curve != "line")
        return self.steps[:index], self.steps[index], self.steps[index + 1 :]

    @property
    def rate(self) -> float:
        """What a change in the expression is multiplied by on its way into the nonlinear step."""
        before, curved, _ = self.split()
        return float(np.prod([step.rate for step in (*before, curved)]))


@lru_cache(maxsize=64)
def inverse_of(expr: Expr) -> InverseTransform | None:
    """Invert shifts and multiples around at most one logarithm or square root; else None."""
    steps = []
    while isinstance(expr, Call):
        call = bind(expr)
        varying = [operand for operand in call.operands if columns_of(operand)]
        if call.function.invert is None or len(varying) != 1:
            return None
        constants = [None if x is varying[0] else _number(x) for x in call.operands]
        with np.errstate(all="ignore"):
            step = call.function.invert(call, constants)
        if step is None or not step.rate or not np.isfinite([step.rate, step.shift]).all():
            return None
        steps.append(step)
        expr = varying[0]
    n_curved = sum(step.curve != "line" for step in steps)
    return (
        InverseTransform(expr, tuple(steps)) if isinstance(expr, Name) and n_curved <= 1 else None
    )


def is_logarithm(expr: Expr) -> bool:
    """Whether an expression adds in a multiple of a logarithm, whose zero depends on units."""
    if not isinstance(expr, Call):
        return False
    varying = [arg for arg in expr.args if columns_of(arg)]
    if expr.function in ("I", "+", "-") or (expr.function == "*" and len(varying) == 1):
        return any(map(is_logarithm, varying))
    return expr.function in ("log", "log2", "log10", "log1p")


@np.errstate(over="ignore")
def apply_inverse(steps: tuple[InverseStep, ...], values: Floats) -> Floats:
    """Apply steps of an inverse. A negative value on the scale of a square root counts as 0."""
    for curve, rate, shift in steps:
        values = values * rate
        if curve == "exp":
            values = np.expm1(values) if shift == -1 else np.exp(values) + shift
        else:
            values = (np.maximum(values, 0) ** 2 if curve == "square" else values) + shift
    return values


def _number(expr: Expr) -> float:
    """Compute an expression of constants; NaN if it is anything but a plain number."""
    if isinstance(expr, Number):
        return expr.value
    if not isinstance(expr, Call) or not all(isinstance(x, Call | Number) for x in walk(expr)):
        return np.nan
    call = bind(expr)
    if call.learning or call.function.as_labels:
        return np.nan
    with np.errstate(all="ignore"):
        value = call.function.compute(call, *(np.array([_number(x)]) for x in call.operands))
    return float(value[0]) if isinstance(value, np.ndarray) else np.nan
