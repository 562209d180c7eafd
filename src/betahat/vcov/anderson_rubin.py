"""Anderson and Rubin's test of an endogenous coefficient, which holds under weak instruments.

If the coefficient is b, the instruments do not explain y − bx. Their estimates in that regression
are linear in b, and the covariance of those is quadratic.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import special

from betahat.base.arrays import Floats
from betahat.base.soundness import require_shapes
from betahat.vcov.wald import wald_statistic


@dataclass(frozen=True, eq=False)
class AndersonRubin:
    """The test as a function of t, where the coefficient is `origin + t * unit`."""

    place: int  # of the coefficient
    origin: float
    unit: float
    estimates: Floats  # (2, instruments): what multiplies 1 and t
    covariances: Floats  # (3, instruments, instruments): what multiplies 1, t and t²
    df: int
    df_denominator: float
    divisor: float  # which turns Wald's statistic into F

    def require_sound(self) -> None:
        """Check one read from a model file."""
        size = self.estimates.shape[-1]
        require_shapes(self, estimates=(2, size), covariances=(3, size, size))

    def test(self, value: float) -> tuple[float, float]:
        """Return F and its p-value, for the hypothesis that the coefficient has this value."""
        statistic = self._statistic((value - self.origin) / self.unit)
        return statistic, float(special.fdtrc(self.df, self.df_denominator, statistic))

    def confidence_set(self, level: float) -> list[tuple[float, float]]:
        """List the runs of values that the test accepts. There may be none, or unbounded ones."""
        if level not in self._sets:  # with hundreds of instruments, each takes seconds
            self._sets[level] = self._accepted(level)
        return self._sets[level]

    @cached_property
    def _sets(self) -> dict[float, list[tuple[float, float]]]:
        return {}

    def _accepted(self, level: float) -> list[tuple[float, float]]:
        critical = float(special.fdtri(self.df, self.df_denominator, level))
        # F is at its critical value where cV(t) − g(t)g(t)' is singular: a quadratic eigenproblem.
        g, h = self.estimates
        outer = np.array([np.outer(g, g), np.outer(g, h) + np.outer(h, g), np.outer(h, h)])
        constant, linear, square = critical * self.divisor * self.covariances - outer
        size = len(square)
        last_rows = -np.linalg.solve(square, np.hstack([constant, linear]))
        roots = np.linalg.eigvals(np.vstack([np.eye(size, 2 * size, size), last_rows]))
        ends = np.unique(roots[roots.imag == 0].real)
        runs: list[tuple[float, float]] = []
        for low, high in pairwise([-np.inf, *ends.tolist(), np.inf]):
            if self._statistic(np.tan((np.arctan(low) + np.arctan(high)) / 2)) <= critical:
                runs.append((runs.pop()[0] if runs and runs[-1][1] == low else low, high))
        ordered = np.sort(self.origin + self.unit * np.ravel(runs)).tolist()
        return list(zip(ordered[::2], ordered[1::2], strict=True))

    def row(self, level: float) -> dict[str, float]:
        """Return what it puts in `tidy`: the signed root of F at zero, and the set's outer ends."""
        statistic, p_value = self.test(0.0)
        runs = self.confidence_set(level) or [(np.nan, np.nan)]
        return {
            "statistic": float(np.copysign(np.sqrt(statistic), self.origin)),
            "p_value": p_value,
            "conf_low": runs[0][0],
            "conf_high": runs[-1][1],
        }

    def _statistic(self, t: float) -> float:
        powers = t ** np.arange(3)
        covariance = np.tensordot(powers, self.covariances, 1)
        return wald_statistic(powers[:2] @ self.estimates, covariance) / self.divisor
