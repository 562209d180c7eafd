"""Coefficients in words and in the data's units, only where one can be read on its own."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Floats
from betahat.design import Design
from betahat.design.layout import Placed
from betahat.display import number
from betahat.formula import Call, Expr, Name, columns_of
from betahat.inference.term_groups import group_columns, group_name, inputs_of, related_terms
from betahat.levels import label_text
from betahat.models.linear.links import IDENTITY, LOG
from betahat.models.linear.predictor import LinearModel
from betahat.models.linear.single_equation import SingleEquationModel
from betahat.models.model import ClassModel
from betahat.plot.outcomes import baseline, has_cutpoints, outcome_name

_MOST_COLUMNS = 8  # of one term, so that a large factor does not crowd out the rest
_LOG_BASES = {"log": math.e, "log2": 2.0, "log10": 10.0}
NOT_ALONE = (
    "No one coefficient gives the difference that goes with this, as it depends on the values "
    "compared. Read it from the fitted curves or the average changes."
)
UNTESTED = "It has no standard error or test, so its estimate is left to the table."
_ASSOCIATION = (
    "Each statement compares rows that are alike in the model's other terms. It describes an "
    "association, and does not show that changing one thing would change the other."
)
# By the name of exp(coefficient): what it multiplies, and what a reader must know of that.
_RATIOS = {
    "odds ratio": (
        "odds of",
        "Odds are the chance of an outcome divided by the chance of the alternative. Twice the "
        "odds is nearly twice the chance only when the outcome is rare.",
    ),
    "risk ratio": (
        "risk of",
        "The risk of an outcome is its probability, so each risk ratio multiplies that directly.",
    ),
    "rate ratio": (
        "rate of",
        "A rate is the mean count for a given exposure, so each rate ratio multiplies that mean.",
    ),
    "hazard ratio": (
        "hazard of",
        "The hazard here is −log(1 − probability): the rate of events, if the outcome is that at "
        "least one occurs. A hazard ratio is near the ratio of probabilities only when they are "
        "small.",
    ),
}


def explanations(model: LinearModel) -> list[str]:
    """Say how to read the sentences of `meanings`."""
    words = [_ASSOCIATION]
    if model.design.offsets:
        words[0] += " The rows compared also have the same offset."
    if model.ratio in _RATIOS:
        words.append(_RATIOS[model.ratio][1])
    elif model.ratio is None and model.link is not IDENTITY:
        words.append(
            f"Under the {model.link.name} link a coefficient gives a direction, but no ratio and "
            "no fixed difference in the outcome. Read sizes from the curves or the average changes."
        )
    if has_cutpoints(model):
        words.append(
            "The model takes each slope to be the same wherever the classes are split into lower "
            "and higher. The cutpoints only place those splits, and are not effects."
        )
    return words


def variation(model: LinearModel) -> list[str]:
    """Say what any θ or dispersion tells of the spread about the fitted means."""
    found = model.statistics()
    if np.isfinite(theta := found.get("theta", np.nan)):
        return [
            f"A count with mean m has variance m + m²/θ, and θ is estimated as {number(theta, 3)}. "
            "The smaller θ is, the more the counts vary beyond Poisson's variance of m."
        ]
    if isinstance(model, SingleEquationModel) and np.isfinite(found.get("dispersion", np.nan)):
        weighted = "At a weight of 1, the" if model.design.roles.weights else "The"
        return [
            f"{weighted} variance about a fitted mean is estimated as {number(model.dispersion, 3)}"
            f" (the dispersion){_variance_function(model)}."
        ]
    return []


def _variance_function(model: SingleEquationModel) -> str:
    """Say what the dispersion multiplies, where that is a power of the mean."""
    means = np.array([0.125, 0.25, 0.5])
    powers = np.log(model.family.variance(means)) / np.log(means)
    if not np.allclose(powers, power := powers[0]):
        return f" times the {model.family.title.lower().removeprefix('quasi-')} variance"
    plain = {0.0: "", 1.0: " times the mean", 2.0: " times the square of the mean"}
    return plain.get(round(power, 9), f" times the mean to the power {power:g}")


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
    if has_cutpoints(model) or not _is_of_chances(model):
        return [name]
    if model.design.roles.trials or not isinstance(model, ClassModel):
        return [f"a success in {name}"]
    return [f"{name} = {label_text(model.classes[model.event])}"]


def _is_of_chances(model: LinearModel) -> bool:
    """Whether the model's mean is a probability, even where the response holds shares."""
    return not isinstance(model, SingleEquationModel) or model.family.means == (0, 1)


def _sentence(
    model: LinearModel, table: dict[str, Any], place: int, change: str, step: float, outcome: str
) -> str:
    if not np.isfinite(model.coef[place]):
        return (
            f"It helps to predict {outcome} perfectly in some rows (separation), so the data gives "
            "no finite estimate of its size."
        )
    if model.inference is None or np.isnan(model.std_error[place]):
        return UNTESTED
    values = step * np.array([table[k][place] for k in ("estimate", "conf_low", "conf_high")])
    spans_zero = values[1] <= 0 <= values[2]
    unclear = " The data is also consistent with no difference." if spans_zero else ""
    with np.errstate(over="ignore"):
        effect = _effect(model, values, outcome)
    estimate, low, high = effect.figures
    words = f"{effect.before}{estimate} {effect.after}"
    return f"{change} goes with {words} (95% interval {low} to {high}).{unclear}"


class _Effect(NamedTuple):
    """An estimate and its bounds as they are said, and the words around the estimate."""

    figures: list[str]
    after: str
    before: str = ""


def _effect(model: LinearModel, values: Floats, outcome: str) -> _Effect:
    response, link, difference = model.design.response, model.link, "a difference of "
    if model.ratio:
        quantity = _RATIOS[model.ratio][0] if model.ratio in _RATIOS else "mean"
        if has_cutpoints(model):
            quantity += " a higher rather than a lower"
        return _Effect(
            _ratios(np.exp(values)), f"times the {quantity} {outcome}{_per_exposure(model)}"
        )
    if link is not IDENTITY:
        way = "higher" if (values[0] > 0) == link.is_increasing else "lower"
        subject = f"a {way} {'probability' if _is_of_chances(model) else 'mean'} of {outcome}"
        subject = f"{way} classes of {outcome}" if has_cutpoints(model) else subject
        return _Effect(_signed(values), f"on the {link.name} scale", f"{subject}: {difference}")
    if _is_of_chances(model):
        points = f"percentage points in the probability of {outcome}"
        return _Effect(_signed(100 * values), points, difference)
    if logged := _logged(response.expr):
        typical = f"times the typical (geometric mean) {logged[0]}"
        return _Effect(_ratios(logged[1] ** values), typical)
    if response.levels:
        share = outcome_name(model).removeprefix("Share")
        return _Effect(_signed(100 * values), f"percentage points in the share{share}", difference)
    return _Effect(_signed(values), f"in {outcome}", difference)


def _per_exposure(model: LinearModel) -> str:
    """Name the exposure that a mean is proportional to, if the only offset is its natural log."""
    logs = [_logged(expr) for expr in model.design.offsets]
    if model.link is LOG and len(logs) == 1 and logs[0] and logs[0][1] == math.e:
        return f" per unit of {logs[0][0]}"
    return ""


def _signed(values: Floats) -> list[str]:
    return [("−" if x < 0 else "+") + number(abs(x), 3).removeprefix("+") for x in values]


def _ratios(values: Any) -> list[str]:
    """Write ratios with enough digits to tell them from 1."""
    gap = np.nanmax(np.abs(values - 1))
    digits = min(9, 2 - math.floor(math.log10(gap))) if 0 < gap < 0.1 else 3
    return [number(value, digits) for value in values]
