"""Fit all the well-behaved groups together, as one batch of Newton's method.

Nothing here decides a hard case. A group that may be nearly collinear, separated, fitted exactly or
refused is only left out, and the model's own function then fits it alone. The one clear case is a
column that earlier ones explain exactly, as when a group lacks a level. It is passed over.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Encoding
from betahat.design.block import times, weighted_sum
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import are_not_counts
from betahat.linalg.cholesky import invert_stack
from betahat.models.by_group.collinear import Dependencies, exact_dependencies
from betahat.models.by_group.tiles import Tile, Tiles
from betahat.results.group_stack import Stack
from betahat.results.overdispersion import (
    fixes_variance,
    gross_cap,
    gross_dispersion,
    overdispersion_note,
    pearson_terms,
)
from betahat.results.sandwich_errors import sandwich_correction, sandwich_kind, squared_scores
from betahat.solvers.cholesky_steps import StackedCholesky
from betahat.solvers.newton import Minima, Points, minimize


def can_stack(design: Encoding, family: Family, vcov: str) -> bool:
    """Whether a model has one smooth maximum, and errors that are sums over a group's rows."""
    is_smooth = family.is_convex and not (family.is_restricted or family.estimates_parameter)
    is_narrow = 0 < design.width <= tuning.STACKED_COLUMNS
    has_plain_constant = len(design.layout.unit) == design.intercept
    is_dependent = vcov == "HAC" or bool(design.roles.clusters) or design.roles.is_survey
    return is_smooth and is_narrow and has_plain_constant and not is_dependent


class _Totals(NamedTuple):
    """Sums over each group's rows; from `weight` on, weighted."""

    groups: Ints
    nobs: Floats
    n_suspect: Floats  # responses that the family may refuse
    n_not_binary: Floats
    log_weights: Floats
    weight: Floats  # without trials
    total_weight: Floats
    response: Floats
    offset: Floats
    columns: Floats

    @property
    def mean(self) -> Floats:
        return self.response / self.total_weight


def _totals(likelihood: FamilyLikelihood, whole_counts: bool, tile: Tile) -> list[Floats]:
    family, y, weights = likelihood.family, tile.y, tile.total_weight
    ones, zeros = np.ones(y.shape), np.zeros(len(y))
    suspect = ~family.responses[1](y)
    if tile.trials is not None:
        suspect |= np.rint(y * tile.trials) / tile.trials != y
    elif whole_counts and not family.estimates_dispersion and y.dtype != bool:
        suspect |= are_not_counts(y, tile.weights)
    return [
        suspect.sum(axis=1),
        ((y != 0) & (y != 1)).sum(axis=1) if family.counts_events else zeros,
        zeros if tile.weights is None else weighted_sum(np.log(tile.weights), tile.counts),
        weighted_sum(ones if tile.trials is None else 1 / tile.trials, weights),
        weighted_sum(ones, weights),
        weighted_sum(y, weights),
        zeros if tile.offset is None else weighted_sum(tile.offset, weights),
        tile.tdot(ones if weights is None else weights),
    ]


def _evaluate(
    tiles: Tiles, groups: Ints, problems: Ints, coef: Floats, curved: Bools, observed: bool = True
) -> Points:
    """Make one pass for the `problems` among `groups`. With one coefficient, fit a constant."""
    likelihood, live, width = tiles.likelihood, groups[problems], coef.shape[1]
    every, wanted = _by_group(tiles, live, coef), _by_group(tiles, live, np.ones(len(live), bool))
    needs_hessians = curved.any()

    def derivatives(tile: Tile) -> list[Floats]:
        tile, weights = tile._replace(x=tile.x[:, :width]), tile.total_weight
        loss, score, information = likelihood.terms(tile.outcomes, tile.dot(every), observed)
        found = [loss, -tile.tdot(times(score, weights))]
        if needs_hessians:
            found.append(tile.gram(times(information, weights)))
        return found

    sums = tiles.sums(derivatives, wanted)[live]
    hessians = sums[curved, 1 + width :].reshape(np.count_nonzero(curved), width, width)
    return Points(sums[:, 0], sums[:, 1 : 1 + width], hessians)


def _descend(
    tiles: Tiles, totals: _Totals, start: Floats
) -> tuple[Minima, Points, StackedCholesky]:
    """Minimise each group's loss. Also return the points at the start, and the solver."""
    groups = totals.groups
    evaluate, everyone = partial(_evaluate, tiles, groups), np.ones(len(groups), bool)
    first = evaluate(np.arange(len(groups)), start, everyone)
    squares = first.hessians.diagonal(axis1=1, axis2=2)
    solver = StackedCholesky(squares != 0, hold_aliased=True)
    solver.most_steps, solver.is_constant = tuning.STACKED_STEPS, tiles.likelihood.is_quadratic
    # Steps are measured against one row's standard deviation, which frees them from any units.
    units = 2 * first.loss if tiles.likelihood.family.estimates_dispersion else totals.weight
    scales = np.sqrt(squares / units[:, None])
    return minimize(evaluate, solver, start, scales, first=first, unit=0.0), first, solver


@np.errstate(all="ignore")  # a group that overflows is fitted alone
def fit_stacked(
    tiles: Tiles, nobs: Floats, vcov: str, *, is_ols: bool
) -> tuple[Stack | None, dict[int, str], dict[int, Dependencies]]:
    """Fit the groups that need no special care, if any.

    Also give notes of overdispersion, and the dependencies that are more than a column of zeros.
    """
    design, likelihood, width = tiles.rows.design, tiles.likelihood, tiles.rows.design.width
    family = likelihood.family
    sums = tiles.sums(partial(_totals, likelihood, vcov == "classical"), nobs > 0)
    totals = _Totals._make([np.arange(len(nobs)), nobs, *sums.T[:-width], sums[:, -width:]])
    is_usable = (nobs > np.count_nonzero(totals.columns, axis=1)) & (totals.n_suspect == 0)
    is_usable &= (family.means[0] < totals.mean) & (totals.mean < family.means[1])
    is_sampled = design.roles.weights is not None and likelihood.event is not None
    if design.roles.weights and family.counts_events:
        # They are sampling weights if a group's counts are all 0 or 1. A stack holds one kind.
        is_sampled = not totals.n_not_binary.any()
        is_usable &= (totals.n_not_binary == 0) == is_sampled
    if not is_usable.any():
        return None, {}, {}
    totals = _Totals._make(own[is_usable] for own in totals)
    centres = _centres(tiles, totals)
    tiles = tiles.centred(_by_group(tiles, totals.groups, centres))
    maxima = _maximize(tiles, totals)
    empty, df = maxima.empty, totals.nobs - (~maxima.empty).sum(axis=1)
    is_sound = maxima.converged & (df > 0) & ~empty[:, 0]
    is_sound &= _are_well_conditioned(design, maxima, centres[:, :-1])
    is_sound &= ~(empty.any(axis=1) & design.scores_all)  # which has its own rules for them
    # A sum shows values too small to square, and a constant that centring made zero.
    is_collinear = (empty & ((totals.columns != 0) | ~maxima.is_zero)).any(axis=1)
    if family.estimates_dispersion:
        is_sound &= ~_may_be_exact(likelihood, totals, maxima)
    if is_ols and not design.intercept:  # columns that add up to a constant change R² and F
        explained = _quadratic(maxima.inverse, totals.columns) / totals.total_weight
        is_sound &= explained < 1 - 1 / tolerances.STACKED_INFLATION

    kind = sandwich_kind(vcov, has_mle=not is_ols) if vcov != "classical" or is_sampled else None
    has_likelihood = family.has_likelihood and not (is_ols or is_sampled)
    pearson, log_likelihood, sandwich = _closing_pass(tiles, totals, maxima, kind, has_likelihood)
    ones = np.ones(len(centres))
    scale = totals.nobs / totals.weight if is_sampled else ones
    dispersion = pearson * scale / df if family.estimates_dispersion else ones
    variances = maxima.inverse.diagonal(axis1=1, axis2=2) * dispersion[:, None]
    if kind and sandwich is not None:
        sandwich *= sandwich_correction(vcov, kind, totals.nobs, df)[:, None, None]
        variances = sandwich.diagonal(axis1=1, axis2=2)
        # In some direction, the variance may be only rounding.
        doubt = tolerances.STACKED_SANDWICH * np.fmax(maxima.deviance, 1e-3 * maxima.null_deviance)
        excess = sandwich - (doubt / df)[:, None, None] * maxima.inverse
        is_sound &= (invert_stack(excess, ~empty)[1] | empty).all(axis=1)
    is_in_range = np.abs(np.log(variances)) < np.log(tolerances.STACKED_VARIANCE)
    is_sound &= (is_in_range | empty).all(axis=1)

    fields: dict[str, Array] = {"log_weights": totals.log_weights}
    if not is_ols:
        is_binary = (totals.n_not_binary == 0) & family.counts_events
        fields = {"pearson_dispersion": dispersion, "is_binary": is_binary}
    elif sandwich is not None and width > design.intercept:
        slopes = slice(int(design.intercept), None)
        fields["wald_f"] = _wald_f(
            maxima.coef[:, slopes], sandwich[:, slopes, slopes], ~empty[:, slopes]
        )
        is_sound &= ~np.isnan(fields["wald_f"])
    is_collinear &= is_sound
    doubted = (own[is_collinear] for own in (totals.groups, empty, totals.total_weight))
    dependencies = exact_dependencies(tiles, *doubted)
    is_sound[is_collinear] = np.isin(totals.groups[is_collinear], list(dependencies))
    maxima.coef[:, 0] += centres[:, -1]
    stack = Stack(
        groups=totals.groups,
        centres=centres,
        centred=maxima.coef,
        inverse=maxima.inverse / scale[:, None, None],
        sandwich=sandwich,
        dispersion=dispersion,
        deviance=maxima.deviance * scale,
        null_deviance=maxima.null_deviance * scale,
        log_likelihood=log_likelihood,
        weight_scale=scale,
        fields=fields,
    ).take(is_sound)
    return stack, _overdispersion_notes(tiles, stack, nobs), dependencies


def _overdispersion_notes(tiles: Tiles, stack: Stack, nobs: Floats) -> dict[int, str]:
    """Give the note that each grossly overdispersed group would have if it were fitted alone."""
    design, family, groups = tiles.rows.design, tiles.likelihood.family, stack.groups
    if not len(groups) or stack.sandwich is not None or not fixes_variance(design, family):
        return {}
    df, coef = nobs - design.width, _by_group(tiles, groups, stack.centred)
    df[groups] += stack.empty.sum(axis=1)

    def summarize(tile: Tile) -> list[Floats]:
        eta = tile.dot(coef) if tile.offset is None else tile.dot(coef) + tile.offset
        cap = gross_cap(df[tile.groups, None])
        terms = pearson_terms(family, tile.y, family.mean(eta), tile.weights, cap)
        return [weighted_sum(own, tile.counts) for own in terms]

    sums = tiles.sums(summarize, _by_group(tiles, groups, np.ones(len(groups), bool)))[groups]
    dispersions = gross_dispersion(sums.T, df[groups])
    dispersions[stack.fields["is_binary"]] = 1.0
    gross = dispersions > 1
    pairs = zip(groups[gross].tolist(), dispersions[gross].tolist(), strict=True)
    return {group: overdispersion_note(design, family, own) for group, own in pairs}


def _centres(tiles: Tiles, totals: _Totals) -> Floats:
    """Return the means that an intercept can take up: of dense columns, then of the response."""
    design = tiles.rows.design
    means = np.column_stack([totals.columns / totals.total_weight[:, None], totals.mean])
    is_centred = np.isin(np.arange(design.width + 1), design.layout.places) & design.intercept
    is_centred[0], is_centred[-1] = False, design.intercept and tiles.likelihood.is_quadratic
    return np.where(is_centred, means, 0.0)


class _Maxima(NamedTuple):
    coef: Floats
    inverse: Floats  # of the expected information
    deviance: Floats
    null_deviance: Floats
    converged: Bools
    empty: Bools  # the columns that were passed over
    is_zero: Bools  # those of them that have no sum of squares


def _maximize(tiles: Tiles, totals: _Totals) -> _Maxima:
    """Fit each group's null model, and from there the whole."""
    design, likelihood, groups = tiles.rows.design, tiles.likelihood, totals.groups
    start, converged = np.zeros(totals.columns.shape), np.ones(len(groups), bool)
    if design.intercept and not likelihood.is_quadratic:
        start[:, 0] = (
            likelihood.family.link.apply(totals.mean) - totals.offset / totals.total_weight
        )
        if design.offsets:
            null = _descend(tiles, totals, start[:, :1])[0]
            start[:, :1], converged = null.coef, null.converged
    end, first, solver = _descend(tiles, totals, start)
    if not likelihood.is_exact:
        every = np.arange(len(groups))
        expected = _evaluate(tiles, groups, every, end.coef, every >= 0, observed=False)
        solver.renew(every, expected.hessians)
    empty, is_zero = ~solver.free, first.hessians.diagonal(axis1=1, axis2=2) == 0
    converged &= end.converged & (solver.independent | empty).all(axis=1)
    deviances = np.fmax(2 * end.loss, 0), 2 * first.loss
    return _Maxima(end.coef, solver.inverses, *deviances, converged, empty, is_zero)


def _closing_pass(
    tiles: Tiles, totals: _Totals, maxima: _Maxima, kind: str | None, has_likelihood: bool
) -> tuple[Floats, Floats, Floats | None]:
    """Return Pearson's sum of squares, the log likelihood, and a sandwich of any `kind`."""
    likelihood, groups, deviance = tiles.likelihood, totals.groups, maxima.deviance
    family = likelihood.family
    sizes: Any = deviance, totals.nobs, totals.total_weight  # a family's formulas take arrays too
    fitted = np.ones(len(groups)) * family.fitted_dispersion(*sizes)
    coef, bread, dispersion = (_by_group(tiles, groups, x) for x in (*maxima[:2], fitted))
    needs_saturated = has_likelihood and not tiles.rows.design.n_classes
    needs_scores = kind or (family.estimates_dispersion and not likelihood.is_quadratic)

    def summarize(tile: Tile) -> list[Floats]:
        y, sums = tile.y, list(np.zeros((2, len(tile.y))))
        if needs_saturated:
            weights = None if tile.weights is None else tile.weights.ravel()
            by_row: Any = dispersion[tile.groups].repeat(y.shape[1])
            peaks = family.saturated(y.ravel(), weights, by_row)
            sums[0] = weighted_sum(peaks.reshape(y.shape), tile.counts)
        if needs_scores:
            _, score, information = likelihood.terms(tile.outcomes, tile.dot(coef))
            sums[1] = weighted_sum(score**2 / information, tile.total_weight)
            if kind:
                sums.append(_meat(tile, kind, bread[tile.groups], score, information))
        return sums

    sums = np.zeros((len(groups), 2))
    if needs_saturated or needs_scores:
        sums = tiles.sums(summarize, _by_group(tiles, groups, np.ones(len(groups), bool)))[groups]
    log_likelihood = sums[:, 0] - deviance / (2 * fitted) + (0.0 if has_likelihood else np.nan)
    inverse = maxima.inverse
    sandwich = inverse @ sums[:, 2:].reshape(inverse.shape) @ inverse if kind else None
    return sums[:, 1] if needs_scores else deviance, log_likelihood, sandwich


def _meat(tile: Tile, kind: str, bread: Floats, score: Floats, information: Floats) -> Floats:
    """Sum the outer products of each group's scores; NaN if a row has a leverage of one."""
    score, information = times(score, tile.weights), times(information, tile.weights)
    squares, exact = squared_scores(
        score, kind, lambda: (bread @ tile.x * tile.x).sum(axis=1) * information
    )
    squares[exact] = np.nan
    return tile.gram(times(squares, tile.counts))


def _by_group(tiles: Tiles, groups: Ints, values: Array) -> Array:
    """Give the values of some groups a row for every group, with zeros in the others."""
    spread = np.zeros((len(tiles.grouping), *values.shape[1:]), values.dtype)
    spread[groups] = values
    return spread


def _wald_f(slopes: Floats, covariances: Floats, free: Bools) -> Floats:
    precisions, independent = invert_stack(covariances, free)
    chi_squared = np.where(
        (independent == free).all(axis=1), _quadratic(precisions, slopes), np.nan
    )
    return np.asarray(chi_squared / free.sum(axis=1))


def _may_be_exact(likelihood: FamilyLikelihood, totals: _Totals, maxima: _Maxima) -> Bools:
    """Mark the groups whose deviance may be mostly rounding."""
    share = tolerances.STACKED_DEVIANCE
    size = totals.response * totals.mean / likelihood.family.variance(totals.mean)
    rounding = size * (tolerances.STACKED_SPREAD**2 if likelihood.is_quadratic else share)
    return ~(maxima.deviance > share * maxima.null_deviance + rounding)


def _quadratic(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.einsum("gi,gij,gj->g", vectors, matrices, vectors))


def _are_well_conditioned(design: Encoding, maxima: _Maxima, centres: Floats) -> Bools:
    """Mark the groups whose columns lose few digits to each other, or to their own centres."""
    hessians, independent = invert_stack(maxima.inverse, ~maxima.empty)
    variances, squares = (own.diagonal(axis1=1, axis2=2) for own in (maxima.inverse, hessians))
    least = (
        tolerances.STACKED_SINGLE_SPREAD
        if any(own.single for own in design.variables)
        else tolerances.STACKED_SPREAD
    )
    is_apart = variances * squares < tolerances.STACKED_INFLATION
    is_resolved = variances * squares[:, :1] * (least * centres) ** 2 < 1
    return np.asarray(((independent | maxima.empty) & is_apart & is_resolved).all(axis=1))
