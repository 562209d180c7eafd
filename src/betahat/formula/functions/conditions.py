"""Comparisons, and logic with R's three values: true, false and missing."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial, reduce

import numpy as np

from betahat.base.arrays import Array, Bools
from betahat.base.errors import DataError, FormulaError
from betahat.base.levels import (
    MISSING_LEVEL,
    Label,
    Labelled,
    are_labelled,
    code_of,
    label_text,
    loose_text,
)
from betahat.formula.functions.record import Bound, Function, Parameter, as_tuple, number
from betahat.formula.functions.values import (
    as_labels,
    as_numbers,
    as_text,
    at_precision_of,
    exact_numbers,
    literals,
    spelled,
    truth,
)
from betahat.formula.nodes import Call, Expr, Text, columns_of
from betahat.sources.batch import Column, Field, Labels, is_missing

_COMPARISONS: dict[str, Callable[[Array, Array], Bools]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def _comparison_field(call: Bound, left: Field, right: Field) -> Field:
    for side, other, field in zip(call.operands, call.operands[::-1], (right, left), strict=True):
        if isinstance(side, Text):
            _check_quoted(call, side.value, other, field)
    return Field("boolean")


def _check_quoted(call: Bound, quoted: str, other: Expr, field: Field) -> None:
    """Refuse to compare quoted text with anything but text, or with dates unless it is one."""
    if field.kind == "date":
        days_of(quoted)
    elif field.kind != "text":
        raise FormulaError(
            f"{call.text} compares {other.text}, which is not text, with quoted text. "
            "Only text and date columns do that. Write a number, TRUE or FALSE without quotes."
        )


def _check_comparison(call: Bound, left: Field, right: Field) -> None:
    if not (left.dated and right.dated):
        _refuse_dated(call, left, right)
    sides = list(zip(call.operands, (left, right), strict=True))
    for (side, field), (_, other) in (sides, sides[::-1]):
        if field.kind != "text" or (isinstance(side, Text) and other.kind == "date"):
            continue
        if other.kind != "text" and not field.numbered:
            raise _text_with_number(call, side)
        has_codes = field.numbered and are_labelled(field.declared)
        if call.expr.function not in ("==", "!=") and not has_codes:
            raise FormulaError(f"{call.text} orders text, which compares only by == and !=.")


def _refuse_dated(call: Bound, *fields: Field) -> None:
    # Its labels are numbers of days, which no date in quotes would match.
    if any(field.dated for field in fields):
        raise FormulaError(f"{call.text} compares a factor of dates. Compare the dates themselves.")


def _text_with_number(call: Bound, text: Expr) -> FormulaError:
    return FormulaError(
        f"{call.text} compares {text.text}, which is text, with a value that is not. Put the "
        f"value in quotes, or convert the text: as.numeric({text.source})."
    )


def days_of(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise FormulaError(f'{text!r} is not a date. Write one like "2024-01-31".') from None
    # Rounded as a column's times are, so that equal times stay equal.
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    return since.days + since % timedelta(days=1) / timedelta(days=1)


def _compare(call: Bound, left: Column, right: Column) -> Labels:
    compare = _COMPARISONS[call.expr.function]
    if isinstance(call.operands[0], Text) and not isinstance(right, Labels):
        left = np.array([days_of(call.operands[0].value)])
    if isinstance(call.operands[1], Text) and not isinstance(left, Labels):
        right = np.array([days_of(call.operands[1].value)])
    if _is_text(left) and _is_text(right) and call.expr.function in ("==", "!="):
        return truth(
            _same_text(call, as_labels(left), as_labels(right)) == (compare is operator.eq)
        )
    x, y = _as_comparable(call, left), _as_comparable(call, right)
    if not columns_of(call.operands[0]):
        x = at_precision_of(y, exact_numbers(x))
    elif not columns_of(call.operands[1]):
        y = at_precision_of(x, exact_numbers(y))
    return truth(compare(exact_numbers(x), exact_numbers(y)))


def _as_comparable(call: Bound, column: Column) -> Array:
    """Give a column's numbers, or its labels parsed as numbers; NaN for other labels."""
    if not isinstance(column, Labels):
        return column
    numbers = _label_numbers(column)
    if call.expr.function not in ("==", "!="):
        for code in np.unique(column.codes[np.isnan(numbers) & (column.codes >= 0)]):
            if (label := column.labels[code]) != MISSING_LEVEL:
                raise DataError(f"{call.text} needs numbers, but meets {label!r}. Correct it.")
    return numbers


def _label_numbers(column: Labels) -> Array:
    """Parse labels as numbers. New rows may hold a factor's booleans as text."""
    truths = {"true": True, "false": False}
    labels = [truths.get(x.lower(), x) if type(x) is str else x for x in column.labels]
    return spelled(Labels(column.codes, labels))


def _same_text(call: Bound, left: Labels, right: Labels) -> Bools:
    for operand, column in zip(call.operands, (right, left), strict=True):
        if isinstance(operand, Text):
            return matched(column, [operand.value]).codes >= 0
    key: Callable[[Label], Label] = loose_text if left.typed or right.typed else label_text
    if are_labelled(left.labels) and are_labelled(right.labels):
        key = code_of
    known: dict[Label, int] = {}
    x, y = (side.codes_in(known, map(key, side.labels)) for side in (left, right))
    return np.asarray(x == y)


def _is_text(column: Column) -> bool:
    return isinstance(column, Labels) and any(isinstance(label, str) for label in column.labels)


def _logical(call: Bound, *fields: Field) -> Field:
    number(call, *fields)
    return Field("boolean")


def _and_or(decisive: bool, call: Bound, *values: Column) -> Labels:
    """Compute "or" if `decisive` is True, and "and" if it is False, with missing values as in R."""
    numbers = list(map(as_numbers, values))
    decided = reduce(np.logical_or, (np.abs(x) > 0 if decisive else x == 0 for x in numbers))
    unknown = reduce(np.logical_or, map(np.isnan, numbers)) & ~decided
    result = truth(decided == decisive)
    result.codes[unknown] = -1
    return result


def _membership_field(call: Bound, field: Field) -> Field:
    for word in (x for x in as_tuple(call.settings["table"]) if isinstance(x, str)):
        _check_quoted(call, word, call.operands[0], field)
    return Field("boolean")


def _check_membership(call: Bound, field: Field) -> None:
    _refuse_dated(call, field)
    only_text = all(isinstance(x, str) for x in as_tuple(call.settings["table"]))
    if field.kind == "text" and not (only_text or field.numbered):
        raise _text_with_number(call, call.operands[0])


def _is_in(call: Bound, value: Column) -> Labels:
    table = as_tuple(call.settings["table"])
    words = [x for x in table if isinstance(x, str)]
    numbers = [x for x in table if not isinstance(x, str)]
    if not isinstance(value, Labels):
        wanted = at_precision_of(value, literals([*numbers, *map(days_of, words)]))
        return truth(np.isin(exact_numbers(value), wanted))
    found = matched(value, words).codes >= 0
    return truth(found | np.isin(_label_numbers(value), literals(numbers)) if numbers else found)


def matched(column: Labels, wanted: Sequence[Label]) -> Labels:
    """Recode a column to indices in `wanted`, matching as == does; other values become missing."""
    numeric = not all(isinstance(x, str) for x in (*wanted, *column.labels))
    key = partial(loose_text, numeric=numeric) if numeric or column.typed else label_text
    indices = {key(label): index for index, label in enumerate(wanted)}
    given = {label: index for index, label in enumerate(wanted)}
    names = set(column.labels) if are_labelled(column.labels) else set()

    def index_of(label: Label) -> int:
        if not isinstance(label, Labelled):
            return indices.get(key(label), -1)
        spellings = [label, label.value_label, label.code, label_text(label.code)]
        # Quoted text is a code only if it is no level's name.
        return next(
            (given[x] for x in spellings if x in given and (x == label or x not in names)), -1
        )

    return Labels(np.array([*map(index_of, column.labels), -1]).take(column.codes), wanted)


def _branches(test: Column) -> tuple[Bools, Bools]:
    numbers = as_numbers(test)
    return np.abs(numbers) > 0, numbers == 0


def _ifelse_field(call: Bound, test: Field, *branches: Field) -> Field:
    number(replace(call, operands=call.operands[:1]), test)
    pairs = zip(call.operands[1:], branches, strict=True)
    kinds = {field.kind for operand, field in pairs if operand != Call("NA", ())}
    if "text" in kinds:
        return Field("text", numbered=all(own.numbered for own in branches if own.kind == "text"))
    single = any(field.single for field in branches)
    return Field(kinds.pop() if len(kinds) == 1 else "number", single=single)


def _ifelse(call: Bound, test: Column, *branches: Column) -> Column:
    given = [
        x
        for operand, x in zip(call.operands[1:], branches, strict=True)
        if operand != Call("NA", ())
    ]
    has_text = any(map(_is_text, given))
    if not has_text and not (given and all(isinstance(x, Labels) for x in given)):
        return np.select(_branches(test), list(map(exact_numbers, branches)), np.nan)
    known: dict[Label, int] = {}

    def rename(label: Label) -> Label:
        return as_text(label) if has_text and not isinstance(label, str) else label

    codes = [x.codes_in(known, map(rename, x.labels)) for x in map(as_labels, branches)]
    return Labels(np.select(_branches(test), codes, -1), list(known))


def _connective(decisive: bool) -> Function:
    compute = partial(_and_or, decisive)
    return Function(compute, _logical, variadic=True, missing="decides", condition=True)


def _constant(value: bool) -> Function:
    return Function(lambda call: truth(np.array([value])), _logical, (), condition=True)


VALUES = Parameter(
    'a list of values, as in c("a", "b") or c(1, 2)',
    lambda value: value != () and all(isinstance(x, str | float | int) for x in as_tuple(value)),
)

_COMPARISON = Function(
    _compare,
    _comparison_field,
    ("x", "y"),
    condition=True,
    compares=True,
    check_fit=_check_comparison,
)

CONDITIONS = {
    "%in%": Function(
        _is_in,
        _membership_field,
        parameters={"table": VALUES},
        missing="never",
        condition=True,
        compares=True,
        check_fit=_check_membership,
    ),
    "is.na": Function(
        lambda call, value: truth(is_missing(value if isinstance(value, Labels) else value.T)),
        lambda call, field: Field("boolean"),
        matrices=True,
        missing="never",
        sees_gaps=True,
    ),
    "ifelse": Function(
        _ifelse, _ifelse_field, ("test", "yes", "no"), missing="decides", uses=_branches
    ),
    **dict.fromkeys(_COMPARISONS, _COMPARISON),
    "!": Function(lambda call, x: truth(as_numbers(x) == 0), _logical, condition=True),
    "&": _connective(decisive=False),
    "|": _connective(decisive=True),
    "TRUE": _constant(True),
    "FALSE": _constant(False),
}
