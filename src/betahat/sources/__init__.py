"""Frames, files, Dask and Spark as batches of rows that can be read many times."""

from betahat.sources.batch import (
    Batch,
    Column,
    Field,
    Kind,
    Labels,
    concatenate,
    is_missing,
)
from betahat.sources.dispatch import as_source
from betahat.sources.extend import with_columns
from betahat.sources.frames.columns import column_of
from betahat.sources.table import LocalRows, RemoteRows, Source, Table, table_of

__all__ = [
    "Batch",
    "Column",
    "Field",
    "Kind",
    "Labels",
    "LocalRows",
    "RemoteRows",
    "Source",
    "Table",
    "as_source",
    "column_of",
    "concatenate",
    "is_missing",
    "table_of",
    "with_columns",
]
