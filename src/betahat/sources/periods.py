"""pandas periods in Arrow data, where each is a count of months, weeks or the like since 1970."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from betahat.base.errors import DataError

_EXTENSION = "pandas.period"
_DATES = pa.timestamp("us")


def frequency(field: pa.Field) -> str | None:
    """Return the frequency, such as "M", of a column of periods, or None for any other column."""
    # Until pandas has registered its type, Arrow gives plain integers and describes them beside.
    metadata = field.metadata or {}
    if getattr(field.type, "extension_name", None) == _EXTENSION:
        described = field.type.__arrow_ext_serialize__()
    elif metadata.get(b"ARROW:extension:name") == _EXTENSION.encode():
        described = metadata.get(b"ARROW:extension:metadata", b"")
    else:
        return None
    try:
        return str(json.loads(described)["freq"])
    except (ValueError, KeyError, TypeError):
        return "unknown"


def dated_type(field: pa.Field) -> pa.DataType:
    """Return the type that `as_dates` gives a column."""
    return _DATES if frequency(field) else field.type


def as_dates(column: Any, field: pa.Field) -> Any:
    """Turn periods into the moments at which they start. Any other column stays as it is."""
    if not frequency(field):
        return column
    return pa.array(_periods(column, field).to_timestamp()).cast(_DATES, safe=False)


def as_text(column: Any, field: pa.Field) -> Any:
    """Spell periods as pandas does, such as 2024Q1. Any other column stays as it is."""
    if not frequency(field):
        return column
    periods = _periods(column, field)
    return pa.array(np.asarray(periods.astype(str)), pa.string(), mask=periods.isna())


def _periods(column: Any, field: pa.Field) -> Any:
    ordinals = column.cast(pa.int64()).fill_null(np.iinfo(np.int64).min)  # which is NaT
    try:
        import pandas as pd

        return pd.PeriodIndex.from_ordinals(ordinals.to_numpy(), freq=frequency(field))
    except (ImportError, ValueError) as error:
        raise DataError(
            f"Column {field.name!r} holds pandas periods, which could not be read ({error}). "
            "Install a recent pandas, or save the column as dates, with .dt.to_timestamp()."
        ) from None
