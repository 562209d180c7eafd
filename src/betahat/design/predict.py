"""Put other rows through an encoding to predict them, and warn of what is suspect."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import counted, listing, warn
from betahat.base.workers import worker_count
from betahat.design.block import Block
from betahat.design.census import by_column, find_gaps, require_finite
from betahat.design.encoding import Encoding
from betahat.design.extrapolation import FarRows
from betahat.design.imputation_notes import ImputationCounts
from betahat.design.missing.complete_cases import either
from betahat.design.reader import TrainingRanges, reader_of
from betahat.design.rows import Rows
from betahat.design.unseen import NewLabels, Unseen, known_levels, require_unseen, stands_in
from betahat.sources import as_source
from betahat.sources.batch import Batch
from betahat.sources.table import LocalRows, Table

__all__ = ["LOST_TO_COLLINEARITY", "Scorer", "Unseen", "require_unseen", "why_undetermined"]

LOST_TO_COLLINEARITY = (
    "they break a dependency among the training columns (under separation, in the rows that are "
    "not separated), so the data does not determine them."
)

_RANGE_CHECK_ROWS = 200
# With fewer rows than this, only values far from the training range suggest other units.
_FEW_ROWS = 10
_NO_ROWS = np.arange(0)


def why_undetermined(design: Encoding) -> str:
    """Say why some complete rows, whose levels are all known, have no prediction."""
    if design.absorbed:
        return (
            "the data does not identify their fixed effects. A level was dropped, no rows connect "
            "their levels, or they change a column that the effects absorbed (under separation, "
            "in the rows that are not separated)."
        )
    if design.by:
        return f"their group has no fit, or {LOST_TO_COLLINEARITY}"
    return LOST_TO_COLLINEARITY


class _Skipped(NamedTuple):
    """The rows that could not be scored, and how many of them each cause explains."""

    n_rows: int
    missing: dict[str, int]  # by column
    unseen: NewLabels  # among complete rows

    @classmethod
    def of(cls, design: Encoding, batch: Batch, n_scored: int) -> "_Skipped":
        absent = design.scorable.absent(batch)
        complete = batch[~either(absent.values(), len(batch))]
        unseen = NewLabels.of(design, complete if len(complete) > n_scored else complete[:0])
        return cls(len(batch) - n_scored, _counts(absent.items()), unseen)

    def note(self, design: Encoding) -> str:
        causes = {"missing values": self.missing, "unseen levels": self.unseen.counts}
        why = " and ".join(f"{cause} ({by_column(n)})" for cause, n in causes.items() if n)
        left = f"Left {counted(self.n_rows, 'row')} without a prediction, for {why}."
        return " ".join([left, *self.unseen.names(design)])


class _StandIns(NamedTuple):
    """The gaps and unseen levels of some rows that were scored all the same."""

    imputed: ImputationCounts | None
    new: NewLabels

    @classmethod
    def of(cls, design: Encoding, scored: Batch) -> "_StandIns":
        imputed = ImputationCounts.of(design, scored) if design.scores_all else None
        return cls(imputed, NewLabels.of(design, scored))

    def notes(self, design: Encoding) -> tuple[list[str], list[str]]:
        filled = self.imputed.notes(design) if self.imputed else []
        return filled, self.new.notes(design)


class _Warnings(NamedTuple):
    """What there is to warn of in some scored rows."""

    skipped: _Skipped | None
    stand_ins: _StandIns | None
    n_undetermined: int
    n_certain: int  # that separation puts at a bound
    outside: Ints | None  # see `_outside_less_inside`
    far: FarRows | None
    n_rows: int

    def issue(self, design: Encoding, n_trained: int) -> None:
        reader = reader_of(design)
        ranges = reader.ranges
        if self.skipped:
            warn(self.skipped.note(design), kind="unscored_rows")
        if self.stand_ins:
            filled, new = self.stand_ins.notes(design)
            warn(*filled, kind="imputed")
            warn(*new, kind="unseen_scored")
        if self.n_undetermined:
            rows = counted(self.n_undetermined, "row")
            warn(f"Predicted {rows} as missing: {why_undetermined(design)}", kind="undetermined")
        if self.n_certain:
            warn(_certainty_note(design, self.n_certain), kind="certain_prediction")
        excesses = () if self.outside is None else self.outside.tolist()
        if names := [ranges.names[place] for place, n in enumerate(excesses) if n > 0]:
            low, high = design.ranges[names[0]]
            warn(
                f"Most values of {listing(names)} lie outside the training range ({names[0]}: "
                f"{low:.6g} to {high:.6g}), so these predictions extrapolate. Check the units.",
                kind="extrapolation",
            )
        if self.far:
            new_share = self.n_rows / (self.n_rows + n_trained) if n_trained else 0.0
            warn(*self.far.notes(design, reader.curves, new_share, names), kind="extrapolation")


def _certainty_note(design: Encoding, n_rows: int) -> str:
    is_share = design.n_classes or design.roles.trials
    bound = "a probability of exactly 0 or 1" if is_share else "a mean of exactly 0"
    return (
        f"Separation in the training rows gives {counted(n_rows, 'row')} {bound}, which no data "
        "can justify. For predictions, use ridge or lasso."
    )


class Scorer(NamedTuple):
    """How to compute `size` numbers for each row."""

    design: Encoding
    compute: Callable[[Block], Floats]  # gives (size, rows)
    size: int
    unseen: Unseen = None
    block_rows: int | None = None  # for a search, which is dear and has its own best size
    # Of a separated fit: its mean or its classes' probabilities, whose zeros are warned of.
    separated: Callable[[Block], Floats] | None = None
    idle: frozenset[int] = frozenset()  # places of variables that `compute` has no use for
    keeps_stand_ins: bool = False  # see `forgiving`
    n_trained: int = 0  # rows, if known, by which to judge how far out new ones may lie by chance

    @property
    def reads(self) -> Encoding:
        """The design as far as its inputs are needed, by which to open data."""
        return self.design.reading(self.idle)

    def forgiving(self) -> "Scorer":
        """Refuse no unseen level: score it as the fit does by default, or else give NaN."""
        return self._replace(unseen="missing", keeps_stand_ins=stands_in(self.design))

    def score(self, batch: Batch) -> tuple[Floats, int]:
        """Score a batch, NaN where an input is missing; also count the rows that could be tried."""
        values, tried = self._score(self._filled(batch))
        return values, len(tried)

    def _filled(self, batch: Batch) -> Batch:
        return self.design.filling.fill(batch) if self.design.filling else batch

    def _score(self, batch: Batch) -> tuple[Floats, Batch]:
        """Score a filled batch, and give the rows that were tried."""
        design = self.reads
        names = _maybe_not_finite(batch, design.inputs)
        gaps, ranges = find_gaps(batch, names)
        whole, chosen, rule = batch, _NO_ROWS, design.scorable
        blanks_unseen = self.unseen == "missing" and not self.keeps_stand_ins
        if gaps or rule.computed or blanks_unseen:
            chosen = np.flatnonzero(rule.usable(batch, gaps))
            batch = batch[chosen]
            ranges = find_gaps(batch, names)[1] if len(batch) else {}
        require_finite(batch, ranges)
        if len(batch) and blanks_unseen:
            known = known_levels(design, batch)
            batch, chosen = batch[known], chosen[known]
        elif len(batch) and self.unseen == "error" and (design.random or stands_in(design)):
            known_levels(design, batch, refuse=True)
        if len(batch) == len(whole):
            return self.compute(self.design.encode(whole, response=False, idle=self.idle)), whole
        values = np.full((self.size, len(whole)), np.nan)
        if len(batch):
            block = self.design.encode(batch, response=False, idle=self.idle)
            values[:, chosen] = self.compute(block)
        return values, batch

    def _count_certain(self, filled: Batch) -> int:
        """Count the rows in which separation rules out some outcome."""
        if (score := self.separated) is None:
            return 0
        least = self._replace(compute=lambda block: score(block).min(axis=0)[None], size=1)
        return int(np.count_nonzero(least._score(filled)[0] == 0))

    def notes_on(self, rows: Rows) -> list[str]:
        """Count the values that stand in and the certain predictions, as `stream` does."""
        design, size, notes = self.reads, self.batch_rows(), list[str]()
        if stands_in(design):
            found = rows.reduce_batches(partial(_StandIns.of, design))
            notes += chain(*found.notes(design))
        if self.separated and (n_rows := rows.reduce_batches(self._count_certain, size)):
            notes.append(_certainty_note(design, n_rows))
        return notes

    def batch_rows(self, added: int = 0) -> int:
        """Return how many rows to score at a time, holding `added` numbers for each."""
        most = self.block_rows or self.design.block_rows
        return min(most, max(256, 2_000_000 // max(self.size, added)))

    def stream(self, table: Table, *, added: int = 0) -> Iterator[Floats]:
        """Yield (size, rows) for each batch in order, then warn of anything suspect.

        A complete row whose first score is NaN is taken to break a dependency. `added` is how
        many numbers `compute` holds for each row.
        """
        design, size = self.reads, self.batch_rows(added)
        n_rows = _most_rows(table)
        if self.block_rows:  # even a few such rows are worth sharing among the workers
            size = min(size, max(tuning.SHARED_PREDICTION_ROWS, -(-n_rows // worker_count())))
        every, reader = max(1, n_rows // (16 * size)), reader_of(design)
        ranges, curves, is_lenient = reader.ranges, reader.curves, stands_in(design)

        def work(batch: Batch) -> tuple[Floats, _Warnings]:
            filled = self._filled(batch)
            values, tried = self._score(filled)
            n_tried, outside = len(tried), None
            skipped = _Skipped.of(design, filled, n_tried) if n_tried < len(batch) else None
            stand_ins = _StandIns.of(design, tried) if is_lenient and n_tried else None
            if batch.rows[0] // size % every == 0:
                outside = _outside_less_inside(ranges, batch, n_rows < _FEW_ROWS)
            n_undetermined = n_tried - len(batch) + int(np.count_nonzero(np.isnan(values[0])))
            n_certain = self._count_certain(filled)
            far = FarRows.of(design, curves, tried) if curves and n_tried else None
            found = _Warnings(skipped, stand_ins, n_undetermined, n_certain, outside, far, n_tried)
            return values, found

        warnings = None
        for values, own in engine.in_order(table, work, size):
            warnings = engine.merge(warnings, own)
            yield values
        if warnings is not None:
            warnings.issue(design, self.n_trained)

    def run(self, data: object, *, added: int = 0) -> Floats:
        """Score all of `data`, giving (size, rows)."""
        require_unseen(self.unseen)
        source = as_source(data)
        engine.require_local(source)
        with reader_of(self.reads).open(source, self.reads.inputs) as table:
            return self.gather(table, added=added)

    def gather(self, table: Table, *, added: int = 0) -> Floats:
        """Score all the rows of an open table, giving (size, rows)."""
        values, filled = np.empty((self.size, _most_rows(table))), 0
        for piece in self.stream(table, added=added):
            values[:, filled : filled + piece.shape[1]] = piece
            filled += piece.shape[1]
        return values[:, :filled]


def _most_rows(table: Table) -> int:
    return table.store.n_rows if isinstance(table.store, LocalRows) else 0


@np.errstate(all="ignore")
def _maybe_not_finite(batch: Batch, names: Iterable[str]) -> list[str]:
    """Rule out the columns of integers, and of finite floats, sooner than `find_gaps` would."""
    suspects = []
    for name in names:
        x = batch.columns[name]
        kind = x.dtype.kind if type(x) is np.ndarray and x.ndim == 1 else None
        if kind != "i" and not (kind == "f" and x.dot(x) < np.inf):  # type: ignore[union-attr, arg-type]
            suspects.append(name)
    return suspects


def _counts(marks: Iterable[tuple[str, Bools]]) -> dict[str, int]:
    return {name: int(n) for name, rows in marks if (n := np.count_nonzero(rows))}


def _outside_less_inside(ranges: TrainingRanges, batch: Batch, far: bool) -> Ints:
    """Count some of each input's values outside its training range, less those inside it."""
    low, high = ranges.far_ends if far else ranges.ends
    if (stride := len(batch) // _RANGE_CHECK_ROWS) > 1:
        batch = batch[::stride]

    def count(columns: Any, places: slice) -> Ints | int:
        values = np.array(columns, np.float64)
        outside = (values < low[places]) | (values > high[places])
        if not np.count_nonzero(outside):
            return -int(values.shape[1])
        return np.asarray(2 * outside.sum(axis=1) - (values == values).sum(axis=1))

    columns = [batch.columns[name] for name in ranges.names]
    counts = np.zeros(len(columns), np.intp)
    if single := ranges.n_single:
        counts[:single] = count(columns[:single], slice(single))
    for place, matrix in enumerate(columns[single:], single):
        if isinstance(matrix, np.ndarray):  # a sparse one is not checked
            counts[place : place + 1] = count([matrix.ravel()], slice(place, place + 1))
    return counts
