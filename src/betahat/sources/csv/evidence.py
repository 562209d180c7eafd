"""Parse one chunk of a column in every possible way, and gather the evidence for each type."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.base.levels import Label
from betahat.sources.batch import Column, Labels, Use, has_long_integers
from betahat.sources.csv.cells import FileChunk
from betahat.sources.csv.missing import MissingCodes, are_filled
from betahat.sources.frames.arrow_columns import arrow_column, dictionary_codes
from betahat.sources.frames.numpy_columns import integer_array, with_gaps

# A reading is one way to parse a column: as "text", as numbers with one of these decimal marks, or
# as dates with one of these orders of day and month.
DECIMAL_MARKS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")
READINGS = DECIMAL_MARKS + DATE_ORDERS  # all but "text"

# Cells like 1.200 and 950 in one column suggest that the point separates thousands.
THOUSANDS = r"^\D*[1-9]\d{0,2}\.\d\d0\D*$", r"^[^\d.,]*[1-9]\d\d[^\d.,]*$"

MOST_DISTINCT = 1000
_TOP_ROWS = 64  # of a chunk, where a search for some kind of cell looks first
_MARK_CLUES = {"two marks": r",.*[.,]", "like 1.200": THOUSANDS[0], "like 950": THOUSANDS[1]}
_DIGIT = re.compile(r"\d|^[-+]?(?i:inf)(?i:inity)?$")
# Integers that print exactly as they were written, and so lose nothing as labels.
_PLAIN_INTEGER = r"^(?:0|-?[1-9][0-9]{0,14})$"
_LABEL_CLUES = {"integer": r"^-?\d+$", "ends in .0": r"[.,]0$", "over 15 digits": r"^-?\d{16,}$"}
_PLAIN_NUMBER = r"^-?(?:0|[1-9]\d*)(?:[.,](?:0|\d*[1-9]))?$"


@dataclass(frozen=True, eq=False)
class Cell:
    """A cell that an error may quote."""

    text: str
    chunk: FileChunk
    row: int

    def __str__(self) -> str:
        return f"{self.text[:60]!r} in {self.chunk.row_name(self.row)}"


@dataclass(eq=False)
class Evidence:
    """What a column's cells show about its type. The total does not depend on the chunks."""

    filled: int = 0  # cells that are not missing under any reading
    read: Counter[str] = field(default_factory=Counter)  # how many each reading can parse
    # The first cell on which each reading fails, and the first with each clue, as "short year".
    firsts: dict[str, Cell] = field(default_factory=dict)
    signs: dict[str, Cell] = field(default_factory=dict)  # "%", a currency, or "" for none
    # The first distinct cells that some reading parses, and those that none does. Chunks that Arrow
    # converted add none: that can only favour text, and text is parsed again before it is accepted.
    values: set[str] = field(default_factory=set)
    words: Counter[str] = field(default_factory=Counter)
    lengths: set[int] = field(default_factory=set)  # of long runs of digits; 0 for anything else
    fractional: set[str] = field(default_factory=set)  # the marks under which it needs floats
    n_na: int = 0  # cells of NA, which some authors mean as a level

    def add(self, later: "Evidence") -> None:
        """Take in the evidence of the next chunk."""
        self.filled += later.filled
        self.n_na += later.n_na
        for reading, count in later.read.items():  # a wide file would notice `update`
            self.read[reading] += count
        self.firsts = later.firsts | self.firsts
        self.signs |= {sign: cell for sign, cell in later.signs.items() if sign not in self.signs}
        if len(self.values) < MOST_DISTINCT:
            self.values |= later.values
        if later.words and len(self.words) < MOST_DISTINCT:
            self.words += later.words
        self.lengths |= later.lengths
        self.fractional |= later.fractional


# The evidence from a chunk, and its values under each reading that parses every cell.
Examined = tuple[Evidence, dict[str, Column]]


def examine_floats(columns: Floats, mark: str, chunk: FileChunk) -> list[Examined | None]:
    """Examine columns that Arrow parsed as floats, giving None where the text is needed to decide.

    Each row of `columns` is one of them, and is overwritten if it holds integers. They are taken
    together because threads that make many short calls mostly wait for the interpreter lock.
    """
    other, n_rows = "," if mark == "." else ".", columns.shape[1]
    n_filled, n_whole = _counts(columns == columns), _counts(columns == np.rint(columns))
    filled_at = _first_rows(columns, lambda x: x == x, n_filled > 0)
    nonzero_at = _first_rows(columns, lambda x: np.abs(x) > 0, n_filled > 0)
    # A smaller number may have been written as 1e-07, which shows no decimal mark.
    fraction_at = _first_rows(
        columns, lambda x: (x != np.rint(x)) & (np.abs(x) >= 1e-4), n_whole < n_filled
    )

    def examine(index: int, filled: int, whole: int) -> Examined | None:
        values = columns[index]
        cells = {
            row: Cell(f"{values.item(row):.15g}".replace(".", mark), chunk, row)
            for row in {filled_at[index], nonzero_at[index], fraction_at[index]} - {-1}
        }
        evidence = Evidence(filled)
        evidence.read[mark], evidence.read[other] = filled, whole
        if cell := cells.get(filled_at[index]):
            evidence.firsts, evidence.lengths = dict.fromkeys(DATE_ORDERS, cell), {0}
        if cell := cells.get(nonzero_at[index]):
            evidence.signs[""] = cell
        if whole < filled:
            if not (cell := cells.get(fraction_at[index])):
                return None
            evidence.firsts[other] = cell
        elif has_long_integers(values):
            return None
        elif filled == n_rows:
            integers = values.view(np.int64)  # a copy would leave the floats' memory in use
            integers[:] = values
            return evidence, {mark: integers}
        evidence.fractional = set(DECIMAL_MARKS)
        return evidence, {mark: values}

    return list(map(examine, range(len(columns)), n_filled.tolist(), n_whole.tolist()))


def _counts(flags: Bools) -> Ints:
    """Count the flags in each row, several times as fast as `count_nonzero` along an axis."""
    counts: Ints = np.bitwise_count(np.packbits(flags, axis=1)).sum(axis=1, dtype=np.int64)
    return counts


def _first_rows(columns: Floats, test: Callable[[Floats], Bools], possible: Bools) -> list[int]:
    """Find where each column first passes a test, or -1. That is usually near the top."""
    rows = np.full(len(columns), -1)
    for stop in (_TOP_ROWS, None):
        sought = np.flatnonzero(possible & (rows < 0))
        passed = test(columns[sought, :stop])
        rows[sought] = np.where(passed.any(axis=1), passed.argmax(axis=1), -1)
    return list(rows.tolist())


def examine_ids(
    cells: pa.Array, missing: MissingCodes, mark: str, chunk: FileChunk
) -> Examined | None:
    """Examine integer labels without listing the distinct ones. None if some cell is not one."""
    from betahat.sources.csv.spellings import Shapes, matches, read_matching

    shapes = Shapes.of(cells)
    indices = np.flatnonzero(~matches(shapes.distinct, _PLAIN_INTEGER))
    others = (shapes.distinct[index].as_py() for index in indices)
    # A shape with a digit stands for other cells than itself.
    if not all(text in missing.spellings and "1" not in text for text in others):
        return None
    values = missing.blanked(read_matching(shapes, _PLAIN_INTEGER))
    (examined,) = examine_floats(values[None], mark, chunk)
    if examined and examined[0].filled:
        # The first cell that is not a date is the first of all.
        examined[0].firsts["integer"] = examined[0].firsts["dmy"]
    return examined


def examine_dates(cells: pa.Array, chunk: FileChunk) -> Examined:
    """Examine a column that Arrow parsed as ISO dates."""
    days = np.asarray(arrow_column(cells))
    present = days == days
    filled = int(np.count_nonzero(present))
    evidence = Evidence(filled, Counter(dict.fromkeys(DATE_ORDERS, filled)))
    if filled:
        row = int(present.argmax())
        evidence.firsts = dict.fromkeys(
            DECIMAL_MARKS, Cell(str(np.datetime64(int(days[row] // 1), "D")), chunk, row)
        )
        evidence.lengths = {0}
    return evidence, dict.fromkeys(DATE_ORDERS, days)


def examine_text(
    cells: pa.DictionaryArray, missing: MissingCodes, use: Use, chunk: FileChunk
) -> Examined:
    """Examine a column of text. All the work is done on its distinct values."""
    codes = dictionary_codes(cells.indices)
    levels = set(use.levels)
    texts = _except_levels(str.strip, cells.dictionary.to_pylist(), levels)
    counts = np.bincount(codes, minlength=len(texts))
    blank = missing.among(cells.dictionary, texts) - levels | {""}
    filled = are_filled(texts, blank)
    evidence = Evidence(int(counts[filled].sum()))
    evidence.n_na = int(counts[texts.index("NA")]) if "NA" in texts else 0

    def first(where: Bools) -> Cell:
        row = int(where[codes].argmax())
        return Cell(texts[codes[row]], chunk, row)

    readings: dict[str, Array] = dict.fromkeys(READINGS, np.full(len(texts), np.nan))
    if any(map(_DIGIT.search, texts)):
        readings = _parse_distinct(cells.dictionary, texts, filled, evidence, first)
        if use.as_labels:
            evidence.firsts |= _label_clues(cells.dictionary, filled, first)
    elif filled.any():
        evidence.lengths = {0}
    parsed = np.zeros(len(texts), bool)
    for reading, values in readings.items():
        taken = values == values
        parsed |= taken
        evidence.read[reading] = int(counts[taken].sum())
        if (filled & ~taken).any():
            evidence.firsts[reading] = first(filled & ~taken)
    if "month only" in evidence.firsts:
        from betahat.sources.csv.spellings import is_season

        evidence.read["season"] = int(counts[list(map(is_season, texts))].sum())
    evidence.fractional = {m for m in DECIMAL_MARKS if readings[m].dtype.kind == "f" and texts}
    evidence.values = {texts[index] for index in np.flatnonzero(parsed)[:MOST_DISTINCT]}
    composed = _except_levels(partial(unicodedata.normalize, "NFC"), texts, levels)
    labels = [None if text in blank else text for text in composed]
    for index in np.flatnonzero(~parsed)[:MOST_DISTINCT]:
        if word := labels[index]:
            evidence.words[word] += int(counts[index])
    columns: dict[str, Column] = {"text": Labels(codes, texts).renamed(labels)}
    for reading, values in readings.items():
        if reading not in evidence.firsts:
            columns[reading] = values[codes]
    return evidence, columns


def _except_levels(change: Callable[[str], str], texts: list[str], levels: set[Label]) -> list[str]:
    """Apply a change to all cells but those that are a model's levels as they stand."""
    if not levels:
        return list(map(change, texts))
    return [text if text in levels else change(text) for text in texts]


def _label_clues(
    distinct: pa.Array, filled: Bools, first: Callable[[Bools], Cell]
) -> dict[str, Cell]:
    """Find labels that would change their spelling, or merge with others, if read as numbers."""
    from betahat.sources.csv.spellings import trimmed

    cells = trimmed(distinct)
    clues = {clue: cells.matches(pattern) & filled for clue, pattern in _LABEL_CLUES.items()}
    clues["nonstandard"] = ~cells.matches(_PLAIN_NUMBER) & filled
    return {clue: first(where) for clue, where in clues.items() if where.any()}


def _parse_distinct(
    distinct: pa.Array,
    texts: list[str],
    filled: Bools,
    evidence: Evidence,
    first: Callable[[Bools], Cell],
) -> dict[str, Array]:
    """Parse distinct cells as numbers and dates, noting the ambiguous ones in `evidence`."""
    from betahat.sources.csv import spellings

    cells = spellings.trimmed(distinct)
    readings = {mark: spellings.read_numbers(cells, mark) for mark in DECIMAL_MARKS}
    numeric = filled & ~(np.isnan(readings["."]) & np.isnan(readings[","]))
    clues = {"ambiguous mark": (readings["."] < readings[","]) | (readings["."] > readings[","])}
    for mark, other in (".,", ",.") if numeric.any() else ():
        clues[f"grouped{mark}"] = cells.matches(f"[{other}]") & numeric
    for clue, pattern in _MARK_CLUES.items() if numeric.any() else ():
        clues[clue] = cells.matches(pattern) & numeric
    readings["dmy"] = readings["mdy"] = np.full(len(texts), np.nan)
    if (filled & ~numeric).any():
        dates = spellings.read_dates(cells)
        readings["dmy"], readings["mdy"], clues["short year"], clues["month only"] = dates
        # Nobody writes the month first with dots.
        dotted = cells.matches(r"^\d\d?\.\d") & ~np.isnan(readings["dmy"])
        clues["ambiguous order"] = (np.abs(readings["dmy"] - readings["mdy"]) > 0) & ~dotted
    evidence.firsts |= {clue: first(where) for clue, where in clues.items() if where.any()}

    signs = spellings.read_signs(cells)
    for code, sign in enumerate(["", *signs.labels], -1):
        if (signed := (signs.codes == code) & numeric & (readings["."] != 0)).any():
            evidence.signs[str(sign)] = first(signed)
    long = cells.matches(r"^\d{16,}$")
    evidence.lengths = {len(texts[index]) for index in np.flatnonzero(long)}
    evidence.lengths |= {0} if (filled & ~long).any() else set()

    read: dict[str, Array] = {r: np.where(filled, values, np.nan) for r, values in readings.items()}
    return read | {mark: _whole_if_possible(read[mark], texts) for mark in DECIMAL_MARKS}


def _whole_if_possible(values: Floats, texts: list[str]) -> Array:
    """Give whole numbers as int64, or else as floats that keep the digits of 64-bit integers."""
    missing = np.isnan(values)
    if (values != np.rint(values))[~missing].any():
        return values
    if not has_long_integers(values):
        return values if missing.any() else values.astype(np.int64)
    try:
        whole = integer_array([0 if gap else int(x) for x, gap in zip(texts, missing, strict=True)])
    except ValueError:  # as for 1e20
        return values
    if whole is None:
        return values
    return whole if whole.dtype == np.int64 and not missing.any() else with_gaps(whole, missing)
