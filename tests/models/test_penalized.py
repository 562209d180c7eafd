"""What users see of ridge, lasso and elastic net."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import mixed, quietly

import betahat as bh
from betahat import engine
from betahat.base import tuning
from betahat.models import specs
from betahat.models.penalized import penalty_factors

FORMULA = "y ~ x + z + g + h"
FEW = [1, 0.3, 0.1, 0.01]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * z + offset(u)", {"weights": "w"}),
        ("b ~ x + z", {"family": "binomial", "link": "probit", "positive": 0}),
        ("I(k - 1) ~ x + z", {"family": "binomial", "trials": "k"}),
        ("k ~ x + z + offset(log(w))", {"family": "poisson"}),
        ("I(k^3) ~ x + z", {"family": "negative_binomial"}),
        ("w ~ x + z", {"family": "inverse_gaussian", "link": "inverse"}),
        ("w ~ x + z", {"family": "gaussian", "link": "log", "counts": "k"}),
        ("I(k - 1) ~ x + z", {"family": "tweedie", "power": 1.5}),
    ],
)
def test_no_penalty_gives_the_maximum_likelihood(formula, options):
    expected = bh.glm(formula, mixed(), **options).coef
    assert_allclose(bh.lasso(formula, mixed(), penalty=0, **options).coef, expected, rtol=1e-6)


def test_the_family_follows_the_response():
    formulas = ["y ~ x", "b ~ x", "three ~ x", "k ~ x", "k ~ x + offset(log(w))"]
    found = [str(bh.ridge(formula, mixed(), penalty=1)).split()[1] for formula in formulas]
    assert found == ["gaussian", "binomial", "multinomial", "gaussian", "poisson"]


@pytest.mark.parametrize("splitting", [{"rng": 5}, {"groups": "h", "folds": 3}, {"time": "u"}])
@pytest.mark.parametrize("response", ["y", "b"])
def test_the_curve_is_what_cross_validate_finds_at_each_penalty(splitting, response):
    formula = f"{response} ~ x + z + g"
    curve = bh.elastic_net(formula, mixed(), penalty=FEW, **splitting).tuning()
    for penalty, estimate in curve["penalty", "estimate"].rows():
        model = bh.spec("elastic_net", penalty=penalty)
        found = bh.cross_validate(formula, mixed(), model, predictions=True, **splitting)
        truth, rows = found.predictions["truth"].to_numpy(), found.predictions
        if response == "y":
            errors = (truth - rows["predicted"].to_numpy()) ** 2
        else:
            errors = -2 * np.log(np.where(truth, rows["p_1"], rows["p_0"]))
        assert estimate == pytest.approx(errors.mean(), rel=1e-7)


@pytest.mark.parametrize("outer", [{"folds": "fold"}, {"groups": "team", "folds": 2}])
def test_cross_validate_chooses_the_penalty_within_each_fold(outer):
    data = mixed().with_columns(fold=pl.int_range(400) % 2, team=pl.int_range(400) % 37)
    found = bh.cross_validate(FORMULA, data, "lasso", predictions=True, **outer).predictions
    held = (found["fold"] == found["fold"][0]).to_numpy()
    fit = bh.lasso(FORMULA, data.filter(~held), groups=outer.get("groups"))
    assert fit.penalty != bh.lasso(FORMULA, data).penalty
    assert_allclose(found["predicted"].filter(held), fit.predict(data.filter(held)))


def test_few_groups_are_left_out_one_at_a_time():
    found, expected = (bh.ridge("y ~ x", mixed(), groups="g", folds=k) for k in (10, "loo"))
    assert found.tuning().equals(expected.tuning())


def test_a_candidate_may_have_folds_of_its_own():
    data = mixed().select("y", "x", "z", inner=pl.int_range(400) % 3)
    found = bh.cross_validate("y ~ .", data, bh.spec("ridge", folds="inner"), folds=2)
    expected = bh.cross_validate("y ~ x + z", data, bh.spec("ridge", folds="inner"), folds=2)
    assert found.metrics == expected.metrics


def test_columns_that_split_are_no_terms_and_must_be_complete():
    data = mixed().select("y", "x", fold=pl.when(pl.int_range(400) > 1).then(pl.col("k")))
    with pytest.warns(bh.BetahatWarning, match="Dropped 2 rows"):
        fit = bh.lasso("y ~ .", data, folds="fold")
    assert (fit.terms, fit.nobs) == (["Intercept", "x"], 398)
    assert "from fold" in str(fit) and "2 dropped for missing values (fold: 2)" in str(fit)


def test_a_factor_has_an_indicator_for_every_level_scaled_by_a_half():
    fit = bh.lasso("y ~ g", mixed(), penalty=0.05)
    levels = sorted(set(mixed()["g"]))
    assert fit.terms[1:] == [f"g[{level}]" for level in levels]
    doubled = 2.0 * (mixed()["g"].to_numpy()[:, None] == levels)
    plain = bh.lasso("y ~ m", {"y": mixed()["y"], "m": doubled}, penalty=0.05, standardize=False)
    assert_allclose(fit.predict(mixed()), plain.predict({"m": doubled}))


@pytest.mark.parametrize("model", [bh.ridge, bh.lasso])
def test_baselines_and_units_do_not_change_predictions(model):
    data = mixed().with_columns(
        side=pl.when(pl.col("b") == 1).then(pl.lit("r")).otherwise(pl.lit("l"))
    )
    new = pl.concat([data, data[:1].with_columns(side=pl.lit("neither"))])
    with quietly():
        first = model("y ~ x * side + g * z + h", data).predict(new)
        formula = 'I(1e6 * y) ~ I(x / 1e9) * C(side, ref="r") + C(g, ref="b") * z + C(h, ref="h07")'
        assert_allclose(model(formula, data).predict(new), 1e6 * first, rtol=1e-7)


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x + h", "I(y > 0) ~ x + g", "c ~ x + z"])
@pytest.mark.parametrize("seed", range(4))
def test_equal_optima_are_settled_whatever_the_labels(formula, seed, monkeypatch):
    """An even number of levels or classes leaves the lasso a flat stretch."""
    rng, n_rows = np.random.default_rng(seed), 600
    g, h, (x, z) = rng.integers(6, size=n_rows), np.arange(n_rows) % 4, rng.normal(size=(2, n_rows))
    y = x + rng.normal(size=6)[g] + rng.normal(size=4)[h] + rng.normal(size=n_rows)
    c = (rng.normal(size=(4, 2)) @ [x, z] + rng.gumbel(size=(4, n_rows))).argmax(axis=0)

    def fitted(letters):
        labels = {name: np.array(list(letters))[v] for name, v in {"g": g, "h": h, "c": c}.items()}
        data = {"x": x, "z": z, "y": y, **labels}
        fit = bh.lasso(formula, data, penalty=0.002)
        return np.sort(fit.coef), getattr(fit, "predict_proba", fit.predict)(data), fit

    coef, predictions, fit = fitted("abcdef")
    assert_allclose(fitted("fedcba")[0], coef, atol=1e-7)
    monkeypatch.setattr(penalty_factors, "settle_ties", lambda *_: None)
    _, as_solved, unsettled = fitted("abcdef")
    assert_allclose(predictions, as_solved, atol=1e-12)
    slopes = np.array(["Intercept" not in term for term in fit.tidy()["term"]])
    assert np.abs(fit.coef[slopes]).sum() == pytest.approx(np.abs(unsettled.coef[slopes]).sum())


def test_the_curve_counts_the_coefficients_that_the_path_has():
    rng = np.random.default_rng(0)
    g, x = rng.integers(12, size=20_000), rng.normal(size=20_000)
    y = x + rng.normal(size=12)[g] + rng.normal(size=20_000)
    fit = bh.lasso("y ~ x + C(g)", {"x": x, "g": g, "y": y})
    used = fit.path().filter(pl.col("term") != "Intercept", pl.col("estimate") != 0)
    counted = used.group_by("penalty").len().join(fit.tuning(), on="penalty")
    assert_array_equal(counted["len"], counted["n_nonzero"])
    assert counted["len"].max() == 12


def test_an_unseen_level_has_no_effect_and_is_counted():
    fit = bh.ridge("y ~ x + g + h + z:h", mixed(), penalty=0.1)
    new = {"x": [50, 50, None], "z": [1, 1, 1], "g": ["new", "a", "new"], "h": ["?", "!", "h01"]}
    with pytest.warns(bh.BetahatWarning) as warned:
        predicted = fit.predict(new)
    said = " ".join(str(w.message) for w in warned)
    assert "'h' has unseen levels in 2 of 2 rows: '!', '?'. They were given no effect." in said
    assert "'g' has unseen levels in 1 of 2 rows: 'new'." in said
    plain = fit["Intercept"]["estimate"] + 50 * fit["x"]["estimate"]
    assert_allclose(predicted, [plain, plain + fit["g[a]"]["estimate"], np.nan])


def test_unpenalized_terms_are_fitted_freely():
    fit = bh.lasso("y ~ x + z + g + x:z", mixed(), penalty=1e6, unpenalized=["g", "z : x"])
    expected = bh.ols("y ~ g + x:z", mixed())
    assert_allclose(fit.coef[fit.coef != 0], expected.coef)


def test_the_path_goes_on_when_its_last_penalty_is_best():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 60))
    fit = bh.lasso("y ~ x", {"x": x, "y": 50 * x[:, 0] + x[:, 1] / 4 + rng.normal(0, 0.05, 40)})
    penalties = fit.tuning()["penalty"]
    assert penalties[-1] < fit.penalty < penalties[99]
    assert fit["x[2]"]["estimate"] == pytest.approx(0.25, abs=0.05)
    noise = bh.ridge("y ~ x", {"x": x, "y": np.random.default_rng(3).normal(size=40)}).tuning()
    assert len(noise) > 100 and noise["estimate"].arg_min() < len(noise) - 100


def test_the_tables_and_the_summary_agree():
    fit = bh.lasso(FORMULA, mixed(), rule="1se")
    curve, path = fit.tuning(), fit.path()
    assert curve.columns == ["penalty", "estimate", "std_error", "n_nonzero"]
    assert path.filter(penalty=fit.penalty).drop("penalty").equals(fit.tidy())
    counted = path.filter(pl.col("term") != "Intercept").group_by("penalty", maintain_order=True)
    assert_array_equal(counted.agg((pl.col("estimate") != 0).sum())["estimate"], curve["n_nonzero"])
    assert curve.filter(penalty=fit.penalty).row(0)[1:] == (
        fit.cv_error,
        fit.cv_std_error,
        fit.n_nonzero,
    )
    assert f"{fit.penalty:.6g}, the largest within a standard error" in str(fit)
    single = bh.lasso(FORMULA, mixed(), penalty=fit.penalty)
    assert "as given" in str(single)
    assert_allclose(single.predict(mixed()), fit.predict(mixed()))
    with pytest.raises(bh.BetahatError, match="only one penalty"):
        single.tuning()


def test_a_path_too_large_to_keep_is_thinned(monkeypatch):
    whole = bh.ridge(FORMULA, mixed())
    monkeypatch.setattr(tuning, "PATH_KEPT_VALUES", 100)
    thinned = bh.ridge(FORMULA, mixed())
    assert thinned.path()["penalty"].n_unique() <= 7 and thinned.tuning().equals(whole.tuning())
    assert_allclose(thinned.coef, whole.coef, rtol=1e-8)


@pytest.mark.parametrize(
    "ask",
    [
        lambda fit: fit.std_error,
        lambda fit: fit.vcov,
        lambda fit: fit.test("x = 0"),
        lambda fit: fit.predict_interval(mixed()),
        lambda fit: fit.predict_interval(mixed(), "prediction"),
        lambda fit: bh.anova(fit, data=mixed()),
        lambda fit: bh.bootstrap(fit, mixed()),
        lambda fit: bh.profile_intervals(fit, mixed()),
        lambda fit: bh.confidence_region(fit, "x", "z"),
    ],
)
def test_whatever_needs_standard_errors_gives_one_refusal(ask):
    with pytest.raises(bh.BetahatError, match="standard errors, but was given one from lasso"):
        ask(bh.lasso("y ~ x + z", mixed(), penalty=0.1))


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        (FORMULA, {"penalty": -1}, "not negative"),
        (FORMULA, {"penalty": [1, np.nan]}, "not nan"),
        (FORMULA, {"penalty": []}, "penalty must be"),
        (FORMULA, {"penalty": "1"}, "penalty must be"),
        (FORMULA, {"mix": 1.5}, "mix must be a number between 0 and 1"),
        (FORMULA, {"rule": "best"}, "'min', '1se'"),
        (FORMULA, {"family": "poison"}, "Did you mean 'poisson'"),
        (FORMULA, {"family": "gamma"}, "positive, but 'y'"),
        (FORMULA, {"standardize": "no"}, "True or False"),
        (FORMULA, {"unpenalized": "u"}, "not a term"),
        (FORMULA, {"unpenalized": 3}, "must name terms"),
        (FORMULA, {"folds": 401}, "more than the 400 rows"),
        (FORMULA, {"positive": 1}, "positive="),
        ("I(0 * y + 0.1) ~ x", {}, "response is constant"),
        ("I(0 * y + 2) ~ x", {"family": "poisson", "penalty": 1}, "response is constant"),
        ("I(y == max_y) ~ x", {}, r"With fold \d+ held out, no row has .* = True"),
        ("three ~ x", {"folds": "three"}, "With fold 'low' held out, no row has three = low"),
        ("three ~ x + offset(z)", {}, "no offset"),
        ("y ~ x | h", {}, "fixed effects"),
    ],
)
def test_refusals_name_the_cause(formula, options, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.elastic_net(formula, mixed().with_columns(max_y=pl.col("y").max()), **options)


def test_separated_classes_get_finite_estimates_and_no_certainty():
    fit = bh.ridge("I(x > 50) ~ x + z", mixed())
    chances = fit.probability(mixed())
    assert np.isfinite(fit.coef).all() and chances.min() > 0
    assert np.mean((chances > 0.5) == (mixed()["x"] > 50).to_numpy()) > 0.99


def test_least_squares_reads_a_file_three_times(tmp_path, monkeypatch):
    mixed().write_parquet(tmp_path / "rows.parquet", row_group_size=64)
    expected, passes, reduce = bh.lasso(FORMULA, mixed()), [], engine.reduce
    monkeypatch.setattr(engine, "reduce", lambda *args: passes.append(1) or reduce(*args))
    fit = bh.lasso(FORMULA, tmp_path / "rows.parquet", family="gaussian")
    assert len(passes) == 3
    assert_allclose(fit.coef, expected.coef, atol=1e-10)


def test_a_million_columns_and_a_huge_factor_need_no_square_matrix(tmp_path):
    rng, n_rows = np.random.default_rng(0), 2_000
    cells = np.repeat(np.arange(n_rows), 5), rng.integers(1, 1_000_000, 5 * n_rows)
    first = sparse.eye_array(1, 1_000_000)
    signal = rng.normal(size=(n_rows, 1))
    matrix = sparse.csr_array((np.ones(5 * n_rows), cells), (n_rows, 1_000_000))
    data = {"m": matrix + sparse.csr_array(signal) @ first, "y": 3 * signal[:, 0]}
    fit = bh.lasso("y ~ m", data, penalty=[1, 0.5], folds=2)
    assert fit.n_nonzero == 1 and fit["m[1]"]["estimate"] == pytest.approx(2.5, abs=0.05)
    bh.save(fit, tmp_path / "fit.json")
    assert (tmp_path / "fit.json").stat().st_size < 20e6
    assert_array_equal(bh.load(tmp_path / "fit.json").predict(data), fit.predict(data))
    with pytest.raises(bh.BetahatError, match="limit of 1,000,000"):
        bh.lasso("y ~ m + x", data | {"x": data["y"]})

    levels = np.arange(200_000) % 100_000
    data = {"g": levels, "y": levels % 2 * 2 - 1.0}
    tracemalloc.start()
    fit = bh.ridge("y ~ C(g)", data, family="gaussian", penalty=4e-5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    assert_allclose(fit.predict(data), data["y"] / 2, rtol=1e-7)


@pytest.mark.parametrize("name", ["ridge", "lasso", "elastic_net"])
def test_a_fit_to_prepared_rows_has_the_public_defaults(name):
    rows = mixed()
    model = bh.fit(FORMULA, rows, name)._model
    with model.training_rows(rows) as prepared:
        assert specs.refit(bh.spec(name), prepared).options == model.options
