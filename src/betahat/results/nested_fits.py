"""What nested linear models are compared by."""

from betahat.results.linear_model import LinearModel


def tests_by_deviance(model: LinearModel) -> bool:
    """Whether nested fits are compared by their deviances, and not by Wald's test."""
    is_penalized = model.has("mle") and model.mle.firth
    return model.has("deviance") and model.wald.is_classical and not is_penalized


def comparison_deviance(model: LinearModel) -> float:
    """Return what nested fits are compared by. A deviance will not do if each has its own θ."""
    has_theta = model.has("family") and model.family.estimates_parameter
    return -2 * model.mle.log_likelihood if has_theta else model.deviance
