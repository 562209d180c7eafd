"""Pictures of data, fits and their assessment. Each function returns a Matplotlib figure."""

from betahat.plot.adjusted_means import means
from betahat.plot.classes import distributions, projection, regions
from betahat.plot.curves import bias_variance, comparison, convergence, flexibility, learning_curve
from betahat.plot.estimates import coefficients, confounding
from betahat.plot.performance import (
    calibration,
    confusion,
    gains,
    precision_recall,
    roc,
    thresholds,
)
from betahat.plot.predictions import fitted
from betahat.plot.residuals import diagnostics, observed

__all__ = [
    "bias_variance",
    "calibration",
    "coefficients",
    "comparison",
    "confounding",
    "confusion",
    "convergence",
    "diagnostics",
    "distributions",
    "fitted",
    "flexibility",
    "gains",
    "learning_curve",
    "means",
    "observed",
    "precision_recall",
    "projection",
    "regions",
    "roc",
    "thresholds",
]
