"""What `evaluate` found, and how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.assess.balance import events_by_decile
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, counted
from betahat.base.levels import Label, label_text
from betahat.base.notes import dropped_fact, printed
from betahat.inference.effects.average_predictions import with_groups
from betahat.metrics.aucs import ClassAucs
from betahat.metrics.calibration import Calibration
from betahat.metrics.catalog import METRICS
from betahat.metrics.confusion_matrix import RATES, Confusion
from betahat.metrics.roc_curve import Roc

if TYPE_CHECKING:
    import polars as pl

# The title and meaning of each measure that sets a model against a yardstick.
MEASURES = {
    "deviance_explained": (
        "Deviance explained",
        "the share of the deviance that the predictors remove from a model with only an intercept "
        "and any offset. Higher is better.",
    ),
    "r_squared_beyond_offset": (
        "R² beyond the offset",
        "the share of the squared error that the predictors remove from that same model.",
    ),
    "mean_observed": ("Mean observed", "the average of what happened."),
    "mean_predicted": ("Mean predicted", "the average prediction, which should be close to it."),
}
_OTHER_TITLES = {"gini": "Gini", "ks": "KS", "cost": "Mean cost per row"}
_MEANS = ("mean_observed", "mean_predicted")
_BEYOND = "r_squared_beyond_offset"
# Left out of the printed table of groups, to keep it narrow.
_NOT_SHOWN_BY_GROUP = {"mse", "log_loss", "null_error_rate", *RATES[1:]}
_NOT_SHOWN_FOR_CLASSES = {"gini", "deviance_explained", *_MEANS}
_NOT_SHOWN_FOR_FAMILIES = {"rmse", "mae", "r_squared", "r_squared_beyond_offset"}


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Displayed):
    """How a fit did on some rows; see `evaluate`. What does not apply is None."""

    model: str
    formula: str
    nobs: int  # the rows judged, each as often as its count
    n_dropped: int  # rows of the data: for a missing value, an unseen level or a broken dependency
    on_training_rows: bool
    metrics: dict[str, float]
    confusion: Confusion | None = None
    roc: Roc | None = None  # for two classes that both occur
    calibration: Calibration | None = None  # for two classes
    class_aucs: ClassAucs | None = None  # for more classes
    notes: tuple[str, ...] = ()
    deviance_name: str | None = None  # which deviance `metrics` has
    scale_name: str | None = None  # what the errors are of, if not the formula's left side
    counts: str | None = None  # the column of counts, if one was used
    has_trials: bool = False
    by: str | None = None
    groups: Mapping[Label, "Evaluation"] = field(default_factory=dict)  # for each value of `by`
    has_offset: bool = False  # which the measures of what is explained then allow for
    amounts: Mapping[str, Any] | None = None  # the columns of `deciles`, for a mean
    class_shares: Mapping[str, Any] | None = None  # observed and predicted, of over two classes

    @property
    def lead(self) -> str:
        """The name of the metric that best suits the model."""
        if self.confusion:
            return "auc"
        if self.deviance_name == "Gaussian":  # whose deviance is the squared error
            return "rmse"
        return next(x for x in ("pinball", "deviance_explained", "rmse") if x in self.metrics)

    def deciles(self) -> "pl.DataFrame":
        """Return the mean `observed` and `predicted` in each tenth, from the highest prediction.

        With an exposure, these are tenths of it, and the means are for one unit of it.
        """
        return frame(self.decile_columns())

    def decile_columns(self) -> dict[str, Any]:
        """Return the columns of `deciles`, without loading Polars."""
        if self.roc:
            return events_by_decile(self.roc)
        if self.amounts is None:
            raise BetahatError(
                "Deciles need predictions of a mean, or of two classes that both occur. See "
                "`metrics` instead."
            )
        return dict(self.amounts)

    def verdict(self) -> list[str]:
        """Say what a family's predictors explain, and whether predictions are right on average."""
        metrics, sentences = self.metrics, []
        yardstick = "the offset alone" if self.has_offset else "one mean for all rows"
        for name, loss in (("deviance_explained", "deviance"), (_BEYOND, "squared error")):
            is_repeat = name == "deviance_explained" and self.lead == "rmse"  # of an R²
            if name in metrics and not (self.confusion or is_repeat):
                if (share := metrics[name]) > 0:
                    shown = f"{number(100 * share, 3)}% of the {loss}"
                    sentences.append(f"The model explains {shown} left by {yardstick}.")
                elif share <= 0:
                    sentences.append(f"By its {loss}, the model does no better than {yardstick}.")
                break
        if not self.confusion and np.isfinite(gini := metrics.get("gini", np.nan)):
            sentences.append(f"Its Gini is {gini:.2f}, where ranking rows at random gives 0.")
        if _MEANS[0] in metrics:
            observed, predicted = (number(metrics[name], 4) for name in _MEANS)
            sentences.append(f"The mean predicted is {predicted}, against {observed} observed.")
        return sentences

    def by_group(self) -> "pl.DataFrame":
        """Return a row for each value of `by`, with `nobs` and the metrics.

        Two classes also have the `observed` rate of events and the mean `predicted` probability.
        """
        return frame(self.group_columns())

    def group_columns(self) -> dict[str, Any]:
        """Return the columns of `by_group`, without loading Polars."""
        if self.by is None:
            raise BetahatError("This evaluation has no groups. Pass by= to evaluate.")
        each, labels = list(self.groups.values()), list(self.groups)
        columns: dict[str, Any] = {"nobs": [own.nobs for own in each]}
        if bins := [own.calibration.sums for own in each if own.calibration]:
            columns["observed"] = [float(own.events.sum() / own.rows.sum()) for own in bins]
            columns["predicted"] = [float(own.expected.sum() / own.rows.sum()) for own in bins]
        columns |= {name: [own.metrics[name] for own in each] for name in self.metrics}
        if any(isinstance(label, str) for label in labels):
            labels = list(map(label_text, labels))
        return with_groups({self.by: labels}, columns)

    def group_grids(self) -> list[Grid]:
        """Return the table of groups to show, if there are any."""
        if self.by is None:
            return []
        first, *others = self.group_columns().items()
        hidden = _NOT_SHOWN_BY_GROUP | ({"r_squared"} if self.has_offset else set())
        if self.confusion:
            hidden |= _NOT_SHOWN_FOR_CLASSES
        elif self.lead == "deviance_explained":
            hidden |= _NOT_SHOWN_FOR_FAMILIES
        shown = [first, *(pair for pair in others if pair[0] not in hidden)]
        return [Grid(dict(shown), f"By {self.by}")]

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
        if dropped and self.counts:
            dropped = f" by their counts, with {counted(self.n_dropped, 'row')} of data left out"
        if missing := dropped_fact(self.notes):  # any others that are left out have a note
            dropped = " by their counts" * bool(self.counts) + missing
        facts, notes = [("Rows", f"{self.nobs:,}{dropped}")], printed(self.notes)
        facts += measure_facts(self.scale_name, self.deviance_name)
        lines = self._lines()
        first = [self.lead, *(() if self.confusion else ["gini"]), *_MEANS]
        leading = [lines.pop(name) for name in first if name in lines]
        grids = [*self._balance_grids(), *self.group_grids()]
        if self.confusion is None:
            return Summary(title, [*facts, *leading], grids, list(lines.values()), notes)
        shown = self.confusion.summary()
        del lines["error_rate"]  # the matrix gives it beside that of guessing
        closing = [*shown.closing, *lines.values()]
        grids = [*shown.grids, *grids]
        return Summary(title, [*facts, *shown.facts[1:], *leading], grids, closing, notes)

    def _lines(self) -> dict[str, tuple[str, str]]:
        """Return the title and the text of each metric that has a line of its own."""
        metrics = self.metrics
        titles = {name: METRICS[name].short_title for name in metrics if name in METRICS}
        titles |= {name: title for name, (title, _) in MEASURES.items()} | _OTHER_TITLES
        texts = {
            name: number(metrics[name]) if name in METRICS else number(metrics[name], 4)
            for name in titles
            if name in metrics
        }
        if self.roc:
            texts["auc"] = dict(self.roc.summary().facts)["AUC"]
        elif self.class_aucs:
            texts["auc"] += " (mean of each class against the rest)"
        remarks: dict[str, list[str]] = {"deviance": [], "deviance_explained": []}
        if self.has_trials:
            remarks["deviance"].append("of the rows' totals, per trial")
            remarks["deviance_explained"].append("of single trials, not of the rows' totals")
        if self.has_offset:
            texts.pop("r_squared", None)  # which would credit the model with its offset
            remarks["deviance_explained"].append("against the offset alone")
        for name, own in remarks.items():
            if own and name in texts:
                texts[name] += f" ({'; '.join(own)})"
        return {name: (titles[name], text) for name, text in texts.items()}

    def _balance_grids(self) -> list[Grid]:
        """Return the table that sets predicted beside observed, if there is one."""
        if self.roc:
            gains, columns = self.roc.deciles(), {}
            for name, column in gains.columns.items():
                columns[name] = column
                if name == "rate":
                    columns["predicted"] = self.decile_columns()["predicted"]
            return [replace(gains, columns=columns)]
        if self.amounts:
            means = "Rates per unit of exposure" if "exposure" in self.amounts else "Means"
            return [Grid(self.amounts, f"{means} by decile, from the highest predictions down")]
        return [Grid(self.class_shares, "Share of each class")] if self.class_shares else []


def measure_facts(scale_name: str | None, deviance_name: str | None) -> list[tuple[str, str]]:
    """Return a summary's lines on the scale of the errors and on their deviance, if any."""
    named = {"Scale": scale_name, "Deviance": deviance_name}
    return [(title, name) for title, name in named.items() if name]
