"""The covariance that scikit-learn's `shrinkage` gives a linear discriminant analysis."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.covariance import empirical_covariance, ledoit_wolf, shrunk_covariance
from sklearn.preprocessing import StandardScaler

from betahat.base.arrays import Floats, Ints


def shrunk_within_classes(
    X: Any, codes: Ints, priors: Floats, shrinkage: float | str
) -> tuple[Floats, float]:
    """Average the classes' shrunk covariances, and the shares by which they shrank, by prior."""
    covariance, mean_share = np.zeros((X.shape[1], X.shape[1])), 0.0
    for code, prior in enumerate(priors):
        rows = X[codes == code]
        rows = np.asarray(rows.toarray() if issparse(rows) else rows, np.float64)
        if len(rows) < 2:
            continue
        if isinstance(shrinkage, str):
            scaler = StandardScaler()
            own, share = ledoit_wolf(scaler.fit_transform(rows))
            own *= np.outer(scaler.scale_, scaler.scale_)
        else:
            own, share = shrunk_covariance(empirical_covariance(rows), shrinkage), shrinkage
        covariance += prior * own
        mean_share += prior * share
    return covariance, min(float(mean_share), 1.0)
