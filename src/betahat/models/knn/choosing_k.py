"""Choose the number of neighbours by cross-validation, with one search in each fold for every k."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, DataError, counted, require_count
from betahat.base.keywords import as_list
from betahat.base.progress import track
from betahat.design import Block, Rows
from betahat.design.roles import amount
from betahat.models.knn.records import NeighborCurve, NeighborModel
from betahat.resampling.assign_folds import folds_of
from betahat.resampling.splitting import Splitting, tuning_folds

Neighbors: TypeAlias = int | Sequence[int] | Literal["auto"]

# Odd, so that two classes seldom tie.
_AUTO = (1, 3, 5, 7, 9, 11, 15, 21, 31, 45, 65, 101, 151, 201)


def checked(k: Neighbors) -> int | list[int] | Literal["auto"]:
    """Return one k, several distinct ones in order, or "auto"."""
    if isinstance(k, str) and k == "auto":
        return "auto"
    given = as_list(k, "k", limits.CANDIDATES)
    if isinstance(k, str) or not given:
        raise BetahatError(f"k must be a whole number, a list of them or 'auto', not {k!r}.")
    for value in given:
        require_count("k", value)
    distinct = sorted(set(map(int, given)))
    return distinct if len(distinct) > 1 else distinct[0]


def cross_validated(
    rows: Rows,
    fit: Callable[[Rows, int], NeighborModel],
    wanted: list[int] | Literal["auto"],
    splitting: Splitting,
) -> tuple[int, NeighborCurve]:
    """Return the best k, and each one's held-out error. A fold is scaled by its training rows."""
    folds, counts = tuning_folds(splitting, rows), rows.design.roles.counts
    assigned = replace(rows, table=folds.assigned(rows.table, 0))

    def training(fold: int) -> Rows:
        own = replace(rows, table=folds.training(assigned.table, fold, counts))
        # Leaving out a row's only copy leaves it with a count of zero.
        return own.where(lambda batch: np.asarray(amount(batch, counts)) > 0) if counts else own

    fewest = min(training(fold).recounted().census.nobs for fold in folds.held)
    ks = [k for k in _AUTO if k <= fewest] if wanted == "auto" else wanted
    if ks[-1] > fewest:
        raise DataError(
            f"k={ks[-1]} is more than the {counted(fewest, 'training row')} of a fold that "
            "chooses k. Leave it out of the list, or use k='auto'."
        )

    def held_out(fold: int) -> Floats:
        losses = partial(_losses, fit(training(fold), ks[-1]), ks)
        own = assigned.where(lambda batch: folds_of(batch) == fold)
        return own.reserve(len(ks) * (1 + rows.design.n_classes)).reduce(losses)

    sums = np.array([held_out(fold) for fold in track(folds.held, len(folds.held), "Choosing k")])
    errors = sums[:, 1:] / sums[:, :1]
    # As in `cross_validate`, folds count equally, but a row that is left out alone has its count.
    weights = sums[:, 0] if folds.kind == "loo" else np.ones(len(sums))
    means = np.average(errors, axis=0, weights=weights)
    variances = np.average((errors - means) ** 2, axis=0, weights=weights)
    std_errors = np.sqrt(variances / ((weights.sum() - 1) or np.nan))
    best = np.arange(len(ks))
    for losses in np.split(means, 2):
        best = best[losses[best] <= losses[best].min() * (1 + tolerances.TIED_ERRORS)]
    curve = NeighborCurve(np.array(ks), means[: len(ks)], std_errors[: len(ks)], folds.description)
    return ks[best[-1]], curve


def _losses(model: NeighborModel, ks: Sequence[int], block: Block) -> Floats:
    """Return the number of rows, and then the totals of their two losses at each k."""
    counts = np.ones(len(block)) if block.counts is None else block.counts
    return np.append(counts.sum(), model.losses(block, ks) @ counts)
