"""Fit random terms and smooths under any family, by Laplace's approximation to the likelihood."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, ConvergenceError, DataError, counted, listing
from betahat.design import Block, Rows
from betahat.design.subsets import without_terms
from betahat.families.families import Poisson
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import first_constant, tally_response, typical_mean
from betahat.solvers.basis import find_basis
from betahat.solvers.maximum_likelihood import maximize
from betahat.solvers.reml import search
from betahat.solvers.reml.estimate import Estimate, Surface
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_mode import Effects, Problem, WorkingModel, find_mode
from betahat.solvers.reml.laplace_terms import saturated
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.structure import Structure, penalty_roots, working_roots
from betahat.solvers.reml.system import System
from betahat.solvers.start import column_scales, nearest_constant


def fit_laplace(rows: Rows, family: Family, restricted: bool, event: int | None = None) -> Estimate:
    """Maximise the approximate likelihood. `event` is the class that counts as a success."""
    design, plain = rows.design, without_terms(rows)
    likelihood = FamilyLikelihood(family, event)
    tally = tally_response(plain, likelihood, whole_counts=False)
    typical = typical_mean(family, tally, design.response.expr.text)
    if family.estimates_parameter:
        family = replace(family, parameter=1.0)
    likelihood = replace(likelihood, family=family, typical_mean=typical)
    constant = first_constant(plain, likelihood, tally)

    structure, span = Structure.of(rows), find_basis(rows, roots=penalty_roots(design))
    basis, information = span.basis, likelihood.typical_information(constant) or 1.0
    mean_weight = information * span.total_weight / rows.census.nobs
    gram = information * basis.of_rows(basis.of_rows(span.gram).T)
    roots = working_roots(design, basis)
    parameters = Parameters.of(structure.terms, structure.widths, roots, gram, mean_weight)
    problem = Problem(
        basis.view(rows).cached_reduce(),
        likelihood,
        structure,
        parameters,
        column_scales(design, span),
        mean_weight * likelihood.eta_unit**2 if family.estimates_dispersion else 1.0,
    )
    zeros = np.zeros(structure.size)
    null = Effects(zeros, constant * nearest_constant(rows, span), zeros)
    rough = find_mode(problem, parameters.start, null, joint=True, rough=True)
    if rough is None:
        raise _why_no_mode(rows, likelihood, constant)

    criterion, start = _first_guess(problem, rough.effects, restricted, rows.census.nobs)
    if not (family.estimates_dispersion or family.estimates_parameter):
        criterion.saturated = plain.reduce(partial(saturated, likelihood, 1.0))
    optimum = search.minimize(criterion, parameters, start)
    if family.estimates_parameter:
        criterion, optimum = _or_poisson(criterion, optimum, plain)

    point, near = optimum.point, optimum.evaluation.state
    problem, dispersion = criterion.problem_at(point), criterion.dispersion_at(point)
    if event is not None and near.deviance < tolerances.SEPARATED_DEVIANCE * rows.census.nobs:
        raise _all_separated(rows)
    hessian, covariance = optimum.evaluation.curvature, {}
    if not restricted:
        hessian = search.hessian(criterion, optimum)
        covariance = {"unscaled": criterion.fixed_covariance(hessian) / dispersion}
    elif not problem.likelihood.family.is_canonical:
        near = WorkingModel.at(problem, near.effects)  # as in a GLM, the expected information
    return Estimate.of(
        design,
        basis,
        structure,
        System.of(near.products, parameters, point),
        near.effects.random,
        near.effects.fixed,
        dispersion=dispersion,
        criterion=optimum.evaluation.value,
        deviance=near.deviance,
        restricted=restricted,
        iterations=optimum.iterations,
        family=replace(family, parameter=problem.likelihood.family.parameter),
        hessian=hessian,
        surface=Surface(
            parameters, criterion, point, structure.to_user, family.estimates_dispersion
        ),
        **covariance,
    )


def _first_guess(
    problem: Problem, effects: Effects, restricted: bool, nobs: float
) -> tuple[Criterion, Floats]:
    """Return the criterion and a start for its search: the variances of the working model."""
    family, parameters = problem.likelihood.family, problem.parameters
    near, point, dispersion = WorkingModel.at(problem, effects), parameters.start, 1.0
    if family.estimates_dispersion:
        dispersion = near.deviance / nobs
        if dispersion < tolerances.EXACT_FIT_DISPERSION * problem.unit:
            raise DataError(
                "The terms fit the response exactly, so no dispersion is left to estimate."
            )
    with suppress(ConvergenceError):
        objective = partial(near.criterion, parameters, dispersion)
        point = search.minimize(objective, parameters, point, tolerances.WORKING_DECREASE).point
    axes = np.empty((parameters.n_fixed, 0))
    if not restricted:
        # Coordinates of the fixed effects that are uncorrelated, and free of all units.
        system = System.of(near.products, parameters, point)
        root = np.linalg.cholesky(system.information / (dispersion * nobs))
        axes, point = np.linalg.inv(root.T), np.append(point, near.solved(system).fixed @ root)
    if family.estimates_dispersion or family.estimates_parameter:
        point = np.append(point, np.log(dispersion))  # which for θ is the family's own
    return Criterion(problem, restricted, near, axes), point


def _or_poisson(
    criterion: Criterion, optimum: search.Optimum, plain: Rows
) -> tuple[Criterion, search.Optimum]:
    """Go on to an infinite θ if the negative binomial's search was heading there."""
    likelihood = criterion.problem.likelihood
    if optimum.point[-1] < criterion.largest_log_theta - np.log(10):
        return criterion, optimum
    likelihood = replace(likelihood, family=Poisson(likelihood.family.link, np.inf))
    poisson = replace(
        criterion,
        problem=replace(criterion.problem, likelihood=likelihood),
        saturated=plain.reduce(partial(saturated, likelihood, 1.0)),
    )
    found = search.minimize(poisson, poisson.problem.parameters, optimum.point[:-1])
    is_better = found.evaluation.value < optimum.evaluation.value + tolerances.REML_STALL
    return (poisson, found) if is_better else (criterion, optimum)


def _why_no_mode(rows: Rows, likelihood: FamilyLikelihood, constant: Floats) -> BetahatError:
    """Name the terms that separate the outcomes, if that is why the estimates did not settle.

    Only directions that go unpenalised can run off, so a GLM on those alone tells.
    """
    design, free = rows.design, rows
    for smooth, root in zip(design.smooths, penalty_roots(design), strict=True):
        lines = np.eye(design.width) - np.linalg.pinv(root) @ root
        view = partial(
            _with_combinations, np.array(smooth.columns), lines[smooth.columns].round(12)
        )
        free = free.map_blocks(view, len(smooth.columns))
    with suppress(ConvergenceError):
        found = maximize(free, likelihood, constant)
        if found.separation:
            sizes = np.abs(found.basis.to_design(found.separation.limit.direction[0]))
            sizes *= found.start.sizes
            moving = sizes > tolerances.SEPARATING_SHARE * sizes.max()
            names = [own.name for own in design.layout.terms if moving[own.columns].any()]
            return DataError(
                f"Separation: {listing(names)} can predict "
                f"{counted(found.separation.n_rows, 'row')} perfectly, so some coefficients have "
                "no finite estimate. Merge levels, drop the term, or make the factor a random term."
            )
    return ConvergenceError(
        "The fit did not converge. The link may take some means to the end of their range, or a "
        "column may have extreme values. Try the family's default link, and check for outliers."
    )


def _with_combinations(places: Ints, combinations: Floats, block: Block) -> Block:
    return block.with_replaced(places, block.dot(combinations))


def _all_separated(rows: Rows) -> DataError:
    design = rows.design
    names = [*(own.name for own in design.smooths), *(own.grouping.name for own in design.random)]
    return DataError(
        f"Separation: with {listing(list(dict.fromkeys(names)))}, every outcome is predicted "
        "perfectly, so variances and curves grow without limit. Drop a term or, if the outcome "
        "never varies within a group, fit one row for each group."
    )
