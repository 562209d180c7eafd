"""Several AUCs on the same rows: DeLong's test of two scores, and each class against the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import erfc, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame, number, p_text
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.metrics.arithmetic import RowWeights, average, normal_margin, ratio
from betahat.metrics.inputs import mark_positive, read_inputs
from betahat.metrics.ranking import ClassScores, area_under_curve, class_scores, delong_variance

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False)
class RocTest(Displayed):
    """DeLong's paired test. `difference` is the first AUC less the second."""

    aucs: tuple[float, float]
    difference: float
    std_error: float
    statistic: float
    p_value: float
    positive: Label
    notes: tuple[str, ...] = ()

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return a confidence interval for the difference."""
        margin = normal_margin(level) * self.std_error
        return self.difference - margin, self.difference + margin

    def summary(self) -> Summary:
        """Describe the two areas and the test."""
        low, high = (number(end, 4) for end in self.interval())
        facts = [
            ("Positive class", label_text(self.positive)),
            ("AUC", " against ".join(number(auc, 4) for auc in self.aucs)),
            ("Difference", f"{number(self.difference, 4)} (95% interval {low} to {high})"),
            ("z", number(self.statistic, 4)),
            ("p-value", p_text(self.p_value)),
        ]
        return Summary("DeLong's paired test of two ROC curves", facts, notes=self.notes)


@checks_keywords
def roc_test(
    truth: object,
    first: object,
    second: object,
    *,
    positive: Label | None = None,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> RocTest:
    """Test whether two scores for the same rows have the same AUC, two-sided, after DeLong.

    A row that lacks either score is dropped from both.

    Parameters
    ----------
    truth : vector of labels
        Each row's true class.
    first, second : vector, or matrix with a column for each class
        The two scores, each higher for the positive class.
    positive, classes, counts, weights
        As in `roc`.
    """
    rows = read_inputs(counts, weights, truth=truth, first=first, second=second)
    events, names = mark_positive(rows.varied_truth(), positive)
    (auc, placements), (other_auc, other_placements) = (
        _placements(events, rows.scores_for(name, names[1], classes), rows.weights)
        for name in ("first", "second")
    )
    gaps, difference = placements - other_placements, auc - other_auc
    variances = (delong_variance(gaps[side], rows.weights.at(side)) for side in (events, ~events))
    std_error = sqrt(sum(variances))
    z = 0.0 if difference == std_error == 0 else float(ratio(difference, std_error))
    p_value = erfc(abs(z) / sqrt(2))
    return RocTest((auc, other_auc), difference, std_error, z, p_value, names[1], rows.notes)


def _placements(events: Bools, score: Array, weights: RowWeights) -> tuple[float, Floats]:
    """Return the AUC and, for each row, the share of the other class that it outscores."""
    negatives, positives = class_scores(events, score, weights).sort()
    order = np.argsort(score)
    placements = np.empty(len(score))
    for side, own, other in ((events, positives, negatives), (~events, negatives, positives)):
        placements[order[side[order]]] = other.midranks(own.values) / other.size
    return area_under_curve(negatives, positives), placements


def scores_by_class(truth: Ints, scores: Array, weights: RowWeights) -> tuple[ClassScores, ...]:
    """Split each class's column of scores into that class and the rest."""
    return tuple(class_scores(truth == k, column, weights) for k, column in enumerate(scores.T))


@dataclass(frozen=True, eq=False, repr=False)
class ClassAucs(Displayed):
    """Each class's AUC against the rest; NaN for a class with no rows."""

    classes: tuple[Label, ...]
    aucs: Floats
    sizes: Array
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, scores: Sequence[ClassScores], classes: Sequence[Label], notes: tuple[str, ...] = ()
    ) -> "ClassAucs":
        """Measure the merged result of `scores_by_class`."""
        aucs, sizes = [], []
        for negatives, positives in map(ClassScores.sort, scores):
            aucs.append(area_under_curve(negatives, positives))
            sizes.append(positives.size)
        return cls(tuple(classes), np.array(aucs), np.array(sizes), notes)

    @property
    def macro(self) -> float:
        """The mean AUC of the classes that have rows."""
        return average(self.aucs, self.sizes > 0)

    @property
    def weighted(self) -> float:
        """The mean AUC with classes weighted by their rows."""
        return average(self.aucs, self.sizes)

    def by_class(self) -> "pl.DataFrame":
        """Return `class`, `n` and `auc`."""
        return frame(self._by_class())

    def summary(self) -> Summary:
        """Describe each class and the averages."""
        closing = [("Macro", number(self.macro, 4)), ("Weighted", number(self.weighted, 4))]
        title = "AUC of each class against the rest"
        return Summary(title, (), [Grid(self._by_class())], closing, self.notes)

    def _by_class(self) -> dict[str, Any]:
        return {"class": list(map(label_text, self.classes)), "n": self.sizes, "auc": self.aucs}


@checks_keywords
def auc_by_class(
    truth: object,
    score: object,
    *,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> ClassAucs:
    """Measure each class's AUC against the rest, from a matrix with a column for each class.

    Parameters
    ----------
    truth : vector of labels
        Each row's true class.
    score : matrix with a column for each class
        Higher where that class is more likely.
    classes, counts, weights
        As in `roc`.
    """
    rows = read_inputs(counts, weights, truth=truth, score=score)
    rows.varied_truth()
    labels, matrix = rows.by_class("score", classes)
    scores = scores_by_class(labels.codes, matrix, rows.weights)
    return ClassAucs.of(scores, labels.labels, rows.notes)
