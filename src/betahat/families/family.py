"""What every family does, given its variance and deviance: its loss, scores and residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.design.block import weighted_sum
from betahat.families.links import INVERSE, LOG, Link


class RowTerms(NamedTuple):
    """Some rows' loss, and its derivatives in each row's η for a weight of one."""

    loss: Any  # half the deviance, weighted and summed; infinite if a mean is out of range
    score: Floats  # the slope of the log likelihood
    information: Floats  # its expected curvature


@dataclass(frozen=True)
class Family:
    """A distribution, with the link through which a linear predictor gives its mean.

    Arrays have rows along the last axis. η may have leading axes, one entry for each of several
    sets of coefficients.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    links: ClassVar[tuple[str, ...]] = ("log", "identity", "inverse", "sqrt")  # the default first
    estimates_dispersion: ClassVar[bool] = True
    estimates_parameter: ClassVar[bool] = False  # so `parameter` differs from fit to fit
    has_likelihood: ClassVar[bool] = True
    means: ClassVar[tuple[float, float]] = (0.0, np.inf)  # which lie strictly between these
    counts_events: ClassVar[bool] = False

    link: Link
    parameter: float = np.nan  # Tweedie's power, or the negative binomial's θ

    def variance(self, mean: Floats) -> Floats:
        """Return the variance of a response with this mean, for a dispersion of one."""
        raise NotImplementedError

    def half_deviance(self, y: Floats, mean: Floats) -> Floats:
        """Return how far each row's log likelihood falls short of that at a mean of y."""
        raise NotImplementedError

    def saturated(self, y: Floats, weights: Floats | None, dispersion: float) -> Floats:
        """Return each row's weighted log likelihood at a mean of y, if there is a likelihood."""
        raise NotImplementedError

    def fitted_dispersion(self, deviance: float, nobs: float, total_weight: float) -> float:
        """Return the dispersion at which R evaluates the likelihood, given the total weight."""
        return deviance / total_weight if self.estimates_dispersion else 1.0

    @property
    def responses(self) -> tuple[str, Callable[[Floats], Bools]]:
        """The responses that are possible, in words and as a test."""
        return "positive", lambda y: y > 0

    @property
    def is_canonical(self) -> bool:
        """Whether the expected information is the Hessian itself."""
        return False

    @property
    def is_convex(self) -> bool:
        """False if the loss levels off under the log link, or a step can jump a link's pole."""
        if self.link is not LOG:
            return self.link is not INVERSE or self.is_restricted
        # Convexity needs a variance that grows as a power of the mean between 1 and 2.
        once, doubled = self.variance(np.array([0.25, 0.5]))
        return bool(np.isfinite(self.means[1]) or 2 <= doubled / once <= 4)

    @cached_property
    def has_constant_information(self) -> bool:
        """Whether a row's information is the same at any mean, as for gamma under the log link."""
        means = np.array([0.125, 0.5])
        low, high = self.terms(means, self.link.apply(means.copy())).information
        return bool(abs(high - low) <= 1e-14 * low) and not self.is_restricted

    @property
    def ratio(self) -> str | None:
        """What exp(coefficient) is called, if it means anything."""
        return "rate ratio" if self.counts_events and self.link is LOG else self.link.ratio

    @cached_property
    def boundary(self) -> list[float]:
        """The ends of the range of means that a finite η can reach."""
        with np.errstate(all="ignore"):
            return [end for end in self.means if np.isfinite(end + self.link.apply(np.array(end)))]

    @property
    def is_restricted(self) -> bool:
        """Whether some η give an impossible mean."""
        return bool(self.boundary) or (self.link is INVERSE and self.means[0] == 0)

    @np.errstate(over="ignore", divide="ignore")
    def mean(self, eta: Floats) -> Floats:
        """Return the mean; where η is past the range that the link allows, its nearest end."""
        if self.link is INVERSE and self.means[0] == 0:
            eta = np.maximum(eta, 0.0)
        mean = self.link.inverse(eta)
        return mean.clip(*self.means) if self.is_restricted else mean

    @np.errstate(all="ignore")
    def terms(self, y: Array, eta: Floats, weights: Floats | None = None) -> RowTerms:
        """Return the loss, score and information in one pass. `eta` may be overwritten."""
        eta = self.link.limited(eta)
        mean = self.link.inverse(eta)
        slope = self.link.slope(eta, mean)
        variance = self.variance(mean)
        loss = weighted_sum(self.half_deviance(y, mean), weights)
        inside = (mean.min(axis=-1) > self.means[0]) & np.isfinite(loss)
        score, information = y - mean, slope
        if slope is not variance:  # which it is for Poisson counts under the log link
            gain = slope / variance
            score, information = score * gain, slope * gain
        return RowTerms(np.where(inside, loss, np.inf), score, information)

    @np.errstate(all="ignore")
    def residuals(self, y: Array, eta: Floats) -> tuple[Floats, Floats]:
        """Return deviance and Pearson residuals, for a weight of one."""
        mean = self.mean(self.link.limited(eta))
        raw = y - mean
        deviance = np.copysign(np.sqrt(2 * np.maximum(self.half_deviance(y, mean), 0.0)), raw)
        return deviance, raw / np.sqrt(self.variance(mean))

    @np.errstate(all="ignore")
    def observed_information(self, y: Array, eta: Floats) -> Floats:
        """Return the curvature of each row's loss in η."""
        eta = self.link.limited(eta)
        mean = self.link.inverse(eta)
        slope, step = self.link.slope(eta, mean), 1e-20 * np.abs(mean)
        # A tiny imaginary step gives a function's value and its derivative, both to full precision.
        shifted: Any = self.variance(mean + 1j * step)
        variance, rise = shifted.real, shifted.imag / step
        bend = self.link.curvature(eta, mean) - slope**2 * rise / variance
        return np.asarray((slope**2 - (y - mean) * bend) / variance)
