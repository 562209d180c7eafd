"""Find every fold's coefficients together, where that gives what refitting would."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from betahat import engine
from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import BetahatError
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.design.subsets import has_fixed_span
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.linalg.cholesky import OrderedCholesky
from betahat.resampling.interfaces import FoldFits, Partition, Refit
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.solvers.basis import factor_if_plain
from betahat.solvers.cholesky_steps import Cholesky
from betahat.solvers.newton import Points, minimize

_NUMBERS_PER_FOLD = 8  # that a step holds for each row


def least_squares_by_fold(rows: Rows, folds: Partition) -> dict[int, Floats]:
    """Solve each fold's least squares from the other folds' cross-products, in one pass."""
    if not _can_solve_together(rows, folds):
        return {}
    design = rows.design
    with_response = rows.map_blocks(Block.with_response)
    solved = {}
    for fold, found in _factored(
        with_response, folds, lambda block: block.total_weight, response=True
    ):
        solved[fold] = -found.explaining_last[:-1]
        solved[fold][: len(design.layout.unit)] += design.response_centre
    return solved


def leave_one_out_errors(model: LinearModel, block: Block) -> Floats:
    """Return each row's error under least squares without it; NaN where a refit must tell."""
    leverages = model.basis.apply(block).quadratic(model.wald.inverse_information)
    if block.weights is not None:
        leverages *= block.weights
    leverages[leverages >= tolerances.LEAVE_ONE_OUT_LEVERAGE] = np.nan
    return np.asarray(model.residuals(block)[0] / (1 - leverages))


def glm_by_fold(rows: Rows, folds: Partition, refit: Refit) -> FoldFits | None:
    """Step all folds at once from the fit to all rows, each with its own Hessian at that start."""
    if not _can_solve_together(rows, folds):
        return None
    try:
        whole = refit(rows)
    except BetahatError:
        return None
    assert has_coefficients(whole)
    if rows.design.roles.trials and whole.family.means[1] != 1:
        return None  # refitting says that this family takes no trials
    has_own_theta = whole.family.estimates_parameter
    if whole.limit or not whole.basis.is_plain or has_own_theta or not whole.dispersion > 0:
        return None
    start, likelihood = whole.centred[0], whole.family_likelihood
    is_counted = rows.design.n_classes or rows.design.roles.trials
    needs_counts = not (whole.family.estimates_dispersion or is_counted)
    if needs_counts and rows.reduce(partial(_n_fractions, likelihood)):
        return None  # refitting says whether the family takes them

    def information(block: Block) -> Floats | None:
        return times(likelihood.scores(block, start, None).information, block.counts)

    hessians = dict(_factored(rows, folds, information, response=False))
    most = tolerances.FOLD_INFLATION * whole.wald.inverse.diagonal()
    held = np.array([k for k, c in hessians.items() if (c.compact_inverse.diagonal() < most).all()])
    if not len(held):
        return None
    reduce = rows.reserve(_NUMBERS_PER_FOLD * folds.size).cached_reduce()

    def evaluate(problems: Ints, coef: Floats, curved: Bools) -> Points:
        summarize = partial(_derivatives, likelihood, folds, held[problems], coef, curved)
        loss, gradient, grams = reduce(summarize)
        return Points(loss, gradient, [gram.matrix() for gram in grams])

    factors = [hessians[fold] for fold in held]
    ends = minimize(
        evaluate,
        Cholesky("when_stale", factors, exact=likelihood.is_exact),
        np.tile(start, (len(held), 1)),
        np.sqrt(factors[-1].squares / whole.dispersion / whole.nobs),
        tolerance=tolerances.FOLD_STEP,
        final_hessian=False,
        convex=likelihood.is_convex,
        stall=tolerances.SEPARATION_STALL,
        unit=whole.dispersion,
    )
    solved = dict(zip(held[ends.converged].tolist(), ends.coef[ends.converged], strict=True))
    return FoldFits(replace(whole.with_wald(None), centred=np.zeros_like(whole.centred)), solved)


def _n_fractions(likelihood: FamilyLikelihood, block: Block) -> int:
    y = likelihood.response(block)
    return int(np.count_nonzero(y != np.floor(y)))


def _can_solve_together(rows: Rows, folds: Partition) -> bool:
    """Whether every fold has the same columns, and all their cross-products fit in memory."""
    design = rows.design
    values = folds.size * design.width * len(design.layout.places)
    are_few = folds.size <= tuning.FOLD_SHORTCUT_FOLDS and 0 < values <= tuning.FOLD_SHORTCUT_VALUES
    return are_few and has_fixed_span(design)


@np.errstate(invalid="ignore", over="ignore")
def _derivatives(
    likelihood: FamilyLikelihood,
    folds: Partition,
    held: Ints,
    coef: Floats,
    curved: Bools,
    block: Block,
) -> tuple[Floats, Floats, tuple[Any, ...]]:
    """Return the loss, gradient and any Hessian over the training rows of each `held` fold."""
    outcomes, own = likelihood.outcomes(block), folds.folds_of(block.batch)
    column = held.astype(np.min_scalar_type(folds.size - 1))[:, None]
    total_weight: Any = own < column if folds.is_forward else own != column
    total_weight = times(total_weight, outcomes.total_weight)
    loss, scores, information = likelihood.terms(
        outcomes._replace(total_weight=total_weight), block.dot(coef)
    )
    grams = (
        likelihood.hessian(block, information[k], total_weight[k]) for k in np.flatnonzero(curved)
    )
    return loss, -block.tdot(np.multiply(scores, total_weight, out=scores)), tuple(grams)


def _factored(
    rows: Rows, folds: Partition, weigh: Callable[[Block], Floats | None], response: bool
) -> Iterator[tuple[int, OrderedCholesky]]:
    """Factor the cross-products of each fold's training rows, where they are well conditioned."""

    def products(block: Block) -> dict[int, Any]:
        weights = weigh(block)
        return {
            fold: block.take(own).gram(None if weights is None else weights[own])
            for fold, own in folds.split(block)
        }

    found = rows.reduce(products)
    grams = [found.get(fold) for fold in range(folds.size)]
    # Sums of the other folds, since taking one from the total could cancel.
    before = [None, *accumulate(grams, engine.merge)]
    after = [*reversed(list(accumulate(reversed(grams), engine.merge))), None]
    for fold in range(folds.size):
        gram = engine.merge(before[fold], None if folds.is_forward else after[fold + 1])
        if gram is None or not gram.total_weight > 0:
            continue
        if factors := factor_if_plain(rows.design, gram.matrix(), gram.total_weight, response):
            yield fold, factors
