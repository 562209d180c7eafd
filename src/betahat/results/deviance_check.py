"""Telling training rows by their deviance, where there are no checksums to tell them by.

Early model files lack some, and the fit of one group among many has none.
"""

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.families.loss import Likelihood, SeparatingDirection
from betahat.results.parts import Deviance


def gives_deviance(
    rows: Rows,
    likelihood: Likelihood,
    centred: Floats,
    limit: SeparatingDirection | None,
    deviance: Deviance,
) -> bool:
    """Whether rows have this residual deviance at these coefficients, to within rounding."""

    def sums(block: Block) -> tuple[float, Floats]:
        loss = likelihood.derivatives(block, centred.ravel(), limit, False).loss
        weights = block.ones if block.total_weight is None else block.total_weight
        return loss, block.tdot(weights)

    loss, columns = rows.reserve(3 * len(centred)).reduce(sums)
    # Interactions are not centred, so a large offset in one cancels in the linear predictor.
    cancelled = float(np.abs(centred).sum(axis=0) @ np.abs(columns))
    rounding = 1e-6 * max(deviance.residual, deviance.null) + 1e-15 * cancelled
    return abs(2 * loss - deviance.residual) <= rounding
