"""Cross-products of columns over many rows."""

import numpy as np

from betahat.base.arrays import Floats

_CACHED_VALUES = 250_000


def symmetric_product(columns: Floats, weights: Floats | None = None) -> Floats:
    """Return the weighted cross-products of (k, rows) columns."""
    # Unlike `@`, `dot` always releases the interpreter lock. It too sees the symmetry.
    if weights is None:
        return np.asarray(np.dot(columns, columns.T))
    roots, step = np.sqrt(weights), max(8_192, _CACHED_VALUES // len(columns))
    runs = (slice(start, start + step) for start in range(0, max(len(roots), 1), step))
    return np.asarray(sum(symmetric_product(columns[:, run] * roots[run]) for run in runs))
