"""Fits that start from a sample and reuse Hessians end where plain Newton does."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support import in_batches

import betahat as bh


def newton(x, y, coef):
    for _ in range(3):
        p = expit(x @ coef)
        covariance = np.linalg.inv((x.T * (p * (1 - p))) @ x)
        coef = coef + covariance @ (x.T @ (y - p))
    return coef, np.sqrt(covariance.diagonal())


@pytest.mark.parametrize(
    "kind", ["plain", "sorted", "rare event", "rare column", "outlier", "file"]
)
def test_logit_on_many_rows(kind):
    rng = np.random.default_rng(0)
    n = 150_000
    x = rng.normal(size=(n, 4))
    if kind == "rare column":
        x[:, 3] = np.arange(n) % 10_007 == 5
    y = rng.logistic(size=n) < x @ [1, -0.5, 0.2, 0.3] - (9 if kind == "rare event" else 1)
    if kind == "outlier":
        x[77, 0], y[77] = 2000, False
    data = pl.DataFrame(x).with_columns(y=y)
    data = data.sort("y", "column_0") if kind == "sorted" else data
    fit = bh.logit("y ~ .", in_batches(data, 40_000) if kind == "file" else data)
    coef, std_error = newton(np.column_stack([np.ones(n), x]), y, fit.coef)
    assert_allclose(fit.coef, coef, rtol=1e-10)
    assert_allclose(fit.std_error, std_error, rtol=5e-9)


def test_multinomial_on_many_rows_equals_its_fit_to_counts():
    rng = np.random.default_rng(1)
    x = rng.integers(0, 4, (150_000, 3))
    y = (x @ rng.normal(0, 0.4, (3, 4)) + rng.gumbel(size=(len(x), 4))).argmax(axis=1)
    data = pl.DataFrame(x).with_columns(y=y)
    fit, counted = (
        bh.multinomial("y ~ .", data),
        bh.multinomial("y ~ .", data.group_by(data.columns).len(), counts="len"),
    )
    assert_allclose(fit.coef, counted.coef, rtol=1e-9)
    assert_allclose(fit.std_error, counted.std_error, rtol=5e-9)


def test_both_solvers_show_a_falling_loss():
    for solver in ("newton", "gradient"):
        history = bh.logit("default ~ .", "example:default", solver=solver).history
        assert (history["loss"].diff().drop_nulls() <= 1e-8).all()
        assert (history["method"] == solver).mean() > 0.8
        assert 2 * history["loss"][-1] == pytest.approx(1571.5448275789597)
