"""Comparisons, and logic with R's three values: true, false and missing."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial, reduce

import numpy as np

from betahat.arrays import Array, Bools
from betahat.errors import FormulaError
from betahat.formula.functions.record import Bound, Function, Parameter, as_tuple, number
from betahat.formula.functions.values import as_labels, as_numbers, recode, truth
from betahat.formula.nodes import Call, Text
from betahat.levels import Label, label_text, loose_text
from betahat.sources.batch import Column, Field, Labels, is_missing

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


def _membership_field(call: Bound, field: Field) -> Field:
    for word in (x for x in as_tuple(call.settings["table"]) if isinstance(x, str)):
        if field.kind == "date":
            _days(word)
        elif field.kind != "text":
            raise FormulaError(
                f"{call.text} compares {call.operands[0].text}, which is not text, with quoted "
                "text. Write a number, TRUE or FALSE without quotes."
            )
    return Field("boolean")


def _is_in(call: Bound, value: Column) -> Labels:
    table = as_tuple(call.settings["table"])
    if not isinstance(value, Labels):
        return truth(np.isin(value, [_days(x) if isinstance(x, str) else x for x in table]))
    return truth(matched(value, table).codes >= 0)


def matched(column: Labels, wanted: Sequence[Label]) -> Labels:
    """Recode a column to places in `wanted`, matching as == does; other values become missing."""
    numeric = not all(isinstance(x, str) for x in (*wanted, *column.labels))
    key = partial(loose_text, numeric=numeric) if numeric or column.typed else label_text
    places = {key(label): place for place, label in enumerate(wanted)}
    lookup = [places.get(key(label), -1) for label in column.labels]
    return Labels(np.array([*lookup, -1]).take(column.codes), wanted)


def _branches(test: Column) -> tuple[Bools, Bools]:
    numbers = as_numbers(test)
    return np.abs(numbers) > 0, numbers == 0


def _choice_field(call: Bound, test: Field, *branches: Field) -> Field:
    number(replace(call, operands=call.operands[:1]), test)
    pairs = zip(call.operands[1:], branches, strict=True)
    kinds = {field.kind for operand, field in pairs if operand != Call("NA", ())}
    if "text" in kinds:
        return Field("text")
    single = any(field.single for field in branches)
    return Field(kinds.pop() if len(kinds) == 1 else "number", single=single)


def _choose(call: Bound, test: Column, *branches: Column) -> Column:
    given = [
        x
        for operand, x in zip(call.operands[1:], branches, strict=True)
        if operand != Call("NA", ())
    ]
    has_text = any(map(_is_text, given))
    if not has_text and not (given and all(isinstance(x, Labels) for x in given)):
        return np.select(_branches(test), list(map(as_numbers, branches)), np.nan)
    places: dict[Label, int] = {}
    rename = label_text if has_text else lambda label: label
    codes = [recode(as_labels(branch), rename, places).codes for branch in branches]
    return Labels(np.select(_branches(test), codes, -1), list(places))


def _constant(value: bool) -> Function:
    return Function(lambda call: truth(np.array([value])), _logical, (), condition=True)


VALUES = Parameter(
    'a list of values, as in c("a", "b") or c(1, 2)',
    lambda value: value != () and all(isinstance(x, str | float | bool) for x in as_tuple(value)),
)

CONDITIONS = {
    "%in%": Function(
        _is_in, _membership_field, parameters={"table": VALUES}, missing="never", condition=True
    ),
    "is.na": Function(
        lambda call, value: truth(is_missing(value if isinstance(value, Labels) else value.T)),
        lambda call, field: Field("boolean"),
        matrices=True,
        missing="never",
        sees_gaps=True,
    ),
    "ifelse": Function(
        _choose, _choice_field, ("test", "yes", "no"), missing="decides", uses=_branches
    ),
    **dict.fromkeys(_COMPARISONS, Function(_compare, _comparable, ("x", "y"), condition=True)),
    "!": Function(lambda call, x: truth(as_numbers(x) == 0), _logical, condition=True),
    "&": Function(
        partial(_join, False), _logical, variadic=True, missing="decides", condition=True
    ),
    "|": Function(partial(_join, True), _logical, variadic=True, missing="decides", condition=True),
    "TRUE": _constant(True),
    "FALSE": _constant(False),
}
