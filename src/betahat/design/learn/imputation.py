"""Learn what `impute=True` puts in the gaps: each number's median, and each factor's label."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import DataError, listing
from betahat.base.levels import MISSING_LEVEL, Label, are_labelled, code_of, label_text
from betahat.design.expressions import evaluate, remembered, unfilled
from betahat.design.learn.medians import Median, learn_median
from betahat.design.learn.survey import run_learners
from betahat.design.missing.complete_cases import Completeness
from betahat.design.missing.filling import Filling, column_uses, computed_with
from betahat.design.roles import Roles
from betahat.engine.quantiles import Learner
from betahat.formula import Call, Expr, Name
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Batch, Field, Labels, is_missing
from betahat.sources.table import LocalRows, Table

# How many values are sampled to bracket medians: of one column at most, and of all together.
_SAMPLE, _ALL_SAMPLES = 16_384, 500_000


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
    size = min(_SAMPLE, max(1_024, _ALL_SAMPLES // max(1, sum(map(len, places.values())))))
    has_counts = roles.counts is not None
    median_of = partial(learn_median, n_rows=n_rows, sample_size=size, has_counts=has_counts)

    def learner(name: str, place: int) -> Learner[Median]:
        if name not in computed:
            return _count_gaps(name)
        if fields[name].kind == "text":
            return _median_of_text(name, fields, median_of)
        return median_of(partial(_numbers, name, place))

    learners = {f"{k} {name}": learner(name, k) for name in names for k in places[name]}
    learned = run_learners(table.then(training), roles, learners)
    if len(learned) < len(learners):
        return Filling({}, {}, {})  # there are no rows, and the census will say why
    found = {name: [learned[f"{place} {name}"] for place in places[name]] for name in names}
    if empty := [name for name in names if any(np.isnan(own.value) for own in found[name])]:
        raise DataError(
            f"There are no values to impute from in {listing(empty)}: every row used is missing "
            f"there. Leave such a column out, as in `. - {Name(empty[0]).source}`."
        )
    medians: dict[str, tuple[float, ...]] = {}
    labels: dict[str, Label] = {}
    for name, own in found.items():
        if name in computed and fields[name].kind == "text":
            labels[name] = _level_at(own[0].value, fields[name])
        elif fields[name].kind == "text":
            labels[name] = MISSING_LEVEL
        elif name in computed and fields[name].kind == "boolean":
            labels[name] = own[0].value > 0.5
        elif name in computed:
            medians[name] = tuple(each.value for each in own)
    n_filled = {name: sum(each.n_missing for each in own) for name, own in found.items()}
    return Filling(medians, labels, n_filled)


def _level_at(median: float, field: Field) -> Label:
    """Find the label that as.numeric turns into a median, or the one just below it."""
    if field.numbered and are_labelled(field.declared):
        return [level for level in field.declared if float(code_of(level)) <= median][-1]
    return field.declared[int(median) - 1] if field.declared else label_text(median)


def _median_of_text(
    name: str,
    fields: Mapping[str, Field],
    median_of: Callable[[Callable[[Batch], Floats]], Learner[Median]],
) -> Learner[Median]:
    call = Call("as.numeric", (Name(name),))
    state = remembered([call], fields)
    median = yield from median_of(lambda batch: as_numbers(evaluate(call, batch, state)))
    return Median(median.value, (yield from _count_gaps(name)).n_missing)


def _numbers(name: str, place: int, batch: Batch) -> Floats:
    column = batch.columns[name]
    return as_numbers(
        column[:, place] if not isinstance(column, Labels) and column.ndim == 2 else column
    )


def _count_gaps(name: str) -> Learner[Median]:
    """Count a factor's gaps. It has no median, so give zero unless it has no values at all."""

    def count(batch: Batch, counts: Floats | None) -> tuple[int, int]:
        return int(np.count_nonzero(is_missing(batch.columns[name]))), len(batch)

    n_missing, n_rows = yield count
    return Median(0.0 if n_missing < n_rows else np.nan, n_missing)
