"""How far out residuals may lie by chance, judged from the shape of the ordinary ones."""

from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base.arrays import Floats

# The t distributions that are tried, from nearly normal down to 3 degrees of freedom.
_DF = 1 / np.linspace(1e-3, 1 / 3, 34)[:, None]
_SCALES = np.geomspace(0.4, 1.3, 120)
_BINS = 64
# Falls in the log likelihood: one that rejects normal tails at 1%, and one that is still plausible.
_REJECTED, _PLAUSIBLE = 2.7, 2.0


class Tails(NamedTuple):
    """Sizes that the residuals' own tails are unlikely to pass."""

    reach: float = 0.0  # by the likeliest tails; zero unless they are clearly heavier than normal
    farthest: float = 0.0  # by the heaviest tails that are plausible


def fit_tails(sizes: Floats, counts: Floats, scale: float, limit: float, alpha: float) -> Tails:
    """Fit a t distribution to the sizes below `limit`, and find what it passes with chance `alpha`.

    Leaving out the larger sizes keeps outliers from vouching for themselves.
    """
    observed, edges = np.histogram(sizes, _BINS, (0, limit), weights=counts)
    middles, scales = (edges[:-1] + edges[1:]) / 2, scale * _SCALES
    df = _DF[..., None]
    log_densities = -(df + 1) / 2 * np.log1p((middles / scales[:, None]) ** 2 / df)
    log_likelihoods = special.log_softmax(log_densities, axis=-1) @ observed  # (df, scales)
    falls = log_likelihoods.max() - log_likelihoods
    reaches = -special.stdtrit(_DF, alpha / 2) * scales
    heavy = falls[0].min() > _REJECTED
    likeliest = float(reaches.flat[falls.argmin()]) if heavy else 0.0
    return Tails(likeliest, float(reaches[falls <= _PLAUSIBLE].max()))
