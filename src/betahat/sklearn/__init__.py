"""betahat's models as scikit-learn estimators. Each keeps the full fit as `result_`."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "betahat.sklearn needs scikit-learn. Install it with: pip install scikit-learn",
        name="sklearn",
    )

from betahat.sklearn.classifiers import (
    KNeighborsClassifier,
    LinearDiscriminantAnalysis,
    LogisticRegression,
    NaiveBayes,
    QuadraticDiscriminantAnalysis,
)
from betahat.sklearn.regressors import KNeighborsRegressor, LinearRegression, RobustRegression

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "LinearDiscriminantAnalysis",
    "LinearRegression",
    "LogisticRegression",
    "NaiveBayes",
    "QuadraticDiscriminantAnalysis",
    "RobustRegression",
]
