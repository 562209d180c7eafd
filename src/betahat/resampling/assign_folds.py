"""Assign rows, or whole groups of them, to folds in a way that ignores how they are batched.

Rows are ordered by class, and position i goes to fold i mod k, so that folds and the classes within
them are balanced to within one row. Each chunk of positions is then shuffled with a seed of its
own, so a batch's folds can be found knowing only how many rows of each class came before it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from betahat import engine
from betahat.base.arrays import Array, Floats, Ints, rows_by_code
from betahat.design import Encoding
from betahat.design.roles import amount
from betahat.engine.passes import after_steps
from betahat.resampling.seeds import ByKey, label_keys, uniforms
from betahat.sources import Batch, Field, LocalRows, RemoteRows, Table, concatenate

FOLD = " fold"  # the column that holds each row's fold

_CHUNK_ROWS = 16_384

# Adds the column of folds to consecutive batches, the first of which starts a part or a partition.
FoldAssigner: TypeAlias = Callable[[Iterable[Batch]], Iterator[Batch]]

# With more groups than this, random folds are balanced enough, so groups are not counted.
_MOST_BALANCED = 20_000
_MOST_STRATIFIED = 50


def with_fold(batch: Batch, folds: Ints) -> Batch:
    """Add the column of folds."""
    return Batch({**batch.columns, FOLD: folds}, batch.rows)


def folds_of(batch: Batch) -> Ints:
    """Read the column of folds."""
    return np.asarray(batch.columns[FOLD])


def with_fold_column(table: Table, assign: FoldAssigner, most_rows: int = 0) -> Table:
    """Return a table with the column of folds. For rows in memory it is computed only once."""
    usable, store = partial(after_steps, table.steps), table.store

    def read(load: Callable[[], Batch]) -> Batch:
        batch = load()
        return concatenate(list(assign(usable([batch]))) or [batch[:0]])

    if isinstance(store, RemoteRows):
        run = store.run

        def run_with_folds(work: Callable[[Iterable[Batch]], Any], merge: Any) -> Any:
            return run(lambda batches: work(assign(usable(batches))), merge)

        store = replace(store, run=run_with_folds)
    else:
        loaders = [partial(read, load) for load in store.loaders]
        kept = list(map(cache, loaders)) if store.in_memory else loaders
        store = LocalRows(kept, max(store.n_rows, most_rows), store.in_memory)
    fields = {**table.fields, FOLD: Field("number")}
    return Table(fields, store, hidden=(*table.hidden, FOLD))


@dataclass(frozen=True, eq=False)
class RowPositions:
    """Each row's position when a table's rows are ordered by class."""

    design: Encoding | None  # gives each row's class, where folds are stratified
    counts: str | None  # a row then takes a position for each time that it occurred
    starts: dict[int, Ints]  # each class's first position in a batch, by the batch's first row
    bounds: Ints  # where each class's positions begin, then where the last one's end

    @classmethod
    def of(cls, table: Table, design: Encoding | None, counts: str | None) -> "RowPositions":
        """Count each batch's rows of each class, in one pass."""
        n_classes = design.n_classes if design else 1

        def count(batch: Batch) -> list[tuple[int, Floats]]:
            classes = design.outcome(batch) if design else np.zeros(len(batch), np.intp)
            sizes: Any = np.bincount(classes, amount(batch, counts), n_classes)
            return [(int(batch.rows[0]), sizes)]

        firsts, found = zip(*engine.reduce(table, count) or [], strict=True)
        sizes = np.array(found).astype(np.int64)
        bounds = np.concatenate([[0], sizes.sum(axis=0).cumsum()])
        starts = bounds[:-1] + sizes.cumsum(axis=0) - sizes
        return cls(design, counts, dict(zip(firsts, starts, strict=True)), bounds)

    def in_order(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Give each row a fold of its own."""
        place = None
        for batch in batches:
            place = int(self.starts[int(batch.rows[0])][0]) if place is None else place
            yield with_fold(batch, np.arange(place, place + len(batch)))
            place += len(batch)

    def shuffled(self, n_folds: int, seed: int, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Assign folds at random. A row with a count is split among the folds of its copies."""
        places = None
        for batch in batches:
            if places is None:
                places = self.starts[int(batch.rows[0])].copy()
            counts = amount(batch, self.counts)
            folds = np.empty(len(batch), np.min_scalar_type(n_folds))
            cells: list[tuple[Ints, Ints]] = []
            for code, rows in self._classes(batch):
                size = len(rows) if counts is None else int(counts[rows].sum())
                chunks = self._shuffled_chunks(code, int(places[code]), size, n_folds, seed)
                places[code] += size
                if counts is None:
                    folds[rows] = np.concatenate(list(chunks))
                else:
                    cells += _copies_by_fold(rows, counts[rows], chunks, n_folds)
            if self.counts is None:
                yield with_fold(batch, folds)
                continue
            keys, copies = (np.concatenate(column) for column in zip(*cells, strict=True))
            keys, inverse = np.unique(keys, return_inverse=True)
            split = with_fold(batch[keys // n_folds], (keys % n_folds).astype(folds.dtype))
            yield Batch({**split.columns, self.counts: np.bincount(inverse, copies)}, split.rows)

    def _classes(self, batch: Batch) -> Iterator[tuple[int, Ints]]:
        if self.design is None:
            yield 0, np.arange(len(batch))
            return
        classes = self.design.outcome(batch).astype(np.uint16)
        yield from rows_by_code(classes)

    def _shuffled_chunks(
        self, code: int, start: int, size: int, n_folds: int, seed: int
    ) -> Iterator[Ints]:
        """Yield the folds of `size` positions of one class, from `start`."""
        low, high = self.bounds[code : code + 2].tolist()
        for first in range(start - (start - low) % _CHUNK_ROWS, start + size, _CHUNK_ROWS):
            chunk = np.arange(first, min(first + _CHUNK_ROWS, high))
            chunk -= chunk // n_folds * n_folds  # several times quicker than %
            np.random.default_rng([seed, first]).shuffle(chunk)
            yield chunk[max(start - first, 0) : start + size - first]


def _copies_by_fold(
    rows: Ints, counts: Floats, chunks: Iterable[Ints], n_folds: int
) -> Iterator[tuple[Ints, Ints]]:
    """Count each row's copies in each fold, keyed by row * n_folds + fold."""
    ends, done = counts.cumsum().astype(np.int64), 0
    for chunk in chunks:
        owners = rows[np.searchsorted(ends, np.arange(done, done + len(chunk)), "right")]
        done += len(chunk)
        yield np.unique(owners * n_folds + chunk, return_counts=True)


def group_sizes(table: Table, column: str, design: Encoding) -> ByKey | None:
    """Count each group's rows of each class; None if there are too many groups to balance."""
    stratified = 0 < design.n_classes <= _MOST_STRATIFIED
    n_classes = design.n_classes if stratified else 1

    def count(batch: Batch) -> tuple[Array, Array]:
        keys, codes = label_keys(batch.columns[column])
        cells = codes * n_classes + (design.outcome(batch) if stratified else 0)
        sizes = np.bincount(cells, amount(batch, design.roles.counts), len(keys) * n_classes)
        return keys, sizes.reshape(-1, n_classes)

    groups = ByKey.of(table, count, limit=_MOST_BALANCED + 1)
    return groups if len(groups.keys) <= _MOST_BALANCED else None


def group_assigner(groups: ByKey | None, column: str, n_folds: int, seed: int) -> FoldAssigner:
    """Choose each group's fold: balanced if their `group_sizes` are known, and else at random."""
    chosen = groups and replace(groups, values=_balanced_folds(groups.values, n_folds, seed))

    def fold_of(batch: Batch) -> Array:
        keys, codes = label_keys(batch.columns[column])
        return (chosen.at(keys) if chosen else uniforms(keys, seed) * n_folds)[codes]

    return assigner_of(fold_of)


def assigner_of(fold_of: Callable[[Batch], Array]) -> FoldAssigner:
    """Make an assigner of folds that depend only on each row's own values."""
    return lambda batches: (with_fold(each, fold_of(each).astype(np.uint16)) for each in batches)


def _balanced_folds(sizes: Array, n_folds: int, seed: int) -> Ints:
    """Put each group, roughly the largest first, in the fold that most lacks its classes."""
    shares = sizes / sizes.sum(axis=0).clip(1)
    jitter = np.random.default_rng(seed).uniform(0.5, 1.5, len(shares))
    loads = np.zeros((n_folds, shares.shape[1]))
    folds = np.empty(len(shares), np.intp)
    for turn, group in enumerate(np.argsort(-shares.sum(axis=1) * jitter)):
        folds[group] = turn if turn < n_folds else (loads @ shares[group]).argmin()
        loads[folds[group]] += shares[group]
    return folds
