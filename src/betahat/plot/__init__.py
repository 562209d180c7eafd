"""Pictures of data, fits and their assessment. Each function returns a Matplotlib figure."""

from betahat.base import habits, namespaces
from betahat.plot.classes import densities, distributions, projection
from betahat.plot.curves import (
    bias_variance,
    comparison,
    convergence,
    flexibility,
    learning_curve,
    simulated_errors,
)
from betahat.plot.drift_shares import drift
from betahat.plot.estimates import coefficients, confidence_region, confounding, means
from betahat.plot.group_effects import random_effects
from betahat.plot.paths import descent, path, tuning
from betahat.plot.performance import (
    calibration,
    confusion,
    gains,
    precision_recall,
    roc,
    thresholds,
)
from betahat.plot.planes import boundaries, regions, scatter
from betahat.plot.predictions import fitted
from betahat.plot.relative_effects import dose_response, event_study
from betahat.plot.residuals import diagnostics, observed
from betahat.plot.scatterplot_matrix import pairs
from betahat.plot.subsets import selection
from betahat.plot.term_effects import terms

__all__ = [
    "bias_variance",
    "boundaries",
    "calibration",
    "coefficients",
    "comparison",
    "confidence_region",
    "confounding",
    "confusion",
    "convergence",
    "densities",
    "descent",
    "diagnostics",
    "distributions",
    "dose_response",
    "drift",
    "event_study",
    "fitted",
    "flexibility",
    "gains",
    "learning_curve",
    "means",
    "observed",
    "pairs",
    "path",
    "precision_recall",
    "projection",
    "random_effects",
    "regions",
    "roc",
    "scatter",
    "selection",
    "simulated_errors",
    "terms",
    "thresholds",
    "tuning",
]

namespaces.guide(__name__, habits.PLOTS)
