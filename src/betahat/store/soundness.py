"""Check that the parts of a loaded fit agree with each other, before anyone relies on it."""

from dataclasses import replace
from itertools import chain
from math import prod

import numpy as np

from betahat.base.arrays import Array, Floats
from betahat.base.levels import MAX_CLASSES
from betahat.design import Encoding
from betahat.design.block import GroupCodes
from betahat.design.expressions import evaluate, field_of, stateful_calls
from betahat.design.features import Features
from betahat.design.groups import Grouping
from betahat.design.layout import MAX_PENALIZED
from betahat.formula import Call, Name, bind, columns_of, parse, parse_expression, setting
from betahat.formula.functions.record import as_tuple
from betahat.linalg.inverse import Inverse
from betahat.models.knn.records import NeighborModel
from betahat.models.penalized.records import PenalizedModel
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import ClassModel, Model, has_classes
from betahat.solvers.basis import Basis
from betahat.sources import Batch, Column, Labels
from betahat.store.damage import require
from betahat.vcov.cluster_shares import ClusterShares

# Two sizes, since an array of the wrong shape can broadcast against one by chance.
_TRIAL_ROWS = (2, 3)


def require_sound(fit: Model) -> None:
    """Check the sizes and indices that fits share, then try out whatever a model adds."""
    _check_design(fit.design)
    census = fit.census
    require(census.n_rows > 0 and 0 < census.nobs < np.inf, "it was fitted on no rows")
    require(len(census.class_totals) == fit.design.n_classes, "class_totals has the wrong length")
    if has_classes(fit):
        _check_classes(fit)
    for part in vars(fit).values():
        if isinstance(part, Basis):
            _check_basis(part, fit.design.width)
    if isinstance(fit, PenalizedModel):
        _check_penalized(fit)
    elif has_coefficients(fit):
        _check_coefficients(fit)
        _check_effects(fit)
    if isinstance(fit, NeighborModel):
        _check_training_rows(fit)
    _try_out(fit)


def _check_design(design: Encoding) -> None:
    parse(design.formula)
    widths = [field.width for field in design.fields.values() if field.width is not None]
    require(all(0 < n <= MAX_PENALIZED for n in widths), "a column has an impossible width")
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
    if filling := design.filling:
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
        require(sound and np.isfinite(values).all(), "an absorbed factor's ids are not in order")
    for key in factor.keys:
        distinct = len(key) and len(set(key.labels)) == len(key.labels)
        require(distinct, "an absorbed factor's levels are not distinct")
        require(key.ids or not key.dated, "an absorbed factor's dates are not numbers")
    if factor.cells:
        n_cells = prod(map(len, factor.keys))
        exist = len(factor) and n_cells < 2**62 and _are_below(factor.cells.values, n_cells)
        require(exist, "an absorbed factor has cells that do not exist")


def _check_effects(fit: LinearModel) -> None:
    shapes, effects = [(len(factor),) for factor in fit.design.absorbed], fit.effects
    require((effects is None) == (not shapes), "its fixed effects do not match its design")
    for arrays in (effects.values, effects.null) if effects else ():
        require([own.shape for own in arrays] == shapes, "its fixed effects have the wrong shape")
    if effects and fit.limit:
        one_more = [own[:-1].shape for own in fit.limit.effects] == shapes
        require(one_more, "its separated fixed effects have the wrong shape")
    require(len(shapes) == 1 or not fit.design.conditional, "it is conditional on no one factor")
    require(not effects or all(effects.n_levels), "an absorbed factor has no estimates")


def _check_classes(fit: ClassModel) -> None:
    n_classes = len(fit.classes)
    require(2 <= n_classes <= MAX_CLASSES, "it has an impossible number of classes")
    require(0 <= fit.event < n_classes, "the positive class is not one of the classes")
    require(fit.design.n_classes in (0, n_classes), "n_classes is wrong")
    if fit.threshold is not None:
        fit.with_threshold(fit.threshold)


def _check_basis(basis: Basis, width: int) -> None:
    require(basis.width == width, "basis has the wrong width")
    _check_places(basis.kept, width, "basis")
    _check_places(basis.replaced, basis.rank, "basis")
    _check_shapes(basis, combinations=(len(basis.replaced), width), null_vector=(width,))


def _check_coefficients(fit: LinearModel) -> None:
    n_equations, n_extra = fit.likelihood.shape if fit.has("mle") else (1, 0)
    width, square = fit.design.width, (n_equations * fit.basis.rank + n_extra,) * 2
    _check_shapes(fit, coef=(n_equations * width + n_extra,), centred=(n_equations, width))
    require(fit.working.shape == square[:1], "its parameters have the wrong shape")
    if fit.parts.wald:
        _check_shapes(fit.parts.wald, sandwich=square)
        _check_inverse(fit.parts.wald.inverse, square[0])
        untestable = np.array(fit.parts.wald.untestable, np.intp)
        require(_are_below(untestable, len(fit.coef)), "untestable names no coefficient")
        for shares in fit.parts.wald.shares or ():
            _check_shares(shares, fit.basis.rank)
    if (equations := getattr(fit, "class_to_equation", None)) is not None:
        each_once = sorted(equations.tolist()) == [*range(len(fit.design.classes))]
        require(each_once, "class_to_equation repeats a class")


def _check_shares(shares: ClusterShares, rank: int) -> None:
    size, count = shares.axes.shape[-1:], shares.owners.size
    _check_shapes(shares, axes=(rank, *size), heavy=(count, *size), owners=(count,))
    _check_shapes(shares, lone=(*shares.lone.shape[:1], *size))
    steps = np.diff(shares.owners, prepend=-1)
    require(np.isin(steps, (0, 1)).all() and steps[:1].all(), "its clusters are out of order")
    parts = shares.axes, shares.lone, shares.heavy
    require(all(np.isfinite(part).all() for part in parts), "its clusters' shares are not finite")


def _check_inverse(inverse: Inverse, size: int) -> None:
    if levels := inverse.levels:
        _check_places(levels.places, size, "levels")
        size -= len(levels.places)
        _check_shapes(levels, variances=levels.places.shape, slopes=(len(levels.places), size))
    _check_shapes(inverse, core=(size, size))


def _check_penalized(fit: PenalizedModel) -> None:
    shape, profiles = (len(fit.equation_labels) or 1, fit.design.width), fit.profiles
    _check_shapes(fit, coef=(shape[0] * shape[1],), centred=shape, spreads=shape[1:])
    require(fit.parts.wald is None and fit.basis.is_plain, "it has more than a penalised fit")
    n_penalties, n_places = len(profiles.penalties), len(profiles.places)
    _check_shapes(profiles, penalties=(n_penalties,), places=(n_places,))
    _check_shapes(profiles, coef=(n_penalties, n_places))
    require(_are_below(profiles.places, len(fit.coef)), "its path names no coefficient")
    if fit.curve:
        each = (len(fit.curve.penalties),)
        _check_shapes(fit.curve, penalties=each, errors=each, std_errors=each, n_nonzero=each)


def _check_training_rows(fit: NeighborModel) -> None:
    """Check every row, as a trial reaches only a few of them."""
    n_rows, factors = len(fit.numbers), Features.of(fit.design).factors
    each = (n_rows,)
    _check_shapes(fit, codes=(n_rows, len(factors)), outcomes=each, counts=each, row_numbers=each)
    n_levels = np.array([len(factor.levels or ()) for factor in factors])
    require(_are_below(fit.codes, n_levels), "a training row has a level that does not exist")
    require(np.isfinite(fit.numbers).all(), "a training row is not finite")
    require(fit.counts is None or (fit.counts > 0).all(), "a training row has no count")
    require(0 < fit.k <= (n_rows if fit.counts is None else fit.counts.sum()), "k is impossible")
    if has_classes(fit):
        require(_are_below(fit.outcomes, len(fit.classes)), "a training row has no class")


def _check_shapes(record: object, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        array = getattr(record, name)
        require(array is None or array.shape == shape, f"{name} has the wrong shape")


def _check_places(places: Array, size: int, name: str) -> None:
    distinct = np.unique(places).shape == places.shape
    require(distinct and _are_below(places, size), f"{name} names columns that do not exist")


def _are_below(places: Array, sizes: int | Array) -> bool:
    return places.dtype.kind in "iu" and bool(((places >= 0) & (places < sizes)).all())


def _try_out(fit: Model) -> None:
    """Print the fit, and score made-up rows."""
    str(fit.summary())
    fit.statistics()
    require(len(set(map(len, fit.tidy_columns().values()))) <= 1, "its table is ragged")
    for n_rows in _TRIAL_ROWS:
        design, batch = _stand_ins(fit.design, n_rows)
        scorer = replace(fit, design=design).scorer()
        groups = tuple(GroupCodes(own.kind, np.zeros(n_rows, np.intp)) for own in fit.design.groups)
        scores = scorer.compute(replace(design.encode(batch, response=False), groups=groups))
        require(scores.shape == (scorer.size, n_rows), "its predictions have the wrong shape")


def _stand_ins(design: Encoding, n_rows: int) -> tuple[Encoding, Batch]:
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
