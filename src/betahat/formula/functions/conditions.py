"""Comparisons, and logic with R's three values: true, false and missing."""

import operator
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial, reduce

import numpy as np

from betahat.arrays import Array, Bools
from betahat.errors import FormulaError
from betahat.formula.functions.record import Bound, Function, number
from betahat.formula.functions.values import as_labels, as_numbers, recode, truth
from betahat.formula.nodes import Text
from betahat.levels import Label, label_text, loose_text
from betahat.sources.batch import Column, Field, Labels

_COMPARISONS: dict[str, Callable[[Array, Array], Bools]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _comparable(call: Bound, left: Field, right: Field) -> Field:
    sides = list(zip(call.operands, (left, right), strict=True))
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
        elif call.expr.function not in ("==", "!="):
            raise FormulaError(f"{call.text} orders text, which compares only by == and !=.")
    return Field("boolean")


def _days(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise FormulaError(f'{text!r} is not a date. Write one like "2024-01-31".') from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400


def _compare(call: Bound, left: Column, right: Column) -> Labels:
    compare = _COMPARISONS[call.expr.function]
    if isinstance(call.operands[0], Text) and not isinstance(right, Labels):
        left = np.array([_days(call.operands[0].value)])
    if isinstance(call.operands[1], Text) and not isinstance(left, Labels):
        right = np.array([_days(call.operands[1].value)])
    texts = _is_text(left), _is_text(right)
    if not any(texts):
        return truth(compare(as_numbers(left), as_numbers(right)))
    sides, mixed = (as_labels(left), as_labels(right)), not all(texts)
    loose = mixed or any(side.typed for side in sides)
    key = partial(loose_text, numeric=mixed) if loose else label_text
    places: dict[Label, int] = {}
    return truth(compare(*(recode(side, key, places).codes for side in sides)))


def _is_text(column: Column) -> bool:
    return isinstance(column, Labels) and any(isinstance(label, str) for label in column.labels)


def _logical(call: Bound, *fields: Field) -> Field:
    number(call, *fields)
    return Field("boolean")


def _join(decisive: bool, call: Bound, *values: Column) -> Labels:
    """Join by "or" if one true operand decides the result, and by "and" if one false does."""
    numbers = list(map(as_numbers, values))
    decided = reduce(np.logical_or, (np.abs(x) > 0 if decisive else x == 0 for x in numbers))
    unknown = reduce(np.logical_or, map(np.isnan, numbers)) & ~decided
    result = truth(decided == decisive)
    result.codes[unknown] = -1
    return result


def _constant(value: bool) -> Function:
    return Function(lambda call: truth(np.array([value])), _logical, (), condition=True)


CONDITIONS = {
    **dict.fromkeys(_COMPARISONS, Function(_compare, _comparable, ("x", "y"), condition=True)),
    "!": Function(lambda call, x: truth(as_numbers(x) == 0), _logical, condition=True),
    "&": Function(partial(_join, False), _logical, variadic=True, condition=True),
    "|": Function(partial(_join, True), _logical, variadic=True, condition=True),
    "TRUE": _constant(True),
    "FALSE": _constant(False),
}
