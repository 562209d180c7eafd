"""Solve least squares, spending passes on digits only where they are at risk."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Coded
from betahat.linalg.doubled import Doubled, product
from betahat.linalg.inverse import Inverse
from betahat.solvers.basis import Span, find_basis, is_small


class Solution(NamedTuple):
    """Least squares estimates for rows already prepared."""

    span: Span
    centred: Floats  # the coefficients of the centred columns
    coef: Floats  # the user's, with zero for aliased columns
    unscaled: Inverse
    rss: float
    exact: bool  # the residuals are no more than rounding


def solve(rows: Rows, span: Span | None = None) -> Solution:
    """Solve the least squares problem, given what `find_basis` finds if that is known."""
    design = rows.design
    span = span or find_basis(rows, response=True)
    found, basis = span.orthogonal, span.basis
    centred = -span.joint.to_design(found.explaining_last)[:-1]
    centred[: len(design.layout.unit)] += design.response_centre
    coef, rss = design.uncentre(centred), float(found.squares[-1])
    own = found.select(np.arange(basis.rank))
    at_risk = span.growth > (1 if is_small(rows) else tolerances.REFINED_GROWTH)
    if at_risk and basis.rank and not design.absorbed:  # refining would leave out the effects
        coef, rss = _refine(rows, coef, basis.to_design(np.eye(basis.rank), design), own.solve)
    return Solution(span, centred, coef, own.compact_inverse, rss, bool(found.aliased[-1]))


def target(block: Block) -> Floats:
    """Return the response less any offset."""
    return np.asarray(block.y if block.offset is None else block.y - block.offset)


def _refine(
    rows: Rows, coef: Floats, lifts: Floats, solve: Callable[[Floats], Floats]
) -> tuple[Floats, float]:
    """Polish estimates with residuals and X'r in doubled precision. Also return their RSS.

    Row j of `lifts` is working column j in terms of the user's columns, and `solve` solves the
    working columns' normal equations.
    """
    rows = rows.uncentred()
    for _ in range(tolerances.MOST_REFINEMENTS):
        exact, squares = rows.reduce(partial(_residual_products, coef))
        gradient = (exact * lifts).total(_sum_rows).rounded()
        working = solve(gradient)
        step = working @ lifts
        before, coef = coef, coef + step
        gained = float(gradient @ working)
        # An exact fit has only rounding to gain, and would repeat a step too small to take.
        if (coef == before).all() or (
            (np.abs(step) <= tolerances.REFINEMENT_STEP * np.abs(coef)).all()
            and gained <= tolerances.REFINEMENT_STEP * squares
        ):
            break
    return coef, max(squares - gained, 0.0)


def _sum_rows(values: Floats) -> Floats:
    return np.asarray(values.sum(axis=-1))


def _stored(block: Block) -> Iterator[tuple[Floats, Ints, Ints | None]]:
    """Yield each stored column's values, its places in the design, and any codes."""
    for values, place in zip(block.dense, block.places, strict=True):
        if place < block.width:
            yield values, np.array([place]), None
    for part in block.coded:
        if isinstance(part, Coded):
            yield block.ones if part.values is None else part.values, part.places, part.codes
        else:
            by_column = part.matrix.T.tocsr()
            for column, place in enumerate(part.places):
                yield by_column[[column]].toarray()[0], np.array([place]), None


def _residual_products(coef: Floats, block: Block) -> tuple[Doubled, float]:
    """Return X'Wr and r'Wr."""
    negated = np.append(-coef, 0.0)
    residual = Doubled.of(block.y)
    if block.offset is not None:
        residual += Doubled.of(-block.offset)
    for values, places, codes in _stored(block):
        residual += product(values, negated[places if codes is None else places[codes]])
    residual = Doubled.of(residual.high) + Doubled.of(residual.low)
    total_weight = block.total_weight
    weighted = residual if total_weight is None else residual * total_weight
    high, low = np.zeros((2, block.width + 1))
    for values, places, codes in _stored(block):
        add = _sum_rows if codes is None else partial(_sum_levels, codes, len(places))
        sums = (weighted * values).total(add)
        high[places], low[places] = sums.high, sums.low
    return Doubled(high[:-1], low[:-1]), float(weighted.high @ residual.high)


def _sum_levels(codes: Ints, n_levels: int, values: Floats) -> Floats:
    return np.asarray(np.bincount(codes, values, n_levels), np.float64)
