"""Functions that convert a column: to numbers or text, to the parts of a date, or by cbind()."""

import math
from collections.abc import Callable
from functools import partial
from hashlib import blake2b

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError, FormulaError
from betahat.base.levels import Label, are_labelled, label_text, to_15_digits
from betahat.formula.functions.record import Bound, ColumnSpace, Function, Learning
from betahat.formula.functions.values import (
    as_labels,
    as_numbers,
    as_text,
    exact_numbers,
    relabelled,
    spelled,
)
from betahat.formula.nodes import Call
from betahat.sources.batch import Column, Field, Labels


def _number_field(call: Bound, field: Field) -> Field:
    (operand,) = call.operands
    is_computed = isinstance(operand, Call) and operand.function != "as.character"
    if field.kind == "text" and is_computed and not _wraps_factor(call):
        raise FormulaError(
            f"{call.text} is ambiguous. To number the levels that occur, write "
            f"as.numeric(factor({operand.source})); for the numbers that its labels spell, "
            f"as.numeric(as.character({operand.source})); for the numbers of intervals, "
            "cut(x, breaks, labels=FALSE)."
        )
    return Field("number", single=field.single)


def _wraps_factor(call: Bound) -> bool:
    (operand,) = call.operands
    return isinstance(operand, Call) and operand.function in ("factor", "as.factor")


def _label_hash(label: Label) -> float:
    """Hash a label to a whole number, since what a function learns is stored as numbers."""
    digest = blake2b(label_text(label).encode(errors="replace"), digest_size=6).digest()
    return float(int.from_bytes(digest))


def _declared_levels(field: Field) -> tuple[float, ...]:
    # Labelled codes are numbers already.
    has_codes = field.numbered and are_labelled(field.declared)
    return tuple(map(_label_hash, field.declared)) if field.kind == "text" and not has_codes else ()


def _as_numeric(call: Bound, value: Column) -> Array:
    if call.learned is not None:
        column = as_labels(value)
        indices = {key: index for index, key in enumerate(call.learned.tolist(), start=1)}
        numbers = [
            indices.get(_label_hash(label))
            or indices.get(_label_hash(to_15_digits(label)), math.nan)
            for label in column.labels
        ]
        return as_numbers(Labels(column.codes, numbers))
    return spelled(value) if isinstance(value, Labels) else value


def _text_field(call: Bound, field: Field) -> Field:
    if field.kind == "date" or field.dated:
        raise FormulaError(f"For a level for each date, write C({call.operands[0].source}).")
    return Field("text")


def _successes(call: Bound, *values: Column) -> Floats:
    counts = np.array(np.broadcast_arrays(*map(as_numbers, values)))
    wrong = ((counts < 0) | (counts % 1 > 0)).any(axis=0)
    if wrong.any():
        successes, failures = counts[:, wrong.argmax()]
        raise DataError(
            f"{call.text} is {successes:g} and {failures:g} in a row, but successes and failures "
            "must be whole numbers and not negative. Correct the columns."
        )
    return np.where(counts.any(axis=0), counts[0], np.nan)


_to_number = partial(
    Function,
    result=_number_field,
    missing="adds",
    remembers=_declared_levels,
    learning=Learning(None, np.asarray, _wraps_factor),
)

CONVERSIONS = {
    "cbind": Function(_successes, operands=("successes", "failures"), missing="adds"),
    **dict.fromkeys(
        ("as.numeric", "as.double"),
        _to_number(
            _as_numeric, span=lambda call, width: ColumnSpace([(call.operands[0], 1)], False)
        ),
    ),
    "as.integer": _to_number(
        lambda call, x: np.trunc(exact_numbers(_as_numeric(call, x))), jumps=True
    ),
    "as.character": Function(lambda call, value: relabelled(value, as_text), _text_field),
}


def _date_part_field(call: Bound, field: Field) -> Field:
    if field.kind != "date":
        raise FormulaError(
            f"{call.text} needs dates, but {call.operands[0].text} does not hold them. Convert "
            "the column to dates."
        )
    return Field("number")


def _date_part(pick: Callable[[Array], Array]) -> Function:
    def compute(call: Bound, value: Column) -> Floats:
        # Days held as floats may fall just short of the hour that they stand for.
        times = np.rint(as_numbers(value) * 86_400e3).astype("datetime64[ms]")
        return pick(times).astype(np.float64)

    return Function(compute, _date_part_field, jumps=True)


def _since_1970(times: Array, unit: str) -> Array:
    return times.astype(f"datetime64[{unit}]").view(np.int64)


DATES = {
    "year": _date_part(lambda times: _since_1970(times, "Y") + 1970),
    "quarter": _date_part(lambda times: _since_1970(times, "M") % 12 // 3 + 1),
    "month": _date_part(lambda times: _since_1970(times, "M") % 12 + 1),
    "weekday": _date_part(lambda times: (_since_1970(times, "D") + 3) % 7 + 1),  # Monday is 1
    "hour": _date_part(lambda times: _since_1970(times, "h") % 24),
}
