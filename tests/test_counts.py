"""Every count that a user can raise is refused past its limit, before any work."""

import pytest

import betahat as bh
from betahat.base.errors import LimitError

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

LISTS = {
    "penalty": (10_000, lambda many: bh.lasso("y ~ x", DATA, penalty=many)),
    "setting": (
        1_000,
        lambda many: bh.bias_variance("y ~ poly(x, {d})", DATA, truth=ols(), d=many),
    ),
    "models": (1_000, lambda many: bh.compare("y ~ x", DATA, many)),
    "simulated": (1_000, lambda many: bh.simulate_errors(world(), many)),
    "order": (10_000, lambda many: bh.ordinal("c ~ x", DATA, order=many)),
    "terms": (10_000, lambda many: bh.plot.coefficients(ols(), terms=many)),
    "at": (10**6, lambda many: bh.means(ols(), DATA, "x", at={"x": many})),
    "columns": (1_000, lambda many: bh.plot.distributions("c ~ x", DATA, many)),
    "results": (1_000, lambda many: bh.plot.roc(list(many[:2000]))),
    "fits": (1_000, lambda many: bh.plot.boundaries(list(many[:2000]), DATA)),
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


@pytest.mark.parametrize("name", LISTS)
def test_a_list_past_its_limit_is_refused_unread(name):
    limit, call = LISTS[name]
    for count in (limit + 1, 10**15):
        with pytest.raises(LimitError, match=f"limit of {limit:,}"):
            call(range(count))
