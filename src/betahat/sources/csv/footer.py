"""Lines that are not rows of data: remarks below a table, totals and subtotals."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import DataError, listing
from betahat.sources.csv.layout import NUMBER, FileLayout, count_numbers, skipped_note
from betahat.sources.csv.lines import MARGIN_RECORDS, Chunk, Record, end_of_records, records
from betahat.sources.csv.subheaders import CellRows
from betahat.sources.files.options import how_to_set

_TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_REMARK = re.compile(
    r"(?i)[#*©%\x1a]|//|```|[-_=]{4}|\(?\d+ rows?\b|(?:source|note|generated|exported)s?\b"
)
_CAPTION = re.compile(r"[^\W\d]+ ?:(?:\s|$)")  # as in "Stand: 2024", in any language

_FEWEST_ADDENDS = 5
_SUBTOTAL = re.compile(r"(?i)(?:.* )?(?:sub-?)?total\b.*|.*(?:summe|ergebnis):?")


def without_footer(
    chunk: Chunk, layout: FileLayout, lines: int | None, name: str
) -> tuple[Chunk, list[str]]:
    """Cut totals and remarks off the last chunk, or a given number of lines, and report them."""
    data, most = chunk.data.rstrip(b"\r\n"), (lines or 0) + MARGIN_RECORDS
    above = data.rsplit(b"\n", most)[0]
    start = end_of_records(above, layout.separator, chunk.is_plain)
    # An empty line is appended as a sentinel. Parsing stops short of it only at a huge cell, which
    # cannot be a remark.
    *tail, end = [Record(0, []), *records(Chunk(data[start:] + b"\n\n", 0), layout.separator)]
    n_lines = data.count(b"\n", start) + 1
    if lines is None:
        lines = _footer_lines([*tail[1:], end], layout, name) if end.line == n_lines else 0
    if not lines and len(layout.header) > 1:
        return chunk, []
    cut = [record for record in tail if record.line >= n_lines - lines and any(record.cells)]
    kept = (b"\n" + data).rsplit(b"\n", lines)[0][1:]
    notes = [skipped_note(cut, "below the table")] if cut else []
    return replace(chunk, data=kept + b"\n" if kept else b""), notes


def _footer_lines(tail: Sequence[Record], layout: FileLayout, name: str) -> int:
    """Count the footer lines: from the first remark, blank line or total with no row below."""
    if len(layout.header) - len(layout.unnamed) < 2:
        return 0
    rows, lines, doubtful, follows_words = [record.cells for record in tail], 0, None, False
    for index in reversed(range(len(rows))):
        row, above, height = rows[index], rows[:index], tail[-1].line - tail[index].line
        cells, is_ragged = [cell for cell in row if cell], len(row) not in layout.widths
        if not cells:
            # Text below a blank line is a remark, whatever it says.
            lines = height if follows_words else lines
        elif _REMARK.match(cells[0]) and (len(cells) == 1 or is_ragged):
            lines = height
        elif (len(cells) > 1 or row[0]) and _is_labelled_total(cells, above, layout):
            lines, doubtful = height, None if _cannot_be_a_row(row, above, layout) else cells
        elif is_ragged and count_numbers(cells) < min(len(cells), 2):
            lines = height if len(cells) == 1 and _CAPTION.match(cells[0]) else lines
        elif len(cells) > 1 or count_numbers(cells):
            break
        follows_words = not count_numbers(cells) if cells else follows_words
    if doubtful:
        raise DataError(
            f"{name} ends with {', '.join(doubtful)[:60]!r}, which may be a row or a total. Leave "
            f"it out with {how_to_set('footer', lines)}, or keep it with a footer of 0."
        )
    return lines


def _is_labelled_total(cells: Sequence[str], above: CellRows, layout: FileLayout) -> bool:
    label, *figures = cells
    if not _TOTAL.fullmatch(label) or not all(map(NUMBER.fullmatch, figures)):
        return False
    # A word that other rows use too is a level. The sample may include this very row.
    in_sample = sum(label in row for row in layout.sample)
    return in_sample <= 1 and not any(label in row for row in above)


def _cannot_be_a_row(row: Sequence[str], above: CellRows, layout: FileLayout) -> bool:
    """Whether a row has a blank or a word where no other does, or is as large as their sum."""
    others = [other for other in above if len(other) == len(row) and any(other)]
    if len(row) != len(layout.header) + layout.trailing_separator:
        return True
    for cell, *column in zip(row, *others, strict=True) if len(others) > 1 else ():
        sizes = [_magnitude(other, layout.decimal) for other in column if NUMBER.fullmatch(other)]
        if not cell:
            odd = all(column)
        elif NUMBER.fullmatch(cell):
            size = _magnitude(cell, layout.decimal)
            odd = len(sizes) > 1 and size >= 0.99 * sum(sizes) > max(sizes)
        else:
            odd = len(sizes) == len(column)
        if odd:
            return True
    return False


def _magnitude(number: str, decimal: str) -> float:
    """Return the absolute value of a cell that matches `NUMBER`."""
    whole, _, fraction = (re.sub(r"\D", "", part) for part in number.partition(decimal))
    return float(f"0{whole}.{fraction}")


class Totals:
    """The running sums of numeric columns, to detect a first or last row that is their total."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._last_batch: Mapping[str, Array] = {}
        self._first_batch: Mapping[str, Array] = {}

    def add(self, columns: Mapping[str, Array]) -> None:
        """Take in the next rows."""
        with np.errstate(all="ignore"):
            for name, values in columns.items():
                total = values.sum(dtype=float)
                total = np.nansum(values) if np.isnan(total) else total
                self._sums[name] = self._sums.get(name, 0.0) + float(total)
        self._first_batch, self._last_batch = self._first_batch or columns, columns

    def refuse_if_at_an_end(self, first_file: str, last_file: str) -> None:
        """Refuse if the first or last row is the sum of the others."""
        if summed := self._totalled_by(self._last_batch, -1):
            raise DataError(
                f"The last row of {last_file} is the total of the others in {listing(summed)}. "
                f"Leave it out with {how_to_set('footer', 1)}, or keep it with a footer of 0."
            )
        if summed := self._totalled_by(self._first_batch, 0):
            raise DataError(
                f"The first row of {first_file} is the total of the others in {listing(summed)}. "
                f"Delete it, or keep it with {how_to_set('footer', 0)}."
            )

    def _totalled_by(self, batch: Mapping[str, Array], row: int) -> list[str]:
        """List the columns in which a row is the sum of the rest, unless chance explains that."""
        own = {name: float(values[row]) for name, values in batch.items()}
        summed = [
            name
            for name, value in own.items()
            if abs(self._sums[name] - 2 * value) < 1e-9 * abs(value)
            and np.count_nonzero(self._first_batch[name] > 0) > _FEWEST_ADDENDS
            and not (self._first_batch[name] < 0).any()
        ]
        return summed if len(summed) > 1 or any(own[name] % 1 for name in summed) else []


def refuse_subtotals(layout: FileLayout, file: str) -> None:
    """Refuse rows near the top that are labelled as totals, and sum the groups above them."""
    rows = layout.sample
    ends = [index for index, row in enumerate(rows[:-1]) if any(map(_SUBTOTAL.fullmatch, row))]
    sums = [
        _count_sums(rows[end], rows[before + 1 : end], layout.decimal)
        for before, end in pairwise([-1, *ends])
    ]
    # Where "total" is a level, a row may still be a sum by chance.
    if sum(sums) > 1 and sums[0] and 3 * np.count_nonzero(sums) > 2 * len(sums):
        shown = ", ".join(filter(None, rows[ends[0]]))[:60]
        raise DataError(
            f"{file} has subtotals among its rows, such as {shown!r}. Delete them, or keep them "
            f"as rows with {how_to_set('footer', 0)}."
        )


def _count_sums(row: Sequence[str], group: Sequence[Sequence[str]], decimal: str) -> int:
    """Count a row's numbers if each is the sum of two or more in the group; otherwise give 0."""
    columns = [cells for cells in zip(row, *group, strict=True) if NUMBER.fullmatch(cells[0])]
    for cells in columns:
        total, *parts = (_magnitude(cell, decimal) for cell in cells if NUMBER.fullmatch(cell))
        if len(parts) < 2 or abs(sum(parts) - total) > 1e-9 * total:
            return 0
    return len(columns)
