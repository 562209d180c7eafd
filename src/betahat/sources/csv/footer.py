"""Totals and remarks below a table."""

import re
from collections.abc import Sequence

from betahat.base.errors import DataError
from betahat.sources.csv.layout import MARGIN_RECORDS, NUMBER, Layout, count_numbers, skipped_note
from betahat.sources.csv.leading import Rows
from betahat.sources.csv.lines import Chunk, Record, end_of_records, records
from betahat.sources.files.options import how_to_set

_TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_REMARK = re.compile(
    r"(?i)[#*©%\x1a]|//|```|[-_=]{4}|\(?\d+ rows?\b|(?:source|note|generated|exported)s?\b"
)
_CAPTION = re.compile(r"[^\W\d]+ ?:(?:\s|$)")  # as in "Stand: 2024", in any language


def without_footer(
    chunk: Chunk, layout: Layout, lines: int | None, name: str
) -> tuple[Chunk, list[str]]:
    """Cut totals and remarks off the last chunk, or a given number of lines, and report them."""
    data, most = chunk.data.rstrip(b"\r\n"), (lines or 0) + MARGIN_RECORDS
    above = data.rsplit(b"\n", most)[0]
    start = end_of_records(above, layout.separator)
    # The empty line that is added is reached unless a cell is enormous, and so no remark.
    *tail, end = [Record(0, []), *records(Chunk(data[start:] + b"\n\n", 0), layout.separator)]
    n_lines = data.count(b"\n", start) + 1
    if lines is None:
        lines = _footer_lines([*tail[1:], end], layout, name) if end.line == n_lines else 0
    if not lines and len(layout.header) > 1:
        return chunk, []
    cut = [record for record in tail if record.line >= n_lines - lines and any(record.cells)]
    kept = (b"\n" + data).rsplit(b"\n", lines)[0][1:]
    notes = [skipped_note(cut, "below the table")] if cut else []
    return Chunk(kept + b"\n" if kept else b"", chunk.line), notes


def _footer_lines(tail: Sequence[Record], layout: Layout, name: str) -> int:
    """Count the lines from the highest remark, gap or total below which none is a row."""
    if len(layout.header) - len(layout.unnamed) < 2:
        return 0
    rows, lines, doubtful, follows_words = [record.cells for record in tail], 0, None, False
    for place in reversed(range(len(rows))):
        row, above, height = rows[place], rows[:place], tail[-1].line - tail[place].line
        cells, is_ragged = [cell for cell in row if cell], len(row) not in layout.widths
        if not cells:
            # Words below a gap are remarks, whatever they say.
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
