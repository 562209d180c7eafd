"""The rows of a source on this machine that pass a filter. They keep their row numbers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Bools, Ints
from betahat.sources.batch import Batch, Field, Kind, Use
from betahat.sources.frames.in_memory import Frame
from betahat.sources.table import LocalRows, NoRowsError, RowFilter, Source, Table

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, eq=False)
class _RowMask:
    """A bit for each row number, set if the row is kept."""

    bits: Array
    n_kept: int

    @classmethod
    def of(cls, kept: Iterable[Ints]) -> "_RowMask":
        """Set the bits of row numbers, which come in increasing order."""
        packed, n_kept = bytearray(), 0
        for rows in filter(len, kept):
            first, stop = int(rows[0]) // 8, int(rows[-1]) // 8 + 1
            packed.extend(bytes(stop - len(packed)))
            span = np.zeros(8 * (stop - first), bool)
            span[rows - 8 * first] = True
            packed[first:] = (np.packbits(span) | np.array(packed[first:], np.uint8)).tobytes()
            n_kept += len(rows)
        return cls(np.frombuffer(packed, np.uint8), n_kept)

    def at(self, rows: range) -> Bools:
        """Tell which of some consecutive rows are kept."""
        first, offset = divmod(rows.start, 8)
        span = np.zeros(offset + len(rows), bool)
        known = np.unpackbits(self.bits[first : rows.stop // 8 + 1])[: len(span)]
        span[: len(known)] = known
        return span[offset:]

    def kept(self, batch: Batch) -> Batch:
        """Return the rows of a batch that are kept."""
        assert isinstance(batch.rows, range)
        return batch[self.at(batch.rows)]


class Subset(Source):
    """The rows that pass a filter.

    The filter's columns are read separately, so the same rows are kept however a model parses them.
    """

    def __init__(self, base: Source, rule: RowFilter) -> None:
        self._base, self._rule = base, rule
        self._cached: _RowMask | None = None
        self._notes: tuple[str, ...] = ()  # from this filter and earlier ones
        self.loose_names, self.rules = base.loose_names, (*base.rules, rule)

    @property
    def whole(self) -> Source:
        return self._base.whole

    # Not copied, since a text file renames its columns when it is asked for column1.
    @property
    def names(self) -> list[str]:  # type: ignore[override]
        return list(self.whole.names)

    @property
    def hidden(self) -> list[str]:  # type: ignore[override]
        return list(self.whole.hidden)

    def find(self, name: str) -> list[str]:
        return self.whole.find(name)

    def resolve(self, name: str) -> str:
        return self.whole.resolve(name)

    def open(
        self,
        columns: Iterable[str],
        expect: Mapping[str, Kind] | None = None,
        uses: Mapping[str, Use] | None = None,
    ) -> Table:
        names = list(columns)
        for name in names:  # a misspelt one is refused before any row is read
            self.resolve(name)
        mask = self._mask()
        table = self.whole.in_fixed_order().open(names, expect, uses)
        width = sum(field.width or 1 for field in table.fields.values())
        notes = tuple(dict.fromkeys([*table.notes, *self._notes]))
        store = _kept_parts(table.local, mask, width)
        return replace(table, store=store, notes=notes, superset=table.superset or table)

    def originals(self) -> "Iterator[pa.RecordBatch]":
        return self._filtered(self.whole.in_fixed_order().originals())

    def typed_originals(
        self, used: Mapping[str, Field] | None = None, n_rows: int | None = None
    ) -> "Iterator[pa.RecordBatch]":
        return self._filtered(self.whole.in_fixed_order().typed_originals(used))

    def _filtered(self, batches: "Iterable[pa.RecordBatch]") -> "Iterator[pa.RecordBatch]":
        """Yield the kept rows of batches that hold all the rows of `whole`."""
        import pyarrow as pa

        mask, start = self._mask(), 0
        for batch in batches:
            kept = mask.at(range(start, start + len(batch)))
            start += len(batch)
            try:
                yield batch.filter(kept)
            except pa.ArrowNotImplementedError:  # for a few types, such as views of text
                pieces = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
                yield pa.concat_batches([batch[:0], *(batch[a:b] for a, b in pieces.tolist())])

    def _mask(self) -> _RowMask:
        # A frame may have been changed in place since it was last used.
        if self._cached is None or isinstance(self.whole, Frame):
            rule = self._rule
            with self._base.in_fixed_order().open(rule.uses, uses=rule.uses) as opened:
                table, keep = rule.prepare(opened)
                self._notes = (*table.notes, rule.note)
                batches = _sliced(table.local.batches(), tuning.SUBSET_MARKED_ROWS)
                self._cached = _RowMask.of(batch.row_numbers()[keep(batch)] for batch in batches)
        if not self._cached.n_kept:
            raise NoRowsError(self._rule.if_empty)
        return self._cached


def _sliced(pieces: Iterable[Batch], size: int) -> Iterator[Batch]:
    return (piece[start : start + size] for piece in pieces for start in range(0, len(piece), size))


def _kept_parts(parts: LocalRows, mask: _RowMask, width: int) -> LocalRows:
    """Filter parts. A small result is copied once, and a large one filtered on each pass."""
    if parts.in_memory:
        size = max(tuning.FRAME_PART_VALUES // max(width, 1), 1)
        parts = LocalRows.of(_sliced(parts.batches(), size), parts.n_rows)
    kept = parts.map(mask.kept)
    if mask.n_kept * width > tuning.FRAME_PART_VALUES:
        return LocalRows(kept.loaders, mask.n_kept, in_memory=False)
    return LocalRows.of(filter(len, kept.batches()), mask.n_kept)
