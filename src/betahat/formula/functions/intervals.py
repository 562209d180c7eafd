"""cut(), which turns numbers into the intervals that hold them."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError, counted
from betahat.base.levels import Label, order_labels
from betahat.engine.quantiles import Learner, Values
from betahat.formula.functions.conditions import VALUES
from betahat.formula.functions.record import (
    FLAG,
    Bound,
    Function,
    Learning,
    Parameter,
    as_tuple,
    number,
    whole,
)
from betahat.formula.functions.transforms import learn_moments
from betahat.formula.functions.values import (
    at_precision_of,
    exact_numbers,
    literals,
    recode,
    whole_as_int,
)
from betahat.formula.nodes import Call
from betahat.sources.batch import Column, Field, Labels

_INFINITE = {-np.inf: "-Inf", np.inf: " Inf"}  # as R writes them
_COUNT = whole(2, 10_000)


def _is_count(call: Bound) -> bool:
    return isinstance(call.settings["breaks"], float)


def _learn_breaks(call: Bound, values: Values) -> Learner[Floats]:
    """Divide the range evenly, then move each end out by a thousandth of it, as R does."""
    moments = yield from learn_moments(call, values)
    low, high = moments.low[0], moments.high[0]
    margin = ((high - low) or abs(low) or 1.0) / 1000
    ends = (low, high) if low < high else (low - margin, high + margin)
    breaks = np.linspace(*ends, int(call.settings["breaks"]) + 1)
    breaks[[0, -1]] = low - margin, high + margin
    return breaks


def _breaks(call: Bound) -> Floats:
    breaks: Floats = call.learned if _is_count(call) else np.sort(call.settings["breaks"])
    if len(breaks) < 2 or (breaks[1:] <= breaks[:-1]).any():
        raise DataError(
            f"{call.text} needs two or more breaks that all differ. If its column has many ties, "
            "ask for fewer intervals, or give the breaks as numbers."
        )
    return breaks


def _labels(call: Bound, breaks: Floats) -> list[Label]:
    given, count = call.settings["labels"], len(breaks) - 1
    if given is not None:
        if len(as_tuple(given)) != count:
            raise FormulaError(f"{call.text} has {counted(count, 'interval')}: give each a label.")
        return list(map(whole_as_int, as_tuple(given)))
    for digits in range(int(call.settings["dig.lab"]), 18):
        ends = [_INFINITE.get(end) or f"{end + 0.0:.{digits}g}" for end in breaks]
        if len(set(ends)) == len(ends):
            break
    right, closed = call.settings["right"], call.settings["include.lowest"]
    labels = [f"({low},{high}]" if right else f"[{low},{high})" for low, high in pairwise(ends)]
    if closed and right:
        labels[0] = "[" + labels[0][1:]
    elif closed:
        labels[-1] = labels[-1][:-1] + "]"
    return [*labels]


def _cut(call: Bound, value: Column) -> Column:
    numbers, breaks, right = exact_numbers(value), _breaks(call), call.settings["right"]
    if not isinstance(value, Labels) and not _is_count(call):
        breaks = at_precision_of(value, literals(sorted(call.settings["breaks"])))
    codes = np.searchsorted(breaks, numbers, side="left" if right else "right") - 1
    codes[codes == len(breaks) - 1] = -1
    if call.settings["include.lowest"]:
        codes[numbers == breaks[0 if right else -1]] = 0 if right else len(breaks) - 2
    if call.settings["labels"] is False:
        return np.where(codes < 0, np.nan, codes + 1.0)
    return recode(Labels(codes, _labels(call, _breaks(call))), lambda label: label, {})


def _field(call: Bound, field: Field) -> Field:
    result = number(call, field)
    if (labels := call.settings["labels"]) is False:
        return replace(result, single=False)
    return Field("text", numbered=labels is not None and str not in map(type, as_tuple(labels)))


def _in_order(call: Bound, levels: list[Label], crossed: object) -> list[Label]:
    if call.settings["labels"] is False:
        return levels
    return list(order_labels(levels, list(dict.fromkeys(_labels(call, _breaks(call))))))


def _are_breaks(value: Any) -> bool:
    if isinstance(value, float | int):
        return _COUNT.accepts(value)
    return value != () and all(type(x) in (float, int, Call) for x in as_tuple(value))


def _problem(call: Bound) -> str | None:
    if call.settings["breaks"] is None:
        return (
            "cut() needs breaks: a count, as in cut(x, 3), or a list, as in cut(x, c(0, 5, Inf))."
        )
    return None


INTERVALS = {
    "cut": Function(
        _cut,
        _field,
        parameters={
            "breaks": Parameter(
                "a count from 2 to 10,000, a list of numbers, or quantile()", _are_breaks
            ),
            "labels": VALUES,
            "include.lowest": FLAG,
            "right": FLAG._replace(default=True),
            "dig.lab": whole(1, 17, 3),
        },
        problem=_problem,
        learning=Learning(_learn_breaks, np.asarray, _is_count),
        missing="adds",
        order=_in_order,
        jumps=True,
        compares=True,
    ),
}
