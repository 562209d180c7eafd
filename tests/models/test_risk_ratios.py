"""A family for counts, given a 0/1 outcome, estimates risk ratios and takes sampling weights."""

import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE, quietly, r_answers

import betahat as bh

R = r_answers("errors")["risks"]
PANEL = pl.read_csv(HERE / "data" / "panel.csv")


@pytest.mark.parametrize("cluster", [None, "state"])
@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
@pytest.mark.parametrize(("response", "scale"), [("b", 1), ("b == 1", 1234.5)])
def test_weighted_errors_are_svyglms(cluster, family, response, scale):
    rows = PANEL.with_columns(pl.col("w") * scale)
    with quietly():
        fit = bh.glm(f"{response} ~ x + g", rows, family, weights="w", cluster=cluster)
    assert_allclose(fit.coef, R[cluster or "rows"]["estimate"], rtol=1e-7)
    assert_allclose(fit.std_error, R[cluster or "rows"]["std_error"], rtol=1e-6)
    assert "as sampling weights" in str(fit)
    assert "risk ratio" in str(fit)


def test_counts_and_exposures_still_give_rate_ratios():
    counts = str(bh.poisson("k ~ x", PANEL, weights="w"))
    assert "rate ratio" in counts
    assert "as precisions" in counts
    assert "rate ratio" in str(bh.poisson("b ~ x + offset(log(w))", PANEL))


def test_a_saved_fit_keeps_its_meaning(tmp_path):
    fit = bh.poisson("b ~ x", PANEL, weights="w")
    bh.save(fit, tmp_path / "risk.json")
    assert str(bh.load(tmp_path / "risk.json")) == str(fit)
