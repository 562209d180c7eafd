"""Assign whole groups of rows to folds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from betahat import engine
from betahat.arrays import Array, Floats, Ints
from betahat.design import Design
from betahat.design.census import amount
from betahat.models.folds.assign_folds import FoldAssigner, with_fold
from betahat.models.folds.seeds import label_keys, uniforms
from betahat.sources import Batch, Table

# With more groups than this, chance balances the folds, and groups need not be remembered.
_MOST_BALANCED = 20_000
_MOST_STRATIFIED = 50


@dataclass(frozen=True, eq=False)
class Groups:
    """Each group's key and its rows of each class; empty if there are too many to balance."""

    keys: Array  # sorted
    sizes: Floats  # (groups, classes)

    @classmethod
    def of(cls, table: Table, column: str, design: Design) -> "Groups":
        """Count the groups in one pass."""
        stratified = 0 < len(design.class_totals) <= _MOST_STRATIFIED
        n_classes = len(design.class_totals) if stratified else 1

        def count(batch: Batch) -> Groups:
            keys, codes = label_keys(batch.columns[column])
            cells = codes * n_classes + (design.outcome(batch) if stratified else 0)
            sizes = np.bincount(cells, amount(batch, design.roles.counts), len(keys) * n_classes)
            return _totalled(keys, sizes.reshape(-1, n_classes))

        found = engine.reduce(table, count)
        assert found is not None
        return found

    def merge(self, other: "Groups") -> "Groups":
        """Add the groups of other rows."""
        if not (len(self.keys) and len(other.keys)):
            return other if len(self.keys) else self
        return _totalled(np.append(self.keys, other.keys), np.vstack([self.sizes, other.sizes]))

    def assigner(self, column: str, n_folds: int, seed: int) -> FoldAssigner:
        """Choose each group's fold, and return the function that adds it to rows."""
        known, chosen = self.keys, self._balanced(n_folds, seed)

        def assign(batches: Iterable[Batch]) -> Iterator[Batch]:
            for batch in batches:
                keys, codes = label_keys(batch.columns[column])
                if len(known):
                    folds: Array = chosen[np.searchsorted(known, keys)]
                else:
                    folds = uniforms(keys, seed) * n_folds
                yield with_fold(batch, folds.astype(np.uint16)[codes])

        return assign

    def _balanced(self, n_folds: int, seed: int) -> Ints:
        """Put each group, roughly the largest first, in the fold that most lacks its classes."""
        shares = self.sizes / self.sizes.sum(axis=0).clip(1)
        jitter = np.random.default_rng(seed).uniform(0.5, 1.5, len(shares))
        loads = np.zeros((n_folds, shares.shape[1]))
        folds = np.empty(len(shares), np.intp)
        for turn, group in enumerate(np.argsort(-shares.sum(axis=1) * jitter)):
            folds[group] = turn if turn < n_folds else (loads @ shares[group]).argmin()
            loads[folds[group]] += shares[group]
        return folds


def _totalled(keys: Array, sizes: Array) -> Groups:
    distinct, places = np.unique(keys, return_inverse=True)
    if len(distinct) > _MOST_BALANCED:
        return Groups(distinct[:0], np.zeros((0, sizes.shape[1])))
    totals = np.zeros((len(distinct), sizes.shape[1]))
    np.add.at(totals, places, sizes)
    return Groups(distinct, totals)
