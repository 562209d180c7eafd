"""The changes of input that marginal effects compare, and the predictions under each."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, islice
from math import cbrt
from typing import NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import DataError
from betahat.base.levels import Label, label_text
from betahat.design import Encoding, Rows
from betahat.design.variables import Variable
from betahat.families.links import IDENTITY
from betahat.formula import Call, Name, columns_of, is_steep_in
from betahat.inference.effects.average_predictions import (
    column_levels,
    n_gradients,
    prediction_sums,
)
from betahat.inference.effects.each_level import EachLevel
from betahat.inference.effects.held_factors import holding_factors, with_held
from betahat.linalg.matrices import Matrix, as_dense, as_sparse, stack_rows
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch, Labels
from betahat.sources.batch import Column, SparseRows, join_columns

# BLAS rounds the last few rows of a block differently, so spare copies take up this many.
_SPARE_ROWS = 32
_LEAST_STEP = 4 * np.finfo(float).eps  # as a share of the value, so that rounding cannot undo it


class Change(NamedTuple):
    """One column to change: a number by a step, or anything to each of `levels`."""

    term: str
    column: str
    inputs: tuple[str, ...]  # the columns of the data that it stands for
    levels: tuple[Label, ...] = ()
    place: int | None = None  # within a 2-D array
    spread: float = 1.0
    least: float = np.inf  # a step is in proportion to the value's size, or to this if larger
    is_straight: bool = False  # the mean is linear in it, so a long step is exact and rounds less

    def contrasts(self, scale: str) -> list[str]:
        """Name the comparisons that it gives."""
        if not self.levels:
            return ["+1" if scale == "ratio" else "slope"]
        base, sign = label_text(self.levels[0]), "/" if scale == "ratio" else "-"
        return [f"{label_text(level)} {sign} {base}" for level in self.levels[1:]]


def plan_changes(
    model: LinearModel, rows: Rows
) -> tuple[Encoding, dict[str, Variable], list[Change]]:
    """Return the design and columns that `holding_factors` gives, and the changes to make."""
    design = rows.design
    inputs = [columns_of(variable.expr) for variable in design.variables]
    binary = _binary_columns(rows)
    discrete = {name for name in design.inputs if design.fields[name].kind in ("text", "boolean")}
    discrete |= {name for name, marks in binary.items() if marks.all()}
    # Levels that several variables read, or that become a number, are changed at their source.
    shared = {
        name
        for variable, names in zip(design.variables, inputs, strict=True)
        for name in names
        if name in discrete
        and (variable.levels is None or sum(name in other for other in inputs) > 1)
    }
    factors = [
        variable
        for variable, names in zip(design.variables, inputs, strict=True)
        if variable.levels and shared.isdisjoint(names)
    ]
    holding, held = holding_factors(design, factors)
    sloped = {name for v in holding.variables if v.levels is None for name in columns_of(v.expr)}

    exprs = [*(variable.expr for variable in design.variables), *design.offsets]
    calls = [expr for expr in exprs if isinstance(expr, Call)]
    steep = {name for call in calls for name in columns_of(call) if is_steep_in(call, name)}
    curved = {name for expr in exprs if not isinstance(expr, Name) for name in columns_of(expr)}
    is_linear = model.link is IDENTITY and not model.mean_labels

    def at_source(name: str) -> list[Change]:
        if design.fields[name].kind in ("text", "boolean"):
            return [Change(name, name, (name,), column_levels(rows, name))]
        found = _number_changes(design, name, binary.get(name), name in steep)
        return [own._replace(is_straight=is_linear and name not in curved) for own in found]

    changes: dict[str, list[Change]] = {}
    for variable in holding.variables:
        for name in (name for name in columns_of(variable.expr) if name not in changes):
            if name in held:
                own = held[name]
                names = columns_of(own.expr)
                changes |= {source: at_source(source) for source in names if source in shared}
                # In x * (x > 5), the condition gets no effect of its own beside x's slope.
                if own.levels is None:  # such as round(x), whose slope is for one unit of itself
                    changes[name] = [Change(own.expr.text, name, names)]
                elif own in factors or (sloped.isdisjoint(names) and not shared.issuperset(names)):
                    changes[name] = [Change(own.expr.text, name, names, own.levels or ())]
            elif name in shared or variable.levels is None:
                changes[name] = at_source(name)
    return holding, held, [c for own in changes.values() for c in own if len(c.levels) != 1]


def _binary_columns(rows: Rows) -> dict[str, Bools]:
    """For the numbers whose range spans 0 and 1, mark each column that takes no other value."""
    design = rows.design
    names = []
    for name in design.inputs:
        field = design.fields[name]
        if field.kind == "number" and name in design.ranges:
            low, high = design.ranges[name]
            if (low, high) == (0, 1) or (field.width and low <= 0 and high >= 1):
                names.append(name)

    def count_others(batch: Batch) -> tuple[Floats, ...]:
        columns = (np.asarray(batch.columns[name]).reshape(len(batch), -1) for name in names)
        return tuple(
            ((column > 0) & (column != 1) | (column < 0)).sum(axis=0) for column in columns
        )

    others = rows.reduce_batches(count_others) if names else ()
    return {name: count == 0 for name, count in zip(names, others, strict=True)}


def _number_changes(
    design: Encoding, name: str, binary: Bools | None, is_steep: bool
) -> list[Change]:
    low, high = design.ranges[name]
    spread = (high - low) or abs(high) or 1.0
    least = np.inf
    if is_steep:  # a step must shrink with the value
        least = 0.0 if low > 0 else min(spread, 1.0)
    whole = Change(name, name, (name,), spread=spread, least=least)
    changes = [whole]
    if width := design.fields[name].width:
        changes = [whole._replace(term=f"{name}[{k + 1}]", place=k) for k in range(width)]
    if binary is not None:
        for place in np.flatnonzero(binary):
            changes[place] = changes[place]._replace(levels=(0, 1))
    return changes


class _Scenario(NamedTuple):
    """Some rows with one input changed."""

    design: Encoding  # that encodes them
    changed: Mapping[str, Column]
    weights: Floats
    stepped: str = ""  # the column, if it took a small step


def change_sums(
    model: LinearModel,
    design: Encoding,
    held: dict[str, Variable],
    changes: list[Change],
    factors: Mapping[str, EachLevel],
    scale: str,
    batch: Batch,
    weights: Floats,
) -> Matrix:
    """Sum predictions under each change, as (sides × means × effects, 1 + parameters).

    A ratio has two sides, after and before. A difference has one, which is after less before.
    There follow (means × changes) rows of what each change starts from, which show its rounding.
    The sums are sparse if the levels are many. `factors` has the held columns.
    """
    n_levels = sum(len(change.levels) for change in changes)
    stored = as_sparse if n_levels * n_gradients(model) > tuning.SPARSE_MATRIX_VALUES else as_dense
    batch, is_ratio = with_held(batch, held, design.state), scale == "ratio"
    columns, unchanged = batch.columns, _Scenario(design, {}, weights)
    steps = {name: own for name, own in held.items() if own.levels in (None, (False, True))}

    def through(change: Change) -> Encoding:
        # A change of level at the source must reach the conditions that read it.
        return design if change.column in held else model.design

    def is_at_once(change: Change) -> bool:
        return change.column in factors and factors[change.column].suits(batch)

    def at_once(change: Change) -> Matrix:
        first = Batch({**columns, **next(scenarios(change)).changed}, batch.rows)
        return factors[change.column].sums(first, weights)

    def scenarios(change: Change) -> Iterator[_Scenario]:
        name = change.column
        if change.levels:
            for column in _filled(columns[name], change.place, change.levels):
                yield _Scenario(through(change), {name: column}, weights)
        elif is_ratio:
            # A whole unit may cross a condition or a step, so those are not held still.
            raised = np.array(columns[name], np.float64)
            raised[np.s_[:] if change.place is None else np.s_[:, change.place]] += 1
            moved = with_held(Batch({**columns, name: raised}, batch.rows), steps, design.state)
            yield _Scenario(design, {**moved.columns, name: raised}, weights)
        else:
            below, above, distance = _stepped(change, np.asarray(columns[name], np.float64))
            per_unit = np.fmax(weights / distance, 0.0)  # a value that is missing does not move
            yield _Scenario(design, {name: below}, per_unit, name)
            yield _Scenario(design, {name: above}, per_unit, name)

    # Each scenario is compared with its change's first, or if it has no other, with `unchanged`.
    pairs, starts, first = [], [], int(is_ratio)
    for size in (len(change.levels) or (1 if is_ratio else 2) for change in changes):
        pairs += [(first + k, first) for k in range(1, size)] or [(first, 0)]
        starts.append(pairs[-1][1])
        first += size
    predict = partial(_sums, model, batch, unchanged)
    sums = list(map(stored, predict([unchanged]))) if is_ratio else []
    for is_quick, run in groupby(changes, is_at_once):
        some = list(run)
        found = map(at_once, some) if is_quick else _gathered(predict(chain(*map(scenarios, some))))
        sums += map(stored, found)
    n_means, stacked = len(model.mean_labels) or 1, stack_rows(sums)
    sides = np.array(pairs).T[:, None] * n_means + np.arange(n_means)[:, None]
    after, before = sides.reshape(2, -1)
    compared = stacked[sides.ravel()] if is_ratio else stacked[after] - stacked[before]
    origins = np.array(starts) * n_means + np.arange(n_means)[:, None]
    return stack_rows([compared, stacked[origins.ravel()]])


def _sums(
    model: LinearModel, batch: Batch, unchanged: _Scenario, scenarios: Iterable[_Scenario]
) -> Iterator[Floats]:
    """Yield (scenarios × means, 1 + parameters), predicting a few rows under many at once."""
    most = max(1, tuning.EFFECT_STACKED_VALUES // (len(batch) * model.design.values_a_row))
    if model.mean_labels or any(isinstance(x, SparseRows) for x in batch.columns.values()):
        most = 1
    n_spare = 0 if most == 1 else -(-_SPARE_ROWS // len(batch))

    def predict(stack: list[_Scenario]) -> Floats:
        block = stack[0].design.encode(_stacked(batch, stack), response=False)
        weights = stack[0].weights if len(stack) == 1 else np.array([own.weights for own in stack])
        return prediction_sums(model, block, weights)

    def is_refused(scenario: _Scenario) -> bool:
        with suppress(DataError):
            predict([scenario])
            return False
        return True

    n_means = len(model.mean_labels) or 1
    for _, alike in groupby(scenarios, lambda scenario: scenario.design):
        while stack := list(islice(alike, most)):
            try:
                yield predict(stack + stack[-1:] * n_spare)[: len(stack) * n_means]
            except DataError as error:
                predict([unchanged])  # the rows themselves may be at fault, not a change
                culprit = next(own for own in stack if is_refused(own))
                if not culprit.stepped:
                    raise
                raise DataError(
                    f"{culprit.stepped!r} has no slope at the edge of a function's domain, as with "
                    "sqrt(0). Shift it inside the function, or use log1p()."
                ) from error


def _gathered(parts: Iterable[Floats]) -> Iterator[Floats]:
    """Join small arrays, since making each one sparse would take longer than finding it."""
    some: list[Floats] = []
    size = 0
    for part in parts:
        some.append(part)
        if (size := size + part.size) > tuning.EFFECT_STACKED_VALUES:
            yield stack_rows(some)
            some, size = [], 0
    if some:
        yield stack_rows(some)


def _stacked(batch: Batch, scenarios: Sequence[_Scenario]) -> Batch:
    """Repeat some rows, changed as in each scenario."""
    pieces = {name: [column] * len(scenarios) for name, column in batch.columns.items()}
    for place, scenario in enumerate(scenarios):
        for name, column in scenario.changed.items():
            pieces[name][place] = column
    columns = {name: join_columns(own) for name, own in pieces.items()}
    return Batch(columns, np.concatenate([batch.row_numbers()] * len(scenarios)))


def _filled(column: Column, place: int | None, levels: Sequence[Label]) -> Iterator[Column]:
    """Yield a column, or one place of a 2-D array, with each level in every row."""
    for code, level in enumerate(levels):
        if isinstance(column, Labels):  # those that share their labels are quick to join
            yield Labels(np.full(len(column), code), levels)
        else:
            filled = np.array(column)  # a sparse matrix is written out
            filled[np.s_[:] if place is None else np.s_[:, place]] = level
            yield filled


def _stepped(change: Change, column: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a column a step lower and a step higher, and the distance after rounding."""
    if change.place is not None:
        own, below, above = np.s_[:, change.place], column.copy(), column.copy()
        below[own], above[own], distance = _stepped(change._replace(place=None), column[own])
        return below, above, distance
    sizes, least, spread = np.abs(column), change.least, change.spread
    scales = sizes.clip(least, spread) if least < spread else spread
    # Far from zero a product with the column rounds more, and the best step grows as a cube root.
    growth = cbrt(max(float(np.fmax.reduce(sizes, initial=0.0)) / spread, 1.0))
    share = 1.0 if change.is_straight else tolerances.DERIVATIVE_STEP * growth
    steps = np.maximum(share * scales, _LEAST_STEP * sizes)
    below, above = column - steps, column + steps
    return below, above, above - below
