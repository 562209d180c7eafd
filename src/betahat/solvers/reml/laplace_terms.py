"""What Laplace's approximation needs of each row, beyond what a GLM does."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Array, Floats
from betahat.design import Block
from betahat.design.block import total
from betahat.families.families import Tweedie
from betahat.families.family import Family, RowTerms
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LOG, LOGIT
from betahat.families.loss import Outcomes
from betahat.solvers.negative_binomial import theta_terms


def weighted_terms(family: Family, outcomes: Outcomes, eta: Floats, observed: bool) -> RowTerms:
    """Return the loss, and each row's score and information times its weight."""
    y, weights, _ = outcomes
    loss, score, information = family.terms(y, eta.copy(), weights)
    if observed and not family.is_canonical:
        information = family.observed_information(y, eta)
    if weights is None:
        return RowTerms(float(loss), score, information)
    return RowTerms(float(loss), score * weights, information * weights)


def working_response(outcomes: Outcomes, eta: Floats, terms: RowTerms) -> Floats:
    """Return the response of the matching least squares problem, times its weight."""
    linear = eta if outcomes.offset is None else eta - outcomes.offset
    return terms.information * linear + terms.score


def information_slope(family: Family, outcomes: Outcomes, eta: Floats, terms: RowTerms) -> Floats:
    """Return the derivative in η of the observed information in `weighted_terms`."""
    if family.is_canonical and family.link is LOG:
        return terms.information
    if family.is_canonical and family.link is LOGIT:
        return np.asarray(terms.information * np.tanh(eta * -0.5))
    step = tolerances.ROW_DIFFERENCE * _eta_scale(family, eta)
    above, below = (_information(family, outcomes, eta + own) for own in (step, -step))
    return (above - below) / (2 * step)


def information_derivatives(
    family: Family, outcomes: Outcomes, eta: Floats
) -> tuple[Floats, Floats]:
    """Return the first two derivatives in η of the observed information."""
    step = tolerances.NUISANCE_DIFFERENCE * _eta_scale(family, eta)
    above, at, below = (_information(family, outcomes, eta + own) for own in (step, 0.0, -step))
    return (above - below) / (2 * step), (above + below - 2 * at) / step**2


def _information(family: Family, outcomes: Outcomes, eta: Floats) -> Floats:
    y, weights, _ = outcomes
    own = (
        family.terms(y, eta).information
        if family.is_canonical
        else family.observed_information(y, eta)
    )
    return own if weights is None else own * weights


def _eta_scale(family: Family, eta: Floats) -> Floats | float:
    """Return a change in η that counts as large: one, unless η has units from the response."""
    return np.abs(eta) + np.finfo(float).tiny if np.isinf(family.link.limits[1]) else 1.0


def saturated(likelihood: FamilyLikelihood, dispersion: float, block: Block) -> float:
    """Sum the log likelihood at means equal to the responses.

    Where there is a dispersion, a weight divides it. A family with no density has the extended
    quasi-likelihood, less its constants.
    """
    family, y, weights = likelihood.family, likelihood.response(block), likelihood.weights(block)
    if not family.estimates_dispersion:
        return 0.0 if y.dtype == bool else total(family.saturated(y, weights, 1.0), block.counts)
    own: Array = np.asarray(dispersion if weights is None else dispersion / weights)
    if family.has_likelihood:
        return total(family.saturated(y, None, own), block.counts)  # type: ignore[arg-type]
    if isinstance(family, Tweedie) and 1 < family.parameter < 2:
        return total(_tweedie_peaks(y, family.parameter, own * block.ones), block.counts)
    return total(np.log(own) * block.ones, block.counts) / -2


def _tweedie_peaks(y: Floats, power: float, dispersions: Floats) -> Floats:
    """Return the log density of a Poisson sum of gammas at its own mean, which is zero at zero."""
    positive, peaks = y > 0, np.zeros(len(y))
    spread = dispersions[positive] * y[positive] ** (power - 2)  # the squared relative error
    shape, rate = (2 - power) / (power - 1), 1 / (spread * (2 - power))
    with np.errstate(all="ignore"):
        series = special.log_wright_bessel(shape, 0, rate * (shape * rate) ** shape)
    exact = series - rate * (1 + shape)
    saddlepoint = power * (power - 3) * spread / 24 - np.log(2 * np.pi * spread) / 2
    is_exact = np.isfinite(exact) & (spread > tolerances.TWEEDIE_SADDLEPOINT)
    peaks[positive] = np.where(is_exact, exact, saddlepoint) - np.log(y[positive])
    return peaks


class ThetaSlopes(NamedTuple):
    """Derivatives in the log of the negative binomial's θ."""

    log_likelihood: float
    curvature: float  # the sum of the squares of the rows' shares of that, which is positive
    score: Floats  # of each row's `weighted_terms`
    information: Floats

    @classmethod
    def of(cls, family: Family, outcomes: Outcomes, eta: Floats) -> "ThetaSlopes":
        """Differentiate some rows."""
        (y, weights, _), theta, step = outcomes, family.parameter, tolerances.NUISANCE_DIFFERENCE
        shares = theta * theta_terms(y, family.mean(family.link.limited(eta)), theta)[0]
        above, below = (
            np.array(weighted_terms(replace(family, parameter=own), outcomes, eta, True)[1:])
            for own in theta * np.exp([step, -step])
        )
        score, information = (above - below) / (2 * step)
        return cls(total(shares, weights), total(shares**2, weights), score, information)
