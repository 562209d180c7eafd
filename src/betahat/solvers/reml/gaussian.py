"""Gaussian fits by REML or maximum likelihood. After one pass, the search never sees a row."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import ConvergenceError, DataError
from betahat.design import Block, Encoding, Rows
from betahat.design.block import total
from betahat.solvers.basis import Basis, find_basis, is_small, joint_products
from betahat.solvers.reml import search
from betahat.solvers.reml.estimate import Estimate, Surface
from betahat.solvers.reml.parameters import Parameters
from betahat.solvers.reml.products import Products, ProductSums
from betahat.solvers.reml.search import Evaluation, Optimum
from betahat.solvers.reml.structure import Structure, penalty_roots, working_roots
from betahat.solvers.reml.system import System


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

    def df(self, restricted: bool) -> float:
        return self.nobs - restricted * self.parameters.unpenalized

    def evaluate(self, restricted: bool, point: Floats) -> Evaluation:
        """Return -2 log likelihood, at the best dispersion unless its log ends the point."""
        parameters, df, response = self.parameters, self.df(restricted), self.fixed_response
        try:
            system = System.of(self.products, parameters, point)
        except np.linalg.LinAlgError:
            return search.IMPOSSIBLE
        effects, fixed, dual = system.solve_with_dual(self.random_response, response[:-1])
        squares = response[-1] - fixed @ response[:-1] - effects @ self.random_response
        if not squares > tolerances.REML_LEAST_SQUARES * response[-1]:
            raise _exact_fit()
        is_profiled = len(point) == parameters.size
        dispersion = squares / df if is_profiled else np.exp(point[-1])
        value = system.log_determinant(restricted) - self.log_weights
        value += squares / dispersion + df * np.log(2 * np.pi * dispersion)
        derivatives = system.derivatives(restricted, dual, fixed, dispersion)
        gradient, curvature = parameters.chain(point, derivatives)
        with_dispersion = parameters.bilinear(point, dual, dual, fixed, fixed) / dispersion
        if is_profiled:
            curvature -= np.outer(with_dispersion, with_dispersion) / df
        else:
            gradient, curvature = (
                np.append(gradient, df - squares / dispersion),
                np.pad(curvature, (0, 1)),
            )
            curvature[-1] = curvature[:, -1] = np.append(with_dispersion, squares / dispersion)
        penalty = sum(np.square(root @ fixed).sum() for root in parameters.scaled_roots(point))
        deviance = max(squares - dual @ effects - penalty, 0.0)
        system = replace(system)  # without its inverses, which crossed factors make large
        solution = _Solution(system, effects, fixed, float(dispersion), squares, float(deviance))
        return Evaluation(float(value), gradient, curvature, derivatives, solution)

    def fit(self, restricted: bool) -> Estimate:
        parameters, structure = self.parameters, self.products.structure
        objective = partial(self.evaluate, restricted)
        tolerance = tolerances.REML_DECREASE_WHEN_SMALL if self.is_small else None
        optimum = search.minimize(objective, parameters, parameters.start, tolerance)
        optimum = self._lowest(objective, optimum, tolerance)
        solution: _Solution = optimum.evaluation.state
        hessian = satterthwaite = None
        if parameters.terms:
            hessian, satterthwaite = self._satterthwaite(restricted, optimum)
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
            iterations=optimum.iterations,
            hessian=hessian,
            satterthwaite=satterthwaite,
            surface=Surface(parameters, objective, point, structure.to_user, has_dispersion=True),
            ml_criterion=None if parameters.roots else partial(self._ml_criterion, optimum.point),
        )

    def _lowest(
        self, objective: search.Objective, best: Optimum, tolerance: float | None
    ) -> Optimum:
        """Search again from other starts, since few rows can leave several minima."""
        parameters, gain = self.parameters, tolerances.REML_ROUGH
        for start in parameters.other_starts() if self.is_small else ():
            with suppress(ConvergenceError, DataError):  # it may run off towards an exact fit
                other = search.minimize(objective, parameters, start, gain)
                if other.evaluation.value < best.evaluation.value - gain:
                    best = search.minimize(objective, parameters, other.point, tolerance)
        return best

    def _ml_criterion(self, start: Floats) -> float:
        """Return the minimum under ML. On large data, REML's point is all but there already."""
        tolerance = None if self.is_small else tolerances.ML_COMPARISON_DECREASE
        objective = partial(self.evaluate, False)
        optimum = search.minimize(objective, self.parameters, start, tolerance)
        return self._lowest(objective, optimum, tolerance).evaluation.value

    def _satterthwaite(
        self, restricted: bool, optimum: Optimum
    ) -> tuple[Floats, tuple[Floats, Floats]]:
        """Return the Hessian, and what Satterthwaite's degrees of freedom need.

        The last parameter is the log of the dispersion over its best value given the others. Its
        estimate is uncorrelated with theirs, so the profiled criterion is enough. Any penalties of
        smooths are taken as known.
        """
        n, p = self.parameters.penalties.start, self.parameters.n_fixed
        point, here, _ = optimum

        def objective(variances: Floats) -> Evaluation:
            return self.evaluate(restricted, np.append(variances, point[n:]))

        def read(found: Evaluation) -> Floats:
            covariance = found.state.dispersion * found.state.system.fixed_inverse
            return np.append(found.gradient[:n], covariance)

        at = Optimum(point[:n], here._replace(curvature=here.curvature[:n, :n]), 0)
        slopes = search.differences(objective, at, read, central=self.is_small)
        hessian = (slopes[:, :n] + slopes[:, :n].T) / 2
        values, axes = search.scaled_axes(hessian)
        is_curved = values > tolerances.REML_FLAT
        covariance = np.zeros((n + 1, n + 1))
        covariance[:n, :n] = 2 * axes[:, is_curved] / values[is_curved] @ axes[:, is_curved].T
        covariance[n, n] = 2 / self.df(restricted)
        gradients = np.vstack([slopes[:, n:], read(here)[n:]])
        return hessian, (gradients.reshape(n + 1, p, p), covariance)


def fit_gaussian(rows: Rows, restricted: bool = True) -> Estimate:
    """Fit normal errors beside the design's random terms and smooths."""
    design, structure, nobs = rows.design, Structure.of(rows), rows.census.nobs

    def summarize(basis: Basis, shift: Floats | None = None) -> tuple[ProductSums, float]:
        return rows.reduce(partial(_summarize, structure, basis, shift))

    sums, log_weights = summarize(Basis.plain(design.width))
    known = rows.with_summary(joint_products, sums.gram)
    span = find_basis(known, response=True, roots=penalty_roots(design))
    basis = span.basis
    if not basis.is_plain:
        del sums
        sums, _ = summarize(basis)
    gram, roots = sums.gram.matrix(), working_roots(design, basis)
    mean_weight = span.total_weight / nobs
    parameters = Parameters.of(
        structure.terms, structure.widths, roots, gram[:-1, :-1], mean_weight
    )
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
    products, random, fixed = sums.total(structure).split_response()
    del sums
    _require_identified(design, products, parameters)
    problem = _Problem(
        design, basis, products, parameters, random, fixed, shift, nobs, log_weights, is_small(rows)
    )
    return problem.fit(restricted)


@np.errstate(over="ignore", invalid="ignore")  # an overflow is refused once the pass is done
def _summarize(
    structure: Structure, basis: Basis, shift: Floats | None, block: Block
) -> tuple[ProductSums, float]:
    """Return the products with the response as the last column, and the sum of log weights."""
    if basis.is_plain and shift is None:
        joint = block.with_response()
    else:
        working = basis.apply(block)
        response = block.centred_response - (0 if shift is None else working.dot(shift))
        joint = working.with_columns(response[None])
    log_weights = 0.0 if block.weights is None else total(np.log(block.weights), block.counts)
    return ProductSums.of(
        structure, structure.columns(block), joint, block.total_weight
    ), log_weights


def _require_identified(design: Encoding, products: Products, parameters: Parameters) -> None:
    """Refuse random effects that the fixed columns span: REML is flat in their variance."""
    if all(len(term.grouping) > parameters.n_fixed for term in design.random):
        return
    system = System.of(products, parameters, parameters.start)
    with_fixed, without = system.projected(True), system.projected(False)
    for term, place in zip(design.random, parameters.terms, strict=True):
        left, whole = (
            own[place.factor][place.effects, place.effects].sum(axis=2)
            for own in (with_fixed, without)
        )
        values, axes = search.scaled_axes(whole)
        is_seen = values > tolerances.REML_FLAT
        axes = axes[:, is_seen] / np.sqrt(values[is_seen])
        if (np.linalg.eigvalsh(axes.T @ left @ axes) < tolerances.REML_FLAT).any():
            raise DataError(
                f"The fixed terms already give each level of {term.grouping.name!r} its own "
                "intercept or slope, which leaves no variance among them to estimate. It needs "
                "more levels than there are coefficients that differ only between levels. Drop "
                "the random term, or some fixed ones."
            )


def _exact_fit() -> DataError:
    return DataError(
        "The terms fit the response exactly, so no variance is left to estimate. Check that it "
        "varies within the groups, and that no predictor is computed from it."
    )
