"""Links between a mean and a linear predictor, η."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import special

from betahat.base.arrays import Floats

Function: TypeAlias = Callable[[Floats], Floats]

_UNLIMITED = (-np.inf, np.inf)


@dataclass(frozen=True, eq=False)
class Link:
    """A link function, its inverse, and the inverse's first two derivatives."""

    name: str
    apply: Function  # η from the mean
    inverse: Function  # the mean from η
    slope: Callable[[Floats, Floats], Floats]  # of the inverse, given η and the mean
    curvature: Callable[[Floats, Floats], Floats]  # likewise
    complement: Function  # one less the mean, keeping its digits where the mean is near one
    # Past these, the mean is taken as that at the limit, so that nothing overflows or vanishes.
    limits: tuple[float, float] = _UNLIMITED
    scale: str = ""  # what η is called
    is_increasing: bool = True
    ratio: str | None = None  # what exp(coefficient) is called, if it means anything

    def __reduce__(self) -> tuple[object, ...]:
        return link_named, (self.name,)

    @property
    def vanishes(self) -> bool:
        """Whether the mean tends to zero as η falls, so that no exposure predicts no events."""
        return self.is_increasing and bool(self.inverse(np.array(-np.inf)) == 0)

    def limited(self, eta: Floats) -> Floats:
        """Bring η within `limits`."""
        return eta.clip(*self.limits) if self.limits != _UNLIMITED else eta


@np.errstate(over="ignore")
def _logistic(eta: Floats) -> Floats:
    """Do as SciPy's `expit`, which takes up to three times as long."""
    mean: Floats = 1 / (1 + np.exp(-eta))
    return mean


def normal_density(eta: Floats) -> Floats:
    """Return the standard normal density."""
    return np.asarray(np.exp(-0.5 * eta**2) / np.sqrt(2 * np.pi))


IDENTITY = Link(
    "identity",
    apply=lambda mean: mean,
    inverse=lambda eta: eta,
    slope=lambda eta, mean: np.ones_like(eta),
    curvature=lambda eta, mean: np.zeros_like(eta),
    complement=lambda eta: 1 - eta,
    scale="mean",
)
LOG = Link(
    "log",
    apply=np.log,
    inverse=np.exp,
    slope=lambda eta, mean: mean,
    curvature=lambda eta, mean: mean,
    complement=lambda eta: -np.expm1(eta),
    limits=(-230.0, 230.0),
    scale="log mean",
    ratio="ratio of means",
)
INVERSE = Link(
    "inverse",
    apply=np.reciprocal,
    inverse=np.reciprocal,
    slope=lambda eta, mean: -(mean**2),
    curvature=lambda eta, mean: 2 * mean**3,
    complement=lambda eta: 1 - 1 / eta,
    scale="reciprocal of the mean",
    is_increasing=False,
)
SQRT = Link(
    "sqrt",
    apply=np.sqrt,
    inverse=lambda eta: eta * np.abs(eta),  # a negative η is out of range, not a second root
    slope=lambda eta, mean: 2 * np.abs(eta),
    curvature=lambda eta, mean: 2 * np.sign(eta),
    complement=lambda eta: 1 - eta * np.abs(eta),
    scale="square root of the mean",
)
LOGIT = Link(
    "logit",
    apply=special.logit,
    inverse=_logistic,
    slope=lambda eta, mean: mean * _logistic(-eta),
    curvature=lambda eta, mean: mean * _logistic(-eta) * -np.tanh(eta / 2),
    complement=lambda eta: _logistic(-eta),
    limits=(-700.0, 700.0),
    scale="log odds",
    ratio="odds ratio",
)
PROBIT = Link(
    "probit",
    apply=special.ndtri,
    inverse=special.ndtr,
    slope=lambda eta, mean: normal_density(eta),
    curvature=lambda eta, mean: -eta * normal_density(eta),
    complement=lambda eta: special.ndtr(-eta),
    limits=(-37.0, 37.0),
    scale="probit",
)
CLOGLOG = Link(
    "cloglog",
    apply=lambda mean: np.log(-np.log1p(-mean)),
    inverse=lambda eta: -np.expm1(-np.exp(eta)),
    slope=lambda eta, mean: np.exp(eta - np.exp(eta)),
    curvature=lambda eta, mean: np.exp(eta - np.exp(eta)) * -np.expm1(eta),
    complement=lambda eta: np.exp(-np.exp(eta)),
    limits=(-700.0, 6.5),
    scale="log cumulative hazard",
    ratio="hazard ratio",
)

LINKS = {link.name: link for link in (IDENTITY, LOG, INVERSE, SQRT, LOGIT, PROBIT, CLOGLOG)}


def link_named(name: str) -> Link:
    """Return the link called `name`."""
    return LINKS[name]
