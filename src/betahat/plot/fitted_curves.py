"""Work out what `plot.fitted` draws of one fit: its curves, their bands, and the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Array, Floats, Ints
from betahat.base.display import number
from betahat.base.errors import BetahatError, DataError, require_share
from betahat.base.levels import OTHER_LEVEL, Label, label_text
from betahat.design import Block, Rows, Unseen
from betahat.families.links import IDENTITY, LOG
from betahat.formula import columns_of
from betahat.formula.inverses import apply_inverse
from betahat.plot import binned
from betahat.plot.lines import Curve
from betahat.plot.outcomes import outcome_name
from betahat.plot.predictors import (
    Predictor,
    column_of,
    find_predictor,
    grid_along,
    held_note,
    predictors_of,
    synthetic_rows,
    typical_values,
)
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.back_transform import Scale, on_scale, require_inverse
from betahat.results.intervals import confidence_bounds, link_bounds, prediction_bounds
from betahat.results.linear_model import has_coefficients
from betahat.results.model import Model, has_classes
from betahat.sources import Batch
from betahat.vcov.wald import critical_value

_MOST_GROUPS = 12
_MOST_GROUPS_UNASKED = 6


class Picture(NamedTuple):
    """All that is drawn of one fit."""

    model: Model
    response: str
    outcome: str
    along: Predictor
    levels: Sequence[Label]  # of `along`, if it is a factor
    grid: Array
    curves: list[Curve]
    heading: str  # of the curves' names
    sample: Sample
    xs: Floats
    ys: Floats
    owners: Ints | None  # the curve that each row belongs to
    bins: binned.Bins | None  # drawn in place of the rows
    notes: list[str]


def picture_of(
    model: Model,
    data: object,
    x: str | None,
    by: object,
    level: float,
    scale: Scale,
    unseen: Unseen,
    alone: bool,
) -> Picture:
    """Predict along `x`, with the options of `plot.fitted`. `alone` is for the only fit drawn."""
    typical = "Random effects are at zero." * model.has("random")
    whole, model = model, model.population if has_coefficients(model) else model
    if model.design.conditional:
        model.design.require_no_effects("plot.fitted")
    require_share("level", level)
    original, known = on_scale(model, scale), predictors_of(model.design)
    if keys := [name for name in model.design.keys if name in (x, by)]:
        raise BetahatError(
            f"The effects of {keys[0]!r} are absorbed, so it has no curve. See fit.fixed_effects()."
        )
    fixed = {each.name for each in known}.union(columns_of(model.design.response.expr))
    only_random = whole.design.fields.keys() - fixed
    if typical and (keys := [name for name in only_random if name in (x, by)]):
        raise BetahatError(
            f"plot.fitted draws the curve with random effects at zero, so {keys[0]!r} has no part "
            "in it. See fit.random_effects(), or fit.predict(data) for each group's own curve."
        )
    if not known:
        raise BetahatError("The model has no predictor to draw along. Add a term.")
    along = (
        min(known, key=lambda p: (p.is_offset, p.discrete))
        if x is None
        else find_predictor(known, x, "x")
    )
    with rows_of(model, data, unseen) as rows:
        sample = take_sample(
            rows, lambda b: [b.y] if along.discrete else [b.y, along.numbers(b.batch)]
        )
        sample = _at_median_effect(model, sample)
        levels = along.levels(rows) if along.discrete else ()
        crowded = by is None and len(levels) > _MOST_GROUPS
        batch, held = sample.block.batch, typical_values(model, sample)
        group, named = _grouping(model, rows, sample, along, False if crowded else by)
        groups = list(named)
        if by is None and group and not _can_vary(model, sample, held, group, groups):
            group = None
        grid, column, xs = grid_along(along, levels, sample)
        curves = []
        for place in [held | {group: value} for value in groups] if group else [held]:
            found = _curves(
                model, synthetic_rows(model.design, sample, place, {along: column}), level, sample
            )
            if group:
                found = [found[0]._replace(name=named[place[group]])]
            curves += found
        if len(grid) > 1 and all(np.isfinite(curve.values).sum() < 2 for curve in curves):
            raise DataError(
                f"The fit cannot predict along {along.name!r} alone, as it is collinear with other "
                "terms. Drop the terms that have no estimate."
            )

        ys, scaled = _responses(model, sample, held, [along, group])
        bins = None
        if original is model and binned.hides_curves(model, sample, ys, [c.values for c in curves]):
            locate = partial(_locate, along, levels, group, groups)
            edges = (
                grid[1:] - 0.5
                if along.discrete
                else binned.bin_edges(model, sample, xs, len(curves))
            )
            bins, scaled = binned.bins_of(model, rows, locate, edges, len(curves)), binned.NOTE

    # Levels that are not listed are pooled with the last.
    owners = group.codes(batch, groups) % len(groups) if group and group.discrete else None
    if has_classes(model) and len(model.classes) > 2:
        owners = sample.block.y
    if not alone:
        curves = [curve._replace(bands=curve.bands[:1]) for curve in curves]
    if original is not model:
        inverse = require_inverse(model.design.response.expr)
        undo = partial(apply_inverse, inverse.steps)
        curves = [Curve(t.name, undo(t.values), [undo(x) for x in t.bands]) for t in curves]
        ys = undo(ys)
        # A quantile passes through any transform, and a mean through a linear one.
        if not (model.tau or inverse.is_linear):
            scaled = f"The prediction is the median. {scaled}"
    kinds = ["confidence", "confidence (inner) and prediction (outer)"]
    scope = ", of the change from the average row" * bool(model.design.absorbed)
    anchored = predictors_of(model.design, absorbed=True)
    bands = max(len(curve.bands) for curve in curves)
    notes = [
        f"{level * 100:g}% {kinds[bands - 1]} intervals{scope}." if bands else "",
        held_note({x: x.value(batch, sample.anchor) for x in anchored} | held, [along, group]),
        scaled,
        typical,
        "" if bins else sample.note,
        *model.caveats,
    ]
    response, heading = original.design.response.expr.text, model.design.response.expr.text
    lines = along, levels, grid, curves, group.name if group else heading
    points = sample, xs, ys, owners, bins
    return Picture(model, response, outcome_name(original), *lines, *points, notes)


def _locate(
    along: Predictor,
    levels: Sequence[Label],
    group: Predictor | None,
    groups: Sequence[Label],
    batch: Batch,
) -> tuple[Array, Ints | int]:
    """Return each row's place along the axis, and its curve: the nearest, if `by` is a number."""
    xs = along.codes(batch, levels) if along.discrete else along.numbers(batch)
    if group is None:
        return xs, 0
    if group.discrete:
        return xs, group.codes(batch, groups) % len(groups)
    return xs, np.abs(group.numbers(batch)[:, None] - np.array(groups)).argmin(axis=1)


def _at_median_effect(model: Model, sample: Sample) -> Sample:
    """Anchor synthetic rows at the row whose fixed effects add up to their median, if any."""
    if not (has_coefficients(model) and model.effects):
        return sample
    effects = model.effects.of_rows(sample.block, model.basis.null_vector)
    if not (known := np.isfinite(effects + model.eta(sample.block))).any():
        raise DataError("No row is in levels whose fixed effects were estimated. Pass other rows.")
    return replace(sample, anchor=int(np.argmax(effects == sample.quantiles(effects, 0.5, known))))


def _grouping(
    model: Model, rows: Rows, sample: Sample, along: Predictor, by: object
) -> tuple[Predictor | None, dict[Label, str]]:
    """Choose the predictor that has a curve for each of some values, and name those."""
    others = [each for each in predictors_of(model.design) if each != along]
    if by is False:
        return None, {}
    if has_classes(model) and len(model.classes) > 2:
        if by is not None:
            raise BetahatError("With more than two classes each has a curve, so leave by= out.")
        return None, {}
    if by is None:
        found = ((each, _named_levels(each, rows, sample)) for each in others if each.discrete)
        return next((pair for pair in found if len(pair[1]) <= _MOST_GROUPS_UNASKED), (None, {}))
    group = find_predictor(others, by, "by")
    if not group.discrete:
        return group, {value: group.written(value) for value in group.percentiles(sample)}
    if len(levels := _named_levels(group, rows, sample)) > _MOST_GROUPS:
        raise BetahatError(
            f"{by!r} has {len(levels):,} levels, and more than {_MOST_GROUPS} curves cannot be "
            "told apart. Pass it as x, or pass fewer rows."
        )
    return group, levels


def _named_levels(factor: Predictor, rows: Rows, sample: Sample) -> dict[Label, str]:
    """Name a factor's levels. Those that `lump` pooled share a curve, so one stands for them."""
    levels, design = factor.levels(rows), rows.design
    column = column_of(levels, np.arange(len(levels)), sample.block.batch.columns[factor.column])
    batch = Batch({factor.column: column}, range(len(levels)))
    is_pooled = np.full(len(levels), not factor.is_offset)
    for variable in design.variables:
        if factor.column in (reads := set(columns_of(variable.expr))):
            if len(reads) > 1 or OTHER_LEVEL not in (known := variable.levels or ()):
                return {level: factor.written(level) for level in levels}
            is_pooled &= variable.values(batch, design.state) == known.index(OTHER_LEVEL)
    kept = {level: factor.written(level) for level in compress(levels, ~is_pooled)}
    return kept | dict.fromkeys(list(compress(levels, is_pooled))[:1], OTHER_LEVEL)


def _can_vary(
    model: Model,
    sample: Sample,
    held: Mapping[Predictor, Label],
    factor: Predictor,
    levels: Sequence[Label],
) -> bool:
    """Whether the model predicts at each of a factor's levels while the rest are held."""
    column = column_of(levels, np.arange(len(levels)), sample.block.batch.columns[factor.column])
    block = synthetic_rows(model.design, sample, held, {factor: column})
    return not np.isnan(model.score(block)).any()


def _curves(model: Model, block: Block, level: float, sample: Sample) -> list[Curve]:
    scores, bands = model.score(block), _bands(model, block, level, sample)
    drawn = {0: ""}
    if has_classes(model):
        drawn = dict(enumerate(map(label_text, model.classes)))
        drawn = drawn if len(drawn) > 2 else {model.event: ""}
    curves = []
    for place, name in drawn.items():
        own = (band[place if len(band) > 1 else 0] for band in bands)
        curves.append(Curve(name, scores[place], [x for x in own if np.isfinite(x).any()]))
    return curves


def _bands(model: Model, block: Block, level: float, sample: Sample) -> list[Floats]:
    """Return each kind of interval, as (means, low and high, rows)."""
    if not has_coefficients(model) or not model.has("wald"):
        return []
    design = model.design
    if model.effects:  # which have no standard errors, so the band is for a change from the mean
        weights = sample.stands_for / sample.stands_for.sum()
        changes = model.basis.apply(block).toarray() - model.basis.apply(sample.block).tdot(weights)
        margin = critical_value(level, model.wald.df) * np.sqrt(model.covariance.variances(changes))
        return [link_bounds(model, block, margin)[None, 1:]]
    if len(model.mean_labels) > _MOST_GROUPS_UNASKED or (model.mean_labels and model.limit):
        return []

    bands = [confidence_bounds(model, level, block)[:, 1:]]
    if model.is_least_squares and not (design.roles.weights or design.response.levels):
        bands.append(prediction_bounds(model, level, block)[None, 1:])
    return bands


def _responses(
    model: Model,
    sample: Sample,
    held: Mapping[Predictor, Label],
    varied: Sequence[Predictor | None],
) -> tuple[Floats, str]:
    """Return the responses to draw, moved to the exposure and effects that are held, and a note."""
    block, design = sample.block, model.design
    ys = block.y if block.trials is None else block.y / block.trials
    notes = ["Fixed effects are at their median."] if design.absorbed else []
    if not has_coefficients(model) or model.has("classes") or model.link not in (IDENTITY, LOG):
        return ys, " ".join(notes)
    shift, causes = np.zeros(len(block)), []
    if model.effects:
        effects = model.effects.of_rows(block, model.basis.null_vector)
        shift, causes = effects[sample.anchor] - effects, ["those effects"]
    in_offsets = {name for expr in design.offsets for name in columns_of(expr)}
    moves = any(each.column in in_offsets for each in varied if each)
    if block.offset is not None and model.link is LOG and not moves:
        shift += np.asarray(synthetic_rows(design, sample, held, {}).offset) - block.offset
        causes.insert(0, "that exposure")
    if not causes:
        return ys, ""
    if model.link is IDENTITY:
        return ys + shift, f"{notes[0]} Points are shifted to those effects."
    scaled, reach = ys * np.exp(shift), 3 * np.abs(ys).max()
    # One event in a tiny exposure would be so far up as to flatten all else.
    cut = f", and capped at {number(reach, 3)}" if np.nanmax(scaled) > reach else ""
    notes.append(f"Points are scaled to {' and '.join(causes)}{cut}.")
    return np.minimum(scaled, reach), " ".join(notes)
