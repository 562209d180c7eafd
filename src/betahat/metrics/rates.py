"""The rates that four counts imply, for one table or for many at once."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from betahat.base.arrays import Array, Floats
from betahat.base.errors import require_share


def ratio(top: ArrayLike, bottom: ArrayLike) -> Floats:
    """Divide, with NaN where the rate is undefined."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(top, bottom), np.float64)


class Outcomes(NamedTuple):
    """True and false positives and negatives: arrays with an entry a class, or a threshold."""

    tp: Array
    fp: Array
    tn: Array
    fn: Array

    def rates(self) -> dict[str, Floats]:
        """Return every rate by name."""
        tp, fp, tn, fn = self
        return {
            "sensitivity": ratio(tp, tp + fn),
            "specificity": ratio(tn, tn + fp),
            "false_positive_rate": ratio(fp, tn + fp),
            "false_negative_rate": ratio(fn, tp + fn),
            "precision": ratio(tp, tp + fp),
            "npv": ratio(tn, tn + fn),
            "f1": ratio(2 * tp, 2 * tp + fp + fn),
        }


def average(values: Floats, weights: ArrayLike) -> float:
    """Average over classes. An undefined value leaves it undefined, unless it has no weight."""
    weights = np.broadcast_to(weights, values.shape)
    return float(ratio(values[weights > 0] @ weights[weights > 0], weights.sum()))


def normal_margin(level: float) -> float:
    """Return how many standard errors a two-sided interval reaches."""
    require_share("level", level)
    return -NormalDist().inv_cdf((1 - level) / 2)
