"""Tests, profiles and effects of generalised linear and ordinal models, against R."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import in_batches, mixed, quietly, r_answers

import betahat as bh

R = r_answers("glm_inference")
SEATS = bh.example("carseats")
ORDER = ["Bad", "Medium", "Good"]
CRITICAL = stats.chi2.ppf(0.95, 1)


def named(case):
    return f"{case['options'].get('family', 'ordinal')}-{case['options']['link']}"


@pytest.fixture(params=R["fits"], ids=named)
def case(request):
    return request.param


def fitted(case, terms="Income * Urban"):
    formula = case["formula"].replace("Income * Urban", terms)
    return bh.fit(formula, SEATS, **{"model": "glm"} | case["options"])


def test_anova_matches_r(case):
    fit = fitted(case)
    for kind, key in (("sequential", "sequential"), ("II", "each_last")):
        assert_allclose(bh.anova(fit, data=SEATS, kind=kind)["p_value"], case[key], rtol=1e-6)
    for data in (None, SEATS):
        found = bh.anova(fitted(case, "Income"), fit, data=data)
        assert_allclose(found["p_value"][1], case["nested"], rtol=1e-6)


def test_profile_intervals_match_r(case):
    found = bh.profile_intervals(fitted(case), SEATS).select("conf_low", "conf_high")
    assert_allclose(found[: len(case["profile"])], case["profile"], rtol=1e-6)


def test_marginal_effects_match_r(case):
    found = bh.marginal_effects(fitted(case), in_batches(SEATS, 150))
    assert_allclose(found.estimate, case["effects"]["estimate"], rtol=1e-6, atol=1e-10)
    assert_allclose(found.std_error, case["effects"]["std_error"], rtol=1e-6)


def test_vif_and_crude_estimates_match_r(case):
    fit = fitted(case)
    assert_allclose(bh.vif(fit)["vif"], case["vif"], rtol=1e-6)
    found = bh.confounding(fit, SEATS)
    assert_allclose([found.crude[1], found.crude_std_error[1]], case["crude"], rtol=1e-6)
    assert found.adjusted[1] == fit["Urban[Yes]"]["estimate"]


def test_a_regions_boundary_is_where_the_joint_test_rejects(case):
    fit = fitted(case)
    for a, b in bh.confidence_region(fit, "Income", "Urban[Yes]").tidy(4).rows():
        assert fit.test(f"Income = {a!r}", f"Urban[Yes] = {b!r}").p_value == pytest.approx(0.05)


def test_sampling_weights_weight_the_average_effect():
    found = bh.marginal_effects(bh.logit("US ~ Income * Urban", SEATS, weights="Population"), SEATS)
    assert_allclose(found.estimate, R["sampled"]["estimate"], rtol=1e-6)
    assert_allclose(found.std_error, R["sampled"]["std_error"], rtol=1e-6)


@pytest.mark.parametrize("model", [bh.spec("multinomial"), bh.spec("ordinal", order=ORDER)])
def test_wald_tables_of_several_classes_are_the_fits_own_tests(model):
    small, big = (
        bh.fit(f"ShelveLoc ~ {terms}", SEATS, model, weights="Population")
        for terms in ("Sales", "Sales + Price")
    )
    last = big.test("Price")
    tables = [bh.anova(big), bh.anova(big, kind="II")]
    for table in [*tables, bh.anova(small, big), bh.anova(small, big, data=SEATS)]:
        assert table.select("df", "statistic").row(1) == pytest.approx((last.df, last.statistic))
    assert tables[1]["statistic"][0] == pytest.approx(big.test("Sales").statistic)


@pytest.mark.parametrize(
    ("other", "aspect"),
    [
        ({"family": "gamma"}, "models"),
        ({"family": "tweedie", "power": 1.5, "link": "sqrt"}, "links"),
        ({"family": "tweedie", "power": 1.6}, "powers"),
    ],
)
def test_anova_refuses_fits_of_different_distributions(other, aspect):
    small = bh.glm("Price ~ Income", SEATS, "tweedie", power=1.5)
    with pytest.raises(bh.BetahatError, match=f"different {aspect}"):
        bh.anova(small, bh.glm("Price ~ Income + Age", SEATS, **other))


def test_a_profile_of_a_level_with_no_events_has_one_finite_end():
    data = {"y": [400, 700, 0, 0], "g": list("aabb")}
    with quietly():
        fit = bh.poisson("y ~ g", data)
    found = bh.profile_intervals(fit, data, terms="g[b]", exponentiate=True).row(0)
    # Given the total, the events of b are binomial with odds of the rate ratio.
    assert found[1:] == pytest.approx((0, 0, np.expm1(CRITICAL / 2 / 1100)), rel=1e-6)


def test_a_profile_follows_the_boundary_of_the_possible_means():
    data = {
        "x": np.repeat([0.0, 1, 2], 10),
        "y": 1.0 * (np.arange(30) % 10 < np.repeat([3, 9, 8], 10)),
    }
    fit = bh.glm("y ~ x", data, "binomial", link="log")
    high = bh.profile_intervals(fit, data, 0.9999)["conf_high"][0]

    def deviance(slope):
        return -2 * stats.bernoulli.logpmf(data["y"], np.exp(high + slope * data["x"])).sum()

    least = optimize.minimize_scalar(deviance, bounds=(-1, -high / 2), options={"xatol": 1e-10})
    assert least.fun - fit.deviance == pytest.approx(stats.chi2.ppf(0.9999, 1), rel=1e-6)


def test_cutpoints_are_profiled_where_a_class_is_rare():
    data = {"y": np.repeat([1, 2, 3], [12, 1, 7]), "constant": np.ones(20)}
    with quietly():
        found = bh.profile_intervals(bh.ordinal("y ~ constant", data), data, terms=["1|2", "2|3"])
    for (_, _, *ends), below in zip(found.rows(), (12, 13), strict=True):
        at = stats.binom.logpmf(below, 20, [below / 20, *special.expit(ends)])
        assert_allclose(2 * (at[0] - at[1:]), CRITICAL, rtol=1e-6)


def test_a_profile_is_exponentiated_only_where_that_gives_a_ratio():
    with pytest.raises(bh.BetahatError, match="no ratio"):
        bh.profile_intervals(
            bh.glm("US ~ Age", SEATS, "binomial", link="probit"), SEATS, exponentiate=True
        )


@pytest.mark.parametrize("model", ["ols", "poisson", "ordinal"])
def test_nothing_is_tested_on_a_coefficient_with_too_few_clusters(model):
    data = mixed().with_columns(treated=pl.col("firm") == pl.col("firm").first())
    with quietly():
        small, fit = (
            bh.fit(formula, data, model, cluster="firm") for formula in ("s ~ x", "s ~ x + treated")
        )
    for kind in ("sequential", "II"):
        assert bh.anova(fit, kind=kind)["p_value"][:2].is_null().to_list() == [False, True]
    with pytest.warns(bh.BetahatWarning, match="one or two clusters"):
        effects = bh.marginal_effects(fit, data).tidy()
    assert (effects["std_error"].is_nan() == (effects["term"] == "treated")).all()
    assert np.isnan(bh.confounding(fit, data).crude_std_error).tolist() == [False, True]
    with pytest.raises(bh.BetahatError, match="clusters"):
        bh.anova(small, fit)
    with pytest.raises(bh.BetahatError, match="clusters"):
        bh.confidence_region(fit, "x", fit.terms[fit.terms.index("x") + 1])
