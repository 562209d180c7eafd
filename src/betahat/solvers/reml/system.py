"""The penalised normal equations, H = [Z X]'W[Z X] + diag(D⁻¹, S), at given variances.

The factors of the chain are eliminated one at a time, level by level. What is left is dense: any
crossed factors, then X. Only roots of D are used, never its inverse, so it may be singular.

With `restricted`, the fixed coefficients are integrated out with the random effects, as in REML.
Without it they are taken as known.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Floats
from betahat.design import Block
from betahat.design.block import indicator_matrix
from betahat.solvers.reml import levels
from betahat.solvers.reml.parameters import Derivatives, Parameters, consecutive
from betahat.solvers.reml.products import Products, entries
from betahat.solvers.reml.structure import FactorRows

_PANEL = 128  # columns of a square that stays in cache


class Stage(NamedTuple):
    """A factor of the chain, once those before it are eliminated."""

    own: Floats  # as in `Products`
    fixed: Floats
    later: Any  # None if no random effects follow
    variance: Floats  # (k, k, levels) of its effects, given all that follow
    log_determinant: float
    left: Floats  # (I + own D)⁻¹: the share of a level's products that its effects do not take

    def shrinkage(self, means: Floats) -> Floats:
        """Return the effects that levels with these least squares fits get, less those fits."""
        return -levels.apply(self.left.swapaxes(0, 1), means)

    @property
    def size(self) -> int:
        """The number of its effects."""
        return int(self.own[0].size)

    @property
    def across(self) -> Floats:
        """`fixed`, with the effects along one axis."""
        return self.fixed.reshape(len(self.fixed), self.size)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The change of dense columns, T, under which each penalty and each D⁻¹ is an identity."""

    roots: Sequence[Floats]  # of each crossed factor's D, with orthogonal columns
    spans: Sequence[slice]
    fixed: Floats

    @cached_property
    def _factor(self) -> Any:
        """`fixed`, to multiply by. It mixes columns only within a smooth."""
        n_stored = np.count_nonzero(self.fixed) + len(self.fixed)
        if tuning.SPARSE_VALUE_COST * n_stored >= self.fixed.size:
            return self.fixed
        from scipy.sparse import csr_array

        return csr_array(self.fixed)

    @cached_property
    def undoing(self) -> list[Floats]:
        """The inverse of each root."""
        return [(root / np.square(root).sum(axis=0)).T for root in self.roots]

    def around_fixed(self, matrix: Floats) -> Floats:
        """Return T @ matrix @ T.T, for the fixed columns alone."""
        return np.asarray(self._factor @ matrix @ self._factor.T)

    @property
    def n_random(self) -> int:
        """The number of crossed random effects."""
        return self.spans[-1].stop if self.spans else 0

    def times(self, values: Floats, transposed: bool = False, out: Floats | None = None) -> Floats:
        """Return T @ values, or T.T @ values, which may lack the fixed part."""
        result = np.empty(values.shape) if out is None else out
        for root, span in zip(self.roots, self.spans, strict=True):
            own, new = values[span].reshape(len(root), -1), result[span].reshape(len(root), -1)
            (np.matmul if len(root) > 1 else np.multiply)(root.T if transposed else root, own, new)
        if len(values) > self.n_random:
            fixed = self._factor.T if transposed else self._factor
            result[self.n_random :] = fixed @ values[self.n_random :]
        return result

    def completed(self, result: Floats, transposed: bool = False) -> Floats:
        """Turn `times` of a matrix into T @ matrix @ T.T, or T.T @ matrix @ T, in place."""
        for root, span in zip(self.roots, self.spans, strict=True):
            own = result[:, span].reshape(len(result), len(root), -1)  # a view
            (np.matmul if len(root) > 1 else np.multiply)(root.T if transposed else root, own, own)
        if len(result) > self.n_random:
            own = result[:, self.n_random :]
            own[:] = own @ (self._factor if transposed else self._factor.T)
        return result


@dataclass(frozen=True, eq=False)
class System:
    """H, factored. Making one raises `LinAlgError` if rounding leaves it indefinite."""

    products: Products
    parameters: Parameters
    point: Floats
    stages: tuple[Stage, ...]
    dense: Floats  # the products that the chain leaves
    scaling: Scaling
    lower: Floats  # the Cholesky factor of T' dense T plus the identities

    @classmethod
    def of(
        cls,
        products: Products,
        parameters: Parameters,
        point: Floats,
        known: "System | None" = None,
    ) -> "System":
        """Factor the equations at a point of the search.

        They may be `known` at another point, which saves whatever work the two share.
        """
        from scipy.linalg import cholesky

        if known and np.array_equal(known.point, point):
            return known
        structure, roots = products.structure, parameters.factor_roots(point)
        chained = roots[: structure.n_chained]
        if known and all(map(np.array_equal, chained, parameters.factor_roots(known.point))):
            stages, dense = known.stages, known.dense
        else:
            stages, dense = _eliminate(products, roots)
        scaling = Scaling(
            [_orthogonal_root(root) for root in roots[structure.n_chained :]],
            consecutive([factor.size for factor in structure.factors[structure.n_chained :]]),
            parameters.fixed_root(point),
        )
        scaled = scaling.completed(scaling.times(dense, transposed=True), transposed=True)
        shrunk = np.arange(len(dense) - parameters.unpenalized)
        scaled[shrunk, shrunk] += 1
        lower = cholesky(scaled.T, lower=True, overwrite_a=True, check_finite=False)
        return cls(products, parameters, point, stages, dense, scaling, lower)

    def log_determinant(self, restricted: bool) -> float:
        """Return log|H| less that of its prior part, over the coefficients integrated out."""
        pivots = self.lower.diagonal()[: self._integrated(restricted)]
        return float(2 * np.log(pivots).sum() + sum(own.log_determinant for own in self.stages))

    def solve(
        self, random: Floats, fixed: Floats, means: Floats | None = None
    ) -> tuple[Floats, Floats, Floats]:
        """Return the random and fixed parts of H⁻¹ times a vector, then D⁻¹ times the first.

        The last is finite even if D is singular. With a response's `means`, as in `Products`, the
        vector holds the products of what they leave.
        """
        from scipy.linalg import cho_solve

        dual = np.concatenate([random, fixed])  # the right side, until the solution is taken off
        spans, n_random = self.products.structure.spans, len(random)
        for stage, span in zip(self.stages, spans, strict=False):
            alone = levels.apply(stage.variance, dual[span].reshape(len(stage.own), -1)).ravel()
            if means is not None and not span.start:
                alone = stage.shrinkage(means).ravel()
                dual[span] = levels.apply(stage.own, means).ravel()
            dual[n_random:] -= stage.across @ alone
            if stage.later is not None:
                dual[span.stop : n_random] -= alone @ stage.later
        solution, rest = np.empty(len(dual)), slice(len(dual) - len(self.dense), None)
        scaled = cho_solve((self.lower, True), self.scaling.times(dual[rest], True), False, False)
        solution[rest] = self.scaling.times(scaled)
        # What the solution leaves of the right side is the same, but for the digits that cancel.
        for undo, span in zip(self.scaling.undoing, self.scaling.spans, strict=True):
            dual[rest][span] = (undo.T @ scaled[span].reshape(len(undo), -1)).ravel()
        for stage, span in reversed(list(zip(self.stages, spans, strict=False))):
            dual[span] -= solution[n_random:] @ stage.across
            if stage.later is not None:
                dual[span] -= stage.later @ solution[span.stop : n_random]
            remainder = dual[span].reshape(len(stage.own), -1)
            solution[span] = levels.apply(stage.variance, remainder).ravel()
            dual[span] = levels.apply(stage.left, remainder).ravel()
        return solution[:n_random], solution[n_random:], dual[:n_random]

    @property
    def fixed_inverse(self) -> Floats:
        """The fixed columns' block of H⁻¹."""
        return self.scaling.around_fixed(self._scaled_fixed_inverse)

    @property
    def fixed_inverse_root(self) -> Floats:
        """R, with RR' = `fixed_inverse`. It keeps the directions that a large penalty shrinks."""
        from scipy.linalg import solve_triangular

        q = self.scaling.n_random
        return np.asarray(solve_triangular(self.lower[q:, q:], self.scaling.fixed.T, lower=True).T)

    @property
    def information(self) -> Floats:
        """X'V⁻¹X: the products of the fixed columns with the random effects eliminated."""
        q = self.scaling.n_random
        return np.asarray(self.dense[q:, q:] + self.dense[q:, :q] @ self._crossed_sensitivities)

    def sensitivities(self) -> Floats:
        """Return the derivatives of the random effects in the fixed ones, as (fixed, random)."""
        structure = self.products.structure
        result = np.empty((self.parameters.n_fixed, structure.size))
        result[:, structure.size - self.scaling.n_random :] = self._crossed_sensitivities.T
        for stage, span in reversed(list(zip(self.stages, structure.spans, strict=False))):
            moved = stage.fixed
            if stage.later is not None:
                moved = moved + (result[:, span.stop :] @ stage.later.T).reshape(moved.shape)
            result[:, span] = levels.apply(-stage.variance, moved).reshape(stage.across.shape)
        return result

    def conditional_variances(self) -> list[Floats]:
        """Return each factor's variances given the fixed coefficients, as (k, k, levels)."""
        result = []
        for index, stage in enumerate(self.stages):
            own = stage.variance
            if stage.later is not None:
                spread = self._variance_of(
                    index + 1, stage.later, stage.fixed[:0], self.products.pairs
                )
                own = own + levels.multiply(levels.multiply(own, spread), own)
            result.append(own)
        for root, span in zip(self.scaling.roots, self.scaling.spans, strict=True):
            block = self._covariance(False)[span, span]
            result.append(levels.blocks_of(block, len(root), len(block) // len(root)))
        return result

    def leverages(self, z: Sequence[FactorRows], block: Block, restricted: bool) -> Floats:
        """Return [z x] H⁻¹ [z x]' for each row, without its weight."""
        if not self.stages:
            return block.quadratic(self._covariance(True)) if restricted else np.zeros(len(block))
        stage, codes, structure = self.stages[0], z[0].codes, self.products.structure
        values = z[0].times(block.ones)
        shares = levels.apply(stage.variance.take(codes, axis=2), values)
        result: Floats = np.einsum("in,in->n", shares, values)
        fixed, later = np.empty((0, len(block))), None
        if restricted:
            explained = np.einsum("pin,in->pn", stage.fixed.take(codes, axis=2), shares)
            fixed = block.to_dense() - explained
        if stage.later is not None:
            n_first, n_later = stage.later.shape
            own = zip(entries(structure, z, 0), shares, strict=False)
            first: Any = sum(indicator_matrix(at, n_first, share) for (at, _), share in own)
            rest = sum(indicator_matrix(at, n_later, own) for at, own in entries(structure, z, 1))
            later = rest - first @ stage.later
        return np.asarray(result + self._variance_of(1, later, fixed[:, None])[0, 0])

    def derivatives(
        self, restricted: bool, dual: Floats, fixed: Floats, scale: float = 1.0
    ) -> Derivatives:
        """Differentiate `log_determinant` plus the least penalised squares over `scale`.

        `dual` and `fixed` are from `solve`, and the weights are held.
        """
        gradients, information, spreads = [], [], []
        factors = self.projected(restricted), self.products.structure.spans, self.products.sizes
        for projected, span, sizes in zip(*factors, strict=True):
            k = len(projected)
            own, flat = dual[span].reshape(k, -1), projected.reshape(k * k, -1)
            gradients.append(projected.sum(axis=2) - own @ own.T / scale)
            information.append((flat @ flat.T).reshape(k, k, k, k))
            shares = sizes / sizes.max()
            spreads.append((own * shares @ own.T / scale, projected @ shares))
        in_penalties = self._in_penalties(fixed, scale)
        return Derivatives(tuple(gradients), tuple(information), *in_penalties, tuple(spreads))

    def projected(self, restricted: bool) -> list[Floats]:
        """Return each level's block of Z'PZ, whose sum is `log_determinant`'s gradient in D."""
        result, crossed = [], self._crossed_projected(restricted) if self.scaling.roots else []
        for index, stage in enumerate(self.stages):
            left, own, fixed = stage.left, stage.own, stage.fixed if restricted else stage.fixed[:0]
            if len(fixed) or stage.later is not None:
                spread = self._variance_of(index + 1, stage.later, fixed, self.products.pairs)
                own = own - levels.multiply(spread, left.swapaxes(0, 1))
            result.append(levels.multiply(left, own))
        return result + crossed

    def _crossed_projected(self, restricted: bool) -> list[Floats]:
        size, result = self._integrated(restricted), []
        through = self._half_unscaled_inverse(restricted)
        for undo, span in zip(self.scaling.undoing, self.scaling.spans, strict=True):
            # Z'PZ D is a block of dense @ H⁻¹. D is undone along its axes, which loses no digits.
            shape = (size, len(undo), -1)
            pair = self.dense[:size, span].reshape(shape), through[:, span].reshape(shape)
            result.append(np.einsum("ijl,jk->ikl", np.einsum("mil,mjl->ijl", *pair), undo))
        self._covariances[restricted] = self.scaling.completed(through)
        return result

    def _in_penalties(self, fixed: Floats, scale: float) -> tuple[Floats, Floats]:
        """Return the gradient and Hessian in the log penalties."""
        places = self.parameters.penalized
        if not places:
            return np.empty(0), np.empty((0, 0))
        starts = [place.start for place in places]
        inverse = self._scaled_fixed_inverse[: places[-1].stop, : places[-1].stop]
        wiggles = np.vstack(self.parameters.scaled_roots(self.point)) @ fixed / scale**0.5
        diagonal = inverse.diagonal() + wiggles**2
        cells = np.diag(diagonal) - inverse * (inverse + 2 * np.outer(wiggles, wiggles))
        hessian = np.add.reduceat(np.add.reduceat(cells, starts, axis=0), starts, axis=1)
        return np.add.reduceat(diagonal - 1, starts), hessian

    def _variance_of(self, first: int, random: Any, fixed: Floats, pairs: Any = None) -> Floats:
        """Return (k, k, n) blocks of C H⁻¹ C', for combinations C of the stages from `first` on.

        C is `random`, sparse and (k * n, effects), beside `fixed`, which is (p, k, n). With no
        fixed columns given, their coefficients are known. `pairs` is any `pair_table` of C.
        """
        p, k, n = fixed.shape
        result: Any = 0.0
        for stage in self.stages[first:]:
            own = random[:, : stage.size]
            shares = own @ levels.by_level(stage.variance)
            result = result + levels.row_products(shares, own, k)
            fixed = fixed - (shares @ stage.across[:p].T).T.reshape(fixed.shape)
            if stage.later is not None:
                random = random[:, stage.size :] - shares @ stage.later
        covariance, q = self._covariance(p > 0), self.scaling.n_random
        result = result + levels.quadratic(covariance[q:, q:], fixed)
        if q:
            cross = np.einsum("inp,pjn->ijn", (random @ covariance[:q, q:]).reshape(k, n, p), fixed)
            crossed = np.ascontiguousarray(covariance[:q, :q])
            if pairs is None:
                result += levels.sparse_quadratic(crossed, random, k)
            else:
                cross += (pairs @ crossed.ravel()).reshape(k, k, n)
            result += cross + cross.swapaxes(0, 1)
        return np.asarray(result)

    def _integrated(self, restricted: bool) -> int:
        return len(self.dense) if restricted else self.scaling.n_random

    @cached_property
    def _crossed_sensitivities(self) -> Floats:
        from scipy.linalg import cho_solve

        q = self.scaling.n_random
        scaled = self.scaling.times(self.dense[:q, q:], True)
        return -self.scaling.times(cho_solve((self.lower[:q, :q], True), scaled, False, False))

    @cached_property
    def _scaled_fixed_inverse(self) -> Floats:
        q = self.scaling.n_random
        return _inverse(self.lower[q:, q:])

    def _half_unscaled_inverse(self, restricted: bool) -> Floats:
        """Return T times the inverse of what `lower` factors, in one array as it may be large."""
        size = self._integrated(restricted)
        inverse = _inverse(self.lower[:size, :size])
        return self.scaling.times(inverse, out=inverse)

    @cached_property
    def _covariances(self) -> dict[bool, Floats]:
        return {}

    def _covariance(self, restricted: bool) -> Floats:
        """Return the dense columns' block of H⁻¹."""
        if restricted not in self._covariances:
            through = self._half_unscaled_inverse(restricted)
            self._covariances[restricted] = self.scaling.completed(through)
        return self._covariances[restricted]


def _eliminate(products: Products, roots: Sequence[Floats]) -> tuple[tuple[Stage, ...], Floats]:
    """Eliminate the chain. Return its stages, and the products that are left."""
    source = products.within or products
    stages, dense, p = [], source.dense.copy(), len(products.gram)
    q = len(dense) - p
    # What the stages so far take from the later effects' products with each other, and with X.
    taken: Any = None
    taken_fixed = np.empty((p, 0))
    for index in range(products.structure.n_chained):
        own, fixed = products.own[index], (source if index else products).fixed[index]
        later = products.later[index] if index < len(products.later) else None
        size = own[0].size
        if index:
            own = own - levels.blocks_of(taken, *own.shape[1:])
            fixed = fixed - taken_fixed[:, :size].reshape(fixed.shape)
            later = None if later is None else later - taken[:size, size:]
        half, log_determinant = levels.posterior_root(own, roots[index])
        variance = levels.multiply(half.swapaxes(0, 1), half)
        left = levels.share_left(own, roots[index])
        stages.append(stage := Stage(own, fixed, later, variance, log_determinant, left))
        if (means := None if index else products.means) is None:
            dense[q:, q:] -= levels.summed_squares(half, fixed)
        else:
            shrinkage = stage.shrinkage(means).reshape(p, size)
            dense[q:, q:] -= shrinkage @ stage.across.T
        if later is not None:
            shares = (levels.by_level(variance) @ later).T
            more_fixed = (shares @ stage.across.T).T if means is None else shrinkage @ later
            if products.pairs is None:
                more = shares.tocsr() @ later
            else:
                more = (variance.ravel() @ products.pairs).reshape(q, q)
            taken = more + taken[size:, size:] if index else more
            taken_fixed = more_fixed + taken_fixed[:, size:] if index else more_fixed
    if q:
        for part in [taken.toarray()] if products.pairs is None else [taken, taken.T]:
            dense[:q, :q] -= part
        dense[q:, :q] -= taken_fixed
        dense[:q, q:] -= taken_fixed.T
    return tuple(stages), dense


def _orthogonal_root(root: Floats) -> Floats:
    axes, sizes, _ = np.linalg.svd(root)
    return np.asarray(axes * np.maximum(sizes, tolerances.LEAST_RANDOM_SPREAD))


def _inverse(lower: Floats) -> Floats:
    """Invert a matrix, given its Cholesky factor, in a quarter less time than `dpotri` takes."""
    from scipy.linalg.lapack import dlauum

    if not len(lower):
        return lower
    _invert_triangle(root := lower.copy("F"))
    inverse: Floats = dlauum(root, lower=True, overwrite_c=True)[0]
    for start in range(0, len(lower), _PANEL):  # fill in the other half, with no second array
        own, rest = slice(start, start + _PANEL), slice(start + _PANEL, None)
        inverse[own, rest] = inverse[rest, own].T
        inverse[own, own] += np.tril(inverse[own, own], -1).T
    return inverse.T


def _invert_triangle(lower: Floats) -> None:
    """Invert in place, by halves. NumPy's products would wake its BLAS's threads beside SciPy's."""
    from scipy.linalg.blas import dtrmm
    from scipy.linalg.lapack import dtrtri

    if len(lower) <= _PANEL:
        lower[:] = dtrtri(lower, lower=True)[0]
        return
    half = len(lower) // 2
    first, last, across = lower[:half, :half], lower[half:, half:], lower[half:, :half]
    _invert_triangle(first)
    _invert_triangle(last)
    shares = dtrmm(1.0, first, across, side=1, lower=True)
    across[:] = dtrmm(-1.0, last, shares, lower=True, overwrite_b=True)
