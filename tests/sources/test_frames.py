"""Every library's types, as columns."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reading import read, values

import betahat as bh
from betahat.base import tuning
from betahat.sources import as_source, column_of, with_columns

DATES = [dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)]
DECIMALS = [Decimal("0.1"), None, Decimal("2.3")]
SAMPLES = [
    ("number", [1, None, 3], [1, None, 3], ["Int8", "UInt64", "Float32", "int64[pyarrow]"]),
    ("number", [0.5, None, 3.0], [0.5, None, 3], ["float32", "Float64"]),
    ("number", DECIMALS, [0.1, None, 2.3], []),
    ("number", [dt.timedelta(hours=36), None], [1.5, None], ["timedelta64[ns]"]),
    ("boolean", [True, None, False], [True, None, False], ["boolean"]),
    ("text", ["b", None, "a"], ["b", None, "a"], ["string", "string[python]", "category"]),
    ("date", DATES, [1, None, -1], ["datetime64[ns]", "datetime64[s]"]),
    ("date", [dt.datetime(1970, 1, 1, 12, tzinfo=dt.UTC), None], [0.5, None], [None]),
]


@pytest.mark.parametrize(("kind", "given", "expected", "dtypes"), SAMPLES)
def test_types(kind, given, expected, dtypes):
    array = pa.array(given)
    for vector in [
        given,
        *(pd.Series(given, dtype=dtype) for dtype in [object, *dtypes]),
        pl.Series(given),
        pl.concat([pl.Series(array[:1]), pl.Series(array[1:])], rechunk=False),
        pa.array(given * 5)[3 * len(given) : 4 * len(given)],
        pa.chunked_array([array[:0], array[:1], array[1:]]),
    ]:
        column, field = column_of(vector, "x")
        assert (field.kind, values(column)) == (kind, expected), vector


@pytest.mark.parametrize("public_only", [False, True])
@pytest.mark.parametrize(("kind", "given", "expected", "dtypes"), SAMPLES)
def test_types_in_a_pandas_frame(kind, given, expected, dtypes, public_only, monkeypatch):
    frames = [pd.DataFrame({0: 7, "x": pd.Series(given, dtype=own)}) for own in [object, *dtypes]]
    if public_only:
        monkeypatch.delattr(pd.DataFrame, "_get_column_array")
    for frame in frames:
        assert as_source(frame).open(["x"]).fields["x"].kind == kind
        assert read(frame[::-1]) == {"0": [7] * len(given), "x": expected[::-1]}


def test_declared_order_survives_parquet(tmp_path):
    order, given = ("low", "mid", "high"), ["high", "low", "mid"]
    enum = pl.DataFrame({"g": pl.Series(given, dtype=pl.Enum(order))})
    ordered = pd.DataFrame({"g": pd.Categorical(given, order, ordered=True)})
    ordered.to_parquet(tmp_path / "pandas")
    enum.write_parquet(tmp_path / "polars")
    plain = pd.DataFrame({"g": pd.Categorical(given, order)})
    plain.to_parquet(tmp_path / "plain")
    plain.to_feather(tmp_path / "feather")
    for data in (enum, enum.lazy(), ordered, pa.Table.from_pandas(plain), *tmp_path.iterdir()):
        assert as_source(data).open(["g"]).fields["g"].declared == order, data
        assert read(data) == {"g": given}


def test_dictionaries_merge_by_label():
    chunks = [pa.array(run).dictionary_encode() for run in (["a", "b"], ["c", "a", None])]
    assert read(pa.table({"g": pa.chunked_array(chunks)})) == {"g": ["a", "b", "c", "a", None]}


def test_float32_is_marked():
    x = np.ones(3, np.float32)
    assert all(column_of(v, "x")[1].single for v in (x, pd.Series(x), pl.Series(x), pa.array(x)))


@pytest.mark.parametrize(
    "make", [dict, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns, copy=False)]
)
def test_floats_are_not_copied(make):
    x = np.arange(1000.0)
    (load,) = as_source(make({"x": x})).open(["x"]).store.loaders
    assert np.shares_memory(load().columns["x"], x)


def test_columns_chunked_differently(monkeypatch):
    monkeypatch.setattr(tuning, "FRAME_PART_VALUES", 1000)
    x = np.arange(20_000.0)
    gappy = [None if value % 7 == 0 else value for value in x]
    a, b = (pa.chunked_array(np.split(x, at)) for at in ([5, 5, 9000], [4500, 19_999]))
    table = pa.table({"a": a, "b": b, "c": gappy})
    assert read(table) == {"a": x.tolist(), "b": x.tolist(), "c": gappy}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, "a"]}, "mixes numbers"),
        ({"x": [1j]}, "cannot use"),
        ({"x": [1], "y": [1, 2]}, "equally long"),
        (pl.DataFrame({"x": [[1], [2, 3]]}), "cannot use"),
        (pa.table({"x": [b"a"]}), "cannot use"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "duplicate"),
        (np.ones((2, 2)), "dict of columns"),
        ({"x": pd.Series([1, 2]), "y": pd.Series([1, 2], [1, 0])}, "different indexes"),
        (pd.Series({"x": 1, "g": "a"}), r"iloc\[\[0\]\]"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(bh.BetahatError, match=message):
        read(data)


@pytest.mark.parametrize("make", [dict, pl.DataFrame, pa.table, pd.DataFrame])
def test_added_columns_keep_the_kind_of_table(make):
    data = make({"x": [1, 2]})
    extended = with_columns(data, {"fitted": np.array([0.5, np.nan])})
    assert type(extended) is type(data)
    assert read(extended) == {"x": [1, 2], "fitted": [0.5, None]}
    assert read(data) == {"x": [1, 2]}


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_the_summary_gives_the_unit_of_durations(make):
    hours = [dt.timedelta(hours=n) for n in (1, 2, 3, 4)]
    fit = bh.ols("y ~ t", make({"y": [1, 2, 4, 5], "t": hours}))
    assert fit.coef[1] == pytest.approx(1.4 * 24)
    assert fit.notes == ("Durations count as days: 't'.",)


@pytest.mark.parametrize(
    "columns",
    [pd.Index(["x", "z"], name="item"), pd.MultiIndex.from_tuples([("x", "a"), ("x", "b")])],
)
def test_added_columns_keep_all_else_about_a_pandas_frame(columns):
    data = pd.DataFrame(np.ones((3, 2)), pd.Index([7, 7, 2], name="id"), columns)
    data.attrs["unit"] = "kg"
    added = {"fitted": np.array([0.5, np.nan, 1]), "label": np.array(["a", None, "b"])}
    extended = with_columns(data, added)
    expected = data.copy()
    for name, column in added.items():
        expected[name if columns.nlevels == 1 else (name, "")] = column
    pd.testing.assert_frame_equal(extended, expected)
    assert extended.attrs == {"unit": "kg"}
    extended.columns.names = [f"renamed {level}" for level in range(columns.nlevels)]
    pd.testing.assert_frame_equal(with_columns(data, added), expected)
