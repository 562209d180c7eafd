"""What a term's coefficients would be if factors were coded to sum to zero, for type III tests."""

from dataclasses import replace
from functools import reduce

import numpy as np

from betahat.arrays import Floats
from betahat.design import Block, Design, Rows
from betahat.design.layout import Placed
from betahat.design.subsets import with_terms


def sum_contrasts(design: Design, item: Placed) -> Floats:
    """Return rows over the design's columns that are zero when the sum-coded term is.

    They are the term's own coefficients, averaged evenly over the levels of other factors.
    """
    contrasts = np.zeros((len(item.columns), design.width))
    for other in design.layout.terms:
        if (share := _share(design, item, other)) is not None:
            contrasts[:, other.columns] = share
    return contrasts


def _share(design: Design, item: Placed, other: Placed) -> Floats | None:
    """Return what the coefficients of `other` add to those of `item`; None if nothing."""
    own, theirs = (dict(zip(x.term.variables, x.term.full, strict=True)) for x in (item, other))
    if any(design.variables[index].levels is None for index in own.keys() ^ theirs.keys()):
        return None
    if not all(own[index] for index in own.keys() - theirs.keys()):
        return None  # `other` is the same at levels that `item` contrasts
    # A matrix for each variable, from its columns in `other` to those in `item`.
    parts = {}
    for index in own | theirs:
        variable = design.variables[index]
        values = np.eye(len(variable.levels or ()) or variable.width or 1)
        if variable.levels:
            if index not in theirs:
                values = np.ones((len(values), 1))
            elif not theirs[index]:
                values = values[:, :-1] - values[:, -1:] if variable.sums_to_zero else values[:, 1:]
            if index not in own:
                values = values.mean(axis=0, keepdims=True)
            elif not own[index]:
                values = (
                    (values - values.mean(axis=0))[:-1]
                    if variable.sums_to_zero
                    else values[1:] - values[0]
                )
        parts[index] = values
    # Each term numbers its columns with its own first variable fastest.
    rows, columns = (
        np.indices([parts[index].shape[axis] for index in (term | parts)][::-1])[::-1]
        for axis, term in enumerate((own, theirs))
    )
    down, across = (
        dict(zip(own | parts, rows, strict=True)),
        dict(zip(theirs | parts, columns, strict=True)),
    )
    spread = (part[np.ix_(down[i].ravel(), across[i].ravel())] for i, part in parts.items())
    return np.asarray(reduce(np.multiply, spread))


def without_term(rows: Rows, index: int) -> Rows:
    """Show rows through the other terms, restricted so that one's `sum_contrasts` are zero."""
    whole = rows.design
    item = whole.layout.terms[index]
    smaller = with_terms(whole, [*whole.terms[:index], *whole.terms[index + 1 :]])
    others = np.delete(np.arange(whole.width), item.columns)
    # The term's coefficients follow from these, whose columns therefore take a share of its own.
    shares = sum_contrasts(whole, item)[:, others]
    tied = np.flatnonzero(shares.any(axis=0))
    if not len(tied):
        return replace(rows, design=smaller)
    combinations = np.zeros((len(tied), whole.width))
    combinations[np.arange(len(tied)), others[tied]] = 1.0
    combinations[:, item.columns] = -shares[:, tied].T
    if not whole.intercept:
        whole = replace(whole, centre=np.empty(0))
    destinations = np.arange(smaller.width + 1)
    destinations[tied] = smaller.width

    def restricted(block: Block) -> Block:
        columns = whole.encode(block.batch, response=False).dot(combinations)
        block = block.moved(destinations, block.width)
        dense, places = np.insert(block.dense, 1, columns, axis=0), np.insert(block.places, 1, tied)
        return replace(block, dense=dense, places=places)

    return replace(rows, design=smaller).through(restricted, len(tied))
