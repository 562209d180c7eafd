"""Intervals from the profile likelihood, which stay right where Wald's parabola does not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.display import frame
from betahat.base.errors import BetahatError
from betahat.base.keywords import checks_keywords
from betahat.resampling.shortcuts.profiles import profile_ends
from betahat.results.fit import Fit
from betahat.results.likelihood_model import LikelihoodModel
from betahat.results.linear_fits import linear_model_of
from betahat.vcov.wald import critical_value

if TYPE_CHECKING:
    import polars as pl


@checks_keywords
def profile_intervals(
    fit: Fit,
    data: object,
    level: float = 0.95,
    *,
    terms: str | Sequence[str] | None = None,
    exponentiate: bool = False,
) -> "pl.DataFrame":
    """Return the values of each coefficient that a likelihood ratio test accepts.

    As in R's `confint`, an estimated dispersion or θ is held at its estimate. A Firth fit's
    penalised likelihood is profiled. A coefficient that separation makes infinite gets an interval
    with one finite end.

    Parameters
    ----------
    fit : Fit
        A fit by maximum likelihood, as from `glm`, `logit` or `ordinal`, with classical errors.
    data : frame, dict, path or source
        The rows it was fitted on. Each coefficient takes a few dozen passes over them.
    level : float
        The share of such intervals that hold the truth.
    terms : str or sequence of str, optional
        Some of `fit.terms`; by default all.
    exponentiate : bool
        Give odds, rate or risk ratios, as the link makes them.

    Returns
    -------
    polars.DataFrame
        `term`, `estimate`, `conf_low` and `conf_high`, after `class` for `multinomial`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ student", "example:default")
    >>> [round(x, 3) for x in bh.profile_intervals(fit, "example:default").row(1)[1:]]
    [0.405, 0.177, 0.629]
    """
    model = linear_model_of(fit, "profile_intervals")
    model.require_inference()
    if not isinstance(model, LikelihoodModel):
        raise BetahatError(
            "profile_intervals is for fits by maximum likelihood, as from glm, logit and "
            f"multinomial. For {model.name}, use fit.tidy()."
        )
    if not model.wald.is_classical:
        raise BetahatError(
            f"profile_intervals cannot allow for the fit's errors ({model.wald.errors}). Use "
            "fit.tidy(), whose intervals do, or refit with classical errors."
        )
    if not (model.wald.is_finite and model.dispersion > 0):
        raise BetahatError(
            "This fit is exact or has its maximum on the boundary, where a likelihood ratio gives "
            "no interval. Use bootstrap, drop terms, or take the family's default link."
        )
    height = critical_value(level, np.inf)
    places = model.find(model.terms if terms is None else terms)
    estimates = model.as_ratios({"estimate": model.coef[places]}, exponentiate)
    with model.training_rows(data) as rows:
        low, high = profile_ends(model, rows, places.tolist(), height).T
    ends = model.as_ratios({"conf_low": low, "conf_high": high}, exponentiate)
    tidy = model.tidy_columns()
    names: dict[str, Any] = {
        key: [tidy[key][j] for j in places] for key in ("class", "term") if key in tidy
    }
    return frame({**names, **estimates, **ends})
