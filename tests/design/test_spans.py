"""Cross-validation may share one design among folds only where refitting would agree."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.design.subsets import has_fixed_span

FIXED = [
    "y ~ x + z",
    "y ~ scale(x) + z",
    "y ~ poly(x, 3) + scale(log(z))",
    "y ~ scale(x) * g",
    "y ~ g + scale(x):g",
    "y ~ scale(x) * poly(z, 2)",
]
MOVING = [
    "y ~ 0 + scale(x)",
    "y ~ scale(x):z",
    "y ~ scale(x) + scale(x):g",
    "y ~ I(scale(x)^2)",
    "y ~ poly(abs(scale(x)), 2)",
    "y ~ ns(x, 3)",
    "y ~ I(x > median(x))",
    "y ~ z + offset(scale(x))",
]


def rows():
    rng = np.random.default_rng(3)
    x, z, g = rng.normal(2, 1, 90), rng.uniform(1, 4, 90), rng.choice(["a", "b", "c"], 90)
    y = x * z + rng.normal(size=90)
    return pl.DataFrame({"x": x, "z": z, "g": g, "y": y, "k": np.arange(90) % 3})


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("formula", FIXED + MOVING)
def test_held_out_error_is_that_of_refitting_each_fold(formula):
    data = rows()
    assert has_fixed_span(bh.ols(formula, data)._model.design) == (formula in FIXED)
    errors = [
        held["y"].to_numpy() - bh.ols(formula, data.filter(pl.col("k") != k)).predict(held)
        for k in range(3)
        for held in [data.filter(k=k)]
    ]
    found = bh.cross_validate(formula, data, folds="k").tidy().filter(metric="mse")["estimate"][0]
    assert found == pytest.approx(np.mean(np.square(errors)), rel=1e-9)
