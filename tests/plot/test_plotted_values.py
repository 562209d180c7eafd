"""Each point, line and band is where an independent calculation puts it."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import betahat as bh

ORDER = ["Bad", "Medium", "Good"]
Z = special.ndtri(0.975)


@cache
def seats():
    return bh.example("carseats").with_columns(
        amount=pl.col("Sales") + 1, sold=pl.col("US").eq("Yes").cast(pl.Int8)
    )


def points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def edges(band, xs):
    """Return the lower and the upper edge of a filled band."""
    corners = band.get_paths()[0].vertices
    heights = [corners[corners[:, 0] == x, 1] for x in xs]
    return np.array([[own.min(), own.max()] for own in heights]).T


def count_residuals(y, mean):
    return np.sign(y - mean) * np.sqrt(2 * (special.xlogy(y, y / mean) - y + mean))


def gamma_residuals(y, mean):
    return np.sign(y - mean) * np.sqrt(2 * (y / mean - 1 - np.log(y / mean)))


def binary_residuals(y, mean):
    return np.sign(y - mean) * np.sqrt(-2 * stats.bernoulli.logpmf(y, mean))


def probit_weights(mean):
    return stats.norm.pdf(special.ndtri(mean)) ** 2 / (mean * (1 - mean))


# The response, the model, its residuals, its working weights, and its variance function.
DIAGNOSED = {
    "ols": ("amount", "ols", np.subtract, np.ones_like, np.ones_like),
    "logit": ("sold", "logit", binary_residuals, lambda m: m * (1 - m), lambda m: m * (1 - m)),
    "probit": (
        "sold",
        bh.spec("glm", family="binomial", link="probit"),
        binary_residuals,
        probit_weights,
        lambda m: m * (1 - m),
    ),
    "poisson": ("Advertising", "poisson", count_residuals, np.abs, np.abs),
    "gamma": ("amount", bh.spec("glm", family="gamma"), gamma_residuals, np.ones_like, np.square),
}


@pytest.mark.parametrize("name", DIAGNOSED)
def test_every_panel_of_the_diagnostics_has_the_textbook_values(name):
    response, model, residuals, weights, variance = DIAGNOSED[name]
    fit = bh.fit(f"{response} ~ Price + Income", seats(), model)
    y = seats()[response].to_numpy()
    mean = fit.probability(seats()) if response == "sold" else fit.predict(seats())
    columns = np.column_stack([np.ones(400), seats()["Price", "Income"]])
    hat = (np.linalg.qr(columns * np.sqrt(weights(mean))[:, None])[0] ** 2).sum(axis=1)
    pearson, resid = (y - mean) / np.sqrt(variance(mean)), residuals(y, mean)
    dispersion = pearson @ pearson / 397 if name in ("ols", "gamma") else 1.0
    standard = resid / np.sqrt(dispersion * (1 - hat))

    first, second, third, fourth = bh.plot.diagnostics(fit, seats()).axes
    assert first.get_ylabel() == ("Residual" if name == "ols" else "Deviance residual")
    assert_allclose(points(first), [mean, resid], rtol=1e-6)
    quantiles = special.ndtri((np.arange(400) + 0.5) / 400)
    assert_allclose(np.sort(points(second)[0]), quantiles)
    assert_allclose(points(second)[1], standard, rtol=1e-6)
    assert_allclose(points(second)[1][points(second)[0].argsort()], np.sort(standard), rtol=1e-6)
    assert_allclose(points(third), [mean, np.sqrt(np.abs(standard))], rtol=1e-6)
    assert_allclose(points(fourth), [hat, standard], rtol=1e-6)
    assert fourth.texts[0].get_text() == str(np.argmax(pearson**2 * hat / (1 - hat) ** 2) + 1)


def test_weighted_diagnostics_draw_what_augment_gives():
    auto = bh.example("auto")
    fit = bh.ols("mpg ~ horsepower", auto, weights="weight")
    rows, axes = fit.augment(auto), bh.plot.diagnostics(fit, auto).axes
    assert_allclose(points(axes[0]), [fit.predict(auto), auto["mpg"] - fit.predict(auto)])
    assert_allclose(points(axes[3]), [rows["hat"], rows["std_resid"]])


def test_robust_residuals_are_over_the_robust_scale():
    fit = bh.robust("amount ~ Price", seats())
    hat = (np.linalg.qr(np.column_stack([np.ones(400), seats()["Price"]]))[0] ** 2).sum(axis=1)
    resid = seats()["amount"].to_numpy() - fit.predict(seats())
    drawn = points(bh.plot.diagnostics(fit, seats()).axes[3])
    assert_allclose(drawn, [hat, resid / (fit.sigma * np.sqrt(1 - hat))])


def test_the_trend_joins_mean_pearson_residuals():
    data = {"g": np.repeat(["a", "b", "c"], 40), "y": np.tile([0, 0, 1, 7], 30)}
    data["y"] += np.repeat([0, 5, 12], 40)
    ax = bh.plot.diagnostics(bh.poisson("y ~ g", data), data).axes[0]
    assert_allclose(ax.lines[0].get_data(), [[2, 7, 14], [0, 0, 0]], atol=1e-7)
    assert points(ax)[1].mean() < -0.1  # as deviance residuals do not average zero


@pytest.mark.parametrize(
    "model", ["ols", "robust", "knn_regression", bh.spec("glm", family="gamma")], ids=str
)
def test_observed_is_the_response_against_the_prediction(model):
    fit, other = bh.fit("amount ~ Price", seats()[:300], model), seats()[300:]
    ax = bh.plot.observed(fit, other).axes[0]
    assert_allclose(points(ax), [fit.predict(other), other["amount"]])
    assert ax.texts[0].get_text() == str(np.abs(points(ax)[1] - points(ax)[0]).argmax() + 1)


@pytest.mark.parametrize(
    ("response", "family", "link", "inverse"),
    [
        ("Advertising", "poisson", "log", np.exp),
        ("Advertising", "negative_binomial", "sqrt", np.square),
        ("amount", "gamma", "inverse", np.reciprocal),
        ("amount", "inverse_gaussian", "identity", np.positive),
        ("sold", "binomial", "probit", special.ndtr),
        ("sold", "binomial", "cloglog", lambda eta: 1 - np.exp(-np.exp(eta))),
    ],
)
def test_a_curve_and_its_band_go_through_the_link(response, family, link, inverse):
    fit = bh.glm(f"{response} ~ Price", seats(), family, link=link)
    ax = bh.plot.fitted(fit, seats()).axes[0]
    xs, ys = ax.lines[0].get_data()
    columns = np.column_stack([np.ones(len(xs)), xs])
    eta, error = columns @ fit.coef, np.sqrt(np.diag(columns @ fit.vcov @ columns.T))
    multiple = stats.t.ppf(0.975, 398) if response == "amount" else Z
    assert_allclose(ys, inverse(eta))
    expected = np.sort(inverse(eta + np.outer([-1, 1], multiple * error)), axis=0)
    assert_allclose(edges(ax.collections[1], xs), expected)


def test_a_band_that_reaches_infinity_is_drawn_to_the_top():
    data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.0, 3.0, 0.5, 6.0, 2.0, 30.0]}
    fit = bh.glm("y ~ x", data, "gamma", link="inverse")
    assert np.isinf(fit.predict_interval(data)["high"][-1])
    ax = bh.plot.fitted(fit, data).axes[0]
    assert edges(ax.collections[1], [6])[1] == ax.get_ylim()[1] < 100


def test_counts_are_drawn_at_the_exposure_of_the_curve():
    data = {"x": [1, 2, 3, 4, 5], "years": [1, 10, 2, 8, 4], "y": [1, 20, 6, 32, 20]}
    fit = bh.poisson("y ~ x + offset(log(years))", data)
    ax = bh.plot.fitted(fit, data).axes[0]
    assert_allclose(points(ax), [data["x"], [4, 8, 12, 16, 20]])
    xs, ys = ax.lines[0].get_data()
    assert_allclose(ys, 4 * np.exp(fit.coef[0] + fit.coef[1] * xs))
    assert_allclose(points(bh.plot.fitted(fit, data, "years").axes[0])[1], data["y"])
    data["years"][0] = 0.001
    assert points(bh.plot.fitted(fit, data).axes[0])[1, 0] == 3 * 32


@pytest.mark.parametrize(("link", "inverse"), [("logit", special.expit), ("probit", special.ndtr)])
def test_each_ordered_class_has_its_curve_and_band(link, inverse):
    fit = bh.ordinal("ShelveLoc ~ Sales", seats(), order=ORDER, link=link)
    ax = bh.plot.fitted(fit, seats()).axes[0]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ORDER
    xs = ax.lines[0].get_xdata()

    def log_odds(coef):
        cuts = np.array([-np.inf, *coef[1:], np.inf])
        return special.logit(np.diff(inverse(cuts[:, None] - coef[0] * xs), axis=0))

    slopes = np.array([log_odds(fit.coef + h) - log_odds(fit.coef - h) for h in 1e-6 * np.eye(3)])
    errors = np.sqrt(np.einsum("ikn,ij,jkn->kn", slopes, fit.vcov, slopes)) / 2e-6
    for k, (middle, error) in enumerate(zip(log_odds(fit.coef), errors, strict=True)):
        assert_allclose(ax.lines[k].get_ydata(), special.expit(middle))
        expected = special.expit([middle - Z * error, middle + Z * error])
        assert_allclose(edges(ax.collections[1 + k], xs), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("response", "model", "plain", "ratio"),
    [
        ("amount", "ols", "Coefficient", None),
        ("US", "logit", "Log odds", "Odds ratio"),
        ("Advertising", "poisson", "Log rate ratio", "Rate ratio"),
        ("amount", bh.spec("glm", family="gamma"), "Log ratio of means", "Ratio of means"),
        ("amount", bh.spec("glm", family="gamma", link="inverse"), "Reciprocal of the mean", None),
        ("US", bh.spec("glm", family="binomial", link="log"), "Log risk ratio", "Risk ratio"),
        ("US", bh.spec("glm", family="binomial", link="probit"), "Probit", None),
        ("ShelveLoc", bh.spec("ordinal", order=ORDER), "Log odds", "Odds ratio"),
        ("ShelveLoc", bh.spec("ordinal", order=ORDER, link="cloglog"), "Slope under", None),
    ],
    ids=str,
)
def test_coefficients_are_the_slopes_on_a_scale_that_is_named(response, model, plain, ratio):
    fit = bh.fit(f"{response} ~ Price + Age", seats(), model)
    table = fit.tidy().filter(pl.col("term").is_in(["Price", "Age"]))
    expected = table["estimate", "conf_low", "conf_high"].to_numpy()
    for exponentiate, unit, values in [(False, plain, expected), (True, ratio, np.exp(expected))]:
        if unit is None:
            with pytest.raises(bh.BetahatError, match="no ratio"):
                bh.plot.coefficients(fit, exponentiate=True)
            continue
        ax = bh.plot.coefficients(fit, exponentiate=exponentiate).axes[0]
        assert ax.get_xlabel().startswith(unit)
        assert [tick.get_text() for tick in ax.get_yticklabels()] == ["Price", "Age"]
        assert_allclose(ax.lines[1].get_xdata(), values[:, 0])
        assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], values[:, 1:])


def test_regions_of_ordered_classes_are_their_predictions():
    fit = bh.ordinal("ShelveLoc ~ Sales + Price", seats(), order=ORDER)
    image = bh.plot.regions(fit, seats()).axes[0].images[0]
    codes, (left, right, bottom, top) = image.get_array(), image.get_extent()
    xs, ys = np.meshgrid(np.linspace(left, right, len(codes)), np.linspace(bottom, top, len(codes)))
    predicted = fit.predict({"Sales": xs.ravel(), "Price": ys.ravel()})
    assert list(np.array(ORDER)[codes.astype(int).ravel()]) == list(predicted)


def test_convergence_is_the_solvers_history():
    fits = {
        "counts": bh.glm("Advertising ~ Price", seats(), "negative_binomial"),
        "classes": bh.ordinal("ShelveLoc ~ Sales", seats(), order=ORDER),
    }
    for line, fit in zip(bh.plot.convergence(fits).axes[0].lines, fits.values(), strict=True):
        assert_allclose(line.get_ydata(), fit.history["decrement"] / 2, atol=1e-29)


def test_rows_are_drawn_at_their_places_on_the_discriminants():
    iris = bh.example("iris")
    fit = bh.lda("Species ~ .", iris)
    drawn = [each.get_offsets() for each in bh.plot.projection(fit, iris).axes[0].collections]
    assert_allclose(np.vstack(drawn), np.vstack([fit.project(iris), fit.centroids]))


def test_successes_and_failures_are_drawn_as_a_probability():
    doses = {"dose": [1, 2, 3, 4], "dead": [1, 4, 6, 9], "alive": [9, 6, 4, 1]}
    fit = bh.logit("cbind(dead, alive) ~ dose", doses)
    assert bh.plot.fitted(fit, doses).axes[0].get_ylabel() == "Probability of a success"


def test_a_class_of_little_weight_keeps_its_shares_in_a_confusion_matrix():
    # Cases were sampled a hundred times as often as controls.
    truth, called = [0] * 10 + [1] * 10, [0] * 10 + [1] * 8 + [0] * 2
    (ax,) = bh.plot.confusion(bh.confusion(truth, called, weights=[99] * 10 + [1] * 10)).axes
    assert_allclose(ax.images[0].get_array(), [[1, 0], [0.2, 0.8]])
    assert [text.get_text() for text in ax.texts[2:4]] == ["0.04\n20.0%", "0.16\n80.0%"]


def test_a_quantile_is_not_drawn_as_a_plain_prediction():
    (ax,) = bh.plot.observed(bh.quantile("Sales ~ Price", seats(), tau=0.8), seats()).axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("Predicted 0.8 quantile of Sales", "Sales")


def test_no_penalty_does_not_crowd_the_small_ones_together():
    penalties = [0, 0.001, 0.1, 10]
    curve = bh.flexibility("Sales ~ Price", seats(), "ridge", penalty=penalties, folds=2)
    (ax,) = bh.plot.flexibility(curve).axes
    across = ax.transData.transform([(x, 0) for x in penalties])[:, 0]
    assert np.diff(across).min() > 0.1 * np.ptp(across)
