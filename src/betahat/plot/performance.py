"""How well classifiers do. Each plot takes a metric, an evaluation or a cross-validation."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from betahat.assess.cross_validation.compare import BASELINE, Comparison
from betahat.assess.cross_validation.cross_validate import CrossValidation
from betahat.assess.evaluation_result import Evaluation
from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import BetahatError, DataError, require_flag
from betahat.base.keywords import at_most, checks_keywords
from betahat.base.levels import label_text
from betahat.metrics.calibration import Calibration
from betahat.metrics.confusion_matrix import Confusion
from betahat.metrics.ranking import gains_columns
from betahat.metrics.roc_curve import Roc
from betahat.plot import canvas, overlays

T = TypeVar("T", Roc, Confusion, Calibration)

_CUTS = 400  # for each class
_MOST_WRITTEN_CLASSES = 12
_RARE_ODDS = 1 / 9
_SQUARE = (5.0, 4.8)


@checks_keywords
def roc(results: object, *, ax: Axes | None = None) -> Figure:
    """Draw ROC curves, with each one's AUC.

    Parameters
    ----------
    results : Roc, Evaluation, CrossValidation, Comparison, or a list or dict of them
        A dict names the curves.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance", "example:default")
    >>> bh.plot.roc(bh.evaluate(fit, "example:default")).axes[0].get_title("left")
    'ROC curve (training rows)'
    """
    curves, rows = _several(results, Roc, "roc")
    ax, entries = canvas.panel(ax, _SQUARE), list[tuple[Any, str]]()
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    strokes = overlays.next_strokes(ax, len(curves))
    for (name, curve), stroke in zip(curves.items(), strokes, strict=True):
        (line,) = ax.plot(*roc_points(curve), **stroke)
        area = "no AUC" if np.isnan(curve.auc) else f"AUC {curve.auc:.3f}"
        entries.append((line, f"{name}  {area}".strip()))
    _unit_square(ax)
    rows = _add_legend(ax, entries, rows, always=True, loc="lower right")
    across, up = "False positive rate (1 − specificity)", f"Sensitivity{_event(curves)}"
    note = ""
    if any(isinstance(each, CrossValidation | Comparison) for _, each in _named(results)):
        note = "Out-of-fold curves and their AUCs are pooled over the folds."
    return canvas.finish(ax, f"ROC curve{rows}", across, up, note)


@checks_keywords
def precision_recall(results: object, *, ax: Axes | None = None) -> Figure:
    """Draw precision against recall, with average precisions.

    Parameters
    ----------
    results : Roc, Evaluation, CrossValidation, Comparison, or a list or dict of them
        A dict names the curves.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    curves, rows = _several(results, Roc, "precision_recall")
    ax, entries = canvas.panel(ax, _SQUARE), list[tuple[Any, str]]()
    strokes = overlays.next_strokes(ax, len(curves))
    for (name, curve), stroke in zip(curves.items(), strokes, strict=True):
        table = corners(curve)
        found = table["tp"] + table["fp"] > 0
        recall, precision = table["sensitivity"][found], table["precision"][found]
        xs, ys = np.append(0.0, recall), np.append(precision[:1], precision)
        (line,) = ax.plot(xs[: len(ys)], ys, drawstyle="steps-pre", **stroke)
        entries.append((line, f"{name}  AP {curve.average_precision:.3f}".strip()))
        share = curve.positives.size / (curve.positives.size + curve.negatives.size)
        ax.axhline(share, **canvas.GUIDE)
    _unit_square(ax)
    rows = _add_legend(ax, entries, rows, always=True)
    title, note = f"Precision and recall{rows}", "The dotted line is the precision of guessing."
    return canvas.finish(ax, title, f"Recall{_event(curves)}", "Precision", note)


@checks_keywords
def thresholds(result: object, *, ax: Axes | None = None) -> Figure:
    """Draw the error rates against the threshold.

    Parameters
    ----------
    result : Roc, Evaluation, CrossValidation or Comparison
        Of a comparison, the best model is drawn.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    curve, rows = _one(result, Roc, "thresholds")
    table = corners(curve)
    rising = np.flatnonzero(np.isfinite(table["threshold"]))[::-1]
    table = {name: column[rising] for name, column in table.items()}
    if not len(rising):
        raise DataError("Every score is infinite, so there is no threshold to draw.")
    negative, positive = (canvas.text(label, 16) for label in curve.classes)
    rates = {
        f"{positive} missed": 1 - table["sensitivity"],
        f"{negative} called {positive}": 1 - table["specificity"],
        "All rows": table["error_rate"],
    }
    ax, entries = canvas.panel(ax), []
    for (name, rate), stroke in zip(rates.items(), canvas.strokes(3), strict=True):
        entries.append(
            (ax.plot(table["threshold"], rate, drawstyle="steps-post", **stroke)[0], name)
        )
    used = result.confusion if isinstance(result, Evaluation) else None
    if used and used.threshold is not None:
        line = ax.axvline(used.threshold, **canvas.GUIDE)
        entries.append((line, f"Threshold {used.threshold:.4g}"))
    canvas.legend(ax, entries)
    return canvas.finish(ax, f"Errors by threshold{rows}", "Threshold", "Error rate")


@checks_keywords
def confusion(result: object, *, ax: Axes | None = None) -> Figure:
    """Draw a confusion matrix, shaded by each cell's share of its true class.

    Parameters
    ----------
    result : Confusion, Evaluation, CrossValidation or Comparison
        Of a comparison, the best model is drawn.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    found, rows = _one(result, Confusion, "confusion")
    counts = found.matrix
    totals = counts.sum(axis=1, keepdims=True)  # which weights can put under one
    shares = counts / np.where(totals > 0, totals, 1)
    side = min(3.6 + 0.3 * len(counts), 7.5)
    ax = canvas.panel(ax, (side + 0.4, side))
    ax.imshow(shares, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    if len(counts) <= _MOST_WRITTEN_CLASSES:
        few = len(counts) <= 5
        for (row, column), count in np.ndenumerate(counts):
            share = shares[row, column]
            text = f"{count:,.0f}" if count >= 100 else number(count, 3)
            ax.text(
                column,
                row,
                f"{text}\n{share:.1%}" if few else text,
                color="white" if share > 0.55 else "black",
                fontsize="medium" if few else "x-small",
                ha="center",
                va="center",
            )
    canvas.name_ticks(ax.xaxis, found.classes)
    canvas.name_ticks(ax.yaxis, found.classes)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    cut = "" if found.threshold is None else f"Threshold {found.threshold:.4g}."
    note = "Shaded by the share of the true class."
    return canvas.finish(ax, f"Confusion matrix{rows}", "Predicted", "True", note, cut)


@checks_keywords
def calibration(results: object, *, ax: Axes | None = None) -> Figure:
    """Draw observed rates against predicted probabilities.

    An evaluation of numbers or of a rare event is drawn by decile of the predictions.

    Parameters
    ----------
    results : Calibration, Evaluation, CrossValidation, Comparison, or a list or dict of them
        A dict names the curves.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    if isinstance(results, Evaluation) and results.amounts:
        return _amounts_by_decile(results, ax)
    curves, rows = _several(results, Calibration, "calibration")
    ax, entries = canvas.panel(ax, _SQUARE), list[tuple[Any, str]]()
    ax.plot([0, 1], [0, 1], **canvas.GUIDE)
    top = 0.0
    strokes = overlays.next_strokes(ax, len(curves))
    for (name, curve), stroke in zip(curves.items(), strokes, strict=True):
        table = curve.table()
        ax.vlines(table["predicted"], table["conf_low"], table["conf_high"], stroke["color"], lw=1)
        shape = canvas.marker(len(entries))
        (line,) = ax.plot(table["predicted"], table["observed"], marker=shape, ms=5, **stroke)
        entries.append((line, name))
        top = max(top, *table["predicted"], *table["conf_high"])
    _unit_square(ax, 1.0 if top > 0.5 else 1.05 * top)
    rows = _add_legend(ax, entries, rows, loc="upper left")
    across, note = f"Predicted probability{_event(curves)}", "Bins of rows, with 95% intervals."
    return canvas.finish(ax, f"Calibration{rows}", across, "Observed rate", note)


def _amounts_by_decile(judged: Evaluation, ax: Axes | None) -> Figure:
    table, ax = judged.decile_columns(), canvas.panel(ax, _SQUARE)
    ax.plot(table["predicted"], table["observed"], marker="o", ms=5, **canvas.strokes(1)[0])
    both = np.append(table["predicted"], table["observed"])
    ends = np.sort(both[np.isfinite(both)])
    ax.plot(ends, ends, **canvas.GUIDE)
    what, of = ("rate", "exposure") if "exposure" in table else ("mean", "rows")
    title, note = f"Calibration ({rows_name(judged)})", f"Each point is a tenth of the {of}."
    return canvas.finish(ax, title, f"Predicted {what}", f"Observed {what}", note)


def rare_calibration(curve: Roc | None) -> Calibration | None:
    """Bin a rare event's probabilities by decile, since equal widths would put most in one bin."""
    if curve is None or curve.positives.size > _RARE_ODDS * curve.negatives.size:
        return None
    cuts = gains_columns(curve.negatives, curve.positives, 10)["min_score"]
    edges = np.concatenate([[0.0], cuts[-2::-1], [1.0]])
    return Calibration.of_scores(curve.negatives, curve.positives, edges, curve.positive)


@checks_keywords
def gains(results: object, *, lift: bool = False, ax: Axes | None = None) -> Figure:
    """Draw the share of events among the highest scores, or with `lift` their rate over the mean.

    Parameters
    ----------
    results : Roc, Evaluation, CrossValidation, Comparison, or a list or dict of them
        A dict names the curves.
    lift : bool
        Draw the lift in place of the share.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default a new figure.
    """
    require_flag("lift", lift)
    curves, rows = _several(results, Roc, "gains")
    ax, entries = canvas.panel(ax, _SQUARE), list[tuple[Any, str]]()
    ax.plot([0, 1], [lift, 1], **canvas.GUIDE)
    strokes = overlays.next_strokes(ax, len(curves))
    for (name, curve), stroke in zip(curves.items(), strokes, strict=True):
        table = gains_columns(curve.negatives, curve.positives, 100)
        shares, heights = np.append(0, table["share"]), np.append(0, table["gain"])
        if lift:
            shares, heights = table["share"], table["cumulative_lift"]
        (line,) = ax.plot(shares, heights, **stroke)
        entries.append((line, f"{name}  KS {curve.ks:.3f}".strip()))
    if not lift:
        _unit_square(ax)
    rows = _add_legend(ax, entries, rows, always=True, loc="upper right" if lift else "lower right")
    title, up = ("Lift", "Cumulative lift") if lift else ("Gains", "Share found")
    across = "Share of rows, from the highest score down"
    return canvas.finish(ax, title + rows, across, up + _event(curves))


def corners(curve: Roc) -> dict[str, Floats]:
    """Return `Roc.thresholds` at enough falling thresholds to draw it, however many rows it has."""
    cuts = [np.array([-np.inf, np.inf])]
    for side in (curve.negatives, curve.positives):
        size = len(side.values)
        # Precision is decided by the few highest scores, so those are taken more densely.
        tops = np.append(np.linspace(1, size, _CUTS), np.geomspace(1, size, _CUTS // 4))
        scores = side.values[size - np.rint(tops).astype(np.intp)]
        cuts += [scores, np.nextafter(scores, -np.inf)]  # either side of a run of ties
    table = curve.thresholds(np.unique(np.concatenate(cuts))[::-1])
    # As arrays, since a Polars query in a forked process waits for ever on its parent's threads.
    return {column.name: column.to_numpy() for column in table}


def roc_points(curve: Roc) -> tuple[Floats, Floats]:
    """Return the false positive rates and sensitivities to draw, from (0, 0) to (1, 1)."""
    table = corners(curve)
    xs, ys = table["false_positive_rate"], table["sensitivity"]
    moves = np.append(True, (np.diff(xs) != 0) | (np.diff(ys) != 0))
    return np.append(xs[moves], 1.0), np.append(ys[moves], 1.0)


def rows_name(result: object) -> str:
    """Say which rows a result was measured on, if it knows."""
    if isinstance(result, Evaluation):
        return "training rows" if result.on_training_rows else "supplied rows"
    return "out-of-fold rows" if isinstance(result, CrossValidation | Comparison) else ""


def _one(result: object, kind: type[T], plot: str) -> tuple[T, str]:
    if isinstance(result, Comparison):
        found, _ = _one(result.results[result.best], kind, plot)
        return found, f" ({result.best}, {rows_name(result)})"
    name = kind.__name__.lower()
    if isinstance(result, kind):
        return result, ""
    if not isinstance(result, Evaluation | CrossValidation) or not hasattr(result, name):
        raise canvas.refusal(result, plot, f"the result of bh.evaluate(fit, data) or bh.{name}")
    if (found := getattr(result, name)) is None:
        needs = "a classifier" if kind is Confusion else "two classes, both among the rows"
        raise DataError(f"plot.{plot} needs {needs}. This result has no {name} to draw.")
    by_decile: Any = rare_calibration(result.roc) if name == "calibration" else None
    return by_decile or found, f" ({rows_name(result)})"


def _named(results: object) -> list[tuple[str, Any]]:
    """List one result or several, each with its name in a legend."""
    if isinstance(results, Comparison):
        return [pair for pair in results.results.items() if pair[0] != BASELINE]
    if isinstance(results, Mapping):
        return [(label_text(name), result) for name, result in results.items()]
    if isinstance(results, list | tuple):
        return [(f"{k}. {_model(result)}".strip(), result) for k, result in enumerate(results, 1)]
    return [(_model(results), results)]


def _several(results: object, kind: type[T], plot: str) -> tuple[dict[str, T], str]:
    """Name the things to draw, and say which rows they are from."""
    pairs = at_most(canvas.MOST_DRAWN, f"plot.{plot}", _named(results))
    if not pairs:
        raise BetahatError(f"plot.{plot} was given nothing to draw. Pass at least one result.")
    found = {name: _one(result, kind, plot) for name, result in pairs}
    if len(kinds := {rows for _, rows in found.values()}) == 1:
        return {name: own for name, (own, _) in found.items()}, kinds.pop()
    return {name + rows: own for name, (own, rows) in found.items()}, ""


def _add_legend(ax: Axes, entries: list[tuple[Any, str]], rows: str, **options: Any) -> str:
    """Add curves to the legend, and return `rows` for the title if all on the axes are of them."""
    overlays.add(ax, overlays.Layer(title=rows.strip().strip("()")), entries, **options)
    return rows if overlays.title(ax) else ""


def _model(result: object) -> str:
    if isinstance(result, CrossValidation):
        return repr(result.spec)
    return result.model if isinstance(result, Evaluation) else ""


def _event(curves: Mapping[str, Roc] | Mapping[str, Calibration]) -> str:
    events = {canvas.text(curve.positive) for curve in curves.values()}
    return f" for {events.pop()}" if len(events) == 1 else ""


def _unit_square(ax: Axes, top: float = 1.0) -> None:
    ax.set(xlim=(-0.02 * top, 1.02 * top), ylim=(-0.02 * top, 1.02 * top))
