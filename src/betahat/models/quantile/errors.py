"""Standard errors of a quantile regression, from each row's density at its quantile.

The density is the change in tau over the change in the row's fitted value, between the fits to a
quantile on either side (Hendricks and Koenker). The distance to those is Hall and Sheather's.
"""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import counted, listing, warn
from betahat.design import Block, Rows
from betahat.design.block import Gram, times, weighted_sum
from betahat.families.links import normal_density
from betahat.families.loss import Scores
from betahat.linalg.inverse import Inverse
from betahat.models.quantile.records import QuantileModel
from betahat.results.sandwich_errors import needs_sandwich, with_errors
from betahat.solvers.least_squares import target
from betahat.solvers.quantile.problem import Problem
from betahat.vcov.wald import NO_RESIDUAL_DF, Wald

_FEWEST_BEYOND = 10  # rows past the quantile for each coefficient, for normal theory to hold
_FEWEST_BETWEEN = 1  # rows expected between the neighbouring fits, for their gap to mean anything
_SUSPECT_DENSITY = 2  # times the median
_NOTABLE_SHARE = 0.2  # of a coefficient's variance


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
    shape = 1.5 * normal_density(z) ** 2 / (2 * z**2 + 1)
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
    products, errors = sums.densities.matrix(), "from each row's density (nid)"
    if not products.any() and _is_tied(model, sums) and model.pinball > model.rounding:
        products, errors = _kernel_products(model, working), "from a kernel density (Powell)"
    densities, axes = np.linalg.eigh(whiten.T @ products @ whiten)
    if df <= 0 or (model.rank and not densities.max() > 0):
        alerts = warn(NO_RESIDUAL_DF if df <= 0 else _no_density(model, sums), kind="no_density")
        return replace(model.with_wald(Wald(unscaled, df, np.nan)), notes=(*model.notes, *alerts))
    axes = whiten @ axes
    densities, borrowed = _shown_densities(model, working, densities, axes)
    meat = np.eye(model.rank) if squares is None else axes.T @ squares.matrix() @ axes

    def covariance(shifts: Floats) -> Floats:
        return tau * (1 - tau) * shifts @ meat @ shifts.T

    shifts = axes / densities
    scale = tau * (1 - tau) * problem.mean_weight / densities.mean() ** 2 if model.rank else 1.0
    wald = replace(Wald.scaled(unscaled, df, scale), sandwich=covariance(shifts), errors=errors)
    alerts = [*_borrowing(model, axes, borrowed), *_doubts(model, sums)]
    model = replace(model.with_wald(wald), notes=(*model.notes, *alerts))
    if not needs_sandwich(model):
        return model
    coef = model.working

    def scores(block: Block) -> Scores:
        return model.scores_of(target(block) - block.dot(coef[None]), block)

    model = with_errors(model, working, scores, Inverse(shifts @ axes.T), is_whole=False)
    # The fit passes through the rows that show no density, so their signs show no variance either.
    widened = model.wald.covariance + covariance(shifts * borrowed)
    return model.with_wald(replace(model.wald, sandwich=widened))


def _kernel_products(model: QuantileModel, working: Rows) -> Floats:
    """Weight the cross-products by a normal kernel of the residuals, as Powell does.

    This is for a fit so deep in tied rows that its neighbours are the same. It would seldom move
    in another sample, so errors that spread out the ties are cautious.
    """
    tau, coef, step = model.tau, model.working, bandwidth(model.tau, model.nobs)
    sigma = model.pinball / normal_density(special.ndtri(tau))  # of normal errors with that loss
    width = sigma * (special.ndtri(tau + step) - special.ndtri(tau - step))

    def summarize(block: Block) -> Gram:
        densities = normal_density((target(block) - block.dot(coef)) / width) / width
        return block.gram(times(densities, block.total_weight))

    return working.reduce(summarize).matrix()


def _shown_densities(
    model: QuantileModel, working: Rows, densities: Floats, axes: Floats
) -> tuple[Floats, Bools]:
    """Give the median density to the axes whose rows cannot show their own, and mark those.

    If the neighbouring fits pass through the same row of a rare level, its density comes out as
    nothing, or else as huge, from whatever gap the slopes leave in its other rows.
    """
    borrowed = densities <= tolerances.QUANTILE_FLAT * densities.max(initial=0)
    if borrowed.all():
        return densities, borrowed
    steep = densities > _SUSPECT_DENSITY * np.quantile(densities[~borrowed], 0.5, method="lower")
    between = 2 * bandwidth(model.tau, model.nobs)  # the share of rows between the neighbours
    # In a table so small that every axis is short of rows, none has a better density to lend.
    if steep.any() and between * model.nobs > 3 * _FEWEST_BETWEEN * model.rank:
        effective_rows = 1 / working.reduce(partial(_squared_shares, axes[:, steep].T))
        borrowed[steep] = between * effective_rows < _FEWEST_BETWEEN
    return np.where(borrowed, np.median(densities[~borrowed]), densities), borrowed


def _squared_shares(axes: Floats, block: Block) -> Floats:
    shares = block.dot(axes) ** 2 * (1.0 if block.weights is None else block.weights)
    return np.asarray(weighted_sum(shares**2, block.counts))


def _borrowing(model: QuantileModel, axes: Floats, borrowed: Bools) -> list[str]:
    """Name the coefficients whose errors rest on a density that is not their rows' own."""
    if not borrowed.any():
        return []
    squares = model.coefficients.to_coef(axes.T) ** 2
    marks = squares[borrowed].sum(axis=0) > _NOTABLE_SHARE * squares.sum(axis=0)
    return warn(
        f"At tau = {model.tau:g}, some rows are too few or too tied to show their own spread, so "
        f"the standard errors of {listing(compress(model.terms, marks)) or 'the fit'} take it to "
        "be like that of the rest. Merge any rare levels with lump=.",
        kind="borrowed_density",
    )


def _no_density(model: QuantileModel, sums: Sums) -> str:
    if np.isclose(sums.nobs_on_fit, model.nobs, rtol=0):
        return "The fit is exact, so it has no standard errors."
    return (
        f"There are no standard errors at tau = {model.tau:g}: the quantiles just above and below "
        "it are the same. Use more rows, or a less extreme quantile."
    )


def _is_tied(model: QuantileModel, sums: Sums) -> bool:
    # Repeated rows are ties too, but harmless until they outnumber the count's own sampling error.
    count_error = np.sqrt(model.tau * (1 - model.tau) * model.nobs)
    return bool(sums.nobs_on_fit > min(5 * model.rank, model.nobs / 10 + model.rank) + count_error)


def _doubts(model: QuantileModel, sums: Sums) -> list[str]:
    """Warn where the normal approximation fails: at a tied value, and far in a tail."""
    tau, nobs = model.tau, model.nobs
    tail = min(tau, 1 - tau) * nobs
    if _is_tied(model, sums):
        return warn(
            f"The fit at tau = {tau:g} passes through {counted(sums.nobs_on_fit, 'row')}. Its "
            "standard errors assume a response without such ties, so take them as rough. For "
            "counts or grades, poisson or ordinal says more.",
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
