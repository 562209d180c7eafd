"""Find files, open them as often as needed, and decode their text."""

import codecs
import fnmatch
import glob
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import numpy as np

from betahat.base.errors import BetahatError, DataError, suggestion
from betahat.sources.files.compression import decompressing
from betahat.sources.files.options import how_to_set
from betahat.sources.files.spool import TempFile, closing_on_error

_WILDCARD = re.compile(r"[*?[]")
_LONG_LINE_BYTES = 8 << 20
# A decompressor cannot tell these apart: stray bytes look like the start of another part.
_BAD_COMPRESSION = "its compressed data is cut short, damaged, or followed by stray bytes"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
ENCODING = f"If the file has another encoding, name it, as in {how_to_set('encoding', 'cp1250')}."

QUOTED = r'"(?:[^"]++|"")*+"'
# A carriage return at the very end of a block may be the first half of a line end.
_BARE_RETURN = re.compile(rb"\r[^\n]")
_RETURN_OR_QUOTED = re.compile(rf"\r+\n|\r(?!\r*\Z)|((?<!\w){QUOTED})".encode())


@dataclass(frozen=True, eq=False)
class File:
    """Bytes that can be read more than once."""

    name: str
    reopen: Callable[[], IO[bytes]]
    path: str | None = None  # None for a copy of a stream
    stamp: tuple[int, ...] = ()  # its size, time of change and inode, when it was found
    partition: dict[str, str] = field(default_factory=dict)  # from folders named key=value

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, refusing if it is not, or does not stay, as it was first found."""
        with self.watched(OSError), self.reopen() as stream:
            yield stream

    @contextmanager
    def decompressed(self) -> Iterator[IO[bytes]]:
        """Open the file, through gzip, bzip2 or xz if its first bytes call for one."""
        with self.open() as stream:
            if (found := decompressing(stream)) is None:
                yield stream
                return
            unpacked, error = found
            with self.watched(EOFError, OSError, error, cause=_BAD_COMPRESSION):
                yield unpacked

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield the decompressed bytes, cut after lines unless they are very long, and then b""."""
        with self.decompressed() as stream:
            yield from iter(partial(_read_lines, stream, size), b"")
        yield b""

    @contextmanager
    def watched(self, *errors: type[Exception], cause: str = "") -> Iterator[None]:
        """Raise a `DataError` if the file changes, or if a reader raises one of `errors`.

        `cause` replaces the reader's own words, but not the operating system's.
        """
        self._require_unchanged()
        try:
            yield
        except BetahatError:
            raise
        except errors as error:
            self._require_unchanged()
            reason = getattr(error, "strerror", None) or cause or str(error).partition("\n")[0]
            raise DataError(
                f"{self.name} cannot be read ({reason.rstrip('.')}). "
                "Check that it is whole and readable, or save it again."
            ) from None
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        if self.path is None:
            return
        with suppress(OSError):
            if _stamp(os.stat(self.path)) == self.stamp:
                return
        raise DataError(f"{self.name} changed while it was in use. Run again once it is complete.")


def _read_lines(stream: IO[bytes], size: int) -> bytes:
    """Read `size` bytes and the rest of their last line."""
    if not (isinstance(stream, io.BufferedReader) and stream.seekable()):
        return stream.read(size) + stream.readline(_LONG_LINE_BYTES)
    # Where seeking is free, finding the end first saves copying the whole block.
    stream.seek(size, os.SEEK_CUR)
    size += len(stream.readline(_LONG_LINE_BYTES))
    stream.seek(-size, os.SEEK_CUR)
    return stream.read(size)


def find_files(paths: Sequence[Any]) -> list[File]:
    """List the files that paths, folders, globs, open files and "-" stand for."""
    files = []
    for given in paths:
        if hasattr(given, "read"):
            files.append(_copy(given, "the open file"))
        elif given == "-":
            files.append(_standard_input(sys.stdin))
        else:
            try:
                files += _files_at(os.fsdecode(given))
            except OSError as error:
                raise DataError(f"{given} cannot be read: {error.strerror}.") from None
    return _without_aliases(files)


def would_include(given: str, new: str) -> bool:
    """Whether a folder or glob would take in a file that was written at `new`."""
    pattern = os.path.expanduser(given)
    is_glob = not os.path.exists(pattern)
    folders = {os.path.realpath(match) for match in (_matches(pattern) if is_glob else [pattern])}
    for path in (Path(os.path.abspath(new)), Path(os.path.realpath(new))):
        for inner in takewhile(lambda each: not _is_metadata(each.name), (path, *path.parents)):
            if os.path.realpath(inner.parent) in folders:
                return True
    if not is_glob:
        return False
    parents, last = os.path.split(pattern)
    folder, name = os.path.split(os.path.realpath(new))
    beside = map(os.path.realpath, glob.glob(os.path.join(parents or ".", ""), recursive=True))
    return fnmatch.fnmatch(name, last) and not _is_metadata(name) and folder in beside


def _without_aliases(files: Sequence[File]) -> list[File]:
    """Keep one name for a file that links give several, preferring its real path."""
    if len(files) < 2:
        return list(files)
    real = {file.path: os.path.realpath(file.path) for file in files if file.path}
    n_keys = {file.path: len(file.partition) for file in files}
    chosen: dict[object, str] = {}
    for path in sorted(real, key=lambda path: (real[path] != path, -n_keys[path])):
        status = os.stat(path)
        # Equal files in two partitions hold different rows, even if they share their storage.
        partition = tuple(part for part in Path(real[path]).parent.parts if "=" in part)
        chosen.setdefault((status.st_dev, status.st_ino or real[path], partition), path)
    kept = {None, *chosen.values()}
    return [file for file in files if file.path in kept]


def _files_at(given: str) -> list[File]:
    if re.match(r"\w{2,}://", given):
        raise DataError(f"{given} is not a local path. Download the file first.")
    if "\n" in given or "\0" in given:
        raise DataError("Give the path of a file. Wrap the text of a table in io.StringIO.")
    path = os.path.expanduser(given)
    if os.path.exists(path):
        root, matches = path, [path]
    else:
        root, matches = os.path.dirname(_WILDCARD.split(path)[0]), _matches(path)
    found = {name for match in matches for name in _files_under(match)}
    if not os.path.isfile(path):
        _refuse_delta_tables(found)
    if found:
        return [_file(name, root) for name in sorted(found, key=_natural_order)]
    if matches or _WILDCARD.search(path):
        raise DataError(f"No data files were found at {given}.")
    folder, name = os.path.split(path)
    beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    raise DataError(f"There is no file {given!r}.{suggestion(name, beside[:2000])}")


def _matches(pattern: str) -> list[str]:
    """Expand a glob, skipping files such as _SUCCESS unless it names them or finds no others."""
    found, named = glob.glob(pattern, recursive=True), set(Path(pattern).parts)
    data = [path for path in found if not any(map(_is_metadata, set(Path(path).parts) - named))]
    return data or found


def _files_under(path: str, above: tuple[str, ...] = ()) -> list[str]:
    """List the data files in a folder. A link back to a folder `above` it is not followed."""
    if not os.path.isdir(path):
        return [path]
    if (real := os.path.realpath(path)) in above:
        return []
    inside = [os.path.join(path, name) for name in os.listdir(path) if not _is_metadata(name)]
    return [found for each in inside for found in _files_under(each, (*above, real))]


def _refuse_delta_tables(files: Iterable[str]) -> None:
    folders = {Path(os.path.realpath(folder)) for folder in set(map(os.path.dirname, files))}
    for folder in {each for own in folders for each in (own, *own.parents)}:
        if os.path.isdir(folder / "_delta_log"):
            raise DataError(
                f"{folder} is a Delta table, whose files may hold deleted rows. Pass "
                "polars.scan_delta(path), or a Spark frame."
            )


def _is_metadata(name: str) -> bool:
    """Whether a name is hidden, or is like the _SUCCESS that writers leave beside data."""
    # A partition's key may start with an underscore.
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _natural_order(path: str) -> tuple[list[str], str]:
    # part.2 comes before part.10, so rows keep the order in which they were written.
    return [piece.zfill(20) for piece in re.split(r"(\d+)", path)], path


def _file(path: str, root: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        with open(path, "rb") as pipe:
            return _copy(pipe, path)
    folders = Path(os.path.relpath(path, root or ".")).parts[:-1]
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
    partition = {unquote(key): unquote(value) for key, value in pairs}
    absolute = os.path.abspath(path)
    return File(path, lambda: open(absolute, "rb"), absolute, _stamp(status), partition)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ino


@lru_cache(maxsize=1)  # it can be read only once
def _standard_input(stdin: IO[str] | None) -> File:
    if stdin is None or stdin.isatty():
        raise DataError("'-' reads standard input, but nothing is piped into it.")
    return _copy(getattr(stdin, "buffer", stdin), "standard input")


def _copy(stream: IO[Any], name: str) -> File:
    temp = TempFile()
    file = File(name, lambda: io.BufferedReader(_TempFileReader(temp)))
    with closing_on_error(temp.close), file.watched(OSError, ValueError):
        while block := stream.read(1 << 20):
            temp.append(block.encode() if isinstance(block, str) else block)
    return file


class _TempFileReader(io.RawIOBase):
    """One of several independent readers of a temporary file."""

    def __init__(self, temp: TempFile) -> None:
        self._temp = temp
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._temp.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._temp.read(self._position, len(buffer))
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)


def utf8_blocks(file: File, encoding: str | None, size: int) -> Iterator[bytes]:
    """Yield a file's text, in blocks that end with a line unless the line is very long."""
    decoder = bare_returns = None
    for block in file.blocks(size):
        # ASCII reads the same in every encoding detected, so the choice waits for other bytes.
        if encoding or not _is_ascii_text(block):
            encoding = encoding or _detect(block)
            if encoding is None:
                raise not_a_table(file.name)
            decoder = decoder or codecs.getincrementaldecoder(encoding)()
            try:
                block = decoder.decode(block, not block).encode().removeprefix(codecs.BOM_UTF8)
            except UnicodeError:
                raise DataError(f"{file.name} is not text in {encoding}. {ENCODING}") from None
        # Lines are counted by their line feeds, so each must end with one.
        if bare_returns is None:
            bare_returns = b"\r" in block and bool(_BARE_RETURN.search(block))
        if b"\n" not in block:
            block = block.replace(b"\r", b"\n")
        elif bare_returns:
            block = _RETURN_OR_QUOTED.sub(lambda found: found[1] or b"\n", block)
        yield block


def _is_ascii_text(block: bytes) -> bool:
    """Whether every byte is from 1 to 127, found in one look that lets other threads run."""
    return bool(np.frombuffer(block, np.int8).min(initial=1) > 0)


def not_a_table(name: str) -> DataError:
    """Make the error for a file that is not a table of text."""
    return DataError(f"{name} is not a table of text. Save it as CSV, Parquet or xlsx. {ENCODING}")


def _detect(block: bytes) -> str | None:
    import chardet

    return chardet.detect(block, max_bytes=len(block), include_encodings=_ENCODINGS)["encoding"]
