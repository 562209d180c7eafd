"""The inputs that do most to raise or lower a row's score, against a typical training row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Floats
from betahat.base.errors import BetahatError, listing, require_choice, require_count
from betahat.design import Block
from betahat.design.layout import Placed
from betahat.results.contributions import Equation, group_effects, link_of
from betahat.results.linear_model import LinearModel
from betahat.results.model import Columns
from betahat.results.rating_factors import RatingFactor, rating_factors, values_at
from betahat.sources import Batch

if TYPE_CHECKING:
    import polars as pl

Direction: TypeAlias = Literal["up", "down"]


@dataclass(frozen=True, eq=False)
class Reasons:
    """How to find each row's top reasons."""

    model: LinearModel
    equation: Equation
    crossings: Mapping[Placed, Sequence[RatingFactor]]
    names: Sequence[str]  # of what may be a reason; all that is made of the same columns is one
    top: int
    sign: float

    @classmethod
    def of(cls, model: LinearModel, top: int, direction: Direction) -> "Reasons":
        """Check the options, and that the model knows what is typical."""
        require_count("top", top)
        require_choice("direction", direction, get_args(Direction))
        equation = Equation.of(model, "reasons")
        if model.profile is None:
            raise BetahatError(
                "reasons compares rows with the training rows, of which this fit has no profile: "
                "it is from an older file, or is one group's. Refit it alone, or use contributions."
            )
        crossings = rating_factors(model.design, model.profile, equation.terms, "reasons")
        aliased = model.basis.aliased
        if gapped := [x.name for x in crossings if x.variables[1:] and aliased[x.columns].any()]:
            raise BetahatError(
                f"reasons varies one input at a time, and {listing(gapped)} has no estimate for "
                "some combinations. Merge levels, drop the interaction, or use ridge."
            )
        inputs = (_name(factor) for crossing in crossings.values() for factor in crossing)
        names = list(dict.fromkeys([*inputs, *_group_names(model)]))
        sign = 1.0 if direction == "up" else -1.0
        return cls(model, equation, crossings, names, min(top, len(names) or 1), sign)

    @property
    def columns(self) -> Columns:
        """The reasons as numbers, after a `link` that tells no prediction from no reason."""
        ranks = range(1, self.top + 1)
        headings = (f"{kind}_{rank}" for rank in ranks for kind in ("reason", "effect"))
        return Columns(["link", *headings], self._compute)

    def named(self, table: "pl.DataFrame", prefix: str = "") -> "pl.DataFrame":
        """Put names for the numbers in a frame that has `columns`, and nulls for NaN."""
        import polars as pl

        headings = [prefix + name for name in self.columns.names[1:]]
        table = table.with_columns(table[name].fill_nan(None) for name in headings)
        names = pl.Series(self.names, dtype=pl.String)
        return table.with_columns(
            names.gather(table[name].cast(pl.UInt32)).alias(name) for name in headings[::2]
        )

    def _compute(self, block: Block) -> Floats:
        model, places = self.model, {name: place for place, name in enumerate(self.names)}
        values = self.equation.variables(block.batch)
        effects = np.zeros((len(places) or 1, len(block)))
        for item, crossing in self.crossings.items():
            own = self.equation.value(item, values)
            # A term of one factor has one typical value, which one row is enough to find.
            rows = slice(1 if len(crossing) == 1 else None)
            for factor in crossing:
                typical = _typical(self.equation, item, factor, values, block.batch, rows)
                effects[places[_name(factor)]] += _beyond_rounding(own, typical)
        for name, own in zip(_group_names(model), _group_departures(model, block), strict=True):
            effects[places[name]] += own
        order = np.argsort(-self.sign * effects, axis=0, kind="stable")[: self.top]
        chosen, link = np.take_along_axis(effects, order, axis=0), link_of(model, block)
        pairs = np.where((self.sign * chosen > 0) & ~np.isnan(link), [order, chosen], np.nan)
        return np.vstack([link, *pairs.swapaxes(0, 1)])


def _name(factor: RatingFactor) -> str:
    return ", ".join(sorted(factor.columns))


def _typical(
    equation: Equation,
    item: Placed,
    factor: RatingFactor,
    values: Mapping[int, Array],
    batch: Batch,
    rows: slice,
) -> Floats:
    """Compute a term with a number at its median, or averaged over a factor's training levels."""
    design, batch = equation.design, batch[rows]
    own = {index: values[index][rows] for index in item.term.variables}
    filled = partial(np.full, len(batch))
    if factor.variable is None:
        codes = dict(zip(item.variables, own.values(), strict=True))
        columns = {**batch.columns, factor.name: filled(factor.points[factor.baseline])}
        return equation.value(item, values_at(design, item, codes, Batch(columns, batch.rows)))
    index, shares = design.variables.index(factor.variable), factor.rows / factor.rows.sum()
    if len(own) == 1:
        return np.asarray(shares @ equation.value(item, {index: factor.points}))
    average = np.zeros(len(batch))
    for code, share in zip(factor.points, shares, strict=True):
        average += share * equation.value(item, own | {index: filled(code)})
    return average


def _beyond_rounding(own: Floats, typical: Floats) -> Floats:
    """Subtract, so that a row at the typical value has no reason, whatever its last digits."""
    is_equal = np.abs(own - typical) <= tolerances.TIED_EFFECTS * np.abs(own)
    return np.where(is_equal, 0.0, own - typical)


def _group_names(model: LinearModel) -> list[str]:
    design = model.design
    groups = [term.grouping.columns for term in design.random]
    if design.absorbed:
        groups.append(tuple({name for factor in design.absorbed for name in factor.columns}))
    return [", ".join(sorted(columns)) for columns in groups]


def _group_departures(model: LinearModel, block: Block) -> list[Floats]:
    """Return `group_effects` less those of an average level, which for random ones are zero."""
    found = list(group_effects(model, block))
    if effects := model.effects:
        pairs = zip(effects.values, effects.kept, strict=True)
        average = sum(values[kept].mean() for values, kept in pairs)
        found[-1] = found[-1] + model.design.column_centres @ model.centred[0] - average
    return found
