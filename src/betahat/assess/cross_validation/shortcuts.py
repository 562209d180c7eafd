"""Find every fold's coefficients together, where that gives what refitting would.

Folds that are left out of the answer, such as one that loses a level or is separated, are refitted.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from betahat import engine
from betahat.arrays import Floats, Ints
from betahat.assess.cross_validation.assign_folds import folds_of, rows_by_code
from betahat.assess.cross_validation.folds import Folds
from betahat.design import Block, Rows
from betahat.design.block import Coded, Gram, times
from betahat.errors import BetahatError
from betahat.linalg.cholesky import Orthogonal
from betahat.models.basis import factor_if_plain
from betahat.models.logit import fit_logit
from betahat.models.solvers.likelihood import Likelihood

_MOST_FOLDS = 256
_MOST_SUMMARY_VALUES = 2_000_000
# Steps are measured by their typical effect on the log odds, and must shrink at least this quickly.
_TOLERANCE = 1e-10
_SLOWEST_RATE = 0.7
_MOST_STEPS = 60
# A fold that inflates a variance more than this holds nearly all that is known of some term.
_MOST_INFLATION = 100


@dataclass(frozen=True, eq=False)
class ByFold:
    """A summary for each fold that has rows."""

    summaries: Mapping[int, Any]

    def merge(self, other: "ByFold") -> "ByFold":
        """Merge fold by fold."""
        mine, theirs = self.summaries, other.summaries
        return ByFold({**mine, **{k: engine.merge(mine.get(k), v) for k, v in theirs.items()}})


def split_by_fold(block: Block) -> Iterator[tuple[int, Ints]]:
    """Yield each fold that occurs in a block, with its rows."""
    folds = enumerate(rows_by_code(folds_of(block.batch)))
    return ((fold, rows) for fold, rows in folds if len(rows))


def can_solve_together(rows: Rows, folds: Folds) -> bool:
    """Whether no transform learns from the rows, and all folds' cross-products fit in memory."""
    design = rows.design
    values = folds.size * design.width * len(design.layout.places)
    return not design.state and folds.size <= _MOST_FOLDS and values <= _MOST_SUMMARY_VALUES


def least_squares_by_fold(rows: Rows, folds: Folds) -> dict[int, Floats]:
    """Solve each fold's least squares from the other folds' cross-products, in one pass."""
    design = rows.design
    with_response = rows.through(Block.with_response)
    solved = {}
    for fold, found in _factored(with_response, folds, lambda block: block.mass, response=True):
        solved[fold] = -found.combinations[:-1, -1]
        solved[fold][: len(design.layout.unit)] += design.response_centre
    return solved


def logit_by_fold(rows: Rows, folds: Folds, event: int) -> dict[int, Floats]:
    """Step all folds at once from the fit to all rows, each with its own Hessian at that start."""
    design = rows.design
    try:
        whole = fit_logit(rows, design.response.levels[event] if design.response.levels else None)
    except BetahatError:
        return {}
    if whole.limit or not whole.basis.is_plain:
        return {}
    start, likelihood = whole.centred[0], Likelihood(whole.class_to_equation)

    def variances(block: Block) -> Floats | None:
        return times(likelihood.binomial(block, start, None)[2], block.counts)

    hessians = dict(_factored(rows, folds, variances, response=False))
    most = _MOST_INFLATION * whole.unscaled.diagonal()
    moving = {k: start.copy() for k, c in hessians.items() if (c.inverse().diagonal() < most).all()}
    drifts = dict.fromkeys(moving, np.inf)
    reduce = rows.holding(4 * folds.size).replayer()
    solved = {}
    for _ in range(_MOST_STEPS):
        if not moving:
            break
        gradients = reduce(_gradients(moving, event, folds.kind == "forward"))
        for fold, gradient in zip(list(moving), gradients, strict=True):
            step = hessians[fold].solve(gradient)
            moving[fold] += step
            drift = float(np.sqrt(abs(step @ gradient) / design.census.nobs))
            rate, drifts[fold] = drift / drifts[fold], drift
            if drift <= _TOLERANCE or 0 < drift * rate <= _TOLERANCE:
                solved[fold] = moving.pop(fold)
            elif not rate <= _SLOWEST_RATE:
                del moving[fold]
    return solved


def _gradients(coef: Mapping[int, Floats], event: int, forward: bool) -> Callable[[Block], Floats]:
    """Return the pass that gives each fold's gradient over its own training rows."""
    held, against = np.array(list(coef), np.uint8)[:, None], -np.array(list(coef.values()))

    def gradients(block: Block) -> Floats:
        values = block.dot(against)
        if block.offset is not None:
            values -= block.offset
        with np.errstate(over="ignore"):
            np.exp(values, out=values)
        values += 1
        np.divide(1.0 if block.trials is None else block.trials, values, out=values)
        successes = block.y == event if block.trials is None else block.y
        np.subtract(successes.astype(np.float64), values, out=values)
        folds = folds_of(block.batch)
        values *= folds < held if forward else folds != held
        return block.tdot(values if block.counts is None else values * block.counts)

    return gradients


def _factored(
    rows: Rows, folds: Folds, weigh: Callable[[Block], Floats | None], response: bool
) -> Iterator[tuple[int, Orthogonal]]:
    """Factor the cross-products of each fold's training rows, where they are well conditioned."""

    def products(block: Block) -> ByFold:
        weights = weigh(block)
        return ByFold({fold: _gram(block, own, weights) for fold, own in split_by_fold(block)})

    found = rows.reduce(products).summaries
    grams = [found.get(fold) for fold in range(folds.size)]
    # Sums of the other folds, since taking one from the total could cancel.
    before = [None, *accumulate(grams, engine.merge)]
    after = [*reversed(list(accumulate(reversed(grams), engine.merge))), None]
    for fold in folds.held:
        gram = engine.merge(before[fold], None if folds.kind == "forward" else after[fold + 1])
        if gram is None or not gram.mass > 0:
            continue
        if factors := factor_if_plain(rows.design, gram.matrix(), gram.mass, response):
            yield fold, factors


def _gram(block: Block, rows: Ints, weights: Floats | None) -> Gram:
    coded = tuple(
        Coded(part.codes[rows], None if part.values is None else part.values[rows], part.places)
        for part in block.coded
    )
    some = replace(block, dense=block.dense.take(rows, axis=1), coded=coded)
    return some.gram(None if weights is None else weights[rows])
