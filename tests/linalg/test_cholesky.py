"""Each way of factoring cross-products agrees with a QR factorisation of the columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from betahat.linalg.cholesky import orthogonalize


@pytest.mark.parametrize("sizes", [(3,), (700,), (700, 40), (40, 700), (150, 900)])
@pytest.mark.parametrize("repeated", [False, True])
def test_residual_lengths_and_inverse(sizes, repeated):
    rng = np.random.default_rng(0)
    n = 3000
    factors = [rng.permutation(n)[:, None] % size == np.arange(1, size) for size in sizes]
    x = np.column_stack([np.ones(n), rng.normal(size=(n, 4)), *factors, rng.normal(size=n)])
    given = np.insert(x, 3, x[:, 1], axis=1) if repeated else x
    found = orthogonalize(given.T @ given)
    assert (found.levels is None) == (sizes == (3,))
    kept = np.flatnonzero(found.independent)
    assert len(kept) == x.shape[1]
    assert_allclose(found.squares[kept], np.linalg.qr(x, "r").diagonal() ** 2, rtol=1e-10)
    residuals = given @ found.combinations
    assert_allclose(residuals.T @ residuals, np.diag(found.squares), atol=1e-8)
    expected = np.linalg.inv(x.T @ x)
    assert_allclose(found.select(kept).inverse(), expected, atol=1e-11)
    assert_allclose(found.times(4).compact_inverse.diagonal()[kept], expected.diagonal() / 4)
