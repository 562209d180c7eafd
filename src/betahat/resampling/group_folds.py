"""Assign whole groups of rows to folds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from betahat import engine
from betahat.base.arrays import Array, Floats, Ints
from betahat.design import Design
from betahat.design.census import amount
from betahat.resampling.assign_folds import FoldAssigner, with_fold
from betahat.resampling.seeds import label_keys, uniforms
from betahat.sources import Batch, Column, Table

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


@dataclass(frozen=True, eq=False)
class FirstTimes:
    """The time of each group's earliest row."""

    keys: Array  # sorted
    times: Floats

    @classmethod
    def of(cls, table: Table, groups: str, time_of: Callable[[Batch], Floats]) -> "FirstTimes":
        """Find them in one pass."""

        def earliest(batch: Batch) -> FirstTimes:
            return _earliest(*label_keys(batch.columns[groups]), time_of(batch))

        found = engine.reduce(table, earliest)
        assert found is not None
        return found

    def merge(self, other: "FirstTimes") -> "FirstTimes":
        """Add the groups of other rows."""
        keys, places = np.unique(np.append(self.keys, other.keys), return_inverse=True)
        return _earliest(keys, places, np.append(self.times, other.times))

    def of_rows(self, groups: Column) -> Floats:
        """Return the time at which each row's group starts."""
        keys, places = label_keys(groups)
        return self.times[np.searchsorted(self.keys, keys)][places]


def _earliest(keys: Array, places: Ints, times: Floats) -> FirstTimes:
    first, order = np.full(len(keys), np.inf), np.argsort(keys)
    np.minimum.at(first, places, times)
    return FirstTimes(keys[order], first[order])


def _totalled(keys: Array, sizes: Array) -> Groups:
    distinct, places = np.unique(keys, return_inverse=True)
    if len(distinct) > _MOST_BALANCED:
        return Groups(distinct[:0], np.zeros((0, sizes.shape[1])))
    totals = np.zeros((len(distinct), sizes.shape[1]))
    np.add.at(totals, places, sizes)
    return Groups(distinct, totals)
