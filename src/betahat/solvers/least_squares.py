"""Solve least squares, spending passes on digits only where they are at risk."""

from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.linalg.inverse import Inverse
from betahat.solvers.basis import Span, find_basis, is_small
from betahat.solvers.refinement import refine

# Large data is refined only where QR alone would leave fewer than about eleven digits.
GROWTH_ACCEPTED = 1e5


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
    at_risk = span.growth > (1 if is_small(rows) else GROWTH_ACCEPTED)
    if at_risk and basis.rank and not design.absorbed:  # refining would leave out the effects
        coef, rss = refine(rows, coef, basis.to_design(np.eye(basis.rank), design), own.solve)
    return Solution(span, centred, coef, own.compact_inverse, rss, bool(found.aliased[-1]))


def target(block: Block) -> Floats:
    """Return the response less any offset."""
    return np.asarray(block.y if block.offset is None else block.y - block.offset)
