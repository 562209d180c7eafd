"""Find the factors whose levels belong within those of others, as plots do within sites.

As in emmeans, a factor is nested in another if each of its levels occurs with only one level of
that other, or if the formula never has it without that other.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Ints
from betahat.base.levels import Label
from betahat.design import Rows
from betahat.sources import Batch

Codes: TypeAlias = Callable[[Batch], Mapping[str, Ints]]  # by factor; -1 where there is no level


class Nest(NamedTuple):
    """What a factor is nested in, and its levels within each combination of theirs."""

    parents: tuple[str, ...]  # with their own parents
    levels: Mapping[tuple[Label, ...], set[Label]]


def find_nests(
    rows: Rows,
    levels: Mapping[str, Sequence[Label]],
    codes: Codes,
    terms: Sequence[set[str]],
    is_aliased: bool,
) -> dict[str, Nest]:
    """Return the nested ones among some factors, given the columns that each term reads."""
    parents: dict[str, set[str]] = {name: set() for name in levels}
    # Nesting in the data repeats columns, so a fit of full rank needs no search for it.
    if is_aliased and len(levels) > 1:
        found = rows.reduce_batches(lambda batch: _Parents.of(levels, codes(batch))).codes
        for (child, parent), own in found.items():
            is_whole = set(own.tolist()) == set(range(len(levels[parent])))
            if is_whole and child not in parents[parent]:
                parents[child].add(parent)
    its_terms = {name: [term for term in terms if name in term] for name in levels}
    for child, own_terms in its_terms.items():
        always_with = set(levels).intersection(*own_terms) if own_terms else set()
        # In a:b alone, each always comes with the other. They are crossed.
        parents[child] |= {name for name in always_with if its_terms[name] != own_terms}
    for name in levels:
        for own_parents in parents.values():
            if name in own_parents:
                own_parents |= parents[name]
    nested = {
        child: (*(name for name in levels if name in own), child)
        for child, own in parents.items()
        if own and child not in own
    }
    return _tabulated(rows, levels, codes, nested) if nested else {}


@dataclass(frozen=True, eq=False)
class _Parents:
    """For each (child, parent) that rows leave nested, the parent's code for each child's level."""

    codes: Mapping[tuple[str, str], Ints]  # -1 for a level that does not occur

    @classmethod
    def of(cls, levels: Mapping[str, Sequence[Label]], codes: Mapping[str, Ints]) -> "_Parents":
        factors, found = [name for name, own in codes.items() if own.min() >= 0], {}
        for child, parent in permutations(factors, 2):
            own = np.full(len(levels[child]), -1)
            for some in (slice(tuning.NESTING_FIRST_ROWS), slice(None)):
                own[codes[child][some]] = codes[parent][some]
                if (own[codes[child][some]] != codes[parent][some]).any():
                    break
            else:
                found[child, parent] = own
        return cls(found)

    def merge(self, other: "_Parents") -> "_Parents":
        both = ((k, own, other.codes[k]) for k, own in self.codes.items() if k in other.codes)
        return _Parents(
            {k: np.maximum(a, b) for k, a, b in both if ((a == b) | (a < 0) | (b < 0)).all()}
        )


def _tabulated(
    rows: Rows,
    levels: Mapping[str, Sequence[Label]],
    codes: Codes,
    nested: Mapping[str, tuple[str, ...]],
) -> dict[str, Nest]:
    """Find the combinations that occur of each nested factor, given last, and its parents."""

    def combinations(batch: Batch) -> tuple[dict[tuple[int, ...], int], ...]:
        found = codes(batch)
        distinct = (np.unique([found[name] for name in names], axis=1) for names in nested.values())
        return tuple(dict.fromkeys(map(tuple, own.T.tolist()), 1) for own in distinct)

    nests = {}
    for (child, names), seen in zip(nested.items(), rows.reduce_batches(combinations), strict=True):
        # A number may take other values than those set, and other rows may lack some levels.
        if min(map(min, seen)) >= 0 and len({own[-1] for own in seen}) == len(levels[child]):
            within = defaultdict(set)
            for own in seen:
                *outer, inner = (levels[name][code] for name, code in zip(names, own, strict=True))
                within[tuple(outer)].add(inner)
            nests[child] = Nest(names[:-1], dict(within))
    return nests
