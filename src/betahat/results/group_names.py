"""The names of groups, for tables and messages."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any

from betahat.base.arrays import Ints
from betahat.base.errors import listing
from betahat.design.groups import Grouping, Key

_EPOCH = datetime(1970, 1, 1)


def key_values(key: Key) -> list[Any]:
    """List the values of a column of groups as Python's own numbers, text or dates."""
    values: list[Any] = key.ids.values.tolist() if key.ids else list(key.labels)
    if not key.dated:
        return [str(value) if isinstance(value, str) else value for value in values]
    moments: list[date] = [_EPOCH + timedelta(days) for days in values]
    return (
        moments
        if any(days % 1 for days in values)
        else [_EPOCH.date() + timedelta(d) for d in values]
    )


def group_names(grouping: Grouping, groups: Sequence[int] | Ints) -> list[Any]:
    """Name some groups: by a value, or with several columns by a tuple."""
    columns = [
        [values[code] for code in codes[groups].tolist()]
        for values, codes in zip(map(key_values, grouping.keys), grouping.key_codes(), strict=True)
    ]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def group_listing(grouping: Grouping, groups: Sequence[int]) -> str:
    """Name some groups in a message."""

    def plain(name: Any) -> Any:
        if isinstance(name, tuple):
            return tuple(map(plain, name))
        return str(name) if isinstance(name, date) else name

    return listing(map(plain, group_names(grouping, groups)))
