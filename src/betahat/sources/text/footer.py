"""Totals and remarks below a table."""

import re
from collections.abc import Sequence

from betahat.errors import DataError
from betahat.sources.options import how_to_set
from betahat.sources.text.layout import MARGIN_RECORDS, NUMBER, Layout, has_number, skipped_note
from betahat.sources.text.lines import Chunk, Record, records

_TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_REMARK = re.compile(r"(?i)[#*©\x1a]|```|\(?\d+ rows?\b|(?:sources?|notes?|generated|exported)\b")

Rows = Sequence[Sequence[str]]


def without_footer(
    chunk: Chunk, layout: Layout, lines: int | None, name: str
) -> tuple[Chunk, list[str]]:
    """Cut totals and remarks off the last chunk, or a given number of lines, and report them."""
    most = (lines or 0) + MARGIN_RECORDS
    pieces = chunk.data.rstrip(b"\r\n").rsplit(b"\n", most)
    tail = pieces[-most:]
    if lines is None:
        # Up to a line with an odd quote, lines may be the inside of a cell.
        odd = [place for place, line in enumerate(tail, 1) if line.count(b'"') % 2]
        tail = tail[max(odd, default=0) :]
    parsed = [next(records(Chunk(line, 0), layout.separator), Record(0, [])) for line in tail]
    if lines is None:
        lines = _footer_lines([record.cells for record in parsed], layout, name)
    if not lines and len(layout.header) > 1:
        return chunk, []
    cut = [record for record in parsed[max(len(parsed) - lines, 0) :] if any(record.cells)]
    kept = b"\n".join(pieces[: max(len(pieces) - lines, 0)])
    notes = [skipped_note(cut, "below the table")] if cut else []
    return Chunk(kept + b"\n" if kept else b"", chunk.line), notes


def _footer_lines(rows: Rows, layout: Layout, name: str) -> int:
    if len(layout.header) - len(layout.unnamed) < 2:
        return 0
    start, doubtful = len(rows), None
    for place in reversed(range(len(rows))):
        row, above = rows[place], rows[:place]
        cells = [cell for cell in row if cell]
        if not cells:
            # Lone cells below a gap are remarks, whatever they say.
            start = place if any(map(any, rows[place:])) else start
        elif _REMARK.match(cells[0]) and (len(cells) == 1 or len(row) < len(layout.header)):
            start = place
        elif (len(cells) > 1 or row[0]) and _is_labelled_total(cells, above, layout):
            start = place
            doubtful = None if _cannot_be_a_row(row, above, layout) else cells
        elif len(cells) > 1 or has_number(cells):
            break
    if doubtful:
        raise DataError(
            f"{name} ends with {', '.join(doubtful)[:60]!r}, which may be a row or a total. Leave "
            f"it out with {how_to_set('footer', len(rows) - start)}, or keep it with a footer of 0."
        )
    return len(rows) - start


def _is_labelled_total(cells: Sequence[str], above: Rows, layout: Layout) -> bool:
    label, *figures = cells
    if not _TOTAL.fullmatch(label) or not all(map(NUMBER.fullmatch, figures)):
        return False
    # A word that other rows use too is a level. The sample may include this very row.
    in_sample = sum(label in row for row in layout.sample)
    return in_sample <= 1 and not any(label in row for row in above)


def _cannot_be_a_row(row: Sequence[str], above: Rows, layout: Layout) -> bool:
    """Whether it has gaps or a word where no other row does, or is as large as their sum."""
    others = [other for other in above if len(other) == len(row) and any(other)]
    if len(row) != len(layout.header) + layout.spare:
        return True
    for cell, *column in zip(row, *others, strict=True) if len(others) > 1 else ():
        sizes = [size_of(other, layout.decimal) for other in column if NUMBER.fullmatch(other)]
        if not cell:
            odd = all(column)
        elif NUMBER.fullmatch(cell):
            odd = len(sizes) > 1 and size_of(cell, layout.decimal) >= 0.99 * sum(sizes) > max(sizes)
        else:
            odd = len(sizes) == len(column)
        if odd:
            return True
    return False


def size_of(number: str, decimal: str) -> float:
    """Read a cell that matches `NUMBER`, without its sign."""
    whole, _, fraction = (re.sub(r"\D", "", part) for part in number.partition(decimal))
    return float(f"0{whole}.{fraction}")
