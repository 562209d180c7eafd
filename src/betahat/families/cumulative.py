"""The likelihood of ordered classes, which cutpoints divide along one linear predictor.

The probability of class k or a lower one is F(cut_k − η), where F is the inverse link. The first
cutpoint is held at zero and η has an intercept, so the other cutpoints are the extra parameters.
"""

from dataclasses import dataclass, replace

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.design.block import Coded, Gram, times, total
from betahat.families.links import Link
from betahat.families.loss import Likelihood, Point, Scores, SeparatingDirection


@dataclass(frozen=True, eq=False)
class _Information:
    """The Hessian in parts: coefficients, coefficients by cutpoints, and cutpoints."""

    gram: Gram
    across: Floats
    cuts: Floats

    def merge(self, other: "_Information") -> "_Information":
        return _Information(
            self.gram.merge(other.gram), self.across + other.across, self.cuts + other.cuts
        )

    def matrix(self) -> Floats:
        return np.block([[self.gram.matrix(), self.across.T], [self.across, self.cuts]])


@dataclass(frozen=True, eq=False)
class CumulativeLikelihood(Likelihood):
    """The log loss of an ordinal regression."""

    link: Link
    n_classes: int
    weight_scale: float = 1.0

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.n_classes - 2

    def numbers_held(self, width: int) -> int:
        return 20

    def distances(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, cuts: Ints
    ) -> Floats:
        """Return cutpoints less η. `cuts` numbers them from 1, with rows along its last axis.

        Numbers 0 and `n_classes` are the two infinities.
        """
        eta = block.dot(parameters[: block.width])
        if block.offset is not None:
            eta += block.offset
        cutpoints = np.concatenate([[-np.inf, 0.0], parameters[block.width :], [np.inf]])
        distances: Floats = cutpoints.take(cuts) - eta
        if limit:
            coef, extra = np.split(limit.direction[0], [block.width])
            drift = np.concatenate([[-np.inf, 0.0], extra, [np.inf]]).take(cuts) - block.dot(coef)
            moving = np.abs(drift) > limit.tolerance
            distances[moving] = np.copysign(np.inf, drift[moving])
        return self.link.limited(distances)

    def class_probabilities(self, distances: Floats) -> Floats:
        """Return the probability between each pair of successive cutpoints."""
        return self._between(distances, self.link.inverse(distances))

    def _between(self, distances: Floats, below: Floats) -> Floats:
        above = self.link.complement(distances)
        # Subtracting within the nearer tail keeps the digits of small probabilities.
        return np.where(below[:-1] > 0.5, above[:-1] - above[1:], below[1:] - below[:-1])

    @np.errstate(all="ignore")
    def derivatives(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, information: bool
    ) -> Point:
        total_weight = times(block.scaled_weights(self.weight_scale), block.counts)
        probability, slopes, bends = self._rows(block, parameters, limit, information)
        loss = -total(np.log(probability), total_weight)
        if not np.isfinite(loss):  # the cutpoints are out of order
            loss, slopes, bends = np.inf, np.zeros_like(slopes), np.zeros_like(slopes)
        lower, upper = times(slopes, total_weight)
        gradient = np.append(block.tdot(upper - lower), self._by_cut(block.y, lower, -upper))
        if not information:
            return Point(loss, gradient, None)
        both = -lower * slopes[1]
        bends = times(bends, total_weight)
        low, high = lower * slopes[0] + bends[0], upper * slopes[1] - bends[1]
        from_below = block.group_sums(block.y, self.n_classes, high + both)[1:-1]
        from_above = block.group_sums(block.y, self.n_classes, low + both)[2:]
        neighbours = np.diag(np.bincount(block.y, both, self.n_classes)[2:-1], 1)
        cuts = np.diag(self._by_cut(block.y, low, high))
        if len(cuts):
            cuts += neighbours + neighbours.T
        gram = block.gram(np.maximum(low + high + 2 * both, 0.0))
        return Point(loss, gradient, _Information(gram, -(from_below + from_above), cuts))

    def scores(self, block: Block, parameters: Floats, limit: SeparatingDirection | None) -> Scores:
        slopes = self._rows(block, parameters, limit, False)[1]
        weights = block.scaled_weights(self.weight_scale)
        lower, upper = times(slopes, weights)
        classes_below = np.arange(1, self.n_classes - 1)[:, None]
        extra = upper * (block.y == classes_below) - lower * (block.y == classes_below + 1)
        return Scores((lower - upper)[None], extra)

    def _rows(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, curvature: bool
    ) -> tuple[Floats, Floats, Floats]:
        """Return each row's probability, and F's slope and any curvature over it at both cuts."""
        distances = self.distances(block, parameters, limit, np.array([block.y, block.y + 1]))
        below = self.link.inverse(distances)
        probability = self._between(distances, below)[0]
        slopes = self.link.slope(distances, below) / probability
        bends = self.link.curvature(distances, below) / probability if curvature else slopes
        return probability, slopes, bends

    def _by_cut(self, y: Ints, as_lower: Floats, as_upper: Floats) -> Floats:
        """Sum values over the rows that each extra cutpoint bounds from below, and from above."""
        size = self.n_classes
        return np.asarray(
            np.bincount(y, as_lower, size)[2:] + np.bincount(y, as_upper, size)[1:-1], np.float64
        )

    # A row is two cells: it is above its lower cutpoint, and not above its upper one.

    def cells(self, block: Block) -> Block:
        lower, upper = np.flatnonzero(block.y > 0), np.flatnonzero(block.y < self.n_classes - 1)
        cells = block.take(np.concatenate([lower, upper]))
        is_above = np.arange(len(cells)) < len(lower)
        width = block.width + self.shape[1]
        places = np.append(width, np.arange(block.width, width))
        cuts = Coded(cells.y - is_above, np.full(len(cells), -1.0), places)
        cells = cells.moved(np.append(np.arange(block.width), width), width)
        return replace(cells, coded=(*cells.coded, cuts), y=is_above)

    def seen(self, cells: Block) -> Bools:
        return np.array([~cells.y, cells.y])

    def probabilities(
        self, cells: Block, coef: Floats, limit: SeparatingDirection | None
    ) -> Floats:
        distances = -cells.dot(coef[0]) - (0.0 if cells.offset is None else cells.offset)
        distances = self.link.limited(distances)
        probabilities = np.array([self.link.inverse(distances), self.link.complement(distances)])
        return np.where(limit.excluded(cells), 0.0, probabilities) if limit else probabilities
