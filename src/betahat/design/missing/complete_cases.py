"""The rule for missing values: a row is usable if every expression has a value in it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from betahat.base.arrays import Bools
from betahat.design.expressions import State, evaluate, stateful_calls
from betahat.formula import Call, Expr, Name, bind, columns_of, walk
from betahat.sources.batch import Batch, Labels, is_missing
from betahat.sources.table import Table


@dataclass(frozen=True, eq=False)
class Completeness:
    """What a row must have. Most formulas need only a look at their columns."""

    required: tuple[str, ...]  # columns in which a gap leaves a row out
    computed: tuple[Call, ...]  # calls that must be computed to tell, inner ones first
    state: State

    @classmethod
    def of(cls, exprs: Iterable[Expr], state: State, columns: Iterable[str] = ()) -> "Completeness":
        """Follow each function's own rule. The `columns` are required too."""
        required: list[str] = []
        computed: list[Call] = []

        def visit(expr: Expr) -> None:
            if isinstance(expr, Name):
                required.append(expr.name)
            elif isinstance(expr, Call):
                call = bind(expr)
                if call.missing in ("spreads", "adds"):
                    for operand in call.operands:
                        visit(operand)
                if call.missing in ("adds", "decides"):
                    computed.append(expr)

        for expr in exprs:
            visit(expr)
        return cls(
            tuple(dict.fromkeys([*required, *columns])), tuple(dict.fromkeys(computed)), state
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""
        read = (name for call in self.computed for name in columns_of(call))
        return tuple(dict.fromkeys([*self.required, *read]))

    def also(self, other: "Completeness") -> "Completeness":
        """Require what another rule does too."""
        return Completeness(
            tuple(dict.fromkeys([*self.required, *other.required])),
            tuple(dict.fromkeys([*self.computed, *other.computed])),
            {**self.state, **other.state},
        )

    def before_learning(self) -> "Completeness":
        """Leave out the calls that cannot be computed until something has been learned."""
        return replace(self, computed=tuple(c for c in self.computed if not stateful_calls([c])))

    def only(self, causes: Collection[str]) -> "Completeness":
        """Keep the columns and calls that were found to leave rows out."""
        required = tuple(name for name in self.required if name in causes)
        return Completeness(
            required, tuple(c for c in self.computed if c.text in causes), self.state
        )

    def absent(self, batch: Batch, gaps: Collection[str] | None = None) -> dict[str, Bools]:
        """Mark the rows that each column or call leaves out, if any.

        `gaps` names all the columns that have missing values, where that is known.
        """
        columns = [name for name in self.required if gaps is None or name in gaps]
        found = {name: is_missing(batch.columns[name]) for name in columns}
        for call in self.computed:
            if gaps is not None and not _adds_gaps(call) and set(gaps).isdisjoint(columns_of(call)):
                continue
            # A row that is already out may lie outside a function's domain.
            kept = ~either(found.values(), len(batch))
            rows = batch if kept.all() else batch[kept]
            kept[kept] = is_missing(evaluate(call, rows, self.state))
            found[call.text] = kept
        return {cause: rows for cause, rows in found.items() if np.count_nonzero(rows)}

    def usable(self, batch: Batch, gaps: Collection[str] | None = None) -> Bools:
        """Mark the rows in which every expression has a value."""
        return ~either(self.absent(batch, gaps).values(), len(batch))


@dataclass(frozen=True, eq=False, kw_only=True)
class Restricted(Table):
    """A table in which any model must also leave out, and count, the rows that fail `rule`."""

    rule: Completeness

    @classmethod
    def of(cls, table: Table, rule: Completeness) -> "Restricted":
        """Restrict an open table, keeping of the rule's state only what its calls need."""
        calls = (call.source for calls in stateful_calls(rule.computed) for call in calls)
        needed = {*calls, *(call.source for call in rule.computed)}
        state = {key: value for key, value in rule.state.items() if key in needed}
        parts = {part.name: getattr(table, part.name) for part in fields(Table)}
        return cls(**parts, rule=replace(rule, state=state))


def _adds_gaps(expr: Expr) -> bool:
    pending = [expr]
    while pending:
        if isinstance(part := pending.pop(), Call):
            if bind(part).missing == "adds":
                return True
            pending += bind(part).operands
    return False


def gap_causes(expr: Expr) -> list[str]:
    """Name the columns and calls by which `absent` may say that an expression has no value."""
    calls = (part.text for part in walk(expr) if isinstance(part, Call))
    return list(dict.fromkeys([*calls, *columns_of(expr)]))


def either(masks: Iterable[Bools], n_rows: int) -> Bools:
    """Mark the rows that any of `masks` marks."""
    marked = np.zeros(n_rows, bool)
    for mask in masks:
        marked |= mask
    return marked


def filled_for_hashing(batch: Batch, gaps: Iterable[str]) -> Batch:
    """Put a fixed value in each gap, so that rows that keep gaps can be summed and hashed."""
    columns = dict(batch.columns)
    for name in gaps:
        column = columns[name]
        if isinstance(column, Labels):
            columns[name] = Labels(column.codes.astype(np.intp) + 1, ["", *column.labels])
        else:
            columns[name] = np.where(np.isnan(column), -np.euler_gamma, column)
    return Batch(columns, batch.rows)
