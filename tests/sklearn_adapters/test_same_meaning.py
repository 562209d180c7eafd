"""C, class_weight, shrinkage and splitters mean what they do in scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import discriminant_analysis, linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit

import betahat as bh
from betahat.sklearn import Lasso, LinearDiscriminantAnalysis, LogisticRegression


def classes(n_classes, n=120, p=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) * np.linspace(0.5, 2, p) + 0.3
    y = np.digitize(X[:, 0] + X[:, 1] + rng.logistic(size=n), [1.5, 2.5][: n_classes - 1])
    return X, y, rng.uniform(0.5, 3, n)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.05},
        {"C": 0.3, "class_weight": "balanced", "fit_intercept": False},
        {"C": np.inf, "class_weight": {0: 1, 1: 4}},
        {"C": 0.1, "l1_ratio": 1.0},
        {"C": 0.1, "l1_ratio": 0.4, "class_weight": "balanced"},
    ],
)
@pytest.mark.filterwarnings("ignore:Setting penalty")
def test_logistic_regression(n_classes, options):
    X, y, weights = classes(n_classes)
    solver = "saga" if "l1_ratio" in options else "newton-cholesky"
    theirs = linear_model.LogisticRegression(solver=solver, tol=1e-10, max_iter=9999, **options)
    ours = LogisticRegression(**options).fit(X, y, weights)
    assert_allclose(ours.predict_proba(X), theirs.fit(X, y, weights).predict_proba(X), atol=1e-5)


def test_class_weights_add_no_rows():
    X, y, _ = classes(2)
    assert LogisticRegression(class_weight={0: 1, 1: 50}).fit(X, y).result_.nobs == len(y)


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0},
        {"C": "1"},
        {"C": 1, "penalty": "l2"},
        {"class_weight": "even"},
        {"class_weight": {0: -1}},
    ],
)
def test_bad_parameters_are_named(options):
    with pytest.raises(bh.BetahatError, match=next(iter(options))):
        LogisticRegression(**options).fit(*classes(2)[:2])


@pytest.mark.parametrize("shrinkage", [0.3, 1.0, "auto"])
@pytest.mark.parametrize(
    ("n_classes", "p", "priors"), [(2, 4, [0.2, 0.8]), (3, 4, None), (3, 150, None)]
)
def test_lda_shrinkage(shrinkage, n_classes, p, priors):
    X, y, _ = classes(n_classes, p=p)
    X[:, 3] = 7.0
    options = {"shrinkage": shrinkage, "priors": priors}
    theirs = discriminant_analysis.LinearDiscriminantAnalysis("lsqr", **options).fit(X, y)
    for given in (X, sparse.csr_array(X)):
        ours = LinearDiscriminantAnalysis(**options).fit(given, y)
        assert_allclose(ours.covariance_, theirs.covariance_, atol=1e-12)
        assert_allclose(ours.predict_proba(given), theirs.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("cv", [GroupKFold(4), TimeSeriesSplit(3)])
def test_tuning_uses_the_splitter_s_folds(cv):
    X, y, _ = classes(3)
    groups, grid = np.arange(len(y)) % 12 if isinstance(cv, GroupKFold) else None, [0.3, 0.1, 0.01]
    tuned = Lasso(penalty=grid, standardize=False, cv=cv).fit(X, y, groups=groups)
    search = GridSearchCV(
        linear_model.Lasso(tol=1e-12), {"alpha": grid}, cv=cv, scoring="neg_mean_squared_error"
    ).fit(X, y, groups=groups)
    errors = tuned.result_.tuning()["estimate"]
    assert_allclose(errors, -search.cv_results_["mean_test_score"], rtol=1e-3)
