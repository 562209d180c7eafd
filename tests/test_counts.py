"""Every count that a user can raise is refused past its limit, before any work."""

import pytest

import betahat as bh
from betahat.errors import LimitError

DATA = {"x": [1.0, 2, 3, 5, 8, 9], "y": [2.0, 1, 4, 4, 9, 7], "c": [0, 1, 0, 1, 1, 0]}
SCORES = [0.1, 0.9, 0.4, 0.3, 0.8, 0.2]
CALLS = {
    "bins": (10_000, lambda n: bh.calibration(DATA["c"], SCORES, bins=n)),
    "gains": (10_000, lambda n: bh.roc(DATA["c"], SCORES).gains(n)),
    "points": (10**6, lambda n: bh.confidence_region(ols(), "Intercept", "x").tidy(n)),
    "bootstrap": (10**7, lambda n: bh.bootstrap(ols(), DATA, replicates=n)),
    "bias_variance": (
        100_000,
        lambda n: bh.bias_variance("y ~ poly(x, {d})", DATA, truth=ols(), d=[1], replicates=n),
    ),
    "simulate_errors": (100_000, lambda n: bh.simulate_errors(world(), ["lda"], replicates=n)),
    "n_test": (10**9, lambda n: bh.simulate_errors(world(), ["lda"], n_test=n)),
    "rows": (10**9, lambda n: world().sample(n)),
    "repeats": (10_000, lambda n: bh.cross_validate("y ~ x", DATA, folds=2, repeats=n)),
    "steps": (10**15, lambda n: bh.select("y ~ x", DATA, steps=n)),
    "lump": (10**15, lambda n: bh.ols("y ~ x", DATA, lump=n)),
    "skip": (10**15, lambda n: bh.source("example:iris", skip=n)),
}


def ols():
    return bh.ols("y ~ x", DATA)


def world():
    return bh.simulate("separate")


@pytest.mark.parametrize("name", CALLS)
def test_a_count_past_its_limit_is_refused(name):
    limit, call = CALLS[name]
    for count in (limit + 1, 10**400):
        with pytest.raises(LimitError, match="limit"):
            call(count)
