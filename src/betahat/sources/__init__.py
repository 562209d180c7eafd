"""Frames, files, Dask and Spark as batches of rows that can be read many times."""

from betahat.base.progress import track
from betahat.sources.batch import (
    Batch,
    Column,
    Field,
    Kind,
    Labels,
    concatenate,
    is_missing,
    row_name,
)
from betahat.sources.dispatch import as_source
from betahat.sources.examples import EXAMPLES, example
from betahat.sources.extend import with_columns
from betahat.sources.frames.columns import column_of
from betahat.sources.table import Cluster, Parts, Source, Table, table_of

__all__ = [
    "EXAMPLES",
    "Batch",
    "Cluster",
    "Column",
    "Field",
    "Kind",
    "Labels",
    "Parts",
    "Source",
    "Table",
    "as_source",
    "column_of",
    "concatenate",
    "example",
    "is_missing",
    "row_name",
    "table_of",
    "track",
    "with_columns",
]
