"""Comparing models, and the curves along flexibility and training size."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import mixed, quietly

import betahat as bh
from betahat.linalg.neighbors import NeighborIndex


@pytest.fixture(scope="module")
def compared():
    return bh.compare("default ~ balance + student", "example:default", folds=5)


def test_each_row_is_that_models_cross_validation(compared):
    names = ["logit", "lda", "qda", "naive_bayes", "knn", "ridge", "lasso"]
    assert sorted(compared.tidy()["model"]) == sorted([*names, "baseline"])
    for name in names:
        spec = compared.results[name].spec
        assert spec.model == name
        alone = bh.cross_validate(compared.formula, "example:default", spec, folds=5)
        own = {metric: x for metric, x in alone.metrics.items() if metric != "deviance"}
        assert compared.results[name].metrics == pytest.approx(own)
    assert compared.results["baseline"].metrics["error_rate"] == pytest.approx(0.0333)
    assert compared.tidy()["brier_score"].is_sorted()
    assert str(pickle.loads(pickle.dumps(compared))) == str(compared)


def test_differences_are_paired_by_fold(compared):
    best, other = (compared.results[k].by_fold()["brier_score"] for k in (compared.best, "knn"))
    gaps = other - best
    assert_allclose(compared.differences["knn"], [gaps.mean(), gaps.std() / 5**0.5])


def test_the_refitted_winner_keeps_the_cheapest_out_of_fold_threshold(compared):
    fit = compared.refit("example:default", cost_fn=10)
    cv = bh.cross_validate(fit.formula, "example:default", fit.model, folds=5, predictions=True)
    chance, event = (
        cv.predictions["p_Yes"].to_numpy(),
        (cv.predictions["truth"] == "Yes").to_numpy(),
    )

    def cost(cut):
        return (chance[~event] > cut).sum() + 10 * (chance[event] <= cut).sum()

    assert (fit.model, fit.nobs) == (compared.best, 10_000)
    assert cost(fit.threshold) <= min(map(cost, np.linspace(0, 1, 1001)))


@pytest.mark.parametrize("model", ["logit", "knn"])
@pytest.mark.parametrize("cost", [1e-9, 1e9])
def test_thresholds_stay_between_zero_and_one(compared, model, cost):
    assert 0 <= compared.threshold(model, cost_fn=cost) <= 1


def test_a_sensitivity_out_of_reach_is_refused(compared):
    with pytest.raises(bh.BetahatError, match="probability of 0"):
        compared.threshold("knn", sensitivity=1)


def test_the_positive_class_holds_for_every_model():
    found = bh.compare("b ~ x", mixed(), ["logit", "lda"], positive=0)
    assert {roc.positive for roc in found.rocs.values()} == {0}
    assert found.refit(mixed(), "lda", cost_fn=2).positive == 0


@pytest.mark.parametrize(
    "curve",
    [
        lambda data, **named: bh.compare("v ~ x", data, ["lda"], **named).roc(),
        lambda data, **named: bh.cross_validate("v ~ x", data, "qda", **named).roc,
        lambda data, **named: bh.evaluate(bh.logit("v ~ x", data, **named), data).roc,
        lambda data, **named: bh.evaluate(bh.lda("v ~ x", data), data, **named).roc,
    ],
)
def test_costs_need_a_named_class_where_only_the_alphabet_chose_one(curve):
    data = mixed().with_columns(v=np.where(mixed()["b"] == 1, "fraud", "honest"))
    with pytest.raises(bh.BetahatError, match="positive="):
        curve(data).best_threshold(cost_fn=4)
    fraud, honest = (curve(data, positive=label) for label in ("fraud", "honest"))
    cuts = fraud.best_threshold(cost_fn=4.1), honest.best_threshold(cost_fp=4.1)
    assert sum(cuts) == pytest.approx(1)


def test_a_model_that_cannot_be_fitted_is_listed():
    found = bh.compare("three ~ x", mixed(), ["lda", "logit", bh.spec("knn", k=999), "ols"])
    assert list(found.failures) == ["logit", "knn(k=999)", "ols"]
    assert "needs two classes" in found.tidy().filter(model="logit")["reason"][0]
    with pytest.raises(bh.BetahatError, match="No model could be fitted"):
        bh.compare("three ~ x", mixed(), ["logit"])


def test_all_models_use_the_same_rows():
    data = mixed().with_columns(
        z=pl.when(pl.col("u") < 0.8).then("z"), g=pl.Series(["lone", *mixed()["g"][1:]])
    )
    with quietly():
        found = bh.compare("y ~ x", data, {"small": "ols", "big": "y ~ z + g"})
    assert {cv.n_held_out for cv in found.results.values()} == {data["z"].count()}
    unscored = {name: cv.n_unscored for name, cv in found.results.items()}
    assert unscored == {"small": 0, "big": 1, "baseline": 0}
    assert "1 row for big" in str(found)


def test_no_route_is_flattered_by_a_factor_of_rare_levels():
    rng = np.random.default_rng(5)
    y = np.r_[rng.normal(size=40), 8 * rng.normal(size=60)]
    data = {"y": y, "x": rng.normal(size=100), "g": [*"ab" * 20, *map("id{}".format, range(60))]}
    with quietly():
        compared = bh.compare("y ~ g", data, ["ols"])
        curves = [
            bh.flexibility("y ~ g + poly(x, {degree})", data, degree=[1, 2]),
            bh.flexibility("y ~ g", data, "knn_regression", k=[3, 5]),
            bh.learning_curve("y ~ g", data, sizes=[0.6, 1]),
        ]
    assert all(cv.metrics["mse"] > 0.9 * y.var() for cv in compared.results.values())
    for curve in curves:
        assert (curve.held_out > 0.9 * y.var()).all()
        assert "Not predicted" in str(curve)


@pytest.mark.parametrize(
    "choose",
    [
        lambda data, **options: bh.compare("b ~ x", data, ["lda"], **options),
        lambda data, **options: bh.flexibility("b ~ x", data, "knn", k=[1, 3], **options),
        lambda data, **options: bh.learning_curve("b ~ x", data, "lda", sizes=[1], **options),
    ],
)
def test_nothing_is_chosen_by_an_auc_that_there_is_none_of(choose):
    with pytest.raises(bh.BetahatError, match="no AUC"):
        choose(mixed()[:30], folds="loo", by="auc")


def test_refitting_leaves_the_fold_column_out_of_the_dot():
    data = mixed().select("y", "x", "k")
    assert bh.compare("y ~ .", data, ["ols"], folds="k").refit(data).terms == ["Intercept", "x"]


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x", {"weights": "w"}), ("b ~ x", {"counts": "k"}), ("s ~ x", {"trials": "m"})],
)
def test_amounts_go_to_every_model(formula, options):
    found = bh.compare(formula, mixed(), folds=3, **options)
    assert not found.failures
    assert all(cv.spec.roles.named() == options for cv in found.results.values())


@pytest.mark.parametrize(
    ("models", "message"),
    [([], "empty"), (["ols", "ols"], "taken"), (["ols", "z ~ x"], "another response"), (3, "list")],
)
def test_refusals(models, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.compare("y ~ x", mixed(), models)


@pytest.mark.parametrize(
    ("formula", "model", "name", "values"),
    [
        ("three ~ x + z", "knn", "k", [1, 4, 30]),
        ("y ~ x + g", "knn_regression", "k", [9, 2]),
        ("three ~ x + z", "qda", "shrinkage", [0, 0.5]),
        ("y ~ poly(x, {degree})", "ols", "degree", [1, 4]),
    ],
)
def test_a_curve_equals_separate_runs(formula, model, name, values):
    curve = bh.flexibility(formula, mixed(), model, folds=4, **{name: values})
    for place, value in enumerate(values):
        own, options = formula.format(degree=value), {} if name == "degree" else {name: value}
        cv = bh.cross_validate(own, mixed(), model, folds=4, **options)
        trained = bh.evaluate(bh.fit(own, mixed(), model, **options), mixed())
        expected = [x[curve.by] for x in (trained.metrics, cv.metrics, cv.std_errors)]
        assert_allclose(curve.tidy().row(place), [value, *expected], atol=1e-12)


def test_one_search_serves_every_k_and_the_simplest_is_the_largest(monkeypatch):
    searches, search = [], NeighborIndex.search
    monkeypatch.setattr(NeighborIndex, "search", lambda *a: searches.append(a) or search(*a))
    curve = bh.flexibility("y ~ x + z", mixed(), "knn_regression", k=np.arange(1, 200, 6), folds=4)
    assert len(searches) == 4 + 1
    best = curve.held_out.argmin()
    within = np.array(curve.values)[curve.held_out <= curve.held_out[best] + curve.std_error[best]]
    assert (curve.best, curve.one_se) == (curve.values[best], within.max())


def test_a_value_that_fails_is_missing_and_named():
    with pytest.warns(bh.BetahatWarning, match="degree=5 could not"):
        curve = bh.flexibility("y ~ poly(k, {degree})", mixed(), degree=[1, 5])
    assert np.isnan(curve.held_out).tolist() == [False, True]


def test_a_learning_curve_follows_the_theory_of_least_squares():
    rng = np.random.default_rng(1)
    data = {"x": rng.normal(size=(2_000, 30)), "y": rng.normal(size=2_000)}
    curve = bh.learning_curve("y ~ x", data, sizes=[0.05, 0.2, 1], folds=4, repeats=8)
    n, noise = np.array(curve.values), data["y"].var()
    assert_allclose(n, [75, 300, 1_500], rtol=0.1)
    assert_allclose(curve.training, noise * (1 - 31 / n), rtol=0.15)
    assert_allclose(curve.held_out, noise * (1 + 31 / (n - 32)), rtol=0.15)
    whole = bh.cross_validate("y ~ x", data, folds=4, repeats=8)
    assert_allclose(curve.held_out[-1], whole.metrics["mse"])


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("formula", ["C(y) ~ 1", "C(y) ~ C(g)"])
def test_equally_likely_classes_are_decided_alike_in_any_row_order(formula, n_classes):
    rng, rows = np.random.default_rng(0), np.arange(600)
    sets = rows // n_classes  # each has one row of every class
    columns = {"y": rows % n_classes, "f": sets % 5, "g": sets % 2, "w": rng.random(600)[sets]}
    for _ in range(4):
        data = pl.DataFrame(columns)[rng.permutation(600)]
        found = bh.compare(formula, data, ["auto"], folds="f", weights="w")
        for result in found.results.values():
            assert not result.confusion.matrix[:, 1:].any()


def test_a_summary_says_when_errors_are_weighted():
    cars, said = bh.example("auto"), "Errors: weighted by year"
    assert said in str(bh.compare("mpg ~ weight", cars, ["ols"], weights="year"))
    differing = ["ols", bh.spec("ols", weights="year")]
    assert "Errors:" not in str(bh.compare("mpg ~ weight", cars, differing))


def test_a_series_with_hac_errors_is_predicted_from_its_past():
    rng = np.random.default_rng(0)
    x, y = (np.convolve(own, np.ones(40), "valid") for own in rng.normal(size=(2, 439)))
    rows, formula = pl.DataFrame({"x": x, "y": y, "t": range(400)}), "y ~ x + ns(t, 20)"
    assert bh.cross_validate(formula, rows, "ols").metrics["r_squared"] > 0.5  # of noise
    expected = bh.cross_validate(formula, rows, "ols", time="t").metrics
    found = bh.cross_validate(formula, rows, "ols", vcov="HAC")
    assert found.metrics == pytest.approx(expected) and expected["r_squared"] < 0
    assert found.folds == "10, forward in the order of the rows"
    models = [bh.spec("ols", vcov="HAC"), "ridge"]
    assert found.folds in str(bh.compare("y ~ .", rows, models))
    assert "shuffled" in bh.cross_validate("y ~ x", rows, "ols", vcov="HAC", repeats=2).folds


def test_a_first_span_that_cannot_be_fitted_is_blamed_on_the_order_of_the_folds():
    rows = {"x": np.sin(np.arange(200)), "y": (np.arange(200) % 50 > 40) * 1}
    with pytest.raises(bh.BetahatError, match=r"1 \(of 10, forward in the order of the rows"):
        bh.cross_validate("y ~ x", rows, "logit", vcov="HAC")
