"""The losses that a penalty is added to; see `solvers.penalized.data.Loss`."""

from dataclasses import dataclass

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.design.block import times
from betahat.families.families import Binomial
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.solvers.elastic_net.data import Outcomes
from betahat.solvers.elastic_net.working_set import Curvature

# As in cv.glmnet, held-out probabilities are kept this far from 0 and 1, so that one surprise
# cannot decide the penalty.
_LEAST_PROBABILITY = 1e-5


@dataclass(frozen=True, eq=False)
class FamilyLoss:
    """Half the deviance of one equation."""

    likelihood: FamilyLikelihood
    n_equations: int = 1

    @property
    def is_quadratic(self) -> bool:
        family = self.likelihood.family
        return family.name == "gaussian" and family.is_canonical

    def outcomes(self, block: Block) -> Outcomes:
        if self.is_quadratic:
            return Outcomes(block.dense[-1], block.mass, None)
        mass = times(block.mass, block.trials)
        return Outcomes(self.likelihood.response(block), mass, block.offset)

    def responses(self, outcomes: Outcomes) -> Floats:
        return np.asarray(outcomes.y, np.float64)[None]

    def terms(self, outcomes: Outcomes, eta: Floats) -> tuple[Floats, Floats]:
        y, mass, _ = outcomes
        loss, score, _ = self.likelihood.family.terms(y, _shifted(outcomes, eta)[:, 0], mass)
        return loss, (score if mass is None else score * mass)[:, None]

    def curvature(self, outcomes: Outcomes, eta: Floats) -> Curvature:
        family, (y, mass, _), eta = self.likelihood.family, outcomes, _shifted(outcomes, eta)
        own = family.terms(y, eta.copy()).information
        if not family.is_canonical:
            # Newton's own curvature, unless the loss is far from convex in a row.
            own = np.fmax(family.observed_information(y, eta), own / 1e3)
        return Curvature(np.nan_to_num(own if mass is None else own * mass, posinf=0.0))

    def error(self, outcomes: Outcomes, eta: Floats) -> Floats:
        family, eta = self.likelihood.family, _shifted(outcomes, eta)[:, 0]
        if isinstance(family, Binomial):
            eta = eta.clip(
                *family.link.apply(np.array([_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY]))
            )
        return np.asarray(2 * family.terms(outcomes.y, eta, outcomes.mass).loss)


def _shifted(outcomes: Outcomes, eta: Floats) -> Floats:
    return eta if outcomes.offset is None else eta + outcomes.offset


@dataclass(frozen=True, eq=False)
class SoftmaxLoss:
    """Minus the log likelihood of classes that have an equation each, and no baseline."""

    n_equations: int
    is_quadratic: bool = False

    def outcomes(self, block: Block) -> Outcomes:
        return Outcomes(block.y, block.mass, None)

    def responses(self, outcomes: Outcomes) -> Floats:
        return np.asarray(outcomes.y == np.arange(self.n_equations)[:, None], np.float64)

    def terms(self, outcomes: Outcomes, eta: Floats) -> tuple[Floats, Floats]:
        surprises, probabilities = _softmax(outcomes, eta)
        score = np.subtract(self.responses(outcomes), probabilities, out=probabilities)
        return outcomes.total(surprises), score if outcomes.mass is None else score * outcomes.mass

    def curvature(self, outcomes: Outcomes, eta: Floats) -> Curvature:
        probabilities = _softmax(outcomes, eta)[1]
        mass = 1.0 if outcomes.mass is None else outcomes.mass
        return Curvature(probabilities * mass, probabilities * np.sqrt(mass))

    def error(self, outcomes: Outcomes, eta: Floats) -> Floats:
        least, most = -np.log([1 - _LEAST_PROBABILITY, _LEAST_PROBABILITY])
        return 2 * outcomes.total(_softmax(outcomes, eta)[0].clip(least, most))


def _softmax(outcomes: Outcomes, eta: Floats) -> tuple[Floats, Floats]:
    """Return minus the log probability of each row's class, and all probabilities, in place."""
    eta -= eta.max(axis=-2, keepdims=True)
    own = eta[..., outcomes.y, np.arange(eta.shape[-1])]
    totals = np.exp(eta, out=eta).sum(axis=-2)
    eta /= totals[..., None, :]
    return np.log(totals) - own, eta
