"""Which penalties to try, and which of them to keep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import DataError
from betahat.base.progress import track
from betahat.solvers.elastic_net.paths import PathSolver

PATH_LENGTH = 100
# A path whose best penalty is at an end grows by this many, while each time the error falls by
# this share.
_EXTENSION, _LEAST_GAIN = 25, 1e-4
_FURTHEST = 1e-4  # the factor by which a path may pass its end
# Fits with this many coefficients are slow, so a path ends once they have got worse so often.
_MANY_COEFFICIENTS, _MOST_RISES = 1_000, 5


class Tried(NamedTuple):
    """One penalty's result. Without folds, the errors are NaN."""

    error: float
    std_error: float
    n_nonzero: int


@dataclass(eq=False)
class Search:
    """The penalties tried so far, and the coefficients of as many as there is room for."""

    solver: PathSolver
    fold_weights: Floats
    slopes: Bools  # which coefficients are not intercepts
    settled: Callable[[Floats], Floats] | None  # chooses among equal optima, if there can be any
    tried: dict[float, Tried] = field(default_factory=dict)
    kept: dict[float, tuple[Ints, Floats]] = field(default_factory=dict)  # the nonzero ones
    stride: int = 1  # every so many penalties are kept

    def run(self, penalties: Sequence[float] | Floats, may_stop: bool = False) -> None:
        """Try penalties in the order given."""
        n_rises, before, ordered = 0, np.inf, np.asarray(penalties, np.float64)
        solutions = zip(ordered.tolist(), self.solver.trace(ordered), strict=True)
        for penalty, (coef, errors) in track(solutions, len(ordered), "Trying penalties"):
            used, values = self._nonzero(coef)
            now = Tried(*self._pooled(errors), int(np.count_nonzero(self.slopes[used])))
            if len(self.tried) % self.stride == 0:
                self.kept[penalty] = used, values
            self.tried[penalty] = now
            if len(used) * len(self.kept) > tuning.PATH_KEPT_VALUES:
                self.kept, self.stride = dict(list(self.kept.items())[::2]), 2 * self.stride
            n_rises = n_rises + 1 if now.error > before else 0
            before = now.error
            if may_stop and n_rises >= _MOST_RISES and now.n_nonzero > _MANY_COEFFICIENTS:
                return

    def run_path(self, largest: float, ratio: float, may_stop: bool, may_rise: bool) -> None:
        """Try a path from `largest` down, and go on past an end at which the error is least."""
        step = ratio ** (1 / (PATH_LENGTH - 1))
        self.run(largest * step ** np.arange(PATH_LENGTH), may_stop)
        for _ in range(round(np.log(_FURTHEST) / np.log(step) / _EXTENSION)):
            best = self.best()
            is_last = best == min(self.tried)
            if not is_last and not (may_rise and best == max(self.tried)):
                return
            if (
                self.tried[best].error
                <= tolerances.PATH_EXACT_FIT * self.tried[largest].error
                < np.inf
            ):
                return
            further = np.arange(1, _EXTENSION + 1) * (1 if is_last else -1)
            self.run(best * step**further, may_stop)
            if self.tried[self.best()].error >= (1 - _LEAST_GAIN) * self.tried[best].error:
                return

    def may_gain_below(self, penalty: float) -> bool:
        """Whether the path ended above a penalty, with an error that had not clearly risen."""
        (error, std_error, _), last = self.tried[self.best()], min(self.tried)
        return penalty < last and not self.tried[last].error > error + std_error

    def _nonzero(self, solved: Floats) -> tuple[Ints, Floats]:
        coef = self.settled(solved) if self.settled else solved
        return coef.nonzero()[0], coef[coef.nonzero()]

    def _pooled(self, errors: Floats) -> tuple[float, float]:
        """Return the folds' mean error and its standard error, as cv.glmnet does."""
        if not len(errors):
            return np.nan, np.nan
        shares = self.fold_weights / self.fold_weights.sum()
        if not np.isfinite(mean := float(shares @ errors)):
            return np.inf, np.nan
        if len(errors) == 1:
            return mean, np.nan
        return mean, float(np.sqrt(shares @ (errors - mean) ** 2 / (len(errors) - 1)))

    def best(self) -> float:
        """Return the largest penalty that has the least error."""
        return min(self.tried, key=lambda penalty: (self.tried[penalty].error, -penalty))

    def choose(self, rule: str) -> float:
        """Return the best penalty; or for "1se", the largest within a standard error of it."""
        error, std_error, _ = self.tried[best := self.best()]
        if error == np.inf:
            raise DataError(
                "At every penalty, some held-out row gets an impossible mean. Use the family's "
                "default link."
            )
        if rule == "min" or np.isnan(std_error):
            return best
        return max(penalty for penalty, own in self.tried.items() if own.error <= error + std_error)

    def coefficients(self, penalty: float) -> Floats:
        """Return the coefficients at a penalty, solving for them again if they were not kept."""
        if penalty not in self.kept:
            self.kept[penalty] = self._nonzero(next(self.solver.trace(np.array([penalty]))).coef)
        coef, (used, values) = np.zeros(len(self.slopes)), self.kept[penalty]
        coef[used] = values
        return coef
