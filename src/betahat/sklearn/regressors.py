"""Estimators that predict a number."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_tweedie_score

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, quoted, require_choice, require_share
from betahat.base.options import check_options
from betahat.design import Block, Rows
from betahat.models.glm.glm import fit_glm, fit_poisson
from betahat.models.glm.records import GlmModel
from betahat.models.knn.knn import fit_knn_regression
from betahat.models.ols import fit_ols
from betahat.models.robust import fit_robust
from betahat.results.fit import as_fit
from betahat.results.linear_model import LinearModel
from betahat.sklearn.adapter import Adapter, Neighbors, equations
from betahat.sklearn.penalties import fit_penalized, fit_with_alpha, require_alpha, total_weight


class _Regressor(RegressorMixin, Adapter):  # type: ignore[misc]
    def predict(self, X: Any) -> Floats:
        """Predict the response for each row of X."""
        return self._apply("predict", X)


class _LinearRegressor(_Regressor):
    _takes_sparse = True

    def _keep_linear(self, model: LinearModel, rows: Rows) -> Self:
        coef = equations(model, rows)[0]
        self.result_, self.intercept_, self.coef_ = as_fit(model), float(coef[0]), coef[1:]
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class LinearRegression(_LinearRegressor):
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

    fit_intercept: bool = True
    vcov: str = "classical"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        check_options({"vcov": self.vcov})
        with self._rows(X, y, sample_weight) as rows:
            return self._keep_linear(fit_ols(rows, {"vcov": self.vcov}), rows)


@dataclass(eq=False, repr=False, kw_only=True)
class RobustRegression(_LinearRegressor):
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

    psi: str = "huber"
    fit_intercept: bool = True

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        require_choice("psi", self.psi, ("huber", "bisquare"))
        with self._rows(X, y, sample_weight) as rows:
            model = fit_robust(rows, self.psi)
            self.scale_ = model.sigma
            return self._keep_linear(model, rows)


class KNeighborsRegressor(Neighbors, _Regressor):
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

    _fit_rows = staticmethod(fit_knn_regression)


@dataclass(eq=False, repr=False, kw_only=True)
class _GeneralizedRegressor(_LinearRegressor):
    alpha: float = 0.0
    fit_intercept: bool = True
    vcov: str = "classical"

    @property
    def _power(self) -> float:
        """The power of the mean that the variance is proportional to."""
        raise NotImplementedError

    def _distribution(self) -> dict[str, Any]:
        """Return the keywords that choose the family and its link."""
        raise NotImplementedError

    def _fit_rows(self, rows: Rows) -> GlmModel:
        return fit_glm(rows, **self._distribution(), errors={"vcov": self.vcov})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,)."""
        check_options({"vcov": self.vcov})
        require_alpha(self.alpha)
        with self._rows(X, y, sample_weight, takes_weights=True, penalized=self.alpha > 0) as rows:
            options = self._distribution()
            model = (
                fit_with_alpha(rows, self.alpha, **options) if self.alpha else self._fit_rows(rows)
            )
            return self._keep_linear(model, rows)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D², the share of the deviance about the mean of y that the predictions explain."""
        predicted = self.predict(X)
        if self._power:  # scikit-learn refuses a mean of 0, which a group of only zeros gets
            predicted = np.maximum(predicted, np.finfo(float).tiny)
        return float(d2_tweedie_score(y, predicted, sample_weight=sample_weight, power=self._power))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._power != 0
        return tags


class PoissonRegressor(_GeneralizedRegressor):
    """Poisson regression with a log link; see `betahat.poisson`.

    For rates, let y be the count over the exposure, and `sample_weight` the exposure. Where y
    times its weight is not a count, `result_` is quasi-Poisson: the same estimates, with standard
    errors that do not assume Poisson's variance.

    Parameters
    ----------
    alpha : float
        scikit-learn's ridge penalty, on unstandardised columns. By default there is none.
    fit_intercept : bool
    vcov : {"classical", "HC0", "HC1", "HC2", "HC3"}
        The kind of standard errors in `result_`.

    Attributes
    ----------
    coef_ : array of shape (n_features,)
    intercept_ : float
    result_ : LikelihoodFit, or with alpha a PenalizedFit

    Examples
    --------
    >>> from betahat.sklearn import PoissonRegressor
    >>> model = PoissonRegressor().fit([[0], [0], [1], [1]], [1, 3, 5, 7])
    >>> model.predict([[0], [1]]).round(6).tolist()
    [2.0, 6.0]
    """

    _power = 1.0

    def _distribution(self) -> dict[str, Any]:
        return {"family": "poisson"}

    def _fit_rows(self, rows: Rows) -> GlmModel:
        if rows.reduce(_n_fractional):
            return fit_glm(rows, "quasipoisson", errors={"vcov": self.vcov})
        return fit_poisson(rows, errors={"vcov": self.vcov})


class GammaRegressor(_GeneralizedRegressor):
    """Gamma regression of positive amounts, with a log link; see `betahat.glm`.

    Its attributes are those of `PoissonRegressor`.

    Parameters
    ----------
    alpha, fit_intercept, vcov
        As in `PoissonRegressor`.
    """

    _power = 2.0

    def _distribution(self) -> dict[str, Any]:
        return {"family": "gamma"}


@dataclass(eq=False, repr=False, kw_only=True)
class TweedieRegressor(_GeneralizedRegressor):
    """Regression with a variance that is a power of the mean; see `betahat.glm`.

    Its attributes are those of `PoissonRegressor`.

    Parameters
    ----------
    alpha, fit_intercept, vcov
        As in `PoissonRegressor`.
    power : float
        0 for normal responses, or 1 or more. Between 1 and 2 suits amounts with exact zeros.
    link : {"auto", "identity", "log", "inverse", "sqrt"}
        "auto" is the identity for a power of 0, and otherwise the log.
    """

    power: float = 0.0
    link: str = "auto"

    @property
    def _power(self) -> float:
        return self.power

    def _distribution(self) -> dict[str, Any]:
        link = None if self.link == "auto" else self.link
        if not isinstance(self.power, Real) or not (self.power == 0 or self.power >= 1):
            raise BetahatError(f"power must be 0, or 1 or more, not {quoted(self.power)}.")
        if self.power == 0:
            return {"family": "gaussian", "link": link}
        return {"family": "tweedie", "link": link, "power": self.power}


def _n_fractional(block: Block) -> int:
    """Count the rows that hold neither a count nor a count over its weight."""
    events = block.y if block.total_weight is None else block.y * block.total_weight
    is_whole = (block.y == np.rint(block.y)) | (np.abs(events - np.rint(events)) < 1e-6)
    return int(np.count_nonzero(~is_whole))


@dataclass(eq=False, repr=False)
class _PenalizedRegressor(_LinearRegressor):
    alpha: float | None = None
    _: KW_ONLY
    penalty: Any = None
    rule: str = "min"
    standardize: bool = True
    fit_intercept: bool = True
    cv: Any = 10
    random_state: Any = 0

    @property
    def _mix(self) -> float:
        raise NotImplementedError

    def _per_row(self, alpha: float, rows: Rows) -> float:
        """Return the alpha that multiplies the penalty beside half the mean squared error."""
        return alpha

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and y of shape (n_samples,).

        `groups` labels the rows that `cv` is to keep together.
        """
        if self.alpha is not None:
            require_alpha(self.alpha)
            if self.penalty is not None:
                raise BetahatError("alpha and penalty say the same in two ways. Give only one.")
        require_share("l1_ratio", self._mix, ends=True)
        with self._rows(X, y, sample_weight, penalized=True) as rows:
            if self.alpha is None:
                options = {name: getattr(self, name) for name in ("penalty", "rule", "standardize")}
                model = fit_penalized(
                    rows, self._mix, self.cv, groups, rng=self.random_state, **options
                )
            else:
                alpha = self._per_row(self.alpha, rows)
                model = fit_with_alpha(rows, alpha, self._mix, family="gaussian")
            self.penalty_ = model.penalty
            return self._keep_linear(model, rows)


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNet(_PenalizedRegressor):
    """Least squares under a mix of the lasso and ridge penalties; see `betahat.elastic_net`.

    By default the columns are standardised and the penalty is chosen by cross-validation.

    Parameters
    ----------
    alpha : float, optional
        Fit what scikit-learn's estimator of the same name does with this alpha, which is on
        unstandardised columns. Of the rest, only `l1_ratio` and `fit_intercept` then apply.
    l1_ratio : float
        The `mix`: from 0, which is `Ridge`, to 1, which is `Lasso`.
    penalty : float or list of floats, optional
        One penalty, or several to choose from.
    rule : {"min", "1se"}
    standardize : bool
    fit_intercept : bool
    cv : int, splitter or list of splits
        A number of shuffled folds, or splits that test each row once or go forward in time.
    random_state : int, optional
        Seeds the shuffle.

    Attributes
    ----------
    coef_ : array of shape (n_features,)
    intercept_, penalty_ : float
    result_ : PenalizedFit
    """

    l1_ratio: float = 0.5

    @property
    def _mix(self) -> float:
        return self.l1_ratio


class Lasso(_PenalizedRegressor):
    """`ElasticNet` with only the penalty on the slopes' sizes; see `betahat.lasso`.

    Parameters
    ----------
    alpha, penalty, rule, standardize, fit_intercept, cv, random_state
        As in `ElasticNet`.

    Examples
    --------
    >>> from betahat.sklearn import Lasso
    >>> Lasso(alpha=0.5).fit([[0, 1], [1, 0], [2, 1], [3, 0]], [1, 2, 4, 5]).coef_.round(2).tolist()
    [1.0, 0.0]
    """

    _mix = 1.0


class Ridge(_PenalizedRegressor):
    """`ElasticNet` with only the penalty on the slopes' squares; see `betahat.ridge`.

    Parameters
    ----------
    alpha, penalty, rule, standardize, fit_intercept, cv, random_state
        As in `ElasticNet`.
    """

    _mix = 0.0

    def _per_row(self, alpha: float, rows: Rows) -> float:
        return alpha / total_weight(rows)
