"""A value stays what it was in conditions and factors, whatever holds it."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet
from support import r_answers

import betahat as bh
from betahat.base import tuning

R = r_answers("values")
BIG = 2**60
Y = [1.0, 4.0, 2.0, 8.0, 5.0, 7.0]


def computed(expression, data):
    return bh.model_matrix(f"~ 0 + I(({expression}) + 0)", data)[:, 0].to_list()


@pytest.fixture(params=["pandas", "polars", "lazy", "parquet", "dask"])
def held(request, tmp_path):
    def hold(**columns):
        frame = pd.DataFrame({"y": Y, **columns})
        if request.param == "dask":
            return pytest.importorskip("dask.dataframe").from_pandas(frame, 2)
        if request.param == "parquet":
            frame.to_parquet(tmp_path / "rows")
            return tmp_path / "rows"
        return {
            "pandas": frame,
            "polars": pl.from_pandas(frame),
            "lazy": pl.from_pandas(frame).lazy(),
        }[request.param]

    return hold


def total_where(data, condition):
    with warnings.catch_warnings(action="ignore"):  # one row may be left
        fit = bh.ols("y ~ 1", bh.source(data, where=condition))
    return round(fit.coef[0] * fit.nobs)


@pytest.mark.parametrize("expression", R["values"])
def test_expressions_match_r(expression):
    assert_allclose(computed(expression, R["data"]), R["values"][expression], rtol=1e-14)


def test_fractions_that_agree_to_15_digits_are_one_level():
    rows = {"y": Y, "x": [0.1 + 0.2, 0.3, 1 / 3, 1 / 3, 0.7 + 0.1, 0.8]}
    fit = bh.ols("y ~ 0 + C(x)", rows)
    assert list(fit.terms) == ["C(x)[0.3]", "C(x)[0.333333333333333]", "C(x)[0.8]"]
    assert_allclose(fit.predict(rows), [2.5, 2.5, 5, 5, 6, 6])
    assert_allclose(fit.predict({"x": repr(1 / 3)}), [5])


@pytest.mark.parametrize(
    "condition",
    ["g == 1", "1 != g", "g < 2", "g %in% c(1, 2)", "g == y", "g == TRUE", "!(C(g) == 1)"],
)
@pytest.mark.parametrize("words", ["ab", "12"])
def test_text_is_not_compared_with_a_number(held, words, condition):
    data = held(g=list(words * 3))
    with pytest.raises(bh.BetahatError, match="which is text"):
        total_where(data, condition)
    with pytest.raises(bh.BetahatError, match="which is text"):
        bh.ols(f"y ~ I({condition})", data)


def test_a_categorical_of_numbers_is_compared_with_one(held, tmp_path):
    data = held(g=pd.Categorical([1, 2, 3] * 2))
    assert total_where(data, "g != 2") == 18
    (tmp_path / "new.csv").write_text("g\n2\n3\n")
    assert_allclose(bh.ols("y ~ I(g == 2)", data).predict(tmp_path / "new.csv"), [4.5, 4.5])


@pytest.mark.parametrize(
    ("condition", "total"),
    [
        ("dose <= 0.2", 18),
        ("0.2 < dose", 9),
        ("dose == 0.1", 9),
        ("dose %in% c(0.1, 0.3)", 18),
        ("-dose >= -1/5", 18),
        ("ifelse(y > 0, dose, 0) <= 0.2", 18),
        ("dose * 10 <= 2", 18),
        ("dose - dose < 1e-60", 27),
        ("cut(dose, c(0, 0.2, 1), labels=FALSE) == 1", 18),
    ],
)
def test_float32_equals_the_number_that_it_shows(held, condition, total):
    assert total_where(held(dose=np.float32([0.1, 0.2, 0.3] * 2)), condition) == total


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("condition", "total"),
    [
        (f"id == {BIG + 1}", 12),
        (f"id > {BIG + 1}", 14),
        (f"id < {BIG + 1} | id == {BIG + 2}", 3),
        (f"id %in% c({BIG + 1}, {BIG + 3})", 24),
        (f"-id == -{BIG + 1}", 12),
        (f"id - {BIG} == 2", 2),
        ("id %% 2 == 1", 24),
        ("id == other", 7),
        ("pmax(id, other) == id", 14),
        (f"ifelse(y > 4, id, 0) == {BIG + 1}", 8),
        (f"C(id) == {BIG + 1}", 12),
    ],
)
def test_long_integers_are_compared_exactly(held, condition, total, gaps):
    ids = pd.array([BIG + k for k in (0, 1, 2, 1, 3, 3)], "Int64")
    others = pd.array([BIG + k for k in (4, 4, 2, 4, 3, 2)], "Int64")
    if gaps:
        others[0] = None
    assert total_where(held(id=ids, other=others), condition) == total


@pytest.mark.parametrize("ids", [np.int64(BIG), np.int64(-BIG), np.uint64(2**63 + 1024)])
@pytest.mark.filterwarnings("ignore:The errors of")
def test_long_integers_tell_groups_apart(held, ids):
    small = np.array([0, 0, 1, 1, 2, 2], ids.dtype)
    x = [0.3, 1.0, 0.2, 2.0, 0.9, 0.1]
    data, plain = held(id=ids + small, x=x), {"y": Y, "id": small, "x": x}
    for formula, options in [("y ~ C(id)", {}), ("y ~ x | id", {}), ("y ~ 1", {"cluster": "id"})]:
        fit, expected = (bh.ols(formula, rows, **options) for rows in (data, plain))
        assert_allclose(fit.tidy()["std_error"], expected.tidy()["std_error"])
    assert bh.ols(f"y ~ C(id, ref={ids + small[2]})", data).coef[0] == pytest.approx(5)


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("write", [parquet.write_table, write_arrow])
@pytest.mark.parametrize("from_pandas", [True, False])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(
    "levels",
    [[1, 5, 20], np.float32([0.1, 0.2, 0.5]), pd.date_range("2020-01-01", periods=3), list("abc")],
)
def test_a_categorical_stays_a_factor_in_a_file(levels, ordered, from_pandas, write, tmp_path):
    frame = pd.DataFrame({"y": Y, "g": pd.Categorical.from_codes([2, 0, 1] * 2, levels, ordered)})
    table = pa.table(frame)
    write(table if from_pandas else table.replace_schema_metadata(), tmp_path / "rows")
    fit = bh.ols("y ~ 0 + g", tmp_path / "rows")
    assert list(fit.terms) == [f"g[{level!s}]" for level in levels]
    assert_allclose(fit.predict(frame), [4.5, 4.5, 4.5] * 2)


@pytest.mark.parametrize(
    ("formula", "name"),
    [("y ~ .", "Intercept"), ("y ~ g + `g[b]`", "g[b]"), ("y ~ log(x) + `log(x)`", "log(x)")],
)
def test_two_coefficients_cannot_share_a_name(formula, name):
    rows = {"y": Y, "g": list("ababab"), "x": Y[::-1], name: [1, 2, 4, 3, 9, 1]}
    with pytest.raises(bh.BetahatError, match="would have a coefficient called"):
        bh.ols(formula, rows)
    assert list(bh.ols(f"y ~ 0 + `{name}`", rows).terms) == [name]


@pytest.mark.parametrize(
    "contrasts", ["contr.SAS", "contr=contr.helmert", "contr.poly(3)", "Helmert"]
)
def test_other_contrasts_are_refused_as_contrasts(contrasts):
    with pytest.raises(bh.BetahatError, match="The only contrasts are"):
        bh.ols(f"y ~ C(g, {contrasts})", {"y": Y, "g": list("abcabc")})


def test_lump_keeps_a_level_with_exactly_that_many_rows():
    rows = {"y": np.arange(10.0) ** 2, "g": list("aaaabbbccd")}
    assert list(bh.ols("y ~ 0 + g", rows, lump=3).terms) == ["g[a]", "g[b]", "g[(other)]"]


@pytest.mark.parametrize("gap", [[], [None]], ids=["complete", "gap"])
@pytest.mark.parametrize("big", [BIG, -BIG, 2**63 + 1024])
@pytest.mark.parametrize("form", ["list", "csv", "csv in chunks"])
def test_long_integers_beside_short_ones_keep_their_digits(form, big, gap, tmp_path, monkeypatch):
    ids = [7] * 400 + [big + 1, big + 2] * 200 + gap
    data = {"y": [float(id == big + 1) for id in ids], "id": ids}
    if form != "list":
        rows = (f"{y},{id or ''}\n" for y, id in zip(*data.values(), strict=True))
        (data := tmp_path / "ids.csv").write_text("y,id\n" + "".join(rows))
    if form == "csv in chunks":
        monkeypatch.setattr(tuning, "CSV_CHUNK_BYTES", 1024)
        monkeypatch.setattr(tuning, "SPOOL_PART_BYTES", 1024)
    with warnings.catch_warnings(action="ignore"):  # of the dropped row and the exact fit
        assert_allclose(bh.ols(f"y ~ I(id == {big + 1})", data).coef, [0, 1], atol=1e-12)
        assert bh.ols("y ~ 1", bh.source(data, where=f"id == {big + 2}")).nobs == 200
        assert len(bh.ols("y ~ C(id)", data).coef) == 3
        copied = bh.ols("y ~ id", data).augment(data)["id"]
    assert [id and int(id) for id in copied[400:800]] == ids[400:800]
