"""Event studies and dose-response curves draw R's numbers, however the model is written."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support import HERE, quietly, r_answers

import betahat as bh

PANEL = pl.read_csv(HERE / "data" / "panel.csv")
WORDS = ["ten", "nine", "eight", "seven", "six", "five", "four", "three", "two", "one", "none"]
STATES = pl.read_csv(HERE.parent / "examples" / "data" / "castle.csv").with_columns(
    law=pl.col("adopted").sign(),
    group=pl.when(pl.col("adopted") > 0).then(pl.lit("with")).otherwise(pl.lit("none")),
    quarter=pl.format("{}Q4", "year"),
    time=pl.col("year") - 2006,
    since=pl.when(pl.col("adopted") > 0).then(pl.col("year") - 2006).otherwise(-1000),
    word=(pl.col("year") - 2000).replace_strict(
        dict(enumerate(WORDS)), return_dtype=pl.Enum(WORDS)
    ),
)
COHORT = STATES.filter(pl.col("adopted").is_in([0, 2007]))


def drawn(plot, *args, **options):
    ax = Figure().add_subplot()
    plot(*args, ax=ax, **options)
    return ax


def study(terms, data=COHORT):
    with quietly():
        return bh.ols(f"log(homicide) ~ {terms}", data, cluster="state")


@pytest.mark.parametrize(
    ("terms", "term", "reference"),
    [
        ("law:C(year, ref=2005) | state + year", "law:C(year)", None),
        ("law:C(year, ref=2001) | state + year", "year:law", 2005),
        ("law:C(time) | state + year", "law:C(time)", None),
        ("group:C(time) | state + year", "group:time", None),
        ("law:word | state + year", "law:word", "five"),
        (
            f"law:C(factor(word, levels=c{tuple(WORDS)}), ref='five') | state + year",
            "law:word",
            None,
        ),
        ("law:C(quarter, ref='2005Q4') | state + year", "law:quarter", None),
        ("C(since, ref=-1) | state + year", "since", None),
        ("law:C(cut(time, seq(-7, 4)), ref='(-2,-1]') | state + year", "law:time", None),
    ],
)
def test_an_event_study_is_fixests(terms, term, reference):
    ax = drawn(bh.plot.event_study, study(terms), term, reference=reference)
    expected = np.insert(r_answers("relative_effects")["study"], 5, 0.0, axis=0)
    assert_allclose(ax.lines[2].get_ydata()[-11:], expected[:, 0], atol=1e-9)
    assert np.all(np.diff(ax.lines[2].get_xdata()) > 0)
    bars = np.array(ax.collections[0].get_segments()[-11:])
    assert_allclose(bars[:, :, 1], expected[:, 1:], atol=1e-9)
    assert ax.get_xlim()[0] > -20


def test_an_event_study_does_not_depend_on_contrasts():
    ax = drawn(bh.plot.event_study, study("C(group, sum) * C(time, sum)"), "group:time")
    expected = np.insert(r_answers("relative_effects")["study"], 5, 0.0, axis=0)
    assert_allclose(ax.lines[2].get_ydata(), expected[:, 0], atol=1e-9)


def test_a_period_without_treated_rows_is_named_and_not_drawn():
    fit = study("law:C(time) | state + year", COHORT.filter(pl.col("since") != 2))
    ax = drawn(bh.plot.event_study, fit, "law:time")
    assert np.flatnonzero(np.isnan(ax.lines[2].get_ydata())).tolist() == [8]
    assert "No estimate for '2'" in ax.texts[0].get_text().replace("\n", " ")
    with pytest.raises(bh.BetahatError, match="determines no period"):
        drawn(bh.plot.event_study, fit, "law:time", reference=2)


@pytest.mark.parametrize("coding", ["treatment", "sum"])
def test_a_separated_period_leaves_the_others(coding):
    data = PANEL.with_columns(pl.col("k") * (pl.col("g") != "c"))
    with quietly():
        fit = bh.poisson(f"k ~ C(g, {coding})", data)
    a, b = (data.filter(g=level)["k"].mean() for level in "ab")
    points = drawn(bh.plot.event_study, fit, "g").lines[2].get_ydata()
    assert_allclose(points, [0, np.log(b / a), np.nan], atol=1e-7)


@pytest.mark.parametrize("coding", ["treatment", "sum"])
def test_a_period_with_one_class_has_no_odds_between_the_others(coding):
    data = PANEL.with_columns(pl.when(g="c").then(1).otherwise(pl.col("k").clip(0, 2)).alias("k"))
    with quietly():
        fit = bh.multinomial(f"k ~ C(g, {coding})", data)
    a, b = (np.log(np.bincount(data.filter(g=level)["k"])) for level in "ab")
    points = [line.get_ydata() for line in drawn(bh.plot.event_study, fit, "g").lines[2:4]]
    assert_allclose(points, [[0, x, np.nan] for x in (b - a)[1:] - (b - a)[0]], atol=1e-7)


def test_no_period_has_an_effect_beside_a_term_that_separates_every_row():
    data = {"y": np.arange(12) % 2, "h": np.arange(12) % 2, "g": np.repeat(list("abc"), 4)}
    with quietly():
        fit = bh.logit("y ~ h + g", data)
    assert bh.plot.terms(fit, data).axes[1].texts[0].get_text() == "no estimate: separated"
    with pytest.raises(bh.BetahatError, match="determines no period"):
        drawn(bh.plot.event_study, fit, "g")


def test_a_wider_interaction_is_named():
    ax = drawn(bh.plot.event_study, study("law * C(time)"), "time")
    assert "also depend on 'law:C(time)'" in " ".join(ax.texts[0].get_text().split())


def test_pooled_levels_share_one_fitted_curve():
    rare = pl.when(pl.int_range(pl.len()) < 12).then(pl.format("r{}", pl.int_range(pl.len()) % 6))
    data = PANEL.with_columns(g=rare.otherwise("g"))
    with quietly():
        ax = drawn(bh.plot.fitted, bh.ols("y ~ x + g", data, lump=5), data)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b", "c", "(other)"]


def test_a_trend_that_is_not_identified_is_refused():
    treated = STATES.filter(law=1).with_columns(since=pl.col("year") - pl.col("adopted"))
    with pytest.raises(bh.BetahatError, match="never"):
        drawn(bh.plot.event_study, study("C(since, ref=-1) | state + year", treated), "since")


@pytest.mark.parametrize(
    ("terms", "term", "options", "message"),
    [
        ("law:C(time) | state", "law", {}, "does not name one term"),
        ("law:C(time) | state", "law:time", {"reference": 9}, "is no period"),
        ("law:C(time) | state", "law:time", {"exponentiate": True}, "geometric means"),
        ("law:C(word, ref='five') | state", "law:word", {}, "does not say where"),
        ("C(adopted):C(time)", "adopted:time", {}, "one treatment"),
    ],
)
def test_event_study_refusals(terms, term, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        drawn(bh.plot.event_study, study(terms, STATES), term, **options)


@pytest.mark.parametrize(
    ("case", "model", "formula", "tolerance"),
    [
        ("spline", "logit", "b ~ ns(x, df=3) + z", 1e-6),
        ("smooth", bh.spec("gam", family="poisson"), "k ~ s(x) + z", 1e-3),
    ],
)
def test_a_dose_response_curve_is_rs(case, model, formula, tolerance):
    ax = drawn(bh.plot.dose_response, bh.fit(formula, PANEL, model), PANEL, "x", reference=1)
    doses, ratios = ax.lines[2].get_data()
    outline = ax.collections[0].get_paths()[0].vertices
    for place, expected in zip((0, -1), r_answers("relative_effects")[case], strict=True):
        band = outline[outline[:, 0] == doses[place], 1]
        assert_allclose([ratios[place], band.min(), band.max()], expected, rtol=tolerance)
    assert_allclose(outline[outline[:, 0] == 1, 1], 1)
    assert ax.get_yscale() == "log"


def test_each_level_is_relative_to_its_own_value_at_the_reference():
    with quietly():
        fit = bh.poisson("k ~ x:g + g + offset(log(w)) | firm", PANEL)
        ax = drawn(bh.plot.dose_response, fit, PANEL, "x", reference=0.5)
    for level, line in zip("abc", ax.lines[2:5], strict=True):
        doses, ratios = line.get_data()
        inside, slope = np.isfinite(ratios), fit[f"x:g[{level}]"]["estimate"]
        assert inside.sum() > 100
        assert_allclose(np.log(ratios[inside]), slope * (doses[inside] - 0.5), atol=1e-10)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ("g", {}, "is a factor"),
        ("x", {"reference": 99}, "within the range"),
        ("x", {"reference": "low"}, "within the range"),
        ("x", {"exponentiate": True}, "no ratio"),
        ("founded", {}, "no finite curve"),
    ],
)
def test_dose_response_refusals(x, options, message):
    with quietly(), pytest.raises(bh.BetahatError, match=message):
        drawn(
            bh.plot.dose_response, bh.ols("y ~ x + g + founded | firm", PANEL), PANEL, x, **options
        )


def test_a_date_can_be_the_reference():
    data = PANEL.with_columns(day=pl.date("year", 1, 1))
    fit = bh.poisson("k ~ day", data)
    ax = drawn(bh.plot.dose_response, fit, data, "day", reference="2007-01-01")
    assert_allclose(ax.lines[2].get_ydata()[-1], np.exp(365 * fit["day"]["estimate"]))


def test_a_curve_stands_beside_a_term_that_separates_ordered_classes():
    data = PANEL.with_columns(pl.col("k").clip(0, 2), top=(pl.col("k") > 4).cast(int))
    with quietly():
        fit = bh.ordinal("k ~ x + top", data)
    doses, ratios = drawn(bh.plot.dose_response, fit, data, "x", reference=0).lines[2].get_data()
    assert_allclose(np.log(ratios), fit["x"]["estimate"] * doses, atol=1e-10)
    assert "separated" in bh.plot.terms(fit, data).axes[1].texts[0].get_text()


@pytest.mark.parametrize("lone", [False, True])
def test_a_dose_response_says_why_its_band_stops(lone):
    rng, place = np.random.default_rng(0), np.arange(600)
    site = np.where(lone & (place >= 450), 0, place % 30)  # one site gave all the high doses
    data = {"dose": place / 60, "site": site, "y": rng.normal(size=600)}
    with quietly():
        fit = bh.ols("y ~ ns(dose, df=5)", data, cluster="site")
        ax = drawn(bh.plot.dose_response, fit, data, "dose")
    assert ("rest on too few clusters" in " ".join(ax.texts[0].get_text().split())) == lone
