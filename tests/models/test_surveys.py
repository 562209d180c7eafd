"""Sampling weights, strata and subpopulations, against R's survey package."""

import pytest
from numpy.testing import assert_allclose
from support import HERE, r_answers, standard_table

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

R = r_answers("surveys")
DESIGN = {"sampling_weights": "pw", "strata": "stype"}


def path_of(table):
    return HERE / f"data/standard/{table}.csv"


@pytest.fixture(scope="module")
def schools():
    return standard_table("apistrat")


@pytest.mark.parametrize("case", R["cases"], ids=lambda x: f"{x['formula']}, {x['family']}")
def test_fits_match_svyglm(case):
    data = bh.source(path_of(case["table"]), where=case["where"])
    family = {"family": case["family"]} | ({"link": "log"} if case["family"] == "gamma" else {})
    fits = [bh.glm(case["formula"], data, **family, **case["options"])]
    if case["family"] == "gaussian":
        fits.append(bh.ols(case["formula"], data, **case["options"]))
    for fit in fits:
        for name in ("estimate", "std_error", "p_value", "conf_low"):
            assert_allclose(fit.tidy()[name], case[name], rtol=1e-5, err_msg=name)
        joint = fit.test(case["term"])
        assert joint.df_residual == case["df"]
        assert_allclose(joint.p_value, case["joint"], rtol=1e-5)
