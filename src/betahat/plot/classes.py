"""Where the classes lie: along each predictor, and on Fisher's discriminants."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, DataError, warn
from betahat.base.keywords import as_list, checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Rows, Unseen, prepare
from betahat.plot import canvas
from betahat.plot.by_class import class_shares, classes_of, draw_points, histograms
from betahat.plot.predictors import (
    Predictor,
    find_predictor,
    predictors_of,
)
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.plot.truth import HasDiscriminants
from betahat.results.fit import Classifier
from betahat.results.model import ClassModel

MOST_PANELS = 12
_MOST_LEVELS = 7  # in a stacked bar; the rest are joined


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
        design, classes = rows.design, classes_of(rows)
        chosen = known = predictors_of(design)
        if columns is not None:
            names = as_list(columns, "columns", canvas.MOST_DRAWN)
            chosen = [find_predictor(known, name, "columns") for name in names]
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
            _draw_shares(ax, tables[each], list(map(each.written, levels[each])))
        else:
            _draw_boxes(ax, sample, each, len(classes))
        canvas.name_rows(ax, classes)
        x, note = ("Share of the class", "") if each.discrete else (each.name, sample.note)
        figure = canvas.finish(ax, each.name, x, design.response.expr.text, note)
    return figure


@checks_keywords
def projection(
    fit: Classifier, data: object, *, unseen: Unseen = "error", ax: Axes | None = None
) -> Figure:
    """Draw an `lda` fit's rows on the first two discriminants, or as histograms on the only one."""
    model = fit._model if isinstance(fit, Classifier) else None
    if not (isinstance(model, ClassModel) and isinstance(model, HasDiscriminants)):
        raise canvas.refusal(fit, "projection", "a fit from lda")
    model.require_discriminants()
    places = partial(model.project, n_discriminants=2)

    with rows_of(model, data, unseen) as rows:
        sample = take_sample(rows, places)
        known = sample.values[0][np.isfinite(sample.values[0])]
        if not len(known):
            raise DataError("No row can be projected: each breaks a dependency among the columns.")
        edges = np.histogram_bin_edges(known, int(np.clip(len(known) ** 0.5, 10, 50)))
        counts = histograms(rows, places, edges) if len(model.shares) == 1 else None
    ax = canvas.panel(ax)
    names = [f"LD{k + 1} ({share:.1%} of the separation)" for k, share in enumerate(model.shares)]
    if counts is None:
        entries, note = draw_points(ax, sample, model.classes), sample.note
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


def _by_class(rows: Rows, predictor: Predictor, levels: Sequence[Label]) -> Floats:
    return class_shares(rows, len(levels), lambda block: predictor.codes(block.batch, levels))


def _draw_shares(ax: Axes, shares: Floats, names: list[str]) -> None:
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
    present, boxes, outliers = np.unique(codes), [], []
    for code in present.tolist():
        own = values[codes == code]
        low, middle, high = sample.quantiles(values, [0.25, 0.5, 0.75], codes == code)
        near = np.abs(own - (low + high) / 2) <= 2 * (high - low)  # Tukey's fences
        boxes.append((own[near].min(), low, middle, high, own[near].max()))
        outliers.append(np.unique(own[~near]))
    # Each part is drawn for all classes at once, since every artist is slow to lay out.
    least, low, middle, high, most = np.array(boxes).T
    palette = to_rgba_array(canvas.palette(n_classes))
    ax.hlines(present, least, most, color=palette[present], linewidth=1)
    ax.barh(present, high - low, 0.55, low, color=palette[present], alpha=0.55)
    ax.vlines(middle, present - 0.275, present + 0.275, color="black", linewidth=1.5)
    far = present.repeat(list(map(len, outliers)))
    ax.scatter(np.concatenate(outliers), far, color=palette[far], s=9, alpha=0.5, linewidths=0)
    ax.use_sticky_edges = False
    predictor.mark(ax.xaxis)
