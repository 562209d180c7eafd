"""The metrics that models are evaluated, compared and tuned by."""

from typing import NamedTuple


class Metric(NamedTuple):
    """What a metric is called, which models it is for, and which way is better."""

    title: str  # on an axis, or in a sentence
    short_title: str  # in a summary
    for_classes: bool | None  # None for one that only some models of either kind have
    higher_is_better: bool = False


METRICS = {
    "mse": Metric("Mean squared error", "MSE", for_classes=False),
    "rmse": Metric("Root mean squared error", "RMSE", for_classes=False),
    "mae": Metric("Mean absolute error", "MAE", for_classes=False),
    "r_squared": Metric("R²", "R²", for_classes=False, higher_is_better=True),
    "error_rate": Metric("Error rate", "Error rate", for_classes=True),
    "auc": Metric("AUC", "AUC", for_classes=True, higher_is_better=True),
    "log_loss": Metric("Log loss", "Log loss", for_classes=True),
    "brier_score": Metric("Brier score", "Brier score", for_classes=True),
    "deviance": Metric("Mean deviance", "Mean deviance", for_classes=None),
    "pinball": Metric("Pinball loss", "Pinball loss", for_classes=None),
}


def metric_names(*, for_classes: bool) -> list[str]:
    """List the metrics of every classifier, or those of every regression."""
    return [name for name, metric in METRICS.items() if metric.for_classes == for_classes]
