"""Estimators that predict a class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from betahat.base.arrays import Array, Floats
from betahat.base.errors import (
    BetahatError,
    listing,
    quoted,
    require_choice,
    require_count,
    require_share,
    warn,
)
from betahat.base.levels import Label
from betahat.design import Rows
from betahat.models.discriminant.generative import Priors, generative_fields
from betahat.models.discriminant.lda import LdaModel, fit_lda
from betahat.models.discriminant.naive_bayes import fit_naive_bayes
from betahat.models.discriminant.qda import fit_qda
from betahat.models.knn.knn import fit_knn
from betahat.models.logit import fit_logit
from betahat.models.multinomial import fit_multinomial
from betahat.models.ordinal import fit_ordinal
from betahat.results.fit import as_fit
from betahat.sklearn.adapter import Adapter, Neighbors, equations, finite_coef
from betahat.sklearn.penalties import fit_penalized, fit_with_alpha, total_weight
from betahat.sklearn.shrinkage import shrunk_within_classes
from betahat.sources import column_of


class _Classifier(ClassifierMixin, Adapter):  # type: ignore[misc]
    def predict_proba(self, X: Any) -> Floats:
        """Return probabilities of shape (n_samples, n_classes), in the order of `classes_`."""
        return self._by_class(self._apply("predict_proba", X).T).T

    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest class; of tied ones, the first."""
        codes = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[codes])

    def _by_class(self, values: Floats) -> Floats:
        """Put rows in the order of `classes_`, with zeros for a class whose weights were all 0."""
        if self.result_.classes == self._labels:
            return values
        padded = np.zeros((len(self.classes_), *values.shape[1:]))
        padded[[self._labels.index(label) for label in self.result_.classes]] = values
        return padded

    def _priors(self, priors: Any) -> Priors:
        """Take priors by label, or in the order of `classes_`."""
        if priors is None or isinstance(priors, Mapping):
            return priors
        if np.shape(priors) != self.classes_.shape:
            raise BetahatError(
                f"priors needs a number for each of the {len(self._labels)} classes."
            )
        return dict(zip(self._labels, priors, strict=True))


class _LinearClassifier(_Classifier):
    _takes_sparse = True

    def decision_function(self, X: Any) -> Floats:
        """Return ``X @ coef_.T + intercept_``: for two classes, the log odds of the second.

        Where classes are separated, it gives log odds or log probabilities held finite.
        """
        check_is_fitted(self, "result_")
        if np.isfinite(self.intercept_).all() and not getattr(self.result_._model, "limit", None):
            X = validate_data(self, X, reset=False, accept_sparse="csr")
            scores = X @ self.coef_.T + self.intercept_
            return np.asarray(scores[:, 0] if len(self.coef_) == 1 else scores)
        logs = np.log(np.maximum(self.predict_proba(X), np.finfo(float).tiny))
        return np.asarray(logs[:, 1] - logs[:, 0] if len(self.coef_) == 1 else logs)


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticRegression(_LinearClassifier):
    """Logistic regression, multinomial above two classes; see `betahat.logit`.

    Parameters
    ----------
    fit_intercept : bool
    firth : bool
        For two classes, use Firth's penalty, which keeps separated estimates finite.
    penalty : float, list of floats or "auto", optional
        That of `betahat.elastic_net`: one, several to choose from by cross-validation, or "auto"
        to choose from a path. By default there is none.
    C : float, optional
        In place of `penalty`: scikit-learn's inverse strength, on unstandardised columns.
    l1_ratio : float
        The penalty's `mix`: from 0, a ridge, to 1, a lasso. It needs a `penalty` or `C`.
    class_weight : "balanced" or mapping, optional
        Multiplies each row's weight by its class's. "balanced" gives all classes the same total.
    rule, standardize, cv, random_state
        As in `ElasticNet`.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
    coef_ : array of shape (1, n_features) or (n_classes, n_features)
        Zero for a column that the earlier ones explain; large where classes are separated.
    intercept_ : array of shape (1,) or (n_classes,)
    result_ : LikelihoodClassifier, or with a penalty a PenalizedClassifier

    Examples
    --------
    >>> import betahat as bh
    >>> from betahat.sklearn import LogisticRegression
    >>> data = bh.example("default")
    >>> LogisticRegression().fit(data[["balance"]], data["default"]).result_.terms
    ['Intercept', 'balance']
    """

    fit_intercept: bool = True
    firth: bool = False
    penalty: Any = None
    C: float | None = None
    l1_ratio: float = 0.0
    class_weight: Any = None
    rule: str = "min"
    standardize: bool = True
    cv: Any = 10
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and labels y of shape (n_samples,).

        `groups` labels the rows that `cv` is to keep together.
        """
        if self.C is not None and not (isinstance(self.C, Real) and self.C > 0):
            raise BetahatError(f"C must be a positive number, not {quoted(self.C)}.")
        if self.C is not None and self.penalty is not None:
            raise BetahatError(
                "C and penalty both set the penalty's strength, so give only one. Choose its kind "
                "with l1_ratio: 0 for 'l2', 1 for 'l1'."
            )
        penalized = self.penalty is not None or self.C not in (None, np.inf)
        require_share("l1_ratio", self.l1_ratio, ends=True)
        if self.l1_ratio and not penalized and self.C is None:
            raise BetahatError(
                f"l1_ratio={self.l1_ratio} is the mix of a penalty, and by default there is none. "
                "Give penalty='auto', a number or C, or leave l1_ratio out."
            )
        if penalized and self.firth:
            raise BetahatError(
                "Firth's is a penalty of its own. Set firth=False, or leave out penalty and C."
            )
        with self._rows(
            X, y, sample_weight, takes_weights=not self.firth, penalized=penalized
        ) as rows:
            if penalized:
                coef = self._fit_penalized(rows, groups)
            elif len(self.classes_) == 2:
                binary = fit_logit(rows, self._labels[1], bool(self.firth))
                self.result_, coef = as_fit(binary), equations(binary, rows)
            elif self.firth:
                raise BetahatError("Firth's penalty needs two classes. Set firth=False.")
            else:
                model = fit_multinomial(rows)
                self.result_ = as_fit(model)
                coef = self._symmetric(equations(model, rows))
        self.intercept_, self.coef_ = coef[:, 0], coef[:, 1:]
        return self

    def _fit_penalized(self, rows: Rows, groups: Any) -> Floats:
        if isinstance(penalty := self.penalty, str):
            if penalty != "auto":
                raise BetahatError(
                    f"penalty is a strength, a list of them or 'auto', not {quoted(penalty)}. "
                    "Choose its kind with l1_ratio: 0 for 'l2', 1 for 'l1'."
                )
            penalty = None
        is_binary = len(self.classes_) == 2
        options: dict[str, Any] = {"family": "multinomial"}
        if is_binary:
            options = {"family": "binomial", "positive": self._labels[1]}
        if self.C is not None:
            model = fit_with_alpha(
                rows, 1 / (self.C * total_weight(rows)), self.l1_ratio, **options
            )
        else:
            options |= {
                "rule": self.rule,
                "standardize": self.standardize,
                "rng": self.random_state,
            }
            model = fit_penalized(rows, self.l1_ratio, self.cv, groups, penalty=penalty, **options)
        self.result_, self.penalty_ = as_fit(model), model.penalty
        return equations(model, rows) if is_binary else self._padded(equations(model, rows))

    def _symmetric(self, against_first: Floats) -> Floats:
        """Give the first class a row too, and make columns sum to zero as scikit-learn's do."""
        coef = np.insert(against_first, 0, 0.0, axis=0)
        return self._padded(coef - coef.mean(axis=0))

    def _padded(self, coef: Floats) -> Floats:
        """Add a row for any class whose weights were all zero, which is never predicted."""
        padded = self._by_class(coef)
        padded[self._by_class(np.ones(len(coef))) == 0, 0] = -np.inf
        return padded


@dataclass(eq=False, repr=False, kw_only=True)
class OrdinalRegression(_Classifier):
    """A cumulative link model of ordered classes, with no penalty; see `betahat.ordinal`.

    Parameters
    ----------
    link : {"logit", "probit", "cloglog"}
    order : sequence of labels, optional
        The classes from lowest to highest. By default the order of an ordered categorical, or else
        that of `classes_`, with a warning if they are text.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        Sorted, as the columns of `predict_proba` are. `result_.classes` is in the model's order.
    coef_ : array of shape (n_features,)
        A positive one favours the higher classes.
    cutpoints_ : array of shape (n_classes - 1,)
    result_ : LikelihoodClassifier

    Examples
    --------
    >>> import betahat as bh
    >>> from betahat.sklearn import OrdinalRegression
    >>> data, model = bh.example("carseats"), OrdinalRegression(order=["Bad", "Medium", "Good"])
    >>> model.fit(data[["Sales"]], data["ShelveLoc"]).result_.terms
    ['Sales', 'Bad|Medium', 'Medium|Good']
    """

    _takes_sparse = True

    link: str = "logit"
    order: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and labels y of shape (n_samples,)."""
        require_choice("link", self.link, ("logit", "probit", "cloglog"))
        with self._rows(X, y, sample_weight, takes_weights=True) as rows:
            order = self._own_order(y) if self.order is None else self.order
            model = fit_ordinal(rows, self.link, order)
            self.result_, coef = as_fit(model), finite_coef(model, rows)
        self.coef_, self.cutpoints_ = np.split(coef, [self.n_features_in_])
        return self

    def _own_order(self, y: Any) -> Sequence[Label]:
        """Return the order that y declares, or else the sorted one."""
        if hasattr(getattr(y, "dtype", None), "categories"):
            _, field = column_of(y, "y")
            if field.ordered:
                return field.declared
        if len(self._labels) > 2 and isinstance(self._labels[0], str):
            warn(
                f"The classes are taken in alphabetical order: {listing(self._labels)}. List them "
                "from lowest to highest in order=."
            )
        return self._labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # scikit-learn's test classes have no order
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class LinearDiscriminantAnalysis(
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    _LinearClassifier,
):
    """Normal classes that share one covariance; see `betahat.lda`.

    Parameters
    ----------
    priors : array of shape (n_classes,) or mapping, optional
    shrinkage : float or "auto", optional
        As in scikit-learn: from 0 to 1, towards the mean variance times the identity, or "auto"
        for Ledoit and Wolf's choice on standardised columns.
    n_components : int, optional
        The most discriminants that `transform` gives.

    Attributes
    ----------
    classes_, priors_ : arrays of shape (n_classes,)
    coef_ : array of shape (1, n_features) or (n_classes, n_features)
    intercept_ : array of shape (1,) or (n_classes,)
    means_ : array of shape (n_classes, n_features)
    covariance_ : array of shape (n_features, n_features)
    explained_variance_ratio_ : array of shape (n_components,)
    result_ : LdaFit
    """

    priors: Any = None
    shrinkage: float | str | None = None
    n_components: int | None = None

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X of shape (n_samples, n_features) and labels y of shape (n_samples,)."""
        if self.n_components is not None:
            require_count("n_components", self.n_components)
        if isinstance(self.shrinkage, str):
            require_choice("shrinkage", self.shrinkage, ("auto",))
        elif self.shrinkage is not None:
            require_share("shrinkage", self.shrinkage, ends=True)
        with self._rows(X, y) as rows:
            priors = self._priors(self.priors)
            model = self._shrunk(rows, X, y, priors) if self.shrinkage else fit_lda(rows, priors)
        self.result_ = as_fit(model)
        self.priors_, self.means_, self.covariance_ = model.priors, model.means, model.covariance
        self.explained_variance_ratio_ = model.shares[: self.n_components]
        self._n_features_out = len(self.explained_variance_ratio_)
        coef = model.design.uncentre(model.equations)
        with np.errstate(divide="ignore"):
            coef[:, 0] += np.log(model.priors)
        coef = np.diff(coef, axis=0) if len(coef) == 2 else coef
        self.intercept_, self.coef_ = coef[:, 0], coef[:, 1:]
        return self

    def _shrunk(self, rows: Rows, X: Any, y: Any, priors: Priors) -> LdaModel:
        assert self.shrinkage
        X = validate_data(self, X, reset=False, accept_sparse="csr")
        codes = np.searchsorted(self.classes_, np.ravel(y))
        shares = generative_fields("lda", rows, np.bincount(codes).astype(float), priors)["priors"]
        covariance, share = shrunk_within_classes(X, codes, shares, self.shrinkage)
        return fit_lda(rows, priors, share, covariance if share else None).with_note(
            "The covariance is shrunk as in scikit-learn. A refit, as by bh.cross_validate, would "
            "shrink it towards its diagonal."
        )

    def transform(self, X: Any) -> Floats:
        """Return each row's place on Fisher's discriminants."""
        return self._apply("project", X)[:, : self._n_features_out]


@dataclass(eq=False, repr=False, kw_only=True)
class QuadraticDiscriminantAnalysis(_Classifier):
    """Normal classes, each with its own covariance; see `betahat.qda`.

    Parameters
    ----------
    priors : array of shape (n_classes,) or mapping, optional
    shrinkage : float
        From 0 to 1, towards the pooled covariance's diagonal.

    Attributes
    ----------
    classes_, priors_ : arrays of shape (n_classes,)
    means_ : array of shape (n_classes, n_features)
    covariance_ : array of shape (n_classes, n_features, n_features)
    result_ : QdaFit
    """

    priors: Any = None
    shrinkage: float = 0.0

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X of shape (n_samples, n_features) and labels y of shape (n_samples,)."""
        with self._rows(X, y) as rows:
            model = fit_qda(rows, self._priors(self.priors), self.shrinkage)
        self.result_ = as_fit(model)
        self.priors_, self.means_, self.covariance_ = model.priors, model.means, model.covariances
        return self


@dataclass(eq=False, repr=False, kw_only=True)
class NaiveBayes(_Classifier):
    """Independent normal columns within each class; see `betahat.naive_bayes`.

    Parameters
    ----------
    priors : array of shape (n_classes,) or mapping, optional

    Attributes
    ----------
    classes_, class_prior_ : arrays of shape (n_classes,)
    theta_, var_ : arrays of shape (n_classes, n_features)
        The means and variances.
    result_ : GenerativeFit
    """

    priors: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n_samples, n_features) and labels y of shape (n_samples,)."""
        with self._rows(X, y, sample_weight) as rows:
            model = fit_naive_bayes(rows, self._priors(self.priors))
        self.result_ = as_fit(model)
        learned = map(self._by_class, (model.priors, model.means, model.variances))
        self.class_prior_, self.theta_, self.var_ = learned
        return self


class KNeighborsClassifier(Neighbors, _Classifier):
    """A vote of the nearest rows, ties included; see `betahat.knn`.

    Parameters
    ----------
    n_neighbors : int
    standardize : bool
        Divide each column by its standard deviation in the training rows.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
    result_ : KnnFit
    """

    _fit_rows = staticmethod(fit_knn)
