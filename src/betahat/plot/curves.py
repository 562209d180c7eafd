"""Errors across models, flexibility, training size and a solver's iterations."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from betahat.assess.cross_validation.compare import BASELINE, Comparison, paired_difference
from betahat.assess.cross_validation.curves import Curve, Flexibility
from betahat.assess.simulation.bias_variance import BiasVariance
from betahat.assess.simulation.simulated_errors import SimulatedErrors
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, require_choice
from betahat.base.keywords import checks_keywords
from betahat.metrics.catalog import METRICS
from betahat.plot import canvas
from betahat.plot.classes import BAYES_LINE
from betahat.plot.estimates import intervals, remark


@checks_keywords
def comparison(result: Comparison, by: str | None = None, *, ax: Axes | None = None) -> Figure:
    """Draw each model's out-of-fold metric.

    Each bar is two standard errors of the model's differences from the best on the same folds, so
    chance could explain the gap where a bar reaches the best model's line.

    Parameters
    ----------
    result : Comparison
        From `bh.compare`.
    by : str, optional
        The metric; by default the one that ranked the models.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, Comparison, "comparison", "the result of bh.compare")
    by = result.by if by is None else by
    require_choice("by", by, result.results[result.best].metrics)
    ax = canvas.panel(ax, canvas.rows_size(len(result.results) + len(result.failures) + 2))
    best = result.results[result.best]
    if np.isfinite(best.metrics[by]):
        ax.axvline(best.metrics[by], **canvas.GUIDE)
    for row, (name, each) in enumerate(result.results.items()):
        estimate, margin = each.metrics[by], 2 * paired_difference(each, best, by)[1]
        if not np.isfinite(estimate):
            remark(ax, row, "infinite" if np.isinf(estimate) else "undefined")
            continue
        looks = {result.best: (canvas.ORANGE, "D"), BASELINE: (canvas.GREY, "s")}
        values = np.array([[estimate], [estimate - margin], [estimate + margin]])
        intervals(ax, np.array([row]), values, *looks.get(name, (canvas.BLUE, "o")))
    for row in range(len(result.failures)):
        remark(ax, len(result.results) + row, "could not be fitted")
    canvas.name_rows(ax, [*result.results, *result.failures])
    along = (
        f"{METRICS[by].title} ({'higher' if METRICS[by].higher_is_better else 'lower'} is better)"
    )
    note = (
        "Paired intervals: chance could explain the gap where a bar reaches the best model's line. "
        "'baseline' is the null model, with no predictors."
    )
    return canvas.finish(ax, "Models compared (out-of-fold rows)", along, "", note)


@checks_keywords
def flexibility(result: Flexibility, *, ax: Axes | None = None) -> Figure:
    """Draw training and out-of-fold error along a setting.

    Parameters
    ----------
    result : Flexibility
        From `bh.flexibility`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, Flexibility, "flexibility", "the result of bh.flexibility")
    ax = canvas.panel(ax)
    places, entries = _draw_errors(ax, result)
    choices = [("Best", result.best, "*", 12), ("Simplest within 1 SE", result.one_se, "s", 10)]
    for name, value, shape, size in choices:
        k = result.values.index(value)
        (mark,) = ax.plot(places[k], result.held_out[k], shape, ms=size, mfc="none", color="black")
        entries.append((mark, f"{name}: {value}"))
    canvas.legend(ax, entries)
    title = f"Flexibility of {result.spec!r}: {result.formula}"
    return canvas.finish(ax, title, result.parameter, METRICS[result.by].title)


@checks_keywords
def learning_curve(result: Curve, *, ax: Axes | None = None) -> Figure:
    """Draw training and out-of-fold error against the training size.

    Parameters
    ----------
    result : Curve
        From `bh.learning_curve`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    if not isinstance(result, Curve) or isinstance(result, Flexibility):
        raise canvas.refusal(result, "learning_curve", "the result of bh.learning_curve")
    ax = canvas.panel(ax)
    canvas.legend(ax, _draw_errors(ax, result)[1])
    title = f"Learning curve of {result.spec!r}: {result.formula}"
    return canvas.finish(ax, title, "Training rows", METRICS[result.by].title)


@checks_keywords
def bias_variance(result: BiasVariance, *, ax: Axes | None = None) -> Figure:
    """Draw squared bias, variance, noise and their sum.

    Parameters
    ----------
    result : BiasVariance
        From `bh.bias_variance`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, BiasVariance, "bias_variance", "the result of bh.bias_variance")
    ax, entries = canvas.panel(ax), list[tuple[Any, str]]()
    along = result.parameter if len(set(result.values)) == len(result.models) else None
    places = _places(ax, result.values if along else result.models)
    order = np.argsort(places)
    parts = {
        "Expected error": result.expected_error,
        "Squared bias": result.bias_squared,
        "Variance": result.variance,
    }
    for k, ((name, part), stroke) in enumerate(zip(parts.items(), canvas.strokes(3), strict=True)):
        style = stroke if along else stroke | {"linestyle": ""}
        entries.append(
            (ax.plot(places[order], part[order], marker=canvas.marker(k), **style)[0], name)
        )
    entries.append((ax.axhline(result.noise, **canvas.GUIDE), "Noise"))
    canvas.legend(ax, entries)
    return canvas.finish(ax, "Bias and variance", along or "Model", METRICS["mse"].title)


@checks_keywords
def simulated_errors(result: SimulatedErrors, *, ax: Axes | None = None) -> Figure:
    """Draw a box plot of each model's test errors.

    Parameters
    ----------
    result : SimulatedErrors
        From `bh.simulate_errors`.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    canvas.require(result, SimulatedErrors, "simulated_errors", "the result of bh.simulate_errors")
    ax, count = canvas.panel(ax), len(result.models)
    boxes = ax.boxplot(
        [errors[~np.isnan(errors)] for errors in result.errors.T],
        positions=range(count),
        widths=0.6,
        patch_artist=True,
        medianprops={"color": "black", "linewidth": 1.5},
        flierprops={"markersize": 3},
    )
    for box, colour in zip(boxes["boxes"], canvas.palette(count), strict=True):
        box.set_facecolor((colour, 0.55))
    ax.axhline(result.bayes_error, **BAYES_LINE)
    canvas.name_ticks(ax.xaxis, result.models)
    sets = f"{len(result.errors):,} training sets of {result.n_train:,} rows."
    note = f"{sets} The dashed line is the Bayes error, {result.bayes_error:.3g}."
    return canvas.finish(ax, f"Test errors: {result.scenario}", "Model", "Error rate", note)


@checks_keywords
def convergence(fits: object, *, ax: Axes | None = None) -> Figure:
    """Draw the loss left to shed at each iteration of a fit by maximum likelihood.

    Parameters
    ----------
    fits : Fit, or a list or dict of them
        A dict, such as of a fit by each solver, names the curves.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    named = canvas.named_models(fits, "convergence", canvas.mle_model_of)
    models = named.values()
    steps = [model.mle.steps for model in models]
    if not any(steps):
        raise BetahatError("There are no iterations to draw. Pass a fit that has coefficients.")
    ax, entries = canvas.panel(ax), list[tuple[Any, str]]()
    for name, own, stroke in zip(named, steps, canvas.strokes(len(steps)), strict=True):
        # Below this, a difference of losses is only rounding.
        left = np.maximum([step.decrement / 2 for step in own], 1e-30)
        shape = canvas.marker(len(entries)) if len(own) <= 40 else ""
        entries.append((ax.plot(left, marker=shape, markersize=4, **stroke)[0], name))
    ax.set_yscale("log")
    if max(map(len, steps)) > 100:  # which would squeeze Newton's few against the axis
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=0)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(entries) > 1:
        canvas.legend(ax, entries)
    note = "Half the decrement in the fit's history."
    if any("theta" in model.statistics() for model in models):
        note += " It rises when θ is updated."
    is_scaled = any(model.dispersion != 1 for model in models)
    left_to_do = "Half the deviance still to shed" if is_scaled else "Log likelihood still to gain"
    return canvas.finish(ax, "Convergence", "Iteration", left_to_do, note)


def _places(ax: Axes, values: Sequence[Any]) -> Floats:
    """Lay values along x: numbers by size, on a log axis if they span much, and others in turn."""
    if not all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        canvas.name_ticks(ax.xaxis, [str(value) for value in values])
        ax.set_xlim(-0.5, len(values) - 0.5)
        return np.arange(len(values), dtype=np.float64)
    places = np.array(values, np.float64)
    sizes = places[places != 0]
    if len(sizes) and places.min() >= 0 and sizes.max() >= 25 * sizes.min():
        zero = places[places == 0]  # such as no penalty, which is set a step before the least
        if len(zero):
            ax.set_xscale("symlog", linthresh=sizes.min(), linscale=0.5)
        else:
            ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
        ticks = np.geomspace(sizes.min(), sizes.max(), 8)
        nearest = np.union1d(zero, sizes[np.abs(np.log(sizes / ticks[:, None])).argmin(axis=1)])
        ax.set_xticks(nearest, [f"{tick:,.10g}" for tick in nearest])
    elif (places == np.rint(places)).all():
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return places


def _draw_errors(ax: Axes, result: Curve) -> tuple[Floats, list[tuple[Any, str]]]:
    places = _places(ax, result.values)
    order = np.argsort(places)
    xs, training, held_out, error = (
        np.where(np.isfinite(values), values, np.nan)[order]
        for values in (places, result.training, result.held_out, result.std_error)
    )
    ax.fill_between(xs, held_out - error, held_out + error, color=canvas.BLUE, alpha=0.2, lw=0)
    (out,) = ax.plot(xs, held_out, "o-", color=canvas.BLUE, markersize=4)
    (within,) = ax.plot(xs, training, "^--", color=canvas.ORANGE, markersize=4)
    return places, [(out, "Out-of-fold rows, ± 1 SE"), (within, "Training rows")]
