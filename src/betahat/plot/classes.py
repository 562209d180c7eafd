"""Where the classes lie: along each predictor, in a plane, and on Fisher's discriminants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from betahat.arrays import Floats, Ints
from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.design import Block, Rows, Unseen, prepare
from betahat.errors import BetahatError, DataError, warn
from betahat.keywords import checks_keywords
from betahat.levels import Label, label_text
from betahat.models.fit import Classifier, model_of
from betahat.models.model import ClassModel
from betahat.plot import canvas
from betahat.plot.predictors import (
    Predictor,
    find_predictor,
    held_note,
    made_up,
    predictors_of,
    typical_values,
)
from betahat.plot.sampling import Sample, rows_of, take_sample

MOST_PANELS = 12
_MOST_LEVELS = 7  # in a stacked bar; the rest are joined
_MESH = 280
_MOST_OUTLINED = 20
_MOST_MESH_VALUES = 4_000_000


@checks_keywords
def distributions(
    fit: Classifier | str,
    data: object,
    columns: str | Sequence[str] | None = None,
    *,
    unseen: Unseen = "error",
    axes: object = None,
) -> Figure:
    """Draw each predictor's distribution in each class: boxes for numbers, shares for factors.

    Parameters
    ----------
    fit : Classifier or str
        A classifier, or just a formula.
    data : frame, dict, path or source
        Rows with their classes.
    columns : str or list of str, optional
        The predictors to draw; by default the first 12.
    unseen : {"error", "missing"}
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    axes : list of matplotlib.axes.Axes, optional
        One for each predictor; by default a new figure.
    """
    if isinstance(fit, str):
        opened = prepare(fit, data, response="classes")
    else:
        model = canvas.require_model(fit, ClassModel, "distributions", "a classifier or a formula")
        opened = rows_of(model, data, unseen)
    with opened as rows:
        design, classes = rows.design, _classes(rows)
        chosen = known = predictors_of(design)
        if columns is not None:
            chosen = [find_predictor(known, name, "columns") for name in np.ravel(columns).tolist()]
        elif len(known) > MOST_PANELS:
            warn(f"Drew {MOST_PANELS} of {len(known):,} predictors. Name others with columns=.")
            chosen = known[:MOST_PANELS]
        if not chosen:
            raise BetahatError("There is no predictor to draw. Add a term, or name a column.")
        numeric = [each for each in chosen if not each.discrete]
        sample = take_sample(rows, lambda block: [each.numbers(block.batch) for each in numeric])
        levels = {each: each.levels(rows) for each in chosen if each.discrete}
        tables = {each: _by_class(rows, each, own) for each, own in levels.items()}
    height = min(2.2 + 0.2 * len(classes), 7)
    for each, ax in zip(chosen, canvas.panels(axes, len(chosen), (4.4, height), 3), strict=True):
        if each.discrete:
            _draw_shares(ax, tables[each], levels[each])
        else:
            _draw_boxes(ax, sample, each, len(classes))
        canvas.name_rows(ax, classes)
        x, note = ("Share of the class", "") if each.discrete else (each.name, sample.note)
        figure = canvas.finish(ax, each.name, x, design.response.expr.text, note)
    return figure


@checks_keywords
def regions(
    fit: Classifier,
    data: object,
    x: str | None = None,
    y: str | None = None,
    *,
    bayes: BayesClassifier | Simulation | None = None,
    unseen: Unseen = "error",
    ax: Axes | None = None,
) -> Figure:
    """Shade the plane of two numeric predictors by the class that is predicted, under the data.

    Parameters
    ----------
    fit : Classifier
        Any classifier. Its threshold is used, and other predictors are held at typical values.
    data : frame, dict, path, source or Simulation
        Rows with their classes. A simulation brings its own Bayes boundary.
    x, y : str, optional
        By default, the first two numeric predictors.
    bayes : BayesClassifier or Simulation, optional
        The truth, whose boundary is drawn dashed.
    unseen : {"error", "missing"}
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = canvas.require_model(fit, ClassModel, "regions", "a classifier")
    if isinstance(data, Simulation):
        bayes = bayes or data
        data = data.data
    across, up = _plane(model, x, y)
    with rows_of(model, data, unseen) as rows:
        classes = _classes(rows)
        sample = take_sample(rows, lambda b: [across.numbers(b.batch), up.numbers(b.batch)])
    side = int(
        np.clip((_MOST_MESH_VALUES / max(len(classes), model.design.width)) ** 0.5, 30, _MESH)
    )
    xs, ys = np.meshgrid(*(_span(values, side) for values in sample.values))
    held, varied = typical_values(model, sample), {across: xs.ravel(), up: ys.ravel()}
    try:
        mesh = made_up(model.design, sample, held, varied)
    except DataError:  # the margin left a transform's domain, as below zero for log
        xs, ys = np.meshgrid(*(np.linspace(v.min(), v.max(), side) for v in sample.values))
        mesh = made_up(model.design, sample, held, {across: xs.ravel(), up: ys.ravel()})
    decided = model.decide(mesh)[0].reshape(xs.shape)
    if np.isnan(decided).mean() > 0.9:
        raise DataError(
            f"The fit cannot predict over {across.name!r} and {up.name!r}, as one is collinear "
            "with other terms. Drop the terms that have no estimate."
        )
    truth = None if bayes is None else _true_chances(bayes, mesh)

    ax = canvas.panel(ax, (6.0, 5.0))
    colours = ListedColormap(canvas.palette(len(classes)))
    shade: dict[str, Any] = {"vmin": -0.5, "vmax": len(classes) - 0.5, "alpha": 0.17}
    extent = xs.min(), xs.max(), ys.min(), ys.max()
    ax.imshow(decided, colours, origin="lower", extent=extent, aspect="auto", **shade)
    present = np.unique(decided[np.isfinite(decided)])
    for code in present[1:] if len(present) <= _MOST_OUTLINED else ():
        _contour(ax, xs, ys, (decided == code) - 0.5, colors=canvas.GREY, linewidths=0.8)
    entries = _draw_points(ax, sample, classes)
    if truth is not None:
        for code in range(len(truth) - 1):
            lead = truth[code] - np.delete(truth, code, axis=0).max(axis=0)
            _contour(ax, xs, ys, lead.reshape(xs.shape), colors="black", linestyles="--")
        entries.append((Line2D([], [], color="black", linestyle="--"), "Bayes boundary"))
    across.mark(ax.xaxis)
    up.mark(ax.yaxis)
    canvas.legend(ax, entries, model.design.response.expr.text)
    cut = "" if model.threshold is None else f"Threshold {model.threshold:.4g}."
    notes = cut, held_note(held, [across, up]), sample.note
    return canvas.finish(ax, f"Classes predicted by {model.name}", across.name, up.name, *notes)


@checks_keywords
def projection(
    fit: Classifier, data: object, *, unseen: Unseen = "error", ax: Axes | None = None
) -> Figure:
    """Draw an `lda` fit's rows on the first two discriminants, or as histograms on the only one."""
    if not hasattr(fit, "project"):
        raise canvas.refusal(fit, "projection", "a fit from lda")
    model: Any = model_of(fit, "plot.projection")
    if not len(model.shares):
        raise DataError("The class means coincide, so there is no discriminant. Add terms.")

    def places(block: Block) -> Floats:
        return np.asarray(model.determined(block, block.dot(model.projections[:2])))

    with rows_of(model, data, unseen) as rows:
        sample = take_sample(rows, places)
        known = sample.values[0][np.isfinite(sample.values[0])]
        if not len(known):
            raise DataError("No row can be projected: each breaks a dependency among the columns.")
        edges = np.histogram_bin_edges(known, int(np.clip(len(known) ** 0.5, 10, 50)))
        counts = _histograms(rows, places, edges) if len(model.shares) == 1 else None
    ax = canvas.panel(ax)
    names = [f"LD{k + 1} ({share:.1%} of the separation)" for k, share in enumerate(model.shares)]
    if counts is None:
        entries, note = _draw_points(ax, sample, model.classes), sample.note
        ax.scatter(
            model.centroids[:, 0], model.centroids[:, 1], marker="+", color="black", s=90, zorder=4
        )
        note = f"Crosses are the class means. {note}"
    else:
        entries, note, names = [], "", ["LD1", "Share of the class"]
        for label, own, stroke in zip(
            model.classes, counts, canvas.strokes(len(counts)), strict=True
        ):
            ax.stairs(own, edges, fill=True, color=stroke["color"], alpha=0.2)
            entries.append((ax.stairs(own, edges, linewidth=1.5, **stroke), label_text(label)))
    canvas.legend(ax, entries, model.design.response.expr.text)
    return canvas.finish(ax, "Fisher's discriminants", names[0], names[1], note)


def _classes(rows: Rows) -> Sequence[Label]:
    if not rows.design.class_totals:
        raise DataError("This plot needs one class a row, not counts of trials. Use plot.fitted.")
    return rows.design.response.levels or ()


def _plane(model: ClassModel, x: str | None, y: str | None) -> tuple[Predictor, Predictor]:
    numeric = [each for each in predictors_of(model.design) if not each.discrete]
    if len(numeric) < 2 or (x is not None and x == y):
        raise BetahatError("plot.regions needs two numeric predictors. For one, use plot.fitted.")
    spare = (each for each in numeric if each.name not in (x, y))
    across = next(spare) if x is None else find_predictor(numeric, x, "x")
    return across, next(spare) if y is None else find_predictor(numeric, y, "y")


def _span(values: Floats, count: int) -> Floats:
    margin = 0.04 * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _true_chances(bayes: object, mesh: Block) -> Floats:
    given = bayes.bayes if isinstance(bayes, Simulation) else bayes
    truth = canvas.require(given, BayesClassifier, "regions", "a simulation as bayes=")
    if not set(truth.inputs) <= set(mesh.batch.columns):
        raise BetahatError(
            "The Bayes boundary depends on columns that the model lacks. Fit them all, or pass the "
            "simulation's data alone."
        )
    return truth.predict_proba({name: mesh.batch.columns[name] for name in truth.inputs}).T


def _contour(ax: Axes, xs: Floats, ys: Floats, heights: Floats, **style: Any) -> None:
    if heights.min() < 0 < heights.max():
        ax.contour(xs, ys, heights, [0.0], **style)


def _class_shares(rows: Rows, width: int, cells: Callable[[Block], Ints]) -> Floats:
    """Return the share of each class's rows in each of `width` cells; cell -1 is left out."""
    shape = len(rows.design.class_totals), width + 1

    def count(block: Block) -> Floats:
        places = block.y * shape[1] + cells(block) + 1
        return np.bincount(places, block.counts, shape[0] * shape[1]).astype(np.float64)

    table = rows.reduce(count).reshape(shape)[:, 1:]
    totals = table.sum(axis=1, keepdims=True)
    return np.asarray(table / np.where(totals > 0, totals, 1))


def _by_class(rows: Rows, predictor: Predictor, levels: Sequence[Label]) -> Floats:
    return _class_shares(rows, len(levels), lambda block: predictor.codes(block.batch, levels))


def _histograms(rows: Rows, places: Callable[[Block], Floats], edges: Floats) -> Floats:
    def bins(block: Block) -> Ints:
        values = places(block)[0]
        return np.where(np.isnan(values), -1, np.searchsorted(edges[1:-1], values))

    return _class_shares(rows, len(edges) - 1, bins)


def _draw_shares(ax: Axes, shares: Floats, levels: Sequence[Label]) -> None:
    names = [label_text(level) for level in levels]
    if len(names) > _MOST_LEVELS:
        top = np.sort(np.argsort(-shares.sum(axis=0))[: _MOST_LEVELS - 1])
        names = [*(names[k] for k in top), f"{len(names) - len(top):,} others"]
        shares = np.column_stack([shares[:, top], np.delete(shares, top, axis=1).sum(axis=1)])
    # Colours other than the classes' own, which the neighbouring panels use.
    colours = canvas.palette(len(canvas.COLOURS) + 1 + 3 * len(names))
    colours = [colours[k] for k in np.linspace(3, len(colours) - 1, len(names)).astype(int)]
    starts = np.cumsum(shares, axis=1) - shares
    for own, start, colour in zip(shares.T, starts.T, colours, strict=True):
        ax.barh(range(len(own)), own, 0.6, start, color=colour, edgecolor="white")
    ax.set_xlim(0, 1)
    keys = [(Patch(color=colour), name) for colour, name in zip(colours, names, strict=True)]
    canvas.legend(ax, keys, beside=True)


def _draw_boxes(ax: Axes, sample: Sample, predictor: Predictor, n_classes: int) -> None:
    values, codes = predictor.numbers(sample.block.batch), sample.block.y
    colours = canvas.palette(n_classes)
    for code in np.unique(codes).tolist():
        own, colour = values[codes == code], colours[code]
        low, middle, high = sample.quantiles(values, [0.25, 0.5, 0.75], codes == code)
        near = np.abs(own - (low + high) / 2) <= 2 * (high - low)  # Tukey's fences
        ax.hlines(code, own[near].min(), own[near].max(), color=colour, linewidth=1)
        ax.barh(code, high - low, 0.55, low, color=colour, alpha=0.55)
        ax.vlines(middle, code - 0.275, code + 0.275, color="black", linewidth=1.5)
        far = np.unique(own[~near])
        ax.scatter(far, np.full(len(far), code), color=colour, s=9, alpha=0.5, linewidths=0)
    ax.use_sticky_edges = False
    predictor.mark(ax.xaxis)


def _draw_points(ax: Axes, sample: Sample, classes: Sequence[Label]) -> list[tuple[Any, str]]:
    codes, entries = sample.block.y, []
    for code, (label, colour) in enumerate(zip(classes, canvas.palette(len(classes)), strict=True)):
        own, shape = sample.values[:, codes == code], canvas.marker(code)
        # Rare classes go on top.
        above = 3 - own.shape[1] / len(codes)
        ax.scatter(*own, color=colour, marker=shape, zorder=above, **canvas.dots(len(codes)))
        entries.append((Line2D([], [], color=colour, marker=shape, ls=""), label_text(label)))
    return entries
