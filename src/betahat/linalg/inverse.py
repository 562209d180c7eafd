"""The inverse of cross-products, in space that grows only linearly with one factor's levels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from betahat.base import tuning
from betahat.base.arrays import Floats, Ints
from betahat.base.soundness import require_places, require_shapes
from betahat.linalg.matrices import Matrix, as_dense, quadratic_forms


@dataclass(frozen=True, eq=False)
class Levels:
    """Columns that are orthogonal to each other, as a factor's are, and so are solved for apart."""

    places: Ints  # ascending, among all the columns
    variances: Floats  # one over each one's squared length
    slopes: Floats  # (levels, other columns): of each other column, regressed on these

    @cached_property
    def others(self) -> Ints:
        """The places of the other columns."""
        return np.delete(np.arange(sum(self.slopes.shape)), self.places)

    def extend(self, coef: Floats) -> Floats:
        """Give the other columns' coefficients, along the first axis, levels that cancel them."""
        whole = np.empty((sum(self.slopes.shape), *coef.shape[1:]))
        whole[self.others], whole[self.places] = coef, -self.slopes @ coef
        return whole

    def times(self, factor: float) -> "Levels":
        """Multiply the variances."""
        return replace(self, variances=self.variances * factor)


@dataclass(frozen=True, eq=False)
class Inverse:
    """A symmetric matrix: `core` extended to any levels on both sides, plus their variances."""

    core: Floats
    levels: Levels | None = None

    def times(self, factor: float) -> "Inverse":
        """Multiply by a number."""
        return Inverse(self.core * factor, self.levels and self.levels.times(factor))

    def require_sound(self, size: int) -> None:
        """Check one read from a model file, given its number of rows."""
        if levels := self.levels:
            require_places(levels.places, size, "levels")
            size -= len(levels.places)
            require_shapes(levels, variances=levels.places.shape, slopes=(len(levels.places), size))
        require_shapes(self, core=(size, size))

    def __matmul__(self, vectors: Floats) -> Floats:
        if not (levels := self.levels):
            return self.core @ vectors
        own = vectors[levels.places]
        result = levels.extend(self.core @ (vectors[levels.others] - levels.slopes.T @ own))
        result[levels.places] += (own.T * levels.variances).T
        return result

    def between(self, rows: Matrix) -> Floats:
        """Return X A X' for some rows X."""
        across = self @ as_dense(rows).T if self.levels else (rows @ self.core).T
        return np.asarray(rows @ across)

    def quadratic(self, rows: Matrix) -> Floats:
        """Return x' A x for each row x."""
        if not (levels := self.levels):
            return quadratic_forms(rows, self.core)
        forms, step = np.empty(rows.shape[0]), tuning.CONTRASTS_JUDGED
        for start in range(0, len(forms), step):
            some = rows[start : start + step]
            own = some[:, levels.places]
            others = as_dense(some[:, levels.others]) - own @ levels.slopes
            forms[start : start + step] = quadratic_forms(others, self.core)
            forms[start : start + step] += (own * own) @ levels.variances
        return forms

    def diagonal(self) -> Floats:
        """Return the diagonal."""
        if not (levels := self.levels):
            return self.core.diagonal()
        unit = levels.extend(np.eye(len(self.core)))
        diagonal: Floats = np.einsum("ij,ij->i", unit @ self.core, unit)
        diagonal[levels.places] += levels.variances
        return diagonal

    def matrix(self) -> Floats:
        """Write the matrix out."""
        if not (levels := self.levels):
            return self.core
        matrix = levels.extend(np.eye(len(self.core))) @ levels.extend(self.core).T
        matrix[levels.places, levels.places] += levels.variances
        return matrix

    def undone(self) -> Matrix:
        """Return the matrix that this inverts, which is sparse if there are levels."""
        scales = np.sqrt(np.abs(self.core.diagonal()))
        scales = np.outer(*[np.where(scales > 0, scales, 1.0)] * 2)
        core = np.linalg.pinv(self.core / scales, hermitian=True) / scales
        if not (levels := self.levels):
            return core
        from scipy.sparse import block_array, diags_array

        squares = np.reciprocal(np.where(levels.variances > 0, levels.variances, np.inf))
        across = levels.slopes * squares[:, None]
        blocks = [[diags_array(squares), across], [across.T, core + levels.slopes.T @ across]]
        order = np.argsort(np.concatenate([levels.places, levels.others]))
        return block_array(blocks, format="csr")[order][:, order]

    def whiten(self, vectors: Floats) -> Floats:
        """Give unit covariance to columns that have this one, which must have levels."""
        root, levels = np.linalg.cholesky(self.core), self.levels
        assert levels is not None
        others = vectors[levels.others]
        own = (vectors[levels.places] + levels.slopes @ others) / np.sqrt(levels.variances)[:, None]
        return np.vstack([linalg.solve_triangular(root, others, lower=True), own])
