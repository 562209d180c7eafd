"""Absorbed fixed effects: the rows that they leave nothing to learn from, and their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from betahat import engine
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import DataError, counted, warn
from betahat.base.levels import label_text
from betahat.design import Block, Design, Rows
from betahat.design.census import Pruned
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.families.loss import Limit
from betahat.solvers.absorb.within import Absorbed
from betahat.sources import Batch, Parts

if TYPE_CHECKING:
    import polars as pl

_MOST_COPIED_VALUES = 8_000_000


@dataclass(frozen=True, eq=False)
class FixedEffects:
    """The estimated effect of each level of each of a design's absorbed factors."""

    values: tuple[Floats, ...]  # to go with the centred columns; NaN for levels that were dropped
    # With the basis's `null_vector`, these add up to under one in rows that the data determines.
    null: tuple[Floats, ...]
    is_connected: bool  # whether any two levels of a factor can be compared

    @classmethod
    def of(cls, fitted: Absorbed, response_centre: float) -> "FixedEffects":
        """Take the effects of a least squares fit to a response less `response_centre`."""
        projection, (first, *others) = fitted.projection, fitted.effects
        kept = [masses > 0 for masses in projection.masses]
        spreads = (np.ptp(own[used]) for own, used in zip(projection.null, kept, strict=True))
        values = map(np.where, kept, [first + response_centre, *others], repeat(np.nan))
        return cls(tuple(values), fitted.null, bool(max(spreads) < 1))

    def with_values(self, values: Sequence[Floats]) -> "FixedEffects":
        """Return other estimates for the same levels."""
        return replace(self, values=tuple(map(np.where, self.kept, values, repeat(np.nan))))

    @cached_property
    def kept(self) -> tuple[Bools, ...]:
        """Which levels of each factor have an estimate."""
        return tuple(~np.isnan(own) for own in self.values)

    @property
    def n_levels(self) -> list[int]:
        """How many levels of each factor have an estimate."""
        return [int(np.count_nonzero(own)) for own in self.kept]

    @property
    def n_parameters(self) -> int:
        """The degrees of freedom that they take, as fixest counts: one constant is shared."""
        return sum(self.n_levels) - len(self.values) + 1

    def of_rows(self, block: Block, null_vector: Floats | None, averaging: bool = False) -> Floats:
        """Add up each row's effects; NaN where the data does not determine its prediction.

        With `averaging`, a level that has no estimate takes the average of its factor's.
        """
        total = np.zeros(len(block))
        null = np.zeros(len(block)) if null_vector is None else block.dot(null_vector)
        for values, own_null, kept, codes in zip(
            self.values, self.null, self.kept, block.groups, strict=True
        ):
            effects, shares = values.take(codes), own_null.take(codes)
            if (unknown := (codes < 0) | np.isnan(effects)).any():
                effects[unknown] = values[kept].mean() if averaging else np.nan
                shares[unknown] = own_null[kept].mean()
            total += effects
            null += shares
        total[np.abs(null) > 1] = np.nan
        return total

    def table(self, design: Design, centred: Floats, limit: Limit | None) -> "pl.DataFrame":
        """List the effects that go with the user's columns, given the centred coefficients."""
        import polars as pl

        estimates = self._normalised(self.values, float(design.column_centres @ centred))
        if limit:
            along = [own[:-1] for own in limit.effects]
            moves = self._normalised(along, design.column_centres @ limit.direction[0])
            for own, move in zip(estimates, moves, strict=True):
                np.copysign(np.inf, move, out=own, where=np.abs(move) > limit.tolerance)
        frames = [
            pl.DataFrame({"level": _level_names(factor), "estimate": values})
            .filter(pl.Series(used))
            .select(pl.lit(factor.name).alias("factor"), "level", "estimate")
            for factor, values, used in zip(design.absorbed, estimates, self.kept, strict=True)
        ]
        return pl.concat(frames)

    def _normalised(self, values: Sequence[Floats], centre: float) -> list[Floats]:
        """Start all but the first factor from zero, and let the first take up the constant."""
        firsts = [own[used][0] for own, used in zip(values[1:], self.kept[1:], strict=True)]
        shifts = [sum(firsts) - centre, *(-first for first in firsts)]
        return [own + shift for own, shift in zip(values, shifts, strict=True)]


def _level_names(factor: Grouping) -> "pl.Series":
    import polars as pl

    parts = []
    for key, codes in zip(factor.keys, factor.key_codes(), strict=True):
        if key.ids and key.ids.values.dtype.kind != "f" and not key.dated:
            names = pl.Series(key.ids.values).cast(pl.String)
        else:
            names = pl.Series(list(map(label_text, key.variable.levels or ())))
        parts.append(names.gather(codes))
    return pl.select(pl.concat_str(parts, separator=":")).to_series()


def pruned(rows: Rows, ends: Callable[[Block], Sequence[Bools]] | None = None) -> Rows:
    """Drop the rows that their fixed effects fit perfectly, until there are none, as fixest does.

    Those are the levels with one row, and the levels whose responses all lie at one end of the
    possible means, as `ends` marks them.
    """
    design, left = rows.design, rows
    n_singletons = 0
    while True:
        tallies, n_rows, class_totals = _tally(left, ends)
        kept = tuple(own[:, 0] > 0 for own in tallies)
        lone = [own[:, 0] == 1 for own in tallies]
        extreme = [(own[:, 1:] == own[:, :1]).any(axis=1) & (own[:, 0] > 1) for own in tallies]
        if not any(map(np.any, [*lone, *extreme])):
            break
        staying = [used & ~(a | b) for used, a, b in zip(kept, lone, extreme, strict=True)]
        n_singletons += _n_in_levels(left, lone) if ends else 0
        left = _copied_if_small(in_levels(rows, staying))
    if left is rows:
        return rows
    census, nobs = design.census, float(tallies[0][:, 0].sum())
    n_gone = census.n_rows - n_rows
    n_singletons = n_singletons if ends else n_gone
    gone = Pruned(n_singletons, n_gone - n_singletons, census.nobs - nobs)
    census = replace(census, n_rows=n_rows, nobs=nobs, pruned=gone)
    design = replace(design, census=census, class_totals=class_totals)
    causes = []
    if gone.n_singletons:
        causes.append(f"{counted(gone.n_singletons, 'singleton')}, alone in a level")
    if gone.n_separated:
        causes.append(f"{gone.n_separated:,} in levels where the outcome never varies")
    note = (
        f"Dropped {counted(n_gone, 'row')} that the fixed effects fit perfectly "
        f"({'; '.join(causes)}). They say nothing of the other terms."
    )
    warn(note)
    return replace(left, design=design, notes=(*rows.notes, note))


def _copied_if_small(rows: Rows) -> Rows:
    """Copy out the rows of a small table in memory, so that no later pass has to pick them."""
    table = rows.table
    n_columns = sum(field.width or 1 for field in table.fields.values())
    if not rows.in_memory or rows.design.census.n_rows * n_columns > _MOST_COPIED_VALUES:
        return rows
    batches = list(engine.in_order(table, lambda batch: batch))
    loaders = [partial(batches.__getitem__, place) for place in range(len(batches))]
    store = Parts(loaders, sum(map(len, batches)), in_memory=True)
    return replace(rows, table=replace(table, store=store, steps=()))


def in_levels(rows: Rows, kept: Sequence[Bools]) -> Rows:
    """Leave out the rows with a level that is known, but not `kept`."""
    pairs = zip(rows.design.absorbed, kept, strict=True)
    lacking = [(factor, own) for factor, own in pairs if not own.all()]
    return rows.where(partial(_all_marked, lacking)) if lacking else rows


def _all_marked(marks: Sequence[tuple[Grouping, Bools]], batch: Batch) -> Bools:
    marked = np.ones(len(batch), bool)
    for factor, own in marks:
        codes = factor.codes(batch)
        marked &= own.take(codes) | (codes < 0)
    return marked


def _n_in_levels(rows: Rows, marked: Sequence[Bools]) -> int:
    """Count the rows that are in any of some levels of one row each."""
    pairs = zip(rows.design.absorbed, marked, strict=True)
    others = [(factor, ~own) for factor, own in pairs if own.any()]
    if len(others) < 2:
        return sum(int(np.count_nonzero(own)) for own in marked)
    return rows.reduce_batches(lambda batch: int(np.count_nonzero(~_all_marked(others, batch))))


def _tally(
    rows: Rows, ends: Callable[[Block], Sequence[Bools]] | None
) -> tuple[list[Floats], int, tuple[float, ...]]:
    """Count each level's rows, in all and at each end; then all rows, and those of each class."""
    design = rows.design
    sizes, n_classes = [len(factor) for factor in design.absorbed], len(design.class_totals)

    def summarize(block: Block) -> tuple[tuple[GroupSums, ...], int, Floats]:
        marks = np.vstack([block.dense[:1], *ends(block)]) if ends else block.dense[:1]
        factors = zip(block.groups, sizes, strict=True)
        sums = tuple(GroupSums.of(codes, size, marks, block.counts) for codes, size in factors)
        classes = np.bincount(block.y, block.counts, n_classes) if n_classes else np.zeros(0)
        return sums, len(block), np.asarray(classes, np.float64)

    bare = replace(design, variables=(), terms=(), centre=np.empty(0))
    found = engine.reduce(rows.table, lambda batch: summarize(bare.encode(batch)))
    if found is None:
        raise DataError(
            "No rows are left: the fixed effects fit every row perfectly, as each is alone in a "
            "level or in one whose outcome never varies. Absorb fewer or coarser factors. (What "
            "follows a | is never taken as an instrument.)"
        )
    sums, n_rows, classes = found
    return [own.total() for own in sums], n_rows, tuple(classes.tolist())
