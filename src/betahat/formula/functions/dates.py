"""The parts of a date, in UTC."""

from collections.abc import Callable

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.errors import FormulaError
from betahat.formula.functions.record import Bound, Function
from betahat.formula.functions.values import as_numbers
from betahat.sources.batch import Column, Field


def _field(call: Bound, field: Field) -> Field:
    if field.kind != "date":
        raise FormulaError(
            f"{call.text} needs dates, but {call.operands[0].text} does not hold them. Convert "
            "the column to dates."
        )
    return Field("number")


def _part(pick: Callable[[Array], Array]) -> Function:
    def compute(call: Bound, value: Column) -> Floats:
        # Days held as floats may fall just short of the hour that they stand for.
        moments = np.rint(as_numbers(value) * 86_400e3).astype("datetime64[ms]")
        return pick(moments).astype(np.float64)

    return Function(compute, _field, jumps=True)


def _since_1970(moments: Array, unit: str) -> Array:
    return moments.astype(f"datetime64[{unit}]").view(np.int64)


DATES = {
    "year": _part(lambda moments: _since_1970(moments, "Y") + 1970),
    "quarter": _part(lambda moments: _since_1970(moments, "M") % 12 // 3 + 1),
    "month": _part(lambda moments: _since_1970(moments, "M") % 12 + 1),
    "weekday": _part(lambda moments: (_since_1970(moments, "D") + 3) % 7 + 1),  # Monday is 1
    "hour": _part(lambda moments: _since_1970(moments, "h") % 24),
}
