"""Average losses: of probabilities, and of predicted numbers."""

from dataclasses import dataclass, replace
from math import nan, sqrt
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Bools, Ints
from betahat.base.display import Displayed, Summary, number
from betahat.base.errors import DataError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label
from betahat.metrics.arithmetic import UNWEIGHTED, RowWeights, ratio
from betahat.metrics.inputs import MetricInputs, mark_positive, read_inputs


class LossSums(NamedTuple):
    """The summed losses of probabilities. They merge element by element."""

    total_weight: float
    log: float
    squared: float

    @property
    def log_loss(self) -> float:
        """The mean of −log(probability of the true class)."""
        return float(ratio(self.log, self.total_weight))

    @property
    def brier_score(self) -> float:
        """The mean squared error: of one class's probability for two, summed over more."""
        return float(ratio(self.squared, self.total_weight))


def loss_sums(truth: Ints | Bools, probability: Array, weights: RowWeights) -> LossSums:
    """Sum the losses of a matrix with a column for each code, or of the probability of code 1.

    In a matrix, a negative entry is the logarithm of a probability too small to represent.
    """
    errors = probability.astype(np.float64)
    with np.errstate(divide="ignore"):
        if errors.ndim == 1:
            logs = np.where(truth, np.log(errors), np.log1p(-errors))
            squares = (errors - truth) ** 2
        else:
            right = np.arange(len(truth)), truth.astype(np.intp)
            logs = errors[right]
            np.log(logs, out=logs, where=logs >= 0)
            np.maximum(errors, 0.0, out=errors)[right] -= 1
            squares = np.einsum("ij,ij->i", errors, errors) / (2 if errors.shape[1] == 2 else 1)
    return LossSums(weights.total_weight(len(truth)), abs(weights.sum(logs)), weights.sum(squares))


def require_probabilities(values: Array) -> None:
    """Refuse values outside [0, 1], and rows of a matrix that do not sum to 1."""
    if values.min() < 0 or values.max() > 1:
        raise DataError(
            f"'probability' must lie between 0 and 1, but runs from {number(values.min())} to "
            f"{number(values.max())}. Pass probabilities, such as those of predict_proba."
        )
    if values.ndim == 2:
        allowed = min(tolerances.EXPORTED_PROBABILITY * values.shape[1], 0.05)
        if np.abs(values.sum(axis=1, dtype=np.float64) - 1).max() > allowed:
            raise DataError(
                "Each row of 'probability' must sum to 1. Pass a column for each class."
            )


def _losses(rows: MetricInputs, positive: Label | None, classes: object) -> LossSums:
    values = rows.numbers("probability", matrix=True)
    require_probabilities(values)
    if values.ndim == 2 and positive is None:
        return loss_sums(rows.by_class("probability", classes)[0].codes, values, rows.weights)
    events, names = mark_positive(rows.labels("truth"), positive)
    return loss_sums(events, rows.scores_for("probability", names[1], classes), rows.weights)


@checks_keywords
def log_loss(
    truth: object,
    probability: object,
    *,
    positive: Label | None = None,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> float:
    """Return the mean of −log(probability given to the true class).

    Nothing is clipped: a true class that was given probability 0 makes the loss infinite.

    Parameters
    ----------
    truth : vector of labels
    probability : vector for the positive class, or matrix with a column for each class
    positive, classes, counts, weights
        As in `roc`.

    Examples
    --------
    >>> round(log_loss([0, 1], [0.5, 0.5]), 4)
    0.6931
    """
    rows = read_inputs(counts, weights, truth=truth, probability=probability)
    return _losses(rows, positive, classes).log_loss


@checks_keywords
def brier_score(
    truth: object,
    probability: object,
    *,
    positive: Label | None = None,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> float:
    """Return the mean squared error of probabilities.

    For two classes it is that of one class's probability, from 0 to 1. For more it is summed over
    the classes, from 0 to 2.

    Parameters
    ----------
    truth : vector of labels
        Each row's true class.
    probability : vector for the positive class, or matrix with a column for each class
        The predicted probabilities.
    positive, classes, counts, weights
        As in `roc`.
    """
    rows = read_inputs(counts, weights, truth=truth, probability=probability)
    return _losses(rows, positive, classes).brier_score


@dataclass(frozen=True, eq=False, repr=False)
class RegressionMetrics(Displayed):
    """The errors of predicted numbers, held as sums that merge."""

    nobs: float
    squared_error: float
    absolute_error: float
    origin: float  # one true value; `mean` is relative to it, which keeps digits far from zero
    mean: float
    spread: float  # the truth's sum of squares about its mean
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, truth: Array, predicted: Array, weights: RowWeights = UNWEIGHTED
    ) -> "RegressionMetrics":
        """Sum the errors of some rows."""
        nobs = weights.total_weight(len(truth))
        if not nobs:
            return cls(0, 0.0, 0.0, 0.0, 0.0, 0.0)
        origin = float(truth[0 if weights.total is None else weights.total.argmax()])
        with np.errstate(over="ignore"):
            errors = np.abs(np.subtract(truth, predicted, dtype=np.float64))
            shifted = np.subtract(truth, origin, dtype=np.float64)
            mean = weights.sum(shifted) / nobs
            squared, spread = weights.sum(errors**2), weights.sum((shifted - mean) ** 2)
        return cls(nobs, squared, weights.sum(errors), origin, mean, spread)

    def merge(self, other: "RegressionMetrics") -> "RegressionMetrics":
        """Combine the sums of two sets of rows."""
        if not (self.nobs and other.nobs):
            return self if self.nobs else other
        nobs = self.nobs + other.nobs
        gap = (other.origin - self.origin) + (other.mean - self.mean)
        return RegressionMetrics(
            nobs,
            self.squared_error + other.squared_error,
            self.absolute_error + other.absolute_error,
            self.origin,
            self.mean + gap * other.nobs / nobs,
            self.spread + other.spread + gap * gap * self.nobs * other.nobs / nobs,
        )

    @property
    def mse(self) -> float:
        """The mean squared error."""
        return float(ratio(self.squared_error, self.nobs))

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return sqrt(self.mse)

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return float(ratio(self.absolute_error, self.nobs))

    @property
    def r_squared(self) -> float:
        """1 − RSS/TSS about these rows' own mean. It may be negative, and is NaN if TSS is 0."""
        return 1 - self.squared_error / self.spread if self.spread else nan

    def summary(self) -> Summary:
        """Describe the errors."""
        measures = {"RMSE": self.rmse, "MAE": self.mae, "R²": self.r_squared}
        facts = [("Rows", f"{self.nobs:,.0f}"), *((k, number(v)) for k, v in measures.items())]
        return Summary("Prediction errors", facts, notes=self.notes)


@checks_keywords
def regression_metrics(
    truth: object, predicted: object, *, counts: object = None, weights: object = None
) -> RegressionMetrics:
    """Measure predicted numbers: `.mse`, `.rmse`, `.mae` and `.r_squared`.

    Parameters
    ----------
    truth, predicted : vector of numbers
        Each row's response, and its prediction.
    counts, weights
        As in `roc`.

    Examples
    --------
    >>> regression_metrics([1, 2, 3, 6], [2, 2, 3, 5]).mae
    0.5
    """
    rows = read_inputs(counts, weights, truth=truth, predicted=predicted)
    vectors = {name: rows.numbers(name) for name in ("truth", "predicted")}
    for name, values in vectors.items():
        if np.isinf(values).any():
            raise DataError(f"{name!r} has an infinite value. Drop or correct those rows.")
    return replace(RegressionMetrics.of(**vectors, weights=rows.weights), notes=rows.notes)
