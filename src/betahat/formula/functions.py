"""The fixed list of functions, and the arguments that each takes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from betahat.errors import listing, suggestion
from betahat.formula.nodes import Call, Expr, Number, Text
from betahat.formula.syntax import BACKTICKS

MAX_DEGREE = 100
MAX_SPLINE_COLUMNS = 1_000
FACTOR_FUNCTIONS = ("C", "factor", "as.factor")

Setting: TypeAlias = bool | float | str | tuple[float, ...]


class _Parameter(NamedTuple):
    """What an argument must be, in words and as a test of its value."""

    wanted: str
    accepts: Callable[[Setting], bool]
    default: Setting | None = None


def _whole(most: int, default: int | None = None) -> _Parameter:
    return _Parameter(
        f"a whole number from 1 to {most:,}",
        lambda value: isinstance(value, float) and value.is_integer() and 1 <= value <= most,
        default,
    )


_FLAG = _Parameter("TRUE or FALSE", lambda value: isinstance(value, bool), False)
_LABEL = _Parameter("a quoted label or a number", lambda value: not isinstance(value, tuple))
_CENTER = _Parameter("TRUE, FALSE or a number", lambda value: isinstance(value, bool | float), True)
_SCALE = _Parameter(
    "TRUE, FALSE or a positive number",
    lambda value: isinstance(value, bool) or (isinstance(value, float) and value > 0),
    True,
)
_KNOTS = _Parameter(
    f"up to {MAX_SPLINE_COLUMNS:,} numbers, as in c(10, 20)",
    lambda value: (
        isinstance(value, float) or (isinstance(value, tuple) and len(value) <= MAX_SPLINE_COLUMNS)
    ),
)
_ENDS = _Parameter(
    "two different numbers, as in c(0, 100)",
    lambda value: isinstance(value, tuple) and len(value) == len(set(value)) == 2,
)
_SPLINE_START = {"df": _whole(MAX_SPLINE_COLUMNS), "knots": _KNOTS}
_SPLINE_END = {"intercept": _FLAG, "Boundary.knots": _ENDS}
_PLAIN = ("I", "log2", "log10", "log1p", "exp", "sqrt", "abs", "lower", "mean", "center", "offset")

# The parameters after the first, in R's order. None takes any expression.
_SIGNATURES: dict[str, dict[str, _Parameter | None]] = {
    **{name: {} for name in _PLAIN},
    **{name: {"ref": _LABEL} for name in FACTOR_FUNCTIONS},
    "log": {"base": None},
    "scale": {"center": _CENTER, "scale": _SCALE},
    "poly": {"degree": _whole(MAX_DEGREE, 1), "raw": _FLAG},
    "ns": {**_SPLINE_START, **_SPLINE_END},
    "bs": {**_SPLINE_START, "degree": _whole(10, 3), **_SPLINE_END},
}
_ADVICE = {
    "cbind": "For successes out of several trials, write 'successes ~ ...' and name the column "
    "of totals with trials=.",
    "c": "c() only lists the knots of ns() and bs(). To treat a column as categories, write C(x).",
    "Q": BACKTICKS,
    "relevel": 'To choose the baseline, write C(x, ref="label").',
    "Treatment": 'To choose the baseline, write C(x, ref="label").',
    "ifelse": "A comparison counts as 0 or 1, as in I((x > 0) * x).",
    "ln": "The natural logarithm is log().",
    "s": "For a smooth curve, write ns(x, df=4).",
}


def argument(call: Call, name: str) -> Expr | None:
    """Find the argument of a parameter, whether it was given by name or by position."""
    named = dict(call.options)
    unnamed = [known for known in _SIGNATURES[call.function] if known not in named]
    return (named | dict(zip(unnamed, call.args[1:], strict=False))).get(name)


def setting(call: Call, name: str) -> Any:
    """Return a constant argument's value, else its default, else None."""
    given, parameter = argument(call, name), _SIGNATURES[call.function].get(name)
    if given is not None:
        return _constant(given)
    return parameter.default if parameter else None


def _constant(expr: Expr) -> Setting | None:
    match expr:
        case Number(value):
            return float(value)
        case Text(words):
            return words
        case Call("TRUE" | "FALSE" as truth):
            return truth == "TRUE"
        case Call("-", (Number(value),)):
            return -float(value)
        case Call("c", args, ()):
            numbers = tuple(value for value in map(_constant, args) if isinstance(value, float))
            return numbers if len(numbers) == len(args) else None
    return None


def is_constant_parameter(function: str, name: str) -> bool:
    """Say whether a parameter takes a constant rather than a column."""
    return _SIGNATURES.get(function, {}).get(name) is not None


def name_problem(function: str) -> str | None:
    """Say what is wrong with a function's name, if anything."""
    if function in _SIGNATURES:
        return None
    unqualified = function.rpartition(".")[2]
    if function in _ADVICE:
        advice = _ADVICE[function]
    elif unqualified in _SIGNATURES:
        advice = f"Write {unqualified}(), with no prefix."
    else:
        known = ", ".join(sorted(_SIGNATURES, key=str.casefold))
        advice = f"The functions are {known}.{suggestion(function[:40], _SIGNATURES)}"
    return f"{function[:40]}() is not a function that formulas know. {advice}"


def call_problem(call: Call) -> str | None:
    """Say what is wrong with the arguments of a known function, if anything."""
    function, parameters = call.function, _SIGNATURES[call.function]
    names = [name for name, _ in call.options]
    options = f"Its options are {listing(parameters)}." if parameters else "It has no options."
    if not call.args:
        return f"{function}() needs a column first, as in {function}(x)."
    for name in names:
        if name not in parameters:
            hint = suggestion(name, parameters) or (" To compare, write ==." * (function == "I"))
            return f"{function}() has no option {name!r}. {options}{hint}"
    if len(set(names)) < len(names):
        return f"{function}() is given the same option twice."
    if len(call.args) + len(names) > 1 + len(parameters):
        return f"{function}() is given too many arguments: it takes one column. {options}"
    for name, parameter in parameters.items():
        given = argument(call, name)
        if parameter and given is not None:
            value = _constant(given)
            if value is None or not parameter.accepts(value):
                return (
                    f"In {function}(), {name} must be {parameter.wanted}, not {given.source[:40]}."
                )
    if function in ("ns", "bs") and setting(call, "knots") is None:
        least = (setting(call, "degree") or 1) + setting(call, "intercept")
        if (setting(call, "df") or least) < least:
            return f"In this {function}(), df must be at least {least:g}."
    return None
