"""Fit all the well-behaved groups together, as one batch of Newton's method.

Nothing here decides a hard case. A group that may be collinear, separated, fitted exactly or
refused is only left out, and the model's own function then fits it alone.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Encoding
from betahat.design.block import times, weighted_sum
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import are_not_counts
from betahat.linalg.cholesky import invert_stack
from betahat.models.by_group.tiles import Tile, Tiles
from betahat.results.grouped import Stack
from betahat.results.sandwich_errors import sandwich_correction, sandwich_kind, squared_scores
from betahat.solvers.cholesky_steps import StackedCholesky
from betahat.solvers.newton import Minima, Points, minimize


def can_stack(design: Encoding, family: Family, vcov: str) -> bool:
    """Whether a model has one smooth maximum, and errors that are sums over a group's rows."""
    is_smooth = family.is_convex and not (family.is_restricted or family.estimates_parameter)
    is_narrow = 0 < design.width <= tuning.STACKED_COLUMNS
    has_plain_constant = len(design.layout.unit) == design.intercept
    is_dependent = vcov == "HAC" or bool(design.roles.clusters)
    return is_smooth and is_narrow and has_plain_constant and not is_dependent


class _Totals(NamedTuple):
    """Sums over each group's rows; from `response` on, weighted."""

    n_suspect: Floats  # responses that the family may refuse
    n_not_binary: Floats
    log_weights: Floats
    weight: Floats  # without trials
    total_weight: Floats
    response: Floats
    offset: Floats
    columns: Floats


def _totals(likelihood: FamilyLikelihood, whole_counts: bool, tile: Tile) -> list[Floats]:
    family, y, mass = likelihood.family, tile.y, tile.total_weight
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
        weighted_sum(ones if tile.trials is None else 1 / tile.trials, mass),
        weighted_sum(ones, mass),
        weighted_sum(y, mass),
        zeros if tile.offset is None else weighted_sum(tile.offset, mass),
        tile.tdot(ones if mass is None else mass),
    ]


def _evaluate(
    tiles: Tiles, groups: Ints, problems: Ints, coef: Floats, curved: Bools, observed: bool = True
) -> Points:
    """Make one pass for the `problems` among `groups`. With one coefficient, fit a constant."""
    likelihood, live, width = tiles.likelihood, groups[problems], coef.shape[1]
    every, wanted = np.zeros((len(tiles.grouping), width)), np.zeros(len(tiles.grouping), bool)
    every[live], wanted[live], needs_hessians = coef, True, curved.any()

    def derivatives(tile: Tile) -> list[Floats]:
        tile, mass = tile._replace(x=tile.x[:, :width]), tile.total_weight
        loss, score, information = likelihood.terms(tile.outcomes, tile.dot(every), observed)
        found = [loss, -tile.tdot(score if mass is None else score * mass)]
        if needs_hessians:
            weights = information if mass is None else information * mass
            found.append(likelihood.stacked_hessians(tile.x, weights[:, None], None))
        return found

    sums = tiles.sums(derivatives, wanted)[live]
    hessians = sums[curved, 1 + width :].reshape(np.count_nonzero(curved), width, width)
    return Points(sums[:, 0], sums[:, 1 : 1 + width], hessians)


def _descend(
    tiles: Tiles, groups: Ints, start: Floats, weight: Floats
) -> tuple[Minima, Points, StackedCholesky]:
    """Minimise each group's loss. Also return the points at the start, and the solver."""
    evaluate, everyone = partial(_evaluate, tiles, groups), np.ones(len(groups), bool)
    first = evaluate(np.arange(len(groups)), start, everyone)
    solver = StackedCholesky(np.ones(start.shape, bool))
    solver.most_steps, solver.is_constant = tuning.STACKED_STEPS, tiles.likelihood.is_quadratic
    # Steps are measured against one row's standard deviation, which frees them from any units.
    units = 2 * first.loss if tiles.likelihood.family.estimates_dispersion else weight
    scales = np.sqrt(first.hessians.diagonal(axis1=1, axis2=2) / units[:, None])
    return minimize(evaluate, solver, start, scales, first=first, unit=0.0), first, solver


def _closing_sums(
    likelihood: FamilyLikelihood,
    kind: str | None,
    coef: Floats,
    bread: Floats,
    dispersion: Floats | None,
    tile: Tile,
) -> list[Floats]:
    """Sum Pearson's squares, the saturated log likelihood, full leverages and a sandwich's meat."""
    family, y = likelihood.family, tile.y
    pearson, saturated, n_exact = np.zeros((3, len(y)))
    if dispersion is not None:
        weights = None if tile.weights is None else tile.weights.ravel()
        each: Array = dispersion[tile.groups].repeat(y.shape[1])
        peaks = family.saturated(y.ravel(), weights, each)  # type: ignore[arg-type]
        saturated = weighted_sum(peaks.reshape(y.shape), tile.counts)
    if not (kind or family.estimates_dispersion):
        return [pearson, saturated, n_exact]
    _, score, information = likelihood.terms(tile.outcomes, tile.dot(coef))
    pearson = weighted_sum(score**2 / information, tile.total_weight)
    if not kind:
        return [pearson, saturated, n_exact]
    if tile.weights is not None:
        score, information = score * tile.weights, information * tile.weights
    squares, exact = squared_scores(
        score, kind, lambda: (bread[tile.groups] @ tile.x * tile.x).sum(axis=1) * information
    )
    meat = likelihood.stacked_hessians(
        tile.x, np.asarray(times(squares, tile.counts))[:, None], None
    )
    return [pearson, saturated, exact.sum(axis=1), meat]


@np.errstate(all="ignore")  # a group that overflows is fitted alone
def fit_stacked(tiles: Tiles, nobs: Floats, vcov: str, *, is_ols: bool) -> Stack | None:
    """Fit the groups that need no special care, if there are any."""
    design, likelihood, n_groups = tiles.rows.design, tiles.likelihood, len(nobs)
    family, width, is_squares = likelihood.family, design.width, likelihood.is_quadratic
    sums = tiles.sums(partial(_totals, likelihood, vcov == "classical"), nobs > 0)
    totals = _Totals(*sums.T[:-width], sums[:, -width:])  # type: ignore[call-arg]
    mean, is_binary = totals.response / totals.total_weight, totals.n_not_binary == 0
    is_usable = (nobs > width) & (totals.n_suspect == 0)
    is_usable &= (family.means[0] < mean) & (mean < family.means[1])
    is_sampled = design.roles.weights is not None and likelihood.event is not None
    if design.roles.weights and family.counts_events:  # where each group's responses decide that
        is_sampled = bool(is_binary.all())
        is_usable &= is_binary == is_sampled
    if not len(groups := np.flatnonzero(is_usable)):
        return None

    centres, start = np.zeros((n_groups, width + 1)), np.zeros((len(groups), width))
    if design.intercept:
        stored = design.layout.places[(design.layout.places > 0) & (design.layout.places < width)]
        centres[groups[:, None], stored] = (totals.columns.T / totals.total_weight).T[groups][
            :, stored
        ]
        if is_squares:
            centres[groups, -1] = mean[groups]
        else:
            start[:, 0] = (family.link.apply(mean) - totals.offset / totals.total_weight)[groups]
        tiles = tiles.centred(centres)
    totals, nobs = _Totals._make(own[groups] for own in totals), nobs[groups]
    is_sound = np.ones(len(groups), bool)
    if design.intercept and design.offsets and not is_squares:
        null = _descend(tiles, groups, start[:, :1], totals.weight)[0]
        start[:, :1], is_sound = null.coef, null.converged
    end, first, solver = _descend(tiles, groups, start, totals.weight)
    inverse, problems = solver.inverses, np.arange(len(groups))
    if not likelihood.is_exact:  # standard errors rest on the expected information
        solver.renew(
            problems, _evaluate(tiles, groups, problems, end.coef, problems >= 0, False)[2]
        )
    deviance, null_deviance = np.maximum(2 * end.loss, 0.0), 2 * first.loss
    is_sound &= end.converged & solver.independent.all(axis=1)
    is_sound &= _are_well_conditioned(design, inverse, centres[groups, :-1])
    if family.estimates_dispersion:
        size = totals.response * mean[groups] / family.variance(mean[groups])
        rounding = size * (
            tolerances.STACKED_SPREAD**2 if is_squares else tolerances.STACKED_DEVIANCE
        )
        is_sound &= deviance > tolerances.STACKED_DEVIANCE * null_deviance + rounding
    if is_ols and not design.intercept:  # columns that add up to a constant change R² and F
        explained = _quadratic(inverse, totals.columns)
        is_sound &= explained < totals.total_weight * (1 - 1 / tolerances.STACKED_INFLATION)

    def by_group(values: Array) -> Array:
        spread = np.zeros((n_groups, *values.shape[1:]), values.dtype)
        spread[groups] = values
        return spread

    kind = sandwich_kind(vcov, has_mle=not is_ols) if vcov != "classical" or is_sampled else None
    has_likelihood = family.has_likelihood and not (is_ols or is_sampled)
    fitted = np.broadcast_to(
        family.fitted_dispersion(deviance, nobs, totals.total_weight),  # type: ignore[arg-type]
        len(groups),
    )
    at = by_group(fitted) if has_likelihood and not design.n_classes else None
    sums = np.column_stack([deviance, np.zeros((len(groups), 2))])
    if kind or at is not None or (family.estimates_dispersion and not is_squares):
        closing = partial(
            _closing_sums, likelihood, kind, by_group(end.coef), by_group(inverse), at
        )
        sums = tiles.sums(closing, is_usable)[groups]
    pearson, saturated, n_exact = sums.T[:3]
    df, sandwich = nobs - width, None
    if kind:
        meat = sums[:, 3:].reshape(inverse.shape)
        sandwich = (
            inverse @ meat @ inverse * sandwich_correction(vcov, kind, nobs, df)[:, None, None]
        )
    scale = nobs / totals.weight if is_sampled else np.ones(len(groups))
    dispersion = pearson * scale / df if family.estimates_dispersion else np.ones(len(groups))
    covariance = inverse * dispersion[:, None, None] if sandwich is None else sandwich
    variances = covariance.diagonal(axis1=1, axis2=2)
    is_sound &= (n_exact == 0) & (
        np.abs(np.log(variances)) < np.log(tolerances.STACKED_VARIANCE)
    ).all(axis=1)

    fields: dict[str, Array] = {"log_weights": totals.log_weights}
    if not is_ols:
        fields = {
            "pearson_dispersion": dispersion,
            "is_binary": is_binary[groups] & family.counts_events,
        }
    elif sandwich is not None and width > design.intercept:
        slopes = slice(int(design.intercept), None)
        own = sandwich[:, slopes, slopes]
        precision, independent = invert_stack(own, np.ones(own.shape[:2], bool))
        fields["wald_f"] = _quadratic(precision, end.coef[:, slopes]) / own.shape[1]
        is_sound &= independent.all(axis=1)
    centred = end.coef.copy()
    centred[:, 0] += centres[groups, -1]
    log_likelihood = saturated - deviance / (2 * fitted)
    return Stack(
        groups=groups,
        centres=centres[groups],
        centred=centred,
        inverse=inverse / scale[:, None, None],
        sandwich=sandwich,
        dispersion=dispersion,
        deviance=deviance * scale,
        null_deviance=null_deviance * scale,
        log_likelihood=log_likelihood if has_likelihood else np.full(len(groups), np.nan),
        weight_scale=scale,
        fields=fields,
    ).take(is_sound)


def _quadratic(matrices: Floats, vectors: Floats) -> Floats:
    return np.asarray(np.einsum("gi,gij,gj->g", vectors, matrices, vectors))


def _are_well_conditioned(design: Encoding, inverse: Floats, centres: Floats) -> Bools:
    """Mark the groups whose columns lose few digits to each other, or to their own centres."""
    hessians, independent = invert_stack(inverse, np.ones(centres.shape, bool))
    variances, squares = (own.diagonal(axis1=1, axis2=2) for own in (inverse, hessians))
    least = (
        tolerances.STACKED_SINGLE_SPREAD
        if any(own.single for own in design.variables)
        else tolerances.STACKED_SPREAD
    )
    is_apart = variances * squares < tolerances.STACKED_INFLATION
    is_resolved = variances * squares[:, :1] * (least * centres) ** 2 < 1
    return np.asarray((independent & is_apart & is_resolved).all(axis=1))
