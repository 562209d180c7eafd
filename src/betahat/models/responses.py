"""Look at a response, to choose the model that suits it or refuse one that does not."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.errors import DataError, counted
from betahat.base.levels import Label
from betahat.design import Rows, prepare
from betahat.design.census import usable
from betahat.design.expressions import as_labels, evaluate, field_of, remembered, stateful_calls
from betahat.design.learn.drop_separating import without_separating_columns
from betahat.design.learn.opening import completeness_of
from betahat.design.plan import expand
from betahat.design.roles import Roles, is_pair, with_trials
from betahat.formula import Call, Formula, Name, Terms, parse
from betahat.sources import Batch, Table

# Signs of a measurement: more values than a scale from 0 to 10 in halves, and few rows for each.
_MANY_VALUES, _FEW_ROWS_EACH = 21, 5
_FEW_VALUES = 5  # which may well be codes or doses, however few the rows


@dataclass(frozen=True)
class _Few:
    """Up to three of the values in a column."""

    values: frozenset[Label]

    def merge(self, other: "_Few") -> "_Few":
        return self if len(self.values) > 2 else _Few(self.values | other.values)


def choose_model(formula: str, table: Table, roles: Roles) -> tuple[str, str]:
    """Return the model that suits the response in the usable rows, and why."""
    parsed = parse(formula)
    if roles.trials or is_pair(parsed.response):
        return "logit", "trials are given"
    name, field = parsed.response.text, field_of(parsed.response, table.fields)
    if counts_over_exposure(formula, table, roles):
        return "poisson", f"{name} holds counts, and the offset is the log of an exposure"
    if has_two_values(formula, table, roles):
        return "logit", f"{name} has two values"
    if field.kind in ("number", "date"):
        return "ols", f"{name} is a number"
    reason = f"{name} has more than two classes"
    if field.ordered:
        reason += '. It ignores their order, which model="ordinal" would use'
    return "multinomial", reason


@contextmanager
def prepare_classes(
    formula: str, data: object, roles: Roles, *, can_separate: bool = False
) -> Iterator[Rows]:
    """Prepare rows for a model of classes in no order, refusing a measurement.

    With `can_separate`, the model would let a column of a few rows rule a class out.
    """
    with prepare(formula, data, roles, response="classes") as rows:
        refuse_measurement(rows)
        codes = range(len(rows.design.classes))
        if can_separate:
            rows = without_separating_columns(rows, lambda block: [block.y == k for k in codes])
        yield rows


def prepared(
    formula: str,
    table: Table,
    roles: Roles,
    *,
    classifies: bool,
    penalized: bool = False,
    reml: bool = False,
) -> AbstractContextManager[Rows]:
    """Prepare rows for `refit`. A classifier of trials takes its response as a number."""
    if classifies:
        roles = with_trials(parse(formula).response, roles)
    classes = classifies and not roles.trials
    most = limits.PENALIZED_COLUMNS if penalized else limits.COEFFICIENTS
    return prepare(
        formula,
        table,
        roles,
        most=most,
        response="classes" if classes else "number",
        absorbs=True,
        reml=reml,
        instrumented=True,
    )


def refuse_classes(rows: Rows, model: str, others: str) -> None:
    """Refuse a response of two classes, where a model cannot count them as 0 and 1."""
    if (response := rows.design.response).levels:
        raise DataError(
            f"{model} needs a numeric response, but {response.expr.text!r} has classes. "
            f"Use {others}."
        )


def refuse_measurement(rows: Rows) -> None:
    """Refuse numbers as classes on two of three signs: fractions, many values, few rows each."""
    response, nobs = rows.design.response.expr, rows.census.nobs
    field = field_of(response, rows.table.fields)
    if field.kind != "number" and not (isinstance(response, Name) and field.typed):
        return
    try:  # a file's classes keep their text, such as $1,200.50
        values = [float(str(x).replace(",", "").strip(" $€£¥%")) for x in rows.design.classes]
    except ValueError:
        return
    has_fractions = any(value % 1 for value in values)
    signs = has_fractions, len(values) > _MANY_VALUES, nobs < _FEW_ROWS_EACH * len(values)
    if len(values) > _FEW_VALUES and sum(signs) > 1:
        raise DataError(
            f"This model predicts classes, but {response.text!r} looks like a measurement: it has "
            f"{len(values):,} different numbers in {counted(nobs, 'row')}. Use ols or "
            f"knn_regression; or, if each is a class, write C({response.source})."
        )


def has_two_values(formula: str, table: Table, roles: Roles) -> bool:
    """Whether the response takes just two values in the usable rows."""
    parsed = parse(formula)
    response, in_use = parsed.response, _usable_rows(parsed, table, roles)
    if stateful_calls([response]):
        return field_of(response, table.fields).kind not in ("number", "date")
    state = remembered([response], table.fields)

    def few(batch: Batch) -> _Few:
        # A measurement shows itself in the first rows, which saves looking at the rest.
        for rows in (batch[:64], batch):
            rows = in_use(rows)
            values: set[Label] = set()
            if len(rows):
                column = as_labels(evaluate(response, rows, state))
                values = {column.labels[code] for code in np.unique(column.codes)[:3]}
            if len(values) > 2:
                break
        return _Few(frozenset(values))

    # The rest of a file need not be read once a third value is seen.
    found = _Few(frozenset())
    for more in [engine.reduce(table, few)] if table.remote else engine.in_order(table, few):
        if len((found := engine.merge(found, more)).values) > 2:
            break
    return len(found.values) == 2


def holds_shares(formula: str, table: Table, roles: Roles) -> bool:
    """Whether a binomial model takes the response as shares of successes, and not as classes."""
    is_number = field_of(parse(formula).response, table.fields).kind == "number"
    return is_number and not has_two_values(formula, table, roles)


def counts_over_exposure(formula: str, table: Table, roles: Roles) -> bool:
    """Whether the response holds counts, and an offset is the log of an exposure."""
    parsed = parse(formula)
    response, offsets = parsed.response, _terms(parsed, table, roles).offsets
    if not any(isinstance(expr, Call) and expr.function == "log" for expr in offsets):
        return False
    if field_of(response, table.fields).kind != "number" or stateful_calls([response]):
        return False
    in_use = _usable_rows(parsed, table, roles)
    state = remembered([response], table.fields)

    def n_others(batch: Batch) -> int:
        y = np.asarray(evaluate(response, in_use(batch), state))
        return int(np.count_nonzero((y < 0) | (y != np.floor(y))))

    return not engine.reduce(table, n_others)


def _terms(formula: Formula, table: Table, roles: Roles) -> Terms:
    return expand(formula, table, list(roles.named().values()))[0]


def _usable_rows(formula: Formula, table: Table, roles: Roles) -> Callable[[Batch], Batch]:
    rule = completeness_of([formula], table, roles)
    amounts = tuple(roles.weight_columns().values())
    return lambda batch: batch[rule.usable(batch) & usable(batch, (), amounts)]
