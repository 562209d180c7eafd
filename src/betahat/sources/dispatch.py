"""Choose the source that reads a kind of data, or a format of file."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from betahat.base.errors import DataError, counted
from betahat.sources.distributed.partitioned import Partitioned, PartitionedSubset
from betahat.sources.examples import PREFIX, example_table
from betahat.sources.files.options import Options
from betahat.sources.files.paths import File, find_files
from betahat.sources.frames.columns import is_a
from betahat.sources.frames.in_memory import frame_source
from betahat.sources.subset import Subset
from betahat.sources.table import RowFilter, Source

# Formats are recognised by their first bytes, since names mislead and standard input has none.
_SIGNATURES = {
    b"PAR1\x15": "Parquet",
    b"ARROW1": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"PK\x03\x04": "a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"<stata_dta>": "Stata",
    # Before Stata 13: the version, the byte order, then 1.
    **{bytes([version, order, 1]): "Stata" for version in range(104, 116) for order in (1, 2)},
    b"$FL2": "SPSS",
    b"$FL3": "SPSS",
    bytes(12) + b"\xc2\xea\x81\x60": "SAS",
    b"HEADER RECORD*******LIB": "SAS transport",
}
_PORTABLE = b"ASCII SPSS PORT FILE"  # the second of five titles, each in another encoding
_JSON = re.compile(rb'\s*(?:\{\s*["}]|\[\s*(?:[{[]|\]\s*$))')
_STAT_FORMATS = ("Stata", "SPSS", "SPSS portable", "SAS", "SAS transport")


def as_source(data: object) -> Source:
    """Wrap whatever a user may pass as `data`. Keep the result, as streams are read only once."""
    if isinstance(data, Source):
        return data
    if frame := frame_source(example_table(str(data)) if _is_example(data) else data):
        if _is_example(data):
            frame.origin = str(data)
        return frame
    if paths := _paths(data):
        return file_source(paths, Options())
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
    if paths := _paths(data):
        return file_source(paths, options)
    require_no_options(options, "data that has its own types")
    return as_source(data)


def subset(source: Source, rule: RowFilter) -> Source:
    """Return a source of the rows that a rule keeps. None is read until they are needed."""
    if isinstance(source, Partitioned):
        return PartitionedSubset(source, rule)
    return Subset(source, rule)


def _is_example(data: object) -> bool:
    return isinstance(data, str) and data.startswith(PREFIX)


def _paths(data: object) -> list[Any]:
    """List the paths and open files that `data` consists of, if it does."""
    paths = list(data) if isinstance(data, list | tuple) else [data]
    are_files = all(isinstance(p, str | os.PathLike) or hasattr(type(p), "read") for p in paths)
    return paths if are_files and not _is_example(data) and not isinstance(data, Source) else []


def file_source(paths: Sequence[Any], options: Options) -> Source:
    """Open the files at some paths as one table."""
    files = find_files(paths)
    formats = {_detect_format(file): file.name for file in reversed(files)}  # with the first file
    # Spark writes an empty file for an empty partition.
    if (empty := formats.pop("empty", None)) and "JSON" not in formats:
        formats.setdefault("text", empty)
    if len(formats) > 1:
        mixture = " but ".join(f"{name} is {file_format}" for file_format, name in formats.items())
        raise DataError(f"{mixture}. Choose files of one format, with a glob such as '*.parquet'.")
    (file_format,) = formats
    source = _reader(files, file_format, options)
    others = f" and {counted(len(files) - 1, 'other file')}" if len(files) > 1 else ""
    source.origin = f"{files[0].name}{others} ({file_format})"
    return source


def _reader(files: Sequence[File], file_format: str, options: Options) -> Source:
    if file_format in ("Parquet", "Arrow"):
        from betahat.sources.files.parquet import ColumnarSource

        require_no_options(options, file_format)
        return ColumnarSource(files, file_format == "Parquet")
    if file_format == "JSON":
        from betahat.sources.files.json_records import json_source

        require_no_options(replace(options, encoding=None), file_format)
        return json_source(files, options.encoding)
    if file_format in _STAT_FORMATS:
        from betahat.sources.files.stata_spss_sas import StatFiles

        encoding = options.encoding if file_format == "SPSS portable" else None
        require_no_options(replace(options, text=(), missing=None, encoding=encoding), file_format)
        return StatFiles(files, file_format, options)

    from betahat.sources.csv.cells import text_file
    from betahat.sources.csv.reader import TextSource

    if file_format == "text":
        if options.sheet is not None:
            raise DataError(f"{files[0].name} is text, which has no sheets. Leave out sheet.")
        keys = dict.fromkeys(key for file in files for key in file.partition)
        notes = [f"Folder names such as {key}=... are not read as columns." for key in keys]
        return TextSource([text_file(file, options) for file in files], notes)

    from betahat.sources.csv.workbook import sheet_file

    sheets = [sheet_file(file, options) for file in files]
    return TextSource([sheet for sheet, _ in sheets], [n for _, notes in sheets for n in notes])


def require_no_options(options: Options, what: str) -> None:
    """Refuse options for data that has its own types."""
    if given := [name for name, value in vars(options).items() if value not in (None, ())]:
        raise DataError(f"{given[0]} is for text files and spreadsheets, not {what}. Leave it out.")


def _detect_format(file: File) -> str:
    with file.open() as stream:
        start = stream.read(64)
    if start[40:].startswith(_PORTABLE):
        return "SPSS portable"
    for magic, file_format in _SIGNATURES.items():
        if start.startswith(magic):
            return file_format
    with file.decompressed() as stream:
        # Without byte order marks and zeros, JSON's punctuation is the same in any Unicode.
        text = stream.read(1024).translate(None, b"\0\xef\xbb\xbf\xfe\xff")
    return "JSON" if _JSON.match(text) else "text" if text.strip() else "empty"
