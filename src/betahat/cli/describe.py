"""How data is read, column by column, for `betahat describe`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat import engine
from betahat.base import limits
from betahat.base.display import Grid, Summary
from betahat.base.errors import DataError, counted, listing
from betahat.base.levels import Label, date_text, label_text, order_labels
from betahat.cli.output import with_flags
from betahat.design.learn.levels import require_one_spelling
from betahat.design.reader import open_to_learn
from betahat.formula import Name
from betahat.sources import Batch, Column, Field, Labels, Source, Table, is_missing

_LEVELS_WIDTH = 60  # characters of a printed line, after which levels are left out


@dataclass(frozen=True)
class _Values:
    """What some rows of a column hold."""

    n_missing: int
    ends: tuple[Any, ...] = ()  # the least and the greatest number, if there is any
    counts: Mapping[Label, int] | None = None  # of each level, unless there are too many

    @classmethod
    def of(cls, column: Column) -> "_Values":
        gaps = is_missing(column)
        if not isinstance(column, Labels):
            known = np.asarray(column)[~gaps]
            return cls(int(gaps.sum()), (known.min(), known.max()) if known.size else ())
        codes, counts = np.unique(column.codes[~gaps], return_counts=True)
        if len(codes) > limits.DESCRIBED_LEVELS:
            return cls(int(gaps.sum()))
        labels = (column.labels[code] for code in codes)
        return cls(int(gaps.sum()), counts=dict(zip(labels, counts.tolist(), strict=True)))

    def merge(self, other: "_Values") -> "_Values":
        ends, counts = sorted([*self.ends, *other.ends]), None
        if self.counts is not None and other.counts is not None:
            counts = Counter(self.counts) + Counter(other.counts)
        is_few = counts is not None and len(counts) <= limits.DESCRIBED_LEVELS
        n_missing = self.n_missing + other.n_missing
        return _Values(n_missing, (*ends[:1], *ends[-1:]), counts if is_few else None)


@dataclass(frozen=True)
class Description:
    """Each column of some data, as a model would read it."""

    facts: Sequence[tuple[str, str]]
    n_rows: int
    columns: Sequence[dict[str, Any]]
    notes: Sequence[str]

    @classmethod
    def of(cls, source: Source) -> "Description":
        """Read every column, and summarise each in one pass."""
        table, refusals = _open_usable(source)
        fields, n_rows = table.fields, table.local.n_rows

        def summarize(batch: Batch) -> dict[str, _Values]:
            return {name: _Values.of(batch.columns[name]) for name in fields}

        with table:
            found = engine.reduce(table, summarize) or {}
        columns = [
            _row(name, fields.get(name), found.get(name, _Values(0)), n_rows)
            for name in source.names
        ]
        for name in (name for name in found if fields[name].typed):
            try:
                require_one_spelling(Name(name), list(found[name].counts or ()))
            except DataError as error:
                refusals.append(str(error))
        filters = {rule.note for rule in source.rules}  # which are among the facts
        notes = [*refusals, *(note for note in table.notes if note not in filters)]
        if source.hidden:
            notes.append(f"Left out of `y ~ .`: {listing(source.hidden)}.")
        return cls(source.facts(), n_rows, columns, notes)

    def summary(self) -> Summary:
        """Give it as a table."""
        columns = {key: [row[key] for row in self.columns] for key in ("column", "type", "missing")}
        columns["values"] = list(map(_in_words, self.columns))
        title = f"{counted(self.n_rows, 'row')} of {counted(len(self.columns), 'column')}"
        grid = Grid(columns, most_rows=len(self.columns))
        return Summary(title, self.facts, [grid], notes=self.notes)

    def as_json(self) -> dict[str, Any]:
        """Give it as a JSON result."""
        return {"nobs": self.n_rows, "tidy": self.columns, "notes": [*map(with_flags, self.notes)]}


def _open_usable(source: Source) -> tuple[Table, list[str]]:
    """Open the columns that a model could use, and say why it would refuse each of the others.

    They are opened together, as one column may show the decimal mark of another.
    """
    names, refusals = list(dict.fromkeys(source.names)), list[str]()
    while True:
        try:
            return open_to_learn(source, names, set(names)), refusals
        except DataError as error:
            message = str(error)
            named = [name for name in names if repr(name) in message]
            if not named or message in refusals:  # the fault is in no one column
                raise
            names.remove(min(named, key=lambda name: message.index(repr(name))))
            refusals.append(message)


def _row(name: str, field: Field | None, values: _Values, n_rows: int) -> dict[str, Any]:
    row = {"column": name, "type": "refused"} | dict.fromkeys(["missing", "min", "max", "levels"])
    if field is None:
        return row
    if values.n_missing == n_rows:
        return row | {"type": "empty", "missing": n_rows}
    row |= {"type": "duration" if field.duration else field.kind, "missing": values.n_missing}
    if values.ends:
        row["min"], row["max"] = (_written(end, field) for end in values.ends)
    if field.kind in ("text", "boolean") and values.counts is not None:
        levels = order_labels(values.counts, field.declared)
        row["levels"] = {label_text(level): values.counts[level] for level in levels}
    return row


def _written(value: Any, field: Field) -> Label:
    """Give a date as text, and a number with the digits that it was stored with."""
    if field.kind == "date" and np.isfinite(value):
        return date_text(float(value))
    return int(value) if abs(value) < 2**64 and value == int(value) else float(str(value))


def _in_words(row: Mapping[str, Any]) -> str:
    if row["type"] in ("refused", "empty"):
        return "see the notes" if row["type"] == "refused" else ""
    if row["min"] is not None:
        ends = (f"{x:.7g}" if isinstance(x, float) else x for x in (row["min"], row["max"]))
        return "{} to {}".format(*ends)
    if row["levels"] is None:
        return f"over {counted(limits.DESCRIBED_LEVELS, 'level')}"
    words = f"{counted(len(row['levels']), 'level')}: "
    for level, count in row["levels"].items():
        if len(words) + len(item := f"{level} ({count:,})") > _LEVELS_WIDTH:
            return f"{words}..."
        words += f"{item}, "
    return words.removesuffix(", ")
