"""Fits by group are the same on a cluster, whose partitions each hold a part of every group."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import betahat as bh


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("engine", ["dask_cluster", "spark_classic"], indirect=True)
def test_fits_by_group(engine, table):
    rows = table.assign(
        z=np.where(table["site"] == 3, 1.0, table["z"]), x=table["x"].where(table["site"] != 4)
    )
    for response, model in [("y", "ols"), ("b", "logit")]:
        remote, local = (
            bh.fit(f"{response} ~ x + z", data, model, by="site", vcov="HC1")
            for data in (engine.split(rows), rows)
        )
        assert_frame_equal(remote.tidy(), local.tidy(), rel_tol=1e-6)
        assert_frame_equal(remote.glance(), local.glance(), rel_tol=1e-6)
        assert remote.failures["site"].to_list() == [4]
        scored = engine.collect(remote.augment(engine.split(rows)))
        assert_allclose(scored["fitted"], local.augment(rows)["fitted"], rtol=1e-6)
    assert engine.holds_nothing()
