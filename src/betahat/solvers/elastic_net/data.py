"""What a path needs of its rows, whether they are streamed or held in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import weighted_sum
from betahat.resampling.interfaces import Partition, rows_by_code
from betahat.solvers.elastic_net.active_set import Penalty
from betahat.solvers.elastic_net.proximal_newton import Point, Request
from betahat.solvers.elastic_net.working_set import Curvature

_PROHIBITIVE = 1e150


class Outcomes(NamedTuple):
    """What goes with each row, apart from its columns."""

    y: Array
    mass: Floats | None
    offset: Floats | None

    def take(self, rows: Ints) -> "Outcomes":
        """Return some rows."""
        return Outcomes._make(None if values is None else values[rows] for values in self)

    def total(self, values: Floats) -> Floats:
        """Sum weighted values along the last axis."""
        return np.asarray(weighted_sum(values, self.mass))


class Loss(Protocol):
    """Half a deviance, as a function of each row's linear predictors.

    These are given as (problems, equations, rows), without the offset, and may be overwritten.
    Every result is weighted by the rows' mass.
    """

    @property
    def n_equations(self) -> int:
        """The number of linear predictors."""

    @property
    def is_quadratic(self) -> bool:
        """Whether this is least squares, of the response as a block stores it."""

    def outcomes(self, block: Block) -> Outcomes:
        """Read a block's responses."""

    def responses(self, outcomes: Outcomes) -> Floats:
        """Return what each equation is to predict, as (equations, rows)."""

    def terms(self, outcomes: Outcomes, eta: Floats) -> tuple[Floats, Floats]:
        """Return each problem's loss, and minus its derivative in `eta`."""

    def curvature(self, outcomes: Outcomes, eta: Floats) -> Curvature:
        """Return the second derivatives, for one problem's (equations, rows) or a stack."""

    def error(self, outcomes: Outcomes, eta: Floats) -> Floats:
        """Return each problem's deviance, as held-out rows are judged."""


class Trainings(NamedTuple):
    """The sets of rows to fit: first all of them, then those that each fold is predicted from."""

    partition: Partition | None
    held: Ints  # the fold that each set is judged on; -1 for all the rows
    includes: Bools  # (sets, folds)

    @classmethod
    def of(cls, partition: Partition | None) -> "Trainings":
        """List them. With no partition, all rows are in fold 0."""
        if partition is None:
            return cls(None, np.array([-1]), np.ones((1, 1), bool))
        folds = np.arange(partition.size)
        held = np.append(-1, folds[partition.is_forward :])
        includes = folds < held[:, None] if partition.is_forward else folds != held[:, None]
        includes[0] = True
        return cls(partition, held, includes)

    def only(self, training: int) -> "Trainings":
        """Keep one set, which becomes the first."""
        return Trainings(self.partition, self.held[[training]], self.includes[[training]])

    def folds_of(self, block: Block) -> Ints:
        """Return each row's fold."""
        if self.partition is None:
            return np.zeros(len(block), np.intp)
        return self.partition.folds_of(block.batch)


def by_training(trainings: Ints) -> list[tuple[int, Ints]]:
    """List each set that occurs, with its places."""
    return [(training, own) for training, own in enumerate(rows_by_code(trainings)) if len(own)]


class Moments(NamedTuple):
    """Weighted means over each training set, which is the first axis of every field."""

    mass: Floats  # the total weight
    held_mass: Floats  # that of the fold which it is judged on
    columns: Floats
    squares: Floats
    responses: Floats  # (sets, equations)
    response_squares: Floats


class Weighting(NamedTuple):
    """What one training set's penalty charges each coefficient, for a penalty of one."""

    scales: Floats  # zero for those that are free
    lasso: Floats
    ridge: Floats
    barred: Bools  # held at zero

    def at(self, penalty: float) -> Penalty:
        """Return the whole penalty. An infinite one holds at zero whatever it charges."""
        if penalty == np.inf:
            charged = self.barred | (self.scales > 0)
            return Penalty(np.where(charged, _PROHIBITIVE, 0.0), np.zeros(len(charged)))
        lasso = self.lasso * penalty
        lasso[self.barred] = _PROHIBITIVE
        return Penalty(lasso, self.ridge * penalty)


class Data(Protocol):
    """Rows, their loss and their training sets. Coefficients go by equation, then by column."""

    @property
    def loss(self) -> Loss:
        """What is minimised."""

    @property
    def trainings(self) -> Trainings:
        """The sets of rows."""

    @property
    def n_rows(self) -> float:
        """How many rows there are in all."""

    def evaluate(self, requests: Sequence[Request]) -> list[Point]:
        """Make one pass for all the requests."""

    def errors(self, trainings: Sequence[int], coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""


class Solution(NamedTuple):
    """What is found for one penalty."""

    coef: Floats  # of the first training set
    errors: Floats  # of each set that leaves out a fold


class Tracer(Protocol):
    """Solves every training set's problem along a path."""

    def null_gradient(self) -> Floats:
        """Return the first set's gradient where all that is penalised is zero."""

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for each penalty in turn. A later call goes on from where this one ends."""
