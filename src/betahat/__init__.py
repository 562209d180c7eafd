"""Linear regression and classification with R's answers, on data of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from betahat.errors import BetahatError, BetahatWarning

__version__ = "0.1.0"

# Each name is imported on first use, so that the command line starts quickly.
_HOMES = {
    "compare": "assess.comparison",
    "cross_validate": "assess.cross_validation.cross_validate",
    "flexibility": "assess.cross_validation.curves",
    "learning_curve": "assess.cross_validation.curves",
    "bias_variance": "assess.simulation.bias_variance",
    "evaluate": "assess.evaluation",
    "bootstrap": "assess.bootstrap",
    "select": "assess.selection.stepwise",
    "selection_path": "assess.selection.stepwise",
    "simulate": "assess.simulation.simulate",
    "confounding": "inference.adjustment",
    "check": "inference.checks",
    "marginal_effects": "inference.effects",
    "vif": "inference.inflation",
    "profile_intervals": "inference.profiles",
    "confidence_region": "inference.regions",
    "anova": "inference.variance_analysis",
    "auc_by_class": "metrics.class_aucs",
    "roc_test": "metrics.auc_comparison",
    "confusion": "metrics.confusion_matrix",
    "brier_score": "metrics.losses",
    "log_loss": "metrics.losses",
    "regression_metrics": "metrics.losses",
    "calibration": "metrics.calibration",
    "roc": "metrics.roc_curve",
    "naive_bayes": "models.naive_bayes",
    "ols": "models.ols",
    "lda": "models.lda",
    "logit": "models.logit",
    "knn": "models.knn",
    "knn_regression": "models.knn",
    "qda": "models.qda",
    "fit": "models.registry",
    "spec": "models.registry",
    "robust": "models.robust",
    "multinomial": "models.multinomial",
    "plot": "plot",
    "report": "reports.assembly",
    "source": "sources.dispatch",
    "example": "sources.examples",
    "load": "store.model_file",
    "save": "store.model_file",
}

if TYPE_CHECKING:
    from betahat import plot
    from betahat.assess.bootstrap import bootstrap
    from betahat.assess.comparison import compare
    from betahat.assess.cross_validation.cross_validate import cross_validate
    from betahat.assess.cross_validation.curves import flexibility, learning_curve
    from betahat.assess.evaluation import evaluate
    from betahat.assess.selection.stepwise import select, selection_path
    from betahat.assess.simulation.bias_variance import bias_variance
    from betahat.assess.simulation.simulate import simulate
    from betahat.inference.adjustment import confounding
    from betahat.inference.checks import check
    from betahat.inference.effects import marginal_effects
    from betahat.inference.inflation import vif
    from betahat.inference.profiles import profile_intervals
    from betahat.inference.regions import confidence_region
    from betahat.inference.variance_analysis import anova
    from betahat.metrics.auc_comparison import roc_test
    from betahat.metrics.calibration import calibration
    from betahat.metrics.class_aucs import auc_by_class
    from betahat.metrics.confusion_matrix import confusion
    from betahat.metrics.losses import brier_score, log_loss, regression_metrics
    from betahat.metrics.roc_curve import roc
    from betahat.models.knn import knn, knn_regression
    from betahat.models.lda import lda
    from betahat.models.logit import logit
    from betahat.models.multinomial import multinomial
    from betahat.models.naive_bayes import naive_bayes
    from betahat.models.ols import ols
    from betahat.models.qda import qda
    from betahat.models.registry import fit, spec
    from betahat.models.robust import robust
    from betahat.reports.assembly import report
    from betahat.sources.dispatch import source
    from betahat.sources.examples import example
    from betahat.store.model_file import load, save

__all__ = [
    "BetahatError",
    "BetahatWarning",
    "anova",
    "auc_by_class",
    "bias_variance",
    "bootstrap",
    "brier_score",
    "calibration",
    "check",
    "compare",
    "confidence_region",
    "confounding",
    "confusion",
    "cross_validate",
    "evaluate",
    "example",
    "fit",
    "flexibility",
    "knn",
    "knn_regression",
    "lda",
    "learning_curve",
    "load",
    "log_loss",
    "logit",
    "marginal_effects",
    "multinomial",
    "naive_bayes",
    "ols",
    "plot",
    "profile_intervals",
    "qda",
    "regression_metrics",
    "report",
    "robust",
    "roc",
    "roc_test",
    "save",
    "select",
    "selection_path",
    "simulate",
    "source",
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
