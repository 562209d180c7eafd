"""Estimate a model's error on new rows by holding out folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.assess.candidates import Candidate, candidate_of
from betahat.assess.cross_validation.fold_metrics import (
    RepeatResult,
    count_unscored,
    estimates_of,
    metric_notes,
)
from betahat.assess.cross_validation.out_of_fold import CvResult, CvTask, run
from betahat.assess.cross_validation.setup import CvSetup, open_setup
from betahat.assess.deviance import own_deviance_name
from betahat.assess.evaluation import OFFSET_CREDITED, original_scale_name
from betahat.assess.evaluation_result import Evaluation, measure_facts
from betahat.assess.metric_sums import ClassificationSums
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import BetahatError, DataError, counted, require_flag, require_share, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.base.notes import dropped_fact, printed
from betahat.metrics.calibration import Calibration, equal_edges
from betahat.metrics.confusion_matrix import Confusion, Costs
from betahat.metrics.roc_curve import Roc
from betahat.models.specs import Estimator, Spec
from betahat.resampling.seeds import Rng
from betahat.resampling.splitting import Splitting
from betahat.results.back_transform import Scale

if TYPE_CHECKING:
    import polars as pl

_POOLED = (
    "This curve and its AUC are of the out-of-fold predictions pooled over the folds. The AUC of "
    "the cross-validation itself is the mean of the folds' own."
)
_POOLED_WITHOUT_AUC = (
    "This curve is of the out-of-fold predictions pooled over the folds. Some folds hold only one "
    "class, which biases it downwards, so it is given no AUC."
)


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Displayed):
    """A model's errors on held-out rows; see `cross_validate`."""

    formula: str
    spec: Spec
    metrics: Mapping[str, float]
    std_errors: Mapping[str, float]  # NaN for a metric of pooled predictions
    nobs: int
    n_held_out: int  # fewer than `nobs` with time=, whose first span is only trained on
    n_unscored: int  # held-out rows scored by the model with no predictors, in the worst repeat
    folds: str  # in words
    classes: tuple[Label, ...]  # empty for a numeric response
    positive: Label | None
    positive_is_guess: bool  # it was chosen only by alphabetical order
    repeat_results: Sequence[RepeatResult]
    fold_names: Sequence[Label]
    predictions: "pl.DataFrame | None"
    notes: tuple[str, ...]
    deviance_name: str | None  # which deviance `metrics` has
    scale_name: str | None = None  # what the errors are of, if not the formula's left side
    threshold: float | None = None  # as the user gave it
    weights: str | None = None  # the column that the errors are averaged with

    @classmethod
    def of(cls, setup: CvSetup, candidate: Candidate, result: CvResult) -> "CrossValidation":
        """Compute the metrics from a candidate's held-out results."""
        repeat_results, folds, classes = result.repeat_results, setup.folds, setup.classes
        found = estimates_of(repeat_results)
        names: Sequence[Label] = folds.labels or range(1, len(folds.held) + 1)
        in_units = original_scale_name(setup.design.response.expr, is_quantile="pinball" in found)
        return cls(
            formula=candidate.formula,
            spec=candidate.spec,
            metrics={name: pair[0] for name, pair in found.items()},
            std_errors={name: pair[1] for name, pair in found.items()},
            nobs=int(setup.rows.census.nobs),
            n_held_out=int(repeat_results[0].pooled.nobs),
            n_unscored=count_unscored(repeat_results),
            folds=folds.description,
            classes=classes,
            positive=classes[setup.event] if len(classes) == 2 else None,
            positive_is_guess=setup.positive_is_guess,
            repeat_results=repeat_results,
            fold_names=names,
            predictions=_predictions(setup, repeat_results),
            notes=(*setup.notes, *result.warnings, *metric_notes(repeat_results)),
            deviance_name=setup.deviance_name if "deviance" in found else None,
            scale_name=in_units if setup.scale == "original" else None,
            weights=setup.design.roles.weights,
        )

    @cached_property
    def roc(self) -> Roc | None:
        """For two classes, the ROC curve of the first repeat's pooled out-of-fold probabilities.

        Its AUC is NaN if some fold holds only one class, since pooling then biases it.
        """
        sums = self.repeat_results[0].pooled.sums
        if not isinstance(sums, ClassificationSums):
            return None
        if (roc := sums.roc(self.classes, self._event, self.positive_is_guess)) is None:
            return None
        if self.repeat_results[0].every_fold_has_auc:
            return replace(roc, notes=(_POOLED,))
        return replace(roc, auc=np.nan, notes=(_POOLED_WITHOUT_AUC,))

    @cached_property
    def calibration(self) -> Calibration | None:
        """For two classes, how well the first repeat's out-of-fold probabilities come true."""
        if (roc := self.roc) is None:
            return None
        return Calibration.of_scores(roc.negatives, roc.positives, equal_edges(), roc.positive)

    @property
    def confusion(self) -> Confusion | None:
        """For classes, the confusion matrix of the first repeat's out-of-fold predictions."""
        sums = self.repeat_results[0].pooled.sums
        if not isinstance(sums, ClassificationSums):
            return None
        return sums.confusion(self.classes, self._event, self.threshold)

    @property
    def has_offset(self) -> bool:
        """Whether the formula has an offset, which `r_squared` credits to the model."""
        return "offset(" in self.formula.replace(" ", "")

    @property
    def _event(self) -> int:
        return 0 if self.positive is None else self.classes.index(self.positive)

    def as_evaluation(self) -> Evaluation:
        """Present the out-of-fold predictions as `evaluate` does those of one fit."""
        metrics, roc, confusion = dict(self.metrics), self.roc, self.confusion
        if confusion:
            metrics["null_error_rate"] = confusion.null_error_rate
        if roc and confusion:
            metrics |= Costs().rates(confusion) | {"auc": roc.auc, "gini": roc.gini, "ks": roc.ks}
        if self.calibration:
            size, events, expected = (x.sum() for x in self.calibration.sums[:3])
            metrics |= {"mean_observed": events / size, "mean_predicted": expected / size}
        return Evaluation(
            model=repr(self.spec),
            formula=self.formula,
            nobs=self.n_held_out,
            n_dropped=0,
            on_training_rows=False,
            metrics=metrics,
            confusion=confusion,
            roc=roc,
            calibration=self.calibration,
            notes=roc.notes if roc else (),
            deviance_name=self.deviance_name,
            scale_name=self.scale_name,
            has_offset=self.has_offset,
        )

    def tidy(self) -> "pl.DataFrame":
        """Return a Polars frame of `metric`, `estimate` and `std_error`."""
        return frame(self.tidy_columns())

    def tidy_columns(self) -> dict[str, Any]:
        """Return the columns of `tidy`, without loading Polars."""
        return {
            "metric": list(self.metrics),
            "estimate": list(self.metrics.values()),
            "std_error": list(self.std_errors.values()),
        }

    def by_fold(self) -> "pl.DataFrame":
        """Return a row for each `repeat` and `fold`, with a column for each metric."""
        repeat_results, names = self.repeat_results, list(self.fold_names)
        if len(names) != len(repeat_results[0].fold_weights):
            raise BetahatError("There are too many folds to list. Pass predictions=True.")
        repeats = np.repeat(np.arange(len(repeat_results)) + 1, len(names))
        values = {
            k: np.concatenate([one.by_fold[k] for one in repeat_results])
            for k in repeat_results[0].by_fold
        }
        return frame({"repeat": repeats, "fold": names * len(repeat_results), **values})

    def facts(self, n_unscored: Mapping[str, int] | None = None) -> list[tuple[str, str]]:
        """Return the lines above the summary's table; `n_unscored` is for several models."""
        unscored = n_unscored or {"": self.n_unscored}
        facts = row_facts(self.nobs, self.n_held_out, unscored, dropped_fact(self.notes))
        facts.append(("Folds", self.folds))
        if self.weights:
            facts.append(("Errors", f"weighted by {self.weights}"))
        if self.positive is not None:
            facts.append(("Positive class", label_text(self.positive)))
        if self.threshold is not None:
            facts.append(("Threshold", f"{self.threshold:.6g}"))
        if not np.isnan(self.metrics.get("auc", np.nan)):
            facts.append(("AUC", "mean over folds, not pooled"))
        return facts + measure_facts(self.scale_name, self.deviance_name)

    def summary(self) -> Summary:
        """Describe the folds and the metrics."""
        title = f"Cross-validation of {self.spec!r}: {self.formula}"
        notes = [
            *self.notes,
            *[OFFSET_CREDITED] * (self.has_offset and "r_squared" in self.metrics),
        ]
        return Summary(title, self.facts(), [Grid(self.tidy_columns())], (), printed(notes))


@checks_keywords
def cross_validate(
    formula: str,
    data: object,
    model: str | Spec | Estimator = "auto",
    *,
    folds: int | str = 10,
    repeats: int = 1,
    groups: str | None = None,
    time: str | None = None,
    scale: Scale = "response",
    threshold: float | None = None,
    cost_fp: float | None = None,
    cost_fn: float | None = None,
    predictions: bool = False,
    rng: Rng = 0,
    **options: Any,
) -> CrossValidation:
    """Estimate a model's error on new rows, as refitting it without each fold would.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``. `.` leaves out the columns named below.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    model : str, Spec or scikit-learn estimator
        As in `fit`. "select" repeats the search of `select` inside each fold.
    folds : int, "loo" or str
        A number of shuffled folds, stratified for classes; "loo" to leave out one row, or one
        group, at a time; or a column that gives each row's fold.
    repeats : int
        How many times to shuffle. Standard errors do not shrink with it.
    groups : str, optional
        A column whose equal values stay in one fold; by default, the model's `cluster`, or its
        random factor with the fewest levels.
    time : str, optional
        A column of numbers or dates. Each fold is then predicted from earlier rows only.
        With `groups`, each group is held out whole, in the fold in which it first appears.
    scale : {"response", "original"}
        For log(y) and the like, "original" judges predictions of y, smeared within each fold.
    threshold, cost_fp, cost_fn : float, optional
        With two classes, call a row positive above this probability, and not above 0.5. Any of
        them adds sensitivity and the other rates to the metrics, and costs add the mean `cost`.
    predictions : bool
        Keep the out-of-fold predictions, as the Polars frame `predictions`.
    rng : int or numpy.random.Generator
        Seeds the shuffle.
    **options
        Passed to the model. `positive` names the event for any classifier.

    Returns
    -------
    CrossValidation

    Examples
    --------
    >>> import betahat as bh
    >>> round(bh.cross_validate("mpg ~ horsepower", "example:auto", folds="loo").metrics["mse"], 2)
    24.23
    """
    require_flag("predictions", predictions)
    if threshold is not None:
        require_share("threshold", threshold, ends=True)
    costs = Costs(cost_fp, cost_fn)
    splitting = Splitting(folds, repeats, groups, time, rng)
    wanted = candidate_of(formula, model, options)
    with open_setup([wanted], data, splitting, options.get("positive"), scale=scale) as setup:
        if predictions and setup.rows.table.remote:
            raise DataError(
                "predictions=True would bring every row of a Dask or Spark frame to one machine. "
                "Leave it out, or collect the rows first."
            )
        classes = setup.classes
        if threshold is not None and len(classes) != 2:
            raise BetahatError("A threshold is for a response of two classes. Leave it out.")
        costs.require_positive(classes, setup.event, setup.positive_is_guess)
        (candidate,) = setup.candidates
        task = CvTask(setup, candidate, keep=predictions, by_own_deviance=True, threshold=threshold)
        (result,) = run(task)
        warn(*result.warnings)
        found = CrossValidation.of(setup, candidate, result)
    if threshold is not None or costs.are_given:
        found = _with_rates(replace(found, threshold=threshold), costs)
    return replace(found, deviance_name=own_deviance_name(found.spec) or found.deviance_name)


def _with_rates(found: CrossValidation, costs: Costs) -> CrossValidation:
    """Add the rates of each repeat's pooled predictions, averaged over the repeats."""
    matrices = (replace(found, repeat_results=[one]).confusion for one in found.repeat_results)
    each = [costs.rates(confusion) for confusion in matrices if confusion]
    rates = {name: float(np.mean([own[name] for own in each])) for name in each[0]}
    return replace(
        found,
        metrics={**found.metrics, **rates},
        std_errors={**found.std_errors, **dict.fromkeys(rates, np.nan)},
    )


def row_facts(
    nobs: float, n_held_out: float, n_unscored: Mapping[str, int], dropped: str = ""
) -> list[tuple[str, str]]:
    """Say how many rows were scored, and how many each named model could not predict."""
    rows = f"{nobs:,.0f}{' used' * bool(dropped)}"
    if n_held_out < nobs:
        rows += f", of which {n_held_out:,.0f} scored; the earliest are only trained on"
    facts = [("Rows", rows + dropped)]
    if any(n_unscored.values()):
        counts = [
            counted(n, "row") + (name and f" for {name}") for name, n in n_unscored.items() if n
        ]
        facts.append(
            ("Not predicted", f"{', '.join(counts)}; judged by the model with no predictors")
        )
    return facts


def _predictions(setup: CvSetup, repeat_results: Sequence[RepeatResult]) -> "pl.DataFrame | None":
    """Tabulate the out-of-fold predictions, if they were kept."""
    if not repeat_results[0].pooled.kept:
        return None
    import polars as pl

    folds, classes, counts = setup.folds, setup.classes, setup.design.roles.counts
    pieces = [(n, kept) for n, one in enumerate(repeat_results, 1) for kept in one.pooled.kept]
    values = np.hstack([kept.values for _, kept in pieces])
    observed = np.concatenate([kept.observed.y for _, kept in pieces])
    places = np.concatenate([kept.folds for _, kept in pieces]).astype(np.int64)
    columns: dict[str, Any] = {
        "row": np.concatenate([kept.rows for _, kept in pieces]),
        "repeat": np.concatenate([np.full(len(kept.rows), n) for n, kept in pieces]),
        "fold": pl.Series(folds.labels)[places] if folds.labels else places + 1 - folds.held[0],
        "truth": observed,
        "predicted": values[0],
    }
    if classes:
        labels = pl.Series(classes)
        columns["predicted"] = labels.gather(pl.Series(values[0], nan_to_null=True).cast(pl.Int64))
        columns["truth"] = observed if setup.design.roles.trials else labels[observed]
        columns |= {f"p_{label_text(x)}": p for x, p in zip(classes, values[1:], strict=True)}
    if counts or (classes and setup.design.roles.weights):
        columns["weight"] = np.hstack([np.asarray(x.observed.row_weights.total) for _, x in pieces])
    return pl.DataFrame(columns).sort("repeat", "row", maintain_order=True)
