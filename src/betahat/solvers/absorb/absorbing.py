"""Regress columns on the indicators of factors with very many levels, without making those.

One pass gives the sums by level and the table of each factor against each other. The largest
factor is then eliminated exactly, and the equations that remain are solved among the other
factors' levels: by conjugate gradients, or where those crawl, as they do when few rows connect the
levels, by a sparse factorisation, which is then cheap for the same reason.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import ConvergenceError
from betahat.design.group_sums import GroupSums, SparseTable

ByLevel: TypeAlias = tuple[Floats, ...]  # for each factor, (levels, columns)
Operator: TypeAlias = Callable[[Floats], Floats]


class Tabulation(NamedTuple):
    """What a block adds to the normal equations of the levels."""

    sums: tuple[GroupSums, ...]  # for each factor: the weight, then each weighted column
    tables: tuple[GroupSums | SparseTable, ...]  # for each pair of factors


def tabulate(
    groups: Sequence[Ints],
    sizes: Sequence[int],
    columns: Floats,
    weights: Floats | None,
    n_rows: int,
) -> Tabulation:
    """Summarise (k, rows) columns, of which the first is all ones, out of `n_rows` in all."""
    by_row = np.asfortranarray(columns)
    factors = list(zip(groups, sizes, strict=True))
    weights = np.ones(len(groups[0])) if weights is None else weights
    tables = [
        GroupSums.of(left * n_right + right, n_left * n_right, weights[None])
        if n_left * n_right <= tuning.ABSORB_DENSE_CELLS_A_ROW * n_rows
        else SparseTable((n_left, n_right), ((left, right, weights),))
        for (left, n_left), (right, n_right) in combinations(factors, 2)
    ]
    sums = (GroupSums.of(codes, size, by_row, weights) for codes, size in factors)
    return Tabulation(tuple(sums), tuple(tables))


@dataclass(frozen=True, eq=False)
class LevelEquations:
    """The normal equations of the indicators of some factors."""

    level_weights: tuple[Floats, ...]  # the total weight of each level
    tables: dict[tuple[int, int], Any]  # dense or sparse, for each ordered pair of factors

    @classmethod
    def of(cls, found: Tabulation) -> tuple["LevelEquations", ByLevel]:
        """Return the equations, and the sums that are their right sides."""
        totals = [sums.total() for sums in found.sums]
        tables = {}
        for (i, j), table in zip(combinations(range(len(totals)), 2), found.tables, strict=True):
            tables[i, j] = table.total().reshape(len(totals[i]), len(totals[j]))
            tables[j, i] = tables[i, j].T
        level_weights = tuple(sums[:, 0].copy() for sums in totals)
        return cls(level_weights, tables), tuple(sums[:, 1:] for sums in totals)

    def times(self, effects: ByLevel) -> ByLevel:
        """Return the sums by level of the columns that some effects make."""
        return tuple(
            total_weight[:, None] * own
            + sum(self.tables[i, j] @ other for j, other in enumerate(effects) if j != i)
            for i, (total_weight, own) in enumerate(zip(self.level_weights, effects, strict=True))
        )

    def solve(
        self, sums: ByLevel, squares: Floats, tolerance: float = tolerances.ABSORB_RESIDUAL
    ) -> ByLevel:
        """Return effects that best fit columns with these sums, and these sums of squares."""
        first, others = self._first, self._others
        effects = {first: sums[first] * self._shares}
        if others:
            right = np.vstack([sums[j] - self.tables[j, first] @ effects[first] for j in others])
            effects |= self._split(self._solve_reduced(right, squares, tolerance))
            effects[first] -= self._through_first(effects)
        return tuple(effects[j] for j in range(len(sums)))

    @cached_property
    def _first(self) -> int:
        return int(np.argmax(list(map(len, self.level_weights))))

    @cached_property
    def _others(self) -> list[int]:
        return [j for j in range(len(self.level_weights)) if j != self._first]

    @cached_property
    def _shares(self) -> Floats:
        return _reciprocal(self.level_weights[self._first])[:, None]

    @cached_property
    def _other_weights(self) -> Floats:
        return np.concatenate([self.level_weights[j] for j in self._others])

    def _split(self, stacked: Floats) -> dict[int, Floats]:
        ends = np.cumsum([len(self.level_weights[j]) for j in self._others])
        return dict(zip(self._others, np.split(stacked, ends[:-1]), strict=True))

    def _through_first(self, effects: dict[int, Floats]) -> Floats:
        """Average the other factors' effects within each level of the first."""
        sums, *more = (self.tables[self._first, j] @ effects[j] for j in self._others)
        for part in more:
            sums += part
        sums *= self._shares
        return np.asarray(sums)

    def _reduced_times(self, stacked: Floats) -> Floats:
        """Multiply by the equations that remain once the first factor is eliminated."""
        effects = self._split(stacked)
        means = self._through_first(effects)
        crossed = [
            sum(self.tables[i, j] @ effects[j] for j in self._others if j != i)
            - self.tables[i, self._first] @ means
            for i in self._others
        ]
        return np.asarray(self._other_weights[:, None] * stacked + np.vstack(crossed))

    def _solve_reduced(self, right: Floats, squares: Floats, tolerance: float) -> Floats:
        level_weights, shares = self._other_weights, self._shares[:, 0]
        lost = [_weighted_squares(self.tables[self._first, j], shares) for j in self._others]
        scales = _reciprocal(
            np.maximum(level_weights - np.concatenate(lost), 1e-4 * level_weights)
        )[:, None]
        search = _Search(right, squares, tolerance)
        search.restart(self._reduced_times, lambda residuals: residuals * scales)
        # Before each costly preparation, go on for about as long as it would take.
        step_cost = right.shape[1] * sum(table.size for table in self.tables.values())
        if self._forming_cost <= tuning.ABSORB_FORMED_PRODUCTS:
            if search.run(
                tuning.ABSORB_FIRST_STEPS
                + tuning.ABSORB_COST_OF_PRODUCT * self._forming_cost // step_cost
            ):
                return search.solution
            matrix = self._reduced_matrix()
            band = _Band.of(matrix, level_weights)
            if band.widths.sum() <= tuning.ABSORB_FACTOR_ENTRIES:
                if search.run(min(int(band.widths @ band.widths / step_cost), limits.ABSORB_STEPS)):
                    return search.solution
                search.restart(matrix.dot, band.factored())
        if search.run(limits.ABSORB_STEPS):
            return search.solution
        raise ConvergenceError(
            "The fixed effects did not converge: very few rows connect their levels, or the "
            "weights are extreme. Absorb fewer or coarser factors."
        )

    @cached_property
    def _forming_cost(self) -> int:
        """The number of products of sparse entries that `_reduced_matrix` takes."""
        tables = (self.tables[self._first, j] for j in self._others)
        sparse = (table.tocsr() for table in tables if not isinstance(table, np.ndarray))
        partners = sum((np.diff(table.indptr) for table in sparse), np.zeros(len(self._shares)))
        return int(partners @ partners)

    def _explained(self, i: int, j: int) -> Any:
        """Return what the first factor explains of the table of two others."""
        left, right = self.tables[self._first, i], self.tables[self._first, j]
        if not isinstance(right, np.ndarray):
            return left.T @ right.multiply(self._shares)
        step = max(1, tuning.ABSORB_CELLS_AT_ONCE // right.shape[1])
        runs = (slice(start, start + step) for start in range(0, len(right), step))
        return sum(left[run].T @ (right[run] * self._shares[run]) for run in runs)

    def _reduced_matrix(self) -> Any:
        from scipy import sparse

        blocks: dict[tuple[int, int], Any] = {}
        for j in self._others:
            for i in (i for i in self._others if i <= j):
                own = sparse.diags_array(self.level_weights[j]) if i == j else self.tables[i, j]
                blocks[i, j] = sparse.csr_array(own) - sparse.csr_array(self._explained(i, j))
                blocks[j, i] = blocks[i, j].T
        rows = [[blocks[i, j] for j in self._others] for i in self._others]
        return sparse.block_array(rows, format="csr")


class _Band(NamedTuple):
    """A sparse symmetric matrix, in an order that keeps its factors near the diagonal."""

    matrix: Any
    order: Ints
    widths: Floats  # how far each row reaches from the diagonal, which bounds the factors

    @classmethod
    def of(cls, matrix: Any, level_weights: Floats) -> "_Band":
        from scipy.sparse import csgraph, diags_array

        matrix = matrix + diags_array(
            np.where(level_weights > 0, tolerances.SINGULAR_RIDGE * level_weights, 1.0)
        )
        # Levels that meet most others, as years do, would widen every row after them.
        is_hub = np.diff(matrix.indptr) > 10 * np.sqrt(len(level_weights))
        order = np.flatnonzero(~is_hub)
        if len(order):
            order = order[csgraph.reverse_cuthill_mckee(matrix[order][:, order], True)]
        order = np.append(order, np.flatnonzero(is_hub))
        matrix = matrix[order][:, order]
        reach = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
        return cls(matrix, order, np.arange(1.0, len(order) + 1) - reach)

    def factored(self) -> Operator:
        from scipy.sparse.linalg import splu

        options = {"SymmetricMode": True}
        factors = splu(self.matrix.tocsc(), "NATURAL", diag_pivot_thresh=0.0, options=options)
        back = np.argsort(self.order)
        return lambda right: np.asarray(factors.solve(right[self.order])[back])


class _Search:
    """Preconditioned conjugate gradients, for several right sides at once."""

    def __init__(self, right: Floats, squares: Floats, tolerance: float) -> None:
        self._right = right
        self._squares, self._tolerance = np.where(squares > 0, squares, np.inf), tolerance
        self.solution = np.zeros(right.shape)  # the best so far

    def restart(self, times: Operator, precondition: Operator) -> None:
        """Go on from the best solution so far, given the matrix and a rough inverse of it."""
        self._times, self._precondition, self._current = times, precondition, self.solution.copy()
        explained = self._times(self._current) if self._current.any() else 0.0
        self._residuals = self._right - explained
        self._directions = precondition(self._residuals)
        self._sizes = self._least = _dots(self._residuals, self._directions)
        self._open = self._sizes > self._tolerance**2 * self._squares

    def run(self, n_steps: int) -> bool:
        """Take up to `n_steps` steps, and say whether every column is solved."""
        for _ in range(n_steps):
            if not self._open.any():
                break
            self._step()
        return not self._open.any()

    def _step(self) -> None:
        directions = self._directions * self._open
        changes = self._times(directions)
        curvatures = _dots(directions, changes)
        lengths = self._sizes * _reciprocal(curvatures)
        self._current += lengths * directions
        self._residuals -= lengths * changes
        downhill = self._precondition(self._residuals)
        sizes = _dots(self._residuals, downhill)
        self._directions = downhill + sizes * _reciprocal(self._sizes) * directions
        np.copyto(self.solution, self._current, where=sizes < self._least)
        self._sizes, self._least = sizes, np.minimum(sizes, self._least)
        is_close = self._least <= tolerances.ABSORB_NEAR_ROUNDING**2 * self._squares
        self._open &= sizes > self._tolerance**2 * self._squares
        self._open &= ~(is_close & ((sizes > 1e4 * self._least) | (curvatures <= 0)))


def _dots(left: Floats, right: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", left, right))


def _reciprocal(values: Floats) -> Floats:
    """Invert positive values, and give zero for the rest."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values > 0)


def _weighted_squares(table: Any, weights: Floats) -> Floats:
    """Return the weighted sum of squares of each column of a dense or sparse table."""
    if isinstance(table, np.ndarray):
        return np.asarray(np.einsum("ij,ij,i->j", table, table, weights))
    return np.asarray(weights @ table.power(2))
