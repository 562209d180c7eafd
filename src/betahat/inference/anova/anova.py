"""Analysis of variance and of deviance."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.display import frame
from betahat.base.errors import BetahatError, require_choice
from betahat.base.keywords import checks_keywords
from betahat.inference.anova import nesting
from betahat.inference.anova.term_tests import as_chi_squared, term_table
from betahat.results.fit import Fit, model_of
from betahat.results.linear_model import LinearModel
from betahat.results.wald_tests import require_estimated, require_regular, wald_shares
from betahat.sources import Table, as_source

if TYPE_CHECKING:
    import polars as pl


@checks_keywords
def anova(*fits: Fit, data: object = None, kind: str = "sequential") -> "pl.DataFrame":
    """Compare nested fits, or test each term of one fit.

    The test is the likelihood ratio, or F where the dispersion is estimated, as by `ols`. With
    robust errors, sampling weights or Firth's penalty it is Wald's.

    Parameters
    ----------
    *fits : Fit
        One fit; or several of the same rows, in any order, each a special case of the next larger.
    data : frame, dict, path or source, optional
        The rows they were fitted on. With several fits, nesting is then judged by what the columns
        span, not by the formulas. One fit by maximum likelihood needs it, for refits.
    kind : {"sequential", "I", "II", "III"}
        For one fit: test each term after those before it ("sequential" or "I"), after all that do
        not contain it, or after all others. Type III codes factors to sum to zero, whatever their
        baselines, and puts numbers at their means.

    Returns
    -------
    polars.DataFrame
        For several fits, a row for each from the smallest: `df_residual`, `deviance`, and against
        the row above `df`, `statistic` and `p_value`. For one, a row for each `term`: `df`,
        `sum_sq` or the fall in `deviance`, `statistic` and `p_value`. Clustered errors add
        `df_denominator`, for F. Type III adds `at`, if a term is tested at a number's mean.

    Examples
    --------
    >>> import betahat as bh
    >>> line = bh.ols("mpg ~ horsepower", "example:auto")
    >>> curve = bh.ols("mpg ~ poly(horsepower, 2)", "example:auto")
    >>> round(bh.anova(line, curve)["statistic"][1], 1)
    101.6
    """
    require_choice("kind", kind, ("sequential", "I", "II", "III"))
    kind = "sequential" if kind == "I" else kind
    if not fits:
        raise BetahatError("anova needs a fit, or several nested ones.")
    ordered = sorted(map(_testable, fits), key=lambda model: model.rank)
    if len(ordered) == 1:
        columns = term_table(ordered[0], kind, data)
    elif kind == "sequential":
        columns = _model_table(ordered, data)
    else:
        raise BetahatError(
            f"kind={kind!r} tests the terms of one fit. Leave it out to compare fits."
        )
    return frame(columns).fill_nan(None)


def _testable(fit: object) -> LinearModel:
    if not isinstance(fit, Fit):
        raise BetahatError(f"anova takes fits, not a {type(fit).__name__}. Give rows as data=.")
    if isinstance(model := model_of(fit, "anova"), LinearModel):
        model.require_inference()
    if not (isinstance(model, LinearModel) and np.isfinite(model.deviance)):
        raise BetahatError(
            f"anova is for fits with a deviance, as from ols, glm or logit, not {model.name}. Use "
            "fit.test for coefficients, or cross-validate."
        )
    return model


def _model_table(models: Sequence[LinearModel], data: object) -> dict[str, Sequence[Any]]:
    for small, big in pairwise(models):
        nesting.require_comparable(small, big)
    kinds = {name: field.kind for model in models for name, field in model.design.fields.items()}
    with nullcontext() if data is None else as_source(data).open(kinds, kinds) as table:
        tests = [_compare(small, big, models[-1], table) for small, big in pairwise(models)]
    dfs = [None, *(big.rank - small.rank for small, big in pairwise(models))]
    return {
        "df_residual": [model.df_residual for model in models],
        "deviance": [model.deviance for model in models],
        "df": dfs,
        **models[-1].wald.df_column(dfs),
        "statistic": [np.nan, *(statistic for statistic, _ in tests)],
        "p_value": [np.nan, *(p_value for _, p_value in tests)],
    }


def _compare(
    small: LinearModel, big: LinearModel, biggest: LinearModel, table: Table | None
) -> tuple[float, float]:
    """Return the statistic and p-value of one step. F's denominator is the biggest fit's."""
    df, contrasts = big.rank - small.rank, None
    if table is None:
        nesting.require_nested_terms(small, big)
    else:
        contrasts = nesting.restrictions(small, big, table)
    if not big.tests_by_deviance:
        if contrasts is None:
            contrasts = nesting.dropped_columns(small, big)
        else:
            require_estimated(big, np.flatnonzero(~big.aliased))
        chi_squared = wald_shares(big, contrasts).sum()
        require_regular(big, chi_squared, contrasts)
        return big.wald.test(chi_squared, df)
    if robust := next((model for model in (small, biggest) if not model.tests_by_deviance), None):
        raise BetahatError(
            f"{robust.formula!r} has robust errors ({robust.wald.errors}) but {big.formula!r} does "
            "not. Refit them with the same vcov and cluster."
        )
    gain = small.misfit - big.misfit
    if gain < -1e-7 * np.fmax(small.null_deviance, small.misfit):
        raise nesting.not_nested(small, big, "it fits better, so their columns hold other values")
    return biggest.wald.test(as_chi_squared(max(gain, 0.0), biggest), df)
