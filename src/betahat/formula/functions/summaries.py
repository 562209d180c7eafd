"""Functions that learn one number from all the rows."""

from dataclasses import replace

import numpy as np

from betahat.formula.functions.record import Bound, Function, Learning, number
from betahat.formula.functions.transforms import learn_mean
from betahat.sources.batch import Field


def _location(call: Bound, field: Field) -> Field:
    result = number(call, field)
    return replace(result, kind="date") if field.kind == "date" else result


SUMMARIES = {
    "mean": Function(
        lambda call, value: call.learned, _location, learning=Learning(learn_mean, np.asarray)
    ),
}
