"""The leverages of a penalised fit: how far each row's fitted value follows its own response.

While its nonzero slopes keep their signs, a lasso's penalty is linear in them. So the fit moves as
a ridge regression on those columns does, and that hat matrix's trace is its degrees of freedom.
"""

from dataclasses import replace

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import Gram, times, total
from betahat.families.links import IDENTITY
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.models.penalized.penalty_factors import rarity_factors, scales_of, spreads
from betahat.results.influence import WithLeverages
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Deviance, MaximumLikelihood
from betahat.solvers.basis import Basis
from betahat.solvers.elastic_net.data import TrainingSets
from betahat.vcov.wald import Wald

MOST_ACTIVE = 2_000


def with_penalized_leverages(
    model: LinearModel, rows: Rows, ridge: float, column_spreads: Floats
) -> LinearModel:
    """Give leverages to a fit of one equation, where `ridge` is the ridge part of its penalty."""
    design, family, options = model.design, model.family, model.options
    standardize = options["standardize"]
    scales = scales_of(design, options["unpenalized"] or (), standardize).at(column_spreads)
    scales *= rarity_factors(rows, standardize, TrainingSets())[0]
    active, notes = np.flatnonzero((model.centred[0] != 0) | (scales == 0)), []
    if len(active) > MOST_ACTIVE:
        active = active[:0]
        notes.append(f"Leverages are taken as zero, past {MOST_ACTIVE:,} nonzero coefficients.")

    def summarize(block: Block) -> tuple[Gram, Floats]:
        weights, y = times(block.total_weight, block.trials), block.centred_response
        sums = [total(own**2, block.counts) for own in model.both_residuals(block)]
        sums += [total(block.ones, block.total_weight), *(total(y**k, weights) for k in range(3))]
        information = times(model.scores(block).information, block.counts)
        return block.select(active).gram(information), np.array(sums)

    products, sums = rows.reduce(summarize)
    # Sampling weights are brought to a mean of one, as in `logit`.
    weight_scale = model.nobs / sums[2] if model.has_sampling_weights else 1.0
    deviance, pearson, _, weight, response, squares = weight_scale * sums
    is_squares = model.has("normal_errors") and model.link is IDENTITY
    if is_squares:  # whose ridge part is in units of the response's spread
        ridge /= float(spreads(response / weight * design.intercept, squares / weight)) or 1.0
    information = weight_scale * products.matrix()
    inverse = orthogonalize(information + np.diag(weight * ridge * scales[active] ** 2)).inverse()
    trace = float(np.sum(inverse * information))
    df, dispersion = model.nobs - trace, 1.0
    if family.estimates_dispersion:
        dispersion = pearson / df if df > 0 else np.nan
    parts = replace(
        model.parts,
        wald=Wald(Inverse(inverse), df, dispersion),
        deviance=Deviance(deviance, np.nan, is_squares),
        mle=MaximumLikelihood(np.nan, (), weight_scale),
    )
    local = replace(model, basis=replace(Basis.plain(design.width), kept=active), parts=parts)
    return WithLeverages.of(
        local, lambda block: block.select(active).quadratic(inverse), trace, dispersion, notes
    )
