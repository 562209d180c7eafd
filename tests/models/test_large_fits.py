"""Large fits start from a sample and reuse Hessians, yet must agree with plain iteration."""

import numpy as np
import pytest

import betahat as bh
from betahat.base import tolerances

N_ROWS = 260_000
# The power of the mean in the variance, and how to draw a response.
FAMILIES = {
    "poisson": (1, lambda rng, mean: rng.poisson(mean)),
    "quasipoisson": (1, lambda rng, mean: 2.5 * rng.poisson(mean / 2.5)),
    "gamma": (2, lambda rng, mean: rng.gamma(2, mean / 2)),
}


def scoring(x, y, weights, power):
    """Return estimates, the inverse information and Pearson's statistic, under the log link."""
    coef = np.append(np.log(y.mean()), np.zeros(x.shape[1] - 1))
    for _ in range(12):
        mean = np.exp(x @ coef)
        working = weights * mean ** (2 - power)
        inverse = np.linalg.inv(x.T * working @ x)
        coef = coef + inverse @ (working * (y / mean - 1) @ x)
    return coef, inverse, weights @ ((y - mean) ** 2 / mean**power)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_estimates_and_errors_keep_their_digits(family, weighted):
    rng, (power, draw) = np.random.default_rng(5), FAMILIES[family]
    x = np.column_stack([np.ones(N_ROWS), rng.normal(size=(N_ROWS, 3))])
    y = draw(rng, np.exp(x @ [1.0, 0.4, -0.3, 0.2]))
    weights = rng.uniform(1, 5, N_ROWS) if weighted else np.ones(N_ROWS)
    data = {"y": y, "x": x[:, 1:], "w": weights}
    fit = bh.glm("y ~ x", data, family, weights="w" if weighted else None)
    coef, inverse, pearson = scoring(x, y, weights, power)
    dispersion = 1.0 if family == "poisson" else pearson / (N_ROWS - 4)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-8 if family == "gamma" else 1e-9)
    np.testing.assert_allclose(fit.std_error, np.sqrt(dispersion * inverse.diagonal()), rtol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_past_half_a_million_rows_estimates_are_exact_and_errors_have_six_digits(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(2 * N_ROWS), rng.normal(size=(2 * N_ROWS, 3))])
    y = rng.poisson(np.exp(x @ rng.uniform(-1, 1, 4)))
    fit = bh.poisson("y ~ x", {"y": y, "x": x[:, 1:]})
    coef, inverse, _ = scoring(x, y, np.ones(len(y)), 1)
    np.testing.assert_allclose(fit.coef, coef, rtol=0, atol=1e-10)
    np.testing.assert_allclose(fit.std_error, np.sqrt(inverse.diagonal()), rtol=3e-6)


@pytest.mark.parametrize("family", ["gamma", "quasipoisson"])
def test_a_dispersion_from_before_the_last_step_keeps_its_digits(family, monkeypatch):
    monkeypatch.setattr(tolerances, "LARGE_FIT_ROWS", 1000)
    rng, (power, draw) = np.random.default_rng(7), FAMILIES[family]
    x = np.column_stack([np.ones(N_ROWS), rng.normal(size=(N_ROWS, 3))])
    y, weights = draw(rng, np.exp(x @ [3.0, 0.4, -0.3, 0.2])), rng.uniform(1, 5, N_ROWS)
    counts = rng.integers(1, 4, N_ROWS)
    data = {"y": y, "x": x[:, 1:], "w": weights, "n": counts}
    fit = bh.glm("y ~ x", data, family, weights="w", counts="n")
    pearson = scoring(x, y, weights * counts, power)[2]
    assert fit.dispersion == pytest.approx(pearson / (counts.sum() - 4), rel=1e-8)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("empty", [0, 2])
def test_levels_without_events_in_the_sample_are_told_from_one_with_none_at_all(empty):
    rng = np.random.default_rng(8)
    g = rng.integers(4, size=N_ROWS)
    y = rng.poisson(0.3, N_ROWS) * (g != empty)
    # Ten rare levels of 50 rows have one event each, which the sample mostly misses.
    rare = rng.choice(N_ROWS, (10, 50), replace=False)
    g[rare], y[rare] = 4 + np.arange(10)[:, None], np.arange(50) == 0
    fit = bh.poisson("y ~ C(g)", {"y": y, "g": g})
    means = np.bincount(g, y) / np.bincount(g)
    np.testing.assert_allclose(fit.predict({"g": np.arange(14)}), means, rtol=1e-9)
    assert np.isinf(np.asarray(fit.coef)[empty])
    assert len(fit.history) < 15  # from the null model it takes over 20 steps


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_a_rare_baseline_level_that_lacks_a_class_is_separated_among_many_rows():
    rng, n_rows = np.random.default_rng(0), N_ROWS // 2
    x, g = rng.normal(size=n_rows), 1 + rng.integers(30, size=n_rows)
    y = np.digitize(x + rng.logistic(size=n_rows), [-1, 0, 1, 2])
    g[:30], y[:30] = 0, np.arange(30) % 4
    fit = bh.multinomial("y ~ x + C(g)", {"y": y, "x": x, "g": g})
    assert np.isinf(fit.coef).sum() == 31  # the last class's intercept and levels
    assert np.asarray(fit.predict_proba({"x": [0.0], "g": [0]}))[0, -1] == 0


@pytest.mark.parametrize("large_rows", [1000, 500_000])
def test_the_dispersion_of_an_all_but_exact_fit_is_that_of_its_residuals(large_rows, monkeypatch):
    monkeypatch.setattr(tolerances, "LARGE_FIT_ROWS", large_rows)
    rng = np.random.default_rng(6)
    x = rng.normal(size=N_ROWS)
    data = {"x": x, "y": np.exp(1 + x / 2 + 1e-9 * rng.normal(size=N_ROWS))}
    fit = bh.glm("y ~ x", data, "gamma")
    squares = np.square(data["y"] / fit.predict(data) - 1).sum()
    assert fit.dispersion == pytest.approx(squares / (N_ROWS - 2), rel=1e-5, abs=0)
