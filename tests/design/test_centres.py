"""Centring is invisible: no order of the rows changes a fit, and no row is saved as a centre."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches

import betahat as bh


def as_file(frame):
    """Serve parts of 600 rows. A head start looks at the first, so it must not be empty."""
    table = in_batches(frame, 600)
    return replace(table, store=replace(table.store, loaders=table.store.loaders[1:]))


@pytest.mark.parametrize("fill", [1e20, -9.99e33])
def test_leading_fill_values_do_not_move_a_robust_fit(fill):
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    y = 2 * x + rng.normal(size=len(x))
    y[:700] = fill
    frame = pl.DataFrame({"x": x, "y": y})
    fit = bh.robust("y ~ x", in_batches(frame, 600))
    assert fit.coef[1] == pytest.approx(2, abs=0.1)
    assert_allclose(fit.coef, bh.robust("y ~ x", frame.reverse()).coef, rtol=1e-7)


@pytest.mark.parametrize("n_filled", [700, 4000])
def test_a_fill_value_in_a_predictor_is_not_taken_for_separation(n_filled):
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    won = x + rng.logistic(size=len(x)) > 0
    x[:n_filled], won[:n_filled] = 1e12, True
    frame = pl.DataFrame({"x": x, "won": won})
    ordinary = bh.logit("won ~ x", frame[n_filled:])
    assert_allclose(bh.logit("won ~ x", in_batches(frame, 600)).coef, ordinary.coef, rtol=1e-6)


def test_a_head_start_on_fill_values_is_thrown_away(monkeypatch):
    monkeypatch.setattr("betahat.base.tuning.HEAD_START_ROWS", 1000)
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=6000), np.ones(6000)
    y = x + rng.normal(size=len(x))
    y[:600], weights[:600] = 1e20, 1e-60
    frame = pl.DataFrame({"x": x, "y": y, "w": weights})
    fit = bh.ols("y ~ x", as_file(frame), weights="w")
    assert_allclose(fit.coef, bh.ols("y ~ x", frame[600:]).coef, rtol=1e-9)


@pytest.mark.parametrize("n_rows", [5, 40, 1000])
def test_a_saved_model_holds_no_value_of_a_middling_row(n_rows, tmp_path):
    age, pay = np.random.default_rng(0).uniform(20, 70, (2, n_rows))
    bh.save(bh.ols("pay ~ age", {"age": age, "pay": pay}), tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text()
    middling = np.concatenate([np.sort(age)[1:-1], np.sort(pay)[1:-1]])
    assert not any(repr(value)[:12] in text for value in middling.tolist())


def test_a_head_start_from_one_row_does_not_save_that_row(monkeypatch, tmp_path):
    monkeypatch.setattr("betahat.base.tuning.HEAD_START_ROWS", 1000)
    age, pay = np.random.default_rng(0).uniform(20, 70, (2, 3000))
    pay[1:600] = np.nan
    with pytest.warns(bh.BetahatWarning, match="Dropped"):
        fit = bh.ols("pay ~ age", as_file(pl.DataFrame({"age": age, "pay": pay})))
    bh.save(fit, tmp_path / "model.json")
    assert repr(float(age[0]))[:12] not in (tmp_path / "model.json").read_text()
