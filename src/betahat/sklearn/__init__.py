"""betahat's models as scikit-learn estimators. Each keeps the full fit as `result_`."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "betahat.sklearn needs scikit-learn. Install it with: pip install scikit-learn",
        name="sklearn",
    )

from betahat.base import habits, namespaces
from betahat.sklearn.classifiers import (
    KNeighborsClassifier,
    LinearDiscriminantAnalysis,
    LogisticRegression,
    NaiveBayes,
    OrdinalRegression,
    QuadraticDiscriminantAnalysis,
)
from betahat.sklearn.regressors import (
    ElasticNet,
    GammaRegressor,
    KNeighborsRegressor,
    Lasso,
    LinearRegression,
    PoissonRegressor,
    Ridge,
    RobustRegression,
    TweedieRegressor,
)

__all__ = [
    "ElasticNet",
    "GammaRegressor",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "Lasso",
    "LinearDiscriminantAnalysis",
    "LinearRegression",
    "LogisticRegression",
    "NaiveBayes",
    "OrdinalRegression",
    "PoissonRegressor",
    "QuadraticDiscriminantAnalysis",
    "Ridge",
    "RobustRegression",
    "TweedieRegressor",
]

namespaces.guide(__name__, habits.ESTIMATORS)
