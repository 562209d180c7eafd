"""Robust regression against MASS::rlm, and against its definition on data too large to commit."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE, in_batches, mixed, quietly, r_answers

import betahat as bh
from betahat.base import limits

PSI = ["huber", "bisquare"]
FITS = r_answers("robust")["fits"]


def by_definition(x, y, psi):
    """Reweight least squares in memory until nothing moves."""
    x, weights = np.column_stack([np.ones(len(y)), x]), np.ones(len(y))
    for _ in range(120):
        coef = np.linalg.solve(x.T * weights @ x, x.T * weights @ y)
        sizes = np.abs(y - x @ coef)
        scale = np.median(sizes) / 0.6745
        if psi == "huber":
            weights = np.minimum(1, 1.345 * scale / sizes)
        else:
            weights = np.maximum(0, 1 - (sizes / scale / 4.685) ** 2) ** 2
    return coef, scale


@pytest.mark.parametrize("size", [None, 150])
@pytest.mark.parametrize("case", FITS, ids=lambda case: f"{case['formula']} {case['options']}")
def test_matches_rlm_however_rows_are_split(case, size):
    data = in_batches(mixed(), size) if size else mixed()
    fit = bh.robust(case["formula"], data, **case["options"])
    assert_allclose(fit.coef, case["estimate"], rtol=1e-8)
    assert_allclose(fit.std_error, case["std_error"], rtol=1e-8)
    assert_allclose(fit.glance()["sigma"], case["sigma"], rtol=1e-9)
    assert_allclose(fit.augment(mixed())["robust_weight"][:40], case["weights"], atol=1e-8)


@pytest.mark.parametrize("psi", PSI)
def test_reaches_the_same_solution_as_rlm_where_there_are_several(psi):
    for case in r_answers("robust")["mixtures"]:
        fit = bh.robust("y ~ x", {"x": case["x"], "y": case["y"]}, psi=psi)
        assert_allclose(fit.coef, case[psi], rtol=1e-8)


@pytest.mark.parametrize("psi", PSI)
@pytest.mark.parametrize("errors", ["heavy", "skewed", "shifted", "leverage", "wild"])
def test_large_data_reaches_the_definition(psi, errors):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(70_000, 3))
    y = x @ [1, -2, 3] + (rng.lognormal(size=len(x)) if errors == "skewed" else 0)
    y += rng.standard_t(3, len(x))
    if errors == "shifted":
        y[:10_000] += 30
    elif errors == "leverage":
        x[:400, 0] += 25
    elif errors == "wild":
        y[7] = 1e15
    fit = bh.robust("y ~ x", {"x": x, "y": y}, psi=psi)
    coef, scale = by_definition(x, y, psi)
    assert_allclose([*fit.coef, fit.sigma], [*coef, scale], rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("psi", PSI)
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_do_not_matter(psi, unit):
    fit = bh.robust("y ~ x + z", mixed(), psi=psi)
    data = mixed().with_columns(pl.col("y") * unit, pl.col("x") / unit)
    other = bh.robust("y ~ x + z", data, psi=psi)
    assert_allclose(other.coef / [unit, unit**2, unit], fit.coef, rtol=1e-10)
    assert_allclose(other.std_error / [unit, unit**2, unit], fit.std_error, rtol=1e-10)


def test_an_offset_is_taken_from_the_response_and_a_large_one_costs_no_digits():
    fit = bh.robust("y ~ x + offset(z)", mixed())
    other = bh.robust("I(y - z + 1e9) ~ I(x + 1e8)", mixed())
    assert_allclose([other.coef[1], other.sigma], [fit.coef[1], fit.sigma], rtol=1e-6)


@pytest.mark.parametrize("psi", PSI)
@pytest.mark.parametrize("copies", [1, 3_000])
def test_most_rows_on_a_line(psi, copies):
    data = pl.concat([pl.read_csv(HERE / "cases" / "robust-exact-fit" / "train.csv")] * copies)
    with pytest.warns(bh.BetahatWarning, match="fitted exactly"):
        fit = bh.robust("y ~ x", data, psi=psi)
    assert_allclose(fit.coef, [7, 0.5], rtol=1e-11)
    assert fit.sigma == 0
    weights = fit.augment(data)["robust_weight"]
    assert weights.to_list() == (data["y"] == 7 + data["x"] / 2).to_list()


@pytest.mark.parametrize("psi", PSI)
@pytest.mark.parametrize("usual", [0.0, 0.1, 1e9])
def test_a_response_that_is_mostly_constant(psi, usual):
    y = np.full(40, usual)
    y[[3, 17, 30]] += [5, 8, 1]
    with pytest.warns(bh.BetahatWarning, match="fitted exactly"):
        fit = bh.robust("y ~ x", {"x": np.arange(40), "y": y}, psi=psi)
    assert_allclose(fit.coef, [usual, 0], rtol=1e-12, atol=1e-12 * (1 + usual))


def test_a_slow_approach_to_an_exact_fit_arrives():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(50, 3))
        y = x.sum(axis=1) + 5 * rng.normal(size=50) * (np.arange(50) < 11)
        with quietly():
            fit = bh.robust("y ~ x", {"x": x, "y": y})
        assert_allclose(
            fit.coef, [0, 1, 1, 1] if fit.sigma == 0 else by_definition(x, y, "huber")[0], atol=1e-6
        )


def test_a_collinear_column_is_left_out():
    with pytest.warns(bh.BetahatWarning, match="No estimate"):
        fit = bh.robust("y ~ x + z + I(x + z) + g", mixed())
    assert_allclose(np.delete(fit.coef, 3), FITS[0]["estimate"], rtol=1e-8)


def test_refusals(monkeypatch):
    with pytest.raises(bh.BetahatError, match="bisquare"):
        bh.robust("y ~ x", mixed(), psi="bisqare")
    with pytest.raises(bh.BetahatError, match="logit"):
        bh.robust("region ~ x", mixed())
    torn = {"y": [*np.linspace(-1, 1, 20), -50, 50], "g": ["a"] * 20 + ["b"] * 2}
    with pytest.raises(bh.BetahatError, match=r"g\[b\].*weight of zero"):
        bh.robust("y ~ g", torn, psi="bisquare")
    monkeypatch.setattr(limits, "ROBUST_STEPS", 2)
    with pytest.raises(bh.BetahatError, match="did not settle"):
        bh.robust("y ~ x", mixed())


@pytest.mark.filterwarnings("ignore:.*few clusters")
@pytest.mark.parametrize("case", r_answers("robust")["sandwiches"], ids=lambda x: str(x["options"]))
def test_weights_match_rlm_and_errors_match_sandwich(case):
    kinds = {name: {"vcov": name} for name in ("classical", "HC0", "HC1")}
    kinds |= {"HAC": {"vcov": "HAC", "lags": 3}, "firm": {"cluster": "firm"}}
    for name, errors in kinds.items():
        fit = bh.robust("y ~ x + z + g", in_batches(mixed(), 150), **case["options"], **errors)
        assert_allclose([*fit.coef, fit.sigma], [*case["estimate"], case["sigma"]], rtol=1e-8)
        assert_allclose(fit.std_error, case[name], rtol=1e-7, err_msg=name)
    assert_allclose(fit.augment(mixed())["robust_weight"][:40], case["weights"], atol=1e-8)
    with fit._model.training_rows(mixed()) as rows:
        assert_allclose(next(rows.map(fit._model.influence))[0][:40], case["hat"], rtol=1e-8)


@pytest.mark.parametrize("psi", PSI)
@pytest.mark.parametrize(("n_rows", "unit"), [(300, 1e-40), (300, 1e40), (70_000, 1)])
def test_weights_are_rows_times_their_roots_at_any_scale(psi, n_rows, unit):
    rng = np.random.default_rng(5)
    x, root = rng.normal(size=n_rows), rng.lognormal(size=n_rows)
    y = 100 + x + rng.standard_t(3, n_rows) / root
    rows = {"x": x, "y": y, "root": root, "w": unit * root**2}
    fit = bh.robust("y ~ x", rows, psi=psi, weights="w", vcov="HC1")
    plain = bh.robust("I(y * root) ~ 0 + root + I(x * root)", rows, psi=psi, vcov="HC1")
    assert_allclose([fit.coef, fit.std_error], [plain.coef, plain.std_error], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("psi", PSI)
def test_clustered_intervals_cover(psi):
    rng, cluster, missed = np.random.default_rng(0), np.arange(60).repeat(8), 0
    for _ in range(600):
        x = rng.normal(size=60)[cluster] + rng.normal(size=480)
        y = rng.normal(size=60)[cluster] + rng.standard_t(3, 480) * (0.5 + np.abs(x) / 2)
        with quietly():
            fit = bh.robust("y ~ x", {"x": x, "y": y, "c": cluster}, psi=psi, cluster="c")
        missed += fit["x"]["p_value"] < 0.05
    assert 0.03 < missed / 600 < 0.08


def test_sandwich_errors_that_cannot_be_right_are_refused():
    with pytest.raises(bh.BetahatError, match=r"HC3 needs each row's leverage.*Use HC1"):
        bh.robust("y ~ x", mixed(), vcov="HC3")
    rows = {"y": [*np.sin(np.arange(30)), -50, 50], "g": ["a"] * 30 + ["b"] * 2}
    with pytest.raises(bh.BetahatError, match=r"determine 'g\[b\]' are near the fit"):
        bh.robust("y ~ g", rows, vcov="HC1")


def test_anova_refuses_fits_with_different_losses():
    small, big = bh.robust("y ~ x", mixed(), psi="bisquare"), bh.robust("y ~ x + z", mixed())
    with pytest.raises(bh.BetahatError, match="different losses, 'bisquare' and 'huber'"):
        bh.anova(small, big)
