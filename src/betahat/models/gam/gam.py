"""Generalised additive models: curves whose smoothness is estimated from the data."""

from dataclasses import replace
from functools import partial
from typing import Any, Unpack, cast

import numpy as np

from betahat.base.errors import FormulaError
from betahat.base.levels import Label
from betahat.base.options import UnsampledOptions
from betahat.design import Block, Roles, Rows
from betahat.design.block import total
from betahat.design.subsets import without_random, without_terms
from betahat.families.response import (
    event_of,
    with_response,
    without_separating,
)
from betahat.models.gam.records import GamClassModel, GamModel
from betahat.models.gam.smoothing import Shrinkage, describe_smooths, df_for_choosing_penalties
from betahat.models.glm.glm import family_of, family_options, make_family, prepared, response_for
from betahat.models.mixed.fits import RemlFit, as_reml_fit
from betahat.models.mixed.fitting import fit_reml
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.results.fit import as_fit
from betahat.results.model import as_classifier
from betahat.results.null_and_saturated import null_loss_and_log_likelihood
from betahat.results.overdispersion import with_overdispersion_note
from betahat.solvers.reml.estimate import Estimate
from betahat.vcov.wald import Wald

_LEAST_SKEW = -0.9  # keeps Fletcher's divisor positive


@model_function
def gam(
    formula: str,
    data: object,
    family: str = "gaussian",
    *,
    link: str | None = None,
    power: float | None = None,
    positive: Label | None = None,
    **options: Unpack[UnsampledOptions],
) -> RemlFit:
    """Fit a generalised additive model, as mgcv's `gam` does with ``bs = "cr"`` and REML.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ s(age) + s(hour, k=12, cyclic=TRUE) + sex + s(dose, by=sex) + (1 | site)"``.
        `k`, by default 10, is the number of knots, and only limits how much a curve can bend.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    family : str
        Any that `glm` takes.
    link : str, optional
        As for `glm`.
    power : float, optional
        For "tweedie", the power of the mean that gives the variance: 1 or more.
    positive : label, optional
        For a response of two classes, the one whose probability is modelled.
    weights : str, optional
        A column of precisions; or for a response of shares, their numbers of trials.

    Returns
    -------
    RemlFit
        `smooths` tests the curves, and `plot.terms` draws them.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.gam("mpg ~ s(weight) + s(year)", "example:auto")
    >>> fit.smooths()["edf"].round(1).to_list()
    [4.3, 6.5]
    """
    chosen = make_family(family, link, power)
    with prepared(formula, data, Roles.of(options), chosen, positive, reml=True) as rows:
        model = fit_gam(without_separating(rows, chosen), family, link, power, positive)
    return cast("RemlFit", as_fit(model))


def fit_gam(
    rows: Rows,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    positive: Label | None = None,
) -> GamModel | GamClassModel:
    """Fit a generalised additive model to rows already prepared."""
    if not rows.design.smooths:
        other = "mixed" if rows.design.random else "ols or glm"
        raise FormulaError(f"gam needs a smooth term, such as s(x). Add one, or use {other}.")
    chosen, event = make_family(family, link, power), event_of(rows, positive)
    model, found = fit_reml(rows, "gam", chosen, family_options(chosen, positive), GamModel)
    shrinkage = Shrinkage.of(found)
    edf = float(shrinkage.kept.sum() + found.random_df)
    n_contrasts = model.nobs - found.system.parameters.unpenalized
    df_scale = n_contrasts if chosen.estimates_dispersion else np.inf
    aic_df = edf + df_for_choosing_penalties(found, shrinkage, df_scale)
    model = replace(model, edf=edf, aic_df=aic_df)
    if event is not None:
        model = as_classifier(model, GamClassModel, event)
    model = _with_likelihood(model, rows, found)

    scale, df = 1.0, np.inf
    if chosen.estimates_dispersion:
        df = model.df_residual
        scale = found.dispersion if model.is_normal_linear else _fletcher_dispersion(model, rows)
    wald, reml = model.wald, replace(model.reml, scale=scale)
    if not wald.satterthwaite:
        wald = Wald.scaled(wald.inverse, df, scale)
    comparison_df = aic_df + float((shrinkage.unbiased - shrinkage.kept).sum())
    smooths = describe_smooths(rows.design, found, shrinkage, wald, comparison_df)
    model = replace(model, parts=replace(model.parts, wald=wald, reml=reml, smooths=smooths))
    return with_overdispersion_note(model, rows)


def _with_likelihood(model: GamModel, rows: Rows, found: Estimate) -> GamModel:
    """Add the deviances and the log likelihood."""
    rows = replace(rows, design=without_random(rows.design))
    likelihood, tally = with_response(without_terms(rows), model.family_likelihood)
    null_loss, log_likelihood = null_loss_and_log_likelihood(
        rows, likelihood, likelihood, tally, found.deviance, firth=False
    )
    return replace(
        model, fit_deviance=found.deviance, null_loss=null_loss, log_likelihood=log_likelihood
    )


def _fletcher_dispersion(model: GamModel, rows: Rows) -> float:
    """Estimate the dispersion as in Fletcher (2012, Biometrika 99, 230-237).

    It is Pearson's estimate, corrected for the skew that makes that erratic where means are small.
    """
    likelihood = model.family_likelihood

    def sums(block: Block) -> tuple[float, float]:
        eta = model.link.limited(model.eta(block))
        mean = model.inverse_link(eta)
        step = 1e-20 * np.abs(mean) + np.finfo(float).tiny
        shifted: Any = model.family.variance(mean + 1j * step)  # gives the derivative too
        with np.errstate(divide="ignore", invalid="ignore"):
            skews = (likelihood.response(block) - mean) * shifted.imag / step / shifted.real
        pearson = likelihood.residuals(block, eta, None).pearson
        squares = total(np.nan_to_num(pearson) ** 2, block.counts)
        return squares, total(np.nan_to_num(skews), block.counts)

    squares, skew = rows.reduce(sums)
    return float(squares / model.df_residual / (1 + max(skew / model.nobs, _LEAST_SKEW)))


as_fit.register(GamModel, as_reml_fit)
register(Entry(gam, fit_gam, response_for, partial(family_of, "gaussian")))
