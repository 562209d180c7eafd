"""What a fit predicts along one predictor, over the data."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, listing
from betahat.base.keywords import checks_keywords
from betahat.design import Unseen
from betahat.plot import binned, canvas, overlays
from betahat.plot.fitted_curves import Picture, picture_of
from betahat.plot.lines import Curve, draw_curves, lay_out
from betahat.plot.sampling import Sample
from betahat.results.back_transform import Scale
from betahat.results.fit import Fit, model_of
from betahat.results.model import Model, has_classes
from betahat.sources import as_source


@checks_keywords
def fitted(
    fit: Fit | Sequence[Fit] | Mapping[str, Fit],
    data: object,
    x: str | None = None,
    *,
    by: str | Literal[False] | None = None,
    level: float = 0.95,
    scale: Scale = "response",
    unseen: Unseen = None,
    ax: Axes | None = None,
) -> Figure:
    """Draw the fitted line or probability curve along one predictor, over the data.

    Other predictors are held at their median or commonest level; or, if some are collinear, at the
    nearest real row. Fixed effects are held at their median, and the points are adjusted to it.
    Random effects are at zero.
    Fits with standard errors get a confidence band, made on the link's scale,
    and unweighted `ols` a prediction band too. With more than two classes there is a curve for
    each. Under a log link with an offset, the points are scaled to the curve's exposure.
    Rare events and rates that would flatten the curve are drawn as means of bins of rows.

    Parameters
    ----------
    fit : Fit, or a list or dict of them
        Any fitted model. Several, of one response, get a colour each and no prediction bands. A
        dict names them in the legend. Drawing again on the same `ax` also adds a fit.
    data : frame, dict, path or source
        Rows with their responses.
    x : str, optional
        A column that the model predicts from; by default the first numeric one.
    by : str or False, optional
        Another, which gets a curve for each level, or for a number's 10th, 50th and 90th
        percentiles. By default, the first factor with up to six levels. Levels that `lump` pooled
        count as one.
    level : float
        Of the bands.
    scale : {"response", "original"}
        After a fit to log(y) and the like, "original" undoes the transform of all that is drawn,
        so the curve is of the median of y.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance + student", "example:default")
    >>> bh.plot.fitted(fit, "example:default").axes[0].get_xlabel()
    'balance'
    """
    pictures: list[Picture] = []
    models, source = canvas.named_models(fit, "fitted", model_of), as_source(data)
    for model in models.values():
        pictures.append(picture_of(model, source, x, by, level, scale, unseen, len(models) == 1))
        x = pictures[0].along.name
    if len(responses := dict.fromkeys(each.response for each in pictures)) > 1:
        raise BetahatError(
            f"These fits predict {listing(responses)}, which cannot share an axis. Draw them "
            'apart, or pass scale="original" if they are transforms of one column.'
        )
    if len({model.positive for model in models.values() if has_classes(model)}) > 1:
        raise BetahatError("These fits model different classes. Fit them with the same positive=.")
    if len({each.levels for each in pictures}) > 1:
        raise BetahatError(f"These fits do not have the same levels of {x!r}. Draw them apart.")
    ax = canvas.panel(ax, canvas.columns_size(len(pictures[0].levels)))
    for name, picture in zip(models, pictures, strict=True):
        _draw(ax, picture, name if isinstance(fit, Mapping) else "")
    title = overlays.title(ax) or f"Fits of {pictures[0].response}"
    return canvas.finish(ax, title, *overlays.labels(ax), *overlays.notes(ax))


def _draw(ax: Axes, picture: Picture, name: str) -> None:
    """Add one fit's rows and curves to the axes."""
    model, along, grid, curves = picture.model, picture.along, picture.grid, picture.curves
    (xs, shifts), ys = lay_out(ax, along, picture.levels, picture.xs, len(curves)), picture.ys
    if picture.bins:
        ys = binned.draw_bins(ax, picture.bins, grid, [curve.values for curve in curves], shifts)
    else:
        _draw_rows(ax, model, picture.sample, xs, ys, picture.owners, shifts)
    if picture.bins or (model.has("mle") and not has_classes(model)):
        curves = _clip_bands(ax, curves, ys)
    entries = draw_curves(ax, grid, curves, shifts if along.discrete else None)
    layer = overlays.Layer.of(model, name, picture.notes, (along.name, picture.outcome))
    overlays.add(ax, layer, entries, picture.heading, beside=along.discrete)


def _clip_bands(ax: Axes, curves: Sequence[Curve], ys: Floats) -> list[Curve]:
    """Cut off bands that a link takes so far, even to infinity, that all else would look flat."""
    values = np.concatenate([ys, *(curve.values for curve in curves)])
    low, high = (end(values[np.isfinite(values)]) for end in (np.min, np.max))
    top = high + ((high - low) or abs(high))
    if not any((band[1] > top).any() for curve in curves for band in curve.bands):
        return list(curves)
    ax.set_ylim(min(low, 0.0) - 0.03 * (top - low), top)
    return [curve._replace(bands=[np.minimum(x, top) for x in curve.bands]) for curve in curves]


def _draw_rows(
    ax: Axes,
    model: Model,
    sample: Sample,
    xs: Floats,
    ys: Floats,
    owners: Ints | None,
    shifts: Floats,
) -> None:
    """Draw the data: points, or for classes ticks outside the range of probabilities."""
    block, style = sample.block, canvas.dots(len(xs))
    colours: Any = canvas.GREY
    if owners is not None:
        palette = [stroke["color"] for stroke in overlays.next_strokes(ax, len(shifts))]
        colours, xs = np.array(palette)[owners], xs + shifts[owners]
    if not has_classes(model) or block.trials is not None:
        _scatter_once(ax, xs, ys, c=colours, **style | {"alpha": style["alpha"] * 0.5})
        return
    # Each group has its own strip of ticks, so that none hides another.
    strip = 0.0 if owners is None else owners / len(shifts) * 0.04 * min(len(shifts), 4)
    above = (block.y == model.event) & (len(model.classes) == 2)
    ys = np.where(above, 1.04 + strip, -0.04 - strip)
    _scatter_once(ax, xs, ys, c=colours, marker="|", s=26, linewidths=0.7, alpha=style["alpha"])
    ax.set_yticks(np.linspace(0, 1, 6))


def _scatter_once(ax: Axes, xs: Floats, ys: Floats, **style: Any) -> None:
    """Draw points, unless an earlier fit drew the same ones, which they would darken."""
    points = np.column_stack([xs, ys])
    if not any(np.array_equal(drawn.get_offsets(), points) for drawn in ax.collections):
        ax.scatter(xs, ys, **style)
