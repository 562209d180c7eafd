"""Where the search of Laplace's criterion begins: at the variances of a working linear model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, DataError
from betahat.design import Rows
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers.basis import Basis, is_small
from betahat.solvers.reml import search
from betahat.solvers.reml.identification import require_unspanned
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_mode import Effects, Problem, WorkingModel, find_mode
from betahat.solvers.reml.laplace_refusals import refuse_exact_fit, unsettled
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.restarts import are_few, lowest
from betahat.solvers.reml.structure import Structure, penalty_roots, working_roots
from betahat.solvers.reml.system import System
from betahat.solvers.start import column_scales, nearest_constant, sample_and_span


def first_guess(
    rows: Rows, likelihood: FamilyLikelihood, constant: Floats, restricted: bool
) -> tuple[Basis, Criterion, Floats]:
    """Return working columns, the criterion in them, and a point to start from."""
    design, family, nobs = rows.design, likelihood.family, rows.census.nobs
    structure = Structure.of(rows)
    can_sample = not (structure.size or likelihood.is_restricted)
    some, span = sample_and_span(rows, sample=can_sample, roots=penalty_roots(design))
    basis, information = span.basis, likelihood.typical_information(constant) or 1.0
    mean_weight = information * span.total_weight / nobs
    gram = information * basis.of_rows(basis.of_rows(span.gram).T)
    roots = working_roots(design, basis)
    parameters = Parameters(structure.terms, structure.widths, roots, gram, mean_weight**-0.5)
    # Leverages and the Hessian write out the fixed columns, for each pair of a level's effects.
    held = rows.reserve(basis.rank * max(structure.widths, default=0) ** 2)
    problem = Problem(
        basis.view(held).cached_reduce(tuning.CACHED_BLOCK_VALUES),
        likelihood,
        structure,
        parameters,
        column_scales(design, span),
        unit=mean_weight * likelihood.eta_unit**2 if family.estimates_dispersion else 1.0,
        largeness=0.0 if structure.size else _largeness(rows.census.n_rows),
    )
    zeros = np.zeros(structure.size)
    null, effects = Effects(zeros, constant * nearest_constant(some or rows, span), zeros), None
    require_unspanned(design, lambda: WorkingModel.at(problem, null).products, parameters)
    if some:
        reduce = basis.view(some).cached_reduce(tuning.CACHED_BLOCK_VALUES)
        with suppress(ConvergenceError, DataError):
            inflation = rows.census.n_rows / some.census.n_rows
            effects = _of_sample(replace(problem, reduce=reduce), null, nobs, inflation)
    near = WorkingModel.at(problem, effects or _rough_mode(problem, parameters.start, null))
    dispersion = _rough_dispersion(problem, near, nobs)
    point, axes = working_variances(problem, near, dispersion), np.empty((basis.rank, 0))
    if not restricted:
        # Coordinates of the fixed effects that are uncorrelated, and free of all units.
        system = System.of(near.products, parameters, point)
        root = np.linalg.cholesky(system.information / (dispersion * nobs))
        axes, point = np.linalg.inv(root.T), np.append(point, near.solved(system).fixed @ root)
    if family.estimates_dispersion:
        point = np.append(point, np.log(dispersion))
    elif family.estimates_parameter:
        point = np.append(point, np.log(family.parameter))
    return basis, Criterion(problem, restricted, null, near, axes), point


def _largeness(n_rows: int) -> float:
    """Rise smoothly from a fifth of a large fit's rows, so that fewer never take far longer."""
    share = n_rows / max(tolerances.LARGE_FIT_ROWS, n_rows)
    return max((5 * share - 1) / 4, 0.0) ** 4


def _rough_mode(problem: Problem, point: Floats, start: Effects) -> Effects:
    if mode := find_mode(problem, point, start, joint=True, rough=True):
        return mode.effects
    raise unsettled(problem.likelihood)


def _of_sample(problem: Problem, null: Effects, nobs: float, inflation: float) -> Effects:
    """Fit a sample whose rows each stand for `inflation` rows, and so are that much noisier."""
    near = WorkingModel.at(problem, _rough_mode(problem, problem.parameters.start, null))
    point = working_variances(problem, near, inflation * _rough_dispersion(problem, near, nobs))
    return _rough_mode(problem, point, near.effects)


def _rough_dispersion(problem: Problem, near: WorkingModel, nobs: float) -> float:
    if not problem.likelihood.family.estimates_dispersion:
        return 1.0
    refuse_exact_fit(problem, near.deviance / nobs)
    return near.deviance / nobs


def working_variances(
    problem: Problem, near: WorkingModel, dispersion: float, *, restarts_for: Rows | None = None
) -> Floats:
    """Search the working model, which takes no pass; with `restarts_for`, from several starts.

    Unless it is all but exact, stop before a penalty is so large that its gradient has vanished.
    """
    parameters, family = problem.parameters, problem.likelihood.family
    # A rough θ or dispersion could straighten, for good, a smooth that the final one would bend.
    is_rough = family.estimates_parameter or family.estimates_dispersion
    tolerance = None if problem.largeness > 0.03 and not is_rough else tolerances.WORKING_DECREASE
    with suppress(ConvergenceError):
        objective = partial(near.criterion, parameters, dispersion)
        best = search.minimize(objective, parameters, parameters.start, tolerance)
        if restarts_for is not None:
            products, origin = near.products, parameters.start
            thorough = are_few(is_small(restarts_for), products)
            best, _ = lowest(objective, parameters, products, origin, best, tolerance, thorough)
        return best.point
    return parameters.start
