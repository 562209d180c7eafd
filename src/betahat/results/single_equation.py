"""Models in which one linear predictor gives the mean, through a family and its link."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood, to_limit
from betahat.families.links import Link
from betahat.results.linear_model import LinearModel
from betahat.results.model import Columns
from betahat.vcov.influence import INFLUENCE, influence


class Residuals(NamedTuple):
    """The residuals of one copy of each row, with its weight allowed for."""

    deviance: Floats
    pearson: Floats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SingleEquationModel(LinearModel):
    """What least squares, robust and generalised linear models share."""

    @property
    def family(self) -> Family:
        """How the response varies about its mean."""
        raise NotImplementedError

    @property
    def link(self) -> Link:
        return self.family.link

    @property
    def ratio(self) -> str | None:
        return self.family.ratio

    @property
    def likelihood(self) -> FamilyLikelihood:
        return FamilyLikelihood(self.family)

    def eta(self, block: Block, *, keep_ties: bool = False) -> Floats:
        """Return the linear predictor: infinite where separated, NaN where not determined."""
        return to_limit(self.linear(block, keep_ties=keep_ties)[0], block, self.limit)

    def mean(self, block: Block) -> Floats:
        return self.family.mean(self.eta(block))[None]

    def mean_gradient(self, block: Block, weights: Floats) -> Floats:
        eta = self.link.limited(self.eta(block))
        return self.basis.apply(block).tdot(weights * self.link.slope(eta, self.link.inverse(eta)))[
            None
        ]

    def score(self, block: Block) -> Floats:
        return self.mean(block)

    def bounds(self, block: Block, multiple: float, noise: Floats | float = 0.0) -> Floats:
        """Return the mean, and an interval of `multiple` standard errors, as (3, rows).

        The interval is made on the link's scale, where `noise` is added to the variance.
        """
        eta, margin = self.eta(block), multiple * np.sqrt(self.linear_variance(block) + noise)
        if self.limit:
            margin[np.isinf(eta)] = np.nan  # around a limit, Wald's interval means nothing
        means = self.family.mean(np.array([eta, eta - margin, eta + margin]))
        if not self.link.is_increasing:
            means[1:] = means[:0:-1].copy()
        return means

    def both_residuals(self, block: Block) -> Residuals:
        """Return deviance and Pearson residuals."""
        likelihood, eta = self.likelihood, self.eta(block)
        y = likelihood.response(block)
        found = self.family.residuals(y, eta)
        if self.limit:
            exact = np.isinf(eta) & (self.family.mean(eta) == y)
            found[0][exact] = found[1][exact] = 0.0
        if (weights := likelihood.weights(block)) is None:
            return Residuals(*found)
        return Residuals(*(np.sqrt(weights) * residuals for residuals in found))

    def influence(self, block: Block) -> list[Floats]:
        """Return `INFLUENCE` for a block of training rows."""
        self.design.require_no_effects("A row's influence")
        unit = np.sqrt(self.dispersion) or np.nan
        spread = self.basis.apply(block).quadratic(self.wald.inverse_information)
        scores = self.likelihood.scores(block, self.centred[0], self.limit)
        assert scores.information is not None
        estimated = self.family.estimates_dispersion
        return influence(
            self.both_residuals(block).deviance / unit,
            (scores.equations[0] / unit) ** 2 * spread,
            spread * scores.information,
            self.rank,
            (self.deviance / unit**2, self.df_residual) if estimated else None,
        )

    @property
    def has_influence(self) -> bool:
        """Whether `influence` describes this model."""
        return bool(self.inference and not self.effects and np.isfinite(self.deviance))

    def row_columns(self) -> list[Columns]:
        groups = self.fitted_columns()
        if self.has_influence:
            groups.append(Columns(INFLUENCE, self.influence, "training"))
        return groups

    def fitted_columns(self) -> list[Columns]:
        """Return the columns of `augment` that do not need the training rows."""
        return super().row_columns()
