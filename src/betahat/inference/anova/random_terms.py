"""Compare fits with random terms by their likelihoods, each maximised by ML."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import special

from betahat.base.errors import BetahatError
from betahat.design import Encoding
from betahat.design.groups import GroupTerm
from betahat.design.layout import place_terms
from betahat.formula import columns_of
from betahat.results.linear_model import LinearModel
from betahat.results.nested_fits import tests_by_deviance
from betahat.results.summaries import information_criteria


def log_likelihood(model: LinearModel) -> float:
    """Return the maximum of the likelihood. A restricted one would depend on the fixed terms."""
    if model.has("random"):
        return -model.random.ml_criterion / 2
    found = model.statistics().get("log_likelihood", np.nan)
    if np.isnan(found) or not tests_by_deviance(model):
        raise BetahatError(
            f"A mixed model is compared by its likelihood, and the {model.name} fit of "
            f"{model.formula!r} has none to match it. Use ols or glm, with classical errors."
        )
    return float(found)


def unmatched_random_terms(small: Encoding, big: Encoding) -> list[str]:
    """Name the groups whose random terms in `small` are no special case of one in `big`."""
    return [
        f"random effects by {term.grouping.name}"
        for term in small.random
        if not any(_is_within(small, term, big, other) for other in big.random)
    ]


def _is_within(small: Encoding, term: GroupTerm, big: Encoding, other: GroupTerm) -> bool:
    ours, theirs = set(term.grouping.columns), set(other.grouping.columns)
    slopes = place_terms(big.variables, other.slopes, False)
    factors = [item for item in slopes if all(own.levels for own in item.variables)]
    has_constant = other.intercept or any(all(item.term.full) for item in factors)
    if term.intercept and not has_constant:
        return False
    if ours == theirs:
        own = place_terms(small.variables, term.slopes, False)
        return {item.name for item in own} <= {item.name for item in slopes}
    # (1 | g:f) is (f | g), with equal variances and no correlations.
    crossed = ({x for own in item.variables for x in columns_of(own.expr)} for item in factors)
    return not term.slopes and any(ours == theirs | columns for columns in crossed)


def likelihood_table(models: Sequence[LinearModel]) -> dict[str, Sequence[Any]]:
    """Test each of some nested fits against the one before it."""
    sizes, maxima = [own.n_parameters for own in models], list(map(log_likelihood, models))
    criteria = [
        information_criteria(maximum, size, models[0].nobs)
        for maximum, size in zip(maxima, sizes, strict=True)
    ]
    dfs = [big - small for small, big in pairwise(sizes)]
    gains = np.maximum(2 * np.diff(maxima), 0.0)
    return {
        "formula": [model.formula for model in models],
        "n_parameters": sizes,
        **{name: [own[name] for own in criteria] for name in criteria[0]},
        "df": [None, *dfs],
        "statistic": [np.nan, *gains],
        "p_value": [np.nan, *np.where(dfs, special.chdtrc(dfs, gains), np.nan)],
    }
