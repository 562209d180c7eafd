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


def binomial_residuals(
    successes: Floats, trials: Floats | None, chance: Floats, against: Floats
) -> Binomial:
    """Compare outcomes with `chance` and its complement, given apart to keep their digits."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        if trials is None:
            failures = 1 - successes
            odds = successes * against + failures * chance
            odds /= successes * chance + failures * against
            signs = successes - failures
            return Binomial(signs * np.sqrt(2 * np.log1p(odds)), signs * np.sqrt(odds))
        failures = trials - successes
        excess = successes * against - failures * chance
        halves = special.rel_entr(successes, trials * chance)
        halves += special.rel_entr(failures, trials * against)
        pearson = np.where(excess == 0, 0.0, excess / np.sqrt(trials * chance * against))
        return Binomial(np.sign(excess) * np.sqrt(2 * np.maximum(halves, 0.0)), pearson)


def linear_influence(scaled: Floats, hat: Floats, rank: int, df: float) -> list[Floats]:
    """Return `INFLUENCE` from weighted residuals in units of sigma."""
    hat, slack = _with_slack(hat)
    with np.errstate(divide="ignore", invalid="ignore"):
        standard = scaled / np.sqrt(slack)
        squares = standard**2
        # The share of the residual sum of squares that remains without the row.
        remaining = np.maximum(df - squares, 0.0) / (df - 1 if df > 1 else np.nan)
        return [hat, standard, standard / np.sqrt(remaining), squares * hat / (slack * rank)]


def binomial_influence(residuals: Binomial, hat: Floats, rank: int) -> list[Floats]:
    """Return `INFLUENCE`, by the one-step approximation to leaving each row out."""
    hat, slack = _with_slack(hat)
    deviance, pearson = residuals
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = pearson**2 * hat / slack
        student = np.copysign(np.sqrt(deviance**2 + shift), deviance)
        return [hat, deviance / np.sqrt(slack), student, shift / (slack * rank)]


def _with_slack(hat: Floats) -> tuple[Floats, Floats]:
    """Return leverages and 1 less them; NaN for a row that the fit must pass through."""
    slack = 1 - hat
    full = hat > FULL_LEVERAGE
    hat[full], slack[full] = 1.0, np.nan
    return hat, slack
