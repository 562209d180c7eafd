"""Predicted classes counted against the true ones."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, LimitError, listing, quoted
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_index, label_text, order_labels, positive_index
from betahat.metrics.arithmetic import RowWeights, average, ratio
from betahat.metrics.inputs import (
    MetricInputs,
    mark_positive,
    read_inputs,
    recode,
    require_threshold,
    with_other_class,
)

if TYPE_CHECKING:
    import polars as pl

RATES = ("sensitivity", "specificity", "precision", "npv", "f1")


def confusion_counts(
    truth: Ints | Bools, predicted: Ints | Bools, n_classes: int, weights: RowWeights
) -> Array:
    """Cross-tabulate class codes, with the truth in rows. Only weights make it hold floats."""
    cells = truth.astype(np.intp)
    cells *= n_classes
    cells += predicted
    matrix = np.bincount(cells, weights.total, n_classes**2).reshape(n_classes, n_classes)
    return matrix.astype(np.int64) if weights.sampling is None else matrix


class BinaryCounts(NamedTuple):
    """True and false positives and negatives: an entry for each class or threshold."""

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
        return self._of_positive(self._counts().tp)

    @property
    def fp(self) -> float:
        """Negative rows predicted positive."""
        return self._of_positive(self._counts().fp)

    @property
    def tn(self) -> float:
        """Negative rows predicted negative."""
        return self._of_positive(self._counts().tn)

    @property
    def fn(self) -> float:
        """Positive rows predicted negative."""
        return self._of_positive(self._counts().fn)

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
        per_fp, per_fn = Costs(cost_fp, cost_fn).or_one()
        return float(ratio(per_fp * self.fp + per_fn * self.fn, self.matrix.sum()))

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

    def _of_positive(self, by_class: Array) -> float:
        count: float = by_class[self._event()].item()
        return count

    def _counts(self) -> BinaryCounts:
        tp = self.matrix.diagonal()
        fp, fn = self.matrix.sum(axis=0) - tp, self.matrix.sum(axis=1) - tp
        return BinaryCounts(tp, fp, np.maximum(self.matrix.sum() - tp - fp - fn, 0), fn)

    def _rates(self) -> dict[str, float]:
        return {name: float(rate[self._event()]) for name, rate in self._counts().rates().items()}

    def _table(self) -> dict[str, Any]:
        names = [label_text(label) for label in self.classes]
        return {"truth": names} | {f"predicted {x}": self.matrix[:, j] for j, x in enumerate(names)}

    def _by_class(self) -> dict[str, Any]:
        names = [label_text(label) for label in self.classes]
        return {"class": names, "n": self.matrix.sum(axis=1), **self._counts().rates()}

    def _averages(self) -> dict[str, Any]:
        counts, sizes = self._counts(), self.matrix.sum(axis=1)
        pooled = BinaryCounts(*(column.sum() for column in counts)).rates()
        return {"average": ["macro", "micro", "weighted"]} | {
            name: [average(rate, 1), float(pooled[name]), average(rate, sizes)]
            for name, rate in counts.rates().items()
        }


@dataclass(frozen=True)
class Costs:
    """What a false positive and a false negative cost, where the user has said."""

    cost_fp: float | None = None
    cost_fn: float | None = None

    def __post_init__(self) -> None:
        for option, cost in vars(self).items():
            if cost is not None and not (isinstance(cost, Real) and 0 < float(cost) < np.inf):
                raise BetahatError(f"{option} must be a positive number, not {quoted(cost)}.")

    @property
    def are_given(self) -> bool:
        """Whether the user gave either."""
        return self.cost_fp is not None or self.cost_fn is not None

    def or_one(self) -> tuple[float, float]:
        """Return both costs, with 1 for one that was left out."""
        return float(self.cost_fp or 1), float(self.cost_fn or 1)

    def require_positive(self, classes: tuple[Label, ...], event: int, is_guess: bool) -> None:
        """Refuse costs unless there are two classes, and the positive one is not a guess."""
        if self.are_given and len(classes) != 2:
            raise BetahatError("Costs are for a response of two classes. Leave them out.")
        if self.are_given and is_guess:
            raise guessed_positive_error(classes[1 - event], classes[event])

    def rates(self, confusion: Confusion) -> dict[str, float]:
        """Return the rates of a matrix of two classes, and any cost."""
        rates = {name: getattr(confusion, name) for name in ("null_error_rate", *RATES)}
        return rates | ({"cost": confusion.cost(**vars(self))} if self.are_given else {})


def guessed_positive_error(negative: Label, positive: Label) -> BetahatError:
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
    rows = read_inputs(counts, weights, truth=truth, predicted=predicted)
    if threshold is None:
        return _of_labels(rows, positive)
    threshold = require_threshold(threshold)
    labels = rows.labels("truth")
    events, classes = mark_positive(labels, positive)
    # A Python float would be rounded to the precision of float32 scores.
    is_positive = rows.numbers("predicted") > np.float64(threshold)
    matrix = confusion_counts(events, is_positive, 2, rows.weights)
    levels = order_labels(classes, rows.fields["truth"].declared)
    if levels != classes and len(labels.labels) <= 2:
        matrix = matrix[::-1, ::-1]
    else:
        levels = classes
    return Confusion(matrix, levels, classes[1], threshold, rows.notes)


def _of_labels(rows: MetricInputs, positive: Label | None) -> Confusion:
    truth = rows.labels("truth")
    if rows.fields["predicted"].kind == "number":
        values = rows.numbers("predicted")
        fractions = np.unique(values[values != np.round(values)])
        if any(label_index(float(value), truth.labels) < 0 for value in fractions):
            raise DataError("'predicted' holds scores, not labels. Pass threshold=, such as 0.5.")
    predicted = rows.labels("predicted")
    extra = [label for label in predicted.labels if label_index(label, truth.labels) < 0]
    labels = [*truth.labels, *extra]
    if len(extra) == len(predicted.labels) and len(labels) > 2:
        raise DataError(
            f"'truth' has the labels {listing(truth.labels)} and 'predicted' has none of them, but "
            f"{listing(extra)}. Use the same labels in both, or pass scores with threshold=."
        )
    if len(labels) > limits.CLASSES:
        raise LimitError(
            f"The labels make more than {limits.CLASSES:,} classes. Group some of them."
        )
    if len(labels) == 1 and positive is not None:
        labels = list(with_other_class(labels[0], positive))
    classes = order_labels(
        labels, rows.fields["truth"].declared or rows.fields["predicted"].declared
    )
    codes = recode(truth, classes).codes, recode(predicted, classes).codes
    if positive is not None or len(classes) == 2:
        positive = classes[positive_index(classes, positive)]
    matrix = confusion_counts(*codes, len(classes), rows.weights)
    return Confusion(matrix, classes, positive, notes=rows.notes)
