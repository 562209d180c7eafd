"""`bh.source(data, where=...)` is the same as filtering the data first."""

import datetime as dt

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import betahat as bh
from betahat.base import tuning

ROUTES = ["polars", "pandas", "arrow", "dict", "records", "lazy", "stream", "csv", "parquet"]
X, U, G = pl.col("x"), pl.col("u"), pl.col("g")
# Polars has R's rules for missing values.
CONDITIONS = {
    "u > 0": U > 0,
    "!(u > 0)": ~(U > 0),
    'u > 0 | g == "a"': (U > 0) | (G == "a"),
    '!(u > 0 & g != "a")': ~((U > 0) & (G != "a")),
    'is.na(u) | g %in% c("a", "b")': U.is_null() | G.is_in(["a", "b"]),
    "year(day) == 2024 & u > median(u)": U.median() < U,
    "flag": pl.col("flag"),
    "x > mean(x) & u < mean(u)": (X.mean() < X) & (U.mean() > U),
    'day >= "2024-01-04"': pl.col("day") >= dt.date(2024, 1, 4),
}


@pytest.fixture(scope="module")
def frame():
    rng, n = np.random.default_rng(3), 203
    x = rng.normal(size=n).round(4)
    return pl.DataFrame(
        {
            "y": (x + rng.normal(size=n)).round(4),
            "x": x,
            "u": [None if i % 7 == 0 else v for i, v in enumerate(rng.normal(size=n).round(3))],
            "g": [None if i % 11 == 0 else "abc"[i % 3] for i in range(n)],
            "flag": [None if i % 13 == 0 else i % 2 == 0 for i in range(n)],
            "day": [dt.date(2024, 1, 1 + i % 6) for i in range(n)],
        }
    )


def by_route(frame, route, folder):
    if route in ("csv", "parquet"):
        getattr(frame, f"write_{route}")(folder / "rows")
        return folder / "rows"
    routes = {
        "polars": lambda: frame,
        "pandas": frame.to_pandas,
        "arrow": lambda: pa.table(frame),
        "dict": lambda: frame.to_dict(as_series=False),
        "records": frame.to_dicts,
        "lazy": frame.lazy,
        "stream": lambda: frame.to_arrow().to_reader(17),
    }
    return routes[route]()


@pytest.mark.parametrize("where", CONDITIONS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_filtered_source_is_the_filtered_frame(frame, route, where, tmp_path):
    source = bh.source(by_route(frame, route, tmp_path), where=where)
    kept = frame.filter(CONDITIONS[where])
    fit, expected = bh.ols("y ~ x", source), bh.ols("y ~ x", kept)
    assert fit.nobs == len(kept)
    assert_allclose(fit.predict(source), expected.predict(kept), rtol=1e-10)
    columns = ["y", "u", "fitted", "hat"]
    assert_frame_equal(fit.augment(source)[columns], expected.augment(kept)[columns])


def test_rows_filtered_a_part_at_a_time_give_the_same(frame, monkeypatch):
    monkeypatch.setattr(tuning, "FRAME_PART_VALUES", 26)
    monkeypatch.setattr(tuning, "SUBSET_MARKED_ROWS", 5)
    source = bh.source(bh.source(frame.sort("x"), where="x > 0"), where="u > 0")
    kept = frame.sort("x").filter(X > 0, U > 0)
    assert_allclose(bh.ols("y ~ x", source).predict(source), bh.ols("y ~ x", kept).predict(kept))
    ours, theirs = (bh.cross_validate("y ~ x", rows, folds=3) for rows in (source, kept))
    assert ours.metrics == pytest.approx(theirs.metrics)


def test_the_summary_names_the_filter_and_a_dot_takes_no_more_columns(frame):
    fit = bh.ols("y ~ . - u", bh.source(frame["y", "x", "u"], where="u>0"))
    assert "rows where u > 0" in str(fit.summary())
    assert list(fit.tidy()["term"]) == ["Intercept", "x"]


def test_rows_keep_their_numbers_in_messages():
    data = {"y": [1, 2, 3, 4, 5], "x": [-1, 1, 2, 0, 3], "t": [0, 0, 1, 1, 1]}
    with pytest.raises(bh.BetahatError, match="in row 4"):
        bh.ols("y ~ log(x)", bh.source(data, where="t == 1"))


def test_dates_held_as_text_can_be_compared_and_stay_levels(frame):
    source = bh.source(frame.cast({"day": pl.String}), where='day > "2024-01-04"')
    assert list(bh.ols("y ~ day", source).tidy()["term"]) == ["Intercept", "day[2024-01-06]"]


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y-%m-%dT00:00:00.000", "%d/%m/%Y"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ('day == "2024-01-02"', [2]),
        ('"2024-01-02" != day & n < 4', [1, 3]),
        ('day %in% c("2024-01-02", "2024-01-20") & term == "2024Q1"', [2, 20]),
    ],
)
def test_dates_held_as_text_equal_a_date_however_they_are_spelled(spelling, where, kept):
    days = [dt.date(2024, 1, n).strftime(spelling) for n in range(1, 21)]
    rows = {"n": list(range(1, 21)), "day": days, "term": "2024Q1"}
    assert bh.source(rows, where=where).to_polars()["n"].to_list() == kept


def test_a_few_dates_held_as_text_equal_a_date_too():
    rows = {"day": ["2024-01-01T00:00:00", "2024-01-02T00:00:00"]}
    assert len(bh.source(rows, where='day == "2024-01-02"')) == 1


@pytest.mark.parametrize(
    ("other", "where", "n_kept"),
    [
        ("pending", 'day == "2024-01-12"', 1),
        ("", 'day != "2024-01-12"', 20),
        ("2024-01-12b", 'day == "2024-01-12b"', 1),
        ("Pending", 'day == "2024-01-12" | lower(day) == "pending"', 2),
    ],
)
def test_dates_spelled_as_they_are_quoted_are_compared_as_text(other, where, n_kept):
    rows = {"day": [other, *(f"2024-01-{n}" for n in range(10, 30))]}
    assert len(bh.source(rows, where=where)) == n_kept


def test_two_factors_of_dates_can_be_compared():
    days = [dt.date(2024, 1, n) for n in (1, 2, 3)]
    rows = {"due": days, "paid": days[::-1]}
    assert len(bh.source(rows, where="factor(due) != factor(paid)")) == 2


def test_dates_held_as_text_stay_text_if_compared_with_a_word():
    rows = {"day": ["pending", *(f"2024-01-{n}" for n in range(10, 30))]}
    assert len(bh.source(rows, where='day == "2024-01-12" | day == "pending"')) == 2


@pytest.mark.parametrize(
    ("other", "test"), [("NA", "!is.na(u)"), ("", 'u == ""'), ("2024Q1", 'u == "2024Q1"')]
)
def test_text_is_not_taken_for_dates_because_another_column_is(other, test):
    rows = {"day": ["2024-01-01", "2024-01-02", "2024-01-03"], "u": other}
    assert len(bh.source(rows, where=f'day > "2024-01-01" & {test}')) == 2


@pytest.mark.parametrize("year", [1969, 1970, 2024])
@pytest.mark.parametrize("route", ["polars", "records", "csv"])
def test_a_time_equals_itself_to_the_millisecond(route, year, tmp_path):
    times = [dt.datetime(year, 1, 1) + n * dt.timedelta(seconds=4_321.123) for n in range(100)]
    data = by_route(pl.DataFrame({"time": times}), route, tmp_path)
    quoted = ", ".join(f'"{time}"' for time in times)
    assert len(bh.source(data, where=f"time %in% c({quoted})")) == 100


def test_constants_mean_what_they_do_in_a_formula():
    rows = {"x": [-4, 3, 4]}
    for where in ("x > pi", "!(ifelse(x > 0, x, NA) < 4)"):
        assert bh.source(rows, where=where).to_polars()["x"].to_list() == [4]
    assert len(bh.source(rows | {"pi": 0}, where="x > pi")) == 2


def test_a_frame_changed_in_place_is_filtered_afresh(frame):
    rows = frame.to_pandas()
    source = bh.source(rows, where="x > 0")
    before = bh.ols("y ~ 1", source).nobs
    rows["x"] = -rows["x"]
    assert before + bh.ols("y ~ 1", source).nobs == len(rows)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("x > 99", "No row is left by where='x > 99'"),
        ("x + 1", "true or false"),
        ("g", "true or false"),
        ("1 < 2", "names no column"),
        ("flagg", "no column 'flagg'.*flag"),
        ("", "must be a condition"),
        (X > 0, "must be a condition"),
        ("x = 1", "=="),
    ],
)
def test_a_bad_condition_is_refused(frame, where, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ x", bh.source(frame, where=where))
