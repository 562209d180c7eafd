"""The values of arguments that are the same in every row."""

import math
from typing import Any

from betahat.formula.functions import FUNCTIONS
from betahat.formula.functions.record import as_tuple
from betahat.formula.nodes import WORDS, Call, Expr, Number, Text

MAX_LIST = 10_000


def constant_of(expr: Expr) -> Any:
    """Return a truth value, number, text or tuple of those; None for anything else.

    A summary such as median(x) is known only once it has learned, so it stays a call.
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
            return None if None in values or len(values) > MAX_LIST else values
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
    if not step or not 0 <= (steps := (end - start) / step) < MAX_LIST:
        return None
    clip = min if step > 0 else max
    return tuple(clip(start + k * step, end) for k in range(int(steps + 1e-10) + 1))
