"""Estimators that predict a number."""

from typing import Any, Self

from sklearn.base import RegressorMixin

from betahat.base.arrays import Floats
from betahat.base.errors import require_choice
from betahat.base.options import check_options
from betahat.design import Rows
from betahat.models.knn.knn import fit_knn_regression
from betahat.models.ols import fit_ols
from betahat.models.robust import fit_robust
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel
from betahat.sklearn.adapter import Adapter, equations, require_neighbors


class Regressor(RegressorMixin, Adapter):  # type: ignore[misc]
    """The base of the estimators that predict a number."""

    def predict(self, X: Any) -> Floats:
        """Predict the response for each row of X."""
        return self._apply("predict", X)


class LinearRegressor(Regressor):
    """The base of those that have coefficients."""

    _takes_sparse = True

    def _keep_linear(self, model: LinearModel, rows: Rows) -> Self:
        coef = equations(model, rows)[0]
        self.result_, self.intercept_, self.coef_ = as_fit(model), float(coef[0]), coef[1:]
        return self


class LinearRegression(LinearRegressor):
    """Least squares; see `betahat.ols`.

    Parameters
    ----------
    fit_intercept : bool
    vcov : {"classical", "HC0", "HC1", "HC2", "HC3"}
        The kind of standard errors in `result_`.

    Attributes
    ----------
    coef_ : array of shape (n_features,)
        Zero for a column that the earlier ones explain.
    intercept_ : float
    result_ : CoefficientFit

    Examples
    --------
    >>> from betahat.sklearn import LinearRegression
    >>> model = LinearRegression().fit([[0], [1], [2], [3]], [1, 2, 4, 5])
    >>> model.coef_.round(2).tolist(), model.result_.std_error.round(2).tolist()
    ([1.4], [0.26, 0.14])
    """

    def __init__(self, *, fit_intercept: bool = True, vcov: str = "classical") -> None:
        self.fit_intercept = fit_intercept
        self.vcov = vcov

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        check_options({"vcov": self.vcov})
        with self._rows(X, y, sample_weight, self.fit_intercept) as rows:
            return self._keep_linear(fit_ols(rows, {"vcov": self.vcov}), rows)


class RobustRegression(LinearRegressor):
    """A linear model that resists outlying responses; see `betahat.robust`.

    Parameters
    ----------
    psi : {"huber", "bisquare"}
    fit_intercept : bool

    Attributes
    ----------
    coef_ : array of shape (n_features,)
    intercept_ : float
    scale_ : float
    result_ : CoefficientFit
    """

    def __init__(self, *, psi: str = "huber", fit_intercept: bool = True) -> None:
        self.psi = psi
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        require_choice("psi", self.psi, ("huber", "bisquare"))
        with self._rows(X, y, sample_weight, self.fit_intercept) as rows:
            model = fit_robust(rows, self.psi)
            self.scale_ = model.sigma
            return self._keep_linear(model, rows)


class KNeighborsRegressor(Regressor):
    """The mean response of the nearest rows, ties included; see `betahat.knn_regression`.

    Parameters
    ----------
    n_neighbors : int
    standardize : bool
        Divide each column by its standard deviation in the training rows.

    Attributes
    ----------
    result_ : NeighborFit
    """

    def __init__(self, n_neighbors: int = 5, *, standardize: bool = True) -> None:
        self.n_neighbors = n_neighbors
        self.standardize = standardize

    def fit(self, X: Any, y: Any) -> Self:
        """Keep X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        with self._rows(X, y) as rows:
            require_neighbors(rows, self.n_neighbors)
            self.result_ = as_fit(fit_knn_regression(rows, self.n_neighbors, self.standardize))
        return self
