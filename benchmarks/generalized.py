"""Generalised linear and ordinal models. The peers of the last two are in R."""

from functools import partial

import numpy as np

import betahat as bh
from benchmarks.data import estimates, make, predictors, stacked
from benchmarks.harness import Peer, Race, workload
from benchmarks.in_r import timed_in_r

target = partial(workload, "targets")


def family_race(family: str) -> Race:
    """Race a Poisson or gamma regression under the log link."""
    from glum import GeneralizedLinearRegressor
    from sklearn.linear_model import GammaRegressor, PoissonRegressor

    made = make(1_000_000, 30)
    mean = np.exp(0.4 * made.signal)
    frame = made.pandas(
        made.rng.poisson(mean) if family == "poisson" else made.rng.gamma(2, mean / 2)
    )
    regressor = PoissonRegressor if family == "poisson" else GammaRegressor
    peers = {
        "scikit-learn newton-cholesky": regressor(alpha=0, solver="newton-cholesky"),
        "glum": GeneralizedLinearRegressor(alpha=0, family=family, link="log"),
    }

    def coefficients(estimator: object) -> np.ndarray:
        return stacked(estimator.fit(predictors(frame), frame["y"]))

    return Race(
        lambda: estimates(bh.glm("y ~ .", frame, family)),
        [Peer(name, partial(coefficients, peer), 4, 1e-3) for name, peer in peers.items()],
    )


target("Poisson, 1M x 30")(partial(family_race, "poisson"))
target("Gamma, 1M x 30")(partial(family_race, "gamma"))


@target("Negative binomial, 200k x 30")
def _() -> Race:
    made = make(200_000, 30)
    frame = made.pandas(made.rng.poisson(made.rng.gamma(2, np.exp(1 + 0.4 * made.signal) / 2)))
    peer = timed_in_r(frame, "library(MASS)", "coef(summary(glm.nb(y ~ ., d)))[, 1]")
    return Race(
        lambda: estimates(bh.glm("y ~ .", frame, "negative_binomial")),
        [Peer("R's glm.nb", peer, 10, 1e-5)],
    )


@target("Ordinal, 200k x 30, 5 classes")
def _() -> Race:
    made = make(200_000, 30)
    latent = made.signal + made.rng.logistic(size=len(made.signal))
    frame = made.pandas(np.digitize(latent, [-2, -0.5, 0.5, 2]))
    setup = "library(ordinal); d$y <- factor(d$y, ordered = TRUE)"
    peer = timed_in_r(frame, setup, "with(clm(y ~ ., data = d), c(beta, alpha))")
    return Race(lambda: estimates(bh.ordinal("y ~ .", frame)), [Peer("R's clm", peer, 10, 1e-5)])
