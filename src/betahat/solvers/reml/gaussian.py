"""Gaussian fits by REML or maximum likelihood. After one pass, the search never sees a row."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, DataError
from betahat.design import Block, Encoding, Rows
from betahat.design.block import total
from betahat.solvers.basis import Basis, find_basis, is_small, joint_products
from betahat.solvers.reml import restarts, search
from betahat.solvers.reml.estimate import Estimate, Surface
from betahat.solvers.reml.identification import require_unspanned
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.products import Products, ProductSums
from betahat.solvers.reml.search import Evaluation, Optimum
from betahat.solvers.reml.structure import Structure, penalty_roots, working_roots
from betahat.solvers.reml.system import System


class _CancellationError(Exception):
    """The random effects explain so much of the response that the rest has lost its digits."""


class _Solution(NamedTuple):
    system: System
    effects: Floats
    fixed: Floats
    dispersion: float
    squares: float  # of the residuals, with the penalties
    deviance: float  # without them


@dataclass(frozen=True, eq=False)
class _Problem:
    """All that the likelihood depends on."""

    design: Encoding
    basis: Basis
    products: Products
    parameters: Parameters
    random_response: Floats  # Z'Wy
    fixed_response: Floats  # X'Wy, then y'Wy
    shift: Floats  # the unpenalised coefficients whose fit has been taken from y
    nobs: float
    log_weights: float
    is_small: bool
    least_squares: float  # of the residuals, under which they cannot be told from rounding
    response_means: Floats | None = None  # as in `Products`; y is then what they leave

    def centred(self, means: Floats, joint: Products) -> "_Problem":
        """Return the same problem, given [X y]'s level means and the products that they leave."""
        within, random, fixed = joint.split_response()
        random[: means[-1].size] = 0.0  # which is rounding, that large effects would magnify
        least = tolerances.REML_LEAST_WITHIN * self.fixed_response[-1]
        return replace(
            self,
            products=replace(self.products, means=means[:-1], within=within),
            random_response=random,
            fixed_response=fixed,
            response_means=means[-1],
            least_squares=max(least, tolerances.REML_LEAST_SQUARES * fixed[-1]),
        )

    def df(self, restricted: bool) -> float:
        return self.nobs - restricted * self.parameters.unpenalized

    def evaluate(
        self, restricted: bool, point: Floats, known: System | None = None, *, rough: bool = False
    ) -> Evaluation:
        """Return -2 log likelihood, at the best dispersion unless its log ends the point.

        `known` is for `System.of`. A `rough` value is only to be compared, so may lose some digits.
        """
        parameters, df, response = self.parameters, self.df(restricted), self.fixed_response
        means = self.response_means
        try:
            system = System.of(self.products, parameters, point, known)
        except np.linalg.LinAlgError:
            return search.IMPOSSIBLE
        effects, fixed, dual = system.solve(self.random_response, response[:-1], means)
        squares = response[-1] - fixed @ response[:-1] - effects @ self.random_response
        if means is not None:
            squares += means.ravel() @ dual[: means.size]
        elif parameters.terms and not (rough or squares * tolerances.AMPLIFICATION > response[-1]):
            raise _CancellationError
        if not squares > self.least_squares:
            raise _exact_fit()
        is_profiled = len(point) == parameters.size
        dispersion = squares / df if is_profiled else np.exp(point[-1])
        value = system.log_determinant(restricted) - self.log_weights
        value += squares / dispersion + df * np.log(2 * np.pi * dispersion)
        derivatives = system.derivatives(restricted, dual, fixed, dispersion)
        gradient, curvature = parameters.chain(point, derivatives)
        with_dispersion = parameters.fall_in_squares(point, dual, fixed) / dispersion
        if is_profiled:
            curvature -= np.outer(with_dispersion, with_dispersion) / df
        else:
            gradient, curvature = (
                np.append(gradient, df - squares / dispersion),
                np.pad(curvature, (0, 1)),
            )
            curvature[-1] = curvature[:, -1] = np.append(with_dispersion, squares / dispersion)
        penalty = parameters.penalty_products(point, fixed, fixed).sum()
        deviance = max(squares - dual @ effects - penalty, 0.0)
        system = replace(system)  # without its inverses, which crossed factors make large
        solution = _Solution(system, effects, fixed, float(dispersion), squares, float(deviance))
        is_hessian = restricted and not parameters.terms
        return Evaluation(float(value), gradient, curvature, derivatives, solution, is_hessian)

    def fit(self, restricted: bool) -> Estimate:
        parameters, structure = self.parameters, self.products.structure
        objective = partial(self.evaluate, restricted)
        tolerance = tolerances.REML_DECREASE_WHEN_SMALL if self.is_small else None
        optimum = search.minimize(objective, parameters, parameters.start, tolerance)
        optimum, is_only = self._lowest(objective, parameters.start, optimum, tolerance)
        solution: _Solution = optimum.evaluation.state
        satterthwaite = None
        if parameters.terms:
            satterthwaite = self._satterthwaite(restricted, optimum)
        centre = np.zeros(self.design.width)
        centre[: len(self.design.layout.unit)] = self.design.response_centre
        point = np.append(optimum.point, np.log(solution.dispersion))
        return Estimate.of(
            self.design,
            self.basis,
            structure,
            solution.system,
            solution.effects,
            solution.fixed + self.shift + self.basis.to_working(centre),
            dispersion=solution.dispersion,
            criterion=optimum.evaluation.value,
            deviance=solution.deviance,
            restricted=restricted,
            satterthwaite=satterthwaite,
            surface=Surface(parameters, objective, point, structure.to_user, has_dispersion=True),
            ml_criterion=None
            if parameters.roots
            else partial(self._ml_criterion, solution.system, is_only),
        )

    def _lowest(
        self, objective: search.Objective, origin: Floats, best: Optimum, tolerance: float | None
    ) -> tuple[Optimum, bool]:
        parameters, products = self.parameters, self.products
        thorough = restarts.are_few(self.is_small, products)
        return restarts.lowest(objective, parameters, products, origin, best, tolerance, thorough)

    def _ml_criterion(self, start: System, is_only: bool) -> float:
        """Return the minimum under ML. On large data, REML's point is all but there already.

        The criteria are then so alike that if REML's minimum `is_only`, ML has no other either.
        """
        tolerance = None if self.is_small else tolerances.ML_COMPARISON_DECREASE
        objective = partial(self.evaluate, False, known=start, rough=True)
        try:
            optimum = search.minimize(objective, self.parameters, start.point, tolerance)
        except (ConvergenceError, DataError):  # with few rows to spare, ML can have no maximum
            return np.nan
        is_alike = not restarts.are_few(self.is_small, self.products) or restarts.is_near(
            self.parameters, self.products, optimum.point, start.point, tolerances.ML_NEAR_REML
        )
        if not (is_only and is_alike):
            optimum, _ = self._lowest(objective, start.point, optimum, tolerance)
        return search.last_step(optimum).evaluation.value

    def _satterthwaite(self, restricted: bool, optimum: Optimum) -> tuple[Floats, Floats]:
        """Return the derivatives of the covariance in the parameters, and the covariance of those.

        The last parameter is the log of the dispersion over its best value given the others. Its
        estimate is uncorrelated with theirs, so the profiled criterion is enough. Any penalties of
        smooths are taken as known.
        """
        n, p = self.parameters.penalties.start, self.parameters.n_fixed
        point, here, _ = optimum

        def objective(variances: Floats) -> Evaluation:
            return self.evaluate(restricted, np.append(variances, point[n:]), here.state.system)

        def read(found: Evaluation) -> Floats:
            covariance = found.state.dispersion * found.state.system.fixed_inverse
            return np.append(found.gradient[:n], covariance)

        at = Optimum(point[:n], here._replace(curvature=here.curvature[:n, :n]), 0)
        squares = optimum.evaluation.state.squares
        is_exact = squares * tolerances.FORWARD_AMPLIFICATION > self.fixed_response[-1]
        slopes = search.differences(objective, at, read, central=self.is_small or not is_exact)
        hessian = (slopes[:, :n] + slopes[:, :n].T) / 2
        covariance = np.pad(search.covariance(hessian), (0, 1))
        covariance[n, n] = 2 / self.df(restricted)
        gradients = np.vstack([slopes[:, n:], read(here)[n:]])
        return gradients.reshape(n + 1, p, p), covariance


def fit_gaussian(rows: Rows, restricted: bool = True) -> Estimate:
    """Fit normal errors beside the design's random terms and smooths."""
    design, structure, nobs = rows.design, Structure.of(rows), rows.census.nobs

    def summarize(
        basis: Basis, shift: Floats | None = None, means: Floats | None = None
    ) -> tuple[ProductSums, float]:
        return rows.reduce(partial(_summarize, structure, basis, shift, means))

    sums, log_weights = summarize(Basis.plain(design.width))
    known = rows.with_summary(joint_products, sums.gram)
    span = find_basis(known, response=True, roots=penalty_roots(design))
    basis = span.basis
    if not basis.is_plain:
        del sums
        sums, _ = summarize(basis)
    gram, roots = sums.gram.matrix(), working_roots(design, basis)
    unit = (span.total_weight / nobs) ** -0.5
    parameters = Parameters(structure.terms, structure.widths, roots, gram[:-1, :-1], unit)
    if nobs <= parameters.unpenalized or span.orthogonal.aliased[-1]:
        raise _exact_fit()
    # Where the free columns explain nearly all of y, its products have lost the residuals' digits.
    free = parameters.rotation[:, basis.rank - parameters.unpenalized :]
    shift = free @ np.linalg.solve(free.T @ gram[:-1, :-1] @ free, free.T @ gram[:-1, -1])
    if gram[-1, -1] > tolerances.AMPLIFICATION * (gram[-1, -1] - shift @ gram[:-1, -1]):
        del sums
        sums, _ = summarize(basis, shift)
    else:
        shift = np.zeros(basis.rank)
    joint = sums.total(structure)
    del sums
    products, random, fixed = joint.split_response()
    require_unspanned(design, lambda: products, parameters)
    least = tolerances.REML_LEAST_SQUARES * fixed[-1]
    known_sizes = nobs, log_weights, is_small(rows), least
    problem = _Problem(design, basis, products, parameters, random, fixed, shift, *known_sizes)
    with suppress(_CancellationError):
        return problem.fit(restricted)
    means, slopes = _fit_within_levels(joint, free)
    within = summarize(basis, shift + slopes, means)[0].total(structure)
    return replace(problem, shift=shift + slopes).centred(means, within).fit(restricted)


def _fit_within_levels(joint: Products, free: Floats) -> tuple[Floats, Floats]:
    """Return the level means of X and of y less its fit within levels, and that fit's slopes."""
    means = joint.level_means()
    within = joint.gram - np.tensordot(joint.fixed[0], means, ((1, 2), (1, 2)))
    free = free / np.sqrt((joint.gram[:-1, :-1] @ free * free).sum(axis=0))
    inverse = linalg.pinvh(free.T @ within[:-1, :-1] @ free, atol=1 / tolerances.AMPLIFICATION)
    slopes = free @ inverse @ free.T @ within[:-1, -1]
    means[-1] -= np.tensordot(slopes, means[:-1], 1)
    return means, slopes


@np.errstate(over="ignore", invalid="ignore")  # an overflow is refused once the pass is done
def _summarize(
    structure: Structure, basis: Basis, shift: Floats | None, means: Floats | None, block: Block
) -> tuple[ProductSums, float]:
    """Return the products with the response as the last column, and the sum of log weights."""
    if basis.is_plain and shift is None:
        joint = block.with_response()
    else:
        working = basis.apply(block)
        response = block.centred_response - (0 if shift is None else working.dot(shift))
        joint = working.with_columns(response[None])
    z = structure.columns(block)
    if means is not None:
        fitted = np.einsum("pin,in->pn", means.take(z[0].codes, axis=2), z[0].times(block.ones))
        joint = block.constant().select(np.arange(0)).with_columns(joint.to_dense() - fitted)
    log_weights = 0.0 if block.weights is None else total(np.log(block.weights), block.counts)
    return ProductSums.of(structure, z, joint, block.total_weight), log_weights


def _exact_fit() -> DataError:
    return DataError(
        "The terms fit the response exactly, or too nearly so to leave the errors' variance any "
        "digits. Check that it varies within the groups, and that no predictor is computed from "
        "it. If groups truly differ so much more than rows, absorb them with ols: y ~ x | g."
    )
