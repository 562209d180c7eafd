"""Contrasts of means and of marginal effects, and polynomial coding, against R."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import quietly, r_answers

import betahat as bh
from betahat.design.variables import polynomial_contrasts

R = r_answers("contrasts")
SEATS = bh.example("carseats")
TABLES = {name: pl.DataFrame(x, strict=False) for name, x in R["tables"].items()} | {"seats": SEATS}


def assert_like_r(contrasts, expected, rtol=1e-7):
    table = contrasts.tidy()
    for name, values in expected.items():
        assert_allclose(table[name], values, rtol=rtol, atol=1e-10, err_msg=name)
    assert_allclose(contrasts.vcov.diagonal(), np.square(expected["std_error"]), rtol=rtol)


def shelves(rows=SEATS, formula="Sales ~ ShelveLoc * US", **options):
    return bh.means(bh.fit(formula, rows, **options), rows, "ShelveLoc", by="US")


@pytest.mark.parametrize("case", R["means"], ids=lambda case: case["fit"]["formula"])
def test_contrasts_of_means_match_emmeans(case):
    rows = TABLES[case["table"]]
    with quietly():
        fit = bh.fit(data=rows, **case["fit"])
    means = bh.means(fit, rows, case["factor"], by=case["by"])
    rtol = 1e-4 if fit.model == "mixed" else 1e-7  # lmerTest differentiates numerically
    assert_allclose(means.vcov, case["vcov"], rtol=rtol, atol=1e-9)
    assert_like_r(means.contrast("poly"), case["poly"], rtol)
    for adjust, expected in case["own"].items():
        assert_like_r(means.contrast(case["weights"], adjust=adjust), expected, rtol)
    if case["by"]:
        assert_like_r(means.pairs().contrast("pairwise"), case["twice"])


def test_contrasts_of_slopes_match_emtrends():
    effects = bh.marginal_effects(bh.ols("Sales ~ Price * ShelveLoc", SEATS), SEATS, by="ShelveLoc")
    table = effects.contrast("pairwise", adjust="none").tidy().filter(term="Price")
    for name, values in R["slopes"].items():
        assert_allclose(table[name], values, rtol=1e-6)


def test_ratios_of_effects_are_compared_as_ratios():
    fit = bh.logit("US ~ Urban * ShelveLoc", SEATS)
    effects = bh.marginal_effects(fit, SEATS, by="ShelveLoc", scale="ratio")
    risks = bh.means(fit, SEATS, "Urban", by="ShelveLoc", average="observed")
    expected = risks.pairs(control="No", scale="ratio").contrast("pairwise").tidy()
    found = effects.contrast("pairwise").tidy().filter(term="Urban")
    assert found["contrast"][0] == expected["contrast"][0] == "Yes / No; Bad / Good"
    assert_allclose(found[:, -6:], expected[:, -6:], rtol=1e-8)


def test_effects_with_no_groups_are_compared_with_each_other():
    fit = bh.ols("Sales ~ Price + CompPrice", SEATS)
    effects, test = bh.marginal_effects(fit, SEATS), fit.test("Price + CompPrice")
    assert_allclose(effects.contrast({"both": [1, 1]}).p_value, test.p_value, rtol=1e-6)


def test_every_way_to_a_difference_of_differences_gives_the_interaction():
    means = shelves()
    expected = bh.ols("Sales ~ ShelveLoc * US", SEATS)["ShelveLoc[Good]:US[Yes]"]
    for found in (
        means.contrast({"it": [1, -1, 0, -1, 1, 0]}),
        means.contrast({"good": {"Good": 1, "Bad": -1}}).contrast({"it": [-1, 1]}),
        means.contrast({"US": [-1, 1]}, across="US").contrast({"it": [-1, 1, 0]}),
        means.pairs(control="Bad").contrast({"it": [-1, 0, 1, 0]}),
    ):
        assert_allclose(found.estimate, [expected["estimate"]])
        assert_allclose(found.p_value, [expected["p_value"]])


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_only_contrasts_that_need_an_empty_cell_are_lost(unit):
    with quietly():
        means = shelves(SEATS.filter((pl.col("ShelveLoc") != "Good") | (pl.col("US") != "No")))
    with pytest.warns(bh.BetahatWarning, match="lacks a combination"):
        found = means.contrast({"needs": [-unit, unit, 0], "spares": [-unit, 0, unit]})
    assert np.isnan(found.estimate).tolist() == [True, False, False, False]


def test_each_class_has_its_own_contrasts():
    fit = bh.multinomial("ShelveLoc ~ US * Urban", SEATS)
    table = bh.means(fit, SEATS, "US", by="Urban").pairs().contrast("pairwise").tidy()
    assert table["class"].to_list() == ["Bad", "Good", "Medium"]
    assert abs(table["estimate"].sum()) < 1e-12 < table["estimate"].abs().min()


def test_a_penalised_fit_has_estimates_alone():
    means = shelves(model="ridge")
    assert means.contrast("poly").tidy().columns == ["US", "contrast", "estimate"]
    with pytest.raises(bh.BetahatError, match="standard errors"):
        _ = means.vcov


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ("helmert", {}, "poly"),
        ([-1, 0, 1], {}, "each contrast's name"),
        ({"a": [1, -1]}, {}, "has 2 weights. Give 3"),
        ({"a": [0, 0, 0]}, {}, "not all zero"),
        ({"a": [1, np.nan, 0]}, {}, "finite numbers"),
        ({"a": [[1], [1, 2]]}, {}, "finite numbers"),
        ({"a": {"Goood": 1}}, {}, "not among the labels"),
        ({"a": [1, 1, 0]}, {"scale": "ratio"}, "add up to zero"),
        ("poly", {"across": ["ShelveLoc", "US"]}, "a trend over one column"),
        ("poly", {"across": "Urban"}, "across"),
        ("poly", {"adjust": "tukey"}, "adjust"),
    ],
)
def test_refusals(weights, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        shelves().contrast(weights, **options)


def test_polynomial_coding_matches_r(tmp_path):
    fit = bh.ols("Sales ~ C(Education, contr.poly) * US + Price", SEATS)
    assert_allclose(np.c_[fit.coef, fit.std_error], R["trends"], rtol=1e-8)
    assert [term[-4:] for term in fit.terms[1:5]] == ["[.L]", "[.Q]", "[.C]", "[^4]"]
    plain = bh.ols("Sales ~ C(Education) * US + Price", SEATS)
    for kind in ("II", "III"):
        tables = (bh.anova(own, data=SEATS, kind=kind)["p_value"] for own in (fit, plain))
        assert_allclose(*tables, rtol=1e-7)
    bh.save(fit, tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(SEATS), plain.predict(SEATS))


@pytest.mark.parametrize("n_levels", [2, 7, 101])
def test_polynomials_stay_orthogonal_at_any_degree(n_levels):
    rows = np.vstack([np.ones(n_levels), polynomial_contrasts(n_levels, n_levels - 1)])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    assert_allclose(rows @ rows.T, np.eye(n_levels), atol=1e-14)


@pytest.mark.parametrize("options", [{"impute": True}, {"lump": 100}])
def test_no_trend_runs_over_a_level_that_was_added(options):
    rows = SEATS.with_columns(pl.when(pl.col("Age") > 30).then("ShelveLoc"))
    with quietly():
        with pytest.raises(bh.BetahatError, match="no place in a trend"):
            bh.ols("Sales ~ C(ShelveLoc, poly)", rows, **options)
        means = bh.means(bh.ols("Sales ~ ShelveLoc", rows, **options), rows, "ShelveLoc")
    with pytest.raises(bh.BetahatError, match="no place in a trend"):
        means.contrast("poly")


def test_dask_gives_the_same_contrasts():
    remote = pytest.importorskip("dask.dataframe").from_pandas(SEATS.to_pandas(), npartitions=3)
    formula = "Sales ~ C(ShelveLoc, poly) * US + Price"
    local, found = (shelves(rows, formula).contrast("poly").tidy() for rows in (SEATS, remote))
    assert_allclose(found[:, 2:], local[:, 2:], rtol=1e-8)


def test_means_have_one_covariance_whether_effects_are_absorbed_or_written():
    absorbed, written = (
        bh.means(bh.ols(f"Sales ~ ShelveLoc {joint} US", SEATS, vcov="HC1"), SEATS, "ShelveLoc")
        for joint in "|+"
    )
    assert_allclose(absorbed.vcov, written.vcov, rtol=1e-8)


def test_polynomial_coding_changes_no_test_of_a_term():
    tables = (
        bh.anova(bh.ols(f"Sales ~ {g} + {g}:Price + {g}:US", SEATS), data=SEATS, kind="III")
        for g in ("ShelveLoc", "C(ShelveLoc, poly)")
    )
    assert_allclose(*(table["p_value"] for table in tables), rtol=1e-7)


def test_a_comparison_that_the_model_makes_zero_has_no_test():
    rng = np.random.default_rng(0)
    (x, z), (g, side) = rng.normal(size=(2, 500)), rng.integers([[6], [2]], size=(2, 500))
    rows = {"x": x, "z": z, "year": rng.integers(2000, 2020, 500), "g": g, "side": side}
    rows["y"] = rng.poisson(np.exp(1 + x / 3 + z / 2 + g / 5))
    counts = bh.poisson("y ~ x + z + C(g) + C(side)", rows)
    line = bh.ols("y ~ x * year + z + C(g) + C(side)", rows)
    ratios = bh.marginal_effects(counts, rows, by="side", scale="ratio").contrast("pairwise")
    gaps = bh.means(line, rows, "g", by="side", average="observed").pairs().contrast("pairwise")
    for found, nothing in ((ratios, 1), (gaps, 0)):
        assert (found.estimate == nothing).all()
        assert not found.std_error.any()
        assert np.isnan(found.p_value).all()
    slopes = bh.marginal_effects(line, rows, by="side").contrast("pairwise")
    assert np.isfinite(slopes.p_value).tolist() == [True, True] + [False] * 7


def test_a_comparison_of_distant_means_keeps_its_test():
    rng = np.random.default_rng(0)
    rows = {"t": 1e9 + rng.normal(size=50), "g": ["a", "b"] * 25, "y": rng.normal(size=50)}
    fit = bh.ols("y ~ t + g", rows)
    found = bh.means(fit, rows, "g", at={"t": 0}).pairs()
    assert_allclose(found.p_value, fit.tidy()["p_value"][2], rtol=1e-4)


@pytest.mark.parametrize("x", ["x", "C(x > 0)"])
def test_a_tiny_true_difference_of_effects_is_kept(x):
    rng = np.random.default_rng(0)
    rows = dict(zip("xzy", rng.normal(size=(3, 200)), strict=True))
    fit = bh.ols(f"y ~ {x} * z", rows)
    new = {"x": [1, 1], "z": [1 + 2.0**-30, 1], "side": ["a", "b"]}
    found = bh.marginal_effects(fit, new, by="side").contrast("pairwise")
    assert_allclose(found.estimate[0], fit.coef[-1] * 2.0**-30, rtol=1e-4)
    assert_allclose(found.p_value[0], fit.tidy()["p_value"][-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "terms", "scale"),
    [
        (bh.ols, "sin(t) + cos(t)", "difference"),
        (bh.ols, "sin(t) + cos(t)", "ratio"),
        (bh.ols, "I(z**2)", "difference"),
        (bh.ols, "t:z", "difference"),
        (bh.ols, "C(t > 20):z", "difference"),
        (bh.poisson, "I(z**2)", "difference"),
        (bh.multinomial, "I(z**2)", "difference"),
    ],
)
def test_an_effect_that_cancels_over_the_rows_has_no_test(model, terms, scale):
    rng = np.random.default_rng(0)
    z = rng.permutation(np.outer(rng.normal(size=60), [1, -1]).ravel())
    rows = {"t": np.arange(120) * np.pi / 6, "z": z, "y": rng.integers(3, size=120)}
    effects = bh.marginal_effects(model(f"y ~ {terms}", rows), rows, scale=scale)
    first = effects.tidy().row(0, named=True)
    assert (first["estimate"], first["std_error"]) == (scale == "ratio", 0)
    assert np.isnan(first["p_value"])
    assert not effects.vcov[0].any()
