"""Plain gradient descent, as a textbook gives it: from zero, on the user's own columns."""

from dataclasses import replace

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.errors import counted
from betahat.design import Block, Rows
from betahat.design.block import times, total
from betahat.families.loss import Objective
from betahat.models.glm.records import BinomialModel
from betahat.solvers.newton import Step


def with_plain_descent(model: BinomialModel, rows: Rows, step_size: float) -> BinomialModel:
    """Make a fit's history that of steps of `step_size` times the gradient of the mean log loss.

    The fit has found the minimum already, so it stays right if the descent never gets there.
    """
    design, least = model.design, model.deviance / 2
    objective = Objective(rows.cached_reduce(), model.likelihood)
    rate = step_size / (model.mle.weight_scale * rows.reduce(_total_weight))
    coef, steps, n_rises = np.zeros(design.width), list[Step](), 0
    while len(steps) <= limits.DESCENT_STEPS and n_rises < limits.DESCENT_RISES:
        loss, gradient, *_ = objective(design.to_centred(coef), False)
        if not np.isfinite(loss):
            break
        if steps and loss > steps[-1].loss:
            n_rises += 1
        steps.append(Step(loss, max(2 * (loss - least), 0.0), False, coef))
        if loss - least <= tolerances.DESCENT_LOSS * (1 + least):
            return _with_steps(model, steps)
        # Blocks hold centred columns, and this is the gradient for the columns as they were.
        gradient = gradient + design.column_centres * gradient[: len(design.layout.unit)].sum()
        coef = coef - rate * gradient
    cause = "is too small" if len(steps) > limits.DESCENT_STEPS and not n_rises else "overshoots"
    note = (
        f"Gradient descent had not converged after {counted(len(steps) - 1, 'step')}, so the "
        f"estimates are not the last in history, but the maximum found by Newton's method. "
        f"step_size={step_size:g} {cause}: change it, or scale() the predictors."
    )
    return _with_steps(model, steps).with_warning(note, kind="unconverged_descent")


def _with_steps(model: BinomialModel, steps: list[Step]) -> BinomialModel:
    return replace(model, parts=replace(model.parts, mle=replace(model.mle, steps=tuple(steps))))


def _total_weight(block: Block) -> float:
    return total(block.ones, times(block.total_weight, block.trials))
