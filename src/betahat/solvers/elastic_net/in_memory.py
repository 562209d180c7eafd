"""Rows brought into memory as columns, for designs that are wide, sparse or small."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.families.loss import Likelihood, Outcomes
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.data import Moments, TrainingSets
from betahat.solvers.elastic_net.matrix_free import Curvature
from betahat.solvers.elastic_net.working_set import WorkingSet
from betahat.solvers.newton import Points


@dataclass(frozen=True, eq=False)
class InMemory:
    """`Data` whose passes are products with whole columns."""

    likelihood: Likelihood
    trainings: TrainingSets
    places: Ints  # each column's place in the design
    columns: Columns
    outcomes: Outcomes
    folds: Ints

    @classmethod
    def of(cls, rows: Rows, likelihood: Likelihood, trainings: TrainingSets) -> "InMemory":
        """Encode the rows, in one pass."""

        def piece(block: Block) -> list[tuple[Floats, Ints, object, Outcomes, Ints]]:
            own = likelihood.outcomes(block), trainings.folds_of(block)
            return [(block.dense, block.places, block.sparse_columns(), *own)]

        blocks, stored, scattered, outcomes, folds = zip(*rows.reduce(piece), strict=True)
        width, used = rows.design.width, np.flatnonzero(stored[0] < rows.design.width)
        dense, end = np.empty((len(used), sum(map(len, folds)))), 0
        for block in blocks:
            start, end = end, end + block.shape[1]
            for first in range(0, len(used), tuning.TRANSPOSED_ROWS):
                run = slice(first, first + tuning.TRANSPOSED_ROWS)
                dense[run, start:end] = block[used[run]]
        others = np.setdiff1d(np.arange(width), stored[0], assume_unique=True)
        rest = sparse.vstack(scattered, format="csr").T.tocsr()[others] if len(others) else None
        joined = (None if x[0] is None else np.concatenate(x) for x in zip(*outcomes, strict=True))
        places = np.concatenate([stored[0][used], others])
        columns = Columns(dense, rest)
        return cls(
            likelihood, trainings, places, columns, Outcomes._make(joined), np.concatenate(folds)
        )

    def only(self, training: int, columns: Columns) -> "InMemory":
        """Return one training set, with other columns."""
        return replace(self, trainings=self.trainings.only(training), columns=columns)

    @property
    def n_rows(self) -> int:
        """How many rows there are in all."""
        return len(self.folds)

    @cached_property
    def _weights(self) -> Floats:
        weights = self.outcomes.total_weight
        return np.ones(len(self.folds)) if weights is None else weights

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")  # an overflow is refused afterwards
    def moments(self) -> Moments:
        """The means over each training set."""
        shares = self.trainings.includes[:, self.folds] * self._weights
        totals, responses = shares.sum(axis=1), self.likelihood.responses(self.outcomes)
        shares /= totals[:, None]
        return Moments(
            totals,
            np.array([self._weights[rows].sum() for rows, _ in self._held]),
            self.columns.tdot(shares),
            self.columns.sums_of_squares(shares),
            shares @ responses.T,
            shares @ responses.T**2,
        )

    def random_products(self, rng: np.random.Generator) -> Floats:
        """Return each column's mean product with one random column, as (training sets, width)."""
        values = rng.standard_normal(self.n_rows) * self._weights
        sums = self.columns.tdot(self.trainings.includes[:, self.folds] * values)
        return sums / self.moments.total_weight[:, None]

    def products_of(self, training: int, columns: Ints) -> Any:
        """Return a set's mean cross-products of some columns, in order, as a `csr_array`."""
        own = self.columns.take(columns)
        parts = [sparse.csr_array(part) for part in (own.dense, own.sparse) if part is not None]
        values = sparse.vstack(parts, format="csr")
        weights = self.trainings.includes[training, self.folds] * self._weights
        return sparse.csr_array((values * (weights / weights.sum())) @ values.T)

    @cached_property
    def _training(self) -> list[tuple[Ints, Outcomes]]:
        every = (np.flatnonzero(includes[self.folds]) for includes in self.trainings.includes)
        return [(rows, self.outcomes.take(rows)) for rows in every]

    @cached_property
    def _held(self) -> list[tuple[Ints, Outcomes]]:
        every = (np.flatnonzero(self.folds == fold) for fold in self.trainings.held)
        return [(rows, self.outcomes.take(rows)) for rows in every]

    def _eta(self, coef: Floats) -> Floats:
        """Return (problems, equations, rows), reading only the columns in use if they are few."""
        columns, stacked = self.columns, coef.reshape(len(coef) * self.likelihood.shape[0], -1)
        used = np.flatnonzero(stacked.any(axis=0))
        if len(used) < columns.width // 4:
            columns, stacked = columns.take(used), stacked[:, used]
        return columns.dot(stacked).reshape(len(coef), -1, columns.n_rows)

    @np.errstate(over="ignore", invalid="ignore")  # a point with an infinite loss is turned down
    def evaluate(self, trainings: Ints, coef: Floats, curved: Bools) -> Points:
        """Find the mean loss of each row of `coef` on its training set, by two matrix products."""
        eta = self._eta(coef)
        losses, slopes, hessians = np.empty(len(eta)), np.zeros(eta.shape), []
        for place, training in enumerate(trainings.tolist()):
            rows, outcomes = self._training[training]
            total_weight = self.moments.total_weight[training]
            own = eta[place].take(rows, axis=1)
            loss, score, information = self.likelihood.terms(outcomes, own, curved[place])
            losses[place] = loss.item() / total_weight
            slopes[place][:, rows] = times(score / -total_weight, outcomes.total_weight)
            if curved[place]:
                hessians.append(self._hessian(training, information))
        gradients = self.columns.tdot(slopes.reshape(-1, eta.shape[2])).reshape(len(eta), -1)
        return Points(losses, gradients, hessians)

    def _hessian(self, training: int, information: Floats) -> WorkingSet:
        whole = np.zeros((len(information), self.n_rows))
        shares = self._weights / self.moments.total_weight[training]
        whole[:, self._training[training][0]] = np.where(np.isfinite(information), information, 0.0)
        # With several equations, the information is the classes' probabilities.
        curvature = Curvature(whole * shares, whole * np.sqrt(shares) if len(whole) > 1 else None)
        sizes = np.outer(_roots(curvature.diagonal().sum(axis=1)), self._sizes[training]).ravel()
        return WorkingSet(self.columns, curvature, sizes)

    @cached_property
    def _sizes(self) -> Floats:
        return np.ascontiguousarray(_roots(self.moments.squares))

    def errors(self, trainings: Ints, coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""
        errors = np.empty(len(coef))
        for place, (training, eta) in enumerate(zip(trainings, self._eta(coef), strict=True)):
            rows, outcomes = self._held[training]
            deviance = self.likelihood.held_out_deviance(outcomes, eta.take(rows, axis=1))
            errors[place] = deviance.item() / self.moments.held_weight[training]
        return errors


def _roots(squares: Floats) -> Floats:
    """Return square roots that can be divided by."""
    return np.sqrt(np.where(squares > 0, squares, 1.0))
