"""Where the classes lie: along each predictor, as densities, and on Fisher's discriminants."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, DataError, warn
from betahat.base.keywords import as_list, checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Block, Encoding, Rows, Unseen, prepare
from betahat.plot import canvas
from betahat.plot.predictors import Predictor, find_predictor, predictors_of, synthetic_rows
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.fit import Classifier, class_model_of

MOST_PANELS = 12
_MOST_LEVELS = 7  # in a stacked bar; the rest are joined
_POINTS = 2001
_FITTED_LINE: dict[str, Any] = {"color": "black", "linewidth": 1.5}
BAYES_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.5}


@checks_keywords
def distributions(
    fit: Classifier | str,
    data: object,
    columns: str | Sequence[str] | None = None,
    *,
    unseen: Unseen = None,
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
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    axes : list of matplotlib.axes.Axes, optional
        One for each predictor; by default a new figure.
    """
    if isinstance(fit, str):
        opened = prepare(fit, data, response="classes")
    else:
        model = class_model_of(fit, "plot.distributions")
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
    fit: Classifier, data: object, *, unseen: Unseen = None, ax: Axes | None = None
) -> Figure:
    """Draw an `lda` fit's rows on the first two discriminants, or as histograms on the only one."""
    model = class_model_of(fit, "plot.projection")
    model.require("plot.projection", "discriminants")
    lda = cast("HasDiscriminants", model)
    lda.require_discriminants()
    places = partial(lda.project, n_discriminants=2)

    with rows_of(model, data, unseen) as rows:
        sample = take_sample(rows, places)
        known = sample.values[0][np.isfinite(sample.values[0])]
        if not len(known):
            raise DataError("No row can be projected: each breaks a dependency among the columns.")
        edges = np.histogram_bin_edges(known, int(np.clip(len(known) ** 0.5, 10, 50)))
        counts = _histograms(rows, places, edges) if len(lda.shares) == 1 else None
    ax = canvas.panel(ax)
    names = [f"LD{k + 1} ({share:.1%} of the separation)" for k, share in enumerate(lda.shares)]
    if counts is None:
        entries, note = draw_points(ax, sample, model.classes), sample.note
        ax.scatter(
            lda.centroids[:, 0], lda.centroids[:, 1], marker="+", color="black", s=90, zorder=4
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
    return _class_shares(rows, len(levels), lambda block: predictor.codes(block.batch, levels))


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


@checks_keywords
def densities(
    fit: Classifier | str | Simulation,
    data: object = None,
    *,
    bayes: BayesClassifier | Simulation | None = None,
    unseen: Unseen = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw each class's density along the only predictor, and the boundaries between the classes.

    Histograms and curves are scaled by the classes' priors, so the highest curve is that of the
    likeliest class. A fit's boundary is solid, as are the curves of `lda`, `qda` and
    `naive_bayes`. A simulation's curves and its Bayes boundary are dashed.

    Parameters
    ----------
    fit : Classifier, str or Simulation
        A classifier with one numeric predictor; or, with no fit, a formula or a simulation.
    data : frame, dict, path, source or Simulation
        Rows with their classes. A simulation brings its own Bayes boundary.
    bayes : BayesClassifier or Simulation, optional
        The truth, for rows from elsewhere.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows of a class that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    if isinstance(fit, Simulation):
        data, bayes = fit if data is None else data, bayes or fit
        fit = fit.formula
    (data, truth), model = with_truth(data, bayes), None
    if isinstance(fit, str):
        opened = prepare(fit, data, response="classes")
    else:
        model = class_model_of(fit, "plot.densities")
        model.design.require_no_effects("plot.densities")
        opened = rows_of(model, data, unseen)
    with opened as rows:
        design, classes, along = rows.design, classes_of(rows), _only_predictor(rows.design)
        sample = take_sample(rows, lambda block: [along.numbers(block.batch)])
        values = sample.values[0]
        edges = np.histogram_bin_edges(values, int(np.clip(len(values) ** 0.5, 10, 50)))
        shares = _histograms(rows, lambda block: along.numbers(block.batch)[None], edges)
    grid = np.linspace(values.min(), values.max(), _POINTS)
    block = synthetic_rows(design, sample, {along: 0.0}, {along: grid})
    trained = (model or rows).census
    priors = np.array(trained.class_totals) / trained.nobs
    curves: list[tuple[Floats, str]] = []
    cuts: list[tuple[Floats, dict[str, Any], str]] = []
    if model:
        cuts.append(
            (_changes(grid, model.decide(block)[0]), _FITTED_LINE, f"{model.name} boundary")
        )
    if model and model.has("normal_classes"):
        normal = cast("NormalClasses", model)
        priors = normal.priors
        if model.terms == [along.name]:
            means, variances = normal.normals([0])
            curves.append((priors[:, None] * _normal(grid, means, variances[:, 0] ** 0.5), "-"))
    if truth:
        likeliest, mixture = true_probabilities(truth, block).argmax(axis=0), truth.mixture
        cuts.append((_changes(grid, likeliest), BAYES_LINE, "Bayes boundary"))
        true = mixture.weights[:, None] * _normal(grid, mixture.means, mixture.roots[:, 0])
        # A small sample may lack a class, which then has no colour.
        curves.append((true[np.isin(truth.classes, classes)], "--"))

    ax, colours, entries = canvas.panel(ax), canvas.palette(len(classes)), list[tuple[Any, str]]()
    for label, own, prior, colour in zip(classes, shares, priors, colours, strict=True):
        ax.stairs(prior * own / np.diff(edges), edges, fill=True, color=colour, alpha=0.3)
        entries.append((Patch(color=colour, alpha=0.6), label_text(label)))
    for heights, dashes in curves:
        for own, colour in zip(heights, colours, strict=False):
            ax.plot(grid, own, dashes, color=colour, linewidth=2)
    for places, style, name in cuts:
        for place in places:
            ax.axvline(place, **style)
        entries.append((Line2D([], [], **style), name))
    along.mark(ax.xaxis)
    canvas.legend(ax, entries, design.response.expr.text)
    kinds = {"-": "Solid curves are fitted.", "--": "Dashed curves are true."}
    notes = (kinds[dashes] for _, dashes in curves)
    return canvas.finish(ax, "Class densities", along.name, "Density × prior", *notes)


def _only_predictor(design: Encoding) -> Predictor:
    known = predictors_of(design)
    if len(known) != 1 or known[0].discrete:
        raise BetahatError(
            "plot.densities needs exactly one predictor, a numeric one. For others, use "
            "plot.regions or plot.distributions."
        )
    return known[0]


def _changes(grid: Floats, codes: Array) -> Floats:
    """Return where the predicted class changes."""
    return np.asarray(((grid[1:] + grid[:-1]) / 2)[np.abs(np.diff(codes)) > 0])


def _normal(grid: Floats, means: Floats, std_devs: Floats) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant column has no density
        heights = np.exp(-0.5 * ((grid - means) / std_devs) ** 2) / std_devs
    return np.asarray(heights / np.sqrt(2 * np.pi))


def classes_of(rows: Rows) -> Sequence[Label]:
    """Return the rows' classes, refusing counts of trials."""
    if not rows.design.n_classes:
        raise DataError("This plot needs one class a row, not counts of trials. Use plot.fitted.")
    return rows.design.response.levels or ()


def _class_shares(rows: Rows, width: int, cells: Callable[[Block], Ints]) -> Floats:
    """Return the share of each class's rows in each of `width` cells; cell -1 is left out."""
    shape = rows.design.n_classes, width + 1

    def count(block: Block) -> Floats:
        places = block.y * shape[1] + cells(block) + 1
        return np.bincount(places, block.counts, shape[0] * shape[1]).astype(np.float64)

    table = rows.reduce(count).reshape(shape)[:, 1:]
    totals = table.sum(axis=1, keepdims=True)
    return np.asarray(table / np.where(totals > 0, totals, 1))


def _histograms(rows: Rows, places: Callable[[Block], Floats], edges: Floats) -> Floats:
    """Return the share of each class's rows between each pair of edges."""

    def bins(block: Block) -> Ints:
        values = places(block)[0]
        return np.where(np.isnan(values), -1, np.searchsorted(edges[1:-1], values))

    return _class_shares(rows, len(edges) - 1, bins)


def draw_points(ax: Axes, sample: Sample, classes: Sequence[Label]) -> list[tuple[Any, str]]:
    """Scatter a sample's two measures by class, and return the entries of a legend."""
    codes, entries = sample.block.y, []
    for code, (label, colour) in enumerate(zip(classes, canvas.palette(len(classes)), strict=True)):
        own, shape = sample.values[:, codes == code], canvas.marker(code)
        # Rare classes go on top.
        above = 3 - own.shape[1] / len(codes)
        ax.scatter(*own, color=colour, marker=shape, zorder=above, **canvas.dots(own.shape[1]))
        entries.append((Line2D([], [], color=colour, marker=shape, ls=""), label_text(label)))
    return entries


class NormalClasses(Protocol):
    """A model that takes each class to be normal."""

    priors: Floats
    terms: list[str]

    def normals(self, places: Sequence[int]) -> tuple[Floats, Floats]:
        """Return each class's means and covariance for some of `terms`."""


class HasDiscriminants(Protocol):
    """A model with Fisher's discriminants."""

    shares: Floats
    centroids: Floats

    def project(self, block: Block, n_discriminants: int | None = None) -> Floats:
        """Return (discriminants, rows): each row's place on the first few, by default all."""

    def require_discriminants(self) -> None:
        """Refuse a fit whose classes all have the same means."""


def with_truth(data: object, bayes: object) -> tuple[object, BayesClassifier | None]:
    """Return the rows and any Bayes classifier. A simulation brings both."""
    if isinstance(data, Simulation):
        data, bayes = data.data, data if bayes is None else bayes
    truth = bayes.bayes if isinstance(bayes, Simulation) else bayes
    if truth is not None and not isinstance(truth, BayesClassifier):
        raise BetahatError(f"A plot needs a simulation as bayes=, not a {type(bayes).__name__}.")
    return data, truth


def true_probabilities(truth: BayesClassifier, block: Block) -> Floats:
    """Return the true probabilities of synthetic rows, as (classes, rows)."""
    if not set(truth.inputs) <= set(block.batch.columns):
        raise BetahatError(
            "The Bayes boundary depends on columns that the model lacks. Fit them all, or pass the "
            "simulation's data alone."
        )
    return truth.predict_proba({name: block.batch.columns[name] for name in truth.inputs}).T
