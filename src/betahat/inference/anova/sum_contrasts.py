"""Type III hypotheses: each term averaged over other factors, at the means of other numbers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import BetahatError, listing
from betahat.design import Block, Encoding, Rows
from betahat.design.block import weighted_sum
from betahat.design.layout import Placed
from betahat.design.subsets import with_terms
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel

# Of each column of some numeric variables, by the variable's place in the design.
Means: TypeAlias = Mapping[int, Floats]


def unsmoothed(design: Encoding) -> list[Placed]:
    """List the terms but the smooths, which have their own tests and are in every model."""
    smoothed = {smooth.term.term for smooth in design.smooths}
    return [item for item in design.layout.terms if item.term not in smoothed]


def number_means(model: LinearModel, rows: Rows | None) -> Means:
    """Return the weighted means of the numbers on whose value the test of another term depends."""
    design = model.design
    wanted = sorted({index for item in unsmoothed(design) for index in _held(design, item)})
    if not wanted:
        return {}
    if rows is not None:

        def sums(block: Block) -> tuple[Floats, ...]:
            values = (design.variables[i].values(block.batch, design.state) for i in wanted)
            columns = (np.asarray(own, np.float64).T for own in (block.ones, *values))
            return tuple(np.atleast_1d(weighted_sum(own, block.total_weight)) for own in columns)

        total_weight, *totals = rows.reduce(sums)
        return {index: total / total_weight for index, total in zip(wanted, totals, strict=True)}
    alone = {item.term.variables: item.columns for item in design.layout.terms}
    if not (model.is_least_squares and design.intercept and all((i,) in alone for i in wanted)):
        names = listing(design.variables[index].expr.text for index in wanted)
        raise BetahatError(
            f"Type III tests put numbers at their means, and this fit does not hold that of "
            f"{names}. Pass data=, the rows it was fitted on."
        )
    # In least squares, the information's first row is the columns' sums.
    working = orthogonalize(model.wald.inverse_information).solve(np.eye(1, model.rank)[0])
    means = model.basis.to_working(design.to_centred(np.eye(design.width))) @ working / working[0]
    return {index: means[alone[index,]] for index in wanted}


def held_at(design: Encoding, item: Placed, means: Means) -> str | None:
    """Say at which means a term is tested, if at any."""
    named = [
        f"mean {design.variables[index].expr.text}"
        + (f" = {number(means[index][0])}" if len(means[index]) == 1 else "")
        for index in _held(design, item)
    ]
    return ", ".join(named) or None


def _held(design: Encoding, item: Placed) -> list[int]:
    others = (other for other in unsmoothed(design) if _adds_to(item, other))
    added = {index for other in others for index in other.term.variables}
    return [i for i in sorted(added - set(item.term.variables)) if not design.variables[i].levels]


def _adds_to(item: Placed, other: Placed) -> bool:
    """Whether `other` has each variable of `item`, but for factors that keep every level there."""
    own = zip(item.term.variables, item.term.full, strict=True)
    return all(full or index in other.term.variables for index, full in own)


def sum_contrasts(design: Encoding, item: Placed, means: Means) -> Floats:
    """Return rows over the design's columns that are zero when the sum-coded term is.

    They are the term's own coefficients, averaged evenly over the levels of other factors, at the
    means of other numbers.
    """
    contrasts = np.zeros((len(item.columns), design.width))
    for other in unsmoothed(design):
        if _adds_to(item, other):
            contrasts[:, other.columns] = _share(design, item, other, means)
    return contrasts


def _share(design: Encoding, item: Placed, other: Placed, means: Means) -> Floats:
    """Return what the coefficients of `other` add to those of `item`."""
    own, theirs = (dict(zip(x.term.variables, x.term.full, strict=True)) for x in (item, other))
    # A matrix for each variable, from its columns in `other` to those in `item`.
    parts = {}
    for index in own | theirs:
        variable = design.variables[index]
        values = np.eye(len(variable.levels or ()) or variable.width or 1)
        if variable.levels:
            if index not in theirs:
                values = np.ones((len(values), 1))
            elif not theirs[index]:
                values = variable.level_effects(values[1:, 1:])
            if index not in own:
                values = values.mean(axis=0, keepdims=True)
            elif not own[index]:
                values = variable.contrast_coefficients(values)
        elif index not in own:
            values = means[index][None]
        parts[index] = values
    # Each term numbers its columns with its own first variable fastest.
    rows, columns = (
        np.indices([parts[index].shape[axis] for index in (term | parts)][::-1])[::-1]
        for axis, term in enumerate((own, theirs))
    )
    down = dict(zip(own | parts, rows, strict=True))
    across = dict(zip(theirs | parts, columns, strict=True))
    spread = (part[np.ix_(down[i].ravel(), across[i].ravel())] for i, part in parts.items())
    return np.asarray(reduce(np.multiply, spread))


def without_term(rows: Rows, index: int, means: Means) -> Rows:
    """Show rows through the other terms, restricted so that one's `sum_contrasts` are zero."""
    whole = rows.design
    item = whole.layout.terms[index]
    smaller = with_terms(whole, [*whole.terms[:index], *whole.terms[index + 1 :]])
    others = np.delete(np.arange(whole.width), item.columns)
    # The term's coefficients follow from these, whose columns therefore take a share of its own.
    shares = sum_contrasts(whole, item, means)[:, others]
    tied = np.flatnonzero(shares.any(axis=0))
    if not len(tied):
        return replace(rows, design=smaller)
    combinations = np.zeros((len(tied), whole.width))
    combinations[np.arange(len(tied)), others[tied]] = 1.0
    combinations[:, item.columns] = -shares[:, tied].T
    if not whole.intercept:
        whole = replace(whole, centre=np.empty(0))

    def restricted(block: Block) -> Block:
        return block.with_replaced(
            tied, whole.encode(block.batch, response=False).dot(combinations)
        )

    return replace(rows, design=smaller).map_blocks(restricted, len(tied))
