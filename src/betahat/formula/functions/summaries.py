"""Functions that learn one number from all the rows, leaving out missing values."""

from collections.abc import Callable
from functools import partial

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError
from betahat.engine.quantiles import Learner, Values, quantiles
from betahat.formula.functions.arithmetic import same_kind
from betahat.formula.functions.record import (
    FLAG,
    Bound,
    Function,
    Learning,
    Parameter,
    as_tuple,
    number,
)
from betahat.formula.functions.transforms import Moments, learn_moments
from betahat.sources.batch import Field

_Learn = Callable[[Bound, Values], Learner[Floats]]
_PROBABILITIES = Parameter(
    "from 0 to 1",
    lambda value: (
        value != () and all(isinstance(x, float) and 0 <= x <= 1 for x in as_tuple(value))
    ),
    (0.0, 0.25, 0.5, 0.75, 1.0),
)


def _from_moments(
    pick: Callable[[Moments], Floats], call: Bound, values: Values
) -> Learner[Floats]:
    return pick((yield from learn_moments(call, values)))


def _variance(moments: Moments) -> Floats:
    if moments.count <= 1:
        raise DataError("sd() and var() need at least two rows with a value.")
    return moments.squares / (moments.count - 1)


def _learn_quantiles(call: Bound, values: Values) -> Learner[Floats]:
    try:
        return (yield from quantiles(values, as_tuple(call.settings.get("probs", 0.5))))
    except DataError as error:
        raise DataError(f"There are no rows for {call.text} to learn from.") from error


def _one_quantile(call: Bound, field: Field) -> Field:
    if len(as_tuple(call.settings["probs"])) > 1:
        raise FormulaError(
            f"{call.text} gives several numbers, which serve only as the breaks of cut(). "
            "Give one probability, as in quantile(x, 0.9)."
        )
    return same_kind(call, field)


def _summary(
    learn: _Learn, result: Callable[..., Field] = same_kind, **more: Parameter
) -> Function:
    return Function(
        lambda call, value: call.learned,
        result,
        parameters={**more, "na.rm": FLAG},
        learning=Learning(learn, np.asarray),
        summary=True,
        missing="never",
    )


SUMMARIES = {
    "mean": _summary(partial(_from_moments, lambda moments: moments.mean)),
    "min": _summary(partial(_from_moments, lambda moments: moments.low)),
    "max": _summary(partial(_from_moments, lambda moments: moments.high)),
    "var": _summary(partial(_from_moments, _variance), number),
    "sd": _summary(partial(_from_moments, lambda moments: np.sqrt(_variance(moments))), number),
    "median": _summary(_learn_quantiles),
    "quantile": _summary(_learn_quantiles, _one_quantile, probs=_PROBABILITIES),
}
