"""Fit random terms and smooths under any family, by Laplace's approximation to the likelihood."""

from dataclasses import replace
from functools import partial

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError
from betahat.design import Rows
from betahat.design.subsets import without_terms
from betahat.families.families import Poisson
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import first_constant, tally_response, typical_mean
from betahat.solvers.basis import is_small
from betahat.solvers.reml import search
from betahat.solvers.reml.estimate import Estimate, Surface
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_hessian import fixed_covariance, hessian
from betahat.solvers.reml.laplace_mode import WorkingModel
from betahat.solvers.reml.laplace_separation import refuse_perfect_fit, refuse_separation
from betahat.solvers.reml.laplace_start import first_guess
from betahat.solvers.reml.laplace_terms import saturated
from betahat.solvers.reml.system import System


def fit_laplace(rows: Rows, family: Family, restricted: bool, event: int | None = None) -> Estimate:
    """Maximise the approximate likelihood. `event` is the class that counts as a success."""
    plain, likelihood = without_terms(rows), FamilyLikelihood(family, event)
    tally = tally_response(plain, likelihood, whole_counts=False)
    typical = typical_mean(family, tally, rows.design.response.expr.text)
    first = replace(family, parameter=1.0) if family.estimates_parameter else family
    likelihood = replace(likelihood, family=first, typical_mean=typical)
    constant = first_constant(plain, likelihood, tally)
    try:
        basis, criterion, start = first_guess(rows, likelihood, constant, restricted)
        criterion, optimum = _search(criterion, start, rows)
    except ConvergenceError:
        refuse_separation(rows, likelihood, constant)
        if tally.n_on_boundary:
            raise ConvergenceError(
                f"The {family.link.name} link takes some means to the end of their range, where "
                f"Laplace's approximation fails. Use the {family.links[0]} link."
            ) from None
        raise

    point, (near, _) = optimum.point, optimum.evaluation.state
    problem, dispersion = criterion.problem_at(point), criterion.dispersion_at(point)
    structure, parameters = problem.structure, problem.parameters
    if restricted and not problem.likelihood.family.is_canonical:
        near = WorkingModel.at(problem, near.effects)  # as in a GLM, the expected information
    system = System.of(near.products, parameters, point)
    # Under some links, an estimate that is running off to infinity slows enough to seem settled.
    spreads = np.sqrt(dispersion * system.fixed_inverse.diagonal()) * problem.scales
    if spreads.max(initial=0) > tolerances.SUSPECT_ERROR * likelihood.eta_unit:
        refuse_separation(rows, likelihood, constant)
    if event is not None:
        refuse_perfect_fit(rows, near.deviance, tally)

    effects, curvature, covariance = near.effects, optimum.evaluation.curvature, {}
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
        iterations=optimum.iterations,
        family=replace(family, parameter=problem.likelihood.family.parameter),
        hessian=curvature,
        surface=Surface(
            parameters, criterion, point, structure.to_user, family.estimates_dispersion
        ),
        **covariance,
    )


def _search(criterion: Criterion, start: Floats, rows: Rows) -> tuple[Criterion, search.Optimum]:
    """Minimise a criterion, or Poisson's if the negative binomial's θ runs off to infinity."""
    problem, likelihood = criterion.problem, criterion.problem.likelihood
    family = likelihood.family
    if not (family.estimates_dispersion or family.estimates_parameter):
        highest = without_terms(rows).reduce(partial(saturated, likelihood, 1.0))
        criterion = replace(criterion, saturated=highest)
    tolerance = (
        tolerances.LAPLACE_DECREASE_WHEN_SMALL if is_small(rows) else tolerances.LAPLACE_DECREASE
    )
    tolerance = tolerances.LAPLACE_DECREASE_WHEN_LARGE if problem.is_large else tolerance
    optimum = search.minimize(criterion, problem.parameters, start, tolerance)
    if family.estimates_parameter and optimum.point[-1] > criterion.largest_log_theta - np.log(100):
        limit = replace(
            problem, likelihood=replace(likelihood, family=Poisson(family.link, np.inf))
        )
        poisson, found = _search(replace(criterion, problem=limit), optimum.point[:-1], rows)
        is_past = optimum.point[-1] >= criterion.largest_log_theta
        if is_past or found.evaluation.value < optimum.evaluation.value + tolerances.REML_STALL:
            return poisson, found
    return criterion, optimum
