"""Say why a likelihood with random effects or smooths has no maximum."""

from functools import partial

import numpy as np
from scipy import linalg, special

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, ConvergenceError, DataError, counted, listing
from betahat.design import Block, Rows
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import ResponseTotals
from betahat.solvers.maximum_likelihood import maximize
from betahat.solvers.reml.laplace_mode import Problem


def refuse_sampling_weights(
    rows: Rows, likelihood: FamilyLikelihood, tally: ResponseTotals
) -> None:
    """Refuse weights that cannot be precisions."""
    is_binary = likelihood.family.counts_events and not tally.n_not_binary
    if rows.design.roles.weights and (likelihood.event is not None or is_binary):
        raise BetahatError(
            "For classes, or counts that are all 0 or 1, weights= are sampling weights, which "
            "random terms and smooths cannot allow for. If they say how often a row occurred, "
            "use counts=. For a survey, use glm, with ns() for curves and cluster= for groups."
        )


def refuse_separation(
    rows: Rows, likelihood: FamilyLikelihood, constant: Floats, *, curves: bool = False
) -> None:
    """Name any terms whose coefficients have no finite estimate.

    Only directions that go unpenalised can run off, so a GLM on those alone tells. With `curves`,
    the smooths' penalties are taken to have vanished.
    """
    design, free = rows.design, rows
    for smooth in () if curves else design.smooths:
        lines = np.zeros((len(smooth.columns), design.width))
        own = linalg.null_space(smooth.root).T
        lines[: len(own), smooth.columns] = own
        free = free.map_blocks(partial(_with_replaced, np.array(smooth.columns), lines), len(lines))
    try:
        found = maximize(free, likelihood, constant)
    except ConvergenceError:
        return
    if found.separation:
        sizes = (
            np.abs(found.basis.to_design(found.separation.limit.direction[0])) * found.start.sizes
        )
        moving = sizes > tolerances.SEPARATING_SHARE * sizes.max()
        names = [own.name for own in design.layout.terms if moving[own.columns].any()]
        raise DataError(
            f"Separation: {listing(names)} can predict {counted(found.separation.n_rows, 'row')} "
            "perfectly, so some coefficients have no finite estimate. Merge levels, drop the term, "
            "or make a factor random: (1 | g)."
        ) from None


def refuse_perfect_fit(rows: Rows, deviance: float, tally: ResponseTotals) -> None:
    """Refuse classes that the groups or curves leave next to no doubt about."""
    design, share = rows.design, tally.mean
    null_deviance = 2 * tally.total_weight * (special.entr(share) + special.entr(1 - share))
    is_all_or_none = tally.squares == tally.total
    if is_all_or_none and deviance < tolerances.SEPARATED_DEVIANCE * null_deviance:
        names = [own.name for own in design.smooths] + [own.grouping.name for own in design.random]
        raise DataError(
            f"Separation: with {listing(list(dict.fromkeys(names)))}, every outcome is predicted "
            "perfectly, so variances and curves grow without limit. Drop a term or, if the outcome "
            "never varies within a group, fit one row for each group."
        )


def refuse_exact_fit(problem: Problem, mean_deviance: float) -> None:
    """Refuse a fit that leaves nothing from which to estimate a dispersion."""
    least = tolerances.LEAST_DISPERSION * problem.unit
    if problem.likelihood.family.estimates_dispersion and mean_deviance < least:
        raise DataError(
            "The terms fit the response exactly, so no dispersion is left to estimate. Check that "
            "no predictor is computed from it."
        )


def unsettled(likelihood: FamilyLikelihood) -> ConvergenceError:
    """Return the refusal for a fit that did not converge, for no cause that is certain."""
    family = likelihood.family
    if likelihood.meets_boundary:
        return ConvergenceError(
            f"The {family.link.name} link takes some means to the end of their range, where "
            f"Laplace's approximation fails. Use the {family.links[0]} link."
        )
    return ConvergenceError(
        "The fit did not converge. Outcomes may be all but separated, a column may have extreme "
        "values, or the link may not suit the data. Check for outliers, or simplify the terms."
    )


def _with_replaced(places: Ints, combinations: Floats, block: Block) -> Block:
    return block.with_replaced(places, block.dot(combinations))
