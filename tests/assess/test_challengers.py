"""The default comparison, separated fits, and searches and estimators as challengers."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def noise(n_rows, n_columns, seed=0):
    values = np.random.default_rng(seed).normal(size=(n_columns + 1, n_rows))
    return pl.DataFrame({"y": values[0]} | {f"x{k}": x for k, x in enumerate(values[1:])})


def left_out(compared):
    return [note for note in compared.notes if note.startswith("Left out")]


def test_the_default_comparison_tunes_ridge_and_lasso_inside_each_fold():
    compared = bh.compare("Sales ~ .", "example:carseats", folds=3)
    for name in ("ridge", "lasso"):
        alone = bh.cross_validate("Sales ~ .", "example:carseats", name, folds=3)
        assert compared.results[name].metrics["mse"] == pytest.approx(alone.metrics["mse"])
    assert not left_out(compared)


@pytest.mark.parametrize("options", [{}, {"impute": True}])
def test_more_columns_than_rows_leave_out_least_squares(options):
    data = noise(40, 60).with_columns(y=pl.col("y") + 4 * pl.col("x0"))
    compared = bh.compare("y ~ .", data, folds=3, **options)
    assert set(compared.results) == {"ridge", "lasso", "knn_regression", "baseline"}
    assert compared.best == "lasso"
    assert left_out(compared)[0].startswith("Left out ols, robust: 61 columns")


def test_past_the_limit_on_coefficients_only_penalties_are_tried():
    x = sparse.random_array((40, 10_500), density=0.002, format="csr", rng=0)
    compared = bh.compare("y ~ x", {"y": noise(40, 0)["y"].to_numpy(), "x": x}, folds=2)
    assert set(compared.results) == {"ridge", "lasso", "baseline"}
    assert not compared.failures


def test_a_separated_fit_is_not_the_best_while_there_is_another():
    x = np.r_[np.linspace(-3, -1, 20), np.linspace(1, 3, 20)]
    data = {"x": x, "y": x > 0}
    compared = bh.compare("y ~ x", data, ["logit", bh.spec("ridge", penalty=0.1)], folds=4)
    scores = {name: each.metrics["brier_score"] for name, each in compared.results.items()}
    assert min(scores, key=scores.get) == "logit"
    assert compared.best == next(iter(compared.results)) == "ridge(penalty=0.1)"
    assert "Passed over logit" in str(compared)
    assert "leaving aside the separated logit" in bh.report(compared).html
    assert bh.compare("y ~ x", data, ["logit"], folds=4).best == "logit"


@pytest.mark.parametrize(
    ("model", "y", "bound"),
    [
        ("logit", [0, 0, 0, 1, 0, 1, 1, 0, 1], "a probability of exactly 0 or 1"),
        ("multinomial", list("ppqpqrrqp"), "a probability of exactly 0 or 1"),
        ("poisson", [0, 0, 0, 1, 2, 3, 1, 0, 4], "a mean of exactly 0"),
    ],
)
def test_scoring_counts_the_rows_that_separation_makes_certain(model, y, bound):
    fit = bh.fit("y ~ g", {"y": y, "g": list("aaabbbccc")}, model)
    for score in (fit.predict, fit.augment):
        with pytest.warns(bh.BetahatWarning, match=f"gives 2 rows {bound}"):
            score({"g": list("abac")})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit.predict({"g": list("bc")})


def test_a_search_is_repeated_inside_each_fold():
    data = noise(60, 12).with_columns(fold=pl.int_range(60) % 3)
    errors = []
    for fold in range(3):
        held = pl.col("fold") == fold
        fit = bh.select("y ~ .", data.filter(~held).drop("fold"), direction="forward")
        errors.append(bh.evaluate(fit, data.filter(held)).metrics["mse"])
    search = bh.spec("select", model="ols", direction="forward")
    found = bh.cross_validate("y ~ .", data, "select", direction="forward", folds="fold")
    assert found.metrics["mse"] == pytest.approx(np.mean(errors))
    compared = bh.compare("y ~ .", data, [search, "ols"], folds="fold")
    assert compared.results[repr(search)].metrics["mse"] == pytest.approx(np.mean(errors))
    whole = bh.select("y ~ .", data.drop("fold"), direction="forward")
    assert compared.refit(data, repr(search)).formula == whole.formula
    with pytest.raises(bh.BetahatError, match="call select"):
        bh.fit("y ~ .", data, search)


@pytest.mark.parametrize("options", [{}, {"weights": "Age"}, {"counts": "Education"}])
def test_an_estimator_gets_the_columns_and_folds_that_ols_does(options):
    estimator = make_pipeline(StandardScaler(), LinearRegression())
    formula, models = "Sales ~ ns(Price, 3) + ShelveLoc * Income", {"a": "ols", "b": estimator}
    compared = bh.compare(formula, "example:carseats", models, folds=3, **options)
    assert compared.results["b"].metrics == pytest.approx(compared.results["a"].metrics)
    assert not hasattr(estimator[-1], "coef_")


def test_a_classifier_is_judged_refitted_and_not_saved(tmp_path):
    data, formula = bh.example("smarket"), "Direction ~ Lag1 + Lag2"
    models = {"a": "logit", "b": LogisticRegression(C=1e12, tol=1e-10)}
    compared = bh.compare(formula, data, models, folds=3, positive="Down")
    assert compared.results["b"].metrics == pytest.approx(compared.results["a"].metrics, rel=1e-5)
    fit, own = compared.refit(data, "b", cost_fn=2), compared.refit(data, "a")
    assert_allclose(fit.probability(data), own.probability(data), rtol=1e-5)
    assert_allclose(fit.estimator.coef_[0], -own.coef[1:], rtol=1e-4)
    with pytest.raises(bh.BetahatError, match=r"LogisticRegression.* is a scikit-learn estimator"):
        bh.save(fit, tmp_path / "model.json")
    assert_allclose(pickle.loads(pickle.dumps(fit)).probability(data), fit.probability(data))
    assert "LogisticRegression" in bh.report(fit, data).html


def test_a_sparse_term_reaches_an_estimator_with_the_same_values():
    x = sparse.random_array((50, 8), density=0.3, format="csr", rng=0)
    data = {"y": noise(50, 0)["y"].to_numpy(), "g": list("ab") * 25}
    fits = [bh.fit("y ~ g + x", data | {"x": m}, Ridge(tol=1e-12)) for m in (x, x.toarray())]
    assert_allclose(fits[0].estimator.coef_, fits[1].estimator.coef_, atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "estimator", "options", "message"),
    [
        ("US ~ Price", LinearSVC(), {}, "LinearSVC gives no probabilities"),
        ("Sales ~ Price", KNeighborsRegressor(), {"weights": "Age"}, "takes no sample_weight"),
        ("Sales ~ Price + offset(Age)", Ridge(), {}, "Ridge takes no offset"),
        ("Sales ~ Price", Ridge(alpha=-1), {}, "refused"),
        ("Sales ~ Price", Ridge, {}, "not its class"),
    ],
)
def test_an_estimator_that_cannot_serve_is_refused_by_name(formula, estimator, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.cross_validate(formula, "example:carseats", estimator, **options)


def test_comparing_does_not_import_scikit_learn():
    code = (
        "import sys, betahat as bh; bh.compare('mpg ~ weight', 'example:auto', folds=2);"
        "sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_flexibility_takes_penalties():
    found = bh.flexibility("Sales ~ .", "example:carseats", "lasso", penalty=[0.01, 0.02, 2])
    alone = bh.cross_validate("Sales ~ .", "example:carseats", "lasso", penalty=2)
    assert found.held_out[2] == pytest.approx(alone.metrics["mse"])
    assert found.one_se == 0.02
