"""Fit a linear model some of whose terms are correlated with its errors."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from betahat.base.display import number
from betahat.base.errors import FormulaError, listing, warn
from betahat.base.options import ErrorOptions, RegressionOptions, error_options
from betahat.design import Roles, Rows, prepare
from betahat.formula import parse
from betahat.linalg.inverse import Inverse
from betahat.models.iv.diagnostics import Diagnostics
from betahat.models.iv.records import InstrumentalFit, InstrumentalModel
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.results.construction import aliasing_alerts, fitted_to, one_equation, residual_alerts
from betahat.results.parts import Parts
from betahat.results.sandwich_errors import refuse_leverage_kinds, with_errors
from betahat.solvers.absorb.fixed_effects import pruned
from betahat.solvers.two_stage import TwoStage, residual_scores, two_stage
from betahat.vcov.wald import EXACT_FIT, Wald

_WEAK_F = 10  # Staiger and Stock's rule
_NO_INSTRUMENTS = (
    "iv needs instruments after a second ~, as in y ~ w | x ~ z, where z instruments x and w is "
    "exogenous. Without any, use ols."
)


@model_function
def iv(formula: str, data: object, **options: Unpack[RegressionOptions]) -> InstrumentalFit:
    """Fit a linear model with instruments by two-stage least squares, as fixest's `feols` does.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ w | x1 + x2 ~ z1 + z2"``: the exogenous terms, or 1 if there are none, then
        the endogenous terms and their instruments. Fixed effects go between, as in
        ``"y ~ w | firm + year | x ~ z"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    weights : str, optional
        A column of precisions: a row's variance is inversely proportional to its weight.
    vcov : {"classical", "HC0", "HC1", "HAC"}
        The HC kinds allow for unequal variances, and "HAC" for serial correlation too.

    Returns
    -------
    InstrumentalFit
        With one endogenous column and a first-stage F under 10, that column's test and interval
        are Anderson and Rubin's.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.iv("mpg ~ year | horsepower ~ displacement", "example:auto").terms
    ['Intercept', 'year', 'horsepower']
    """
    refuse_leverage_kinds(options)
    if not parse(formula).first_stage:
        raise FormulaError(_NO_INSTRUMENTS)
    with prepare(formula, data, Roles.of(options), absorbs=True, instrumented=True) as rows:
        return InstrumentalFit(fit_iv(rows, options))


def fit_iv(rows: Rows, errors: ErrorOptions | None = None) -> InstrumentalModel:
    """Fit two-stage least squares to rows already prepared."""
    if not rows.design.instruments:
        raise FormulaError(_NO_INSTRUMENTS)
    rows = pruned(rows) if rows.design.absorbed else rows
    design, solved = rows.design, two_stage(rows)
    basis, effects, second = solved.basis, solved.effects, solved.second
    df_residual = rows.census.nobs - basis.rank - (effects.n_parameters if effects else 0)
    alerts = aliasing_alerts(rows, basis) + _instrument_alerts(solved)
    alerts += residual_alerts(df_residual, solved.is_exact, EXACT_FIT)
    variance = second.rss / df_residual if df_residual > 0 else np.nan
    model = InstrumentalModel(
        **fitted_to(rows, "iv", error_options(errors), alerts),
        **one_equation(basis, design.uncentre(solved.centred), solved.centred),
        parts=Parts(
            wald=Wald.scaled(Inverse(second.inverse), df_residual, variance), effects=effects
        ),
        sigma=float(np.sqrt(variance)),
    )
    model = with_errors(model, solved.axes.shown(rows, second), residual_scores)
    return _with_diagnostics(model, solved)


register(Entry(iv, fit_iv, "numbers"))


def _instrument_alerts(solved: TwoStage) -> list[str]:
    """Name the instruments that add nothing."""
    axes = solved.axes
    names, aliased = axes.rows.design.names, axes.span.basis.aliased
    last = int(axes.places[0])
    first = last - (len(names) - solved.basis.width)
    if not (idle := [names[column] for column in range(first, last) if aliased[column]]):
        return []
    return warn(
        f"Left out of the instruments: {listing(idle)}, as constant, empty or collinear.",
        kind="aliased_instruments",
    )


def _with_diagnostics(model: InstrumentalModel, solved: TwoStage) -> InstrumentalModel:
    """Add the tests, and guard against weak instruments."""
    lags = model.wald.lags  # every regression takes those that were chosen for the fit
    options = model.options if lags is None else {**model.options, "lags": lags}
    tests = Diagnostics(replace(model, options=options), solved)
    model = replace(model, first_stages=tests.first_stages())
    if solved.is_exact or not model.wald.is_finite:
        return model
    model = replace(
        model, endogeneity=tests.endogeneity(), overidentification=tests.overidentification()
    )
    if not (weak := [own for own in model.first_stages if not own.conditional >= _WEAK_F]):
        return model
    names, least = listing(own.term for own in weak), np.min([own.conditional for own in weak])
    is_alone = len(model.first_stages) == 1
    if np.isnan(least):
        note = (
            f"Too few rows or clusters lie behind the instruments to test their strength for "
            f"{names}. If they are weak, the estimates are biased and their tests unreliable."
        )
    else:
        kind = "first-stage" if is_alone else "conditional"
        note = f"The instruments are weak for {names} ({kind} F {number(least)}, under {_WEAK_F}). "
        model = replace(model, anderson_rubin=tests.anderson_rubin() if is_alone else None)
        note += (
            "Its coefficient's test and interval are Anderson and Rubin's. Estimates may be "
            "biased, and other intervals, as of effects or curves, are unreliable."
            if model.anderson_rubin
            else "The estimates may be biased, and their tests and intervals are unreliable."
        )
    warn(note, kind="weak_instruments")
    return model.with_caveat(note)
