"""Cross-products of blocks whose factors are left as codes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base import tuning


def sites(n_rows, n_levels=8):
    rng = np.random.default_rng(0)
    g, x = np.arange(n_rows) % n_levels, rng.normal(1, 1, n_rows)
    return {"g": g.astype(str), "x": x, "y": rng.poisson(np.exp(1 + np.sin(g) * x / 3))}


@pytest.mark.parametrize("most_cells", [1, 1000])
def test_a_whole_block_and_some_of_its_rows_add_up(most_cells, monkeypatch):
    monkeypatch.setattr(tuning, "DENSE_CROSSTAB_CELLS", most_cells)
    data = sites(200)
    with bh.ols("y ~ g / x", data)._model.training_rows(data) as rows:
        (block,) = rows.map(lambda block: block)
    assert len(block.coded) == 2
    some = block.take(np.arange(0, 200, 3))
    x = np.vstack([block.toarray(), some.toarray()])
    assert_allclose(block.gram().merge(some.gram()).matrix(), x.T @ x, atol=1e-10)
