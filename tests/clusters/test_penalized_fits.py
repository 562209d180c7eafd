"""A penalised fit on a cluster is that of the frame."""

import pytest
from numpy.testing import assert_allclose

import betahat as bh


@pytest.mark.parametrize("engine", ["dask_cluster", "spark_classic"], indirect=True)
@pytest.mark.parametrize(("response", "streams"), [("y", True), ("b", True), ("b", False)])
def test_the_path_and_its_errors(engine, table, response, streams, monkeypatch):
    def fit(rows):
        return bh.lasso(f"{response} ~ x + z + g", rows, penalty=[0.05, 0.01], folds=2)

    here = fit(table)
    if streams:
        monkeypatch.setattr("betahat.base.tuning.PENALIZED_GLADLY_HELD_VALUES", 0)
    there = fit(engine.split(table))
    assert_allclose(there.tuning().to_numpy(), here.tuning().to_numpy(), rtol=1e-6)
    assert_allclose(there.coef, here.coef, rtol=1e-6, atol=1e-9)
