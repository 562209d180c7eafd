"""Standard errors of a quantile regression, from each row's density at its quantile.

The density is the change in tau over the change in the row's fitted value, between the fits to a
quantile on either side (Hendricks and Koenker). The distance to those is Hall and Sheather's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import counted, warn
from betahat.design import Block, Rows
from betahat.design.block import Gram
from betahat.families.loss import Scores
from betahat.linalg.inverse import Inverse
from betahat.models.quantile.records import QuantileModel
from betahat.results.sandwich_errors import needs_sandwich, with_errors
from betahat.solvers.least_squares import target
from betahat.solvers.quantile.problem import Problem
from betahat.vcov.wald import NO_RESIDUAL_DF, Wald

_FEWEST_BEYOND = 10  # rows past the quantile for each coefficient, for normal theory to hold


class Sums(NamedTuple):
    """What the last pass adds up for one quantile."""

    loss: float
    slope_off_fit: float
    weight_on_fit: float
    nobs_on_fit: float
    densities: Gram

    @classmethod
    def of(
        cls, block: Block, tau: float, residuals: Floats, gaps: Floats, rounding: float
    ) -> "Sums":
        """Sum a block, given the `gaps` between the neighbouring fits, per unit of tau."""
        weights = block.ones if block.total_weight is None else block.total_weight
        slopes, on_fit = weights * (tau - (residuals < 0)), np.abs(residuals) <= rounding
        counts = block.ones if block.counts is None else block.counts
        return cls(
            float(slopes @ residuals),
            slopes.sum() - slopes[on_fit].sum(),
            weights[on_fit].sum(),
            counts[on_fit].sum(),
            # Where the neighbours meet or cross, a row says nothing of its density.
            block.gram(weights / np.where(gaps > 0, gaps, np.inf)),
        )


def bandwidth(tau: float, nobs: float) -> float:
    """Return how far the neighbouring quantiles are from `tau`."""
    z = special.ndtri(tau)
    shape = 1.5 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1)
    width = float(np.cbrt(special.ndtri(0.975) ** 2 * shape / nobs))
    while width >= min(tau, 1 - tau) > 0:
        width /= 2
    return width


def with_density_errors(
    model: QuantileModel, working: Rows, problem: Problem, sums: Sums, squares: Gram | None
) -> QuantileModel:
    """Give a model its errors. `squares` are the cross-products under any squared weights."""
    tau, nobs, whiten = model.tau, model.nobs, problem.whiten
    unscaled, df = Inverse(whiten @ whiten.T), nobs - model.rank
    densities, axes = np.linalg.eigh(whiten.T @ sums.densities.matrix() @ whiten)
    if df <= 0 or not (densities > tolerances.QUANTILE_FLAT * densities.max(initial=0)).all():
        alerts = warn(NO_RESIDUAL_DF if df <= 0 else _no_density(tau), kind="no_density")
        return replace(model.with_wald(Wald(unscaled, df, np.nan)), notes=(*model.notes, *alerts))
    half = whiten @ (axes / densities @ axes.T)
    bread = half @ whiten.T
    covariance = half @ half.T if squares is None else bread @ squares.matrix() @ bread
    scale = tau * (1 - tau) * problem.mean_weight / densities.mean() ** 2 if model.rank else 1.0
    wald = replace(
        Wald.scaled(unscaled, df, scale),
        sandwich=tau * (1 - tau) * covariance,
        errors="from each row's density (nid)",
    )
    model = replace(model.with_wald(wald), notes=(*model.notes, *_doubts(model, sums)))
    if not needs_sandwich(model):
        return model
    coef = model.working

    def scores(block: Block) -> Scores:
        return model.scores_of(target(block) - block.dot(coef[None]), block)

    return with_errors(model, working, scores, Inverse(bread))


def _no_density(tau: float) -> str:
    return (
        f"There are no standard errors at tau = {tau:g}: in some of the rows, the quantiles just "
        "above and below it are the same. The response has many ties there, or a level or the "
        "tail has too few rows. Merge rare levels with lump=, or for a discrete response use "
        "ordinal or poisson."
    )


def _doubts(model: QuantileModel, sums: Sums) -> list[str]:
    """Warn where the normal approximation fails: at a tied value, and far in a tail."""
    tau, nobs = model.tau, model.nobs
    tail = min(tau, 1 - tau) * nobs
    # Repeated rows are ties too, but harmless until they outnumber the count's own sampling error.
    if sums.nobs_on_fit > 5 * model.rank + np.sqrt(tau * (1 - tau) * nobs):
        return warn(
            f"The fit at tau = {tau:g} passes through {counted(sums.nobs_on_fit, 'row')}. Its "
            "standard errors assume a response without such ties, so take them as rough.",
            kind="tied_quantile",
        )
    if tail < _FEWEST_BEYOND * model.rank:
        return warn(
            f"Only about {tail:,.3g} rows lie beyond tau = {tau:g}, for "
            f"{counted(model.rank, 'coefficient')}, so the standard errors may be far too small. "
            "Use fewer terms or a less extreme quantile.",
            kind="extreme_quantile",
        )
    return []
