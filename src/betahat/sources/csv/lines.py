"""Cut UTF-8 text into chunks of whole records, and handle its quotes and padding."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Array, Bools
from betahat.base.errors import DataError, LimitError
from betahat.sources.files.paths import QUOTED

MARGIN_RECORDS = 50  # the most that titles or remarks take up
_JUDGED_CELLS = 1000
_DECIMAL = re.compile(r"-?\d*\.\d+(?:[eE][-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class Chunk:
    """Whole records, and the number of the line on which they start."""

    data: bytes
    line: int
    last_line: int | None = None  # of the file, footer included, if this is its last chunk
    is_plain: bool = False  # known to pass `_has_plain_quotes`, so that each line is a record


@dataclass(frozen=True)
class Record:
    """The trimmed cells of one record, and the line on which it starts."""

    line: int
    cells: list[str]


def block_bytes(sample: Sequence[Sequence[str]], file_bytes: int = 0) -> int:
    """Choose the size of a block, by the memory that its cells take when parsed.

    Each column of a block has a fixed cost, here and in every later pass. So blocks of long cells
    or of decimals, which never become Python strings, grow if there are enough to share out.
    """
    cells = [cell for row in sample[:20] for cell in row]
    if not cells:
        return tuning.CSV_CHUNK_BYTES
    most = np.clip(file_bytes / (8 * tuning.CSV_CHUNK_BYTES), 1, 2)
    some = cells[:: len(cells) // _JUDGED_CELLS + 1]
    share_of_decimals = sum(map(bool, map(_DECIMAL.fullmatch, some))) / len(some)
    scale = (sum(map(len, cells)) / len(cells) + 1) / tuning.CSV_USUAL_CELL_BYTES
    return int(tuning.CSV_CHUNK_BYTES * min(scale * (1 + share_of_decimals * (most - 1)), most))


def chunks(blocks: Iterable[bytes], separator: str, first_line: int, name: str) -> Iterator[Chunk]:
    """Cut the text from `first_line` on between records, refusing a quote that never closes."""
    line, rest = 1, b""
    for block, last in _with_last(blocks):
        data = rest + block
        if last and data and not data.endswith(b"\n"):
            data += b"\n"
        if line < first_line:
            *skipped, data = data.split(b"\n", first_line - line)
            line += len(skipped)
        is_plain = _has_plain_quotes(data, separator)
        end = end_of_records(data, separator, is_plain)
        rest = data[end:]
        if end:
            yield Chunk(data[:end], line, is_plain=is_plain)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n")))
        if (last and rest) or len(rest) > limits.CSV_RECORD_BYTES:
            start = rest[:200].decode(errors="ignore").splitlines()[0][:60]
            raise DataError(
                f"Line {line:,} of {name} has a quote that is not closed, or no end: {start!r}. "
                'Close the quote, and write a quote inside quoted text as "".'
            )


def _with_last(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Mark the last block, and make it long enough to hold any footer."""
    pending = b""
    for block in blocks:
        if pending and len(block) > tuning.CSV_CHUNK_BYTES // 16:
            yield pending, False
            pending = b""
        pending += block
    yield pending, True


def end_of_records(data: bytes, separator: str, is_plain: bool) -> int:
    """Find the last line end that is outside quotes."""
    end = data.rfind(b"\n") + 1
    if is_plain:
        return end
    mark = re.escape(separator)
    mark += r"\t" if separator == " " else ""
    inside = rf"[^{mark}\r\n ]"
    literal = rf'(?<={inside})"' + ("" if separator == " " else rf'|(?<={inside} )"')
    # A cell that spans lines must end at its quote; otherwise two stray quotes swallow rows.
    quote = rf'{literal}|"(?:[^"\n]++|"")*+"|{QUOTED}(?= *[{mark}\r\n])'
    if re.compile(rf'(?:[^"]++|{quote})*+'.encode()).fullmatch(data, 0, end):
        return end
    whole_records = re.compile(rf'(?:(?:[^"\n]++|{quote})*+\n)*+'.encode()).match(data)
    return whole_records.end() if whole_records else 0


def _has_plain_quotes(data: bytes, separator: str) -> bool:
    """Whether each quoted run starts a cell, or follows a doubled quote, and ends on its line."""
    if b'"' not in data:
        return True
    text = np.frombuffer(data, np.uint8, data.rfind(b"\n") + 1)
    quotes, ends, returns, separators = (_bits(text == ord(x)) for x in ('"', *"\n\r", separator))
    # A running exclusive or marks what is inside quotes: within each word, and then across them.
    inside = quotes.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        inside ^= inside << shift
    inside[1:] ^= -np.bitwise_xor.accumulate(inside[:-1] >> 63)
    marks = quotes | ends | separators
    after_mark = marks << 1 | np.insert(marks[:-1] >> 63, 0, 1)
    return not (inside & (ends | returns | quotes & ~after_mark)).any()


def _bits(flags: Bools) -> Array:
    """Pack flags into 64-bit words, the first in the lowest bit."""
    packed = np.packbits(flags, bitorder="little")
    return np.append(packed, np.zeros(8 - len(packed) % 8, np.uint8)).view("<u8")


def unpadded(chunk: Chunk, separator: str) -> bytes:
    """Remove the spaces that would hide a quote, or that align space-separated columns."""
    data = chunk.data
    if separator == " ":
        if b"\t" in data:
            tab_or_quoted = rf"\t|((?<!\S){QUOTED})".encode()
            data = re.sub(tab_or_quoted, lambda found: found[1] or b" ", data)
        padding = r"(?<![^ \n]) +| +(?=\r?\n)"
    elif not chunk.is_plain and b' "' in data:
        padding = rf'(?<![^{re.escape(separator)}\n]) +(?=")'
    else:
        return data
    return remove_unquoted(padding, data, separator)


def remove_unquoted(pattern: str, data: bytes, separator: str) -> bytes:
    """Remove a pattern wherever it is outside quoted cells."""
    if not re.search(pattern.encode(), data):
        return data
    quoted = rf"(?<![^{re.escape(separator)}\r\n ]){QUOTED}"
    return re.sub(rf"{pattern}|({quoted})".encode(), rb"\1", data)


def with_final_separators(data: bytes, separator: str, width: int) -> bytes:
    """Add an empty last cell to each record that is one short of `width`."""
    mark = re.escape(separator)
    cell = rf"(?>{QUOTED}[^{mark}\r\n]*|[^{mark}\r\n]*)"
    short_or_other = (
        rf"(?=[^\r\n])((?:{cell}{mark}){{{width - 2}}}{cell})\r?\n|(?:{cell}[{mark}\r])*+{cell}\n"
    )
    end = f"{separator}\n".encode()
    return re.sub(short_or_other.encode(), lambda m: m[1] + end if m[1] else m[0], data)


def records(chunk: Chunk, separator: str) -> Iterator[Record]:
    """Split records slowly, to inspect a few. Stops at a cell too long for the csv module."""
    text = unpadded(chunk, separator).decode(errors="ignore")
    stream = io.StringIO(text, newline="")
    line, start = chunk.line, 0
    with suppress(csv.Error):
        for cells in csv.reader(stream, delimiter=separator):
            yield Record(line, [cell.strip() for cell in cells])
            line, start = line + text.count("\n", start, stream.tell()), stream.tell()


def require_few_columns(text: bytes, name: str) -> None:
    """Refuse text whose first lines are past the limit on columns."""
    lines = text.split(b"\n", MARGIN_RECORDS)[:MARGIN_RECORDS]
    for line in (line for line in lines if len(line) > limits.CSV_COLUMNS):
        # Below the first line, so many spaces are more likely those of a long text.
        marks = max(map(line.count, b",;|\t " if line is lines[0] else b",;|\t"))
        if len(line) >= limits.CSV_HEADER_BYTES or marks >= limits.CSV_COLUMNS:
            raise LimitError(
                f"{name} starts with a line of more than {limits.CSV_COLUMNS:,} cells or "
                f"{limits.CSV_HEADER_BYTES >> 20} MB, which is the limit. Save it with a line for "
                "each row, and only the columns that you need."
            )
