"""One test says whether rows are those that a model was fitted on."""

import numpy as np
import polars as pl
import pytest
from support import in_batches

import betahat as bh
from betahat.design import prepare, training_rows


def made(n=500):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    return pl.DataFrame(
        {
            "x": x,
            "seconds": 1.7e9 + rng.integers(0, 10**5, n),
            "flag": rng.random(n) < 0.5,
            "g": rng.choice(list("abc"), n),
            "y": x + rng.normal(size=n),
            "won": rng.random(n) < 0.4,
        }
    )


def prepared(response, frame):
    kind = "classes" if response == "won" else "number"
    with prepare(f"{response} ~ x + seconds + flag + g", frame, response=kind) as rows:
        return rows


@pytest.mark.parametrize("response", ["y", "won"])
def test_order_batching_and_a_trip_through_text_do_not_matter(response, tmp_path):
    frame = made()
    fitted = prepared(response, frame)
    frame.write_csv(tmp_path / "rows.csv")
    for same in (frame.reverse(), in_batches(frame, 7), tmp_path / "rows.csv"):
        with training_rows(fitted, same) as rows:
            assert rows.census.nobs == len(frame)


@pytest.mark.parametrize("response", ["y", "won"])
@pytest.mark.parametrize("name", ["x", "seconds", "flag", "g"])
def test_a_shuffled_predictor_is_named(response, name):
    frame = made()
    shuffled = frame.with_columns(pl.col(name).shuffle(1))
    with (
        pytest.raises(bh.BetahatError, match=f"values of .*'{name}'.* differ"),
        training_rows(prepared(response, frame), shuffled),
    ):
        pass


def test_a_shuffle_within_classes_and_one_changed_cell_are_seen():
    frame = made()
    fitted, edited = prepared("won", frame), frame.clone()
    edited[3, "x"] += 1e-3
    for other in (frame.with_columns(pl.col("x").shuffle(1).over("won")), edited):
        with pytest.raises(bh.BetahatError, match="'x'"), training_rows(fitted, other):
            pass


@pytest.mark.parametrize("response", ["y", "won"])
def test_checksums_are_the_same_however_many_columns_are_stacked(response, monkeypatch):
    frame = made()
    together = prepared(response, frame).census
    for n_columns in (1, 3):
        monkeypatch.setattr("betahat.base.tuning.CENSUS_STACKED_VALUES", n_columns * len(frame))
        apart = prepared(response, frame).census
        assert apart.checksums.keys() == together.checksums.keys()
        assert apart.ranges == together.ranges and apart.same_rows(together)
