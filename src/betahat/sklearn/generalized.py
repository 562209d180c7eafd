"""Generalised linear models as estimators."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.metrics import d2_tweedie_score

from betahat.base.errors import BetahatError
from betahat.base.options import check_options
from betahat.design import Block, Rows
from betahat.models.glm.glm import fit_glm, fit_poisson
from betahat.results.generalized import GlmModel
from betahat.sklearn.penalties import fit_with_alpha, require_alpha
from betahat.sklearn.regressors import LinearRegressor


class _GeneralizedRegressor(LinearRegressor):
    def __init__(
        self, *, alpha: float = 0.0, fit_intercept: bool = True, vcov: str = "classical"
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.vcov = vcov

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
        with self._rows(
            X, y, sample_weight, self.fit_intercept, takes_weights=True, penalized=self.alpha > 0
        ) as rows:
            if self.alpha:
                return self._keep_linear(
                    fit_with_alpha(rows, self.alpha, **self._distribution()), rows
                )
            return self._keep_linear(self._fit_rows(rows), rows)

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
    """

    _power = 2.0

    def _distribution(self) -> dict[str, Any]:
        return {"family": "gamma"}


class TweedieRegressor(_GeneralizedRegressor):
    """Regression with a variance that is a power of the mean; see `betahat.glm`.

    Parameters
    ----------
    power : float
        0 for normal responses, or 1 or more. Between 1 and 2 suits amounts with exact zeros.
    link : {"auto", "identity", "log", "inverse", "sqrt"}
        "auto" is the identity for a power of 0, and otherwise the log.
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
    """

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 0.0,
        link: str = "auto",
        fit_intercept: bool = True,
        vcov: str = "classical",
    ) -> None:
        super().__init__(alpha=alpha, fit_intercept=fit_intercept, vcov=vcov)
        self.power = power
        self.link = link

    @property
    def _power(self) -> float:
        return self.power

    def _distribution(self) -> dict[str, Any]:
        link = None if self.link == "auto" else self.link
        if not isinstance(self.power, Real) or not (self.power == 0 or self.power >= 1):
            raise BetahatError(f"power must be 0, or 1 or more, not {self.power!r}.")
        if self.power == 0:
            return {"family": "gaussian", "link": link}
        return {"family": "tweedie", "link": link, "power": self.power}


def _n_fractional(block: Block) -> int:
    """Count the rows that hold neither a count nor a count over its weight."""
    events = block.y if block.mass is None else block.y * block.mass
    is_whole = (block.y == np.rint(block.y)) | (np.abs(events - np.rint(events)) < 1e-6)
    return int(np.count_nonzero(~is_whole))
