"""Long columns, written in few calls however they lie in memory.

Each call hands the interpreter lock to another worker. Getting it back can take longer than the
call's own work on a column of a block.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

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


@contextmanager
def unbuffered() -> Iterator[None]:
    """Keep NumPy from copying short rows to its buffer, which costs more than their arithmetic."""
    with np.errstate():  # restores the buffer size on leaving
        np.setbufsize(tuning.NUMPY_BUFFER)
        yield


def write_shifted(columns: Array, shifts: Floats, out: Floats) -> None:
    """Write (k, rows) columns, each less its shift."""
    (size, n_rows), shifts = columns.shape, shifts[:, None]
    step = tuning.TRANSPOSED_VALUES // (size or 1) + 1
    if size > 1 and n_rows > step and abs(columns.strides[0]) < abs(columns.strides[1]):
        # A row-major matrix is turned in tiles, which stay in cache.
        n_tiled = n_rows - n_rows % step
        source, target = (
            a[:, :n_tiled].reshape(size, -1, step).swapaxes(0, 1) for a in (columns, out)
        )
        with unbuffered():
            np.subtract(source, shifts, target, order="C")
        columns, out = columns[:, n_tiled:], out[:, n_tiled:]
    np.subtract(columns, shifts, out)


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
