"""The reference that an event study names is the period at zero."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE, in_batches, quietly, r_answers

import betahat as bh

R = r_answers("errors")["event"]
TREATED = pl.col("firm") % 2 == 1
PANEL = pl.read_csv(HERE / "data" / "panel.csv").with_columns(
    treated=TREATED.cast(int),
    flag=TREATED,
    arm=pl.when(TREATED).then(pl.lit("treated")).otherwise(pl.lit("control")),
    rel=pl.when(TREATED).then(pl.col("year") - 2005).otherwise(-1),
    far=pl.when(TREATED).then(pl.col("year") - 2005).otherwise(1000),
)


@pytest.mark.parametrize("effects", ["| firm + year", "+ C(firm) + C(year)", "+ C(year) | firm"])
@pytest.mark.parametrize(
    "term",
    [
        "treated:C(year, ref=2004)",
        "C(year, ref=2004):treated",
        "flag:C(year, ref=2004)",
        "arm:relevel(C(year), ref='2004')",
        "C(rel, ref=-1)",
        "C(far, ref=-1)",
        "treated:C(far, ref=-1)",
    ],
)
def test_estimates_are_fixests(term, effects):
    with quietly():
        fit = bh.ols(f"y ~ {term} {effects}", in_batches(PANEL, 100))
    named = zip(fit.terms, fit.coef, strict=True)
    own = [b for name, b in named if "ref =" in name and "[1000]" not in name]
    assert_allclose([b for b in own if np.isfinite(b)], R["estimate"], rtol=1e-7)


def test_the_reference_has_no_column_and_is_named():
    with quietly():
        fit = bh.ols("y ~ treated:C(year, ref=2004) | firm + year", PANEL, cluster="firm")
    assert_allclose(fit.std_error, R["std_error"], rtol=1e-6)
    assert "C(year, ref = 2004) = 2004" in str(fit)


def test_a_slope_for_each_level_is_kept_where_nothing_spans_it():
    with quietly():
        named, plain = (bh.ols(f"y ~ x:C(g{ref}) | firm", PANEL) for ref in (", ref='b'", ""))
    assert_allclose(named.coef, plain.coef[[1, 0, 2]])
