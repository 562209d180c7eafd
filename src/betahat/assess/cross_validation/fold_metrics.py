"""What holding out each fold once leaves behind, and the estimates made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from betahat import engine
from betahat.arrays import Floats, Ints
from betahat.assess.cross_validation.assign_folds import folds_of
from betahat.assess.metric_sums import (
    REGRESSION_METRICS,
    ClassMarks,
    Marks,
    Truth,
    mark,
    measure,
    without_tails,
)
from betahat.design import Design
from betahat.design.block import times
from betahat.design.census import amount
from betahat.errors import BetahatError
from betahat.sources import Batch

# A fold that holds more of a class leaves less of it to train on, so its scores run low: ranking
# rows of different folds against each other counts that against the model.
NO_AUC = (
    "There is no AUC: too few folds hold rows of two classes, and pooling the predictions of such "
    "folds would bias it downwards."
)


class Kept(NamedTuple):
    """Some out-of-fold predictions."""

    rows: Ints
    folds: Ints
    truth: Truth
    values: Floats


class Held(NamedTuple):
    """What became of some held-out rows. These merge element by element."""

    marks: Marks | None
    nobs: float
    n_unscored: float  # those that the model itself could not predict
    kept: list[Kept]


class Marker(NamedTuple):
    """How held-out rows are marked. It is small enough to send to a cluster."""

    design: Design
    event: int
    keep: bool = False

    def truth(self, batch: Batch, design: Design | None = None) -> Truth:
        """Read the responses, with what a fold's own `design` learned for them."""
        roles = self.design.roles
        mass = times(amount(batch, roles.weights), amount(batch, roles.counts))
        return Truth((design or self.design).outcome(batch), mass, amount(batch, roles.trials))

    def hold(
        self, batch: Batch, rows: Ints, truth: Truth, values: Floats, fallback: Floats | None = None
    ) -> Held:
        """Mark the predictions `values` of some `rows` of a batch.

        Where a prediction is NaN, `fallback` takes its place. Without one, the row is only counted.
        """
        truth, unscored = truth.at(rows), np.isnan(values[0])
        if fallback is not None:
            values = np.where(unscored, fallback, values)
        kept = []
        if self.keep:
            shown = without_tails(values)
            kept = [Kept(batch.row_numbers()[rows], folds_of(batch)[rows], truth, shown)]
        if (lost := np.isnan(values[0])).any():
            truth, values = truth.at(~lost), values[:, ~lost]
        marks = None if lost.all() else mark(truth, values, self.event)
        if (counts := amount(batch, self.design.roles.counts)) is None:
            return Held(marks, len(rows), int(unscored.sum()), kept)
        return Held(marks, counts[rows].sum(), counts[rows[unscored]].sum(), kept)


@dataclass(frozen=True, eq=False)
class Round:
    """One repeat's results."""

    pooled: Held
    by_fold: Mapping[str, Floats]  # NaN where a fold has no value
    shares: Floats  # of each fold in a mean; zero if it has no rows
    one_row_each: bool = False

    @classmethod
    def of(cls, held: Sequence[Held | None], one_row_each: bool = False) -> "Round":
        """Measure each fold."""
        pooled = _merged([each for each in held if each])
        marks = [each and each.marks for each in held]
        found = [measure(each) if each else {} for each in marks]
        names = next(filter(None, found), {})
        by_fold = {name: np.array([each.get(name, np.nan) for each in found]) for name in names}
        if "auc" in by_fold and (one_row_each or not _supports_auc(marks, by_fold["auc"])):
            by_fold["auc"][:] = np.nan
        if one_row_each:
            shares = np.array([_mass(each) if each else 0.0 for each in marks])
        else:
            shares = np.array([bool(each) for each in marks], np.float64)
        return cls(pooled, by_fold, shares, one_row_each)

    @property
    def every_fold_has_auc(self) -> bool:
        """Whether each fold that has rows has an AUC of its own."""
        return not np.isnan(self.by_fold["auc"][self.shares > 0]).any()

    def mean(self, metric: str, minus: "Round | None" = None) -> tuple[float, float]:
        """Return a metric's mean over the folds that have it, and the variance of that mean.

        With `minus`, it is the mean of the differences from another model on the same folds.
        """
        used = (self.shares > 0) & ~np.isnan(self.by_fold[metric])
        if not used.any():
            return np.nan, np.nan
        size = self.pooled.nobs if self.one_row_each else used.sum()
        with np.errstate(invalid="ignore"):
            values = self.by_fold[metric] - (0.0 if minus is None else minus.by_fold[metric])
            mean = np.average(values[used], weights=self.shares[used])
            spread = np.average((values[used] - mean) ** 2, weights=self.shares[used])
        return float(mean), float(spread / (size - 1)) if size > 1 else np.nan

    def estimates(self) -> dict[str, tuple[float, float]]:
        """Return each metric and its variance, which is NaN where predictions are pooled."""
        marks = self.pooled.marks
        assert marks is not None
        found = {name: self.mean(name) for name in self.by_fold}
        if isinstance(marks, ClassMarks):
            return found
        if self.one_row_each:  # the values may be those of a sample
            found |= {name: (getattr(marks, name), found[name][1]) for name in ("mse", "mae")}
        return found | {"r_squared": (marks.r_squared, np.nan)}


def over_repeats(found: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return a mean and its standard error. Repeats reuse the rows, so they do not shrink it."""
    mean, variance = np.mean(found, axis=0)
    return float(mean), float(np.sqrt(variance))


def estimates_of(rounds: Sequence[Round]) -> dict[str, tuple[float, float]]:
    """Return each metric with its standard error."""
    each = [one.estimates() for one in rounds]
    found = {name: over_repeats([one[name] for one in each]) for name in each[0]}
    if "mse" not in found:
        return found
    rmse = found["mse"][0] ** 0.5
    found["rmse"] = rmse, found["mse"][1] / (2 * rmse) if rmse else 0.0
    return {name: found[name] for name in REGRESSION_METRICS}


def estimate_of(rounds: Sequence[Round], metric: str) -> tuple[float, float]:
    """Return the metric that models are to be chosen by, refusing an AUC that there is none of."""
    estimate, std_error = estimates_of(rounds)[metric]
    if metric == "auc" and np.isnan(estimate):
        raise BetahatError(f"{NO_AUC} Use fewer, larger folds, or by='brier_score'.")
    return estimate, std_error


def metric_notes(rounds: Sequence[Round]) -> list[str]:
    """Explain the estimates of a classifier that are not plain means over the folds."""
    if not isinstance(rounds[0].pooled.marks, ClassMarks):
        return []
    notes, found = [], estimates_of(rounds)
    if np.isnan(found["auc"][0]):
        notes.append(NO_AUC)
    elif not all(one.every_fold_has_auc for one in rounds):
        notes.append("Some folds hold only one class, so the AUC is the mean over the others.")
    if np.isinf(found["log_loss"][0]):
        notes.append("The log loss is infinite: some row's class was given a probability of 0.")
    return notes


def count_unscored(rounds: Sequence[Round]) -> int:
    """Count the held-out rows that the model could not predict, in the worst repeat."""
    return int(max(one.pooled.n_unscored for one in rounds))


def _supports_auc(marks: Sequence[Marks | None], aucs: Floats) -> bool:
    """Whether the folds that have an AUC hold at least half of the rows of the rarer classes."""
    sizes = {k: x.matrix.sum(axis=1) for k, x in enumerate(marks) if isinstance(x, ClassMarks)}
    commonest = np.sum(list(sizes.values()), axis=0).argmax()
    rarer = np.array([size.sum() - size[commonest] for size in sizes.values()])
    return bool(rarer[~np.isnan(aucs[list(sizes)])].sum() >= rarer.sum() / 2)


def _mass(marks: Marks) -> float:
    return marks.losses.nobs if isinstance(marks, ClassMarks) else marks.nobs


def _merged(held: Sequence[Held]) -> Held:
    """Merge by halves, since joining thousands of lists one by one is quadratic."""
    if len(held) > 16:
        held = [_merged(held[: len(held) // 2]), _merged(held[len(held) // 2 :])]
    merged: Held = reduce(engine.merge, held, Held(None, 0, 0, []))
    return merged
