"""`impute` and `lump` learn the same from partitions as from one frame."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh

dd = pytest.importorskip("dask.dataframe")


def test_partitions_give_the_same_fit():
    rng, n = np.random.default_rng(0), 90_000
    frame = pd.DataFrame({"x": np.sort(rng.normal(size=n)), "g": rng.geometric(0.5, n).astype(str)})
    frame["y"] = frame["x"] + rng.normal(size=n)
    frame.loc[: n // 2, "x"], frame.loc[::9, "g"] = np.nan, None
    local, remote = (
        bh.ols("y ~ x + g", data, impute=True, lump=20)
        for data in (frame, dd.from_pandas(frame, 3))
    )
    assert remote.terms == local.terms
    assert_allclose(remote.coef, local.coef, rtol=1e-8)
