"""Families of distributions: how a response varies about its mean.

A new family defines its variance, its deviance and its density, and takes a line in `FAMILIES`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats
from betahat.design.block import times, weighted_sum
from betahat.families.family import Family, RowTerms
from betahat.families.links import IDENTITY, INVERSE, LOG, LOGIT

_ABOVE_MINUS_ONE = np.nextafter(-1.0, 0.0)
_TINY = np.finfo(float).tiny


def _y_log_ratio(y: Floats, excess: Floats, mean: Floats) -> Floats:
    """Return y log(y / mean) from `excess`, y − mean, without cancellation where they are close."""
    return np.asarray(y * np.log1p(np.maximum(excess / mean, _ABOVE_MINUS_ONE)))


def by_value(function: Callable[[Floats], Floats], y: Floats) -> Floats:
    """Apply a slow function; to each distinct value only, if all are small whole numbers."""
    if len(y) and y.max() < len(y) and np.array_equal(whole := y.astype(np.intp), y):
        return function(np.arange(whole.max() + 1.0)).take(whole)
    return function(y)


class Gaussian(Family):
    name = "gaussian"
    title = "Gaussian"
    links = ("identity", "log", "inverse", "sqrt")
    means = (-np.inf, np.inf)

    def variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        return (y - mean) ** 2 / 2

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        precisions: Floats = times(np.full(len(y), 1 / (2 * np.pi * dispersion)), weights)
        return np.log(precisions) / 2

    def fitted_dispersion(self, deviance: float, nobs: float, total_weight: float) -> float:
        return deviance / nobs

    @np.errstate(all="ignore")
    def terms(self, y: Array, eta: Floats, weights: Floats | None = None) -> RowTerms:
        if self.link is not IDENTITY:
            return super().terms(y, eta, weights)
        raw = y - eta
        loss = weighted_sum(raw * raw, weights) / 2
        return RowTerms(np.where(np.isfinite(loss), loss, np.inf), raw, np.ones_like(raw))

    def residuals(self, y: Array, eta: Floats) -> tuple[Floats, Floats]:
        raw = y - self.link.inverse(eta)
        return raw, raw

    @property
    def responses(self) -> tuple[str, Callable[[Floats], Bools]]:
        return "finite", np.isfinite

    @property
    def is_canonical(self) -> bool:
        return self.link is IDENTITY


class Poisson(Family):
    name = "poisson"
    title = "Poisson"
    estimates_dispersion = False
    counts_events = True

    def variance(self, mean: Floats) -> Floats:
        return mean

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        # The ratio's rounding cancels between the two parts, and log is far quicker than log1p.
        ratio = np.asarray(y / mean)
        excess = np.asarray(ratio - 1)
        excess *= mean
        np.fmin(excess, y, out=excess)  # which is y, not NaN, at a mean of zero
        halves: Floats = np.log(np.maximum(ratio, _TINY, out=ratio), out=ratio)
        halves *= y
        halves -= excess
        return halves

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        peaks = by_value(lambda k: special.xlogy(k, k) - k - special.gammaln(k + 1), y)
        return times(peaks, weights)

    @property
    def responses(self) -> tuple[str, Callable[[Floats], Bools]]:
        return "zero or more", lambda y: y >= 0

    @property
    def is_canonical(self) -> bool:
        return self.link is LOG


class QuasiPoisson(Poisson):
    name = "quasipoisson"
    title = "Quasi-Poisson"
    estimates_dispersion = True
    has_likelihood = False


class NegativeBinomial(Poisson):
    """Counts with variance μ + μ²/θ. An infinite θ is Poisson's."""

    name = "negative_binomial"
    title = "Negative binomial"
    estimates_parameter = True

    def variance(self, mean: Floats) -> Floats:
        return mean + mean**2 / self.parameter

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        if not np.isfinite(theta := self.parameter):
            return super().half_deviance(y, mean)
        # Arranged so that counts far above θ, or far below it, cancel no digits.
        excess = y - mean
        shift = np.copysign(np.log1p(np.abs(excess) / (np.minimum(y, mean) + theta)), excess)
        return _y_log_ratio(y, excess * theta, mean * (y + theta)) - theta * shift

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        if not np.isfinite(theta := self.parameter):
            return super().saturated(y, weights, dispersion)

        def peak(k: Floats) -> Floats:
            ways = -special.betaln(k + 1, theta) - np.log(k + theta)
            return np.asarray(
                ways - theta * np.log1p(k / theta) + special.xlogy(k, k / (k + theta))
            )

        return times(by_value(peak, y), weights)

    @property
    def is_canonical(self) -> bool:
        return self.link is LOG and not np.isfinite(self.parameter)


class Gamma(Family):
    name = "gamma"
    title = "Gamma"

    def variance(self, mean: Floats) -> Floats:
        return mean**2

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        ratio = y / mean
        return np.asarray(ratio - 1 - np.log(ratio))

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        shape = 1 / dispersion
        # The terms of the first form cancel at a large shape.
        peak = np.where(
            shape < tolerances.STIRLING_SHAPE,
            shape * np.log(shape) - shape - special.gammaln(shape),
            np.log(shape / (2 * np.pi)) / 2 - dispersion / 12 * (1 - dispersion**2 / 30),
        )
        return np.asarray(times(peak - np.log(y), weights))

    @property
    def is_canonical(self) -> bool:
        return self.link is INVERSE


class InverseGaussian(Family):
    name = "inverse_gaussian"
    title = "Inverse Gaussian"

    def variance(self, mean: Floats) -> Floats:
        return mean * mean**2

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        return (y / mean - 1) ** 2 / (2 * y)

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        peaks: Floats = -(np.log(2 * np.pi * dispersion) + 3 * np.log(y)) / 2
        return times(peaks, weights)


class Tweedie(Family):
    """A variance of μ to some power. Between 1 and 2, the response may be zero."""

    name = "tweedie"
    title = "Tweedie"
    has_likelihood = False  # none in closed form

    def variance(self, mean: Floats) -> Floats:
        return mean**self.parameter

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        power = self.parameter
        if power in (1, 2):
            return (Poisson if power == 1 else Gamma)(self.link).half_deviance(y, mean)
        own = y ** (2 - power) / ((1 - power) * (2 - power))
        return own + mean ** (1 - power) * (mean / (2 - power) - y / (1 - power))

    @property
    def responses(self) -> tuple[str, Callable[[Floats], Bools]]:
        return Poisson(self.link).responses if self.parameter < 2 else super().responses


class Binomial(Family):
    """Shares of successes, or booleans. A row's weight includes its number of trials."""

    name = "binomial"
    title = "Binomial"
    links = ("logit", "probit", "cloglog", "log", "identity")
    estimates_dispersion = False
    means = (0.0, 1.0)

    def variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        return _binomial_half_deviance(y, mean, 1 - mean)

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        trials = np.ones(len(y)) if weights is None else weights
        successes, failures = trials * y, trials * (1.0 - y)
        ways = -np.log1p(trials) - special.betaln(successes + 1, failures + 1)
        return np.asarray(ways + special.xlogy(successes, y) + special.xlogy(failures, 1.0 - y))

    @property
    def responses(self) -> tuple[str, Callable[[Floats], Bools]]:
        return "from 0 to 1", lambda y: (y >= 0) & (y <= 1)

    @property
    def is_canonical(self) -> bool:
        return self.link is LOGIT

    @property
    def ratio(self) -> str | None:
        return "risk ratio" if self.link is LOG else self.link.ratio

    @np.errstate(all="ignore")
    def terms(self, y: Array, eta: Floats, weights: Floats | None = None) -> RowTerms:
        if self.link is LOGIT and y.dtype == bool:
            return _logistic_terms(y, eta, weights)
        # Nothing is subtracted from one, so rows fitted almost perfectly keep their digits.
        eta = self.link.limited(eta)
        success, failure = self.link.inverse(eta), self.link.complement(eta)
        slope = self.link.slope(eta, success)
        up, down = slope / success, slope / failure
        loss = weighted_sum(_binomial_half_deviance(y, success, failure), weights)
        inside = (success.min(axis=-1) > 0) & (failure.min(axis=-1) > 0)
        return RowTerms(np.where(inside, loss, np.inf), y * up - (1.0 - y) * down, up * down)

    @np.errstate(all="ignore")
    def observed_information(self, y: Array, eta: Floats) -> Floats:
        # Each outcome by itself, since the variance is zero where a mean rounds to one.
        eta = self.link.limited(eta)
        success, failure = self.link.inverse(eta), self.link.complement(eta)
        slope, bend = self.link.slope(eta, success), self.link.curvature(eta, success)
        of_success = (slope / success) ** 2 - bend / success
        of_failure = (slope / failure) ** 2 + bend / failure
        return np.asarray(y * of_success + (1.0 - y) * of_failure)

    @np.errstate(all="ignore")
    def residuals(self, y: Array, eta: Floats) -> tuple[Floats, Floats]:
        within = self.link.limited(eta)
        success = self.link.inverse(within).clip(0.0, 1.0)
        failure = self.link.complement(within).clip(0.0, 1.0)
        raw = y * failure - (1.0 - y) * success
        halves = _binomial_half_deviance(y, success, failure)
        if self.link is LOGIT:  # whose loss goes on rising in step with η
            halves += np.where(np.abs(raw) > 1e-200, np.abs(raw * (eta - within)), 0.0)
        deviance = np.copysign(np.sqrt(2 * np.maximum(halves, 0.0)), raw)
        return deviance, raw / np.sqrt(success * failure)


class QuasiBinomial(Binomial):
    name = "quasibinomial"
    title = "Quasi-binomial"
    estimates_dispersion = True
    has_likelihood = False


def _binomial_half_deviance(y: Array, success: Floats, failure: Floats) -> Floats:
    if y.dtype == bool:
        right, wrong = np.where(y, success, failure), np.where(y, failure, success)
        return np.asarray(np.log1p(wrong / right))
    excess = y * failure - (1 - y) * success
    return _y_log_ratio(y, excess, success) + _y_log_ratio(1 - y, -excess, failure)


def _logistic_terms(won: Bools, eta: Floats, weights: Floats | None) -> RowTerms:
    """Evaluate the logit link on booleans, where its symmetry leaves one exponential a row."""
    signs = won * -2.0
    signs += 1.0
    against = np.multiply(eta, signs, out=eta)  # the log odds against what happened
    worst, largest = float(against.max(initial=0.0)), LOGIT.limits[1]
    loss: Any = 0.0
    if worst > largest:
        loss = weighted_sum(np.maximum(against - largest, 0.0), weights)
        np.minimum(against, largest, out=against)
    wrong = np.exp(against, out=against)
    if weights is not None and weights.dtype == bool:  # as for folds, which leave rows out
        wrong *= weights
        weights = None
    inverse = wrong + 1
    grouped = 0
    if weights is None and (worst + 1) * tuning.LOGS_AT_ONCE < largest:
        # Logarithms are slow, so take one for each product of several rows.
        grouped = eta.shape[-1] // tuning.LOGS_AT_ONCE * tuning.LOGS_AT_ONCE
        groups = inverse[..., :grouped].reshape(
            *eta.shape[:-1], tuning.LOGS_AT_ONCE, grouped // tuning.LOGS_AT_ONCE
        )
        loss = loss + np.log(groups.prod(axis=-2)).sum(axis=-1)
    loss = loss + weighted_sum(np.log1p(wrong[..., grouped:]), weights)
    wrong /= inverse
    information = np.divide(wrong, inverse, out=inverse)
    wrong *= np.negative(signs, out=signs)
    return RowTerms(loss, wrong, information)


FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        Gaussian,
        Binomial,
        QuasiBinomial,
        Poisson,
        QuasiPoisson,
        NegativeBinomial,
        Gamma,
        InverseGaussian,
        Tweedie,
    )
}
