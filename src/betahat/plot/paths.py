"""The way that solvers take to the maximum of a likelihood."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError
from betahat.base.keywords import checks_keywords
from betahat.design import Block
from betahat.plot import canvas
from betahat.results.likelihood_model import LikelihoodModel
from betahat.results.single_equation import SingleEquationModel

_MESH = 31
_MOST_MARKED = 40


@checks_keywords
def descent(
    fits: object,
    data: object = None,
    x: str | None = None,
    y: str | None = None,
    *,
    ax: Axes | None = None,
) -> Figure:
    """Draw each iteration's values of two coefficients, for one solver or several.

    Parameters
    ----------
    fits : Fit, or a list or dict of them
        Fits by maximum likelihood, such as one `logit` for each solver. A dict names them.
    data : frame, dict, path or source, optional
        The first fit's training rows, to draw contours of its loss. Any other coefficients are
        then held at their estimates.
    x, y : str, optional
        Names from `fit.terms`; by default the last two.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    wanted = "a fit by maximum likelihood, as from logit, or a list or dict of them"
    models = canvas.named_models(fits, LikelihoodModel, "descent", wanted)
    first = next(iter(models.values()))
    spare = [term for term in first.terms if term not in (x, y)]
    if len(first.terms) < 2 or (x is not None and x == y):
        raise BetahatError("plot.descent needs two coefficients. For one, use plot.convergence.")
    y = spare.pop() if y is None else y
    names = [spare.pop() if x is None else x, y]
    paths = [_path(model, names) for model in models.values()]

    ax, entries = canvas.panel(ax, (6.0, 5.0)), list[tuple[Any, str]]()
    for name, path, stroke in zip(models, paths, canvas.strokes(len(paths)), strict=True):
        marks: dict[str, Any] = {
            "marker": canvas.marker(len(entries)),
            "markevery": slice(_MOST_MARKED),
        }
        (line,) = ax.plot(*path.T, markersize=4, **marks, **stroke)
        entries.append((line, f"{name}: {len(path) - 1:,} steps"))
    entries.append((ax.plot(*first.coef[first.find(names)], "k*", markersize=11)[0], "Estimate"))
    note = ""
    if data is not None:
        ax.margins(0.15)
        _draw_loss(ax, first, data, first.find(names))
        held = ", with the other coefficients at their estimates" if len(first.coef) > 2 else ""
        note = f"Contours of the loss{held}."
    canvas.legend(ax, entries)
    across, up = (f"Coefficient of {name}" for name in names)
    return canvas.finish(ax, "The way to the maximum likelihood", across, up, note)


def _path(model: LikelihoodModel, names: list[str]) -> Floats:
    if (path := model.path) is None:
        raise BetahatError(
            "This fit kept no coefficients by iteration, as it has fixed effects or is from an "
            "older model file. Use plot.convergence."
        )
    return path[:, model.find(names)]


def _draw_loss(ax: Axes, model: LikelihoodModel, data: object, places: Ints) -> None:
    if not isinstance(model, SingleEquationModel) or model.limit:
        raise BetahatError("Contours need one equation with finite estimates. Leave data out.")
    limits = ax.get_xlim(), ax.get_ylim()
    xs, ys = np.meshgrid(*(np.linspace(low, high, _MESH) for low, high in limits))
    points = np.tile(np.nan_to_num(model.coef), (xs.size, 1))
    points[:, places] = np.column_stack([xs.ravel(), ys.ravel()])
    points, likelihood = model.design.to_centred(points), model.likelihood

    def losses(block: Block) -> Floats:
        return np.array([likelihood.derivatives(block, at, None, False).loss for at in points])

    with model.training_rows(data) as rows:
        # The root of a bowl is a cone, whose contours are evenly spaced.
        heights = np.sqrt(np.maximum(rows.reduce(losses) - model.deviance / 2, 0.0))
    ax.contour(xs, ys, heights.reshape(xs.shape), 12, colors=canvas.GREY, linewidths=0.5, zorder=1)
