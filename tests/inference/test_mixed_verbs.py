"""The verbs on mixed models and smooths, against lmerTest, emmeans and mgcv."""

import html
from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly, r_answers, standard_table

import betahat as bh

R = r_answers("mixed_verbs")
TABLES = {name: pl.DataFrame(columns) for name, columns in R["tables"].items()}
TRIAL = TABLES["trial"]
SLOPES, SMOOTH = "y ~ arm + dose + x + (x | site)", "wave ~ dose + x + s(t)"
LOGIT = "event ~ x + dose + (1 | site)"
each_case = pytest.mark.parametrize("case", R["linear"], ids=lambda case: case["formula"])


@cache
def fitted(formula, table="trial"):
    family = {"family": "binomial"} if formula == LOGIT else {}
    return bh.fit(formula, TABLES[table], **family)


def assert_columns(table, expected, rtol=2e-5):
    for name, values in expected.items():
        assert_allclose(table[name], values, rtol=rtol, atol=1e-9, err_msg=name)


@each_case
@pytest.mark.parametrize("kind", ["I", "II", "III"])
def test_anova_is_lmertests(case, kind):
    table = bh.anova(fitted(case["formula"], case["table"]), kind=kind)
    assert_columns(table, case["anova"][kind], 1e-4)


def test_variety_is_judged_against_whole_plots():
    table = bh.anova(fitted(R["linear"][0]["formula"], "oats"), kind="III")
    assert (round(table["p_value"][0], 2), round(table["df_denominator"][0])) == (0.27, 10)


@each_case
def test_means_and_pairs_are_emmeans(case):
    data = TABLES[case["table"]].drop("site", "block", strict=False)
    found = bh.means(fitted(case["formula"], case["table"]), data, case["factor"])
    assert_columns(found.tidy(), case["means"])
    for adjust, expected in case["pairs"].items():
        assert_columns(found.pairs(adjust).tidy(), expected, 2e-4)


@each_case
def test_a_joint_test_is_lmertests(case):
    fit = fitted(case["formula"], case["table"])
    test = fit.test(*(f"{term} = 0" for term in fit.terms[1:4]))
    assert_allclose([test.statistic, test.df_residual, test.p_value], case["joint"], rtol=1e-4)


@each_case
def test_the_diagnostics_draw_lme4s_leverages(case):
    from matplotlib.figure import Figure

    axes = Figure().subplots(1, 4)
    bh.plot.diagnostics(fitted(case["formula"], case["table"]), TABLES[case["table"]], axes=axes)
    assert_allclose(axes[3].collections[0].get_offsets()[:, 0], case["hat"], rtol=1e-5)


def test_many_pairs_keep_their_own_intervals(monkeypatch):
    from betahat.inference.effects import multiplicity

    case = R["linear"][1]
    found = bh.means(fitted(case["formula"]), TRIAL, ["arm", "dose"]).pairs()
    exact = found.tidy()["conf_high"]
    monkeypatch.setattr(multiplicity, "_MOST_QUANTILES", 12)
    assert found.tidy()["df"].n_unique() > 12
    assert_allclose(found.tidy()["conf_high"], exact, rtol=1e-4)


def test_a_linear_effect_is_its_coefficient_with_its_df():
    fit, names = fitted(SLOPES), ["estimate", "std_error", "df", "p_value"]
    effect = bh.marginal_effects(fit, TRIAL).tidy().filter(term="x")
    assert_allclose(effect[names], fit.tidy().filter(term="x")[names], rtol=1e-6)


def test_under_a_link_averages_keep_each_rows_effects():
    fit = fitted(LOGIT)
    up, down = (fit.predict(TRIAL.with_columns(pl.col("x") + step)) for step in (1e-5, -1e-5))
    effects = bh.marginal_effects(fit, TRIAL)
    assert_allclose(effects.estimate[0], np.mean(up - down) / 2e-5, rtol=1e-6)
    assert "each row's own" in str(effects)
    at_first = fit.predict(TRIAL.with_columns(dose=pl.lit("d1"))).mean()
    assert_allclose(bh.means(fit, TRIAL, "dose", average="observed").estimate[0], at_first)
    typical = bh.means(fit, TRIAL, "dose", at={"x": 0})
    assert_allclose(typical.estimate[0], 1 / (1 + np.exp(-fit.coef[0])))
    assert "typical group" in str(typical)


def test_anova_and_means_of_a_gam_are_mgcvs():
    fit = fitted(SMOOTH)
    table = bh.anova(fit, kind="II")
    assert_allclose(table["statistic"], R["smooth"]["statistic"], rtol=1e-3)
    assert_allclose(table["p_value"][-1], fit.smooths()["p_value"][0])
    expected = {name: x for name, x in R["smooth"]["means"].items() if name != "df"}
    assert_columns(bh.means(fit, TRIAL, "dose").tidy(), expected, 1e-4)


def test_cross_validation_keeps_groups_whole():
    found = bh.cross_validate("y ~ x + (1 | site)", TRIAL, predictions=True)
    held = TRIAL.with_columns(found.predictions["fold", "predicted"])
    assert held.group_by("site").agg(pl.col("fold").n_unique())["fold"].max() == 1
    others, first = held.filter(pl.col("fold") != 1), held.filter(fold=1)
    expected = bh.mixed("y ~ x + (1 | site)", others).predict(first, population=True)
    assert_allclose(first["predicted"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "terms", ["(1 | block/variety)", "(1 | plot) + (1 | block)", "variety + (1 | variety:block)"]
)
def test_folds_are_of_the_outermost_factor(terms):
    oats = TABLES["oats"].with_columns(plot=pl.col("block") + pl.col("variety"))
    with quietly():
        found = bh.cross_validate(f"y ~ nitrogen + {terms}", oats)
    assert found.folds == "6, keeping each block whole"


def test_compare_ranks_them_beside_other_models():
    found = bh.compare("wave ~ s(t)", TRIAL, ["auto", "wave ~ t", "wave ~ t + (1 | site)"], folds=3)
    assert found.best == "gam" and not found.failures
    assert found.results["baseline"].formula == "wave ~ 1"
    assert set(bh.compare("y ~ x + (1 | site)", TRIAL, folds=3).results) == {"mixed", "baseline"}


@pytest.mark.parametrize("formula", [SLOPES, SMOOTH])
def test_what_does_not_apply_is_refused(formula):
    with pytest.raises(bh.BetahatError, match="random effects or smooths"):
        bh.bootstrap(fitted(formula), TRIAL)
    with pytest.raises(bh.BetahatError, match="compare"):
        bh.select(formula, TRIAL)


def grouped(seed, family="gaussian", fault=None):
    rng = np.random.default_rng(seed)
    g, x = np.arange(600) // 6, rng.normal(size=600)
    eta = 0.5 * x + 0.7 * rng.normal(size=100)[g] + 0.5 * x**2 * (fault == "curvature")
    if family == "poisson":
        y = rng.poisson(np.exp(eta + rng.normal(size=600) * (fault == "overdispersion")))
    else:
        y = eta + rng.normal(size=600) * np.exp(0.5 * x * (fault == "unequal_variance"))
        y[7] += 9 * (fault == "outliers")
    return {"y": y, "x": x, "g": g}


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *(("gaussian", fault) for fault in (None, "curvature", "unequal_variance", "outliers")),
        *(("poisson", fault) for fault in (None, "overdispersion")),
    ],
)
def test_check_finds_a_fault_only_where_there_is_one(family, fault):
    data = grouped(0, family, fault)
    kinds = bh.check(bh.mixed("y ~ x + (1 | g)", data, family), data).kinds
    assert fault in kinds if fault else not kinds


def test_a_report_has_the_variances_and_smooths():
    page = html.unescape(bh.report(fitted("y ~ x + s(t) + (1 | site)"), TRIAL).html)
    assert all(words in page for words in ("edf", "std_dev", "random effects"))
    assert "s(t)[1]" not in page and "left out" not in page


def test_a_report_draws_the_groups_and_says_what_rests_on_them():
    page = html.unescape(bh.report(fitted(LOGIT), TRIAL).html)
    for words in ("Intercept by site", "Effect on", "each row's own", "known level of 'site'"):
        assert words in page
    assert "+inf" not in page and "left out" not in page


@pytest.mark.parametrize("formula", [SLOPES, LOGIT])
def test_averages_are_not_given_for_single_levels(formula):
    with pytest.raises(bh.BetahatError, match="random_effects"):
        bh.marginal_effects(fitted(formula), TRIAL, by="site")
    with pytest.raises(bh.BetahatError, match="random_effects"):
        bh.means(fitted(formula), TRIAL, "dose", by="site", average="observed")
    assert bh.marginal_effects(fitted(formula), TRIAL, by="arm").tidy()["arm"].n_unique() == 3


def test_an_evaluation_says_whether_the_levels_are_known():
    data = standard_table("sleepstudy")
    fit = bh.mixed("reaction ~ days + (1 | subject)", data[:100])
    (new,), (known, some) = (bh.evaluate(fit, data[start:]).notes for start in (100, 90))
    assert new == some and "'subject' is new in 80 rows" in new
    assert "each known level" in known


@pytest.mark.parametrize("kind", ["I", "II", "III"])
def test_weights_leave_the_hypotheses_as_in_lmertest(kind):
    data = TRIAL.with_columns(w=(3 * pl.col("t")).exp())
    fit = bh.mixed("y ~ arm * dose + (1 | site)", data, weights="w")
    assert_allclose(bh.anova(fit, kind=kind)["statistic"], R["weighted"][kind], rtol=1e-5)


def test_z_tests_on_few_groups_come_with_a_caution():
    assert "With only 14 levels of 'site'" in str(fitted(LOGIT))
    assert "With only" not in str(fitted(SLOPES))
    assert not bh.mixed("y ~ x + (1 | g)", grouped(0, "poisson"), "poisson").notes


@pytest.mark.parametrize(
    "verb",
    [
        lambda fit, data, **options: fit.predict(data, **options),
        lambda fit, data, **options: fit.predict_interval(data, "prediction", **options),
        lambda fit, data, **options: fit.augment(data, **options),
        lambda fit, data, **options: fit.residuals(data, **options),
        bh.evaluate,
    ],
)
def test_a_new_group_is_refused_only_on_request(verb):
    data = standard_table("sleepstudy").with_columns(later=pl.col("days") > 4)
    fit = bh.mixed("reaction ~ days + (1 | subject:later)", data[:175])
    verb(fit, data[:175], unseen="error")
    verb(fit, data)
    verb(fit, data, unseen="missing")
    level = f"{data['subject'][175]}:True"  # both values are known, but not together
    with pytest.raises(bh.BetahatError, match=f"'subject:later'.*level '{level}' in row 176"):
        verb(fit, data, unseen="error")


def test_a_population_prediction_has_no_group_to_refuse():
    data = standard_table("sleepstudy")
    fit = bh.mixed("reaction ~ days + (1 | subject)", data[:100])
    expected = fit.predict(data[100:])
    assert_allclose(fit.predict(data[100:], unseen="missing"), expected, equal_nan=False)
    found = fit.predict_interval(data[100:], "prediction", population=True, unseen="error")
    assert_allclose(found["estimate"], expected)


@pytest.mark.parametrize("kind", ["II", "III"])
def test_with_aliased_columns_anova_names_a_kind_that_works(kind):
    with quietly():
        fit = bh.mixed("y ~ dose + x + I(2 * x) + (1 | site)", TRIAL)
    with pytest.raises(bh.BetahatError, match="use kind='I'"):
        bh.anova(fit, kind=kind)
    assert bh.anova(fit, kind="I")["df"].to_list()[1:] == [1, 0]


def test_a_weighted_intraclass_correlation_says_whose_it_is():
    fit = bh.mixed("y ~ x + (1 | site)", TRIAL.with_columns(w=pl.lit(4.0)), weights="w")
    assert "for rows of weight 1" in str(fit)
    assert "weight" not in str(fitted("y ~ x + (1 | site)"))


def test_compare_says_where_a_list_of_formulas_goes():
    with pytest.raises(bh.BetahatError, match="as models="):
        bh.compare(["y ~ x", "y ~ x + (1 | site)"], TRIAL)


def test_contributions_name_a_random_slope_without_an_intercept():
    found = fitted("y ~ x + (1 | site) + (0 + x | site)").contributions(TRIAL)
    assert found.columns[-2:] == ["(1 | site)", "(0 + x | site)"]
