"""Compare fits with smooths by their deviances, on effective degrees of freedom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from betahat.base.errors import BetahatError
from betahat.results.linear_model import LinearModel
from betahat.results.nested_fits import tests_by_deviance


def deviance_table(models: Sequence[LinearModel]) -> dict[str, Sequence[Any]]:
    """Test each of some nested fits against the one before it, as mgcv's `anova` does.

    Unlike there, a step counts as at least one degree of freedom. On a small fraction of one, as
    when a smooth is all but straight, the least fall in deviance would be significant.
    """
    used = np.array(list(map(_df_used, models)), np.float64)
    losses = [
        -2 * own.statistics()["log_likelihood"] if own.family.estimates_parameter else own.deviance
        for own in models
    ]
    dfs, gains = np.maximum(np.diff(used), 1.0), np.maximum(-np.diff(losses), 0.0)
    biggest, df_residual = models[-1], models[0].nobs - used
    tests = [
        biggest.wald.test(gain / biggest.dispersion, df)
        for gain, df in zip(gains, dfs, strict=True)
    ]
    return {
        "df_residual": df_residual.tolist(),
        "deviance": [model.deviance for model in models],
        "df": [None, *dfs],
        "statistic": [np.nan, *(statistic for statistic, _ in tests)],
        "p_value": [np.nan, *(p_value for _, p_value in tests)],
    }


def _df_used(model: LinearModel) -> float:
    """Return the degrees of freedom that a comparison charges a fit, refusing one that has none."""
    if model.has("random"):
        raise BetahatError(
            f"anova cannot compare fits with smooths if one has random terms, as {model.formula!r} "
            "does. Test the terms with anova of one fit, or compare the fits' AIC."
        )
    if model.has("smooths"):
        return model.smooths.comparison_df
    if not tests_by_deviance(model):
        raise BetahatError(
            f"A fit with smooths is compared by its deviance, and the {model.name} fit of "
            f"{model.formula!r} has none to match it. Use ols or glm, with classical errors."
        )
    return model.rank
