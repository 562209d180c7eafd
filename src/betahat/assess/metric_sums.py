"""Sums of prediction errors that merge across batches, and the metrics computed from them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special

from betahat.assess.deviance import Deviance
from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError
from betahat.base.levels import Label
from betahat.design import Block
from betahat.design.block import times, total
from betahat.metrics.arithmetic import RowWeights
from betahat.metrics.aucs import ClassAucs, scores_by_class
from betahat.metrics.calibration import BinSums, bin_sums, equal_edges
from betahat.metrics.catalog import metric_names
from betahat.metrics.confusion_matrix import Confusion, confusion_counts
from betahat.metrics.losses import LossSums, RegressionMetrics, loss_sums
from betahat.metrics.ranking import ClassScores, area_under_curve, class_scores
from betahat.metrics.roc_curve import Roc
from betahat.results.model import Model, has_classes


class ClassificationSums(NamedTuple):
    """A classifier's confusion counts, losses and scores on some rows."""

    matrix: Array
    losses: LossSums
    scores: tuple[ClassScores, ...]  # the positive class's, or each class's if there are more
    bins: BinSums | None
    nobs: float  # whatever their weights, and each trial as a row
    deviance: float | None

    @property
    def mass(self) -> float:
        """The total weight."""
        return self.losses.total_weight

    @property
    def scaled_matrix(self) -> Array:
        """The confusion matrix, with any weights brought to a mean of one."""
        is_weighted = self.matrix.dtype.kind == "f"
        return self.matrix * (self.nobs / self.mass) if is_weighted else self.matrix

    @property
    def has_every_class(self) -> bool:
        """Whether each class is the true one in some row."""
        return bool(self.matrix.sum(axis=1).all())

    def roc(self, negative: Label, positive: Label, is_guess: bool) -> Roc | None:
        """Return the curve of two classes, if both occur."""
        if not self.has_every_class:
            return None
        return Roc.of(self.scores[0], (negative, positive), positive_is_guess=is_guess)


class RegressionSums(NamedTuple):
    """The errors of predicted numbers on some rows."""

    errors: RegressionMetrics
    deviance: float | None

    @property
    def mass(self) -> float:
        """The total weight."""
        return self.errors.nobs


MetricSums: TypeAlias = ClassificationSums | RegressionSums


class Observed(NamedTuple):
    """The observed responses of some rows, with their weights and trials."""

    y: Array  # numbers, class codes or successes
    mass: Floats | None
    trials: Floats | None
    weights: Floats | None

    @classmethod
    def of(cls, block: Block) -> "Observed":
        """Take it from a block."""
        return cls(block.y, block.mass, block.trials, block.weights)

    def at(self, rows: Array | slice) -> "Observed":
        """Keep some rows."""
        y, *amounts = self
        return Observed(y[rows], *(None if x is None else x[rows] for x in amounts))


def predictions_of(model: Model, block: Block) -> Floats:
    """Return (1, rows) numbers, or a classifier's class codes above its probabilities."""
    if has_classes(model):
        return with_log_underflows(model.decide(block), lambda: model.log_odds(block))
    return model.score(block)


def with_log_underflows(values: Floats, log_odds: Callable[[], Floats | None]) -> Floats:
    """Write each probability that underflowed as its logarithm, so the log loss stays finite."""
    probabilities = values[1:]
    vanished = probabilities < np.finfo(np.float64).tiny
    if vanished.any() and (scores := log_odds()) is not None:
        probabilities[vanished] = special.log_softmax(scores, axis=0)[vanished]
    return values


def without_log_underflows(values: Floats) -> Floats:
    """Turn the logarithms of `with_log_underflows` back into probabilities."""
    if len(values) == 1 or not (logged := values < 0).any():
        return values
    return np.asarray(np.exp(values, out=values.copy(), where=logged))


def sum_metrics(
    observed: Observed,
    values: Floats,
    event: int,
    deviance: Deviance | None,
    *,
    calibrate: bool = False,
) -> MetricSums:
    """Sum the errors of predictions, none of them NaN, laid out as in `predictions_of`."""
    y, mass, trials, weights = observed
    if len(values) == 1:
        summed = total(deviance.of_numbers(y, values[0]), mass) if deviance else None
        return RegressionSums(RegressionMetrics.of(y, values[0], RowWeights(mass)), summed)
    least_loss = 0.0
    if trials is not None:
        # A row of trials is its failures and its successes.
        outcomes = np.array([trials - y, y])
        if outcomes.min() < 0 or (y != np.floor(y)).any():
            raise DataError("The response must count successes, from 0 to the number of trials.")
        if deviance:
            least_loss = -total(special.xlogy(outcomes, outcomes / trials).sum(axis=0), mass)
        y, rows = np.nonzero(outcomes)
        mass = times(outcomes[y, rows], None if mass is None else mass[rows])
        values, weights = values[:, rows], None if weights is None else weights[rows]
    each = RowWeights(mass, weights)
    n_classes, probabilities = len(values) - 1, without_log_underflows(values)[1:]
    matrix = confusion_counts(y, values[0].astype(np.intp), n_classes, each)
    losses, bins = loss_sums(y, values[1:].T, each), None
    if n_classes > 2:
        scores = scores_by_class(y, probabilities.T, each)
    else:
        events, probability = y == event, probabilities[event]
        scores = (class_scores(events, probability, each),)
        bins = bin_sums(events, probability, equal_edges(), each) if calibrate else None
    nobs = losses.total_weight if weights is None else total(1 / weights, mass)
    summed = 2 * (losses.log - least_loss) if deviance else None
    return ClassificationSums(matrix, losses, scores, bins, nobs, summed)


def metrics_of(sums: MetricSums, auc: float | None = None) -> dict[str, float]:
    """Return the metrics by name. Give `auc` if it is known, to save sorting the scores."""
    if isinstance(sums, RegressionSums):
        found = {name: getattr(sums.errors, name) for name in metric_names(for_classes=False)}
    else:
        found = {
            "error_rate": Confusion(sums.matrix, ()).error_rate,
            "auc": auc_of(sums) if auc is None else auc,
            "log_loss": sums.losses.log_loss,
            "brier_score": sums.losses.brier_score,
        }
    if sums.deviance is not None:
        found["deviance"] = sums.deviance / sums.mass
    return found


def auc_of(sums: ClassificationSums) -> float:
    """Return the AUC, or its mean over classes against the rest; NaN if there is one class."""
    if np.count_nonzero(sums.matrix.sum(axis=1)) < 2:
        return np.nan
    if len(sums.scores) == 1:
        return area_under_curve(*sums.scores[0].sort())
    return ClassAucs.of(sums.scores, range(len(sums.scores))).macro
