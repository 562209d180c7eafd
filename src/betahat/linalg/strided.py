"""Long columns, written in few calls however they lie in memory.

Each call hands the interpreter lock to another worker. Getting it back can take longer than the
call's own work on a column of a block.
"""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from betahat.base import tuning
from betahat.base.arrays import Array, Floats


def empty_columns(n_columns: int, n_rows: int) -> Floats:
    """Allocate (columns, rows), from the start of a cache line if they are long."""
    if n_rows < tuning.ALIGNED_BLOCK_ROWS:
        return np.empty((n_columns, n_rows))
    size, line = n_columns * n_rows, tuning.CACHE_LINE_VALUES
    spare = np.empty(size + line)
    start = -(spare.ctypes.data // spare.itemsize) % line
    return spare[start : start + size].reshape(n_columns, n_rows)


def write_shifted(columns: Array, shifts: Floats, out: Floats) -> None:
    """Write (k, rows) columns, each less its shift."""
    if len(columns) > 1 and abs(columns.strides[0]) < abs(columns.strides[1]):
        step = tuning.TRANSPOSED_VALUES // len(columns) + 1
        for start in range(0, columns.shape[1], step):
            out[:, start : start + step] = columns[:, start : start + step]
        columns = out
    np.subtract(columns, shifts[:, None], out)


def write_each_shifted(vectors: Mapping[int, Array], shifts: Floats, out: Floats) -> None:
    """Write vectors, each less its shift, to the rows of `out` that are their keys."""
    if out.shape[1] < tuning.ALIGNED_BLOCK_ROWS:
        for row, vector in vectors.items():
            np.subtract(vector, shifts[row], out[row])
        return
    end = 0
    for row in vectors:
        if row >= end:
            stack = _stack_from(vectors, row)
            end = row + len(stack)
            write_shifted(stack, shifts[row:end], out[row:end])


def _stack_from(vectors: Mapping[int, Array], first: int) -> Array:
    """View one vector, and those after it that are evenly spaced in the same array, as a matrix.

    So lie the columns of most pandas frames.
    """
    lead, size, origin, gap = vectors[first], 1, 0, 0
    while (
        lead.base is not None
        and (other := vectors.get(first + size)) is not None
        and other.base is lead.base
        and (other.dtype, other.strides) == (lead.dtype, lead.strides)
    ):
        if size == 1:
            origin = lead.ctypes.data
            gap = other.ctypes.data - origin
        elif other.ctypes.data != origin + size * gap:
            break
        size += 1
    if size == 1:
        return lead[None]
    return as_strided(lead, (size, len(lead)), (gap, *lead.strides), writeable=False)
