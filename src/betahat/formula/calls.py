"""Match a call's arguments to its function's parameters, and say what is wrong with them."""

import math
from functools import lru_cache
from typing import Any

from betahat.base import limits
from betahat.base.errors import listing, suggestion
from betahat.formula.functions import FUNCTIONS
from betahat.formula.functions.record import Bound, ColumnSpace, as_tuple
from betahat.formula.nodes import TRUTHS, WORDS, Call, Expr, Number, Text, columns_of, walk
from betahat.formula.syntax import BACKTICKS, is_plain_name

_NAMED = [name for name in FUNCTIONS if is_plain_name(name) and name not in TRUTHS]
_ADVICE = {
    "c": "c() only lists constants, as in x %in% c(1, 2). For categories, write C(x).",
    "ordered": "To order the levels, write factor(x, levels=c(...)).",
    "wday": "Write weekday(), which counts from 1 on Monday.",
    "Q": BACKTICKS,
    "Treatment": 'To choose the baseline, write C(x, ref="label").',
    "ln": "The natural logarithm is log().",
    **dict.fromkeys(("te", "ti", "t2"), "A smooth takes one column: write s(x) + s(z)."),
}


def _arguments(call: Call) -> tuple[dict[str, Expr], list[Expr]]:
    """Name a call's arguments; also return those for which no name is left."""
    function, named, unnamed = FUNCTIONS[call.function], dict(call.options), list(call.args)
    if function.variadic:
        return named, unnamed
    for name in (*function.operands, *function.parameters):
        if unnamed and name not in named:
            parameter = function.parameters.get(name)
            if not (parameter and parameter.skippable) or parameter.accepts(
                constant_of(unnamed[0])
            ):
                named[name] = unnamed.pop(0)
    return named, unnamed


@lru_cache(maxsize=4096)
def bind(call: Call) -> Bound:
    """Look up a call's function, and sort its arguments into operands and settings."""
    function = FUNCTIONS[call.function]
    named, operands = _arguments(call)
    operands += [named[name] for name in function.operands if name in named]
    for index, operand in enumerate(operands[1:], start=1):
        if isinstance(operand, Call) and operand.function == function.inverse:
            operands[index] = operand.args[0]
    settings = {
        name: constant_of(named[name]) if name in named else parameter.default
        for name, parameter in function.parameters.items()
    }
    return Bound(call, function, tuple(operands), settings)


def setting(call: Call, name: str) -> Any:
    """Return a constant argument's value, else its default, else None."""
    return bind(call).settings.get(name)


def wrappers(expr: Expr) -> list[Bound]:
    """List the calls around an expression, such as I() and C(), that leave its values alone."""
    calls = []
    while isinstance(expr, Call) and (call := bind(expr)).function.wraps(call):
        calls.append(call)
        expr = call.operands[0]
    return calls


def unwrapped(expr: Expr) -> Expr:
    """Return what is inside an expression's `wrappers`."""
    calls = wrappers(expr)
    return calls[-1].operands[0] if calls else expr


def span_of(expr: Expr, width: int | None, is_factor: bool) -> ColumnSpace:
    """Say what a variable's columns span."""
    if is_factor:
        return ColumnSpace([("levels", unwrapped(expr))], True)
    if isinstance(expr, Call) and (span := bind(expr).function.span):
        return span(bind(expr), width or 1)
    return ColumnSpace([(expr, 1)], False)


def is_steep_in(expr: Expr, column: str) -> bool:
    """Whether an expression's slope in a column may grow without bound near zero."""
    calls = (part for part in walk(expr) if isinstance(part, Call) and part.function in FUNCTIONS)
    return any(FUNCTIONS[call.function].steep and column in columns_of(call) for call in calls)


def takes_constant(name: str, argument: str | int) -> bool:
    """Whether a function's argument, given by name or by position, is a constant."""
    function = FUNCTIONS[name]
    if isinstance(argument, str):
        return argument in function.parameters
    return (
        bool(function.parameters) and not function.variadic and argument >= len(function.operands)
    )


def name_problem(function: str) -> str | None:
    """Say what is wrong with a function's name, if anything."""
    if function in _NAMED:
        return None
    unqualified = function.rpartition(".")[2]
    if function in _ADVICE:
        advice = _ADVICE[function]
    elif unqualified in _NAMED:
        advice = f"Write {unqualified}(), with no prefix."
    else:
        known = ", ".join(sorted(_NAMED, key=str.casefold))
        advice = f"The functions are {known}.{suggestion(function[:40], _NAMED)}"
    return f"{function[:40]}() is not a function that formulas know. {advice}"


def call_problem(call: Call) -> str | None:
    """Say what is wrong with the arguments of a known function, if anything."""
    name, function = call.function, FUNCTIONS[call.function]
    known, given = [*function.operands[1:], *function.parameters], [key for key, _ in call.options]
    options = f"Its options are {listing(known)}." if known else "It has no options."
    if function.operands and not call.args:
        return f"{name}() needs a column first, as in {name}(x)."
    for key in given:
        if key not in known:
            hint = suggestion(key, known) or (" To compare, write ==." if name == "I" else "")
            return f"{name}() has no option {key!r}. {options}{hint}"
    if len(set(given)) < len(given):
        return f"{name}() is given the same option twice."
    named, others = _arguments(call)
    if others and not function.variadic:
        return f"{name}() is given too many arguments, or one that it cannot take. {options}"
    if len(bind(call).operands) < len(function.operands) - function.optional:
        return f"{name}() needs more arguments: {name}({', '.join(function.operands)})."
    for key, parameter in function.parameters.items():
        if key in named and not parameter.accepts(constant_of(named[key])):
            where = f"In {name}(), {key}" if name in _NAMED else f"What follows {name}"
            return f"{where} must be {parameter.wanted}, not {named[key].text[:40]}."
    return function.problem(bind(call))


def constant_of(expr: Expr) -> Any:
    """Evaluate a constant argument to a boolean, number, text or tuple; None if it is not one.

    A summary such as median(x) is known only after a pass over the rows, so it stays a call.
    """
    match expr:
        case Number(value):
            return value if abs(value) > 2**53 else float(value)
        case Text(words):
            return words
        case Call("TRUE" | "FALSE" as truth):
            return truth == "TRUE"
        case Call(word) if word in WORDS:
            return math.inf if word == "Inf" else word
        case Call("-", (inner,)):
            number = constant_of(inner)
            return -number if type(number) in (float, int) else None
        case Call("c", args, ()):
            values = tuple(item for arg in args for item in as_tuple(constant_of(arg)))
            return None if None in values or len(values) > limits.FORMULA_LIST_VALUES else values
        case Call("seq" | ":"):
            return _sequence(expr)
        case Call(name) if name in FUNCTIONS and FUNCTIONS[name].summary:
            return expr
    return None


def _sequence(call: Call) -> tuple[float, ...] | None:
    """Compute seq(from, to, by), seq(from, to, length.out=) or from:to."""
    named = dict(call.options)
    free = [name for name in ("from", "to", "by") if name not in named]
    given = {
        k: constant_of(v) for k, v in (named | dict(zip(free, call.args, strict=False))).items()
    }
    finite = all(isinstance(value, float) and math.isfinite(value) for value in given.values())
    if not finite or len(call.args) > len(free) or not {"from", "to"} <= given.keys():
        return None
    start, end = given.pop("from"), given.pop("to")
    match list(given.items()):
        case []:
            step = math.copysign(1, end - start)
        case [("by", step)]:
            pass
        case [("length.out", length)] if length > 1:
            step = (end - start) / (math.ceil(length) - 1)
        case _:
            return None
    if not step or not 0 <= (steps := (end - start) / step) < limits.FORMULA_LIST_VALUES:
        return None
    clip = min if step > 0 else max
    return tuple(clip(start + k * step, end) for k in range(int(steps + 1e-10) + 1))
