"""Rows given as records or with lone values, and a formula's columns as a frame."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh

DATA = {"y": [1.0, 3, 2, 7, 5, 9], "x": [1, 2, 3, 4, 5, 6], "g": list("ababab")}


@pytest.fixture(scope="module")
def fit():
    return bh.ols("y ~ x + g", DATA)


def test_a_key_that_a_record_lacks_is_missing(fit):
    with pytest.warns(bh.BetahatWarning, match="1 row"):
        predicted = fit.predict([{"x": 2}, {"g": "b", "x": 4, "other": 1}])
    assert_allclose(predicted, [np.nan, fit.predict(DATA)[3]])


@pytest.mark.parametrize("lone", ["b", np.str_("b"), np.array("b")])
def test_a_lone_value_stands_for_every_row(fit, lone):
    assert_allclose(fit.predict({"g": lone, "x": [2, 4, 6]}), fit.predict(DATA)[1::2])
    assert_allclose(fit.predict({"g": lone, "x": 4}), fit.predict(DATA)[3:4])


def test_a_list_of_one_is_not_repeated_and_a_stray_row_is_named(fit):
    with pytest.raises(bh.BetahatError, match="equally long"):
        fit.predict({"g": ["b"], "x": [2, 4]})
    with pytest.raises(bh.BetahatError, match="Row 2 of the list is a tuple"):
        fit.predict([{"g": "b", "x": 2}, ("b", 3)])


@pytest.mark.parametrize("formula", ["~ x * g", "y ~ x * g", "y ~ .^2", "y > 2 ~ x * g"])
def test_a_model_matrix_has_the_columns_in_rs_order(formula):
    x, b = np.array(DATA["x"]), np.arange(6) % 2
    matrix = bh.model_matrix(formula, DATA)
    assert matrix.columns == ["Intercept", "x", "g[b]", "x:g[b]"]
    assert_allclose(matrix, np.column_stack([np.ones(6), x, b, x * b]))


def test_a_model_matrix_times_the_coefficients_is_the_prediction():
    formula, cars = "mpg ~ 0 + C(year) + poly(weight, 2) + C(origin):horsepower", "example:auto"
    fit = bh.ols(formula, cars)
    matrix = bh.model_matrix(formula, cars)
    assert matrix.columns == list(fit.tidy()["term"])
    assert_allclose(matrix.to_numpy() @ fit.tidy()["estimate"].to_numpy(), fit.predict(cars))


def test_a_missing_response_of_any_kind_drops_its_row():
    data = {"k": ["p", None, "q", "r"], "x": [1, 2, 3, 4]}
    with pytest.warns(bh.BetahatWarning, match="1 row.*k"):
        assert bh.model_matrix("k ~ x", data)["x"].to_list() == [1, 3, 4]
    assert len(bh.model_matrix("~ 1", data)) == 4
