"""Read the vectors that users give to a metric, and drop their incomplete rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from numbers import Real
from typing import Any

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.errors import (
    BetahatError,
    DataError,
    LimitError,
    counted,
    counts_remark,
    listing,
    quoted,
    warn,
)
from betahat.base.levels import (
    Label,
    find_label,
    label_index,
    label_text,
    loose_text,
    order_labels,
    positive_index,
)
from betahat.metrics.arithmetic import RowWeights
from betahat.sources import Column, Field, Labels, column_of, is_missing
from betahat.sources.frames.in_memory import require_one_index

_USUAL_PAIRS: tuple[tuple[Label, Label], ...] = (
    *((0, 1), (False, True), (-1, 1), ("No", "Yes"), ("no", "yes"), ("NO", "YES"), ("N", "Y")),
)
# Before a class's name, in the headings that `augment` and cross-validation write.
_PREFIXES = ("", "prob_", "p_")


@dataclass(frozen=True, eq=False)
class MetricInputs:
    """Equally long vectors, by argument name, in which nothing is missing."""

    columns: Mapping[str, Column]
    fields: Mapping[str, Field]
    headings: Mapping[str, Sequence[str]]  # of the arguments that were data frames
    weights: RowWeights  # sampling weights have a mean of one
    notes: tuple[str, ...]

    def numbers(self, name: str, *, matrix: bool = False) -> Array:
        """Return an argument that must hold numbers, in their own dtype."""
        column = _numeric(self.columns[name], self.fields[name], name)
        return column if matrix else _vector(column, name)

    def labels(self, name: str) -> Labels:
        """Return an argument as codes of the labels that occur in it, in level order."""
        column = self.columns[name]
        if not isinstance(column, Labels):
            column = _as_labels(_vector(column, name))
        used = _codes_used(column)
        if len(used) > limits.CLASSES:
            raise LimitError(
                f"{name!r} has {len(used):,} distinct values, past the limit of {limits.CLASSES:,} "
                "classes. Pass class labels there, not scores or IDs."
            )
        classes = order_labels((column.labels[i] for i in used), self.fields[name].declared)
        return recode(column, classes)

    def varied_truth(self) -> Labels:
        """Return the true labels, refusing rows that are all of one class."""
        truth = self.labels("truth")
        if len(truth.labels) == 1:
            raise one_class_error(truth.labels[0])
        return truth

    def scores_for(self, name: str, positive: Label, classes: object) -> Array:
        """Return a vector of scores, or the positive class's column of a matrix of them."""
        if self.numbers(name, matrix=True).ndim == 1:
            return self.numbers(name)
        truth, matrix = self.by_class(name, classes)
        return matrix[:, find_label(positive, truth.labels, "positive")]

    def by_class(self, name: str, classes: Any) -> tuple[Labels, Array]:
        """Return a matrix with a column for each class, and the truth coded in that order."""
        truth, matrix = self.labels("truth"), self.numbers(name, matrix=True)
        headings = self.headings[name]
        if classes is not None:
            listed = column_of(classes, "classes")[0]
            if isinstance(listed, Labels):
                classes = [listed.labels[code] for code in listed.codes if code >= 0]
            else:
                classes = listed.ravel().tolist()
        else:
            classes = _classes_from_headings(headings, truth.labels) or _default_column_order(
                truth.labels, name
            )
        if matrix.ndim != 2 or not matrix.shape[1] == len(classes) == len(set(classes)):
            raise DataError(
                f"{name!r} needs one column for each of the classes {listing(classes)}, but has "
                f"{matrix[0].size}. Name its columns with classes=, such as fit.classes."
            )
        if unknown := [label for label in truth.labels if label_index(label, classes) < 0]:
            raise DataError(f"'truth' has {listing(unknown)}, which classes= does not list.")
        return recode(truth, classes), matrix


def read_inputs(counts: object, weights: object, **vectors: object) -> MetricInputs:
    """Read vectors by position, and drop with a warning the rows where any is missing."""
    weightings = {k: v for k, v in {"counts": counts, "weights": weights}.items() if v is not None}
    vectors |= weightings
    columns, fields, headings = {}, {}, {}
    for name, values in vectors.items():
        columns[name], fields[name], headings[name] = _read(values, name)
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column):,}" for name, column in columns.items())
        raise DataError(f"The arguments must have the same length, but {lengths}.")
    require_one_index(vectors)
    missing = {name: is_missing(column) for name, column in columns.items() if _has_missing(column)}
    notes = []
    if missing:
        keep = ~np.logical_or.reduce(list(missing.values()))
        where = ", ".join(f"{name}: {marks.sum():,}" for name, marks in missing.items())
        notes = [f"Dropped {counted(int((~keep).sum()), 'row')} with missing values ({where})."]
        if counts is not None:
            dropped = _numeric(columns["counts"], fields["counts"], "counts")[~keep]
            notes[0] += counts_remark(float(np.nansum(dropped)))
        columns = {name: column[keep] for name, column in columns.items()}
    for name in weightings:
        columns[name] = _checked_weights(columns[name], fields[name], name)
    for name in weightings:
        used = np.asarray(columns[name]) > 0
        columns = {name: column[used] for name, column in columns.items()}
    if not len(columns["truth"]):
        raise DataError(" ".join(["There are no rows to judge.", *notes]))
    warn(*notes)
    total, scaled = (
        np.asarray(columns[name]) if name in weightings else None for name in ("counts", "weights")
    )
    if scaled is not None:
        scaled = scaled / scaled.max()
        scaled /= np.average(scaled, weights=total)
        total = scaled if total is None else total * scaled
    return MetricInputs(columns, fields, headings, RowWeights(total, scaled), tuple(notes))


def mark_positive(truth: Labels, positive: Label | None) -> tuple[Bools, tuple[Label, Label]]:
    """Mark the rows of the positive class, and name the negative and positive classes."""
    classes = tuple(truth.labels)
    if len(classes) != 2 and positive is None:
        raise DataError(
            f"'truth' has {counted(len(classes), 'class')}, {listing(classes)}, where two are "
            "expected. Name the class that the score is for with positive=."
        )
    if len(classes) == 1 and positive is not None:
        classes = with_other_class(classes[0], positive)
    event = positive_index(classes, positive)
    other = classes[1 - event] if len(classes) == 2 else f"not {label_text(classes[event])}"
    return truth.codes == event, (other, classes[event])


def is_alphabetical_guess(classes: Sequence[Label], positive: Label | None) -> bool:
    """Whether there are two classes, and only alphabetical order says which is positive."""
    if (
        positive is not None
        or len(classes) != 2
        or not all(isinstance(label, str) for label in classes)
    ):
        return False
    backwards = classes[::-1]
    by_convention = classes[positive_index(classes)] == backwards[positive_index(backwards)]
    return not by_convention and tuple(classes) == order_labels(classes)


def recode(column: Labels, classes: Sequence[Label]) -> Labels:
    """Number a column's rows by their place in `classes`."""
    if list(column.labels) == list(classes):
        return Labels(column.codes, tuple(classes))
    lookup = np.zeros(len(column.labels), np.int16)
    for code in _codes_used(column):
        lookup[code] = label_index(column.labels[code], classes)
    return Labels(lookup[column.codes], tuple(classes))


def with_other_class(only: Label, positive: Label) -> tuple[Label, Label]:
    """Return the only class that the rows have, and a name for the class that they lack."""
    try:
        find_label(positive, [only], "positive")
    except DataError:
        return only, positive
    for pair in _USUAL_PAIRS:
        if only in pair and isinstance(only, bool) == isinstance(pair[0], bool):
            return only, pair[1 - pair.index(only)]
    return only, f"not {label_text(only)}"


def one_class_error(label: Label) -> DataError:
    """Return the refusal to rank rows that are all of one class."""
    return DataError(
        f"A ROC curve needs rows of both classes, but every row is of the one class {label!r}. "
        "Use more rows, or confusion() for the rates that are defined."
    )


def require_threshold(threshold: object) -> float:
    """Refuse a threshold that is not a number."""
    if not isinstance(threshold, Real) or isnan(threshold):
        raise BetahatError(f"threshold must be a number, not {quoted(threshold)}.")
    return float(threshold)


def _classes_from_headings(headings: Sequence[str], labels: Sequence[Label]) -> list[Label]:
    """Read the classes from a frame's headings; empty unless they name every label."""
    known = {loose_text(label): label for label in labels}
    for prefix in _PREFIXES:
        names = [heading.removeprefix(prefix) for heading in headings]
        classes = [
            name if label_index(name, labels) >= 0 else known.get(loose_text(name), name)
            for name in names
        ]
        if all(label_index(label, classes) >= 0 for label in labels):
            return classes
    return []


def _default_column_order(labels: Sequence[Label], name: str) -> Sequence[Label]:
    """Return the order of a matrix's unnamed columns, if betahat and scikit-learn agree on it."""
    plain = sorted(labels, key=lambda label: (isinstance(label, str), label))
    if plain != list(labels):
        raise DataError(
            f"The columns of {name!r} could be in the order {listing(labels)}, as betahat's models "
            f"give them, or {listing(plain)}, as scikit-learn's do. Name them with classes=, such "
            "as fit.classes or model.classes_."
        )
    return labels


def _read(values: Any, name: str) -> tuple[Column, Field, list[str]]:
    """Convert an argument, with its headings if it is a frame. A lone column is a vector."""
    shape = getattr(values, "shape", ())
    if len(shape) == 2 and hasattr(values, "columns"):
        headings = list(getattr(values, "column_names", values.columns))
        parts = [column_of(values[heading], name) for heading in headings]
        if len(parts) == 1:
            return *parts[0], []
        matrix = np.array([_vector(_numeric(*part, name), name) for part in parts]).T
        # pandas numbers the columns that have no names, and those numbers are not labels.
        return matrix, Field("number"), [x for x in headings if isinstance(x, str)]
    if isinstance(values, np.ndarray) and shape[1:] == (1,):
        values = values[:, 0]
    return *column_of(values, name), []


def _has_missing(column: Column) -> bool:
    if isinstance(column, Labels):
        return bool(column.codes.min(initial=0) < 0)
    return column.dtype.kind == "f" and bool(np.isnan(column.min(initial=0)))


def _numeric(column: Column, field: Field, name: str) -> Array:
    if not isinstance(column, Labels):
        return column
    if field.kind == "text" and column.labels:
        raise DataError(f"{name!r} must hold numbers, not labels such as {column.labels[0]!r}.")
    return np.array([*column.labels, np.nan], np.float64)[column.codes]


def _vector(column: Array, name: str) -> Array:
    if column.ndim != 1:
        raise DataError(
            f"{name!r} must have one value a row, but has {column.shape[1]} columns. Pass one."
        )
    return column


def _checked_weights(column: Column, field: Field, name: str) -> Floats:
    values = _vector(_numeric(column, field, name), name).astype(np.float64)
    possible = (np.isfinite(values) & (values >= 0)).all()
    if name == "counts" and not (possible and (values == np.floor(values)).all()):
        raise DataError(
            "'counts' must hold whole numbers of 0 or more: how often each row occurs. For "
            "sampling weights, use weights=."
        )
    if not possible:
        raise DataError(f"{name!r} must hold finite numbers of 0 or more. Correct them.")
    return values


def _as_labels(values: Array) -> Labels:
    """Code numbers as labels, without sorting if they are integers in a small range."""
    low, high = values.min().item(), values.max().item()
    if high - low < limits.CLASSES and low > -(2**14) and high < 2**14:
        codes = values.astype(np.int16)
        if values.dtype.kind != "f" or np.array_equal(codes, values):
            codes -= int(low)
            return Labels(codes, range(int(low), int(high) + 1))
    distinct = np.unique(values)
    return Labels(np.searchsorted(distinct, values), distinct.tolist())


def _codes_used(column: Labels) -> Ints:
    if len(column.labels) <= 2:
        return np.arange(int(column.codes.min()), int(column.codes.max()) + 1)
    return np.flatnonzero(np.bincount(column.codes))
