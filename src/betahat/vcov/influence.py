"""How much each training row sways a fit, by R's definitions.

A row with a count stands for that many rows, and these figures describe one of them.
"""

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats

INFLUENCE = ("hat", "std_resid", "student_resid", "cooks_d")


@np.errstate(divide="ignore", invalid="ignore")
def influence(
    residuals: Floats, pulls: Floats, hat: Floats, rank: float, spread: tuple[float, float] | None
) -> list[Floats]:
    """Return `INFLUENCE`, by one step towards leaving each row out; exact for least squares.

    Parameters
    ----------
    residuals
        Deviance residuals over the root of the dispersion.
    pulls
        Squared Pearson residuals times `hat`, over the dispersion. The product stays finite where
        its factors do not.
    spread
        If the dispersion is estimated: the deviance over it, and the residual degrees of freedom.
    """
    slack = 1 - hat
    full = hat > tolerances.FULL_LEVERAGE  # the fit must pass through such a row
    hat[full], slack[full] = 1.0, np.nan
    standard, shift = residuals / np.sqrt(slack), pulls / slack
    squares = residuals**2 + shift
    if spread:
        deviance, df = spread
        squares /= np.maximum(deviance - standard**2, 0.0) / (df - 1 if df > 1 else np.nan)
    return [hat, standard, np.copysign(np.sqrt(squares), residuals), shift / (slack * rank)]
