"""Rows brought into memory as columns, for designs that are wide, sparse or small."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.data import Loss, Moments, Outcomes, Trainings, by_training
from betahat.solvers.elastic_net.proximal_newton import Point, Request
from betahat.solvers.elastic_net.working_set import Curvature, WorkingSet

_ROWS_AT_ONCE = 256  # which are turned into columns in cache
_CACHED_VALUES = 30_000  # rows times problems
_MOST_PREDICTIONS = 1_000_000  # likewise


@dataclass(frozen=True, eq=False)
class InMemory:
    """`Data` whose passes are products with whole columns."""

    loss: Loss
    trainings: Trainings
    places: Ints  # each column's place in the design
    columns: Columns
    outcomes: Outcomes
    folds: Ints

    @classmethod
    def of(cls, rows: Rows, loss: Loss, trainings: Trainings) -> "InMemory":
        """Encode the rows, in one pass."""

        def piece(block: Block) -> list[tuple[Floats, Ints, object, Outcomes, Ints]]:
            own = loss.outcomes(block), trainings.folds_of(block)
            return [(block.dense, block.places, block.sparse_columns(), *own)]

        blocks, stored, scattered, outcomes, folds = zip(*rows.reduce(piece), strict=True)
        width, used = rows.design.width, np.flatnonzero(stored[0] < rows.design.width)
        dense, end = np.empty((len(used), sum(map(len, folds)))), 0
        for block in blocks:
            start, end = end, end + block.shape[1]
            for first in range(0, len(used), _ROWS_AT_ONCE):
                run = slice(first, first + _ROWS_AT_ONCE)
                dense[run, start:end] = block[used[run]]
        others = np.setdiff1d(np.arange(width), stored[0], assume_unique=True)
        rest = sparse.vstack(scattered, format="csr").T.tocsr()[others] if len(others) else None
        joined = (None if x[0] is None else np.concatenate(x) for x in zip(*outcomes, strict=True))
        places = np.concatenate([stored[0][used], others])
        columns = Columns(dense, rest)
        return cls(loss, trainings, places, columns, Outcomes._make(joined), np.concatenate(folds))

    def only(self, training: int, columns: Columns) -> "InMemory":
        """Return one training set, with other columns."""
        return replace(self, trainings=self.trainings.only(training), columns=columns)

    @property
    def n_rows(self) -> int:
        """How many rows there are in all."""
        return len(self.folds)

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")  # an overflow is refused afterwards
    def moments(self) -> Moments:
        """The means over each training set."""
        mass = np.ones(len(self.folds)) if self.outcomes.mass is None else self.outcomes.mass
        shares = self.trainings.includes[:, self.folds] * mass
        totals, responses = shares.sum(axis=1), self.loss.responses(self.outcomes)
        shares /= totals[:, None]
        return Moments(
            totals,
            np.array([mass[rows].sum() for rows, _ in self._held]),
            self.columns.tdot(shares),
            self.columns.sums_of_squares(shares),
            shares @ responses.T,
            shares @ responses.T**2,
        )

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
        columns, stacked = self.columns, coef.reshape(len(coef) * self.loss.n_equations, -1)
        used = np.flatnonzero(stacked.any(axis=0))
        if len(used) < columns.width // 4:
            columns, stacked = columns.take(used), stacked[:, used]
        return columns.dot(stacked).reshape(len(coef), -1, columns.n_rows)

    def evaluate(self, requests: Sequence[Request]) -> list[Point]:
        """Find the loss and its derivatives for all the requests, with two matrix products."""
        eta = self._eta(np.array([request.coef for request in requests]))
        slopes, found = np.zeros(eta.shape), []
        for (training, _, with_hessian), whole, slope in zip(requests, eta, slopes, strict=True):
            (rows, outcomes), mass = self._training[training], self.moments.mass[training]
            (loss,), (score,) = self.loss.terms(outcomes, whole.take(rows, axis=1)[None])
            hessian = None
            if np.isfinite(loss):
                slope[:, rows] = score / -mass
                hessian = self._hessian(training, whole) if with_hessian else None
            found.append((float(loss / mass), hessian))
        gradients = self.columns.tdot(slopes.reshape(-1, eta.shape[2])).reshape(len(eta), -1)
        return [
            Point(request.coef, loss, gradient, hessian)
            for request, (loss, hessian), gradient in zip(requests, found, gradients, strict=True)
        ]

    def evaluate_stack(
        self, trainings: Ints, coef: Floats, curved: Bools
    ) -> tuple[Floats, Floats, Floats]:
        """Return a stack of losses and gradients, and the Hessians of those that are `curved`."""
        whole, losses, gradients = self.columns.toarray(), np.empty(len(coef)), np.empty(coef.shape)
        hessians = np.empty((*coef.shape, coef.shape[1]))
        length = max(1, _CACHED_VALUES // self.n_rows // self.loss.n_equations)
        for training, own in by_training(trainings):
            (rows, outcomes), mass = self._training[training], self.moments.mass[training]
            columns = whole.take(rows, axis=1)
            for run in np.split(own, range(length, len(own), length)):
                eta = (coef[run].reshape(-1, len(columns)) @ columns).reshape(
                    len(run), -1, len(rows)
                )
                if curved[run].any():
                    curvature = self.loss.curvature(outcomes, eta[curved[run]])
                    hessians[run[curved[run]]] = curvature.products(columns) / mass
                loss, scores = self.loss.terms(outcomes, eta)
                scores[~np.isfinite(loss)] = 0.0
                slopes = scores.reshape(-1, len(rows)) @ columns.T
                losses[run], gradients[run] = loss / mass, slopes.reshape(len(run), -1) / -mass
        return losses, gradients, hessians[curved]

    def _hessian(self, training: int, eta: Floats) -> WorkingSet:
        (rows, outcomes), mass = self._training[training], self.moments.mass[training]
        found = self.loss.curvature(outcomes, eta.take(rows, axis=1))
        curvature = Curvature(np.zeros(eta.shape), None if found.shared is None else eta * 0.0)
        curvature.own[:, rows] = found.own / mass
        if curvature.shared is not None and found.shared is not None:
            curvature.shared[:, rows] = found.shared / np.sqrt(mass)
        squares = np.outer(curvature.diagonal().sum(axis=1), self.moments.squares[training]).ravel()
        return WorkingSet(self.columns, curvature, np.sqrt(np.where(squares > 0, squares, 1.0)))

    def errors(self, trainings: Sequence[int], coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""
        errors, length = np.empty(len(coef)), max(1, _MOST_PREDICTIONS // self.n_rows)
        for start in range(0, len(coef), length):
            eta = self._eta(coef[start : start + length])
            for training, own in by_training(np.array(trainings[start : start + length])):
                rows, outcomes = self._held[training]
                errors[start + own] = self.loss.error(outcomes, eta.take(rows, axis=2)[own])
        return np.asarray(errors / self.moments.held_mass[list(trainings)])
