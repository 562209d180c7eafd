"""Fits that share axes can be told apart, and titles say what was fitted."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import betahat as bh

AUTO = bh.example("auto")


def degree(count):
    return bh.ols(f"mpg ~ poly(weight, {count})", AUTO)


def legend(ax):
    box = ax.get_legend()
    assert len({line.get_color() for line in box.get_lines()}) == len(box.get_lines())
    return [name.get_text() for name in box.get_texts()]


def title(ax):
    return ax.get_title("left").replace("\n", " ")


@pytest.mark.parametrize("in_one_call", [True, False])
def test_overlaid_fits_have_their_own_colours_and_one_set_of_points(in_one_call):
    ax, fits = Figure().subplots(), [degree(1), degree(3)]
    for given in [fits] if in_one_call else fits:
        bh.plot.fitted(given, AUTO, ax=ax)
    assert (title(ax), legend(ax)) == ("Least squares", ["poly(weight, 1)", "poly(weight, 3)"])
    for line, fit in zip(ax.lines, fits, strict=True):
        assert_allclose(line.get_ydata(), fit.predict({"weight": line.get_xdata()}))
    assert sum(len(x.get_offsets()) == len(AUTO) for x in ax.collections) == 1
    assert len(ax.texts) == 1


def test_the_legend_has_what_differs_and_the_title_what_is_shared():
    def drawn(fits):
        ax = bh.plot.fitted(fits, AUTO).axes[0]
        return title(ax), legend(ax)

    line, (rough, smooth) = (
        degree(1),
        (bh.knn_regression("mpg ~ weight", AUTO, k=k) for k in (1, 9)),
    )
    assert drawn([rough, smooth]) == ("Nearest-neighbour regression: mpg ~ weight", ["k=1", "k=9"])
    assert drawn([line, rough]) == (
        "Fits of mpg",
        ["ols, poly(weight, 1)", "knn_regression, k=1, weight"],
    )
    weighted = bh.ols(line.formula, AUTO, weights="year")
    assert drawn([line, weighted])[1] == ["ols", "weights=year"]
    assert drawn({"old": line, "new": line})[1] == ["old", "new"]
    assert drawn([line, line])[1] == ["Fit 1", "Fit 2"]


def test_a_note_about_one_fit_names_it():
    ax = bh.plot.fitted({"a": degree(1), "b": bh.ols("mpg ~ weight + year", AUTO)}, AUTO).axes[0]
    assert "b: Predicted at year = 76." in ax.texts[0].get_text().replace("\n", " ")


def test_cleared_axes_forget_their_fits():
    ax = bh.plot.fitted(degree(1), AUTO).axes[0]
    ax.clear()
    bh.plot.fitted(bh.quantile("mpg ~ weight", AUTO, tau=0.9), AUTO, ax=ax)
    assert title(ax) == "Quantile regression, tau=0.9: mpg ~ weight"
    assert ax.get_legend() is None


def test_fits_of_different_responses_share_axes_only_in_the_same_units():
    fits = [degree(1), bh.ols("log(mpg) ~ weight", AUTO)]
    with pytest.raises(bh.BetahatError, match="cannot share an axis"):
        bh.plot.fitted(fits, AUTO)
    assert len(legend(bh.plot.fitted(fits, AUTO, scale="original").axes[0])) == 2


def test_probabilities_of_opposite_classes_do_not_share_an_axis():
    fits = [bh.logit("I(mpg > 25) ~ weight", AUTO, positive=label) for label in (True, False)]
    with pytest.raises(bh.BetahatError, match="same positive="):
        bh.plot.fitted(fits, AUTO)


@pytest.mark.parametrize(
    "draw",
    [
        lambda fit, ax: bh.plot.terms(fit, AUTO, axes=[ax]),
        lambda fit, ax: bh.plot.dose_response(fit, AUTO, "weight", ax=ax),
    ],
)
def test_effects_can_be_overlaid(draw):
    ax = Figure().subplots()
    for count in (1, 3):
        draw(degree(count), ax)
    assert legend(ax) == ["poly(weight, 1)", "poly(weight, 3)"]
    assert "poly" not in title(ax)


@pytest.mark.parametrize("name", ["roc", "precision_recall", "gains", "calibration"])
def test_curves_from_different_rows_are_not_titled_as_the_last(name):
    cards, ax = bh.example("default"), Figure().subplots()
    fit = bh.logit("default ~ balance", cards[:5000])
    for rows in (cards[:5000], cards[5000:]):
        getattr(bh.plot, name)(bh.evaluate(fit, rows), ax=ax)
    assert [x.partition(":")[0] for x in legend(ax)] == ["training rows", "supplied rows"]
    assert "rows" not in title(ax)


def test_a_condition_is_named_as_itself():
    ax = bh.plot.fitted(bh.logit("I(mpg > 25) ~ weight", AUTO), AUTO).axes[0]
    assert ax.get_ylabel() == "Probability of mpg > 25"


@pytest.mark.parametrize(
    ("models", "subject"),
    [
        (["ols", "robust"], "mpg ~ weight"),
        (["mpg ~ year"], "mpg ~ year"),
        (["mpg ~ year", "log(mpg) ~ year"], "2 formulas for "),
    ],
)
def test_a_comparison_is_headed_by_what_it_fitted(models, subject):
    compared = bh.compare("mpg ~ weight", AUTO, models, folds=3)
    assert str(compared).startswith(f"Comparison of models: {subject}")
    assert ("mpg ~ weight" in bh.report(compared).html) == (subject == "mpg ~ weight")


def test_a_comparison_shows_the_metric_that_its_differences_are_in():
    assert " mse " in str(bh.compare("mpg ~ weight", AUTO, ["ols"], by="mse")).split("Best")[0]


def test_coefficients_takes_a_factor_by_name():
    fit = bh.ols("Sales ~ ShelveLoc + Price + Age", "example:carseats")
    ax = bh.plot.coefficients(fit, ["Age", "ShelveLoc"]).axes[0]
    shown = [name.get_text() for name in ax.get_yticklabels()]
    assert shown == ["Age", "ShelveLoc[Good]", "ShelveLoc[Medium]"]
    assert_allclose(ax.lines[-1].get_xdata(), [fit[name]["estimate"] for name in shown])


def test_overlaid_coefficients_stand_on_the_rows_that_name_them():
    ax = Figure().subplots()
    fits = [bh.ols(f"mpg ~ {terms}", AUTO) for terms in ("year + weight", "horsepower + year")]
    for fit in fits:
        bh.plot.coefficients(fit, ax=ax)
    names = [label.get_text() for label in ax.get_yticklabels()]
    for line, fit in zip(ax.lines[1::2], fits, strict=True):
        assert [names[round(row)] for row in line.get_ydata()] == list(fit.terms[1:])
        assert_allclose(line.get_xdata(), fit.coef[1:])
    assert legend(ax) == ["year + weight", "horsepower + year"]
    assert len(ax.texts) == 1  # the note, and no numbers written over each other


def test_overlaid_means_have_their_own_colours_and_places():
    ax = Figure().subplots()
    for terms in ("C(origin)", "C(origin) + year"):
        bh.plot.means(bh.means(bh.ols(f"mpg ~ {terms}", AUTO), AUTO, "origin"), ax=ax)
    assert len(legend(ax)) == 2
    assert (ax.lines[0].get_xdata() < ax.lines[1].get_xdata()).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda fit, rows, ax: bh.plot.fitted(fit, rows, ax=ax),
        lambda fit, rows, ax: bh.plot.terms(fit, rows, axes=[ax]),
        lambda fit, rows, ax: bh.plot.means(bh.means(fit, rows, "g"), ax=ax),
    ],
)
def test_other_levels_cannot_rename_the_places_of_an_earlier_fit(draw):
    ax = Figure().subplots()
    first, second = ({"g": list(levels), "y": [1, 2, 4, 3]} for levels in ("aabb", "bbcc"))
    draw(bh.ols("y ~ g", first), first, ax)
    with pytest.raises(bh.BetahatError, match="Draw them apart"):
        draw(bh.ols("y ~ g", second), second, ax)
    ax.clear()
    draw(bh.ols("y ~ g", second), second, ax)


def test_axes_are_named_for_every_fit_on_them():
    ax = Figure().subplots()
    for response in ("mpg", "acceleration"):
        bh.plot.fitted(bh.ols(f"{response} ~ weight", AUTO), AUTO, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("weight", "mpg; acceleration")


def test_a_title_gives_the_k_that_was_chosen():
    fit = bh.knn_regression("mpg ~ weight", AUTO, k="auto")
    assert f"k={fit.k}:" in title(bh.plot.fitted(fit, AUTO).axes[0])


def test_a_random_group_is_said_to_have_no_curve():
    fit = bh.mixed("mpg ~ weight + (1 | year)", AUTO)
    with pytest.raises(bh.BetahatError, match="random effects at zero, so 'year'"):
        bh.plot.fitted(fit, AUTO, by="year")


def test_of_many_coefficients_without_errors_the_largest_are_drawn_with_no_interval():
    x = np.random.default_rng(0).normal(size=(200, 50))
    fit = bh.lasso("y ~ X", {"X": x, "y": x[:, -1] - x[:, -2]}, penalty=0.1)
    ax = bh.plot.coefficients(fit).axes[0]
    assert [name.get_text() for name in ax.get_yticklabels()][-2:] == ["X[49]", "X[50]"]
    assert ax.get_xlabel() == "Coefficient"
    assert "standard errors" not in " ".join(words.get_text() for words in ax.texts)


def test_confounding_is_drawn_quietly_when_both_estimates_are_infinite():
    data = AUTO.with_columns(heavy=AUTO["weight"] > 3000)
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        result = bh.confounding(bh.logit("heavy ~ weight + year", data), data)
    remarks = [words.get_text() for words in bh.plot.confounding(result).axes[0].texts]
    assert "no finite adjusted estimate" in " ".join(remarks)
