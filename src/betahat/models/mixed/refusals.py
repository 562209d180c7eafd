"""Refuse random terms whose variances the data cannot tell apart from something else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import DataError, counted
from betahat.design import Block, Encoding, Rows
from betahat.design.groups import GroupTerm
from betahat.families.family import Family
from betahat.sources.table import LocalRows


def require_identified(rows: Rows, family: Family) -> None:
    """Check each random term of the design against the rows and the other terms."""
    design = rows.design
    for term in design.random:
        _require_replicates(rows, term, family)
    kinds = _slopes_within_levels, _groups_within_groups
    if variations := [own for kind in kinds for own in kind(design)]:
        _require_variations(rows, variations)


def _require_replicates(rows: Rows, term: GroupTerm, family: Family) -> None:
    name, n_levels, nobs = term.grouping.name, len(term.grouping), rows.census.nobs
    if n_levels < 2:
        raise DataError(
            f"{name!r} has only one level in the rows used, so there is no variance among levels "
            "to estimate. Leave its random term out."
        )
    is_binary = rows.design.n_classes and not rows.design.roles.trials
    # For counts, an effect for each row is a way to model overdispersion.
    if n_levels >= nobs and (family.estimates_dispersion or is_binary):
        raise DataError(
            f"{name!r} has a level for every row, so its variance cannot be told from that of the "
            "rows themselves. Group by a column whose levels repeat, or leave the term out."
        )
    n_effects = len(rows.design.effect_names(term))
    if n_levels * n_effects >= nobs and family.estimates_dispersion:
        raise DataError(
            f"{n_effects} effects for each of the {n_levels:,} levels of {name!r} can fit all "
            f"{counted(nobs, 'row')}, so their variances cannot be told from the residual's. "
            f"Use fewer, as in (1 | {name})."
        )


class _Variation(NamedTuple):
    """Some values, each of which must vary within at least one level of something."""

    read: Callable[[Block], tuple[Ints, Floats]]  # each row's level, and (values, rows)
    n_levels: int
    refusals: Sequence[str]  # for each value


def _slopes_within_levels(design: Encoding) -> Iterator[_Variation]:
    """Alone, as in (0 + treated | clinic), a slope need not vary: it says who has an effect."""
    names = [term.grouping.name for term in design.random for _ in design.effect_names(term)]
    for place, term in enumerate(design.random):
        if term.slopes and names.count(name := term.grouping.name) > 1:
            refusals = [
                f"{slope!r} is constant within each level of {name!r}, so no level has a slope of "
                f"its own. Keep it as a fixed term, and take it out of (... | {name})."
                for slope in design.effect_names(term)[term.intercept :]
            ]
            yield _Variation(partial(_slopes, place), len(term.grouping), refusals)


def _slopes(place: int, block: Block) -> tuple[Ints, Any]:
    return block.groups[place].codes, block.groups[place].slopes


def _groups_within_groups(design: Encoding) -> Iterator[_Variation]:
    for (i, first), (j, second) in combinations(enumerate(design.random), 2):
        shared = set(design.effect_names(first)) & set(design.effect_names(second))
        if shared and len(first.grouping) == len(second.grouping):
            refusal = (
                f"{first.grouping.name!r} and {second.grouping.name!r} put the rows in the same "
                "groups, so only the sum of their variances can be estimated. Keep one of them."
            )
            yield _Variation(partial(_other_groups, i, j), len(first.grouping), [refusal])


def _other_groups(place: int, other: int, block: Block) -> tuple[Ints, Floats]:
    return block.groups[place].codes, block.groups[other].codes[None].astype(float)


@dataclass(frozen=True, eq=False)
class _Seen:
    """Which values are known to vary within some level."""

    varies: Bools
    examples: Floats | None  # (values, levels): one from each level, or NaN; None once all vary

    @classmethod
    def of(cls, varies: Bools, examples: Floats) -> "_Seen":
        return cls(varies, None if varies.all() else examples)

    def merge(self, other: "_Seen") -> "_Seen":
        varies = self.varies | other.varies
        if self.examples is None or other.examples is None:
            return _Seen(varies, None)
        varies |= (np.abs(self.examples - other.examples) > 0).any(axis=1)
        return _Seen.of(varies, np.fmax(self.examples, other.examples))


def _survey(variations: Sequence[_Variation], block: Block) -> tuple[_Seen, ...]:
    found = []
    for read, n_levels, _ in variations:
        codes, values = read(block)
        examples = np.full((len(values), n_levels), np.nan)
        examples[:, codes] = values
        found.append(_Seen.of((examples.take(codes, axis=1) != values).any(axis=1), examples))
    return tuple(found)


def _require_variations(rows: Rows, variations: Sequence[_Variation]) -> None:
    survey = partial(_survey, variations)
    # The first block usually settles it, which saves a pass.
    if isinstance(rows.table.store, LocalRows) and all(
        own.varies.all() for own in survey(next(rows.map(lambda block: block)))
    ):
        return
    for variation, seen in zip(variations, rows.reduce(survey), strict=True):
        if not seen.varies.all():
            raise DataError(variation.refusals[int(seen.varies.argmin())])
