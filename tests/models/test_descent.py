"""Each iteration's coefficients, and plain gradient descent."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support import quietly

import betahat as bh


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, g = rng.normal(2, 1, 300), rng.choice(["a", "b"], 300)
    y = rng.random(300) < expit(x - 2 + (g == "b"))
    return pl.DataFrame({"x": x, "g": g, "y": y, "n": rng.integers(1, 4, 300)})


def path(fit):
    return fit.history.select(f"coef_{term}" for term in fit.terms).to_numpy()


def columns(data):
    return np.column_stack([np.ones(len(data)), data["x"], data["g"] == "b"]), data["y"].to_numpy()


@pytest.mark.parametrize("role", [None, "counts", "weights"])
def test_plain_descent_is_the_textbooks_update(data, role):
    options = {role: "n"} if role else {}
    fit = bh.logit("y ~ x + g", data, solver="gradient", step_size=0.5, **options)
    (x, y), coef = columns(data), np.zeros(3)
    mass = data["n"].to_numpy() if role else np.ones(len(y))
    for row in path(fit)[:200]:
        assert_allclose(row, coef, atol=1e-12)
        coef = coef - 0.5 * x.T @ (mass * (expit(x @ coef) - y)) / mass.sum()
    assert_allclose(path(fit)[-1], bh.logit("y ~ x + g", data, **options).coef, atol=1e-4)
    assert set(fit.history["method"]) == {"gradient"}


def test_newtons_history_is_iteratively_reweighted_least_squares(data):
    (x, y), steps = columns(data), path(bh.logit("y ~ x + g", data))
    for before, after in pairwise(steps[:4]):
        p = expit(x @ before)
        root = np.sqrt(p * (1 - p))
        working = x @ before + (y - p) / root**2
        assert_allclose(after, np.linalg.lstsq(x * root[:, None], working * root)[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("n ~ x + g", "multinomial"),
        ("n ~ x + g", "ordinal"),
        ("n ~ I(x + 1000) + I((x + 1000)^2)", "poisson"),
        ("y ~ x + g", bh.spec("logit", firth=True)),
        ("y ~ x + I(y & x > 3.5)", "logit"),
    ],
    ids=str,
)
def test_every_history_ends_at_the_estimates(data, formula, model, tmp_path):
    with quietly():
        fit = bh.fit(formula, data, model)
    finite = np.isfinite(fit.coef)
    assert_allclose(path(fit)[-1][finite], fit.coef[finite], rtol=1e-5)
    bh.save(fit, tmp_path / "fit.json")
    assert bh.load(tmp_path / "fit.json").history.equals(fit.history)


@pytest.mark.parametrize(("size", "cause"), [(50, "overshoots"), (1e-5, "is too small")])
def test_a_bad_step_size_is_named_and_the_estimates_stay_right(data, size, cause):
    with pytest.warns(bh.BetahatWarning, match=cause):
        fit = bh.logit("y ~ x", data, step_size=size)
    assert_allclose(fit.coef, bh.logit("y ~ x", data).coef)


@pytest.mark.parametrize("size", [0, -1, np.nan, np.inf, "0.1", True])
def test_a_step_size_is_a_positive_number(data, size):
    with pytest.raises(bh.BetahatError, match="positive number"):
        bh.logit("y ~ x", data, step_size=size)
