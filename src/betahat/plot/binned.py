"""Observed means in bins along a predictor, for responses too noisy to draw row by row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from betahat.assess.yardstick import Outcomes, family_of, has_exposure
from betahat.base.arrays import Array, Floats, Ints
from betahat.design import Block, Rows
from betahat.metrics.arithmetic import ratio
from betahat.plot import overlays
from betahat.plot.sampling import Sample
from betahat.results.model import Model, has_classes
from betahat.sources import Batch

NOTE = "Points are bins of all rows: the curve, times their observed over their predicted total."
_LEAST_ROWS = 200
_FEWEST_BINS, _MOST_BINS, _EVENTS_A_BIN = 3, 12, 25
_RARE_CLASS = 0.2
_FLAT = 0.5  # a curve that spans less of the responses' range is hard to read among them


class Bins(NamedTuple):
    """Each bin's mean position, and its observed over its predicted total, as (curves, bins)."""

    xs: Floats
    ratios: Floats


def _event_share(model: Model, sample: Sample) -> float:
    block = sample.block
    events: Array = block.y > 0
    if has_classes(model):
        events = block.y == model.event if block.trials is None else block.y / block.trials
    return float(np.average(events, weights=sample.stands_for))


def hides_curves(model: Model, sample: Sample, ys: Floats, curves: Sequence[Floats]) -> bool:
    """Whether the responses are rare events or rates, among which the curves would look flat."""
    if sample.stands_for.sum() < _LEAST_ROWS or not (share := _event_share(model, sample)):
        return False
    if has_classes(model):
        is_noisy = len(model.classes) == 2 and share < _RARE_CLASS
    else:
        family = family_of(model)
        is_noisy = bool(family and family.means[0] == 0 and (share < 0.5 or has_exposure(model)))
    drawn = np.concatenate(curves)
    drawn = drawn[np.isfinite(drawn)]
    return bool(is_noisy and len(drawn) and np.ptp(drawn) < _FLAT * (np.nanmax(ys) - np.nanmin(ys)))


def bin_edges(model: Model, sample: Sample, xs: Floats, n_curves: int) -> Floats:
    """Cut a number into bins of equally many rows, few enough for each to have some events."""
    n_events = _event_share(model, sample) * sample.stands_for.sum()
    n_bins = int(np.clip(n_events / n_curves / _EVENTS_A_BIN, _FEWEST_BINS, _MOST_BINS))
    return np.unique(sample.quantiles(xs, np.arange(1, n_bins) / n_bins))


def bins_of(
    model: Model,
    rows: Rows,
    locate: Callable[[Batch], tuple[Array, Ints | int]] | None,
    edges: Array,
    n_curves: int,
) -> Bins:
    """Sum all the rows by bin. `locate` gives each row's position, and the curve it belongs to.

    Without it, a row's position is its prediction.
    """
    n_bins = len(edges) + 1

    def totals(block: Block) -> Floats:
        mean = model.score(block)[model.positive_row]
        xs, owners = locate(block.batch) if locate else (mean, 0)
        cells = owners * n_bins + edges.searchsorted(xs)
        kept = np.flatnonzero(~np.isnan(mean))
        y, weights, _ = Outcomes.of(model, block, kept)
        kept = np.resize(kept, len(y))  # trials give two outcomes for each row
        each = (1.0, xs[kept], y, mean[kept])
        return np.array([np.bincount(cells[kept], weights * x, n_curves * n_bins) for x in each])

    size, position, observed, predicted = rows.reduce(totals).reshape(4, n_curves, n_bins)
    return Bins(ratio(position, size), ratio(observed, predicted))


def draw_bins(
    ax: Axes, bins: Bins, grid: Array, curves: Sequence[Floats], shifts: Floats
) -> Floats:
    """Draw each curve's bins about it, and return their heights."""
    heights = []
    colours = [stroke["color"] for stroke in overlays.next_strokes(ax, len(curves))]
    for xs, ratios, curve, shift, colour in zip(*bins, curves, shifts, colours, strict=True):
        heights.append(ratios * np.interp(xs, grid, curve))
        ax.scatter(xs + shift, heights[-1], s=30, facecolors="white", edgecolors=colour, zorder=3)
    return np.concatenate(heights)
