"""The likelihood of several classes whose log odds against a baseline are linear.

Coefficients have a row for each class but the baseline.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import Gram, times, total
from betahat.families.loss import (
    Dense,
    Derivatives,
    Likelihood,
    Limit,
    Scores,
    with_baseline,
)

# With more classes than this and few columns, one wide product beats one for each pair of classes.
_FEW_CLASSES = 6
_FEW_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class SoftmaxLikelihood(Likelihood):
    """The log loss of a multinomial regression."""

    class_to_equation: Ints  # counting from 1; the baseline has 0
    weight_scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.class_to_equation) - 1, 0

    def numbers_held(self, width: int) -> int:
        return self.shape[0] * (width if is_stacked(len(self.class_to_equation), width) else 3)

    def derivatives(
        self, block: Block, parameters: Floats, limit: Limit | None, information: bool
    ) -> Derivatives:
        mass = times(block.scaled_weights(self.weight_scale), block.counts)
        losses, probabilities, observed = self._evaluate(block, parameters, limit)
        pairs = softmax_information(block, probabilities, mass) if information else None
        probabilities.reshape(-1)[observed] -= 1
        gradient = block.tdot(probabilities[1:] if mass is None else probabilities[1:] * mass)
        return Derivatives(total(losses, mass), gradient.ravel(), pairs)

    def scores(self, block: Block, parameters: Floats, limit: Limit | None) -> Scores:
        residuals = (self.seen(block) - self._evaluate(block, parameters, limit)[1])[1:]
        weights = block.scaled_weights(self.weight_scale)
        return Scores(residuals if weights is None else residuals * weights)

    def seen(self, cells: Block) -> Bools:
        equations = self.class_to_equation
        return np.asarray(equations.take(cells.y) == np.arange(len(equations))[:, None])

    def probabilities(self, cells: Block, coef: Floats, limit: Limit | None) -> Floats:
        return self._evaluate(cells, coef, limit)[1]

    def _evaluate(
        self, block: Block, parameters: Floats, limit: Limit | None
    ) -> tuple[Floats, Floats, Ints]:
        """Return each row's loss, the probabilities, and where among those its own class is."""
        scores = log_odds(block, parameters.reshape(self.shape[0], block.width), limit)
        observed = self.class_to_equation.take(block.y) * len(block) + np.arange(len(block))
        scores -= scores.max(axis=0)
        own = scores.take(observed)
        np.exp(scores, out=scores)
        sums = scores.sum(axis=0)
        scores /= sums
        return np.log(sums) - own, scores, observed


def log_odds(block: Block, coef: Floats, limit: Limit | None) -> Floats:
    """Return (classes, rows) log odds against the baseline; -inf for a class that is ruled out."""
    # A ROC curve of two classes must see equal rows as tied.
    scores = with_baseline(block.dot(coef, keep_ties=len(coef) == 1))
    if limit:
        scores[limit.excluded(block)] = -np.inf
    return scores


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


def is_stacked(n_classes: int, width: int) -> bool:
    """Whether `softmax_information` holds every class's copy of the columns at once."""
    return n_classes > _FEW_CLASSES and width <= _FEW_COLUMNS


def softmax_information(
    block: Block, probabilities: Floats, weights: Floats | None
) -> _Pairs | Dense:
    """Summarise the Hessian of the log loss at (classes, rows) probabilities."""
    n_classes, width = len(probabilities), block.width
    if not is_stacked(n_classes, width):
        pairs = combinations(probabilities, 2)
        return _Pairs(tuple(block.gram(times(a, b, weights)) for a, b in pairs), n_classes)
    columns = block.toarray().T if weights is None else block.toarray().T * np.sqrt(weights)
    stacked = probabilities[1:, None] * columns
    flat = stacked.reshape(-1, len(block))
    hessian = -(flat @ flat.T)
    stacked *= 1 - probabilities[1:, None]
    each = np.arange(n_classes - 1)
    blocks = hessian.reshape(n_classes - 1, width, n_classes - 1, width)
    blocks[each, :, each] = (flat @ columns.T).reshape(n_classes - 1, width, width)
    return Dense(hessian)
