"""Judge one fit on some rows."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.assess.deviance import INFINITE_DEVIANCE, own_deviance
from betahat.assess.metric_sums import (
    ClassificationSums,
    MetricSums,
    Observed,
    metrics_of,
    predictions_of,
    sum_metrics,
)
from betahat.design import Block, Design, Roles, Unseen, replay
from betahat.design.census import Census
from betahat.design.scoring import LOST_TO_COLLINEARITY, unchosen_gaps
from betahat.display import Displayed, Summary, frame, number
from betahat.errors import BetahatError, DataError, counted, warn
from betahat.formula import Expr
from betahat.keywords import checks_keywords
from betahat.levels import Label, positive_index
from betahat.metrics.calibration import Calibration, equal_edges
from betahat.metrics.catalog import METRICS
from betahat.metrics.class_aucs import ClassAucs
from betahat.metrics.confusion_matrix import Confusion
from betahat.metrics.inputs import is_alphabetical_guess
from betahat.metrics.roc_curve import Roc
from betahat.models.fit import Fit, model_of
from betahat.models.linear.families import Family
from betahat.models.model import ClassModel, Model
from betahat.models.original_scale import Scale, on_scale
from betahat.sources import Source, as_source

if TYPE_CHECKING:
    import polars as pl

_RATES = ("sensitivity", "specificity", "precision", "npv", "f1")


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Displayed):
    """How a fit did on some rows; see `evaluate`. What does not apply is None."""

    model: str
    formula: str
    nobs: int  # the rows judged, each as often as its count
    n_dropped: int  # for a missing value, an unseen level or a broken dependency
    on_training_rows: bool
    metrics: dict[str, float]
    confusion: Confusion | None = None
    roc: Roc | None = None  # for two classes that both occur
    calibration: Calibration | None = None  # for two classes
    class_aucs: ClassAucs | None = None  # for more classes
    notes: tuple[str, ...] = ()
    deviance_name: str | None = None  # which deviance `metrics` has
    scale_name: str | None = None  # what the errors are of, if not the formula's left side

    def tidy(self) -> "pl.DataFrame":
        """Return a Polars frame of `metric` and `estimate`."""
        return frame(self.tidy_columns())

    def tidy_columns(self) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        return {"metric": list(self.metrics), "estimate": list(self.metrics.values())}

    def summary(self) -> Summary:
        """Describe the rows, any confusion matrix, and the metrics."""
        title = f"Evaluation of {self.model}: {self.formula}"
        dropped = f", {self.n_dropped:,} left out" if self.n_dropped else ""
        facts = [("Rows", f"{self.nobs:,}{dropped}")]
        if self.scale_name:
            facts.append(("Scale", self.scale_name))
        if self.deviance_name:
            facts.append(("Deviance", self.deviance_name))
        lines = {METRICS[k].short_title: number(v) for k, v in self.metrics.items() if k in METRICS}
        if self.roc:
            lines["AUC"] = dict(self.roc.summary().facts)["AUC"]
        elif self.class_aucs:
            lines["AUC"] += " (mean of each class against the rest)"
        if self.confusion is None:
            return Summary(title, facts, (), list(lines.items()), self.notes)
        shown = self.confusion.summary()
        del lines[METRICS["error_rate"].short_title]  # the matrix gives it beside that of guessing
        closing = [*shown.closing, *lines.items()]
        return Summary(title, [*facts, *shown.facts[1:]], shown.grids, closing, self.notes)


@checks_keywords
def evaluate(
    fit: Fit,
    data: object,
    *,
    threshold: float | None = None,
    positive: Label | None = None,
    weights: str | None = None,
    scale: Scale = "response",
    unseen: Unseen = "error",
) -> Evaluation:
    """Measure a fit's predictions against the responses in `data`.

    Parameters
    ----------
    fit : Fit
        Any fitted model.
    data : frame, dict, path or source
        Rows with their responses. Those with a missing value are dropped, with a warning. The
        fit's columns of counts and weights are used if they are here.
    threshold : float, optional
        With two classes, a row is positive when its probability exceeds this. The default is the
        fit's own, or else 0.5.
    positive : label, optional
        The event, of two classes. The default is the fit's own.
    weights : str, optional
        A column to average the errors with, in place of any that the fit has.
    scale : {"response", "original"}
        After a fit to log(y) and the like, "original" judges its predictions of y itself.
    unseen : {"error", "missing"}
        Whether to refuse or to leave out rows with a level that the model was not fitted on.

    Returns
    -------
    Evaluation
        `metrics` and `tidy()`; for a classifier also `confusion`, `roc` and `calibration`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance", "example:default")
    >>> round(bh.evaluate(fit, "example:default").roc.auc, 3)
    0.948
    """
    fitted = model_of(fit, "evaluate")
    model = on_scale(fitted, scale)
    scale_name = None if model is fitted else original_scale_name(model.design.response.expr)
    if positive is not None:
        model = _with_positive(model, positive, threshold)
    if threshold is not None:
        if not isinstance(model, ClassModel):
            raise BetahatError(f"{model.name} predicts numbers, so it takes no threshold.")
        model = model.with_threshold(threshold)
    event, n_classes = (
        (model.event, len(model.classes)) if isinstance(model, ClassModel) else (0, 0)
    )

    deviance = own_deviance(model)

    def judge(block: Block) -> tuple[MetricSums | None, int, float]:
        if deviance and deviance.family:
            _require_possible(deviance.family, block)
        values, observed = predictions_of(model, block), Observed.of(block)
        lost = np.isnan(values[0])
        if lost.any():
            values, observed = values[:, ~lost], observed.at(~lost)
        sums = (
            None if lost.all() else sum_metrics(observed, values, event, deviance, calibrate=True)
        )
        nobs = len(observed.y) if block.counts is None else block.counts[~lost].sum()
        return sums, int(lost.sum()), nobs

    source = as_source(data)
    model.scorer()  # builds whatever the fit predicts from once, before the threads start
    roles, notes = roles_in(source, model.design, weights)
    with replay(model.design, source, roles=roles, unseen=unseen) as rows:
        census = rows.design.census
        sums, n_lost, nobs = rows.holding(4 * n_classes).reduce(judge)
    if sums is None:
        raise DataError(f"No row can be predicted: {LOST_TO_COLLINEARITY}")
    warnings = _left_out(census, n_lost, unseen)
    warn(*warnings)
    if sums.deviance == np.inf:
        notes.append(INFINITE_DEVIANCE)
    trained = model.design.census.same_rows(census)
    if weights is not None or unchosen_gaps(model.design, source):
        trained = trained or _holds_training_rows(fitted, source)
    if trained:
        notes.append(
            "These are the training rows, so the errors are optimistic. Use other rows, or "
            "cross_validate."
        )
    found = Evaluation(
        model=model.name,
        formula=model.formula,
        nobs=int(nobs),
        n_dropped=census.n_dropped + n_lost,
        on_training_rows=trained,
        metrics={},
        notes=(*rows.notes, *warnings, *notes),
        deviance_name=deviance.name if deviance else None,
        scale_name=scale_name,
    )
    if isinstance(model, ClassModel) and isinstance(sums, ClassificationSums):
        return _of_classes(found, model, sums, positive)
    return replace(found, metrics=metrics_of(sums))


def original_scale_name(column: Expr) -> str:
    """Say, for a summary, that errors are in a column's own units."""
    return f"{column.text} in its own units, with transforms undone by Duan's smearing"


def roles_in(source: Source, design: Design, weights: str | None = None) -> tuple[Roles, list[str]]:
    """Keep the fit's counts and weights where the data has them. Trials it must have."""
    amounts = design.roles.amounts()
    kept = {role: name for role, name in amounts.items() if role == "trials" or source.find(name)}
    if weights is not None:
        kept["weights"] = weights
    absent = [name for role, name in amounts.items() if role not in kept]
    notes = [f"There is no column {name!r} here, so rows count equally." for name in absent]
    if "weights" in kept:
        notes.append(f"Errors are averaged with the weights in {kept['weights']!r}.")
    return Roles.of(**kept), notes


def _with_positive(model: Model, positive: Label, threshold: float | None) -> ClassModel:
    if not isinstance(model, ClassModel) or len(model.classes) != 2:
        raise BetahatError("positive= is for a response of two classes. Leave it out.")
    event = positive_index(model.classes, positive)
    if event != model.event and model.threshold is not None and threshold is None:
        raise BetahatError(
            f"The fit's threshold is for {model.positive!r}. Give a threshold= for {positive!r}, "
            "or leave positive= out."
        )
    return replace(model, event=event)


def _left_out(census: Census, n_lost: int, unseen: Unseen) -> list[str]:
    warnings = []
    if census.n_dropped and unseen == "missing":
        rows = counted(census.n_dropped, "row")
        warnings.append(f"Dropped {rows} with missing values or unseen levels.")
    elif census.n_dropped:
        warnings.append(census.dropped_note())
    if n_lost:
        warnings.append(f"Left out {counted(n_lost, 'row')}: {LOST_TO_COLLINEARITY}")
    return warnings


def _require_possible(family: Family, block: Block) -> None:
    words, possible = family.responses
    if (wrong := ~possible(block.y)).any():
        index = int(wrong.argmax())
        raise DataError(
            f"The {family.name} family needs a response that is {words}, but it is "
            f"{block.y[index]:g} in {block.batch.row_name(index)}. Correct it, or drop the row."
        )


def _holds_training_rows(model: Model, source: Source) -> bool:
    """Look again with the fit's own weights, and without any rows that a selection left out."""
    try:
        with model.training_rows(source):
            return True
    except DataError:
        return False


def _of_classes(
    found: Evaluation, model: ClassModel, sums: ClassificationSums, positive: Label | None
) -> Evaluation:
    classes = tuple(model.classes)
    if sums.bins is None:
        confusion, aucs = Confusion(sums.scaled_matrix, classes), ClassAucs.of(sums.scores, classes)
        metrics = metrics_of(sums, aucs.macro) | {"null_error_rate": confusion.null_error_rate}
        return replace(found, metrics=metrics, confusion=confusion, class_aucs=aucs)
    pair = classes[1 - model.event], classes[model.event]
    # Without a threshold, neighbours break a tied vote by distance.
    cut = 0.5 if model.threshold is None and not model.holds_rows else model.threshold
    confusion = Confusion(sums.scaled_matrix, classes, pair[1], cut)
    named = model.options.get("positive") if positive is None else positive
    roc = sums.roc(
        *pair, model.event == positive_index(classes) and is_alphabetical_guess(classes, named)
    )
    rates = {name: getattr(confusion, name) for name in ("null_error_rate", *_RATES)}
    return replace(
        found,
        metrics=metrics_of(sums, roc.auc if roc else np.nan) | rates,
        confusion=confusion,
        roc=roc,
        calibration=Calibration(sums.bins, equal_edges(), pair[1]),
        notes=found.notes if roc else (*found.notes, "Only one class occurs, so there is no AUC."),
    )
