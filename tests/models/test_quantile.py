"""Quantile regression: R's answers, exactness, ties, and what is said of them."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize
from scipy.stats import norm, t
from support import in_batches, mixed, quietly, r_answers, standard_table

import betahat as bh
from betahat.base import tuning
from betahat.solvers.quantile import search, simplex

ENGEL = "foodexp ~ income"


def hold_few_rows(monkeypatch, near=12):
    monkeypatch.setattr(tuning, "QUANTILE_NEAR_ROWS", near)
    monkeypatch.setattr(tuning, "QUANTILE_NEAR_ROWS_A_COLUMN", 4)
    monkeypatch.setattr(tuning, "QUANTILE_START_MULTIPLE", 2)


def pinball(residuals, tau):
    return residuals * (tau - (residuals < 0))


@pytest.mark.filterwarnings("ignore:Only about")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("case", r_answers("quantile"), ids=lambda x: f"{x['formula']} {x['tau']}")
def test_matches_rq(case, streamed, monkeypatch):
    data = mixed() if case["table"] == "mixed" else standard_table(case["table"])
    if streamed:
        hold_few_rows(monkeypatch)
        data = in_batches(data, 70)
    fit = bh.quantile(case["formula"], data, tau=case["tau"], weights=case["weights"])
    assert fit.is_unique
    assert_allclose(fit.coef, case["estimate"], rtol=1e-10)
    assert_allclose(fit.pinball, case["pinball"], rtol=1e-10)
    # R takes 1.5e-8 from each gap between its fits, whatever the units.
    assert_allclose(fit.std_error, case["std_error"], rtol=1e-4)
    margins = t.ppf(0.975, case["df"]) * fit.std_error
    assert_allclose(fit.tidy()["conf_high"] - fit.coef, margins, rtol=1e-9)


def awkward(seed):
    """Draw a study with ties, rare levels, heavy tails or an extreme quantile."""
    rng = np.random.default_rng(seed)
    n = rng.choice([12, 40, 200, 400])
    x = rng.normal(size=n) if seed % 2 else rng.integers(0, 4, n) * 1.0
    responses = [
        x + rng.normal(size=n),
        rng.poisson(2, n) * 1.0,
        rng.standard_cauchy(n),
        (rng.random(n) < 0.3) * rng.exponential(size=n),
        np.round(x + rng.normal(size=n), 1),
    ]
    columns = {"y": responses[seed % 5], "x": x, "h": np.resize(["u", "v"], n)}
    columns["g"] = rng.choice(list("abcdef"), n, p=[0.3, 0.3, 0.2, 0.1, 0.08, 0.02])
    columns["k"] = rng.integers(1, 4 if seed % 3 == 0 else 2, n)
    formula = rng.choice(["y ~ 1", "y ~ x", "y ~ g", "y ~ g + h", "y ~ x*h + g", "y ~ 0 + x"])
    return str(formula), pl.DataFrame(columns), rng.choice([0.5, 0.5, 0.25, 0.9, 0.01, 0.999])


@pytest.mark.parametrize("seed", range(60))
def test_every_route_order_and_coding_gives_one_exact_solution(seed, monkeypatch):
    formula, data, tau = awkward(seed)
    repeated = data[np.random.default_rng(0).permutation(np.repeat(range(len(data)), data["k"]))]
    with quietly():
        fit = bh.quantile(formula, data, tau=tau, counts="k")
        hold_few_rows(monkeypatch)
        other = bh.quantile(formula.replace("g", "C(g, sum)"), in_batches(repeated, 150), tau=tau)
    x, k = np.asarray(bh.model_matrix(formula, data), float), data["k"].to_numpy()
    bounds = np.outer(k, [tau - 1, tau])
    dual = linprog(-data["y"].to_numpy(), A_eq=x.T, b_eq=np.zeros(x.shape[1]), bounds=bounds)
    assert k @ pinball(fit.residuals(data), tau) == pytest.approx(-dual.fun, abs=1e-8)
    assert_allclose(other.predict(data), fit.predict(data), atol=1e-9)
    assert other.is_unique == fit.is_unique


@pytest.mark.parametrize("seed", range(15))
def test_of_many_solutions_it_takes_that_of_least_squares(seed):
    rng = np.random.default_rng(seed)
    data = {"y": rng.integers(0, 6, 8) * 1.0, "a": np.arange(8) % 2, "b": np.arange(8) // 2 % 3}
    x, y = np.column_stack([np.ones(8), data["a"], data["b"]]), data["y"]
    corners = (list(rows) for rows in combinations(range(8), 3))
    planes = np.array(
        [np.linalg.solve(x[h], y[h]) for h in corners if abs(np.linalg.det(x[h])) > 0.5]
    )
    losses = np.abs(y - planes @ x.T).sum(axis=1)
    best = np.unique(planes[losses < losses.min() + 1e-9].round(9), axis=0)
    shares = minimize(
        lambda s: ((y - x @ (s @ best)) ** 2).sum(),
        np.full(len(best), 1 / len(best)),
        bounds=[(0, 1)] * len(best),
        constraints={"type": "eq", "fun": lambda s: s.sum() - 1},
        tol=1e-13,
    ).x
    with quietly():
        fit = bh.quantile("y ~ a + b", data)
    assert_allclose(fit.coef, shares @ best, atol=1e-5)
    assert fit.is_unique == (len(best) == 1) == ("not unique" not in str(fit))


@pytest.mark.parametrize("tau", [0.5, 0.9995])
@pytest.mark.parametrize("discrete", [False, True])
def test_few_rows_are_held_however_many_are_tied(discrete, tau, monkeypatch):
    rng, n, held = np.random.default_rng(0), 100_000, []
    y = rng.poisson(2, n) * 1.0 if discrete else rng.standard_cauchy(n)
    group = np.where(np.arange(n) < 3, "rare", np.resize(["a", "b"], n))
    solve = search.best_vertex
    monkeypatch.setattr(
        search, "best_vertex", lambda *x, **named: held.append(len(x[1])) or solve(*x, **named)
    )
    hold_few_rows(monkeypatch, 200)
    with quietly():
        fit = bh.quantile("y ~ 0 + g", {"y": y, "g": group}, tau=tau)
    for level, estimate in zip(["a", "b", "rare"], fit.coef, strict=True):
        own = y[group == level]
        assert np.mean(own < estimate - 1e-12) <= tau <= np.mean(own <= estimate + 1e-12)
    assert max(held) < n / 20


def test_clustered_errors_are_the_sandwich_of_the_signs():
    data, tau = mixed(), 0.4
    z = norm.ppf(tau)
    h = (norm.ppf(0.975) ** 2 * 1.5 * norm.pdf(z) ** 2 / (2 * z**2 + 1) / 400) ** (1 / 3)
    fits = bh.quantile("y ~ x + z", data, tau=[tau - h, tau, tau + h])
    low, fitted, high = fits.predict(data).T
    x, residuals = np.c_[np.ones(400), data["x", "z"].to_numpy()], data["y"].to_numpy() - fitted
    signs, on_fit = tau - (residuals < 0), np.abs(residuals) < 1e-9
    signs[on_fit] = -signs[~on_fit].sum() / on_fit.sum()
    firms = data["firm"].to_numpy()
    sums = np.array([signs[firms == firm] @ x[firms == firm] for firm in np.unique(firms)])
    shifts = sums @ np.linalg.inv(x.T * (2 * h / (high - low)) @ x)
    expected = shifts.T @ shifts * len(sums) / (len(sums) - 1) * 399 / 397
    assert_allclose(bh.quantile("y ~ x + z", data, tau=tau, cluster="firm").vcov, expected)


def test_several_quantiles_are_the_fits_to_each(tmp_path):
    data = standard_table("engel")
    fits, one = bh.quantile(ENGEL, data, tau=[0.75, 0.25]), bh.quantile(ENGEL, data, tau=0.75)
    bh.save(fits, tmp_path / "fits.json")
    for each in (fits, bh.load(tmp_path / "fits.json")):
        assert each.tidy()["tau", "term"].rows()[1:3] == [(0.25, "income"), (0.75, "Intercept")]
        assert_allclose(each[0.75].vcov, one.vcov)
        assert_allclose(each.std_error[1], one.std_error)
        assert_allclose(each.predict(data)[:, 1], one.predict(data))
        assert_allclose(each.augment(data)["fitted_0.75"], one.predict(data))
        assert each.glance()["tau"].to_list() == list(each) == [0.25, 0.75]
    assert all(f"tau = {tau}" in str(bh.table(fits)) for tau in fits)
    for verb in (bh.evaluate, bh.marginal_effects, bh.check, bh.bootstrap):
        with pytest.raises(bh.BetahatError, match=r"Pick one, as in fits\[0.25\]"):
            verb(fits, data)
    with pytest.raises(bh.BetahatError, match="one tau at a time"):
        bh.cross_validate(ENGEL, data, tau=[0.25, 0.75])
    with pytest.warns(bh.BetahatWarning, match="cross in 1 row"):
        fits.predict({"income": [-5000, 1000]})


def test_crossing_in_the_training_rows_is_counted():
    data, taus = standard_table("engel"), [0.5, 0.52, 0.54, 0.56]
    fitted = np.array([bh.quantile(ENGEL, data, tau=tau).predict(data) for tau in taus])
    n_crossed = (np.diff(fitted, axis=0) < -1e-6).any(axis=0).sum()
    with pytest.warns(bh.BetahatWarning, match=f"cross in {n_crossed} row"):
        bh.quantile(ENGEL, data, tau=taus)


def test_errors_that_cannot_be_trusted_are_withheld_or_flagged():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=2000), "y": rng.poisson(2, 2000), "z": rng.normal(size=2000)}
    for formula, tau, cause in [
        ("z ~ 1", 0.9999, "no standard errors.*are the same. Use more rows"),
        ("I(2 * x) ~ x", 0.5, "The fit is exact, so it has no standard errors"),
    ]:
        with pytest.warns(bh.BetahatWarning, match=cause):
            assert np.isnan(bh.quantile(formula, data, tau=tau).std_error).all()
    with pytest.warns(bh.BetahatWarning, match="passes through"):
        bh.quantile("y ~ 1", data, tau=0.42)
    with pytest.warns(bh.BetahatWarning, match="Only about 4 rows"):
        bh.quantile("z ~ x", data, tau=0.998)


@pytest.mark.parametrize("errors", [{}, {"vcov": "HC1"}])
@pytest.mark.parametrize("n_rare", [1, 3])
def test_a_rare_level_borrows_its_spread_and_costs_the_others_nothing(n_rare, errors):
    rng, n = np.random.default_rng(0), 2000
    x, g = rng.normal(size=n), np.where(np.arange(n) < n_rare, "rare", np.resize(["a", "b"], n))
    data = pl.DataFrame({"y": x + rng.normal(size=n), "x": x, "g": g})
    with pytest.warns(bh.BetahatWarning, match=r"errors of 'g\[rare\]' take"):
        fit = bh.quantile("y ~ x + g", data, **errors)
    without = bh.quantile("y ~ x + g", data[n_rare:], **errors)
    assert_allclose(fit.std_error[:3], without.std_error, rtol=0.05)
    assert 0.8 < fit.std_error[3] / np.sqrt(np.pi / 2 / n_rare) < 1.5


@pytest.mark.parametrize("n", [40, 400])
def test_intervals_cover_the_quantiles_of_counts(n):
    rng, g, covered = np.random.default_rng(0), np.arange(n) % 2, []
    for _ in range(60):
        with quietly():
            fit = bh.quantile("y ~ g", {"y": rng.poisson(1 + g), "g": g})
        covered.append(np.abs(fit.coef - 1) < 1.96 * fit.std_error)
    assert np.mean(covered, axis=0).min() >= 0.85


@pytest.mark.parametrize("counted", [False, True])
def test_a_fit_deep_in_ties_has_kernel_errors(counted):
    table = {"y": [0.0, 1.0, 2.0], "k": [200, 600, 200]}
    y = np.repeat(table["y"], table["k"])
    data, counts = (table, "k") if counted else ({"y": y}, None)
    with pytest.warns(bh.BetahatWarning, match="passes through 600 rows"):
        fit = bh.quantile("y ~ 1", data, counts=counts)
    step = (norm.ppf(0.975) ** 2 * 1.5 * norm.pdf(0) ** 2 / 1000) ** (1 / 3)
    density = norm.pdf(y, 1, 0.2 / norm.pdf(0) * 2 * norm.ppf(0.5 + step)).mean()
    assert_allclose(fit.std_error, 0.5 / density / np.sqrt(1000))
    assert "Powell" in str(fit)


def test_skipping_the_zeros_of_a_large_factor_changes_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=2000), "x": rng.normal(size=2000), "g": np.arange(2000) % 40}
    fit = bh.quantile("y ~ x + C(g)", data)
    monkeypatch.setattr(tuning, "QUANTILE_SPARSE_COLUMNS", 1000)
    assert_allclose(fit.coef, bh.quantile("y ~ x + C(g)", data).coef, atol=1e-10)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_guided_start_changes_only_the_number_of_pivots(is_tied, is_sampled, monkeypatch):
    rng = np.random.default_rng(0)
    g, x, w = rng.integers(80, size=3000), rng.normal(size=3000), rng.uniform(1, 2, 3000)
    y = x + np.sin(g) + rng.standard_t(3, 3000)
    data = {"y": y.round() if is_tied else y, "x": x.round() if is_tied else x, "g": g, "w": w}
    if is_sampled:
        hold_few_rows(monkeypatch)
    pivots, rows_passed = [], simplex._rows_passed
    monkeypatch.setattr(simplex, "_rows_passed", lambda *x: pivots.append(1) or rows_passed(*x))
    guided, n_guided = bh.quantile("y ~ x + C(g)", data, tau=0.3, weights="w"), len(pivots)
    monkeypatch.setattr(tuning, "QUANTILE_GUIDED_COLUMNS", 1000)
    plain = bh.quantile("y ~ x + C(g)", data, tau=0.3, weights="w")
    assert_allclose(guided.coef, plain.coef, atol=1e-10)
    assert_allclose(guided.std_error, plain.std_error, rtol=1e-8)
    assert 10 * n_guided < len(pivots)


def test_a_transform_is_undone_without_smearing():
    data = standard_table("engel")
    fit = bh.quantile("log(foodexp) ~ log(income)", data, tau=0.8)
    predicted = np.exp(fit.predict(data))
    assert_allclose(fit.predict(data, scale="original"), predicted)
    judged = bh.evaluate(fit, data, scale="original")
    assert_allclose(
        judged.metrics["pinball"], pinball(data["foodexp"].to_numpy() - predicted, 0.8).mean()
    )
    assert "smearing" not in str(judged)
    with pytest.raises(bh.BetahatError, match="opposite"):
        bh.quantile("I(-foodexp) ~ income", data, tau=0.8).predict(data, scale="original")


def test_held_out_rows_are_judged_by_the_pinball_loss():
    data = standard_table("engel").with_columns(fold=pl.int_range(235) % 5)
    losses = []
    for fold in range(5):
        train, test = data.filter(pl.col("fold") != fold), data.filter(pl.col("fold") == fold)
        losses.append(pinball(bh.quantile(ENGEL, train, tau=0.8).residuals(test), 0.8).mean())
    found = bh.compare(ENGEL, data, ["ols", bh.spec("quantile", tau=0.8)], folds="fold")
    assert (found.by, found.best) == ("pinball", "quantile(tau=0.8)")
    assert_allclose(found.results[found.best].metrics["pinball"], np.mean(losses))
    assert found.results["baseline"].spec.options["tau"] == 0.8
    with pytest.raises(bh.BetahatError, match="different quantiles"):
        bh.compare(ENGEL, data, ["quantile", bh.spec("quantile", tau=0.8)])


@pytest.mark.parametrize("tau", [0, 1, 50, np.nan, "0.5", None, [], [0.5, 0.5], [[0.5]], 1e-12])
def test_a_bad_tau_is_refused(tau):
    with pytest.raises(bh.BetahatError, match="tau"):
        bh.quantile(ENGEL, standard_table("engel"), tau=tau)


@pytest.mark.filterwarnings("error")
def test_cross_validation_does_not_warn_of_standard_errors():
    rows = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 60)), strict=True))
    with pytest.warns(bh.BetahatWarning, match="standard errors"):
        bh.quantile("y ~ x", rows, tau=0.97)
    assert "standard errors" not in str(bh.cross_validate("y ~ x", rows, "quantile", tau=0.97))
