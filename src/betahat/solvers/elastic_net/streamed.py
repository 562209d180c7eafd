"""Rows that are read again for each pass, and summarised by cross-products."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints, rows_by_code
from betahat.design import Block, Rows
from betahat.design.block import Gram, times, weighted_sum
from betahat.design.rows import Reduce
from betahat.engine import merge
from betahat.families.loss import Likelihood, Outcomes
from betahat.solvers.elastic_net.data import Moments, TrainingSets
from betahat.solvers.newton import Points


class Streamed:
    """`Data` that holds no rows. Making it takes one pass."""

    @np.errstate(over="ignore", invalid="ignore")  # an overflow is refused afterwards
    def __init__(self, rows: Rows, likelihood: Likelihood, trainings: TrainingSets) -> None:
        self.rows, self.likelihood, self.trainings = rows, likelihood, trainings
        width = rows.design.width
        self.places, self.n_rows = np.arange(width), rows.census.n_rows
        found = rows.reduce(partial(_fold_products, likelihood, trainings))
        every = [found[fold] for fold in range(trainings.includes.shape[1])]
        # Each fold's cross-products of X, ones if it has none, and for least squares the response.
        self.by_fold = np.array([gram.matrix() for gram, _ in every])
        # Sums of the other folds, since taking one from the total could cancel.
        includes = trainings.includes * 1.0
        self.products = np.tensordot(includes, self.by_fold, 1)
        ones = 0 if rows.design.intercept else width
        total_weight = self.products[:, ones, ones].copy()
        self.products /= total_weight[:, None, None]
        responses = np.tensordot(includes / total_weight[:, None], [sums for _, sums in every], 1)
        self.moments = Moments(
            total_weight,
            np.where(trainings.held < 0, 0.0, self.by_fold[trainings.held, ones, ones]),
            self.products[:, ones, :width],
            self.products.diagonal(axis1=1, axis2=2)[:, :width],
            responses[:, 0],
            responses[:, 1],
        )

    def random_products(self, rng: np.random.Generator) -> Floats:
        """Do as `InMemory.random_products`, with a random mix of the columns themselves."""
        squares, width = self.moments.squares, len(self.places)
        mixes = rng.standard_normal(width) / np.sqrt(np.where(squares > 0, squares, 1.0))
        return np.asarray((self.products[:, :width, :width] @ mixes[..., None])[..., 0])

    def products_of(self, training: int, columns: Ints) -> Any:
        """Return a set's mean cross-products of some columns, in order, as a `csr_array`."""
        return csr_array(self.products[training][np.ix_(columns, columns)])

    @cached_property
    def _reduce(self) -> Reduce:
        return self.rows.cached_reduce()

    def evaluate(self, trainings: Ints, coef: Floats, curved: Bools) -> Points:
        """Find the mean loss of each row of `coef` on its training set, in one pass."""
        groups, includes = rows_by_code(trainings), self.trainings.includes
        work = [(includes[k], coef[own], curved[own]) for k, own in groups]
        found = self._reduce(partial(_derivatives, self.likelihood, self.trainings, work))
        losses, gradients = np.empty(len(coef)), np.empty(coef.shape)
        hessians = np.empty((np.count_nonzero(curved), coef.shape[1], coef.shape[1]))
        slots = np.cumsum(curved) - 1
        for (training, own), (loss, score, summaries) in zip(groups, found, strict=True):
            total_weight = self.moments.total_weight[training]
            losses[own], gradients[own] = loss / total_weight, score / -total_weight
            if summaries is not None:
                is_stack = isinstance(summaries, np.ndarray)
                matrices = summaries if is_stack else [each.matrix() for each in summaries]
                hessians[slots[own[curved[own]]]] = np.divide(matrices, total_weight)
        return Points(losses, gradients, hessians)

    def evaluate_by_fold(self, coef: Floats) -> Points:
        """Evaluate all of `coef` on each set but the first in turn, for the cost of only one."""
        includes, plain = self.trainings.includes, np.zeros(len(coef), bool)
        work = [(fold, coef, plain) for fold in np.eye(includes.shape[1], dtype=bool)]
        found = self._reduce(partial(_derivatives, self.likelihood, self.trainings, work))
        shares = (includes / self.moments.total_weight[:, None])[1:]
        losses, scores = (np.tensordot(shares, [own[k] for own in found], 1) for k in (0, 1))
        return Points(losses.ravel(), -scores.reshape(-1, coef.shape[1]))

    def errors(self, trainings: Ints, coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""
        groups, errors = rows_by_code(trainings), np.empty(len(coef))
        work = [(self.trainings.held[k], coef[own]) for k, own in groups]
        rows = self.rows.reserve(len(coef) * self.likelihood.shape[0] // len(groups))
        found = rows.reduce(partial(_errors, self.likelihood, self.trainings, work))
        for (training, own), sums in zip(groups, found, strict=True):
            errors[own] = sums / self.moments.held_weight[training]
        return errors


@np.errstate(over="ignore", invalid="ignore")
def _fold_products(likelihood: Likelihood, trainings: TrainingSets, block: Block) -> dict[int, Any]:
    outcomes = likelihood.outcomes(block)
    if block.places[0] == block.width:
        block = block.with_stored([0])
    if likelihood.is_quadratic:
        block = block.with_response()

    def summary(block: Block, own: Outcomes) -> tuple[Gram, Floats]:
        responses = likelihood.responses(own)
        return block.gram(own.total_weight), weighted_sum(
            np.array([responses, responses**2]), own.total_weight
        )

    if trainings.assign is None:
        return {0: summary(block, outcomes)}
    folds = rows_by_code(trainings.folds_of(block))
    return {fold: summary(block.take(own), outcomes.take(own)) for fold, own in folds}


def _eta(block: Block, coef: Floats) -> Floats:
    """Return (problems, equations, rows)."""
    return block.dot(coef.reshape(-1, block.width)).reshape(len(coef), -1, len(block))


def _derivatives(
    likelihood: Likelihood, trainings: TrainingSets, work: Sequence[Any], block: Block
) -> tuple[Any, ...]:
    """For each set of folds: its problems' losses, scores, and any summaries of their Hessians."""
    folds, outcomes, found = trainings.folds_of(block), likelihood.outcomes(block), []
    for includes, coef, curved in work:
        rows, total = np.flatnonzero(includes[folds]), None
        step = max(
            tuning.STREAMED_RUN_ROWS,
            tuning.STREAMED_RUN_VALUES // (len(coef) * likelihood.shape[0]),
        )
        for start in range(0, len(rows), step):
            run = rows[start : start + step]
            part = block if len(run) == len(block) else block.take(run)
            total = merge(total, _sums(likelihood, part, outcomes.take(run), coef, curved))
        found.append(total)
    return tuple(found)


@np.errstate(over="ignore", invalid="ignore")  # a point with an infinite loss is turned down
def _sums(
    likelihood: Likelihood, block: Block, outcomes: Outcomes, coef: Floats, curved: Bools
) -> tuple[Floats, Floats, Any]:
    losses, scores, information = likelihood.terms(outcomes, _eta(block, coef), bool(curved.any()))
    hessians: Any = None
    if len(information := information[curved]):
        information[~np.isfinite(information)] = 0.0
        if coef.shape[1] <= tuning.STACKED_COEFFICIENTS:
            hessians = likelihood.stacked_hessians(
                block.toarray().T, information, outcomes.total_weight
            )
        else:
            hessians = tuple(
                likelihood.hessian(block, own, outcomes.total_weight) for own in information
            )
    weighted: Any = times(scores.reshape(-1, len(block)), outcomes.total_weight)
    return losses.ravel(), block.tdot(weighted).reshape(coef.shape), hessians


def _errors(
    likelihood: Likelihood, trainings: TrainingSets, work: Sequence[Any], block: Block
) -> tuple[Any, ...]:
    folds, outcomes = trainings.folds_of(block), likelihood.outcomes(block)
    return tuple(
        likelihood.held_out_deviance(outcomes.take(rows), _eta(block.take(rows), coef))
        if len(rows)
        else None
        for fold, coef in work
        for rows in [np.flatnonzero(folds == fold)]
    )
