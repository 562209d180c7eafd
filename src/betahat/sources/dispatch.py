"""Which source reads which kind of data."""

import os
from collections.abc import Iterable
from typing import Any

from betahat.errors import DataError
from betahat.keywords import checks_keywords
from betahat.sources.columns import is_a
from betahat.sources.examples import PREFIX, example_table
from betahat.sources.files import file_source, require_no_options
from betahat.sources.frames import frame_source
from betahat.sources.options import Options
from betahat.sources.table import Source

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}


def as_source(data: object) -> Source:
    """Wrap whatever a user may pass as `data`. Keep the result, as streams are read only once."""
    if isinstance(data, Source):
        return data
    if frame := frame_source(example_table(str(data)) if _is_example(data) else data):
        return frame
    if places := _places(data):
        return file_source(places, Options())
    if is_a(data, "polars", "LazyFrame"):
        from betahat.sources.streams import lazy_source

        return lazy_source(data)
    if is_a(data, "dask.dataframe", "DataFrame"):
        from betahat.sources.clusters.dask_frames import DaskFrame

        return DaskFrame(data)
    if is_a(data, "pyspark.sql", "DataFrame"):
        from betahat.sources.clusters.spark_frames import SparkFrame

        return SparkFrame(data)
    if is_a(data, "pandas", "Series"):
        raise DataError(
            "A pandas Series is not a table. For one row of a frame, pass frame.iloc[[0]]; for one "
            "column, pass series.to_frame()."
        )
    if hasattr(type(data), "__arrow_c_stream__"):
        from betahat.sources.streams import stream_source

        return stream_source(data)
    raise DataError(
        f"Data of type {type(data).__name__} cannot be used. Give a data frame, a dict of "
        "columns such as {'x': x, 'y': y}, or the path of a file."
    )


@checks_keywords
def source(
    path: object,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    dates: str | None = None,
    header: int | None = None,
    skip: int | None = None,
    footer: int | None = None,
    text: str | Iterable[str] | None = None,
    missing: str | Iterable[str] | None = None,
) -> Source:
    """Say how to read a file, where it cannot be worked out. Pass the result as `data`.

    Parameters
    ----------
    path
        A path, folder, glob or open file, a list of them, or "-" for standard input. Any other
        data is taken without options, which lets a one-shot Arrow stream be used many times.
    separator
        The character between cells, or "tab", or "space" for runs of spaces and tabs.
    decimal
        "." or ",".
    encoding
        Needed for any but UTF-8, UTF-16 and Windows-1252.
    sheet
        A sheet's name, or its number from 1.
    dates
        "dmy" or "mdy", for dates such as 01/02/2024.
    header
        The number, from 1, of the line that names the columns. With 0 there is none, and they are
        called column1, column2 and so on.
    skip
        How many lines below the header are not rows, such as one of units.
    footer
        How many lines at the end are not rows.
    text
        Columns to read as categories, whatever they hold.
    missing
        The spellings of a missing value, in place of "NA" and the like. An empty cell always is.
        A number matches by value, so -999 is also "-999.0".

    Examples
    --------
    >>> import io
    >>> import betahat as bh
    >>> bh.source(io.StringIO("x;y\\n1.250;2\\n"), decimal=",").names
    ['x', 'y']
    """
    options = Options(
        separator=_SEPARATOR_NAMES.get(str(separator), separator),
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        dates=dates,
        header=header,
        skip=skip,
        footer=footer,
        text=_strings(text) or (),
        missing=_strings(missing),
    )
    if places := _places(path):
        return file_source(places, options)
    require_no_options(options, "data that has its own types")
    return as_source(path)


def _is_example(data: object) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


def _places(data: object) -> list[Any]:
    """List the paths and open files that `data` consists of, if it does."""
    places = list(data) if isinstance(data, list | tuple) else [data]
    are_files = all(isinstance(p, str | os.PathLike) or hasattr(type(p), "read") for p in places)
    return places if are_files and not _is_example(data) and not isinstance(data, Source) else []


def _strings(given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(str, given)) if several else (str(given),)  # type: ignore[call-overload]
