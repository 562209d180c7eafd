"""Predictions in the response's own units, against Duan's average written out in full."""

import json
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches

import betahat as bh
from betahat.store.model_file import checksum

TRANSFORMS = {
    "log(y)": (np.log, np.exp),
    "log1p(y)": (np.log1p, np.expm1),
    "log10(y)": (np.log10, lambda z: 10**z),
    "log2(y)": (np.log2, np.exp2),
    "log(y, base = 0.5)": (lambda y: -np.log2(y), lambda z: 0.5**z),
    "log(y + 2.5)": (lambda y: np.log(y + 2.5), lambda z: np.exp(z) - 2.5),
    "log(900 - y/2)": (lambda y: np.log(900 - y / 2), lambda z: 2 * (900 - np.exp(z))),
    "I(100 * log(y) - 3)": (lambda y: 100 * np.log(y) - 3, lambda z: np.exp((z + 3) / 100)),
    "sqrt(y)": (np.sqrt, np.square),
    "I(2 * (y + 3/8)^0.5)": (lambda y: 2 * np.sqrt(y + 3 / 8), lambda z: z**2 / 4 - 3 / 8),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(4)
    x = rng.uniform(0, 2, 150)
    y = np.exp(1 + x + rng.normal(0, 0.6, 150))
    w, n = rng.uniform(0.5, 3, 150), rng.integers(1, 4, 150)
    return pl.DataFrame({"x": x, "y": y, "w": w, "n": n, "fold": np.arange(150) % 4})


@pytest.mark.parametrize("response", TRANSFORMS)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("ols", {"weights": "w", "counts": "n"}),
        ("robust", {}),
        ("knn_regression", {"counts": "n"}),
        ("glm", {"family": "gaussian"}),
        ("ridge", {"penalty": 0.1, "weights": "w"}),
    ],
)
def test_the_mean_is_duans_average(data, response, model, options):
    forward, back = TRANSFORMS[response]
    fit = bh.fit(f"{response} ~ x", in_batches(data, 40), model, **options)
    fitted = fit.predict(data)
    residuals = forward(data["y"].to_numpy()) - fitted
    mass = np.prod([np.ones(150), *(data[x] for x in options.values() if x in ("w", "n"))], axis=0)
    expected = np.average(back(fitted[:, None] + residuals), axis=1, weights=mass)
    assert_allclose(fit.predict(data, scale="original"), expected, rtol=1e-9)
    assert_allclose(fit.augment(data)["fitted_y"], expected, rtol=1e-9)


def test_a_plain_or_rescaled_response_needs_no_smearing(data):
    plain = bh.ols("y ~ x", data)
    assert_allclose(plain.predict(data, scale="original"), plain.predict(data))
    assert "fitted_y" not in plain.augment(data)
    assert_allclose(
        bh.ols("I(y/1000) ~ x", data).predict(data, scale="original"), plain.predict(data)
    )


@pytest.mark.parametrize(
    "response", ["log(y/w)", "abs(y)", "log(log(y + 2))", "I(1/y)", "log(y, n + 1)"]
)
def test_what_cannot_be_undone_is_refused(data, response):
    fit = bh.ols(f"{response} ~ x", data)
    with pytest.raises(bh.BetahatError, match="cannot be undone"):
        fit.predict(data, scale="original")
    assert "fitted_y" not in fit.augment(data)


def test_residuals_that_grow_with_the_mean_are_not_smeared(data):
    with pytest.raises(bh.BetahatError, match="grow with its mean"):
        bh.glm("sqrt(y) ~ x", data, "gamma").predict(data, scale="original")
    with pytest.raises(bh.BetahatError, match="grow with its mean"):
        bh.ridge("sqrt(y) ~ x", data, family="poisson", penalty=1).predict(data, scale="original")


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("log(y) ~ x | fold", "ols", {}),
        ("log(y) ~ x + fold", "ols", {"impute": True}),
        ("log(y) ~ x + w", "lasso", {"folds": "fold"}),
    ],
)
def test_the_residuals_are_those_of_the_rows_used(data, formula, model, options):
    gaps = data.with_columns(fold=pl.when(pl.col("x") > 0.3).then("fold"))
    used = gaps if "impute" in options else gaps.drop_nulls()
    with warnings.catch_warnings(action="ignore"):
        fit = bh.fit(formula, gaps, model, **options)
        expected = np.exp(fit.predict(used)) * np.exp(fit.residuals(used)).mean()
        assert_allclose(fit.predict(used, scale="original"), expected)


@pytest.mark.parametrize("response", ["log(y)", "log(y, base = 0.5)"])
def test_intervals_are_transformed_back(data, response):
    fit, back = bh.ols(f"{response} ~ x", data), TRANSFORMS[response][1]
    for kind in ("prediction", "confidence"):
        found = fit.predict_interval(data, kind, scale="original").to_numpy()
        undone = back(fit.predict_interval(data, kind).to_numpy())
        assert_allclose(found[:, 1:], np.sort(undone[:, 1:]))
        mean = fit.predict(data, scale="original")
        assert_allclose(found[:, 0], mean if kind == "prediction" else undone[:, 0])


def test_smearing_is_saved_and_a_file_without_it_is_refused(data, tmp_path):
    fit, path = bh.ols("log(y) ~ x", data), tmp_path / "model.json"
    bh.save(fit, path)
    assert_allclose(bh.load(path).predict(data, scale="original"), fit.augment(data)["fitted_y"])
    saved = json.loads(path.read_text())
    del saved["fit"]["smearing"]
    path.write_text(json.dumps(saved | {"sha256": checksum(saved["fit"])}))
    assert "fitted" in bh.load(path).augment(data)
    with pytest.raises(bh.BetahatError, match="Refit the model"):
        bh.load(path).predict(data, scale="original")


def test_evaluate_judges_y_even_where_it_has_no_logarithm(data):
    fit = bh.ols("log(y) ~ x", data)
    assert bh.evaluate(fit, data, scale="original").on_training_rows
    new = data.with_columns(y=pl.col("y").floor() - 1)
    errors = new["y"].to_numpy() - fit.predict(new, scale="original")
    judged = bh.evaluate(fit, new, scale="original")
    assert judged.metrics["mae"] == pytest.approx(np.abs(errors).mean())
    assert "y in its own units" in str(judged)


def test_compare_ranks_transforms_of_one_column_as_refitting_would(data):
    models = {
        "log": ("log(y) ~ x", "ols"),
        "root": ("sqrt(y) ~ x", "robust"),
        "gamma": ("y ~ x", bh.spec("glm", family="gamma")),
        "plain": ("y ~ x", "ols"),
    }
    compared = bh.compare("y ~ x", data, models, folds="fold")
    assert "y in its own units" in str(compared)
    for name, (formula, model) in models.items():
        errors = []
        for fold in range(4):
            train, test = data.filter(pl.col("fold") != fold), data.filter(pl.col("fold") == fold)
            predicted = bh.fit(formula, train, model).predict(test, scale="original")
            errors.append(np.mean((test["y"].to_numpy() - predicted) ** 2))
        alone = bh.cross_validate(formula, data, model, folds="fold", scale="original")
        assert compared.results[name].metrics["mse"] == pytest.approx(np.mean(errors))
        assert alone.metrics["mse"] == pytest.approx(np.mean(errors))
    assert "fitted_y" in compared.refit(data, "log").augment(data)
    with pytest.raises(bh.BetahatError, match="another response"):
        bh.compare("y ~ x", data, ["ols", "log(y) ~ x"], scale="response")
    with pytest.raises(bh.BetahatError, match="another response"):
        bh.compare("y ~ x", data, ["ols", "log(w) ~ x"])


def spread_by(spread, n_rows=4_000):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-2, 2, (2, n_rows))
    rows = pl.DataFrame({"x": x, "z": z, "g": rng.choice(list("abcdefg"), n_rows)})
    spreads = rows.with_columns(spread=spread)["spread"].to_numpy()
    # Under normal errors, each row's own smearing factor is known.
    factors = np.exp(spreads**2 / 2)
    share_off = np.mean(np.abs(factors.mean() / factors - 1) > 0.25)
    return rows.with_columns(y=np.exp(z + spreads * rng.normal(size=n_rows))), share_off


@pytest.mark.parametrize("formula", ["log(y) ~ x + z + g", "log10(y) ~ x + z | g"])
@pytest.mark.parametrize(
    ("spread", "is_refused"),
    [
        (pl.lit(1.5), False),
        (0.5 + pl.col("x") / 10, False),
        (0.5 + (pl.col("x") > 1.9), False),
        (0.9 + pl.col("x") / 3, True),
        (0.3 + pl.col("x").abs() / 1.5, True),
        (0.4 + (pl.col("g") == "c"), True),
    ],
    ids=["even", "mild", "few rows", "rising", "at both ends", "one level"],
)
def test_one_smearing_factor_is_refused_where_it_is_far_off(formula, spread, is_refused, tmp_path):
    rows, share_off = spread_by(spread)
    assert (share_off > 0.1) == is_refused
    bh.save(bh.ols(formula, in_batches(rows, 700)), tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    assert ("fitted_y" in fit.augment(rows).columns) != is_refused
    if is_refused:
        with pytest.raises(bh.BetahatError, match="log link"):
            fit.predict(rows, scale="original")


def test_predictors_that_together_make_the_spread_uneven_are_refused():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 16))
    y = np.exp(x[:, 0] - x[:, 1] + 0.75 * np.exp(x.sum(axis=1) / 12) * rng.normal(size=len(x)))
    with pytest.raises(bh.BetahatError, match="log link"):
        bh.ols("log(y) ~ x", {"x": x, "y": y}).predict({"x": x}, scale="original")


def test_chance_and_heavy_tails_do_not_pass_for_uneven_spread():
    rng = np.random.default_rng(0)
    for _ in range(30):
        x = rng.normal(size=(150, 4))
        fit = bh.ols("log(y) ~ x", {"x": x, "y": np.exp(x[:, 0] + rng.standard_t(3, 150))})
        assert np.isfinite(fit.predict({"x": x}, scale="original")).all()


def test_skewed_errors_of_one_spread_are_not_refused():
    rng = np.random.default_rng(0)
    for _ in range(60):
        x, z, w = rng.normal(size=(3, 300))
        rows = {"x": x, "z": z, "w": w, "y": np.exp(x + 0.7 * rng.lognormal(size=300))}
        assert "fitted_y" in bh.ols("log(y) ~ x + z + w", rows).augment(pl.DataFrame(rows))


@pytest.mark.parametrize("response", ["log(y)", "log10(y)", "I(2 * (y + 3/8)^0.5)"])
def test_a_new_level_gets_the_mean_over_the_effects_that_it_might_have(response):
    rng, g = np.random.default_rng(0), np.arange(600) % 40
    x, (a, b) = rng.normal(size=600), rng.normal(size=(2, 40))
    forward, inverse = TRANSFORMS[response]
    z = 6 + x / 4 + a[g] / 2 + (a + b)[g] * x / 8 + rng.normal(size=600) / 8
    rows = {"y": inverse(z), "x": x, "g": g}
    fit = bh.mixed(f"{response} ~ x + (x | g)", rows)
    residuals = forward(rows["y"]) - fit.predict(rows)
    table = fit.variances()
    (first, second, _), correlation = table["std_dev"], table["correlations"][1][0]
    new = {"x": np.array([-1.0, 2.0, 2.0]), "g": [99, 99, 3]}
    spread = first**2 + 2 * correlation * first * second * new["x"] + (second * new["x"]) ** 2
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    centres = fit.predict(new)[:, None] + np.sqrt(spread * [1, 1, 0])[:, None] * nodes
    expected = inverse(centres[..., None] + residuals).mean(axis=2) @ weights / weights.sum()
    assert_allclose(fit.predict(new, scale="original"), expected, rtol=1e-8)
    assert_allclose(fit.augment(new)["fitted_y"], expected, rtol=1e-8)
    interval = fit.predict_interval(new, "prediction", scale="original")
    assert_allclose(interval["estimate"], expected, rtol=1e-8)
