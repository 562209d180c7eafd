"""Check a loaded fit before anyone relies on it: its encoding, its own record, and a trial."""

from dataclasses import replace
from itertools import chain
from math import prod

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.soundness import are_below, require, require_shapes
from betahat.design import Encoding
from betahat.design.block import GroupCodes
from betahat.design.expressions import evaluate, field_of, stateful_calls
from betahat.design.groups import Grouping
from betahat.formula import Call, Name, bind, columns_of, parse, parse_expression, setting
from betahat.formula.functions.record import as_tuple
from betahat.results.model import Model
from betahat.sources import Batch, Column, Labels

# Two sizes, since an array of the wrong shape can broadcast against one by chance.
_TRIAL_ROWS = (2, 3)


def require_sound(fit: Model) -> None:
    """Raise `Damage` unless the fit's sizes and indices agree, and it prints and predicts."""
    _check_design(fit.design)
    for inner in chain(*fit.inner_models().values()):
        require_sound(inner)
    fit.require_sound()
    _try_out(fit)


def _check_design(design: Encoding) -> None:
    parse(design.formula)
    widths = [field.width for field in design.fields.values() if field.width is not None]
    require(
        all(0 < n <= limits.PENALIZED_COLUMNS for n in widths), "a column has an impossible width"
    )
    named = [*columns_of(design.response.expr), *design.roles.named().values()]
    require(design.fields.keys() >= {*design.inputs, *named}, "a column is not described")
    for variable in (design.response, *design.variables):
        field = field_of(variable.expr, design.fields)
        require(variable.width == field.width, "a variable has the wrong width")
        if variable.levels is None:
            require(field.kind in ("number", "date"), "a factor has no levels")
        else:
            distinct = len(set(variable.levels))
            require(0 < distinct == len(variable.levels), "a factor's levels are not distinct")
            require(0 <= (variable.fallback or 0) < distinct, "a factor falls back on no level")
    for offset in design.offsets:
        field = field_of(offset, design.fields)
        require(field.kind != "text" and field.width is None, "an offset is not a number")
    for term in chain(design.terms, *(group.slopes for group in design.groups)):
        in_range = all(0 <= index < len(design.variables) for index in term.variables)
        require(in_range and 0 < len(term.variables) == len(term.full), "a term is malformed")
    require(design.centre.shape in ((0,), design.layout.places.shape), "centre has the wrong shape")
    exprs = [variable.expr for variable in (design.response, *design.variables)]
    for call in chain(*stateful_calls([*exprs, *design.offsets, *design.unchosen])):
        _check_transform(call, design)
    for group in design.groups:
        _check_grouping(group.grouping)
    require(0 < design.weight_scale < np.inf, "its weights have an impossible scale")
    if sample := design.sample:
        strata = sample.strata
        require((strata and strata.name) == design.roles.strata, "its strata are of another column")
        require_shapes(sample, n_units=(len(strata) if strata else 1,))
        if strata:
            _check_grouping(Grouping((strata,)))
    if own := design.instruments:
        start, stop = own.columns
        is_placed = 0 <= start < design.width and own.centres.shape == (stop - start,)
        require(is_placed, "its instruments are misplaced")
        _check_design(design.with_instruments)
    elif filling := design.filling:
        imputed = {*filling.medians, *filling.labels, *filling.n_filled}
        require(imputed <= set(design.inputs), "an imputed column is not in the model")
        for name, medians in filling.medians.items():
            fits = len(medians) == (design.fields[name].width or 1)
            require(fits and np.isfinite(medians).all(), "a median is malformed")


def _check_grouping(factor: Grouping) -> None:
    require(
        len(factor.keys) and (factor.cells is None) == (len(factor.keys) == 1), "cells are amiss"
    )
    for ids in filter(None, [factor.cells, *(key.ids for key in factor.keys)]):
        values = ids.values
        ascending = values.ndim == 1 and (values[1:] > values[:-1]).all()
        sound = ascending and values.dtype.name in ("int64", "uint64", "float64")
        require(sound and np.isfinite(values).all(), "a grouping's ids are not in order")
    for key in factor.keys:
        distinct = len(key) and len(set(key.labels)) == len(key.labels)
        require(distinct, "a grouping's levels are not distinct")
        require(key.ids or not key.dated, "a grouping's dates are not numbers")
    if factor.cells:
        n_cells = prod(map(len, factor.keys))
        exist = len(factor) and n_cells < 2**62 and are_below(factor.cells.values, n_cells)
        require(exist, "a grouping has cells that do not exist")


def _try_out(fit: Model) -> None:
    """Print the fit, and score made-up rows."""
    str(fit.summary())
    fit.statistics()
    require(len(set(map(len, fit.tidy_columns().values()))) <= 1, "its table is ragged")
    for n_rows in _TRIAL_ROWS:
        design, batch = _trial_rows(fit.design, n_rows)
        scorer = replace(fit, design=design).scorer()
        groups = tuple(GroupCodes(own.kind, np.zeros(n_rows, np.intp)) for own in fit.design.groups)
        scores = scorer.compute(replace(design.encode(batch, response=False), groups=groups))
        require(scores.shape == (scorer.size, n_rows), "its predictions have the wrong shape")


def _trial_rows(design: Encoding, n_rows: int) -> tuple[Encoding, Batch]:
    """Make each variable a column of its own, since no made-up value suits every expression."""
    columns: dict[str, Column] = {}
    variables = []
    for place, variable in enumerate(design.variables):
        name = str(place)
        expr = parse_expression(f"C(`{name}`, sum)") if variable.sums_to_zero else Name(name)
        variables.append(replace(variable, expr=expr))
        if variable.levels:
            columns[name] = Labels(np.arange(n_rows) % len(variable.levels), variable.levels)
        else:
            columns[name] = _filled(0.0, n_rows, variable.width)
    plain = replace(design, variables=tuple(variables), offsets=(), groups=())
    return plain, Batch(columns, range(n_rows))


def _check_transform(call: Call, design: Encoding) -> None:
    """Apply what a transform learned to the first number it learned, a centre or a knot."""
    learned = design.state.get(call.source, ())
    require(learned and np.isfinite(learned).all(), f"{call.text} has learned nothing usable")
    if bind(call).function.summary:
        size = len(as_tuple(setting(call, "probs")))
        require(len(learned) == size, f"{call.text} has learned the wrong number of values")
        return
    alone = Call(call.function, (Name("x"), *call.args[1:]), call.options)
    n_rows, width = _TRIAL_ROWS[-1], field_of(call, design.fields).width
    x = _filled(learned[0], n_rows, field_of(call.args[0], design.fields).width)
    column = evaluate(alone, Batch({"x": x}, range(n_rows)), {alone.source: learned})
    size = len(column) if isinstance(column, Labels) else column.size
    require(size == n_rows * (width or 1), f"{call.text} has the wrong number of columns")


def _filled(value: float, n_rows: int, width: int | None) -> Floats:
    return np.full((n_rows, width) if width else n_rows, value, np.float64)
