"""The likelihood of one linear equation under a family and its link."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Bools, Floats
from betahat.design import Block
from betahat.design.block import Gram, times
from betahat.families.family import Family, RowTerms
from betahat.families.loss import (
    LEAST_PROBABILITY,
    Likelihood,
    Outcomes,
    Point,
    Scores,
    SeparatingDirection,
)

_BARRIERS = (1e-2, 1e-4, 1e-6, 1e-8)
# The least curvature that Newton's method takes a row to have, as a share of the expected one.
_LEAST_CURVATURE, _LEAST_AT_BARRIER = 1e-3, 1e-6


class Residuals(NamedTuple):
    """The residuals of one copy of each row, with its weight allowed for."""

    deviance: Floats
    pearson: Floats


@dataclass(frozen=True, eq=False)
class FamilyLikelihood(Likelihood):
    """Half the deviance of a generalised linear model."""

    family: Family
    event: int | None = None  # the class code that is a success, for a response of classes
    weight_scale: float = 1.0  # multiplies each weight
    # What the solver needs to know of the response:
    typical_mean: float = np.nan
    meets_boundary: bool = False  # some response lies on the family's boundary
    barrier: float = 0.0  # how far those are moved towards the typical mean, which repels the fit

    @property
    def is_exact(self) -> bool:
        return self.family.is_canonical or self.barrier > 0

    @property
    def is_convex(self) -> bool:
        return self.family.is_convex

    @property
    def is_restricted(self) -> bool:
        return self.family.is_restricted

    @property
    def eta_unit(self) -> float:
        if np.isfinite(self.family.means[1]):
            return 1.0
        mean, link = np.array([self.typical_mean]), self.family.link
        return float(np.abs(mean / link.slope(link.apply(mean), mean))[0])

    def typical_information(self, constants: Floats) -> float | None:
        mean = np.array([self.typical_mean])
        terms = self.family.terms(mean, self.family.link.apply(mean))
        return float(terms.information[0]) * self.weight_scale

    def response(self, block: Block) -> Array:
        """Return the response as the family takes it: numbers, shares of the trials or booleans."""
        if block.trials is not None:
            return np.asarray(block.y / block.trials)
        return block.y if self.event is None else np.asarray(block.y == self.event)

    def weights(self, block: Block) -> Floats | None:
        """Return the weight of one copy of each row, its trials included."""
        return times(block.scaled_weights(self.weight_scale), block.trials)

    def eta(self, block: Block, coef: Floats, limit: SeparatingDirection | None) -> Floats:
        """Return the linear predictor; infinite in rows that are separated."""
        eta = block.dot(coef)
        if block.offset is not None:
            eta += block.offset
        return to_limit(eta, limit.scores(block)[0], limit.tolerance) if limit else eta

    def outcomes(self, block: Block) -> Outcomes:
        total_weight = times(self.weights(block), block.counts)
        return Outcomes(self.response(block), total_weight, block.offset)

    def responses(self, outcomes: Outcomes) -> Floats:
        return np.asarray(outcomes.y, np.float64)[None]

    def terms(self, outcomes: Outcomes, eta: Floats, observed: bool = False) -> RowTerms:
        y, total_weight, offset = outcomes
        if offset is not None:
            eta += offset
        if self.barrier:
            y = y + np.isin(y, self.family.boundary) * self.barrier * (self.typical_mean - y)
        elif self.is_exact or not observed:
            return self.family.terms(y, eta, total_weight)
        # Near the boundary too, since the expected information is far from a barrier's curvature.
        curvature = self.family.observed_information(y, eta)
        loss, score, expected = self.family.terms(y, eta, total_weight)
        least = _LEAST_AT_BARRIER if self.barrier else _LEAST_CURVATURE
        return RowTerms(loss, score, np.fmax(curvature, least * expected))

    def hessian(self, block: Block, information: Floats, total_weight: Floats | None) -> Gram:
        return block.gram(times(information.ravel(), total_weight))

    def stacked_hessians(
        self, columns: Floats, information: Floats, total_weight: Floats | None
    ) -> Floats:
        weights = times(information, total_weight)
        return (columns * weights) @ columns.mT

    def held_out_deviance(self, outcomes: Outcomes, eta: Floats) -> Floats:
        y, total_weight, offset = outcomes
        eta = eta if offset is None else eta + offset
        if self.family.means[1] == 1:
            ends = np.array([LEAST_PROBABILITY, 1 - LEAST_PROBABILITY])
            eta = eta.clip(*self.family.link.apply(ends))
        return np.ravel(2 * self.family.terms(y, eta, total_weight).loss)

    def derivatives(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None, information: bool
    ) -> Point:
        outcomes = self.outcomes(block)
        loss, score, weights = self._terms_in_limit(block, outcomes, parameters, limit)
        if not np.isfinite(loss):
            score = weights = np.zeros(len(block))
        total_weight = outcomes.total_weight
        weighted = times(score, total_weight)
        gram, pearson = self.hessian(block, weights, total_weight) if information else None, np.nan
        may_be_last = information or self.family.has_constant_information
        if may_be_last and outcomes.y.dtype != bool and not self.barrier:
            with np.errstate(all="ignore"):  # a separated row leaves it unknown
                pearson = float(np.dot(weighted, score / weights))
        return Point(float(loss), -block.tdot(weighted), gram, pearson)

    def scores(self, block: Block, parameters: Floats, limit: SeparatingDirection | None) -> Scores:
        outcomes = Outcomes(self.response(block), None, block.offset)
        _, score, information = self._terms_in_limit(block, outcomes, parameters, limit)
        weights = self.weights(block)
        return Scores(times(score, weights)[None], information=times(information, weights))

    def _terms_in_limit(
        self, block: Block, outcomes: Outcomes, coef: Floats, limit: SeparatingDirection | None
    ) -> RowTerms:
        """Do as `terms`. Rows that a limit separates are fitted perfectly, and add nothing."""
        if not limit:
            return self.terms(outcomes, block.dot(coef))
        eta = self.eta(block, coef, limit)
        separated = np.isinf(eta)
        eta[separated] = self.family.link.apply(np.array(0.5))
        terms = self.terms(Outcomes(outcomes.y, times(outcomes.total_weight, 1.0 - separated)), eta)
        terms.score[separated] = terms.information[separated] = 0.0
        return terms

    def residuals(self, block: Block, eta: Floats, limit: SeparatingDirection | None) -> Residuals:
        """Return deviance and Pearson residuals; zero in rows that separation fits exactly."""
        y = self.response(block)
        found = self.family.residuals(y, eta)
        if limit:
            exact = np.isinf(eta) & (self.family.mean(eta) == y)
            found[0][exact] = found[1][exact] = 0.0
        if (weights := self.weights(block)) is None:
            return Residuals(*found)
        return Residuals(*(np.sqrt(weights) * residuals for residuals in found))

    def seen(self, cells: Block) -> Bools:
        # The first outcome keeps η from rising without limit, and the second from falling.
        y, (low, high), boundary = self.response(cells), self.family.means, self.family.boundary
        restricted = self.family.is_restricted and not boundary  # under the inverse link
        return np.array(
            [(y < high) | (high in boundary), (y > low) | (low in boundary) | restricted]
        )

    @np.errstate(divide="ignore")  # at the pole of the inverse link
    def probabilities(
        self, cells: Block, coef: Floats, limit: SeparatingDirection | None
    ) -> Floats:
        link = self.family.link
        eta = link.limited(self.eta(cells, coef[0], limit))
        return np.array([link.complement(eta), link.inverse(eta)])

    def barriers(self) -> Sequence[Self]:
        if not self.meets_boundary or self.barrier:
            return ()
        return [replace(self, barrier=barrier) for barrier in _BARRIERS]

    def n_on_boundary(
        self, block: Block, parameters: Floats, limit: SeparatingDirection | None
    ) -> int:
        means, ends = self.family.mean(self.eta(block, parameters, limit)), self.family.boundary
        near = (
            np.abs(means - end) < tolerances.ON_BOUNDARY * abs(self.typical_mean - end)
            for end in ends
        )
        return sum(int(marks.sum()) for marks in near)


class SquaredError(FamilyLikelihood):
    """Least squares, of the response as a block stores it: less its offset and its centre."""

    is_quadratic = True

    def outcomes(self, block: Block) -> Outcomes:
        return Outcomes(block.centred_response, block.total_weight)


def to_limit(eta: Floats, speeds: Floats, tolerance: float) -> Floats:
    """Make one equation's values infinite, in place, where a limit moves them at these speeds."""
    moved = np.abs(speeds) > tolerance
    eta[moved] += np.copysign(np.inf, speeds[moved])
    return eta
