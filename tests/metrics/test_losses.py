from fractions import Fraction
from functools import reduce

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from support import r_answers

import betahat as bh
from betahat.metrics.losses import RegressionMetrics


@pytest.mark.parametrize("n_classes", [2, 4])
def test_losses_match_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    y, counts = rng.integers(n_classes, size=100), rng.integers(3, size=100)
    p = rng.dirichlet(np.ones(n_classes), 100)
    for ours, theirs in [(bh.log_loss, sk.log_loss), (bh.brier_score, sk.brier_score_loss)]:
        assert ours(y, p) == pytest.approx(theirs(y, p))
        assert ours(y, p, counts=counts) == pytest.approx(theirs(y, p, sample_weight=counts))
        assert ours(y == 1, p[:, 1]) == pytest.approx(theirs(y == 1, p[:, 1]))


def test_log_loss_is_not_clipped():
    assert bh.log_loss([0, 1], [0, 1]) == 0
    assert bh.log_loss([0, 1], [0, 0]) == np.inf
    assert_allclose(bh.log_loss([0, 1], [1e-30, 1]), 5e-31)
    assert_allclose(bh.log_loss([0, 1], [0, 1e-300]), 150 * np.log(10))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frames_columns_are_matched_by_name(frame):
    p = frame({"b": [0.1, 0.6], "a": [0.9, 0.4]})
    assert_allclose(bh.log_loss(["a", "b"], p), -np.log([0.9, 0.6]).mean())


@pytest.mark.parametrize(("equal", "strategy"), [("width", "uniform"), ("rows", "quantile")])
def test_calibration_matches_scikit_learn(equal, strategy):
    rng = np.random.default_rng(1)
    p = rng.beta(1, 4, 500)
    y = rng.random(500) < p
    table = bh.calibration(y, p, equal=equal).table()
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy=strategy)
    assert_allclose(table.select("observed", "predicted").to_numpy().T, [observed, predicted])
    counts = rng.integers(4, size=500)
    repeated = bh.calibration(np.repeat(y, counts), np.repeat(p, counts), equal=equal)
    assert_allclose(bh.calibration(y, p, equal=equal, counts=counts).table(), repeated.table())


def test_calibration_interval_is_wilsons():
    result = bh.calibration([1, 0], [0.3, 0.3], counts=[3, 17])
    (row,) = result.table().iter_rows(named=True)
    assert_allclose([row["conf_low"], row["conf_high"]], r_answers("metrics")["wilson_3_of_20"])
    assert (row["bin_high"], row["n"]) == (0.3, 20)
    assert "error: 0.15" in repr(result)


def test_regression_metrics_match_scikit_learn():
    rng = np.random.default_rng(2)
    (y, predicted), counts = (
        rng.integers(200, size=(2, 50), dtype=np.uint8),
        rng.integers(3, size=50),
    )
    result = bh.regression_metrics(y, predicted, counts=counts)
    theirs = sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score
    expected = [f(y.astype(float), predicted.astype(float), sample_weight=counts) for f in theirs]
    assert_allclose([result.rmse, result.mae, result.r_squared], expected)
    assert np.isnan(bh.regression_metrics([0.1] * 7, range(7)).r_squared)


def test_merged_r_squared_is_exact_despite_an_offset():
    y, predicted = 1e12 + np.random.default_rng(3).normal(size=(2, 40))
    exact, guesses = (np.array([Fraction(x) for x in values]) for values in (y, predicted))
    expected = 1 - ((exact - guesses) ** 2).sum() / ((exact - exact.sum() / 40) ** 2).sum()
    pieces = [
        RegressionMetrics.of(y[i], predicted[i]) for i in np.split(np.arange(40), [0, 1, 9, 9])
    ]
    assert_allclose(reduce(RegressionMetrics.merge, pieces).r_squared, float(expected), rtol=1e-13)
