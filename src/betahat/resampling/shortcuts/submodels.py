"""Maximise one likelihood on many choices of a design's columns, in passes that they all share.

Each starts a Newton step away from a known maximum, and borrows the Hessian there.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.design import Block, Rows
from betahat.design.rows import Reduce
from betahat.families.loss import Derivatives
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel
from betahat.solvers.elastic_net.data import Weighting
from betahat.solvers.elastic_net.dense_hessian import Tabulated
from betahat.solvers.elastic_net.proximal_newton import Point, Problem, Request, minimize

_MOST_PARAMETERS = 1_000
_HESSIAN_VALUES = 2_000_000  # of the models that share a pass
# Past this amplification of rounding, only a refit can tell which columns are aliased.
_MOST_AMPLIFIED = 1e6
_CHAIN_LINKS = 8  # models that start from one larger model
_TOLERANCE = 1e-6  # of a score, in its standard errors
_EXACT = 1e-9  # a deviance this small beside the null model's leaves too few digits


class Peak(NamedTuple):
    """The maximum on some columns."""

    places: Ints  # of its parameters, among those of the whole design
    parameters: Floats  # all of them, the rest being zero
    deviance: float


def can_start_from(model: LinearModel | None) -> bool:
    """Whether a fit is at the one finite maximum of a likelihood that its submodels share."""
    if model is None or not model.has("mle") or model.mle.firth or model.effects:
        return False
    likelihood = model.likelihood
    is_smooth = likelihood.is_convex and not likelihood.is_restricted
    is_regular = model.basis.is_plain and not model.is_separated and model.dispersion > 0
    is_inexact = model.deviance > _EXACT * model.null_deviance
    # Where each fit has its own θ, the misfit is not the deviance.
    return is_smooth and is_regular and is_inexact and model.comparison_deviance == model.deviance


@dataclass(frozen=True, eq=False)
class Submodels:
    """The models on some of the terms of `rows`."""

    rows: Rows
    model: LinearModel  # any one of them that `can_start_from`

    @classmethod
    def of(cls, rows: Rows, model: LinearModel | None) -> "Submodels | None":
        """Return them, unless each needs a refit of its own."""
        if model is None or not (rows.design.intercept and can_start_from(model)):
            return None
        # A model may number the classes in an order of its own, as `ordinal` does.
        rows = rows.with_class_order(model.design.classes)
        found = cls(rows.reserve(model.likelihood.numbers_held(rows.design.width)), model)
        return found if found._size <= _MOST_PARAMETERS else None

    @cached_property
    def _size(self) -> int:
        n_equations, n_extra = self.model.likelihood.shape
        return n_equations * self.rows.design.width + n_extra

    @cached_property
    def _reduce(self) -> Reduce:
        return self.rows.cached_reduce()

    def places(self, terms: Sequence[int]) -> Ints:
        """List the parameters of the model with some terms, given in order."""
        design, n_extra = self.rows.design, self.model.likelihood.shape[1]
        columns = [0, *chain.from_iterable(design.layout.terms[k].columns for k in terms)]
        starts = np.arange(0, self._size - n_extra, design.width)
        return np.append(np.add.outer(starts, columns), np.arange(self._size - n_extra, self._size))

    def peak_of(self, model: LinearModel, terms: Sequence[int]) -> Peak:
        """Describe the fit of some terms."""
        places, parameters = self.places(terms), np.zeros(self._size)
        parameters[places] = model.working
        return Peak(places, parameters, model.deviance)

    def steps_from(self, peak: Peak, others: Sequence[Ints]) -> tuple[Floats, Floats]:
        """Return the Hessian, and Newton's step to each model that holds or lies within the peak's.

        A step is NaN where columns may be aliased.
        """
        (point,) = self._evaluate([Request(0, peak.parameters, True)])
        assert isinstance(point.hessian, Tabulated)
        hessian, sizes, used = point.hessian.matrix, point.hessian.sizes, peak.places
        steps = np.full((len(others), self._size), np.nan)
        factored = orthogonalize(hessian[np.ix_(used, used)])
        if not factored.amplification.max() < _MOST_AMPLIFIED:
            return hessian, steps
        inverse = np.zeros_like(hessian)
        inverse[np.ix_(used, used)] = factored.inverse()
        residuals = np.eye(self._size) - inverse @ hessian  # of each column, on those used
        for step, places in zip(steps, others, strict=True):
            own = np.setxor1d(used, places, assume_unique=True)
            if len(places) <= len(used):
                step[:] = -inverse[:, own] @ np.linalg.solve(
                    inverse[np.ix_(own, own)], peak.parameters[own]
                )
                step[own] = -peak.parameters[own]
                continue
            moves = residuals[:, own] / sizes[own]
            left = moves.T @ hessian @ moves
            if (
                np.linalg.eigvalsh(left)[0] * _MOST_AMPLIFIED
                > ((moves.T * sizes) ** 2).sum(1).max()
            ):
                step[:] = -moves @ np.linalg.solve(left, point.gradient @ moves)
        return hessian, steps

    def peaks(
        self, others: Sequence[Ints], starts: Floats, hessian: Floats
    ) -> Iterator[Peak | None]:
        """Yield each model's maximum; None where it must be refitted."""
        length = max(1, _HESSIAN_VALUES // self._size**2)
        for first in range(0, len(others), length):
            run = slice(first, first + length)
            problems = {
                index: self._problem(places, start, hessian)
                for index, (places, start) in enumerate(zip(others[run], starts[run], strict=True))
                if np.isfinite(start).all()
            }
            solved = {}
            with suppress(ConvergenceError):
                minimize(self._evaluate, list(problems.values()))
                solved = problems
            for index, places in enumerate(others[run]):
                yield self._peak(places, solved[index], hessian) if index in solved else None

    def peaks_within(self, whole: Peak, others: Sequence[Ints]) -> Iterator[Peak | None]:
        """Do as `peaks` for models within one. Those of a falling chain start from each other."""
        is_chain = all(np.isin(small, big).all() for big, small in pairwise(others))
        length = _CHAIN_LINKS if is_chain else max(len(others), 1)
        for first in range(0, len(others), length):
            run = others[first : first + length]
            hessian, steps = self.steps_from(whole, run)
            for peak in self.peaks(run, whole.parameters + steps, hessian):
                whole = peak or whole
                yield peak

    def _problem(self, places: Ints, start: Floats, hessian: Floats) -> Problem:
        """Pose a model as a lasso that charges nothing for its columns, and bars the rest."""
        free, barred = np.zeros(self._size), np.bincount(places, minlength=self._size) == 0
        penalty, unit = Weighting(free, free, free, barred).at(0.0), self.model.dispersion**0.5
        return Problem(0, penalty, start, unit, _TOLERANCE, hessian=Tabulated(hessian))

    def _peak(self, places: Ints, solved: Problem, borrowed: Floats) -> Peak | None:
        """Describe a solution, unless it is all but exact or may be separated."""
        assert solved.point is not None and solved.hessian is not None
        before, loss, gradient, _ = solved.point  # the last step was too small to be worth a pass
        deviance = 2 * loss + float(gradient @ (solved.coef - before))
        is_flat = (solved.hessian.sizes**2 * _MOST_AMPLIFIED < borrowed.diagonal()).any()
        is_exact = deviance <= _EXACT * self.model.null_deviance
        return None if is_flat or is_exact else Peak(places, solved.coef, deviance)

    def _evaluate(self, requests: Sequence[Request]) -> list[Point]:
        derivatives = self.model.likelihood.derivatives

        def every(block: Block) -> tuple[Derivatives, ...]:
            block = block.shared()
            return tuple(derivatives(block, at, None, curved) for _, at, curved in requests)

        found = self._reduce(every)
        return [
            Point(request.coef, loss, gradient, summary and Tabulated(summary.matrix()))
            for request, (loss, gradient, summary, _) in zip(requests, found, strict=True)
        ]
