"""Profile a model's likelihood: hold one coefficient at a value, and maximise over the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from betahat import engine
from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError
from betahat.base.progress import track
from betahat.design import Rows
from betahat.design.rows import Reduce
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Likelihood, Objective, Point, SeparatingDirection
from betahat.linalg.cholesky import orthogonalize
from betahat.resampling.shortcuts.submodels import can_start_from
from betahat.results.linear_model import LinearModel
from betahat.results.separated import working_limit
from betahat.solvers.cholesky_steps import Cholesky
from betahat.solvers.firth import penalized
from betahat.solvers.newton import Descent, minimize_one

Loss: TypeAlias = Callable[[Floats, bool], Point]


def profile_ends(model: LinearModel, rows: Rows, places: Sequence[int], height: float) -> Floats:
    """Return (places, 2): where the signed root of the likelihood ratio statistic is ±`height`.

    `places` are in `coef`. The ends of an aliased coefficient are NaN.
    """
    ends = np.full((len(places), 2), np.nan)
    # BLAS's threads cost more than they gain over so many small steps.
    with engine.single_threaded_blas():
        held = model.likelihood.numbers_held(model.basis.rank)
        reduce = model.basis.view(rows).reserve(held).cached_reduce()
        free = model.wald.inverse_information.diagonal() > 0
        near, whole = _surfaces(model, reduce, free)
        best = near.loss(near.origin, False).loss
        for own, place in track(zip(ends, places, strict=True), len(places), "Profiling"):
            estimate, contrast = model.coef[place], model.contrasts[place]
            if np.isfinite(estimate):
                own[:] = [near.crossing(contrast[free], best, side * height) for side in (-1, 1)]
                own += estimate
            elif not model.aliased[place]:
                own[:] = -np.inf, np.inf
                if np.isinf(estimate):
                    shift = whole.crossing(contrast, best, -np.sign(estimate) * height)
                    own[int(estimate < 0)] = contrast @ whole.origin + shift
    return ends


@dataclass(frozen=True, eq=False)
class _Surface:
    """A loss over some working parameters, and a point from which to approach its minima."""

    loss: Loss
    barriers: Sequence[Loss]  # whose minima tend to its own from inside the possible means
    is_exact: bool
    origin: Floats
    inverse: Floats  # of the Hessian there
    scales: Floats
    starts_at_minimum: bool
    borrowed: Floats | None = None  # the Hessian at the origin, if it may serve nearby

    def crossing(self, contrast: Floats, best: float, height: float) -> float:
        """Return the change in a contrast, from the origin, at which the profile reaches `height`.

        The profile is the root of twice the loss over `best`. The sign of `height` gives the side.
        """
        from scipy.optimize import brentq

        unit = height * float(np.sqrt(contrast @ self.inverse @ contrast))

        slope = self.inverse @ contrast / (contrast @ self.inverse @ contrast)

        @cache
        def excess(distance: float) -> float:
            nonlocal slope
            if distance == 0 and self.starts_at_minimum:
                return -1.0
            least, at = self._least(contrast, distance * unit, slope)
            if self.borrowed is not None:  # the minima are unique, and the next is near this one
                slope = (at - self.origin) / (distance * unit)
            # The root finder needs a finite value where no parameters are possible.
            return float(np.sqrt(np.clip(2 * (least - best) / height**2, 0.0, 1e6))) - 1

        inside = excess(0.0) < 0
        last, distance = 0.0, 1.0 if inside else -1.0
        for _ in range(tolerances.PROFILE_MOST_WIDENINGS):
            if (excess(distance) < 0) != inside:
                return float(brentq(excess, last, distance, xtol=1e-8, rtol=1e-8) * unit)
            last, distance = distance, distance * 1.5
        raise ConvergenceError(
            "The profile likelihood is too flat to find the end of an interval. Leave the "
            "coefficient out with terms=, or for logit try firth=True."
        )

    def _least(self, contrast: Floats, shift: float, slope: Floats) -> tuple[float, Floats]:
        """Return the least loss, and its place, where the contrast is `shift` over the origin's."""
        first = self.barriers[0] if self.barriers else self.loss
        point, left, step = self.origin, shift, shift
        # A straight line may lead to impossible means, so follow the minima in shorter steps.
        for _ in range(tolerances.PROFILE_MOST_STEPS):
            end = self._descend(first, contrast, point + slope * step)
            if not np.isfinite(end.loss):
                step /= 2
            elif step == left:
                break
            else:
                slope, point = (end.coef - point) / step, end.coef
                left = step = left - step
        else:
            return np.inf, point
        if not end.converged and not end.decrement < 1e3 * tolerances.PROFILE_SEPARATED_LOSS:
            raise ConvergenceError(
                "The profile likelihood did not converge. Check for extreme values, or leave the "
                "coefficient out with terms=."
            )
        if not self.barriers:
            return end.loss if end.converged else end.loss - end.decrement / 2, end.coef
        for barrier in self.barriers[1:]:
            end = self._descend(barrier, contrast, end.coef)
        return self.loss(end.coef, False).loss, end.coef

    def _descend(self, loss: Loss, contrast: Floats, start: Floats) -> Descent:
        """Minimise a loss over the parameters that give the contrast its value at `start`."""
        # One parameter makes up for the moves of all the others.
        pivot = int(np.abs(contrast / self.scales).argmax())
        others = np.flatnonzero(np.arange(len(start)) != pivot)
        shares = contrast[others] / contrast[pivot]

        def at(steps: Floats) -> Floats:
            point = start.copy()
            point[others] += steps
            point[pivot] -= steps @ shares
            return point

        def along(values: Floats) -> Floats:
            return np.asarray(values[others] - np.multiply.outer(shares, values[pivot]))

        def within(steps: Floats, hessian: bool) -> Point:
            value, gradient, matrix, _ = loss(at(steps), hessian)
            return Point(value, along(gradient), along(along(matrix).T) if hessian else None)

        solver, tolerance = Cholesky(exact=self.is_exact), 1e-9 if self.barriers else 1e-5
        if self.borrowed is not None:
            factor = orthogonalize(along(along(self.borrowed).T))
            solver = Cholesky("when_stale", [factor], exact=self.is_exact)
            tolerance *= self.scales[0] / self.borrowed[0, 0] ** 0.5  # now in standard errors
        end = minimize_one(
            within,
            solver,
            np.zeros(len(others)),
            self.scales[others],
            tolerance=tolerance,
            final_hessian=self.borrowed is None,
            stall=0.0 if self.barriers else tolerances.PROFILE_SEPARATED_LOSS,
        )
        return end._replace(coef=at(end.coef))


def _surfaces(model: LinearModel, reduce: Reduce, free: Bools) -> tuple[_Surface, _Surface]:
    """Return the surface for finite coefficients, and that for any which separation makes infinite.

    The first is taken in the limit, where the infinite ones need not run off.
    """
    likelihood, barriers = model.likelihood, _barriers(model, reduce)

    def losses(limit: SeparatingDirection | None, free: Bools) -> tuple[Loss, list[Loss]]:
        every: list[Loss] = [Objective(reduce, own, limit) for own in (likelihood, *barriers)]
        if model.mle.firth:
            every = [partial(penalized, Objective(reduce, likelihood))]
        first, *rest = (partial(_scaled_loss, own, free, model.dispersion) for own in every)
        return first, [*rest]

    unlimited, origin = losses(None, np.ones(len(free), bool)), model.working
    if model.limit and not likelihood.is_restricted:
        # No row is near certain where the coefficients are zero and any cutpoints evenly spaced.
        n_extra = likelihood.shape[1]
        origin = np.append(np.zeros(model.rank - n_extra), np.arange(1.0, n_extra + 1))
    hessian = unlimited[0](origin, True).hessian
    scales = np.sqrt(hessian.diagonal() / model.nobs)
    is_exact = (likelihood.is_exact or bool(barriers)) and not model.mle.firth
    near = _Surface(
        *losses(working_limit(model), free),
        is_exact,
        model.working[free],
        model.wald.covariance[np.ix_(free, free)],
        scales[free],
        starts_at_minimum=True,
        borrowed=hessian if can_start_from(model) else None,
    )
    inverse = orthogonalize(hessian).inverse()
    return near, _Surface(*unlimited, is_exact, origin, inverse, scales, starts_at_minimum=False)


def _barriers(model: LinearModel, reduce: Reduce) -> Sequence[Likelihood]:
    """Return the barriers of a link that can take a mean to the end of its range."""
    likelihood = model.likelihood
    if not (isinstance(likelihood, FamilyLikelihood) and likelihood.family.boundary):
        return ()
    total, n_rows = reduce(lambda block: (float(likelihood.response(block).sum()), len(block)))
    return replace(likelihood, typical_mean=total / n_rows, meets_boundary=True).barriers()


def _scaled_loss(loss: Loss, free: Bools, dispersion: float, at: Floats, hessian: bool) -> Point:
    """Return minus the log likelihood, as a function of the `free` parameters."""
    parameters = np.zeros(len(free))
    parameters[free] = at
    value, gradient, matrix, _ = loss(parameters, hessian)
    matrix = matrix[free][:, free] / dispersion if hessian else None
    return Point(value / dispersion, gradient[free] / dispersion, matrix)
