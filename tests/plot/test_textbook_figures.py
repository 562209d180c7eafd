"""The textbook's figures, against their formulas; and labels that stay apart."""

from itertools import pairwise

import numpy as np
import pytest
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh


def outlines(ax):
    sets = [each for each in ax.collections if isinstance(each, ContourSet)]
    points = [np.vstack(each.allsegs[0]) for each in sets]
    return [{"x1": each[:, 0], "x2": each[:, 1]} for each in points]


def test_a_scatter_needs_no_fit():
    iris = bh.example("iris")
    (ax,) = bh.plot.scatter("Species ~ .", iris, "Petal.Width", "Sepal.Length").axes
    for drawn, rows in zip(ax.collections, iris.partition_by("Species"), strict=True):
        assert_allclose(drawn.get_offsets(), rows["Petal.Width", "Sepal.Length"].to_numpy())
    assert len(bh.plot.scatter(bh.simulate()).axes[0].collections) == 2


def test_densities_cross_at_the_fitted_and_the_bayes_boundaries():
    world = bh.simulate(means=[-1, 1.5], priors=[0.7, 0.3], n=300)
    fit = bh.lda(world.formula, world.data)
    (ax,) = bh.plot.densities(fit, world).axes
    *curves, fitted, bayes = ax.lines
    means, sd = [*fit.means[:, 0], -1, 1.5], fit.covariance[0, 0] ** 0.5
    parts = zip(curves, [*fit.priors, 0.7, 0.3], means, [sd, sd, 1, 1], strict=True)
    for line, prior, mean, spread in parts:
        assert_allclose(line.get_ydata(), prior * stats.norm.pdf(line.get_xdata(), mean, spread))
    intercept, slope = fit.boundary()["estimate"]
    assert fitted.get_xdata()[0] == pytest.approx(-intercept / slope, abs=0.003)
    assert bayes.get_xdata()[0] == pytest.approx(0.25 + np.log(7 / 3) / 2.5, abs=0.003)
    areas = [(d.values * np.diff(d.edges)).sum() for d in (p.get_data() for p in ax.patches)]
    assert_allclose(areas, fit.priors)


def test_densities_need_no_fit_and_take_any_classifier():
    world = bh.simulate(means=[0, 0], covariance=[1, 4], n=500)
    cuts = [line.get_xdata()[0] for line in bh.plot.densities(world).axes[0].lines[2:]]
    assert_allclose(cuts, np.array([-1, 1]) * np.sqrt(8 * np.log(2) / 3), atol=0.005)
    assert not bh.plot.densities("default ~ balance", "example:default").axes[0].lines
    fit = bh.logit("default ~ balance", "example:default")
    (line,) = bh.plot.densities(fit, "example:default").axes[0].lines
    assert line.get_xdata()[0] == pytest.approx(-fit.coef[0] / fit.coef[1], abs=1)


@pytest.mark.parametrize("model", ["lda", "qda", "naive_bayes"])
def test_ellipses_hold_95_percent_of_each_class(model):
    iris, names = bh.example("iris"), ["Petal.Length", "Sepal.Width"]
    (ax,) = bh.plot.regions(bh.fit("Species ~ .", iris, model), iris, *names, ellipses=True).axes
    classes = [rows[names].to_numpy() for rows in iris.partition_by("Species")]
    own = np.array([np.cov(rows.T) for rows in classes])
    expected = {"lda": [own.mean(axis=0)] * 3, "qda": own, "naive_bayes": own * np.eye(2)}[model]
    for line, rows, covariance in zip(ax.lines, classes, expected, strict=True):
        away = line.get_xydata() - rows.mean(axis=0)
        assert_allclose((away @ np.linalg.inv(covariance) * away).sum(1), stats.chi2.ppf(0.95, 2))


def test_each_boundary_is_where_its_model_changes_its_mind():
    world = bh.simulate("separate")
    line = bh.logit(world.formula, world.data).with_threshold(0.3)
    curve = bh.qda(world.formula, world.data)
    (ax,) = bh.plot.boundaries({"line": line, "curve": curve}, world).axes
    models = zip([line, curve, world.bayes], [0.3, 0.5, 0.5], outlines(ax), strict=True)
    for model, cut, points in models:
        assert_allclose(model.predict_proba(points)[:, 1], cut, atol=0.002)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["A", "B", "line", "curve", "Bayes boundary"]


def test_simulated_errors_favour_the_right_model_and_are_drawn():
    world = bh.simulate("separate", n=300)
    found = bh.simulate_errors(world, ["lda", "qda", ("y ~ x1 * x2", "logit")], replicates=12)
    linear, quadratic, _ = found.errors.mean(axis=0)
    assert quadratic == pytest.approx(world.bayes_error, abs=0.015)
    assert linear > quadratic + 0.04
    assert found.tidy().row(4) == (2, "qda", found.errors[1, 1])
    assert len(set(found.errors[:, 0])) > 6
    again = bh.simulate_errors(world, {"own name": "qda"}, replicates=12)
    assert_allclose(again.errors[:, 0], found.errors[:, 1])
    (ax,) = bh.plot.simulated_errors(found).axes
    for box, errors in zip(ax.patches, found.errors.T, strict=True):
        assert_allclose(box.get_path().get_extents().intervaly, np.quantile(errors, [0.25, 0.75]))
    assert ax.lines[-1].get_ydata()[0] == world.bayes_error


def test_the_default_models_suit_the_number_of_classes():
    found = bh.simulate_errors(bh.simulate(means=[0, 1, 2]), replicates=1)
    assert found.models[:3] == ("multinomial", "lda", "qda")


def test_a_model_that_fails_on_some_samples_is_counted():
    with pytest.warns(bh.BetahatWarning):
        found = bh.simulate_errors(bh.simulate(n=8), ["qda"], replicates=20, n_test=50)
    assert f"qda failed on {np.isnan(found.errors).sum()} of the training sets" in found.notes[-1]
    assert "NaN" not in str(found)


def test_a_confidence_regions_edge_has_the_p_value_of_its_level():
    fit = bh.ols("mpg ~ weight + year", "example:auto")
    (ax,) = bh.plot.confidence_region(bh.confidence_region(fit, "weight", "year", 0.9)).axes
    for a, b in ax.lines[0].get_xydata()[::40]:
        assert fit.test(f"weight = {a}", f"year = {b}").p_value == pytest.approx(0.1)


def test_what_cannot_be_drawn_is_refused():
    world = bh.simulate()
    logit, bent = bh.logit(world.formula, world.data), bh.lda("y ~ exp(x1) + x2", world.data)
    refusals = {
        "lda, qda or naive_bayes": lambda: bh.plot.regions(logit, world, ellipses=True),
        "no transform": lambda: bh.plot.regions(bent, world, ellipses=True),
        "exactly one predictor": lambda: bh.plot.densities(logit, world),
        "two numeric predictors": lambda: bh.plot.scatter("y ~ x1", world),
        "nothing to draw": lambda: bh.plot.boundaries([], world),
        "predicts numbers": lambda: bh.simulate_errors(world, [("x1 ~ x2", "ols")]),
        "each model once": lambda: bh.simulate_errors(world, ["lda", "lda"]),
    }
    for words, call in refusals.items():
        with pytest.raises(bh.BetahatError, match=words):
            call()


def test_long_labels_neither_collide_nor_leave_the_figure():
    rng = np.random.default_rng(0)
    towns = np.repeat([f"Northridge Heights {k}" for k in range(60)], 10)
    data = {"Neighborhood": towns, "income": rng.uniform(1e5, 9e5, 600), "y": rng.normal(size=600)}
    fit = bh.ols("y ~ .", data)
    figures = [
        levels := bh.plot.fitted(fit, data, "Neighborhood"),
        bh.plot.coefficients(fit),
        bh.plot.distributions("I(y > 0) ~ income", data),
    ]
    assert len(levels.axes[0].get_xticks()) == 60
    for figure in figures:
        figure.draw_without_rendering()
        (ax,) = figure.axes
        inches = figure.get_tightbbox()
        assert (inches.min >= 0).all()
        assert (inches.max <= figure.get_size_inches()).all()
        for axis in (ax.xaxis, ax.yaxis):
            boxes = [label.get_window_extent() for label in axis.get_majorticklabels()]
            assert not any(a.overlaps(b) for a, b in pairwise(boxes))


def test_solvers_are_drawn_over_contours_of_the_loss():
    data = bh.simulate(means=[1, 3]).data
    fits = {"IRLS": bh.logit("y ~ x1", data), "plain": bh.logit("y ~ x1", data, step_size=1)}
    (ax,) = bh.plot.descent(fits, data).axes
    for line, fit in zip(ax.lines, fits.values(), strict=False):
        assert_allclose(line.get_xydata(), fit.history["coef_Intercept", "coef_x1"].to_numpy())
    (contours,) = ax.collections
    a, b = np.vstack(contours.allsegs[5]).T
    signs = np.where(data["y"] == "B", -1, 1)[:, None]
    losses = np.logaddexp(0, signs * (a + b * data["x1"].to_numpy()[:, None])).sum(axis=0)
    assert_allclose(losses, fits["IRLS"].deviance / 2 + contours.levels[5] ** 2, rtol=0.01)


def test_densities_do_not_list_a_boundary_that_is_out_of_view():
    world = bh.simulate(means=[0, 0.2], priors=[0.9, 0.1], n=500)  # which cross at 11
    figure = bh.plot.densities(bh.lda(world.formula, world.data), world)
    (ax,) = figure.axes
    assert [entry.get_text() for entry in ax.get_legend().get_texts()] == ["A", "B"]
    note = " ".join(ax.texts[0].get_text().split())
    assert "No lda boundary is in this range. No Bayes boundary" in note
