"""Which penalties to try, and which of them to keep."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import ConvergenceError, DataError
from betahat.base.progress import track
from betahat.solvers.elastic_net.paths import PathSolver, lagrange_weights

PATH_LENGTH = 100
# A path whose best penalty is at an end grows by this many, while each time the error falls by
# this share.
_EXTENSION, _LEAST_GAIN = 25, 1e-4
_FURTHEST = 1e-4  # the factor by which a path may pass its end
_ALMOST_NONE = 1e-14  # a penalty, as a share of the first
# Fits with this many coefficients are slow, so a path ends once they have got worse so often.
_MANY_COEFFICIENTS, _MOST_RISES = 1_000, 5
# A ridge's first look skips one more penalty for every so many coefficients past a few. The
# spacing grows by degrees, so that one more column never halves the time.
_FEW_COEFFICIENTS = 50
_COEFFICIENTS_A_SKIP, _LEAST_SQUARES_COEFFICIENTS_A_SKIP = 25, 100


def ridge_spacing(n_coefficients: int, least_squares: bool) -> int:
    """Return how many steps apart the first penalties are. A ridge's error is smooth in between."""
    each = _LEAST_SQUARES_COEFFICIENTS_A_SKIP if least_squares else _COEFFICIENTS_A_SKIP
    return min(max((n_coefficients - _FEW_COEFFICIENTS) // each, 1), _EXTENSION)


class Tried(NamedTuple):
    """One penalty's result. Without folds, the errors are NaN."""

    error: float
    std_error: float
    n_nonzero: int


class _Path(NamedTuple):
    """Penalties that fall from `largest` by a factor of `step` at each place."""

    largest: float
    step: float

    @classmethod
    def of(cls, largest: float, ratio: float) -> "_Path":
        return cls(largest, ratio ** (1 / (PATH_LENGTH - 1)))

    def at(self, places: Ints) -> Floats:
        return np.array([self.largest * self.step**place for place in places.tolist()])

    def places(self, penalties: Sequence[float] | float) -> Ints:
        steps = np.log(np.divide(penalties, self.largest)) / np.log(self.step)
        return np.asarray(np.rint(steps), np.intp)


@dataclass(eq=False)
class Search:
    """The penalties tried so far, and the coefficients of as many as there is room for."""

    solver: PathSolver
    fold_weights: Floats
    slopes: Bools  # which coefficients are not intercepts
    settled: Callable[[Floats], Floats] | None  # chooses among equal optima, if there can be any
    spacing: int = 1  # every so many penalties of a path are tried at first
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
            if may_stop and self._is_past_best(now, n_rises):
                return

    def _is_past_best(self, now: Tried, n_rises: int) -> bool:
        # Weak directions may yet hold what predicts the response, so only slow fits stop early,
        # and not for a slight rise.
        if now.n_nonzero <= _MANY_COEFFICIENTS:
            return False
        if self.spacing == 1:
            return n_rises >= _MOST_RISES
        error, std_error, _ = self.tried[self.best()]
        return n_rises > 0 and error + std_error < now.error < np.inf

    def run_path(self, largest: float, ratio: float, may_rise: bool) -> None:
        """Try a path from `largest` down, and go on past an end at which the error is least."""
        path = _Path.of(largest, ratio)
        self.run(path.at(np.append(0, self._spaced(PATH_LENGTH - 1))), may_stop=True)
        self._extend(path, may_rise)
        while self.spacing > 1 and len(wanted := self._skipped(path)):
            self.run(wanted)

    def run_to_lower_dip(self, largest: float, ratio: float, has_classes: bool) -> None:
        """Go on down a ridge's path if almost no penalty is clearly better than any tried.

        A ridge frees a weak direction, such as the one between a year and its square, only far
        below the others. On the way there the error may be flat, or even rise.
        """
        path, end = _Path.of(largest, ratio), largest * _ALMOST_NONE
        error, std_error, _ = self.tried[self.best()]
        # Separated classes gain all the way down, as their coefficients grow without bound.
        is_separated = has_classes and self.best() < largest * ratio * _FURTHEST
        if is_separated or self._is_exact(error, path):
            return
        with suppress(ConvergenceError):  # as when classes are separated
            there = next(self.solver.trace(np.array([end])))
            goal = (1 + _LEAST_GAIN) * self._pooled(there.errors)[0]
            if goal < error - np.nan_to_num(std_error):
                while self.tried[self.best()].error > goal and min(self.tried) > end:
                    self.run(path.at(path.places(min(self.tried)) + self._spaced(_EXTENSION)))
                self._extend(path, may_rise=False)

    def _extend(self, path: _Path, may_rise: bool) -> None:
        for _ in range(round(np.log(_FURTHEST) / np.log(path.step) / _EXTENSION)):
            best = self.best()
            error, is_last = self.tried[best].error, best == min(self.tried)
            if not is_last and not (may_rise and best == max(self.tried)):
                break
            if self._is_exact(error, path):
                break
            further = self._spaced(_EXTENSION) * (1 if is_last else -1)
            self.run(path.at(path.places(best) + further), may_stop=True)
            if self.tried[self.best()].error >= (1 - _LEAST_GAIN) * error:
                break

    def _is_exact(self, error: float, path: _Path) -> bool:
        """Whether an error is that of a perfect fit, below which only rounding would choose."""
        return bool(error <= tolerances.PATH_EXACT_FIT * self.tried[path.largest].error < np.inf)

    def _spaced(self, n_steps: int) -> Ints:
        """Return places after the first, up to the last, that are about `spacing` apart."""
        count = max(round(n_steps / self.spacing), 1)
        return np.arange(1, count + 1) * n_steps // count

    def _skipped(self, path: _Path) -> Floats:
        """Return penalties to try next, until each rule's choice has its neighbours beside it."""
        penalties = sorted(self.tried, reverse=True)
        places, errors = path.places(penalties), np.array([self.tried[x].error for x in penalties])
        best, wanted = int(errors.argmin()), set()
        if len(between := _untried(places[max(best - 1, 0) : best + 2])):
            wanted.add(between[_interpolated(places, errors, best, between).argmin()])
        bound = errors[best] + self.tried[penalties[best]].std_error
        within = int(np.argmax(errors <= bound))
        if not wanted and len(between := _untried(places[max(within - 1, 0) : within + 1])):
            gaps = np.abs(_interpolated(places, errors, within, between) - bound)
            wanted.add(between[gaps.argmin()])
        return path.at(np.array(sorted(wanted)))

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


def _untried(places: Ints) -> Ints:
    """Return the places that lie between some, which are in order."""
    return np.setdiff1d(np.arange(places[0], places[-1]), places)


def _interpolated(places: Ints, errors: Floats, near: int, wanted: Ints) -> Floats:
    """Guess the errors at some places, by the cubic through the four that are nearest to one."""
    _, nearest = np.unique(places, return_index=True)  # two paths may share a place
    nearest = nearest[np.isfinite(errors[nearest])]
    nearest = nearest[np.argsort(np.abs(places[nearest] - places[near]), kind="stable")[:4]]
    return lagrange_weights(places[nearest], wanted) @ errors[nearest]
