"""The leverage and influence of each training row, in a fit with a family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import total
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Deviance, Part
from betahat.vcov.influence import influence


def family_influence(
    model: LinearModel, block: Block, spread: Floats | None = None
) -> list[Floats]:
    """Return `INFLUENCE` for a block of training rows of a fit that minimises its deviance.

    `spread` is each row's leverage over its working weight, if the columns alone do not give it.
    """
    if spread is None:
        model.design.require_no_effects("A row's influence")
        spread = model.basis.apply(block).quadratic(model.wald.inverse_information)
    unit = np.sqrt(model.dispersion) or np.nan
    scores = model.scores(block)
    assert scores.information is not None
    estimated = model.family.estimates_dispersion
    return influence(
        model.both_residuals(block).deviance / unit,
        (scores.equations[0] / unit) ** 2 * spread,
        spread * scores.information,
        model.nobs - model.df_residual,
        (model.deviance / unit**2, model.df_residual) if estimated else None,
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WithLeverages(LinearModel):
    """A fit whose leverages took a pass over its training rows. Its notes are about those."""

    fitted: LinearModel
    spread: Callable[[Block], Floats]  # as `family_influence` takes it
    trace: float  # of the hat matrix, without any fixed effects
    scale: float

    @classmethod
    def of(
        cls,
        model: LinearModel,
        spread: Callable[[Block], Floats],
        trace: float,
        scale: float,
        notes: Sequence[str],
    ) -> "WithLeverages":
        """Add leverages, their total and the dispersion to a fit."""
        shared = {field.name: getattr(model, field.name) for field in fields(LinearModel)}
        shared["notes"] = tuple(notes)
        return cls(**shared, fitted=model, spread=spread, trace=trace, scale=scale)

    def has(self, part: Part) -> bool:
        return part == "influence" or self.fitted.has(part)

    @property
    def has_sampling_weights(self) -> bool:
        return self.fitted.has_sampling_weights

    @property
    def dispersion(self) -> float:
        return self.scale

    @property
    def effective_df(self) -> float:
        return self.trace

    def influence(self, block: Block) -> list[Floats]:
        return family_influence(self, block, self.spread(block))


def with_random_leverages(model: LinearModel, rows: Rows) -> WithLeverages:
    """Give a fit with random effects the leverages that count those too, as lme4's hatvalues."""

    def spread(block: Block) -> Floats:
        return model.row_variances(block) / model.dispersion

    def total_leverage(block: Block) -> float:
        information = model.scores(block).information
        assert information is not None
        return total(spread(block) * information, block.counts)

    trace = rows.reserve(3 * model.rank).reduce(total_leverage)
    # The deviance that its dispersion implies, from which a studentised residual takes its row.
    deviance = Deviance(model.dispersion * (model.nobs - trace), np.nan)
    own = WithLeverages.of(model, spread, trace, model.dispersion, model.notes)
    return replace(own, parts=replace(model.parts, deviance=deviance))
