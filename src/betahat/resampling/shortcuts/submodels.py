"""Maximise one likelihood on many choices of a design's columns, in passes that they all share.

Each starts a Newton step away from a known maximum, and borrows the Hessian there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, compress, pairwise, repeat
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.rows import Reduce
from betahat.families.loss import Point
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel
from betahat.results.nested_fits import comparison_deviance
from betahat.solvers.cholesky_steps import Cholesky
from betahat.solvers.newton import Points, gathered, minimize


class SubmodelFit(NamedTuple):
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
    is_inexact = model.deviance > tolerances.SUBMODEL_EXACT_FIT * model.null_deviance
    # Where each fit has its own θ, the misfit is not the deviance.
    return is_smooth and is_regular and is_inexact and comparison_deviance(model) == model.deviance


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
        return found if found._size <= tuning.SUBMODEL_PARAMETERS else None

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

    def peak_of(self, model: LinearModel, terms: Sequence[int]) -> SubmodelFit:
        """Describe the fit of some terms."""
        places, parameters = self.places(terms), np.zeros(self._size)
        parameters[places] = model.working
        return SubmodelFit(places, parameters, model.deviance)

    def steps_from(self, peak: SubmodelFit, others: Sequence[Ints]) -> tuple[Floats, Floats]:
        """Return the Hessian, and Newton's step to each model that holds or lies within the peak's.

        A step is NaN where columns may be aliased.
        """
        _, (gradient,), (hessian,) = self._evaluate(0, peak.parameters[None], np.ones(1, bool))
        sizes = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), 1.0))
        used = peak.places
        steps = np.full((len(others), self._size), np.nan)
        factored = orthogonalize(hessian[np.ix_(used, used)])
        if not factored.amplification.max() < tolerances.SUBMODEL_AMPLIFICATION:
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
                np.linalg.eigvalsh(left)[0] * tolerances.SUBMODEL_AMPLIFICATION
                > ((moves.T * sizes) ** 2).sum(1).max()
            ):
                step[:] = -moves @ np.linalg.solve(left, gradient @ moves)
        return hessian, steps

    def peaks(
        self, others: Sequence[Ints], starts: Floats, hessian: Floats
    ) -> Iterator[SubmodelFit | None]:
        """Yield each model's maximum; None where it must be refitted."""
        length = max(1, tuning.SUBMODEL_HESSIAN_VALUES // self._size**2)
        for first in range(0, len(others), length):
            run = slice(first, first + length)
            usable = np.asarray(np.isfinite(starts[run]).all(axis=1))
            solved = self._solve(list(compress(others[run], usable)), starts[run][usable], hessian)
            yield from (next(solved) if is_usable else None for is_usable in usable)

    def peaks_within(
        self, whole: SubmodelFit, others: Sequence[Ints]
    ) -> Iterator[SubmodelFit | None]:
        """Do as `peaks` for models within one. Those of a falling chain start from each other."""
        if 4 * max(map(len, others), default=0) < self._size:
            # Each step would work on all the columns, so models this narrow are sooner refitted.
            yield from repeat(None, len(others))
            return
        is_chain = all(np.isin(small, big).all() for big, small in pairwise(others))
        length = tuning.SUBMODEL_CHAIN_LINKS if is_chain else max(len(others), 1)
        for first in range(0, len(others), length):
            run = others[first : first + length]
            hessian, steps = self.steps_from(whole, run)
            for peak in self.peaks(run, whole.parameters + steps, hessian):
                whole = peak or whole
                yield peak

    def _solve(
        self, others: list[Ints], starts: Floats, hessian: Floats
    ) -> Iterator[SubmodelFit | None]:
        """Yield each maximum, unless it is all but exact or may be separated."""
        model = self.model
        free = np.array([np.bincount(places, minlength=self._size) > 0 for places in others])
        factors = [orthogonalize(hessian[places][:, places]) for places in others]
        ends = minimize(
            self._evaluate,
            Cholesky("when_stale", factors, free=free, exact=model.likelihood.is_exact),
            starts,
            np.sqrt(hessian.diagonal() / model.dispersion / model.nobs),
            tolerance=tolerances.SUBMODEL_STEP / model.nobs**0.5,
            final_hessian=False,
            stall=tolerances.SEPARATION_STALL,
            unit=model.dispersion,
        )
        is_sound = ends.converged & (
            2 * ends.loss > tolerances.SUBMODEL_EXACT_FIT * model.null_deviance
        )
        for places, coef, loss, sound in zip(others, ends.coef, ends.loss, is_sound, strict=True):
            yield SubmodelFit(places, coef, 2 * float(loss)) if sound else None

    def _evaluate(self, _: object, coef: Floats, curved: Bools) -> Points:
        derivatives = self.model.likelihood.derivatives

        def every(block: Block) -> tuple[Point, ...]:
            return tuple(map(partial(derivatives, block), coef, repeat(None), curved))

        found = gathered(self._reduce(every), curved)
        return found._replace(hessians=[summary.matrix() for summary in found.hessians])
