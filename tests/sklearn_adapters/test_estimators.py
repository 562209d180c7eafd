from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import discriminant_analysis, linear_model, neighbors
from sklearn.base import is_classifier
from sklearn.ensemble import AdaBoostClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from support import mixed, quietly

import betahat as bh
import betahat.sklearn as adapters

FRAME = mixed().select("x", "z", "u")
X = FRAME.to_numpy()
ORDER = ["low", "mid", "top"]
# Each estimator's model, and a setting to search over.
MODELS = {
    "LinearRegression": ("ols", {"fit_intercept": [True, False]}),
    "RobustRegression": ("robust", {"psi": ["huber", "bisquare"]}),
    "Ridge": ("ridge", {"penalty": [0.1, 10]}),
    "Lasso": ("lasso", {"alpha": [0.01, 1]}),
    "ElasticNet": ("elastic_net", {"rule": ["min", "1se"]}),
    "PoissonRegressor": ("poisson", {"fit_intercept": [True, False]}),
    "GammaRegressor": (bh.spec("glm", family="gamma"), {"fit_intercept": [True, False]}),
    "TweedieRegressor": ("glm", {"fit_intercept": [True, False]}),
    "OrdinalRegression": (bh.spec("ordinal", order=ORDER), {"link": ["logit", "cloglog"]}),
    "KNeighborsRegressor": ("knn_regression", {"n_neighbors": [1, 25]}),
    "LogisticRegression": ("multinomial", {"fit_intercept": [True, False]}),
    "LinearDiscriminantAnalysis": ("lda", {"priors": [None, [0.1, 0.1, 0.8]]}),
    "QuadraticDiscriminantAnalysis": ("qda", {"shrinkage": [0.0, 0.9]}),
    "NaiveBayes": ("naive_bayes", {"priors": [None, {"low": 0.1, "mid": 0.1, "top": 0.8}]}),
    "KNeighborsClassifier": ("knn", {"n_neighbors": [1, 25]}),
}
every_estimator = pytest.mark.parametrize("name", adapters.__all__)


def made(name):
    estimator = getattr(adapters, name)()
    if name == "OrdinalRegression":
        estimator.set_params(order=ORDER)
    if name in ("PoissonRegressor", "GammaRegressor"):
        return estimator, mixed()["k"]
    return estimator, mixed()["three" if is_classifier(estimator) else "y"]


@parametrize_with_checks(
    [
        *(getattr(adapters, name)() for name in adapters.__all__),
        adapters.TweedieRegressor(power=1.5),
        adapters.PoissonRegressor(alpha=0.01),
        adapters.LogisticRegression(penalty=0.01, l1_ratio=0.5),
        adapters.ElasticNet(0.01),
    ]
)
def test_scikit_learns_contract(estimator, check):
    with quietly():
        check(estimator)


@every_estimator
def test_column_names_are_checked(name):
    with quietly():
        check_dataframe_column_names_consistency(name, getattr(adapters, name)())


@every_estimator
@pytest.mark.parametrize("data", [X, np.ascontiguousarray(X), FRAME, FRAME.to_pandas()])
def test_predictions_are_the_formulas(name, data):
    estimator, y = made(name)
    fit = bh.fit(f"{y.name} ~ x + z + u", mixed(), MODELS[name][0])
    method = "predict_proba" if is_classifier(estimator) else "predict"
    estimator.fit(data, y)
    assert_allclose(getattr(estimator, method)(data), getattr(fit, method)(mixed()), rtol=1e-7)
    if not isinstance(data, np.ndarray):
        assert estimator.result_.terms == fit.terms
        assert_allclose(getattr(estimator.result_, method)(data), getattr(fit, method)(data))


@every_estimator
def test_a_grid_search_over_a_pipeline(name):
    estimator, y = made(name)
    grid = {f"{name.lower()}__{key}": values for key, values in MODELS[name][1].items()}
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, error_score="raise")
    with quietly():
        first, second = search.fit(X, y.to_numpy()).cv_results_["mean_test_score"]
    assert first != second
    assert search.best_estimator_[-1].result_.nobs == 400


@pytest.mark.parametrize("response", ["y", "b", "three"])
@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_coefficients_are_scikit_learns(response, intercept):
    ours, theirs = adapters.LinearRegression(), linear_model.LinearRegression()
    if response != "y":
        ours = adapters.LogisticRegression()
        theirs = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    for estimator in (ours, theirs):
        estimator.set_params(fit_intercept=intercept)
        estimator.fit(X, mixed()[response].to_numpy(), mixed()["w"].to_numpy())
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-6)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-6)


def test_whole_weights_are_counts_and_others_are_relative():
    for weights, role in [(mixed()["k"], {"counts": "k"}), (mixed()["w"] / 1e4, {"weights": "w"})]:
        fit = adapters.LinearRegression().fit(X, mixed()["y"], weights).result_
        assert_allclose(fit.std_error, bh.ols("y ~ x + z + u", mixed(), **role).std_error)
    with quietly():
        boosted = AdaBoostClassifier(adapters.NaiveBayes(), n_estimators=3).fit(X, mixed()["b"])
    assert boosted.score(X, mixed()["b"]) > 0.6


def test_neighbours_and_discriminants_are_scikit_learns():
    y = mixed()["three"].to_numpy()
    ours = adapters.KNeighborsClassifier(7, standardize=False).fit(X, y)
    assert_array_equal(ours.predict(X), neighbors.KNeighborsClassifier(7).fit(X, y).predict(X))
    ours = adapters.LinearDiscriminantAnalysis().fit(X, y)
    theirs = discriminant_analysis.LinearDiscriminantAnalysis().fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, rtol=0.01)  # the divisors may differ
    assert_allclose(np.abs(ours.transform(X)), np.abs(theirs.transform(X)), rtol=0.01)


@pytest.mark.parametrize("name", [name for name in adapters.__all__ if "Neighbors" not in name])
def test_aliased_columns_count_as_zero(name):
    estimator, y = made(name)
    method = "predict_proba" if is_classifier(estimator) else "predict"
    expected = getattr(estimator.fit(X, y), method)(X)
    with nullcontext() if hasattr(estimator, "penalty_") else pytest.warns(bh.BetahatWarning):
        estimator.fit(np.column_stack([X, np.ones(400)]), y)
    assert_allclose(getattr(estimator, method)(np.column_stack([X, X[:, 1]])), expected, rtol=1e-6)
    assert not np.any(getattr(estimator, "coef_", np.zeros(1))[..., -1])


def test_separated_classes_can_be_scored():
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        scores = cross_val_score(adapters.LogisticRegression(), X, X[:, 0] > 50, scoring="roc_auc")
    assert scores.min() > 0.95


@pytest.mark.parametrize("labels", [["yes", "NO"], ["b", "B", "a"], ["10", "9"], [True, False]])
def test_labels_keep_scikit_learns_order(labels):
    y = np.array(labels)[(X[:, 0] // 25 - 1).clip(0, len(labels) - 1).astype(int)]
    y[::7] = np.resize(labels, len(y[::7]))
    model = adapters.LogisticRegression().fit(X, y)
    assert_array_equal(model.classes_, np.unique(y))
    scores = model.decision_function(X)
    codes = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
    assert_array_equal(model.classes_[codes], model.predict(X))
    assert model.score(X, y) > 0.75


@pytest.mark.parametrize("name", ["LogisticRegression", "NaiveBayes"])
def test_a_class_of_zero_weight_keeps_its_column(name):
    estimator, y = made(name)
    kept = (y != "low").to_numpy()
    chances = estimator.fit(X, y, kept).predict_proba(X)
    assert not chances[:, 0].any()
    with quietly():
        assert_allclose(chances[:, 1:], estimator.fit(X[kept], y.filter(kept)).predict_proba(X))


def test_any_column_names_will_do():
    names = ["y", "sample_weight", "a + `b` ~"]
    model = adapters.LinearRegression()
    model.fit(pd.DataFrame(X, columns=names), mixed()["y"], mixed()["k"])
    assert model.result_.terms == ["Intercept", *names]
    assert model.fit(X, mixed()["y"]).result_.terms == ["Intercept", "X[1]", "X[2]", "X[3]"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PoissonRegressor", {}),
        ("GammaRegressor", {"fit_intercept": False}),
        ("TweedieRegressor", {}),
        ("TweedieRegressor", {"power": 0, "link": "log"}),
        ("TweedieRegressor", {"power": 1.5}),
        ("TweedieRegressor", {"power": 3}),
    ],
)
def test_generalized_estimates_and_d_squared_are_scikit_learns(name, options):
    seats = bh.example("carseats")
    inputs, y = seats["Price", "Age"].to_numpy() / 100, seats["Sales"].to_numpy() + 0.5
    weights = seats["Income"].to_numpy() / 7
    ours = getattr(adapters, name)(**options).fit(inputs, y, weights)
    theirs = getattr(linear_model, name)(alpha=0, solver="newton-cholesky", tol=1e-12, **options)
    theirs.fit(inputs, y, weights)
    assert_allclose([ours.intercept_, *ours.coef_], [theirs.intercept_, *theirs.coef_], rtol=1e-6)
    some = inputs[:90], y[:90], weights[:90]
    assert ours.score(*some) == pytest.approx(theirs.score(*some), rel=1e-6)


def test_poisson_errors_suit_rates_and_responses_that_count_nothing():
    rates = adapters.PoissonRegressor().fit(X, mixed()["k"] / mixed()["w"], mixed()["w"])
    expected = bh.poisson("k ~ x + z + u + offset(log(w))", mixed())
    assert_allclose(rates.result_.std_error, expected.std_error, rtol=1e-6)
    expected = bh.glm("w ~ x + z + u", mixed(), "quasipoisson")
    amounts = adapters.PoissonRegressor().fit(X, mixed()["w"])
    assert_allclose(amounts.result_.std_error, expected.std_error, rtol=1e-6)


def test_a_group_of_only_zeros_can_be_scored():
    inputs, y = [[0], [0], [1], [1]], [0, 0, 3, 3]
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        assert adapters.PoissonRegressor().fit(inputs, y).score(inputs, y) == pytest.approx(1)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (adapters.GammaRegressor(), "positive, but 'y' is 0 in row 2"),
        (adapters.TweedieRegressor(power=0.5), "power must be 0, or 1 or more"),
        (adapters.TweedieRegressor(link="logit"), "no logit link"),
        (adapters.OrdinalRegression(link="log"), "link"),
        (adapters.OrdinalRegression(order=[0, 1]), "each class"),
    ],
)
def test_generalized_estimators_refuse_by_name(estimator, message):
    with pytest.raises(bh.BetahatError, match=message):
        estimator.fit([[0], [1], [2], [3]], [1, 0, 2, 1])


def test_fractional_weights_on_classes_are_sampling_weights():
    fit = adapters.LogisticRegression().fit(X, mixed()["b"], mixed()["w"]).result_
    assert_allclose(fit.std_error, bh.logit("b ~ x + z + u", mixed(), weights="w").std_error)


def test_ordered_classes_keep_their_order_and_scikit_learns_columns():
    seats, order = bh.example("carseats"), ["Bad", "Medium", "Good"]
    inputs, y = seats["Sales", "Price"], seats["ShelveLoc"].to_list()
    fit = bh.ordinal("ShelveLoc ~ Sales + Price", seats, order=order)
    declared = pd.Series(pd.Categorical(y, order, ordered=True))
    for model in (
        adapters.OrdinalRegression(order=order).fit(inputs, y),
        adapters.OrdinalRegression().fit(inputs, declared),
        adapters.OrdinalRegression().fit(inputs, pl.Series(y, dtype=pl.Enum(order))),
    ):
        assert_array_equal(model.classes_, ["Bad", "Good", "Medium"])
        assert_allclose([*model.coef_, *model.cutpoints_], fit.coef)
        assert_allclose(model.predict_proba(inputs), fit.predict_proba(seats)[:, [0, 2, 1]])
        assert_array_equal(model.predict(inputs), fit.predict(seats))
    with pytest.warns(bh.BetahatWarning, match="alphabetical order"):
        adapters.OrdinalRegression().fit(inputs, y)
