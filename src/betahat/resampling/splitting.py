"""The ways to split rows into training and held-out parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.arrays import Array, Bools, Floats, Ints, as_python
from betahat.base.errors import (
    BetahatError,
    DataError,
    LimitError,
    counted,
    require_column_name,
    require_count,
)
from betahat.base.levels import Label
from betahat.design import Rows
from betahat.design.learn.prepare import levels_of
from betahat.design.learn.survey import run_learners
from betahat.design.roles import amount
from betahat.design.variables import Variable
from betahat.engine.quantiles import quantiles
from betahat.formula import Name
from betahat.formula.functions.values import as_labels
from betahat.resampling.assign_folds import (
    FoldAssigner,
    RowPositions,
    assigner_of,
    folds_of,
    group_assigner,
    group_sizes,
    with_fold_column,
)
from betahat.resampling.interfaces import Partition
from betahat.resampling.seeds import ByKey, Rng, label_keys, seed_of
from betahat.sources import Batch, Table
from betahat.sources.csv.text_dates import days_of


@dataclass(frozen=True)
class Splitting:
    """How the user asked for rows to be split."""

    folds: int | str = 10
    repeats: int = 1
    groups: str | None = None
    time: str | None = None
    rng: Rng = 0

    def __post_init__(self) -> None:
        require_count("repeats", self.repeats)
        for option, name in (("groups", self.groups), ("time", self.time)):
            if name is not None:
                require_column_name(option, name)
        if not isinstance(self.folds, str):
            require_count("folds", self.folds, 2 if self.time is None else 1)
            if self.folds * self.repeats > limits.RESAMPLED_FITS:
                raise LimitError(
                    f"folds times repeats is past the limit of {limits.RESAMPLED_FITS:,} fits."
                )
        if self.time is not None and isinstance(self.folds, str):
            raise BetahatError("time= takes a number of folds. Give one, such as folds=5.")
        if self.groups is not None and self.column is not None:
            raise BetahatError("A column of folds already says what stays together. Drop groups=.")
        if self.repeats > 1 and (isinstance(self.folds, str) or self.time is not None):
            raise BetahatError("These folds are not random, so repeats would be alike. Drop it.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Splitting":
        """Read, from a model's options, how it is to split its rows to tune itself."""
        return cls(
            **{name: options[name] for name in ("folds", "groups", "time") if name in options}
        )

    def options(self) -> dict[str, Any]:
        """Return the keywords by which a model tunes itself, in a form that can be saved."""
        rng = int(self.rng) if isinstance(self.rng, Integral) else seed_of(self.rng)
        return {
            "folds": as_python(self.folds),
            "groups": self.groups,
            "time": self.time,
            "rng": rng,
        }

    @property
    def column(self) -> str | None:
        """The column that gives the folds, if one does."""
        return self.folds if isinstance(self.folds, str) and self.folds != "loo" else None

    @property
    def columns(self) -> list[str]:
        """The columns that splitting reads."""
        return [name for name in (self.column, self.groups, self.time) if name is not None]

    @property
    def label_columns(self) -> list[str]:
        """Those of `columns` that are read as labels: all but the time."""
        return [name for name in self.columns if name != self.time]

    def seeds(self) -> list[int]:
        """Draw a seed for each repeat."""
        generator = np.random.default_rng(seed_of(self.rng))
        return [seed_of(generator) for _ in range(self.repeats)]


@dataclass(frozen=True, eq=False)
class Folds:
    """Rows' folds, numbered from 0. Forward in time, fold 0 is only ever trained on."""

    size: int
    description: str
    assigners: Sequence[FoldAssigner]  # for each repeat
    seeds: Sequence[int]
    kind: Literal["folds", "forward", "loo"] = "folds"
    labels: Sequence[Label] = ()  # of folds from a column
    most_rows: int = 0  # the most rows there can be once those with counts are split
    # Forward in time with groups: whether each row comes before the start of a fold.
    is_before: Callable[[int, Batch], Bools] | None = None
    groups: str | None = None  # the column whose groups are held out whole

    @property
    def is_partition(self) -> bool:
        """Whether training rows are whole folds, as the shortcuts need."""
        return self.is_before is None

    @property
    def held(self) -> range:
        """The folds that are held out in turn."""
        return range(self.kind == "forward", self.size)

    @property
    def partition(self) -> Partition:
        """What a model needs to know to solve the folds together."""
        return Partition(self.size, folds_of, self.kind == "forward")

    def name(self, fold: int) -> Label:
        """Name a fold as the user knows it: by its label, or counting from 1."""
        return self.labels[fold] if self.labels else fold + (self.kind != "forward")

    def assigned(self, table: Table, repeat: int) -> Table:
        """Return the rows with their folds."""
        return with_fold_column(table, self.assigners[repeat], self.most_rows)

    def training(self, assigned: Table, fold: int, counts: str | None) -> Table:
        """Return the rows that `fold` is predicted from."""
        if self.is_before:
            return assigned.where(partial(self.is_before, fold))
        if self.kind == "forward":
            return assigned.where(lambda batch: folds_of(batch) < fold)
        if self.kind == "loo" and counts is not None:
            return assigned.then(partial(_less_one_copy, fold, counts))
        return assigned.where(lambda batch: folds_of(batch) != fold)


def require_single_columns(table: Table, names: Iterable[str]) -> None:
    """Refuse to split rows by a matrix."""
    for name in names:
        if table.fields[name].width is not None:
            raise DataError(f"{name!r} is a matrix, so it cannot split rows. Name one column.")


def make_folds(splitting: Splitting, rows: Rows) -> Folds:
    """Look at the usable rows, and choose their folds."""
    require_single_columns(rows.table, splitting.columns)
    seeds = splitting.seeds()
    if splitting.column is not None:
        return _from_column(rows, splitting.column, seeds)
    if splitting.time is not None:
        return _forward(rows, splitting.time, splitting.groups, int(splitting.folds), seeds)
    if splitting.groups is not None:
        return _by_group(rows, splitting.groups, splitting.folds, seeds)
    if isinstance(splitting.folds, str):
        if rows.census.nobs < 2:
            raise DataError("Leaving one out needs at least 2 rows.")
        assigners = [RowPositions.of(rows.table, None, None).in_order]
        return Folds(rows.census.n_rows, "leave one out", assigners, seeds, "loo")
    return _shuffled(rows, int(splitting.folds), seeds)


def tuning_folds(splitting: Splitting, rows: Rows) -> Folds:
    """Make the folds by which a model chooses its own penalty or k."""
    try:
        folds = make_folds(splitting, rows)
    except DataError:
        if splitting.folds != Splitting.folds or splitting.time is not None:
            raise
        # There are fewer rows or groups than the default number of folds.
        folds = make_folds(replace(splitting, folds="loo"), rows)
    if folds.size > limits.PENALTY_FOLDS:
        raise LimitError(
            f"A penalty or k is chosen from at most {limits.PENALTY_FOLDS:,} folds, not "
            f"{folds.size:,}. Use folds=10."
        )
    return folds


def _shuffled(rows: Rows, size: int, seeds: list[int]) -> Folds:
    design, census = rows.design, rows.census
    if size > census.nobs:
        raise DataError(
            f"folds={size} is more than the {counted(census.nobs, 'row')}. Use fewer, or 'loo'."
        )
    if census.nobs - census.n_rows > limits.DEALT_ROWS:
        raise LimitError(
            f"The counts stand for more than {limits.DEALT_ROWS:,} rows, the most that can be "
            "dealt to folds. Give a column of folds."
        )
    positions = RowPositions.of(
        rows.table, design if design.n_classes else None, design.roles.counts
    )
    assigners = [partial(positions.shuffled, size, seed) for seed in seeds]
    text = f"{size:,}, shuffled" + (" and stratified" if design.n_classes else "")
    most_rows = int(min(census.nobs, census.n_rows * size))
    return Folds(size, text + _repeated(seeds), assigners, seeds, most_rows=most_rows)


def _by_group(rows: Rows, column: str, folds: int | str, seeds: list[int]) -> Folds:
    groups = group_sizes(rows.table, column, rows.design)
    n_groups = len(groups.keys) if groups else 0
    size = n_groups if isinstance(folds, str) else int(folds)
    if not size:
        raise LimitError(f"{column!r} has too many groups to leave out one by one. Use folds=10.")
    if 0 < n_groups < max(size, 2):
        raise DataError(
            f"{column!r} has {counted(n_groups, 'group')}, too few for {max(size, 2)} folds. Use "
            "fewer folds, or folds='loo' to leave out one group at a time."
        )
    assigners = [group_assigner(groups, column, size, seed) for seed in seeds]
    description = f"{size:,}, keeping each {column} whole{_repeated(seeds)}"
    return Folds(size, description, assigners, seeds, groups=column)


def _from_column(rows: Rows, column: str, seeds: list[int]) -> Folds:
    refusal = LimitError(
        f"{column!r} makes more than {limits.RESAMPLED_FITS:,} folds. Pass it as groups=."
    )
    labels = levels_of(rows, column, limit=limits.RESAMPLED_FITS, refusal=refusal)
    if len(labels) < 2:
        raise DataError(f"{column!r} has only one value, so it makes no folds. Name another.")
    variable = Variable(Name(column), labels)
    assigner = assigner_of(lambda batch: variable.values(batch, {}))
    return Folds(len(labels), f"{len(labels):,}, from {column}", [assigner], seeds, labels=labels)


def _forward(rows: Rows, column: str, groups: str | None, size: int, seeds: list[int]) -> Folds:
    """Cut time into spans. All the rows of a group belong to the span in which it starts."""
    time_of = time_reader(rows.table, column)

    def keys_of(batch: Batch) -> Array:
        keys, codes = label_keys(batch.columns[str(groups)])
        return keys[codes]

    first = None
    if groups is not None:
        first = ByKey.of(rows.table, lambda batch: (keys_of(batch), time_of(batch)), np.minimum)

    def start_of(batch: Batch) -> Floats:
        return first.at(keys_of(batch)) if first else time_of(batch)

    def spans(edges: Floats, batch: Batch) -> Ints:
        return np.searchsorted(edges, start_of(batch))

    shares = np.arange(1, size + 1) / (size + 1)
    learner = quantiles(lambda batch, counts: (start_of(batch), counts), shares)
    cuts = run_learners(rows.table, rows.design.roles, {column: learner})[column]
    # Rows of one time stay together, which can leave a span empty.
    filled = rows.reduce_batches(lambda batch: np.bincount(spans(cuts, batch), None, size + 1))
    edges = cuts[np.flatnonzero(filled)[:-1]]
    if not len(edges) and groups is not None:
        raise DataError(
            f"Nearly every {groups!r} starts at the same {column!r}, so there are no later groups "
            "to hold out. Drop groups= to predict later rows of the same groups, or time= to "
            "predict other groups."
        )
    if not len(edges):
        raise DataError(f"Nearly all rows have the same {column!r}, so none can be held out later.")
    assigner = assigner_of(partial(spans, edges))
    folds = Folds(
        len(edges) + 1, f"{len(edges):,}, forward in {column}", [assigner], seeds, "forward"
    )
    if first is None:
        return folds
    ordered = np.sort(first.values)
    starts = ordered[np.searchsorted(ordered, edges, "right")]
    return replace(
        folds,
        description=f"{folds.description}, holding out each {groups} whole when it first appears",
        is_before=lambda fold, batch: time_of(batch) < starts[fold - 1],
        groups=groups,
    )


def time_reader(table: Table, time: str) -> Callable[[Batch], Floats]:
    """Return a function giving each row's time. A column with few dates may still be text."""
    if table.fields[time].kind in ("number", "date"):
        return lambda batch: np.asarray(batch.columns[time], np.float64)
    refusal = DataError(f"time={time!r} must hold numbers or dates. Convert it.")

    def labels_in(batch: Batch) -> dict[Label, None]:
        column = as_labels(batch.columns[time])
        if len(codes := np.unique(column.codes[column.codes >= 0])) > limits.RESAMPLED_FITS:
            raise refusal
        return dict.fromkeys(column.labels[code] for code in codes)

    labels = tuple(engine.reduce(table, labels_in) or ())
    if (days := days_of(time, labels)) is None:
        raise refusal
    known = dict(zip(labels, days, strict=True))

    def time_of(batch: Batch) -> Floats:
        column = as_labels(batch.columns[time])
        return np.array([*(known.get(x, np.nan) for x in column.labels), np.nan])[column.codes]

    return time_of


def _less_one_copy(fold: int, counts: str, batch: Batch) -> Batch:
    copies: Any = amount(batch, counts)
    return Batch({**batch.columns, counts: copies - (folds_of(batch) == fold)}, batch.rows)


def _repeated(seeds: Sequence[int]) -> str:
    return f", repeated {len(seeds):,} times" if len(seeds) > 1 else ""
