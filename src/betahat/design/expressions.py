"""The type of an expression, what it must learn from the rows, and its value on a batch."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.base.errors import DataError, FormulaError, suggestion
from betahat.engine.quantiles import Learner
from betahat.formula import Bound, Call, Expr, Name, Number, Text, bind, walk
from betahat.formula.calls import constant_of
from betahat.formula.functions import FUNCTIONS
from betahat.formula.functions.record import as_tuple
from betahat.formula.functions.values import as_labels, as_numbers, literals
from betahat.sources.batch import Batch, Column, Field, Labels, is_missing

__all__ = [
    "UNFILLED",
    "State",
    "as_labels",
    "evaluate",
    "evaluate_offset",
    "field_of",
    "is_condition",
    "learn",
    "remembered",
    "require_sensible",
    "stateful_calls",
    "unfilled",
    "value_sources",
    "with_state",
]

# What each transform learned, by the `source` of its call.
State: TypeAlias = Mapping[str, tuple[float, ...]]
# Before the name under which a batch keeps an imputed column as it came.
UNFILLED = "\0unfilled "


def unfilled(batch: Batch) -> Batch:
    """Give back a batch's gaps, if they were filled in."""
    columns = batch.columns
    own = (name for name in columns if not name.startswith(UNFILLED))
    return Batch({name: columns.get(UNFILLED + name, columns[name]) for name in own}, batch.rows)


def field_of(expr: Expr, fields: Mapping[str, Field]) -> Field:
    """Work out what an expression gives, or refuse it if its columns are of the wrong kind."""
    if isinstance(expr, Name):
        if expr.name not in fields:
            raise FormulaError(f"There is no column {expr.name!r}.{suggestion(expr.name, fields)}")
        return fields[expr.name]
    if not isinstance(expr, Call):
        return Field("number" if isinstance(expr, Number) else "text")
    call = bind(expr)
    found = [field_of(operand, fields) for operand in call.operands]
    for summary in map(bind, call.summaries):
        field_of(Call("mean", summary.operands), fields)  # all summaries take what a mean does
    widths = {field.width for field in found} - {None}
    if widths and not call.function.matrices:
        raise FormulaError(f"{expr.text} needs a single column, not several.")
    if len(widths) > 1:
        raise FormulaError(f"{expr.text} combines different numbers of columns.")
    return call.function.result(call, *found)


def require_sensible(expr: Expr, fields: Mapping[str, Field]) -> None:
    """Refuse what may be scored but not fitted, such as comparing text with a number."""
    if isinstance(expr, Call):
        call = bind(expr)
        for operand in (*call.operands, *call.summaries):
            require_sensible(operand, fields)
        if call.function.check_fit:
            call.function.check_fit(call, *(field_of(operand, fields) for operand in call.operands))


def is_condition(expr: Expr) -> bool:
    """Whether an expression is a call that gives true or false, such as a comparison."""
    return isinstance(expr, Call) and bind(expr).function.condition


def remembered(exprs: Iterable[Expr], fields: Mapping[str, Field]) -> State:
    """Give the state that needs no rows, such as the declared levels that as.numeric numbers."""
    state = {}
    for part in (part for expr in exprs for part in walk(expr)):
        function = FUNCTIONS.get(part.function) if isinstance(part, Call) else None
        if isinstance(part, Call) and function and function.remembers:
            column = part.args[0]
            if isinstance(column, Name) and (kept := function.remembers(fields[column.name])):
                state[part.source] = kept
    return state


def stateful_calls(exprs: Iterable[Expr], known: Container[str] = ()) -> list[list[Call]]:
    """Group the distinct calls that must learn into rounds, each needing only earlier ones.

    Calls whose source is `known` have learned already.
    """
    rounds: dict[int, dict[Call, None]] = {}

    def rounds_needed(expr: Expr) -> int:
        if not isinstance(expr, Call):
            return 0
        call = bind(expr)
        inner = max(map(rounds_needed, (*call.operands, *call.summaries)), default=0)
        if not call.learning or expr.source in known:
            return inner
        rounds.setdefault(inner, {})[expr] = None
        return inner + 1

    for expr in exprs:
        rounds_needed(expr)
    return [list(rounds[number]) for number in sorted(rounds)]


def learn(expr: Call, state: State) -> Learner[tuple[float, ...]]:
    """Learn what a call needs. Its questions take a batch and the rows' counts, or None."""
    call = bind(expr)
    assert call.learning and call.learning.learn
    learned = yield from call.learning.learn(call, partial(_sample, call.operands[0], dict(state)))
    numbers = np.hstack(learned)
    if not np.isfinite(numbers).all():
        raise DataError(f"{call.text} overflows. Rescale its column.")
    return tuple(numbers.tolist())


def _sample(
    expr: Expr, state: State, batch: Batch, counts: Floats | None
) -> tuple[Floats, Floats | None]:
    """Give the values that are not missing, and their counts."""
    if counts is not None and not counts.all():
        batch, counts = batch[counts > 0], counts[counts > 0]
    with np.errstate(all="ignore"):
        value, gaps = _value(expr, batch, state, None)
    numbers = _fill(as_numbers(value), len(batch)).T
    if gaps is None:
        return numbers, counts
    present = ~is_missing(numbers)
    return numbers[present], None if counts is None else counts[present]


def with_state(expr: Call, state: State) -> Bound:
    """Bind a call, and give it what it has learned."""
    call = bind(expr)

    def filled(setting: object) -> object:
        parts = as_tuple(setting)
        if not any(isinstance(part, Call) for part in parts):
            return setting
        return tuple(x for p in parts for x in (state[p.source] if isinstance(p, Call) else (p,)))

    if call.summaries:
        call = replace(call, settings={name: filled(x) for name, x in call.settings.items()})
    if learning := call.learning:
        call = replace(call, learned=learning.restore(np.array(state[expr.source])))
    elif call.function.remembers and expr.source in state:
        call = replace(call, learned=np.array(state[expr.source]))
    return call


def evaluate(expr: Expr, batch: Batch, state: State) -> Column:
    """Compute an expression that `field_of` has accepted. A missing value is NaN, or code -1."""
    if isinstance(expr, Name):
        return batch.columns[expr.name]
    with np.errstate(all="ignore"):
        value = _value(expr, batch, state, None)[0]
    if isinstance(value, Labels):
        return Labels(_fill(value.codes, len(batch)), value.labels)
    return _fill(as_numbers(value), len(batch)).T


def evaluate_offset(expr: Expr, batch: Batch, state: State) -> Column:
    """Compute an offset for a prediction, in which the log of no exposure is -inf."""
    try:
        return evaluate(expr, batch, state)
    except DataError:
        with np.errstate(all="ignore"):
            unexposed = _is_log_of_zero(expr, batch, state)
            values = as_numbers(_value(expr, batch, state, ~unexposed)[0])
        return np.where(unexposed, -np.inf, values)


def _is_log_of_zero(expr: Expr, batch: Batch, state: State) -> Bools:
    """Mark the rows in which an expression is, or adds, the logarithm of zero."""
    marked = np.zeros(len(batch), bool)
    if not isinstance(expr, Call):
        return marked
    operands = bind(expr).operands
    if expr.function in ("log", "log2", "log10"):
        return np.asarray(as_numbers(evaluate(operands[0], batch, state)) == 0)
    added = {"+": operands, "I": operands, "-": operands[:-1]}.get(expr.function, ())
    return reduce(np.logical_or, (_is_log_of_zero(x, batch, state) for x in added), marked)


def _fill(values: Array, rows: int) -> Array:
    return values if values.shape[-1] == rows else np.repeat(values, rows, axis=-1)


def _value(
    expr: Expr, batch: Batch, state: State, used: Bools | None
) -> tuple[Column, Bools | None]:
    """Compute a value, and mark where it is missing, if anywhere.

    Rows lie along the last axis, and a constant has one, so that all broadcast. A value that is
    undefined or infinite is refused, except outside the rows `used`.
    """
    if isinstance(expr, Number):
        return literals(as_tuple(constant_of(expr))), None
    if isinstance(expr, Text):
        return Labels(np.zeros(1, np.int8), (expr.value,)), None
    excused: Bools | bool = True  # where NaN means missing, and not undefined
    if isinstance(expr, Name):
        column = batch.columns[expr.name]
        value = column if isinstance(column, Labels) else column.T
    else:
        value, excused = _apply(with_state(expr, state), batch, state, used)
    if isinstance(value, Labels):
        return value, value.codes < 0 if value.codes.min(initial=0) < 0 else None
    if not len(batch) or np.isfinite(value).all():
        return value, None
    columns = np.atleast_2d(value)
    blank, not_finite = np.isnan(columns).any(axis=0), ~np.isfinite(columns).all(axis=0)
    wrong = not_finite & ~(blank & excused) & (True if used is None else used)
    if wrong.any():
        row = int(wrong.argmax())
        fault = "undefined" if _fill(blank, len(batch))[row] else "infinite"
        raise DataError(
            f"{expr.text} is {fault} in {batch.row_name(row)}. "
            "Correct or remove such rows, or change the term."
        )
    return _blanked(value, not_finite), not_finite


def _apply(
    call: Bound, batch: Batch, state: State, used: Bools | None
) -> tuple[Column, Bools | bool]:
    """Compute a call, and say where its function's rule lets it be missing."""
    function = call.function
    if function.summary:
        return call.learned, False
    if function.sees_gaps:
        if isinstance(operand := call.operands[0], Name):
            column = batch.columns.get(UNFILLED + operand.name, batch.columns[operand.name])
            return function.compute(call, column if isinstance(column, Labels) else column.T), True
        batch = unfilled(batch)
    found = [_value(operand, batch, state, used) for operand in call.operands[:1]]
    uses = function.uses(found[0][0]) if function.uses else None
    for place, operand in enumerate(call.operands[1:]):
        own = used if uses is None else uses[place] & (True if used is None else used)
        found.append(_value(operand, batch, state, own))
    values = [value for value, _ in found]
    if function.compares:
        values = [_as_stored(x, own, batch) for x, own in zip(call.operands, values, strict=True)]
    value = function.compute(call, *values)
    gaps = [own for _, own in found if own is not None]
    if not gaps:
        return value, call.missing != "spreads"
    lacking = reduce(np.logical_or, gaps)
    if call.missing in ("spreads", "adds"):
        value = _blanked(value, lacking)
    return value, lacking if call.missing == "spreads" else True


def _as_stored(expr: Expr, value: Column, batch: Batch) -> Column:
    """Round what was computed from float32 columns alone to the precision that they have."""
    if isinstance(value, Labels) or value.dtype != np.float64:
        return value
    columns = (batch.columns[name] for name in value_sources(expr))
    dtypes = {own.dtype.type for own in columns if not isinstance(own, Labels)} - {np.bool_}
    return value.astype(np.float32) if dtypes == {np.float32} else value


def value_sources(expr: Expr) -> list[str]:
    """Name the columns that a value comes from, which the test of ifelse and a summary are not."""
    if isinstance(expr, Call):
        call = bind(expr)
        sources = () if call.function.summary else call.operands[bool(call.function.uses) :]
        return [name for operand in sources for name in value_sources(operand)]
    return [expr.name] if isinstance(expr, Name) else []


def _blanked(value: Column, rows: Bools) -> Column:
    if isinstance(value, Labels):
        return replace(value, codes=np.where(rows, np.intp(-1), value.codes))
    return np.where(rows, np.nan, value)
