"""The type of an expression, what it must learn from the rows, and its value on a batch."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeAlias

import numpy as np

from betahat.arrays import Array, Bools, Floats
from betahat.design.quantiles import Learner, Values
from betahat.design.splines import learn_knots, spline_columns, spline_width
from betahat.design.transforms import learn_mean, learn_poly, learn_scale, poly_columns
from betahat.errors import DataError, FormulaError, suggestion
from betahat.formula import FACTOR_FUNCTIONS, Call, Expr, Name, Number, Text, argument, setting
from betahat.levels import Label, label_text, loose_text
from betahat.sources.batch import Batch, Column, Field, Labels

# What each transform learned, by the `source` of its call.
State: TypeAlias = Mapping[str, tuple[float, ...]]

_ELEMENTWISE: dict[str, Callable[[Floats], Floats]] = {
    "-": np.negative,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
}
_COMPARISONS: dict[str, Callable[[Array, Array], Bools]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_LEARNERS: dict[str, Callable[[Call, Values], Learner[Floats]]] = {
    "mean": learn_mean,
    "center": learn_mean,
    "scale": learn_scale,
    "poly": learn_poly,
    "ns": learn_knots,
    "bs": learn_knots,
}
_LOGICAL = ("&", "|", "!", "TRUE", "FALSE")
_WIDEST_COUNTED_RANGE = 1 << 16


def field_of(expr: Expr, fields: Mapping[str, Field]) -> Field:
    """Work out what an expression gives, or refuse it if its columns are of the wrong kind."""
    if isinstance(expr, Name):
        if expr.name not in fields:
            raise FormulaError(f"There is no column {expr.name!r}.{suggestion(expr.name, fields)}")
        return fields[expr.name]
    if not isinstance(expr, Call):
        return Field("number" if isinstance(expr, Number) else "text")
    function, operands = expr.function, _operands(expr)
    found = [field_of(operand, fields) for operand in operands]
    if function == "I":
        return found[0]
    widths = {field.width for field in found} - {None}
    if widths and function not in (*_ELEMENTWISE, "+", "*", "/", "^", "center", "scale"):
        raise FormulaError(f"{expr.text} needs a single column, not several.")
    if len(widths) > 1:
        raise FormulaError(f"{expr.text} combines different numbers of columns.")
    if function in FACTOR_FUNCTIONS:
        return Field("text", found[0].declared, dated=found[0].kind == "date" or found[0].dated)
    if function == "lower":
        if found[0].kind != "text":
            raise FormulaError(f"{expr.text} needs text, but {operands[0].text} is not text.")
        return Field("text", tuple(dict.fromkeys(map(_lower, found[0].declared))))
    if function in _COMPARISONS:
        _check_comparison(expr, *found)
        return Field("boolean")
    for operand, field in zip(operands, found, strict=True):
        if field.kind == "text":
            raise FormulaError(
                f"{expr.text} needs numbers, but {operand.text} holds text or categories. "
                f'Use it as a term by itself, or compare it: I({operand.source} == "label").'
            )
    if function in _LOGICAL:
        return Field("boolean")
    result = Field("number", single=any(f.single for f in found), width=next(iter(widths), None))
    if function == "poly":
        return replace(result, width=int(setting(expr, "degree")))
    if function in ("ns", "bs"):
        return replace(result, width=spline_width(expr))
    return (
        replace(result, kind="date") if function == "mean" and found[0].kind == "date" else result
    )


def _operands(call: Call) -> tuple[Expr, ...]:
    """List the arguments that have a value in each row, unlike settings such as df."""
    if call.function == "log" and (base := argument(call, "base")):
        return call.args[0], base
    return call.args[:1] if call.function in (*_LEARNERS, *FACTOR_FUNCTIONS) else call.args


def _check_comparison(call: Call, left: Field, right: Field) -> None:
    sides = list(zip(call.args, (left, right), strict=True))
    for (side, field), (other, other_field) in (sides, sides[::-1]):
        if field.kind != "text":
            continue
        if isinstance(side, Text) and other_field.kind == "date":
            _days(side.value)
        elif isinstance(side, Text) and other_field.kind != "text":
            raise FormulaError(
                f"{call.text} compares {other.text}, which is not text, with quoted text. "
                "Only text and date columns do that. Write a number, TRUE or FALSE without quotes."
            )
        elif call.function not in ("==", "!="):
            raise FormulaError(f"{call.text} orders text, which compares only by == and !=.")


def _days(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise FormulaError(f'{text!r} is not a date. Write one like "2024-01-31".') from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def is_condition(expr: Expr) -> bool:
    """Whether an expression is a comparison, or joins some by not, and, or."""
    return isinstance(expr, Call) and expr.function in (*_COMPARISONS, *_LOGICAL)


def reference_of(expr: Expr) -> Label | None:
    """Return the baseline chosen by `C(x, ref=)`, if any."""
    if not isinstance(expr, Call) or expr.function not in ("I", *FACTOR_FUNCTIONS):
        return None
    chosen: Label | None = setting(expr, "ref")
    return reference_of(expr.args[0]) if chosen is None else _whole_as_int(chosen)


def stateful_calls(exprs: Iterable[Expr]) -> list[list[Call]]:
    """Group the distinct calls that must learn into rounds, each needing only earlier ones."""
    rounds: dict[int, dict[Call, None]] = {}

    def rounds_needed(expr: Expr) -> int:
        if not isinstance(expr, Call):
            return 0
        inner = max(map(rounds_needed, _operands(expr)), default=0)
        if expr.function not in _LEARNERS or setting(expr, "raw"):
            return inner
        rounds.setdefault(inner, {})[expr] = None
        return inner + 1

    for expr in exprs:
        rounds_needed(expr)
    return [list(rounds[number]) for number in sorted(rounds)]


def learn(call: Call, state: State) -> Learner[tuple[float, ...]]:
    """Learn what a call needs. Its questions take a batch and the rows' counts, or None."""
    learned = yield from _LEARNERS[call.function](call, partial(_sample, call.args[0], dict(state)))
    if not np.isfinite(learned).all():
        raise DataError(f"{call.text} overflows. Rescale its column.")
    return tuple(learned.tolist())


def _sample(
    expr: Expr, state: State, batch: Batch, counts: Floats | None
) -> tuple[Floats, Floats | None]:
    if counts is not None and not counts.all():
        batch, counts = batch[counts > 0], counts[counts > 0]
    with np.errstate(all="ignore"):
        return _fill(_numbers(_value(expr, batch, state)), len(batch)).T, counts


def evaluate(expr: Expr, batch: Batch, state: State) -> Column:
    """Compute an expression, which `field_of` has accepted, on a batch of complete rows."""
    if isinstance(expr, Name):
        return batch.columns[expr.name]
    with np.errstate(all="ignore"):
        value = _value(expr, batch, state)
    if isinstance(value, Labels):
        return Labels(_fill(value.codes, len(batch)), value.labels)
    return _fill(_numbers(value), len(batch)).T


def _fill(values: Array, rows: int) -> Array:
    return values if values.shape[-1] == rows else np.repeat(values, rows, axis=-1)


def _value(expr: Expr, batch: Batch, state: State) -> Column:
    """Compute with rows along the last axis, and one row for a constant, so that all broadcast."""
    if isinstance(expr, Number):
        return np.array([expr.value], dtype=np.float64)
    if isinstance(expr, Text):
        return Labels(np.zeros(1, np.int8), (expr.value,))
    if isinstance(expr, Name):
        column = batch.columns[expr.name]
        value = column if isinstance(column, Labels) else column.T
    else:
        value = _apply(expr, batch, state)
    if len(batch) and not isinstance(value, Labels) and not np.isfinite(value).all():
        row = int(np.isfinite(np.atleast_2d(value)).all(axis=0).argmin())
        fault = "undefined" if np.isnan(value[..., row]).any() else "infinite"
        raise DataError(
            f"{expr.text} is {fault} in {batch.row_name(row)}. "
            "Correct or remove such rows, or change the term."
        )
    return value


def _apply(call: Call, batch: Batch, state: State) -> Column:
    function = call.function
    if function in ("TRUE", "FALSE"):
        return _truth(np.array([function == "TRUE"]))
    first, *rest = _operands(call)
    value = _value(first, batch, state)
    if function == "I":
        return value
    if function in FACTOR_FUNCTIONS:
        return as_labels(value)
    if function == "lower":
        return _recode(as_labels(value), _lower, {})
    if function in _COMPARISONS:
        return _truth(_compare(call, value, _value(rest[0], batch, state)))
    result = _numbers(value)
    if function in _LEARNERS:
        return _transform(call, result, state)
    if function == "!":
        return _truth(result == 0)
    if not rest:
        return _ELEMENTWISE[function](result)
    for operand in rest:
        step = function
        if isinstance(operand, Call) and (function, operand.function) in (("+", "-"), ("*", "/")):
            step, operand = operand.function, operand.args[0]
        result = _BINARY[step](result, _numbers(_value(operand, batch, state)))
    return _truth(result) if function in _LOGICAL else result


def _power(base: Floats, exponent: Floats) -> Floats:
    if exponent.shape == (1,) and exponent[0] in (1, 2):
        return base if exponent[0] == 1 else np.square(base)
    # np.power's vector code, and repeated products, lose last digits that polynomial fits need.
    return np.float_power(base, exponent)


_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": _power,
    "&": np.logical_and,
    "|": np.logical_or,
    "log": lambda values, base: np.log(values) / np.log(np.where(base > 0, base, np.nan)),
}


def _transform(call: Call, numbers: Floats, state: State) -> Floats:
    if setting(call, "raw"):
        powers = np.arange(1, setting(call, "degree") + 1)
        return np.stack([_power(numbers, power) for power in powers[:, None]])
    if call.function in ("ns", "bs"):
        return spline_columns(call, numbers, tuple(state[call.source]))
    learned = np.array(state[call.source])
    if call.function == "poly":
        return poly_columns(numbers, learned)
    if call.function == "mean":
        return learned
    centres, *scales = learned.reshape(-1, *numbers.shape[:-1], 1)
    centred: Floats = numbers - centres
    return centred / scales[0] if scales else centred


def _compare(call: Call, left: Column, right: Column) -> Bools:
    compare = _COMPARISONS[call.function]
    if isinstance(call.args[0], Text) and not isinstance(right, Labels):
        left = np.array([_days(call.args[0].value)])
    if isinstance(call.args[1], Text) and not isinstance(left, Labels):
        right = np.array([_days(call.args[1].value)])
    texts = _is_text(left), _is_text(right)
    if not any(texts):
        return compare(_numbers(left), _numbers(right))
    sides, mixed = (as_labels(left), as_labels(right)), not all(texts)
    loose = mixed or any(side.typed for side in sides)
    key = partial(loose_text, numeric=mixed) if loose else label_text
    places: dict[Label, int] = {}
    return compare(*(_recode(side, key, places).codes for side in sides))


def _is_text(column: Column) -> bool:
    return isinstance(column, Labels) and any(isinstance(label, str) for label in column.labels)


def _numbers(column: Column) -> Floats:
    if isinstance(column, Labels):
        return np.array(column.labels, dtype=np.float64).take(column.codes)
    return column.astype(np.float64, copy=False)


def _truth(holds: Array) -> Labels:
    return Labels(holds.astype(np.int8), (False, True))


def _lower(label: Label) -> Label:
    return label.lower() if isinstance(label, str) else label


def _recode(column: Labels, rename: Callable[[Label], Label], places: dict[Label, int]) -> Labels:
    """Rename labels, merging those that become alike and adding new ones to `places`."""
    lookup = [places.setdefault(rename(label), len(places)) for label in column.labels]
    return Labels(np.array([*lookup, -1]).take(column.codes), list(places))


def _whole_as_int(label: Label) -> Label:
    return int(label) if isinstance(label, float) and label.is_integer() else label


def as_labels(column: Column) -> Labels:
    """Treat a column's values as labels. Whole numbers become ints, and NaN is missing."""
    if isinstance(column, Labels):
        return column
    if column.dtype == bool:
        return _truth(column)
    low, high = (float(column.min()), float(column.max())) if len(column) else (0, np.inf)
    if high - low < _WIDEST_COUNTED_RANGE and max(-low, high) < 2**53:
        whole = column.astype(np.intp)
        if column.dtype.kind != "f" or (whole == column).all():
            whole -= int(low)
            present = np.bincount(whole) > 0
            labels = (np.flatnonzero(present) + int(low)).tolist()
            return Labels(whole if present.all() else (present.cumsum() - 1).take(whole), labels)
    values, codes = np.unique(column, return_inverse=True)
    if len(values) and np.isnan(values[-1]):
        values, codes = values[:-1], np.where(codes == len(values) - 1, -1, codes)
    if values.dtype.type is np.longdouble:  # long integers that had gaps
        return Labels(codes, [int(x) if x == np.floor(x) else float(x) for x in values])
    if values.dtype == np.float32:  # so that 0.1 is labelled 0.1
        values = np.where(values == np.rint(values), values, values.astype(str).astype(np.float64))
    return Labels(codes, [_whole_as_int(value) for value in values.tolist()])
