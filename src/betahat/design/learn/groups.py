"""Learn the values of the columns that group rows, and the combinations of them that occur."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError, LimitError, listing
from betahat.design.groups import Grouping, Ids, Key, as_whole, cell_numbers, suit_a_table
from betahat.design.learn.levels import learn_levels
from betahat.design.learn.survey import run_learners
from betahat.design.roles import Roles
from betahat.formula import Name
from betahat.sources.batch import Batch, Field
from betahat.sources.table import Table


def learn_key(name: str, field: Field) -> Generator[Any, Any, Key]:
    """Learn the values of a column, in one pass."""
    if field.width is not None:
        raise DataError(f"{name!r} is a matrix, so it cannot group rows. Name a single column.")
    if field.kind in ("text", "boolean"):
        plain = Field("text", field.declared, dated=field.dated)
        labels = yield from learn_levels(Name(name), {}, plain, limits.GROUPS, _too_many([name]))
        return Key(name, labels=tuple(labels))
    found = yield lambda batch, _: _Distinct((name,), (np.asarray(batch.columns[name]),))
    return Key(name, Ids(found.values()), dated=field.kind == "date")


def learn_groupings(
    table: Table, terms: Sequence[Sequence[str]], known: Mapping[str, Key]
) -> tuple[Grouping, ...]:
    """Group rows by each of `terms`, with a pass for any keys not `known` and one for cells."""
    new = {name for term in terms for name in term}.difference(known)
    keys = {
        **known,
        **run_learners(table, Roles(), {n: learn_key(n, table.fields[n]) for n in new}),
    }
    chosen = [tuple(keys[name] for name in term) for term in terms]
    learners = {str(at): _learn_cells(own) for at, own in enumerate(chosen) if len(own) > 1}
    cells = run_learners(table, Roles(), learners)
    return tuple(Grouping(own, cells.get(str(at))) for at, own in enumerate(chosen))


def _learn_cells(keys: Sequence[Key]) -> Generator[Any, Any, Ids]:
    names = tuple(key.name for key in keys)
    if prod(map(len, keys)) >= 2**62:
        raise _too_many(names)

    def question(batch: Batch, _: Floats | None) -> _Distinct:
        return _Distinct(names, (cell_numbers(keys, batch),))

    return Ids((yield question).values())


@dataclass(frozen=True, eq=False)
class _Distinct:
    """Numbers, in pieces that are rid of repeats once the later ones outgrow the first."""

    columns: tuple[str, ...]
    pieces: tuple[Array, ...]

    def merge(self, other: "_Distinct") -> "_Distinct":
        both = _Distinct(self.columns, self.pieces + other.pieces)
        first, *rest = map(len, both.pieces)
        is_due = sum(rest) > max(first, tuning.PENDING_GROUP_LABELS)
        return _Distinct(self.columns, (both.values(),)) if is_due else both

    def values(self) -> Array:
        pieces = list(map(as_whole, self.pieces))
        mixed = len({piece.dtype.kind for piece in pieces}) > 1
        numbers = as_whole(np.concatenate(pieces, dtype=np.longdouble if mixed else None))
        if suit_a_table(numbers, low := numbers.min(), high := numbers.max()):
            present = np.zeros(int(high) - int(low) + 1, bool)
            present[np.subtract(numbers, low, dtype=np.int64)] = True
            values = np.flatnonzero(present) + int(low)
        else:
            numbers.sort()
            values = numbers[np.append(True, numbers[1:] != numbers[:-1])]
        if len(values) > limits.GROUPS:
            raise _too_many(self.columns)
        return values.astype({"f": np.float64, "i": np.int64, "u": np.uint64}[values.dtype.kind])

    def __reduce__(self) -> tuple[object, ...]:
        return _Distinct, (self.columns, (self.values(),))  # no value for each row leaves a worker


def _too_many(columns: Sequence[str]) -> LimitError:
    return LimitError(
        f"Grouping by {listing(columns)} is past the limit of {limits.GROUPS:,} groups. Use "
        "coarser ones."
    )
