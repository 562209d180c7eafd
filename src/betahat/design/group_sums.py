"""Summaries by group whose cost goes with the rows, however many groups there are.

A block may touch few of millions of groups. Its rows are then buffered, and added to one total.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Floats, Ints
from betahat.design.block import level_sums


@dataclass(eq=False)
class GroupSums:
    """Sums of some columns within groups."""

    n_groups: int
    pending: list[tuple[Ints | slice, Floats]]  # groups, and a row of values for each
    sums: Floats | None = None
    # Whether merging may add to `sums` in place. A cluster may run a merge again, so there it may
    # not; see `__reduce__`.
    owned: bool = True

    @classmethod
    def of(
        cls, groups: Ints, n_groups: int, columns: Floats, weights: Floats | None = None
    ) -> "GroupSums":
        """Sum weighted columns, given as (k, rows)."""

        def add_up(own: Ints, size: int) -> Floats:
            return level_sums(own, size, weights, columns)

        def each_row() -> Floats:
            return (columns if weights is None else columns * weights).T

        return cls.by(groups, n_groups, add_up, each_row)

    @classmethod
    def by(
        cls,
        groups: Ints,
        n_groups: int,
        add_up: Callable[[Ints, int], Floats],
        each_row: Callable[[], Floats] | None = None,
    ) -> "GroupSums":
        """Take the sums from `add_up(groups, n_groups)`, which may get the groups renumbered.

        `each_row` is any quicker way to what that gives when each row is a group.
        """
        n_rows = len(groups)
        if tuning.GROUPS_A_PENDING_ROW * n_groups <= n_rows:
            return cls(n_groups, [], add_up(groups, n_groups))
        low, high = int(groups.min()), int(groups.max()) + 1  # close, if the rows are sorted
        if high - low <= tuning.GROUPS_A_PENDING_ROW * n_rows:
            return cls(n_groups, [(slice(low, high), add_up(groups - low, high - low))])
        values = each_row() if each_row else add_up(np.arange(n_rows), n_rows)
        return cls(n_groups, [(groups, values)])

    def merge(self, other: "GroupSums") -> "GroupSums":
        """Add the sums of other rows."""
        sums = self._writable() if self.sums is not None else other._writable()
        if sums is not None and self.sums is not None and other.sums is not None:
            sums += other.sums
        both = GroupSums(self.n_groups, self.pending + other.pending, sums)
        n_pending = sum(len(values) for _, values in both.pending)
        if sums is not None or tuning.GROUPS_A_PENDING_ROW * n_pending >= self.n_groups:
            both.total()
        return both

    def total(self) -> Floats:
        """Return the sums as (groups, columns)."""
        if self.sums is None:
            self.sums = np.zeros((self.n_groups, self.pending[0][1].shape[1]))
        while self.pending:
            groups, values = self.pending.pop(0)
            if isinstance(groups, slice):
                self.sums[groups] += values
            else:
                for sums, column in zip(self.sums.T, values.T, strict=True):
                    np.add.at(sums, groups, column)
        return self.sums

    def _writable(self) -> Floats | None:
        return self.sums if self.owned or self.sums is None else self.sums.copy()

    def __reduce__(self) -> tuple[object, ...]:
        return GroupSums, (self.n_groups, self.pending, self.sums, False)


@dataclass(frozen=True, eq=False)
class SparseTable:
    """The total weight of the rows in each pair of two kinds of group, where most have none."""

    shape: tuple[int, int]
    pending: tuple[tuple[Ints, Ints, Floats], ...]
    table: Any = None

    def merge(self, other: "SparseTable") -> "SparseTable":
        """Add the weights of other rows."""
        tables = [own.table for own in (self, other) if own.table is not None]
        table = sum(tables[1:], tables[0]) if tables else None
        both = SparseTable(self.shape, self.pending + other.pending, table)
        n_pending = sum(len(weights) for *_, weights in both.pending)
        is_due = n_pending > max(tuning.PENDING_GROUP_PAIRS, 0 if table is None else table.nnz // 4)
        return SparseTable(self.shape, (), both.total()) if is_due else both

    def total(self) -> Any:
        """Return the table, as a sparse array."""
        from scipy.sparse import csr_array

        if not self.pending:
            return self.table
        left, right, weights = zip(*self.pending, strict=True)
        places = tuple(np.concatenate(codes, dtype=np.int32) for codes in (left, right))
        table = csr_array((np.concatenate(weights), places), shape=self.shape)
        return table if self.table is None else table + self.table

    def __reduce__(self) -> tuple[object, ...]:
        # What is pending has an entry for each row, so a worker adds it up before sending it.
        return SparseTable, (self.shape, (), self.total())
