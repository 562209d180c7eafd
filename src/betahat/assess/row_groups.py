"""The groups of rows that `evaluate` judges one by one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat import engine
from betahat.base.arrays import Ints, rows_by_code
from betahat.base.errors import BetahatError, FormulaError, quoted
from betahat.base.levels import MISSING_LEVEL, Label, date_text, order_labels
from betahat.design.expressions import as_labels, evaluate, field_of, stateful_calls
from betahat.formula import Call, Expr, Name, parse_expression
from betahat.inference.effects.average_predictions import require_few_groups
from betahat.sources import Batch, Field, Source, is_missing


@dataclass(frozen=True, eq=False)
class ByGroup:
    """A summary for each label, with None for the rows that have none."""

    summaries: dict[Label | None, Any]

    def __post_init__(self) -> None:
        require_few_groups(len(self.summaries))

    def merge(self, other: "ByGroup") -> "ByGroup":
        """Merge group by group."""
        return ByGroup(engine.merge(self.summaries, other.summaries))

    def in_order(self, field: Field) -> dict[Label, Any]:
        """Sort the groups as levels are sorted, and write dates as text."""
        labels = order_labels([x for x in self.summaries if x is not None], field.declared)
        is_dated = field.kind == "date"
        named: dict[Label, Any] = {
            date_text(x) if is_dated and not isinstance(x, str) else x: self.summaries[x]
            for x in labels
        }
        if None in self.summaries:
            named[MISSING_LEVEL] = engine.merge(named.get(MISSING_LEVEL), self.summaries[None])
        return named


def grouping(by: object, source: Source) -> Expr:
    """Read `by` as a column's name, or else as an expression such as month(date)."""
    if not isinstance(by, str):
        raise BetahatError(f"by must be the name of one column, not {quoted(by)}.")
    if not source.find(by) and "(" in by and isinstance(expr := parse_expression(by), Call):
        if stateful_calls([expr]):
            raise FormulaError(f"by={by!r} would have to learn from the rows. Give it numbers.")
        return expr
    source.resolve(by)
    return Name(by)


def group_field(by: Expr, fields: Mapping[str, Field]) -> Field:
    """Return the type of the groups' labels."""
    if (field := field_of(by, fields)).width is not None:
        raise BetahatError(f"by needs a single column, but {by.text!r} has several. Name another.")
    return field


def split_by(by: Expr, batch: Batch) -> Iterator[tuple[Label | None, Ints]]:
    """Yield each group that occurs in a batch, with its rows."""
    column = evaluate(by, batch, {})
    is_absent = is_missing(column)
    if is_absent.any():
        yield None, np.flatnonzero(is_absent)
    if len(present := np.flatnonzero(~is_absent)):
        coded = as_labels(column[present])
        used, codes = np.unique(coded.codes, return_inverse=True)
        require_few_groups(len(used))
        for code, rows in rows_by_code(codes):
            yield coded.labels[used[code]], present[rows]
