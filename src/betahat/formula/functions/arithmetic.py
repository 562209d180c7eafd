"""Arithmetic, and the functions of one number."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.arrays import Floats
from betahat.formula.functions.record import Bound, Function, Span
from betahat.formula.functions.values import as_numbers
from betahat.formula.nodes import Call, Number
from betahat.sources.batch import Column


def _of_numbers(compute: Callable[..., Floats]) -> Function:
    return Function(lambda call, *values: compute(*map(as_numbers, values)), matrices=True)


def _steep(compute: Callable[..., Floats]) -> Function:
    return replace(_of_numbers(compute), steep=True)


def _chain(forward: np.ufunc, backward: np.ufunc, call: Bound, *values: Column) -> Floats:
    result, *rest = map(as_numbers, values)
    for written, operand, value in zip(call.expr.args[1:], call.operands[1:], rest, strict=True):
        result = (forward if written == operand else backward)(result, value)
    return result


def power(base: Floats, exponent: Floats) -> Floats:
    """Raise numbers to a power."""
    if exponent.shape == (1,) and exponent[0] in (1, 2):
        return base if exponent[0] == 1 else np.square(base)
    # np.power's vector code, and repeated products, lose last digits that polynomial fits need.
    return np.float_power(base, exponent)


def _log(values: Floats, base: Floats | None = None) -> Floats:
    logs: Floats = np.log(values)
    return logs if base is None else logs / np.log(np.where(base > 0, base, np.nan))


def _power_span(call: Bound, width: int) -> Span:
    (inner,) = call.operands
    if isinstance(inner, Call) and inner.function == "^" and isinstance(inner.args[1], Number):
        return Span([(inner.args[0], inner.args[1].value)], False)
    return Span([(inner, 1)], False)


ARITHMETIC = {
    "I": Function(
        lambda call, value: value,
        lambda call, field: field,
        matrices=True,
        wraps=lambda call: True,
        span=_power_span,
    ),
    "offset": _of_numbers(np.positive),
    "+": Function(partial(_chain, np.add, np.subtract), variadic=True, inverse="-", matrices=True),
    "*": Function(
        partial(_chain, np.multiply, np.divide), variadic=True, inverse="/", matrices=True
    ),
    "-": _of_numbers(np.negative),
    "/": _steep(np.reciprocal),
    "^": replace(_steep(power), operands=("x", "y")),
    "log": replace(_steep(_log), operands=("x", "base"), optional=1),
    "log2": _steep(np.log2),
    "log10": _steep(np.log10),
    "log1p": _steep(np.log1p),
    "sqrt": _steep(np.sqrt),
    "exp": _of_numbers(np.exp),
    "abs": _of_numbers(np.abs),
}
