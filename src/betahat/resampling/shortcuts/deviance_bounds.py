"""Bound the deviance of logistic and Poisson models a term away from a fitted one, unfitted.

Let one Newton step towards the other model have squared length Q under the Hessian (the score or
Wald statistic), and move no row's linear predictor by more than m. The means that the step
predicts to first order satisfy the other model's normal equations, so duality gives: adding a
term lowers the deviance by at most Q / (1 − m), and dropping one raises it by at least
Q / (1 + m).
"""

from dataclasses import dataclass

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.design import Rows
from betahat.results.linear_model import LinearModel


@dataclass(frozen=True, eq=False)
class _Largest:
    values: Floats

    def merge(self, other: "_Largest") -> "_Largest":
        return _Largest(np.maximum(self.values, other.values))


def has_bounds(model: LinearModel) -> bool:
    """Whether `least_changes` holds for a model's family and link."""
    if not model.has("family"):
        return False
    return model.family.name in ("binomial", "poisson") and model.family.is_canonical


def least_changes(rows: Rows, hessian: Floats, steps: Floats, drops: Bools) -> Floats:
    """Return a floor for the change in deviance, given steps from a maximum; -inf where none is."""
    squares = np.einsum("ij,ij->i", steps @ hessian, steps)
    held = rows.reserve(len(steps))
    reach = held.reduce(lambda block: _Largest(np.abs(block.dot(steps)).max(axis=1))).values
    signs = np.where(drops, 1.0, -1.0)
    room = 1 + signs * reach
    return np.where(room > 0, signs * squares / np.where(room > 0, room, 1.0), -np.inf)
