"""The log loss of logistic models with two or more classes, and its derivatives, for one block.

Class 0 is the baseline, and coefficients have a row for each other class.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import Gram, times, total
from betahat.models.model import softmax

_LARGEST_EXPONENT = 700.0
_GROUP = 16
# With more classes than this and few columns, one wide product beats one for each pair of classes.
_FEW_CLASSES = 6
_FEW_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class Limit:
    """A direction along which the coefficients go to infinity."""

    direction: Floats  # (equations, columns)
    tolerance: float  # scores along it that differ by less are tied

    def excluded(self, block: Block) -> Bools:
        """Mark, as (classes, rows), where the probability goes to zero."""
        scores = with_baseline(block.dot(self.direction))
        return np.asarray(scores < scores.max(axis=0) - self.tolerance)


class Terms(NamedTuple):
    """A block's share of the loss and its derivatives."""

    loss: float
    gradient: Floats
    curvature: Any  # has `matrix()`; None unless asked for


@dataclass(frozen=True, eq=False)
class Likelihood:
    """How a block's responses meet the equations."""

    class_to_equation: Ints  # each class code's place, with the baseline at 0

    def seen(self, block: Block) -> Bools:
        """Mark, as (classes, rows), the classes that occur in each row."""
        if block.trials is not None:
            return np.array([block.y < block.trials, block.y > 0])
        return np.asarray(
            self.class_to_equation.take(block.y) == np.arange(len(self.class_to_equation))[:, None]
        )

    def terms(self, block: Block, coef: Floats, limit: Limit | None, hessian: bool) -> Terms:
        """Evaluate a block."""
        if len(self.class_to_equation) == 2:
            loss, residuals, variances = self.binomial(block, coef[0], limit)
            gradient = -block.tdot(residuals if block.counts is None else residuals * block.counts)
            gram = block.gram(times(variances, block.counts)) if hessian else None
            return Terms(loss, gradient, gram)
        scores = log_odds(block, coef, limit)
        observed = self.class_to_equation.take(block.y) * len(block) + np.arange(len(block))
        scores -= scores.max(axis=0)
        own = scores.take(observed)
        np.exp(scores, out=scores)
        sums = scores.sum(axis=0)
        scores /= sums
        pairs = curvature(block, scores, block.counts) if hessian else None
        scores.reshape(-1)[observed] -= 1
        gradient = block.tdot(scores[1:] if block.counts is None else scores[1:] * block.counts)
        return Terms(total(np.log(sums) - own, block.counts), gradient.ravel(), pairs)

    def binomial(
        self, block: Block, coef: Floats, limit: Limit | None
    ) -> tuple[float, Floats, Floats]:
        """Return the loss, and for one copy of each row its residual and variance."""
        eta = block.dot(coef)
        if block.offset is not None:
            eta += block.offset
        if limit:
            excluded = limit.excluded(block)
            eta[excluded[0]], eta[excluded[1]] = _LARGEST_EXPONENT, -_LARGEST_EXPONENT
        if block.trials is None:
            toward = np.array([-1.0, 1.0])[self.class_to_equation].take(block.y)
            eta *= toward
            loss, residuals, variances = _one_side(eta, block.counts)
            residuals *= toward
        else:
            failures = block.trials - block.y
            lost_down, up, _ = _one_side(-eta, times(failures, block.counts))
            lost_up, down, variances = _one_side(eta, times(block.y, block.counts))
            loss, residuals = lost_up + lost_down, block.y * down - failures * up
            variances *= block.trials
        if limit:
            settled = excluded.any(axis=0)
            residuals[settled] = variances[settled] = 0.0
        return loss, residuals, variances


def _one_side(log_odds: Floats, weights: Floats | None) -> tuple[float, Floats, Floats]:
    """From the log odds of what happened, which are overwritten: the loss, 1 - p and p(1 - p).

    Nothing is subtracted, so rows that are fitted almost perfectly keep their digits.
    """
    worst = -float(log_odds.min())
    loss = 0.0
    if worst > _LARGEST_EXPONENT:
        loss = total(np.maximum(-_LARGEST_EXPONENT - log_odds, 0.0), weights)
        np.maximum(log_odds, -_LARGEST_EXPONENT, out=log_odds)
    wrong = np.exp(np.negative(log_odds, out=log_odds), out=log_odds)
    inverse = wrong + 1
    grouped = 0
    if weights is None and (worst + 1) * _GROUP < _LARGEST_EXPONENT:
        # Logarithms are slow, so take one for each product of several rows.
        grouped = len(inverse) // _GROUP * _GROUP
        loss += float(np.log(inverse[:grouped].reshape(_GROUP, -1).prod(axis=0)).sum())
    loss += total(np.log1p(wrong[grouped:]), weights)
    wrong /= inverse
    return loss, wrong, np.divide(wrong, inverse, out=inverse)


def with_baseline(scores: Floats) -> Floats:
    """Put the baseline's row of zeros above (equations, rows) scores."""
    return np.vstack([np.zeros(scores.shape[1]), scores])


def log_odds(block: Block, coef: Floats, limit: Limit | None) -> Floats:
    """Return (classes, rows) log odds against the baseline; -inf for a class that is ruled out."""
    # A ROC curve of two classes must see equal rows as tied.
    scores = with_baseline(block.dot(coef, keep_ties=len(coef) == 1))
    if block.offset is not None:
        scores[1:] += block.offset
    if limit:
        scores[limit.excluded(block)] = -np.inf
    return scores


def probabilities(block: Block, coef: Floats, limit: Limit | None) -> Floats:
    """Return (classes, rows) probabilities."""
    return softmax(log_odds(block, coef, limit))


@dataclass(frozen=True, eq=False)
class _Pairs:
    """Cross-products weighted by p_k p_l for each pair of classes, which make up the Hessian."""

    grams: tuple[Gram, ...]
    n_classes: int

    def merge(self, other: "_Pairs") -> "_Pairs":
        return _Pairs(tuple(map(Gram.merge, self.grams, other.grams)), self.n_classes)

    def matrix(self) -> Floats:
        width, n_equations = self.grams[0].width, self.n_classes - 1
        result = np.zeros((n_equations, width, n_equations, width))
        for (a, b), gram in zip(combinations(range(-1, n_equations), 2), self.grams, strict=True):
            piece = gram.matrix()
            result[b, :, b] += piece
            if a >= 0:
                result[a, :, a] += piece
                result[a, :, b] = result[b, :, a] = -piece
        return result.reshape(n_equations * width, n_equations * width)


@dataclass(frozen=True, eq=False)
class _Whole:
    """The Hessian itself."""

    hessian: Floats

    def merge(self, other: "_Whole") -> "_Whole":
        return _Whole(self.hessian + other.hessian)

    def matrix(self) -> Floats:
        return self.hessian


def is_stacked(n_classes: int, width: int) -> bool:
    """Whether `curvature` holds every class's copy of the columns at once."""
    return n_classes > _FEW_CLASSES and width <= _FEW_COLUMNS


def curvature(block: Block, chances: Floats, weights: Floats | None) -> _Pairs | _Whole:
    """Summarise the Hessian of the log loss at (classes, rows) probabilities."""
    n_classes, width = len(chances), block.width
    if not is_stacked(n_classes, width):
        pairs = combinations(chances, 2)
        return _Pairs(tuple(block.gram(times(a, b, weights)) for a, b in pairs), n_classes)
    columns = block.toarray().T if weights is None else block.toarray().T * np.sqrt(weights)
    stacked = chances[1:, None] * columns
    flat = stacked.reshape(-1, len(block))
    hessian = -(flat @ flat.T)
    stacked *= 1 - chances[1:, None]
    each = np.arange(n_classes - 1)
    blocks = hessian.reshape(n_classes - 1, width, n_classes - 1, width)
    blocks[each, :, each] = (flat @ columns.T).reshape(n_classes - 1, width, width)
    return _Whole(hessian)
