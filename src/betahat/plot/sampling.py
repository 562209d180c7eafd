"""Few enough rows to draw, from one pass: a random sample, plus the extreme rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.assess.evaluation import roles_in
from betahat.base.arrays import Array, Bools, Floats
from betahat.base.errors import warn
from betahat.design import Block, Rows, Unseen, replay
from betahat.resampling.seeds import uniforms
from betahat.results.model import Model
from betahat.sources import Batch, as_source, concatenate

SAMPLE_ROWS = 4_000
_EXTREME_ROWS = 40  # at each end of each measure
_CLASS_ROWS = 300  # a rare class is drawn more densely, to show about this many


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows to draw, and the measures whose extremes are among them."""

    block: Block
    values: Floats  # (measures, rows)
    stands_for: Floats  # how many rows of the data each is, for quantiles and shares
    note: str  # says that rows were left out, if any were
    anchor: int = 0  # the row whose fixed effects synthetic rows take

    def quantiles(self, values: Array, shares: Any, among: Bools | slice = slice(None)) -> Floats:
        """Estimate quantiles of all rows. Each is a value that occurs."""
        weights = self.stands_for[among]
        found = np.quantile(values[among], shares, axis=0, weights=weights, method="inverted_cdf")
        return np.asarray(found, np.float64)


@dataclass(frozen=True, eq=False)
class _Reservoir:
    batch: Batch
    values: Floats
    rates: Floats  # the chance with which each row was drawn; 0 if it was not

    def merge(self, other: "_Reservoir") -> "_Reservoir":
        batch = concatenate([self.batch, other.batch])
        values, rates = np.hstack([self.values, other.values]), np.append(self.rates, other.rates)
        return _Reservoir(batch, values, rates).pruned()

    def pruned(self) -> "_Reservoir":
        if not len(self.batch):
            return self
        keep = np.flatnonzero((self.rates > 0) | _extreme(self.values, self.batch))
        return _Reservoir(self.batch[keep], self.values[:, keep], self.rates[keep])


def _extreme(values: Floats, batch: Batch) -> Bools:
    """Mark the rows at either end of each measure. Of ties, the first, however rows are batched."""
    marked, numbers = np.zeros(len(batch), bool), batch.row_numbers()
    last = min(_EXTREME_ROWS, len(batch)) - 1
    for measure in values:
        for side in (measure, -measure):
            bound = np.partition(side, last)[last]  # NaN sorts last
            near = np.flatnonzero(side <= (np.inf if np.isnan(bound) else bound))
            marked[near[np.lexsort((numbers[near], side[near]))[:_EXTREME_ROWS]]] = True
    return marked


def take_sample(rows: Rows, measure: Callable[[Block], Any]) -> Sample:
    """Sample the rows, and add those at either end of each of the (measures, rows) values."""
    design = rows.design
    n_rows, totals = rows.census.n_rows, np.array(rows.census.class_totals or [1.0])
    least = min(_CLASS_ROWS, SAMPLE_ROWS / len(totals))
    if len(totals) > 1 and n_rows > SAMPLE_ROWS:
        # The census adds up counts, where rows are what is drawn.
        sizes = rows.reduce_batches(lambda b: np.bincount(design.outcome(b), minlength=len(totals)))
    else:
        sizes = np.full(len(totals), n_rows)
    rates = np.clip(least / np.maximum(sizes, 1), min(1.0, SAMPLE_ROWS / n_rows), 1.0)

    def keep(block: Block) -> _Reservoir:
        rate = rates.take(block.y) if design.n_classes else rates
        drawn = uniforms(block.batch.row_numbers(), 0) < rate
        values = np.asarray(measure(block), np.float64).reshape(-1, len(block))
        return _Reservoir(block.batch, values, drawn * rate).pruned()

    kept = rows.reduce(keep)
    block = design.encode(kept.batch)
    stands_for = 1 / np.where(_extreme(kept.values, kept.batch), 1.0, kept.rates)
    note = ""
    if len(block) < n_rows:
        denser = ", rare classes more densely" if np.ptp(rates) else ""
        note = f"{len(block):,} of {n_rows:,} rows drawn: a sample{denser}, and the extremes."
    if block.counts is not None:
        stands_for *= block.counts
    return Sample(block, kept.values, stands_for, note)


@contextmanager
def rows_of(model: Model, data: object, unseen: Unseen) -> Iterator[Rows]:
    """Give the usable rows of any data that has the fit's columns, response included."""
    source = as_source(data)
    model.scorer()  # builds whatever the fit predicts from once, before the threads start
    with replay(
        model.design, source, roles=roles_in(source, model.design)[0], unseen=unseen
    ) as rows:
        census = rows.census
        if census.n_dropped not in (0, model.census.n_dropped):
            warn(census.dropped_note())
        yield rows
