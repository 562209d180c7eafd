"""Predictions in the response's own units, after a fit to log(y) and the like.

Undoing the transform of a prediction gives a median, which for log(y) is below the mean. Duan's
smearing estimate gives the mean: it averages what the prediction plus each training residual would
be in those units, and assumes only that the residuals are alike in every row. Where they are
far from that, its shift is NaN and the original scale is refused.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, require_choice
from betahat.design import Block, Rows, Scorer, Unseen
from betahat.design.variables import Variable
from betahat.formula import Expr, Name
from betahat.formula.inverses import InverseTransform, apply_inverse, inverse_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Columns, Model, has_classes
from betahat.results.uneven_spread import MOST_ERROR, Residuals, is_uneven

# The left side of the formula, or the column that it is computed from.
Scale: TypeAlias = Literal["response", "original"]
PredictionScale: TypeAlias = Literal["response", "original", "link"]
_SCALES = get_args(Scale)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InOriginalUnits(Model):
    """A model of a transformed column, seen as a model of the mean of the column itself."""

    is_back_transformed = True

    transformed: Model
    inverse: InverseTransform

    def score(self, block: Block) -> Floats:
        model = self.linear_mixed
        spread = model.random.joint.spreads(block).sum(axis=0) if model else 0.0
        return self.mean_of(self.transformed.score(block), spread)

    @property
    def linear_mixed(self) -> LinearModel | None:
        """The model, if a new level adds a normal effect to it, which no residual shows."""
        model = self.transformed
        return (
            model
            if has_coefficients(model) and model.has("random") and model.is_normal_linear
            else None
        )

    @property
    def tau(self) -> float | None:
        return self.transformed.tau

    def mean_of(self, fitted: Floats, spread: Floats | float = 0.0) -> Floats:
        """Turn predictions of the transformed column into means, or quantiles, of the column.

        `spread` is the variance of a normal error that rows have beside their residuals.
        """
        inverse = self.inverse
        if inverse.is_linear or self.tau:
            return apply_inverse(inverse.steps, fitted)
        before, curved, after = inverse.split()
        assert self.transformed.smearing is not None
        shift, variance = self.transformed.smearing
        if curved.curve == "square":
            centre = apply_inverse(before, fitted + shift)
            return apply_inverse(after, centre**2 + variance + inverse.rate**2 * spread)
        return apply_inverse(inverse.steps, fitted + shift + inverse.rate / 2 * spread)

    def scorer(self, unseen: Unseen = None) -> Scorer:
        return self.transformed.scorer(unseen)._replace(compute=self.score)


def require_scale(scale: object) -> None:
    """Refuse an unknown scale."""
    require_choice("scale", scale, _SCALES)


def is_transformed(model: Model) -> bool:
    """Whether a model predicts a number that is computed from a column."""
    response = model.design.response
    return not (has_classes(model) or response.levels or isinstance(response.expr, Name))


def on_scale(model: Model, scale: Scale) -> Model:
    """Return the model as one that predicts on `scale`, or say why it cannot."""
    require_scale(scale)
    if scale == "response" or not is_transformed(model):
        return model
    response = model.design.response.expr
    inverse = require_inverse(response)
    if model.tau not in (None, 0.5) and np.prod([step.rate for step in inverse.steps]) < 0:
        raise BetahatError(
            f"{response.text} falls as {inverse.column.text} rises, so its quantile is the "
            f"opposite one of {inverse.column.text}. Use a transform that rises."
        )
    is_smeared = not (inverse.is_linear or model.tau)  # a quantile passes through a transform
    if is_smeared:
        way_out = f"Model {inverse.column.text} itself, with a link."
        verb = f"Taking {response.text} back to the mean of {inverse.column.text}"
        model.require(verb, "additive_errors", way_out=way_out)
    if is_smeared and model.smearing is None:
        raise BetahatError(
            f"This fit has no smearing factor to take {response.text} back to the mean of "
            f"{inverse.column.text}. Fits by group learn none, and early model files hold none. "
            "Refit the model, to one group's rows if it has groups."
        )
    if model.smearing and np.isnan(model.smearing[0]):
        raise BetahatError(
            f"The spread of the residuals of {response.text} varies so much that one smearing "
            f"factor would put the mean of {inverse.column.text} over {MOST_ERROR:.0%} off in a "
            f"tenth of the rows or more. Model {inverse.column.text} itself with a log link, as "
            "glm(family='gamma') does."
        )
    return InOriginalUnits(
        name=model.name,
        design=replace(model.design, response=Variable(inverse.column)),
        census=model.census,
        options=model.options,
        notes=model.notes,
        caveats=model.caveats,
        transformed=model,
        inverse=inverse,
    )


def in_original_units(model: Model) -> InOriginalUnits | None:
    """Return the model in its column's own units, if those are others and can be reached."""
    try:
        found = on_scale(model, "original")
    except BetahatError:
        return None
    return found if isinstance(found, InOriginalUnits) else None


def require_inverse(response: Expr) -> InverseTransform:
    """Return how to undo a response, refusing one that cannot be undone."""
    if (inverse := inverse_of(response)) is None:
        raise BetahatError(
            f"{response.text} cannot be undone, so it has no original scale. That needs one "
            "column, with constant sums and multiples and at most one logarithm or square root. "
            "Leave scale= out, or model the column itself."
        )
    return inverse


def original_columns(model: Model) -> list[Columns]:
    """Return the column of predictions in the response's own units, if the model has one."""
    original = in_original_units(model)
    return [Columns([f"fitted_{original.inverse.column.name}"], original.score)] if original else []


def needs_smearing(response: Expr) -> bool:
    """Whether the mean of a response's column depends on the residuals."""
    inverse = inverse_of(response)
    return inverse is not None and not inverse.is_linear


def smeared(model: Model, data: object) -> Model:
    """Learn `Model.smearing` in one pass over the training rows, if the model needs it."""
    response = model.design.response.expr
    if not (is_transformed(model) and needs_smearing(response) and model.has("additive_errors")):
        return model
    model.scorer()  # builds whatever the fit predicts from once, before the threads start
    with model.training_rows(data) as rows:
        return smeared_on(model, rows)


def smeared_on(model: Model, rows: Rows) -> Model:
    """Learn `Model.smearing` from the residuals in some rows."""
    inverse = require_inverse(model.design.response.expr)
    return replace(model, smearing=_smearing(model, rows, inverse))


def _smearing(model: Model, rows: Rows, inverse: InverseTransform) -> tuple[float, float]:
    curved, rate = inverse.split()[1], inverse.rate
    design, n_rows = rows.design, rows.census.n_rows

    def sums(block: Block) -> tuple[Floats, list[float], Residuals | None]:
        fitted = model.score(block)[0]
        residuals = block.y - fitted
        weights = np.ones(len(block)) if block.total_weight is None else block.total_weight
        known = ~np.isnan(residuals)
        errors, weights = rate * residuals[known], weights[known]
        logs, sample = [], None
        if curved.curve == "exp" and len(errors):
            top = errors.max()
            logs.append(float(top + np.log(weights @ np.exp(errors - top))))
            sample = Residuals.sampled(design, n_rows, block, fitted, rate * residuals)
        return np.array([weights.sum(), weights @ errors, weights @ errors**2]), logs, sample

    (total_weight, total, squares), logs, sample = rows.reduce(sums)
    if sample and is_uneven(sample):
        return np.nan, 0.0
    if curved.curve == "exp":
        return float((np.logaddexp.reduce(logs) - np.log(total_weight)) / rate), 0.0
    mean = total / total_weight
    return float(mean / rate), float(max(squares / total_weight - mean**2, 0.0))
