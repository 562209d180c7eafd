"""Functions that make factors, cut() included, and order their levels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, product
from math import prod
from typing import Any

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError, LimitError, counted
from betahat.base.levels import Label, are_labelled, find_label, label_text, order_labels
from betahat.engine.quantiles import Learner, Values
from betahat.formula.functions.conditions import VALUES, matched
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
    as_labels,
    as_levels,
    at_precision_of,
    exact_numbers,
    literals,
    relabelled,
    whole_as_int,
)
from betahat.formula.nodes import Call
from betahat.sources.batch import Column, Field, Labels

_CONTRASTS = ("contr.treatment", "contr.sum", "contr.poly")
_CONTRAST = Parameter("sum, poly or treatment", _CONTRASTS.__contains__, skippable=True)
_REF = Parameter(
    "a quoted label or a number", lambda value: isinstance(value, str | float | int), skippable=True
)

_INFINITE = {-np.inf: "-Inf", np.inf: " Inf"}  # as R writes them
_COUNT = whole(2, 10_000)


def _listed(call: Bound, name: str) -> list[Label]:
    given = call.settings.get(name)
    return [] if given is None else list(map(whole_as_int, as_tuple(given)))


def _factor(call: Bound, value: Column) -> Labels:
    column, levels = as_labels(value), _listed(call, "levels")
    if not levels:
        return column
    if not call.settings["labels"] and are_labelled(column.labels):
        return Labels(np.where(matched(column, levels).codes < 0, -1, column.codes), column.labels)
    renamed = dict(zip(levels, _listed(call, "labels") or levels, strict=True))
    return relabelled(matched(column, levels), renamed.get)


def _refuse_dates(call: Bound, *fields: Field) -> None:
    if any(field.kind == "date" or field.dated for field in fields):
        raise FormulaError(f"{call.text} cannot take dates. Use C(), year(), month() or weekday().")


def _factor_field(call: Bound, field: Field) -> Field:
    if levels := _listed(call, "labels") or _listed(call, "levels"):
        _refuse_dates(call, field)
        if not call.settings["labels"] and are_labelled(field.declared):
            return Field(
                "text", tuple(_in_listed_order(field.declared, levels)), numbered=field.numbered
            )
        return Field("text", tuple(dict.fromkeys(levels)), numbered=str not in map(type, levels))
    numbered = field.numbered or field.kind in ("number", "boolean")
    return Field(
        "text", field.declared, dated=field.kind == "date" or field.dated, numbered=numbered
    )


def _in_listed_order(levels: Sequence[Label], listed: list[Label]) -> list[Label]:
    """Order the labelled levels that `listed` names, by code or by label."""
    indices = matched(Labels(np.arange(len(levels)), levels), listed).codes
    return [levels[k] for k in np.argsort(indices, kind="stable") if indices[k] >= 0]


def _factor_problem(call: Bound) -> str | None:
    levels, labels, name = _listed(call, "levels"), _listed(call, "labels"), call.expr.function
    if len(set(levels)) < len(levels):
        return f"In {name}(), a level is listed twice."
    if labels and len(labels) != len(levels):
        return f"In {name}(), labels needs levels too, with one level for each label."
    if call.settings["contr"] in ("contr.sum", "contr.poly") and call.settings["ref"] is not None:
        return "These contrasts have no baseline. Leave out ref, or order the levels with levels=."
    return None


def _baseline_first(call: Bound, levels: list[Label], crossed: object) -> list[Label]:
    if listed := _listed(call, "labels") or _listed(call, "levels"):
        listed = _in_listed_order(levels, listed) if are_labelled(levels) else listed
        levels = list(order_labels(levels, list(dict.fromkeys(listed))))
    if (ref := call.settings["ref"]) is not None:
        levels.insert(0, levels.pop(find_label(whole_as_int(ref), levels, "ref")))
    return levels


def _relevel(call: Bound, levels: list[Label], crossed: object) -> list[Label]:
    """Move a level to the front. As in R, a number is a position among the levels."""
    ref = call.settings["ref"]
    if not isinstance(ref, float):
        return _baseline_first(call, levels, crossed)
    if ref not in range(1, len(levels) + 1):
        raise DataError(
            f"In {call.text}, a number is a place among the {counted(len(levels), 'level')}. "
            f'To name a level, quote it: ref="{label_text(ref)}".'
        )
    return [levels.pop(int(ref) - 1), *levels]


def _interaction(call: Bound, *values: Column) -> Labels:
    first, *rest = map(as_levels, values)
    codes, labels = first.codes.astype(np.intp), list(map(label_text, first.labels))
    for column in rest:
        size = len(column.labels)
        absent = (codes < 0) | (column.codes < 0)
        cells = as_labels(np.where(absent, np.nan, codes * size + column.codes))
        pairs = (divmod(int(cell), size) for cell in cells.labels)
        labels = [labels[i] + call.settings["sep"] + label_text(column.labels[j]) for i, j in pairs]
        codes = cells.codes.astype(np.intp)
    return Labels(codes, labels).renamed(labels)  # which merges combinations with one name


def _interaction_field(call: Bound, *fields: Field) -> Field:
    _refuse_dates(call, *fields)
    return Field("text")


def _interaction_order(call: Bound, levels: list[Label], crossed: list[list[Label]]) -> list[Label]:
    if prod(map(len, crossed)) > limits.INTERACTION_LEVELS:
        raise LimitError(
            f"{call.text} crosses past the limit of {limits.INTERACTION_LEVELS:,} combinations. "
            "Merge rare levels, or cross fewer columns."
        )
    sep = call.settings["sep"]
    cells = [sep.join(map(label_text, reversed(cell))) for cell in product(*reversed(crossed))]
    if len(set(cells)) < len(cells):
        raise DataError(f'{call.text} gives two combinations one name. Add sep="|".')
    return list(order_labels(levels, cells))


def _lower(label: Label) -> Label:
    return label.lower() if isinstance(label, str) else label


def _lower_field(call: Bound, field: Field) -> Field:
    if field.kind != "text":
        raise FormulaError(f"{call.text} needs text, but {call.operands[0].text} is not text.")
    return Field("text", tuple(dict.fromkeys(map(_lower, field.declared))))


_FACTOR = Function(
    _factor,
    _factor_field,
    parameters={"contr": _CONTRAST, "ref": _REF, "levels": VALUES, "labels": VALUES},
    problem=_factor_problem,
    missing=lambda call: "adds" if _listed(call, "levels") else "spreads",
    as_labels=True,
    wraps=lambda call: not _listed(call, "levels"),
    order=_baseline_first,
)

FACTORS = {
    **dict.fromkeys(("C", "factor", "as.factor"), _FACTOR),
    "relevel": replace(
        _FACTOR,
        parameters={"ref": _REF._replace(skippable=False)},
        problem=lambda call: None if _listed(call, "ref") else 'relevel() needs ref="label".',
        order=_relevel,
    ),
    "interaction": Function(
        _interaction,
        _interaction_field,
        variadic=True,
        parameters={
            "drop": FLAG,
            "sep": Parameter("quoted text", lambda value: isinstance(value, str), "."),
        },
        as_labels=True,
        order=_interaction_order,
        crosses=True,
    ),
    "lower": Function(lambda call, value: relabelled(value, _lower), _lower_field),
}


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


def _interval_labels(call: Bound, breaks: Floats) -> list[Label]:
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
    labels = _interval_labels(call, _breaks(call))
    return Labels(codes, labels).renamed(labels)  # which merges intervals with one label


def _cut_field(call: Bound, field: Field) -> Field:
    result = number(call, field)
    if (labels := call.settings["labels"]) is False:
        return replace(result, single=False)
    return Field("text", numbered=labels is not None and str not in map(type, as_tuple(labels)))


def _interval_order(call: Bound, levels: list[Label], crossed: object) -> list[Label]:
    if call.settings["labels"] is False:
        return levels
    return list(order_labels(levels, list(dict.fromkeys(_interval_labels(call, _breaks(call))))))


def _are_breaks(value: Any) -> bool:
    if isinstance(value, float | int):
        return _COUNT.accepts(value)
    return value != () and all(type(x) in (float, int, Call) for x in as_tuple(value))


def _cut_problem(call: Bound) -> str | None:
    if call.settings["breaks"] is None:
        return (
            "cut() needs breaks: a count, as in cut(x, 3), or a list, as in cut(x, c(0, 5, Inf))."
        )
    return None


INTERVALS = {
    "cut": Function(
        _cut,
        _cut_field,
        parameters={
            "breaks": Parameter(
                "a count from 2 to 10,000, a list of numbers, or quantile()", _are_breaks
            ),
            "labels": VALUES,
            "include.lowest": FLAG,
            "right": FLAG._replace(default=True),
            "dig.lab": whole(1, 17, 3),
        },
        problem=_cut_problem,
        learning=Learning(_learn_breaks, np.asarray, _is_count),
        missing="adds",
        order=_interval_order,
        jumps=True,
        compares=True,
    ),
}
