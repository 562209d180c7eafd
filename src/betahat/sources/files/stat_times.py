"""Dates, times and durations in Stata, SPSS and SAS: numbers with a display format."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from betahat.base.arrays import Floats
from betahat.base.errors import DataError

# In microseconds.
_MILLISECOND, _SECOND, _DAY = 1_000, 1_000_000, 86_400_000_000
_LONGEST = 3_000_000 * _DAY  # from 1970 to the year 10000, about
# The days before 1970 from which each package counts.
_1960, _1582 = 3_653, 141_428


@dataclass(frozen=True)
class Clock:
    """What a column's numbers count."""

    tick: int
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
_SAS_MOMENTS = (
    r"DATETIME|DATEAMPM|MDYAMPM|DT(?:DATE|MONYY|WKDATX|YEAR|YYQC)|(?:IS|[BE])8601(?:D[NTXZ]|LX)"
    r"|NLDATM[A-Z]*|EURDFDT"
)
_SAS_DURATIONS = r"TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(?:IS|[BE])8601(?:T[MXZ]|LZ)|NLTIM(?:E|AP)"
_WIDTH = r"\d*\.?\d*"

_CLOCKS = {
    "Stata": {r"%-?t?d.*": Clock(_DAY, _1960, True), r"%-?t[cC].*": Clock(_MILLISECOND, _1960)},
    "SPSS": {
        rf"(?:[AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH}": Clock(_SECOND, _1582, True),
        rf"(?:DATETIME|YMDHMS){_WIDTH}": Clock(_SECOND, _1582),
        rf"[DM]?TIME{_WIDTH}": Clock(_SECOND, None),
    },
    "SAS": {
        rf"(?i)(?:{_SAS_DAYS}){_WIDTH}": Clock(_DAY, _1960, True),
        rf"(?i)(?:{_SAS_MOMENTS}){_WIDTH}": Clock(_SECOND, _1960),
        rf"(?i)(?:{_SAS_DURATIONS}){_WIDTH}": Clock(_SECOND, None),
    },
}


def clock_of(form: str, display: str) -> Clock | None:
    """Tell from a column's display format what its numbers count, if they are times."""
    clocks = _CLOCKS[form.split()[0]]
    return next((own for pattern, own in clocks.items() if re.fullmatch(pattern, display)), None)
