"""Sums of prediction errors that merge across batches, and the metrics computed from them."""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special

from betahat.assess.deviance import UnitDeviance
from betahat.base.arrays import Array, Bools, Floats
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
    nobs: float  # the rows, whatever their weights, with each trial as a row
    deviance: float | None

    @property
    def total_weight(self) -> float:
        """The sum of the rows' weights."""
        return self.losses.total_weight

    def confusion(
        self, classes: tuple[Label, ...], event: int, threshold: float | None
    ) -> Confusion:
        """Return the confusion matrix, with any weights scaled to a mean of one."""
        is_weighted = self.matrix.dtype.kind == "f"
        matrix = self.matrix * (self.nobs / self.total_weight) if is_weighted else self.matrix
        if len(classes) != 2:
            return Confusion(matrix, classes)
        return Confusion(matrix, classes, classes[event], threshold)

    def roc(self, classes: tuple[Label, ...], event: int, is_guess: bool) -> Roc | None:
        """Return the ROC curve, if there are two classes and both occur."""
        if len(classes) != 2 or not self.matrix.sum(axis=1).all():
            return None
        return Roc.of(self.scores[0], (classes[1 - event], classes[event]), (), is_guess)


class RegressionSums(NamedTuple):
    """The errors of predicted numbers on some rows."""

    errors: RegressionMetrics
    deviance: float | None
    pinball: float | None = None

    @property
    def total_weight(self) -> float:
        """The sum of the rows' weights."""
        return self.errors.nobs


MetricSums: TypeAlias = ClassificationSums | RegressionSums


class Observed(NamedTuple):
    """The observed responses of some rows, with their weights, counts and trials."""

    y: Array  # numbers, class codes or successes
    weights: Floats | None
    counts: Floats | None
    trials: Floats | None

    @property
    def row_weights(self) -> RowWeights:
        """How much each row counts in a metric."""
        return RowWeights(times(self.weights, self.counts), self.weights)

    def at(self, rows: Array | slice) -> "Observed":
        """Keep some rows."""
        return Observed._make(None if x is None else x[rows] for x in self)

    def nobs(self, marked: Bools) -> float:
        """Count the marked rows, each as often as its count."""
        return float(np.count_nonzero(marked) if self.counts is None else self.counts @ marked)


def predictions_of(model: Model, block: Block) -> Floats:
    """Return (1, rows) numbers, or a classifier's class codes above its probabilities.

    A probability that underflowed is given as its logarithm, so that the log loss stays finite.
    """
    if not has_classes(model):
        return model.score(block)
    values = model.decide(block)
    underflowed = values[1:] < np.finfo(np.float64).tiny
    if underflowed.any() and (scores := model.log_odds(block)) is not None:
        values[1:][underflowed] = special.log_softmax(scores, axis=0)[underflowed]
    return values


def without_log_underflows(values: Floats) -> Floats:
    """Turn the logarithms of `predictions_of` back into probabilities."""
    if len(values) == 1 or not (logged := values < 0).any():
        return values
    return np.asarray(np.exp(values, out=values.copy(), where=logged))


def sum_metrics(
    observed: Observed,
    values: Floats,
    event: int,
    deviance: UnitDeviance | None,
    *,
    calibrate: bool = False,
) -> MetricSums | None:
    """Sum the errors of the rows whose `predictions_of` are not NaN; None if there are none."""
    if (unscored := np.isnan(values[0])).all():
        return None
    if unscored.any():
        observed, values = observed.at(~unscored), values[:, ~unscored]
    y, trials, weights = observed.y, observed.trials, observed.row_weights
    if len(values) == 1:
        summed = total(deviance.of_numbers(y, values[0]), weights.total) if deviance else None
        losses_of = {"deviance": None} | ({deviance.metric: summed} if deviance else {})
        return RegressionSums(RegressionMetrics.of(y, values[0], weights), **losses_of)
    saturated_loss = 0.0
    if trials is not None:
        # Split each row in two, for its failures and for its successes.
        outcomes = np.array([trials - y, y])
        if outcomes.min() < 0 or (y != np.floor(y)).any():
            raise DataError("The response must count successes, from 0 to the number of trials.")
        if deviance:
            saturated_loss = -weights.sum(special.xlogy(outcomes, outcomes / trials).sum(axis=0))
        y, rows = np.nonzero(outcomes)
        values, weights = values[:, rows], weights.at(rows)
        weights = weights._replace(total=times(outcomes[y, rows], weights.total))
    n_classes, probabilities = len(values) - 1, without_log_underflows(values)[1:]
    matrix = confusion_counts(y, values[0].astype(np.intp), n_classes, weights)
    losses, bins = loss_sums(y, values[1:].T, weights), None
    if n_classes > 2:
        scores = scores_by_class(y, probabilities.T, weights)
    else:
        events, probability = y == event, probabilities[event]
        scores = (class_scores(events, probability, weights),)
        bins = bin_sums(events, probability, equal_edges(), weights) if calibrate else None
    summed = 2 * (losses.log - saturated_loss) if deviance else None
    return ClassificationSums(matrix, losses, scores, bins, weights.nobs(len(y)), summed)


def metrics_of(sums: MetricSums, auc: float | None = None) -> dict[str, float]:
    """Return the metrics by name. Give `auc` if it is known, to save sorting the scores."""
    if isinstance(sums, RegressionSums):
        found = {name: getattr(sums.errors, name) for name in metric_names(for_classes=False)}
        if sums.pinball is not None:
            found["pinball"] = sums.pinball / sums.total_weight
    else:
        found = {
            "error_rate": Confusion(sums.matrix, ()).error_rate,
            "auc": _auc(sums) if auc is None else auc,
            "log_loss": sums.losses.log_loss,
            "brier_score": sums.losses.brier_score,
        }
    if sums.deviance is not None:
        found["deviance"] = sums.deviance / sums.total_weight
    return found


def _auc(sums: ClassificationSums) -> float:
    """Return the AUC, or its mean over classes against the rest; NaN if there is one class."""
    if np.count_nonzero(sums.matrix.sum(axis=1)) < 2:
        return np.nan
    if len(sums.scores) == 1:
        return area_under_curve(*sums.scores[0].sort())
    return ClassAucs.of(sums.scores, range(len(sums.scores))).macro
