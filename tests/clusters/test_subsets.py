"""`where` and `split` choose the same rows on a cluster as in a frame."""

import pytest
from numpy.testing import assert_allclose

import betahat as bh

pytestmark = pytest.mark.parametrize("engine", ["dask_threads", "spark_classic"], indirect=True)


def test_a_filter_keeps_the_same_rows(engine, table):
    table = table.assign(u=table["z"].where(table.index % 5 > 0))
    source = bh.source(engine.split(table), where='u > mean(u) | g == "rare"')
    kept = table[(table["u"] > table["u"].mean()) | (table["g"] == "rare")]
    fit = bh.lda("b ~ x", source)
    scored, expected = engine.collect(fit.augment(source)), bh.lda("b ~ x", kept).augment(kept)
    assert list(scored) == list(expected)
    assert_allclose(scored.select_dtypes(float), expected.select_dtypes(float))
    with pytest.raises(bh.BetahatError, match="No row is left"):
        bh.ols("y ~ x", bh.source(engine.split(table), where="z < 0"))


def test_a_split_does_not_depend_on_partitions(engine, table):
    sources = (bh.source(rows, where="w > 1") for rows in (engine.split(table), table))
    (train, test), (local_train, local_test) = (bh.split(rows, stratify="k") for rows in sources)
    fit, expected = bh.ols("y ~ x", train), bh.ols("y ~ x", local_train)
    assert_allclose(engine.collect(fit.augment(test))["fitted"], expected.predict(local_test))


def test_a_split_by_time_holds_out_the_same_rows(engine, table):
    test, expected = (bh.split(rows, time="site")[1] for rows in (engine.split(table), table))
    assert test.to_polars().rows() == expected.to_polars().rows()


def test_rows_on_a_cluster_can_be_looked_at(engine, table):
    whole = bh.source(engine.split(table))
    assert (len(whole), whole.columns) == (len(table), list(table))
    assert whole.head(3).rows() == bh.source(table).head(3).rows()
    assert len(bh.source(whole, where="z < 0")) == 0
    test, expected = (bh.split(rows)[1] for rows in (whole, table))
    assert " frame\nRows:    the test rows" in repr(test)
    assert len(test) == len(expected)
    assert test.to_polars().rows() == expected.to_polars().rows()
    assert test.head(40).rows() == expected.head(40).rows()
