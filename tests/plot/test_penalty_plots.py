"""The path, the tuning curve and the report of a penalised fit."""

import pytest
from numpy.testing import assert_allclose

import betahat as bh


@pytest.fixture(scope="module")
def fit():
    return bh.lasso("Sales ~ .", "example:carseats", rule="1se")


def test_the_path_is_of_slopes_per_standard_deviation(fit):
    ax = bh.plot.path(fit).axes[0]
    assert ax.get_legend().get_texts()[0].get_text() == "Price"
    price = fit.path().filter(term="Price")
    spread = bh.example("carseats")["Price"].std(ddof=0)
    assert_allclose(ax.lines[1].get_xdata(), price["penalty"])
    assert_allclose(ax.lines[1].get_ydata(), price["estimate"] * spread)


def test_the_tuning_curve_marks_what_each_rule_chooses(fit):
    curve, least, one_se, chosen = bh.plot.tuning(fit).axes[0].lines
    assert_allclose(curve.get_ydata(), fit.tuning()["estimate"])
    assert least.get_xdata()[0] == bh.lasso("Sales ~ .", "example:carseats").penalty
    assert one_se.get_xdata()[0] == chosen.get_xdata()[0] == fit.penalty


@pytest.mark.parametrize("name", ["path", "tuning"])
def test_they_need_several_penalties(name):
    with pytest.raises(bh.BetahatError, match="only one penalty"):
        getattr(bh.plot, name)(bh.ridge("mpg ~ weight", "example:auto", penalty=1))
    with pytest.raises(bh.BetahatError, match=r"a penalty.*, but was given one from ols"):
        getattr(bh.plot, name)(bh.ols("mpg ~ weight", "example:auto"))


def test_a_path_with_no_slopes_is_drawn():
    empty = bh.lasso("mpg ~ weight", "example:auto", penalty=[1000, 100])
    assert len(bh.plot.path(empty).axes[0].get_legend().get_texts()) == 1


def test_the_report_has_the_penalty_and_no_p_values(fit):
    page = bh.report(fit).html
    for words in ("Coefficient path", "Choosing the penalty", "within a standard error", "per_sd"):
        assert words in page
    assert "p_value" not in page
