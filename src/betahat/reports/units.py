"""How a report writes numbers, and the scale on which it gives them."""

import math

import numpy as np

from betahat.base.display import number
from betahat.formula import Call, Expr, Number
from betahat.results.back_transform import Scale, in_original_units
from betahat.results.model import Model

_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}


def scale_of(model: Model) -> Scale:
    """Choose the response's own units, if the model can predict in them."""
    return "original" if in_original_units(model) else "response"


def logarithm(expr: Expr) -> tuple[str, float] | None:
    """Return what a logarithm is taken of, and its base."""
    if not isinstance(expr, Call) or expr.function not in _LOG_BASES:
        return None
    given = (*expr.args[1:], *dict(expr.options).values())
    base = _LOG_BASES[expr.function]
    if given:
        base = given[0].value if isinstance(given[0], Number) else 0.0
    return (expr.args[0].text, base) if base > 1 else None


def amount(value: float) -> str:
    """Write a number for a sentence: three digits, or all of a whole part, in thousands."""
    if not 1e-8 <= abs(value) < 1e15:
        return number(value, 3)
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def percent(share: float) -> str:
    """Write a share, without rounding it to none or all."""
    if np.isnan(share):
        return "undefined"
    if 0 < share < 1e-4:
        return "<0.01%"
    return ">99.99%" if 1 - 1e-4 < share < 1 else f"{share:.2%}"
