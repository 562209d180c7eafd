"""Learn what `impute=True` puts in the gaps: each number's median, and each factor's label."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.errors import DataError, listing
from betahat.base.levels import MISSING_LEVEL, Label, are_labelled, code_of, label_text
from betahat.design.expressions import evaluate, remembered, unfilled
from betahat.design.learn.survey import run_learners
from betahat.design.missing.complete_cases import Completeness
from betahat.design.missing.filling import Filling, column_uses, computed_with
from betahat.design.roles import Roles
from betahat.engine.quantiles import Learner, Values, sampled_median
from betahat.formula import Call, Expr, Name
from betahat.formula.functions.values import as_numbers, single_labels
from betahat.sources.batch import Batch, Column, Field, is_missing
from betahat.sources.table import LocalRows, Table


def learn_filling(table: Table, exprs: Sequence[Expr], rule: Completeness, roles: Roles) -> Filling:
    """Learn how to fill the columns of `exprs`, from the rows that meet `rule` and have weight."""
    fields, amounts = table.fields, tuple(roles.weight_columns().values())
    names = list(dict.fromkeys(name for expr in exprs for name, _ in column_uses(expr, fields)))
    computed = computed_with(exprs, fields)

    def training(batch: Batch) -> Batch:
        batch = unfilled(batch)
        kept = rule.usable(batch)
        for name in amounts:
            kept &= np.asarray(batch.columns[name]) > 0
        return batch if kept.all() else batch[kept]

    places = {name: range(fields[name].width or 1) for name in names}
    n_rows = table.store.n_rows if isinstance(table.store, LocalRows) else 0
    size = min(
        tuning.IMPUTATION_SAMPLE,
        max(
            tuning.IMPUTATION_LEAST_SAMPLE,
            tuning.IMPUTATION_ALL_SAMPLES // max(1, sum(map(len, places.values()))),
        ),
    )
    learners: dict[str, Learner[Any]] = {}
    for name, place in [(own, k) for own in names for k in places[own]]:
        learners[f"gaps {place} {name}"] = _count_gaps(name, place)
        if name in computed:
            values = _values_of(name, place, fields)
            learners[f"median {place} {name}"] = sampled_median(values, n_rows, size)
    learned = run_learners(table.then(training), roles, learners)
    if len(learned) < len(learners):
        return Filling({}, {}, {})  # there are no rows, and the census will say why

    def found(what: str, name: str) -> tuple[Any, ...]:
        return tuple(learned[f"{what} {place} {name}"] for place in places[name])

    if empty := [name for name in names if any(n == total for n, total in found("gaps", name))]:
        raise DataError(
            f"There are no values to impute from in {listing(empty)}: every row used is missing "
            f"there. Leave such a column out, as in `. - {Name(empty[0]).source}`."
        )
    medians: dict[str, tuple[float, ...]] = {}
    labels: dict[str, Label] = {}
    for name in names:
        own = found("median", name) if name in computed else ()
        if name in computed and fields[name].kind == "text":
            labels[name] = _level_at(own[0], fields[name])
        elif fields[name].kind == "text":
            labels[name] = MISSING_LEVEL
        elif name in computed and fields[name].kind == "boolean":
            labels[name] = own[0] > 0.5
        elif name in computed:
            # As it was written, so that new rows in float64 are filled with 0.2, not 0.20000000298.
            medians[name] = tuple(map(float, single_labels(own))) if fields[name].single else own
    n_filled = {name: sum(n for n, _ in found("gaps", name)) for name in names}
    n_rows = found("gaps", names[0])[0][1] if names else 0
    return Filling(medians, labels, n_filled, n_rows)


def _level_at(median: float, field: Field) -> Label:
    """Find the label that as.numeric turns into a median, or the one just below it."""
    if field.numbered and are_labelled(field.declared):
        return [level for level in field.declared if float(code_of(level)) <= median][-1]
    return field.declared[int(median) - 1] if field.declared else label_text(median)


def _values_of(name: str, place: int, fields: Mapping[str, Field]) -> Values:
    if fields[name].kind != "text":
        return lambda batch, counts: (as_numbers(_column(batch, name, place)), counts)
    call = Call("as.numeric", (Name(name),))
    state = remembered([call], fields)
    return lambda batch, counts: (as_numbers(evaluate(call, batch, state)), counts)


def _column(batch: Batch, name: str, place: int) -> Column:
    column = batch.columns[name]
    return column[:, place] if isinstance(column, np.ndarray) and column.ndim == 2 else column


def _count_gaps(name: str, place: int) -> Learner[tuple[int, int]]:
    """Count a column's missing values, and its rows."""
    found: tuple[int, int] = yield lambda batch, _: (
        int(np.count_nonzero(is_missing(_column(batch, name, place)))),
        len(batch),
    )
    return found
