"""Parse numbers and dates as people write them. Each parser gives NaN where it does not apply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.sources.batch import Labels
from betahat.sources.frames.arrow_columns import arrow_column, dictionary_codes

_AS_ONES = bytes.maketrans(b"23456789", b"11111111")

_SPACE = r"[\s\pZ]"
_CURRENCY = r"(?:(?:US|[ACR])?\p{Sc}|USD|EUR|GBP|CHF|kr\.?|zł|Kč)"
_AFFIXES = rf"(?:{_CURRENCY}|%|{_SPACE})*"
_GROUPING = r"\pZ'’"
_MINUS = "[-−–]"

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
} | {form.format(k + 1): 3 * k + 1 for k in range(4) for form in ("q{}", "{}q", "k{}", "qtr{}")}
_TIME = (
    rf"(?:(?:T|,?{_SPACE}+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<part>[.,]\d+)?)?"
    rf"{_SPACE}?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)? ?(?P<zone>[-+]\d\d(?::?\d\d)?)?)?"
)
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4}|\d\d)", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_PLAIN_DATES = [
    rf"(?P<year>\d{{4}})[-/.]{_MONTH}[-/.]{_DAY}",
    rf"(?:[a-z]{{3,9}},? )?{_DAY}(?:st|nd|rd|th|\.)?[- /]?{_MONTH_NAME}[- /,]*{_YEAR}",
    rf"(?:[a-z]{{3,9}},? )?{_MONTH_NAME}[- ]{_DAY}(?:st|nd|rd|th)?(?:, ?|[- ]){_YEAR}",
]
# A month or a quarter is its first day.
_LONG_YEAR = r"(?P<year>\d{4})"
_MONTHS_OF_YEARS = [
    rf"{_LONG_YEAR}(?:[-/]|[- ]?M)(?P<month>\d\d)",
    rf"{_LONG_YEAR}M(?P<month>\d)",
    rf"{_LONG_YEAR}[-/ .:_]*(?P<month>(?:Q|K|Qtr ?)\d|\dQ)",
    rf"(?P<month>(?:Q|Qtr ?)\d|\dQ)[-/ .,_]*{_LONG_YEAR}",
    rf"(?P<month>\d\d)[-/]{_LONG_YEAR}",
    rf"{_MONTH_NAME}[- /,]*{_LONG_YEAR}",
    rf"{_LONG_YEAR}[- /]{_MONTH_NAME}",
]
# With a short year, only the forms that codes and version numbers do not take.
_ORDERED_DATES = [
    r"(?P<one>\d\d?)[-/.](?P<two>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<one>\d\d?)/(?P<two>\d\d?)/(?P<year>\d\d)",
    r"(?P<one>\d\d)[-.](?P<two>\d\d)[-.](?P<year>\d\d)",
]


def matches(cells: pa.Array, pattern: str) -> Bools:
    """Mark the cells in which a pattern is found."""
    return _is_true(pc.match_substring_regex(cells, pattern))


def _is_true(flags: pa.Array) -> Bools:
    """Convert Arrow's booleans. Null is false."""
    column = arrow_column(flags)
    assert isinstance(column, Labels)
    return column.codes > 0


@dataclass(frozen=True, eq=False)
class Shapes:
    """Strings without nulls, and the shape of each: its text with the digits 2 to 9 written as 1.

    $2,450.99 has the shape $1,110.11. A column of numbers or dates has few distinct shapes, so
    patterns are tried on those alone. A pattern may tell 0 from other digits, but no two others.
    """

    cells: pa.Array
    distinct: pa.Array
    codes: Ints  # each cell's index in `distinct`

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
                starts_and_lengths[_is_true(span.is_valid())] = np.reshape(
                    np.asarray(arrow_column(span.flatten())), (-1, 2)
                )
                bounds = starts_and_lengths.cumsum(axis=1, dtype=np.int32).take(self.codes, axis=0)
                bounds += offsets[:-1, None]
                # Cut at these offsets, the pieces alternate between a cell's group and the text
                # after it.
                pieces = _packed(bounds.ravel(), text)
                group = arrow_column(_take(pieces, np.arange(0, len(pieces), 2)))
            assert isinstance(group, Labels)
            groups[name] = group
        return groups

    def rewritten(self, shapes: pa.Array) -> pa.Array:
        """Rewrite each cell to follow a new shape, which has the same digits in the same order."""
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


def _take(strings: pa.Array, indices: Ints) -> pa.Array:
    # Given a NumPy array, PyArrow would import pandas.
    buffers = [None, pa.py_buffer(indices.astype(np.int64))]
    return strings.take(pa.Array.from_buffers(pa.int64(), len(indices), buffers))


def trimmed(cells: pa.Array) -> Shapes:
    """Remove the spaces around cells, which makes them ready to read."""
    return Shapes.of(pc.utf8_trim_whitespace(cells))


def read_matching(cells: Shapes, pattern: str) -> Floats:
    """Read the cells that match a pattern of plain numbers."""
    found, numbers = cells.matching(pattern)
    values = np.full(len(found), np.nan)
    values[found] = arrow_column(numbers.cells.cast(pa.float64()))
    return values


def read_numbers(cells: Shapes, decimal: str) -> Floats:
    """Read numbers with thousands separators, currency, percent signs and accountants' minus."""
    other = "," if decimal == "." else "."
    group = f"[{other}{_GROUPING}]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})"
    magnitude = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    affixed = rf"{_AFFIXES}{magnitude}{_AFFIXES}"
    found, numbers = cells.matching(
        rf"^(?:{_AFFIXES}(?:\+|{_MINUS})?{affixed}|{_AFFIXES}\({affixed}\){_AFFIXES}|{affixed}-"
        rf"|(?:\+|{_MINUS})?(?:{magnitude}[eE][-+]?\d+|(?i:inf|infinity)))$",
    )
    values = np.full(len(found), np.nan)
    if not found.any():
        return values
    text = numbers.distinct
    if matches(text, rf"[^-+\deE{decimal}]|-$").any():
        negative = rf"(?s)^{_AFFIXES}(?:{_MINUS}|\()(.*)$|^(.*)-$"
        text = pc.replace_substring_regex(text, negative, r"-\1\2")
        text = pc.replace_substring_regex(text, r"(?s)^([^%]*)%(.*)$", r"\1\2e-2")
        text = pc.replace_substring_regex(text, rf"{_CURRENCY}|{group}|[\s%)]", "")
    plain = numbers.rewritten(pc.replace_substring(text, ",", "."))
    values[found] = arrow_column(plain.cast(pa.float64()))
    return values


def read_signs(cells: Shapes) -> Labels:
    """Find each cell's percent or currency sign."""
    found = pc.extract_regex(cells.distinct, f"(?P<sign>%|{_CURRENCY})")
    signs = arrow_column(pc.struct_field(found, [0]))
    assert isinstance(signs, Labels)
    return signs[cells.codes]


class Dates(NamedTuple):
    """Days since 1970 under each order of day and month, and the cells that need a note."""

    day_first: Floats
    month_first: Floats
    short_year: Bools
    month_only: Bools


def is_season(text: str) -> bool:
    """Whether text such as 2011-12 could name two consecutive years, and not a month."""
    years = re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text)
    return years is not None and (int(years[1]) + 1) % 100 == int(years[2])


def read_dates(cells: Shapes) -> Dates:
    """Read dates, with or without a time, and months."""
    day_first, month_first = np.full((2, len(cells.codes)), np.nan)
    short = np.zeros(len(cells.codes), bool)
    month_only = short.copy()
    # Every date has two groups of digits or a year, so other text skips the slow patterns.
    forms = _PLAIN_DATES + _ORDERED_DATES if cells.matches(r"\d\D+\d").any() else []
    for form in forms + (_MONTHS_OF_YEARS if cells.matches(_LONG_YEAR).any() else []):
        pattern = rf"(?i)^{form}{_TIME if form in forms else ''}$"
        found, dates = cells.matching(pattern)
        if not found.any():
            continue
        parts = dates.groups(pattern)
        short[found] = _field(parts, "year", len) == 2
        if form in _PLAIN_DATES:
            month = _field(parts, "month", _month)
            day_first[found] = month_first[found] = _days(parts, month, _field(parts, "day", int))
        elif form in _ORDERED_DATES:
            one, two = _field(parts, "one", int), _field(parts, "two", int)
            day_first[found], month_first[found] = _days(parts, two, one), _days(parts, one, two)
        else:
            year, month = _field(parts, "year", int), _field(parts, "month", _month)
            # Only recent years count, as codes such as 1234-01 have this form too.
            valid = (month >= 1) & (month <= 12) & (year >= 1800) & (year < 2100)
            month_only[found] = valid
            day_first[found] = month_first[found] = np.where(valid, _first_day(year, month), np.nan)
        if not np.isnan(np.fmax(day_first, month_first)).any():
            break
    return Dates(day_first, month_first, short, month_only)


def _first_day(year: Array, month: Array) -> Array:
    return np.asarray((year - 1970) * 12 + month - 1).astype("M8[M]").astype("M8[D]").astype(int)


def _days(parts: Mapping[str, Labels], month: Array, day: Array) -> Floats:
    year = _field(parts, "year", _year)
    first, following = _first_day(year, month), _first_day(year, month + 1)
    hour, minute, second = (_field(parts, name, _count) for name in ("hour", "minute", "second"))
    half = _field(parts, "half", lambda text: {"": -1, "am": 0, "pm": 12}[text.lower()])
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    valid &= (hour <= np.where(half < 0, 24, 12)) & (minute < 60) & (second <= 60)
    hour = np.where(half < 0, hour, hour % 12 + half)
    seconds = hour * 3600 + (minute - _field(parts, "zone", _zone_minutes)) * 60 + second
    carried, seconds = np.divmod(seconds, 86_400)
    fraction = _field(parts, "part", lambda text: float("0." + text[1:]))
    return np.where(valid, first + day - 1 + carried + (seconds + fraction) / 86_400, np.nan)


def _field(parts: Mapping[str, Labels], name: str, convert: Callable[[str], float]) -> Array:
    """Convert one captured group. It has few distinct values, so Python is quick enough."""
    texts = parts[name]
    return np.array([convert(str(text)) for text in texts.labels])[texts.codes]


def _count(text: str) -> int:
    return int(text or 0)


def _month(text: str) -> int:
    return int(text) if text.isdigit() else _MONTHS.get(text.lower().replace(" ", ""), 0)


def _year(text: str) -> int:
    return int(text) if len(text) == 4 else 1969 + (int(text) - 69) % 100


def _zone_minutes(text: str) -> int:
    digits = text[1:].replace(":", "")
    return (_count(digits[:2]) * 60 + _count(digits[2:])) * (-1 if text[:1] == "-" else 1)
