"""Functions of a model's parameters, and their covariance by the delta method."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats
from betahat.design import Block
from betahat.families.links import IDENTITY, Link
from betahat.families.loss import row_sizes
from betahat.inference.effects.average_predictions import df_of
from betahat.linalg.matrices import Matrix, compacted, scale_rows
from betahat.results.absorbed import EffectSums
from betahat.results.linear_model import LinearModel
from betahat.vcov.wald import ONLY_ROUNDING, critical_values


@dataclass(frozen=True, eq=False)
class Estimates:
    """Functions of a model's parameters on the scale of a link, with their gradients.

    All five arrays are linear in a row of the design. So a difference can be determined, or
    finite, where the two means are not.
    """

    model: LinearModel
    link: Link
    values: Floats
    gradients: Matrix
    non_estimability: Floats  # the product with the null vector; past 1, there is no estimate
    separation: Floats  # the product with its direction; past 1, the estimate is infinite
    openness: Floats  # the product with the open direction; past `size`, no finite estimate
    effects: EffectSums | None = None  # whose sums of fixed effects end each gradient
    size: Floats | float = 1.0  # of the rows that each was made from; see `row_sizes`

    def compacted(self) -> "Estimates":
        """Drop the zeros of a large factor's gradients, unless sums of fixed effects join them."""
        return self if self.model.effects else replace(self, gradients=compacted(self.gradients))

    @classmethod
    def of_rows(cls, model: LinearModel, block: Block) -> "Estimates":
        """Take the linear predictor of each row."""
        null, limit, zeros = model.basis.null_vector, model.limit, np.zeros(len(block))
        directions = limit, model.open_direction
        speeds = [block.dot(x.direction[0]) / x.tolerance if x else zeros for x in directions]
        (eta,) = block.dot(model.centred)
        return cls(
            model,
            model.link,
            eta + (zeros if block.offset is None else block.offset),
            model.basis.apply(block).toarray(),
            zeros if null is None else block.dot(null),
            speeds[0],
            speeds[1],
            size=row_sizes(eta),
        ).compacted()

    @classmethod
    def of_means(cls, model: LinearModel, values: Floats, gradients: Floats) -> "Estimates":
        """Put averages of the model's mean on its link's scale; those of several classes stay."""
        if model.limit:  # a separated mean has no gradient, so would get a standard error of zero
            flat = np.abs(gradients).max(axis=1, keepdims=True) < tolerances.SEPARATED_GRADIENT
            gradients = np.where(flat, np.nan, gradients)
        zeros = np.zeros(len(values))
        found = cls(model, IDENTITY, values, gradients, zeros, zeros, zeros).compacted()
        return found if model.mean_labels else found.on_scale(model.link)

    @property
    def estimate(self) -> Floats:
        """The values: NaN where not determined, and infinite where separated."""
        values = np.where(np.abs(self.openness) > self.size, np.nan, self.values)
        values = np.where(np.abs(self.separation) > 1, np.copysign(np.inf, self.separation), values)
        return np.where(np.abs(self.non_estimability) > 1, np.nan, values)

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`; NaN where there is no test."""
        if not self.model.has("wald"):
            return np.full(len(self.values), np.nan)
        variances = (self.effects or self.model.covariance).variances(self.gradients)
        return np.where(np.isfinite(self.estimate), np.sqrt(variances), np.nan)

    @property
    def vcov(self) -> Floats:
        """The covariance matrix of `estimate`; NaN where there is no test."""
        self.model.require("vcov", "wald")
        gradients, lost = self.gradients, np.isnan(self.std_error)
        if self.effects:
            vcov = self.effects.covariances(gradients)
        else:
            vcov = self.model.wald.compact.between(gradients)
        vcov[lost] = vcov[:, lost] = np.nan
        return vcov

    @property
    def df(self) -> Floats | float:
        """The degrees of freedom of their t statistics; see `df_of`."""
        df = df_of(self.model, self.gradients)
        return np.where(np.isfinite(self.estimate), df, np.nan) if np.ndim(df) else df

    def interval(self, level: float) -> Floats:
        """Return the two ends of an interval made on this scale, as means."""
        margins = critical_values(level, self.df) * self.std_error
        ends = self._to_means(self.estimate + np.array([-margins, margins]))
        if self.model.mean_labels:
            return ends.clip(0.0, 1.0)
        return ends if self.link.is_increasing else ends[::-1]

    @np.errstate(all="ignore")
    def on_scale(self, link: Link) -> "Estimates":
        """Express the same means on the scale of another link."""
        if link is self.link:
            return self
        estimate, zeros = self.estimate, np.zeros(len(self.values))
        means = self._to_means(estimate)
        values = link.apply(means)
        slopes = self.link.slope(estimate, means) / link.slope(values, means)
        slopes[~np.isfinite(estimate) | ~np.isfinite(values)] = np.nan
        gradients = scale_rows(self.gradients, slopes)
        return Estimates(self.model, link, values, gradients, zeros, zeros, zeros, self.effects)

    def combined(self, weights: Any) -> "Estimates":
        """Take a weighted sum for each row of a sparse array, whose zeros hide any NaN."""
        # The units of the weights must not decide what is estimable.
        sizes = np.maximum(abs(weights).max(axis=1).toarray().ravel(), np.finfo(float).tiny)
        return replace(
            self,
            values=weights @ self.values,
            gradients=weights @ self.gradients,
            non_estimability=weights @ self.non_estimability / sizes,
            separation=weights @ self.separation / sizes,
            openness=weights @ self.openness / sizes,
            size=abs(weights) @ np.broadcast_to(self.size, len(self.values)) / sizes,
        )

    def notes(self, noun: str) -> list[str]:
        """Say why any estimate or standard error is missing."""
        undetermined = np.isnan(self.estimate)
        untestable = unknown = np.zeros(len(undetermined), bool)
        if self.model.has("wald"):
            covariance = self.effects or self.model.covariance
            untestable = covariance.is_untestable(self.gradients) & ~undetermined
        if self.effects:
            unknown = self.effects.is_unknown(self.gradients) & ~undetermined
        separated = np.isnan(self.std_error) & ~undetermined & ~untestable
        has_clusters = bool(self.model.design.roles.clusters)
        causes: dict[str, Bools] = {
            f"A {noun} is NaN where the data lacks a combination of levels or cannot tell terms "
            "apart, or where its scale has no such value. Drop terms, merge levels, or choose "
            "levels with at=.": undetermined,
            f"A {noun} that rests on only one or two clusters has no standard error. Testing it "
            "takes more clusters.": untestable & has_clusters,
            f"A {noun} has no standard error where its robust variance is {ONLY_ROUNDING}": (
                untestable & (not has_clusters)
            ),
            f"A {noun} has no standard error where it depends on the average fixed effect, whose "
            "error the fit's clusters or vcov cannot show. Pairs within the same levels, on the "
            "link's scale, do not depend on it.": unknown,
            f"Separation leaves a {noun} at its limit, with no standard error. Drop terms, or for "
            "logit use firth=True.": separated & (self.model.limit is not None),
        }
        return [note for note, marks in causes.items() if marks.any()]

    def _to_means(self, values: Floats) -> Floats:
        if self.model.has("family") and self.link is self.model.link:
            return self.model.family.mean(values)
        return self.link.inverse(values)
