"""A table means the same after other libraries have saved or converted it."""

import datetime as dt

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet
from reading import read, text

import betahat as bh

Y = [0.0, 10.0, 0.1, 10.1]


@pytest.mark.parametrize("name", [None, "id", "__null_dask_index__"])
def test_a_saved_index_is_not_a_predictor(name, tmp_path):
    frame = pd.DataFrame({"y": Y, "x": [1, 2, 3, 5]}, pd.Index([3, 9, 4, 7], name=name))
    frame.to_parquet(tmp_path / "rows")
    for data in (pa.table(frame), tmp_path / "rows"):
        assert bh.ols("y ~ .", data).terms == ["Intercept", "x"]


def test_a_categorical_of_numbers_stays_a_factor(tmp_path):
    pd.DataFrame({"y": Y, "k": pd.Categorical([1, 10, 1, 10])}).to_parquet(tmp_path / "rows")
    for data in (tmp_path / "rows", parquet.read_table(tmp_path / "rows")):
        assert bh.ols("y ~ k", data).terms == ["Intercept", "k[10]"]


@pytest.mark.parametrize("keys", [["00501", "10001"], ["1.1", "1.10"], [1, 2], [1.0, 2.5]])
def test_folder_names_keep_codes_as_text(keys, tmp_path):
    pd.DataFrame({"y": [1, 2], "key": keys}).to_parquet(tmp_path / "rows", partition_cols=["key"])
    assert sorted(read(tmp_path / "rows")["key"]) == keys


def test_a_glob_passes_over_markers(tmp_path):
    pl.DataFrame({"y": Y}).write_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path / "*") == read(tmp_path / "**") == {"y": Y}
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(bh.BetahatError, match="Delta table"):
        read(tmp_path)


def test_sparks_late_timestamps(tmp_path):
    table = pa.table({"t": [dt.datetime(9999, 12, 31)]})
    old = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(table, tmp_path / "rows", **old)
    assert read(tmp_path / "rows") == read(table)


@pytest.mark.parametrize(
    ("formula", "trained", "new"),
    [
        ('y ~ I(g == "yes")', ["no", "yes"], "g\nNo\nyes\nYes\n"),
        ('y ~ I(g == "TRUE")', ["FALSE", "TRUE"], "g\nFalse\nTrue\nTrue\n"),
        ("y ~ I(g == TRUE)", [False, True], {"g": ["FALSE", "TRUE", "true"]}),
        ("y ~ I(g %in% c(TRUE))", [False, True], {"g": ["FALSE", "TRUE", "true"]}),
        ("y ~ I(g == 2)", [1, 2], "g\n1.0\n2.0\n2\n"),
        ("y ~ g", [1, 2], "g\n1.0\n2.0\n2\n"),
    ],
)
def test_labels_match_however_they_come_back(formula, trained, new):
    fit = bh.ols(formula, {"y": Y, "g": pd.Categorical(trained * 2)})
    assert_allclose(fit.predict(text(new) if isinstance(new, str) else new), [0.05, 10.05, 10.05])


def test_augment_keeps_the_codes_of_a_text_file():
    kept = {"phone": "+14155550100", "sku": "12E3", "account": "1234-", "region": "NA"}
    rows = text(f"x,{','.join(kept)}\n2,{','.join(kept.values())}\n")
    found = bh.ols("y ~ x", {"y": Y, "x": [1, 2, 3, 5]}).augment(rows)
    assert found.drop("fitted").row(0, named=True) == {"x": 2} | kept


def test_columns_of_types_that_polars_or_arrow_lacks(tmp_path):
    rows = pl.DataFrame({"y": Y, "x": [1, 2, 3, 5]})
    fit = bh.ols("y ~ x", rows.with_columns(wide=pl.lit(1, pl.Int128)).lazy())
    odd = {
        "at": pa.array([0], pa.timestamp("us", "+05:30")),
        "amount": pa.array([1], pa.decimal256(40, 1)),
        "json": pa.array(["{}"], pa.json_()),
    }
    parquet.write_table(pa.table({"x": [2]} | odd), tmp_path / "rows")
    found = fit.augment(tmp_path / "rows").row(0)
    assert found[1:4] == (dt.datetime(1970, 1, 1, tzinfo=dt.UTC), "1.0", "{}")
