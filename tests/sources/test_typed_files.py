"""Parquet and Arrow values arrive unchanged, and each row arrives once."""

import datetime as dt
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet
from reading import read

import betahat as bh
from betahat.sources import as_source


def one_file_each(folder, *columns):
    for number, column in enumerate(columns):
        parquet.write_table(pa.table({"v": column}), folder / f"{number}.parquet")
    return folder


def originals(data):
    return pa.Table.from_batches(as_source(data).originals())


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("kind", [pa.timestamp, pa.duration])
def test_times_in_several_units_do_not_overflow(tmp_path, kind, large, request):
    if large:
        request.getfixturevalue("small_sizes")
    far, near = pa.array([2_000_000 * 86_400_000], kind("ms")), [86_400 * 10**9] * 3000
    one_file_each(tmp_path, far, pa.array(near, kind("ns")))
    assert read(tmp_path)["v"] == [2_000_000, *[1] * 3000]


def test_the_finest_unit_is_kept_where_it_holds_every_value(tmp_path):
    one_file_each(tmp_path, pa.array([1], pa.duration("us")), pa.array([7], pa.duration("ns")))
    assert originals(tmp_path)["v"].cast(pa.int64()).to_pylist() == [1000, 7]


@pytest.mark.parametrize("pair", [(-3, 5), (3, 2**64 - 1), (-3, 2**64 - 1)])
def test_signed_and_unsigned_integers_do_not_overflow(tmp_path, pair):
    one_file_each(tmp_path, pa.array(pair[:1], pa.int8()), pa.array(pair[1:], pa.uint64()))
    assert read(tmp_path)["v"] == pytest.approx(pair)
    assert originals(tmp_path)["v"].to_pylist() == list(pair)


def test_categories_stay_categories_when_their_codes_differ_in_width(tmp_path):
    for count in (2, 200):
        levels = pd.Categorical(["z", "a"], ["z", "a", *map(str, range(count))])
        pd.DataFrame({"v": levels, "y": [1.0, count]}).to_parquet(tmp_path / f"{count}.parquet")
    assert list(bh.ols("y ~ v", tmp_path).terms) == ["Intercept", "v[a]"]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("dtype", ["category", "str", "int64"])
def test_a_partition_column_keeps_its_kind(tmp_path, dtype, large, request):
    if large:
        request.getfixturevalue("small_sizes")
    frame = pd.DataFrame({"shop": [4, 5, 7] * 500, "y": range(1500)}).astype({"shop": dtype})
    frame.to_parquet(tmp_path, partition_cols=["shop"])
    found, expected = bh.ols("y ~ shop", tmp_path), bh.ols("y ~ shop", frame)
    assert found.terms == expected.terms
    assert found.predict(frame) == pytest.approx(expected.predict(frame))


def test_folder_names_that_are_one_number_stay_apart(tmp_path):
    for name in ("1e2", "100"):
        (tmp_path / f"code={name}").mkdir()
        one_file_each(tmp_path / f"code={name}", [1])
    assert sorted(read(tmp_path)["code"]) == ["100", "1e2"]


@pytest.mark.parametrize("frequency", ["M", "Q-MAR", "W", "h"])
def test_periods_are_the_dates_on_which_they_start(tmp_path, frequency):
    frame = pd.DataFrame({"v": pd.PeriodIndex(["1969-05-06", None, "2031-02-03"], freq=frequency)})
    frame.to_parquet(tmp_path / "d.parquet")
    assert read(tmp_path) == read(pa.table(frame).to_reader()) == read(frame)


def test_periods_in_a_process_that_has_not_loaded_pandas(tmp_path):
    years = pd.period_range("1970", periods=2, freq="Y")
    pd.DataFrame({"v": years, "y": [0, 730]}).to_parquet(tmp_path / "d.parquet")
    code = "import betahat as bh; print(bh.ols('y ~ 0 + v', '.').coef[0])"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert float(done.stdout) == pytest.approx(2)


def test_periods_of_two_frequencies_are_refused(tmp_path):
    for frequency in "MD":
        periods = pd.period_range("2020", periods=2, freq=frequency)
        pd.DataFrame({"v": periods}).to_parquet(tmp_path / f"{frequency}.parquet")
    with pytest.raises(bh.BetahatError, match=r"period\[D\] in .* but period\[M\]"):
        read(tmp_path)


class Unhashable(pa.ExtensionType):
    __hash__ = None

    def __init__(self):
        super().__init__(pa.int64(), "test.unhashable")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_):
        return cls()


ODD_COLUMNS = {
    "union": pa.UnionArray.from_sparse(pa.array([0, 0, 0], pa.int8()), [pa.array([1, 2, 3])]),
    "runs": pa.RunEndEncodedArray.from_arrays([3], ["a"]),
    "interval": pa.array([pa.MonthDayNano([1, 2, 3])] * 3),
    "list view": pa.array([[1]] * 3, pa.list_view(pa.int64())),
    "wide decimals": pa.array([[1]] * 3, pa.list_(pa.decimal256(50))),
    "empty struct": pa.array([{}] * 3, pa.struct([])),
    "extension": pa.array([1, 2, 3]).cast(Unhashable()),
}


@pytest.mark.parametrize("kind", ODD_COLUMNS)
def test_an_unused_column_may_have_any_type(tmp_path, kind, request):
    pa.register_extension_type(Unhashable())
    request.addfinalizer(lambda: pa.unregister_extension_type("test.unhashable"))
    table = pa.table({"odd": ODD_COLUMNS[kind], "x": [0, 1, 2], "y": [0, 2, 1]})
    with pa.ipc.new_file(tmp_path / "d.arrow", table.schema) as writer:
        writer.write_table(table)
    for data in (tmp_path, bh.source(table.to_reader())):
        scored = bh.ols("y ~ x", data).augment(data)
        assert scored["fitted"].to_list() == pytest.approx([0.5, 1, 1.5])
        assert scored["odd"].to_list() == table["odd"].to_pylist()


def test_an_unused_lazy_column_may_have_a_type_that_arrow_lacks():
    odd = pl.Series([[{"n": 1}]], dtype=pl.List(pl.Struct({"n": pl.Int128})))
    assert read(pl.LazyFrame({"odd": odd, "x": [4]}), ["x"]) == {"x": [4]}


@pytest.mark.parametrize("repeated", [False, True])
def test_long_text_is_read_a_few_rows_at_a_time(small_sizes, tmp_path, repeated):
    notes = ["n" * 2000] * 400 if repeated else [*[""] * 100, *(f"{k:2000}" for k in range(300))]
    one_file_each(tmp_path, notes)
    batches = list(as_source(tmp_path).originals())
    assert max(batch.get_total_buffer_size() for batch in batches) < 30_000
    assert pa.Table.from_batches(batches)["v"].to_pylist() == notes


@pytest.mark.parametrize("place", ["", "*", "**/*.parquet"])
def test_links_add_no_rows(tmp_path, place):
    (folder := tmp_path / "year=2024").mkdir()
    one_file_each(folder, [1, 2])
    (tmp_path / "current").symlink_to(folder)
    (tmp_path / "first.parquet").symlink_to(folder / "0.parquet")
    (folder / "up").symlink_to(tmp_path)
    os.link(folder / "0.parquet", folder / "copy.parquet")
    if "**" in place:
        (folder / "up").unlink()  # which glob itself would follow
    assert read(tmp_path / place) == {"v": [1, 2], "year": [2024, 2024]}


def test_equal_partitions_that_share_storage_are_both_read(tmp_path):
    for name in ("k=1", "k=2"):
        (tmp_path / name).mkdir()
    os.link(one_file_each(tmp_path / "k=1", [9]) / "0.parquet", tmp_path / "k=2" / "0.parquet")
    assert read(tmp_path) == {"v": [9, 9], "k": [1, 2]}


def test_hidden_folders_are_not_partitions(tmp_path):
    for name in ("_day=1", ".staging=2"):
        (tmp_path / name).mkdir()
        one_file_each(tmp_path / name, [dt.date(1970, 1, 2)])
    assert read(tmp_path) == {"v": [1], "_day": [1]}


@pytest.mark.parametrize("place", ["", "k=1", "*/*.parquet"])
def test_no_folder_or_glob_reads_a_delta_table(tmp_path, place):
    for name in ("_delta_log", "k=1"):
        (tmp_path / name).mkdir()
    one_file_each(tmp_path / "k=1", [1])
    with pytest.raises(bh.BetahatError, match="is a Delta table"):
        read(tmp_path / place)
    assert read(tmp_path / "k=1" / "0.parquet") == {"v": [1]}


def test_periods_in_an_arrow_table_are_dates():
    frame = pd.DataFrame({"v": pd.period_range("2020-01", periods=3, freq="M")})
    assert read(pa.table(frame)) == read(frame)


def test_augment_converts_only_the_numbers_that_lose_nothing_or_are_used(saved):
    path = saved("x,y,code\n1.50,2,1.10\n2.50,4,1.1\n3.00,9,1.2\n")
    assert bh.ols("y ~ x", path).augment(path).row(0)[:3] == (1.5, 2, "1.10")


def test_a_model_is_not_saved_over_a_table(saved):
    path = saved("x,y\n1,2\n2,4\n3,5\n")
    with pytest.raises(bh.BetahatError, match="not a saved model"):
        bh.save(bh.ols("y ~ x", path), path)
    assert path.read_text().startswith("x,y")


@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32, pl.Int16])
@pytest.mark.parametrize("form", ["lazy", "arrow", "stream", "parquet", "ipc"])
def test_a_matrix_is_read_from_every_typed_source(small_sizes, tmp_path, form, dtype):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-99, 99, (900, 3)), rng.normal(size=900)
    cells = x.tolist()
    cells[5], cells[700][1] = None, None
    frame = pl.DataFrame({"X": pl.Series(cells, dtype=pl.Array(dtype, 3)), "y": y})[3:]
    frame.write_parquet(tmp_path / "parquet.parquet", row_group_size=400)
    frame.write_ipc(tmp_path / "ipc.arrow")
    table = frame.to_arrow()
    forms = {"lazy": frame.lazy(), "arrow": table, "stream": bh.source(table.to_reader(250))}
    data = forms[form] if form in forms else next(tmp_path.glob(f"{form}.*"))
    used = np.setdiff1d(range(3, 900), [5, 700])
    expected = np.linalg.lstsq(np.column_stack([np.ones(900), x])[used], y[used])[0]
    with pytest.warns(bh.BetahatWarning, match="Dropped 2 rows"):
        fit = bh.ols("y ~ X", data)
    assert fit.coef == pytest.approx(expected)
    with pytest.warns(bh.BetahatWarning, match="Left 2 rows"):
        assert fit.predict(data) == pytest.approx(fit.predict(frame), nan_ok=True)
