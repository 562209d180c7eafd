"""Usable rows with their encoding and census: all that a model needs to run its passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import DataError
from betahat.base.levels import Label
from betahat.design.block import Block, times
from betahat.design.census import Census
from betahat.design.encoding import Encoding
from betahat.design.groups import in_levels
from betahat.design.roles import amount
from betahat.engine.passes import reduce_each, survey_rows
from betahat.sources.batch import Batch, Field, concatenate
from betahat.sources.table import LocalRows, Table, table_of

T = TypeVar("T")
# Runs a pass, as `Rows.reduce` does.
Reduce: TypeAlias = Callable[[Callable[[Block], Any]], Any]

_SAMPLE_COUNTS = " sample counts"
_GOLDEN = np.uint32(2**32 * (5**0.5 - 1) / 2)


def limit_blas_threads(design: Encoding, n_rows: int) -> AbstractContextManager[None]:
    """Hold BLAS to one thread for work on so many rows of a design, unless that is wide.

    A large factor does not make it wide: its levels are solved for apart, by many small products.
    On a busy machine, each of those would wait for all of BLAS's threads to get a core.
    """
    width = design.width
    if n_rows * width <= tuning.BLAS_UNTHREADED_VALUES:
        return nullcontext()
    factors = (len(item.columns) for item in design.layout.terms if any(item.n_levels))
    if (n_levels := max(factors, default=0)) >= width / 2:
        width -= n_levels
    return engine.single_threaded_blas() if width < tuning.BLAS_THREADED_WIDTH else nullcontext()


class RowCounts(NamedTuple):
    """How many rows there are, and the sum of their counts: by class, or else in all."""

    n_rows: int
    totals: Floats

    @classmethod
    def of(cls, design: Encoding, batch: Batch) -> "RowCounts":
        """Count a batch of usable rows."""
        counts = amount(batch, design.roles.counts)
        if design.n_classes:
            by_class = np.bincount(design.outcome(batch), counts, design.n_classes)
            return cls(len(batch), by_class.astype(np.float64))
        return cls(len(batch), np.array([len(batch) if counts is None else counts.sum()], float))


@dataclass(frozen=True, eq=False)
class Rows:
    """A table of usable rows, their census, and the encoding that turns them into blocks.

    The functions given to `reduce` may be sent to a cluster, so they must not refer to a `Rows`.
    """

    design: Encoding
    table: Table
    census: Census
    notes: tuple[str, ...] = ()  # what reading and learning had to say
    views: tuple[Callable[[Block], Block], ...] = ()
    added: int = 0  # how many more numbers than the design's a pass holds for each row
    # Summaries that the survey already made, by their function, encoding and table.
    precomputed: Mapping[tuple[object, Encoding, Table], Any] = field(default_factory=dict)
    unfiltered: Table | None = None  # from `prepare`: the table with the rows that are not usable

    @property
    def in_memory(self) -> bool:
        """Whether a pass reads no file and starts no job."""
        return isinstance(self.table.store, LocalRows) and self.table.store.in_memory

    def limit_blas_threads(self) -> AbstractContextManager[None]:
        """Hold BLAS to one thread between passes too, unless the design is wide."""
        return limit_blas_threads(self.design, self.census.n_rows)

    def reduce(self, summarize: Callable[[Block], T]) -> T:
        """Summarise each block and merge the summaries (see `engine.merge`)."""
        if not self.views and (key := (summarize, self.design, self.table)) in self.precomputed:
            return cast(T, self.precomputed[key])
        return self.reduce_batches(self._on_blocks(summarize), self._block_rows)

    def with_summary(self, summarize: Callable[[Block], T], summary: T) -> "Rows":
        """Let `reduce` answer a pass that was made while the encoding was learned."""
        return replace(self, precomputed={(summarize, self.design, self.table): summary})

    def reduce_batches(self, summarize: Callable[[Batch], T], size: int | None = None) -> T:
        """Reduce the rows as read, for passes that need no design matrix."""
        summary = engine.reduce(self.table, summarize, size)
        if summary is None:
            raise DataError("No rows are left to work with. Check the data and how it is split.")
        return summary

    def map(self, compute: Callable[[Block], T]) -> Iterator[T]:
        """Yield a result for each block, in order."""
        return engine.in_order(self.table, self._on_blocks(compute), self._block_rows)

    def map_blocks(self, view: Callable[[Block], Block], added: int = 0) -> "Rows":
        """Show every block through `view`, which adds up to `added` stored columns."""
        return replace(self, views=(*self.views, view), added=self.added + added)

    def reserve(self, added: int) -> "Rows":
        """Use blocks small enough for a pass that holds `added` more numbers for each row."""
        return replace(self, added=self.added + added)

    def where(self, keep: Callable[[Batch], Bools]) -> "Rows":
        """Keep the rows that `keep` marks. Until `recounted`, the census is of them all."""
        return replace(self, table=self.table.where(keep))

    def in_levels(self, kept: Sequence[Bools]) -> "Rows":
        """Leave out, as `where` does, the rows in a level of fixed effects that is not `kept`."""
        pairs = zip(self.design.absorbed, kept, strict=True)
        lacking = [(factor, own) for factor, own in pairs if not own.all()]
        return self.where(partial(in_levels, lacking)) if lacking else self

    def recounted(self, counts: RowCounts | None = None) -> "Rows":
        """Bring the census up to date after rows were left out or their counts changed.

        This takes a pass, unless another one has gathered the `counts`.
        """
        n_rows, totals = counts or self.reduce_batches(partial(RowCounts.of, self.design))
        by_class = tuple(totals.tolist()) if self.design.n_classes else ()
        census = replace(
            self.census, n_rows=n_rows, nobs=float(totals.sum()), class_totals=by_class
        )
        return replace(self, census=census)

    def with_class_order(self, classes: Sequence[Label]) -> "Rows":
        """Number the classes of the response in another order."""
        design, totals = self.design, self.census.class_totals
        if not design.n_classes or tuple(classes) == design.classes:
            return self
        totals = tuple(totals[design.classes.index(label)] for label in classes)
        design = replace(design, response=replace(design.response, levels=tuple(classes)))
        return replace(self, design=design, census=replace(self.census, class_totals=totals))

    def cached(self, *, always: bool = False) -> "Rows":
        """Copy the rows into memory if they are few, so that no later pass reads or picks them."""
        table = self.table
        n_values = self.census.n_rows * sum(own.width or 1 for own in table.fields.values())
        most = tuning.FETCHED_VALUES if table.remote else tuning.CACHED_BLOCK_VALUES
        if (self.in_memory and not table.steps) or (n_values > most and not always):
            return self
        batch = concatenate(self.reduce_batches(lambda batch: [batch]))
        return replace(self, table=replace(table_of(batch, table.fields), notes=table.notes))

    def uncentred(self) -> "Rows":
        """Encode the columns as the user sees them, with no view."""
        return Rows(replace(self.design, centre=np.empty(0)), self.table, self.census, self.notes)

    def sample(self, size: int) -> "Rows":
        """Bring about `size` rows into memory, with counts that make them stand for all.

        They are spread evenly, since data comes sorted, and shared evenly among the classes of
        the response, since events are often rare.
        """
        design, census = self.design, self.census
        shares = np.array(census.class_totals or [census.nobs]) / census.nobs
        rates = size / np.maximum(len(shares) * shares * census.n_rows, size)

        def pick(batch: Batch) -> list[Batch]:
            rate = rates.take(design.outcome(batch)) if design.n_classes else rates
            turns = batch.row_numbers().astype(np.uint32) * _GOLDEN  # these wrap round
            chosen = np.flatnonzero(turns < rate * 2**32)
            picked = batch[chosen]
            inflation = 1 / np.broadcast_to(rate, len(batch))[chosen]
            counts: Any = times(inflation, amount(picked, design.roles.counts))
            return [Batch({**picked.columns, _SAMPLE_COUNTS: counts}, picked.rows)]

        batches = self.reduce_batches(pick, survey_rows(self.table))
        n_rows = sum(map(len, batches))
        if n_rows < len(batches) * tuning.FRAME_SHORT_CHUNK:  # joining long ones doubles the memory
            batches = [concatenate(batches)]
        counted = replace(design, roles=replace(design.roles, counts=_SAMPLE_COUNTS))
        fields = {**self.table.fields, _SAMPLE_COUNTS: Field("number")}
        table = Table(fields, LocalRows.of(batches, n_rows))
        return replace(self, design=counted, table=table, census=replace(census, n_rows=n_rows))

    def cached_reduce(self, n_values: int = 0) -> Callable[[Callable[[Block], T]], T]:
        """Return `reduce` for a fit that makes many passes.

        The rows are encoded only once if they are few, or come to no more than `n_values`.
        """
        store, n_stored = self.table.store, self.design.width + self.added + 2
        most_rows = max(tuning.KEPT_BLOCKS * self._block_rows, n_values // n_stored)
        if not isinstance(store, LocalRows) or store.n_rows > most_rows:
            return self.reduce
        blocks = list(self.map(lambda block: block))
        return partial(reduce_each, blocks) if blocks else self.reduce

    @property
    def _block_rows(self) -> int:
        return min(
            self.design.block_rows,
            max(tuning.WORKING_BLOCK_ROWS, tuning.WORKING_BLOCK_VALUES // (self.added + 1)),
        )

    def _on_blocks(self, function: Callable[[Block], T]) -> Callable[[Batch], T]:
        design, views = self.design, self.views

        def on_batch(batch: Batch) -> T:
            block = design.encode(batch)
            for view in views:
                block = view(block)
            return function(block)

        return on_batch
