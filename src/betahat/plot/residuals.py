"""Residual plots: the four diagnostic panels, and responses against predictions."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from betahat.base.arrays import Floats
from betahat.base.errors import DataError
from betahat.base.keywords import checks_keywords
from betahat.design import Block, Unseen
from betahat.plot import binned, canvas
from betahat.plot.outcomes import outcome_name
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.back_transform import Scale, on_scale
from betahat.results.fit import Fit, model_of
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.model import Model, has_classes
from betahat.sources.batch import row_name

_NAMED_ROWS = 3
_OBSERVED = "Observed against predicted"


@checks_keywords
def diagnostics(fit: Fit, data: object, *, axes: object = None) -> Figure:
    """Draw residuals against fitted values, their quantiles, their spread, and their leverage.

    The three most extreme rows in each panel are numbered, counting from 1. Residuals of `logit`,
    `poisson` and `glm` are deviance residuals, and their trend is that of Pearson residuals, which
    average zero.

    Parameters
    ----------
    fit : Fit
        A linear model of a number or of two classes, penalised or with fixed effects or neither.
    data : frame, dict, path or source
        The data it was fitted on.
    axes : four matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("mpg ~ horsepower", "example:auto")
    >>> len(bh.plot.diagnostics(fit, "example:auto").axes)
    4
    """
    fitted_model = linear_model_of(fit, "plot.diagnostics", absorbed=True)
    if fitted_model.design.conditional:
        fitted_model.design.require_no_effects("plot.diagnostics")
    with fitted_model.training_rows(data) as rows:
        model = fitted_model.with_influence(rows)
        model.require("plot.diagnostics", "influence")
        sample = take_sample(rows, partial(_measures, model))
    fitted, resid, standard, hat, cooks = sample.values
    if not np.isfinite(standard).any():
        raise DataError(
            "No residual can be standardised: the fit passes through every row, or has no "
            "standard errors. Use plot.fitted."
        )
    first, second, third, fourth = canvas.panels(axes, 4, (4.8, 3.7))
    along, kind = f"Fitted {outcome_name(fitted_model)}", "residual"
    centred, trend = resid, "The line joins the means of bins."
    if has_classes(model):
        along = "Fitted probability"
    if model.has_deviance_residuals:
        kind = "deviance residual"
        centred = model.both_residuals(sample.block).pearson
        trend = "The line joins mean Pearson residuals."
    scaled = f"Standardised {kind}"

    _scatter(first, sample, fitted, resid, np.abs(resid))
    _trend(first, sample, fitted, centred)
    first.axhline(0, **canvas.GUIDE)
    canvas.finish(first, "Residuals against fitted", along, kind.capitalize(), trend, sample.note)

    _scatter(
        second, sample, _normal_scores(standard, sample.stands_for), standard, np.abs(standard)
    )
    second.axline((0, 0), slope=1, **canvas.GUIDE)
    caveat = ""
    if has_classes(model) and sample.block.trials is None:
        caveat = "Residuals of two classes need not be normal."
    elif model.has("family") and model.family.counts_events:
        caveat = "Residuals of small counts need not be normal."
    canvas.finish(second, "Normal quantiles", "Normal quantile", scaled, caveat)

    spread = np.sqrt(np.abs(standard))
    _scatter(third, sample, fitted, spread, spread)
    _trend(third, sample, fitted, spread)
    canvas.finish(third, "Spread against fitted", along, f"√|{scaled.lower()}|")

    _scatter(fourth, sample, hat, standard, cooks)
    fourth.axhline(0, **canvas.GUIDE)
    fourth.set_xlim(left=0)
    contours = model.is_least_squares and _cooks_contours(fourth, model.nobs - model.df_residual)
    notes = ["Dashes: Cook's distance 0.5 and 1." if contours else ""]
    notes += [note for note in model.notes if note not in fitted_model.notes]
    if np.any(hat == 1):
        notes.append("Rows with a leverage of 1 have no residual to draw.")
    return canvas.finish(fourth, "Residuals against leverage", "Leverage", scaled, *notes)


@checks_keywords
def observed(
    fit: Fit,
    data: object,
    *,
    scale: Scale = "response",
    unseen: Unseen = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw any regression's responses against its predictions, on training or other rows.

    Rare counts and rates, whose predictions would be lost under a cloud, are drawn as means of bins
    of rows.

    Parameters
    ----------
    fit : Fit
        Any regression.
    data : frame, dict, path or source
        Rows with their responses.
    scale : {"response", "original"}
        After a fit to log(y) and the like, "original" draws y itself.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    if not isinstance(fit, Fit) or fit._model.has("classes"):
        raise canvas.refusal(fit, "observed", "a regression (for classes, use plot.calibration)")
    model = on_scale(model_of(fit, "plot.observed"), scale)
    with rows_of(model, data, unseen) as rows:
        sample = take_sample(rows, partial(_errors, model))
        predicted, actual, errors = sample.values
        bins = None
        if binned.hides_curves(model, sample, actual, [predicted]):
            edges = binned.bin_edges(model, sample, predicted, 1)
            bins = binned.bins_of(model, rows, None, edges, 1)
    ax, name = canvas.panel(ax), outcome_name(model)
    if bins:
        ends = np.array([0.0, np.nanmax(bins.xs)])
        binned.draw_bins(ax, bins, ends, [ends], np.zeros(1))
        ax.plot(ends, ends, **canvas.GUIDE)
        note = "Points are the means of bins of all rows, in order of their predictions."
        return canvas.finish(ax, _OBSERVED, f"Predicted {name}", f"Mean {name}", note)
    _scatter(ax, sample, predicted, actual, np.abs(errors))
    ax.axline((actual[0], actual[0]), slope=1, **canvas.GUIDE)
    aim = f"{model.tau:g} quantile of {name}" if model.tau else name
    return canvas.finish(ax, _OBSERVED, f"Predicted {aim}", name, sample.note)


def _errors(model: Model, block: Block) -> list[Floats]:
    predicted = model.score(block)[0]
    return [predicted, block.y, block.y - predicted]


def _measures(model: LinearModel, block: Block) -> list[Floats]:
    """Return fitted values, residuals, standardised residuals, leverages, and influence."""
    hat, standard, _, cooks = model.influence(block)
    return [model.mean(block)[0], model.residuals(block)[0], standard, hat, cooks]


def _scatter(ax: Axes, sample: Sample, xs: Floats, ys: Floats, extremity: Floats) -> None:
    ax.scatter(xs, ys, color=canvas.BLUE, **canvas.dots(len(xs)))
    drawn = np.flatnonzero(np.isfinite(xs) & np.isfinite(ys) & np.isfinite(extremity))
    worst = drawn[np.argsort(-extremity[drawn], kind="stable")[:_NAMED_ROWS]]
    # Extreme rows are often neighbours, so each number goes to another side.
    sides = [((4, 2), "left", "bottom"), ((-4, 2), "right", "bottom"), ((4, -2), "left", "top")]
    for place, (offset, ha, va) in zip(worst, sides, strict=False):
        name = row_name(int(sample.block.batch.rows[place])).removeprefix("row ")
        at = xs[place], ys[place]
        ax.annotate(name, at, offset, textcoords="offset points", ha=ha, va=va, fontsize="x-small")
    ax.margins(0.1, 0.07)


def _trend(ax: Axes, sample: Sample, xs: Floats, ys: Floats) -> None:
    known = np.isfinite(xs) & np.isfinite(ys)
    xs, ys, weights = xs[known], ys[known], sample.stands_for[known]
    n_bins = int(np.clip(len(xs) // 25, 3, 12))
    # Halfway between bins of equal width and of equal size, to reach into a long tail.
    places = np.sort(xs).searchsorted(xs) / len(xs) + (xs - xs.min()) / (np.ptp(xs) or 1.0)
    bins = (places * n_bins / 2).astype(np.intp)
    full = np.bincount(bins) >= min(10, len(xs) / 6)
    mass = np.bincount(bins, weights)[full]
    means = [np.bincount(bins, weights * values)[full] / mass for values in (xs, ys)]
    ax.plot(*means, color=canvas.ORANGE, linewidth=1.8)


def _normal_scores(values: Floats, weights: Floats) -> Floats:
    """Return the normal quantile of each row's rank among all the rows that they stand for."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    ranks = np.cumsum(weights[order])
    scores = np.full(len(values), np.nan)
    scores[order] = special.ndtri((ranks - weights[order] / 2) / ranks[-1])
    return scores


def _cooks_contours(ax: Axes, rank: float) -> bool:
    """Draw contours of Cook's distance, and say whether any is in view."""
    right, limits = min(ax.get_xlim()[1], 0.999), ax.get_ylim()
    hat = np.linspace(right / 200, right, 200)
    unit = np.sqrt(rank * (1 - hat) / hat)
    if not rank or unit[-1] * 0.5**0.5 > np.abs(limits).max():
        return False
    for multiple in (-1, -(0.5**0.5), 0.5**0.5, 1):
        ax.plot(hat, multiple * unit, "--", color=canvas.ORANGE, linewidth=0.9)
    ax.set_ylim(limits)
    return True
