"""Predicted classes counted against the true ones."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, LimitError, listing
from betahat.base.keywords import checks_keywords
from betahat.base.levels import (
    MAX_CLASSES,
    Label,
    label_place,
    label_text,
    order_labels,
    positive_index,
)
from betahat.metrics.inputs import (
    Vectors,
    binary,
    complete_rows,
    completed,
    recode,
    require_threshold,
)
from betahat.metrics.rates import Outcomes, average, ratio

if TYPE_CHECKING:
    import polars as pl


def confusion_counts(
    truth: Ints | Bools,
    predicted: Ints | Bools,
    n_classes: int,
    mass: Floats | None = None,
    weights: Floats | None = None,
) -> Array:
    """Count class codes into a matrix with the truth in rows. Matrices merge by `+`.

    `mass` is each row's count times its weight. Without `weights`, the matrix is of integers.
    """
    cells = truth.astype(np.intp)
    cells *= n_classes
    cells += predicted
    matrix = np.bincount(cells, mass, n_classes**2).reshape(n_classes, n_classes)
    return matrix.astype(np.int64) if weights is None else matrix


@dataclass(frozen=True, eq=False, repr=False)
class Confusion(Displayed):
    """A confusion matrix and its rates. An undefined rate is NaN.

    Attributes
    ----------
    matrix : (K, K) array
        Counts, with the truth in rows and the prediction in columns, in the order of `classes`.
        Under sampling weights they are sums of weights, scaled to add up to the number of rows.
    positive : label or None
        The class that `tp`, `sensitivity` and the like are about, against all the others.
    """

    matrix: Array
    classes: tuple[Label, ...]
    positive: Label | None = None
    threshold: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def nobs(self) -> int:
        """The number of rows."""
        return round(float(self.matrix.sum()))

    @property
    def accuracy(self) -> float:
        """The share of rows predicted rightly."""
        return float(ratio(self.matrix.trace(), self.matrix.sum()))

    @property
    def error_rate(self) -> float:
        """The share of rows predicted wrongly."""
        return float(ratio(self.matrix.sum() - self.matrix.trace(), self.matrix.sum()))

    @property
    def null_error_rate(self) -> float:
        """The error rate of always guessing the commonest class."""
        return float(ratio(self.matrix.sum() - self.matrix.sum(axis=1).max(), self.matrix.sum()))

    @property
    def tp(self) -> float:
        """Positive rows predicted positive."""
        return self._count(self._outcomes().tp)

    @property
    def fp(self) -> float:
        """Negative rows predicted positive."""
        return self._count(self._outcomes().fp)

    @property
    def tn(self) -> float:
        """Negative rows predicted negative."""
        return self._count(self._outcomes().tn)

    @property
    def fn(self) -> float:
        """Positive rows predicted negative."""
        return self._count(self._outcomes().fn)

    @property
    def sensitivity(self) -> float:
        """The share of positive rows that are found; also called recall."""
        return self._rates()["sensitivity"]

    @property
    def specificity(self) -> float:
        """The share of negative rows predicted negative."""
        return self._rates()["specificity"]

    @property
    def false_positive_rate(self) -> float:
        """The share of negative rows predicted positive."""
        return self._rates()["false_positive_rate"]

    @property
    def false_negative_rate(self) -> float:
        """The share of positive rows that are missed."""
        return self._rates()["false_negative_rate"]

    @property
    def precision(self) -> float:
        """The share of positive predictions that are right."""
        return self._rates()["precision"]

    @property
    def npv(self) -> float:
        """The share of negative predictions that are right."""
        return self._rates()["npv"]

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and sensitivity."""
        return self._rates()["f1"]

    def cost(self, *, cost_fp: float | None = None, cost_fn: float | None = None) -> float:
        """Return the mean cost of a row's false positives and negatives. A cost left out is 1."""
        alarm, miss = require_cost("cost_fp", cost_fp), require_cost("cost_fn", cost_fn)
        return float(ratio(alarm * self.fp + miss * self.fn, self.matrix.sum()))

    def table(self) -> "pl.DataFrame":
        """Return the matrix with its labels: `truth`, then a column for each predicted class."""
        return frame(self._table())

    def by_class(self) -> "pl.DataFrame":
        """Return each class's number of rows and its rates against the rest."""
        return frame(self._by_class())

    def averages(self) -> "pl.DataFrame":
        """Return the rates averaged over classes.

        `macro` weighs classes equally, `weighted` by their rows, and `micro` pools their counts.
        """
        return frame(self._averages())

    def summary(self) -> Summary:
        """Describe the matrix, the error beside that of guessing, and the rates."""
        facts = [("Rows", f"{self.nobs:,}")]
        grids = [Grid(self._table())]
        commonest = label_text(self.classes[self.matrix.sum(axis=1).argmax()])
        guessing = f"always guessing {commonest}: {number(self.null_error_rate, 4)}"
        closing = [
            ("Accuracy", number(self.accuracy, 4)),
            ("Error rate", f"{number(self.error_rate, 4)} ({guessing})"),
        ]
        if self.positive is not None:
            rule = "" if self.threshold is None else f", when score > {number(self.threshold)}"
            facts.append(("Positive class", label_text(self.positive) + rule))
            for name, value in self._rates().items():
                title = "negative predictive value" if name == "npv" else name.replace("_", " ")
                closing.append((title.capitalize(), number(value, 4)))
        if len(self.classes) > 2:
            for columns in (self._by_class(), self._averages()):
                grids.append(Grid({k: v for k, v in columns.items() if not k.startswith("false")}))
        return Summary("Confusion matrix", facts, grids, closing, self.notes)

    def _event(self) -> int:
        if self.positive is None:
            raise DataError(
                f"With the classes {listing(self.classes)}, this needs a positive class. "
                "Pass positive=, or see by_class() and averages()."
            )
        return self.classes.index(self.positive)

    def _count(self, by_class: Array) -> float:
        count: float = by_class[self._event()].item()
        return count

    def _outcomes(self) -> Outcomes:
        tp = self.matrix.diagonal()
        fp, fn = self.matrix.sum(axis=0) - tp, self.matrix.sum(axis=1) - tp
        return Outcomes(tp, fp, np.maximum(self.matrix.sum() - tp - fp - fn, 0), fn)

    def _rates(self) -> dict[str, float]:
        return {name: float(rate[self._event()]) for name, rate in self._outcomes().rates().items()}

    def _table(self) -> dict[str, Any]:
        names = [label_text(label) for label in self.classes]
        return {"truth": names} | {f"predicted {x}": self.matrix[:, j] for j, x in enumerate(names)}

    def _by_class(self) -> dict[str, Any]:
        names = [label_text(label) for label in self.classes]
        return {"class": names, "n": self.matrix.sum(axis=1), **self._outcomes().rates()}

    def _averages(self) -> dict[str, Any]:
        outcomes, sizes = self._outcomes(), self.matrix.sum(axis=1)
        pooled = Outcomes(*(counts.sum() for counts in outcomes)).rates()
        return {"average": ["macro", "micro", "weighted"]} | {
            name: [average(rate, 1), float(pooled[name]), average(rate, sizes)]
            for name, rate in outcomes.rates().items()
        }


def require_cost(option: str, value: object) -> float:
    """Return the cost of one mistake, which is 1 unless it is given."""
    if value is None:
        return 1.0
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise BetahatError(f"{option} must be a positive number, not {value!r}.")
    return float(value)


def guessed_positive(negative: Label, positive: Label) -> BetahatError:
    """Return the refusal of costs for a positive class that nobody chose."""
    return BetahatError(
        f"Costs and sensitivity depend on which of {negative!r} and {positive!r} is the positive "
        f"class, and only the alphabet suggests {positive!r}. Name the class to be detected with "
        "positive=."
    )


@checks_keywords
def confusion(
    truth: object,
    predicted: object,
    threshold: float | None = None,
    *,
    positive: Label | None = None,
    counts: object = None,
    weights: object = None,
) -> Confusion:
    """Count predictions against the truth, for two or more classes.

    Parameters
    ----------
    truth : vector of labels
    predicted : vector of labels, or of scores if `threshold` is given
    threshold : float, optional
        A row is predicted positive when its score exceeds this.
    positive : label, optional
        The event. Of two classes it defaults to 1, True or yes, else the last.
    counts : vector, optional
        How often each row occurs.
    weights : vector, optional
        Sampling weights. Their scale does not matter: they are brought to a mean of one.

    Examples
    --------
    >>> confusion(["no", "no", "yes", "yes"], [0.1, 0.3, 0.15, 0.9], threshold=0.2).sensitivity
    0.5
    """
    rows = complete_rows(counts, weights, truth=truth, predicted=predicted)
    if threshold is None:
        return _of_labels(rows, positive)
    threshold = require_threshold(threshold)
    labels = rows.labels("truth")
    events, classes = binary(labels, positive)
    # A Python float would be rounded to the precision of float32 scores.
    called = rows.numbers("predicted") > np.float64(threshold)
    matrix = confusion_counts(events, called, 2, rows.mass, rows.weights)
    levels = order_labels(classes, rows.fields["truth"].declared)
    if levels != classes and len(labels.labels) <= 2:
        matrix = matrix[::-1, ::-1]
    else:
        levels = classes
    return Confusion(matrix, levels, classes[1], threshold, rows.notes)


def _of_labels(rows: Vectors, positive: Label | None) -> Confusion:
    truth = rows.labels("truth")
    if rows.fields["predicted"].kind == "number":
        values = rows.numbers("predicted")
        fractions = np.unique(values[values != np.round(values)])
        if any(label_place(float(value), truth.labels) < 0 for value in fractions):
            raise DataError("'predicted' holds scores, not labels. Pass threshold=, such as 0.5.")
    predicted = rows.labels("predicted")
    extra = [label for label in predicted.labels if label_place(label, truth.labels) < 0]
    labels = [*truth.labels, *extra]
    if len(extra) == len(predicted.labels) and len(labels) > 2:
        raise DataError(
            f"'truth' has the labels {listing(truth.labels)} and 'predicted' has none of them, but "
            f"{listing(extra)}. Use the same labels in both, or pass scores with threshold=."
        )
    if len(labels) > MAX_CLASSES:
        raise LimitError(f"The labels make more than {MAX_CLASSES:,} classes. Group some of them.")
    if len(labels) == 1 and positive is not None:
        labels = list(completed(labels[0], positive))
    classes = order_labels(
        labels, rows.fields["truth"].declared or rows.fields["predicted"].declared
    )
    codes = recode(truth, classes).codes, recode(predicted, classes).codes
    if positive is not None or len(classes) == 2:
        positive = classes[positive_index(classes, positive)]
    matrix = confusion_counts(*codes, len(classes), rows.mass, rows.weights)
    return Confusion(matrix, classes, positive, notes=rows.notes)
