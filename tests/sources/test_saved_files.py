"""One table, saved as people save it: see tests/files/README.md."""

import csv

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE

import betahat as bh

FILES = HERE / "files"
FORMULA = "price ~ area + town + garden"
CLEAN = (FILES / "clean.csv").read_text(encoding="utf-8")
HEADER, BODY = CLEAN.split("\n", 1)
SAME = [
    *("clean.csv", "bom-crlf.csv", "excel-germany.csv", "unicode-text.txt", "title-rows.csv"),
    *("empty-rows.csv", "index-column.csv", "header-case.csv", "padded.csv", "yes-no-case.csv"),
]


def least_squares():
    rows = list(csv.reader(BODY.splitlines()))
    towns = ["None", "O'Neil, East", "Zürich"]
    x = [[1, float(a), *(t == town for town in towns), g == "Yes"] for t, a, g, _ in rows]
    return np.linalg.lstsq(np.array(x, float), [float(row[3]) for row in rows])[0]


def assert_clean(fit, copies=1):
    assert fit.glance()["nobs"][0] == 24 * copies
    assert_allclose(fit.coef, least_squares(), rtol=1e-9)


@pytest.fixture(params=[200, 4200], ids=["small chunks", "100,000 rows"])
def copies(request):
    """How many copies of the clean rows come before an oddity."""
    if request.param == 200:
        request.getfixturevalue("small_sizes")
    return request.param


def late(saved, copies, rows):
    return saved(f"{HEADER}\n{BODY * copies}{rows}")


def rows_of(name):
    return (FILES / name).read_text(encoding="utf-8").split("\n", 1)[1]


@pytest.mark.parametrize("name", SAME)
def test_same_fit_however_saved(name):
    assert_clean(bh.ols(FORMULA, FILES / name))


def test_dot_leaves_out_row_numbers():
    assert len(bh.ols("price ~ .", FILES / "index-column.csv").coef) == 6


def test_dot_keeps_a_measurement_that_lacks_a_name(tmp_path):
    (path := tmp_path / "rows.csv").write_text("y,,x,\n1,4,2,\n2,1,7,\n4,9,1,\n3,2,2,\n")
    assert bh.ols("y ~ .", path).terms == ["Intercept", "column2", "x"]


def test_missing_spellings_are_dropped_and_counted(saved, copies):
    with pytest.warns(bh.BetahatWarning, match="Dropped 4 rows"):
        assert_clean(bh.ols(FORMULA, FILES / "missing-spellings.csv"))
    with pytest.warns(bh.BetahatWarning, match="Dropped 4 rows"):
        fit = bh.ols(FORMULA, late(saved, copies, rows_of("missing-spellings.csv")))
    assert_clean(fit, copies + 1)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("text-in-numbers.csv", 24, "'area'.*'about 90' in row {row} .line {line} "),
        ("long-row.csv", 25, "5 cells in row {row} .line {line} "),
        ("short-row.csv", 9, "2 cells in row {row} .line {line} "),
        ("level-case.csv", 0, "'town' has both '(zürich' and 'Zürich|Zürich' and 'zürich)'"),
    ],
)
def test_refusals_name_the_place(saved, copies, name, row, message):
    for path, at in [(FILES / name, row), (late(saved, copies, rows_of(name)), row + 24 * copies)]:
        with pytest.raises(bh.BetahatError, match=message.format(row=at, line=at + 1)):
            bh.ols(FORMULA, path)


def test_ways_out_of_letter_case():
    path = FILES / "level-case.csv"
    lowered = pl.read_csv(path).with_columns(pl.col("town").str.to_lowercase())
    merged = bh.ols("price ~ area + lower(town) + garden", path)
    assert_allclose(merged.coef, bh.ols(FORMULA, lowered).coef)
    assert len(bh.ols("price ~ area + C(town) + garden", path).coef) == 7


def test_header_only():
    with pytest.raises(bh.BetahatError, match="no rows"):
        bh.ols(FORMULA, FILES / "header-only.csv")


@pytest.mark.parametrize("name", ["empty-rows.csv", "padded.csv", "yes-no-case.csv"])
def test_late_oddities(saved, copies, name):
    assert_clean(bh.ols(FORMULA, late(saved, copies, rows_of(name) + BODY)), copies + 2)


@pytest.mark.parametrize(
    ("name", "encoding", "top"),
    [
        ("bom-crlf.csv", "utf-8-sig", 1),
        ("excel-germany.csv", "cp1252", 1),
        ("unicode-text.txt", "utf-16", 1),
        ("index-column.csv", "utf-8", 1),
        ("title-rows.csv", "utf-8", -24),
    ],
)
def test_large_files_in_other_forms(saved, copies, name, encoding, top):
    lines = (FILES / name).read_bytes().decode(encoding).splitlines(keepends=True)
    path = saved("".join(lines[:top] + lines[top:] * copies).encode(encoding))
    assert_clean(bh.ols(FORMULA, path), copies)


@pytest.mark.parametrize("row", ['Zürich,1,No,"2\n', '"Zürich,1,No,2\n'])
def test_unclosed_quote_swallows_nothing(saved, copies, row):
    with pytest.raises(bh.BetahatError, match=rf"(?i)line {24 * copies + 2:,}\b"):
        bh.ols(FORMULA, late(saved, copies, row + BODY))
