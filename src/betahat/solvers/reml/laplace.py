"""Fit random terms and smooths under any family, by Laplace's approximation to the likelihood."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, DataError
from betahat.design import Rows
from betahat.design.subsets import without_terms
from betahat.families.families import Poisson
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import first_constant, with_response
from betahat.solvers.basis import Basis, is_small
from betahat.solvers.maximum_likelihood import best_of
from betahat.solvers.reml import search
from betahat.solvers.reml.estimate import Estimate, Surface
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_hessian import fixed_covariance, hessian
from betahat.solvers.reml.laplace_mode import WorkingModel
from betahat.solvers.reml.laplace_refusals import (
    refuse_exact_fit,
    refuse_perfect_fit,
    refuse_sampling_weights,
    refuse_separation,
    unsettled,
)
from betahat.solvers.reml.laplace_start import first_guess, working_variances
from betahat.solvers.reml.laplace_terms import saturated
from betahat.solvers.reml.system import System


def fit_laplace(rows: Rows, family: Family, restricted: bool, event: int | None = None) -> Estimate:
    """Maximise the approximate likelihood. `event` is the class that counts as a success."""
    plain = without_terms(rows)
    likelihood, tally = with_response(plain, FamilyLikelihood(family, event), whole_counts=True)
    refuse_sampling_weights(rows, likelihood, tally)
    first = replace(family, parameter=1.0) if family.estimates_parameter else family
    likelihood = replace(likelihood, family=first)
    constant = first_constant(plain, likelihood, tally)

    def refuse_degenerate(criterion: Criterion) -> None:
        refuse_exact_fit(criterion.problem, criterion.near.deviance / rows.census.nobs)
        if event is not None:
            refuse_perfect_fit(rows, criterion.near.deviance, tally)

    def refuse_unbounded(criterion: Criterion, optimum: search.Optimum) -> None:
        # Under some links, an estimate running off to infinity slows enough to seem settled.
        if (error := _largest_error(criterion, optimum)) > tolerances.SUSPECT_ERROR:
            refuse_separation(rows, likelihood, constant)
        refuse_degenerate(criterion)
        if error > tolerances.UNBOUNDED_ERROR and rows.design.smooths:
            refuse_separation(rows, likelihood, constant, curves=True)

    criterion = None
    try:
        basis, criterion, start = first_guess(rows, likelihood, constant, restricted)
        criterion, optimum = _best_search(criterion, start, rows, refuse_unbounded)
        refuse_unbounded(criterion, optimum)
        return _estimate(rows, family, basis, criterion, optimum)
    except (ConvergenceError, np.linalg.LinAlgError):
        refuse_separation(rows, likelihood, constant)
        if criterion:
            refuse_degenerate(criterion)
        if rows.design.smooths:
            refuse_separation(rows, likelihood, constant, curves=True)
        raise unsettled(likelihood) from None


def _largest_error(criterion: Criterion, optimum: search.Optimum) -> float:
    """Return the largest standard error of a coefficient, as an effect on η."""
    problem, point = criterion.problem, optimum.point
    variances = optimum.evaluation.state.system.fixed_inverse.diagonal()
    errors = np.sqrt(criterion.dispersion_at(point) * variances) * problem.scales
    return float(errors.max(initial=0) / problem.likelihood.eta_unit)


def _estimate(
    rows: Rows, family: Family, basis: Basis, criterion: Criterion, optimum: search.Optimum
) -> Estimate:
    restricted = criterion.restricted
    point, (near, system, *_) = optimum.point, optimum.evaluation.state
    problem, dispersion = criterion.problem_at(point), criterion.dispersion_at(point)
    structure, parameters = problem.structure, problem.parameters
    if restricted and (problem.largeness or not problem.likelihood.family.is_canonical):
        # As in a GLM, errors come from the expected information, and at the final estimates.
        near = WorkingModel.at(problem, near.solved(system))
        system = System.of(near.products, parameters, point)
    effects, covariance = near.effects, {}
    if restricted:
        effects = near.solved(system)  # one more of Newton's steps, which needs no pass
    else:
        curvature = hessian(criterion, optimum)
        covariance = {"unscaled": fixed_covariance(criterion, curvature) / dispersion}
    return Estimate.of(
        rows.design,
        basis,
        structure,
        system,
        effects.random,
        effects.fixed,
        dispersion=dispersion,
        criterion=optimum.evaluation.value,
        deviance=near.deviance,
        restricted=restricted,
        family=replace(family, parameter=problem.likelihood.family.parameter),
        surface=Surface(
            parameters, criterion, point, structure.to_user, family.estimates_dispersion
        ),
        **covariance,
    )


def _best_search(
    criterion: Criterion,
    start: Floats,
    rows: Rows,
    refuse_unbounded: Callable[[Criterion, search.Optimum], None],
) -> tuple[Criterion, search.Optimum]:
    """Search from the start, and from another if that fails or there may be a lower minimum."""
    parameters, other = criterion.problem.parameters, start.copy()
    try:
        best = ended, optimum = _search(criterion, start, rows)
    except ConvergenceError:
        # Effects that are shrunk further keep the Hessian definite, and the means in range.
        other[: parameters.penalties.start] /= 10
        other[parameters.penalties] += tolerances.LOG_PENALTY_STEP
        other[: parameters.size] = np.minimum(other[: parameters.size], parameters.upper)
        return _search(criterion, other, rows)

    def restart(choose: Callable[..., Floats | None]) -> tuple[Criterion, search.Optimum] | None:
        if (own := choose(ended, optimum)) is not None:
            with suppress(DataError):  # it may run off towards a perfect fit, which is no estimate
                refuse_unbounded(*(found := _search(replace(ended), own, rows)))
                return found
        return None

    restarts = (
        partial(restart, own) for own in (partial(_other_penalties, rows), _large_variances)
    )
    return best_of(best, restarts, lambda own: own[1].evaluation.value, tolerances.REML_STALL)


def _other_penalties(rows: Rows, criterion: Criterion, optimum: search.Optimum) -> Floats | None:
    """Return any better start, as the first came before the weights and dispersion were known."""
    point, near = optimum.point, optimum.evaluation.state.near
    parameters = criterion.problem.parameters
    if not parameters.roots:
        return None
    dispersion, n = criterion.dispersion_at(point), parameters.size
    other = working_variances(criterion.problem, near, dispersion, restarts_for=rows)
    here, there = (near.criterion(parameters, dispersion, own).value for own in (point[:n], other))
    return np.append(other, point[n:]) if there < here - tolerances.OTHER_MINIMUM else None


def _large_variances(criterion: Criterion, optimum: search.Optimum) -> Floats | None:
    """Return a start with large variances, if there may be a lower minimum near it.

    Where a slope differs within and between levels, one minimum has small variances and another
    large ones. Hausman's statistic shows that with no pass. Where the rows say little, the weights
    at another minimum can be so unlike these that the working model would not show it.
    """
    point, (near, tight, *_) = optimum.point, optimum.evaluation.state
    parameters = criterion.problem.parameters
    is_vague = _largest_error(criterion, optimum) > tolerances.OTHER_MINIMUM_ERROR
    if not (parameters.terms or is_vague):
        return None
    other = np.append(
        parameters.scaled_start(tolerances.LOG_PENALTY_STEP), point[parameters.size :]
    )
    loose = System.of(near.products, parameters, other)
    fixed, shrunk = near.solved(loose).fixed, near.solved(tight).fixed
    # Freeing the effects inflates all of a sound model's coefficients a little, and alike.
    along, most = loose.information @ shrunk, tolerances.OTHER_MINIMUM_INFLATION
    gap = fixed - shrunk * np.clip(along @ fixed / (along @ shrunk or 1.0), 1 - most, 1 + most)
    hausman = gap @ loose.information @ gap / criterion.dispersion_at(point)
    if not (is_vague or hausman > special.chdtri(len(gap), tolerances.OTHER_MINIMUM_P_VALUE)):
        return None
    if not criterion.restricted:
        other[criterion.fixed_coordinates] = np.linalg.solve(criterion.axes, fixed)
    return other


def _search(criterion: Criterion, start: Floats, rows: Rows) -> tuple[Criterion, search.Optimum]:
    """Minimise a criterion, or Poisson's if the negative binomial's θ runs off to infinity."""
    problem, likelihood = criterion.problem, criterion.problem.likelihood
    family = likelihood.family
    if not (family.estimates_dispersion or family.estimates_parameter):
        highest = without_terms(rows).reduce(partial(saturated, likelihood, 1.0))
        criterion.saturated = highest
    tolerance = tolerances.REML_DECREASE_WHEN_SMALL if is_small(rows) else None
    tolerance = problem.largeness * tolerances.LAPLACE_DECREASE_WHEN_LARGE or tolerance
    optimum = search.minimize(criterion, problem.parameters, start, tolerance)
    if problem.largeness:
        optimum = _finished(criterion, optimum)
    if family.estimates_parameter and optimum.point[-1] > criterion.largest_log_theta - np.log(100):
        limit = replace(
            problem, likelihood=replace(likelihood, family=Poisson(family.link, np.inf))
        )
        poisson, found = _search(replace(criterion, problem=limit), optimum.point[:-1], rows)
        is_past = optimum.point[-1] >= criterion.largest_log_theta
        if is_past or found.evaluation.value < optimum.evaluation.value + tolerances.REML_STALL:
            return poisson, found
    return criterion, optimum


def _finished(criterion: Criterion, optimum: search.Optimum) -> search.Optimum:
    """Go on from the loose end of a large fit's search, with no pass unless that goes far.

    A Newton step will do for a dispersion or θ, but not for a penalty that is vaguely known.
    """
    parameters = criterion.problem.parameters
    point, here, iterations = search.last_step(optimum)
    own, state = parameters.penalties, here.state
    with suppress(ConvergenceError):
        nearby = partial(state.nearby, criterion.dispersion_at(point))
        point[own] = search.minimize(nearby, parameters, optimum.point[own]).point
    system = System.of(state.near.products, parameters, point)
    before, after = (each.fixed_inverse.diagonal() for each in (state.system, system))
    if not np.allclose(before, after, rtol=tolerances.UNCHECKED_VARIANCE_CHANGE, atol=0):
        there = criterion(point)
        if there.value < optimum.evaluation.value - tolerances.REML_STALL:
            return _finished(criterion, search.Optimum(point, there, iterations))
    return search.Optimum(point, here._replace(state=state._replace(system=system)), iterations)
