"""Keeping rows for later passes: in memory while they are few, then in a temporary file."""

import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError
from betahat.sources.batch import Batch, Column, Labels, join_columns
from betahat.sources.table import Parts

MEMORY_BYTES = 80 << 20
PART_BYTES = 16 << 20
_LABEL_BYTES = 80  # about what Python needs to hold a short string

Columns = Mapping[str, Column]


class Scratch:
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

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Give the space back at once if writing is cut short."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        """Write bytes at the end, and return their offset and size."""
        start, rest = self.size, memoryview(data)
        try:
            with self._lock:
                self._file.seek(start)
                while rest:
                    rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise _no_room(error) from None
        self.size += len(data)
        return start, len(data)

    def read(self, offset: int, size: int) -> Array:
        """Read up to `size` bytes, from any thread or forked process."""
        data = np.empty(max(min(size, self.size - offset), 0), np.uint8)
        filled = 0
        while filled < len(data):
            if not (count := self._read_into(data.data[filled:], offset + filled)):
                raise DataError("A temporary file could not be read back. Check the disk.")
            filled += count
        return data

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        # Forked processes share the file's position, so it is used only where none can fork.
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)


def _no_room(error: OSError) -> DataError:
    return DataError(
        f"A temporary file could not be written: {error.strerror}. "
        "Free some disk space, or set TMPDIR to a folder that has more."
    )


class Spool:
    """Collects runs of rows, joining short ones, and replays them as parts."""

    def __init__(self) -> None:
        self.n_rows = 0
        self._kept: list[tuple[range, Columns | Callable[[], Columns]]] = []
        self._pending: list[Columns] = []
        self._pending_bytes = self._kept_bytes = 0
        self._scratch: Scratch | None = None

    def add(self, columns: Columns, n_rows: int) -> None:
        """Append some rows."""
        if n_rows:
            self.n_rows += n_rows
            self._pending.append(columns)
            self._pending_bytes += sum(map(_bytes, columns.values()))
        if self._pending_bytes >= PART_BYTES // 4:
            self._flush()

    def parts(self, finish: Callable[[Columns], Columns] = dict) -> Parts:
        """Return the rows, with `finish` applied to each run. Add at least one row first."""
        self._flush()
        loaders: list[Callable[[], Batch]] = []
        self._kept.reverse()
        while self._kept:
            rows, kept = self._kept.pop()
            if callable(kept):
                loaders.append(partial(_load, kept, finish, rows))
            else:
                loaders.append(partial(Batch, finish(kept), rows))
        return Parts(loaders, self.n_rows, in_memory=self._scratch is None)

    def close(self) -> None:
        """Release the disk space."""
        if self._scratch:
            self._scratch.close()

    def _flush(self) -> None:
        if not self._pending:
            return
        columns = self._pending[0]
        if len(self._pending) > 1:
            columns = {name: join_columns([run[name] for run in self._pending]) for name in columns}
        rows = range(self._kept[-1][0].stop if self._kept else 0, self.n_rows)
        self._kept_bytes += self._pending_bytes
        self._pending, self._pending_bytes = [], 0
        fits = self._kept_bytes <= MEMORY_BYTES
        self._kept.append((rows, columns if fits else self._write(columns)))

    def _write(self, columns: Columns) -> Callable[[], Columns]:
        scratch = self._scratch = self._scratch or Scratch()
        buffers: list[pickle.PickleBuffer] = []
        outline = scratch.append(pickle.dumps(columns, 5, buffer_callback=buffers.append))
        spans = [scratch.append(buffer.raw()) for buffer in buffers]

        def read() -> Columns:
            arrays = [scratch.read(*span) for span in spans]
            restored: Columns = pickle.loads(scratch.read(*outline).data, buffers=arrays)
            return restored

        return read


def _load(read: Callable[[], Columns], finish: Callable[[Columns], Columns], rows: range) -> Batch:
    return Batch(finish(read()), rows)


def _bytes(column: Column) -> int:
    if isinstance(column, Labels):
        return column.codes.nbytes + len(column.labels) * _LABEL_BYTES
    return column.nbytes
