"""Adjusted means of nested factors, against emmeans."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly, r_answers

import betahat as bh

R = r_answers("nested")
ROWS = pl.DataFrame(R["rows"], strict=False)


def fitted(formula, model="ols", rows=ROWS):
    with quietly():
        return bh.fit(formula, rows, model)


@pytest.mark.parametrize("case", R["cases"], ids=lambda c: f"{c['formula']}: {c['factors']}")
def test_means_and_pairs_match_emmeans(case):
    fit, rows = fitted(case["formula"], case["model"]), in_batches(ROWS.sort("x"), 7)
    found = bh.means(fit, rows, case["factors"], by=case["by"], at=case["at"])
    table, pairs = found.tidy(), found.pairs("holm")
    for name, labels in case["keys"].items():
        assert table[name].cast(str).to_list() == labels
    for name in ("estimate", "std_error"):
        assert_allclose(table[name], case[name], rtol=1e-7)
    assert_allclose(pairs.std_error, case["pairs"]["std_error"], rtol=1e-7)
    assert_allclose(pairs.tidy()["p_value"], case["pairs"]["p_value"], rtol=1e-6, atol=1e-12)


def test_probabilities_of_classes_are_averaged_within_the_nest():
    rows = ROWS.with_columns(kind=pl.Series(np.arange(len(ROWS)) % 3).cast(str))
    found = bh.means(fitted("kind ~ site + plot", "multinomial", rows), rows, "site")
    shares = rows.group_by("site", "plot").agg((pl.col("kind") == "0").mean())
    expected = shares.group_by("site").agg(pl.mean("kind")).sort("site")["kind"]
    assert_allclose(found.estimate[:3], expected, rtol=1e-6)
    assert "plot in site" in str(found)


def test_a_nest_with_one_contrast_leaves_the_others_adjusted():
    means = bh.means(fitted("y ~ site + plot"), ROWS, "plot", by="site")
    plain = means.contrast("pairwise", adjust="none").tidy()
    sizes = plain.select(pl.len().over("site")).to_series()
    assert sizes.min() == 1 < sizes.max()
    sidak = 1 - (1 - plain["p_value"]) ** sizes
    assert_allclose(means.contrast("pairwise", adjust="sidak").p_value, sidak, atol=1e-12)


def test_a_control_is_compared_within_its_own_nest():
    found = bh.means(fitted("y ~ site + plot"), ROWS, "plot", by="site")
    table = found.pairs(control="p3").tidy()
    assert table.select("site", "contrast").rows() == [("B", "p4 - p3"), ("B", "p5 - p3")]
    with pytest.raises(bh.BetahatError, match="No group has both"):
        found.pairs(control="p6")


def test_a_site_with_none_of_the_plots_asked_for_has_no_mean():
    fit = fitted("y ~ site / number")
    with pytest.warns(bh.BetahatWarning, match="lacks a combination"):
        found = bh.means(fit, ROWS, "site", at={"number": ["n2", "n3"]})
    assert np.isnan(found.estimate).tolist() == [False, False, True]
    with pytest.raises(bh.BetahatError, match="occur together"):
        bh.means(fit, ROWS, "number", at={"site": "C", "number": "n3"})


def test_a_few_other_rows_do_not_make_crossed_factors_nested():
    fit, few = fitted("y ~ dose + plot"), ROWS.unique("plot", maintain_order=True)
    assert_allclose(bh.means(fit, few, "dose").estimate, bh.means(fit, ROWS, "dose").estimate)


def test_a_factor_is_not_nested_in_what_its_parent_is_crossed_with():
    firm, year = np.divmod(np.arange(48), 4)
    y = np.random.default_rng(0).normal(size=48)
    grid = pl.DataFrame({"firm": firm, "year": year, "state": firm % 3, "y": y})
    data = grid[3:]  # the first firm is seen in one year only
    with quietly():
        fit = bh.ols("y ~ C(firm) + C(state):C(year)", data)
    found = bh.means(fit, data)
    assert_allclose(found.estimate, fit.predict(grid).mean())
    assert "firm in state\n" in str(found)
