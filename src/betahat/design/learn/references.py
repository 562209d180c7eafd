"""Keep the reference that a formula names at zero, where other factors span a term's margin.

In `treated:C(time, ref=-1) | unit`, R's rule gives every period a column, since `treated` is no
term. But the units' effects span it, so one column is aliased: the last, not the one named.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from betahat import engine
from betahat.base.arrays import Floats, Ints
from betahat.design.encoding import Encoding
from betahat.design.layout import Term
from betahat.design.variables import Variable
from betahat.sources.batch import Batch
from betahat.sources.table import Table


@dataclass(frozen=True, eq=False)
class _Extremes:
    """The least and greatest of some columns within each level of a factor."""

    low: Floats
    high: Floats

    def merge(self, other: "_Extremes") -> "_Extremes":
        return _Extremes(np.minimum(self.low, other.low), np.maximum(self.high, other.high))


def with_named_references(design: Encoding, table: Table) -> Encoding:
    """Drop baselines that add nothing from the interactions of a factor that has `ref=`."""

    def recoded(term: Term) -> Term:
        own = [design.variables[index] for index in term.variables]
        if all(variable.setting("ref") is None for variable in own):
            return term
        full = (
            is_full and not _is_spanned(design, table, own[:place] + own[place + 1 :])
            for place, is_full in enumerate(term.full)
        )
        return Term(term.variables, tuple(full))

    terms = tuple(recoded(term) if len(term.variables) > 1 else term for term in design.terms)
    return design if terms == design.terms else replace(design, terms=terms)


def _is_spanned(design: Encoding, table: Table, margin: Sequence[Variable]) -> bool:
    """Whether some factor with effects of its own has levels within which `margin` is constant."""
    state = design.state
    if any(variable.sparse for variable in margin):
        return False
    factors = [(factor.codes, len(factor)) for factor in design.absorbed]
    for term in design.terms:
        if len(term.variables) == 1 and (own := design.variables[term.variables[0]]).levels:
            factors.append((partial(own.values, state=state), len(own.levels)))

    def extremes(codes: Callable[[Batch], Ints], size: int, batch: Batch) -> _Extremes:
        values = np.column_stack([variable.values(batch, state) for variable in margin])
        low, high = (np.full((size, values.shape[1]), end) for end in (np.inf, -np.inf))
        np.minimum.at(low, levels := codes(batch), values)
        np.maximum.at(high, levels, values)
        return _Extremes(low, high)

    found = (engine.reduce(table, partial(extremes, *factor)) for factor in factors)
    return any(own is not None and (own.low >= own.high).all() for own in found)
