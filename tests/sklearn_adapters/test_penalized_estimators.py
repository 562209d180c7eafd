import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import RFE
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support import mixed, quietly

import betahat as bh
import betahat.sklearn as adapters

X = mixed().select("x", "z", "u").to_numpy() / [10, 1, 1]
Y, COUNTS, WEIGHTS = (mixed()[name].to_numpy() for name in ("y", "k", "w"))
EXACT = {"tol": 1e-13, "max_iter": 100_000}
NEWTON = {"tol": 1e-12, "solver": "newton-cholesky"}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("inputs", [X, sparse.csc_matrix(X)], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("name", "options", "solving"),
    [
        ("Ridge", {"alpha": 40.0}, {}),
        ("Lasso", {"alpha": 0.3}, EXACT),
        ("ElasticNet", {"alpha": 0.3, "l1_ratio": 0.2}, EXACT),
        ("PoissonRegressor", {"alpha": 0.3}, NEWTON),
        ("GammaRegressor", {"alpha": 0.3}, NEWTON),
        ("TweedieRegressor", {"alpha": 0.3}, NEWTON),
        ("TweedieRegressor", {"alpha": 0.3, "power": 1.5}, NEWTON),
    ],
)
def test_alpha_gives_scikit_learns_fit(name, options, solving, inputs, intercept):
    y = COUNTS if "Regressor" in name else Y
    ours = getattr(adapters, name)(**options, fit_intercept=intercept).fit(inputs, y, WEIGHTS)
    theirs = getattr(linear_model, name)(**options, **solving, fit_intercept=intercept)
    theirs.fit(X, y, WEIGHTS)
    assert_allclose([ours.intercept_, *ours.coef_], [theirs.intercept_, *theirs.coef_], rtol=1e-6)


@pytest.mark.parametrize("response", ["b", "three"])
def test_a_logistic_ridge_is_scikit_learns(response):
    y = mixed()[response].to_numpy()
    ours = adapters.LogisticRegression(penalty=0.05, standardize=False).fit(X, y)
    theirs = linear_model.LogisticRegression(C=1 / (0.05 * 400), **NEWTON).fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-6)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), rtol=1e-6)


def test_a_splitter_gives_the_folds():
    rows = {"X": X, "y": Y, "fold": np.arange(400) // 100}
    found = adapters.Lasso(cv=KFold(4)).fit(X, Y)
    assert found.result_.tuning().equals(bh.lasso("y ~ X", rows, folds="fold").tuning())
    with pytest.raises(bh.BetahatError, match="test each row once"):
        adapters.Lasso(cv=ShuffleSplit(3)).fit(X, Y)


def test_pipelines_of_encoded_levels_and_of_text():
    levels = mixed().select("g", "h").to_numpy()
    with quietly():
        encoded = make_pipeline(OneHotEncoder(), adapters.LinearRegression()).fit(levels, Y)
    assert_allclose(encoded.predict(levels), bh.ols("y ~ g + h", mixed()).predict(mixed()))
    rng, labels = np.random.default_rng(0), np.resize(["down", "up"], 400)
    texts = [f"{label} " + " ".join(map("w{}".format, rng.choice(90_000, 40))) for label in labels]
    model = adapters.LogisticRegression(penalty=[0.1, 0.01], l1_ratio=1, cv=3)
    words = make_pipeline(TfidfVectorizer(), model).fit(texts, labels)
    assert model.coef_.shape[1] > 10_000 and np.count_nonzero(model.coef_) == 2
    assert_array_equal(words.predict(["up w1", "w2 down"]), ["up", "down"])


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("LogisticRegression", X[:, 1] > np.median(X[:, 1])),
        ("LogisticRegression", np.digitize(X[:, 1], np.quantile(X[:, 1], [0.3, 0.6]))),
        ("OrdinalRegression", np.digitize(X[:, 1], np.quantile(X[:, 1], [0.3, 0.6]))),
    ],
)
def test_features_are_eliminated_from_a_separated_fit(name, y):
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        search = RFE(getattr(adapters, name)(), n_features_to_select=1).fit(X, y)
    assert search.support_.tolist() == [False, True, False]
    if name == "LogisticRegression":
        model = search.estimator_
        scores = X[:, [1]] @ model.coef_.T + model.intercept_
        assert_array_equal(scores[:, 0] > 0 if y.dtype == bool else scores.argmax(axis=1), y)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (adapters.Ridge(-1), "alpha must be"),
        (adapters.Lasso(1, penalty=1), "only one"),
        (adapters.ElasticNet(l1_ratio=2), "l1_ratio"),
        (adapters.PoissonRegressor(alpha="1"), "alpha must be"),
        (adapters.LogisticRegression(penalty="l2"), "l1_ratio"),
        (adapters.LogisticRegression(penalty=1, firth=True), "firth=False"),
    ],
)
def test_penalties_are_refused_by_name(estimator, message):
    with pytest.raises(bh.BetahatError, match=message):
        estimator.fit(X, mixed()["b"])


def noise(n_rows=60, width=40):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n_rows, width)), rng.normal(size=n_rows)


@pytest.mark.parametrize("classifies", [False, True])
def test_the_scale_of_weights_does_not_change_the_penalty_chosen(classifies):
    X, y = noise()
    model, weights = adapters.Lasso(), 1.0 + np.arange(len(y)) % 3
    if classifies:
        model, y = adapters.LogisticRegression(penalty=[0.3, 0.03, 0.003], l1_ratio=1), y > 0
    chosen = [model.fit(X, y, weights * scale).penalty_ for scale in (0.37, 1, 10)]
    assert_allclose(chosen, chosen[0])
    assert np.count_nonzero(model.coef_) < 10


def test_a_mix_with_no_penalty_is_refused():
    X, y = noise(width=2)
    with pytest.raises(bh.BetahatError, match="penalty='auto'"):
        adapters.LogisticRegression(l1_ratio=1).fit(X, y > 0)


@pytest.mark.parametrize(
    "cv", [GroupKFold(3), LeaveOneGroupOut(), TimeSeriesSplit(4), TimeSeriesSplit(3, test_size=2)]
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_group_and_time_splitters_give_the_errors_of_refits(cv):
    (X, y), groups = noise(width=4), np.arange(60) % 6
    found = adapters.Lasso(penalty=[0.2, 0.02], cv=cv).fit(X, y, groups=groups).result_.tuning()
    for penalty, error in found.select("penalty", "estimate").rows():
        refit = adapters.Lasso(penalty=penalty)
        scores = cross_val_score(
            refit, X, y, groups=groups, cv=cv, scoring="neg_mean_squared_error"
        )
        assert error == pytest.approx(-scores.mean())


def test_a_number_of_folds_keeps_groups_whole():
    (X, y), groups = noise(width=4), np.array(list("abcdef") * 10)
    fits = (adapters.Ridge(cv=cv).fit(X, y, groups=groups) for cv in (10, LeaveOneGroupOut()))
    assert_allclose(*(fit.result_.tuning()["estimate"] for fit in fits))


@pytest.mark.parametrize(
    ("cv", "advice"), [(GroupKFold(3), "groups="), (TimeSeriesSplit(3, gap=2), "GridSearchCV")]
)
def test_a_splitter_that_cannot_be_followed_is_refused(cv, advice):
    with pytest.raises(bh.BetahatError, match=advice):
        adapters.Lasso(cv=cv).fit(*noise(width=4))
