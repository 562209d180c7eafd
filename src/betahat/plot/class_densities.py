"""Each class's density along one predictor, and where one class gives way to another."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from betahat.assess.simulation.simulate import BayesClassifier, Simulation
from betahat.base.arrays import Array, Floats
from betahat.base.errors import BetahatError
from betahat.base.keywords import checks_keywords
from betahat.base.levels import label_text
from betahat.design import Design, Unseen, prepare
from betahat.plot import canvas
from betahat.plot.by_class import classes_of, histograms
from betahat.plot.predictors import Predictor, made_up, predictors_of
from betahat.plot.sampling import rows_of, take_sample
from betahat.plot.truth import BAYES_LINE, NormalClasses, true_probabilities, with_truth
from betahat.results.fit import Classifier
from betahat.results.model import ClassModel

_POINTS = 2001
_FITTED_LINE: dict[str, Any] = {"color": "black", "linewidth": 1.5}


@checks_keywords
def densities(
    fit: Classifier | str | Simulation,
    data: object = None,
    *,
    bayes: BayesClassifier | Simulation | None = None,
    unseen: Unseen = "error",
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
    unseen : {"error", "missing"}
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
        wanted = "a classifier, a formula or a simulation"
        model = canvas.require_model(fit, ClassModel, "densities", wanted)
        model.design.require_no_effects("plot.densities")
        opened = rows_of(model, data, unseen)
    with opened as rows:
        design, classes, along = rows.design, classes_of(rows), _only_predictor(rows.design)
        sample = take_sample(rows, lambda block: [along.numbers(block.batch)])
        values = sample.values[0]
        edges = np.histogram_bin_edges(values, int(np.clip(len(values) ** 0.5, 10, 50)))
        shares = histograms(rows, lambda block: along.numbers(block.batch)[None], edges)
    grid = np.linspace(values.min(), values.max(), _POINTS)
    block = made_up(design, sample, {along: 0.0}, {along: grid})
    priors = np.array(design.class_totals) / sum(design.class_totals)
    curves: list[tuple[Floats, str]] = []
    cuts: list[tuple[Floats, dict[str, Any], str]] = []
    if model:
        cuts.append(
            (_changes(grid, model.decide(block)[0]), _FITTED_LINE, f"{model.name} boundary")
        )
    if isinstance(model, NormalClasses):
        priors = model.priors
        if model.terms == [along.name]:
            means, variances = model.normals([0])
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


def _only_predictor(design: Design) -> Predictor:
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
