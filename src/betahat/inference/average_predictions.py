"""Weighted averages of a model's predictions, and their covariance by the delta method.

Sums from `prediction_sums` may be added, subtracted and scaled, over blocks or over settings of the
inputs, before `estimates_and_gradients` reads them.
"""

import numpy as np

from betahat.arrays import Floats
from betahat.design import Block
from betahat.design.block import times
from betahat.models.linear.links import IDENTITY
from betahat.models.linear.predictor import LinearModel


def averaging_weights(model: LinearModel, block: Block) -> Floats:
    """Return how many units each row stands for. Weights that are precisions play no part."""
    sampling = block.weights if model.has_sampling_weights else None
    weights = times(block.counts, block.trials, sampling)
    return np.ones(len(block)) if weights is None else weights


def prediction_sums(model: LinearModel, block: Block, weights: Floats) -> Floats:
    """Sum weighted predictions and their gradients, as (means, 1 + working parameters).

    The sums are NaN if some row's prediction is infinite, or not determined by the training data.
    """
    if model.link is IDENTITY:
        # All but the offset follows from the gradient, where a large intercept cancels exactly.
        values = np.array([0.0 if block.offset is None else block.offset @ weights])
    else:
        values = model.mean(block) @ weights
    undetermined = model.basis.undetermined(block)
    if not np.isfinite(values).all() or (undetermined is not None and undetermined.any()):
        return np.full((len(values), 1 + model.rank), np.nan)
    return np.column_stack([values, model.mean_gradient(block, weights)])


def estimates_and_gradients(model: LinearModel, sums: Floats) -> tuple[Floats, Floats]:
    """Read rows of `prediction_sums`, or of any linear combination of them."""
    values, gradients = sums[..., 0], sums[..., 1:]
    return values + gradients @ model.working if model.link is IDENTITY else values, gradients


def delta_method(model: LinearModel, gradients: Floats) -> Floats:
    """Return the covariance of estimates with these gradients; NaN for any that has no test."""
    covariance: Floats = gradients @ model.wald.covariance @ gradients.T
    untestable = model.is_untestable(gradients)
    covariance[untestable] = covariance[:, untestable] = np.nan
    return covariance
