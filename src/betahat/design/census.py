"""Which rows a model can use, and what is remembered of them."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Array, Bools, Floats
from betahat.base.errors import (
    DataError,
    counted,
    counts_remark,
    listing,
)
from betahat.base.notes import DroppedRows
from betahat.design.checksums import (
    Bounds,
    ChecksumBuilder,
    Checksums,
    difference,
    row_hashes,
    summable,
)
from betahat.design.missing.complete_cases import Completeness, either, filled_for_hashing
from betahat.design.profile_sample import ProfileSample
from betahat.design.roles import Roles, amount
from betahat.engine import merge
from betahat.engine.passes import rows_to_copy
from betahat.sources.batch import Batch, Labels, SparseRows, is_missing
from betahat.sources.table import NoRowsError

# Squares of numbers outside this range overflow or vanish.
_LARGEST = 1e140


class Pruned(NamedTuple):
    """The complete rows that were dropped because fixed effects fit them perfectly."""

    n_singletons: int = 0
    n_separated: int = 0
    nobs: float = 0.0


@dataclass(frozen=True, eq=False)
class Census:
    """The counts, ranges and checksums of some rows. `Rows` and fitted models each hold one."""

    n_rows: int  # used
    nobs: float  # used, each as often as its count
    n_dropped: int  # for a missing value
    n_unweighted: int  # complete, but with a weight, count or number of trials of zero
    missing: Mapping[str, int]  # by column, or by a call that has no value, such as cut()
    ranges: Mapping[str, tuple[float, float]]  # of the numeric columns, in the rows used
    fingerprint: int  # of the responses and weights, in any order
    checksums: Checksums = field(default_factory=dict)  # of the predictors
    # These rows are not in `n_rows` or `nobs`, but are in the ranges, fingerprint and checksums.
    pruned: Pruned = field(default=Pruned())
    class_totals: tuple[float, ...] = ()  # `nobs` by class, in the order of the encoding's codes
    dropped_counts: float | None = None  # the summed counts of the dropped rows, if rows have any
    sample: ProfileSample | None = field(default=None, repr=False, metadata={"saved": False})

    @property
    def nobs_dropped(self) -> float:
        """What the dropped rows would have added to `nobs`."""
        return self.dropped_counts or self.n_dropped

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"sample": None}

    def of_training(self, class_totals: tuple[float, ...], sample: ProfileSample) -> "Census":
        """Add what is learned only of the rows to be fitted."""
        added: dict[str, Any] = {"class_totals": class_totals, "sample": sample}
        return Census(**vars(self) | added)  # sooner than `replace`, for small fits

    def merge(self, other: "Census") -> "Census":
        """Count other rows too."""
        missing, ranges = dict(self.missing), dict(self.ranges)
        for name, count in other.missing.items():
            missing[name] = missing.get(name, 0) + count
        for name, (low, high) in other.ranges.items():
            known = ranges.get(name, (low, high))
            ranges[name] = min(low, known[0]), max(high, known[1])
        keys = {**self.checksums, **other.checksums}
        return Census(
            self.n_rows + other.n_rows,
            self.nobs + other.nobs,
            self.n_dropped + other.n_dropped,
            self.n_unweighted + other.n_unweighted,
            missing,
            ranges,
            (self.fingerprint + other.fingerprint) % 2**64,
            {key: merge(self.checksums.get(key), other.checksums.get(key)) for key in keys},
            dropped_counts=merge(self.dropped_counts, other.dropped_counts),
        )

    def with_dropped(self, before: "Census") -> "Census":
        """Count the incomplete rows that an earlier survey had already left out."""
        n_dropped, counts = before.n_dropped, before.dropped_counts
        return replace(self, n_dropped=n_dropped, missing=before.missing, dropped_counts=counts)

    def after_pruning(self, before: "Census", n_singletons: int) -> "Census":
        """Record that the rows missing since `before` were pruned, so many of them singletons."""
        n_separated = before.n_rows - self.n_rows - n_singletons
        return replace(self, pruned=Pruned(n_singletons, n_separated, before.nobs - self.nobs))

    def pruned_like(self, fitted: "Census") -> "Census":
        """Take out of these training rows those that a fit pruned."""
        gone = fitted.pruned
        n_rows = self.n_rows - gone.n_singletons - gone.n_separated
        totals = fitted.class_totals
        return replace(self, n_rows=n_rows, nobs=fitted.nobs, pruned=gone, class_totals=totals)

    def difference(self, other: "Census") -> str | None:
        """Say how other rows differ from these, in the columns that both saw; None if not."""
        ours, theirs = (census.nobs + census.pruned.nobs for census in (self, other))
        if ours != theirs:
            return f"there are {counted(theirs, 'row')} in place of {ours:,.15g}"
        if self.fingerprint != other.fingerprint:
            return "the responses or weights differ"
        moved = [
            name
            for name, (low, high) in self.ranges.items()
            for now in [other.ranges.get(name, (low, high))]
            if max(abs(now[0] - low), abs(now[1] - high))
            > tolerances.REREAD_SINGLE_ROUNDING * max(-low, high)
        ]
        if moved:
            return f"the values of {listing(moved)} differ"
        return difference(self.checksums, other.checksums)

    def same_rows(self, other: "Census") -> bool:
        """Whether both saw the same responses, weights and predictors, in any order."""
        return self.difference(other) is None

    def dropped_note(self, imputable: Collection[str] = ()) -> str:
        """Say how many rows were dropped, for which columns, and if `impute` would keep any."""
        rows = counted(self.n_dropped, "row")
        note = f"Dropped {rows} with missing values ({by_column(self.missing)})."
        note += counts_remark(self.dropped_counts)
        if any(name in self.missing for name in imputable):
            note += " If the fit is only to predict, pass impute=True to fill in predictors."
        marked = DroppedRows(note)
        marked.fact = self.dropped_fact()
        return marked

    def dropped_fact(self) -> str:
        """Say the same within a summary's line on rows."""
        fact = f"{self.n_dropped:,} dropped for missing values ({by_column(self.missing)})"
        total = self.dropped_counts
        return fact if total is None else f"{fact} whose counts add up to {total:,.15g}"

    def require_rows(self, notes: Sequence[str] = ()) -> None:
        """Refuse data that leaves nothing to work with. The reader's `notes` may say why."""
        if self.n_rows:
            return
        if self.n_unweighted:
            raise DataError("No rows are left: the weight, count or trials is zero in every row.")
        if self.n_dropped:
            advice = "Leave out those columns, or if the fit is only to predict, pass impute=True."
            raise DataError(" ".join(["No rows are left.", self.dropped_note(), advice, *notes]))
        raise NoRowsError(
            "The data has no rows. Check that the file or filter is the one you meant."
        )

    def require_squares(self) -> None:
        """Refuse columns whose squares cannot be represented."""
        for name, (low, high) in self.ranges.items():
            size = max(-low, high)
            if size > _LARGEST or 0 < size < 1 / _LARGEST:
                raise DataError(f"{name!r} reaches {size:.3g}, too extreme to square. Rescale it.")


NO_ROWS = Census(0, 0.0, 0, 0, {}, {}, 0)


def by_column(counts: Mapping[str, int]) -> str:
    """List the columns with the highest counts, as in "age: 12, town: 3"."""
    worst = sorted(counts.items(), key=lambda item: -item[1])
    more = ", ..." if len(worst) > 8 else ""
    return ", ".join(f"{name}: {count:,}" for name, count in worst[:8]) + more


def usable(batch: Batch, gaps: Iterable[str], amounts: Iterable[str] = ()) -> Bools:
    """Mark the rows with no missing value in the columns `gaps` and no zero in `amounts`."""
    unusable = np.zeros(len(batch), bool)
    for name in gaps:
        unusable |= is_missing(batch.columns[name])
    for name in amounts:
        unusable |= batch.columns[name] == 0
    return ~unusable


def find_gaps(
    batch: Batch, names: Iterable[str]
) -> tuple[list[str], dict[str, tuple[float, float]]]:
    """Return the columns with missing values, and the ranges of the other numeric ones."""
    gaps, ranges = [], {}
    for name in names:
        column = batch.columns[name]
        if isinstance(column, Labels):
            if column.codes[column.codes.argmin()] < 0:  # a third of the overhead of min
                gaps.append(name)
        elif math.isnan((ends := _ends(column))[0]):  # NaN spreads to the minimum
            gaps.append(name)
        else:
            ranges[name] = ends
    return gaps, ranges


def _ends(column: Array) -> tuple[float, float]:
    """Return the range; of a short column by position, which has less overhead."""
    if isinstance(column, np.ndarray) and column.size < tuning.CENSUS_STACKED_VALUES:
        return float(column.item(column.argmin())), float(column.item(column.argmax()))
    return float(column.min()), float(column.max())


def require_finite(batch: Batch, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Refuse an infinite value, naming its column and row."""
    for name, (low, high) in ranges.items():
        if low == -np.inf or high == np.inf:
            if isinstance(column := batch.columns[name], SparseRows):
                index = int(column.rows_with(np.isinf(column.matrix.data)).argmax())
            else:
                index = int(np.nonzero(np.isinf(np.asarray(column)))[0][0])
            raise DataError(
                f"{name!r} is infinite in {batch.row_name(index)}. Correct the value, or make it "
                "missing to leave the row out."
            )


class Checked(NamedTuple):
    """The columns by which a census will know the same rows again."""

    responses: Sequence[str] = ()
    predictors: Sequence[str] = ()
    tied_responses: bool = False  # as classes and counts are
    ids: Sequence[str] = ()  # the columns of group terms


class _Swept(NamedTuple):
    gaps: list[str]
    ranges: dict[str, tuple[float, float]]
    fingerprint: int
    checksums: Checksums


def take_census(
    batch: Batch,
    names: Sequence[str],
    checked: Checked,
    roles: Roles,
    whole_counts: bool,
    rule: Completeness,
) -> Iterator[tuple[Census, Batch]]:
    """Count a batch's rows, and yield with each count those that a model can use.

    Leaving rows out copies the rest, so that is done a short run at a time.
    """
    swept = _sweep(batch, names, checked, roles)
    absent = rule.absent(batch, {*swept.gaps, *set(rule.columns).difference(names)})
    amounts = roles.weight_columns().values()
    if not absent and all(swept.ranges[name][0] > 0 for name in amounts):
        yield _count(batch, names, checked, roles, whole_counts, swept), batch
        return
    incomplete = either(absent.values(), len(batch))
    kept = usable(batch, (), amounts) & ~incomplete
    counts = amount(batch, roles.counts)
    left_out = replace(
        NO_ROWS,
        n_dropped=int(np.count_nonzero(incomplete)),
        n_unweighted=int(np.count_nonzero(~(kept | incomplete))),
        missing={cause: int(np.count_nonzero(rows)) for cause, rows in absent.items()},
        dropped_counts=None if counts is None else float(np.nansum(counts[incomplete])),
    )
    yield left_out, batch[:0]
    step = rows_to_copy(len(batch.columns))
    for start in range(0, len(batch), step):
        run = slice(start, start + step)
        if len(rows := batch[run][kept[run]]):
            swept = _sweep(rows, names, checked, roles)
            yield _count(rows, names, checked, roles, whole_counts, swept), rows


def _count(
    batch: Batch,
    names: Sequence[str],
    checked: Checked,
    roles: Roles,
    whole_counts: bool,
    swept: _Swept,
) -> Census:
    """Take the census of rows that are all usable."""
    gaps, ranges, fingerprint, checksums = swept
    if gaps:  # in columns that may have them, as in is.na(x)
        *_, fingerprint, checksums = _sweep(filled_for_hashing(batch, gaps), names, checked, roles)
        ranges |= _ranges_between_gaps(batch, gaps)
    require_finite(batch, ranges)
    for role, name in roles.weight_columns().items():
        whole = role == "trials" or (role == "counts" and whole_counts)
        _require_amount(batch, roles.keyword(role), name, whole)
    counts = amount(batch, roles.counts)
    nobs = float(len(batch) if counts is None else counts.sum())
    return Census(len(batch), nobs, 0, 0, {}, ranges, fingerprint, checksums)


def fingerprinted(responses: Iterable[str], roles: Roles) -> list[str]:
    """List the columns whose values a census hashes."""
    return [*responses, *(n for role, n in roles.weight_columns().items() if role != "counts")]


@np.errstate(all="ignore")  # extreme values and impossible counts are refused afterwards
def _sweep(batch: Batch, names: Sequence[str], checked: Checked, roles: Roles) -> _Swept:
    """Do as `find_gaps`, and take the fingerprint and checksums, which hold if there are no gaps.

    Predictors are taken as many at a time as stay in cache between their range and their sum.
    """
    columns, predictors = batch.columns, sorted(set(checked.predictors))
    hashed = fingerprinted(checked.responses, roles)
    others = set(names).difference(predictors).union(hashed)
    gaps, ranges = find_gaps(batch, (name for name in names if name in others))
    hashes = row_hashes(batch, () if gaps else hashed)
    counts = amount(batch, roles.counts)
    builder = ChecksumBuilder(hashes, counts, checked.tied_responses)
    step = max(1, tuning.CENSUS_STACKED_VALUES // len(batch))
    wide = {name for name in predictors if getattr(columns[name], "ndim", 1) == 2}
    for start in range(0, len(predictors), step):
        some, bounds = predictors[start : start + step], []
        matrices = {name: _swept_matrix(columns[name]) for name in some if name in wide}
        numbers = [matrices[n][0] if n in wide else summable(columns[n]) for n in some]
        stack = np.array(numbers) if len(some) > 1 else numbers[0][None]
        for name, low, high in zip(some, stack.min(1).tolist(), stack.max(1).tolist(), strict=True):
            if name in wide:
                _, low, high = matrices[name]
            if not isinstance(column := columns[name], Labels) and low == low:
                ranges[name] = low, high
            if low != low:  # NaN spreads to the minimum
                gaps.append(name)
            bounds.append(Bounds.of(name, column, low, high))
        if not gaps:
            builder.add(stack, bounds)
    for name in () if gaps else sorted(checked.ids):
        builder.add_ids(name, columns[name])
    fingerprint = int((hashes if counts is None else hashes * counts.astype(np.uint64)).sum())
    ranges = {name: ranges[name] for name in names if name in ranges}
    return _Swept(list(dict.fromkeys(gaps)), ranges, fingerprint, builder.sums)


def _swept_matrix(matrix: Any) -> tuple[Floats, float, float]:
    """Return a matrix's `summable` numbers and its range, from runs of rows that stay in cache."""
    step = tuning.CENSUS_MATRIX_VALUES // matrix.shape[1] + 1
    runs = [matrix]
    if isinstance(matrix, np.ndarray) and matrix.flags.c_contiguous:
        runs = [matrix[start : start + step] for start in range(0, len(matrix), step)]
    lows, highs, numbers = zip(
        *((run.min(), run.max(), summable(run)) for run in runs), strict=True
    )
    return np.concatenate(numbers), float(np.min(lows)), float(np.max(highs))


def _ranges_between_gaps(batch: Batch, names: Iterable[str]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for name in names:
        alone = Batch({name: batch.columns[name]}, batch.rows)
        present = alone[~is_missing(batch.columns[name])]
        if len(present):
            ranges |= find_gaps(present, [name])[1]
    return ranges


def _require_amount(batch: Batch, role: str, name: str, whole: bool) -> None:
    values = np.asarray(batch.columns[name])
    wrong = values < 0
    if whole and values.dtype.kind == "f":
        wrong |= values != np.floor(values)
    if wrong.any():
        index = int(wrong.argmax())
        raise DataError(
            f"{role}={name!r} is {values[index]:g} in {batch.row_name(index)}, but {role} must be "
            f"{'whole numbers' if whole else 'numbers'} and not negative. Correct the column."
        )
