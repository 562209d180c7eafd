"""The ways in which a cell says that it is missing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from betahat.base.arrays import Bools, Floats
from betahat.sources.frames.arrow_columns import text_array

MISSING = frozenset(
    {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "NaT", r"\N"}
    | {"#N/A", "#NV", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
)
# Missing among numbers and dates, but possible levels among words. So is any other punctuation.
NO_NUMBER = frozenset(
    {"None", "Null", "na", "Na", "NAN", "Nan", "N/a", "n.a.", "N.A.", "missing", "Missing"}
    | {"-", "--", "–", "—", ".", "..", "?"}
)
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


def is_punctuation(text: str) -> bool:
    """Whether a cell has no letter or digit."""
    return not _LETTER_OR_DIGIT.search(text)


def is_no_number(text: str) -> bool:
    """Whether a cell is missing when it stands among numbers or dates."""
    return text in MISSING or text in NO_NUMBER or is_punctuation(text)


def are_filled(texts: Sequence[str], blank: frozenset[str]) -> Bools:
    """Mark the cells that are neither `blank` nor `is_no_number`, without a Python loop."""
    absent = np.fromiter(map((blank | MISSING | NO_NUMBER).__contains__, texts), bool, len(texts))
    filled: Bools = np.fromiter(map(_LETTER_OR_DIGIT.search, texts), bool, len(texts)) & ~absent
    return filled


@dataclass(frozen=True, eq=False)
class MissingCodes:
    """The spellings of missing for all columns of a file. Numeric codes match by value."""

    spellings: frozenset[str]
    numbers: Floats
    decimal: str

    @classmethod
    def of(cls, given: Sequence[str] | None, decimal: str) -> "MissingCodes":
        """Take the option `missing`, or the usual spellings if it is None."""
        with_digits = [code for code in given or () if re.search(r"\d", code)]
        numbers = _values(text_array(with_digits), decimal) if with_digits else np.empty(0)
        spellings = MISSING if given is None else frozenset(given)
        return cls(spellings | {""}, numbers[numbers == numbers], decimal)

    def among(self, distinct: pa.Array, texts: Sequence[str]) -> frozenset[str]:
        """Return the spellings, plus those of `texts` that equal a numeric code, as -999.0 does."""
        if not len(self.numbers):
            return self.spellings
        equal = np.isin(_values(distinct, self.decimal), self.numbers)
        return self.spellings.union(texts[index] for index in np.flatnonzero(equal).tolist())

    def blanked(self, values: Floats) -> Floats:
        """Replace the codes among numbers by NaN."""
        if not len(self.numbers):
            return values
        return np.where(np.isin(values, self.numbers), np.nan, values)


def _values(cells: pa.Array, decimal: str) -> Floats:
    """Read cells with the file's decimal mark or, failing that, with the other."""
    from betahat.sources.csv.spellings import read_numbers, trimmed

    usual, other = (read_numbers(trimmed(cells), m) for m in sorted(".,", key=decimal.__ne__))
    return np.where(usual == usual, usual, other)
