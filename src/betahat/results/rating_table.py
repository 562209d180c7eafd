"""A model as a table to look up: a starting value, and an effect for each level or value."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, LimitError, listing, quoted, suggestion, warn
from betahat.design.layout import Placed
from betahat.results.contributions import BASELINE, Equation
from betahat.results.linear_model import LinearModel
from betahat.results.rating_factors import RatingFactor, rating_factors, values_at
from betahat.sources import Batch

if TYPE_CHECKING:
    import polars as pl

Crossing: TypeAlias = tuple[RatingFactor, ...]

_TEXTS = ("term", "level")
_NUMBERS = ("value", "effect", "rows", "exposure")


def rating_table(model: LinearModel, at: Mapping[str, Sequence[float]] | None) -> "pl.DataFrame":
    """See `CoefficientFit.rating_table`."""
    import polars as pl

    equation, design, profile = Equation.of(model, "rating_table"), model.design, model.profile
    crossings = rating_factors(design, profile, equation.terms, "rating_table", _chosen(model, at))
    _require_few_lines(crossings)
    tables = _from_baselines(equation, crossings)
    tables[()] = tables[()] + equation.intercept
    if model.basis.aliased.any():
        _blank_empty_cells(model, crossings, tables)
    pieces = [_lines(crossing, effects) for crossing, effects in tables.items()]
    pieces[0]["rows"] = [model.nobs]
    if profile and profile.exposure:
        known = (own.exposures.sum() for crossing in tables for own in crossing)
        pieces[0]["exposure"] = [max((x for x in known if x == x), default=np.nan)]
    schema = dict.fromkeys(_TEXTS, pl.String) | dict.fromkeys(_NUMBERS, pl.Float64)
    frames = [pl.DataFrame(own, {name: schema[name] for name in own}) for own in pieces]
    table = pl.concat(
        [pl.DataFrame(schema=schema), *frames, *_group_lines(model)], how="diagonal"
    ).with_columns(pl.col("value", "rows", "exposure").fill_nan(None))
    if model.ratio:
        table = table.insert_column(4, table["effect"].exp().alias("relativity"))
    return table if profile and profile.exposure else table.drop("exposure")


def _chosen(model: LinearModel, at: object) -> dict[str, Floats]:
    if at is None:
        return {}
    if not isinstance(at, Mapping):
        raise BetahatError(f"at must be a dict such as {{'age': [40, 18, 25]}}, not {quoted(at)}.")
    design, chosen = model.design, {}
    crossings = rating_factors(design, None, design.layout.terms, "rating_table").values()
    known = {own.name: None for crossing in crossings for own in crossing if not own.variable}
    for name, values in at.items():
        if name not in known:
            raise BetahatError(
                f"at names {name!r}, which is not a numeric column of a line or curve."
                f"{suggestion(str(name), known)} Choose from {listing(known) or 'none'}."
            )
        try:
            if design.fields[name].kind == "date":
                values = np.array(values, "datetime64[us]") - np.datetime64(0, "D")
                values = values / np.timedelta64(1, "D")
            points = np.array(values, np.float64, ndmin=1)
        except (TypeError, ValueError):
            points = np.empty(0)
        if points.ndim > 1 or not len(points) or not np.isfinite(points).all():
            raise BetahatError(f"at[{name!r}] must be a list of values, with none missing.")
        chosen[name] = np.array(list(dict.fromkeys(points.tolist())))
    return chosen


def _require_few_lines(crossings: Mapping[Placed, Crossing]) -> None:
    for item, crossing in crossings.items():
        if prod(len(own.points) + 1 for own in crossing) > limits.RATING_LINES:
            raise LimitError(
                f"{item.name} would take over {limits.RATING_LINES:,} lines of a rating table. "
                "Give fewer values with at=, or make the term a column of the data."
            )


def _from_baselines(
    equation: Equation, crossings: Mapping[Placed, Crossing]
) -> dict[Crossing, Floats]:
    """Split the terms into a constant, main effects and interactions that are zero at baselines.

    So a main effect is read where the other factors are at their baselines, and not at zero, and
    the table is the same under any contrasts or origin.
    """
    tables: dict[Crossing, Floats] = {(): np.zeros(())}
    for item, crossing in crossings.items():
        whole, axes = _on_grid(equation, item, crossing), range(len(crossing))
        for kept in (own for size in range(len(axes) + 1) for own in combinations(axes, size)):
            part = whole[tuple(slice(None) if k in kept else crossing[k].baseline for k in axes)]
            key = tuple(crossing[k] for k in kept)
            for axis, factor in enumerate(key):
                part = part - part.take([factor.baseline], axis)
            tables[key] = tables.get(key, 0.0) + part
    return dict(sorted(tables.items(), key=lambda pair: len(pair[0])))


def _on_grid(equation: Equation, item: Placed, crossing: Crossing) -> Floats:
    """Compute a term at every combination of points, with an axis for each rating factor."""
    grids = np.meshgrid(*(own.points for own in crossing), indexing="ij")
    flat, step, pieces = [own.ravel() for own in grids], equation.design.block_rows, []
    for start in range(0, grids[0].size, step):
        some = {own: x[start : start + step] for own, x in zip(crossing, flat, strict=True)}
        codes = {own.variable: x for own, x in some.items() if own.variable}
        numbers = {own.name: x for own, x in some.items() if not own.variable}
        batch = Batch(numbers, range(len(some[crossing[0]])))
        pieces.append(equation.value(item, values_at(equation.design, item, codes, batch)))
    return np.concatenate(pieces).reshape(grids[0].shape)


def _blank_empty_cells(
    model: LinearModel, crossings: Mapping[Placed, Crossing], tables: dict[Crossing, Floats]
) -> None:
    """Blank the effects that an empty cell leaves unknown, and warn of all aliasing."""
    design = model.design
    names = [design.names[column] for column in np.flatnonzero(model.basis.aliased)]
    warn(
        f"There is no estimate for {listing(names)}, so the table holds only for combinations "
        "like those in the training rows."
    )
    if (null_vector := model.basis.null_vector) is None:
        return
    moves = _from_baselines(Equation(design, design.uncentre(null_vector)), crossings)
    unknown = {crossing: np.abs(own) > 1 for crossing, own in moves.items()}
    gapped = [set(crossing) for crossing, own in unknown.items() if len(crossing) > 1 and own.any()]
    for crossing, own in unknown.items():
        if crossing and any(whole.issuperset(crossing) for whole in gapped):
            tables[crossing] = np.where(own, np.nan, tables[crossing])


def _lines(crossing: Crossing, effects: Floats) -> dict[str, Any]:
    name = ":".join(own.name for own in crossing) or BASELINE
    lines: dict[str, Any] = {"term": [name] * effects.size, "effect": effects.ravel()}
    if len(crossing) == 1:
        lines |= {"rows": crossing[0].rows, "exposure": crossing[0].exposures}
    if crossing:
        lines["level"] = list(map(":".join, product(*(own.labels for own in crossing))))
    if len(numeric := [k for k, own in enumerate(crossing) if not own.variable]) == 1:
        places = np.indices(effects.shape)[numeric[0]].ravel()
        lines["value"] = crossing[numeric[0]].points[places]
    return lines


def _group_lines(model: LinearModel) -> Iterator["pl.DataFrame"]:
    """List each level's absorbed or random effects."""
    import polars as pl

    if model.effects:
        table = model.effects.table(model.design, model.centred[0], None)
        yield table.rename({"factor": "term", "estimate": "effect"})
    if model.has("random"):
        per_unit = pl.format("{}, per unit of {}", "group", "term")
        yield pl.DataFrame(model.random.effect_columns(model.design)).select(
            pl.when(pl.col("term") == "Intercept").then("group").otherwise(per_unit).alias("term"),
            "level",
            effect="estimate",
        )
