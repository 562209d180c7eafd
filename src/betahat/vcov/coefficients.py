"""A linear model's coefficients, in the user's columns and in those that the solver works in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.levels import Label, label_text
from betahat.design import Encoding
from betahat.solvers.basis import Basis


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The maps between three sets of coefficients, for one or more equations.

    `coef` is the user's. `centred` multiplies the columns as blocks hold them. `working`
    multiplies the well-conditioned columns of `basis`, where large offsets and near-collinearity
    cost no digits, so variances are computed there.
    """

    design: Encoding
    basis: Basis
    coef: Floats
    centred: Floats
    labels: Sequence[Label]  # the class of each equation, if they must be told apart

    @property
    def terms(self) -> list[str]:
        """The names of `coef`; as ``class/term`` where there are `labels`."""
        names = list(self.design.names)
        return [f"{label_text(k)}/{name}" for k in self.labels for name in names] or names

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self.basis.rank * len(self.centred)

    @property
    def working(self) -> Floats:
        """The coefficients of the working columns, by equation."""
        return self.basis.to_working(self.centred).ravel()

    def to_coef(self, working: Floats) -> Floats:
        """Turn rows like `working` into rows like `coef`."""
        stacked = working.reshape(len(working) * len(self.centred), self.basis.rank)
        return self.basis.to_design(stacked, self.design).reshape(len(working), len(self.coef))

    def places(self, columns: Sequence[int]) -> Ints:
        """Return where some of the design's columns are in `coef`, over all equations."""
        starts = np.arange(len(self.centred)) * self.design.width
        return np.add.outer(starts, np.array(columns, np.intp)).ravel()

    @property
    def is_one_equation(self) -> bool:
        """Whether there is one coefficient for each column, so that a row has one score."""
        return len(self.coef) == self.design.width

    @property
    def aliased(self) -> Bools:
        """Which of `coef` belong to columns that earlier ones explain."""
        aliased = np.zeros(len(self.coef), bool)
        aliased[self.places(np.flatnonzero(self.basis.aliased).tolist())] = True
        return aliased

    @property
    def separated_terms(self) -> list[str]:
        """The names of the coefficients that separation leaves without a finite estimate."""
        terms = self.terms
        return [terms[place] for place in np.flatnonzero(~np.isfinite(self.coef) & ~self.aliased)]

    @cached_property
    def contrasts(self) -> Floats:
        """Each of `coef` as a row of multiples of `working`."""
        return self.to_coef(np.eye(self.rank)).T

    def in_slices(self, compute: Callable[[Floats], Floats]) -> list[Floats]:
        """Apply a function to the working parameters' unit vectors, as rows, a few at a time."""
        rank, step = self.rank, tuning.COVARIANCE_SLICE_ROWS
        if rank <= step:
            return [compute(np.eye(rank))]
        with engine.single_threaded_blas():  # its threads would only spin between small products
            return [compute(np.eye(min(step, rank - k), rank, k)) for k in range(0, rank, step)]

    def contrasts_of(self, places: Ints) -> Floats:
        """Return some rows of `contrasts`, without writing out the rest."""
        return np.vstack(self.in_slices(lambda units: self.to_coef(units)[:, places])).T
