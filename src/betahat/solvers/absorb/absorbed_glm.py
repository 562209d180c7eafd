"""Maximise the likelihood of a generalised linear model with fixed effects.

`newton.minimize` moves the slopes and the effects together, and each step takes one pass. The pass
holds the columns less their last regression on the effects, so the next regression starts from
there, and eliminating the effects from the Hessian cancels no digits.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import times
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.loss import Likelihood, Point, SeparatingDirection
from betahat.linalg.cholesky import orthogonalize, symmetric_product
from betahat.solvers.absorb.absorbing import ByLevel, LevelEquations, Tabulation, tabulate
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.absorb.separation import (
    WithinColumns,
    added,
    find_absorbed_separation,
)
from betahat.solvers.absorb.within import (
    absorb,
    explained_products,
    with_columns,
    within_columns,
)
from betahat.solvers.basis import Basis
from betahat.solvers.cholesky_steps import Refresh
from betahat.solvers.maximum_likelihood import Optimum, Outcome, resume, unsettled
from betahat.solvers.newton import Steps, StepSolver, minimize_one
from betahat.solvers.separation import Separation
from betahat.solvers.start import Start

_LONGEST_STEP = 5.0  # of one level's effect, under a link that has no units
_STEPS_AHEAD = 100  # at which a direction outweighs the estimates that stay finite


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbedOptimum(Optimum):
    """A maximum whose working columns are less their regression on the fixed effects.

    The limit of its `separation` is in the design's columns, and has effects of its own.
    """

    # Fewer than without effects, since in a large panel some level is always slow to settle.
    stalls = (1e-5, tolerances.FLAT_DECREMENT, 0.0)

    # By level: that regression's effects, then the fixed effects that go with what it leaves.
    by_level: ByLevel
    first: FixedEffects  # of the first step, which found what the rows identify
    constant: float  # an η that gives a possible mean
    # Of a descent that stalled, in the design's columns.
    last_step: SeparatingDirection | None = None

    @property
    def limit(self) -> None:
        """None, since `working` gives the separated rows no weight."""

    @property
    def effects(self) -> tuple[Floats, ...]:
        """The fixed effects that go with the working columns."""
        return tuple(own[:, -1] for own in self.by_level)

    def working(self, rows: Rows) -> Rows:
        limit = self.separation.limit if self.separation else None
        view = partial(_within, self.basis, self.by_level, limit, self.constant)
        return rows.map_blocks(view, 2 * self.basis.rank)

    def fixed_effects(self) -> FixedEffects:
        """Return the effects that go with the centred columns."""
        values = [own @ np.append(-self.parameters, 1.0) for own in self.by_level]
        return self.first.with_values(values)

    def for_all_levels(self, limit: SeparatingDirection) -> SeparatingDirection:
        """Return a direction of its separation, in which unknown levels move as most do."""
        effects = tuple(
            np.where(np.append(kept, False), own, np.median(own[:-1][kept]))
            for own, kept in zip(limit.effects, self.first.kept, strict=True)
        )
        return replace(limit, effects=effects)

    def moved(self, slopes: Floats, effects: tuple[Floats, ...]) -> "AbsorbedOptimum":
        """Add to the parameters and the effects."""
        by_level = tuple(own.copy() for own in self.by_level)
        for own, step in zip(by_level, effects, strict=True):
            own[:, -1] += step
        return replace(self, parameters=self.parameters + slopes, by_level=by_level)

    def descend(
        self, rows: Rows, likelihood: Any, refresh: Refresh, stall: float
    ) -> tuple[Self, Outcome]:
        solver = _Absorbed(rows, likelihood, self)
        scales = np.append(self.start.scales, np.full(sum(solver.sizes), 1 / likelihood.eta_unit))
        end = minimize_one(
            solver.evaluate,
            solver,
            solver.origin,
            scales,
            self.basis.rank,
            convex=likelihood.is_convex,
            stall=stall,
        )
        if not np.isfinite(end.loss):
            raise unsettled()
        history = (*self.history, *end.history)
        found = replace(solver.at(end.coef), loss=end.loss, history=history)
        outcome: Outcome = "converged"
        if not end.converged:
            columns = WithinColumns(self.basis, self.by_level)
            found = replace(found, last_step=columns.direction(*solver.split(solver.step)))
            # A level between outcomes far apart is flat to within rounding, and so may a slope be.
            is_flat = (
                max(stall, end.decrement) <= tolerances.FLAT_DECREMENT
                and solver.curvature.independent.all()
            )
            outcome = "flat" if is_flat else "stalled"
        if outcome != "stalled" and not likelihood.is_exact:
            # Errors come from the expected information, as in R.
            solver = _Absorbed(rows, likelihood, found, observed=False)
            solver.eliminate(*solver.evaluate(solver.origin, True).hessian)
            found = solver.at(solver.origin)
        return replace(found, curvature=solver.curvature), outcome

    def separations(self, rows: Rows, likelihood: Likelihood) -> Iterable[Separation | None]:
        assert self.last_step is not None
        columns = WithinColumns(self.basis, self.by_level)
        estimates = columns.direction(self.parameters, self.effects)
        guesses = [estimates, added(estimates, self.last_step, _STEPS_AHEAD)]
        if self.history[-1].decrement <= tolerances.FLAT_DECREMENT:
            # An estimate that has overshot the wrong way comes back too slowly to show its sign.
            guesses.append(added(estimates, estimates, -2.0))
        if self.separation:
            limit = self.separation.limit
            estimates, *guesses = (added(own, limit, _STEPS_AHEAD) for own in (estimates, *guesses))
        for guess in guesses:
            found = find_absorbed_separation(rows, likelihood, columns, estimates, guess)
            yield found and found._replace(start=self.parameters)


def maximize_absorbed(
    rows: Rows, likelihood: FamilyLikelihood, constant: Floats, shrinkage: float = 0.5
) -> AbsorbedOptimum:
    """Maximise the likelihood, given a constant that gives every row a possible mean.

    The first step is from means that are the responses, moved by `shrinkage` to the typical one.
    """
    eta = float(constant[0])
    first = absorb(rows.map_blocks(partial(_first_response, likelihood, eta, shrinkage)))
    span, projection = first.solution.span, first.projection
    basis = span.basis
    to_working = basis.to_design(np.eye(basis.rank)).T
    by_level = tuple(
        np.column_stack([own[:, :-1] @ to_working, np.full(len(own), 0.0 if at else eta)])
        for at, own in enumerate(projection.effects)
    )
    sizes = np.sqrt(span.gram.diagonal()[:-1] / span.total_weight)
    scales = sizes[basis.kept]
    scales[basis.replaced] = np.sqrt(span.orthogonal.squares[basis.replaced] / span.total_weight)
    null_model = AbsorbedOptimum(
        Start(basis, np.zeros(basis.rank), scales / likelihood.eta_unit, sizes, None),
        basis,
        np.zeros(basis.rank),
        None,
        by_level=by_level,
        first=FixedEffects.of(first, 0.0),
        constant=float(likelihood.family.link.apply(np.array(likelihood.typical_mean))),
    )
    slopes = basis.to_working(first.solution.centred)
    for share in 0.5 ** np.arange(tolerances.MOST_HALVINGS):
        found = null_model.moved(
            share * slopes, tuple(share * e[:, -1] for e in projection.effects)
        )
        if not likelihood.is_restricted or _is_possible(rows, likelihood, found):
            return resume(rows, likelihood, found)
    raise unsettled()


def _is_possible(rows: Rows, likelihood: FamilyLikelihood, found: AbsorbedOptimum) -> bool:
    coef = found.parameters
    loss = found.working(rows).reduce(
        lambda block: likelihood.derivatives(block, coef, None, False).loss
    )
    return bool(np.isfinite(loss))


class _Absorbed(StepSolver):
    """The loss as a function of one vector, the slopes and then the effects, and its steps.

    That vector goes with the columns of `start`. Passes use the latest regression on the effects,
    which differs from that of `start` by `shifts`.
    """

    def __init__(
        self,
        rows: Rows,
        likelihood: FamilyLikelihood,
        start: AbsorbedOptimum,
        observed: bool = True,
    ) -> None:
        self.rows, self.likelihood, self.start, self.observed = rows, likelihood, start, observed
        self.sizes = [len(own) for own in start.by_level]
        self.shifts = tuple(np.zeros((size, start.basis.rank)) for size in self.sizes)
        self.origin = np.concatenate([start.parameters, *start.effects])

    def at(self, vector: Floats) -> Any:
        """Return the point that a vector stands for, with the latest regression."""
        slopes, effects = self.split(vector)
        by_level = tuple(
            np.column_stack([own[:, :-1] + shift, values + shift @ slopes])
            for own, shift, values in zip(self.start.by_level, self.shifts, effects, strict=True)
        )
        return replace(self.start, parameters=slopes, by_level=by_level)

    def evaluate(self, vector: Floats, _: bool) -> Point:
        """Make a pass. The Hessian holds the products of the columns and the working residual."""
        point, likelihood, observed = self.at(vector), self.likelihood, self.observed
        coef, sizes, n_rows = point.parameters, self.sizes, self.rows.census.n_rows

        def summarize(block: Block) -> tuple[float, Floats | None, Tabulation | None]:
            outcomes = likelihood.outcomes(block)
            loss, score, weights = likelihood.terms(outcomes, block.dot(coef), observed)
            if not np.isfinite(loss):
                return np.inf, None, None
            if outcomes.total_weight is not None:
                score, weights = score * outcomes.total_weight, weights * outcomes.total_weight
            columns = block.dense
            weights = np.maximum(weights, tolerances.ABSORB_LEAST_WEIGHT)
            columns[-1] = score / weights
            with np.errstate(over="ignore"):  # only the residual's square can, and it is capped
                products = symmetric_product(columns[1:], weights)
            return float(loss), products, tabulate(block.absorbed, sizes, columns, weights, n_rows)

        loss, products, tabulation = point.working(self.rows).reduce(summarize)
        if not np.isfinite(loss):
            return Point(np.inf, np.zeros(len(vector)), None)
        assert products is not None and tabulation is not None
        equations, sums = LevelEquations.of(tabulation)
        scores = [own[:, -1] for own in sums]
        slopes = products[-1, :-1] + sum(map(np.dot, scores, self.shifts))
        return Point(loss, -np.concatenate([slopes, *scores]), (products, equations, sums))

    def renew(self, problems: Ints, hessians: Any) -> None:
        self.eliminate(*hessians[0])

    def solve(self, problems: Ints, coef: Floats, gradient: Floats) -> Steps:
        regular = bool(self.curvature.independent.all())
        return Steps(self.step[None].copy(), -(gradient @ self.step), regular)

    def eliminate(self, products: Floats, equations: LevelEquations, sums: ByLevel) -> None:
        """Eliminate the effects from a pass's equations, and find the `curvature` and `step`."""
        level_weights = equations.level_weights
        pulls = [np.abs(own[:, -1]) for own in sums]
        if np.isfinite(self.likelihood.family.link.limits).any():
            # A level with hardly any curvature would otherwise hold back the step of all.
            level_weights = tuple(
                map(np.maximum, level_weights, (pull / _LONGEST_STEP for pull in pulls))
            )
        large = float(level_weights[0].sum()) * self.likelihood.eta_unit**2
        squares = np.append(products.diagonal()[:-1], min(products[-1, -1], large))
        # Far from the maximum, a rough step does as well as an exact one.
        gain = sum(
            p[m > 0] @ (p[m > 0] / m[m > 0]) for p, m in zip(pulls, level_weights, strict=True)
        )
        tolerance = float(np.clip(gain / large / 100, tolerances.ABSORB_RESIDUAL, 1e-4))
        changes = replace(equations, level_weights=level_weights).solve(sums, squares, tolerance)
        free, slopes = self.start.free, np.zeros(len(products) - 1)
        left = (products - explained_products(sums, changes))[:, :-1][:, free]
        self.curvature = orthogonalize(left[:-1][free])
        slopes[free] = self.curvature.solve(left[-1])
        for shift, change in zip(self.shifts, changes, strict=True):
            shift += change[:, :-1]
        pairs = zip(changes, self.shifts, strict=True)
        self.step = np.concatenate([slopes, *(own[:, -1] - shift @ slopes for own, shift in pairs)])

    def split(self, vector: Floats) -> tuple[Floats, tuple[Floats, ...]]:
        """Return the slopes, and each factor's effects."""
        slopes, *effects = np.split(vector, np.cumsum([self.start.basis.rank, *self.sizes[:-1]]))
        return slopes.copy(), tuple(effects)


def _within(
    basis: Basis,
    by_level: ByLevel,
    limit: SeparatingDirection | None,
    constant: float,
    block: Block,
) -> Block:
    """Take the effects out of the working columns, and add the fixed effects to the offset."""
    dense = within_columns(basis, by_level, block)
    offset = -dense[-1] if block.offset is None else block.offset - dense[-1]
    if limit:
        separated = limit.excluded(block).any(axis=0)
        dense[1:, separated], offset[separated] = 0.0, constant
        block = replace(block, weights=times(block.weights, np.where(separated, 0.0, 1.0)))
    return replace(with_columns(block, dense), offset=offset)


@np.errstate(all="ignore")
def _first_response(
    likelihood: FamilyLikelihood, constant: float, shrinkage: float, block: Block
) -> Block:
    """Store the working response of a first step."""
    link, y, typical = likelihood.family.link, likelihood.response(block), likelihood.typical_mean
    means = y + shrinkage * (typical - y)
    is_usable = means * np.sign(typical) > abs(typical) * shrinkage / 2
    eta = link.apply(np.where(is_usable, means, typical))
    _, score, information = likelihood.family.terms(y, eta.copy())
    response = eta + score / information - constant
    if block.offset is not None:
        response -= block.offset
    dense = np.vstack([block.ones, block.to_dense(), response])
    weights = times(information, likelihood.weights(block))
    return replace(with_columns(block, dense), weights=weights, trials=None)
