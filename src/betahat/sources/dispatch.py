"""Which source reads which kind of data."""

import os
from typing import Any

from betahat.base.errors import DataError
from betahat.sources.distributed.partitioned import Partitioned
from betahat.sources.distributed.subset import PartitionedSubset
from betahat.sources.examples import PREFIX, example_table
from betahat.sources.file_readers import file_source, require_no_options
from betahat.sources.files.options import Options
from betahat.sources.frames.columns import is_a
from betahat.sources.frames.in_memory import frame_source
from betahat.sources.subset import Subset
from betahat.sources.table import Rule, Source


def as_source(data: object) -> Source:
    """Wrap whatever a user may pass as `data`. Keep the result, as streams are read only once."""
    if isinstance(data, Source):
        return data
    if frame := frame_source(example_table(str(data)) if _is_example(data) else data):
        return frame
    if places := _places(data):
        return file_source(places, Options())
    if is_a(data, "polars", "LazyFrame"):
        from betahat.sources.files.streams import lazy_source

        return lazy_source(data)
    if is_a(data, "dask.dataframe", "DataFrame"):
        from betahat.sources.distributed.dask_frames import DaskFrame

        return DaskFrame(data)
    if is_a(data, "pyspark.pandas", "DataFrame"):
        from betahat.sources.distributed.spark_frames import pandas_on_spark

        return pandas_on_spark(data)
    if is_a(data, "pyspark.sql", "DataFrame"):
        from betahat.sources.distributed.spark_frames import SparkFrame

        return SparkFrame(data)
    if isinstance(data, list | tuple) and not data:
        raise DataError("The data is an empty list. Give at least one record or path.")
    if is_a(data, "pandas", "Series"):
        raise DataError(
            "A pandas Series is not a table. For one row of a frame, pass frame.iloc[[0]]; for one "
            "column, pass series.to_frame()."
        )
    if hasattr(type(data), "__arrow_c_stream__"):
        from betahat.sources.files.streams import stream_source

        return stream_source(data)
    raise DataError(
        f"Data of type {type(data).__name__} cannot be used. Give a data frame, a dict of "
        "columns such as {'x': x, 'y': y}, a list of dicts, or the path of a file."
    )


def read_as(data: object, options: Options) -> Source:
    """Wrap data with options, which only files may have."""
    if places := _places(data):
        return file_source(places, options)
    require_no_options(options, "data that has its own types")
    return as_source(data)


def subset(source: Source, rule: Rule) -> Source:
    """Return a source of the rows that a rule keeps. None is read until they are needed."""
    if isinstance(source, Partitioned):
        return PartitionedSubset(source, rule)
    return Subset(source, rule)


def _is_example(data: object) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


def _places(data: object) -> list[Any]:
    """List the paths and open files that `data` consists of, if it does."""
    places = list(data) if isinstance(data, list | tuple) else [data]
    are_files = all(isinstance(p, str | os.PathLike) or hasattr(type(p), "read") for p in places)
    return places if are_files and not _is_example(data) and not isinstance(data, Source) else []
