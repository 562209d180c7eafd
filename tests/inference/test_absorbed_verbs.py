"""Selection, means and plots under absorbed effects, against R's fits with indicators."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly, r_answers

import betahat as bh

R = r_answers("verbs")
PANEL = pl.DataFrame(R["panel"])


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "y ~ x * g + z * g + u | firm + year", {"weights": "w"}),
        ("poisson", "k ~ x * g + z + u | firm + year", {}),
        ("logit", "case ~ x + g + z + u | firm", {}),  # conditional, as clogit
    ],
)
@pytest.mark.parametrize("data", [PANEL, in_batches(PANEL, 30)], ids=["frame", "batches"])
def test_selection_takes_the_steps_that_r_does(model, formula, options, data):
    with quietly():
        path = bh.selection_path(formula, data, model, **options)
    expected, steps = R["selection"][model], path.tidy()
    assert steps["term"].to_list()[1:] == expected["terms"]
    assert_allclose(steps["aic"], expected["aic"], rtol=1e-8)
    assert path.fit.formula.endswith(formula[formula.index("|") :])


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_selection_by_bic_counts_only_the_rows_that_the_effects_leave(model, response):
    singletons = PANEL.head(40).with_columns(firm=100 + pl.int_range(40))
    data = pl.concat([PANEL, singletons]).with_columns(size=pl.col("firm") / 7)
    with pytest.warns(bh.BetahatWarning, match="40 singletons") as warned:
        path = bh.selection_path(f"{response} ~ size + x + z | firm", data, model, criterion="bic")
    assert len(warned) == 1
    assert path.tidy()["term"].to_list() == [None, "size", "z"]  # the effects explain size
    with quietly():
        refits = [bh.fit(f"{response} ~ {x} | firm", data, model) for x in ("x + z", "x + z", "x")]
    assert_allclose(path.tidy()["bic"], [fit.bic for fit in refits], rtol=1e-9)


def test_selection_can_start_and_end_with_the_effects_alone():
    assert bh.select("y ~ z + u | firm", PANEL, criterion="bic").formula == "y ~ 1 | firm"
    assert bh.select("y ~ z + x | firm", PANEL, direction="forward").formula == "y ~ x | firm"


def test_a_selection_that_would_use_up_what_the_effects_leave_is_refused():
    rng = np.random.default_rng(0)
    data = {"firm": np.arange(40) // 2, **{f"x{k}": rng.normal(size=40) for k in range(26)}}
    with pytest.raises(bh.BetahatError, match="heading for an exact fit"):
        bh.select("x0 ~ . | firm", data, direction="forward")


@pytest.mark.parametrize("option", ["cluster", "groups"])
def test_cross_validation_says_that_whole_levels_were_held_out(option):
    with quietly(), pytest.raises(bh.BetahatError, match="holds out each 'firm' whole"):
        bh.cross_validate("y ~ x | firm", PANEL, **{option: "firm"})
