"""Intervals from the profile likelihood, which stay right where Wald's parabola does not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat import engine
from betahat.arrays import Floats
from betahat.design.rows import Reduce
from betahat.display import frame
from betahat.errors import BetahatError, ConvergenceError, require_flag
from betahat.linalg.cholesky import orthogonalize
from betahat.models.linear.coefficients import as_odds_ratios, critical_value, require_coefficients
from betahat.models.model import Fit
from betahat.models.solvers.firth import penalized
from betahat.models.solvers.likelihood import Likelihood, Limit
from betahat.models.solvers.maximum_likelihood import LikelihoodFit, point
from betahat.models.solvers.newton import Point, minimize

if TYPE_CHECKING:
    import polars as pl

_MOST_DOUBLINGS = 60
# A descent that runs off along a separating direction is this close to its limit in loss.
_SETTLED = 1e-9


def profile_intervals(
    fit: Fit,
    data: object,
    level: float = 0.95,
    *,
    terms: str | Sequence[str] | None = None,
    exponentiate: bool = False,
) -> "pl.DataFrame":
    """Return the values of each coefficient that a likelihood ratio test accepts.

    A Firth fit's penalised likelihood is profiled. A coefficient that separation makes infinite
    gets an interval with one finite end.

    Parameters
    ----------
    fit : Fit
        From `logit` or `multinomial`, with classical errors.
    data : frame, dict, path or source
        The rows it was fitted on. Each coefficient takes a few dozen passes over them.
    level : float
        The share of such intervals that hold the truth.
    terms : str or sequence of str, optional
        Some of `fit.terms`; by default all.
    exponentiate : bool
        Give odds ratios.

    Returns
    -------
    polars.DataFrame
        `term`, `estimate`, `conf_low` and `conf_high`, after `class` for `multinomial`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ student", "example:default")
    >>> [round(x, 3) for x in bh.profile_intervals(fit, "example:default").row(1)[1:]]
    [0.405, 0.177, 0.629]
    """
    fit = require_coefficients(fit, "profile_intervals")
    if not isinstance(fit, LikelihoodFit):
        raise BetahatError(
            f"profile_intervals is for logit and multinomial. For {fit.model}, use fit.tidy()."
        )
    if fit.errors != "classical":
        raise BetahatError(
            f"A profile likelihood cannot allow for the fit's errors ({fit.errors}). Use "
            "fit.tidy(), whose intervals do, or refit with classical errors."
        )
    require_flag("exponentiate", exponentiate)
    height = critical_value(level, np.inf)
    places = fit.find(fit.terms if terms is None else terms)
    # BLAS's threads cost more than they gain over so many small steps.
    with fit.training_rows(data) as rows, engine.single_threaded_blas():
        view = fit.basis.view(rows).holding(3 * fit.rank)
        ends = _Profiler(fit, view.replayer(), height).intervals(places.tolist())
    found = {"estimate": fit.coef[places], "conf_low": ends[:, 0], "conf_high": ends[:, 1]}
    if exponentiate:
        found = as_odds_ratios(found)
    tidy = fit.tidy_columns()
    names: dict[str, Any] = {
        key: [tidy[key][j] for j in places] for key in ("class", "term") if key in tidy
    }
    return frame({**names, **found})


@dataclass(frozen=True, eq=False)
class _Surface:
    """A loss over some working coefficients, and a point from which to approach its minima."""

    evaluate: Callable[[Floats, bool], Point]
    origin: Floats
    inverse: Floats  # of the Hessian there
    scales: Floats
    exact: bool

    def spread(self, contrast: Floats) -> float:
        """Return the change in a contrast that is worth one standard error at the origin."""
        return float(np.sqrt(contrast @ self.inverse @ contrast))

    def least(self, contrast: Floats, shift: float) -> float:
        """Return the least loss where the contrast exceeds its value at the origin by `shift`."""
        start = self.origin + self.inverse @ contrast / self.spread(contrast) ** 2 * shift
        # One coefficient makes up for the moves of all the others.
        pivot = int(np.abs(contrast / self.scales).argmax())
        moves = np.eye(len(start))
        moves[:, pivot] = -contrast / contrast[pivot]
        moves = np.delete(moves, pivot, axis=0)

        def within(steps: Floats, hessian: bool) -> Point:
            loss, gradient, matrix = self.evaluate(start + steps @ moves, hessian)
            return Point(
                loss, moves @ gradient, None if matrix is None else moves @ matrix @ moves.T
            )

        scales = np.delete(self.scales, pivot)
        end = minimize(
            within, np.zeros(len(moves)), scales, exact=self.exact, tolerance=1e-5, stall=_SETTLED
        )
        decrement = end.history[-1].decrement
        if not end.converged and not decrement < 1e3 * _SETTLED:
            raise ConvergenceError(
                "The profile likelihood did not converge. Check for extreme values, or leave the "
                "coefficient out with terms=."
            )
        return end.loss - decrement / 2


@dataclass(frozen=True, eq=False)
class _Profiler:
    """Finds where the root of twice the loss given up reaches `height`."""

    fit: LikelihoodFit
    reduce: Reduce
    height: float

    def intervals(self, places: Sequence[int]) -> Floats:
        """Return (places, 2) ends; NaN for an aliased coefficient."""
        fit = self.fit
        shape = len(fit.centred), fit.basis.rank
        evaluate = partial(point, self.reduce, Likelihood(fit.class_to_equation), shape)
        flat = evaluate(None, None, np.zeros(fit.rank), True).hessian
        assert flat is not None
        scales, firth = np.sqrt(flat.diagonal() / fit.nobs), bool(fit.options.get("firth"))
        # Finite coefficients are profiled in the limit, where the others need not run off.
        free = np.flatnonzero(fit.covariance.diagonal() > 0)
        limit = fit.limit and Limit(fit.basis.to_working(fit.limit.direction), fit.limit.tolerance)
        near = _Surface(
            partial(penalized, self.reduce, Likelihood(fit.class_to_equation))
            if firth
            else partial(evaluate, limit, free),
            fit.working[free],
            fit.covariance[np.ix_(free, free)],
            scales[free],
            exact=not firth,
        )
        whole = _Surface(
            partial(evaluate, None, None),
            np.zeros(fit.rank),
            orthogonalize(flat).inverse(),
            scales,
            exact=True,
        )
        best = near.evaluate(near.origin, False).loss
        ends = np.full((len(places), 2), np.nan)
        for own, place in zip(ends, places, strict=True):
            estimate, contrast = fit.coef[place], fit.contrasts[place]
            if np.isfinite(estimate):
                own[:] = [estimate + self._end(near, contrast[free], best, s, 0.0) for s in (-1, 1)]
            elif not fit.aliased[place]:
                own[:] = -np.inf, np.inf
                if np.isinf(estimate):
                    side = -int(np.sign(estimate))
                    own[int(side > 0)] = self._end(whole, contrast, best, side)
        return ends

    def _end(
        self,
        surface: _Surface,
        contrast: Floats,
        best: float,
        side: int,
        at_origin: float | None = None,
    ) -> float:
        """Return the shift from the origin at which the profile, rising toward `side`, crosses."""
        from scipy.optimize import brentq

        unit = side * self.height * surface.spread(contrast)

        @cache
        def excess(distance: float) -> float:
            if distance == 0 and at_origin is not None:
                return at_origin - self.height
            lost = surface.least(contrast, distance * unit) - best
            return float(np.sqrt(2 * max(lost, 0.0))) - self.height

        inside = excess(0.0) < 0
        last, distance = 0.0, 1.0 if inside else -1.0
        for _ in range(_MOST_DOUBLINGS):
            if (excess(distance) < 0) != inside:
                return float(brentq(excess, last, distance, xtol=1e-8, rtol=1e-8)) * unit
            last, distance = distance, distance * 1.5
        raise ConvergenceError(
            "The profile likelihood is too flat to find the end of an interval. Try firth=True."
        )
