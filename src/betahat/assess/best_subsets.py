"""The table of an exhaustive search: the best model of each size, and its criteria."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.errors import BetahatError, DataError, LimitError, counted
from betahat.design import Encoding
from betahat.models import registry, specs
from betahat.resampling.interfaces import Score, Subset, SubsetSearch
from betahat.results.linear_model import LinearModel
from betahat.results.model import Model

CRITERIA = {"aic": "AIC", "bic": "BIC", "cp": "Cp", "adj_r_squared": "adjusted R²"}


class BestSubset(NamedTuple):
    """The model of one size that has the least residual sum of squares."""

    size: int  # its coefficients, apart from the intercept
    terms: list[str]
    rss: float
    r_squared: float
    adj_r_squared: float
    cp: float
    aic: float
    bic: float


def exhaustive_search(wanted: specs.Spec) -> SubsetSearch:
    """Return a model's search of all subsets, refusing a model that has none."""
    if own := registry.entry(wanted.model).best_subsets:
        return own
    raise BetahatError(
        f"An exhaustive search is for ols, not {wanted.model}. Use direction='both', or lasso."
    )


def require_searchable(design: Encoding, kept: Subset) -> None:
    """Refuse a search that could take hours."""
    n_terms = len(design.terms) - len(kept)
    if n_terms > limits.BEST_SUBSETS_TERMS or design.width > limits.BEST_SUBSETS_COLUMNS:
        raise LimitError(
            f"An exhaustive search chooses among at most {limits.BEST_SUBSETS_TERMS} terms, with "
            f"{limits.BEST_SUBSETS_COLUMNS} columns in all, and this has "
            f"{counted(n_terms, 'term')} and {counted(design.width, 'column')}. Offer fewer, or "
            "use direction='both' or lasso."
        )


def best_by(criterion: str, found: Mapping[Subset, Score], nobs: float, n_effects: int) -> Subset:
    """Return the subset that a criterion prefers, and the smallest if several tie."""
    values = _losses(list(found.values()), nobs, n_effects)[criterion]
    if criterion == "adj_r_squared":  # a variance, whose ties must not depend on its units
        values = np.log(values)
    return list(found)[int(np.argmax(values <= values.min() + tolerances.TIED_CRITERIA))]


def best_of_size(size: int, found: Mapping[Subset, Score], design: Encoding) -> Subset:
    """Return the best subset with at most `size` coefficients, apart from the intercept.

    With factors, a size may be unreachable or beaten by a smaller one, and in some folds only.
    """
    by_size = {score.rank - design.intercept: subset for subset, score in found.items()}
    if size < min(by_size):
        raise DataError(
            f"The terms that every model keeps have {counted(min(by_size), 'coefficient')}, which "
            f"is more than size={size}. Raise it, or keep fewer."
        )
    return by_size[max(own for own in by_size if own <= size)]


def described(
    design: Encoding,
    found: Mapping[Subset, Score],
    chosen: Subset,
    fit: LinearModel,
    n_effects: int,
    refit: Callable[[Subset], Model],
) -> tuple[BestSubset, ...]:
    """Describe each subset as its own fit would, given the `fit` of the one `chosen`."""
    losses, place = _losses(list(found.values()), fit.nobs, n_effects), list(found).index(chosen)
    own, names = fit.statistics(), [item.name for item in design.layout.terms]
    aic, bic = (losses[name] - losses[name][place] + own[name] for name in ("aic", "bic"))
    if design.intercept or design.absorbed:
        tss, rss = fit.null_deviance or np.nan, [score.deviance for score in found.values()]
        shares = 1 - np.column_stack([rss, losses["adj_r_squared"] * (fit.nobs - 1)]) / tss
    else:  # R² is about the mean only in those where a factor, say, stands in for the intercept
        each = (refit(subset).statistics() for subset in found)
        shares = np.array([(one["r_squared"], one["adj_r_squared"]) for one in each])
    shares = shares.round(13) + 0.0  # which makes the null model's exactly zero
    return tuple(
        BestSubset(
            score.rank - design.intercept,
            [names[term] for term in sorted(subset)],
            score.deviance,
            *map(float, values),
        )
        for (subset, score), *values in zip(
            found.items(), *shares.T, losses["cp"], aic, bic, strict=True
        )
    )


def _losses(scores: Sequence[Score], nobs: float, n_effects: int) -> dict[str, np.ndarray]:
    """Return what each criterion minimises. The last score fits as every term does."""
    rank = np.array([score.rank for score in scores]) + n_effects
    twice = np.array([score.minus_2_log_lik for score in scores])
    rss = np.exp(twice / nobs)  # which, unlike the deviance, is not zero for an exact fit
    variances = rss / (nobs - rank)
    return {
        "aic": twice + 2 * rank,
        "bic": twice + np.log(nobs) * rank,
        "cp": rss / variances[-1] + 2 * rank - nobs,
        "adj_r_squared": variances,
    }
