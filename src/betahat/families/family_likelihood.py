"""The likelihood of one linear equation under a family and its link."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.design import Block
from betahat.design.block import times, total
from betahat.families.family import Family, Terms
from betahat.families.loss import Derivatives, Likelihood, Limit, Scores

_BARRIERS = (1e-2, 1e-4, 1e-6, 1e-8)
_ON_BOUNDARY = 1e-6  # as a share of the distance from the boundary to the typical mean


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
    def has_constant_information(self) -> bool:
        return self.family.has_constant_information and not self.is_restricted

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

    def eta(self, block: Block, coef: Floats, limit: Limit | None) -> Floats:
        """Return the linear predictor; infinite in rows that are separated."""
        eta = block.dot(coef)
        if block.offset is not None:
            eta += block.offset
        return to_limit(eta, block, limit)

    def derivatives(
        self, block: Block, parameters: Floats, limit: Limit | None, information: bool
    ) -> Derivatives:
        mass = times(self.weights(block), block.counts)
        loss, score, weights = self._terms(block, parameters, limit, mass)
        if not np.isfinite(loss):
            score = weights = np.zeros(len(block))
        gradient = -block.tdot(score if mass is None else score * mass)
        gram = block.gram(times(weights, mass), use_up=True) if information else None
        pearson = np.nan
        if self.family.estimates_dispersion and not limit:
            with np.errstate(all="ignore"):
                pearson = total(score * (score / weights), mass)
        return Derivatives(float(loss), gradient, gram, pearson)

    def scores(self, block: Block, parameters: Floats, limit: Limit | None) -> Scores:
        _, score, information = self._terms(block, parameters, limit, None)
        if (weights := self.weights(block)) is not None:
            score, information = score * weights, information * weights
        return Scores(score[None], information=information)

    def row_terms(self, block: Block, coef: Floats, observed: bool) -> Terms:
        """Return the loss, and each row's score and information with its weight and count."""
        mass = times(self.weights(block), block.counts)
        loss, score, information = self._terms(block, coef, None, mass)
        if observed and not self.is_exact:
            eta = self.eta(block, coef, None)
            curvature = self.family.observed_information(self.response(block), eta)
            information = np.fmax(curvature, information / 100)
        if mass is None:
            return Terms(loss, score, information)
        return Terms(loss, score * mass, information * mass)

    def _terms(self, block: Block, coef: Floats, limit: Limit | None, mass: Floats | None) -> Terms:
        y, eta = self.response(block), self.eta(block, coef, limit)
        separated = None
        if limit:
            # Separated rows are fitted perfectly, and add nothing.
            separated, inside = np.isinf(eta), np.array(0.5)
            eta[separated] = self.family.link.apply(inside)
            mass = times(mass, 1.0 - separated)
        if self.barrier:
            edge = np.isin(y, self.family.boundary)
            y = y + edge * self.barrier * (self.typical_mean - y)
        terms = self.family.terms(y, eta, mass)
        if self.barrier:
            # Near the boundary the expected information is far from the barrier's own curvature.
            observed = self.family.observed_information(y, eta)
            terms = terms._replace(information=np.maximum(observed, 1e-6 * terms.information))
        if separated is not None:
            terms.score[separated] = terms.information[separated] = 0.0
        return terms

    def seen(self, cells: Block) -> Bools:
        # The first outcome keeps η from rising without limit, and the second from falling.
        y, (low, high), boundary = self.response(cells), self.family.means, self.family.boundary
        restricted = self.family.is_restricted and not boundary  # under the inverse link
        return np.array(
            [(y < high) | (high in boundary), (y > low) | (low in boundary) | restricted]
        )

    @np.errstate(divide="ignore")  # at the pole of the inverse link
    def probabilities(self, cells: Block, coef: Floats, limit: Limit | None) -> Floats:
        link = self.family.link
        eta = link.limited(self.eta(cells, coef[0], limit))
        return np.array([link.complement(eta), link.inverse(eta)])

    def barriers(self) -> Sequence[Self]:
        if not self.meets_boundary or self.barrier:
            return ()
        return [replace(self, barrier=barrier) for barrier in _BARRIERS]

    def n_on_boundary(self, block: Block, parameters: Floats, limit: Limit | None) -> int:
        means, ends = self.family.mean(self.eta(block, parameters, limit)), self.family.boundary
        near = (np.abs(means - end) < _ON_BOUNDARY * abs(self.typical_mean - end) for end in ends)
        return sum(int(marks.sum()) for marks in near)


def to_limit(eta: Floats, block: Block, limit: Limit | None) -> Floats:
    """Make one equation's values infinite, in place, in the rows that a limit separates."""
    if limit:
        up, down = limit.excluded(block)
        eta[up] += np.inf
        eta[down] -= np.inf
    return eta
