"""Python values as rows of a Spark frame: pickled, and cut into short cells.

Spark sends Python up to 10,000 rows at a time, through buffers that it enlarges by copying. With
one long cell for each value, mapping and filling those buffers took most of a job's time.
"""

import pickle
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from betahat.base import tuning

SCHEMA = "key long, part long, cell binary"


def to_cells(key: int, value: object) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a value, whose parts are numbered from 0."""
    pickled = memoryview(pickle.dumps(value, 5))
    step = tuning.SPARK_CELL_BYTES * tuning.SPARK_CELLS_A_BATCH
    for start in range(0, len(pickled), step):
        data = pickled[start : start + step]
        starts = np.arange(0, len(data), tuning.SPARK_CELL_BYTES)
        offsets = np.append(starts, len(data)).astype(np.int32)
        parts = np.arange(len(starts)) + start // tuning.SPARK_CELL_BYTES
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        cells = pa.Array.from_buffers(pa.binary(), len(parts), buffers)
        yield pa.record_batch({"key": np.full(len(parts), key), "part": parts, "cell": cells})


def from_cells(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    """Yield each key and its value, given rows in the order of their keys and parts."""
    for key, runs in groupby(_runs(batches), itemgetter(0)):
        yield key, pickle.loads(b"".join(data for _, data in runs))


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.Buffer]]:
    """Yield the bytes that each batch has of each key. Arrow stores cells end to end."""
    for batch in filter(len, batches):
        keys, cells = batch["key"].to_numpy(), batch["cell"].cast(pa.large_binary())
        _, ends, data = cells.buffers()
        offsets = np.frombuffer(ends, np.int64, len(cells) + 1, 8 * cells.offset)
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(keys)) + 1, len(keys)]):
            yield int(keys[start]), data[offsets[start] : offsets[stop]]
