"""Test the terms of one fit, each factor as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Floats
from betahat.design import Design, Rows
from betahat.design.subsets import with_terms
from betahat.errors import BetahatError
from betahat.linalg.cholesky import orthogonalize
from betahat.models.linear.wald_tests import require_estimated, statistic_and_p, wald_shares
from betahat.models.ols import LeastSquaresFit, solve
from betahat.models.solvers.likelihood import Likelihood
from betahat.models.solvers.maximum_likelihood import LikelihoodFit, estimate

Testable = LeastSquaresFit | LikelihoodFit


class Change(NamedTuple):
    """What adding a term does."""

    df: int
    gain: float  # in the sum of squares or the deviance
    chi_squared: float


def needs_wald(fit: Testable) -> bool:
    """Whether a difference in deviance would be no test, as with robust errors or a penalty."""
    return fit.errors != "classical" or bool(fit.options.get("firth"))


def as_chi_squared(gain: float, fit: Testable) -> float:
    """Put a fall in deviance on the scale of chi-squared."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(gain, fit.sigma**2)) if isinstance(fit, LeastSquaresFit) else gain


def term_table(fit: Testable, sequential: bool, data: object) -> dict[str, Sequence[Any]]:
    """Return the columns of `anova` for one fit."""
    # Dropping a term can free a column that it aliased, which only a refit shows.
    freeing = not sequential and fit.aliased.any()
    if needs_wald(fit) and freeing:
        raise BetahatError(
            "Type II Wald tests need a fit with no aliased columns. Drop those, or use "
            "kind='sequential'."
        )
    if needs_wald(fit) or (isinstance(fit, LeastSquaresFit) and not freeing):
        require_estimated(fit, np.flatnonzero(~fit.aliased))
        changes = _in_sequence(fit) if sequential else _each_last(fit)
    elif data is None:
        cause = "has aliased columns" if isinstance(fit, LeastSquaresFit) else f"is a {fit.model}"
        raise BetahatError(
            f"This fit {cause}, so testing its terms takes refits. Pass data=, the rows it was "
            "fitted on."
        )
    else:
        with fit.training_rows(data) as rows:
            changes = _by_refits(fit, rows, sequential)
    table: list[tuple[Any, ...]] = [
        (
            item.name,
            change.df,
            change.gain,
            *statistic_and_p(change.chi_squared, change.df, fit.test_df),
        )
        for item, change in zip(fit.design.layout.terms, changes, strict=True)
    ]
    linear = isinstance(fit, LeastSquaresFit)
    if isinstance(fit, LeastSquaresFit):
        table.append(("Residuals", fit.df_residual, fit.rss, np.nan, np.nan))
    names = ("term", "df", "sum_sq" if linear else "deviance", "statistic", "p_value")
    return {name: [row[place] for row in table] for place, name in enumerate(names)}


def _containing(design: Design, index: int) -> list[int]:
    """List the other terms that hold every variable of a term."""
    own = set(design.terms[index].variables)
    return [other for other, term in enumerate(design.terms) if own < set(term.variables)]


def _wald_change(fit: Testable, contrasts: Floats, n_given: int = 0) -> Change:
    """Test contrasts, taking the first `n_given` of them to be zero."""
    gain = np.nan
    if isinstance(fit, LeastSquaresFit):
        gain = wald_shares(fit, contrasts, covariance=fit.unscaled)[n_given:].sum()
    chi_squared = (
        wald_shares(fit, contrasts)[n_given:].sum()
        if needs_wald(fit)
        else as_chi_squared(gain, fit)
    )
    return Change(len(contrasts) - n_given, float(gain), float(chi_squared))


def _in_sequence(fit: Testable) -> list[Change]:
    # Each working coefficient as it would be were all later columns left out.
    truncated = orthogonalize(fit.design_covariance[::-1, ::-1]).combinations[::-1, ::-1].T
    owned = (np.isin(fit.basis.kept, item.columns) for item in fit.design.layout.terms)
    return [_wald_change(fit, truncated[own]) for own in owned]


def _each_last(fit: Testable) -> list[Change]:
    terms, changes = fit.design.layout.terms, []
    for index, item in enumerate(terms):
        given = [j for other in _containing(fit.design, index) for j in terms[other].columns]
        changes.append(_wald_change(fit, fit.contrasts[[*given, *item.columns]], len(given)))
    return changes


def _by_refits(fit: Testable, rows: Rows, sequential: bool) -> list[Change]:
    refit: Callable[[tuple[int, ...]], tuple[int, float]] = cache(partial(_refit, fit, rows))
    everything, changes = range(len(fit.design.terms)), []
    for index in everything:
        absent = everything[index + 1 :] if sequential else _containing(fit.design, index)
        present = tuple(other for other in everything if other not in absent)
        rank, deviance = refit(present)
        fewer, worse = refit(tuple(other for other in present if other != index))
        gain = max(worse - deviance, 0.0) if rank > fewer else 0.0
        changes.append(Change(rank - fewer, gain, as_chi_squared(gain, fit)))
    return changes


def _refit(fit: Testable, rows: Rows, terms: tuple[int, ...]) -> tuple[int, float]:
    """Return the rank and, up to a constant, the deviance with only some terms."""
    kept = [rows.design.terms[index] for index in terms]
    rows = replace(rows, design=with_terms(rows.design, kept))
    if isinstance(fit, LeastSquaresFit):
        solved = solve(rows)
        return solved.span.basis.rank, solved.rss
    start = np.zeros(len(fit.centred))
    if totals := rows.design.class_totals:
        by_slot = np.log(totals)[np.argsort(fit.class_to_equation)]
        start = by_slot[1:] - by_slot[0]
    found = estimate(rows, Likelihood(fit.class_to_equation), start)
    return found.working.size, 2 * found.loss
