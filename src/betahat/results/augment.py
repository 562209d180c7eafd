"""The columns that `augment` adds to each row, whatever the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast, get_args

import numpy as np

from betahat import engine
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, DataError, listing, quoted
from betahat.design import Block, Encoding, Scorer, Unseen
from betahat.design.census import Census, find_gaps, require_finite, usable
from betahat.design.expressions import evaluate, unfilled
from betahat.design.missing.complete_cases import Completeness
from betahat.design.predict import require_unseen
from betahat.design.reader import open_for
from betahat.design.replaying import unchosen_gaps, unchosen_rule
from betahat.design.roles import amount
from betahat.formula import columns_of
from betahat.results.back_transform import original_columns
from betahat.results.model import Columns, Model, Needs
from betahat.sources import Source, Table, as_source, with_columns
from betahat.sources.distributed.partitioned import Partitioned
from betahat.sources.frames.columns import is_a
from betahat.sources.frames.in_memory import Frame

_NEEDS: tuple[Needs, ...] = get_args(Needs)


@dataclass(frozen=True, eq=False)
class Augmenter:
    """How to compute the new columns. It can be sent to a cluster."""

    groups: tuple[Columns, ...]
    base: Scorer  # the fit's own
    prefix: str = ""
    # Columns that a selection did not choose, whose missing values kept rows out of its fit.
    unchosen: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # the columns whose gaps cost the fit rows

    @cached_property
    def names(self) -> list[str]:
        """The new columns, in order."""
        return [self.prefix + name for group in self.groups for name in group.names]

    @property
    def types(self) -> dict[str, type]:
        """Each new column's type: float, or for a predicted class that of the labels."""
        types: dict[str, type] = dict.fromkeys(self.names, float)
        for name, labels in self._labelled.items():
            types[name] = type(labels(np.zeros(1)).tolist()[0])
        return types

    @property
    def columns(self) -> list[str]:
        """The columns to read."""
        most = max((group.needs for group in self.groups), key=_NEEDS.index)
        unchosen = self.unchosen if most == "training" else ()
        design = self.base.reads
        return list(dict.fromkeys([*design.inputs, *_extra_columns(design, most), *unchosen]))

    @property
    def scorer(self) -> Scorer:
        """What computes the columns as numbers, with classes as codes."""
        return self.base._replace(compute=self.compute, size=len(self.names))

    def run(self, table: Table) -> dict[str, Array]:
        """Return the columns for all the rows of a table on this machine."""
        return self.named(self.scorer.gather(table))

    def named(self, values: Floats) -> dict[str, Array]:
        """Name (columns, rows) numbers, and turn class codes into labels, None if missing."""
        named: dict[str, Array] = dict(zip(self.names, values, strict=True))
        return named | {name: labels(named[name]) for name, labels in self._labelled.items()}

    def compute(self, block: Block) -> Floats:
        """Return (columns, rows) for a block of inputs whose batch has the other `columns`."""
        values = np.empty((len(self.names), len(block)))
        design, rows = self.base.design, iter(values)
        completed: dict[object, tuple[Block, Ints]] = {None: (block, np.arange(0))}
        for group in self.groups:
            # Without weights and the like, all that need the response can share one block.
            by_selection = group.needs == "training" and bool(self.unchosen or design.unchosen)
            roles = _roles(design.roles.named(), group.needs)
            key = None if group.needs == "inputs" else (by_selection, *roles)
            if key not in completed:
                completed[key] = self._completed(block, group.needs)
            own, lacking = completed[key]
            for vector, row in zip(group.compute(own), rows, strict=False):
                row[:] = vector
                if len(lacking):
                    row[lacking] = np.nan
        return values

    @property
    def _labelled(self) -> dict[str, Callable[[Floats], Array]]:
        return {self.prefix + g.names[0]: g.labels for g in self.groups if g.labels}

    def _completed(self, block: Block, needs: Needs) -> tuple[Block, Ints]:
        """Give a block its response and weights, and list the rows in which those are made up."""
        design, batch = self.base.design, unfilled(block.batch)
        names = _extra_columns(design, needs)
        roles = _roles(design.roles.weight_columns(), needs)
        others = [*_roles(design.roles.named(), needs).values()]
        rule = Completeness.of([design.response.expr], design.state, others)
        if needs == "training":
            rule = rule.also(unchosen_rule(design, self.unchosen, self.missing))
        present = rule.usable(batch) & usable(batch, (), roles.values())
        if design.roles.trials:
            roles["trials"] = design.roles.trials
        if np.count_nonzero(present) < len(batch):
            batch = batch[present]
        if len(batch) and self.base.unseen == "missing" and design.response.levels:
            known = design.response.codes(evaluate(design.response.expr, batch, design.state)) >= 0
            present[present], batch = known, batch[known]

        def spread(values: Any, filler: int) -> Any:
            if len(values) == len(block):
                return values
            filled = np.full(len(block), filler, values.dtype)
            filled[present] = values
            return filled

        y: Array = np.empty(0, np.intp if design.n_classes else np.float64)
        if len(batch):
            require_finite(batch, find_gaps(batch, names)[1])
            y = design.outcome(batch)
        amounts = {role: spread(amount(batch, name), 1) for role, name in roles.items()}
        amounts["weights"] = design.scaled_weights(amounts.get("weights"))
        return replace(block, y=spread(y, 0), **amounts), (~present).nonzero()[0]


def _extra_columns(design: Encoding, needs: Needs) -> list[str]:
    if needs == "inputs":
        return []
    return [*columns_of(design.response.expr), *_roles(design.roles.named(), needs).values()]


def _roles(roles: Mapping[str, str], needs: Needs) -> dict[str, str]:
    wanted = {"response": ["trials"], "weights": ["trials", "weights"]}.get(needs, roles)
    return {role: name for role, name in roles.items() if role in wanted}


def require_prefix(prefix: object) -> None:
    """Refuse a prefix for new columns that is not text."""
    if not isinstance(prefix, str):
        raise BetahatError(f"prefix must be text, such as 'model_', not {quoted(prefix)}.")


def plan(fit: Model, source: Source, unseen: Unseen = None, prefix: str = "") -> Augmenter:
    """Choose every column that the source's own columns allow, without reading a row."""
    require_unseen(unseen)
    require_prefix(prefix)
    design = fit.design
    most = next(n for n in reversed(_NEEDS) if all(map(source.find, _extra_columns(design, n))))
    allowed = _NEEDS[: _NEEDS.index(most) + 1]
    predictions, *others = fit.row_columns()
    groups = tuple(g for g in (predictions, *original_columns(fit), *others) if g.needs in allowed)
    unchosen = tuple(unchosen_gaps(fit, source))
    return Augmenter(groups, fit.scorer(unseen), prefix, unchosen, tuple(fit.census.missing))


def settle(planned: Augmenter, fit: Model, source: Source, table: Table) -> Augmenter:
    """Drop the columns that need the training rows, unless a look at `table` shows these are they.

    Refuse names that the source already has.
    """
    elsewhere = tuple(group for group in planned.groups if group.needs != "training")
    if elsewhere == planned.groups or not (census := _training_census(fit, table)):
        planned = replace(planned, groups=elsewhere)
    elif census.n_dropped or census.n_unweighted or planned.unchosen:
        # A level that the fit never saw can only be in a row that it left out.
        base = planned.base
        planned = replace(planned, base=base if base.unseen == "missing" else base.forgiving())
    if taken := [name for name in planned.names if name in source.names]:
        raise DataError(
            f"The data already has {listing(taken)}, which augment would add. Drop or rename "
            f"them, or pass prefix={planned.prefix + fit.name + '_'!r}."
        )
    return planned


def _training_census(fit: Model, table: Table) -> Census | None:
    """Count the table's rows if the usable ones are those that the fit used."""
    if not (table.remote or fit.design.roles.counts) and table.local.n_rows < fit.census.n_rows:
        return None
    try:
        with fit.training_rows(table) as rows:
            return rows.census
    except DataError:
        return None


def _augment_lazily(planned: Augmenter, fit: Model, source: Partitioned) -> Any:
    """Score on the cluster, later. Only telling whether these are the training rows runs now."""
    design = planned.base.reads
    columns = {name: source.resolve(name) for name in planned.columns}
    expect = {name: design.fields[name].kind for name in columns if name in design.fields}
    must_look = any(group.needs == "training" for group in planned.groups)
    looked_at = source if must_look else source.outline(columns, expect)
    with open_for(design, looked_at, planned.columns) as table:
        settled = settle(planned, fit, source, table)
    names, scorer = settled.columns, settled.scorer

    def compute(rows: Table) -> dict[str, Array]:
        with open_for(design, rows, names) as table:
            scored = engine.inline(table, lambda batch: scorer.score(batch)[0], scorer.batch_rows())
        return settled.named(np.concatenate(scored, axis=1))

    return source.extend({name: columns[name] for name in names}, expect, compute, settled.types)


def augment(fit: Model, data: object, unseen: Unseen, prefix: str) -> Any:
    """Add a fit's columns to the data; see `Fit.augment`."""
    if is_a(data, "polars", "LazyFrame"):
        # Computed twice, a query may give its rows in two orders.
        return augment(fit, cast(Any, data).collect(), unseen, prefix).lazy()
    source = as_source(data)
    planned = plan(fit, source, unseen, prefix)
    if isinstance(source, Partitioned):
        return _augment_lazily(planned, fit, source)
    with open_for(planned.base.reads, source, planned.columns) as table:
        added = settle(planned, fit, source, table).run(table)
    # A stream can be read only once, and its source has kept the rows.
    return with_columns(data if isinstance(source, Frame) else source, added, fit.design.fields)


def residuals(fit: Model, data: object, unseen: Unseen) -> Floats:
    """Return the column `resid` alone; see `Fit.residuals`."""
    require_unseen(unseen)
    predictions, *others = fit.row_columns()
    groups = [group for group in others if "resid" in group.names]
    if not groups:
        raise BetahatError(
            f"{fit.name} has no residuals. Judge its predictions with bh.evaluate(fit, data)."
        )
    # The predictions come first, since the scorer warns of the rows that lack one.
    augmenter, source = Augmenter((predictions, *groups), fit.scorer(unseen)), as_source(data)
    engine.require_local(source)
    with open_for(augmenter.base.reads, source, augmenter.columns) as table:
        return augmenter.run(table)["resid"]
