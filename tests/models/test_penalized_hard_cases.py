"""Penalised fits of columns in extreme units, of separated levels, and of an unknown θ."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special, stats

import betahat as bh

# Streamed; wide, for a ridge's kernel; and held in memory.
SHAPES = [(2_000, 20), (60, 200), (300, 45)]


def beside(kind, n_rows, width, family="gaussian"):
    """Indicators, a last column of extreme values, and a response to the first and the last."""
    rng = np.random.default_rng(0)
    t, some = rng.normal(size=n_rows), rng.random(n_rows) < 0.3
    last = {"far": 1.7e9 + 600 * t, "huge": 1e9 * t, "rare": 1e10 * t * some}[kind]
    x = np.column_stack([rng.random((n_rows, width)) < 0.2, last])
    eta = stats.zscore(last) / 2 + x[:, 0]
    y = {
        "gaussian": eta + rng.normal(size=n_rows),
        "binomial": 1 * (eta + rng.logistic(size=n_rows) > 0),
        "poisson": rng.poisson(np.exp(eta)),
        "multinomial": np.digitize(eta + rng.normal(size=n_rows), [-0.5, 0.5]),
    }
    return x, y[family]


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("mix", [0, 1])
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["far", "huge", "rare"])
def test_sparse_columns_in_any_units_meet_the_optimality_conditions(
    kind, shape, family, mix, standardize
):
    x, y = beside(kind, *shape, family)
    data, options = {"x": sparse.csr_array(x), "y": y}, {"mix": mix, "standardize": standardize}
    fit = bh.elastic_net("y ~ x", data, penalty=0.003, family=family, **options)
    slopes, spreads = fit.coef[1:], x.std(axis=0)
    inverse = {"gaussian": np.asarray, "binomial": special.expit, "poisson": np.exp}[family]
    residuals = y - inverse(fit.coef[0] + x @ slopes)
    scales, unit = spreads if standardize else 1.0, y.std() if family == "gaussian" else 1.0
    pull = (x - x.mean(axis=0)).T @ residuals / len(y)
    pull -= 0.003 * (1 - mix) * scales**2 * slopes / unit
    charge = 0.003 * mix * scales
    excess = np.where(slopes != 0, np.abs(pull - charge * np.sign(slopes)), np.abs(pull) - charge)
    assert (excess / spreads).max() < 1e-7
    assert abs(residuals.mean()) < 1e-7


@pytest.mark.parametrize("family", ["gaussian", "multinomial"])
@pytest.mark.parametrize(("kind", "standardize"), [("far", True), ("huge", False)])
def test_a_sparse_matrix_is_tuned_as_a_dense_one_is(kind, standardize, family):
    x, y = beside(kind, 300, 10, family)
    options = {"penalty": [0.1, 0.01], "family": family, "standardize": standardize}
    dense, scattered = (
        bh.ridge("y ~ x", {"x": own, "y": y}, **options) for own in (x, sparse.csr_array(x))
    )
    assert_allclose(scattered.coef, dense.coef, rtol=1e-6)
    assert_allclose(scattered.tuning()["estimate"], dense.tuning()["estimate"], rtol=1e-6)


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_rows", [60, 700])
def test_rare_columns_of_a_sparse_matrix_are_shrunk_more_however_it_is_stored(stored, n_rows):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(n_rows, 300)) * (rng.random((n_rows, 300)) < 1 / np.arange(1, 301))
    x = x[:, x.any(axis=0)]
    y, k = x[:, :9].sum(axis=1) + rng.normal(size=n_rows), rng.integers(1, 4, n_rows)
    rows, repeated = {"x": stored(x), "y": y, "k": k}, x.repeat(k, axis=0)
    rarity = np.maximum(0.5 / (repeated != 0).mean(axis=0), 1)
    for standardize, power in [(None, 0.25), (True, 0)]:
        fit = bh.ridge("y ~ x", rows, counts="k", penalty=0.5, standardize=standardize)
        scales, centred = repeated.std(axis=0) * rarity**power, repeated - repeated.mean(axis=0)
        ridge = 0.5 * k.sum() / y.repeat(k).std() * np.diag(scales**2)
        expected = np.linalg.solve(centred.T @ centred + ridge, centred.T @ y.repeat(k))
        assert_allclose(fit.coef[1:], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("stored", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("model", [bh.ridge, bh.lasso])
def test_each_fold_learns_how_rare_a_column_is_from_its_own_rows(model, stored):
    rng = np.random.default_rng(0)
    x = rng.exponential(size=(300, 80)) * (rng.random((300, 80)) < 1 / np.arange(2, 82))
    y, fold = x[:, :40].sum(axis=1) + rng.normal(size=300), np.arange(300) % 3
    fit = model("y ~ x", {"x": stored(x), "y": y, "fold": fold}, folds="fold", penalty=[0.1, 0.01])
    errors = [
        model("y ~ x", {"x": x[~held], "y": y[~held]}, penalty=0.1).predict({"x": x[held]})
        - y[held]
        for held in fold == np.arange(3)[:, None]
    ]
    assert fit.tuning()["estimate"][0] == pytest.approx(np.mean(np.square(errors)), rel=1e-6)


@pytest.mark.parametrize("role", ["counts", "weights"])
def test_a_matrix_that_is_sparse_only_once_weighted_is_so_however_it_is_stored(role):
    rng, is_full = np.random.default_rng(0), np.arange(300) < 250
    x = rng.exponential(size=(300, 30)) * (rng.random((30, 300)) < np.where(is_full, 0.9, 0.02)).T
    rows = {"y": x.sum(axis=1) + rng.normal(size=300), "k": np.where(is_full, 1, 200)}
    dense, scattered = (
        bh.ridge("y ~ x", rows | {"x": own}, penalty=0.5, **{role: "k"})
        for own in (x, sparse.csr_array(x))
    )
    assert_allclose(dense.coef, scattered.coef, rtol=1e-6)


@pytest.mark.parametrize("model", [bh.ridge, bh.lasso])
def test_the_path_reaches_small_columns_beside_a_huge_one(model):
    x, y = beside("huge", 2_000, 5)
    fit = model("y ~ x", {"x": x, "y": y}, standardize=False)
    assert fit.coef[1] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("n_rows", [50, 12_000])
@pytest.mark.parametrize("penalty", [0.1, None])
@pytest.mark.parametrize("link", ["identity", "inverse"])
def test_a_link_with_no_mean_at_zero_needs_an_intercept(link, penalty, n_rows):
    x, noise = np.random.default_rng(0).uniform(1, 2, (2, n_rows))
    with pytest.raises(bh.BetahatError, match="Keep the intercept"):
        bh.ridge("y ~ 0 + x", {"x": x, "y": x * noise}, family="gamma", link=link, penalty=penalty)


@pytest.mark.parametrize(("empty", "named"), [("c", r": 'zone\[c\]' would"), ("a", "Intercept")])
@pytest.mark.parametrize("family", ["poisson", "binomial", "negative_binomial"])
def test_an_unpenalized_level_with_no_events_is_named(family, empty, named):
    rng = np.random.default_rng(0)
    zone, x = rng.choice(list("abc"), 300), rng.normal(size=300)
    y = rng.poisson(rng.exponential(size=300)) * (zone != empty)
    data = {"zone": zone, "x": x, "y": y.clip(0, 1) if family == "binomial" else y}
    bh.ridge("y ~ zone + x", data, family=family, unpenalized="x", penalty=0.01)
    with pytest.warns(bh.BetahatWarning, match=named):
        fit = bh.ridge("y ~ zone + x", data, family=family, unpenalized="zone", penalty=0.01)
    assert "Separation" in fit.notes[-1]


def test_theta_and_the_slopes_maximise_the_penalised_likelihood_together():
    rng = np.random.default_rng(0)
    x = stats.zscore(rng.normal(size=(300, 2)))
    y = rng.poisson(np.exp(1 + x @ [0.8, -0.4]) * rng.gamma(2, 1 / 2, 300))

    def objective(at):
        mean, theta = np.exp(at[0] + x @ at[1:3]), np.exp(at[3])
        return -stats.nbinom.logpmf(y, theta, theta / (theta + mean)).mean() + at[1:3] @ at[1:3]

    best = optimize.minimize(objective, np.zeros(4), jac="3-point", options={"gtol": 1e-9}).x
    fit = bh.ridge("y ~ x", {"x": x, "y": y}, family="negative_binomial", penalty=2)
    assert_allclose(fit.coef, best[:3], rtol=1e-5)
    assert dict(fit.summary().facts)["Theta"].startswith(f"{np.exp(best[3]):.4f}"[:4])


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("trend", [0, 0.05])
def test_a_ridge_finds_the_curve_in_a_year_and_its_square(family, trend):
    """The curve shows only 10¹⁰ below the first penalty, past a stretch with no gain."""
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 300)
    mean = (year - 2005) ** 2 / 100 + trend * (year - 2005)
    y = rng.poisson(np.exp(mean)) if family == "poisson" else rng.normal(mean, 0.2)
    data, formula = {"year": year, "y": y}, "y ~ year + I(year^2)"
    plain = bh.glm(formula, data, family=family)
    assert_allclose(bh.ridge(formula, data, family=family).coef, plain.coef, rtol=0.02)


@pytest.mark.parametrize(("family", "cuts"), [("binomial", [0]), ("multinomial", [0, 1])])
def test_a_ridge_keeps_a_penalty_on_separated_classes(family, cuts):
    x = np.random.default_rng(0).normal(size=(2000, 2))
    fit = bh.ridge("y ~ x", {"x": x, "y": np.digitize(x.sum(axis=1), cuts)}, family=family)
    assert fit.penalty > 1e-9 * fit.tuning()["penalty"].max()
