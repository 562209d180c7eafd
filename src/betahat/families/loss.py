"""What a solver needs of a model: a likelihood on blocks, and its sum over all the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Block
from betahat.design.rows import Reduce
from betahat.families.family import RowTerms

SUSPECT = 1e-2  # an outcome with a lower probability may be one that separation rules out
LEAST_PROBABILITY = 1e-5  # as in cv.glmnet, so that one surprise cannot decide a penalty


@dataclass(frozen=True, eq=False)
class SeparatingDirection:
    """A direction along which the parameters go to infinity."""

    direction: Floats  # (equations, columns of the likelihood's `cells`)
    tolerance: float  # scores along it that differ by less are tied
    # The direction of each absorbed factor's effects. A last entry is for unknown levels.
    effects: tuple[Floats, ...] = ()

    def scores(self, block: Block) -> Floats:
        """Return how fast each equation moves along it, as (equations, rows)."""
        scores = block.dot(self.direction[:, : block.width])
        for effects, codes in zip(self.effects, block.absorbed, strict=False):
            scores += effects.take(codes)
        return scores

    def excluded(self, block: Block) -> Bools:
        """Mark, as (outcomes, rows), where the probability goes to zero."""
        scores = with_baseline(self.scores(block))
        return np.asarray(scores < scores.max(axis=0) - self.tolerance)

    def moves(self, scores: Floats, eta: Floats) -> Bools:
        """Mark the scores that are more than rounding, in rows with these linear predictors."""
        return np.abs(scores) > self.tolerance * row_sizes(eta)

    def shifts(self, other: "SeparatingDirection", block: Block) -> Floats:
        """Return how far `other` moves each row's odds among the outcomes that stay possible."""
        own, theirs, total = self.scores(block), other.scores(block), np.zeros(len(block))
        for cut, other_cut in zip(self.cuts(block.width), other.cuts(block.width), strict=True):
            speeds, moves = with_baseline(own - cut), with_baseline(theirs - other_cut)
            moves -= moves[speeds.argmax(axis=0), np.arange(len(block))]
            total += np.abs(moves).sum(axis=0, where=speeds >= speeds.max(axis=0) - self.tolerance)
        return total

    def cuts(self, width: int) -> list[float]:
        """Return how fast each cutpoint moves. The first, which most models have alone, is held."""
        return [0.0, *self.direction[0, width:]]


def row_sizes(eta: Floats) -> Floats:
    """Judge by its linear predictor how far out a row is, since its rounding grows with that."""
    return 1 + np.abs(eta)


def with_baseline(scores: Floats) -> Floats:
    """Put the baseline's row of zeros above (equations, rows) scores."""
    return np.vstack([np.zeros(scores.shape[1]), scores])


class Point(NamedTuple):
    """A loss and its derivatives, or a block's share of them."""

    loss: float
    gradient: Floats
    hessian: Any  # None unless asked for; a block's is a summary, which has `matrix()`
    pearson: float = np.nan  # Pearson's statistic, where it comes cheaply in a last pass


class Outcomes(NamedTuple):
    """What goes with each row, apart from its columns."""

    y: Array
    total_weight: Floats | None  # the weight, times the count and any trials
    offset: Floats | None = None

    def take(self, rows: Ints) -> "Outcomes":
        """Return some rows."""
        return Outcomes._make(None if values is None else values[rows] for values in self)


class Scores(NamedTuple):
    """The slope of the log likelihood of one copy of each row."""

    equations: Floats  # (equations, rows): what multiplies the row's columns
    extra: Floats | None = None  # (extra parameters, rows)
    information: Floats | None = None  # with one equation, the row's working weight


RowScores: TypeAlias = Callable[[Block], Scores]


@dataclass(frozen=True, eq=False)
class Dense:
    """A summary that is the matrix itself."""

    values: Floats

    def merge(self, other: "Dense") -> "Dense":
        """Add that of other rows."""
        return Dense(self.values + other.values)

    def matrix(self) -> Floats:
        """Return the matrix."""
        return self.values


class Likelihood:
    """A loss over blocks of rows. It can be sent to a cluster.

    Its parameters are one vector: each equation's coefficients, then any extra ones.
    """

    is_quadratic: ClassVar[bool] = False  # whether this is least squares

    @property
    def shape(self) -> tuple[int, int]:
        """The number of equations, and of extra parameters such as cutpoints."""
        return 1, 0

    @property
    def is_exact(self) -> bool:
        """Whether the information is the Hessian, and not only its expectation."""
        return True

    @property
    def is_convex(self) -> bool:
        """Whether the loss goes on rising as a mean moves away from its response."""
        return True

    @property
    def is_restricted(self) -> bool:
        """Whether some coefficients give some rows an impossible mean."""
        return False

    @property
    def eta_unit(self) -> float:
        """A change in a linear predictor that would count as large."""
        return 1.0

    def numbers_held(self, width: int) -> int:
        """Return how many numbers `derivatives` holds for each row."""
        return 3

    def typical_information(self, constants: Floats) -> float | None:
        """Return a row's information under the null model, if that is one number."""
        return None

    def derivatives(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, information: bool
    ) -> Point:
        """Return a block's loss and gradient, and if asked for, its `information`."""
        raise NotImplementedError

    def scores(self, block: Block, parameters: Floats, limit: SeparatingDirection | None) -> Scores:
        """Return each row's score."""
        raise NotImplementedError

    # With no extra parameters, a row's loss is a function of its linear predictors alone. Those
    # may have leading axes, an entry for each of a batch of problems, and so may the outcomes.

    def outcomes(self, block: Block) -> Outcomes:
        """Read a block's responses."""
        raise NotImplementedError

    def responses(self, outcomes: Outcomes) -> Floats:
        """Return what each equation is to predict, as (equations, rows)."""
        raise NotImplementedError

    def terms(self, outcomes: Outcomes, eta: Floats, observed: bool = False) -> RowTerms:
        """Evaluate linear predictors that lack the offset, and may be overwritten.

        With `observed`, the information is the loss's own curvature and not its expectation.
        """
        raise NotImplementedError

    def hessian(self, block: Block, information: Floats, total_weight: Floats | None) -> Any:
        """Summarise one problem's Hessian, given the information of its `terms`."""
        raise NotImplementedError

    def stacked_hessians(
        self, columns: Floats, information: Floats, total_weight: Floats | None
    ) -> Floats:
        """Do as `hessian` for many small problems, given their (width, rows) columns."""
        raise NotImplementedError

    def held_out_deviance(self, outcomes: Outcomes, eta: Floats) -> Floats:
        """Return the deviance, with probabilities kept `LEAST_PROBABILITY` from 0 and 1."""
        raise NotImplementedError

    # Separation is sought among cells: rows, each with some outcomes seen and others not.

    def cells(self, block: Block) -> Block:
        """Return the rows whose outcomes may be separated, with a column for each parameter."""
        return block

    def seen(self, cells: Block) -> Bools:
        """Mark, as (outcomes, rows), the outcomes that occur."""
        raise NotImplementedError

    def probabilities(
        self, cells: Block, coef: Floats, limit: SeparatingDirection | None
    ) -> Floats:
        """Return (outcomes, rows) probabilities, given (equations, columns) coefficients."""
        raise NotImplementedError

    def possible(self, cells: Block, coef: Floats, limit: SeparatingDirection | None) -> Bools:
        """Mark the outcomes that are seen, or too likely to be separated."""
        return self.seen(cells) | (self.probabilities(cells, coef, limit) > SUSPECT)

    # A maximum on the boundary of the possible means is approached from inside.

    def barriers(self) -> Sequence[Self]:
        """Return likelihoods whose maxima lie inside the boundary, and tend to this one's."""
        return ()

    def n_on_boundary(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None
    ) -> int:
        """Count the rows whose mean is all but on the boundary."""
        return 0


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss over all rows, as a function of the parameters."""

    reduce: Reduce
    likelihood: Likelihood
    limit: SeparatingDirection | None = None

    def __call__(self, parameters: Floats, hessian: bool) -> Point:
        likelihood, limit = self.likelihood, self.limit
        loss, gradient, summary, pearson = self.reduce(
            lambda block: likelihood.derivatives(block, parameters, limit, hessian)
        )
        return Point(loss, gradient, summary.matrix() if hessian else None, pearson)
