"""Put other rows through a frozen design to predict them, and warn of what is suspect."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from betahat import engine
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import DataError, counted, listing, require_choice, warn
from betahat.base.workers import worker_count
from betahat.design.block import Block
from betahat.design.census import by_column, find_gaps, maybe_not_finite, require_finite, usable
from betahat.design.encoding import Encoding
from betahat.design.expressions import evaluate, field_of
from betahat.design.missing.complete_cases import either
from betahat.design.missing.notes import StandIns
from betahat.design.rows import Rows
from betahat.design.uses import columns_valued, open_as_fitted, uses_of
from betahat.formula import Name
from betahat.sources import as_source
from betahat.sources.batch import Batch, Labels, SparseRows
from betahat.sources.table import Parts, Table

Unseen: TypeAlias = Literal["error", "missing"]

LOST_TO_COLLINEARITY = (
    "they break a dependency among the training columns, so the data does not determine them."
)

_KIND_WORDS = {"number": "numbers", "date": "dates", "boolean": "true or false", "text": "text"}
_FEWEST_SHARED = 512
_RANGE_CHECK_ROWS = 200
# With fewer rows than this, only values far from the training range suggest other units.
_FEW_ROWS = 10


def why_undetermined(design: Encoding) -> str:
    """Say why some complete rows, whose levels are all known, have no prediction."""
    if design.absorbed:
        return (
            "the data does not identify their fixed effects. A level was dropped, no rows connect "
            "their levels, or they change a column that the effects absorbed."
        )
    return LOST_TO_COLLINEARITY


def require_unseen(unseen: object) -> None:
    """Refuse an unknown way to treat unseen levels."""
    require_choice("unseen", unseen, get_args(Unseen))


@dataclass(frozen=True, eq=False)
class _Blanks:
    """The rows that could not be scored, and how many of them each cause explains."""

    n_rows: int
    missing: Counter[str]  # by column
    unseen: Counter[str]  # by factor, among complete rows

    @classmethod
    def of(cls, design: Encoding, batch: Batch, n_scored: int) -> "_Blanks":
        absent = design.scorable.absent(batch)
        missing = Counter({cause: int(rows.sum()) for cause, rows in absent.items()})
        complete, unseen = ~either(absent.values(), len(batch)), Counter[str]()
        if np.count_nonzero(complete) > n_scored:
            rows = batch[complete]
            for factor in (v for v in design.variables if v.levels is not None):
                codes = factor.codes(evaluate(factor.expr, rows, design.state))
                unseen[factor.expr.text] = int(np.count_nonzero(codes < 0))
            for name, key in design.keys.items():
                unseen[name] = int(np.count_nonzero(key.codes(rows.columns[name]) < 0))
        return cls(len(batch) - n_scored, missing, +unseen)

    def merge(self, other: "_Blanks") -> "_Blanks":
        n_rows = self.n_rows + other.n_rows
        return _Blanks(n_rows, self.missing + other.missing, self.unseen + other.unseen)

    def note(self) -> str:
        causes = {"missing values": self.missing, "unseen levels": self.unseen}
        why = " and ".join(f"{cause} ({by_column(n)})" for cause, n in causes.items() if n)
        return f"Left {counted(self.n_rows, 'row')} without a prediction, for {why}."


class _Remarks(NamedTuple):
    """What there is to say of some scored rows."""

    n_lost: int  # to a dependency
    blanks: _Blanks | None
    outside: Floats | None  # see `_count_outside`
    ignored: Counter[str]  # unseen levels that had no effect
    stand_ins: StandIns | None
    n_certain: int  # that separation puts at a bound

    def give(self, design: Encoding) -> None:
        if self.blanks:
            warn(self.blanks.note())
        if self.stand_ins:
            warn(*self.stand_ins.notes())
        if self.ignored:
            warn(f"Gave no effect to unseen levels in some rows ({by_column(self.ignored)}).")
        if self.n_lost:
            warn(f"Predicted {counted(self.n_lost, 'row')} as missing: {why_undetermined(design)}")
        if self.n_certain:
            warn(_certainty_note(design, self.n_certain))
        if self.outside is not None:
            _warn_outside(design, self.outside)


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
    unseen: Unseen = "error"
    block_rows: int | None = None  # for a search, which is dear and has its own best size
    # Of a separated fit: its mean or its classes' probabilities, whose zeros are warned of.
    separated: Callable[[Block], Floats] | None = None

    def score(self, batch: Batch) -> tuple[Floats, int]:
        """Score a batch, NaN where an input is missing; also count the rows that could be tried."""
        return self._score(self._filled(batch))

    def _filled(self, batch: Batch) -> Batch:
        return self.design.filling.fill(batch) if self.design.filling else batch

    def _score(self, batch: Batch) -> tuple[Floats, int]:
        names = maybe_not_finite(batch, self.design.inputs)
        gaps, ranges = find_gaps(batch, names)
        whole, chosen = batch, np.arange(0)
        rule = self.design.scorable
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
            notes += rows.reduce_batches(partial(StandIns.of, design)).notes()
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
            size = min(size, max(_FEWEST_SHARED, -(-n_rows // worker_count())))
        every = max(1, n_rows // (16 * size))

        def work(batch: Batch) -> tuple[Floats, _Remarks]:
            filled = self._filled(batch)
            values, tried = self._score(filled)
            n_lost = tried - int(np.count_nonzero(~np.isnan(values[0])))
            blanks = _Blanks.of(design, filled, tried) if tried < len(batch) else None
            checked = batch.rows[0] // size % every == 0
            outside = _count_outside(design, batch, n_rows) if checked else None
            stand_ins = None
            if design.scores_all and tried:
                scored = filled[design.scorable.usable(filled)] if blanks else filled
                stand_ins = StandIns.of(design, scored)
            ignored = _without_effect(design, filled)
            return values, _Remarks(
                n_lost, blanks, outside, ignored, stand_ins, self._count_certain(filled)
            )

        remarks = None
        for values, own in engine.in_order(table, work, size):
            remarks = engine.merge(remarks, own)
            yield values
        if remarks is not None:
            remarks.give(design)

    def run(self, data: object, *, added: int = 0) -> Floats:
        """Score all of `data`, giving (size, rows)."""
        require_unseen(self.unseen)
        source = as_source(data)
        engine.require_local(source)
        with open_for(self.design, source, self.design.inputs) as table:
            return self.gather(table, added=added)

    def gather(self, table: Table, *, added: int = 0) -> Floats:
        """Score all the rows of an open table, giving (size, rows)."""
        values, filled = np.empty((self.size, _most_rows(table))), 0
        for piece in self.stream(table, added=added):
            values[:, filled : filled + piece.shape[1]] = piece
            filled += piece.shape[1]
        return values[:, :filled]


def _without_effect(design: Encoding, batch: Batch) -> Counter[str]:
    """Count, by factor, the complete rows that were scored although their level is unseen."""
    if design.scores_all or not (factors := [v for v in design.variables if v.takes_unseen]):
        return Counter()
    if gaps := find_gaps(batch, design.inputs)[0]:
        batch = batch[usable(batch, gaps)]
    codes = {v.expr.text: v.values(batch, design.state) for v in factors if len(batch)}
    return +Counter({name: int(np.count_nonzero(own < 0)) for name, own in codes.items()})


def _most_rows(table: Table) -> int:
    return table.store.n_rows if isinstance(table.store, Parts) else 0


def known_levels(design: Encoding, batch: Batch, response: bool = False) -> Bools:
    """Mark the complete rows whose levels the design has all seen."""
    known = np.ones(len(batch), bool)
    variables = (*design.variables, design.response) if response else design.variables
    for variable in variables:
        if variable.levels is not None and not variable.takes_unseen:
            known &= variable.codes(evaluate(variable.expr, batch, design.state)) >= 0
    if not design.scores_all:
        for name, key in design.keys.items():
            known &= key.codes(batch.columns[name]) >= 0
    return known


@contextmanager
def open_for(design: Encoding, data: object, names: Sequence[str]) -> Iterator[Table]:
    """Open columns that a design was fitted on, refusing any whose type has changed."""
    with open_as_fitted(design, as_source(data), names) as table:
        for name in filter(design.fields.__contains__, names):
            then, now = design.fields[name], table.fields[name]
            changed = then.kind in ("number", "date") and now.kind != then.kind
            # Numbers that serve only as labels may come in any type.
            if changed and not (now.kind == "text" and uses_of(design)[name].as_labels):
                raise DataError(
                    f"The model was fitted with {_KIND_WORDS[then.kind]} in {name!r}, but here it "
                    f"holds {_KIND_WORDS[now.kind]}. Convert the column."
                )
            if now.width != then.width:
                raise DataError(
                    f"The model was fitted with {counted(then.width or 1, 'column')} in {name!r}, "
                    f"but here it has {now.width or 1}. Pass an array of the same shape."
                )
        for expr in (*(variable.expr for variable in design.variables), *design.offsets):
            if not isinstance(expr, Name):
                field_of(expr, table.fields)
        yield table


def _ranged(design: Encoding) -> list[str]:
    """List the numeric inputs that are more than labels."""
    valued = columns_valued([*(variable.expr for variable in design.variables), *design.offsets])
    return [name for name in design.inputs if name in design.ranges and name in valued]


def _count_outside(design: Encoding, batch: Batch, n_rows: int) -> Floats:
    """For each numeric input, count some values, and those of them outside the training range."""
    stride = max(1, len(batch) // _RANGE_CHECK_ROWS)
    counts: list[tuple[object, object]] = []
    for name in _ranged(design):
        column = batch.columns[name][::stride]
        low, high = design.ranges[name]
        slack = 2 * (high - low) if n_rows < _FEW_ROWS else 0.0
        if isinstance(column, Labels | SparseRows):
            counts.append((0, 0))
        else:
            outside = np.count_nonzero((column < low - slack) | (column > high + slack))
            counts.append((np.count_nonzero(column == column), outside))
    return np.array(counts, np.float64).reshape(-1, 2)


def _warn_outside(design: Encoding, counts: Floats) -> None:
    pairs = zip(_ranged(design), counts.tolist(), strict=True)
    if names := [name for name, (seen, outside) in pairs if outside > seen / 2]:
        low, high = design.ranges[names[0]]
        warn(
            f"Most values of {listing(names)} lie outside the training range ({names[0]}: "
            f"{low:.6g} to {high:.6g}), so these predictions extrapolate. Check the units."
        )
