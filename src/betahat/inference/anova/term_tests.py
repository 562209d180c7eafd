"""Test the terms of one fit, each factor as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, collecting_warnings, listing
from betahat.design import Design, Rows
from betahat.design.subsets import with_terms
from betahat.inference.anova.sum_contrasts import (
    Means,
    held_at,
    number_means,
    sum_contrasts,
    without_term,
)
from betahat.linalg.cholesky import orthogonalize
from betahat.models import registry
from betahat.resampling.shortcuts.submodels import Peak, Submodels
from betahat.results.linear_model import LinearModel
from betahat.results.wald_tests import require_estimated, wald_shares
from betahat.sources import track


class Change(NamedTuple):
    """What adding a term does."""

    df: int
    gain: float  # in the sum of squares or the deviance
    chi_squared: float


def as_chi_squared(gain: float, model: LinearModel) -> float:
    """Put a fall in deviance on the scale of chi-squared."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(gain, model.dispersion))


def term_table(model: LinearModel, kind: str, data: object) -> dict[str, Sequence[Any]]:
    """Return the columns of `anova` for one fit."""
    if kind == "III" and model.aliased.any():
        aliased = compress(model.terms, model.aliased)
        raise BetahatError(
            "Type III tests need every coefficient, but empty cells or collinearity leave none for "
            f"{listing(aliased)}. Drop terms, or use kind='II'."
        )
    if kind == "III" and model.design.intercept and not _has_interactions(model.design):
        kind = "II"  # which is then the same, and cheaper
    # Dropping a term can free a column that it aliased, which only a refit shows.
    freeing = kind == "II" and model.aliased.any()
    if not model.tests_by_deviance and freeing:
        raise BetahatError(
            "Type II Wald tests need a fit with no aliased columns. Drop those, or use "
            "kind='sequential'."
        )
    if not model.tests_by_deviance or (model.is_least_squares and not freeing):
        require_estimated(model, np.flatnonzero(~model.aliased))
        with nullcontext() if data is None else model.training_rows(data) as rows:
            # Even if no row is needed, the table must not pass for one of other data.
            means = number_means(model, rows) if kind == "III" else {}
        if kind == "III":
            changes = _sum_coded(model, means)
        elif model.wald.inverse.levels and model.tests_by_deviance:
            changes = _by_differences(model, kind)
        else:
            changes = _each_last(model) if kind == "II" else _in_sequence(model)
    elif data is None:
        cause = "has aliased columns" if model.is_least_squares else f"is from {model.name}"
        raise BetahatError(
            f"This fit {cause}, so testing its terms takes refits. Pass data=, the rows it was "
            "fitted on."
        )
    else:
        with model.training_rows(data) as rows:
            means = number_means(model, rows) if kind == "III" else {}
            changes = _by_refits(model, rows, kind, means)
    return _columns(model, changes, means)


def _columns(
    model: LinearModel, changes: Sequence[Change], means: Means
) -> dict[str, Sequence[Any]]:
    terms, dfs = model.design.layout.terms, [change.df for change in changes]
    tests = [model.wald.test(change.chi_squared, change.df) for change in changes]
    columns: dict[str, list[Any]] = {
        "term": [item.name for item in terms],
        "df": dfs,
        **model.wald.df_column(dfs),
        "sum_sq" if model.is_least_squares else "deviance": [change.gain for change in changes],
        "statistic": [statistic for statistic, _ in tests],
        "p_value": [p_value for _, p_value in tests],
    }
    if means:
        columns["at"] = [held_at(model.design, item, means) for item in terms]
    if not model.is_least_squares:
        return dict(columns)
    last = {"term": "Residuals", "df": model.df_residual, "sum_sq": model.deviance}
    last |= {"statistic": np.nan, "p_value": np.nan}
    return {name: [*values, last.get(name)] for name, values in columns.items()}


def _has_interactions(design: Design) -> bool:
    return any(len(term.variables) > 1 for term in design.terms)


def _absent(design: Design, index: int, kind: str) -> Sequence[int]:
    """List the terms that are left out while one is tested."""
    return _containing(design, index) if kind == "II" else range(index + 1, len(design.terms))


def _containing(design: Design, index: int) -> list[int]:
    """List the other terms that hold every variable of a term."""
    own = set(design.terms[index].variables)
    return [other for other, term in enumerate(design.terms) if own < set(term.variables)]


def _wald_change(model: LinearModel, contrasts: Floats, n_given: int = 0) -> Change:
    """Test a term's contrasts, taking the first `n_given` of them to be zero."""
    gain = np.nan
    if model.is_least_squares:
        gain = wald_shares(model, contrasts, covariance=model.wald.inverse)[n_given:].sum()
    if model.tests_by_deviance:
        chi_squared = as_chi_squared(gain, model)
    else:
        chi_squared = wald_shares(model, contrasts)[n_given:].sum()
    return Change(len(contrasts) - n_given, float(gain), float(chi_squared))


def _in_sequence(model: LinearModel) -> list[Change]:
    n_equations, width = len(model.centred), model.basis.rank
    # The working coefficients from the last column to the first, over all equations.
    backwards = np.arange(n_equations * width).reshape(n_equations, width).T.ravel()[::-1]
    covariance = model.wald.inverse_information[np.ix_(backwards, backwards)]
    # Each as it would be were all later columns left out.
    truncated = np.zeros((len(backwards), model.rank))
    truncated[:, backwards] = orthogonalize(covariance).combinations.T[::-1]
    columns = model.basis.kept.repeat(n_equations)
    return [
        _wald_change(model, truncated[np.isin(columns, item.columns)])
        for item in model.design.layout.terms
    ]


def _each_last(model: LinearModel) -> list[Change]:
    terms, changes = model.design.layout.terms, []
    for index, item in enumerate(terms):
        containing = _containing(model.design, index)
        given = model.places([j for other in containing for j in terms[other].columns])
        contrasts = model.contrasts[np.append(given, model.places(item.columns))]
        changes.append(_wald_change(model, contrasts, len(given)))
    return changes


def _by_differences(model: LinearModel, kind: str) -> list[Change]:
    """Test the terms of least squares without writing out the covariance of a large factor."""
    terms, changes = model.design.layout.terms, []

    @cache
    def without(*absent: int) -> tuple[int, float]:
        places = model.places([j for index in absent for j in terms[index].columns])
        places = places[~model.aliased[places]]
        rise = model.rise_without(places) if len(places) else 0.0
        if rise is None:
            contrasts = model.contrasts_of(places)
            rise = float(wald_shares(model, contrasts, covariance=model.wald.inverse).sum())
        return len(places), rise

    for index in range(len(terms)):
        absent = _absent(model.design, index, kind)
        (n_before, before), (n_after, after) = without(*absent), without(index, *absent)
        gain = max(after - before, 0.0)
        changes.append(Change(n_after - n_before, gain, as_chi_squared(gain, model)))
    return changes


def _sum_coded(model: LinearModel, means: Means) -> list[Change]:
    changes = []
    for item in model.design.layout.terms:
        shares = sum_contrasts(model.design, item, means)
        used = np.flatnonzero(shares.any(axis=0))
        shape = len(model.centred), len(used), model.rank
        by_equation = shares[:, used] @ model.contrasts[model.places(used.tolist())].reshape(shape)
        changes.append(_wald_change(model, np.vstack(list(by_equation))))
    return changes


def _by_refits(model: LinearModel, rows: Rows, kind: str, means: Means) -> list[Change]:
    everything = tuple(range(len(rows.design.terms)))
    whole = model.rank, model.misfit
    if kind == "III":
        pairs = [
            (whole, _refit(model, without_term(rows, index, means)))
            for index in track(everything, len(everything), "Refitting")
        ]
    else:
        larger = [_less(everything, _absent(model.design, index, kind)) for index in everything]
        smaller = [_less(kept, [index]) for index, kept in enumerate(larger)]
        wanted = sorted({*larger, *smaller} - {everything}, reverse=True)
        fits = {
            everything: whole,
            **dict(zip(wanted, _with_only(model, rows, wanted), strict=True)),
        }
        pairs = [(fits[big], fits[small]) for big, small in zip(larger, smaller, strict=True)]
    changes = []
    for (rank, misfit), (fewer, worse) in pairs:
        gain = max(worse - misfit, 0.0) if rank > fewer else 0.0
        changes.append(Change(rank - fewer, gain, as_chi_squared(gain, model)))
    return changes


def _less(terms: Sequence[int], absent: Sequence[int]) -> tuple[int, ...]:
    return tuple(index for index in terms if index not in absent)


def _with_only(
    model: LinearModel, rows: Rows, choices: Sequence[Sequence[int]]
) -> Iterator[tuple[int, float]]:
    """Yield the rank and the misfit of the same model on each choice of its terms."""
    terms = rows.design.terms
    peaks: Iterable[Peak | None] = [None] * len(choices)
    if submodels := Submodels.of(rows, model):
        whole = submodels.peak_of(model, range(len(terms)))
        peaks = submodels.peaks_within(whole, list(map(submodels.places, choices)))
    for kept, peak in track(zip(choices, peaks, strict=True), len(choices), "Refitting"):
        if peak:
            yield len(peak.places), peak.deviance
        else:
            design = with_terms(rows.design, [terms[index] for index in kept])
            yield _refit(model, replace(rows, design=design))


def _refit(model: LinearModel, rows: Rows) -> tuple[int, float]:
    """Return the rank and the misfit of the same model on fewer columns."""
    with collecting_warnings():  # of aliasing and separation, which the whole fit has given
        smaller = registry.refit(registry.spec_of(model), rows)
    assert isinstance(smaller, LinearModel)
    return smaller.rank, smaller.misfit
