"""However a table is cut into batches and runs, its census is that of its usable rows."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly

import betahat as bh
from betahat.base import tuning
from betahat.base.errors import DataError
from betahat.design import Roles, prepare

N_ROWS = 9_000


@pytest.mark.parametrize("copied_values", [1, 2_000_000])
def test_rows_left_out_are_each_counted_once(copied_values, monkeypatch):
    monkeypatch.setattr(tuning, "COPIED_BATCH_VALUES", copied_values)
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(size=(3, N_ROWS))
    w = rng.integers(3, size=N_ROWS)
    x[1_000:3_500] = z[3_000:3_600] = np.nan  # whole runs have no usable row
    frame = pl.DataFrame({"x": x, "z": z, "w": w, "y": y})
    complete = ~np.isnan(x + z)
    used = complete & (w > 0)

    with quietly(), prepare("y ~ x + z", frame, Roles(weights="w")) as rows:
        census = rows.census
    with prepare("y ~ x + z", frame.filter(used), Roles(weights="w")) as rows:
        assert census.same_rows(rows.census)
    assert (census.n_rows, census.n_dropped) == (used.sum(), 2_600)
    assert census.n_unweighted == (complete & (w == 0)).sum()
    assert census.missing == {"x": 2_500, "z": 600}
    assert census.ranges["z"] == (z[used].min(), z[used].max())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scoring_tells_gaps_and_infinities_from_values_whose_squares_overflow(dtype):
    fit = bh.ols("y ~ x", {"x": [1.0, 2, 3, 4], "y": [2.0, 4.1, 5.9, 8]})
    huge = float(np.finfo(dtype).max) / 1e3
    with quietly():
        found = fit.predict({"x": np.array([huge, np.nan, 1], dtype)})
    assert_allclose(found, fit.coef[0] + fit.coef[1] * np.array([huge, np.nan, 1]), rtol=1e-6)
    with pytest.raises(DataError, match="'x' is infinite in row 2"):
        fit.predict({"x": np.array([1, -np.inf], dtype)})


def test_a_note_on_dropped_rows_adds_up_their_counts():
    rows = pl.DataFrame(
        {
            "y": [1.0, 2, 4, 3, 6, 5, 9, 7],
            "x": [1.0, None, 3, 4, 2, None, 8, 5],
            "g": list("aabbaabc"),
            "n": [2, 30, 1, 3, 2, 10, 4, 1],
        }
    )
    note = "Dropped 2 rows with missing values (x: 2). Their counts add up to 40."
    with quietly():
        fit = bh.ols("y ~ x + g", in_batches(rows[:7], 3), counts="n")
        assert fit.notes[0].startswith(note)
        assert bh.cross_validate("y ~ x", rows, counts="n", folds=2).notes[0].startswith(note)
        compared = bh.compare("y ~ x", rows, ["ols", "y ~ 1"], counts="n", folds=2)
        assert compared.notes[0].startswith(note)
        judged = bh.evaluate(fit, rows, unseen="missing")
        assert "unseen levels. Their counts add up to 41." in judged.notes[0]
        assert "12 by their counts, with 3 rows of data left out" in str(judged)
        errors = bh.regression_metrics(rows["y"], rows["x"], counts=rows["n"])
        assert errors.notes[0].endswith("Their counts add up to 40.")
        assert "counts" not in bh.ols("y ~ x", rows).notes[0]


@pytest.mark.filterwarnings("error")
def test_a_sample_allows_for_a_class_that_has_no_rows_left():
    data = {"x": np.arange(3_000.0), "y": np.arange(3_000) % 3}
    with prepare("y ~ x", data, response="classes") as rows:
        left = rows.where(lambda batch: rows.design.outcome(batch) > 0).recounted()
        sampled = left.sample(900).recounted().census
    assert sampled.n_rows < 900
    assert sampled.class_totals == pytest.approx((0, 1_000, 1_000), rel=0.05)


@pytest.mark.parametrize("order", "CF")
def test_a_matrix_is_surveyed_to_its_last_rows(order, monkeypatch):
    monkeypatch.setattr(tuning, "CENSUS_MATRIX_VALUES", 100)
    rng = np.random.default_rng(0)
    x, y = np.asarray(rng.random((N_ROWS, 4)), order=order), rng.random(N_ROWS)
    x[5000, 1], x[-1, 3] = -7, 9
    with prepare("y ~ x", {"x": x, "y": y}) as rows:
        assert rows.census.ranges["x"] == (-7, 9)
    x[7000, 2] = np.nan
    with quietly(), prepare("y ~ x", {"x": x, "y": y}) as rows:
        assert rows.census.n_dropped == 1
