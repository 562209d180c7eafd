"""Arithmetic, and the functions of one number."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from betahat.base.arrays import Floats
from betahat.formula.functions.record import (
    FLAG,
    Bound,
    ColumnSpace,
    Function,
    InverseStep,
    number,
    whole,
)
from betahat.formula.functions.values import as_numbers, exact_numbers
from betahat.formula.nodes import Call, Number
from betahat.sources.batch import Column, Field


def _of_numbers(compute: Callable[..., Floats]) -> Function:
    return Function(lambda call, *values: compute(*map(as_numbers, values)), matrices=True)


def _exact(compute: Callable[..., Floats]) -> Function:
    """Describe a function that maps integers to integers, and so must keep every digit of an id."""
    return Function(lambda call, *values: compute(*map(exact_numbers, values)), matrices=True)


def _steep(compute: Callable[..., Floats]) -> Function:
    return replace(_of_numbers(compute), steep=True)


def _stepped(compute: Callable[..., Floats]) -> Function:
    return replace(_exact(compute), jumps=True)


def _chain(forward: np.ufunc, backward: np.ufunc, call: Bound, *values: Column) -> Floats:
    result, *rest = map(exact_numbers, values)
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
    if base is None:
        return np.log(values)
    logs = np.log(values) / np.log(np.where(base > 0, base, np.nan))
    # As in R, since the quotient may fall just short of a whole power.
    for own, exact in ((10, np.log10), (2, np.log2)):
        if (base == own).any():
            logs = np.where(base == own, exact(values), logs)
    return logs


def _round(call: Bound, value: Column) -> Floats:
    """Round as R does: to the nearer of the two candidates as floats, or to the even one."""
    numbers, digits = as_numbers(value), int(call.settings["digits"])
    if not digits:
        return np.rint(numbers)
    sizes, unit = np.abs(numbers), 10.0**digits
    scaled = sizes * unit
    below, above = np.floor(scaled) / unit, np.ceil(scaled) / unit
    down, up = sizes - below, above - sizes
    nearer = np.where((down < up) | ((down == up) & (np.floor(scaled) % 2 == 0)), below, above)
    return np.where(scaled < 1e15, np.copysign(nearer, numbers), numbers)


def same_kind(call: Bound, *fields: Field) -> Field:
    """Give the type of a function whose value is a date if its operands are."""
    result = number(call, *fields)
    return replace(result, kind="date") if all(own.kind == "date" for own in fields) else result


def _extreme(strict: np.ufunc, lenient: np.ufunc) -> Function:
    def compute(call: Bound, *values: Column) -> Floats:
        return reduce(lenient if call.settings["na.rm"] else strict, map(exact_numbers, values))

    return Function(
        compute,
        same_kind,
        variadic=True,
        parameters={"na.rm": FLAG},
        missing=lambda call: "decides" if call.settings["na.rm"] else "spreads",
    )


def _with_inverse(step: InverseStep, function: Function) -> Function:
    return replace(function, invert=lambda call, constants: step)


def _signs(call: Bound) -> list[int]:
    """Give -1 for each operand of a chain that is subtracted or divides, and 1 for the others."""
    pairs = zip(call.expr.args, call.operands, strict=True)
    return [1 if written == operand else -1 for written, operand in pairs]


def _invert_sum(call: Bound, constants: Sequence[float | None]) -> InverseStep:
    signs = _signs(call)
    rest = sum(sign * x for sign, x in zip(signs, constants, strict=True) if x is not None)
    own = signs[constants.index(None)]
    return InverseStep("line", own, -own * rest)


def _invert_product(call: Bound, constants: Sequence[float | None]) -> InverseStep | None:
    signs = _signs(call)
    if signs[constants.index(None)] < 0:
        return None
    rates = [np.float_power(x, -s) for s, x in zip(signs, constants, strict=True) if x is not None]
    return InverseStep("line", np.prod(rates))


def _invert_log(call: Bound, constants: Sequence[float | None]) -> InverseStep | None:
    base = constants[1] if len(constants) > 1 else np.e
    return None if base is None else InverseStep("exp", np.log(base))


def _invert_power(call: Bound, constants: Sequence[float | None]) -> InverseStep | None:
    return InverseStep("square") if constants[1] == 0.5 else None


def _power_span(call: Bound, width: int) -> ColumnSpace:
    (inner,) = call.operands
    if isinstance(inner, Call) and inner.function == "^" and isinstance(inner.args[1], Number):
        return ColumnSpace([(inner.args[0], inner.args[1].value)], False)
    return ColumnSpace([(inner, 1)], False)


ARITHMETIC = {
    "I": Function(
        lambda call, value: value,
        lambda call, field: field,
        matrices=True,
        wraps=lambda call: True,
        span=_power_span,
        invert=lambda call, constants: InverseStep("line"),
    ),
    "offset": _of_numbers(np.positive),
    "+": Function(
        partial(_chain, np.add, np.subtract),
        variadic=True,
        inverse="-",
        matrices=True,
        invert=_invert_sum,
    ),
    "*": Function(
        partial(_chain, np.multiply, np.divide),
        variadic=True,
        inverse="/",
        matrices=True,
        invert=_invert_product,
    ),
    "-": _with_inverse(InverseStep("line", -1), _exact(np.negative)),
    "/": _steep(np.reciprocal),
    "^": replace(_steep(power), operands=("x", "y"), invert=_invert_power),
    "log": replace(_steep(_log), operands=("x", "base"), optional=1, invert=_invert_log),
    "log2": _with_inverse(InverseStep("exp", np.log(2)), _steep(np.log2)),
    "log10": _with_inverse(InverseStep("exp", np.log(10)), _steep(np.log10)),
    "log1p": _with_inverse(InverseStep("exp", shift=-1), _steep(np.log1p)),
    "sqrt": _with_inverse(InverseStep("square"), _steep(np.sqrt)),
    "exp": _of_numbers(np.exp),
    "expm1": _of_numbers(np.expm1),
    "abs": _exact(np.abs),
    "sin": _of_numbers(np.sin),
    "cos": _of_numbers(np.cos),
    "tan": _of_numbers(np.tan),
    "asin": _of_numbers(np.arcsin),
    "acos": _of_numbers(np.arccos),
    "atan": _of_numbers(np.arctan),
    "sinh": _of_numbers(np.sinh),
    "cosh": _of_numbers(np.cosh),
    "tanh": _of_numbers(np.tanh),
    "asinh": _of_numbers(np.arcsinh),
    "acosh": _of_numbers(np.arccosh),
    "atanh": _of_numbers(np.arctanh),
    "floor": _stepped(np.floor),
    "ceiling": _stepped(np.ceil),
    "trunc": _stepped(np.trunc),
    "sign": _stepped(np.sign),
    "round": Function(_round, parameters={"digits": whole(-22, 22, 0)}, matrices=True, jumps=True),
    "%%": replace(_stepped(np.remainder), operands=("x", "y")),
    "%/%": replace(_stepped(np.floor_divide), operands=("x", "y")),
    "pmin": _extreme(np.minimum, np.fmin),
    "pmax": _extreme(np.maximum, np.fmax),
    "pi": Function(lambda call: np.array([np.pi]), operands=()),
    "NA": Function(lambda call: np.array([np.nan]), operands=(), missing="adds"),
}
