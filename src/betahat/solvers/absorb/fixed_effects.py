"""Absorbed fixed effects: the rows that they leave nothing to learn from, and their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, repeat
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import DataError, counted, counts_remark, warn
from betahat.base.levels import label_text
from betahat.base.soundness import require
from betahat.design import Block, Encoding, Rows
from betahat.design.block import times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping, in_levels
from betahat.design.rows import RowCounts
from betahat.families.loss import SeparatingDirection
from betahat.solvers.absorb.within import Absorbed

if TYPE_CHECKING:
    import polars as pl

Ends: TypeAlias = Callable[[Block], Sequence[Bools]]  # marks the responses at each end of the means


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
        kept = [level_weights > 0 for level_weights in projection.level_weights]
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

    def require_sound(self, design: Encoding, limit: SeparatingDirection | None) -> None:
        """Check those read from a model file, and their part in any separation."""
        shapes = [(len(factor),) for factor in design.absorbed]
        # A limit has one more entry, for unknown levels.
        separated = [[own[:-1] for own in limit.effects]] if limit else []
        for arrays in (self.values, self.null, *separated):
            require([own.shape for own in arrays] == shapes, "its effects have the wrong shape")
        require(all(self.n_levels), "an absorbed factor has no estimates")

    def of_rows(self, block: Block, null_vector: Floats | None, averaging: bool = False) -> Floats:
        """Add up each row's effects; NaN where the data does not determine its prediction.

        With `averaging`, a level that has no estimate takes the average of its factor's.
        """
        total = np.zeros(len(block))
        null = np.zeros(len(block)) if null_vector is None else block.dot(null_vector)
        for values, own_null, kept, codes in zip(
            self.values, self.null, self.kept, block.absorbed, strict=True
        ):
            effects, shares = values.take(codes), own_null.take(codes)
            if (unknown := (codes < 0) | np.isnan(effects)).any():
                effects[unknown] = values[kept].mean() if averaging else np.nan
                shares[unknown] = own_null[kept].mean()
            total += effects
            null += shares
        total[np.abs(null) > 1] = np.nan
        return total

    def table(
        self, design: Encoding, centred: Floats, limit: SeparatingDirection | None
    ) -> "pl.DataFrame":
        """List the effects that go with the user's columns, given the centred coefficients."""
        import polars as pl

        estimates = self._normalised(self.values, float(design.column_centres @ centred))
        if limit:
            along = [own[:-1] for own in limit.effects]
            moves = self._normalised(along, design.column_centres @ limit.direction[0])
            for own, move in zip(estimates, moves, strict=True):
                np.copysign(np.inf, move, out=own, where=np.abs(move) > limit.tolerance)
        frames = [
            pl.DataFrame({"level": level_names(factor), "estimate": values})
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


def level_names(factor: Grouping) -> "pl.Series":
    """Write each level as text; a combination as a:b."""
    import polars as pl

    parts = []
    for key, codes in zip(factor.keys, factor.key_codes(), strict=True):
        if key.ids and key.ids.values.dtype.kind != "f" and not key.dated:
            names = pl.Series(key.ids.values).cast(pl.String)
        else:
            names = pl.Series(list(map(label_text, key.variable.levels or ())))
        parts.append(names.gather(codes))
    return pl.select(pl.concat_str(parts, separator=":")).to_series()


def pruned(rows: Rows, ends: Ends | None = None) -> Rows:
    """Drop the rows that their fixed effects fit perfectly, until there are none, as fixest does.

    Those are the levels with one row, and the levels whose responses all lie at one end of the
    possible means, as `ends` marks them.
    """
    left, n_singletons = rows, 0
    for n_passes in count(1):
        tallies, counts = _tally(left, ends)
        kept = tuple(own[:, 0] > 0 for own in tallies)
        lone, extreme = zip(*map(_perfect, tallies), strict=True)
        if not any(map(np.any, [*lone, *extreme])):
            break
        staying = [used & ~(a | b) for used, a, b in zip(kept, lone, extreme, strict=True)]
        if n_passes >= tuning.SINGLETON_PASSES and (traced := _trace(left, ends, tallies)):
            staying = [own & ~more for own, more in zip(staying, traced[0], strict=True)]
            n_singletons += traced[1]
        elif ends:
            n_singletons += _n_in_levels(left, lone)
        left = rows.in_levels(staying)
    if left is rows:
        return rows
    left = left.recounted(counts)
    n_gone = rows.census.n_rows - left.census.n_rows
    census = left.census.after_pruning(rows.census, n_singletons if ends else n_gone)
    gone = census.pruned
    causes = []
    if gone.n_singletons:
        causes.append(f"{counted(gone.n_singletons, 'singleton')}, alone in a level")
    if gone.n_separated:
        causes.append(f"{gone.n_separated:,} in levels where the outcome never varies")
    note = (
        f"Dropped {counted(n_gone, 'row')} that the fixed effects fit perfectly "
        f"({'; '.join(causes)}). They say nothing of the other terms."
        + counts_remark(gone.nobs if rows.design.roles.counts else None)
    )
    warn(note, kind="pruned_rows")
    return replace(left, census=census, notes=(*rows.notes, note))


def _trace(
    rows: Rows, ends: Ends | None, tallies: Sequence[Floats]
) -> tuple[list[Bools], int] | None:
    """Prune in memory, where dropping one level leaves the next to drop, perhaps in a long chain.

    Return the levels that go, and how many rows went as singletons. Each round does what a pass
    would. So that memory grows with the levels and not the rows, only the smallest levels are
    followed, until a larger one must go; None if one must at once.
    """
    from scipy.sparse import csr_array

    # The levels of all factors are numbered together.
    starts, tally = np.cumsum([0, *map(len, tallies)]), np.vstack(tallies)
    order, (is_followed, is_gone) = np.argsort(tally[:, 0]), np.zeros((2, len(tally)), bool)
    n_rows = np.cumsum(tally[order, 0]) * rows.census.n_rows / rows.census.nobs
    most = tuning.TRACED_ROWS + tuning.TRACED_ROWS_A_LEVEL * len(tally)
    is_followed[order[n_rows <= most]] = True
    waiting = np.flatnonzero(np.logical_or(*_perfect(tally))).tolist()
    if not is_followed[waiting].all():
        return None

    def fetch(block: Block) -> list[tuple[Ints, Floats]]:
        levels = np.array(block.absorbed) + starts[:-1, None]
        wanted, marks = is_followed[levels].any(axis=0), times(_marks(ends, block), block.counts)
        return [(levels[:, wanted].T, marks[:, wanted].T)]

    levels, marks = map(np.vstack, zip(*_without_columns(rows, fetch), strict=True))
    bounds = np.arange(len(levels) + 1) * len(tallies)
    table = csr_array((np.ones(levels.size), levels.ravel(), bounds), (len(levels), len(tally)))
    members, dropped, n_singletons = table.T.tocsr(), set[int](), 0
    while waiting and is_followed[waiting].all():
        is_gone[waiting], going, touched = True, dict[int, bool](), set[int]()
        for level in waiting:
            for row in members.indices[members.indptr[level] : members.indptr[level + 1]].tolist():
                if row not in dropped:
                    going[row] = going.get(row, False) or tally.item(level, 0) == 1
        dropped.update(going)
        n_singletons += sum(going.values())
        for row in going:
            for level in levels[row].tolist():
                if not is_gone[level]:
                    tally[level] -= marks[row]
                    touched.add(level)
        left = ((level, *tally[level].tolist()) for level in touched)
        waiting = [level for level, n, *at_ends in left if n == 1 or (n > 1 and n in at_ends)]
    return np.split(is_gone, starts[1:-1]), n_singletons


def _perfect(tally: Floats) -> tuple[Bools, Bools]:
    """Mark the levels of one row, and the others whose rows are all at one end."""
    return tally[:, 0] == 1, (tally[:, 1:] == tally[:, :1]).any(axis=1) & (tally[:, 0] > 1)


def _marks(ends: Ends | None, block: Block) -> Floats:
    return np.vstack([block.ones, *ends(block)]) if ends else block.ones[None]


def _without_columns(rows: Rows, summarize: Callable[[Block], Any]) -> Any:
    """Make a pass over the response and the levels; None if there are no rows."""
    bare = replace(rows.design, variables=(), terms=(), centre=np.empty(0))
    return engine.reduce(rows.table, lambda batch: summarize(bare.encode(batch)))


def _n_in_levels(rows: Rows, marked: Sequence[Bools]) -> int:
    """Count the rows that are in any of some levels of singletons."""
    pairs = zip(rows.design.absorbed, marked, strict=True)
    others = [(factor, ~own) for factor, own in pairs if own.any()]
    if len(others) < 2:
        return sum(int(np.count_nonzero(own)) for own in marked)
    return rows.reduce_batches(lambda batch: int(np.count_nonzero(~in_levels(others, batch))))


def _tally(rows: Rows, ends: Ends | None) -> tuple[list[Floats], RowCounts]:
    """Count each level's rows, in all and at each end; then all rows, and those of each class."""
    design = rows.design
    sizes = [len(factor) for factor in design.absorbed]

    def summarize(block: Block) -> tuple[tuple[GroupSums, ...], RowCounts]:
        marks, factors = _marks(ends, block), zip(block.absorbed, sizes, strict=True)
        sums = tuple(GroupSums.of(codes, size, marks, block.counts) for codes, size in factors)
        return sums, RowCounts.of(design, block.batch)

    if (found := _without_columns(rows, summarize)) is None:
        raise DataError(
            "No rows are left: the fixed effects fit every row perfectly, as each is alone in a "
            "level or in one whose outcome never varies. Absorb fewer or coarser factors. (For "
            "instruments, write y ~ w | x ~ z.)"
        )
    sums, counts = found
    return [own.total() for own in sums], counts
