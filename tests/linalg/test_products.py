"""Products over rows equal NumPy's, however the columns lie in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from betahat.linalg import cholesky
from betahat.linalg.cholesky import symmetric_product

LAYOUTS = {
    "by column": np.ascontiguousarray,
    "by row": np.asfortranarray,
    "a slice of rows": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("n_columns", "n_rows"), [(3, 0), (1, 60_001), (7, 9001), (24, 3000), (9, 4096), (45, 20_001)]
)
@pytest.mark.parametrize("tiled", [False, True])
def test_products(layout, n_columns, n_rows, tiled, monkeypatch):
    monkeypatch.setattr(cholesky, "has_small_matrix_kernels", lambda: tiled)
    rng = np.random.default_rng(0)
    columns, weights = LAYOUTS[layout](rng.random((n_columns, n_rows))), rng.random(n_rows)
    assert_allclose(symmetric_product(columns), columns @ columns.T, rtol=1e-12)
    found = symmetric_product(columns, weights)
    assert_allclose(found, columns * weights @ columns.T, rtol=1e-12)
    assert (found == found.T).all()
