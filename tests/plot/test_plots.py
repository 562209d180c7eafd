"""Plots draw the numbers that the library computes, and keep names as text."""

import io
from datetime import date, timedelta
from functools import cache

import matplotlib
import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from support import in_batches, quietly

import betahat as bh
from betahat.plot.performance import roc_points

X, G, Y = r"_$\bad$ x", "<b>$g^$", "$y_{$"
LEVELS, CLASSES = ["_a", r"$\nope$"], ["_no", r"$\yes{$"]
FORMULA = f"`{Y}` ~ `{X}` + z + `{G}`"


@cache
def awkward():
    rng = np.random.default_rng(0)
    x, z, e = rng.normal(size=(3, 120))
    labels = np.array(CLASSES)[(x + e > 0).astype(int)]
    return pl.DataFrame({X: x, "z": z, G: rng.choice(LEVELS, 120), Y: labels, "v": x + z + e})


def logit():
    return bh.logit(FORMULA, awkward())


def judged():
    return bh.evaluate(logit(), awkward())


def compared():
    return bh.compare(FORMULA, awkward(), {X: "logit", G: "lda"}, folds=3)


def by_variance():
    truth = bh.ols("v ~ z", awkward())
    return bh.bias_variance(["v ~ z", f"v ~ `{X}`"], awkward(), truth=truth, replicates=5)


# For each plot: its arguments, and a name that it must show.
CALLS = {
    "bias_variance": lambda: ([by_variance()], X),
    "boundaries": lambda: ([{X: logit(), G: bh.lda(FORMULA, awkward())}, awkward()], G),
    "calibration": lambda: ([{X: judged(), G: judged()}], X),
    "coefficients": lambda: ([logit()], X),
    "comparison": lambda: ([compared()], X),
    "confidence_region": lambda: ([bh.confidence_region(logit(), *logit().terms[1:3])], X),
    "confounding": lambda: ([bh.confounding(logit(), awkward())], X),
    "confusion": lambda: ([judged()], CLASSES[1]),
    "convergence": lambda: ([{X: logit(), G: logit()}], X),
    "densities": lambda: ([bh.qda(f"`{Y}` ~ `{X}`", awkward()), awkward()], CLASSES[1]),
    "descent": lambda: ([{X: logit()}], X),
    "diagnostics": lambda: ([bh.ols(f"`{X}` ~ z", awkward()), awkward()], X),
    "distributions": lambda: ([FORMULA, awkward()], LEVELS[1]),
    "dose_response": lambda: ([logit(), awkward(), X], X),
    "drift": lambda: ([bh.drift(logit(), awkward())], LEVELS[1]),
    "event_study": lambda: ([logit(), f"`{G}`"], LEVELS[1]),
    "fitted": lambda: ([logit(), awkward()], LEVELS[0]),
    "flexibility": lambda: ([bh.flexibility(FORMULA, awkward(), "knn", k=[1, 30], folds=3)], "knn"),
    "gains": lambda: ([compared()], X),
    "learning_curve": lambda: ([bh.learning_curve("v ~ z", awkward(), folds=3)], "ols"),
    "means": lambda: ([bh.means(logit(), awkward(), G)], LEVELS[1]),
    "observed": lambda: ([bh.knn_regression(f"`{X}` ~ z", awkward()), awkward()], X),
    "pairs": lambda: ([f"`{Y}` ~ `{X}` + z", awkward()], X),
    "path": lambda: ([bh.lasso(FORMULA, awkward(), penalty=[0.1, 0.01], folds=3)], X),
    "precision_recall": lambda: ([compared()], X),
    "projection": lambda: ([bh.lda(FORMULA, awkward()), awkward()], CLASSES[0]),
    "random_effects": lambda: ([bh.mixed(f"v ~ z + (1 | `{G}`)", awkward())], LEVELS[1]),
    "regions": lambda: ([bh.naive_bayes(FORMULA, awkward()), awkward()], CLASSES[0]),
    "roc": lambda: ([compared()], X),
    "scatter": lambda: ([FORMULA, awkward()], CLASSES[1]),
    "simulated_errors": lambda: ([bh.simulate_errors(bh.simulate(), {X: "lda"}, replicates=3)], X),
    "terms": lambda: ([logit(), awkward()], LEVELS[1]),
    "thresholds": lambda: ([judged()], CLASSES[1]),
    "selection": lambda: ([bh.selection_path("v ~ z", awkward(), direction="exhaustive")], "BIC"),
    "tuning": lambda: ([bh.ridge("v ~ z", awkward(), folds=3)], "Least error"),
}


def words(figure):
    """Render a figure, and return the text that it drew."""
    from xml.etree import ElementTree

    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg")
    texts = ElementTree.fromstring(image.getvalue()).findall(".//{*}text")
    return " ".join("".join(text.itertext()) for text in texts)


def points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


@pytest.mark.parametrize("name", bh.plot.__all__)
def test_each_plot_draws_names_as_text_on_the_given_axes_and_changes_no_settings(name):
    arguments, shown = CALLS[name]()
    figure, before = Figure(), dict(matplotlib.rcParams)
    several = name in ("diagnostics", "distributions", "drift", "pairs", "random_effects", "terms")
    several |= name == "selection"
    where = {"axes": figure.subplots(2, 2)} if several else {"ax": figure.subplots()}
    assert getattr(bh.plot, name)(*arguments, **where) is figure
    assert shown in words(figure)
    assert dict(matplotlib.rcParams) == before
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("name", bh.plot.__all__)
def test_each_plot_refuses_what_it_cannot_draw_and_leaves_no_figure(name):
    takes_data = name in (
        "boundaries",
        "diagnostics",
        "distributions",
        "dose_response",
        "fitted",
        "observed",
        "pairs",
        "projection",
        "regions",
        "terms",
    )
    takes_name = name in ("dose_response", "event_study")
    message = "pairs takes a formula" if name == "pairs" else f"plot.{name} needs"
    with pytest.raises(bh.BetahatError, match=message):
        getattr(bh.plot, name)(3, *[awkward()] * takes_data, *["z"] * takes_name)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: bh.plot.fitted(logit(), awkward(), "Z"), "Did you mean 'z'"),
        (lambda: bh.plot.fitted(logit(), awkward(), ax="left"), "Matplotlib axes"),
        (lambda: bh.plot.diagnostics(logit(), awkward()[:50]), "fitted on"),
        (lambda: bh.plot.diagnostics(bh.lda(FORMULA, awkward()), awkward()), "from lda"),
        (lambda: bh.plot.regions(bh.lda(f"`{Y}` ~ z", awkward()), awkward()), "two numeric"),
        (lambda: bh.plot.roc(bh.evaluate(bh.ols("v ~ z", awkward()), awkward())), "two classes"),
        (lambda: bh.plot.coefficients(bh.ols("v ~ z", awkward()), exponentiate=True), "no ratio"),
    ],
)
def test_refusals_name_the_cause(draw, message):
    with pytest.raises(bh.BetahatError, match=message):
        draw()


def test_a_new_figure_belongs_to_pyplot_so_that_show_finds_it():
    assert bh.plot.roc(judged()) is pyplot.gcf()


def test_the_fitted_line_and_its_bands_are_the_fits_own():
    auto = bh.example("auto")
    fit = bh.ols("mpg ~ poly(horsepower, 2) + year", auto)
    ax = bh.plot.fitted(fit, auto).axes[0]
    xs, ys = ax.lines[0].get_data()
    at = {"horsepower": xs, "year": np.full(len(xs), auto["year"].median())}
    assert_allclose(ys, fit.predict(at))
    assert_array_equal(points(ax), [auto["horsepower"], auto["mpg"]])
    for band, kind in zip(ax.collections[1:], ["confidence", "prediction"], strict=True):
        bounds = fit.predict_interval(at, kind)
        drawn = np.unique(band.get_paths()[0].vertices[:, 1])
        assert_allclose(drawn, np.unique([bounds["low"], bounds["high"]]))


def test_curves_are_of_the_positive_class_and_by_group():
    data = bh.example("default")
    fit = bh.logit("default ~ balance + student", data, positive="No")
    ax = bh.plot.fitted(fit, data).axes[0]
    assert ax.get_ylabel() == "Probability of default = No"
    for line, student in zip(ax.lines, ["No", "Yes"], strict=True):
        xs, ys = line.get_data()
        assert_allclose(
            ys, fit.predict_proba({"balance": xs, "student": [student] * len(xs)})[:, 0]
        )


def test_levels_that_are_dates_are_written_as_dates():
    rng = np.random.default_rng(1)
    days = [date(2024, 1, 1 + k % 3) for k in range(60)]
    frame = pl.DataFrame({"y": rng.random(60) < 0.5, "x": rng.normal(size=60), "day": days})
    fit = bh.logit("y ~ x + C(day)", frame)
    for figure in (
        bh.plot.fitted(fit, frame, "day"),
        bh.plot.fitted(fit, frame, "x", by="day"),
        bh.plot.fitted(fit, frame, "x", by=False),
        bh.plot.distributions("y ~ C(day)", frame),
    ):
        assert "2024-01-01" in words(figure)
        assert "19723" not in words(figure)


def test_numeric_factors_dates_and_matrices_can_be_x():
    rng = np.random.default_rng(1)
    days = [date(2024, 1, 1) + timedelta(k) for k in range(60)]
    frame = pl.DataFrame({"y": rng.normal(size=60), "k": [3, 10, 20] * 20, "day": days})
    ax = bh.plot.fitted(bh.ols("y ~ C(k)", frame), frame).axes[0]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["3", "10", "20"]
    assert_allclose(ax.lines[0].get_ydata(), frame["y"].to_numpy().reshape(-1, 3).mean(axis=0))
    assert "Feb" in words(bh.plot.fitted(bh.ols("y ~ day", frame), frame))
    arrays = {"y": rng.normal(size=60), "m": rng.normal(size=(60, 3))}
    fit = bh.ols("y ~ m", arrays)
    xs, ys = bh.plot.fitted(fit, arrays, "m[2]").axes[0].lines[0].get_data()
    assert_allclose((ys[-1] - ys[0]) / (xs[-1] - xs[0]), fit.coef[2])


def test_many_rows_give_a_sample_with_the_extremes_however_they_are_batched():
    x, y = np.random.default_rng(2).normal(size=(2, 150_000))
    y[77_777], x[123_456] = 50, 30
    frame = pl.DataFrame({"x": x, "y": y})
    fit = bh.ols("y ~ x", frame)
    whole, batched = (bh.plot.diagnostics(fit, d).axes for d in (frame, in_batches(frame, 7_001)))
    assert_allclose(points(whole[0]), points(batched[0]))
    assert points(whole[0]).shape[1] < 5_000
    assert whole[0].texts[0].get_text() == "77778"
    assert points(whole[3])[0].max() == pytest.approx(fit.augment(frame)["hat"][123_456])
    # The extremes must not thicken the tails: normal residuals stay on the line.
    expected, drawn = points(whole[1])
    assert np.abs(expected - drawn)[drawn < 10].max() < 0.4


def test_regions_match_predictions_and_the_bayes_boundary_is_the_true_one():
    world = bh.simulate("shared")
    fit = bh.qda(world.formula, world.data).with_threshold(0.8)
    ax = bh.plot.regions(fit, world).axes[0]
    codes, (left, right, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    xs, ys = np.meshgrid(np.linspace(left, right, len(codes)), np.linspace(bottom, top, len(codes)))
    predicted = fit.predict({"x1": xs.ravel(), "x2": ys.ravel()})
    assert_array_equal(np.array(fit.classes)[codes.astype(int).ravel()], predicted)
    x1, x2 = ax.collections[-1].get_paths()[0].vertices.T
    assert_allclose(world.bayes.predict_proba({"x1": x1, "x2": x2}), 0.5, atol=1e-3)


@pytest.mark.parametrize("digits", [0, 1, 9])
def test_a_thinned_roc_curve_keeps_its_area(digits):
    rng = np.random.default_rng(3)
    truth = rng.random(100_000) < 0.1
    curve = bh.roc(truth, (truth + rng.normal(size=len(truth))).round(digits))
    xs, ys = roc_points(curve)
    assert len(xs) < 2_100
    assert np.trapezoid(ys, xs) == pytest.approx(curve.auc, abs=1e-4)


def test_separated_and_aliased_terms_say_why_they_have_no_point():
    frame = awkward().with_columns(
        twice=2 * pl.col("z"), sure=pl.col(Y).eq("_no") & (pl.col("z") > 1)
    )
    with quietly():
        fit = bh.logit(f"`{Y}` ~ z + twice + sure", frame)
    shown = words(bh.plot.coefficients(fit, exponentiate=True))
    assert "no estimate: collinear" in shown
    assert "separated" in shown
    assert "Leverage" in words(bh.plot.diagnostics(fit, frame))
    with pytest.raises(bh.BetahatError, match="collinear"):
        bh.plot.fitted(fit, frame, "z")


def test_a_wide_fit_shows_its_clearest_terms():
    rng = np.random.default_rng(4)
    m = rng.normal(size=(400, 100))
    shown = words(
        bh.plot.coefficients(bh.ols("y ~ m", {"m": m, "y": m[:, 88] + rng.normal(size=400)}))
    )
    assert "m[89]" in shown
    assert "30 of 100" in shown


def test_long_names_that_differ_only_in_the_middle_can_be_told_apart():
    labels = [f"customers of branch {k} in the northern sales region" for k in (7, 17, 70)]
    ax = bh.plot.confusion(bh.confusion(labels, labels)).axes[0]
    for ticks in (ax.get_xticklabels(), ax.get_yticklabels()):
        assert len({tick.get_text() for tick in ticks}) == 3
