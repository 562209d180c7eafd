"""How well a score ranks one class above another, at every threshold."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, isnan, sqrt
from typing import TYPE_CHECKING

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, require_count, require_share
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.metrics.arithmetic import normal_margin
from betahat.metrics.confusion_matrix import BinaryCounts, Confusion, Costs, guessed_positive_error
from betahat.metrics.inputs import (
    is_alphabetical_guess,
    mark_positive,
    one_class_error,
    read_inputs,
    require_threshold,
)
from betahat.metrics.ranking import (
    ClassScores,
    SortedScores,
    area_under_curve,
    class_scores,
    delong_variance,
    gains_columns,
    ks_statistic,
)

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class Roc(Displayed):
    """A ROC curve. Throughout, a row is called positive when its score exceeds the threshold."""

    auc: float
    classes: tuple[Label, Label]  # negative, positive
    negatives: SortedScores
    positives: SortedScores
    notes: tuple[str, ...] = ()
    positive_is_guess: bool = False  # it was chosen only by alphabetical order

    @classmethod
    def of(
        cls,
        scores: ClassScores,
        classes: tuple[Label, Label],
        notes: tuple[str, ...] = (),
        positive_is_guess: bool = False,
    ) -> "Roc":
        """Make the curve of merged scores. `classes` names the negative, then the positive."""
        negatives, positives = scores.sort()
        if not (negatives.size and positives.size):
            raise one_class_error(classes[bool(positives.size)])
        auc = area_under_curve(negatives, positives)
        return cls(auc, classes, negatives, positives, notes, positive_is_guess)

    @property
    def positive(self) -> Label:
        """The class that high scores stand for."""
        return self.classes[1]

    @cached_property
    def auc_std_error(self) -> float:
        """DeLong's standard error of the AUC; NaN if a class has one row, or there is no AUC."""
        if isnan(self.auc):
            return self.auc
        pairs = (self.negatives, self.positives), (self.positives, self.negatives)
        variances = (
            delong_variance(other.midranks(own.values) / other.size, own.weights)
            for own, other in pairs
        )
        return sqrt(sum(variances))

    @property
    def average_precision(self) -> float:
        """The area under the precision-recall steps, without interpolation."""
        tp, fp, _, _ = self._counts(self._distinct_thresholds())
        return float(np.diff(tp) @ (tp[1:] / (tp + fp)[1:]) / self.positives.size)

    @property
    def gini(self) -> float:
        """The Gini coefficient, 2 AUC − 1."""
        return 2 * self.auc - 1

    @cached_property
    def ks(self) -> float:
        """The Kolmogorov-Smirnov statistic: the widest gap between the classes' distributions."""
        return ks_statistic(self.negatives, self.positives)

    def gains(self, bins: int = 10) -> "pl.DataFrame":
        """Return gains and lift in equal shares of the rows, from the highest scores down.

        Each `bin` has its `min_score`, `n` rows, `events`, their `rate`, and `lift` over the rate
        in all rows. Down to that bin come the `share` of rows, the `gain` (share of events) and
        `cumulative_lift`. Tied rows are divided between bins in proportion.
        """
        require_count("bins", bins, most=limits.METRIC_BINS)
        return frame(gains_columns(self.negatives, self.positives, int(bins)))

    def deciles(self) -> Grid:
        """Return `gains` by tenths as a table to show."""
        columns = gains_columns(self.negatives, self.positives, 10)
        shown = {"decile": columns.pop("bin")} | {k: x for k, x in columns.items() if k != "share"}
        return Grid(shown, "Gains by decile, from the highest scores down")

    def auc_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return DeLong's confidence interval for the AUC, cut to [0, 1]."""
        margin = normal_margin(level) * self.auc_std_error
        low, high = np.clip([self.auc - margin, self.auc + margin], 0, 1).tolist()
        return low, high

    def curve(self) -> "pl.DataFrame":
        """Return the corners from (0, 0) to (1, 1), as thresholds fall. Ties make one step."""
        rates = "false_positive_rate", "sensitivity", "specificity"
        return self.thresholds().select("threshold", *rates)

    def precision_recall(self) -> "pl.DataFrame":
        """Return `threshold`, `recall` and `precision` wherever some row is called positive."""
        table = self.thresholds().slice(1).rename({"sensitivity": "recall"})
        return table.select("threshold", "recall", "precision")

    def thresholds(self, at: object = None) -> "pl.DataFrame":
        """Return the counts and every rate at the thresholds `at`, or at each that differs.

        No threshold calls a score of −inf positive, so a row that does has the threshold NaN.
        """
        if at is None:
            cuts = self._distinct_thresholds()
        else:
            given = np.ravel(np.asarray(at, dtype=object))
            cuts = np.array([require_threshold(threshold) for threshold in given])
        counts = self._counts(cuts)
        errors = (counts.fp + counts.fn) / (self.negatives.size + self.positives.size)
        return frame(
            {"threshold": cuts, **counts._asdict(), "error_rate": errors, **counts.rates()}
        )

    def confusion(self, threshold: float) -> Confusion:
        """Return the confusion matrix at one threshold, with the negative class first."""
        threshold = require_threshold(threshold)
        tp, fp, tn, fn = np.ravel(self._counts(np.array([threshold])))
        return Confusion(np.array([[tn, fp], [fn, tp]]), self.classes, self.positive, threshold)

    def best_threshold(
        self,
        *,
        cost_fp: float | None = None,
        cost_fn: float | None = None,
        sensitivity: float | None = None,
    ) -> float:
        """Return the threshold that does best on these rows; of equals, the highest.

        By default it maximises Youden's index, sensitivity + specificity − 1. Costs and a
        sensitivity are refused if only the alphabet chose the positive class.

        Parameters
        ----------
        cost_fp, cost_fn : float, optional
            Minimise the total cost of false positives and negatives. One left out is 1.
        sensitivity : float, optional
            Reach at least this sensitivity with the fewest false positives.
        """
        costs = Costs(cost_fp, cost_fn)
        if self.positive_is_guess and (costs.are_given or sensitivity is not None):
            raise guessed_positive_error(*self.classes)
        cuts = self._distinct_thresholds()
        cuts = cuts[~np.isnan(cuts)]
        counts = self._counts(cuts)
        if sensitivity is not None:
            if costs.are_given:
                raise BetahatError("Give either costs or a required sensitivity, not both.")
            require_share("sensitivity", sensitivity, ends=True)
            enough = counts.tp / self.positives.size >= sensitivity
            if not enough.any():
                raise DataError(
                    f"No threshold reaches a sensitivity of {sensitivity}, as some positive rows "
                    "score -inf. Ask for less."
                )
            fewest = counts.fp == counts.fp[enough.argmax()]
            return float(cuts[fewest][-1])
        # Youden's index is the total cost when each class's errors cost the other's size.
        sizes = self.positives.size, self.negatives.size
        pair = costs.or_one() if costs.are_given else sizes
        total = pair[0] / max(pair) * counts.fp + pair[1] / max(pair) * counts.fn
        return float(cuts[(total <= total.min() * (1 + 1e-15)).argmax()])

    def summary(self) -> Summary:
        """Describe the classes, the AUC and its interval."""
        low, high = self.auc_interval()
        interval = "" if isnan(low) else f" (95% interval {number(low, 4)} to {number(high, 4)})"
        facts = [
            ("Rows", f"{self.negatives.nobs + self.positives.nobs:,}"),
            ("Positive class", f"{label_text(self.positive)} ({self.positives.nobs:,})"),
            ("AUC", number(self.auc, 4) + interval),
        ]
        notes = list(self.notes)
        if high < 0.5:
            notes.append("The positive class tends to score lower. Check positive= and the score.")
        return Summary("ROC curve", facts, notes=notes)

    def _distinct_thresholds(self) -> Floats:
        """Return a threshold for each way to split the scores, in descending order."""
        scores = np.union1d(self.negatives.values, self.positives.values)[::-1]
        above, below = scores[:-1], scores[1:]
        with np.errstate(invalid="ignore", over="ignore"):
            middle = above / 2 + below / 2
            # NumPy rounds a threshold to float32 to compare it with such scores; allow for both.
            single = middle.astype(np.float32)
            splits = (below <= middle) & (middle < above) & (single != above)
        lowest = -inf if scores[-1] > -inf else np.nan
        return np.concatenate([[inf], np.where(splits, middle, below), [lowest]])

    def _counts(self, cuts: Floats) -> BinaryCounts:
        tn, fn = (side.at_most(cuts) * ~np.isnan(cuts) for side in (self.negatives, self.positives))
        return BinaryCounts(self.positives.size - fn, self.negatives.size - tn, tn, fn)


@checks_keywords
def roc(
    truth: object,
    score: object,
    *,
    positive: Label | None = None,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> Roc:
    """Judge a score at every threshold. The curve is never flipped.

    Parameters
    ----------
    truth : vector of labels
    score : vector, or matrix with a column for each class
        Higher for the positive class. Infinite scores rank like any others.
    positive : label, optional
        Of two classes it defaults to 1, True or yes, else the last. Of more, it faces the rest.
    classes : sequence of labels, optional
        The classes of a matrix's columns. Without it or headings that name them, they are those of
        `truth` in sorted order; labels whose level order differs from that are refused.
    counts : vector, optional
        How often each row occurs.
    weights : vector, optional
        Sampling weights. Their scale does not matter: they are brought to a mean of one.

    Examples
    --------
    >>> roc(["no", "no", "yes", "yes"], [0.1, 0.3, 0.15, 0.9]).auc
    0.75
    """
    rows = read_inputs(counts, weights, truth=truth, score=score)
    labels = rows.varied_truth()
    events, names = mark_positive(labels, positive)
    guess = is_alphabetical_guess(labels.labels, positive)
    scores = class_scores(events, rows.scores_for("score", names[1], classes), rows.weights)
    return Roc.of(scores, names, rows.notes, guess)
