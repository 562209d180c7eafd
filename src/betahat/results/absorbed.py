"""What absorbed fixed effects add to leverages and to the errors of means.

A fit keeps neither, so both come from regressing its columns on the effects again, over the
training rows, with the working weights.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.design import Block, Rows
from betahat.design.block import level_sums
from betahat.results.influence import WithLeverages
from betahat.results.linear_model import LinearModel
from betahat.solvers.absorb.absorbing import ByLevel, LevelEquations, Tabulation, tabulate
from betahat.solvers.absorb.within import less_effects
from betahat.solvers.two_stage import residual_scores, two_stage
from betahat.vcov.cluster_sums import clusterings, nested_effects, score_products
from betahat.vcov.covariance import Covariance

# The share of a variance that may come from the effects, where their part of it is not known.
_NEGLIGIBLE = 0.05

# Gives what a unit of each row's score adds to the coefficients, and those scores.
_SlopeInfluence: TypeAlias = Callable[[Block], tuple[Floats, Floats]]


def _regress_on_effects(model: LinearModel, rows: Rows) -> tuple[LevelEquations, ByLevel]:
    """Return the levels' normal equations, and the regression of the working columns on them."""
    sizes, n_rows = [len(factor) for factor in model.design.absorbed], rows.census.n_rows

    def summarize(block: Block) -> tuple[Tabulation, Floats]:
        # A second column of ones gives the solver something to solve in a fit with no terms.
        columns = np.vstack([block.ones, block.ones, model.basis.apply(block).to_dense()])
        weights = _information(model, block) * (1 if block.counts is None else block.counts)
        return tabulate(block.absorbed, sizes, columns, weights, n_rows), columns[1:] ** 2 @ weights

    tabulation, squares = rows.reserve(2 * model.rank).reduce(summarize)
    equations, sums = LevelEquations.of(tabulation)
    return equations, tuple(own[:, 1:] for own in equations.solve(sums, squares))


def _information(model: LinearModel, block: Block) -> Floats:
    return np.asarray(model.scores(block).information)


def _within_columns(model: LinearModel, regression: ByLevel, block: Block) -> Floats:
    return less_effects(np.array(model.basis.apply(block).to_dense()), regression, block.absorbed)


def with_absorbed_leverages(model: LinearModel, rows: Rows) -> LinearModel:
    """Give a fit the leverages that indicators would: exactly for one factor, or two balanced."""
    if not model.effects or model.design.conditional:
        return model
    equations, regression = _regress_on_effects(model, rows)
    masses = [np.where(own > 0, own, np.inf) for own in equations.level_weights]

    def variances(block: Block) -> Floats:
        information, of_effects = _information(model, block), np.zeros(len(block))
        # Each factor takes its share of what those before it leave, as orthogonal ones do.
        for own, codes in zip(masses, block.absorbed, strict=True):
            of_effects += (1 - of_effects * information) / own[codes]
        within = _within_columns(model, regression, block)
        of_terms = np.einsum("ij,ij->j", model.wald.inverse_information @ within, within)
        return np.asarray(of_effects + of_terms)

    notes = ["With several fixed effects, leverages are approximate."] * (len(masses) > 1)
    return WithLeverages.of(model, variances, model.rank, model.dispersion, notes)


def sums_by_level(model: LinearModel, block: Block, values: Floats | None) -> tuple[Floats, ...]:
    """Add up the rows' values within each level of each absorbed factor."""
    factors = zip(block.absorbed, model.design.absorbed, strict=True)
    return tuple(
        level_sums(codes, len(own), values, block.ones[None])[:, 0] for codes, own in factors
    )


@dataclass(frozen=True, eq=False)
class EffectSums:
    """The uncertainty of some weighted sums of the fixed effects, jointly with the coefficients.

    A gradient is in the working coefficients, and then in those sums. Each sum moves with the
    coefficients, by `regression`, and has an error of its own.
    """

    covariance: Covariance
    regression: Floats  # (sums, rank)
    own: Floats  # (sums, sums): the covariance of their own errors
    across: Floats  # (rank, sums): that with the coefficients
    is_known: bool  # whether `own` is of the fit's kind of errors; otherwise it is classical

    @classmethod
    def of(cls, model: LinearModel, rows: Rows, weights: Floats) -> "EffectSums":
        """Describe the sums with these (sums, levels of every factor) weights."""
        equations, regression = _regress_on_effects(model, rows)
        ends = np.cumsum(list(map(len, regression)))
        masses = np.concatenate(equations.level_weights)
        weights = weights * (masses > 0)  # a level whose rows are all separated has no error
        squares = weights**2 @ (1 / np.where(masses > 0, masses, np.inf))
        solved = equations.solve(tuple(np.split(weights.T, ends[:-1])), squares)
        wald, rank = model.wald, model.rank
        own, across = wald.scale * weights @ np.vstack(solved), np.zeros((rank, len(weights)))
        is_known = wald.is_classical
        if not is_known and rank and _has_plain_sandwich(model, rows):
            rows, of_slopes = _slope_influence(model, rows, regression)
            influence = partial(_influence, of_slopes, solved)
            products = score_products(rows.reserve(2 * (rank + len(weights))), influence)
            # The fit's own covariance shows its small-sample correction.
            products *= np.trace(wald.covariance) / np.trace(products[:rank, :rank])
            own, across, is_known = products[rank:, rank:], products[:rank, rank:], True
        return cls(model.covariance, weights @ np.vstack(regression), own, across, is_known)

    def variances(self, gradients: Floats) -> Floats:
        """Return the variance of each estimate; NaN where there is no test."""
        slopes, sums = self._split(gradients)
        added = ((sums @ self.own + 2 * slopes @ self.across) * sums).sum(axis=1)
        variances = np.abs(self.covariance.variances(slopes) + added)
        return np.where(self.is_unknown(gradients), np.nan, variances)

    def covariances(self, gradients: Floats) -> Floats:
        """Return the covariance matrix of some estimates, whether or not they have tests."""
        slopes, sums = self._split(gradients)
        of_slopes, across = (
            slopes @ (self.covariance.wald.compact @ slopes.T),
            slopes @ self.across @ sums.T,
        )
        return np.asarray(of_slopes + across + across.T + sums @ self.own @ sums.T)

    def is_untestable(self, gradients: Floats) -> Bools:
        """Mark the estimates whose errors rest on too few clusters, or are only rounding."""
        return self.covariance.is_untestable(self._split(gradients)[0])

    def is_unknown(self, gradients: Floats) -> Bools:
        """Mark the estimates that depend on errors of the effects which cannot be estimated."""
        (slopes, sums), wald = self._split(gradients), self.covariance.wald
        of_effects = (sums @ self.own * sums).sum(axis=1)
        of_slopes = wald.scale * (slopes @ wald.inverse_information * slopes).sum(axis=1)
        matters = of_effects > _NEGLIGIBLE * (of_effects + of_slopes)
        return np.asarray(matters & (not self.is_known))

    def _split(self, gradients: Floats) -> tuple[Floats, Floats]:
        slopes, sums = np.hsplit(gradients, [self.regression.shape[1]])
        return slopes - sums @ self.regression, sums


def _has_plain_sandwich(model: LinearModel, rows: Rows) -> bool:
    """Whether the errors add up the scores of rows, or of clusters that cut across the levels.

    Scores add up to zero in a level, so clusters that hold whole levels show none of their error.
    """
    clusters = model.design.roles.clusters
    if len(clusters) > 1 or model.options.get("vcov") in ("HAC", "HC3"):
        return False
    return not (clusters and any(nested_effects(rows, clusterings(rows)[0])))


def _slope_influence(
    model: LinearModel, rows: Rows, regression: ByLevel
) -> tuple[Rows, _SlopeInfluence]:
    """Return the rows as the estimating equations see them, and how each moves the coefficients."""
    if not model.design.instruments:
        return rows, partial(_of_own_columns, model, regression)
    refit = two_stage(rows)  # since a fit does not keep its first stage
    bread = model.basis.to_working(refit.basis.to_design(refit.second.inverse)).T
    return refit.axes.shown(rows, refit.second), partial(_of_projected_columns, bread)


def _of_own_columns(model: LinearModel, regression: ByLevel, block: Block) -> tuple[Floats, Floats]:
    slopes = model.wald.inverse_information @ _within_columns(model, regression, block)
    return slopes, model.scores(block).equations[0]


def _of_projected_columns(bread: Floats, block: Block) -> tuple[Floats, Floats]:
    return block.dot(bread), residual_scores(block).equations[0]


def _influence(of_slopes: _SlopeInfluence, solved: ByLevel, block: Block) -> Floats:
    """Return what one copy of each row adds to the coefficients, then to each sum's own error."""
    slopes, scores = of_slopes(block)
    sums = sum(own[codes] for own, codes in zip(solved, block.absorbed, strict=True))
    return np.asarray(np.vstack([slopes, np.transpose(sums)]) * scores)
