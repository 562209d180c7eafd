"""The metrics of each fold, and their means and standard errors over folds and repeats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from betahat import engine
from betahat.assess.deviance import INFINITE_DEVIANCE, UnitDeviance
from betahat.assess.metric_sums import (
    ClassificationSums,
    MetricSums,
    Observed,
    metrics_of,
    sum_metrics,
    without_log_underflows,
)
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError
from betahat.design import Encoding
from betahat.design.roles import amount
from betahat.metrics.catalog import METRICS
from betahat.resampling.assign_folds import folds_of
from betahat.sources import Batch

# A fold with more rows of a class leaves fewer to train on, so its scores for that class are low.
# An AUC that ranks rows from different folds together is therefore biased downwards.
NO_AUC = (
    "There is no AUC: too few folds hold rows of two classes, and pooling the predictions of such "
    "folds would bias it downwards."
)


class Predictions(NamedTuple):
    """Some out-of-fold predictions."""

    rows: Ints
    folds: Ints
    observed: Observed
    values: Floats


class FoldResult(NamedTuple):
    """The metric sums and counts of some held-out rows. Results merge element by element."""

    sums: MetricSums | None
    nobs: float
    n_unscored: float  # those of `nobs` that the model itself could not predict
    kept: list[Predictions]


class FoldScorer(NamedTuple):
    """Scores held-out rows. It is small enough to send to a cluster."""

    design: Encoding
    event: int
    deviance: UnitDeviance | None
    keep: bool = False
    threshold: float | None = None

    def observed(self, batch: Batch, design: Encoding | None = None) -> Observed:
        """Read the responses, transformed as the fold's own `design` learned, as for scale(y)."""
        roles = self.design.roles
        columns = (amount(batch, name) for name in (roles.weights, roles.counts, roles.trials))
        return Observed((design or self.design).outcome(batch), *columns)

    def score(
        self,
        batch: Batch,
        rows: Ints,
        observed: Observed,
        values: Floats,
        fallback: Floats | None = None,
    ) -> FoldResult:
        """Score the predictions `values` of some `rows` of a batch.

        Where a prediction is NaN, `fallback` takes its place. Without one, the row is only counted.
        """
        observed, unscored = observed.at(rows), np.isnan(values[0])
        if fallback is not None:
            values = np.where(unscored, fallback, values)
        if self.threshold is not None:
            probability = values[1 + self.event]
            predicted = np.where(probability.clip(0) > self.threshold, self.event, 1 - self.event)
            values = np.vstack([np.where(np.isnan(probability), np.nan, predicted), values[1:]])
        kept = []
        if self.keep:
            shown = without_log_underflows(values)
            kept = [Predictions(batch.row_numbers()[rows], folds_of(batch)[rows], observed, shown)]
        sums = sum_metrics(observed, values, self.event, self.deviance)
        nobs = len(rows) if observed.counts is None else observed.counts.sum()
        return FoldResult(sums, nobs, observed.nobs(unscored), kept)


@dataclass(frozen=True, eq=False)
class RepeatResult:
    """One repeat's results."""

    pooled: FoldResult
    by_fold: Mapping[str, Floats]  # NaN where a fold has no value
    fold_weights: Floats  # each fold's weight in a mean; zero if it has no rows
    is_leave_one_out: bool = False

    @classmethod
    def of(
        cls, folds: Sequence[FoldResult | None], is_leave_one_out: bool = False
    ) -> "RepeatResult":
        """Measure each fold."""
        pooled = _merged([each for each in folds if each])
        sums = [each and each.sums for each in folds]
        found = [metrics_of(each) if each else {} for each in sums]
        names = next(filter(None, found), {})
        by_fold = {name: np.array([each.get(name, np.nan) for each in found]) for name in names}
        if "auc" in by_fold and (is_leave_one_out or not _supports_auc(sums, by_fold["auc"])):
            by_fold["auc"][:] = np.nan
        sizes = np.array([each.total_weight if each else 0.0 for each in sums])
        return cls(pooled, by_fold, sizes if is_leave_one_out else np.sign(sizes), is_leave_one_out)

    @property
    def every_fold_has_auc(self) -> bool:
        """Whether each fold that has rows has an AUC of its own."""
        return not np.isnan(self.by_fold["auc"][self.fold_weights > 0]).any()

    def mean(self, metric: str, minus: "RepeatResult | None" = None) -> tuple[float, float]:
        """Return a metric's mean over the folds that have it, and the variance of that mean.

        With `minus`, it is the mean of the differences from another model on the same folds.
        """
        used = (self.fold_weights > 0) & ~np.isnan(self.by_fold[metric])
        if not used.any():
            return np.nan, np.nan
        size = self.pooled.nobs if self.is_leave_one_out else used.sum()
        with np.errstate(invalid="ignore"):
            values = self.by_fold[metric] - (0.0 if minus is None else minus.by_fold[metric])
            mean = np.average(values[used], weights=self.fold_weights[used])
            variance = np.average((values[used] - mean) ** 2, weights=self.fold_weights[used])
        return float(mean), float(variance / (size - 1)) if size > 1 else np.nan

    def estimates(self) -> dict[str, tuple[float, float]]:
        """Return each metric and its variance, which is NaN where predictions are pooled."""
        sums = self.pooled.sums
        assert sums is not None
        found = {name: self.mean(name) for name in self.by_fold}
        if isinstance(sums, ClassificationSums):
            return found
        if self.is_leave_one_out:  # `by_fold` may hold only a sample of the rows
            found |= {name: (getattr(sums.errors, name), found[name][1]) for name in ("mse", "mae")}
        return found | {"r_squared": (sums.errors.r_squared, np.nan)}


def over_repeats(found: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return a mean and its standard error. Repeats reuse the rows, so they do not shrink it."""
    mean, variance = np.mean(found, axis=0)
    return float(mean), float(np.sqrt(variance))


def estimates_of(repeat_results: Sequence[RepeatResult]) -> dict[str, tuple[float, float]]:
    """Return each metric with its standard error."""
    each = [one.estimates() for one in repeat_results]
    found = {name: over_repeats([one[name] for one in each]) for name in each[0]}
    if "mse" not in found:
        return found
    rmse = found["mse"][0] ** 0.5
    found["rmse"] = rmse, found["mse"][1] / (2 * rmse) if rmse else 0.0
    return {name: found[name] for name in METRICS if name in found}


def estimate_of(repeat_results: Sequence[RepeatResult], metric: str) -> tuple[float, float]:
    """Return the metric that models are to be chosen by, refusing an AUC that is undefined."""
    estimate, std_error = estimates_of(repeat_results)[metric]
    if metric == "auc" and np.isnan(estimate):
        raise BetahatError(f"{NO_AUC} Use fewer, larger folds, or by='brier_score'.")
    return estimate, std_error


def metric_notes(repeat_results: Sequence[RepeatResult]) -> list[str]:
    """Explain the estimates that are not plain, finite means over the folds."""
    notes, found = [], estimates_of(repeat_results)
    if not isinstance(repeat_results[0].pooled.sums, ClassificationSums):
        return [INFINITE_DEVIANCE] if "deviance" in found and np.isinf(found["deviance"][0]) else []
    if np.isnan(found["auc"][0]):
        notes.append(NO_AUC)
    elif not all(one.every_fold_has_auc for one in repeat_results):
        notes.append("Some folds hold only one class, so the AUC is the mean over the others.")
    if np.isinf(found["log_loss"][0]):
        notes.append("The log loss is infinite: some row's class was given a probability of 0.")
    return notes


def count_unscored(repeat_results: Sequence[RepeatResult]) -> int:
    """Count the held-out rows that the model could not predict, in the worst repeat."""
    return int(max(one.pooled.n_unscored for one in repeat_results))


def _supports_auc(sums: Sequence[MetricSums | None], aucs: Floats) -> bool:
    """Whether the folds that have an AUC hold at least half of the rows of the rarer classes."""
    sizes = {
        k: x.matrix.sum(axis=1) for k, x in enumerate(sums) if isinstance(x, ClassificationSums)
    }
    commonest = np.sum(list(sizes.values()), axis=0).argmax()
    rarer = np.array([size.sum() - size[commonest] for size in sizes.values()])
    return bool(rarer[~np.isnan(aucs[list(sizes)])].sum() >= rarer.sum() / 2)


def _merged(folds: Sequence[FoldResult]) -> FoldResult:
    """Merge by halves, since joining thousands of lists one by one is quadratic."""
    if len(folds) > 16:
        folds = [_merged(folds[: len(folds) // 2]), _merged(folds[len(folds) // 2 :])]
    merged: FoldResult = reduce(engine.merge, folds, FoldResult(None, 0, 0, []))
    return merged
