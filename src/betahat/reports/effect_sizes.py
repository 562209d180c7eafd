"""Comparable changes in a model's predictors, and which predictors matter most."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import DataError
from betahat.base.levels import label_text
from betahat.design import Encoding
from betahat.design.layout import Placed
from betahat.design.variables import Variable
from betahat.formula import Name, columns_of
from betahat.inference.term_groups import group_columns, group_name, inputs_of, related_terms
from betahat.plot.predictors import Predictor, numbers_in
from betahat.plot.sampling import Sample
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model
from betahat.results.summaries import marks_gaps_in
from betahat.sources import Batch
from betahat.sources.batch import SparseRows

# Points along a column's range, unevenly spaced so that no periodic function looks linear.
_GRID = np.linspace(0, 1, 33) ** 1.1
_BINS = 8
_MOST_OF_A_MATRIX = 50  # more than a report describes
_LONGEST_LABEL = 34


class Increment(NamedTuple):
    """A change in a predictor that moves one of the design's columns, and no other."""

    words: str  # to start a sentence
    label: str  # for a plot
    size: float  # how far the column moves


class Effect(NamedTuple):
    """What a report describes as one effect: a number, a factor, or terms that share predictors."""

    name: str
    predictors: list[str]
    columns: list[int]
    increments: list[Increment] | None  # for each column, if its coefficient can be read alone
    is_aliased: Bools  # the columns that are part of a linear dependency
    importance: float  # the standard deviation of what it adds to the linear predictor
    factor: Variable | None = None


def effects_of(model: LinearModel, sample: Sample | None) -> list[Effect]:
    """List a model's effects, the largest first. With no rows, spreads come from the ranges."""
    design, found = model.design, list[Effect]()
    offsets = {name for expr in design.offsets for name in columns_of(expr)}
    for group in _term_groups(design):
        item, variable = group[0], design.variables[group[0].term.variables[0]]
        is_alone = len(group) == len(item.term.variables) == 1
        is_alone = is_alone and offsets.isdisjoint(inputs_of(design, item))
        is_basis = variable.width is not None and not isinstance(variable.expr, Name)
        if is_alone and variable.levels is None and not is_basis:
            found += _numbers(model, item, variable, sample)
            continue
        columns, increments, factor = group_columns(group), None, None
        if is_alone and variable.levels is not None:
            factor = variable
        if factor and not (item.term.full[0] or factor.sums_to_zero):
            increments = _level_increments(design, factor)
        names = list(dict.fromkeys(name for each in group for name in inputs_of(design, each)))
        if sample is not None:
            parts = sample.block.select(np.array(columns)).dot(model.centred[:, columns])
            importance = max(_std_dev(part, sample.stands_for) for part in parts)
        elif factor:  # whose levels are taken as equally common
            importance = max(
                float(by_level(factor, own).std()) for own in model.centred[:, columns]
            )
        else:
            importance = math.inf
        aliased = _aliased(model, columns, 1.0)
        found.append(
            Effect(group_name(group), names, columns, increments, aliased, importance, factor)
        )
    return sorted(found, key=lambda each: (bool(each.is_aliased.all()), -each.importance))


def by_level(factor: Variable, coef: Floats) -> Floats:
    """Turn the coefficients of a factor's columns into an effect for each of its levels."""
    if len(coef) == len(factor.levels or ()):
        return coef
    with np.errstate(invalid="ignore"):
        return factor.level_effects(coef)


def by_importance(
    model: Model, known: list[Predictor], sample: Sample
) -> tuple[list[Predictor], list[str]]:
    """Rank predictors by their effect in a linear model, or else by association with the response.

    Those with no effect are left out. The names of any that are aliased are returned separately.
    """
    if not has_coefficients(model):
        return sorted(known, key=lambda each: -_association(model.design, each, sample)), []
    named = defaultdict(list)  # a 2-D array's name stands for all its columns
    for each in known:
        for name in {each.name, each.column}:
            named[name].append(each)
    ranked, aliased = dict[Predictor, None](), list[str]()
    for effect in effects_of(model, sample):
        if effect.is_aliased.all():
            aliased += effect.predictors
        elif effect.importance:
            ranked |= dict.fromkeys(each for name in effect.predictors for each in named[name])
    return list(ranked), [name for name in aliased if ranked.keys().isdisjoint(named[name])]


def _term_groups(design: Encoding) -> Iterator[list[Placed]]:
    """Group related terms, but keep x and is.na(x) apart, since x's slope can be read alone."""
    for group in related_terms(design):
        own = [design.variables[index] for item in group for index in item.term.variables]
        n_indicators = sum(marks_gaps_in(variable) is not None for variable in own)
        has_indicator = len(group) == len(own) == 2 and n_indicators == 1
        yield from ([item] for item in group) if has_indicator else [group]


def _strongest_columns(model: LinearModel, item: Placed, values: Any, weights: Any) -> Ints:
    """Choose the few columns of a wide matrix that could be described."""
    if len(item.columns) <= _MOST_OF_A_MATRIX:
        return np.arange(len(item.columns))
    sizes = np.abs(model.centred[:, item.columns]).max(axis=0)
    if values is not None:
        shares = weights / weights.sum()
        # A sparse matrix stays so. A dense one is shifted, so that offsets do not swamp its spread.
        matrix = values.matrix if isinstance(values, SparseRows) else values - (values[0] + 0.0)
        sizes *= np.sqrt(np.abs(shares @ (matrix * matrix) - (shares @ matrix) ** 2))
    return np.argsort(-sizes, kind="stable")[:_MOST_OF_A_MATRIX]


def _numbers(
    model: LinearModel, item: Placed, variable: Variable, sample: Sample | None
) -> Iterator[Effect]:
    """Give each numeric column an increment of about one standard deviation."""
    design, inputs = model.design, inputs_of(model.design, item)
    weights, values = None, None
    if sample is not None:
        weights, values = sample.stands_for, variable.values(sample.block.batch, design.state)
    for place in _strongest_columns(model, item, values, weights).tolist():
        column, is_matrix = item.columns[place], variable.width is not None
        name = design.names[column]
        own = None if values is None else numbers_in(values, place if is_matrix else None)
        increment = None if is_matrix else _in_own_units(design, variable, sample)
        if increment is None:
            increment = _increase(name, 1.0 if own is None else _round_std_dev(own, weights))
        std_dev = abs(increment.size) if own is None else _std_dev(own, weights)
        slopes = np.nan_to_num(model.coef[model.places([column])], posinf=np.inf, neginf=np.inf)
        importance = float(np.abs(slopes).max() * std_dev) if std_dev else 0.0
        names = [name] if is_matrix else inputs
        yield Effect(
            name,
            names,
            [column],
            [increment],
            _aliased(model, [column], increment.size),
            importance,
        )


def _in_own_units(design: Encoding, variable: Variable, sample: Sample | None) -> Increment | None:
    """Give a change in the data's own units, if the variable is linear in a column or its log."""
    name, *others = columns_of(variable.expr)
    low, high = design.ranges.get(name, (0.0, 0.0))
    if others or low == high or design.fields[name].width is not None:
        return None
    grid, weights = low + (high - low) * _GRID, None
    if sample is not None:
        values, weights = np.asarray(sample.block.batch.columns[name], float), sample.stands_for
    else:
        is_small_count = high - low < 5 and low % 1 == high % 1 == 0
        values = np.arange(low, high + 1) if is_small_count else grid
    transformed = np.full(len(grid), np.nan)
    with suppress(DataError), np.errstate(all="ignore"):  # the grid may leave a function's domain
        transformed = variable.values(Batch({name: grid}, range(len(grid))), design.state) + 0.0
    if slope := _slope(grid, transformed):
        size = _round_std_dev(values, weights)
        unit = (" day" if size == 1 else " days") if design.fields[name].kind == "date" else ""
        return _increase(name, size, unit)._replace(size=slope * size)
    if low > 0 and (slope := _slope(np.log(grid), transformed)):
        ratio = math.exp(_std_dev(np.log(values), weights)) if np.ptp(values) else 1.1
        if ratio >= 2:
            ratio = _rounded(ratio)
            words = f"{ratio:,.15g} times as much {name}"
            return Increment(words, f"{name} ×{ratio:,.15g}", slope * math.log(ratio))
        more = _rounded(100 * (ratio - 1))
        return Increment(
            f"{more:g}% more {name}", f"{name} +{more:g}%", slope * math.log1p(more / 100)
        )
    return None


def _level_increments(design: Encoding, factor: Variable) -> list[Increment]:
    """Give the change from a factor's baseline to each other level."""
    name, (first, *rest) = factor.expr.text, map(label_text, factor.levels or ())
    if column := marks_gaps_in(factor):
        is_filled = design.filling is not None and column in design.filling.indicators
        other = "has its median value" if is_filled else "is known"
        words = f"A row where {column} is missing, compared with one where it {other},"
        return [Increment(words, f"{column} is missing", 1) for _ in rest]
    return [
        Increment(f"{name} = {level}, compared with {first},", _level_label(name, level, first), 1)
        for level in rest
    ]


def _level_label(name: str, level: str, baseline: str) -> str:
    whole = f"{name}: {level} vs {baseline}"
    return whole if len(whole) <= _LONGEST_LABEL else f"{name}: {level}"


def _increase(name: str, size: float, unit: str = "") -> Increment:
    amount = f"{size:,.15g}{unit}"
    return Increment(f"An increase of {amount} in {name}", f"{name} +{amount}", size)


def _slope(xs: Floats, ys: Floats) -> float | None:
    """Return the slope of points that lie on a line."""
    if not np.isfinite(ys).all():
        return None
    slope = float((ys[-1] - ys[0]) / (xs[-1] - xs[0]))
    is_line = np.abs(ys - ys[0] - slope * (xs - xs[0])).max() <= 1e-6 * np.ptp(ys)
    return slope if is_line else None


def _std_dev(values: Floats, weights: Floats | None) -> float:
    departures = values - np.average(values, weights=weights)
    return float(np.sqrt(np.average(departures**2, weights=weights)))


def _round_std_dev(values: Floats, weights: Floats | None) -> float:
    """Return a round number near the standard deviation; for whole numbers, a whole one."""
    size = _rounded(_std_dev(values + 0.0, weights)) or 1.0
    return max(1.0, float(round(size))) if (values % 1 == 0).all() else size


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _aliased(model: LinearModel, columns: list[int], size: float) -> Bools:
    """Mark columns whose coefficients are not identified, as they are part of a dependency."""
    null = model.basis.null_vector
    if null is None:
        return np.zeros(len(columns), bool)
    return np.asarray(model.basis.aliased[columns] | (np.abs(null[columns] * size) > 1))


def _association(design: Encoding, predictor: Predictor, sample: Sample) -> float:
    """Return the R² of the response on a predictor's bins, less its expected value by chance."""
    block, weights = sample.block, sample.stands_for
    if predictor.discrete:
        bins = predictor.labels(block.batch).codes
    else:
        values = predictor.numbers(block.batch)
        bins = np.searchsorted(sample.quantiles(values, np.arange(1, _BINS) / _BINS), values)
    ys = block.y == np.unique(block.y)[:, None] if design.n_classes else block.y[None]
    ys = ys - np.average(ys, axis=1, weights=weights)[:, None]
    sizes = np.bincount(bins, weights)
    sums = np.array([np.bincount(bins, weights * y) for y in ys])[:, sizes > 0]
    between = (sums**2 / sizes[sizes > 0]).sum() / ((ys**2 @ weights).sum() or 1.0)
    return float(between - (sums.shape[1] - 1) / len(bins))
