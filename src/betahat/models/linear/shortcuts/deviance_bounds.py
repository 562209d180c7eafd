"""Bound the deviance of logistic models a term away from a fitted one, without fitting them.

Let one Newton step towards the other model have squared length Q under the Hessian (the score or
Wald statistic), and move no row's log odds by more than m. The probabilities that the step
predicts to first order satisfy the other model's normal equations, so duality gives: adding a
term lowers the deviance by at most Q / (1 − m), and dropping one raises it by at least
Q / (1 + m).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from betahat.arrays import Floats, Ints
from betahat.design import Rows
from betahat.linalg.cholesky import orthogonalize
from betahat.models.linear.generalized import BinomialModel

# Past this amplification of rounding, a step is too inexact to rule a model out.
_MOST_AMPLIFIED = 1e7


@dataclass(frozen=True, eq=False)
class _Largest:
    values: Floats

    def merge(self, other: "_Largest") -> "_Largest":
        return _Largest(np.maximum(self.values, other.values))


def least_deviances(rows: Rows, fit: BinomialModel, used: Ints, others: Sequence[Ints]) -> Floats:
    """Return a floor for the deviance on each other set of columns; -inf where none is known.

    `fit` is the finite maximum on the columns `used`, and each other set holds or lies within them.
    """
    coef = np.zeros((1, rows.design.width))
    coef[:, used] = fit.centred
    likelihood = fit.likelihood
    _, gradient, summary, _ = rows.reduce(
        lambda block: likelihood.derivatives(block, coef[0], None, True)
    )
    hessian = summary.matrix()
    steps, regular = np.repeat(-coef, len(others), axis=0), np.zeros(len(others), bool)
    for index, (step, columns) in enumerate(zip(steps, others, strict=True)):
        factored = orthogonalize(hessian[np.ix_(columns, columns)])
        regular[index] = factored.amplification.max() < _MOST_AMPLIFIED
        step[columns] = 0.0
        step[columns] = -factored.solve((gradient + hessian @ step)[columns])
    squares = np.einsum("ij,ij->i", steps @ hessian, steps)
    held = rows.holding(len(steps))
    reach = held.reduce(lambda block: _Largest(np.abs(block.dot(steps)).max(axis=1))).values
    signs = np.array([1.0 if len(columns) < len(used) else -1.0 for columns in others])
    room = 1 + signs * reach
    known = regular & (room > 0)
    return np.where(known, fit.deviance + signs * squares / np.where(known, room, 1.0), -np.inf)
