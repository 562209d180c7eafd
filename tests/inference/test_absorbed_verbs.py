"""Selection, means and plots under absorbed effects, against R's fits with indicators."""

import re

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support import in_batches, quietly, r_answers

import betahat as bh

R = r_answers("verbs")
PANEL = pl.DataFrame(R["panel"])


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "y ~ x * g + z * g + u | firm + year", {"weights": "w"}),
        ("poisson", "k ~ x * g + z + u | firm + year", {}),
        ("logit", "case ~ x + g + z + u | firm", {}),  # conditional, as clogit
    ],
)
@pytest.mark.parametrize("data", [PANEL, in_batches(PANEL, 30)], ids=["frame", "batches"])
def test_selection_takes_the_steps_that_r_does(model, formula, options, data):
    with quietly():
        path = bh.selection_path(formula, data, model, **options)
    expected, steps = R["selection"][model], path.tidy()
    assert steps["term"].to_list()[1:] == expected["terms"]
    assert_allclose(steps["aic"], expected["aic"], rtol=1e-8)
    assert path.fit.formula.endswith(formula[formula.index("|") :])


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_selection_by_bic_counts_only_the_rows_that_the_effects_leave(model, response):
    singletons = PANEL.head(40).with_columns(firm=100 + pl.int_range(40))
    data = pl.concat([PANEL, singletons]).with_columns(size=pl.col("firm") / 7)
    with pytest.warns(bh.BetahatWarning, match="40 singletons") as warned:
        path = bh.selection_path(f"{response} ~ size + x + z | firm", data, model, criterion="bic")
    assert len(warned) == 1
    assert path.tidy()["term"].to_list() == [None, "size", "z"]  # the effects explain size
    with quietly():
        refits = [bh.fit(f"{response} ~ {x} | firm", data, model) for x in ("x + z", "x + z", "x")]
    assert_allclose(path.tidy()["bic"], [fit.bic for fit in refits], rtol=1e-9)


def test_selection_can_start_and_end_with_the_effects_alone():
    assert bh.select("y ~ z + u | firm", PANEL, criterion="bic").formula == "y ~ 1 | firm"
    assert bh.select("y ~ z + x | firm", PANEL, direction="forward").formula == "y ~ x | firm"


def test_a_selection_that_would_use_up_what_the_effects_leave_is_refused():
    rng = np.random.default_rng(0)
    data = {"firm": np.arange(40) // 2, **{f"x{k}": rng.normal(size=40) for k in range(26)}}
    with pytest.raises(bh.BetahatError, match="heading for an exact fit"):
        bh.select("x0 ~ . | firm", data, direction="forward")


@pytest.mark.parametrize("option", ["cluster", "groups"])
def test_cross_validation_says_that_whole_levels_were_held_out(option):
    with quietly(), pytest.raises(bh.BetahatError, match="holds out each 'firm' whole"):
        bh.cross_validate("y ~ x | firm", PANEL, **{option: "firm"})


@pytest.mark.parametrize(
    ("case", "response", "options"),
    [
        ("classical", "y", {"weights": "w"}),
        ("HC1", "y", {"weights": "w", "vcov": "HC1"}),
        ("team", "y", {"weights": "w", "cluster": "team"}),
        ("poisson", "k", {"model": "poisson"}),
    ],
)
@pytest.mark.parametrize("data", [PANEL, in_batches(PANEL, 30)], ids=["frame", "batches"])
def test_means_are_those_of_emmeans_with_indicators(case, response, options, data):
    with quietly():
        found = bh.means(bh.fit(f"{response} ~ x * g | firm + year", data, **options), data, "g")
    values = found.estimate, found.std_error, found.pairs().estimate, found.pairs().std_error
    assert_allclose(values, list(R["absorbed"][case].values()), rtol=1e-7)


@pytest.mark.parametrize("by", [None, "year"])
@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_observed_means_are_those_of_a_fit_with_indicators(model, response, by):
    def means(effects):
        fit = bh.fit(f"{response} ~ x * g {effects}", PANEL, model, vcov="HC1")
        found = bh.means(fit, PANEL, "g", by=by, average="observed")
        pairs = found.pairs(scale="difference")
        return found.estimate, found.std_error, pairs.estimate, pairs.std_error

    assert_allclose(means("| firm + year"), means("+ C(firm) + C(year)"), rtol=1e-7)


@pytest.mark.parametrize("average", ["balanced", "observed"])
def test_separation_leaves_the_other_means_as_a_fit_with_indicators_has_them(average):
    data = PANEL.with_columns(k=pl.col("k") * (pl.col("g") != "a"))

    def means(effects):
        with quietly():
            fit = bh.poisson(f"k ~ x + g {effects}", data, vcov="HC0")
            found = bh.means(fit, data, "g", average=average)
        return found.estimate, found.std_error

    estimate, std_error = found = means("| firm")
    assert estimate[0] == 0 and np.isfinite(std_error).tolist() == [False, True, True]
    assert_allclose(found, means("+ C(firm)"), rtol=1e-6)


@pytest.mark.parametrize("cluster", ["firm", ["team", "year"]])
def test_clusters_that_hold_whole_levels_give_errors_to_pairs_alone(cluster):
    with quietly():
        fit = bh.ols("y ~ x + g | firm", PANEL, cluster=cluster)
    with pytest.warns(bh.BetahatWarning, match="average fixed effect"):
        found = bh.means(fit, PANEL, "g")
    assert np.isfinite(found.estimate).all() and np.isnan(found.std_error).all()
    assert_allclose(found.pairs(control="a").std_error, fit.std_error[1:])


@pytest.mark.parametrize("formula", ["y ~ x + g | firm + sector:year", "y ~ x + g + sector | firm"])
def test_effects_with_no_balanced_average_are_averaged_over_the_rows(formula):
    data = PANEL.with_columns(sector=pl.col("firm") // 8)
    with quietly():
        fit = bh.ols(formula, data)
        found, observed = (bh.means(fit, data, "g", average=x) for x in ("balanced", "observed"))
        used = ~np.isnan(fit.predict(data))
        expected = [fit.predict(data.with_columns(g=pl.lit(g)))[used].mean() for g in "abc"]
    assert_allclose(found.estimate, expected)
    assert_allclose(found.std_error, observed.std_error)
    assert "as in the rows" in str(found)


@pytest.mark.parametrize(
    ("terms", "given"),
    [
        ("x + g * C(year)", {"factors": "g"}),
        ("x + g + large", {"factors": "g"}),
        ("g * large", {"factors": "g", "by": "large"}),
        ("large * late", {"factors": "late", "by": "large"}),
        ("g * sector + large", {"factors": "sector"}),
    ],
)
@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_levels_are_nested_in_the_factors_that_they_absorb(terms, given, model, response):
    firm = pl.col("firm")
    data = PANEL.with_columns(large=firm > 15, late=pl.col("year") > 4, sector=firm % 2)

    def means(effects):
        with quietly():
            fit = bh.fit(f"{response} ~ {terms} {effects}", data, model, vcov="HC0")
        found = bh.means(fit, in_batches(data, 50), **given)
        return np.hstack([found.estimate, found.std_error, found.pairs().std_error])

    expected = means("+ C(firm) + C(year)")
    assert_allclose(means("| firm + year"), expected, rtol=1e-6, equal_nan=False)


def test_a_mean_at_one_level_of_an_absorbed_factor_is_over_the_levels_in_it():
    data = PANEL.with_columns(large=pl.col("firm") > 15)
    with quietly():
        fit = bh.ols("y ~ g * large | firm", data)
    found = bh.means(fit, data, "g", at={"large": True})
    assert_allclose(found.estimate, bh.means(fit, data, "g", by="large").estimate[3:])
    assert "equally within large" in str(found)


def test_the_curve_of_one_level_names_that_level():
    fit, ax = bh.ols("y ~ x:C(firm) | firm", PANEL), Figure().add_subplot()
    bh.plot.fitted(fit, PANEL, ax=ax)
    firm = int(re.search(r"firm\s=\s(\d+)", ax.texts[0].get_text())[1])
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, fit.predict({"x": grid, "firm": np.full(len(grid), firm)}))


def test_the_mean_of_a_fit_with_no_terms_has_the_error_of_a_mean():
    fit = bh.ols("y ~ 1 | firm", PANEL)
    found = bh.means(fit, PANEL, average="observed")
    assert_allclose(found.estimate, PANEL["y"].mean())
    assert_allclose(found.std_error, fit.sigma / len(PANEL) ** 0.5)


def test_means_refuse_other_rows_and_to_set_an_absorbed_factor():
    fit = bh.ols("y ~ g + x:C(year) | firm + year", PANEL)
    with pytest.raises(bh.BetahatError, match="fitted on"):
        bh.means(fit, PANEL.head(50), "g")
    for given in ({"factors": "firm"}, {"factors": "C(year)"}, {"at": {"year": 2}}):
        with pytest.raises(bh.BetahatError, match="cannot set"):
            bh.means(fit, PANEL, **given)
    with pytest.raises(bh.BetahatError, match="are absorbed"):
        bh.plot.fitted(fit, PANEL, "x", by="firm")


def leverage_panel(fit, data):
    axes = Figure().subplots(1, 4)
    bh.plot.diagnostics(fit, data, axes=axes)
    return axes[3].collections[0].get_offsets().T


@pytest.mark.parametrize(
    ("model", "response", "options"), [("ols", "y", {"weights": "w"}), ("poisson", "k", {})]
)
def test_diagnostics_have_rs_leverages_with_indicators(model, response, options):
    fit = bh.fit(f"{response} ~ x + g | firm", PANEL, model, **options)
    expected = R["absorbed"][f"{model}_influence"]
    assert_allclose(leverage_panel(fit, PANEL), list(expected.values()), rtol=1e-6)


def test_leverages_of_two_factors_are_exact_if_balanced_and_otherwise_close():
    balanced = PANEL.filter(pl.len().over("firm") == 6)
    for data, tolerance in ((balanced, 1e-8), (PANEL, 0.05)):
        expected = bh.ols("y ~ x + C(firm) + C(year)", data).augment(data)["hat"]
        found = leverage_panel(bh.ols("y ~ x | firm + year", data), data)[0]
        assert_allclose(found, expected, rtol=tolerance)


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_the_fitted_curve_and_its_points_are_at_the_median_effect(model, response):
    fit, ax = bh.fit(f"{response} ~ x | firm + year", PANEL, model), Figure().add_subplot()
    bh.plot.fitted(fit, PANEL, ax=ax)
    link, inverse = (np.log, np.exp) if model == "poisson" else (np.asarray, np.asarray)
    x, y, slope = PANEL["x"].to_numpy(), PANEL[response].to_numpy(), fit.coef[0]
    effects = link(fit.predict(PANEL)) - slope * x
    median = np.quantile(effects, 0.5, method="inverted_cdf")
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, inverse(median + slope * grid))
    moved = y * np.exp(median - effects) if model == "poisson" else y + median - effects
    assert_allclose(ax.collections[0].get_offsets()[:, 1], moved)
    band = ax.collections[1].get_paths()[0].vertices
    ends = link(np.unique(band[band[:, 0] == x.max(), 1]))
    margin = (fit["x"]["conf_high"] - slope) * (x.max() - x.mean())
    assert_allclose(ends, median + slope * x.max() + np.array([-margin, margin]))


def test_a_conditional_logit_is_never_told_to_give_its_strata_as_terms():
    with quietly():
        fit = bh.logit("case ~ x + g | firm", PANEL)
    assert "as terms" not in str(bh.check(fit, PANEL))
    for verb in (bh.means, bh.marginal_effects, bh.plot.fitted, bh.plot.diagnostics):
        with pytest.raises(bh.BetahatError, match="would bias the fit"):
            verb(fit, PANEL)
