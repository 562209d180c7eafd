"""A formula's condition as the rule that chooses a source's rows."""

from functools import partial

import numpy as np

from betahat.base.arrays import Bools
from betahat.base.errors import FormulaError
from betahat.design.census import Roles
from betahat.design.expressions import (
    State,
    evaluate,
    field_of,
    remembered,
    require_sensible,
    stateful_calls,
)
from betahat.design.learn.survey import learn_calls
from betahat.formula import Expr, columns_of, parse_expression
from betahat.sources.batch import Batch, Field, Labels, Use
from betahat.sources.csv.text_dates import with_text_dates
from betahat.sources.table import Keep, Rule, Source, Table

_EXAMPLE = """as in where='year < 2005 & region == "north"'"""


def condition_rule(where: str, source: Source) -> Rule:
    """Parse a condition and find its columns. No row is read."""
    if not isinstance(where, str) or not where.strip():
        raise FormulaError(f"where must be a condition, written as text, {_EXAMPLE}.")
    condition = parse_expression(where)
    names = columns_of(condition)
    if not names:
        raise FormulaError(f"where={where!r} names no column. Compare one, {_EXAMPLE}.")
    for name in names:
        source.resolve(name)
    return Rule(
        dict.fromkeys(names, Use()),
        partial(_prepare, condition),
        note=f"Used only the rows where {condition.text}.",
        if_empty=f"No row is left by where={where!r}. Check the condition against the data.",
    )


def _prepare(condition: Expr, table: Table) -> tuple[Table, Keep]:
    """Check a condition's types, and learn what it needs, such as a mean."""
    try:
        field = _checked(condition, table)
    except FormulaError:
        # Text that is used as a date must be one, however few values it has.
        names = columns_of(condition)
        table = with_text_dates(table, dict.fromkeys(names, Use()), names)
        field = _checked(condition, table)
    if field.kind != "boolean":
        raise FormulaError(
            f"where must be true or false in each row, and {condition.text} is not. Compare it "
            f"with a value, {_EXAMPLE}."
        )
    state = learn_calls(
        stateful_calls([condition]), remembered([condition], table.fields), table, Roles()
    )
    return table, partial(_holds, condition, state)


def _checked(condition: Expr, table: Table) -> Field:
    field = field_of(condition, table.fields)
    require_sensible(condition, table.fields)
    return field


def _holds(condition: Expr, state: State, batch: Batch) -> Bools:
    """Mark the rows in which a condition is true, and neither false nor missing."""
    truth = evaluate(condition, batch, state)
    assert isinstance(truth, Labels)
    return np.array([*truth.labels, False], bool).take(truth.codes)
