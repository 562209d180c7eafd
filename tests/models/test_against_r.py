"""Least squares, logistic and multinomial fits equal R's, however the rows arrive."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import in_batches, mixed, quietly, r_answers

import betahat as bh

ANSWERS = r_answers("regression")


def name(case):
    return f"{case['formula']} {case['options'] or ''}"


@pytest.mark.parametrize("batch_rows", [None, 37])
@pytest.mark.parametrize("case", ANSWERS["fits"], ids=name)
def test_fit_matches_r(case, batch_rows):
    data = in_batches(mixed(), batch_rows) if batch_rows else mixed()
    with quietly():
        fit = bh.fit(case["formula"], data, case["model"], **dict(case["options"]))
    assert_allclose(fit.coef, np.array(case["estimate"], float), rtol=1e-9, atol=1e-11)
    assert_allclose(fit.std_error, np.array(case["std_error"], float), rtol=1e-8)
    glance = fit.glance().row(0, named=True)
    assert {key: glance[key] for key in case["glance"]} == pytest.approx(case["glance"], rel=1e-9)
    head = mixed().head(5)
    fitted = fit.predict(head) if case["model"] == "ols" else fit.predict_proba(head)[:, 1]
    assert_allclose(fitted, case["fitted"], rtol=1e-9)


@pytest.mark.parametrize("batch_rows", [None, 37])
@pytest.mark.parametrize("case", ANSWERS["multinomial"], ids=name)
def test_multinomial_matches_nnet(case, batch_rows):
    data = in_batches(mixed(), batch_rows) if batch_rows else mixed()
    fit = bh.multinomial(case["formula"], data, **dict(case["options"]))
    # nnet's quasi-Newton search stops at about six digits.
    assert_allclose(fit.coef, case["estimate"], atol=2e-6)
    assert_allclose(fit.std_error, case["std_error"], rtol=1e-5)
    assert fit.deviance == pytest.approx(case["deviance"], rel=1e-10)
    assert fit.glance()["aic"][0] == pytest.approx(case["aic"], rel=1e-10)
