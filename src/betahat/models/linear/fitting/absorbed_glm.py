"""Maximise the likelihood of a generalised linear model with fixed effects, by Newton's method.

Each step is one pass. It holds the columns less their last regression on the effects, so the next
regression starts from there, and eliminating the effects from the Hessian cancels no digits.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.arrays import Floats
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.linalg.cholesky import Orthogonal, orthogonalize
from betahat.linalg.products import symmetric_product
from betahat.models.basis import Basis
from betahat.models.features import written_out
from betahat.models.linear.family_likelihood import FamilyLikelihood
from betahat.models.linear.fixed_effects import FixedEffects
from betahat.models.solvers.absorbing import (
    TOLERANCE,
    ByLevel,
    LevelEquations,
    Tabulation,
    tabulate,
)
from betahat.models.solvers.maximum_likelihood import LARGE_ROWS, Maximum, unsettled
from betahat.models.solvers.newton import Step
from betahat.models.solvers.start import Start
from betahat.models.solvers.within import absorb, explained_products, less_effects, with_columns

_MOST_PASSES = 200
# The mean square of the last step's effect on the linear predictor.
_SETTLED, _SETTLED_WHEN_LARGE = 1e-15, 1e-12
_RUNNING_OFF = 1e-11  # where steps no longer shrink quickly, as under separation
# Separation drains the Hessian, so it is declared sooner if rounding is amplified this much.
_RUNNING_OFF_WHEN_STRAINED, _STRAINED = 1e-6, 1e9
_LEAST_WEIGHT = 1e-150  # so that a level whose rows are all fitted perfectly can be solved for


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedMaximum(Maximum):
    """A maximum whose working columns are less their regression on the fixed effects."""

    # By level: that regression's effects, then the fixed effects that go with what it leaves.
    by_level: ByLevel
    first: FixedEffects  # of the first step, which found what the rows identify
    unit: float  # the decrement of a step that would count as large
    running: Floats | None = None  # the last step, if the estimates are on their way to infinity
    earlier: Orthogonal | None = None  # the curvature a step before that

    def working(self, rows: Rows) -> Rows:
        return rows.through(partial(_within, self.basis, self.by_level), 2 * self.basis.rank)

    @property
    def is_finite(self) -> bool:
        return self.running is None

    def limits(self, contrasts: Floats) -> Floats:
        if self.running is None:
            return np.zeros(len(contrasts))
        moves = contrasts @ self.running
        is_moving = np.abs(moves) > 1e-3 * np.abs(contrasts @ self.parameters)
        is_moving &= np.abs(moves) * self.start.sizes > 1e-4
        # What only the separated rows determine has a variance that grows with each step.
        assert self.curvature is not None and self.earlier is not None
        before, now = (
            ((contrasts @ own.inverse()) * contrasts).sum(axis=-1)
            for own in (self.earlier, self.curvature)
        )
        unmoved = np.where(now > 1.5 * before, np.nan, 0.0)
        return np.where(is_moving, np.copysign(np.inf, moves), unmoved)

    def fixed_effects(self) -> FixedEffects:
        """Return the effects that go with the centred columns."""
        values = [own @ np.append(-self.parameters, 1.0) for own in self.by_level]
        return self.first.with_values(values)

    def moved(self, slopes: Floats, effects: tuple[Floats, ...], share: float) -> "AbsorbedMaximum":
        """Take a share of a step."""
        by_level = tuple(own.copy() for own in self.by_level)
        for own, step in zip(by_level, effects, strict=True):
            own[:, -1] += share * step
        return replace(self, parameters=self.parameters + share * slopes, by_level=by_level)


class _Newton(NamedTuple):
    """A point, with its columns regressed on the effects anew, and the step from it."""

    point: AbsorbedMaximum
    slopes: Floats
    effects: tuple[Floats, ...]
    decrement: float


def maximize_absorbed(rows: Rows, likelihood: FamilyLikelihood, constant: Floats) -> Maximum:
    """Maximise the likelihood, given a constant that gives every row a possible mean."""
    first = absorb(rows.through(partial(_first_response, likelihood, float(constant[0]))))
    span, projection = first.solution.span, first.projection
    basis, mass = span.basis, span.mass
    to_working = basis.to_design(np.eye(basis.rank)).T
    by_level = tuple(
        np.column_stack([own[:, :-1] @ to_working, np.full(len(own), 0.0 if at else constant[0])])
        for at, own in enumerate(projection.effects)
    )
    sizes = np.sqrt(span.gram.diagonal()[:-1] / mass) / likelihood.eta_unit
    null_model = AbsorbedMaximum(
        Start(basis, np.zeros(basis.rank), sizes[basis.kept], sizes, None),
        basis,
        np.zeros(basis.rank),
        None,
        by_level=by_level,
        first=FixedEffects.of(first, 0.0),
        unit=mass * likelihood.eta_unit**2,
    )
    effects = tuple(own[:, -1] for own in projection.effects)
    step = _Newton(null_model, basis.to_working(first.solution.centred), effects, null_model.unit)
    return _descend(rows, likelihood, step)


def resume_absorbed(rows: Rows, likelihood: FamilyLikelihood, found: Maximum) -> Maximum:
    """Go on to the maximum from that of a similar likelihood."""
    assert isinstance(found, AbsorbedMaximum)
    still = tuple(np.zeros(len(own)) for own in found.by_level)
    start = replace(found, loss=np.inf)
    return _descend(rows, likelihood, _Newton(start, np.zeros(found.basis.rank), still, 0.0))


def _descend(rows: Rows, likelihood: FamilyLikelihood, last: _Newton) -> AbsorbedMaximum:
    settled = _SETTLED_WHEN_LARGE if rows.design.census.n_rows > LARGE_ROWS else _SETTLED
    unit, share = last.point.unit, 1.0
    for _ in range(_MOST_PASSES):
        # Far from the maximum, a rough step does as well as an exact one.
        tolerance = float(np.clip(last.decrement / unit / 100, TOLERANCE, 1e-4))
        trial = last.point.moved(last.slopes, last.effects, share)
        if (step := _newton(rows, likelihood, trial, tolerance, observed=True)) is None:
            share /= 2
            continue
        size, is_slow = step.decrement / unit, step.decrement > last.decrement / 10 > 0
        assert step.point.curvature is not None
        is_strained = step.point.curvature.amplification.max(initial=0) > _STRAINED
        is_running = is_slow and size < (
            _RUNNING_OFF_WHEN_STRAINED if is_strained else _RUNNING_OFF
        )
        if is_running or (size < settled and tolerance < 1e-7):
            end = step.point.moved(step.slopes, step.effects, 1.0)
            end = replace(end, loss=end.loss - step.decrement / 2)
            if not likelihood.is_exact:  # errors come from the expected information, as in R
                again = _newton(rows, likelihood, replace(end, loss=np.inf), TOLERANCE, False)
                assert again is not None
                end = again.point
            if end.curvature is None or not end.curvature.independent.all():
                break
            running = step.slopes if is_running else None
            return replace(end, running=running, earlier=last.point.curvature or end.curvature)
        last, share = step, 1.0
    raise unsettled()


def _newton(
    rows: Rows,
    likelihood: FamilyLikelihood,
    point: AbsorbedMaximum,
    tolerance: float,
    observed: bool,
) -> _Newton | None:
    """Find the step from a point; None if its loss is worse than the last one, which it holds."""
    sizes, n_rows = [len(own) for own in point.by_level], rows.design.census.n_rows
    coef = point.parameters

    def summarize(block: Block) -> tuple[float, Floats | None, Tabulation | None]:
        loss, score, weights = likelihood.row_terms(block, coef, observed)
        if not np.isfinite(loss):
            return np.inf, None, None
        columns = block.dense  # the last becomes the working residual
        weights = np.maximum(weights, _LEAST_WEIGHT)
        columns[-1] = score / weights
        products = symmetric_product(columns[1:], weights)
        return loss, products, tabulate(block.groups, sizes, columns, weights, n_rows)

    loss, products, tabulation = point.working(rows).reduce(summarize)
    if not np.isfinite(loss) or loss > point.loss + 1e-11 * (1 + abs(point.loss)):
        return None
    assert products is not None and tabulation is not None
    equations, sums = LevelEquations.of(tabulation)
    changes = equations.solve(sums, products.diagonal(), tolerance)
    explained = explained_products(sums, changes)
    left = products - explained
    curvature = orthogonalize(left[:-1, :-1])
    slopes = curvature.solve(left[-1, :-1])
    decrement = float(slopes @ left[-1, :-1] + explained[-1, -1])
    effects = tuple(change[:, -1].copy() for change in changes)
    for change, own in zip(changes, point.by_level, strict=True):
        change[:, -1] = change[:, :-1] @ coef  # what the columns lose, the effects gain
        change += own
    history = (*point.history, Step(loss, decrement, True))
    point = replace(point, by_level=changes, curvature=curvature, loss=loss, history=history)
    return _Newton(point, slopes, effects, decrement)


def _within(basis: Basis, by_level: ByLevel, block: Block) -> Block:
    """Take the effects out of the working columns, and add the fixed effects to the offset."""
    dense = np.vstack([block.dense[:1], written_out(basis.apply(block)), np.zeros(len(block))])
    less_effects(dense[1:], by_level, block.groups)
    offset = -dense[-1] if block.offset is None else block.offset - dense[-1]
    return replace(with_columns(block, dense), offset=offset)


@np.errstate(all="ignore")
def _first_response(likelihood: FamilyLikelihood, constant: float, block: Block) -> Block:
    """Store the working response of a first step, from means half way to the typical one."""
    link, y, typical = likelihood.family.link, likelihood.response(block), likelihood.typical_mean
    means = (y + typical) / 2
    eta = link.apply(np.where(means * np.sign(typical) > abs(typical) / 4, means, typical))
    _, score, information = likelihood.family.terms(y, eta.copy())
    response = eta + score / information - constant
    if block.offset is not None:
        response -= block.offset
    dense = np.vstack([block.dense[:1], written_out(block), response])
    weights = times(information, likelihood.weights(block))
    return replace(with_columns(block, dense), weights=weights, trials=None)
