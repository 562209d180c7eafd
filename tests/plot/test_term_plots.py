"""The curves of terms and the plot of random effects draw the fit's own numbers."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import quietly, standard_table

import betahat as bh

AUTO = bh.example("auto")


def curves(ax):
    return [line.get_xydata().T for line in ax.lines[1:]]  # the first marks zero


def points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def test_a_line_with_its_band_and_partial_residuals():
    fit = bh.ols("mpg ~ weight + year", AUTO)
    ax, row = bh.plot.terms(fit, AUTO).axes[0], fit.tidy().row(1, named=True)
    ((x, y),), weight = curves(ax), AUTO["weight"].to_numpy()
    assert_allclose(y, row["estimate"] * (x - weight.mean()), atol=1e-10)
    residuals = AUTO["mpg"].to_numpy() - fit.predict(AUTO)
    assert_allclose(points(ax)[1], row["estimate"] * (weight - weight.mean()) + residuals)
    at, edge = ax.collections[1].get_paths()[0].vertices.T
    margin = stats.t.ppf(0.975, len(AUTO) - 3) * row["std_error"] * np.abs(at - weight.mean())
    assert_allclose(np.abs(edge - np.interp(at, x, y)), margin, atol=1e-10)


def test_the_picture_does_not_depend_on_how_a_curve_is_spelled():
    spellings = "poly(weight, 2) + C(origin, sum)", "weight + I(weight^2) + C(origin, ref=2)"
    first, second = (bh.plot.terms(bh.ols(f"mpg ~ {x}", AUTO), AUTO).axes for x in spellings)
    for one, other in zip(first, second, strict=True):
        assert_allclose(curves(one), curves(other), atol=1e-9)


def test_each_level_of_an_interaction_has_a_curve_over_its_own_range():
    fit = bh.poisson("cylinders ~ weight * C(origin)", AUTO)
    (ax,) = bh.plot.terms(fit, AUTO).axes
    for origin, (x, y) in enumerate(curves(ax), 1):
        x, y, own = x[np.isfinite(y)], y[np.isfinite(y)], AUTO.filter(origin=origin)["weight"]
        assert (x[0], x[-1]) == (own.min(), own.max())
        predicted = fit.predict({"weight": x, "origin": np.full(len(x), origin)})
        assert_allclose(y, np.log(predicted) - np.log(fit.predict(AUTO)).mean(), atol=1e-10)


def test_the_binned_residuals_of_two_classes_show_a_missing_bend():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 4000)
    data = {"x": x, "y": rng.logistic(size=4000) < x + 1.5 * (x**2 - 1 / 3)}
    at, found = points(bh.plot.terms(bh.logit("y ~ x", data), data).axes[0])
    assert_allclose(np.polyfit(at, found, 2)[:2], [1.5, 1], atol=0.3)


def test_each_equation_has_a_curve():
    fit = bh.multinomial("C(origin) ~ weight", AUTO)
    slopes = [np.polyfit(*curve, 1)[0] for curve in curves(bh.plot.terms(fit, AUTO).axes[0])]
    assert_allclose(slopes, fit.tidy().filter(term="weight")["estimate"])


@pytest.mark.parametrize(
    ("formula", "why"),
    [("origin == 1 ~ weight + twice", "collinear"), ("origin == 1 ~ I(twice > 8000)", "separated")],
)
def test_a_curve_that_the_data_does_not_determine_is_not_drawn(formula, why):
    data = AUTO.with_columns(twice=2 * pl.col("weight"))
    with quietly():
        (ax,) = bh.plot.terms(bh.logit(formula, data), data, "twice").axes
    assert not ax.lines and why in ax.texts[0].get_text()


def test_random_effects_keep_the_order_of_the_first():
    fit = bh.mixed("reaction ~ days + (days | subject)", standard_table("sleepstudy"))
    table, axes = fit.random_effects(), bh.plot.random_effects(fit).axes
    order = table.filter(term="Intercept")["estimate"].arg_sort(descending=True)
    for ax, term in zip(axes, ["Intercept", "days"], strict=True):
        own = table.filter(term=term)[order]
        assert [label.get_text() for label in ax.get_yticklabels()] == own["level"].to_list()
        assert_allclose(curves(ax)[0][0], own["estimate"])
        widths = [np.ptp(segment[:, 0]) for segment in ax.collections[0].get_segments()]
        assert_allclose(widths, 2 * stats.norm.ppf(0.975) * own["std_error"])


def test_the_partial_residuals_of_a_mixed_model_are_net_of_its_random_effects():
    data = standard_table("sleepstudy")
    fit = bh.mixed("reaction ~ days + (days | subject)", data)
    (ax,) = bh.plot.terms(fit, data).axes
    x, y = points(ax)
    assert_allclose(y - fit.coef[1] * (x - 4.5), data["reaction"] - fit.predict(data), atol=1e-9)
