"""From a column's evidence to its one reading, or to a refusal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from betahat.base.errors import DataError
from betahat.base.levels import ANSWERS, FEW_LEVELS, loose_text
from betahat.sources.batch import Column, Convention, Field, Kind, Labels, Use
from betahat.sources.csv.evidence import MARKS, ORDERS, Cell, Evidence
from betahat.sources.csv.missing import is_mark, is_no_number
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.frames.stored import BOOLEANS

_WITH_UNIT = re.compile(r"[-+]?\d[\d,]*(\.\d+)?\s*([^\W\d_][\w/²³]*\.?|°\w?)")
_OPEN_ENDED = re.compile(r"(?i)\d+ ?(?:\+|plus|(?:or )?more|or (?:less|fewer))|[<>≤≥]=? ?\d+")
_POINTED = {"$", "£"}  # currencies that are written with a decimal point
# Characters that word processors and web pages put in, and that a reader cannot tell apart.
_LOOKALIKES = str.maketrans("\u2018’“”–—\u2011", "''\"\"---", "\u200b\ufeff\xad\0")


@dataclass(frozen=True, eq=False)
class Case:
    """All that bears on how a column is read."""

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


def likeliest(case: Case) -> str:
    """Choose the reading that the evidence favours, whether or not every cell allows it."""
    reading = _best_reading(case)
    if case.use.as_labels and reading != "text" and _loses_labels(case, reading):
        return "text"
    return reading


def _loses_labels(case: Case, reading: str) -> bool:
    """Whether labels read as numbers or dates would be refused, merged or spelled otherwise."""
    firsts = case.evidence.firsts
    if reading in firsts or ("long" in firsts and reading in case.evidence.fractional):
        return True
    if case.expected:
        return False  # the model's levels are numbers or dates
    if reading in ORDERS:
        return "month" in firsts
    doubts = {"respelled", "marks", f"grouped{reading}"}
    return bool(firsts.keys() & doubts) or firsts.keys() >= {"bare whole", "point zero"}


def _best_reading(case: Case) -> str:
    evidence, options = case.evidence, case.options
    marks = [options.decimal] if options.decimal else sorted(MARKS, key=case.decimal.__ne__)
    orders = [options.dates] if options.dates else sorted(ORDERS, key=lambda o: o != case.order)
    if case.expected in ("number", "date"):
        return max(marks if case.expected == "number" else orders, key=evidence.read.__getitem__)
    if case.expected == "text" or (not evidence.filled and (evidence.words or case.expected)):
        return "text"
    # Cells that only the other mark or order reads still show that the column is not text.
    most = max(MARKS + ORDERS, key=evidence.read.__getitem__)
    if 2 * evidence.read[most] < evidence.filled and not _is_varied(evidence):
        return "text"
    if _is_long_code(evidence) or _is_binned(evidence) or _is_seasons(evidence):
        return "text"
    return max(marks if most in MARKS else orders, key=evidence.read.__getitem__)


def _is_varied(evidence: Evidence) -> bool:
    """Whether its values, though fewer than its words, are too diverse to be among levels."""
    measured = sum(bool(re.search(r"\d[.,]\d*[1-9]", str(value))) for value in evidence.values)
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
    # A value may be there twice, as a number and as text.
    return len({str(value).removesuffix(".0") for value in evidence.values}) <= FEW_LEVELS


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
        if case.expected or case.use.as_labels or not _has_unit(evidence):
            return None
        return DataError(
            f"Column {name!r} holds numbers with a unit, such as {firsts['.']}. "
            f"Remove the unit. {as_text}"
        )
    if reading in firsts:
        cell, sort = firsts[reading], "numbers" if reading in MARKS else "dates"
        fault = f"Column {name!r} {'must hold' if case.expected else 'holds'} {sort}, but has"
        if advice := cell.chunk.how_to_skip(cell.row):
            return DataError(f"{fault} {cell}. {advice} Otherwise correct that cell.")
        return DataError(
            f"{fault} {cell}. Correct or empty that cell, or count it as missing with "
            f"{how_to_set('missing', cell.text[:60])}. {'' if case.expected else as_text}".strip()
        )
    if reading in ORDERS:
        if "orders" not in firsts or case.order or firsts.keys() & ORDERS:
            return None
        return DataError(
            f"Column {name!r} has the date {firsts['orders']}, which may have the day or "
            f"the month first. Say which with {how_to_set('dates', 'dmy')} (or 'mdy')."
        )
    if doubt := _doubtful_mark(case, reading, decimal_is_sure):
        other = "," if reading == "." else "."
        return DataError(
            f"Column {name!r} has {doubt[0]}, where {doubt[1]!r} may mark thousands or "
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


def _has_unit(evidence: Evidence) -> bool:
    """Whether the words are measurements in one unit, as opposed to levels like 2D and 3D."""
    found = [match for match in map(_WITH_UNIT.fullmatch, evidence.words) if match]
    if 2 * len(found) <= len(evidence.words) or len({match[2] for match in found}) > 1:
        return False
    return len(found) > FEW_LEVELS or (len(found) > 2 and any(match[1] for match in found))


def remarks(case: Case, reading: str) -> list[str]:
    """Say what was decided about a column that its reader might not assume."""
    if reading in MARKS and "%" in case.evidence.signs:
        return [f"Percentages in {case.name!r} are read as fractions: 5% is 0.05."]
    if reading in ORDERS and "century" in case.evidence.firsts:
        return [f"Two-digit years in {case.name!r} are read as 1969 to 2068."]
    if reading == "text" and case.use.as_labels and (pair := _equal_in_value(case)):
        return [f"In {case.name!r}, {pair[0]!r} and {pair[1]!r} are read as two labels."]
    if reading == "text" and not case.expected and _is_long_code(case.evidence):
        return [f"Column {case.name!r} is read as text, to keep all its digits."]
    if reading != "text":
        return []
    notes = [
        f"In {case.name!r}, {word!r} is read as {usual!r}."
        for word, usual in _usual_spellings(case).items()
        if word.lower() not in ANSWERS
    ][:3]
    if not case.expected and case.evidence.values and _is_binned(case.evidence):
        notes.append(f"Column {case.name!r} is read as categories, as it has an open-ended one.")
    return notes if case.expected else notes + _missing_remarks(case)


def _equal_in_value(case: Case) -> tuple[str, str] | None:
    """Find two labels that would be one number, when a model is fitted."""
    firsts: dict[str, str] = {}
    for text in () if case.expected else sorted(map(str, case.evidence.values)):
        if (other := firsts.setdefault(loose_text(text, numeric=True), text)) != text:
            return other, text
    return None


def _missing_remarks(case: Case) -> list[str]:
    """Point out a level that may mean missing, and a missing value that may be a level."""
    evidence, notes = case.evidence, []
    marks = [word for word in evidence.words if is_mark(word) and not _holds_figures(case)]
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


def _holds_figures(case: Case) -> bool:
    """Whether a column is text only to keep its labels, so that a mark among them is missing."""
    evidence = case.evidence
    most = max(evidence.read[reading] for reading in MARKS + ORDERS)
    return case.use.as_labels and most == evidence.filled > 0


def _usual_spellings(case: Case) -> dict[str, str]:
    """Map words to their usual form, if they differ only in typography, or as yes and YES do."""

    def key(word: str) -> str:
        plain = " ".join(word.translate(_LOOKALIKES).split())
        return plain.lower() if plain.lower() in ANSWERS else plain

    # Of several spellings, a model's level wins, then the capitalised one, then the commonest.
    words = case.evidence.words
    levels = dict.fromkeys(level for level in case.use.levels if isinstance(level, str))
    ranked = sorted(words.keys() - levels, key=lambda word: (word.istitle(), words[word], word))
    usual = {key(word): word for word in (*ranked, *levels)} if ranked else {}
    return {word: usual[key(word)] for word in ranked if usual[key(word)] != word}


@dataclass(frozen=True, eq=False)
class Form:
    """A column's final type, which only its last row settles."""

    field: Field
    floats: bool
    spelling: Mapping[str, str | None]  # the usual one, for words that have several, or missing

    def apply(self, column: Column) -> Column:
        """Bring one run of the column to this form."""
        if not isinstance(column, Labels):
            return column.astype(np.float64, copy=False) if self.floats else column
        if self.field.kind == "boolean":
            truths = [str(label).lower() == "true" for label in column.labels]
            return Labels(np.array([*truths, -1], np.int8)[column.codes], BOOLEANS)
        if self.spelling:
            column = column.renamed(self.spelling.get(str(x), x) for x in column.labels)
        return Labels(column.codes, column.labels, typed=True)


def final_form(case: Case, reading: str, of_file: Convention) -> Form:
    """Describe the column that a reading gives. `of_file` is what holds for all columns."""
    evidence = case.evidence
    convention = of_file if reading in MARKS else Convention(of_file.missing)
    if reading in ORDERS and (case.order or evidence.firsts.keys() & ORDERS):
        convention = replace(convention, dates=reading)
    field = Field("text", typed=True, convention=None if convention == Convention() else convention)
    if reading in MARKS:
        return Form(replace(field, kind="number"), reading in evidence.fractional, {})
    if reading in ORDERS:
        return Form(replace(field, kind="date"), True, {})
    if _holds_figures(case):
        return Form(field, False, dict.fromkeys(evidence.words.keys() - set(case.use.levels)))
    truths = {word.lower() for word in evidence.words} <= {"true", "false"} and not evidence.values
    kind: Kind = "boolean" if truths and case.expected != "text" else "text"
    return Form(replace(field, kind=kind), False, _usual_spellings(case))
