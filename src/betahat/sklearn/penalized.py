"""Ridge, lasso and elastic net as estimators."""

from typing import Any, Self

from betahat.base.errors import BetahatError, require_share
from betahat.design import Rows
from betahat.sklearn.penalties import fit_penalized, fit_with_alpha, require_alpha, total_weight
from betahat.sklearn.regressors import LinearRegressor


class _PenalizedRegressor(LinearRegressor):
    _mix: float

    def __init__(
        self,
        alpha: float | None = None,
        *,
        penalty: Any = None,
        rule: str = "min",
        standardize: bool = True,
        fit_intercept: bool = True,
        cv: Any = 10,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.penalty = penalty
        self.rule = rule
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.random_state = random_state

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
        with self._rows(X, y, sample_weight, self.fit_intercept, penalized=True) as rows:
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

    def __init__(
        self,
        alpha: float | None = None,
        *,
        l1_ratio: float = 0.5,
        penalty: Any = None,
        rule: str = "min",
        standardize: bool = True,
        fit_intercept: bool = True,
        cv: Any = 10,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            alpha,
            penalty=penalty,
            rule=rule,
            standardize=standardize,
            fit_intercept=fit_intercept,
            cv=cv,
            random_state=random_state,
        )
        self.l1_ratio = l1_ratio

    @property
    def _mix(self) -> float:  # type: ignore[override]
        return self.l1_ratio


class Lasso(_PenalizedRegressor):
    """`ElasticNet` with only the penalty on the slopes' sizes; see `betahat.lasso`.

    Examples
    --------
    >>> from betahat.sklearn import Lasso
    >>> Lasso(alpha=0.5).fit([[0, 1], [1, 0], [2, 1], [3, 0]], [1, 2, 4, 5]).coef_.round(2).tolist()
    [1.0, 0.0]
    """

    _mix = 1.0


class Ridge(_PenalizedRegressor):
    """`ElasticNet` with only the penalty on the slopes' squares; see `betahat.ridge`."""

    _mix = 0.0

    def _per_row(self, alpha: float, rows: Rows) -> float:
        return alpha / total_weight(rows)
