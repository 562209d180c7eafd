"""Verbs on robust, penalised and discriminant fits, and fits of several classes, against R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import quietly, r_answers

import betahat as bh

R = r_answers("verbs")
SEATS = bh.example("carseats")


def assert_tests(table, expected):
    assert table["df"].to_list() == expected["df"]
    assert_allclose(table["statistic"], expected["statistic"], rtol=1e-7)
    assert_allclose(table["p_value"], expected["p_value"], rtol=1e-5)
    assert "deviance" not in table.columns


@pytest.mark.parametrize("kind", ["II", "III"])
def test_anova_of_a_robust_fit_is_cars(kind):
    fit = bh.robust("Sales ~ ShelveLoc * Price + US", SEATS)
    assert_tests(bh.anova(fit, data=SEATS, kind=kind), R["robust"][kind])


@pytest.mark.parametrize("data", [None, SEATS], ids=["by names", "by columns"])
def test_anova_of_nested_robust_fits_is_walds_test(data):
    small = bh.robust("Sales ~ ShelveLoc + Price", SEATS)
    big = bh.robust("Sales ~ ShelveLoc * Price + US", SEATS)
    assert_tests(bh.anova(small, big, data=data)[1:], R["robust"]["nested"])


def test_anova_refuses_to_compare_a_robust_fit_with_least_squares():
    with pytest.raises(bh.BetahatError, match="different models"):
        bh.anova(bh.ols("Sales ~ US", SEATS), bh.robust("Sales ~ US + Price", SEATS))


@pytest.mark.parametrize(
    ("model", "response"),
    [
        *((name, "Age") for name in ("ridge", "lasso", "knn_regression")),
        *((name, "US") for name in ("elastic_net", "lda", "qda", "naive_bayes", "knn")),
    ],
)
def test_vif_without_standard_errors_is_that_of_least_squares(model, response):
    with quietly():
        fit = bh.fit(f"{response} ~ Sales + poly(Price, 2) + ShelveLoc + CompPrice", SEATS, model)
    found = bh.vif(fit, SEATS)
    assert_allclose(found["vif"], R["vif"], rtol=1e-9)
    assert found["df"].to_list() == [1, 2, 2, 1]
    with pytest.raises(bh.BetahatError, match=r"vif\(fit, data\)"):
        bh.vif(fit)
    with pytest.raises(bh.BetahatError, match="fitted on"):
        bh.vif(fit, SEATS.head(100))


def test_vif_of_a_penalised_fit_allows_for_weights_and_repeated_columns():
    formula = "Sales ~ Price + CompPrice + ShelveLoc + I(2 * Price)"
    with quietly():
        expected = bh.vif(bh.ols(formula, SEATS, weights="Age"))["vif"]
        fit = bh.ridge(formula, SEATS, weights="Age", penalty=1)
    assert_allclose(bh.vif(fit, SEATS)["vif"], expected)
    assert np.isinf(expected[-1])
