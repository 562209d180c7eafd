"""What a path needs of its rows, whether they are streamed or held in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.families.loss import Likelihood
from betahat.solvers.elastic_net.active_set import PROHIBITIVE, Penalty
from betahat.solvers.newton import Points
from betahat.sources.batch import Batch


class TrainingSets(NamedTuple):
    """The sets of rows to fit: first all of them, then those that each fold is predicted from."""

    held: Ints = np.array([-1])  # the fold that each set is judged on; -1 for all the rows
    includes: Bools = np.ones((1, 1), bool)  # (sets, folds)
    assign: Callable[[Batch], Ints] | None = None  # with None, all rows are in fold 0

    @classmethod
    def of(cls, size: int, assign: Callable[[Batch], Ints], is_forward: bool) -> "TrainingSets":
        """List them, given the fields of a `Partition`."""
        folds = np.arange(size)
        held = np.append(-1, folds[is_forward:])
        includes = folds < held[:, None] if is_forward else folds != held[:, None]
        includes[0] = True
        return cls(held, includes, assign)

    def only(self, training: int) -> "TrainingSets":
        """Keep one set, which becomes the first."""
        return TrainingSets(self.held[[training]], self.includes[[training]], self.assign)

    def folds_of(self, block: Block) -> Ints:
        """Return each row's fold."""
        return self.assign(block.batch) if self.assign else np.zeros(len(block), np.intp)


class Moments(NamedTuple):
    """Weighted means over each training set, which is the first axis of every field."""

    total_weight: Floats
    held_weight: Floats  # that of the fold which it is judged on
    columns: Floats
    squares: Floats
    responses: Floats  # (sets, equations)
    response_squares: Floats


class PenaltyFactors(NamedTuple):
    """What multiplies the penalty for each coefficient, as (training sets, coefficients)."""

    scales: Floats  # zero for those that are not penalised
    lasso: Floats
    ridge: Floats
    barred: Bools  # held at zero

    def at(self, trainings: Ints | int, penalties: Floats | float) -> Penalty:
        """Return the whole penalty. An infinite one holds at zero whatever it applies to."""
        barred, sizes = self.barred[trainings], np.asarray(penalties)[..., None]
        if sizes.flat[0] == np.inf:
            barred, sizes = barred | (self.scales[trainings] > 0), np.zeros(sizes.shape)
        lasso = np.where(barred, PROHIBITIVE, self.lasso[trainings] * sizes)
        return Penalty(lasso, self.ridge[trainings] * sizes)


class Data(Protocol):
    """Rows, their loss and their training sets. Coefficients go by equation, then by column."""

    @property
    def likelihood(self) -> Likelihood:
        """What is minimised."""

    @property
    def trainings(self) -> TrainingSets:
        """The sets of rows."""

    @property
    def n_rows(self) -> float:
        """How many rows there are in all."""

    def products_of(self, training: int, columns: Ints) -> Any:
        """Return a set's mean cross-products of some columns, in order, as a `csr_array`."""

    def evaluate(self, trainings: Ints, coef: Floats, curved: Bools) -> Points:
        """Find the mean loss of each row of `coef` on its training set, in one pass."""

    def errors(self, trainings: Ints, coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""
