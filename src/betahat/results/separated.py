"""The directions of a separated fit, as tests, errors and plots need them."""

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.families.loss import SeparatingDirection
from betahat.results.linear_model import LinearModel


def working_limit(model: LinearModel) -> SeparatingDirection | None:
    """Return the direction of any separation, in the working columns."""
    if model.limit is None or model.effects:  # whose working rows are not separated
        return None
    coef, extra = np.hsplit(model.limit.direction, [model.design.width])
    return SeparatingDirection(
        np.hstack([model.basis.to_working(coef), extra]), model.limit.tolerance
    )


def leaves_open(model: LinearModel, contrasts: Floats) -> Bools:
    """Mark, as (equations, contrasts), those of the design's columns that separation frees."""
    if (own := model.open_direction) is None:
        return np.zeros((len(model.centred), len(contrasts)), bool)
    return own.moves(
        own.direction[:, : model.design.width] @ contrasts.T, model.centred @ contrasts.T
    )
