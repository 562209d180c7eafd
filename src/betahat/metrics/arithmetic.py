"""Arithmetic that the metrics share: weighted sums, and rates that may be undefined."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from betahat.base.arrays import Array, Floats
from betahat.base.errors import require_share


class RowWeights(NamedTuple):
    """How much each row counts. None stands for ones."""

    total: Floats | None = None  # the row's count times its sampling weight
    sampling: Floats | None = None

    def at(self, rows: Array | slice) -> "RowWeights":
        """Keep some rows."""
        return RowWeights(*(None if x is None else x[rows] for x in self))

    def sum(self, values: Floats) -> float:
        """Return the weighted sum. A row with no weight adds nothing, even if it is infinite."""
        if self.total is None:
            return float(values.sum())
        return float(values[self.total > 0] @ self.total[self.total > 0])

    def total_weight(self, n_rows: int) -> float:
        """Return the sum of the weights, as an integer if it is whole."""
        size = float(n_rows if self.total is None else self.total.sum())
        return int(size) if size.is_integer() else size

    def nobs(self, n_rows: int) -> int:
        """Return the number of rows, each as often as its count, whatever its sampling weight."""
        if self.total is None or self.sampling is None:
            return round(self.total_weight(n_rows))
        return round(float((self.total / self.sampling).sum()))


UNWEIGHTED = RowWeights()


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Divide, with NaN where the rate is undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(numerator, denominator), np.float64)


def average(values: Floats, weights: ArrayLike) -> float:
    """Average over classes. An undefined value leaves it undefined, unless it has no weight."""
    weights = np.broadcast_to(weights, values.shape)
    return float(ratio(values[weights > 0] @ weights[weights > 0], weights.sum()))


def normal_margin(level: float) -> float:
    """Return the normal quantile for a two-sided interval, such as 1.96."""
    require_share("level", level)
    return -NormalDist().inv_cdf((1 - level) / 2)
