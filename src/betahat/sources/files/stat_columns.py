"""What the numbers in a Stata, SPSS or SAS column stand for: categories, no answer, or times."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from betahat.base.arrays import Floats
from betahat.base.errors import DataError
from betahat.base.levels import Code, Labelled, label_text

# Labels that surely mean "no answer", and those that possibly do.
_SURE = (
    r"refus(?:ed|al)(?: to (?:answer|say))?|missing|unknown|skipped|inapplicable|dk|na|n/a|iap|niu"
    r"|(?:don.?t|do not|does not|can.?t|cannot) (?:know|say|apply|choose|remember)"
    r"|(?:prefer not|declined?) to (?:answer|say)|no (?:answer|data)"
    r"|not (?:applicable|asked|answered|ascertained|available|known|reported|stated|in universe)"
)
_POSSIBLE = rf"{_SURE}|refus\w*|declin\w*|prefer not|unsure|not sure|no (?:response|opinion)"
# One of the sure phrases as the whole label, or as the first of several: "Don't know / not sure".
_NO_ANSWER = re.compile(rf"(?i)[\W\d]*(?:{_SURE})\s*(?:$|[^\w\s]|or\b)")
# Phrases that are never a point on a scale, wherever they occur: "Item not applicable".
_NEVER_A_VALUE = re.compile(
    r"(?i)\b(?:inapplicable|no answer|missing (?:value|data)"
    r"|not (?:applicable|asked|answered|ascertained|stated|in universe))\b"
)
_DOUBTFUL = re.compile(rf"(?i)\b(?:{_POSSIBLE})\b")
_TOP_CODE = re.compile(r"(?i)\d\s*\+|\b(?:or|and) (?:more|over|above|older)\b")
_NINES = re.compile(r"9+[6-9]")
_LONGEST_SCALE = 10  # steps

# In microseconds.
_MILLISECOND, _SECOND, _DAY = 1_000, 1_000_000, 86_400_000_000
_LONGEST = 3_000_000 * _DAY  # from 1970 to the year 10000, about
# The days before 1970 from which each package counts.
_1960, _1582 = 3_653, 141_428


@dataclass(frozen=True)
class Coding:
    """How to read a column of codes."""

    levels: Mapping[Code, Labelled] | None  # in the order of the codes; None for numbers
    missing: Mapping[Code, str] = field(default_factory=dict)  # with their labels


def coding_of(
    labels: Mapping[Code, str],
    seen: Collection[Code],
    as_levels: bool | None,
    missing: Collection[Code] | None,
) -> Coding:
    """Decide from the codes `seen` how to read a column, unless `as_levels` and `missing` say.

    Codes are categories if more of those in use have a label than lack one. A labelled code such as
    99 for "Refused" does not count, and among numbers it is missing.
    """
    stated = {code: labels.get(code, "") for code in missing or ()}
    unlabelled = [code for code in seen if code not in labels and code not in stated]
    values = [code for code in unlabelled if not isinstance(code, str)]
    span = min(values, default=0), max(values, default=0)
    special = {code: text for code, text in labels.items() if _is_no_answer(code, labels, span)}
    if as_levels is None:
        named = [code for code in seen if code in labels and code not in special]
        as_levels = len(named) > len(unlabelled) or not unlabelled
    if as_levels:
        return Coding(
            named_codes(sorted({*labels, *unlabelled}.difference(stated)), labels), stated
        )
    if missing is None:
        return Coding(None, {code: text for code, text in special.items() if code in seen})
    return Coding(None, stated)


def named_codes(codes: Sequence[Code], labels: Mapping[Code, str]) -> dict[Code, Labelled]:
    """Name each code by its label, adding the code where two would have the same name."""
    names = {code: labels.get(code) or label_text(code) for code in codes}
    while len(uses := Counter(names.values())) < len(names):
        names = {c: f"{n} ({label_text(c)})" if uses[n] > 1 else n for c, n in names.items()}
    return {code: Labelled(name, code) for code, name in names.items()}


def _is_no_answer(code: Code, labels: Mapping[Code, str], span: tuple[float, float]) -> bool:
    """Whether a code means "no answer": by its label, or by lying outside the values, as 99 may."""
    label = labels[code]
    if _NO_ANSWER.match(label) or _NEVER_A_VALUE.search(label):
        return True
    if isinstance(code, str):
        return bool(_DOUBTFUL.search(label))
    if doubtful := _DOUBTFUL.search(label):
        return not _is_on_scale(code, labels, span, alone=doubtful.group() == label.strip())
    if re.search(r"\d", label):  # as in "99 or older"
        return False
    if code < 0:
        return span[0] >= 0 and -code not in labels and not _is_on_scale(code, labels, span, True)
    return bool(_NINES.fullmatch(label_text(code))) and code > span[1] + 1


def _is_on_scale(
    code: float, labels: Mapping[Code, str], span: tuple[float, float], alone: bool
) -> bool:
    """Whether a code that looks like "no answer" is on a rating scale, as "declined a lot" is.

    `alone` means that the doubtful phrase is the whole label. Such a code, like a negative code
    below counts, must be next to the unlabelled values and have a labelled code at the other end.
    """
    ends = [
        other
        for other, label in labels.items()
        if not isinstance(other, str) and other != code and other >= 0
        if abs(other - code) <= _LONGEST_SCALE
        if not (_DOUBTFUL.search(label) or _TOP_CODE.search(label))
    ]
    adjoins = span[0] - 1 <= code <= span[1] + 1
    if alone or code < 0 <= span[0]:
        return adjoins and bool(ends) and span[1] - span[0] <= _LONGEST_SCALE
    if code > span[1] and _NINES.fullmatch(label_text(code)):
        return False
    is_low_end = len(ends) == 1 and code < ends[0] <= span[1] + _LONGEST_SCALE
    return adjoins or (code >= 0 and (is_low_end or (len(ends) == 1 and code <= span[1] + 2)))


@dataclass(frozen=True)
class TimeUnit:
    """The unit and origin of a column of times."""

    tick: int  # in microseconds
    days_before_1970: int | None  # None for a duration
    shows_dates: bool = field(default=False, compare=False)  # with no time of day

    def times(self, cells: list[Any], name: str) -> pa.Array:
        """Convert numbers to timestamps or durations."""
        elapsed = self._elapsed(cells)
        if (np.abs(elapsed) > _LONGEST).any():
            raise DataError(
                f"Column {name!r} is formatted as a date or time, but holds a number too large "
                "to be one. Correct it, or give the column a numeric format."
            )
        dtype = pa.duration("us") if self.days_before_1970 is None else pa.timestamp("us")
        return pa.array(np.nan_to_num(elapsed).astype(np.int64), dtype, mask=np.isnan(elapsed))

    def are_whole_days(self, cells: list[Any]) -> bool:
        """Whether every time is midnight."""
        return not (self._elapsed(cells) % _DAY > 0).any()

    def _elapsed(self, cells: list[Any]) -> Floats:
        origin = (self.days_before_1970 or 0) * (_DAY // self.tick)
        return np.rint((np.array(cells, np.float64) - origin) * self.tick)


_SAS_DAYS = (
    r"(?:DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME"
    r"|MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]|YEAR|YYMON|YYWEEK[UVW]"
    r"|(?:IS|[BE])8601DA|NLDATE[A-Z]*|EURDF(?:DD|DE|DN|DWN|MN|MY|WDX|WKX)|MINGUO|NENGO|H(?:EB)?DATE"
)
_SAS_TIMESTAMPS = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(?:DATE|MONYY|WKDATX|YEAR|YYQC)|(?:IS|[BE])8601(?:D[NTXZ]|LX)"
    r"|NLDATM[A-Z]*|EURDFDT"
)
_SAS_DURATIONS = r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(?:IS|[BE])8601(?:T[MXZ]|LZ)|NLTIM(?:E|AP)"
_WIDTH = r"\d*\.?\d*"

_TIME_FORMATS = {
    "Stata": {
        r"%-?t?d.*": TimeUnit(_DAY, _1960, True),
        r"%-?t[cC].*": TimeUnit(_MILLISECOND, _1960),
    },
    "SPSS": {
        rf"(?:[AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH}": TimeUnit(_SECOND, _1582, True),
        rf"(?:DATETIME|YMDHMS){_WIDTH}": TimeUnit(_SECOND, _1582),
        rf"[DM]?TIME{_WIDTH}": TimeUnit(_SECOND, None),
    },
    "SAS": {
        rf"(?i)(?:{_SAS_DAYS}){_WIDTH}": TimeUnit(_DAY, _1960, True),
        rf"(?i)(?:{_SAS_TIMESTAMPS}){_WIDTH}": TimeUnit(_SECOND, _1960),
        rf"(?i)(?:{_SAS_DURATIONS}){_WIDTH}": TimeUnit(_SECOND, None),
    },
}


def time_unit_of(form: str, display: str) -> TimeUnit | None:
    """Find the unit and origin that a display format implies. None if it is not for times."""
    units = _TIME_FORMATS[form.split()[0]]
    return next((own for pattern, own in units.items() if re.fullmatch(pattern, display)), None)
