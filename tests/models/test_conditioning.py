"""Rank, offsets, units and near-collinearity, against exact arithmetic and construction."""

from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly

import betahat as bh


def exact_least_squares(columns, y, weights):
    rows = [[Fraction(float(v)) for v in row] for row in np.column_stack([*columns, y])]
    size = len(columns)
    system = [
        [
            sum(Fraction(w) * r[i] * r[j] for r, w in zip(rows, weights, strict=True))
            for j in range(size + 1)
        ]
        for i in range(size)
    ]
    for i in range(size):
        system[i] = [value / system[i][i] for value in system[i]]
        for k in set(range(size)) - {i}:
            system[k] = [a - system[k][i] * b for a, b in zip(system[k], system[i], strict=True)]
    return [float(row[-1]) for row in system]


@pytest.mark.parametrize("seed", range(12))
def test_ill_conditioned_estimates_equal_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    n = 60
    g = np.arange(n) % 6
    a = rng.normal(size=n) + 10.0 ** rng.integers(0, 5)
    b = a * 3 + rng.normal(size=n) * 10.0 ** -rng.integers(2, 7)
    c = (b - a * 3) * 1e3 + rng.normal(size=n) * 1e-2
    y, w = a + b + g + rng.normal(size=n) * 10.0 ** -rng.integers(0, 6), rng.uniform(0.5, 2, n)
    data = pl.DataFrame({"y": y, "a": a, "b": b, "c": c, "g": g, "w": w})
    fit = bh.ols("y ~ a + C(g) + b + c", in_batches(data, 7), weights="w")
    columns = [np.ones(n), a, *(g == k for k in range(1, 6)), b, c]
    assert_allclose(fit.coef, exact_least_squares(columns, y, w), rtol=1e-12)


@pytest.mark.parametrize("model", ["ols", "logit"])
@pytest.mark.parametrize("n", [80, 150_000])
def test_start_end_and_duration_in_unix_seconds_are_dependent(model, n):
    rng = np.random.default_rng(1)
    start, duration = 1.7e9 + rng.uniform(0, 100, n).round(3), rng.uniform(0, 2, n).round(3)
    y = (rng.logistic(size=n) < duration - 1).astype(int)
    data = {"y": y, "start": start, "end": start + duration, "duration": duration}
    with pytest.warns(bh.BetahatWarning, match="No estimate for 'duration'"):
        fit = bh.fit("y ~ start + end + duration", data, model)
    assert_allclose(fit.coef[:3], bh.fit("y ~ start + end", data, model).coef, rtol=1e-7)
    score = fit.predict if model == "ols" else lambda rows: fit.predict_proba(rows)[:, 1]
    assert np.isfinite(score(data)).all()
    new = {"start": [1.7e9 + 5] * 2, "end": [1.7e9 + 6] * 2, "duration": [1.0, 1.1]}
    with pytest.warns(bh.BetahatWarning, match="1 row as missing"):
        assert np.isnan(score(new)).tolist() == [False, True]


@pytest.mark.parametrize("model", ["ols", "logit"])
@pytest.mark.parametrize("formula", ["y ~ g * t", "y ~ 0 + t + g", "y ~ t * x", "y ~ 0 + g / t"])
def test_a_large_offset_changes_no_prediction(model, formula):
    rng = np.random.default_rng(2)
    n = 600
    t, g, x = rng.integers(0, 600, n), rng.choice(list("abcdefg"), n), rng.integers(0, 9, n)
    near = {"y": (rng.logistic(size=n) < t / 300 - 1).astype(int), "t": t, "g": g, "x": x}
    far = near | {"t": t + 1_767_225_600}
    small, large = bh.fit(formula, near, model), bh.fit(formula, far, model)
    assert large.glance()["deviance"][0] == pytest.approx(small.glance()["deviance"][0], rel=1e-8)
    method = "predict" if model == "ols" else "predict_proba"
    assert_allclose(getattr(large, method)(far), getattr(small, method)(near), atol=1e-6)


def test_a_float32_sum_is_aliased_but_a_coarse_float32_column_is_not():
    rng = np.random.default_rng(3)
    a, b = rng.uniform(0, 1000, (2, 500)).astype(np.float32)
    coarse = (16_000_000 + rng.integers(0, 2, 500)).astype(np.float32)
    data = {"y": rng.normal(size=500), "a": a, "b": b, "total": a + b, "coarse": coarse}
    with pytest.warns(bh.BetahatWarning, match="for 'total':"):
        fit = bh.ols("y ~ .", data)
    assert np.isfinite(fit.predict(data)).all()


@pytest.mark.parametrize("seed", range(20))
def test_the_later_of_dependent_columns_is_aliased_whatever_the_units(seed):
    rng = np.random.default_rng(seed)
    n, columns, aliased = int(rng.integers(12, 90)), [], []
    for _ in range(rng.integers(3, 100)):
        free = [column for column, lost in zip(columns, aliased, strict=True) if not lost]
        mixed = bool(free) and rng.random() < 0.3
        columns.append(rng.normal(size=len(free)) @ free + 3 if mixed else rng.normal(size=n))
        aliased.append(mixed or len(free) >= n - 1)
    matrix = np.column_stack(columns) * 10.0 ** rng.integers(-9, 9, len(columns))
    with quietly():
        fit = bh.ols("y ~ x", {"y": rng.normal(size=n), "x": matrix})
        assert np.isnan(fit.coef[1:]).tolist() == aliased
        assert np.isfinite(fit.predict({"x": matrix})).all()


def test_columns_that_add_up_to_a_constant_give_a_centred_r_squared():
    rng = np.random.default_rng(4)
    share = rng.random(50)
    data = {"y": 100 + rng.normal(size=50), "a": share, "b": 1 - share}
    for vcov in ("classical", "HC1"):
        hidden, plain = (bh.ols(f, data, vcov=vcov).glance() for f in ("y ~ 0 + a + b", "y ~ a"))
        assert_allclose(hidden.to_numpy(), plain.to_numpy(), rtol=1e-8)
    assert "uncentred" in str(bh.ols("y ~ 0 + a", data))


def test_two_wide_factors_equal_the_written_out_matrix():
    rng = np.random.default_rng(5)
    n = 9000
    data = {"a": rng.integers(600, size=n), "b": rng.integers(500, size=n), "x": rng.normal(size=n)}
    data["y"] = data["x"] + rng.normal(size=n)
    fit = bh.ols("y ~ x + C(a) + C(b)", data, vcov="HC2")
    indicators = [data[name][:, None] == np.unique(data[name])[1:] for name in "ab"]
    dense = bh.ols("y ~ x + m", data | {"m": np.hstack(indicators).astype(float)}, vcov="HC2")
    assert_allclose(fit.coef, dense.coef, atol=1e-10)
    assert_allclose(fit.std_error, dense.std_error, rtol=1e-9)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_sandwich_errors_ignore_units_and_impossible_variances_are_refused(unit):
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    plain, scaled = (bh.ols("y ~ x", {"x": x * u, "y": y * u}, vcov="HC3") for u in (1, unit))
    assert_allclose(scaled.tidy()["statistic"], plain.tidy()["statistic"], rtol=1e-10)
    assert_allclose(scaled.statistic, plain.statistic, rtol=1e-10)
    for model in (bh.ols, bh.robust):
        with pytest.raises(bh.BetahatError, match="Rescale"):
            model("y ~ x", {"x": x / unit, "y": y * unit})


@pytest.mark.parametrize("weight", [1e12, 1e20, 1e28])
def test_r_squared_survives_a_weight_that_forces_the_fit_through_a_row(weight):
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    with quietly():
        fit = bh.ols("y ~ x", {"x": x, "y": y, "w": np.append(weight, np.ones(49))}, weights="w")
    across, up = x - x[0], y - y[0]
    expected = (across @ up) ** 2 / (across @ across) / (up @ up)
    assert_allclose(fit.glance()["r_squared"], expected, rtol=1e-8)


@pytest.mark.parametrize("model", ["logit", "lda"])
def test_equal_rows_get_equal_probabilities_so_that_a_roc_curve_sees_ties(model):
    rng = np.random.default_rng(0)
    for n in range(100, 140):
        kinds = rng.integers(0, 20, n)
        data = {"x": rng.normal(size=(20, 7))[kinds], "y": rng.integers(0, 2, n)}
        chances = bh.fit("y ~ x", data, model).predict_proba(data)[:, 1]
        assert len(set(chances)) == len(set(kinds))
