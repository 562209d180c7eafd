"""Sums of products over many rows, which let other threads run meanwhile.

NumPy's `@` keeps the interpreter lock when its result is small, however long the sums are.
"""

from functools import reduce

import numpy as np

from betahat.base.arrays import Floats

_LOCKED_RESULTS = 500  # the most values for which `@` keeps the lock
_FEW_VALUES = 50_000
_CACHED_VALUES = 250_000


def inner(left: Floats, right: Floats) -> Floats:
    """Return left @ right.T, for (k, rows) columns or single vectors."""
    n_rows = left.shape[-1]
    if left.flags.forc and right.flags.forc:  # otherwise `dot` would copy them
        return np.asarray(np.dot(left, right.T))
    if max(left.size, right.size) <= _FEW_VALUES:
        return left @ right.T
    # A stack of partial sums is a result large enough.
    n_runs = _LOCKED_RESULTS * n_rows**2 // (left.size * right.size) + 1
    if n_runs == 1 or n_runs > n_rows:
        return left @ right.T
    whole = n_rows - n_rows % n_runs
    lefts, rights = (x[..., :whole].reshape(-1, n_runs, whole // n_runs) for x in (left, right))
    rest: Floats = left[..., whole:] @ right[..., whole:].T
    sums = (lefts.transpose(1, 0, 2) @ rights.transpose(1, 2, 0)).sum(axis=0)
    return np.asarray(rest + sums.reshape(rest.shape))


def symmetric_product(columns: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted cross-products of (k, rows) columns."""
    if weights is not None:
        roots, step = np.sqrt(weights), max(8_192, _CACHED_VALUES // len(columns))
        runs = [slice(start, start + step) for start in range(0, max(len(roots), 1), step)]
        return reduce(np.add, (_scaled_product(columns[:, run], roots[run]) for run in runs))
    if len(columns) % 2 == 0 or columns.size <= _FEW_VALUES:
        return inner(columns, columns)  # NumPy sees that this needs only half the work
    # BLAS is markedly slower with an odd number of columns.
    result = np.empty((len(columns), len(columns)))
    result[1:, 1:] = inner(columns[1:], columns[1:])
    result[0] = result[:, 0] = inner(columns, columns[0])
    return result


def _scaled_product(columns: Floats, scales: Floats) -> Floats:
    """Scale each row and take the cross-products. The copy has an even number of columns."""
    size = len(columns)
    scaled = np.empty_like(columns, shape=(size + size % 2, len(scales)))
    np.multiply(columns, scales, out=scaled[:size])
    scaled[size:] = 0.0
    return inner(scaled, scaled)[:size, :size]
