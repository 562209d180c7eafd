"""Residuals, and how much each training row sways a fit, by R's definitions.

A row with a count stands for that many rows, and these figures describe one of them.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Floats

INFLUENCE = ("hat", "std_resid", "student_resid", "cooks_d")

FULL_LEVERAGE = 1 - 1e-10


class Binomial(NamedTuple):
    """The residuals of a logistic fit."""

    deviance: Floats
    pearson: Floats


def binomial_residuals(successes: Floats, trials: Floats | None, log_odds: Floats) -> Binomial:
    """Compare outcomes with their log odds, which keep the digits that a probability would lose."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if trials is None:
            signs = 2 * successes - 1
            against = -signs * log_odds
            deviance = np.sqrt(2 * np.logaddexp(0, against))
            return Binomial(signs * deviance, signs * np.exp(against / 2))
        pearson, halves = np.zeros((2, len(trials)))
        for count, sign in ((successes, 1), (trials - successes, -1)):
            against = np.where(count > 0, -sign * log_odds, 0.0)
            pearson += sign * count * np.exp(against / 2)
            halves += special.xlogy(count, count / trials) + count * np.logaddexp(0, against)
        deviance = np.sqrt(2 * np.maximum(halves, 0.0))
        return Binomial(np.sign(pearson) * deviance, pearson / np.sqrt(trials))


def linear_influence(scaled: Floats, hat: Floats, rank: int, df: float) -> list[Floats]:
    """Return `INFLUENCE` from weighted residuals in units of sigma."""
    hat, slack = _with_slack(hat)
    with np.errstate(divide="ignore", invalid="ignore"):
        standard = scaled / np.sqrt(slack)
        squares = standard**2
        # The share of the residual sum of squares that remains without the row.
        remaining = np.maximum(df - squares, 0.0) / (df - 1 if df > 1 else np.nan)
        return [hat, standard, standard / np.sqrt(remaining), squares * hat / (slack * rank)]


def binomial_influence(deviance: Floats, pulls: Floats, hat: Floats, rank: int) -> list[Floats]:
    """Return `INFLUENCE`, by the one-step approximation to leaving each row out.

    `pulls` is the squared Pearson residual times `hat`, which stays finite where they do not.
    """
    hat, slack = _with_slack(hat)
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = pulls / slack
        student = np.copysign(np.sqrt(deviance**2 + shift), deviance)
        return [hat, deviance / np.sqrt(slack), student, shift / (slack * rank)]


def _with_slack(hat: Floats) -> tuple[Floats, Floats]:
    """Return leverages and 1 less them; NaN for a row that the fit must pass through."""
    slack = 1 - hat
    full = hat > FULL_LEVERAGE
    hat[full], slack[full] = 1.0, np.nan
    return hat, slack
