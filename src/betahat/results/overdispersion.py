"""Counts that vary more than a Poisson or binomial fit allows, so that errors are too small."""

from typing import Any, TypeVar

import numpy as np
from scipy import special

from betahat.base.arrays import Array, Floats
from betahat.base.display import number
from betahat.base.errors import warn
from betahat.design import Block, Encoding, Rows
from betahat.design.block import weighted_sum
from betahat.families.family import Family
from betahat.results.linear_model import LinearModel
from betahat.results.model import Model

M = TypeVar("M", bound=LinearModel)

HEADING = "Overdispersion:"
# A summary speaks up from this ratio of variances, at this significance level. `check` asks less.
_GROSS, _ALPHA = 2.0, 0.001
_CLEARLY_LOWER = 0.95  # a solver's last step changes the ratio by far less than this share
# The most that one row adds to the test, so that a few outliers cannot pass for overdispersion.
ROW_CAP = 12.0
_ROW_SHARE = 0.25  # of the degrees of freedom, if that is more: rare counts may come in large lumps


def fixes_variance(design: Encoding, family: Family) -> bool:
    """Whether the family sets the variance by the mean alone, and the response can deny it."""
    return not (family.estimates_dispersion or family.estimates_parameter or design.n_classes)


@np.errstate(all="ignore")
def pearson_terms(
    family: Family, y: Array, mean: Floats, weights: Floats | None, cap: Floats | float
) -> list[Floats]:
    """Return the squared Pearson residuals, as they are and as Dean's score test adjusts them.

    Taking out the part that goes with the residual itself keeps the sum near chi-squared where
    means are small.
    """
    residuals, variance = y - mean, family.variance(mean)
    scaled = residuals / variance
    squares = scaled * (residuals if weights is None else residuals * weights)
    slope = 1.0 if family.counts_events else 1 - 2 * mean  # of the variance
    terms = [squares, np.minimum(squares - slope * scaled, cap)]
    varies = variance > 0  # which a separated row does not
    return terms if varies.all() else [np.where(varies, own, 0.0) for own in terms]


def pearson_sums(
    model: LinearModel, block: Block, cap: float, sampling_weights: Floats | float = 1.0
) -> Floats:
    """Sum the `pearson_terms` of a block. Sampling weights say nothing of a row's variance."""
    likelihood = model.family_likelihood
    if (weights := likelihood.weights(block)) is not None:
        weights = weights / sampling_weights
    y, mean = likelihood.response(block), model.mean(block)[0]
    terms = pearson_terms(model.family, y, mean, weights, cap)
    return np.array([weighted_sum(own, block.counts) for own in terms])


def clear_dispersion(pearson: Any, adjusted: Any, df: Any, least: float, alpha: float) -> Floats:
    """Return Pearson's dispersion where it is both large and significant, and elsewhere one."""
    df = np.where(df > 0, df, np.nan)
    is_clear = (np.minimum(pearson, adjusted) >= least * df) & (
        special.chdtrc(df, adjusted) < alpha
    )
    return np.asarray(np.where(is_clear, pearson / df, 1.0))


def gross_cap(df: Any) -> Any:
    """Return the `cap` of the terms that `gross_dispersion` is to be given."""
    return np.maximum(ROW_CAP, _ROW_SHARE * df)


def gross_dispersion(sums: Any, df: Any) -> Floats:
    """Do as `clear_dispersion` for the two sums of `pearson_terms`, by a summary's standard."""
    return clear_dispersion(sums[0], sums[1], df, _GROSS, _ALPHA)


def with_overdispersion_note(model: M, rows: Rows, rough_pearson: float = np.nan) -> M:
    """Add a caveat if model-based errors are far too small.

    This takes one pass, unless Pearson's statistic near the estimates is clearly too low for it.
    """
    design, df = model.design, model.df_residual
    if not (fixes_variance(design, model.family) and model.wald.is_classical):
        return model
    if rough_pearson < _CLEARLY_LOWER * _GROSS * df:
        return model
    sums = rows.reduce(lambda block: pearson_sums(model, block, gross_cap(df)))
    dispersion = float(gross_dispersion(sums, df))
    if dispersion == 1:
        return model
    return model.with_caveat(overdispersion_note(design, model.family, dispersion))


def other_caveats(model: Model) -> list[str]:
    """List the caveats for a result that does not rest on the family's variance."""
    return [note for note in model.caveats if not note.startswith(HEADING)]


def caveats_for_heading(model: Model) -> list[str]:
    """Warn of the caveats that must reach those who never print a frame, and return the rest."""
    warned = warn(*other_caveats(model))  # overdispersion is only a note on the fit too
    return [note for note in model.caveats if note not in warned]


def overdispersion_note(design: Encoding, family: Family, dispersion: float) -> str:
    """Write the note."""
    times, factor = number(dispersion, 2), number(dispersion**0.5, 2)
    return (
        f"{HEADING} the variance of {design.response.expr.text!r} is {times} times what the "
        f"{family.name} family allows. Standard errors should be about {factor} times as large, so "
        f"p-values are too small and intervals too narrow. {way_out(design, family)}"
    )


def way_out(design: Encoding, family: Family) -> str:
    """Name the remedies that a model with this design takes."""
    other = "'negative_binomial' or 'quasipoisson'" if family.counts_events else "'quasibinomial'"
    if design.smooths:
        return f"Use family={other}."
    if design.random:
        either = "Use family='negative_binomial', or add" if family.counts_events else "Add"
        return f"{either} a random intercept with a level for each row."
    robust = "cluster=" if design.absorbed else "vcov='HC3'"
    advice = f"Use {robust}, or glm with family={other}."
    if family.counts_events and design.roles.weights:
        advice += " If the weights say how often each row occurred, pass them as counts=."
    return advice
