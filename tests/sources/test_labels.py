"""Labels keep their exact text or integer, and a model reads new rows as it read its own."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from reading import read, text

import betahat as bh
from betahat.sources.batch import Use, concatenate

NOISE = [-0.5, 0.5, -0.25, 0.25]
DAYS = [dt.date(2023, 12, 30) + dt.timedelta(9 * n) for n in range(20)]


def grouped(labels):
    """Give four rows for each label, whose mean is the label's place."""
    y = [place + noise for noise in NOISE for place in range(len(labels))]
    return {"g": list(labels) * len(NOISE), "y": y}


def as_file(columns, separator=",", **options):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return text("".join(separator.join(map(str, row)) + "\n" for row in rows), **options)


def level_means(data):
    fit = bh.ols("y ~ 0 + C(g)", data)
    return {term[5:-1]: round(mean, 9) for term, mean in zip(fit.terms, fit.coef, strict=True)}


def saved_again(fit, folder):
    bh.save(fit, folder / "model.json")
    return bh.load(folder / "model.json")


CODES = [
    ["7.1", "7.10", "7.2"],
    ["250", "250.0", "251"],
    ["007", "7", "010"],
    ["1000", "1e3", "2"],
    ["1", "2", "3", "4", "5", "6", "6c"],
    ["5%", "10%", "15%"],
    ["2021-01", "2021-02", "2021-03"],
    ["-90071992547409931", "-90071992547409932", "5"],
]


@pytest.mark.parametrize("codes", CODES, ids=str)
def test_codes_in_a_file_keep_their_text(codes):
    columns = grouped(codes)
    assert level_means(as_file(columns)) == {code: place for place, code in enumerate(codes)}
    assert set(map(str, bh.lda("g ~ y", as_file(columns)).classes)) == set(codes)


@pytest.mark.filterwarnings("ignore:.*clusters")
@pytest.mark.parametrize("model", ["ols", "auto"])
def test_clusters_in_a_file_keep_their_text(model):
    columns = grouped([f"{a}.{b}" for a in range(1, 20) for b in ("1", "10", "2")])
    expected = bh.ols("y ~ 1", columns, cluster="g").std_error
    assert_allclose(bh.fit("y ~ 1", as_file(columns), model, cluster="g").std_error, expected)


def test_groups_in_a_file_keep_their_text():
    columns = grouped(["7.1", "7.10", "7.2"])
    found, expected = (
        bh.cross_validate("y ~ 1", data, groups="g", folds=3).tidy()
        for data in (as_file(columns), columns)
    )
    assert found.equals(expected)


def test_a_late_spelling_is_a_label_of_its_own(small_sizes):
    columns = {"g": ["1", "2"] * 4000 + ["02", "1.0"], "y": [0, 1] * 4000 + [2, 3]}
    columns["y"][:4] = [-1, 0, 1, 2]
    assert level_means(as_file(columns)) == {"1": 0, "2": 1, "02": 2, "1.0": 3}


@pytest.mark.filterwarnings("ignore:Dropped 4 rows")
@pytest.mark.parametrize("last", ["0042", "NA"])
def test_one_odd_id_among_thousands(last):
    ids = list(map(str, range(3000)))
    expected = bh.ols("y ~ 1", grouped([*ids, None if last == "NA" else last]), cluster="g")
    fit = bh.ols("y ~ 1", as_file(grouped([*ids, last])), cluster="g")
    assert_allclose(fit.std_error, expected.std_error, rtol=1e-10)


def test_plain_numbers_stay_numbers():
    assert bh.lda("g ~ y", as_file(grouped([10, 9, -1]))).classes == [-1, 9, 10]
    assert bh.lda("g ~ y", as_file(grouped([1.0, 0.0]))).classes == [0, 1]


@pytest.mark.parametrize("codes", [["1", "2"], ["01", "02"]])
def test_a_mark_among_codes_is_missing(codes):
    with pytest.warns(bh.BetahatWarning, match="Dropped 4 rows"):
        assert list(level_means(as_file(grouped([*codes, "?"])))) == codes


def test_numbers_find_the_levels_that_a_file_spelled():
    fit = bh.ols("y ~ C(g, ref=1)", as_file(grouped(["0.50", "1.00", "2.00"])))
    assert fit.terms[1].endswith("[0.50]")
    assert_allclose(fit.predict({"g": [2, 0.5]}), [2, 0], atol=1e-12)
    with pytest.raises(bh.BetahatError, match="unseen level"):
        bh.ols("y ~ C(g)", as_file(grouped(["7.1", "7.10"]))).predict({"g": [7.1000001]})


def parquet(columns, folder):
    pl.DataFrame(columns).write_parquet(folder / "rows.parquet", row_group_size=3)
    return folder / "rows.parquet"


def decimals(columns, _):
    ids = [None if g is None else Decimal(g) for g in columns["g"]]
    return pa.table({**columns, "g": pa.array(ids, pa.decimal128(20))})


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="longdouble is float64 here")
@pytest.mark.filterwarnings("ignore:(Dropped|Left) 4 rows")
@pytest.mark.parametrize(
    "route",
    [
        lambda columns, _: columns,
        lambda columns, _: pl.DataFrame(columns),
        lambda columns, _: pl.LazyFrame(columns),
        lambda columns, _: pa.table(columns),
        lambda columns, _: pd.DataFrame({**columns, "g": pd.array(columns["g"], "Int64")}),
        lambda columns, _: text(pl.DataFrame(columns).write_csv()),
        parquet,
        decimals,
    ],
)
def test_a_gap_does_not_merge_long_ids(route, tmp_path):
    ids = [2**62 + 1, 2**62 + 2, 2**62 + 3]
    data = route(grouped([*ids, None]), tmp_path)
    assert level_means(data) == {str(g): place for place, g in enumerate(ids)}
    fit = bh.ols("y ~ C(g)", grouped(ids))
    assert_allclose(fit.predict(data)[:4], [0, 1, 2, np.nan], atol=1e-12)


@pytest.mark.filterwarnings("ignore:Dropped 4 rows")
def test_long_integers_with_gaps_still_serve_as_numbers():
    columns = grouped([*(n * 2**58 for n in range(1, 7)), None]) | {"k": list("abcdefg") * 4}
    floats = columns | {"g": np.array(columns["g"], float)}
    for formula in ("y ~ g", "y ~ 0 + g:k", "g ~ y", "y ~ sqrt(g)"):
        assert_allclose(bh.ols(formula, columns).coef, bh.ols(formula, floats).coef)


def test_long_ids_that_have_become_floats_are_refused():
    with pytest.raises(bh.BetahatError, match="cannot tell them apart"):
        bh.ols("y ~ 1", grouped([2.0**60, 2.0**60 + 1, 2.0**61]), cluster="g")


def test_dates_are_named_as_dates(tmp_path):
    columns = grouped(DAYS[:3])
    dotted = columns | {"g": [f"{day:%d.%m.%Y}" for day in columns["g"]]}
    for data in (columns, pl.DataFrame(columns), as_file(columns), as_file(dotted)):
        assert list(level_means(data)) == ["2023-12-30", "2024-01-08", "2024-01-17"]
        fit = saved_again(bh.ols("y ~ C(g, ref='2024-01-08')", data), tmp_path)
        assert_allclose(fit.coef, [1, -1, 1])
        assert_allclose(fit.predict({"g": DAYS[2:3]}), [2])
        assert_allclose(fit.predict(data)[:3], [0, 1, 2], atol=1e-12)
    with pytest.raises(bh.BetahatError, match="unseen level '2024-01-26'"):
        fit.predict({"g": DAYS[3:4]})
    moments = [dt.datetime(2024, 1, 1, 6, 30), dt.datetime(2024, 1, 1, 6, 30, 1)]
    assert list(level_means(grouped(moments))) == ["2024-01-01T06:30", "2024-01-01T06:30:01"]


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"])
def test_many_dates_held_as_text_are_dates(form, tmp_path):
    columns = grouped([f"{day:{form}}" for day in DAYS])
    for data in (columns, pd.DataFrame(columns), pl.LazyFrame(columns), parquet(columns, tmp_path)):
        fit = bh.ols("y ~ g", data)
        assert_allclose(fit.coef, bh.ols("y ~ g", grouped(DAYS)).coef)
        # The order of day and month in the 8th of January is the one that the fit found.
        assert_allclose(fit.predict({"g": columns["g"][1:2]}), [1])
    assert len(bh.ols("y ~ C(g)", columns).terms) == len(DAYS)


def test_few_dates_or_declared_levels_stay_a_factor():
    assert len(bh.ols("y ~ g", grouped(list(map(str, DAYS[:4])))).terms) == 4
    frame = pd.DataFrame(grouped(list(map(str, DAYS)))).astype({"g": "category"})
    assert len(bh.ols("y ~ g", frame).terms) == len(DAYS)


def test_doubtful_dates_held_as_text_are_refused():
    unclear = [f"0{a}/0{b}/2024" for a in range(1, 6) for b in range(1, 6)]
    with pytest.raises(bh.BetahatError, match="day or the month first"):
        bh.ols("y ~ g", grouped(unclear))
    with pytest.raises(bh.BetahatError, match="--dates"):
        bh.ols("y ~ C(g)", as_file(grouped(unclear)))
    with pytest.raises(bh.BetahatError, match="but also 'soon'"):
        bh.ols("y ~ g", grouped([*map(str, DAYS), "soon"]))


@pytest.mark.parametrize("code", [-99, -99.0, "-99.00"])
@pytest.mark.parametrize("other", ["2.5", "$2.50"])
@pytest.mark.parametrize("mark", ".,")
def test_a_missing_code_matches_by_value(code, other, mark):
    cells = [cell.replace(".", mark) for cell in ("-99", "-99.0", "-9.9e1", other, "-99.5")]
    source = as_file({"id": range(5), "x": cells}, ";", missing=code)
    assert read(source)["x"] == [None, None, None, 2.5, -99.5]


def test_a_model_remembers_its_missing_codes(tmp_path):
    columns = grouped(["NA", "EU"]) | {"x": [1, 2, 3, 5, 8, 13, 21, 34]}
    fit = saved_again(bh.ols("y ~ x + g", as_file(columns, missing=-1)), tmp_path)
    new = {"x": ["-1.0", 4], "g": ["EU", "NA"]}
    expected = bh.ols("y ~ x + g", columns).predict({"x": [-1, 4], "g": new["g"]})
    with pytest.warns(bh.BetahatWarning, match=r"Left 1 row .*\(x: 1\)"):
        assert_allclose(fit.predict(as_file(new)), [np.nan, expected[1]])
    assert_allclose(fit.predict(as_file(new, missing=[])), expected)


@pytest.mark.parametrize(("form", "options"), [("%d/%m/%Y", {}), ("%m/%d/%Y", {"dates": "mdy"})])
def test_a_model_remembers_its_order_of_dates(tmp_path, form, options):
    cells = [f"{day:{form}}" for day in DAYS]
    fit = saved_again(bh.ols("y ~ g", as_file(grouped(cells), **options)), tmp_path)
    assert_allclose(fit.predict(as_file({"id": [1], "g": cells[1:2]})), [1])


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_model_remembers_its_decimal_mark(tmp_path, separator):
    train = {"x": ["0", "1.000", "3.000"], "y": ["0,5", "1", "2,5"]}
    fit = saved_again(bh.ols("y ~ x", as_file(train, separator, decimal=",")), tmp_path)
    for cell, between, value in [
        ("1.250", separator, 1250),
        ("1.25", separator, 1.25),  # which the comma cannot read
        ("1.250", ",", 1.25),  # another kind of file
    ]:
        new = as_file({"id": [1], "x": [cell]}, between)
        assert_allclose(fit.predict(new), fit.predict({"x": [value]}))


@pytest.mark.parametrize(
    "levels",
    [["No", "no", "NO"], ["null", "N/A", "b"], [" a", "a ", "a"], ["l'a", "l’a"], ["e\u0301", "é"]],
    ids=str,
)
def test_a_cell_that_equals_a_level_is_that_level(levels):
    columns = grouped(levels)
    for formula in ("y ~ g", "y ~ C(g)"):
        fit = bh.ols(formula, columns)
        assert_allclose(fit.predict(as_file(columns)), fit.predict(columns))


def test_scoring_counts_the_rows_it_leaves_blank():
    fit = bh.ols("y ~ x + g", grouped(["a", "b"]) | {"x": [1, 2, 3, 5, 8, 13, 21, 34]})
    new = {"x": [None, None, 3, 4, 5] * 30_000, "g": [None, "a", "c", "a", "b"] * 30_000}
    with pytest.warns(bh.BetahatWarning) as caught:
        assert np.isnan(fit.predict(new, unseen="missing")).sum() == 90_000
    assert [str(each.message) for each in caught] == [
        "Left 90,000 rows without a prediction, for missing values (x: 60,000, g: 30,000) and "
        "unseen levels (g: 30,000). New in 'g': 'c'."
    ]


@pytest.mark.parametrize("late", ["7", "NA", "007"])
def test_ids_of_a_long_file_stay_numbers_unless_a_late_one_would_lose_its_spelling(
    late, tmp_path, monkeypatch
):
    monkeypatch.setattr("betahat.base.tuning.CSV_CHUNK_BYTES", 4096)
    ids = [*map(str, range(1000, 4000)), late]
    (tmp_path / "ids.csv").write_text("id,y\n" + "".join(f"{id},0.5\n" for id in ids))
    with bh.source(tmp_path / "ids.csv").open(["id"], uses={"id": Use(as_labels=True)}) as table:
        column = concatenate([load() for load in table.store.loaders]).columns["id"]
    if late == "007":
        assert [column.labels[code] for code in column.codes] == ids
    else:
        assert_allclose(column, [np.nan if id == "NA" else int(id) for id in ids], rtol=0)


def test_numbers_that_fill_whole_chunks_count_as_any_others(monkeypatch, tmp_path):
    """Among more words, a few numbers are levels, and many show that the words are mistakes."""
    monkeypatch.setattr("betahat.base.tuning.CSV_CHUNK_BYTES", 4096)

    def fit(n_distinct):
        cells = [row % n_distinct for row in range(3000)] + ["low"] * 4000
        path = tmp_path / f"{n_distinct}.csv"
        path.write_text("y,x\n" + "".join(f"{k % 7},{cell}\n" for k, cell in enumerate(cells)))
        return bh.ols("y ~ x", path)

    assert fit(3).tidy()["term"].to_list() == ["Intercept", "x[1]", "x[2]", "x[low]"]
    with pytest.raises(bh.BetahatError, match="holds numbers, but has 'low' in row 3001"):
        fit(300)
