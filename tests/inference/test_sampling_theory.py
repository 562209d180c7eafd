"""Seeded simulations: intervals cover, null p-values are uniform, and least squares is best."""

import numpy as np
import pytest
from scipy import special, stats

import betahat as bh

pytestmark = pytest.mark.slow

RUNS = 500


def assert_covers(hits, level=0.95):
    """Allow three binomial standard errors."""
    for name, found in hits.items():
        margin = 3 * np.sqrt(level * (1 - level) / len(found))
        assert np.mean(found) == pytest.approx(level, abs=margin), name


def by_name(records):
    return {name: [record[name] for record in records] for name in records[0]}


def holds(interval, truth):
    return interval[-2] < truth < interval[-1]


def test_least_squares_intervals_cover_with_few_rows():
    rng = np.random.default_rng(1)
    x, z, w = rng.normal(size=8), rng.normal(size=8), rng.uniform(0.2, 4, 8)
    new, records = {"x": [0.5], "z": [0.0], "w": [0.5]}, []
    for _ in range(RUNS):
        y = 1 + 2 * x - z + rng.normal(size=8) / np.sqrt(w)
        fit = bh.ols("y ~ x + z", {"x": x, "z": z, "w": w, "y": y}, weights="w")
        records.append(
            {
                "slope": holds(fit.tidy().row(1), 2),
                "mean": holds(fit.predict_interval(new, "confidence").row(0), 2),
                "new": holds(fit.predict_interval(new).row(0), rng.normal(2, np.sqrt(2))),
                "region": bh.confidence_region(fit, "x", "z").contains(2, -1),
            }
        )
    assert_covers(by_name(records))


def test_logistic_intervals_cover():
    rng = np.random.default_rng(2)
    x, records = rng.normal(size=120), []
    for _ in range(RUNS // 2):
        data = {"x": x, "y": rng.binomial(1, special.expit(x - 0.5))}
        fit = bh.logit("y ~ x", data)
        records.append(
            {
                "chance": holds(fit.predict_interval({"x": [0.5]}).row(0), 0.5),
                "profile": holds(bh.profile_intervals(fit, data, terms="x").row(0), 1),
                "region": bh.confidence_region(fit, "Intercept", "x").contains(-0.5, 1),
            }
        )
    assert_covers(by_name(records))


def test_null_p_values_are_uniform():
    rng = np.random.default_rng(3)
    x, z = rng.normal(size=(2, 150))
    records = []
    for _ in range(RUNS):
        data = {"x": x, "z": z, "g": ["a", "b", "c"] * 50, "y": x + z + rng.normal(size=150)}
        data |= {"b": rng.binomial(1, special.expit(x)), "wild": x + rng.normal(0, 0.3 + abs(x))}
        fit = bh.ols("y ~ x + z + g", data)
        ratio = bh.anova(bh.logit("b ~ x", data), bh.logit("b ~ x + g", data))
        records.append(
            {
                "equal slopes": fit.test("x = z").p_value,
                "factor": bh.anova(fit, kind="II")["p_value"][2],
                "likelihood ratio": ratio["p_value"][1],
                "unequal variance": bh.ols("wild ~ x", data, vcov="HC3").test("x = 1").p_value,
            }
        )
    for name, p_values in by_name(records).items():
        assert stats.kstest(p_values, "uniform").pvalue > 0.01, name


def test_least_squares_varies_less_than_another_linear_unbiased_estimator():
    rng = np.random.default_rng(4)
    x = np.linspace(0, 1, 20) ** 3
    # Gauss-Markov needs no normality.
    samples = 1 + 2 * x + rng.exponential(size=(RUNS, 20)) - 1
    slopes = np.array([bh.ols("y ~ x", {"x": x, "y": y}).coef[1] for y in samples])
    halves = np.repeat([-1.0, 1.0], 10)
    rival = samples @ halves / (x @ halves)  # the line through the means of each half
    for estimates in (slopes, rival):
        assert estimates.mean() == pytest.approx(2, abs=3 * estimates.std() / np.sqrt(RUNS))
    assert slopes.var() == pytest.approx(1 / (20 * x.var()), rel=0.2)
    assert slopes.var() < 0.75 * rival.var()
