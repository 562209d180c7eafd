"""Put other rows through an encoding to predict them, and warn of what is suspect."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import counted, listing, require_choice, warn
from betahat.base.workers import worker_count
from betahat.design.block import Block
from betahat.design.census import by_column, find_gaps, require_finite, usable
from betahat.design.encoding import Encoding
from betahat.design.expressions import evaluate
from betahat.design.groups import Key
from betahat.design.imputation_notes import ImputationCounts
from betahat.design.missing.complete_cases import either
from betahat.design.reader import TrainingRanges, reader_of
from betahat.design.rows import Rows
from betahat.design.variables import Variable
from betahat.sources import as_source
from betahat.sources.batch import Batch
from betahat.sources.table import LocalRows, Table

# None refuses a new level, unless `impute`, `lump` or a penalty has given it a prediction.
Unseen: TypeAlias = Literal["error", "missing"] | None

LOST_TO_COLLINEARITY = (
    "they break a dependency among the training columns, so the data does not determine them."
)

_UNSEEN = ("error", "missing")
_RANGE_CHECK_ROWS = 200
# With fewer rows than this, only values far from the training range suggest other units.
_FEW_ROWS = 10
_NO_ROWS = np.arange(0)


def why_undetermined(design: Encoding) -> str:
    """Say why some complete rows, whose levels are all known, have no prediction."""
    if design.absorbed:
        return (
            "the data does not identify their fixed effects. A level was dropped, no rows connect "
            "their levels, or they change a column that the effects absorbed."
        )
    if design.by:
        return f"their group has no fit, or {LOST_TO_COLLINEARITY}"
    return LOST_TO_COLLINEARITY


def require_unseen(unseen: object) -> None:
    """Refuse an unknown way to treat unseen levels."""
    if unseen is not None:
        require_choice("unseen", unseen, _UNSEEN)


class _Skipped(NamedTuple):
    """The rows that could not be scored, and how many of them each cause explains."""

    n_rows: int
    missing: dict[str, int]  # by column
    unseen: dict[str, int]  # by factor, among complete rows

    @classmethod
    def of(cls, design: Encoding, batch: Batch, n_scored: int) -> "_Skipped":
        absent = design.scorable.absent(batch)
        complete, unseen = batch[~either(absent.values(), len(batch))], {}
        if len(complete) > n_scored:
            unseen = _counts(_unseen_levels(design, complete, design.variables, design.strict_keys))
        return cls(len(batch) - n_scored, _counts(absent.items()), unseen)

    def note(self) -> str:
        causes = {"missing values": self.missing, "unseen levels": self.unseen}
        why = " and ".join(f"{cause} ({by_column(n)})" for cause, n in causes.items() if n)
        return f"Left {counted(self.n_rows, 'row')} without a prediction, for {why}."


class _Warnings(NamedTuple):
    """What there is to warn of in some scored rows."""

    skipped: _Skipped | None
    imputed: ImputationCounts | None
    ignored: dict[str, int]  # unseen levels that had no effect, by factor
    n_undetermined: int
    n_certain: int  # that separation puts at a bound
    outside: Ints | None  # see `_outside_less_inside`

    def issue(self, design: Encoding, ranges: TrainingRanges) -> None:
        if self.skipped:
            warn(self.skipped.note(), kind="unscored_rows")
        if self.imputed:
            warn(*self.imputed.notes(), kind="imputed")
        if self.ignored:
            warn(
                f"Gave no effect to unseen levels in some rows ({by_column(self.ignored)}).",
                kind="unseen_ignored",
            )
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

    def score(self, batch: Batch) -> tuple[Floats, int]:
        """Score a batch, NaN where an input is missing; also count the rows that could be tried."""
        return self._score(self._filled(batch))

    def _filled(self, batch: Batch) -> Batch:
        return self.design.filling.fill(batch) if self.design.filling else batch

    def _score(self, batch: Batch) -> tuple[Floats, int]:
        names = _maybe_not_finite(batch, self.design.inputs)
        gaps, ranges = find_gaps(batch, names)
        whole, chosen, rule = batch, _NO_ROWS, self.design.scorable
        if gaps or rule.computed or self.unseen == "missing":
            chosen = np.flatnonzero(rule.usable(batch, gaps))
            batch = batch[chosen]
            ranges = find_gaps(batch, names)[1] if len(batch) else {}
        require_finite(batch, ranges)
        if len(batch) and self.unseen == "missing":
            known = known_levels(self.design, batch)
            batch, chosen = batch[known], chosen[known]
        if len(batch) == len(whole):
            return self.compute(self.design.encode(whole, response=False)), len(whole)
        values = np.full((self.size, len(whole)), np.nan)
        if len(batch):
            values[:, chosen] = self.compute(self.design.encode(batch, response=False))
        return values, len(batch)

    def _count_certain(self, filled: Batch) -> int:
        """Count the rows in which separation rules out some outcome."""
        if (score := self.separated) is None:
            return 0
        least = self._replace(compute=lambda block: score(block).min(axis=0)[None], size=1)
        return int(np.count_nonzero(least._score(filled)[0] == 0))

    def notes_on(self, rows: Rows) -> list[str]:
        """Count the values that stand in and the certain predictions, as `stream` does."""
        design, size, notes = self.design, self.batch_rows(), []
        if design.scores_all:
            notes += rows.reduce_batches(partial(ImputationCounts.of, design)).notes()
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
        design, size = self.design, self.batch_rows(added)
        n_rows = _most_rows(table)
        if self.block_rows:  # even a few such rows are worth sharing among the workers
            size = min(size, max(tuning.SHARED_PREDICTION_ROWS, -(-n_rows // worker_count())))
        every, ranges = max(1, n_rows // (16 * size)), reader_of(design).ranges

        def work(batch: Batch) -> tuple[Floats, _Warnings]:
            filled = self._filled(batch)
            values, n_tried = self._score(filled)
            skipped = _Skipped.of(design, filled, n_tried) if n_tried < len(batch) else None
            imputed, ignored, outside = None, {}, None
            if not design.scores_all:
                ignored = _without_effect(design, filled)
            elif n_tried:
                scored = filled[design.scorable.usable(filled)] if skipped else filled
                imputed = ImputationCounts.of(design, scored)
            if batch.rows[0] // size % every == 0:
                outside = _outside_less_inside(ranges, batch, n_rows < _FEW_ROWS)
            n_undetermined = n_tried - len(batch) + int(np.count_nonzero(np.isnan(values[0])))
            n_certain = self._count_certain(filled)
            return values, _Warnings(skipped, imputed, ignored, n_undetermined, n_certain, outside)

        warnings = None
        for values, own in engine.in_order(table, work, size):
            warnings = engine.merge(warnings, own)
            yield values
        if warnings is not None:
            warnings.issue(design, ranges)

    def run(self, data: object, *, added: int = 0) -> Floats:
        """Score all of `data`, giving (size, rows)."""
        require_unseen(self.unseen)
        source = as_source(data)
        engine.require_local(source)
        with reader_of(self.design).open(source, self.design.inputs) as table:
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


def _unseen_levels(
    design: Encoding, batch: Batch, variables: Iterable[Variable], keys: Mapping[str, Key]
) -> Iterator[tuple[str, Bools]]:
    """Mark, for each factor and each column of groups, the complete rows whose level is new."""
    for factor in (variable for variable in variables if variable.levels is not None):
        yield factor.expr.text, factor.codes(evaluate(factor.expr, batch, design.state)) < 0
    for name, key in keys.items():
        yield name, key.codes(batch.columns[name]) < 0


def known_levels(design: Encoding, batch: Batch, response: bool = False) -> Bools:
    """Mark the complete rows whose levels the design has all seen."""
    variables = (*design.variables, design.response) if response else design.variables
    strict = (variable for variable in variables if not variable.takes_unseen)
    unseen = _unseen_levels(design, batch, strict, {} if design.scores_all else design.strict_keys)
    return ~either((rows for _, rows in unseen), len(batch))


def _without_effect(design: Encoding, batch: Batch) -> dict[str, int]:
    """Count, by factor, the complete rows that were scored although their level is unseen."""
    if not (factors := [variable for variable in design.variables if variable.takes_unseen]):
        return {}
    if gaps := find_gaps(batch, design.inputs)[0]:
        batch = batch[usable(batch, gaps)]
    return _counts(_unseen_levels(design, batch, factors, {})) if len(batch) else {}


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
