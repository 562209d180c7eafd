"""Groups of rows that share the values of some columns, as clusters and fixed effects do.

There may be millions, so numeric ids stay in arrays and never become Python objects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array, Bools, Ints
from betahat.base.errors import UnseenLevelError
from betahat.base.levels import Label, date_text
from betahat.design.block import GroupKind
from betahat.design.expressions import as_labels
from betahat.design.layout import Term
from betahat.design.variables import Variable
from betahat.formula import Name
from betahat.formula.functions.values import single_labels
from betahat.sources.batch import Batch, Column, Labels


@dataclass(frozen=True, eq=False)
class Ids:
    """Distinct numbers, in ascending order."""

    values: Array

    def find(self, numbers: Array) -> Ints:
        """Return each number's place; -1 where there is none."""
        values, numbers = self.values, as_whole(numbers)
        if self._table is not None and numbers.dtype.kind == "i":
            shifted = np.subtract(numbers, values[0] - 1, dtype=np.int64)
            return np.asarray(self._table.take(shifted, mode="clip"))
        order = np.argsort(numbers)  # a search in order stays in cache
        places = np.empty(len(numbers), np.intp)
        places[order] = np.searchsorted(values, numbers[order])
        return np.where(values.take(places, mode="clip") == numbers, places, -1)

    @cached_property
    def _table(self) -> Ints | None:
        values = self.values
        if not suit_a_table(values, values[0], values[-1]):
            return None
        table = np.full(int(values[-1]) - int(values[0]) + 3, -1)
        table[values - (values[0] - 1)] = np.arange(len(values))
        return table

    def __getstate__(self) -> dict[str, object]:
        return {"values": self.values}


@dataclass(frozen=True, eq=False)
class Key:
    """The values that one column takes: `ids` if they are numbers, and otherwise `labels`."""

    name: str
    ids: Ids | None = None
    labels: tuple[Label, ...] = ()
    dated: bool = False

    def __len__(self) -> int:
        return len(self.ids.values if self.ids else self.labels)

    def codes(self, column: Column) -> Ints:
        """Return each value's place; -1 where there is none."""
        if not self.ids or isinstance(column, Labels):
            return self.variable.codes(column)
        codes = self.ids.find(column)
        # A fraction may have been stored at another precision, which only its label sees past.
        if self._rounded and len(lost := np.flatnonzero(codes < 0)):
            with np.errstate(over="ignore"):
                near = lost[self._rounded.find(column[lost].astype(np.float32)) >= 0]
            if len(near):
                codes[near] = self.variable.codes(column[near])
        return codes

    @cached_property
    def _rounded(self) -> Ids | None:
        """The values in float32, if any of them is a fraction."""
        if not self.ids or self.ids.values.dtype.kind != "f" or self.dated:
            return None
        with np.errstate(over="ignore"):
            return Ids(np.unique(self.ids.values.astype(np.float32)))

    @cached_property
    def variable(self) -> Variable:
        """The column as an ordinary factor."""
        labels: Any = self.ids.values.tolist() if self.ids else self.labels
        # Widening leaves more than float32's nine digits, which a typed 1234567.25 does not have.
        fits_single = self._rounded and self._rounded.values.tolist() == labels
        if fits_single and any(float(f"{x:.9g}") != x for x in labels if x % 1):
            return Variable(Name(self.name), tuple(single_labels(labels)), single=True)
        return Variable(Name(self.name), tuple(map(date_text, labels) if self.dated else labels))


@dataclass(frozen=True, eq=False)
class Grouping:
    """The combinations of some columns' values that occur."""

    keys: tuple[Key, ...]
    cells: Ids | None = None  # with several keys, those combinations; see `cell_numbers`

    def __len__(self) -> int:
        return len(self.cells.values if self.cells else self.keys[0])

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(key.name for key in self.keys)

    @property
    def name(self) -> str:
        """What a formula calls it."""
        return ":".join(Name(name).source for name in self.columns)

    def codes(self, batch: Batch) -> Ints:
        """Return each row's group; -1 where there is none."""
        numbers = cell_numbers(self.keys, batch)
        return self.cells.find(numbers) if self.cells else numbers

    def known_codes(self, batch: Batch, lacks: str = "fixed effect") -> Ints:
        """Return `codes`, refusing a value never seen. A new combination of old ones is -1."""
        codes = self.codes(batch)
        if codes.min() >= 0:
            return codes
        for key in self.keys:
            column = batch.columns[key.name]
            if (own := key.codes(column)).min() < 0:
                index = int(own.argmin())
                alone = as_labels(column[index : index + 1])
                raise UnseenLevelError(
                    f"{key.name!r} has the unseen level {alone.labels[alone.codes[0]]!r} in "
                    f"{batch.row_name(index)}, which has no {lacks}. Correct it, refit with "
                    "it, or pass unseen='missing' to leave such rows out."
                )
        return codes

    def key_codes(self) -> tuple[Ints, ...]:
        """Return, for each key, the place of its value in each group."""
        numbers = self.cells.values if self.cells else np.arange(len(self))
        return np.unravel_index(numbers, [len(key) for key in self.keys])


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """A grouping whose codes reach blocks, in place of columns of the design matrix.

    Only fixed effects take the place of the intercept, and only they prune rows or limit verbs.
    """

    kind: GroupKind
    grouping: Grouping
    slopes: tuple[Term, ...] = ()  # over the encoding's variables, for a random term
    intercept: bool = True  # whether each group has a constant of its own beside its slopes


def in_levels(marks: Sequence[tuple[Grouping, Bools]], batch: Batch) -> Bools:
    """Mark the rows whose level of each grouping is marked, or else unknown."""
    marked = np.ones(len(batch), bool)
    for grouping, own in marks:
        codes = grouping.codes(batch)
        marked &= own.take(codes) | (codes < 0)
    return marked


def cell_numbers(keys: Sequence[Key], batch: Batch) -> Ints:
    """Number every possible combination of the keys' values; -1 where a value is not known."""
    numbers = keys[0].codes(batch.columns[keys[0].name])
    for key in keys[1:]:
        codes = key.codes(batch.columns[key.name])
        numbers = np.where((numbers < 0) | (codes < 0), -1, numbers * len(key) + codes)
    return numbers


def as_whole(numbers: Array) -> Array:
    """Hold numbers as signed integers if they all fit, and whole ones past that as unsigned."""
    if numbers.dtype.kind == "i" or not len(numbers):
        return numbers
    with np.errstate(invalid="ignore"):
        whole = numbers.astype(np.uint64 if float(numbers.max()) >= 2.0**63 else np.int64)
    return whole if (whole == numbers).all() else numbers


def suit_a_table(numbers: Array, low: Any, high: Any) -> bool:
    """Whether numbers are whole, and dense enough in their range to be looked up in an array."""
    most = max(
        tuning.GROUP_TABLE_ENTRIES if len(numbers) > 1000 else tuning.SHORT_GROUP_TABLE_ENTRIES,
        tuning.GROUP_TABLE_ENTRIES_A_VALUE * len(numbers),
    )
    return numbers.dtype.kind == "i" and int(high) - int(low) < most and int(low) > -(2**62)
