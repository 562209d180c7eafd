"""Weighted averages of a model's predictions, and their covariance by the delta method.

Sums from `prediction_sums` may be added, subtracted and scaled, over blocks or over settings of the
inputs, before `estimates_and_gradients` reads them.
"""

from dataclasses import dataclass, replace

import numpy as np

from betahat.base.arrays import Bools, Floats, Ints
from betahat.design import Block
from betahat.families.links import IDENTITY, Link
from betahat.results.linear_model import LinearModel
from betahat.results.model import ClassModel
from betahat.results.single_equation import SingleEquationModel

_FLAT = 1e-90  # the gradient of a separated row is below this, though the links keep it from zero


def outcome_text(model: LinearModel) -> str:
    """Say what a model's mean is the mean of."""
    name = model.design.response.expr.text
    if model.mean_labels:
        return f"the probability of each class of {name}"
    if not isinstance(model, ClassModel):
        return name
    event = "a success" if model.design.roles.trials else f"{name} = {model.positive}"
    return f"the probability of {event}"


def prediction_sums(model: LinearModel, block: Block, weights: Floats) -> Floats:
    """Sum weighted predictions and their gradients, as (means, 1 + working parameters).

    The sums are NaN if some row's prediction is infinite, or not determined by the training data.
    """
    if model.link is IDENTITY:
        # All but the offset follows from the gradient, where a large intercept cancels exactly.
        values = np.array([0.0 if block.offset is None else block.offset @ weights])
    else:
        values = model.mean(block) @ weights
    undetermined = model.undetermined(block)
    if not np.isfinite(values).all() or (undetermined is not None and undetermined.any()):
        return np.full((len(values), 1 + model.rank), np.nan)
    return np.column_stack([values, model.mean_gradient(block, weights)])


def estimates_and_gradients(model: LinearModel, sums: Floats) -> tuple[Floats, Floats]:
    """Read rows of `prediction_sums`, or of any linear combination of them."""
    values, gradients = sums[..., 0], sums[..., 1:]
    return values + gradients @ model.working if model.link is IDENTITY else values, gradients


def delta_method(model: LinearModel, gradients: Floats) -> Floats:
    """Return the covariance of estimates with these gradients; NaN for any that has no test."""
    covariance: Floats = gradients @ (model.wald.compact @ gradients.T)
    untestable = model.is_untestable(gradients)
    covariance[untestable] = covariance[:, untestable] = np.nan
    return covariance


@dataclass(frozen=True, eq=False)
class Estimates:
    """Functions of a model's parameters on the scale of a link, with their gradients.

    All four arrays are linear in a row of the design. So a difference can be determined, or
    finite, where the two means are not.
    """

    model: LinearModel
    link: Link
    values: Floats
    gradients: Floats
    breach: Floats  # of the dependencies among the training columns; past 1, there is no estimate
    drift: Floats  # along the direction of separation; past 1, the estimate is infinite

    @classmethod
    def of_rows(cls, model: LinearModel, block: Block) -> "Estimates":
        """Take the linear predictor of each row."""
        null, limit, zeros = model.basis.null_vector, model.limit, np.zeros(len(block))
        return cls(
            model,
            model.link,
            block.dot(model.centred[0]) + (zeros if block.offset is None else block.offset),
            model.basis.apply(block).toarray(),
            zeros if null is None else block.dot(null),
            zeros if limit is None else block.dot(limit.direction[0]) / limit.tolerance,
        )

    @classmethod
    def of_means(cls, model: LinearModel, values: Floats, gradients: Floats) -> "Estimates":
        """Put averages of the model's mean on its link's scale; those of several classes stay."""
        if model.limit:  # a mean that separation has settled would seem to be known exactly
            flat = np.abs(gradients).max(axis=1, keepdims=True) < _FLAT
            gradients = np.where(flat, np.nan, gradients)
        zeros = np.zeros(len(values))
        found = cls(model, IDENTITY, values, gradients, zeros, zeros)
        return found if model.mean_labels else found.on_scale(model.link)

    @property
    def estimate(self) -> Floats:
        """The values: NaN where not determined, and infinite where separated."""
        values = np.where(np.abs(self.drift) > 1, np.copysign(np.inf, self.drift), self.values)
        return np.where(np.abs(self.breach) > 1, np.nan, values)

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`; NaN where there is no test."""
        variances = self.model.variances(self.gradients)
        return np.where(np.isfinite(self.estimate), np.sqrt(variances), np.nan)

    def interval(self, multiple: float) -> Floats:
        """Return the two ends of an interval made on this scale, as means."""
        ends = self._to_means(self.estimate + np.outer([-multiple, multiple], self.std_error))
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
        return Estimates(self.model, link, values, self.gradients * slopes[:, None], zeros, zeros)

    @np.errstate(invalid="ignore")
    def differences(self, left: Ints, right: Ints) -> "Estimates":
        """Subtract the estimates at the places `right` from those at `left`."""
        names = ("values", "gradients", "breach", "drift")
        return replace(self, **{n: getattr(self, n)[left] - getattr(self, n)[right] for n in names})

    def notes(self, noun: str) -> list[str]:
        """Say why any estimate or standard error is missing."""
        undetermined = np.isnan(self.estimate)
        untestable = self.model.is_untestable(self.gradients) & ~undetermined
        separated = np.isnan(self.std_error) & ~undetermined & ~untestable
        causes: dict[str, Bools] = {
            f"A {noun} is NaN where the data lacks a combination of levels or cannot tell terms "
            "apart, or where its scale has no such value. Drop terms, merge levels, or choose "
            "levels with at=.": undetermined,
            f"A {noun} that rests on only one or two clusters has no standard error. Testing it "
            "takes more clusters.": untestable,
            f"Separation leaves a {noun} at its limit, with no standard error. Drop terms, or for "
            "logit use firth=True.": separated & (self.model.limit is not None),
        }
        return [note for note, marks in causes.items() if marks.any()]

    def _to_means(self, values: Floats) -> Floats:
        if isinstance(self.model, SingleEquationModel) and self.link is self.model.link:
            return self.model.family.mean(values)
        return self.link.inverse(values)
