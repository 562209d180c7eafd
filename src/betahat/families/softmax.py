"""The likelihood of several classes whose log odds are linear.

Coefficients have a row for each class but the baseline. Under a penalty there is no baseline.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import Gram, times, weighted_sum
from betahat.families.family import RowTerms
from betahat.families.loss import (
    LEAST_PROBABILITY,
    Dense,
    Likelihood,
    Outcomes,
    Point,
    Scores,
    SeparatingDirection,
    with_baseline,
)


@dataclass(frozen=True, eq=False)
class SoftmaxLikelihood(Likelihood):
    """The log loss of a multinomial regression.

    Its `terms` take a row of η for every class, any baseline's included. Their information is the
    probabilities, which determine the Hessian.
    """

    class_to_equation: Ints  # counting from 0, which is any baseline
    weight_scale: float = 1.0
    has_baseline: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.class_to_equation) - self.has_baseline, 0

    def numbers_held(self, width: int) -> int:
        return self.shape[0] * (width if _is_stacked(len(self.class_to_equation), width) else 3)

    def outcomes(self, block: Block) -> Outcomes:
        total_weight = times(block.scaled_weights(self.weight_scale), block.counts)
        return Outcomes(self.class_to_equation.take(block.y), total_weight)

    def responses(self, outcomes: Outcomes) -> Floats:
        return np.asarray(outcomes.y == np.arange(len(self.class_to_equation))[:, None], np.float64)

    def terms(self, outcomes: Outcomes, eta: Floats, observed: bool = False) -> RowTerms:
        losses, probabilities = _softmax(outcomes.y, eta)
        scores = (outcomes.y == np.arange(eta.shape[-2])[:, None]) - probabilities
        return RowTerms(weighted_sum(losses, outcomes.total_weight), scores, probabilities)

    def hessian(
        self, block: Block, information: Floats, total_weight: Floats | None
    ) -> "_Pairs | Dense":
        return softmax_information(block, information, total_weight, self.has_baseline)

    def stacked_hessians(
        self, columns: Floats, information: Floats, total_weight: Floats | None
    ) -> Floats:
        return _dense_information(columns, information, total_weight, self.has_baseline)

    def held_out_deviance(self, outcomes: Outcomes, eta: Floats) -> Floats:
        least, most = -np.log([1 - LEAST_PROBABILITY, LEAST_PROBABILITY])
        losses = _softmax(outcomes.y, eta)[0].clip(least, most)
        return np.asarray(2 * weighted_sum(losses, outcomes.total_weight))

    def derivatives(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, information: bool
    ) -> Point:
        total_weight = self.outcomes(block).total_weight
        loss, scores, probabilities = self._terms_in_limit(block, parameters, limit)
        weighted = scores[1:] if total_weight is None else scores[1:] * total_weight
        gradient = -block.tdot(weighted).ravel()
        hessian = self.hessian(block, probabilities, total_weight) if information else None
        return Point(float(loss), gradient, hessian)

    def scores(self, block: Block, parameters: Floats, limit: SeparatingDirection | None) -> Scores:
        residuals = self._terms_in_limit(block, parameters, limit).score[1:]
        weights = block.scaled_weights(self.weight_scale)
        return Scores(times(residuals, weights))

    def seen(self, cells: Block) -> Bools:
        return self.responses(self.outcomes(cells)) > 0

    def probabilities(
        self, cells: Block, coef: Floats, limit: SeparatingDirection | None
    ) -> Floats:
        return self._terms_in_limit(cells, coef, limit).information

    def _terms_in_limit(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None
    ) -> RowTerms:
        eta = log_odds(block, parameters.reshape(self.shape[0], block.width), limit)
        return self.terms(self.outcomes(block), eta)


def _softmax(y: Ints, eta: Floats) -> tuple[Floats, Floats]:
    """Return minus the log probability of each row's class, and all probabilities, in place."""
    eta -= eta.max(axis=-2, keepdims=True)
    by_problem = eta.reshape(*eta.shape[:-2], eta.shape[-2] * len(y))
    own = by_problem.take(y * len(y) + np.arange(len(y)), axis=-1)
    totals = np.exp(eta, out=eta).sum(axis=-2)
    eta /= totals[..., None, :]
    return np.log(totals) - own, eta


def log_odds(block: Block, coef: Floats, limit: SeparatingDirection | None) -> Floats:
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
    has_baseline: bool

    def merge(self, other: "_Pairs") -> "_Pairs":
        return replace(self, grams=tuple(map(Gram.merge, self.grams, other.grams)))

    def matrix(self) -> Floats:
        width, n_equations = self.grams[0].width, self.n_classes - self.has_baseline
        result = np.zeros((n_equations, width, n_equations, width))
        pairs = combinations(range(-self.has_baseline, n_equations), 2)
        for (a, b), gram in zip(pairs, self.grams, strict=True):
            piece = gram.matrix()
            result[b, :, b] += piece
            if a >= 0:
                result[a, :, a] += piece
                result[a, :, b] = result[b, :, a] = -piece
        return result.reshape(n_equations * width, n_equations * width)


def _is_stacked(n_classes: int, width: int) -> bool:
    """Whether `softmax_information` holds every class's copy of the columns at once."""
    return (
        n_classes > tuning.SOFTMAX_PAIRED_CLASSES and width <= tuning.SOFTMAX_WIDE_PRODUCT_COLUMNS
    )


def softmax_information(
    block: Block, probabilities: Floats, weights: Floats | None, has_baseline: bool = True
) -> _Pairs | Dense:
    """Summarise the Hessian of the log loss at (classes, rows) probabilities."""
    if _is_stacked(len(probabilities), block.width):
        return Dense(_dense_information(block.toarray().T, probabilities, weights, has_baseline))
    grams = (block.gram(times(a, b, weights)) for a, b in combinations(probabilities, 2))
    return _Pairs(tuple(grams), len(probabilities), has_baseline)


def _dense_information(
    columns: Floats, probabilities: Floats, weights: Floats | None, has_baseline: bool
) -> Floats:
    """Return the Hessian at (classes, rows) probabilities, or at each of a stack of them."""
    # Where a class is near certain, 1 − p would be all rounding, and the Hessian indefinite.
    others = (1 - np.eye(probabilities.shape[-2]))[has_baseline:] @ probabilities
    probabilities = probabilities[..., has_baseline:, :]
    columns = columns if weights is None else columns * np.sqrt(weights)
    (*stack, n_equations, n_rows), width = probabilities.shape, len(columns)
    stacked = np.multiply(probabilities[..., None, :], columns, order="C")
    flat = stacked.reshape(*stack, n_equations * width, n_rows)
    hessian: Floats = -(flat @ flat.mT)
    stacked *= others[..., None, :]
    diagonal = flat @ columns.T
    for own in (slice(k * width, (k + 1) * width) for k in range(n_equations)):
        hessian[..., own, own] = diagonal[..., own, :]
    return hessian
