"""Rows that are read again for each pass, and summarised by cross-products."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.design import Block, Rows
from betahat.design.block import Gram
from betahat.engine import merge
from betahat.solvers.elastic_net.data import Loss, Moments, Outcomes, Trainings, by_training
from betahat.solvers.elastic_net.dense_hessian import Tabulated
from betahat.solvers.elastic_net.proximal_newton import Point, Request

# Blocks are cut into runs for which a number for each row and problem stays in cache.
_CACHED_VALUES, _FEWEST_ROWS = 100_000, 256


class Streamed:
    """`Data` that holds no rows. Making it takes one pass."""

    @np.errstate(over="ignore", invalid="ignore")  # an overflow is refused afterwards
    def __init__(self, rows: Rows, loss: Loss, trainings: Trainings) -> None:
        self.rows, self.loss, self.trainings = rows, loss, trainings
        width = rows.design.width
        self.places, self.n_rows = np.arange(width), rows.census.n_rows
        found = rows.reduce(partial(_fold_products, loss, trainings))
        every = [found[fold] for fold in range(trainings.includes.shape[1])]
        # Each fold's cross-products of X, ones if it has none, and for least squares the response.
        self.by_fold = np.array([gram.matrix() for gram, _ in every])
        # Sums of the other folds, since taking one from the total could cancel.
        includes = trainings.includes * 1.0
        self.products = np.tensordot(includes, self.by_fold, 1)
        ones = 0 if rows.design.intercept else width
        mass = self.products[:, ones, ones].copy()
        self.products /= mass[:, None, None]
        responses = np.tensordot(includes / mass[:, None], [sums for _, sums in every], 1)
        self.moments = Moments(
            mass,
            np.where(trainings.held < 0, 0.0, self.by_fold[trainings.held, ones, ones]),
            self.products[:, ones, :width],
            self.products.diagonal(axis1=1, axis2=2)[:, :width],
            responses[:, 0],
            responses[:, 1],
        )

    def evaluate(self, requests: Sequence[Request]) -> list[Point]:
        """Find the loss and its derivatives for all the requests, in one pass."""
        sets, coef, curved = (np.array(column) for column in zip(*requests, strict=True))
        groups = by_training(sets)
        work = [
            (self.trainings.includes[k], self._shaped(coef[own]), curved[own]) for k, own in groups
        ]
        summarize = partial(_derivatives, self.loss, self.trainings, work)
        found = self.rows.reduce(summarize)
        points: dict[int, Point] = {}
        for (training, own), (losses, scores, grams) in zip(groups, found, strict=True):
            mass = self.moments.mass[training]
            matrices = (_assembled(pieces, self.loss.n_equations) / mass for pieces in grams)
            for place, loss, score in zip(own, losses, scores, strict=True):
                hessian = Tabulated(next(matrices)) if curved[place] else None
                points[place] = Point(coef[place], loss / mass, score.ravel() / -mass, hessian)
        return [points[place] for place in range(len(requests))]

    def evaluate_by_fold(self, coef: Floats) -> list[Point]:
        """Evaluate each row of `coef` on each set but the first, for the cost of only one set."""
        includes, plain = self.trainings.includes, np.zeros(len(coef), bool)
        work = [(fold, self._shaped(coef), plain) for fold in np.eye(includes.shape[1], dtype=bool)]
        found = self.rows.reduce(partial(_derivatives, self.loss, self.trainings, work))
        shares = (includes / self.moments.mass[:, None])[1:]
        losses, scores = (np.tensordot(shares, [own[k] for own in found], 1) for k in (0, 1))
        return [
            Point(own, loss, -score.ravel(), None)
            for place, own in enumerate(coef)
            for loss, score in zip(losses[:, place], scores[:, place], strict=True)
        ]

    def errors(self, trainings: Sequence[int], coef: Floats) -> Floats:
        """Return the mean error of each row of `coef`, on the fold that its set leaves out."""
        groups, errors = by_training(np.array(trainings)), np.empty(len(coef))
        work = [(self.trainings.held[k], self._shaped(coef[own])) for k, own in groups]
        rows = self.rows.reserve(len(coef) * self.loss.n_equations // len(groups))
        found = rows.reduce(partial(_errors, self.loss, self.trainings, work))
        for (training, own), sums in zip(groups, found, strict=True):
            errors[own] = sums / self.moments.held_mass[training]
        return errors

    def _shaped(self, coef: Floats) -> Floats:
        return coef.reshape(len(coef), self.loss.n_equations, len(self.places))


@np.errstate(over="ignore", invalid="ignore")
def _fold_products(loss: Loss, trainings: Trainings, block: Block) -> dict[int, Any]:
    outcomes = loss.outcomes(block)
    if block.places[0] == block.width:
        block = block.with_stored([0])
    if loss.is_quadratic:
        block = block.with_response()

    def summary(block: Block, own: Outcomes) -> tuple[Gram, Floats]:
        responses = loss.responses(own)
        return block.gram(own.mass), own.total(np.array([responses, responses**2]))

    if trainings.partition is None:
        return {0: summary(block, outcomes)}
    folds = trainings.partition.split(block)
    return {fold: summary(block.take(own), outcomes.take(own)) for fold, own in folds}


def _eta(block: Block, coef: Floats) -> Floats:
    return block.dot(coef.reshape(-1, block.width)).reshape(*coef.shape[:2], len(block))


def _derivatives(
    loss: Loss, trainings: Trainings, work: Sequence[Any], block: Block
) -> tuple[Any, ...]:
    """For each set of folds: its problems' losses, scores, and any pieces of their Hessians."""
    folds, outcomes, found = trainings.folds_of(block), loss.outcomes(block), []
    for includes, coef, curved in work:
        rows, total = np.flatnonzero(includes[folds]), None
        step = max(_FEWEST_ROWS, _CACHED_VALUES // (len(coef) * loss.n_equations))
        for start in range(0, len(rows), step):
            run = rows[start : start + step]
            part = block if len(run) == len(block) else block.take(run)
            total = merge(total, _sums(loss, part, outcomes.take(run), coef, curved))
        found.append(total)
    return tuple(found)


def _sums(loss: Loss, block: Block, outcomes: Outcomes, coef: Floats, curved: Bools) -> Any:
    eta = _eta(block, coef)
    grams = tuple(tuple(_grams(loss, block, outcomes, own)) for own in eta[curved])
    losses, scores = loss.terms(outcomes, eta)
    scores[~np.isfinite(losses)] = 0.0
    return losses, block.tdot(scores.reshape(-1, len(block))).reshape(coef.shape), grams


def _grams(loss: Loss, block: Block, outcomes: Outcomes, eta: Floats) -> Iterator[Gram]:
    """Yield one equation's cross-products; or for classes, those of each pair of equations."""
    own, shared = loss.curvature(outcomes, eta)
    if shared is None:
        yield block.gram(own[0])
    else:
        yield from (block.gram(left * right) for left, right in combinations(shared, 2))


def _assembled(grams: Sequence[Gram], n_equations: int) -> Floats:
    if n_equations == 1:
        return grams[0].matrix()
    width = grams[0].width
    hessian = np.zeros((n_equations, width, n_equations, width))
    # Probabilities add up to one, so each row of blocks adds up to zero.
    for (left, right), gram in zip(combinations(range(n_equations), 2), grams, strict=True):
        matrix = gram.matrix()
        hessian[left, :, right] = hessian[right, :, left] = -matrix
        hessian[left, :, left] += matrix
        hessian[right, :, right] += matrix
    return hessian.reshape(n_equations * width, -1)


def _errors(loss: Loss, trainings: Trainings, work: Sequence[Any], block: Block) -> tuple[Any, ...]:
    folds, outcomes = trainings.folds_of(block), loss.outcomes(block)
    return tuple(
        loss.error(outcomes.take(rows), _eta(block.take(rows), coef)) if len(rows) else None
        for fold, coef in work
        for rows in [np.flatnonzero(folds == fold)]
    )
