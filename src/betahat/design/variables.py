"""One variable of a formula, frozen: what to compute, and the levels it may take."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import gcd

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.errors import DataError, LimitError, UnseenLevelError, listing, suggestion
from betahat.base.levels import (
    MISSING_LEVEL,
    OTHER_LEVEL,
    Label,
    Labelled,
    code_of,
    date_text,
    label_text,
    loose_text,
)
from betahat.base.soundness import require
from betahat.design.expressions import State, as_labels, evaluate
from betahat.formula import Call, Expr, bind, unwrapped, wrappers
from betahat.formula.functions.values import single_labels
from betahat.sources.batch import Batch, Column, Labels, is_missing

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:T[\d:.]+)?")
_MOST_DAYS = 1e7
POOLED_ARE_UNSEEN = (
    "Labels that lump= pooled count as unseen, since a fit keeps no list of them. Leave unseen= "
    "out to score them."
)


@dataclass(frozen=True, eq=False)
class RareLabels:
    """How common the labels that `lump` pooled were. Even a checksum would give them away."""

    share: float  # of the training rows
    largest_share: float  # that any one of them could have had

    def __post_init__(self) -> None:
        require(0 < self.largest_share <= self.share <= 1, "its share of rare labels is impossible")

    @classmethod
    def of(cls, totals: Mapping[Label, float], least: int) -> "RareLabels | None":
        """Measure the labels with fewer than `least` rows, if there are any."""
        pooled = sum(n for label, n in totals.items() if n < least and label != MISSING_LEVEL)
        whole = sum(totals.values())
        return cls(min(pooled / whole, 1.0), min(least, pooled, whole) / whole) if pooled else None


@dataclass(frozen=True, eq=False)
class Variable:
    """A number, a matrix of `width` numbers, or a factor with `levels`, the baseline first."""

    expr: Expr
    levels: tuple[Label, ...] | None = None
    width: int | None = None
    single: bool = False  # computed from float32 data
    sparse: bool = False  # a matrix that blocks keep sparse
    takes_unseen: bool = False  # an unseen level gets the code -1, and so has no effect
    fallback: int | None = None  # the level of any label that has none of its own
    n_pooled: int = 0  # how many rare levels became (other)
    rare: RareLabels | None = None

    def setting(self, name: str) -> object:
        """Return a factor's option, such as "ref", from the outermost call that gives it."""
        calls = wrappers(self.expr)
        if isinstance(core := unwrapped(self.expr), Call):
            calls.append(bind(core))
        return next((x for call in calls if (x := call.settings.get(name)) is not None), None)

    @property
    def sums_to_zero(self) -> bool:
        """Whether a factor has sum or polynomial contrasts, and so no baseline."""
        return self.setting("contr") in ("contr.sum", "contr.poly")

    @cached_property
    def _trends(self) -> Floats | None:
        """Any polynomial contrasts, as orthonormal (degrees, levels)."""
        if self.setting("contr") != "contr.poly":
            return None
        if (count := len(self.levels or ())) > limits.POLYNOMIAL_DEGREE + 1:
            raise LimitError(
                f"{self.expr.text} has {count:,} levels, which is past the limit of degree "
                f"{limits.POLYNOMIAL_DEGREE}. For a trend over so many, use poly() or ns()."
            )
        require_ordered(self.expr.text, self.levels or ())
        trends = polynomial_contrasts(count, count - 1)
        return np.asarray(trends / np.linalg.norm(trends, axis=1, keepdims=True))

    def zero_sum_columns(self, codes: Ints) -> Floats:
        """Return (columns, rows) of a factor that `sums_to_zero`. An unseen level has zeros."""
        if self._trends is not None:
            return np.asarray(self._trends[:, codes] * (codes >= 0))
        last = len(self.levels or ()) - 1
        return np.asarray((codes == np.arange(last)[:, None]) - 1.0 * (codes == last))

    def level_effects(self, coef: Floats) -> Floats:
        """Turn the coefficients of `contrast_names`, along the first axis, into each level's."""
        if self._trends is not None:
            return self._trends.T @ coef
        if self.sums_to_zero:
            return np.concatenate([coef, -coef.sum(axis=0, keepdims=True)])
        return np.concatenate([np.zeros((1, *coef.shape[1:])), coef])

    def contrast_coefficients(self, effects: Floats) -> Floats:
        """Undo `level_effects`, leaving out what all the levels share."""
        if self._trends is not None:
            return self._trends @ effects
        origin = effects.mean(axis=0) if self.sums_to_zero else effects[0]
        return np.asarray((effects[:-1] if self.sums_to_zero else effects[1:]) - origin)

    def with_levels(self, levels: tuple[Label, ...]) -> "Variable":
        """Make it a factor. Equal levels give the same object, so that its layout is cached too."""
        if len(levels) > tuning.CACHED_LEVELS:
            return replace(self, levels=levels)
        return _factor(self, levels, exact_labels(levels))

    def contrast_names(self) -> list[str]:
        """Name a factor's columns where it has one fewer than its levels."""
        if not self.sums_to_zero:
            return self.column_names()[1:]
        if self._trends is not None:
            suffixes = [".L", ".Q", ".C", *(f"^{k}" for k in range(4, len(self._trends) + 1))]
            return [f"{self.expr.text}[{suffix}]" for suffix in suffixes[: len(self._trends)]]
        return [f"{self.expr.text}[S.{label_text(level)}]" for level in self.levels or ()][:-1]

    def column_names(self) -> list[str]:
        """Name every column that the variable can give, one for each level of a factor."""
        name = self.expr.text
        if self.levels is not None:
            return [f"{name}[{label_text(level)}]" for level in self.levels]
        return [name] if self.width is None else [f"{name}[{k + 1}]" for k in range(self.width)]

    def values(self, batch: Batch, state: State, *, is_response: bool = False) -> Array:
        """Compute the numbers, or a factor's level codes, for complete rows."""
        column = evaluate(self.expr, batch, state)
        if self.levels is None:
            assert not isinstance(column, Labels)
            return column.astype(np.float64) if column.dtype.type is np.longdouble else column
        codes = self.codes(column)
        if not self.takes_unseen and codes[index := int(codes.argmin())] < 0:
            raise self.unseen_error(column, index, batch, is_response)
        return codes

    def zeros(self, n_rows: int) -> Array:
        """Return `values` that need no column: zeros, or a factor's first level."""
        shape = (n_rows,) if self.width is None else (n_rows, self.width)
        return np.zeros(shape, np.float64 if self.levels is None else np.intp)

    def unseen_error(
        self, column: Column, index: int, batch: Batch, is_response: bool
    ) -> UnseenLevelError:
        """Refuse the label in one row of a batch."""
        alone, levels = as_labels(column[index : index + 1]), self.levels or ()
        label = self.as_written(alone.labels[alone.codes[0]])
        way_out = "A model fitted with lump= or impute=True scores them, unless told otherwise."
        kind = "unseen"
        if self.has_rare_labels:
            kind, way_out = "rare or unseen", POOLED_ARE_UNSEEN
        return UnseenLevelError(
            f"{self.expr.text!r} has the {kind} level {label!r} in {batch.row_name(index)}."
            f"{suggestion(label_text(label), map(label_text, levels))} The model knows "
            f"{listing(levels)}. Correct it, refit with it, or pass unseen='missing' to "
            f"leave such rows out.{'' if is_response else f' {way_out}'}"
        )

    @property
    def has_rare_labels(self) -> bool:
        """Whether some labels of the training rows have no level of their own."""
        return bool(self.n_pooled or self.rare)

    def is_unseen(self, column: Column) -> Bools:
        """Mark the labels with no level of their own. A gap is not one, even if it was filled."""
        rows: Bools = self.own_codes(column) < 0
        if self.fallback is None or not rows.any():
            return rows
        coded = as_labels(column[rows])
        codes, places = np.unique(coded.codes, return_inverse=True)
        labels = [MISSING_LEVEL if k < 0 else coded.labels[k] for k in codes.tolist()]
        is_new = np.array([label != MISSING_LEVEL for label in labels])
        rows[rows] = is_new[places]
        return rows

    def codes(self, column: Column) -> Ints:
        """Find each value's level, or else any `fallback`; -1 where there is neither."""
        codes = self.own_codes(column)
        if self.fallback is not None and codes.min(initial=0) < 0:
            lost = np.flatnonzero(codes < 0)
            of_gaps = self._exact.get(MISSING_LEVEL, self.fallback)
            codes[lost] = np.where(is_missing(column[lost]), of_gaps, self.fallback)
        return codes

    def own_codes(self, column: Column) -> Ints:
        """Find each value's level, matching by label; -1 where there is none."""
        if not isinstance(column, Labels) and self._pair is not None:
            # The commonest response of all needs no search.
            first, second = (column == level for level in self._pair)
            codes: Ints = second.astype(np.intp)
            if not (known := first | second).all():
                codes[~known] = -1
            return codes
        coded = as_labels(column)
        # The slices of one column share their list of labels.
        labels, lookup = self._last_lookup[0]
        if not _same_labels(labels, coded.labels):
            places = list(map(self._find, coded.labels))
            lookup = None if places == list(range(len(places))) else np.array([*places, -1])
            self._last_lookup[0] = coded.labels, lookup
        return coded.codes.astype(np.intp) if lookup is None else lookup.take(coded.codes)

    def _find(self, label: Label) -> int:
        place = self._exact.get(label)
        if place is None:
            label = self.as_written(label)
            numeric = not (self.levels and isinstance(self.levels[0], str))
            if numeric and isinstance(label, Labelled):
                label = label.code
            place = self._by_text.get(loose_text(label, numeric=numeric))
        if place is None and not isinstance(label, str):
            place = self._by_value.get(loose_text(label))
        if place is None and self.single and isinstance(label, float):  # widened from float32
            place = self._exact.get(single_labels([label])[0])
        if place is None and isinstance(label, Labelled) and isinstance(label.code, str):
            place = self._exact.get(label.code)
        return -1 if place is None else place

    def as_written(self, label: Label) -> Label:
        """Name a number of days as a date, if the levels are dates."""
        is_days = not isinstance(label, str) and self._dated and abs(label) < _MOST_DAYS
        return date_text(float(label)) if is_days else label

    @cached_property
    def _dated(self) -> bool:
        own = set(self.levels or ()) - {MISSING_LEVEL, OTHER_LEVEL}
        return all(_ISO_DATE.fullmatch(str(level)) for level in own)

    @cached_property
    def _by_value(self) -> dict[str, int]:
        """Find levels such as "0.50" and "007" by their number, unless two have the same."""
        places: dict[str, int] = {}
        for level, place in self._exact.items():
            value = loose_text(level, numeric=True)
            places[value] = -1 if value in places else place
        return places

    @cached_property
    def _exact(self) -> dict[Label, int]:
        return {level: place for place, level in enumerate(self.levels or ())}

    @cached_property
    def _by_text(self) -> dict[str, int]:
        texts = {label_text(level): place for level, place in self._exact.items()}
        return {loose_text(text): place for text, place in texts.items()} | texts

    @cached_property
    def _pair(self) -> tuple[Label, ...] | None:
        levels = self.levels or ()
        return levels if len(levels) == 2 and all(type(x) is int for x in levels) else None

    @cached_property
    def _last_lookup(self) -> list[tuple[Sequence[Label], Ints | None]]:
        return [((), None)]

    def __getstate__(self) -> dict[str, object]:
        # The cached lookup may list labels of rows that the fit never used.
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def require_ordered(name: str, levels: Sequence[Label]) -> None:
    """Refuse a trend over a level that `impute` or `lump` adds, which has no place in the order."""
    if added := [level for level in (MISSING_LEVEL, OTHER_LEVEL) if level in levels]:
        raise DataError(
            f"{name} has the level {listing(added)}, which has no place in a trend. Fit without "
            "impute= and lump=, or compare the levels in another way."
        )


def polynomial_contrasts(n_levels: int, degree: int) -> Floats:
    """Return (degrees, levels): orthogonal polynomials over equal steps, in least whole numbers."""
    # Chebyshev's recurrence, in exact integers, since rounding would swamp the high degrees.
    steps = np.arange(1 - n_levels, n_levels, 2).astype(object)
    rows = [steps**0, steps]
    for k in range(1, degree):
        scaled = (2 * k + 1) * steps * rows[-1] - k * (n_levels**2 - k**2) * rows[-2]
        rows.append(scaled // (k + 1))
    least = [row // gcd(*row) for row in rows[1 : degree + 1]]
    return np.array(least, np.float64).reshape(degree, n_levels)


@lru_cache(maxsize=64)
def _factor(variable: Variable, levels: tuple[Label, ...], _exact: tuple[object, ...]) -> Variable:
    return replace(variable, levels=levels)


def exact_labels(labels: Sequence[Label]) -> tuple[object, ...]:
    """Return a cache key that tells apart equal labels: 1 and True, or one name's two codes."""
    return tuple((type(label), repr(code_of(label))) for label in labels)


def _same_labels(one: Sequence[Label], other: Sequence[Label]) -> bool:
    """Compare lists of labels, minding that True equals 1 but is another label."""
    return one is other or (one == other and list(map(type, one)) == list(map(type, other)))
