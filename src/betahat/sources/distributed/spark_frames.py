"""Spark frames, through the DataFrame API alone, which is all that Spark Connect has.

Partitions are kept as pickled pieces, which Spark hands to Python as plain bytes. Its own rows
would be turned into Arrow value by value on every pass.
"""

import io
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from copy import copy
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import functions, types

from betahat.base import tuning
from betahat.base.errors import DataError, listing
from betahat.sources.batch import Kind
from betahat.sources.distributed import pieces
from betahat.sources.distributed.partitioned import (
    CachedRows,
    Combine,
    Compute,
    Hashes,
    Partitioned,
    Summarize,
    require_same_rows,
)
from betahat.sources.distributed.spark_cells import SCHEMA, from_cells, to_cells
from betahat.sources.frames.numpy_columns import unsupported

# A frame in fixed order gets two more columns: each row's id, and a hash of that id with its
# values. The bits of the id above `_ROW_ID_BITS` hold the partition.
_ROW_ID, _HASH, _ROW_ID_BITS = "_row_id", "_hash", 33
_ADDED_TYPES = {
    float: types.DoubleType(),
    int: types.LongType(),
    bool: types.BooleanType(),
    str: types.StringType(),
}
# The types that a model can use, by Spark's names. A timestamp's zone makes no difference.
_ARROW_TYPES = {
    "boolean": pa.bool_(),
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "decimal": pa.decimal128(38, 18),
    "string": pa.string(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamp_ntz": pa.timestamp("us"),
    "daytimeinterval": pa.duration("us"),
    "void": pa.null(),
}
# The error that ends a Python traceback, with any further lines of its message.
_PYTHON_ERROR = re.compile(r'^  File ".*\n(?: .*\n)*(\S.*(?:\n\S.*)*)', re.MULTILINE)
# Each cause in a Java stack trace, or the one in a task's failure.
_JAVA_ERROR = re.compile(r"(?:^Caused by|^(?=:)|^Job aborted.*?executor \w+\)): (.+)", re.MULTILINE)


class SparkFrame(Partitioned):
    """A `pyspark.sql.DataFrame`, classic or Connect.

    `categories` has the pandas types of the columns that hold codes, as in pandas-on-Spark.
    """

    engine, origin = "Spark", "a Spark frame"

    def __init__(self, frame: Any, categories: Mapping[str, Any] | None = None) -> None:
        with self.reporting_failures():
            self.schema, streaming = frame.schema, frame.isStreaming
        self.names = list(self.schema.names)
        self.untyped = [field.name for field in self.schema if field.dataType == types.NullType()]
        if streaming:
            raise DataError("A streaming frame has no end. Work on its batches, in foreachBatch.")
        # Spark reads dots and backticks in a name as syntax, so columns are renamed by index.
        self.frame = frame.toDF(*map(_safe_name, range(len(self.names))))
        self._categories = {
            _safe_name(self.names.index(n)): t for n, t in (categories or {}).items()
        }

    def shuffles(self) -> bool:
        with redirect_stdout(io.StringIO()) as plan:
            self.frame.explain()
        return "Exchange" in plan.getvalue()

    def persisted(self) -> "SparkFrame":
        kept = copy(self)
        kept.frame = self.frame.localCheckpoint()
        return kept

    def partition_hashes(self) -> Hashes:
        partition = functions.shiftright(_ROW_ID, _ROW_ID_BITS)
        return dict(self._with_row_ids().groupBy(partition).agg(functions.bit_xor(_HASH)).collect())

    def checked_against(self, hashes: Hashes) -> "SparkFrame":
        fixed = copy(self)
        fixed.hashes = hashes
        return fixed

    def _with_row_ids(self) -> Any:
        usable = [
            field.name for field in self.frame.schema if field.dataType.typeName() in _ARROW_TYPES
        ]
        with_ids = self.frame.withColumn(_ROW_ID, functions.monotonically_increasing_id())
        return with_ids.withColumn(_HASH, functions.xxhash64(_ROW_ID, *usable))

    def _job_input(self) -> tuple[Any, list[str]]:
        """Return the frame that jobs read, and the columns of ids and hashes added to it."""
        return (self.frame, []) if self.hashes is None else (self._with_row_ids(), [_ROW_ID, _HASH])

    def template(self, columns: Mapping[str, str]) -> Any:
        empty, categories = {}, {}
        for name, own in columns.items():
            dtype = self.schema[own].dataType
            if dtype.typeName() not in _ARROW_TYPES:
                raise unsupported(name, dtype.simpleString())
            empty[own] = pa.nulls(0, _ARROW_TYPES[dtype.typeName()])
            if (safe := _safe_name(self.names.index(own))) in self._categories:
                categories[own] = self._categories[safe]
        return _decoded(pa.table(empty), categories)

    @contextmanager
    def cache(self, columns: Mapping[str, str]) -> Iterator[CachedRows]:
        safe = self._safe_columns(columns)
        frame, id_columns = self._job_input()
        bundles = self._bundles(columns.values()) + [[name] for name in id_columns]
        packed = (
            names[0] if len(names) == 1 else f"array({', '.join(names)})" for names in bundles
        )
        # One column is needed even to count rows.
        chosen = frame.selectExpr(*list(packed) or ["0"])
        convert = partial(_convert, safe, bundles, self._categories, self.hashes)
        # Equal plans share one cached copy, which the first fit to end would release.
        converted = chosen.mapInArrow(partial(convert, uuid.uuid4().hex), SCHEMA)
        with _persisted(converted, StorageLevel.MEMORY_AND_DISK_DESER):
            contents = dict(_in_order(converted.where("key >= 0").toArrow()))
            rows = converted.where("key < 0").select("key", "cell")
            n_summaries = max(contents, default=-1) + 1
            yield CachedRows(pieces.gather(contents.values()), partial(_reduce, rows, n_summaries))

    def extend(
        self,
        columns: Mapping[str, str],
        expect: Mapping[str, Kind],
        compute: Compute,
        added: Mapping[str, type],
    ) -> Any:
        self._require_free(added)
        safe = self._safe_columns(columns)
        new = [types.StructField(name, _ADDED_TYPES[t]) for name, t in added.items()]
        (frame, id_columns), hashes, categories = self._job_input(), self.hashes, self._categories

        def scored(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.Table, list[pa.Array]]]:
            for start, rows in _numbered_tables(batches, hashes):
                values = compute(pieces.open_local(_decoded(rows, categories), safe, expect, start))
                arrow_types = {f.name: _ARROW_TYPES[f.dataType.typeName()] for f in new}
                yield rows, [pa.array(values[n], arrow_types[n], from_pandas=True) for n in added]

        def whole_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for rows, arrays in scored(batches):
                own = rows.drop_columns(id_columns)
                yield from pa.table(
                    [*own.columns, *arrays], [*own.schema.names, *added]
                ).to_batches()

        def new_columns(inputs: Iterator[pa.Array]) -> Iterator[pa.Array]:
            for _, arrays in scored(map(pa.RecordBatch.from_struct_array, inputs)):
                yield pa.StructArray.from_arrays(arrays, list(added))

        unsent = [field.name for field in self.schema if not _arrow_supports(field.dataType)]
        if not unsent:
            frame = frame.mapInArrow(whole_rows, types.StructType([*self.frame.schema, *new]))
        elif arrow_udf := getattr(functions, "arrow_udf", None):
            # This sends Python only the columns in use.
            sent: list[Any] = [*dict.fromkeys(safe.values()), *id_columns]
            used = functions.struct(*sent or [functions.lit(0)])
            score = arrow_udf(new_columns, types.StructType(new))
            # Spark would otherwise apply a later filter first, and leave gaps among the row ids.
            results = (score.asNondeterministic() if id_columns else score)(used).alias("new")
            frame = frame.select("*", results).select(*self.frame.columns, "new.*")
        else:
            raise DataError(
                f"Scoring beside the type of {listing(unsent)} needs Spark 4.1. Drop it."
            )
        labelled = {name: _labels_at(name, dtype) for name, dtype in categories.items()}
        return (frame.withColumns(labelled) if labelled else frame).toDF(*self.names, *added)

    def only_flagged(self, frame: Any, flag: str) -> Any:
        return frame.where(functions.col(flag)).drop(flag)

    def fetch(self, frame: Any, n_rows: int | None) -> Any:
        return (frame if n_rows is None else frame.limit(n_rows)).toArrow()

    def reason(self, error: Exception) -> str:
        found = _PYTHON_ERROR.findall(str(error)) or _JAVA_ERROR.findall(str(error))
        return " ".join(found[-1].split())[:500] if found else super().reason(error)

    def _require_free(self, added: Iterable[str]) -> None:
        new = {name.lower() for name in added}
        taken = [name for name in self.names if name.lower() in new]
        if taken and self.frame.sparkSession.conf.get("spark.sql.caseSensitive") != "true":
            raise DataError(
                f"The data already has {listing(taken)}, which Spark cannot tell from what augment "
                "would add, since it ignores case. Drop or rename them, or pass prefix='model_'."
            )

    def _bundles(self, columns: Iterable[str]) -> list[list[str]]:
        """Group numbers of one type, which Spark sends in half the time as one array."""
        bundles: dict[object, list[str]] = {}
        for index in sorted(set(map(self.names.index, columns))):
            dtype = self.schema[index].dataType
            key = dtype if isinstance(dtype, types.NumericType) else index
            bundles.setdefault(key, []).append(_safe_name(index))
        return list(bundles.values())

    def _safe_columns(self, columns: Mapping[str, str]) -> dict[str, str]:
        return {name: _safe_name(self.names.index(own)) for name, own in columns.items()}


def pandas_on_spark(frame: Any) -> SparkFrame:
    """Wrap the Spark frame behind a pandas-on-Spark frame, which has only codes for categories."""
    behind = frame.spark.frame()
    dtypes = zip(behind.columns, frame.dtypes, strict=True)
    return SparkFrame(behind, {name: dtype for name, dtype in dtypes if dtype.name == "category"})


def _decoded(rows: pa.Table, categories: Mapping[str, Any]) -> Any:
    """Turn the codes of categories into pandas' own columns."""
    if not categories.keys() & rows.column_names:
        return rows
    import pandas as pd

    def column(name: str) -> Any:
        if name not in categories:
            return rows[name]
        codes = rows[name].fill_null(-1).to_numpy()
        return pd.Series(pd.Categorical.from_codes(codes, dtype=categories[name]))

    return {name: column(name) for name in rows.column_names}


def _labels_at(codes: str, dtype: Any) -> Any:
    """Look up a column of codes in Spark. A code of -1 gives null."""
    labels = (
        dtype.categories if dtype.categories.dtype.kind in "biuf" else dtype.categories.map(str)
    )
    return functions.get(functions.lit(labels.tolist()), functions.col(codes).cast("int"))


def _arrow_supports(dtype: types.DataType) -> bool:
    """Whether Spark can send a type to Python. It cannot send intervals of months, for one."""
    if isinstance(dtype, types.StructType):
        distinct = len(set(dtype.names)) == len(dtype)
        return distinct and all(_arrow_supports(field.dataType) for field in dtype)
    if isinstance(dtype, types.ArrayType):
        return _arrow_supports(dtype.elementType)
    if isinstance(dtype, types.MapType):
        return _arrow_supports(dtype.keyType) and _arrow_supports(dtype.valueType)
    if isinstance(dtype, types.UserDefinedType):
        return _arrow_supports(dtype.sqlType())
    return dtype.typeName() in {*_ARROW_TYPES, "binary", "variant", "time"}


def _safe_name(index: int) -> str:
    return f"_{index}"


def _partition() -> int:
    context = TaskContext.get()
    assert context is not None
    return context.partitionId()


def _numbered_tables(
    batches: Iterable[pa.RecordBatch], hashes: Hashes | None
) -> Iterator[tuple[int, pa.Table]]:
    """Join a partition's batches into larger tables, each with the number of its first row."""
    partition, n_before, digest = _partition(), 0, 0
    for run in _joined(batches):
        if hashes is not None:
            # Under a later union or coalesce, the task's own number is not the partition's.
            partition = run[_ROW_ID][0].as_py() >> _ROW_ID_BITS
            digest ^= int(np.bitwise_xor.reduce(run[_HASH].to_numpy()))
        yield pieces.first_row(partition) + n_before, run
        n_before += run.num_rows
    if hashes is not None and n_before:
        require_same_rows(digest, hashes.get(partition, 0))


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    size, pending = 0, []
    for batch in filter(len, batches):
        pending.append(batch)
        size += batch.nbytes
        if size >= tuning.SPARK_PIECE_BYTES:
            yield pa.Table.from_batches(pending).combine_chunks()
            size, pending = 0, []
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()


@contextmanager
def _persisted(frame: Any, level: StorageLevel) -> Iterator[None]:
    with ExitStack() as stack:
        # Serverless Spark refuses to keep rows. Each job then computes them again.
        with suppress(PySparkException):
            stack.callback(frame.persist(level).unpersist)
        yield


def _convert(
    columns: Mapping[str, str],
    bundles: Sequence[Sequence[str]],
    categories: Mapping[str, Any],
    hashes: Hashes | None,
    token: str,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Yield a partition's pieces under negative keys, then their `Contents` under its number."""
    contents = []
    try:
        for start, rows in _numbered_tables(map(partial(_unbundled, bundles), batches), hashes):
            piece = pieces.convert(_decoded(rows, categories), columns, start)
            contents.append(piece.contents)
            yield from to_cells(-len(contents), piece)
    except DataError as error:
        contents.append(error.with_traceback(None))
    if contents:
        yield from to_cells(_partition(), pieces.gather(contents))


def _unbundled(bundles: Sequence[Sequence[str]], batch: pa.RecordBatch) -> pa.RecordBatch:
    columns: dict[str, pa.Array] = {}
    for names, column in zip(bundles, batch.columns, strict=False):
        values = column if len(names) == 1 else column.flatten()
        starts = pa.array(np.arange(0, len(values), len(names)))
        columns |= {name: values[index:].take(starts) for index, name in enumerate(names)}
    return pa.record_batch(columns) if columns else batch


def _reduce(rows: Any, n_summaries: int, summarize: Summarize, combine: Combine) -> Any:
    """Summarise each partition and merge up a tree. Rows, unlike accumulators, survive retries."""
    results = rows.mapInArrow(partial(_by_group, summarize, lambda _: _partition()), SCHEMA)
    while n_summaries > tuning.MERGE_FAN_IN:
        results, n_summaries = _merged(results, n_summaries, combine)
    if n_summaries > 1:
        # The summaries' size is known only once they are made, so they are persisted in case they
        # need merging on an executor. They go to disk, since in memory they would evict the rows.
        with _persisted(results, StorageLevel.DISK_ONLY):
            most = tuning.SPARK_COLLECTED_BYTES // (tuning.SPARK_CELL_BYTES * n_summaries)
            cells = results.where(f"part <= {most}").toArrow()
            if most in cells["part"].to_numpy():
                cells = _merged(results, n_summaries, combine)[0].toArrow()
    else:
        cells = results.toArrow()
    return combine(value for _, value in _in_order(cells))


def _merged(results: Any, n_summaries: int, combine: Combine) -> tuple[Any, int]:
    """Merge each run of `tuning.MERGE_FAN_IN` summaries into one, and say how many are left."""
    fan_in = tuning.MERGE_FAN_IN  # read here, so that the executors use the same
    n_left = -(-n_summaries // fan_in)
    grouped = results.repartition(n_left, (results.key / fan_in).cast("long"))
    merge = partial(_by_group, combine, lambda key: key // fan_in)
    return grouped.sortWithinPartitions("key", "part").mapInArrow(merge, SCHEMA), n_left


def _by_group(
    function: Combine, group_of: Callable[[int], int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Apply a function to each run of values whose keys map to one group."""
    for group, run in groupby(from_cells(batches), lambda pair: group_of(pair[0])):
        yield from to_cells(group, function(value for _, value in run))


def _in_order(cells: pa.Table) -> Iterator[tuple[int, Any]]:
    return from_cells(cells.sort_by("key").to_batches())  # stable, so parts stay in order
