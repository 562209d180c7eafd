"""Solve the folds of a path of few coefficients together, stacked in arrays with a row for each.

One at a time, the thousand problems of a cross-validated path would spend nearly all their time
in the interpreter.
"""

from collections.abc import Iterator

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.solvers.elastic_net.active_set import Penalty, minimize_quadratics
from betahat.solvers.elastic_net.data import Solution
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.paths import Stepwise
from betahat.solvers.elastic_net.proximal_newton import minimize

_HESSIAN_VALUES = 4_000_000  # in one stack
_MOST_STEPS = 60
_ROUNDING = 1e-12  # of a loss
_SLOWEST_RATE = 0.1  # a Hessian is renewed when a step leaves more of the violation


class Stacked(Stepwise):
    """Solves all rows as `Stepwise` does, then every fold from those solutions.

    Where a lasso has several solutions, they predict a fold alike, so only the first set's depends
    on the way taken. If a fold fails to settle, `Stepwise` takes over.
    """

    _data: InMemory

    def trace(self, penalties: Floats) -> Iterator[Solution]:
        """Solve for all the penalties, in runs whose Hessians fit in memory."""
        folds = np.arange(1, len(self._weightings))
        length = max(1, _HESSIAN_VALUES // (len(folds) * len(self._last.coef) ** 2))
        for run in np.split(penalties, range(length, len(penalties), length)):
            first, whole = self._last, []
            for penalty in run.tolist():
                self._last = self._continued(self._last, penalty)
                minimize(self._data.evaluate, [self._last])
                whole.append(self._last.coef)
            if (held := self._solve(folds, run, np.array(whole))) is None:
                self._last = first
                yield from super().trace(run)
            else:
                errors = self._data.errors(folds.repeat(len(run)).tolist(), held)
                yield from map(Solution, whole, errors.reshape(len(folds), len(run)).T)

    def _solve(self, sets: Ints, penalties: Floats, starts: Floats) -> Floats | None:
        """Return each set's solution under each penalty; None unless all of them settle."""
        pairs = list(zip(penalties.tolist(), starts, strict=True))
        problems = (self._problem(k, penalty, start) for k in sets for penalty, start in pairs)
        fields = ((p.training, p.coef, p.tolerance, *p.penalty) for p in problems)
        trainings, coef, tolerances, lasso, ridge = map(np.array, zip(*fields, strict=True))
        everyone = np.zeros(len(starts), np.intp)
        borrowed = self._data.evaluate_stack(everyone, starts, everyone == 0)[2]
        hessians, accepted = np.tile(borrowed, (len(sets), 1, 1)), coef.copy()
        live, stale = np.arange(len(coef)), np.zeros(len(coef), bool)
        least, violations = np.full(len(coef), np.inf), np.full(len(coef), np.nan)
        for _ in range(_MOST_STEPS):
            at, curved = coef[live], stale[live]
            loss, gradient, fresh = self._data.evaluate_stack(trainings[live], at, curved)
            loss += ((lasso[live] * np.sign(at) + ridge[live] * at / 2) * at).sum(axis=1)
            fell = loss < least[live] + _ROUNDING * (least[live] + self._unit**2)
            worse, live, at = live[~fell], live[fell], at[fell]
            coef[worse], stale[worse] = (coef[worse] + accepted[worse]) / 2, True
            hessians[live[curved[fell]]] = fresh[fell[curved]]
            least[live], accepted[live] = loss[fell], at
            penalty, aims = Penalty(lasso[live], ridge[live]), tolerances[live] * self._unit
            coef[live], found = minimize_quadratics(
                hessians[live], at, gradient[fell], penalty, aims / 10
            )
            rates, violations[live] = found / violations[live], found
            stale[live] = rates > _SLOWEST_RATE
            # The next violation would be about this one times the rate.
            live = np.union1d(worse, live[~(found * np.fmin(rates.clip(0.01), 1) <= aims)])
            if not len(live):
                return np.asarray(coef)
        return None
