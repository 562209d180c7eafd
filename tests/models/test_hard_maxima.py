"""Likelihoods with a false peak, a plateau, or no finite maximum, as public tables have them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import betahat as bh


def negative_binomial_maximum(x, y, start):
    """Maximise SciPy's density directly, in the coefficients and log θ."""

    def loss(parameters):
        mean, theta = np.exp(parameters[0] + parameters[1] * x), np.exp(parameters[2])
        return -stats.nbinom.logpmf(y, theta, theta / (theta + mean)).sum()

    return optimize.minimize(loss, start, method="Nelder-Mead", tol=1e-9)


def test_one_huge_count_does_not_hide_overdispersion():
    # Poisson's fit passes through the last count, which makes θ = ∞ a local maximum.
    x = np.array([0.0, 0, 0, 0, 0, 0, 0, 0, 1])
    y = np.array([0, 0, 1, 2, 30, 0, 14, 3, 5000])
    fit = bh.glm("y ~ x", {"x": x, "y": y}, "negative_binomial")
    best = negative_binomial_maximum(x, y, [1, 6, 0])
    assert_allclose(fit.glance()["theta"][0], np.exp(best.x[2]), rtol=1e-5)
    assert_allclose(fit.log_likelihood, -best.fun, rtol=1e-9)


def test_a_column_that_only_separated_rows_inform_has_no_estimate():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    rows = {"y": y, "sign": y, "noise": rng.normal(size=60), "id": np.arange(60) // 6}
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        fit = bh.logit("y ~ sign + noise | id", rows)
    assert_allclose(fit.coef, [np.inf, np.nan])


@pytest.mark.parametrize("seed", range(4))
def test_fixed_effects_with_separation_in_a_mix_of_columns(seed):
    rng = np.random.default_rng(seed)
    a, is_first = rng.normal(size=(12, 4)), np.arange(12) == 0
    rows = {"a": a, "b": a.sum(axis=1) + is_first, "id": np.arange(12) // 4}
    rows["y"] = np.where(is_first, 0, rng.poisson(3, 12) + 1)
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        fit = bh.poisson("y ~ a + b | id", rows)
    assert fit.coef.tolist() == [np.inf] * 4 + [-np.inf]


def test_fixed_effects_with_pairs_fitted_beyond_the_range_of_floats():
    rng = np.random.default_rng(0)
    y, gaps = np.arange(80) % 2, np.geomspace(0.01, 100, 40).repeat(2)
    gaps[:40] = np.where(np.arange(40) < 30, 0, gaps[:40])
    rows = {"y": y, "gap": y * gaps, "x": rng.normal(size=80), "id": np.arange(80) // 2}
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        fit = bh.logit("y ~ gap + x | id", rows)
    tied = bh.logit("y ~ x | id", {name: column[:30] for name, column in rows.items()})
    assert_allclose(fit.coef, [np.inf, tied.coef[0]], rtol=1e-6)


@pytest.mark.parametrize("size", [1e7, 1e9])
def test_negative_binomial_of_huge_counts(size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    y = np.rint(size * np.exp(x) * rng.gamma(0.2, 5, 300))
    fit = bh.glm("y ~ x", {"x": x, "y": y}, "negative_binomial")
    best = negative_binomial_maximum(x, y, [np.log(size), 1, -1])
    assert_allclose([*fit.coef, np.log(fit.glance()["theta"][0])], best.x, rtol=2e-3)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_a_cutpoint_in_a_wide_gap_leaves_the_other_estimates_alone(link):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    near = {"x": x, "y": 1 + (2 * x + rng.normal(size=200) > 0)}
    rows = {"x": np.append(x, rng.normal(-60, 1, 20)), "y": np.append(near["y"], [0] * 20)}
    fit, without = (bh.ordinal("y ~ x", own, link=link) for own in (rows, near))
    assert_allclose(fit.coef[[0, 2]], without.coef, rtol=1e-6)
    assert_allclose(fit.std_error[[0, 2]], without.std_error, rtol=1e-4)
    assert fit.std_error[1] > 1000
    assert (fit.predict(rows)[200:] == 0).all()


@pytest.mark.parametrize("family", ["gaussian", "gamma", "inverse_gaussian"])
def test_an_exact_glm_says_that_its_errors_are_rounding(family):
    x = np.linspace(1, 2, 30)
    with pytest.warns(bh.BetahatWarning, match="The fit is exact"):
        bh.glm("y ~ x", {"x": x, "y": np.exp(x)}, family, link="log")
    nearly = np.exp(x + 1e-8 * np.sin(40 * x))
    assert not bh.glm("y ~ x", {"x": x, "y": nearly}, family, link="log").notes


def test_a_fit_that_gives_up_on_a_far_row_is_warned_of():
    rows = {"x": [0, 1, 2, 3, 4, 5, 40], "y": [1, 2, 2, 5, 7, 12, 30]}
    with pytest.warns(bh.BetahatWarning, match="Fitted means reach .* no response is over 30"):
        fit = bh.glm("y ~ x", rows, "inverse_gaussian")
    assert fit.predict(rows)[-1] > 1e6
    assert bh.glm("y ~ x", rows, "gamma").predict(rows)[-1] < 100


def test_columns_that_only_rows_of_little_information_tell_apart():
    x = np.arange(20.0)
    rows = {"x": x, "z": x + np.r_[np.zeros(18), 1, 3]}
    rows["y"] = np.r_[300 + 10 * np.sin(x[:-2]) - 5 * x[:-2], 0.1, 0.05]
    fit, plain = (bh.glm(f, rows, "gaussian", link="inverse") for f in ("y~x+z", "y~x+I(z-x)"))
    assert_allclose(fit.deviance, plain.deviance, rtol=1e-9)
    assert_allclose(fit.coef[2], plain.coef[2], rtol=1e-5)
    assert_allclose(fit.std_error[2], plain.std_error[2], rtol=1e-5)


def test_no_step_jumps_the_pole_of_the_inverse_link():
    rng = np.random.default_rng(1)
    x, z = np.r_[rng.integers(2, 40, 99), 58], rng.lognormal(size=(100, 3))
    rows, columns = {"x": x, "z": z, "y": x**2}, np.c_[np.ones(100), x, z]
    fit = bh.glm("y ~ x + z", rows, "gaussian", link="inverse")
    best = optimize.least_squares(
        lambda coef: 1e3 / (columns @ coef) - x**2, [2.6, -0.04, 0, 0, 0], ftol=1e-14
    )
    assert fit.predict(rows).min() > 0
    assert_allclose(fit.deviance, 2 * best.cost, rtol=1e-8)


@pytest.mark.parametrize("seed", range(4))
def test_no_submodel_jumps_that_pole(seed):
    rng = np.random.default_rng(seed)
    x, (a, b, c) = np.r_[rng.integers(2, 40, 99), 58], rng.lognormal(size=(100, 3)).T
    rows = {"x": x, "a": a, "b": b, "c": c, "y": x**2 * rng.lognormal(0, 0.1, 100)}
    formulas = ["y ~ x + a + b + c", *(f"y ~ x + a + b + c - {term}" for term in "xabc")]
    fit, *smaller = (bh.glm(formula, rows, "gaussian", link="inverse") for formula in formulas)
    assert_allclose(
        bh.anova(fit, kind="II", data=rows)["deviance"] + fit.deviance,
        [each.deviance for each in smaller],
        rtol=1e-7,
    )


def test_gamma_under_the_identity_link_reaches_the_higher_of_two_peaks():
    """Three giants with small responses raise a peak at a slope near zero."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.lognormal(3, 3, 25).clip(max=7_000), 9_000, 12_000, 87_000]
    y = np.r_[(1 + 5 * x[:25] ** 0.75) * rng.gamma(4, 0.25, 25), 70, 50, 150]
    fit = bh.glm("y ~ x", {"x": x, "y": y}, "gamma", link="identity")

    def deviance(intercept, slope):
        ratios = y / (intercept + np.multiply.outer(slope, x))
        return 2 * (ratios - 1 - np.log(ratios)).sum(axis=-1)

    least = min(
        deviance(a, np.geomspace(1e-4, 100, 300)).min() for a in np.geomspace(0.1, 1e4, 300)
    )
    assert fit.deviance <= least
    assert fit.deviance == pytest.approx(least, rel=1e-3)


def test_the_climb_to_the_higher_peak_allows_for_an_offset():
    """An offset in the span of the columns changes the coefficients, and nothing else."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.lognormal(3, 3, 25).clip(max=7_000), 9_000, 12_000, 87_000]
    y = np.r_[(1 + 5 * x[:25] ** 0.75) * rng.gamma(4, 0.25, 25), 70, 50, 150]
    plain, shifted = (
        bh.glm(formula, {"x": x, "y": y}, "gamma", link="identity")
        for formula in ("y ~ x", "y ~ x + offset(0 * x - 500)")
    )
    assert_allclose(shifted.coef - [500, 0], plain.coef, rtol=1e-5)
