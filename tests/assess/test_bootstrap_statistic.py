import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.resampling.seeds import poisson, seed_of, uniforms


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 300))
    team = np.arange(300) // 10
    y = 2 * x + z + noise + rng.normal(size=30)[team]
    return pl.DataFrame({"x": x, "z": z, "y": y, "won": y > 0, "team": team, "n": 1 + team % 3})


@pytest.mark.parametrize("options", [{}, {"cluster": "team"}, {"counts": "n"}, {"weights": "n"}])
def test_the_coefficients_as_a_statistic_get_the_same_draws(data, options):
    fit = bh.ols("y ~ x + z", data, **options)
    own = bh.bootstrap(fit, data, replicates=10, statistic=lambda fit: fit.coef)
    assert_allclose(own.estimates, bh.bootstrap(fit, data, replicates=10).estimates)


def test_a_ratio_has_the_delta_methods_standard_error(data):
    fit = bh.ols("y ~ x + z", data, vcov="HC0")
    found = bh.bootstrap(fit, data, replicates=500, statistic=lambda f: f.coef[1] / f.coef[2])
    _, a, b = fit.coef
    gradient = np.array([0, 1 / b, -a / b**2])
    expected = np.sqrt(gradient @ np.asarray(fit.vcov) @ gradient)
    assert found.tidy()["estimate"][0] == a / b
    assert found.tidy()["std_error"][0] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("won ~ x + z", "lda", {}),
        ("won ~ x + z", "qda", {}),
        ("won ~ x + z", "naive_bayes", {}),
        ("won ~ x + z", "knn", {"k": 9}),
        ("y ~ x + z", "lasso", {"penalty": 0.1}),
        ("y ~ x + z", "robust", {}),
        ("log(I(y + 20)) ~ x + z", "ols", {}),
    ],
)
def test_a_replicate_is_the_fit_to_the_rows_drawn(data, formula, model, options):
    def statistic(fit):
        fit_is_classifier = hasattr(fit, "classes")
        return (
            fit.probability(data[:9])
            if fit_is_classifier
            else fit.predict(data[:9], scale="original")
        )

    fit = bh.fit(formula, data, model, **options)
    found = bh.bootstrap(fit, data, replicates=2, statistic=statistic)
    seed = np.random.default_rng(seed_of(0)).integers(2**63, size=2)[0]
    drawn = poisson(uniforms(np.arange(300), int(seed))).astype(int)
    again = bh.fit(formula, data[np.repeat(np.arange(300), drawn)], model, **options)
    assert_allclose(found.estimates[0], statistic(again), rtol=1e-6)


def test_values_are_named_by_key_and_place(data):
    def statistic(fit):
        return {"r2": fit.r_squared, "at": fit.predict(data[:2]), "m": np.eye(1)}

    found = bh.bootstrap(bh.ols("y ~ x", data), data, replicates=3, statistic=statistic)
    assert found.tidy()["term"].to_list() == ["r2", "at[0]", "at[1]", "m[0, 0]"]


def test_a_threshold_and_a_chosen_k_are_held(data):
    fit = bh.knn("won ~ x", data, k=[1, 25]).with_threshold(0.2)
    found = bh.bootstrap(fit, data, replicates=3, statistic=lambda fit: [fit.k, fit.threshold])
    assert found.estimates.tolist() == [[25, 0.2]] * 3
    assert "k = 25" in found.notes[0]


def test_a_replicate_without_the_baseline_is_left_out(data):
    rare = data.with_columns(g=pl.Series(["a"] + ["b", "c"] * 149 + ["b"]))
    fit = bh.ols("y ~ g", rare)
    with pytest.warns(bh.BetahatWarning, match="changed meaning"):
        found = bh.bootstrap(fit, rare, replicates=20, statistic=lambda fit: fit.coef[1])
    assert 0 < found.n_failed < 20


@pytest.mark.parametrize(
    ("statistic", "words"),
    [
        ("sigma", "must be a function"),
        (lambda fit: fit.formula, "must return a number"),
        (lambda fit: None, "must return a number"),
        (lambda fit: {}, "no numbers"),
        (lambda fit: fit["x"]["std_error"], "robust or clustered"),
        (lambda fit: {"big": 1e12, "t": fit["x"]["statistic"]}, "robust or clustered"),
    ],
)
def test_a_bad_statistic_is_refused(data, statistic, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.bootstrap(bh.ols("y ~ x", data, cluster="team"), data, statistic=statistic)


@pytest.mark.parametrize(("model", "response"), [("lasso", "mpg"), ("lda", "origin")])
def test_a_fit_without_standard_errors_is_pointed_to_a_statistic(model, response):
    fit = bh.fit(f"{response} ~ weight + year", "example:auto", model)
    with pytest.raises(bh.BetahatError, match="statistic="):
        bh.bootstrap(fit, "example:auto")
