"""Cells by their shape, in which every digit but 0 is written as 1: $1,110.11 for $2,450.99.

A column of distinct numbers or dates has few shapes, so a pattern is tried on those alone. It must
not tell one digit from another, except 0 from the rest.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from betahat.base.arrays import Array, Bools, Ints
from betahat.sources.batch import Labels
from betahat.sources.frames.arrow_columns import arrow_column, dictionary_codes

_AS_ONES = bytes.maketrans(b"23456789", b"11111111")


def matches(cells: pa.Array, pattern: str) -> Bools:
    """Mark the cells in which a pattern is found."""
    return is_true(pc.match_substring_regex(cells, pattern))


def is_true(flags: pa.Array) -> Bools:
    """Convert Arrow's booleans. Null is false."""
    column = arrow_column(flags)
    assert isinstance(column, Labels)
    return column.codes > 0


@dataclass(frozen=True, eq=False)
class Shapes:
    """Strings that have no nulls, and the shape of each."""

    cells: pa.Array
    distinct: pa.Array
    codes: Ints  # each cell's place in `distinct`

    @classmethod
    def of(cls, cells: pa.Array) -> "Shapes":
        """Find the shapes."""
        offsets, text = _unpacked(cells)
        coded = _packed(offsets, text.tobytes().translate(_AS_ONES)).dictionary_encode()
        return cls(cells, coded.dictionary, dictionary_codes(coded.indices))

    def matches(self, pattern: str) -> Bools:
        """Mark the cells in which a pattern is found."""
        return matches(self.distinct, pattern)[self.codes]

    def matching(self, pattern: str) -> tuple[Bools, "Shapes"]:
        """Mark the cells in which a pattern is found, and return them alone."""
        kept = matches(self.distinct, pattern)
        found = kept[self.codes]
        if kept.all():
            return found, self
        cells, distinct = (
            _take(self.cells, found.nonzero()[0]),
            _take(self.distinct, kept.nonzero()[0]),
        )
        return found, Shapes(cells, distinct, (kept.cumsum() - 1)[self.codes[found]])

    def groups(self, pattern: str) -> dict[str, Labels]:
        """Cut out the named groups of a pattern that every cell matches. An absent one is empty."""
        spans = pc.extract_regex_span(self.distinct, pattern)
        offsets, text = _unpacked(self.cells)
        groups = {}
        for name, span in zip(spans.type.names, spans.flatten(), strict=True):
            group: object = Labels(np.zeros(len(self.codes), np.int8), [""])
            if span.null_count < len(span):
                starts_and_lengths = np.zeros((len(span), 2), np.int32)
                starts_and_lengths[is_true(span.is_valid())] = np.reshape(
                    np.asarray(arrow_column(span.flatten())), (-1, 2)
                )
                bounds = starts_and_lengths.cumsum(axis=1, dtype=np.int32).take(self.codes, axis=0)
                bounds += offsets[:-1, None]
                # Cut at these bounds, the text is a group, what lies before the next, and so on.
                pieces = _packed(bounds.ravel(), text)
                group = arrow_column(_take(pieces, np.arange(0, len(pieces), 2)))
            assert isinstance(group, Labels)
            groups[name] = group
        return groups

    def rewritten(self, shapes: pa.Array) -> pa.Array:
        """Write each cell in a new form of its shape, which has the same 0s and 1s in order."""
        offsets, text = _unpacked(_take(shapes, self.codes))
        text, own = text.copy(), _unpacked(self.cells)[1]
        text[(text == ord("0")) | (text == ord("1"))] = own[(own >= ord("0")) & (own <= ord("9"))]
        return _packed(offsets, text)


def _unpacked(strings: pa.Array) -> tuple[Ints, Array]:
    """Return where each string starts and the last ends, and all their bytes."""
    if not len(strings):
        return np.zeros(1, np.int32), np.empty(0, np.uint8)
    _, bounds, text = strings.buffers()
    offsets = np.frombuffer(bounds, np.int32, len(strings) + 1, 4 * strings.offset)
    return offsets - offsets[0], np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]


def _packed(offsets: Ints, text: bytes | Array) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def _take(strings: pa.Array, places: Ints) -> pa.Array:
    # Given a NumPy array, PyArrow would import pandas.
    buffers = [None, pa.py_buffer(places.astype(np.int64))]
    return strings.take(pa.Array.from_buffers(pa.int64(), len(places), buffers))
