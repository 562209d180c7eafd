"""Usable rows seen through a design: all that a model's driver needs to run its passes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from betahat import engine
from betahat.base.arrays import Bools
from betahat.base.errors import DataError
from betahat.design.block import Block, times
from betahat.design.census import amount
from betahat.design.encoding import Design
from betahat.engine.passes import BATCH_ROWS, glance_rows, reduce_each
from betahat.sources.batch import Batch, Field, concatenate
from betahat.sources.table import Parts, Table, table_of

T = TypeVar("T")
# Runs a pass, as `Rows.reduce` does.
Reduce: TypeAlias = Callable[[Callable[[Block], Any]], Any]

_SAMPLE_COUNTS = " sample counts"
_GOLDEN = np.uint32(2**32 * (5**0.5 - 1) / 2)
_KEPT_BLOCKS = 2
_MOST_BLOCK_VALUES = 2_000_000
# Below this width, BLAS's threads gain less than they take by spinning while they wait for work.
_WIDE = 1_500
_FEW_VALUES = 5_000  # for which BLAS starts no threads anyway


@dataclass(frozen=True, eq=False)
class Rows:
    """A table of usable rows and the design that encodes them.

    The functions given to `reduce` may be sent to a cluster, so they must not refer to a `Rows`.
    """

    design: Design
    table: Table
    notes: tuple[str, ...] = ()  # what reading and learning had to say
    views: tuple[Callable[[Block], Block], ...] = ()
    added: int = 0  # how many more numbers than the design's a pass holds for each row
    # Summaries that the survey already made, by their function, design and table.
    made: Mapping[tuple[object, Design, Table], Any] = field(default_factory=dict)

    @property
    def in_memory(self) -> bool:
        """Whether a pass reads no file and starts no job."""
        return isinstance(self.table.store, Parts) and self.table.store.in_memory

    def sparing_threads(self) -> AbstractContextManager[None]:
        """Hold BLAS to one thread between passes too, unless the design is wide."""
        n_rows, width = self.design.census.n_rows, self.design.width
        held = n_rows * width > _FEW_VALUES and width < _WIDE
        return engine.single_threaded_blas() if held else nullcontext()

    def reduce(self, summarize: Callable[[Block], T]) -> T:
        """Summarise each block and merge the summaries (see `engine.merge`)."""
        if not self.views and (key := (summarize, self.design, self.table)) in self.made:
            return cast(T, self.made[key])
        return self.reduce_batches(self._on_blocks(summarize), self._block_rows)

    def reduce_batches(self, summarize: Callable[[Batch], T], size: int = BATCH_ROWS) -> T:
        """Reduce the rows as read, for passes that need no design matrix."""
        summary = engine.reduce(self.table, summarize, size)
        if summary is None:
            raise DataError("No rows are left to work with. Check the data and how it is split.")
        return summary

    def map(self, compute: Callable[[Block], T]) -> Iterator[T]:
        """Yield a result for each block, in order."""
        return engine.in_order(self.table, self._on_blocks(compute), self._block_rows)

    def through(self, view: Callable[[Block], Block], added: int = 0) -> "Rows":
        """Show every block through `view`, which adds up to `added` stored columns."""
        return replace(self, views=(*self.views, view), added=self.added + added)

    def holding(self, added: int) -> "Rows":
        """Use blocks small enough for a pass that holds `added` more numbers for each row."""
        return replace(self, added=self.added + added)

    def where(self, keep: Callable[[Batch], Bools]) -> "Rows":
        """Keep the rows that `keep` marks. The design and its census still describe them all."""
        return replace(self, table=self.table.where(keep))

    def uncentred(self) -> "Rows":
        """Encode the columns as the user sees them, with no view."""
        return Rows(replace(self.design, centre=np.empty(0)), self.table, self.notes)

    def sample(self, size: int) -> "Rows":
        """Bring about `size` rows into memory, with counts that make them stand for all.

        They are spread evenly, since data comes sorted, and shared evenly among the classes of
        the response, since events are often rare.
        """
        design = self.design
        census = design.census
        shares = np.array(design.class_totals or [census.nobs]) / census.nobs
        rates = np.minimum(1.0, size / (len(shares) * shares * census.n_rows))

        def pick(batch: Batch) -> list[Batch]:
            rate = rates.take(design.outcome(batch)) if design.class_totals else rates
            turns = batch.row_numbers().astype(np.uint32) * _GOLDEN  # these wrap round
            chosen = np.flatnonzero(turns < rate * 2**32)
            picked = batch[chosen]
            inflation = 1 / np.broadcast_to(rate, len(batch))[chosen]
            counts: Any = times(inflation, amount(picked, design.roles.counts))
            return [Batch({**picked.columns, _SAMPLE_COUNTS: counts}, picked.rows)]

        batch = concatenate(self.reduce_batches(pick, glance_rows(self.table)))
        roles = replace(design.roles, counts=_SAMPLE_COUNTS)
        counted = replace(design, roles=roles, census=replace(census, n_rows=len(batch)))
        fields = {**self.table.fields, _SAMPLE_COUNTS: Field("number")}
        return replace(self, design=counted, table=table_of(batch, fields))

    def replayer(self) -> Callable[[Callable[[Block], T]], T]:
        """Return `reduce` for a fit that makes many passes. Few rows are encoded only once."""
        store = self.table.store
        if not isinstance(store, Parts) or store.n_rows > _KEPT_BLOCKS * self._block_rows:
            return self.reduce
        blocks = list(self.map(Block.shared))
        return partial(reduce_each, blocks) if blocks else self.reduce

    @property
    def _block_rows(self) -> int:
        return min(self.design.block_rows, max(256, _MOST_BLOCK_VALUES // (self.added + 1)))

    def _on_blocks(self, function: Callable[[Block], T]) -> Callable[[Batch], T]:
        design, views = self.design, self.views

        def on_batch(batch: Batch) -> T:
            block = design.encode(batch)
            for view in views:
                block = view(block)
            return function(block)

        return on_batch
