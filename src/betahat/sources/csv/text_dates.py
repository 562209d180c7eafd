"""Dates that a frame or a typed file holds as text, read as they would be from a text file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import DataError
from betahat.base.levels import FEW_LEVELS, Label
from betahat.sources.batch import Batch, Convention, Field, Use
from betahat.sources.table import LocalRows, Table

# A year of four digits, or three short numbers. Text without either skips the full test.
_HINT = re.compile(r"(?<!\d)(?:18|19|20)\d\d(?!\d)|\d\d?[-/.]\w{1,3}[-/.]\d\d")
_SAMPLE_LABELS = 20
_PLAIN_TEXT = Field("text")


def with_text_dates(table: Table, uses: Mapping[str, Use], required: Sequence[str] = ()) -> Table:
    """Convert to dates the text columns in `uses` that hold many dates, and those `required`."""
    store = table.store
    texts = (name for name in uses if table.fields[name].kind == "text")
    names = [name for name in texts if table.fields[name] == _PLAIN_TEXT]
    if not names or not isinstance(store, LocalRows) or not store.loaders:
        return table
    top = store.loaders[0]()
    days: dict[str, dict[Label, float]] = {}
    fields = dict(table.fields)
    for name in names:
        if name in required or _may_be_dates(top.labels(name).labels):
            labels = _labels_in(store, name)
            many = name in required or len(labels) > FEW_LEVELS
            if many and (read := _read(name, labels, uses[name].convention)):
                days[name] = dict(zip(labels, read[0].tolist(), strict=True))
                fields[name] = Field("date", convention=read[1])
    if not days:
        return table

    def convert(batch: Batch) -> Batch:
        columns = dict(batch.columns)
        for name, known in days.items():
            text = batch.labels(name)
            columns[name] = np.array([*map(known.__getitem__, text.labels), np.nan])[text.codes]
        return Batch(columns, batch.rows)

    store = store.map(convert)
    if store.in_memory:
        store = LocalRows.of(store.batches(), store.n_rows)
    return replace(table, fields=fields, store=store)


def spells_otherwise(table: Table, name: str, dates: Sequence[str]) -> bool:
    """Whether a text column holds one of some dates in another spelling."""
    if table.fields[name] != _PLAIN_TEXT or not isinstance(table.store, LocalRows):
        return False
    labels = _labels_in(table.store, name)
    wanted = zip(dates, date_readings(dates)["dmy"], strict=True)
    readings = np.array(list(date_readings(labels).values()))
    return any(labels[k] != text for text, day in wanted for k in np.nonzero(readings == day)[1])


def _labels_in(store: LocalRows, name: str) -> list[Label]:
    return list(dict.fromkeys(x for batch in store.batches() for x in batch.labels(name).labels))


def are_dates(labels: Sequence[Label]) -> bool:
    """Whether labels are all dates, written as text."""
    return _may_be_dates(labels) and any(
        not np.isnan(days).any() for days in date_readings(labels).values()
    )


def days_of(name: str, labels: Sequence[Label]) -> Floats | None:
    """Give each label's days since 1970; None unless all are dates, written as text."""
    read = _read(name, labels, None) if _may_be_dates(labels) else None
    return None if read is None or np.isnan(read[0]).any() else read[0]


def _may_be_dates(labels: Sequence[Label]) -> bool:
    first = labels[:_SAMPLE_LABELS]
    return 2 * sum(isinstance(x, str) and bool(_HINT.search(x)) for x in first) > len(first)


def date_readings(labels: Sequence[Label]) -> dict[str, Floats]:
    """Give each label's days since 1970, or NaN, under each order of day and month."""
    from betahat.sources.csv.spellings import read_dates, trimmed
    from betahat.sources.frames.arrow_columns import text_array

    dates = read_dates(trimmed(text_array(map(str, labels))))
    return {"dmy": dates.day_first, "mdy": dates.month_first}


def _read(
    name: str, labels: Sequence[Label], fitted: Convention | None
) -> tuple[Floats, Convention | None] | None:
    """Give each label's days since 1970, and any day-month order they prove. None if not dates."""
    from betahat.sources.csv.missing import is_no_number
    from betahat.sources.csv.spellings import is_season

    texts = [str(label).strip() for label in labels]
    codes = (fitted.missing if fitted else None) or ()
    filled = np.array([not (is_no_number(text) or text in codes) for text in texts], bool)
    readings = date_readings(labels)
    failures = {order: filled & np.isnan(days) for order, days in readings.items()}
    known_order = fitted.dates if fitted and fitted.dates in readings else None
    order = min(readings, key=lambda order: (failures[order].sum(), order != known_order))
    are_seasons = any(texts) and all(map(is_season, filter(None, texts)))
    if 2 * failures[order].sum() > filled.sum() or are_seasons:
        return None
    remedy = f"Convert the column to dates, or write C({name}) for a level for each."
    if failures[order].any():
        stray = texts[failures[order].argmax()]
        raise DataError(f"Column {name!r} holds dates as text, but also {stray!r}. {remedy}")
    if sum(failed.any() for failed in failures.values()):
        return readings[order], Convention(dates=order)
    for index in np.flatnonzero(np.abs(readings["dmy"] - readings["mdy"]) > 0):
        # Nobody writes the month first with dots.
        if not known_order and "." not in texts[index][:3]:
            raise DataError(
                f"Column {name!r} holds dates as text, such as {texts[index]!r}, which may have "
                f"the day or the month first. {remedy}"
            )
    return readings[order], None
