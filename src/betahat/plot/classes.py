"""Where the classes lie: along each predictor, as densities, and on Fisher's discriminants."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.base.arrays import Array, Floats, Ints
from betahat.base.errors import BetahatError, DataError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Block, Encoding, Rows, Unseen
from betahat.families.links import normal_density
from betahat.plot import canvas
from betahat.plot.predictors import Predictor, predictors_of, synthetic_rows
from betahat.plot.responses import (
    against_predictors,
    chosen_predictors,
    draw_boxes,
    rows_of_formula,
)
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.fit import Classifier, Fit, class_model_of, model_of

_MOST_LEVELS = 7  # in a stacked bar; the rest are joined
_POINTS = 2001
_FITTED_LINE: dict[str, Any] = {"color": "black", "linewidth": 1.5}
BAYES_LINE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.5}


@checks_keywords
def distributions(
    fit: Fit | str,
    data: object,
    columns: str | Sequence[str] | None = None,
    *,
    unseen: Unseen = None,
    axes: object = None,
) -> Figure:
    """Draw the response with each predictor, in a panel for each.

    For classes, a panel shows the predictor in each class: boxes for a number, and shares for a
    factor. A numeric response is drawn against the predictor: points for a number, and boxes for a
    factor.

    Parameters
    ----------
    fit : Fit or str
        A fit, or just a formula. A formula's numeric response is taken as classes only if it has
        two values, or up to ten whole ones with five rows each on average. ``C(y)`` always is.
    data : frame, dict, path or source
        Rows with their responses.
    columns : str or list of str, optional
        The predictors to draw; by default the first 12.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    axes : list of matplotlib.axes.Axes, optional
        One for each predictor; by default a new figure.
    """
    if isinstance(fit, str):
        opened = rows_of_formula(fit, data)
    else:
        opened = rows_of(model_of(fit, "plot.distributions"), data, unseen)
    with opened as rows:
        design = rows.design
        chosen = chosen_predictors(predictors_of(design), columns, "columns")
        if not (design.n_classes or design.roles.trials):
            return against_predictors(rows, chosen, axes)
        classes = classes_of(rows)
        numeric = [each for each in chosen if not each.discrete]
        sample = take_sample(rows, lambda block: [each.numbers(block.batch) for each in numeric])
        levels = {each: each.levels(rows) for each in chosen if each.discrete}
        tables = {each: _by_class(rows, each, own) for each, own in levels.items()}
    height = min(2.2 + 0.2 * len(classes), 7)
    for each, ax in zip(chosen, canvas.panels(axes, len(chosen), (4.4, height), 3), strict=True):
        if each.discrete:
            _draw_shares(ax, tables[each], list(map(each.written, levels[each])))
        else:
            values, colours = each.numbers(sample.block.batch), canvas.palette(len(classes))
            draw_boxes(ax, sample, values, sample.block.y, colours, upright=False)
            each.mark(ax.xaxis)
        canvas.name_rows(ax, classes)
        x, note = ("Share of the class", "") if each.discrete else (each.name, sample.note)
        figure = canvas.finish(ax, each.name, x, design.response.expr.text, note)
    return figure


@checks_keywords
def projection(
    fit: Classifier, data: object, *, unseen: Unseen = None, ax: Axes | None = None
) -> Figure:
    """Draw an `lda` fit's rows on the first two discriminants, or as histograms on the only one.

    Parameters
    ----------
    fit : Classifier
        From `lda`.
    data : frame, dict, path or source
        Rows with their classes.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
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
        opened = rows_of_formula(fit, data)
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
        if len(places):
            entries.append((Line2D([], [], **style), name))
    along.mark(ax.xaxis)
    canvas.legend(ax, entries, design.response.expr.text)
    kinds = {"-": "Solid curves are fitted.", "--": "Dashed curves are true."}
    notes = [kinds[dashes] for _, dashes in curves]
    notes += [f"No {name} is in this range." for places, _, name in cuts if not len(places)]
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
        return normal_density((grid - means) / std_devs) / std_devs


def classes_of(rows: Rows) -> Sequence[Label]:
    """Return the rows' classes, refusing counts of trials."""
    if rows.design.roles.trials:
        raise DataError("This plot needs one class a row, not counts of trials. Use plot.fitted.")
    if not rows.design.n_classes:
        response = rows.design.response.expr
        raise DataError(
            f"This plot needs classes, but {response.text!r} looks like a measurement. Use "
            f"plot.scatter; or, if each value is a class, write C({response.source})."
        )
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
