"""Decompress gzip, bzip2 and xz files, which may each be several streams joined end to end."""

import io
import re
from collections.abc import Callable
from typing import IO, Any

from zlib_ng import gzip_ng, zlib_ng

_PACKED_BYTES = 1 << 16


def decompressing(stream: IO[bytes]) -> tuple[Any, Any] | None:
    """Return a reader of the decompressed bytes and its library's error, unless they are plain."""
    start = stream.read(10)
    stream.seek(0)
    if start.startswith(b"\x1f\x8b"):
        # Twice as fast as Python's own module, at a step that cannot use a second core.
        return gzip_ng.open(stream), zlib_ng.error  # type: ignore[no-untyped-call]
    # Some builds of Python lack these two modules.
    if re.match(rb"BZh[1-9]1AY&SY", start):
        import bz2

        return io.BufferedReader(_JoinedStreams(stream, bz2.BZ2Decompressor)), OSError
    if start.startswith(b"\xfd7zXZ"):
        import lzma

        return io.BufferedReader(_JoinedStreams(stream, lzma.LZMADecompressor)), lzma.LZMAError
    return None


class _JoinedStreams(io.RawIOBase):
    """Reads every stream of a file, and allows only zeros between and after them.

    `bz2.open` and `lzma.open` take a damaged later stream, or xz's padding, for junk at the end of
    the file, and silently drop the rest. Arrow has no xz, and refuses an empty stream of bzip2.
    """

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file, self._new_decompressor = file, new_decompressor
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = packed = b""
        while not data:
            if self._decompressor.eof:
                if not (packed := self._after_padding()):
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (packed := self._file.read(_PACKED_BYTES)):
                raise EOFError
            data, packed = self._decompressor.decompress(packed, len(buffer)), b""
        buffer[: len(data)] = data
        return len(data)

    def _after_padding(self) -> bytes:
        """Return the first bytes of the next stream, if there is one."""
        packed: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not packed and (block := self._file.read(_PACKED_BYTES)):
            packed = block.lstrip(b"\0")
        return packed
