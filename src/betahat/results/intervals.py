"""Intervals for predictions: of a mean, of one new response, and of each class's probability."""

from functools import partial

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, counted, warn
from betahat.base.levels import label_text
from betahat.design import Block, Scorer, Unseen
from betahat.design.reader import open_for
from betahat.design.roles import amount
from betahat.families.links import LOGIT
from betahat.formula.inverses import apply_inverse
from betahat.results.back_transform import InOriginalUnits, Scale, on_scale
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import Model
from betahat.sources import as_source
from betahat.vcov.wald import ONLY_ROUNDING, critical_value, critical_values

_COLUMNS = ("estimate", "low", "high")


def interval_columns(
    model: Model, data: object, kind: str | None, level: float, scale: Scale, unseen: Unseen
) -> dict[str, Floats]:
    """Return the columns of `Fit.predict_interval`."""
    original = on_scale(model, scale)
    model.require("predict_interval", "wald")
    assert has_coefficients(model)
    model.design.require_no_effects("predict_interval")
    if model.design.instruments:  # whose only caveat is that they are weak
        warn(*model.caveats, kind="weak_instruments")
    is_prediction = kind == "prediction" or (kind is None and model.is_least_squares)
    if is_prediction:
        values = _prediction_intervals(model, original, data, level, unseen)
    else:
        size = 3 * (len(model.mean_labels) or 1)
        bounds, n_rows = partial(confidence_bounds, model, level), model.census.n_rows
        scorer = Scorer(model.design, lambda x: bounds(x).reshape(size, -1), size, unseen)
        values = scorer._replace(n_trained=n_rows).run(data)
    _warn_of_lost_intervals(model, values)
    if isinstance(original, InOriginalUnits):
        median, *ends = apply_inverse(original.inverse.steps, values)
        centre = values[0] if is_prediction else median
        values = np.array([centre, np.minimum(*ends), np.maximum(*ends)])
    suffixes = [f"_{label_text(label)}" for label in model.mean_labels] or [""]
    names = [name + suffix for suffix in suffixes for name in _COLUMNS]
    return dict(zip(names, values, strict=True))


@np.errstate(all="ignore")
def _warn_of_lost_intervals(model: LinearModel, values: Floats) -> None:
    """Say why robust or clustered errors leave some predictions without an interval."""
    if model.wald.is_classical or not model.wald.is_finite:
        return
    # Not those at the limit of a separated fit, which has its own warning.
    is_inside = np.isfinite((LOGIT if model.mean_labels else model.link).apply(values[::3]))
    if n_rows := np.count_nonzero((is_inside & np.isnan(values[1::3])).any(axis=0)):
        reason = (
            "the mean there rests on only one or two clusters, or is the same in all. Add clusters."
            if model.covariance.has_clusters
            else f"the robust variance of the mean there is {ONLY_ROUNDING}"
        )
        warn(f"No interval for {counted(int(n_rows), 'row')}: {reason}", kind="no_interval")


def confidence_bounds(model: LinearModel, level: float, block: Block) -> Floats:
    """Return each mean and its interval, as (means, 3, rows)."""
    if model.wald.satterthwaite:
        return _satterthwaite_bounds(model, level, block, np.inf)[None]
    multiple = critical_value(level, model.wald.df)
    if model.mean_labels:
        return _class_bounds(model, multiple, block)
    margin = multiple * np.sqrt(model.row_variances(block))
    return link_bounds(model, block, margin)[None]


def link_bounds(model: LinearModel, block: Block, margin: Floats) -> Floats:
    """Return one equation's mean, and the means at a `margin` on the link's scale: (3, rows)."""
    eta = model.eta(block)
    margin = np.where(np.isinf(eta), np.nan, margin)  # around a limit, Wald's interval is void
    if block.offset is not None:
        margin = np.where(np.isinf(block.offset), 0.0, margin)  # no exposure leaves no doubt
    margin = margin if model.link.is_increasing else -margin
    return model.inverse_link(np.array([eta, eta - margin, eta + margin]))


@np.errstate(divide="ignore", invalid="ignore")
def _class_bounds(model: LinearModel, multiple: float, block: Block) -> Floats:
    """Make each class's interval on its log odds, by the delta method."""
    n_classes = len(model.mean_labels)
    size, bounds = max(1, tuning.INTERVAL_GRADIENT_VALUES // (n_classes * model.rank + 1)), []
    others = 1 - np.eye(n_classes)
    for start in range(0, len(block), size):
        some = block.take(slice(start, start + size))
        means, gradients = model.mean(some), model.row_gradients(some)
        # A probability near one has lost its digits, which those of the other classes keep.
        rest, negated = others @ means, -np.tensordot(others, gradients, 1)
        gradients = np.where((means > rest)[..., None], negated, gradients)
        gradients /= (means * rest)[..., None]
        variances = model.covariance.variances(gradients.reshape(means.size, -1))
        log_odds, margin = np.log(means / rest), multiple * np.sqrt(variances).reshape(means.shape)
        bounds.append([means, LOGIT.inverse(log_odds - margin), LOGIT.inverse(log_odds + margin)])
    return np.concatenate(bounds, axis=-1).swapaxes(0, 1)


def prediction_bounds(
    model: LinearModel, level: float, block: Block, weights: Floats | float = 1.0
) -> Floats:
    """Return the mean and an interval for one new response with normal errors, as (3, rows)."""
    if model.wald.satterthwaite:
        return _satterthwaite_bounds(model, level, block, weights)
    eta, multiple = model.eta(block), critical_value(level, model.wald.df)
    mean = model.inverse_link(eta)
    of_mean = model.link.slope(eta, mean) ** 2 * model.row_variances(block)
    if model.covariance.has_zero_variances:  # which rule out a test, but add nothing to this sum
        of_mean = np.where(np.isnan(of_mean), 0.0, of_mean)
    with np.errstate(divide="ignore"):
        margin = multiple * np.sqrt(of_mean + np.divide(model.dispersion, weights))
    return np.array([mean, mean - margin, mean + margin])


def _satterthwaite_bounds(
    model: LinearModel, level: float, block: Block, weights: Floats | float
) -> Floats:
    """Do as `prediction_bounds`, giving each source of error its own degrees of freedom.

    Under an infinite weight, the interval is for the mean.
    """
    working, squares = model.basis.apply(block), np.zeros(len(block))
    with np.errstate(divide="ignore"):
        within = np.divide(model.dispersion, weights)
    if random := model.parts.random:
        contrasts, known, new = random.row_errors(working)
        within = within + known
        for term, variances in zip(random.terms, new, strict=True):
            squares += critical_value(level, term.estimates.shape[1] - 1) ** 2 * variances
    else:
        contrasts = working.toarray()
    df = np.nan_to_num(model.wald.df_of(contrasts), nan=np.inf)  # for a contrast of zeros
    squares += critical_values(level, df) ** 2 * model.covariance.variances(contrasts)
    squares += critical_value(level, model.df_residual) ** 2 * within
    return link_bounds(model, block, np.sqrt(squares))


def _prediction_intervals(
    model: LinearModel, original: Model, data: object, level: float, unseen: Unseen
) -> Floats:
    """Return the mean that `original` predicts, and the ends on the scale of `model`."""
    way_out = "Use kind='confidence' for the uncertainty of the prediction itself."
    model.require("A prediction interval", "normal_errors", way_out=way_out)
    design, source, name = model.design, as_source(data), model.design.roles.weights
    engine.require_local(source)
    if model.has_sampling_weights:  # which say nothing of a row's variance
        name = None
    if name and not source.find(name):
        warn(
            f"The data has no column {name!r}, so these prediction intervals are for rows of "
            "weight 1. Add the column to give each row its own variance."
        )
        name = None

    def bounds(block: Block) -> Floats:
        if (weights := amount(block.batch, name)) is None:
            return prediction_bounds(model, level, block)
        if (weights < 0).any():
            row = block.batch.row_name(int((weights < 0).argmax()))
            raise DataError(f"The weight {name!r} is negative in {row}. Correct the column.")
        return prediction_bounds(model, level, block, np.abs(weights))  # of a negative zero

    def compute(block: Block) -> Floats:
        values = bounds(block)
        return values if original is model else np.vstack([original.score(block), values[1:]])

    names = list(dict.fromkeys([*design.inputs, *filter(None, [name])]))
    with open_for(design, source, names) as table:
        return Scorer(design, compute, 3, unseen, n_trained=model.census.n_rows).gather(table)
