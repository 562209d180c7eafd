"""What holding out each fold once leaves behind, and the estimates made from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from betahat import engine
from betahat.arrays import Array, Floats, Ints
from betahat.assess.dealing import folds_of
from betahat.assess.marks import (
    REGRESSION_METRICS,
    ClassMarks,
    Marks,
    Truth,
    auc_of,
    mark,
    measure,
    without_tails,
)
from betahat.design import Design
from betahat.design.block import times
from betahat.design.census import amount
from betahat.sources import Batch


class Kept(NamedTuple):
    """Some out-of-fold predictions."""

    rows: Ints
    folds: Ints
    truth: Truth
    values: Floats


class Held(NamedTuple):
    """What became of some held-out rows. These merge element by element."""

    marks: Marks | None
    n_unscored: float
    unscored: list[Ints]  # their row numbers
    kept: list[Kept]


class Marker(NamedTuple):
    """How held-out rows are marked. It is small enough to send to a cluster."""

    design: Design
    event: int
    keep: bool = False
    skip: Ints | None = None  # rows that some other model cannot score

    def truth(self, batch: Batch, design: Design | None = None) -> Truth:
        """Read the responses, with what a fold's own `design` learned for them."""
        roles = self.design.roles
        mass = times(amount(batch, roles.weights), amount(batch, roles.counts))
        return Truth((design or self.design).outcome(batch), mass, amount(batch, roles.trials))

    def hold(self, batch: Batch, rows: Ints, truth: Truth, values: Floats) -> Held:
        """Mark the predictions `values` of some `rows` of a batch. NaN is no prediction."""
        truth, lost = truth.at(rows), np.isnan(values[0])
        if self.skip is not None:
            lost |= np.isin(batch.row_numbers()[rows], self.skip)
        kept = []
        if self.keep:
            shown = np.where(lost, np.nan, without_tails(values))
            kept = [Kept(batch.row_numbers()[rows], folds_of(batch)[rows], truth, shown)]
        if not lost.any():
            return Held(mark(truth, values, self.event), 0, [], kept)
        counts = amount(batch, self.design.roles.counts)
        n_lost = lost.sum() if counts is None else counts[rows[lost]].sum()
        marks = None if lost.all() else mark(truth.at(~lost), values[:, ~lost], self.event)
        return Held(marks, float(n_lost), [batch.row_numbers()[rows[lost]]], kept)


@dataclass(frozen=True, eq=False)
class Round:
    """One repeat's results."""

    pooled: Held
    by_fold: Mapping[str, Floats]  # NaN where a fold has no value
    shares: Floats  # of each fold in a mean; zero if it scored no row
    size: float  # the number of folds that the values stand for
    one_row_each: bool = False

    @classmethod
    def of(cls, held: Sequence[Held | None], nobs: float | None = None) -> "Round":
        """Measure each fold. `nobs` is given when leaving one row out at a time."""
        pooled = _merged([each for each in held if each])
        marks = [each and each.marks for each in held]
        found = [_measure_fold(each) if each else {} for each in marks]
        names = next(filter(None, found), {})
        by_fold = {name: np.array([each.get(name, np.nan) for each in found]) for name in names}
        if nobs is None:
            shares = np.array([bool(each) for each in marks], np.float64)
            return cls(pooled, by_fold, shares, float(shares.sum()))
        shares = np.array([_mass(each) if each else 0.0 for each in marks])
        return cls(pooled, by_fold, shares, nobs - pooled.n_unscored, one_row_each=True)

    def mean(self, values: Floats) -> tuple[float, float]:
        """Return the mean of a value for each fold, and the variance of that mean."""
        used = self.shares > 0
        with np.errstate(invalid="ignore"):
            mean = np.average(values[used], weights=self.shares[used])
            spread = np.average((values[used] - mean) ** 2, weights=self.shares[used])
        return float(mean), float(spread / (self.size - 1)) if self.size > 1 else np.nan

    def estimates(self) -> dict[str, tuple[float, float]]:
        """Return each metric and its variance, which is NaN where predictions are pooled."""
        marks = self.pooled.marks
        assert marks is not None
        found = {name: self.mean(values) for name, values in self.by_fold.items()}
        if isinstance(marks, ClassMarks):
            if np.isnan(found["auc"][0]):
                found["auc"] = auc_of(marks), np.nan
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


def metric_notes(rounds: Sequence[Round]) -> list[str]:
    """Explain the estimates of a classifier that are not plain means over the folds."""
    if not isinstance(rounds[0].pooled.marks, ClassMarks):
        return []
    notes = []
    if any(np.isnan(one.mean(one.by_fold["auc"])[0]) for one in rounds):
        notes.append("Some folds lack a class, so the AUC is that of pooled predictions.")
    if np.isinf(over_repeats([one.mean(one.by_fold["log_loss"]) for one in rounds])[0]):
        notes.append("The log loss is infinite: some row's class was given a probability of 0.")
    return notes


def unscored_rows(one: Round) -> Array:
    """Return the sorted numbers of the rows that got no prediction."""
    return np.unique(np.concatenate([np.arange(0), *one.pooled.unscored]))


def _measure_fold(marks: Marks) -> dict[str, float]:
    lacks_class = isinstance(marks, ClassMarks) and not marks.has_every_class
    return measure(marks, np.nan if lacks_class else None)


def _mass(marks: Marks) -> float:
    return marks.losses.nobs if isinstance(marks, ClassMarks) else marks.nobs


def _merged(held: Sequence[Held]) -> Held:
    """Merge by halves, since joining thousands of lists one by one is quadratic."""
    if len(held) > 16:
        held = [_merged(held[: len(held) // 2]), _merged(held[len(held) // 2 :])]
    merged: Held = reduce(engine.merge, held, Held(None, 0, [], []))
    return merged
