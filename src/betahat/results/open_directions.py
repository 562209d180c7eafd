"""The directions in which separation leaves a model's coefficients open.

A fit keeps one direction that separates. Any other moves only the coefficients that have no finite
estimate, and none of the rows that are short of their limits. Those rows are not kept, so made-up
ones stand in for them. If too few do, a comparison is left open that the data determine.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from betahat import engine
from betahat.base import tolerances
from betahat.base.arrays import Array, Bools, Floats
from betahat.design import Block, Encoding
from betahat.design.block import Gram, GroupCodes
from betahat.design.variables import Variable
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.matrices import Matrix, compacted
from betahat.sources import Batch
from betahat.vcov.coefficients import Coefficients


def open_directions(
    coefficients: Coefficients, is_at_limit: Callable[[Block], Bools]
) -> list[Matrix]:
    """Return each equation's, as rows like the working coefficients, apart from any constant."""
    design, rng = coefficients.design, np.random.default_rng(0)
    is_lost = ~np.isfinite(coefficients.coef) & ~coefficients.aliased
    marks = is_lost[: coefficients.centred.size].reshape(-1, design.width)
    n_rows = tolerances.STAND_IN_ROWS + tolerances.STAND_IN_ROWS_A_COLUMN * marks.any(axis=0).sum()
    size = min(design.block_rows, tolerances.STAND_IN_ROWS // 4)

    def summarize(block: Block) -> tuple[Gram, Floats, float]:
        # Only the limits need centres. Without them, a level that is absent is all zeros.
        centred = block.dense - design.joint_centres[block.places, None]
        weights = np.where(is_at_limit(replace(block, dense=centred)), 0.0, 1.0)
        return block.gram(weights), block.tdot(weights), weights.sum()

    blocks = (_made_up(design, size, rng) for _ in range(0, n_rows, size))
    gram, sums, count = reduce(engine.merge, map(summarize, blocks))
    products = np.block([[count, sums], [sums[:, None], gram.matrix()]])
    found = (design.to_centred(_unresisted(products, own)) for own in marks)
    return [compacted(coefficients.basis.to_working(own)) for own in found]


def _unresisted(products: Floats, marks: Bools) -> Floats:
    """Return the mixes of the marked columns that are constant, given a first column of ones."""
    chosen = np.flatnonzero(np.r_[True, marks])
    own = products[np.ix_(chosen, chosen)]
    factor, lengths = orthogonalize(own), np.sqrt(own.diagonal())
    mixes = factor.combinations[:, ~factor.independent].T
    shares = np.abs(mixes) * lengths
    mixes[shares < tolerances.SEPARATION_SAME_DIRECTION * shares.max(axis=1, keepdims=True)] = 0.0
    whole = np.zeros((len(mixes), len(products)))
    whole[:, chosen] = mixes
    return whole[:, 1:]


def _made_up(design: Encoding, n_rows: int, rng: np.random.Generator) -> Block:
    """Draw uncentred rows. Columns are linear in each number, so two values of it are enough."""

    def draw(variable: Variable) -> Array:
        if variable.levels:
            return rng.integers(len(variable.levels), size=n_rows)
        ends = design.ranges.get(variable.expr.text, (0.0, 1.0))
        return rng.choice(np.array(ends, float), variable.zeros(n_rows).shape)

    layout, values = design.layout, list(map(draw, design.variables))
    dense = np.vstack([np.ones(n_rows), *(item.to_dense(values) for item, _ in layout.dense)])
    coded = tuple(part for term in layout.coded for part in term.parts(values, {}))
    groups = tuple(
        GroupCodes(term.kind, rng.integers(len(term.grouping), size=n_rows))
        for term in design.groups
    )
    places, batch = layout.places[: len(dense)], Batch({}, range(n_rows))
    return Block(dense, places, coded, design.width, batch, np.empty(0), groups=groups)
