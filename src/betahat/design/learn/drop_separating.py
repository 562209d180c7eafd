"""Drop missing-value indicators and (other) levels that would cause separation by chance.

A column for rows that all lack some outcome has an infinite estimate, which rules that outcome out
for every later row with the same gap. So have two columns that differ only in such rows. The user
never asked for these columns, so they can be left out.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.base.errors import listing
from betahat.base.levels import MISSING_LEVEL, OTHER_LEVEL
from betahat.design.block import Block
from betahat.design.encoding import Encoding
from betahat.design.imputation_notes import training_notes
from betahat.design.learn.levels import with_levels
from betahat.design.rows import Rows
from betahat.design.subsets import with_terms, without_terms
from betahat.formula import parse

# For each outcome that a coefficient could rule out, the rows that have it.
Outcomes: TypeAlias = Callable[[Block], Sequence[Bools]]

# Where this many rows of an outcome were to be expected, its absence is a finding and not chance.
_EXPECTED = 5


def without_separating_columns(rows: Rows, outcomes: Outcomes) -> Rows:
    """Drop each added is.na(), (missing) and (other) whose rows lack an outcome by chance.

    One that has no rows goes too, as happens when the design was learned from more rows than these.
    """
    design = rows.design
    if not (added := _added_columns(design)):
        return rows
    factors = {place: design.variables[place] for place, _ in added}

    def tabulate(block: Block) -> tuple[Floats, Floats, dict[int, Array]]:
        counts = block.ones if block.counts is None else block.counts
        codes = {place: own.values(block.batch, design.state) for place, own in factors.items()}
        # A last column of no rows lets each be judged alone as it is against another.
        columns = np.array([*(codes[place] == code for place, code in added), counts < 0])
        groups, marked = [counts > 0, *outcomes(block)], columns.any(axis=0)
        parts = ((columns[:, own & marked], counts[own & marked]) for own in groups)
        return (
            np.array([(part * times) @ part.T for part, times in parts]),
            np.array([counts @ own for own in groups]),
            {k: np.bincount(codes[k], counts, len(own.levels or ())) for k, own in factors.items()},
        )

    together, totals, sizes = without_terms(rows).reserve(2 * len(added)).reduce(tabulate)
    separating = [added[column] for column in _separating(together, totals)]
    empty = [own for column, own in enumerate(added) if not together[0, column, column]]
    if not (dropped := [*separating, *empty]):
        return rows
    variables, terms = list(design.variables), list(design.terms)
    for place in {place for place, _ in dropped}:
        if variables[place].fallback is None:
            terms = [term for term in terms if term.variables != (place,)]
        else:
            levels = enumerate(factors[place].levels or ())
            left = {x: sizes[place][code] for code, x in levels if (place, code) not in dropped}
            variables[place] = with_levels(factors[place], left, factors[place].n_pooled)
    names = [factors[place].column_names()[code] for place, code in separating]
    note = (
        f"Left out {listing(names, 30)}, by which a few rows would rule out an outcome. Those gaps "
        f"are filled in unmarked, and those labels count as {OTHER_LEVEL} or else as the commonest."
    )
    smaller, outdated = with_terms(design, terms, variables), training_notes(design)
    notes = [earlier for earlier in rows.notes if earlier not in outdated]
    if len(notes) < len(rows.notes):
        notes += training_notes(smaller)
    return replace(rows, design=smaller, notes=(*notes, note) if separating else tuple(notes))


def _added_columns(design: Encoding) -> list[tuple[int, int]]:
    """List, by variable and level, the columns that the formula did not ask for."""
    marks = set(design.filling.indicators.values() if design.filling else ())
    if marks:
        marks = marks.difference(*parse(design.formula).expand(design.inputs).terms)
    added = []
    for place, variable in enumerate(design.variables):
        if variable.expr in marks:
            added.append((place, 1))
        elif variable.fallback is not None:
            own = [MISSING_LEVEL, OTHER_LEVEL] if variable.n_pooled else [MISSING_LEVEL]
            levels = enumerate(variable.levels or ())
            added += [(place, code) for code, level in levels if code and level in own]
    return added


def _separating(together: Floats, totals: Floats) -> list[int]:
    """Find the columns that differ from no rows, or from one kept, only by rows that separate.

    `together` counts the rows in each pair of columns, and `totals` those in all. Along their
    first axis come all rows, then those with each outcome.
    """
    alone, shares = together.diagonal(axis1=1, axis2=2), totals / totals[0]
    kept, dropped = [alone.shape[1] - 1], list[int]()
    for column in range(kept[0]):
        both = together[:, column, kept]
        # The rows in only this one, and in only the other: (sides, outcomes, kept).
        sides = np.array([alone[:, [column]] - both, alone[:, kept] - both])
        sizes, absent = sides[:, 0], shares @ (sides == 0)
        by_chance = (sizes == 0) | ((absent > 0) & (sizes * absent < _EXPECTED))
        separates = by_chance.all(axis=0) & sizes.any(axis=0)
        (dropped if separates.any() else kept).append(column)
    return dropped
