"""The likelihood of a logit, conditional on the number of successes in each stratum.

The strata's effects cancel from it, so any will do. Given those that make each stratum's total its
expected one, the chance of that total is large, and a discrete Fourier transform gives it and its
derivatives to full precision. The work for each row goes with the spread of its stratum's total,
and rows with many trials need not be written out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from betahat.base import tolerances
from betahat.base.arrays import Array, Floats, Ints
from betahat.families.loss import Point

_LARGEST_LOG_ODDS = 700.0


class _Frequency(NamedTuple):
    """One term of the transform, for the leading strata and rows that have it."""

    n_strata: int
    rows: slice
    angles: Floats  # by stratum
    turns: Array  # by row: exp(i × angle)


class Conditional(NamedTuple):
    """The loss and its derivatives, and each row's chance of success given its stratum's total."""

    point: Point
    chances: Floats


@dataclass(frozen=True, eq=False)
class Strata:
    """Rows in order of stratum, from the stratum that needs the most frequencies to the fewest."""

    columns: Floats  # (columns, rows)
    offset: Floats
    successes: Floats
    failures: Floats
    codes: Ints  # 0, 1 and so on
    weights: Floats  # of each stratum

    @cached_property
    def _starts(self) -> Ints:
        return np.searchsorted(self.codes, np.arange(len(self.weights) + 1))

    @cached_property
    def _totals(self) -> tuple[Floats, Floats]:
        return self._sums(self.successes), self._sums(self.failures)

    def _sums(self, values: Array, n_strata: int = -1) -> Array:
        return np.add.reduceat(values, self._starts[:n_strata], axis=-1)

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def effects(self, coef: Floats) -> Floats:
        """Return each stratum's likeliest effect, by Newton's method within a bracket."""
        eta, starts = coef @ self.columns + self.offset, self._starts[:-1]
        log_odds = np.log(np.divide(*self._totals))
        low = log_odds - np.maximum.reduceat(eta, starts)
        high = log_odds - np.minimum.reduceat(eta, starts)
        effects = (low + high) / 2
        for _ in range(tolerances.CONDITIONAL_MOST_STEPS):
            own = (eta + effects[self.codes]).clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS)
            success, failure = expit(own), expit(-own)
            # These balance at the maximum, and the log of their ratio is nearly straight.
            up, down = self.successes * failure, self.failures * success
            ups, downs = self._sums(up), self._sums(down)
            excess = np.log(ups / downs)
            step = excess / (self._sums(up * success) / ups + self._sums(down * failure) / downs)
            low, high = np.where(excess > 0, effects, low), np.where(excess < 0, effects, high)
            is_settled = np.fmin(np.abs(step), high - low) <= tolerances.CONDITIONAL_EFFECT_STEP * (
                1 + np.abs(effects)
            )
            if is_settled.all():
                break
            inside = (low < effects + step) & (effects + step < high)
            moved = np.where(inside, effects + step, (low + high) / 2)
            effects = np.where(is_settled, effects, moved)
        return np.asarray(effects)

    def _frequencies(self) -> Iterator[_Frequency]:
        sizes = transform_sizes(*self._totals)
        for multiple in range(1, int(sizes.max(initial=1)) // 2 + 1):
            n_strata = int(np.count_nonzero(sizes > 2 * multiple))
            rows, angles = slice(self._starts[n_strata]), 2 * np.pi * multiple / sizes[:n_strata]
            yield _Frequency(n_strata, rows, angles, np.exp(1j * angles)[self.codes[rows]])

    def evaluate(self, coef: Floats) -> Conditional:
        """Return minus the conditional log likelihood, with its gradient and Hessian."""
        columns, codes, weights = self.columns, self.codes, self.weights
        eta = coef @ columns + self.offset + self.effects(coef)[codes]
        success, failure, trials = expit(eta), expit(-eta), self.successes + self.failures

        # The characteristic function of each total about its value, whose mean is that chance.
        # The frequencies come in conjugate pairs, and the one at zero gives one.
        terms, whole = [], np.ones(len(weights))
        for n_strata, rows, angles, turns in self._frequencies():
            logs = trials[rows] * np.log(failure[rows] + success[rows] * turns)
            phases = 1j * angles * self._totals[0][:n_strata]
            terms.append(2 * np.exp(self._sums(logs, n_strata) - phases))
            whole[:n_strata] += terms[-1].real
        joint = self._sums(self.successes * log_expit(eta) + self.failures * log_expit(-eta))
        loss = weights @ (np.log(whole / transform_sizes(*self._totals)) - joint)

        # At each frequency the rows are as if independent, with complex chances of success.
        chances, variances = success / whole[codes], success * failure / whole[codes]
        sums = self._sums(columns * (trials * success - self.successes))
        products = (sums * (weights / whole)) @ sums.T
        for (n_strata, rows, _, turns), term in zip(self._frequencies(), terms, strict=True):
            shares, own = term / whole[:n_strata], success[rows] * turns
            own /= failure[rows] + own
            weighted = shares[codes[rows]] * own
            chances[rows] += weighted.real
            variances[rows] += (weighted * (1 - own)).real
            sums = self._sums(
                columns[:, rows] * (trials[rows] * own - self.successes[rows]), n_strata
            )
            products += ((sums * (weights[:n_strata] * shares)) @ sums.T).real
        gradients = self._sums(columns * (trials * chances - self.successes))
        hessian = products + (columns * (weights[codes] * trials * variances)) @ columns.T
        hessian -= (gradients * weights) @ gradients.T
        # A curvature that rounding hides then gives a huge standard error, and not a failure.
        hessian += np.diag(tolerances.COMBINATION_ROUNDING * columns**2 @ (weights[codes] * trials))
        return Conditional(Point(float(loss), gradients @ weights, hessian), chances)


def transform_sizes(successes: Floats, failures: Floats) -> Floats:
    """Return, for strata with these totals, how many frequencies tell a total from all others.

    That is a number which no other total is away from it, or only with no chance to speak of. It
    is odd, so that no factor of a characteristic function is zero.
    """
    widest_spread = np.sqrt(successes * failures / (successes + failures))
    reach = np.minimum(np.maximum(successes, failures), 9 * widest_spread + 30)
    return np.asarray(2 * np.ceil(reach / 2) + 1)
