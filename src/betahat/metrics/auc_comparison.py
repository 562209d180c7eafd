"""DeLong's test of whether two scores for the same rows have the same area under the curve."""

from dataclasses import dataclass
from math import erfc, sqrt

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.base.display import Displayed, Summary, number, p_text
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.metrics.inputs import Vectors, binary, complete_rows
from betahat.metrics.ranking import area, class_scores, variance_of_mean
from betahat.metrics.rates import normal_margin, ratio
from betahat.metrics.roc_curve import varied_truth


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

    The arguments are as in `roc`. A row that lacks either score is dropped from both.
    """
    rows = complete_rows(counts, weights, truth=truth, first=first, second=second)
    events, names = binary(varied_truth(rows), positive)
    (auc, placed), (other_auc, other_placed) = (
        _placements(events, rows.scores_for(name, names[1], classes), rows)
        for name in ("first", "second")
    )
    gaps, difference = placed - other_placed, auc - other_auc
    std_error = sqrt(
        sum(
            variance_of_mean(
                gaps[side], *(None if x is None else x[side] for x in (rows.mass, rows.weights))
            )
            for side in (events, ~events)
        )
    )
    z = 0.0 if difference == std_error == 0 else float(ratio(difference, std_error))
    p_value = erfc(abs(z) / sqrt(2))
    return RocTest((auc, other_auc), difference, std_error, z, p_value, names[1], rows.notes)


def _placements(events: Bools, score: Array, rows: Vectors) -> tuple[float, Floats]:
    """Return the AUC and, for each row, the share of the other class that it outscores."""
    negatives, positives = class_scores(events, score, rows.mass, rows.weights).ranked()
    order = np.argsort(score)
    placed = np.empty(len(score))
    for side, own, other in ((events, positives, negatives), (~events, negatives, positives)):
        placed[order[side[order]]] = other.beaten_by(own.values) / other.size
    return area(negatives, positives), placed
