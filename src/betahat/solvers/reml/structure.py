"""The columns of random effects: their order of elimination, their scale, and their products."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, listing
from betahat.design import Block, Encoding, Rows
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.solvers.basis import Basis
from betahat.solvers.reml.parameters import TermPlace, consecutive
from betahat.sources.batch import Batch


class FactorRows(NamedTuple):
    """One factor's columns of Z, in some rows."""

    codes: Ints
    values: Floats | None  # (effects, rows); None for an intercept alone

    @property
    def each_effect(self) -> Sequence[Floats | None]:
        """What each effect is multiplied by, where None is all ones."""
        return [None] if self.values is None else list(self.values)

    def times(self, vector: Floats) -> Floats:
        """Return the values times a number for each row."""
        return vector[None] if self.values is None else self.values * vector


class Whitening(NamedTuple):
    """What makes a term's slopes uncorrelated and of unit size, whatever their units and origin."""

    intercept: bool
    centre: Floats
    scaling: Floats

    @classmethod
    def of(cls, intercept: bool, slopes: Floats | None) -> "Whitening":
        """Learn from a sample of rows. The choice affects only rounding and the search's start."""
        if slopes is None:
            return cls(intercept, np.empty(0), np.empty((0, 0)))
        first = slopes[:, 0]  # so that a constant is centred exactly
        centre = (first + (slopes.T - first).mean(axis=0)) * intercept
        spread = slopes - centre[:, None]
        sizes = np.abs(spread).max(axis=1)
        sizes[sizes == 0] = 1.0
        spread /= sizes[:, None]
        moments = spread @ spread.T / spread.shape[1]
        moments += np.diag(np.where(moments.diagonal() > 0, tolerances.WHITENING_RIDGE, 1.0))
        return cls(intercept, centre, np.linalg.inv(np.linalg.cholesky(moments)) / sizes)

    @property
    def width(self) -> int:
        """The number of effects that each level has."""
        return self.intercept + len(self.centre)

    @property
    def to_user(self) -> Floats:
        """The matrix that turns effects of the whitened slopes into those of the user's."""
        matrix = np.eye(self.width)
        matrix[self.intercept :, self.intercept :] = self.scaling.T
        if self.intercept:
            matrix[0, 1:] = -self.scaling @ self.centre
        return matrix


class Factor(NamedTuple):
    """The random terms that share a grouping, which are eliminated together."""

    groups: tuple[int, ...]  # their places among a block's group terms
    n_levels: int
    width: int

    @property
    def size(self) -> int:
        """The number of its random effects."""
        return self.width * self.n_levels


@dataclass(frozen=True, eq=False)
class Structure:
    """The random effects as one vector: factor by factor, then effect by effect, then by level.

    The first `n_chained` factors are each nested in the next, so eliminating one leaves the levels
    of the next unrelated. The others are solved for as dense columns.
    """

    factors: tuple[Factor, ...]
    n_chained: int
    whitenings: dict[int, Whitening]  # by place among the group terms, in the design's order

    @classmethod
    def of(cls, rows: Rows) -> "Structure":
        """Lay out the design's random terms, refusing more effects than can be solved for."""
        terms = {i: term for i, term in enumerate(rows.design.groups) if term.kind == "random"}
        has_slopes = any(term.slopes for term in terms.values())
        sample = rows.sample(tuning.WHITENING_ROWS).reduce(_slopes) if has_slopes else {}
        whitenings = {
            i: Whitening.of(term.intercept, np.hstack(sample[i]) if term.slopes else None)
            for i, term in terms.items()
        }
        shared: dict[tuple[str, ...], list[int]] = {}
        for i, term in terms.items():
            shared.setdefault(term.grouping.columns, []).append(i)
        factors = [
            Factor(tuple(own), len(terms[own[0]].grouping), sum(whitenings[i].width for i in own))
            for own in shared.values()
        ]
        factors.sort(key=lambda factor: -factor.n_levels)
        groupings = [terms[factor.groups[0]].grouping for factor in factors]
        chain = _largest_chain(rows, factors, groupings)
        others = [i for i in range(len(factors)) if i not in chain]
        _require_within_limits(rows.design, factors, groupings, others)
        return cls(tuple(factors[i] for i in (*chain, *others)), len(chain), whitenings)

    @cached_property
    def spans(self) -> tuple[slice, ...]:
        """Each factor's place in the vector."""
        return consecutive([factor.size for factor in self.factors])

    @property
    def size(self) -> int:
        """The number of random effects."""
        return sum(factor.size for factor in self.factors)

    @property
    def widths(self) -> tuple[int, ...]:
        """How many effects a level of each factor has."""
        return tuple(factor.width for factor in self.factors)

    @cached_property
    def terms(self) -> tuple[TermPlace, ...]:
        """The place of each random term, in the design's order."""
        places = {}
        for index, (factor, span) in enumerate(zip(self.factors, self.spans, strict=True)):
            widths = [self.whitenings[i].width for i in factor.groups]
            for i, own in zip(factor.groups, consecutive(widths), strict=True):
                start, stop = (span.start + end * factor.n_levels for end in (own.start, own.stop))
                places[i] = TermPlace(index, own, slice(start, stop))
        return tuple(places[i] for i in self.whitenings)

    @property
    def to_user(self) -> tuple[Floats, ...]:
        """Each term's `Whitening.to_user`."""
        return tuple(whitening.to_user for whitening in self.whitenings.values())

    def columns(self, block: Block) -> tuple[FactorRows, ...]:
        """Return a block's rows of Z."""
        return tuple(self._factor_rows(factor, block) for factor in self.factors)

    def dot(self, z: Sequence[FactorRows], effects: Floats) -> Floats | float:
        """Return Z @ effects."""
        result: Floats | float = 0.0
        for (codes, values), factor, span in zip(z, self.factors, self.spans, strict=True):
            own = effects[span].reshape(factor.width, -1).take(codes, axis=1)
            result = result + (own[0] if values is None else np.einsum("in,in->n", own, values))
        return result

    def tdot(self, z: Sequence[FactorRows], vector: Floats) -> tuple[GroupSums, ...]:
        """Summarise Z.T @ vector, for `flat`."""
        pairs = zip(z, self.factors, strict=True)
        return tuple(GroupSums.of(own.codes, f.n_levels, own.times(vector)) for own, f in pairs)

    def flat(self, sums: Sequence[GroupSums]) -> Floats:
        """Return what `tdot` summarised, as a vector."""
        return np.concatenate([np.empty(0), *(own.total().T.ravel() for own in sums)])

    def _factor_rows(self, factor: Factor, block: Block) -> FactorRows:
        codes = block.groups[factor.groups[0]].codes
        if factor.width == 1 and self.whitenings[factor.groups[0]].intercept:
            return FactorRows(codes, None)
        values = []
        for i in factor.groups:
            intercept, centre, scaling = self.whitenings[i]
            if intercept:
                values.append(block.ones)
            if (slopes := block.groups[i].slopes) is not None:
                values.append(np.dot(scaling, slopes - centre[:, None]))
        return FactorRows(codes, np.vstack(values))


def penalty_roots(design: Encoding) -> tuple[Floats, ...]:
    """Return the square root of each smooth's penalty, over all the design's columns."""
    roots = tuple(np.zeros((len(smooth.root), design.width)) for smooth in design.smooths)
    for root, smooth in zip(roots, design.smooths, strict=True):
        root[:, smooth.columns] = smooth.root
    return roots


def working_roots(design: Encoding, basis: Basis) -> tuple[Floats, ...]:
    """Return `penalty_roots` over the working columns."""
    return tuple(basis.of_rows(root) for root in penalty_roots(design))


def _slopes(block: Block) -> dict[int, list[Floats]]:
    return {i: [term.slopes] for i, term in enumerate(block.groups) if term.slopes is not None}


@dataclass(frozen=True, eq=False)
class _Nesting:
    """The level of a coarser factor that holds each level of a finer one, if one does."""

    parents: Ints | None  # -1 for a level not yet seen

    @classmethod
    def of(cls, fine: Ints, n_levels: int, coarse: Ints) -> "_Nesting":
        parents = np.full(n_levels, -1, np.int32)
        parents[fine] = coarse
        return cls(parents if (parents.take(fine) == coarse).all() else None)

    def merge(self, other: "_Nesting") -> "_Nesting":
        if self.parents is None or other.parents is None:
            return _Nesting(None)
        low, high = np.minimum(self.parents, other.parents), np.maximum(self.parents, other.parents)
        return _Nesting(high if ((low < 0) | (low == high)).all() else None)


def _nestings(groupings: Sequence[Grouping], batch: Batch) -> dict[tuple[int, int], _Nesting]:
    codes = [grouping.codes(batch) for grouping in groupings]
    pairs = combinations(range(len(codes)), 2)
    return {(i, j): _Nesting.of(codes[i], len(groupings[i]), codes[j]) for i, j in pairs}


def _largest_chain(rows: Rows, factors: list[Factor], groupings: list[Grouping]) -> tuple[int, ...]:
    """Choose the nested factors with the most effects, given all from the finest down."""
    sizes = [factor.size for factor in factors]
    nestings = {}
    if sum(sizes) - max(sizes, default=0) > tuning.UNCHAINED_EFFECTS:
        nestings = rows.reduce_batches(partial(_nestings, groupings))

    def largest(chains: list[tuple[int, ...]]) -> tuple[int, ...]:
        return max(chains, key=lambda chain: sum(sizes[i] for i in chain), default=())

    ending_at: list[tuple[int, ...]] = []
    for j in range(len(factors)):
        finer = [
            i for (i, coarse), own in nestings.items() if coarse == j and own.parents is not None
        ]
        ending_at.append((*largest([ending_at[i] for i in finer]), j))
    return largest(ending_at)


def _require_within_limits(
    design: Encoding, factors: list[Factor], groupings: list[Grouping], crossed: list[int]
) -> None:
    if factors and factors[0].n_levels > limits.RANDOM_LEVELS:
        raise DataError(
            f"{groupings[0].name} has {factors[0].n_levels:,} levels, and a random term takes at "
            f"most {limits.RANDOM_LEVELS:,}. Fit a sample of its levels."
        )
    for factor, grouping in zip(factors, groupings, strict=True):
        if factor.width > limits.EFFECTS_A_LEVEL:
            raise DataError(
                f"Each level of {grouping.name} would have {factor.width:,} random effects, and "
                f"the limit is {limits.EFFECTS_A_LEVEL}. For the slopes of a factor f, write "
                f"(1 | {grouping.name}) + (1 | {grouping.name}:f), which gives them one variance."
            )
    if (n_crossed := sum(factors[i].size for i in crossed)) > limits.CROSSED_RANDOM_EFFECTS:
        raise DataError(
            f"Beside the largest factor and those that it is nested in, there are {n_crossed:,} "
            f"random effects, of {listing([groupings[i].name for i in crossed])}. The limit is "
            f"{limits.CROSSED_RANDOM_EFFECTS:,}. Pool rare levels or drop slopes, or absorb the "
            "factors as fixed effects with ols or glm: y ~ x | a + b."
        )
    n_effects = sum(factor.size for factor in factors)
    if n_effects * design.width > limits.RANDOM_TIMES_FIXED_EFFECTS:
        raise DataError(
            f"{n_effects:,} random effects times {design.width:,} coefficients is past the limit "
            f"of {limits.RANDOM_TIMES_FIXED_EFFECTS:,}. Make a large factor random too, or fit a "
            "sample of the levels."
        )
