"""How much each training row sways a fit with a family."""

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.results.linear_model import LinearModel
from betahat.vcov.influence import influence


def family_influence(model: LinearModel, block: Block) -> list[Floats]:
    """Return `INFLUENCE` for a block of training rows of a fit that minimises its deviance."""
    model.design.require_no_effects("A row's influence")
    unit = np.sqrt(model.dispersion) or np.nan
    spread = model.basis.apply(block).quadratic(model.wald.inverse_information)
    scores = model.scores(block)
    assert scores.information is not None
    estimated = model.family.estimates_dispersion
    return influence(
        model.both_residuals(block).deviance / unit,
        (scores.equations[0] / unit) ** 2 * spread,
        spread * scores.information,
        model.rank,
        (model.deviance / unit**2, model.df_residual) if estimated else None,
    )
