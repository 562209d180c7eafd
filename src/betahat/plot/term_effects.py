"""What each predictor's terms add to the linear predictor, with partial residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import counted, require_share
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Block, Encoding, Rows, Unseen
from betahat.design.block import times
from betahat.families.links import IDENTITY
from betahat.families.loss import SeparatingDirection
from betahat.inference.term_groups import inputs_of
from betahat.plot import canvas, overlays
from betahat.plot.estimates import MOST_POINTS, remark
from betahat.plot.lines import Curve, draw_curves, lay_out
from betahat.plot.outcomes import baseline, has_cutpoints
from betahat.plot.predictors import (
    Predictor,
    grid_along,
    held_note,
    predictors_of,
    synthetic_rows,
    typical_values,
)
from betahat.plot.responses import chosen_predictors
from betahat.plot.sampling import Sample, rows_of, take_sample
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.results.separated import leaves_open
from betahat.sources.batch import Column
from betahat.vcov.wald import critical_values

_MOST_CURVES = 8

_MOST_BINS, _ROWS_A_BIN = 20, 30
_PANEL_SIZE = (4.6, 3.7)


@dataclass(frozen=True, eq=False)
class Panel:
    """A predictor, and any that it interacts with."""

    along: Predictor
    levels: Sequence[Label]  # if it is discrete
    partners: Sequence[Predictor]
    by: Predictor | None = None  # the partner that has a curve for each of `groups`
    groups: Sequence[Label] = ()

    def owners(self, sample: Sample) -> Ints | None:
        """Return the curve that each row belongs to, if the curves are a factor's levels."""
        by = self.by
        return by.codes(sample.block.batch, self.groups) if by and by.discrete else None

    def places(self, held: Mapping[Predictor, Label]) -> list[tuple[str, dict[Predictor, Label]]]:
        """Name each curve, and say where it holds the other predictors."""
        by = self.by
        return [(by.written(x), {**held, by: x}) for x in self.groups] if by else [("", {**held})]

    def held_note(self, held: Mapping[Predictor, Label], sample: Sample) -> str:
        """Say where the partners that have no curves were held."""
        batch, row = sample.block.batch, sample.anchor
        return held_note({x: held.get(x, x.value(batch, row)) for x in self.partners}, [self.by])


@checks_keywords
def terms(
    fit: Fit,
    data: object,
    columns: str | Sequence[str] | None = None,
    *,
    level: float = 0.95,
    residuals: bool = True,
    unseen: Unseen = None,
    axes: object = None,
) -> Figure:
    """Draw what each predictor adds to the linear predictor, with its band and partial residuals.

    A panel sums all the terms that read its predictor, such as ``x + I(x^2)``, less their average
    over the rows. Where the predictor interacts with another, there is a curve for each level of
    that one, or for its 10th, 50th and 90th percentiles. Points that bend away from a curve show
    that its shape is wrong.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients.
    data : frame, dict, path or source
        Rows with their responses.
    columns : str or list of str, optional
        The predictors to draw; by default the first 12.
    level : float
        Of the bands, which hold for each point and not for a whole curve.
    residuals : bool
        Whether to draw each row at its curve plus its residual on the link's scale. With two
        classes, these are averaged in bins.
    unseen : {"error", "missing"}, optional
        Whether to refuse or to leave out rows with a level that the model was not fitted on.
    axes : list of matplotlib.axes.Axes, optional
        Where to draw, one for each panel; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("mpg ~ ns(weight, df=3) + year", "example:auto")
    >>> [ax.get_xlabel() for ax in bh.plot.terms(fit, "example:auto").axes]
    ['weight', 'year']
    """
    model = linear_model_of(fit, "plot.terms", absorbed=True)
    require_share("level", level)
    fixed = model.population
    known = [each for each in predictors_of(fixed.design) if not each.is_offset]
    chosen = chosen_predictors(known, columns, "columns")
    # The effects of a conditional logit are not estimated well enough to give residuals.
    residuals &= not (model.mean_labels or model.design.conditional)
    with rows_of(model, data, unseen) as rows:
        sample = take_sample(rows, partial(_measures, model if residuals else None, chosen))
        panels = [panel_of(fixed, rows, sample, each, known) for each in chosen]
    if columns is None:
        in_curves = {panel.by for panel in panels if not panel.along.discrete}
        panels = [x for x in panels if not (x.along.discrete and x.along in in_curves)]
    sample = anchored(fixed, sample)
    held = typical_values(fixed, sample)
    drawn = canvas.panels(axes, len(panels), _PANEL_SIZE)
    for ax, panel in zip(drawn, panels, strict=True):
        notes = _draw_panel(ax, fixed, sample, held, panel, level, residuals)
        if ax is drawn[0]:
            notes += [sample.note, *model.caveats]
        # Fits that share the axes need not share their terms.
        title = panel.along.name if len(overlays.layers(ax)) > 1 else _title(fixed.design, panel)
        figure = canvas.finish(ax, title, panel.along.name, effect_unit(model), *notes)
    return figure


def anchored(model: LinearModel, sample: Sample) -> Sample:
    """Encode a sample for a model, taking fixed effects from a row that the model can predict."""
    sample = replace(sample, block=model.design.encode(sample.block.batch))
    lost = model.undetermined(sample.block)
    return sample if lost is None else replace(sample, anchor=int(lost.argmin()))


def _measures(model: LinearModel | None, chosen: Sequence[Predictor], block: Block) -> list[Floats]:
    """Return any model's working residuals and weights, then the numbers along the axes."""
    working, information = np.zeros(len(block)), block.ones
    if model:
        y = model.family_likelihood.response(block) if model.has("family") else block.y
        with np.errstate(all="ignore"):
            eta = model.eta(block)
            mean = model.inverse_link(eta)
            slope = model.link.slope(eta, mean)
            working = (y - mean) / slope
            if model.design.n_classes:
                information = np.nan_to_num(slope**2 / model.family.variance(mean), posinf=0.0)
    information = times(information, block.weights)
    numbers = (each.numbers(block.batch) for each in chosen if not each.discrete)
    return [np.where(np.isfinite(working), working, np.nan), information, *numbers]


def _terms_reading(design: Encoding, predictor: Predictor) -> dict[str, set[str]]:
    """Name the terms that read a predictor, with all the columns of each."""
    reads = {item.name: set(inputs_of(design, item)) for item in design.layout.terms}
    return {term: names for term, names in reads.items() if predictor.column in names}


def panel_of(
    model: LinearModel, rows: Rows, sample: Sample, along: Predictor, known: Sequence[Predictor]
) -> Panel:
    """Find a predictor's partners, and the one that is to have a curve for each of its values."""
    beside = set().union(*_terms_reading(model.design, along).values()) - {along.column}
    partners = [each for each in known if each.column in beside]
    absorbed = [x for x in predictors_of(model.design, absorbed=True) if x.column in beside]
    panel = Panel(along, along.levels(rows) if along.discrete else (), [*partners, *absorbed])
    for by in sorted(partners, key=lambda each: not each.discrete):
        groups = by.levels(rows) if by.discrete else by.percentiles(sample)
        if len(groups) * len(model.centred) <= _MOST_CURVES:
            return replace(panel, by=by, groups=groups)
    return panel


def _title(design: Encoding, panel: Panel) -> str:
    if panel.along.place is not None:
        return panel.along.name
    names = list(_terms_reading(design, panel.along))
    if panel.by:
        names += (x for x, columns in _terms_reading(design, panel.by).items() if len(columns) == 1)
    return " + ".join(item.name for item in design.layout.terms if item.name in names)


def effect_unit(model: LinearModel) -> str:
    """Name the scale of a change in the linear predictor."""
    name = model.design.response.expr.text
    if model.equation_labels == model.mean_labels != []:
        return "Effect on each class's log odds"
    if model.equation_labels:
        return f"Effect on log odds against {label_text(baseline(model))}"
    if has_cutpoints(model):
        return f"Shift towards a higher {name}"
    return f"Effect on {name if model.link is IDENTITY else model.link.scale}"


def _draw_panel(
    ax: Axes,
    model: LinearModel,
    sample: Sample,
    held: Mapping[Predictor, Label],
    panel: Panel,
    level: float,
    residuals: bool,
) -> list[str]:
    """Draw a predictor's curves and points, and return the notes that they need."""
    along, by, batch = panel.along, panel.by, sample.block.batch
    if len(panel.levels) > MOST_POINTS:
        return _blank(ax, f"{len(panel.levels):,} levels are too many to draw")
    vary = partial(synthetic_rows, model.design, sample)
    own = vary(held, {x: _values(x, sample) for x in (along, by) if x})
    if model.limit and np.ptp(drift(model.limit, own), axis=1).max() > model.limit.tolerance:
        return _blank(ax, "separated: no finite curve")
    weights = sample.stands_for * _is_determined(model, own)
    weights /= weights.sum() or 1.0
    owners, ends = panel.owners(sample), []
    if not along.discrete:
        ends = [
            x
            for k in range(len(panel.groups))
            for x in level_range(along.numbers(batch), owners, k)
        ]
    grid, column, xs = grid_along(along, panel.levels, sample, ends)
    curves = []
    for group, (name, place) in enumerate(panel.places(held)):
        # A level's curve stops where its rows do, since beyond them it could dwarf the others.
        low, high = level_range(xs, None if along.discrete else owners, group)
        block, mask = vary(place, {along: column}), (grid < low) | (grid > high)
        curves += effect_curves(
            model, name, block, mask & (not along.discrete), own, weights, level
        )
    if not weights.any() or all(np.isfinite(x.values).sum() < min(2, len(grid)) for x in curves):
        cause = "separated" if model.limit and not model.aliased.any() else "collinear"
        return _blank(ax, f"no estimate: {cause}")

    ax.axhline(0, **canvas.GUIDE)
    xs, shifts = lay_out(ax, along, panel.levels, xs, len(curves))
    if along.discrete:
        ax.set_xlim(-0.5, len(grid) - 0.5)
    notes = [f"{level * 100:g}% intervals."] if any(curve.bands for curve in curves) else []
    # Binned within a factor's levels, the residuals of two classes would only repeat the estimates.
    if residuals and not (model.design.n_classes and along.discrete):
        effects = own.dot(model.centred[0])
        ys = np.where(weights > 0, effects - effects @ weights + sample.values[0], np.nan)
        xs = xs if owners is None else xs + shifts[owners]
        notes += _draw_residuals(ax, model, sample, np.array([xs, ys]), owners, curves)
    entries = draw_curves(ax, grid, curves, shifts if along.discrete else None)
    overlays.add(
        ax, overlays.Layer.of(model), entries, by.name if by else "", beside=along.discrete
    )
    return [*notes, panel.held_note(held, sample)]


def drift(limit: SeparatingDirection, block: Block) -> Floats:
    """Return how fast separation moves each equation through its terms, without any cutpoints."""
    return block.dot(limit.direction[:, : block.width])


def _blank(ax: Axes, why: str) -> list[str]:
    remark(ax, 0, why)
    ax.set(xticks=[], yticks=[], ylim=(-1, 1))
    return []


def level_range(xs: Floats, owners: Ints | None, group: int) -> tuple[float, float]:
    """Return the ends of a level's values; of all, if there are no levels or none was sampled."""
    own = xs[owners == group] if owners is not None and group in owners else xs
    return own.min(), own.max()


def _values(predictor: Predictor, sample: Sample) -> Column:
    batch = sample.block.batch
    return batch.columns[predictor.column] if predictor.discrete else predictor.numbers(batch)


def _is_determined(model: LinearModel, block: Block) -> Floats:
    lost = model.undetermined(block)
    return block.ones if lost is None else np.where(lost, 0.0, 1.0)


def effect_curves(
    model: LinearModel,
    name: str,
    grid: Block,
    hidden: Bools,
    own: Block,
    weights: Floats,
    level: float,
) -> list[Curve]:
    """Give each equation's values on a grid, less their weighted mean over the rows `own`."""
    values = grid.dot(model.centred) - (own.dot(model.centred) @ weights)[:, None]
    values[:, hidden | (_is_determined(model, grid) == 0)] = np.nan
    # Subtracting before columns are mixed leaves exact zeros in those that are held.
    rows, centre = grid.toarray(), own.tdot(weights)
    changes = model.basis.of_rows(rows - centre)
    values[leaves_open(model, rows - centre)] = np.nan
    return with_bands(model, name, values, changes, level)


def with_bands(
    model: LinearModel, name: str, values: Floats, changes: Floats, level: float
) -> list[Curve]:
    """Make curves of (equations, points) values, from (points, working columns) changes."""
    labels, curves = list(map(label_text, model.equation_labels)) or [""], []
    for equation, (label, curve) in enumerate(zip(labels, values, strict=True)):
        bands = []
        if model.has("wald"):
            basis, contrasts = model.basis, np.zeros((len(changes), len(model.working)))
            contrasts[:, equation * basis.rank : (equation + 1) * basis.rank] = changes
            errors = np.sqrt(model.covariance.variances(contrasts))
            if model.limit:  # what separation leaves undetermined is held at zero, with no error
                curve = np.where((errors == 0) & changes.any(axis=1), np.nan, curve)
            margin = critical_values(level, model.wald.df_of(contrasts)) * errors
            bands = [curve + np.outer([-1, 1], np.where(errors == 0, 0.0, margin))]
        curves.append(Curve(", ".join(filter(None, [label, name])), curve, bands))
    return curves


def _draw_residuals(
    ax: Axes,
    model: LinearModel,
    sample: Sample,
    points: Floats,
    owners: Ints | None,
    curves: Sequence[Curve],
) -> list[str]:
    """Draw partial residuals, given as (x and y, rows), and return notes on them."""
    colours = [canvas.GREY] if owners is None else canvas.palette(len(curves))
    owners = np.zeros(points.shape[1], np.intp) if owners is None else owners
    if not (shown := np.isfinite(points[1])).any():
        return []
    points, owners = points[:, shown], owners[shown]
    if model.design.n_classes:  # whose residuals lie in two bands, neither of them on the curve
        weights = (sample.stands_for * sample.values[1])[shown]
        for group, colour in enumerate(colours):
            if (own := (owners == group) & (weights > 0)).any():
                xs, ys = _binned(points[:, own], weights[own])
                ax.scatter(xs, ys, c=colour, s=18, linewidths=0)
        return ["Points are mean partial residuals in bins."]
    style = canvas.dots(len(owners))
    ax.scatter(
        points[0], points[1], c=np.array(colours)[owners], **style | {"alpha": style["alpha"] * 0.5}
    )
    notes = ["Points are partial residuals."]
    if model.link is IDENTITY:
        return notes
    # One event where few are expected has so large a residual as to flatten all else.
    middle = np.quantile(points[1], [0.05, 0.95])
    drawn = np.concatenate([middle, *(np.ravel([x.values, *chain(*x.bands)]) for x in curves)])
    low, high = (end(drawn[np.isfinite(drawn)]) for end in (np.min, np.max))
    low, high = low - (high - low) / 4, high + (high - low) / 4
    if low < high and (n_beyond := np.count_nonzero((points[1] < low) | (points[1] > high))):
        ax.set_ylim(low, high)
        notes.append(f"Beyond the axis: {counted(int(n_beyond), 'point')}.")
    return notes


def _binned(points: Floats, weights: Floats) -> Floats:
    """Average points in bins of equal weight along x. Equal values of x share a bin."""
    places = np.unique(points[0], return_inverse=True)[1]
    totals = np.bincount(places, weights)
    n_bins = min(_MOST_BINS, len(weights) // _ROWS_A_BIN + 1)
    bins = ((totals.cumsum() - totals / 2) / totals.sum() * n_bins).astype(np.intp)[places]
    sums = np.array([np.bincount(bins, weights * values) for values in (*points, 1.0)])
    return np.asarray(sums[:2, sums[2] > 0] / sums[2, sums[2] > 0])
