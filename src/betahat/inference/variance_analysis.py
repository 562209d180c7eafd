"""Analysis of variance and of deviance."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.display import frame
from betahat.errors import BetahatError, require_choice
from betahat.inference import nesting
from betahat.inference.term_tests import Testable, as_chi_squared, needs_wald, term_table
from betahat.models.linear.wald_tests import (
    require_estimated,
    require_regular,
    statistic_and_p,
    wald_shares,
)
from betahat.models.model import Fit
from betahat.models.ols import LeastSquaresFit
from betahat.sources import Table, as_source

if TYPE_CHECKING:
    import polars as pl


def anova(*fits: Fit, data: object = None, kind: str = "sequential") -> "pl.DataFrame":
    """Compare nested fits, or test each term of one fit.

    The test is F for `ols` and the likelihood ratio for `logit` and `multinomial`. With robust
    errors or Firth's penalty it is Wald's.

    Parameters
    ----------
    *fits : Fit
        One fit; or several of the same rows, in any order, each a special case of the next larger.
    data : frame, dict, path or source, optional
        The rows they were fitted on. With several fits, nesting is then judged by what the columns
        span, not by the formulas. One `logit` or `multinomial` fit needs it, for refits.
    kind : {"sequential", "II"}
        For one fit: test each term after those before it, or after all that do not contain it.

    Returns
    -------
    polars.DataFrame
        For several fits, a row for each from the smallest: `df_residual`, `deviance`, and against
        the row above `df`, `statistic` and `p_value`. For one, a row for each `term`: `df`,
        `sum_sq` or the fall in `deviance`, `statistic` and `p_value`.

    Examples
    --------
    >>> import betahat as bh
    >>> line = bh.ols("mpg ~ horsepower", "example:auto")
    >>> curve = bh.ols("mpg ~ poly(horsepower, 2)", "example:auto")
    >>> round(bh.anova(line, curve)["statistic"][1], 1)
    101.6
    """
    require_choice("kind", kind, ("sequential", "II"))
    if not fits:
        raise BetahatError("anova needs a fit, or several nested ones.")
    ordered = sorted(map(_testable, fits), key=lambda fit: fit.rank)
    if len(ordered) == 1:
        columns = term_table(ordered[0], kind == "sequential", data)
    elif kind == "sequential":
        columns = _model_table(ordered, data)
    else:
        raise BetahatError("kind='II' tests the terms of one fit. Leave it out to compare fits.")
    return frame(columns).fill_nan(None)


def _testable(fit: object) -> Testable:
    if isinstance(fit, Testable):
        return fit
    if isinstance(fit, Fit):
        raise BetahatError(
            f"anova is for ols, logit and multinomial, not {fit.model}. Use fit.test for "
            "coefficients, or cross-validate."
        )
    raise BetahatError(f"anova takes fits, not a {type(fit).__name__}. Give rows as data=.")


def _model_table(fits: Sequence[Testable], data: object) -> dict[str, Sequence[Any]]:
    for small, big in pairwise(fits):
        nesting.require_comparable(small, big)
    kinds = {name: field.kind for fit in fits for name, field in fit.design.fields.items()}
    with nullcontext() if data is None else as_source(data).open(kinds, kinds) as table:
        tests = [_compare(small, big, fits[-1], table) for small, big in pairwise(fits)]
    return {
        "df_residual": [fit.df_residual for fit in fits],
        "deviance": [_deviance(fit) for fit in fits],
        "df": [None, *(big.rank - small.rank for small, big in pairwise(fits))],
        "statistic": [np.nan, *(statistic for statistic, _ in tests)],
        "p_value": [np.nan, *(p_value for _, p_value in tests)],
    }


def _deviance(fit: Testable) -> float:
    return fit.rss if isinstance(fit, LeastSquaresFit) else fit.deviance


def _compare(
    small: Testable, big: Testable, biggest: Testable, table: Table | None
) -> tuple[float, float]:
    """Return the statistic and p-value of one step. F's denominator is the biggest fit's."""
    df, contrasts = big.rank - small.rank, None
    if table is None:
        nesting.require_nested_terms(small, big)
    else:
        contrasts = nesting.restrictions(small, big, table)
    if needs_wald(big):
        if contrasts is None:
            contrasts = nesting.dropped_columns(small, big)
        else:
            require_estimated(big, np.flatnonzero(~big.aliased))
        chi_squared = wald_shares(big, contrasts).sum()
        require_regular(big, chi_squared, df)
        return statistic_and_p(chi_squared, df, big.test_df)
    if robust := next(filter(needs_wald, (small, biggest)), None):
        raise BetahatError(
            f"{robust.formula!r} has robust errors ({robust.errors}) but {big.formula!r} does "
            "not. Refit them with the same vcov and cluster."
        )
    gain = _deviance(small) - _deviance(big)
    null = small.tss if isinstance(small, LeastSquaresFit) else small.null_deviance
    if gain < -1e-7 * max(null, _deviance(small)):
        raise nesting.not_nested(small, big, "it fits better, so their columns hold other values")
    return statistic_and_p(as_chi_squared(max(gain, 0.0), biggest), df, biggest.test_df)
