"""Mixed models give the answers of lme4, lmerTest and glmmTMB on their standard tables."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import quietly, r_answers, standard_table

import betahat as bh

R = r_answers("mixed")
CASES = R["fits"]


def having(figure):
    return pytest.mark.parametrize("name", [name for name in CASES if CASES[name].get(figure)])


@cache
def fitted(name):
    case = CASES[name]
    with quietly():
        return bh.mixed(case["formula"], rows_of(name), **case["options"])


def rows_of(name):
    return standard_table(CASES[name]["table"])


def assert_same_p_values(ours, theirs):
    assert_allclose(np.log(ours + 1e-300), np.log(np.add(theirs, 1e-300)), 1e-3, 1e-4)


def grouping(name):
    """Spell a grouping as both do: lme4 has `cask:batch`, and `subject.1` for a second term."""
    return frozenset(name.split(".")[0].split(":"))


def effect(name):
    return name.replace("(Intercept)", "Intercept").replace("[", "").replace("]", "")


def assert_same_fit(fit, case):
    table = fit.tidy()
    assert_allclose(table["std_error"], case["std_error"], 1e-4)
    assert_allclose((fit.coef - case["estimate"]) / fit.std_error, 0, atol=1e-4)
    assert_same_p_values(table["p_value"], case["p_value"])
    for figure in ("log_likelihood", "aic", "bic"):
        assert getattr(fit, figure) == pytest.approx(case[figure], abs=1e-5), figure


@having("estimate")
def test_fixed_effects_and_likelihood(name):
    assert_same_fit(fitted(name), CASES[name])


@having("glmer")
def test_glmer_agrees_as_well(name):
    assert_same_fit(fitted(name), CASES[name]["glmer"])


@having("df")
def test_satterthwaite_degrees_of_freedom(name):
    assert_allclose(fitted(name).tidy()["df"], CASES[name]["df"], 1e-4)
    assert fitted(name).sigma == pytest.approx(CASES[name]["sigma"], rel=1e-5)


@having("random")
def test_variances(name):
    ours = {
        (grouping(row["group"]), effect(row["term"])): row
        for row in fitted(name).variances().iter_rows(named=True)
        if row["group"] != "Residual"
    }
    for term in CASES[name]["random"]:
        rows = [ours.pop((grouping(term["group"]), effect(each))) for each in term["terms"]]
        assert_allclose([row["std_dev"] for row in rows], term["std_dev"], 1e-4)
        pairs = zip(*np.triu_indices(len(rows), 1), strict=True)
        correlations = [rows[later]["correlations"][earlier] for earlier, later in pairs]
        assert_allclose(correlations, term["correlations"], atol=1e-4)
    assert not ours


@having("profile")
def test_profile_intervals(name):
    with quietly():  # lme4 profiles the full likelihood, whatever the fit's method
        fit = bh.mixed(CASES[name]["formula"], rows_of(name), method="ML")
    table = fit.variances(rows_of(name))
    ours = sorted(table.select("conf_low", "conf_high").rows())
    theirs = [row for row in CASES[name]["profile"] if not row["_row"].startswith("cor_")]
    theirs = np.array(sorted((row["2.5 %"], row["97.5 %"]) for row in theirs), float)
    given = ~np.isnan(theirs)  # lme4's profile can fail beside a variance of zero
    assert_allclose(np.array(ours)[given], theirs[given], 1e-3)
    assert np.isfinite(ours).all()


@pytest.mark.parametrize("name", ["slopes", "uncorrelated", "crossed", "weighted", "trials"])
def test_random_effects(name):
    theirs = CASES[name].get("glmer", CASES[name])["effects"]
    ours = {
        (row["group"], str(row["level"]), effect(row["term"])): (row["estimate"], row["std_error"])
        for row in fitted(name).random_effects().iter_rows(named=True)
    }
    keys = list(zip(theirs["group"], theirs["level"], map(effect, theirs["term"]), strict=True))
    assert set(keys) == set(ours)
    estimates, errors = np.array([ours[key] for key in keys]).T
    assert_allclose(errors, theirs["std_error"], 1e-4)
    assert_allclose((estimates - theirs["estimate"]) / errors, 0, atol=1e-4)


@having("fitted")
def test_predictions(name):
    fit, head = fitted(name), rows_of(name)[:12]
    assert_allclose(fit.predict(head), CASES[name]["fitted"], 1e-4, 1e-5)
    assert_allclose(fit.predict(head, population=True), CASES[name]["population"], 1e-4, 1e-5)


@having("anova_2")
@pytest.mark.parametrize("kind", [2, 3])
def test_anova(name, kind):
    theirs = CASES[name][f"anova_{kind}"]
    table = bh.anova(fitted(name), data=rows_of(name), kind="I" * kind)
    for figure in ("statistic", "df", "df_denominator"):
        assert_allclose(table[figure], theirs[figure], 1e-3, err_msg=figure)
    assert_same_p_values(table["p_value"], theirs["p_value"])


def test_varieties_of_oats_are_tested_between_plots():
    means = bh.means(fitted("split_plot"), rows_of("split_plot"), "variety")
    columns = {"estimate": "emmean", "std_error": "SE", "df": "df", "conf_low": "lower.CL"}
    for ours, theirs in columns.items():
        assert_allclose(means.tidy()[ours], [row[theirs] for row in R["means"]], 1e-5)
    assert_allclose(means.pairs().tidy()["p_value"], [row["p.value"] for row in R["pairs"]], 1e-4)


def test_fits_are_compared_by_maximum_likelihood():
    rows = standard_table("sleepstudy")
    intercepts = bh.mixed("reaction ~ days + (1 | subject)", rows)
    last = bh.anova(intercepts, fitted("slopes"), data=rows).row(-1, named=True)
    for figure, value in R["likelihood_ratio"].items():
        assert last[figure] == pytest.approx(value, rel=1e-4), figure


def test_the_higher_of_two_peaks_is_found():
    """These are bills from mosaicData's Utilities, and the likelihood is lme4's."""
    bills = [45.95, 17.43, 96.76, 79.32, 98.9, 84.8, 77.97, 63.58, 53.35, 32.95, 29.32]
    rows = {
        "bill": [*bills, 105.94, 152.2, 114.02, 95.22],
        "note": [0, 1, 2, 3, 4, 5, 5, 5, 5, 6, 6, 7, 8, 9, 10],
        "month": [3, 6, 7, 6, 9, 2, 3, 4, 5, 6, 7, 8, 12, 2, 4],
        "day": [25, 26, 27, 26, 25, 26, 27, 27, 27, 25, 27, 28, 30, 28, 27],
    }
    fit = bh.mixed("bill ~ month + day + (1 | note)", rows, method="ML")
    assert fit.log_likelihood == pytest.approx(-66.0729527)
