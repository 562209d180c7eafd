"""Linear algebra on a small matrix for each of many levels, which lie along the last axis."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Floats


def multiply(left: Floats, right: Floats) -> Floats:
    """Return each level's matrix product."""
    return np.asarray(np.einsum("ijl,jkl->ikl", left, right))


def apply(matrices: Floats, vectors: Floats) -> Floats:
    """Multiply each level's (k, k) matrix into vectors of shape (..., k, levels)."""
    return np.asarray(np.einsum("ijl,...jl->...il", matrices, vectors))


def share_left(own: Floats, root: Floats) -> Floats:
    """Return (I + own D)⁻¹. As I less the share taken, it would lose a digit to each of own D."""
    if len(own) == 1:
        return np.asarray(1 / (1 + own * np.square(root).sum()))
    # Along D's axes the matrix is a rescaled positive definite one, so elimination need not pivot.
    axes, deviations, _ = np.linalg.svd(root)
    inverse = _between(axes.T, own, axes * deviations**2)
    for i, row in enumerate(inverse):
        pivot, row[i] = 1 + row[i], 1.0
        row /= pivot
        for other in (*inverse[:i], *inverse[i + 1 :]):
            multiple, other[i] = other[i].copy(), 0.0
            other -= multiple * row
    return _between(axes, inverse, axes.T)


def _between(left: Floats, matrices: Floats, right: Floats) -> Floats:
    """Multiply each level's matrix by the same two, on its left and its right."""
    return np.asarray(right.T @ (left @ matrices.reshape(len(left), -1)).reshape(matrices.shape))


def posterior_root(products: Floats, root: Floats) -> tuple[Floats, float]:
    """Return R with R'R = Λ(Λ'AΛ + I)⁻¹Λ' for each level's A, and the sum of log|Λ'AΛ + I|."""
    k, _, n_levels = products.shape
    left = _between(root.T, products, root)
    result = np.repeat(root.T[:, :, None], n_levels, axis=2)
    log_determinant = 0.0
    for j in range(k):  # Cholesky's elimination, applied to Λ' as it goes
        pivot = left[j, j] + 1
        if not pivot.min() > 0:
            raise np.linalg.LinAlgError("A level's information is not positive.")
        log_determinant += np.log(pivot).sum()
        for i in range(j + 1, k):
            ratio = left[i, j] / pivot
            left[i, j + 1 : i + 1] -= ratio * left[j + 1 : i + 1, j]
            result[i] -= ratio * result[j]
        result[j] /= np.sqrt(pivot)
    return result, float(log_determinant)


def summed_squares(roots: Floats, columns: Floats) -> Floats:
    """Return the sum over levels of B R'R B', for B of shape (p, k, levels)."""
    result = np.zeros((len(columns),) * 2)
    for run in _runs(columns):
        half = apply(roots[..., run], columns[..., run]).reshape(len(columns), -1)
        result += half @ half.T
    return result


def quadratic(matrix: Floats, columns: Floats) -> Floats:
    """Return each level's B' matrix B, for B of shape (p, k, levels)."""
    _, k, n_levels = columns.shape
    result = np.zeros((k, k, n_levels))
    for run, i in product(_runs(columns), range(k)):
        own = columns[..., run]
        result[i, : i + 1, run] = np.einsum("pl,pjl->jl", matrix @ own[:, i], own[:, : i + 1])
        result[:i, i, run] = result[i, :i, run]
    return result


def by_level(matrices: Floats) -> Any:
    """Return the sparse matrix that has these blocks, with effects in the usual order."""
    from scipy.sparse import csr_array

    k, _, n_levels = matrices.shape
    size = k * n_levels
    columns = np.tile(np.arange(size).reshape(k, n_levels).T.ravel(), k)
    values = matrices.swapaxes(1, 2).ravel()
    return csr_array((values, columns, np.arange(size + 1) * k), shape=(size, size))


def blocks_of(matrix: Any, k: int, n_levels: int) -> Floats:
    """Undo `by_level`, for the top left corner of a dense or sparse matrix."""
    result = np.empty((k, k, n_levels))
    for i, j in product(range(k), repeat=2):
        result[i, j] = matrix.diagonal((j - i) * n_levels)[min(i, j) * n_levels :][:n_levels]
    return result


def row_products(left: Any, right: Any, k: int) -> Floats:
    """Return `blocks_of(left @ right.T)` alone, for a sparse `left`."""
    n = left.shape[0] // k
    runs = [slice(i * n, (i + 1) * n) for i in range(k)]
    sums = [left[one].multiply(right[other]).sum(axis=1) for one, other in product(runs, repeat=2)]
    return np.reshape(sums, (k, k, n))


def sparse_quadratic(matrix: Floats, rows: Any, k: int) -> Floats:
    """Return `blocks_of(rows @ matrix @ rows.T)` alone, for sparse rows and a dense matrix."""
    n = rows.shape[0] // k
    result = np.empty((k, k, n))
    step = tuning.SPARSE_RUN_VALUES // len(matrix) + 1
    for start in range(0, n, step):
        stop = min(start + step, n)
        runs = [rows[i * n + start : i * n + stop] for i in range(k)]
        for i, run in enumerate(runs):
            through = run @ matrix
            for j, other in enumerate(runs[: i + 1]):
                owners = np.repeat(np.arange(stop - start), np.diff(other.indptr))
                sums = np.bincount(
                    owners, through[owners, other.indices] * other.data, stop - start
                )
                result[i, j, start:stop] = result[j, i, start:stop] = sums
    return result


def pair_table(rows: Any, k: int) -> Any:
    """Return what turns a flattened matrix into half its `sparse_quadratic`; None if too large.

    Its rows are the Kronecker products of a level's rows with each other. Each pair of entries is
    listed once, so the other half is the transpose.
    """
    from scipy.sparse import csr_array, vstack

    n, width = rows.shape[0] // k, rows.shape[1]
    counts = np.diff(rows.indptr).reshape(k, n).astype(np.int64)
    if np.square(counts.sum(axis=0)).sum() > tuning.CROSSED_PAIRS:
        return None
    runs, parts = [rows[i * n : (i + 1) * n] for i in range(k)], []
    for (i, left), (j, right) in product(enumerate(runs), repeat=2):
        # Each entry of `left` is paired with this many of `right`, from the start of its level.
        firsts, sizes = np.repeat(right.indptr[:-1], counts[i]), np.repeat(counts[j], counts[i])
        sizes = np.arange(1, left.nnz + 1) - firsts if i == j else sizes * (i > j)
        bounds = np.append(0, sizes.cumsum())
        partners = np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], sizes)
        values = right.data[partners] * np.repeat(left.data, sizes)
        if i == j:
            values[bounds[1:] - 1] /= 2
        columns = right.indices[partners] + np.repeat(left.indices * width, sizes)
        starts = bounds[left.indptr].astype(columns.dtype)
        parts.append(csr_array((values, columns, starts), shape=(n, width**2)))
    return vstack(parts, format="csr") if k > 1 else parts[0]


def _runs(columns: Floats) -> Iterator[slice]:
    """Split the levels so that a run's columns stay in cache; give no runs if there are none."""
    p, k, n_levels = columns.shape
    if p:
        step = max(tuning.LEVEL_RUN_VALUES // (p * k), p)
        yield from (slice(start, start + step) for start in range(0, n_levels, step))
