"""Classes in the plane of two predictors: the rows, and where classifiers divide them."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, DataError, require_flag
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label
from betahat.design import Block, Encoding, Rows, Unseen
from betahat.design.subsets import without_random
from betahat.plot import canvas
from betahat.plot.classes import (
    BAYES_LINE,
    NormalClasses,
    classes_of,
    draw_points,
    true_probabilities,
    with_truth,
)
from betahat.plot.predictors import (
    Predictor,
    find_predictor,
    held_note,
    predictors_of,
    synthetic_rows,
    typical_values,
)
from betahat.plot.responses import (
    against_predictors,
    chosen_predictors,
    response_axis,
    rows_of_formula,
)
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.fit import Classifier, Fit, class_model_of, model_of
from betahat.results.linear_model import has_coefficients
from betahat.results.model import ClassModel

_SIZE = (6.0, 5.0)
_MESH = 280
_MOST_OUTLINED = 20
_MOST_MESH_VALUES = 4_000_000
_RADIUS = np.sqrt(-2 * np.log(0.05))  # holds 95% of a standard normal pair


class _Plane(NamedTuple):
    """Two predictors, and rows to draw on them."""

    across: Predictor
    up: Predictor
    classes: Sequence[Label]
    sample: Sample

    def finish(self, ax: Axes, title: str, *notes: str) -> Figure:
        self.across.mark(ax.xaxis)
        self.up.mark(ax.yaxis)
        return canvas.finish(ax, title, self.across.name, self.up.name, *notes, self.sample.note)


class _Mesh(NamedTuple):
    """A classifier's predictions over a plane."""

    xs: Floats
    ys: Floats
    block: Block
    decided: Floats  # class codes, shaped like `xs`
    leads: Floats  # by class: positive where it is predicted
    note: str


@checks_keywords
def scatter(
    formula: str | Simulation,
    data: object = None,
    x: str | None = None,
    y: str | None = None,
    *,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Draw the rows of a formula, with no fit.

    A numeric response is drawn against each predictor, in a panel for each. Classes are drawn in
    the plane of two numeric predictors. `distributions` says which numbers are taken as classes.

    Parameters
    ----------
    formula : str or Simulation
        Such as ``"mpg ~ weight"`` or ``"default ~ balance + income"``. A simulation brings its own
        rows.
    data : frame, dict, path or source
        Rows with their responses.
    x, y : str, optional
        For classes, by default the first two numeric predictors. For a numeric response, `x` picks
        one panel, and `y` gives the plane of two predictors, coloured by the response.
    ax : matplotlib.axes.Axes or list of them, optional
        One for each panel; by default a new figure.
    """
    if isinstance(formula, Simulation):
        data = formula.data if data is None else data
        formula = formula.formula
    canvas.require(formula, str, "scatter", "a formula or a simulation")
    with rows_of_formula(formula, with_truth(data, None)[0], in_plane=True) as rows:
        name = rows.design.response.expr.text
        if not rows.design.n_classes:
            if y in (None, name):
                return against_predictors(
                    rows, chosen_predictors(predictors_of(rows.design), x, "x"), ax
                )
            return _coloured_by_response(rows, x, y, ax)
        plane = _plane(rows, x, y)
    ax = canvas.panel(ax, _SIZE)
    canvas.legend(ax, draw_points(ax, plane.sample, plane.classes), name)
    return plane.finish(ax, f"Classes of {name}")


def _coloured_by_response(rows: Rows, x: str | None, y: str | None, given: object) -> Figure:
    across, up = _axes(rows.design, x, y)
    sample = take_sample(rows, lambda b: [across.numbers(b.batch), up.numbers(b.batch), b.y])
    ax, response = canvas.panel(given, _SIZE), response_axis(rows)
    (xs, ys, shades), style = sample.values, canvas.dots(len(sample.block))
    style["alpha"] = 0.9
    key = ax.figure.colorbar(ax.scatter(xs, ys, c=shades, **style), ax=ax)
    key.set_label(canvas.text(response.name, 48), **canvas.PLAIN)
    response.mark(key.ax.yaxis)
    title = f"{response.name} by {across.name} and {up.name}"
    return _Plane(across, up, (), sample).finish(ax, title)


@checks_keywords
def regions(
    fit: Classifier,
    data: object,
    x: str | None = None,
    y: str | None = None,
    *,
    bayes: BayesClassifier | Simulation | None = None,
    ellipses: bool = False,
    unseen: Unseen = None,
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
    ellipses : bool
        For `lda`, `qda` and `naive_bayes`, outline 95% of each class's fitted normal distribution.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    model = class_model_of(fit, "plot.regions")
    require_flag("ellipses", ellipses)
    data, truth = with_truth(data, bayes)
    with rows_of(model, data, unseen) as rows:
        plane = _plane(rows, x, y)
    mesh, outlines = _mesh(model, plane), _ellipses(fit, plane) if ellipses else []
    probabilities = true_probabilities(truth, mesh.block) if truth else None

    ax, colours = canvas.panel(ax, _SIZE), canvas.palette(len(plane.classes))
    shade: dict[str, Any] = {"vmin": -0.5, "vmax": len(colours) - 0.5, "alpha": 0.17}
    shade["extent"] = mesh.xs.min(), mesh.xs.max(), mesh.ys.min(), mesh.ys.max()
    ax.imshow(mesh.decided, ListedColormap(colours), origin="lower", aspect="auto", **shade)
    _outline(ax, mesh, mesh.leads, color=canvas.GREY, linestyle="-", linewidth=0.8)
    entries = draw_points(ax, plane.sample, plane.classes) + _draw_bayes(ax, mesh, probabilities)
    for outline, colour in zip(outlines, colours, strict=False):
        ax.plot(*outline, color=colour, linewidth=2, zorder=4)
    ax.axis(shade["extent"])
    canvas.legend(ax, entries, model.design.response.expr.text, beside=ellipses)
    cut = "" if model.threshold is None else f"Threshold {model.threshold:.4g}."
    held = "Ellipses hold 95% of each fitted class." if ellipses else ""
    return plane.finish(ax, f"Classes predicted by {model.name}", cut, held, mesh.note)


@checks_keywords
def boundaries(
    fits: Mapping[str, Classifier] | Sequence[Classifier],
    data: object,
    x: str | None = None,
    y: str | None = None,
    *,
    bayes: BayesClassifier | Simulation | None = None,
    unseen: Unseen = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw several classifiers' boundaries in one plane, over the data.

    Parameters
    ----------
    fits : list or dict of Classifier
        A dict names them.
    data, bayes, unseen, ax
        As in `regions`.
    x, y : str, optional
        By default, the first two numeric predictors of the first fit.
    """
    models = canvas.named_models(fits, "boundaries", class_model_of)
    data, truth = with_truth(data, bayes)
    planes, meshes = [], {}
    for name, model in models.items():
        with rows_of(model, data, unseen) as rows:
            planes.append(plane := _plane(rows, x, y))
        x, y, meshes[name] = plane.across.name, plane.up.name, _mesh(model, plane)
    if len({tuple(plane.classes) for plane in planes}) > 1:
        raise BetahatError("These fits predict different classes. Draw each with plot.regions.")
    plane, (first, *_) = planes[0], meshes.values()
    probabilities = true_probabilities(truth, first.block) if truth else None

    ax = canvas.panel(ax, (_SIZE[0] + 1.4, _SIZE[1]))
    entries = draw_points(ax, plane.sample, plane.classes)
    # Colours that follow the classes' own, and dashes that are not the Bayes boundary's.
    colours = canvas.palette(len(plane.classes) + len(meshes))[len(plane.classes) :]
    for (name, mesh), colour, dashes in zip(meshes.items(), colours, cycle(("-", ":", "-."))):
        style: dict[str, Any] = {"color": colour, "linestyle": dashes, "linewidth": 2}
        _outline(ax, mesh, mesh.leads, **style)
        entries.append((Line2D([], [], **style), name))
    canvas.legend(ax, entries + _draw_bayes(ax, first, probabilities), beside=True)
    notes = dict.fromkeys(mesh.note for mesh in meshes.values())
    return plane.finish(ax, "Decision boundaries", *notes)


def _plane(rows: Rows, x: str | None, y: str | None) -> _Plane:
    across, up = _axes(without_random(rows.design), x, y)
    classes = classes_of(rows)
    sample = take_sample(rows, lambda b: [across.numbers(b.batch), up.numbers(b.batch)])
    return _Plane(across, up, classes, sample)


def _axes(design: Encoding, x: str | None, y: str | None) -> tuple[Predictor, Predictor]:
    numeric = [each for each in predictors_of(design) if not each.discrete]
    if len(numeric) < 2 or (x is not None and x == y):
        raise BetahatError(
            "This plot needs two numeric predictors. For one, use plot.fitted or plot.densities."
        )
    spare = (each for each in numeric if each.name not in (x, y))
    across = next(spare) if x is None else find_predictor(numeric, x, "x")
    return across, next(spare) if y is None else find_predictor(numeric, y, "y")


def _mesh(model: ClassModel, plane: _Plane) -> _Mesh:
    model.design.require_no_effects("A decision boundary")
    across, up, classes, sample = plane
    typical = " Random effects are at zero." * model.has("random")
    model = model.population if has_coefficients(model) else model
    design, held = model.design, typical_values(model, sample)
    side = int(np.clip((_MOST_MESH_VALUES / max(len(classes), design.width)) ** 0.5, 30, _MESH))
    xs, ys = np.meshgrid(*(_span(values, side) for values in sample.values))
    try:
        block = synthetic_rows(design, sample, held, {across: xs.ravel(), up: ys.ravel()})
    except DataError:  # the margin left a transform's domain, as below zero for log
        xs, ys = np.meshgrid(*(np.linspace(v.min(), v.max(), side) for v in sample.values))
        block = synthetic_rows(design, sample, held, {across: xs.ravel(), up: ys.ravel()})
    found = model.decide(block)
    decided, probabilities = found[0], found[1:]
    if np.isnan(decided).mean() > 0.9:
        raise DataError(
            f"The fit cannot predict over {across.name!r} and {up.name!r}, as one is collinear "
            "with other terms. Drop the terms that have no estimate."
        )
    if model.threshold is not None:
        probabilities[model.event] -= 2 * model.threshold - 1
    # The sign is the model's own decision, ties included; the size makes the outline smooth.
    leads = np.abs(_leads(probabilities)) + 1e-9
    leads *= np.where(decided == np.arange(len(classes))[:, None], 1, -1)
    note = (held_note(held, [across, up]) + typical).strip()
    return _Mesh(xs, ys, block, decided.reshape(xs.shape), leads, note)


def _span(values: Floats, count: int) -> Floats:
    margin = 0.04 * (np.ptp(values) or 1.0)
    return np.linspace(values.min() - margin, values.max() + margin, count)


def _leads(probabilities: Floats) -> Floats:
    """Return by how much each class's probability passes that of its closest rival."""
    second, first = np.partition(probabilities, -2, axis=0)[-2:]
    return np.asarray(probabilities - np.where(probabilities == first, second, first))


def _outline(ax: Axes, mesh: _Mesh, leads: Floats, **style: Any) -> None:
    """Draw where each class meets those before it, so that no dashes are drawn over others."""
    winners = leads.argmax(axis=0)
    present = np.unique(winners)
    plural: dict[str, Any] = {f"{name}s": [value] for name, value in style.items()}
    for code in present[1:] if len(present) <= _MOST_OUTLINED else ():
        heights = np.where(winners > code, np.nan, leads[code]).reshape(mesh.xs.shape)
        ax.contour(mesh.xs, mesh.ys, heights, [0.0], zorder=3.5, **plural)


def _draw_bayes(ax: Axes, mesh: _Mesh, probabilities: Floats | None) -> list[tuple[Any, str]]:
    if probabilities is None:
        return []
    _outline(ax, mesh, _leads(probabilities), **BAYES_LINE)
    return [(Line2D([], [], **BAYES_LINE), "Bayes boundary")]


def _ellipses(fit: Fit, plane: _Plane) -> list[Floats]:
    """Return (2, points) around each class's fitted normal distribution."""
    model = cast("NormalClasses", model_of(fit, "plot.regions with ellipses", "normal_classes"))
    names = [plane.across.name, plane.up.name]
    if not set(names) <= set(model.terms):
        raise BetahatError(
            f"Ellipses need {names[0]!r} and {names[1]!r} as terms of their own, with no "
            "transform. Leave ellipses out, or transform the columns in the data."
        )
    means, covariances = model.normals([model.terms.index(name) for name in names])
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = _RADIUS * np.array([np.cos(angles), np.sin(angles)])
    variances, axes = np.linalg.eigh(covariances)
    roots = axes * np.sqrt(np.abs(variances))[:, None]
    return list(means[:, :, None] + roots @ circle)
