"""Sums of prediction errors that merge across batches, and the metrics computed from them."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special

from betahat.arrays import Array, Floats, Ints
from betahat.design import Block
from betahat.design.block import times
from betahat.errors import DataError
from betahat.levels import Label
from betahat.metrics.calibration import BinSums, bin_sums, equal_edges
from betahat.metrics.catalog import metric_names
from betahat.metrics.class_aucs import ClassAucs, scores_by_class
from betahat.metrics.confusion_matrix import Confusion, confusion_counts
from betahat.metrics.losses import LossSums, RegressionMetrics, loss_sums
from betahat.metrics.ranking import ClassScores, area, class_scores
from betahat.metrics.roc_curve import Roc
from betahat.models.model import ClassModel, Model


class ClassificationSums(NamedTuple):
    """A classifier's confusion counts, losses and scores on some rows."""

    matrix: Ints
    losses: LossSums
    scores: tuple[ClassScores, ...]  # the positive class's, or each class's if there are more
    bins: BinSums | None

    @property
    def has_every_class(self) -> bool:
        """Whether each class is the true one in some row."""
        return bool(self.matrix.sum(axis=1).all())

    def roc(self, negative: Label, positive: Label, is_guess: bool) -> Roc | None:
        """Return the curve of two classes, if both occur."""
        if not self.has_every_class:
            return None
        return Roc.of(self.scores[0], (negative, positive), positive_is_guess=is_guess)


MetricSums: TypeAlias = ClassificationSums | RegressionMetrics


class Observed(NamedTuple):
    """The observed responses of some rows, with their weights and trials."""

    y: Array  # numbers, class codes or successes
    mass: Floats | None
    trials: Floats | None

    @classmethod
    def of(cls, block: Block) -> "Observed":
        """Take it from a block."""
        return cls(block.y, block.mass, block.trials)

    def at(self, rows: Array | slice) -> "Observed":
        """Keep some rows."""
        y, mass, trials = self
        return Observed(y[rows], *(None if x is None else x[rows] for x in (mass, trials)))


def predictions_of(model: Model, block: Block) -> Floats:
    """Return (1, rows) numbers, or a classifier's class codes above its probabilities."""
    if isinstance(model, ClassModel):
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
    observed: Observed, values: Floats, event: int, *, calibrate: bool = False
) -> MetricSums:
    """Sum the errors of predictions, none of them NaN, laid out as in `predictions_of`."""
    y, counts, trials = observed
    if len(values) == 1:
        return RegressionMetrics.of(y, values[0], counts)
    if trials is not None:
        # A row of trials is its failures and its successes.
        outcomes = np.array([trials - y, y])
        if outcomes.min() < 0 or (y != np.floor(y)).any():
            raise DataError("The response must count successes, from 0 to the number of trials.")
        y, rows = np.nonzero(outcomes)
        counts = times(outcomes[y, rows], None if counts is None else counts[rows])
        values = values[:, rows]
    n_classes, probabilities = len(values) - 1, without_log_underflows(values)[1:]
    matrix = confusion_counts(y, values[0].astype(np.intp), n_classes, counts)
    losses = loss_sums(y, values[1:].T, counts)
    if n_classes > 2:
        return ClassificationSums(matrix, losses, scores_by_class(y, probabilities.T, counts), None)
    events, probability = y == event, probabilities[event]
    bins = bin_sums(events, probability, equal_edges(), counts) if calibrate else None
    return ClassificationSums(matrix, losses, (class_scores(events, probability, counts),), bins)


def metrics_of(sums: MetricSums, auc: float | None = None) -> dict[str, float]:
    """Return the metrics by name. Give `auc` if it is known, to save sorting the scores."""
    if isinstance(sums, RegressionMetrics):
        return {name: getattr(sums, name) for name in metric_names(for_classes=False)}
    return {
        "error_rate": Confusion(sums.matrix, ()).error_rate,
        "auc": auc_of(sums) if auc is None else auc,
        "log_loss": sums.losses.log_loss,
        "brier_score": sums.losses.brier_score,
    }


def auc_of(sums: ClassificationSums) -> float:
    """Return the AUC, or its mean over classes against the rest; NaN if there is one class."""
    if np.count_nonzero(sums.matrix.sum(axis=1)) < 2:
        return np.nan
    if len(sums.scores) == 1:
        return area(*sums.scores[0].ranked())
    return ClassAucs.of(sums.scores, range(len(sums.scores))).macro
