"""Coefficients in words and in the data's units, only where one can be read on its own."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from betahat.design import Design
from betahat.design.layout import Placed
from betahat.display import number
from betahat.formula import Call, Expr, Name, columns_of
from betahat.inference.term_groups import group_columns, group_name, inputs_of, related_terms
from betahat.levels import label_text
from betahat.models.linear.predictor import LinearModel
from betahat.models.model import ClassModel
from betahat.plot.estimates import baseline
from betahat.plot.predictions import outcome_name

_MOST_COLUMNS = 8  # of one term, so that a large factor does not crowd out the rest
_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}
NOT_ALONE = (
    "No one coefficient gives the difference that goes with this, as it depends on the values "
    "compared. Read it from the fitted curves or the average changes."
)


def meanings(model: LinearModel) -> Iterator[tuple[str, str]]:
    """Yield each term's name with a sentence on what the fit says of it."""
    design, table = model.design, model.tidy_columns()
    offsets = {name for expr in design.offsets for name in columns_of(expr)}
    outcomes = _outcomes(model)
    for group in related_terms(design):
        item = group[0]
        alone = len(group) == 1 and offsets.isdisjoint(inputs_of(design, item))
        changes = _changes(design, item) if alone else None
        lost = model.basis.aliased[group_columns(group)]
        if lost.all():
            yield group_name(group), "No estimate: it is constant, or repeats earlier terms."
        elif lost.any():
            yield group_name(group), "Part of it repeats other terms, so it cannot be read alone."
        elif changes is None:
            yield group_name(group), NOT_ALONE
        elif len(changes) > _MOST_COLUMNS:
            yield item.name, f"It has {len(changes):,} estimates, which are left to the table."
        else:
            for column, (change, step) in zip(item.columns, changes, strict=True):
                for place, outcome in zip(model.places([column]), outcomes, strict=True):
                    yield (
                        table["term"][place],
                        _sentence(model, table, place, change, step, outcome),
                    )


def _changes(design: Design, item: Placed) -> list[tuple[str, float]] | None:
    """Describe a comparison for each column, with how far it moves the column; None if none can."""
    if len(item.term.variables) > 1:
        return None
    variable = design.variables[item.term.variables[0]]
    expr, name = variable.expr, variable.expr.text
    if variable.levels is not None:
        if item.term.full[0]:
            return None
        first, *rest = map(label_text, variable.levels)
        return [(f"{name} = {level}, compared with {first},", 1.0) for level in rest]
    if logged := _logged(expr):
        return [(f"10% more {logged[0]}", math.log(1.1, logged[1]))]
    if _column_in(expr) is None and not isinstance(expr, Name):
        return None
    if isinstance(expr, Call) and expr.function == "scale":
        return [(f"One standard deviation more {_column_in(expr)}", 1.0)]
    if isinstance(expr, Call) and expr.function not in ("center", "I"):
        return None
    name = _column_in(expr) or name
    if variable.width is not None:
        return [(f"An increase of 1 in {column}", 1.0) for column in variable.column_names()]
    low, high = design.census.ranges.get(name, (0.0, 1.0))
    # A round step that is small beside the column's range, since one unit may be tiny or vast.
    step = 10.0 ** math.floor(math.log10((high - low) / 5)) if high > low else 1.0
    if 1 <= high - low < 5:
        step = 1.0
    days = " day" if step == 1 else " days"
    unit = days if design.fields[name].kind == "date" else ""
    return [(f"An increase of {step:,.15g}{unit} in {name}", step)]


def _column_in(expr: Expr) -> str | None:
    """Return the column that a call takes as its only argument."""
    if isinstance(expr, Call) and len(expr.args) == 1 and not expr.options:
        return expr.args[0].name if isinstance(expr.args[0], Name) else None
    return None


def _logged(expr: Expr) -> tuple[str, float] | None:
    """Return the column and the base of a plain logarithm."""
    if isinstance(expr, Call) and expr.function in _LOG_BASES and (name := _column_in(expr)):
        return name, _LOG_BASES[expr.function]
    return None


def _outcomes(model: LinearModel) -> list[str]:
    """Name what each equation describes."""
    name = model.design.response.expr.text
    if model.equation_labels:
        against = label_text(baseline(model))
        return [
            f"{name} = {label_text(label)} rather than {against}" for label in model.equation_labels
        ]
    if not isinstance(model, ClassModel):
        return [name]
    if model.design.roles.trials:
        return [f"a success in {name}"]
    return [f"{name} = {label_text(model.classes[model.event])}"]


def _sentence(
    model: LinearModel, table: dict[str, Any], place: int, change: str, step: float, outcome: str
) -> str:
    values = step * np.array([table[k][place] for k in ("estimate", "conf_low", "conf_high")])
    if not np.isfinite(values[0]):
        return (
            f"It helps to predict {outcome} perfectly in some rows (separation), so the data gives "
            "no finite estimate of its size."
        )
    spans_zero = values[1] <= 0 <= values[2]
    unclear = " The data is also consistent with no difference." if spans_zero else ""
    response = model.design.response
    with np.errstate(over="ignore"):
        if model.ratio:
            estimate, low, high = _ratios(np.exp(values))
            effect = f"{estimate} times the odds of {outcome}"
        elif logged := _logged(response.expr):
            estimate, low, high = _ratios(logged[1] ** values)
            effect = f"{estimate} times the typical (geometric mean) {logged[0]}"
        elif response.levels:
            estimate, low, high = map(_signed, 100 * values)
            share = outcome_name(model).removeprefix("Share")
            effect = f"a difference of {estimate} percentage points in the share{share}"
        else:
            estimate, low, high = map(_signed, values)
            effect = f"a difference of {estimate} in {outcome}"
    interval = f" (95% interval {low} to {high})" if np.isfinite(values).all() else ""
    return f"{change} goes with {effect}{interval}.{unclear}"


def _signed(value: float) -> str:
    return ("−" if value < 0 else "+") + number(abs(value), 3).removeprefix("+")


def _ratios(values: Any) -> list[str]:
    """Write ratios with enough digits to tell them from 1."""
    gap = np.nanmax(np.abs(values - 1))
    digits = min(9, 2 - math.floor(math.log10(gap))) if 0 < gap < 0.1 else 3
    return [number(value, digits) for value in values]
