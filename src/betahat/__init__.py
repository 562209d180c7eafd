"""Linear regression and classification with R's answers, on data of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from betahat.errors import BetahatError, BetahatWarning

__version__ = "0.1.0"

# Each name is imported on first use, so that the command line starts quickly.
_HOMES = {
    "evaluate": "assess.evaluation",
    "vif": "inference.inflation",
    "auc_by_class": "metrics.auc_comparison",
    "roc_test": "metrics.auc_comparison",
    "confusion": "metrics.confusion_matrix",
    "brier_score": "metrics.losses",
    "log_loss": "metrics.losses",
    "regression_metrics": "metrics.losses",
    "calibration": "metrics.reliability",
    "roc": "metrics.roc_curve",
    "ols": "models.least_squares",
    "logit": "models.logistic",
    "fit": "models.registry",
    "spec": "models.registry",
    "robust": "models.robust_regression",
    "multinomial": "models.softmax_regression",
    "example": "sources.examples",
}

if TYPE_CHECKING:
    from betahat.assess.evaluation import evaluate
    from betahat.inference.inflation import vif
    from betahat.metrics.auc_comparison import auc_by_class, roc_test
    from betahat.metrics.confusion_matrix import confusion
    from betahat.metrics.losses import brier_score, log_loss, regression_metrics
    from betahat.metrics.reliability import calibration
    from betahat.metrics.roc_curve import roc
    from betahat.models.least_squares import ols
    from betahat.models.logistic import logit
    from betahat.models.registry import fit, spec
    from betahat.models.robust_regression import robust
    from betahat.models.softmax_regression import multinomial
    from betahat.sources.examples import example

__all__ = [
    "BetahatError",
    "BetahatWarning",
    "auc_by_class",
    "brier_score",
    "calibration",
    "confusion",
    "evaluate",
    "example",
    "fit",
    "log_loss",
    "logit",
    "multinomial",
    "ols",
    "regression_metrics",
    "robust",
    "roc",
    "roc_test",
    "spec",
    "vif",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'betahat' has no attribute {name!r}")
    module = import_module(f"betahat.{_HOMES[name]}")
    value = module if _HOMES[name] == name else getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
