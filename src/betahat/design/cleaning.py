"""Clean a column of new rows as the training rows were, so that every source scores alike.

A text file's reader does most of this itself. Frames, records and typed files get it here: missing
codes, spaces around labels, numbers written as text, and the value labels of Stata and SPSS.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.errors import DataError
from betahat.base.levels import (
    MISSING_LEVEL,
    OTHER_LEVEL,
    Label,
    Labelled,
    code_of,
    label_text,
    loose_text,
    spelling_key,
)
from betahat.formula.functions.values import at_precision_of, relabelled, spelled
from betahat.sources.batch import Batch, Column, Convention, Field, Labels, Use
from betahat.sources.frames.numpy_columns import with_gaps

if TYPE_CHECKING:
    from betahat.sources.csv.missing import MissingCodes

# Takes a column, and its batch, by which a refusal names the row.
Step: TypeAlias = Callable[[Any, Batch], Column]

_FIGURE = re.compile(r"[-+]?\d[\d.,/-]*")


@dataclass(frozen=True, eq=False)
class Cleaning:
    """How one column was read for a fit."""

    name: str
    fitted: Field
    use: Use
    # Whether a label that differs from a level only in spacing or typography is that level.
    respells: bool = False
    # Whether it was float32 and is compared. At another precision, a value would not equal the
    # median or break that was learned from the same value.
    rounds: bool = False

    def steps(self, found: Field) -> tuple[Field, list[Step]]:
        """Return what a column of new rows becomes, and the steps that take it there."""
        fitted = self.fitted
        steps: list[Step] = []
        # If a file's reader was given missing codes, they come first, and it has applied them.
        finds_missing = not (found.convention and found.convention.missing is not None)
        if found.kind == "text" and not found.typed and (self.respells or self._has_missing):
            steps.append(_by_label(partial(self._tidied, finds_missing), fitted.typed))
        is_labelled = bool(fitted.declared or fitted.value_labels)
        if fitted.kind == "number" and found.kind in ("text", "boolean"):
            if is_labelled:
                labelled = partial(self._labelled, found)
                steps.append(self._to_numbers(lambda column: spelled(labelled(column))))
            elif (
                fitted.typed and found.kind == "text" and not (found.numbered or self.use.as_labels)
            ):
                steps.append(self._to_numbers(self._parsed))
            else:
                return found, steps
            found = Field("number", convention=found.convention)
        if found.width is not None:
            return found, steps
        if finds_missing and found.kind in ("number", "date"):
            codes = self.missing_days if found.kind == "date" else self.missing_numbers
            if len(codes):
                steps.append(partial(_without_codes, codes))
        if self.rounds and found.kind == "number" and not found.single:
            steps.append(_as_single)
        if is_labelled and fitted.kind == "text" and found.kind != "date":
            steps.append(partial(self._labelled, found))
            found = replace(
                fitted, ordered=found.ordered, numbered=True, convention=found.convention
            )
        return found, steps

    # Missing values and spellings.

    @property
    def _convention(self) -> Convention:
        return self.fitted.convention or Convention()

    @cached_property
    def _has_missing(self) -> bool:
        return self.fitted.typed or self._convention.missing is not None

    @cached_property
    def _missing(self) -> "MissingCodes":
        from betahat.sources.csv.missing import MissingCodes

        return MissingCodes.of(self._convention.missing, self._convention.decimal or ".")

    @cached_property
    def missing_numbers(self) -> Floats:
        declared = self._missing.numbers if self._convention.missing else ()
        return np.array([*self.fitted.no_answers, *declared], np.float64)

    @cached_property
    def missing_days(self) -> Floats:
        from betahat.sources.csv.text_dates import date_readings

        if not (codes := self._convention.missing):
            return np.empty(0)
        days = date_readings(codes)[self._convention.dates or "dmy"]
        return np.asarray(days[~np.isnan(days)])

    @cached_property
    def _levels(self) -> frozenset[Label]:
        return frozenset(self.use.levels)

    @cached_property
    def _by_spelling(self) -> dict[str, Label]:
        levels = self.use.levels if self.respells else ()
        return {spelling_key(level): level for level in levels if isinstance(level, str)}

    @cached_property
    def _holds_figures(self) -> bool:
        """Whether a text file held numbers, dates or codes like 007, among which "-" is missing."""
        if self.fitted.kind != "text":
            return self.fitted.typed and self.fitted.kind != "boolean"
        texts = map(str, self._levels - {MISSING_LEVEL, OTHER_LEVEL})
        return self.fitted.typed and self.use.as_labels and all(map(_FIGURE.fullmatch, texts))

    def _tidied(self, finds_missing: bool, labels: Sequence[Label]) -> Labels | None:
        """Return what each label becomes, or None if all of them stay as they are."""
        levels = self._levels
        if levels.issuperset(labels):
            return None
        names = [x if x in levels else self._respelled(x) for x in labels]
        blank = self._blank(names) - levels if finds_missing and self._has_missing else ()
        tidied = [None if name in blank else name for name in names]
        return None if tidied == labels else _numbered(labels).renamed(tidied)

    def _respelled(self, label: Label) -> Label:
        if not isinstance(label, str):
            return label
        text = unicodedata.normalize("NFC", label.strip())
        if self.respells and text in self._levels:
            return text
        changes = self.fitted.typed and text != label  # if not, a value label keeps its code
        return self._by_spelling.get(spelling_key(text), text if changes else label)

    def _blank(self, labels: Sequence[Label]) -> set[Label]:
        """Find the labels that mean missing."""
        from betahat.sources.csv.missing import is_no_number
        from betahat.sources.frames.arrow_columns import text_array

        texts = list(map(label_text, labels))
        codes = self._missing.among(text_array(texts), texts)
        figures = self._holds_figures
        pairs = zip(labels, texts, strict=True)
        return {x for x, text in pairs if text in codes or (figures and is_no_number(text))}

    # Numbers that come as text.

    def _parsed(self, column: Labels) -> Floats:
        """Read numbers such as $1,200 and 5%; NaN where the decimal mark is needed and unknown."""
        from betahat.sources.csv.spellings import read_numbers, trimmed
        from betahat.sources.frames.arrow_columns import text_array

        cells = trimmed(text_array(map(str, column.labels)))
        readings = [read_numbers(cells, mark) for mark in self._convention.decimal or ".,"]
        low, high = np.fmin.reduce(readings), np.fmax.reduce(readings)
        return np.append(np.where(low == high, low, np.nan), np.nan)[column.codes]

    def _to_numbers(self, read: Callable[[Labels], Array]) -> Step:
        convert = _by_label(lambda labels: read(_numbered(labels)))

        def step(column: Labels, batch: Batch) -> Column:
            numbers = np.asarray(convert(column, batch))
            if (unread := np.isnan(numbers) & (column.codes >= 0)).any():
                row = int(unread.argmax())
                fault = "none of their labels" if self.fitted.value_labels else "not clearly one"
                raise DataError(
                    f"The model was fitted with numbers in {self.name!r}, but {batch.row_name(row)}"
                    f" holds {column.labels[column.codes[row]]!r}, which is {fault}. Correct it."
                )
            return numbers

        return step

    # Value labels.

    @cached_property
    def _by_name(self) -> dict[str, Label]:
        return {str(level): level for level in self.fitted.declared or self.fitted.value_labels}

    @cached_property
    def _by_code(self) -> dict[str, Label]:
        return {loose_text(code_of(level)): level for level in self._by_name.values()}

    def _labelled(self, found: Field, column: Column, _: Batch | None = None) -> Labels:
        """Turn codes, or their labels, into the labelled levels of the fit."""
        # Stata's `encode` numbers each file's labels afresh, so only the labels can be trusted.
        renumbered = any(
            isinstance(level, Labelled) and code_of(self._by_name.get(level, level)) != level.code
            for level in found.declared
        )
        if found.typed and not found.declared and isinstance(column, Labels):
            self._require_no_codes(column)
        coded = relabelled(column, partial(self._level, renumbered))
        # Quoted text is a code only if no level has that name, whichever levels these rows have.
        if not self._named_like_codes:
            return coded
        return replace(coded, labels=list(dict.fromkeys([*coded.labels, *self._named_like_codes])))

    @cached_property
    def _named_like_codes(self) -> list[Label]:
        levels = self.fitted.declared
        return [x for x in levels if x in self._by_code or _FIGURE.fullmatch(str(x))]

    def _require_no_codes(self, column: Labels) -> None:
        """Refuse a text file of codes, if some of them would be taken for other codes' labels."""
        names, levels = self._by_name, self._by_code
        if clash := next((x for x in names if levels.get(x, x) != x), None):
            for label in column.labels:
                if label not in names and (text := loose_text(label, numeric=True)) in levels:
                    raise DataError(
                        f"{self.name!r} holds the code {text}, but in a text file {clash!r} means "
                        f"the label of code {label_text(code_of(names[clash]))}. Write the labels, "
                        "or give the codes as numbers, in a frame or a Parquet file."
                    )

    def _level(self, renumbered: bool, label: Label) -> Label:
        if isinstance(label, str) and label in self._by_name:
            return self._by_name[label]
        if isinstance(label, Labelled) and renumbered:
            return str(label)
        code = int(label) if isinstance(label, bool) else code_of(label)
        for text in (loose_text(code), loose_text(code, numeric=True)):
            if text in self._by_code:
                return self._by_code[text]
        if isinstance(label, str):
            return label
        name = label_text(code)  # of a new code, which must not pass for a label such as "3"
        return Labelled(f"{name} ({name})" if name in self._by_name else name, code)


def _numbered(labels: Sequence[Label]) -> Labels:
    """Make a column of each label in turn and then a gap, which the code -1 will index."""
    return Labels(np.append(np.arange(len(labels)), -1), labels)


def _by_label(convert: Callable[[Sequence[Label]], Column | None], typed: bool = False) -> Step:
    """Make a step of a function of `_numbered` labels, called once for slices that share them."""
    last: list[tuple[Sequence[Label] | None, Column | None]] = [(None, None)]

    def step(column: Labels, _: Batch) -> Column:
        labels, converted = last[0]
        if labels is not column.labels:
            converted = convert(column.labels)
            last[0] = column.labels, converted
        result = column if converted is None else converted[column.codes]
        if typed and isinstance(result, Labels):
            return Labels(result.codes, result.labels, typed=True)
        return result

    return step


def _as_single(column: Array, _: Batch) -> Array:
    with np.errstate(over="ignore"):
        return column.astype(np.float32)


def _without_codes(codes: Floats, column: Array, _: Batch) -> Array:
    matches = at_precision_of(column, codes)[:, None] == column
    return with_gaps(column, matches.any(axis=0)) if np.count_nonzero(matches) else column
