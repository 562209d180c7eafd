"""Refuse random terms whose variances the data cannot tell apart from something else."""

from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.errors import DataError, counted
from betahat.design import Block, Encoding, Rows
from betahat.design.groups import GroupTerm
from betahat.families.family import Family
from betahat.formula import Call, Expr, Name


def require_identified(rows: Rows, family: Family) -> None:
    """Check each random term of the design against the rows and the other terms."""
    design = rows.design
    for term in design.random:
        _require_replicates(rows, term, family)
        _require_not_fixed(design, term)
    for first, second in combinations(design.random, 2):
        _require_distinct(design, first, second)
    _require_varying_slopes(rows)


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


def _require_not_fixed(design: Encoding, term: GroupTerm) -> None:
    name, columns = term.grouping.name, set(term.grouping.columns)
    for item in design.layout.terms if term.intercept else ():
        factors = {_column(own.expr) if own.levels else None for own in item.variables}
        if factors == columns and not design.roles.lump:
            raise DataError(
                f"{name!r} is both a fixed term and a random intercept, and the fixed term leaves "
                "no variance among its levels to estimate. Keep one of them."
            )


def _column(expr: Expr) -> str | None:
    """Name the column whose values are a factor's levels, if they are."""
    if isinstance(expr, Call) and expr.function in ("C", "factor", "as.factor"):
        expr = expr.args[0]
    return expr.name if isinstance(expr, Name) else None


def _require_distinct(design: Encoding, first: GroupTerm, second: GroupTerm) -> None:
    ours, theirs = set(first.grouping.columns), set(second.grouping.columns)
    is_same = len(first.grouping) == len(second.grouping) and (ours < theirs or theirs < ours)
    if is_same and set(design.effect_names(first)) & set(design.effect_names(second)):
        raise DataError(
            f"{first.grouping.name!r} and {second.grouping.name!r} put the rows in the same "
            "groups, so only the sum of their variances can be estimated. Keep one of them."
        )


@dataclass(frozen=True, eq=False)
class _Slopes:
    """Which of a term's slopes are known to vary within some level."""

    varies: Bools
    values: Floats | None  # (slopes, levels): one from each level, or NaN; None once all vary

    @classmethod
    def of(cls, varies: Bools, values: Floats) -> "_Slopes":
        return cls(varies, None if varies.all() else values)

    def merge(self, other: "_Slopes") -> "_Slopes":
        varies = self.varies | other.varies
        if self.values is None or other.values is None:
            return _Slopes(varies, None)
        varies |= (np.abs(self.values - other.values) > 0).any(axis=1)
        return _Slopes.of(varies, np.fmax(self.values, other.values))


def _survey_slopes(sizes: dict[int, int], block: Block) -> dict[int, _Slopes]:
    found = {}
    for place, n_levels in sizes.items():
        _, codes, slopes = block.groups[place]
        assert slopes is not None
        values = np.full((len(slopes), n_levels), np.nan)
        values[:, codes] = slopes
        found[place] = _Slopes.of((values.take(codes, axis=1) != slopes).any(axis=1), values)
    return found


def _require_varying_slopes(rows: Rows) -> None:
    """Refuse a slope that is constant within levels, unless it is their only effect.

    Alone, as in (0 + treated | clinic), it says which levels have an effect.
    """
    design = rows.design
    names = [term.grouping.name for term in design.random for _ in design.effect_names(term)]
    sizes = {
        place: len(term.grouping)
        for place, term in enumerate(design.random)
        if term.slopes and names.count(term.grouping.name) > 1
    }
    if not sizes:
        return
    survey = partial(_survey_slopes, sizes)
    if rows.in_memory:  # the first block usually settles it
        top = next(iter(rows.map(survey)))
        if all(own.varies.all() for own in top.values()):
            return
    for place, found in rows.reduce(survey).items():
        if not found.varies.all():
            term = design.random[place]
            slope = design.effect_names(term)[term.intercept + int(found.varies.argmin())]
            name = term.grouping.name
            raise DataError(
                f"{slope!r} is constant within each level of {name!r}, so no level has a slope of "
                f"its own. Keep it as a fixed term, and take it out of (... | {name})."
            )
