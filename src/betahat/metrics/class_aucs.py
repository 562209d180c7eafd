"""The area under the curve of each class against the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.metrics.inputs import complete_rows
from betahat.metrics.ranking import ClassScores, area, class_scores
from betahat.metrics.rates import average
from betahat.metrics.roc_curve import varied_truth

if TYPE_CHECKING:
    import polars as pl


def scores_by_class(
    truth: Ints, scores: Array, mass: Floats | None = None, weights: Floats | None = None
) -> tuple[ClassScores, ...]:
    """Split each class's column of scores into that class and the rest."""
    return tuple(
        class_scores(truth == k, column, mass, weights) for k, column in enumerate(scores.T)
    )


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
        for negatives, positives in map(ClassScores.ranked, scores):
            aucs.append(area(negatives, positives))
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
    """Measure each class's AUC against the rest, from a matrix with a column a class.

    The arguments are as in `roc`.
    """
    rows = complete_rows(counts, weights, truth=truth, score=score)
    varied_truth(rows)
    labels, matrix = rows.by_class("score", classes)
    scores = scores_by_class(labels.codes, matrix, rows.mass, rows.weights)
    return ClassAucs.of(scores, labels.labels, rows.notes)
