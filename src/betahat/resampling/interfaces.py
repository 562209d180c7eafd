"""What a model may offer to be tuned, cross-validated and selected faster than by refitting.

Each shortcut gives what refitting would. A model's `registry.Entry` lists those that it has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base.arrays import Floats, Ints, rows_by_code
from betahat.base.errors import BetahatError
from betahat.design import Block, Rows
from betahat.results.model import Model
from betahat.sources import Batch

Refit: TypeAlias = Callable[[Rows], Model]
Subset: TypeAlias = frozenset[int]  # places in a design's terms


class TuningPath(NamedTuple):
    """How one fit predicts at many values of a tuning parameter."""

    value_to_fit: Callable[[Sequence[Any]], Any]  # the value whose fit serves all of these
    # Given that fit, a block and the values: for each, a classifier's `decide`, or else `score`.
    predict: Callable[[Any, Block, Sequence[Any]], Floats]


class Tuning(NamedTuple):
    """The option that sets how flexible a model is."""

    name: str
    larger_is_simpler: bool
    path: TuningPath | None = None
    # Given its value, or None: whether the model may choose by cross-validation of its own.
    is_chosen: Callable[[Any], bool] = lambda value: True


class Partition(NamedTuple):
    """Rows' folds, numbered from 0. It is small enough to send to a cluster."""

    size: int
    folds_of: Callable[[Batch], Ints]
    is_forward: bool  # a fold is predicted from the earlier ones, and not from all the others

    def split(self, block: Block) -> list[tuple[int, Ints]]:
        """List each fold that occurs in a block, with its rows."""
        return rows_by_code(self.folds_of(block.batch))


class FoldFits(NamedTuple):
    """The fits of one linear equation to the training rows of some folds."""

    model: Model  # turns an offset into a prediction, as all its own coefficients are zero
    centred: Mapping[int, Floats]  # each fold's coefficients

    def as_offsets(self, block: Block, folds: Partition) -> Block:
        """Put each row's out-of-fold linear predictor in place of its columns and offset."""
        coef = np.array([self.centred.get(k, np.zeros(block.width)) for k in range(folds.size)])
        eta = block.dot(coef)[folds.folds_of(block.batch), np.arange(len(block))]
        if block.offset is not None:
            eta += block.offset
        return replace(block, dense=block.dense[:1], places=block.places[:1], coded=(), offset=eta)


class Score(NamedTuple):
    """How well a model of some terms fits, and how many coefficients that takes."""

    deviance: float  # NaN if it could not be fitted
    rank: int
    minus_2_log_lik: float  # up to a constant
    separated: bool = False  # whether it tells the classes apart without error

    def criterion(self, penalty: float) -> float:
        """Return AIC or BIC, up to a constant, given what each coefficient costs."""
        return self.minus_2_log_lik + penalty * self.rank


# Fits the training rows of many folds together. Those that it leaves out, such as one that loses a
# level or is separated, are refitted.
FoldSolver: TypeAlias = Callable[[Rows, Partition, Refit], FoldFits | None]
# Scores some subsets, given the one of them that each differs from by at most one term.
SubsetScorer: TypeAlias = Callable[[Subset, Sequence[Subset]], list[Score]]
# Makes one for some rows, given what a coefficient costs.
SubsetScoring: TypeAlias = Callable[[Rows, Refit, float], SubsetScorer]
# Given what each term needs, and the terms that every model has: the best subset of each rank.
SubsetSearch: TypeAlias = Callable[[Rows, Sequence[Subset], Subset], dict[Subset, Score]]


def no_likelihood(culprit: str) -> BetahatError:
    """Make the error for scoring subsets of a model that has no AIC."""
    return BetahatError(
        f"Selection by AIC or BIC needs a likelihood, and there is none for {culprit}. Choose "
        "among formulas with compare."
    )
