"""The models that another is compared with by default."""

from typing import Any

from betahat.models.registry import ESTIMATOR, entry
from betahat.models.specs import DISTRIBUTION_OPTIONS, Spec, has_link


def plain_model(n_classes: int) -> str:
    """Name the linear model of a response with so many classes; none for a number."""
    return "ols" if not n_classes else "logit" if n_classes == 2 else "multinomial"


def estimates_variances(model: str) -> bool:
    """Whether a model is for random terms or smooths, whose variances or penalties it estimates."""
    return model in ("mixed", "gam")


def null_spec(wanted: Spec, n_classes: int) -> Spec:
    """Return the model that stands for `wanted` when there are no predictors."""
    shared = wanted.roles.for_estimates().options()
    if not (has_link(wanted) or entry(wanted.model).tau):
        return Spec(plain_model(n_classes), shared)
    own = {name: x for name, x in wanted.options.items() if name in DISTRIBUTION_OPTIONS}
    return Spec("glm" if estimates_variances(wanted.model) else wanted.model, own | shared)


def unpenalized_spec(wanted: Spec) -> Spec:
    """Return the model that a penalised one, whose family is settled, is without its penalty."""
    if wanted.options["family"] == "multinomial":
        return Spec("multinomial")
    names = (*DISTRIBUTION_OPTIONS, "positive")
    return Spec("glm", {name: x for name, x in wanted.options.items() if name in names})


def takes_many_columns(model: str) -> bool:
    """Whether a model takes more columns than the usual limit on coefficients."""
    return model == ESTIMATOR or entry(model).is_penalized


def takes_columns_singly(model: str) -> bool:
    """Whether a model needs no covariance of the columns, so that they may outnumber the rows."""
    return model == "naive_bayes" or entry(model).holds_rows


def penalized_rivals(model: str) -> list[Spec]:
    """List a ridge and a lasso for the same response as a model that "auto" chose."""
    if estimates_variances(model):
        return []
    if model == "ols":
        return [Spec("ridge"), Spec("lasso")]
    # Each penalty costs an iterative fit in every inner fold of every outer one, so few are tried.
    # On standardised columns, those that matter lie in a known range, which is wider for counts.
    ridge = [100, 10, 1, 0.1, 0.01, 0.001, 0.0001]
    lasso = [0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001, 0.0001]
    shared: dict[str, Any] = {"folds": 5}
    if model == "poisson":
        ridge, lasso, shared = [1000, *ridge], [10, 2, *lasso], shared | {"family": model}
    return [Spec("ridge", {"penalty": ridge} | shared), Spec("lasso", {"penalty": lasso} | shared)]


def usual_rivals(model: str) -> list[Spec]:
    """List the models worth comparing with one that "auto" chose."""
    if estimates_variances(model):  # no other takes its formula
        return []
    if model == "poisson":
        return [Spec("glm", {"family": "negative_binomial"})]
    if model == "ols":
        return [Spec("robust"), Spec("knn_regression")]
    return [Spec(name) for name in ("lda", "qda", "naive_bayes", "knn")]
