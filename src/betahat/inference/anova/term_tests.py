"""Tests of the terms of one fit, of types I, II and III. A factor is tested as a whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, collecting_warnings, listing
from betahat.base.progress import track
from betahat.design import Encoding, Rows
from betahat.design.subsets import with_terms
from betahat.inference.anova.sum_contrasts import (
    Means,
    held_at,
    number_means,
    sum_contrasts,
    unsmoothed,
    without_term,
)
from betahat.linalg.cholesky import orthogonalize
from betahat.models import specs
from betahat.resampling.shortcuts.submodels import SubmodelFit, Submodels
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.nested_fits import comparison_deviance, tests_by_deviance
from betahat.results.wald_tests import require_estimated, wald_shares
from betahat.vcov.wald import Wald

_TEST_COLUMNS = ("statistic", "df", "df_denominator", "p_value")


class _Change(NamedTuple):
    """What adding a term does."""

    df: int
    gain: float  # in the sum of squares or the deviance
    chi_squared: float
    wald: Wald | None = None  # with this test's own degrees of freedom


def as_chi_squared(gain: float, model: LinearModel) -> float:
    """Put a fall in deviance on the scale of chi-squared."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(gain, model.dispersion))


def term_table(model: LinearModel, kind: str, data: object) -> dict[str, Sequence[Any]]:
    """Return the columns of `anova` for one fit."""
    # A smooth loses a column to any line that another term has, which is no gap in the design.
    lacking = model.aliased.copy()
    lacking[model.design.smooth_columns] = False
    if kind == "III" and lacking.any():
        aliased, instead = compress(model.terms, lacking), "II" if tests_by_deviance(model) else "I"
        raise BetahatError(
            "Type III tests need every coefficient, but empty cells or collinearity leave none for "
            f"{listing(aliased)}. Drop terms, or use kind={instead!r}."
        )
    unscaled = own.unscaled if (own := model.wald.satterthwaite) else None
    if model.has("smooths"):
        unscaled = model.wald.inverse_information
    is_additive = model.design.intercept and not _has_interactions(model.design)
    if kind == "III" and is_additive and unscaled is None:
        kind = "II"  # which is then the same, and cheaper
    # Dropping a term can make an aliased column estimable, which only a refit shows.
    needs_refits = kind == "II" and lacking.any()
    if not tests_by_deviance(model) and needs_refits:
        raise BetahatError(
            "Type II Wald tests need a fit with no aliased columns. Drop those, or use kind='I'."
        )
    if not tests_by_deviance(model) or (model.is_least_squares and not needs_refits):
        require_estimated(model, np.flatnonzero(~model.aliased))
        with nullcontext() if data is None else model.training_rows(data) as rows:
            # Other data is refused even when no row is needed, or the table would mislead.
            means = number_means(model, rows) if kind == "III" else {}
        if kind == "III":
            changes = _type_3(model, means)
        elif unscaled is not None:
            changes = _as_in_least_squares(model, kind, unscaled)
        elif model.wald.inverse.levels and model.is_least_squares:
            changes = _by_sums_of_squares(model, kind)
            if not tests_by_deviance(model):
                pairs = zip(_hypotheses(model, kind), changes, strict=True)
                changes = [_wald_change(model, *own, gain=change.gain) for own, change in pairs]
        else:
            changes = [_wald_change(model, *own) for own in _hypotheses(model, kind)]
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
    model: LinearModel, changes: Sequence[_Change], means: Means
) -> dict[str, Sequence[Any]]:
    terms, dfs = unsmoothed(model.design), [change.df for change in changes]
    walds = [change.wald or model.wald for change in changes]
    tests = [own.test(x.chi_squared, x.df) for own, x in zip(walds, changes, strict=True)]
    columns: dict[str, list[Any]] = {
        "term": [item.name for item in terms],
        "df": dfs,
        **model.wald.df_column(dfs, walds),
        "sum_sq" if model.is_least_squares else "deviance": [change.gain for change in changes],
        "statistic": [statistic for statistic, _ in tests],
        "p_value": [p_value for _, p_value in tests],
    }
    for row, test in own_tests(model).items():
        for name, value in zip(_TEST_COLUMNS, test, strict=True):
            if name in columns:
                columns[name][row] = value
    if model.has("smooths") or not (model.is_least_squares or tests_by_deviance(model)):
        del columns["deviance"]
    if means:
        columns["at"] = [held_at(model.design, item, means) for item in terms]
    if smooths := model.parts.smooths:
        own = smooths.columns(model.design) | {"df": smooths.reference_df}
        blank, columns["df"] = [None] * len(smooths.edf), list(map(float, dfs))
        return {name: [*values, *own.get(name, blank)] for name, values in columns.items()}
    if not model.is_least_squares:
        return dict(columns)
    last = {"term": "Residuals", "df": model.df_residual, "sum_sq": model.deviance}
    last |= {"statistic": np.nan, "p_value": np.nan}
    return {name: [*values, last.get(name)] for name, values in columns.items()}


def own_tests(model: LinearModel) -> dict[int, tuple[float, int, float, float]]:
    """Return the tests that a model puts in place of Wald's, by their rows in the table."""
    return {
        row: test
        for row, item in enumerate(unsmoothed(model.design))
        if (test := model.own_test(item.columns)) and not _containing(model.design, row)
    }


def _has_interactions(design: Encoding) -> bool:
    return any(len(term.variables) > 1 for term in design.terms)


def _absent(design: Encoding, index: int, kind: str) -> Sequence[int]:
    """List the terms that are left out while one is tested."""
    return _containing(design, index) if kind == "II" else range(index + 1, len(design.terms))


def _containing(design: Encoding, index: int) -> list[int]:
    """List the other terms that hold every variable of a term."""
    own = set(design.terms[index].variables)
    return [other for other, term in enumerate(design.terms) if own < set(term.variables)]


def _wald_change(
    model: LinearModel, contrasts: Floats, n_given: int = 0, gain: float = np.nan
) -> _Change:
    """Test a term's contrasts, taking the first `n_given` of them to be zero."""
    if model.is_least_squares and np.isnan(gain):
        gain = wald_shares(model, contrasts, covariance=model.wald.inverse)[n_given:].sum()
    if tests_by_deviance(model):
        chi_squared = as_chi_squared(gain, model)
    else:
        chi_squared = wald_shares(model, contrasts, n_given=n_given)[n_given:].sum()
    wald = model.wald.for_test(contrasts[n_given:])
    return _Change(len(contrasts) - n_given, float(gain), float(chi_squared), wald)


def _as_in_least_squares(model: LinearModel, kind: str, unscaled: Floats) -> list[_Change]:
    """Test the hypotheses that least squares would, with the model's own covariance.

    So they depend on the design and not on estimated variances, as in lmerTest.
    """
    terms, root, changes = model.design.layout.terms, np.linalg.cholesky(unscaled), []
    is_tested = ~model.aliased
    is_tested[model.design.smooth_columns] = False
    for item in unsmoothed(model.design):
        others = (terms[index] for index in _absent(model.design, terms.index(item), kind))
        absent = [j for other in others for j in other.columns]
        given, own = ([j for j in x if is_tested[j]] for x in (absent, item.columns))
        if kind == "II" and not given:
            changes.append(_wald_change(model, model.contrasts[own]))
            continue
        # Each coefficient, as it would be without the absent terms and the term's later columns.
        axes, triangle = np.linalg.qr((model.contrasts[[*given, *own[::-1]]] @ root).T)
        residuals = (axes * triangle.diagonal())[:, len(given) :]
        contrasts = linalg.solve_triangular(root, residuals, trans="T", lower=True).T
        changes.append(_wald_change(model, contrasts))
    return changes


def _hypotheses(model: LinearModel, kind: str) -> Iterator[tuple[Floats, int]]:
    """Yield each term's contrasts, and how many of the first are those of other terms."""
    return _type_2(model) if kind == "II" else _type_1(model)


def _type_1(model: LinearModel) -> Iterator[tuple[Floats, int]]:
    n_equations, width = len(model.centred), model.basis.rank
    # The working coefficients from the last column to the first, over all equations.
    backwards = np.arange(n_equations * width).reshape(n_equations, width).T.ravel()[::-1]
    covariance = model.wald.inverse_information[np.ix_(backwards, backwards)]
    # Each as it would be were all later columns left out.
    truncated = np.zeros((len(backwards), model.rank))
    truncated[:, backwards] = orthogonalize(covariance).combinations.T[::-1]
    columns = model.basis.kept.repeat(n_equations)
    for item in model.design.layout.terms:
        is_own = np.isin(columns, item.columns)
        contrasts, own = truncated[is_own], backwards[::-1][is_own]
        later = backwards[::-1][columns >= item.columns.stop]
        if len(own) > len(later) and not model.wald.satterthwaite:
            # The same span, with only the later terms left out, has few entries for each level.
            shares = linalg.solve_triangular(contrasts[:, own], contrasts[:, later])
            contrasts[:] = 0.0
            contrasts[np.arange(len(own)), own], contrasts[:, later] = 1.0, shares
        yield contrasts, 0


def _type_2(model: LinearModel) -> Iterator[tuple[Floats, int]]:
    terms = model.design.layout.terms
    for index, item in enumerate(terms):
        containing = _containing(model.design, index)
        given = model.places([j for other in containing for j in terms[other].columns])
        yield model.contrasts[np.append(given, model.places(item.columns))], len(given)


def _by_sums_of_squares(model: LinearModel, kind: str) -> list[_Change]:
    """Test the terms of least squares without writing out the covariance of a large factor."""
    terms, changes = model.design.layout.terms, []

    @cache
    def without(*absent: int) -> tuple[int, float]:
        places = model.places([j for index in absent for j in terms[index].columns])
        places = places[~model.aliased[places]]
        rise = model.covariance.rise_without(places) if len(places) else 0.0
        if rise is None:
            contrasts = model.coefficients.contrasts_of(places)
            rise = float(wald_shares(model, contrasts, covariance=model.wald.inverse).sum())
        return len(places), rise

    for index in range(len(terms)):
        absent = _absent(model.design, index, kind)
        (n_before, before), (n_after, after) = without(*absent), without(index, *absent)
        gain = max(after - before, 0.0)
        changes.append(_Change(n_after - n_before, gain, as_chi_squared(gain, model)))
    return changes


def _type_3(model: LinearModel, means: Means) -> list[_Change]:
    changes = []
    for item in unsmoothed(model.design):
        shares = sum_contrasts(model.design, item, means)
        used = np.flatnonzero(shares.any(axis=0))
        shape = len(model.centred), len(used), model.rank
        by_equation = shares[:, used] @ model.contrasts[model.places(used.tolist())].reshape(shape)
        changes.append(_wald_change(model, np.vstack(list(by_equation))))
    return changes


def _by_refits(model: LinearModel, rows: Rows, kind: str, means: Means) -> list[_Change]:
    everything = tuple(range(len(rows.design.terms)))
    whole = model.rank, comparison_deviance(model)
    if kind == "III":
        pairs = [
            (whole, _refit(model, without_term(rows, index, means)))
            for index in track(everything, len(everything), "Refitting")
        ]
    else:
        larger = [_less(everything, _absent(model.design, index, kind)) for index in everything]
        smaller = [_less(kept, [index]) for index, kept in enumerate(larger)]
        wanted = sorted({*larger, *smaller} - {everything}, reverse=True)
        fits = dict(zip(wanted, _with_only(model, rows, wanted), strict=True))
        fits[everything] = whole
        pairs = [(fits[big], fits[small]) for big, small in zip(larger, smaller, strict=True)]
    changes = []
    for (rank, misfit), (fewer, worse) in pairs:
        gain = max(worse - misfit, 0.0) if rank > fewer else 0.0
        changes.append(_Change(rank - fewer, gain, as_chi_squared(gain, model)))
    return changes


def _less(terms: Sequence[int], absent: Sequence[int]) -> tuple[int, ...]:
    return tuple(index for index in terms if index not in absent)


def _with_only(
    model: LinearModel, rows: Rows, choices: Sequence[Sequence[int]]
) -> Iterator[tuple[int, float]]:
    """Yield the rank and the misfit of the same model on each choice of its terms."""
    terms = rows.design.terms
    peaks: Iterable[SubmodelFit | None] = [None] * len(choices)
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
        smaller = specs.refit(specs.spec_of(model), rows)
    assert has_coefficients(smaller)
    return smaller.rank, comparison_deviance(smaller)
