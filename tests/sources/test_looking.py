"""Every source has a length, columns, a head, a readable repr and `to_polars`."""

import datetime as dt
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse

import betahat as bh
from betahat.base import limits
from betahat.sources import Source

ROWS = pl.DataFrame(
    {
        "id": range(3000),
        "x": [None if k % 7 == 0 else k / 4 for k in range(3000)],
        "g": ["a", "b", "c"] * 1000,
    }
)


def written(write):
    def make(folder):
        write(folder / "rows")
        return folder / "rows"

    return make


KINDS = {
    "polars": lambda _: ROWS,
    "pandas": lambda _: ROWS.to_pandas(),
    "dict": lambda _: ROWS.to_dict(as_series=False),
    "records": lambda _: ROWS.to_dicts(),
    "lazy": lambda _: ROWS.lazy(),
    "stream": lambda _: ROWS.to_arrow().to_reader(100),
    "csv": written(ROWS.write_csv),
    "german": written(
        lambda path: ROWS.write_csv(path, separator=";", decimal_comma=True, null_value="NA")
    ),
    "parquet": written(lambda path: ROWS.write_parquet(path, row_group_size=500)),
    "json": written(ROWS.write_ndjson),
    "stata": written(lambda path: ROWS.to_pandas().to_stata(path, write_index=False)),
}


@pytest.fixture(params=KINDS)
def source(request, tmp_path, small_sizes):
    return bh.source(KINDS[request.param](tmp_path))


def test_a_source_gives_back_its_rows(source):
    assert (len(source), source.columns) == (3000, ["id", "x", "g"])
    assert_frame_equal(source.to_polars(), ROWS, check_dtypes=False)
    for n in (0, 5, 1500, 4000):
        assert_frame_equal(source.head(n), ROWS.head(n), check_dtypes=False)


def test_the_halves_of_a_split_give_the_rows_that_models_get(source):
    halves = bh.split(bh.source(source, where="id >= 1000"), test=0.25)
    assert list(map(len, halves)) == [1500, 500]
    frames = [half.to_polars() for half in halves]
    assert_frame_equal(pl.concat(frames).sort("id"), ROWS[1000:], check_dtypes=False)
    for half, frame in zip(halves, frames, strict=True):
        assert_frame_equal(half.head(), frame.head())
        assert bh.ols("id ~ 1", half).coef[0] == pytest.approx(frame["id"].mean())


def test_printing_or_testing_a_source_reads_nothing(source, monkeypatch):
    _, test = bh.split(bh.source(source, where="id > 9"))
    for kind in {Source, type(source), type(test)}:
        for method in ("open", "read", "originals"):
            monkeypatch.setattr(kind, method, lambda *_: pytest.fail("It read rows."))
    for each in (source, test):
        assert each
        assert "'id', 'x', 'g'" in repr(each)
        with pytest.raises(TypeError, match="not iterable"):
            list(each)
    assert "id > 9; of those, the test rows" in repr(test)
    assert repr(test).startswith(repr(source).partition("Columns")[0])


def test_a_file_is_named(saved):
    assert "table.csv (text)" in repr(bh.source(saved("a;b\n1;2\n")))


def test_no_rows_have_a_length_of_zero(saved):
    assert len(bh.source(ROWS, where="id < 0")) == len(bh.source(saved("a,b\n"))) == 0


def test_text_is_given_as_a_model_reads_it():
    text = (
        "day;at;price;ok;zip;size;n;n\n"
        "13.01.2024;2024-03-01T06:00:01;1.200,50 €;true;007;1;1;2\n"
        "NA;;-;FALSE;010;about 2;3;4\n"
        "02.03.1969;2024-03-01T00:00:00;3,25 €;;011;3;5;6\n"
    )
    assert bh.source(io.StringIO(text), text="zip").to_polars().to_dict(as_series=False) == {
        "day": [dt.date(2024, 1, 13), None, dt.date(1969, 3, 2)],
        "at": [dt.datetime(2024, 3, 1, 6, 0, 1), None, dt.datetime(2024, 3, 1)],
        "price": [1200.5, None, 3.25],
        "ok": [True, False, None],
        "zip": ["007", "010", "011"],
        "size": ["1", "about 2", "3"],  # which a model would refuse
        "n": ["1", "3", "5"],
        "n_": ["2", "4", "6"],
    }


def test_head_does_not_read_to_the_end_of_a_long_file(saved, small_sizes, monkeypatch):
    monkeypatch.setattr(limits, "HEAD_TYPED_ROWS", 100)
    source = bh.source(saved("a,b\n" + "1,2\n" * 30_000 + "1,2,3\n" + "1,2\n" * 3000))
    assert source.head(2).rows() == [(1, 2), (1, 2)]
    with pytest.raises(bh.BetahatError, match=r"30,?002"):
        source.to_polars()


def test_a_gap_late_in_a_column_of_whole_numbers(saved, small_sizes):
    loaded = bh.source(saved("a,b\n" + "1,2\n" * 9000 + "NA,2\n" + "3,2\n" * 9000)).to_polars()
    assert (loaded["a"].sum(), loaded["a"].null_count()) == (36_000, 1)


def test_loaded_rows_keep_their_baseline():
    grades = pd.Categorical(["low", "high", "mid"] * 8, ["mid", "low", "high"])
    train, _ = bh.split(pd.DataFrame({"g": grades, "y": np.arange(24.0)}))
    assert bh.ols("y ~ g", train.to_polars()).terms == ["Intercept", "g[low]", "g[high]"]


def test_a_negative_head_is_refused():
    with pytest.raises(bh.BetahatError, match="n must"):
        bh.source(ROWS).head(-1)


@pytest.mark.parametrize(
    "odd",
    [
        [1, "a"],
        [2**70, 1],
        np.array([1j, 2j]),
        sparse.csr_array(np.eye(2)),
        sparse.bsr_array((2, 2)),
    ],
)
def test_a_column_that_cannot_be_copied_is_named(odd):
    with pytest.raises(bh.BetahatError, match="'odd' cannot be copied"):
        bh.source({"x": [1, 2], "odd": odd}).to_polars()


@pytest.mark.parametrize("kind", [np.array, list, pd.DataFrame, pl.DataFrame])
def test_a_matrix_is_copied_row_by_row(kind):
    rows = {"m": kind(np.array([[1, 2], [3, 4]])), "s": pd.arrays.SparseArray([np.nan, 5])}
    assert bh.source(rows).to_polars().rows() == [([1, 2], None), ([3, 4], 5)]
