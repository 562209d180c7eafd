"""Keeping rows for later passes: in memory while they are few, then in a temporary file."""

import os
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar, cast

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Array
from betahat.base.errors import DataError
from betahat.sources.batch import Batch, Column, Labels, join_columns
from betahat.sources.table import LocalRows

_LABEL_BYTES = 80  # about what Python needs to hold a short string
_MOST_BUFFERS = 1024  # in one call to the system

T = TypeVar("T")
Columns = Mapping[str, Column]


@contextmanager
def closing_on_error(close: Callable[[], object]) -> Iterator[None]:
    """Release a resource at once if the block fails, since a traceback would keep it alive."""
    try:
        yield
    except BaseException:
        close()
        raise


class TempFile:
    """A private temporary file. It has no name, so it cannot outlive the process."""

    def __init__(self) -> None:
        import tempfile

        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from None
        self._lock = threading.Lock()
        self.size = 0
        self.close = weakref.finalize(self, self._file.close)

    def append(self, *pieces: bytes | memoryview) -> tuple[int, int]:
        """Write bytes at the end, and return their offset and size."""
        try:
            size = _transfer(self._write, map(memoryview, pieces), self.size)
        except OSError as error:
            raise _no_room(error) from None
        self.size += size
        return self.size - size, size

    def read(self, offset: int, size: int) -> Array:
        """Read up to `size` bytes, from any thread or forked process."""
        return self._read_pieces(offset, [max(min(size, self.size - offset), 0)])[0]

    def dump(self, value: T) -> Callable[[], T]:
        """Pickle a value at the end, and return a function that loads it. No array is copied."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        pieces = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        offset, sizes = self.append(*pieces)[0], list(map(len, pieces))

        def load() -> T:
            pickled, *buffers = self._read_pieces(offset, sizes)
            return cast(T, pickle.loads(pickled.data, buffers=buffers))

        return load

    def _read_pieces(self, offset: int, sizes: Iterable[int]) -> list[Array]:
        pieces = [np.empty(size, np.uint8) for size in sizes]
        _transfer(self._read_into, (piece.data for piece in pieces), offset)
        return pieces

    def _write(self, buffers: list[memoryview], offset: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self._file.fileno(), buffers, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.write(buffers[0])

    def _read_into(self, buffers: list[memoryview], offset: int) -> int:
        # Forked processes share the file's position, so it is used only where none can fork.
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), buffers, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffers[0])


def _transfer(
    move: Callable[[list[memoryview], int], int], pieces: Iterable[memoryview], offset: int
) -> int:
    """Read or write pieces that lie end to end, and return their size.

    They go many at a time, since after each call a thread may wait for the interpreter lock.
    """
    rest, moved = deque(filter(len, pieces)), 0
    while rest:
        if not (count := move(list(islice(rest, _MOST_BUFFERS)), offset + moved)):
            raise DataError("A temporary file could not be read back. Check the disk.")
        moved += count
        while rest and count >= len(rest[0]):
            count -= len(rest.popleft())
        if count:
            rest[0] = rest[0][count:]
    return moved


def _no_room(error: OSError) -> DataError:
    return DataError(
        f"A temporary file could not be written: {error.strerror}. "
        "Free some disk space, or set TMPDIR to a folder that has more."
    )


class Cache:
    """Keeps values in memory up to `tuning.SPOOL_MEMORY_BYTES`, then in a temporary file."""

    def __init__(self) -> None:
        self.file: TempFile | None = None
        self._size = 0
        self._lock = threading.Lock()

    def keep(self, value: T, size: int) -> Callable[[], T]:
        """Store a value of `size` bytes, from any thread, and return a function that loads it."""
        with self._lock:
            self._size += size
            if self._size <= tuning.SPOOL_MEMORY_BYTES:
                return lambda: value
            self.file = self.file or TempFile()
            return self.file.dump(value)

    def close(self) -> None:
        """Release the disk space."""
        if self.file:
            self.file.close()


class Spool:
    """Collects rows as they are read, joining short batches, and replays them as parts."""

    def __init__(self) -> None:
        self.n_rows = 0
        self._cache = Cache()
        self.close = self._cache.close
        self._loaders: list[Callable[[], Batch]] = []
        self._pending: list[Columns] = []
        self._pending_bytes = self._n_flushed = 0

    def add(self, columns: Columns, n_rows: int) -> None:
        """Append some rows."""
        if n_rows:
            self.n_rows += n_rows
            self._pending.append(columns)
            self._pending_bytes += sum(map(_bytes, columns.values()))
        if self._pending_bytes >= tuning.SPOOL_PART_BYTES // 8:
            self._flush()

    def parts(self, finish: Callable[[Columns], Columns]) -> LocalRows:
        """Return the rows, with `finish` applied to each part. Add at least one row first."""
        self._flush()
        parts = LocalRows(self._loaders, self.n_rows, in_memory=False)
        parts = parts.map(lambda batch: Batch(finish(batch.columns), batch.rows))
        self._loaders = []
        return parts if self._cache.file else LocalRows.of(parts.batches(), self.n_rows)

    def _flush(self) -> None:
        if not self._pending:
            return
        columns = self._pending[0]
        if len(self._pending) > 1:
            columns = {name: join_columns([run[name] for run in self._pending]) for name in columns}
        batch = Batch(columns, range(self._n_flushed, self.n_rows))
        self._loaders.append(self._cache.keep(batch, self._pending_bytes))
        self._pending, self._pending_bytes, self._n_flushed = [], 0, self.n_rows


def _bytes(column: Column) -> int:
    if isinstance(column, Labels):
        return column.codes.nbytes + len(column.labels) * _LABEL_BYTES
    return column.nbytes
