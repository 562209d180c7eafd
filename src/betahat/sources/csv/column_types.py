"""Choose a column's type from the evidence of its cells, or refuse it as ambiguous."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from betahat.base.errors import DataError
from betahat.base.levels import ANSWERS, FEW_LEVELS, loose_text, spelling_key
from betahat.sources.batch import Column, Convention, Field, Kind, Labels, Use, has_long_integers
from betahat.sources.csv.evidence import DATE_ORDERS, DECIMAL_MARKS, READINGS, Cell, Evidence
from betahat.sources.csv.missing import is_no_number, is_punctuation
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.frames.stored import BOOLEANS

_WITH_UNIT = re.compile(r"[-+]?\d[\d,]*(\.\d+)?\s*([^\W\d_][\w/²³]*\.?|°\w?)")
_OPEN_ENDED = re.compile(r"(?i)\d+ ?(?:\+|plus|(?:or )?more|or (?:less|fewer))|[<>≤≥]=? ?\d+")
_POINT_CURRENCIES = {"$", "£"}  # currencies that are written with a decimal point


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A column of a text file, with everything that decides its type."""

    name: str
    evidence: Evidence
    expected: Kind | None
    use: Use
    options: Options
    decimal: str  # the file's mark
    from_sheet: bool

    @property
    def order(self) -> str | None:
        """The order of day and month that was given, or else that the model was fitted with."""
        return self.options.dates or (self.use.convention or Convention()).dates


def likeliest_reading(column: TextColumn) -> str:
    """Choose the reading that the evidence favours, whether or not every cell allows it."""
    reading = _best_reading(column)
    if column.use.as_labels and reading != "text" and _loses_labels(column, reading):
        return "text"
    return reading


def _loses_labels(column: TextColumn, reading: str) -> bool:
    """Whether labels read as numbers or dates would be refused, merged or spelled otherwise."""
    firsts = column.evidence.firsts
    if reading in firsts or ("over 15 digits" in firsts and reading in column.evidence.fractional):
        return True
    if column.expected:
        return False  # the model's levels are numbers or dates
    if reading in DATE_ORDERS:
        return "month only" in firsts
    clues = {"nonstandard", "ambiguous mark", f"grouped{reading}"}
    return bool(firsts.keys() & clues) or firsts.keys() >= {"integer", "ends in .0"}


def _best_reading(column: TextColumn) -> str:
    evidence, options = column.evidence, column.options
    marks = _preferring(column.decimal, options.decimal, DECIMAL_MARKS)
    orders = _preferring(column.order, options.dates, DATE_ORDERS)
    if column.expected in ("number", "date"):
        return max(marks if column.expected == "number" else orders, key=evidence.read.__getitem__)
    if column.expected == "text" or (not evidence.filled and (evidence.words or column.expected)):
        return "text"
    # Cells that only the other mark or order reads still show that the column is not text.
    most = max(READINGS, key=evidence.read.__getitem__)
    if 2 * evidence.read[most] < evidence.filled and not _is_varied(evidence):
        return "text"
    if _is_long_code(evidence) or _is_binned(evidence) or _is_seasons(evidence):
        return "text"
    return max(marks if most in DECIMAL_MARKS else orders, key=evidence.read.__getitem__)


def _preferring(usual: str | None, given: str | None, readings: tuple[str, ...]) -> list[str]:
    """List the readings allowed: the one `given` as an option, or else all, the usual one first."""
    return [given] if given else sorted(readings, key=lambda reading: reading != usual)


def _is_varied(evidence: Evidence) -> bool:
    """Whether its numbers or dates, though fewer than its words, are too varied to be levels."""
    measured = sum(bool(re.search(r"\d[.,]\d*[1-9]", value)) for value in evidence.values)
    return len(evidence.values) > max(2 * len(evidence.words), 4) or measured > len(evidence.words)


def _is_long_code(evidence: Evidence) -> bool:
    """Whether it holds identifiers that neither integers nor floats would keep whole."""
    return len(evidence.lengths) == 1 and 0 not in evidence.lengths and bool(evidence.fractional)


def _is_seasons(evidence: Evidence) -> bool:
    """Whether what might be months are all pairs of years, such as 2010-11 and 2011-12."""
    return evidence.read["season"] == evidence.filled > 0


def _is_binned(evidence: Evidence) -> bool:
    """Whether it holds a few counts with an open end that recurs, such as 0, 1, 2 and 3+."""
    words = {word: count for word, count in evidence.words.items() if not is_no_number(word)}
    ends = all(count > 1 and _OPEN_ENDED.fullmatch(word) for word, count in words.items())
    if not (words and ends):
        return False
    return len({value.removesuffix(".0") for value in evidence.values}) <= FEW_LEVELS


def proven_mark(evidence: Evidence) -> str | None:
    """Return the decimal mark, if only one of the two parses every cell."""
    possible = [mark for mark in DECIMAL_MARKS if mark not in evidence.firsts]
    return possible[0] if len(possible) == 1 else None


def reading_error(column: TextColumn, reading: str, decimal_is_sure: bool) -> DataError | None:
    """Return the error for a reading that some cell contradicts, or that is ambiguous."""
    name, evidence = column.name, column.evidence
    firsts = evidence.firsts
    as_text = f"To read the column as categories, use {how_to_set('text', name)}."
    if reading == "text":
        if column.expected or column.use.as_labels or not _has_unit(evidence):
            return None
        return DataError(
            f"Column {name!r} holds numbers with a unit, such as {firsts['.']}. "
            f"Remove the unit. {as_text}"
        )
    if reading in firsts:
        cell, kind = firsts[reading], "numbers" if reading in DECIMAL_MARKS else "dates"
        fault = f"Column {name!r} {'must hold' if column.expected else 'holds'} {kind}, but has"
        if advice := cell.chunk.how_to_skip(cell.row):
            return DataError(f"{fault} {cell}. {advice} Otherwise correct that cell.")
        return DataError(
            f"{fault} {cell}. Correct or empty that cell, or count it as missing with "
            f"{how_to_set('missing', cell.text[:60])}. {'' if column.expected else as_text}".strip()
        )
    if reading in DATE_ORDERS:
        if "ambiguous order" not in firsts or column.order or firsts.keys() & DATE_ORDERS:
            return None
        return DataError(
            f"Column {name!r} has the date {firsts['ambiguous order']}, which may have the day "
            f"or the month first. Say which with {how_to_set('dates', 'dmy')} (or 'mdy')."
        )
    if ambiguous := _ambiguous_mark(column, reading, decimal_is_sure):
        other = "," if reading == "." else "."
        return DataError(
            f"Column {name!r} has {ambiguous[0]}, where {ambiguous[1]!r} may mark thousands or "
            f"decimals. Name the decimal mark with {how_to_set('decimal', reading)} (or {other!r})."
        )
    # A number with no sign is in its column's currency, but 5 among percentages is unclear.
    signs = [cell for sign, cell in evidence.signs.items() if sign or "%" in evidence.signs]
    if len(signs) > 1:
        return DataError(
            f"Column {name!r} mixes units: it has {signs[0]} and {signs[1]}. "
            "Write them all in one unit."
        )
    return None


def _ambiguous_mark(
    column: TextColumn, reading: str, decimal_is_sure: bool
) -> tuple[Cell, str] | None:
    """Find a cell whose point or comma could mark either thousands or decimals, and that mark."""
    firsts, signs = column.evidence.firsts, column.evidence.signs
    settled = decimal_is_sure or bool(proven_mark(column.evidence))
    if column.from_sheet and not column.options.decimal and f"grouped{reading}" in firsts:
        point_shown = "two marks" in firsts or bool(signs.keys() & _POINT_CURRENCIES)
        settled = reading == "." and point_shown
    if settled or "ambiguous mark" not in firsts:
        return None
    if grouped := firsts.get(f"grouped{reading}"):
        return grouped, "," if reading == "." else "."
    # Few prices have three decimals, and nobody writes 1.200 beside 950 to mean 1.2.
    priced = bool(signs.keys() - {"", "%"} - _POINT_CURRENCIES)
    thousands = priced or firsts.keys() >= {"like 1.200", "like 950"}
    is_doubtful = thousands and reading == "." and not column.from_sheet
    return (firsts["ambiguous mark"], ".") if is_doubtful else None


def _has_unit(evidence: Evidence) -> bool:
    """Whether the words are measurements in one unit, as opposed to levels like 2D and 3D."""
    found = [match for match in map(_WITH_UNIT.fullmatch, evidence.words) if match]
    if 2 * len(found) <= len(evidence.words) or len({match[2] for match in found}) > 1:
        return False
    return len(found) > FEW_LEVELS or (len(found) > 2 and any(match[1] for match in found))


def reading_notes(column: TextColumn, reading: str) -> list[str]:
    """Write notes on any decisions about a column that the user might not expect."""
    if reading in DECIMAL_MARKS and "%" in column.evidence.signs:
        return [f"Percentages in {column.name!r} are read as fractions: 5% is 0.05."]
    if reading in DATE_ORDERS and "short year" in column.evidence.firsts:
        return [f"Two-digit years in {column.name!r} are read as 1969 to 2068."]
    if reading == "text" and column.use.as_labels and (pair := _equal_in_value(column)):
        return [f"In {column.name!r}, {pair[0]!r} and {pair[1]!r} are read as two labels."]
    if reading == "text" and not column.expected and _is_long_code(column.evidence):
        return [f"Column {column.name!r} is read as text, to keep all its digits."]
    if reading != "text":
        return []
    notes = [
        f"In {column.name!r}, {word!r} is read as {usual!r}."
        for word, usual in _usual_spellings(column).items()
        if word.lower() not in ANSWERS
    ][:3]
    if not column.expected and column.evidence.values and _is_binned(column.evidence):
        notes.append(f"Column {column.name!r} is read as categories, as it has an open-ended one.")
    return notes if column.expected else notes + _missing_notes(column)


def _equal_in_value(column: TextColumn) -> tuple[str, str] | None:
    """Find two labels that would be one number, when a model is fitted."""
    firsts: dict[str, str] = {}
    for text in () if column.expected else sorted(column.evidence.values):
        if (other := firsts.setdefault(loose_text(text, numeric=True), text)) != text:
            return other, text
    return None


def _missing_notes(column: TextColumn) -> list[str]:
    """Point out a level that may mean missing, and a missing value that may be a level."""
    evidence, notes = column.evidence, []
    marks = [] if _is_numeric_labels(column) else list(filter(is_punctuation, evidence.words))
    if "?" in marks or len(marks) == 1 < len(evidence.words):
        mark = "?" if "?" in marks else marks[0]
        notes.append(
            f"In {column.name!r}, {mark!r} is read as a level. If it means missing, use "
            f"{how_to_set('missing', mark)}."
        )
    if column.options.missing is None and evidence.words and 4 * evidence.n_na > evidence.filled:
        notes.append(
            f"In {column.name!r}, 'NA' is read as missing. If it is a level, use "
            f"{how_to_set('missing', '')}."
        )
    return notes


def _is_numeric_labels(column: TextColumn) -> bool:
    """Whether a column is numbers or dates kept as text for labels, so that "-" is missing."""
    evidence = column.evidence
    most = max(evidence.read[reading] for reading in READINGS)
    return column.use.as_labels and most == evidence.filled > 0


def _usual_spellings(column: TextColumn) -> dict[str, str]:
    """Map words to their usual form, if they differ only in typography, or as yes and YES do."""
    # Of several spellings, a model's level wins, then the capitalised one, then the commonest.
    words = column.evidence.words
    levels = dict.fromkeys(level for level in column.use.levels if isinstance(level, str))
    ranked = sorted(words.keys() - levels, key=lambda word: (word.istitle(), words[word], word))
    usual = {spelling_key(word): word for word in (*ranked, *levels)} if ranked else {}
    return {word: usual[spelling_key(word)] for word in ranked if usual[spelling_key(word)] != word}


@dataclass(frozen=True, eq=False)
class ColumnType:
    """A column's final type, which is known only after its last row."""

    field: Field
    floats: bool
    spelling: Mapping[str, str | None]  # maps a variant to its usual spelling, or to missing

    def apply(self, values: Column) -> Column:
        """Convert one batch of the column to this type."""
        if not isinstance(values, Labels):
            if not self.floats or values.dtype.kind == "f":
                return values
            return values.astype(np.longdouble if has_long_integers(values) else np.float64)
        if self.field.kind == "boolean":
            truths = [str(label).lower() == "true" for label in values.labels]
            return Labels(np.array([*truths, -1], np.int8)[values.codes], BOOLEANS)
        if self.spelling:
            values = values.renamed(self.spelling.get(str(x), x) for x in values.labels)
        return Labels(values.codes, values.labels, typed=True)


def final_type(column: TextColumn, reading: str, of_file: Convention) -> ColumnType:
    """Give the type that a reading leads to. `of_file` is the convention shared by all columns."""
    evidence = column.evidence
    convention = of_file if reading in DECIMAL_MARKS else Convention(of_file.missing)
    if reading in DATE_ORDERS and (column.order or evidence.firsts.keys() & DATE_ORDERS):
        convention = replace(convention, dates=reading)
    field = Field("text", typed=True, convention=None if convention == Convention() else convention)
    if reading in DECIMAL_MARKS:
        return ColumnType(replace(field, kind="number"), reading in evidence.fractional, {})
    if reading in DATE_ORDERS:
        return ColumnType(replace(field, kind="date"), True, {})
    if _is_numeric_labels(column):
        missing = evidence.words.keys() - set(column.use.levels)
        return ColumnType(field, False, dict.fromkeys(missing))
    truths = {word.lower() for word in evidence.words} <= {"true", "false"} and not evidence.values
    kind: Kind = "boolean" if truths and column.expected != "text" else "text"
    return ColumnType(replace(field, kind=kind), False, _usual_spellings(column))
