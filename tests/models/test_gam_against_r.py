"""Additive models give mgcv's answers, in every family."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import quietly, r_answers, standard_table

import betahat as bh

CASES = r_answers("gam")
pytestmark = pytest.mark.parametrize("name", CASES)


@cache
def fitted(name):
    case = CASES[name]
    with quietly():
        return bh.gam(case["formula"], standard_table(case["table"]), **case["options"])


def test_ordinary_terms(name):
    case, table = CASES[name], fitted(name).tidy()
    table = table.filter(~table["term"].str.starts_with("s("))
    assert_allclose(table["std_error"], case["std_error"], 1e-4)
    assert_allclose(
        (table["estimate"] - np.array(case["estimate"])) / table["std_error"], 0, 0, 1e-3
    )
    if "df" not in table.columns:  # mgcv has no Satterthwaite's
        assert_allclose(table["p_value"], case["p_value"], 1e-2, 1e-10)


def test_smooths(name):
    theirs, table = CASES[name]["smooths"], fitted(name).smooths()
    assert_allclose(table["edf"], theirs["edf"], 1e-3)
    assert_allclose(table["statistic"], theirs["statistic"], 2e-3)
    # mgcv works out a tail to within 2e-5.
    assert_allclose(table["p_value"], theirs["p_value"], 1e-2, 4e-5)


def test_predictions_and_their_bayesian_intervals(name):
    case, fit = CASES[name], fitted(name)
    rows = standard_table(case["table"])[case["rows"]]
    model = fit._model
    intervals = fit.predict_interval(rows, kind="confidence").to_numpy().T
    centre, low, high = map(model.link.apply, intervals)
    assert_allclose((centre - case["link"]) / case["link_error"], 0, atol=1e-3)
    errors = (high - low) / 2 / stats.t.ppf(0.975, model.wald.df)
    if model.wald.satterthwaite:  # which gives each row a multiple of its own
        with model.training_rows(standard_table(case["table"])) as used:
            errors = np.concatenate(list(used.map(model.row_variances)))[case["rows"]] ** 0.5
    assert_allclose(errors, case["link_error"], 1e-3)


def test_fit_statistics(name):
    case, fit = CASES[name], fitted(name)
    assert fit.deviance == pytest.approx(case["deviance"], rel=1e-4)
    assert fit._model.dispersion == pytest.approx(case["scale"], rel=1e-4)
    assert fit.reml == pytest.approx(case["criterion"], abs=1e-4)
    # docs/gam.md says how AIC departs from mgcv's, outside the plain Gaussian model.
    if case["options"] == {"family": "gaussian"} and "|" not in case["formula"]:
        assert fit.aic == pytest.approx(case["aic"], abs=0.01)
    elif case["options"]["family"] in ("gaussian", "binomial", "poisson", "negative_binomial"):
        assert fit.aic == pytest.approx(case["aic"], abs=0.6)
    if case["theta"]:
        assert fit.theta == pytest.approx(case["theta"], rel=1e-4)
