"""From a column's evidence to its one reading, or to a refusal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from betahat.errors import DataError
from betahat.levels import ANSWERS
from betahat.sources.batch import Column, Field, Kind, Labels
from betahat.sources.numpy_columns import relabel
from betahat.sources.options import Options, how_to_set
from betahat.sources.stored import BOOLEANS
from betahat.sources.text.survey import MARKS, ORDERS, Cell, Evidence, is_mark, is_no_number

_WITH_UNIT = re.compile(r"[-+]?\d[\d,]*(\.\d+)?\s*([^\W\d_][\w/²³]*\.?|°\w?)")
_OPEN_ENDED = re.compile(r"(?i)\d+ ?(?:\+|plus|(?:or )?more|or (?:less|fewer))|[<>≤≥]=? ?\d+")
_FEW_LEVELS = 12
_POINTED = {"$", "£"}  # currencies that are written with a decimal point
# Characters that word processors and web pages put in, and that a reader cannot tell apart.
_LOOKALIKES = str.maketrans("\u2018’“”–—\u2011", "''\"\"---", "\u200b\ufeff\xad\0")


@dataclass(frozen=True, eq=False)
class Case:
    """All that bears on how a column is read."""

    name: str
    evidence: Evidence
    expected: Kind | None
    options: Options
    decimal: str  # the file's mark
    from_sheet: bool


def likeliest(case: Case) -> str:
    """Choose the reading that the evidence favours, whether or not every cell allows it."""
    evidence, options = case.evidence, case.options
    marks = [options.decimal] if options.decimal else sorted(MARKS, key=case.decimal.__ne__)
    orders = [options.dates] if options.dates else list(ORDERS)
    if case.expected in ("number", "date"):
        return max(marks if case.expected == "number" else orders, key=evidence.read.__getitem__)
    if case.expected == "text" or (not evidence.filled and (evidence.words or case.expected)):
        return "text"
    # Cells that only the other mark or order reads still show that the column is not text.
    most = max(MARKS + ORDERS, key=evidence.read.__getitem__)
    measured = sum(bool(re.search(r"\d[.,]\d*[1-9]", str(value))) for value in evidence.values)
    varied = len(evidence.values) > max(2 * len(evidence.words), 4)
    varied |= measured > len(evidence.words)
    if 2 * evidence.read[most] < evidence.filled and not varied:
        return "text"
    if _is_long_code(evidence) or _is_binned(evidence) or _is_seasons(evidence):
        return "text"
    return max(marks if most in MARKS else orders, key=evidence.read.__getitem__)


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
    # A value may be there twice, as a number and as text.
    few = len({str(value).removesuffix(".0") for value in evidence.values}) <= _FEW_LEVELS
    return bool(words) and ends and few


def proven_mark(evidence: Evidence) -> str | None:
    """Return the decimal mark, if the column is numbers under one alone."""
    possible = [mark for mark in MARKS if mark not in evidence.firsts]
    return possible[0] if len(possible) == 1 else None


def objection(case: Case, reading: str, decimal_is_sure: bool) -> DataError | None:
    """Find what stands against a reading."""
    name, evidence = case.name, case.evidence
    firsts = evidence.firsts
    as_text = f"To read the column as categories, use {how_to_set('text', name)}."
    if reading == "text":
        if case.expected or not _has_unit(evidence):
            return None
        return DataError(
            f"Column {name!r} holds numbers with a unit, such as {_at(firsts['.'])}. "
            f"Remove the unit. {as_text}"
        )
    if reading in firsts:
        cell, sort = firsts[reading], "numbers" if reading in MARKS else "dates"
        fault = f"Column {name!r} {'must hold' if case.expected else 'holds'} {sort}, but has"
        if way_around := cell.place.way_around():
            return DataError(f"{fault} {_at(cell)}. {way_around} Otherwise correct that cell.")
        return DataError(
            f"{fault} {_at(cell)}. Correct or empty that cell, or count it as missing with "
            f"{how_to_set('missing', cell.text[:60])}. {'' if case.expected else as_text}".strip()
        )
    if reading in ORDERS:
        if "orders" not in firsts or case.options.dates or firsts.keys() & ORDERS:
            return None
        return DataError(
            f"Column {name!r} has the date {_at(firsts['orders'])}, which may have the day or "
            f"the month first. Say which with {how_to_set('dates', 'dmy')} (or 'mdy')."
        )
    if doubt := _doubtful_mark(case, reading, decimal_is_sure):
        other = "," if reading == "." else "."
        return DataError(
            f"Column {name!r} has {_at(doubt[0])}, where {doubt[1]!r} may mark thousands or "
            f"decimals. Name the decimal mark with {how_to_set('decimal', reading)} (or {other!r})."
        )
    # A number with no sign is in its column's currency, but 5 among percentages is unclear.
    signs = [cell for sign, cell in evidence.signs.items() if sign or "%" in evidence.signs]
    if len(signs) > 1:
        return DataError(
            f"Column {name!r} mixes units: it has {_at(signs[0])} and {_at(signs[1])}. "
            "Write them all in one unit."
        )
    return None


def _doubtful_mark(case: Case, reading: str, decimal_is_sure: bool) -> tuple[Cell, str] | None:
    """Find a cell whose mark may as well be meant the other way, and that mark."""
    firsts, signs = case.evidence.firsts, case.evidence.signs
    settled = decimal_is_sure or bool(proven_mark(case.evidence))
    if case.from_sheet and not case.options.decimal and f"grouped{reading}" in firsts:
        settled = reading == "." and ("two marks" in firsts or bool(signs.keys() & _POINTED))
    if settled or "marks" not in firsts:
        return None
    if grouped := firsts.get(f"grouped{reading}"):
        return grouped, "," if reading == "." else "."
    # Few prices have three decimals, and nobody writes 1.200 beside 950 to mean 1.2.
    priced = bool(signs.keys() - {"", "%"} - _POINTED)
    thousands = priced or firsts.keys() >= {"padded", "hundreds"}
    return (firsts["marks"], ".") if thousands and reading == "." and not case.from_sheet else None


def _at(cell: Cell) -> str:
    return f"{cell.text[:60]!r} in {cell.place.name()}"


def _has_unit(evidence: Evidence) -> bool:
    """Whether the words are measurements in one unit, as opposed to levels like 2D and 3D."""
    found = [match for match in map(_WITH_UNIT.fullmatch, evidence.words) if match]
    if 2 * len(found) <= len(evidence.words) or len({match[2] for match in found}) > 1:
        return False
    return len(found) > _FEW_LEVELS or (len(found) > 2 and any(match[1] for match in found))


def remarks(case: Case, reading: str) -> list[str]:
    """Say what was decided about a column that its reader might not assume."""
    if reading in MARKS and "%" in case.evidence.signs:
        return [f"Percentages in {case.name!r} are read as fractions: 5% is 0.05."]
    if reading in ORDERS and "century" in case.evidence.firsts:
        return [f"Two-digit years in {case.name!r} are read as 1969 to 2068."]
    if reading == "text" and not case.expected and _is_long_code(case.evidence):
        return [f"Column {case.name!r} is read as text, to keep all its digits."]
    if reading != "text":
        return []
    notes = [
        f"In {case.name!r}, {word!r} is read as {usual!r}."
        for word, usual in _usual_spellings(case.evidence).items()
        if word.lower() not in ANSWERS
    ][:3]
    if not case.expected and case.evidence.values and _is_binned(case.evidence):
        notes.append(f"Column {case.name!r} is read as categories, as it has an open-ended one.")
    return notes + _missing_remarks(case)


def _missing_remarks(case: Case) -> list[str]:
    """Point out a level that may mean missing, and a missing value that may be a level."""
    evidence, notes = case.evidence, []
    marks = [word for word in evidence.words if is_mark(word)]
    if "?" in marks or len(marks) == 1 < len(evidence.words):
        mark = "?" if "?" in marks else marks[0]
        notes.append(
            f"In {case.name!r}, {mark!r} is read as a level. If it means missing, use "
            f"{how_to_set('missing', mark)}."
        )
    if case.options.missing is None and evidence.words and 4 * evidence.n_na > evidence.filled:
        notes.append(
            f"In {case.name!r}, 'NA' is read as missing. If it is a level, use "
            f"{how_to_set('missing', '')}."
        )
    return notes


def _usual_spellings(evidence: Evidence) -> dict[str, str]:
    """Map words to their usual form, if they differ only in typography, or as yes and YES do."""

    def key(word: str) -> str:
        plain = " ".join(word.translate(_LOOKALIKES).split())
        return plain.lower() if plain.lower() in ANSWERS else plain

    # Of several spellings, the capitalised one wins, and then the commonest.
    ranked = sorted(evidence.words, key=lambda word: (word.istitle(), evidence.words[word], word))
    usual = {key(word): word for word in ranked}
    return {word: usual[key(word)] for word in ranked if usual[key(word)] != word}


@dataclass(frozen=True, eq=False)
class Form:
    """A column's final type, which only its last row settles."""

    field: Field
    floats: bool
    spelling: Mapping[str, str]  # the usual one, for words that have several

    def apply(self, column: Column) -> Column:
        """Bring one run of the column to this form."""
        if not isinstance(column, Labels):
            return column.astype(np.float64, copy=False) if self.floats else column
        if self.field.kind == "boolean":
            truths = [str(label).lower() == "true" for label in column.labels]
            return Labels(np.array([*truths, -1], np.int8)[column.codes], BOOLEANS)
        if self.spelling:
            column = relabel(column, [self.spelling.get(str(x), x) for x in column.labels])
        return Labels(column.codes, column.labels, typed=True)


def final_form(case: Case, reading: str) -> Form:
    """Describe the column that a reading gives."""
    evidence = case.evidence
    if reading != "text":
        kind: Kind = "number" if reading in MARKS else "date"
        return Form(Field(kind, typed=True), kind == "date" or reading in evidence.fractional, {})
    truths = {word.lower() for word in evidence.words} <= {"true", "false"} and not evidence.values
    kind = "boolean" if truths and case.expected != "text" else "text"
    return Form(Field(kind, typed=True), False, _usual_spellings(evidence))
