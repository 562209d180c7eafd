"""Solving for a large factor's levels apart gives what the dense algorithm does."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController

import betahat as bh
from betahat.base import limits, tuning
from betahat.base.display import p_text
from betahat.inference.effects.each_level import EachLevel
from betahat.linalg.inverse import Levels
from betahat.vcov.wald import Wald

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def made(n_levels, n=6000):
    rng = np.random.default_rng(0)
    g = np.append(np.arange(n_levels), rng.integers(1, n_levels, n - n_levels))  # a rare baseline
    x, h = rng.normal(size=n), rng.integers(25, size=n)
    signal = x / 2 + np.sin(g) / 2
    return pl.DataFrame(
        {
            "g": [f"l{k:04}" for k in g],
            "h": h.astype(str),
            "region": (g % 3).astype(str),
            "size": np.cos(g),
            "x": x,
            "year": 2000 + rng.normal(size=n),
            "w": np.where(g == 0, 1e-3, rng.uniform(1, 2, n)),
            "y": signal + rng.normal(size=n),
            "count": 1 + rng.poisson(np.exp(signal)),
        }
    )


def results(fit, rows):
    found = [fit.coef, fit.std_error, fit.vcov, fit.test("x = 0").statistic]
    if "region" not in fit.formula and not fit._model.wald.is_clustered:
        whole = fit.test("g")
        found += [whole.statistic, whole.std_error, fit.test("g", "x = 1").statistic]
    found.append(bh.vif(fit)["se_factor"])
    if fit.model != "ordinal":
        found += [fit.predict_interval(rows[250:300], "confidence").to_numpy()]
    found += [list(grid.columns.values())[2] for grid in fit.summary().grids]
    for kind in ("sequential", "II") if fit.model == "ols" else ():
        found.append(bh.anova(fit, kind=kind, data=rows).drop("term").to_numpy())
    return found


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ x + g + h", "ols", {}),
        ("y ~ year + I(year^2) + g + x * h", "ols", {"weights": "w"}),
        ("y ~ 0 + g + x + year", "ols", {}),
        ("y ~ region + x + g + size", "ols", {}),
        ("y ~ x + g", "ols", {"vcov": "HC1"}),
        ("y ~ x + g", "ols", {"cluster": "h"}),
        ("y ~ x + g", "robust", {}),
        ("I(count > 2) ~ x + g", "ordinal", {"order": [False, True]}),
        ("count ~ x + g + year", "poisson", {}),
        ("count ~ x + g + year", "glm", {"family": "gamma"}),
    ],
)
def test_results_are_those_of_the_dense_algorithm(formula, model, options, monkeypatch, tmp_path):
    rows = made(250)
    if model == "ordinal":  # every level needs both classes
        rows = pl.concat([rows, *(rows[:250].with_columns(count=pl.lit(k, int)) for k in (1, 3))])
    bh.save(bh.fit(formula, rows, model, **options), tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    assert fit._model.wald.inverse.levels
    found = results(fit, rows)
    monkeypatch.setattr(tuning, "ELIMINATED_LEVELS", np.inf)
    expected = results(bh.fit(formula, rows, model, **options), rows)
    for ours, dense in zip(found, expected, strict=True):
        assert_allclose(np.array(ours, float), np.array(dense, float), rtol=1e-6, atol=1e-8)


def test_the_covariance_is_never_written_out(tmp_path):
    fit, path = bh.ols("y ~ x + g + h", made(2000)), tmp_path / "fit.json"
    tracemalloc.start()
    try:
        bh.save(fit, path)
        str(bh.load(path)), bh.anova(fit, kind="III"), bh.vif(fit)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2000**2 / 2
    assert path.stat().st_size < 1e6


def test_thousands_of_levels_give_the_means_of_their_groups():
    rows = made(3500)
    means = rows.group_by("g").agg(pl.mean("y"), pl.len()).sort("g")
    fit, sizes = bh.ols("y ~ g", rows), means["len"].to_numpy()
    assert_allclose(fit.coef[1:], means["y"][1:] - means["y"][0], atol=1e-9)
    assert_allclose(fit.std_error[1:], fit.sigma * np.sqrt(1 / sizes[1:] + 1 / sizes[0]), rtol=1e-9)


def test_a_report_tests_the_factor_as_anova_does():
    rows = made(250).with_columns(y=pl.col("year"))
    fit = bh.ols("y ~ x + g", rows)
    p_value = bh.anova(fit)["p_value"][1]
    assert f"joint test: p {p_text(p_value)}" in bh.report(fit, rows).html


def test_its_inflation_keeps_its_digits_beside_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    step, g, y = rng.integers(20, size=5000), rng.integers(260, size=5000), rng.random(5000)
    found = (
        bh.vif(bh.ols("y ~ t + I(t^2) + I(t^3) + C(g)", {"t": step + first, "g": g, "y": y}))
        for first in (2000, -10)
    )
    years, centred = (table.row(-1)[2] for table in found)
    assert years == pytest.approx(centred, rel=1e-7)


@pytest.mark.parametrize("direction", ["both", "forward"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + g + h + year", {"weights": "w"}),
        ("y ~ 0 + region + x + g + size", {}),
        ("y ~ year + I(year^2) + I(year^3) + x * g", {}),
        ("y ~ x:region + g + size + year | h", {}),
    ],
)
def test_selection_takes_the_same_steps(formula, options, direction, monkeypatch):
    rows = made(210, 2000)
    found = bh.selection_path(formula, rows, direction=direction, **options).tidy()
    monkeypatch.setattr(tuning, "ELIMINATED_LEVELS", np.inf)
    expected = bh.selection_path(formula, rows, direction=direction, **options).tidy()
    assert found[:, :4].equals(expected[:, :4])
    assert_allclose(found[:, 4:].to_numpy(), expected[:, 4:].to_numpy(), rtol=1e-9)


@pytest.mark.parametrize("scale", ["difference", "ratio"])
@pytest.mark.parametrize(
    ("family", "formula", "options"),
    [
        ("gaussian", "count ~ x * h + g + offset(year / 2000)", {"sampling_weights": "w"}),
        ("gaussian", "count ~ 0 + g + size + h", {"cluster": "h"}),
        ("gaussian", "count ~ C(g, sum) * x + year + I(year^2)", {}),
        ("gaussian", "count ~ g * side * x", {}),
        ("poisson", "count ~ x + g + offset(log(w))", {"vcov": "HC1"}),
        ("poisson", "count ~ region + x * g", {}),
        ("binomial", "I(count > 2) ~ side * g + h", {}),
        ("binomial", "I(count > 2 & size < 0.99) ~ x + g", {}),
    ],
)
def test_averages_are_those_of_changing_every_row(family, formula, options, scale, monkeypatch):
    rows = made(20, 1200).with_columns(side=pl.col("year") > 2000, half=pl.col("w") > 1.5)
    rows = rows if "region" in formula or "side" in formula else rows.filter(pl.col("w") > 1)
    fit = bh.glm(formula, rows, family, **options)
    found = []
    for values in (1, 10**9):
        monkeypatch.setattr(tuning, "EFFECT_STACKED_VALUES", values)
        monkeypatch.setattr(tuning, "SPARSE_MATRIX_VALUES", values)
        effects = bh.marginal_effects(fit, rows, by="half", scale=scale)
        means = bh.means(fit, rows, "g", by="half", average="observed")
        each = effects, effects.contrast("pairwise"), means, means.pairs(scale=scale)
        found.append([x for own in each for x in (own.estimate, own.std_error, own.vcov)])
    for quick, plain in zip(*found, strict=True):
        assert_allclose(quick, plain, rtol=1e-6, atol=1e-8)


def test_effects_by_group_follow_the_delta_method_in_little_memory():
    rows = made(400, 16_000).filter(pl.col("w") > 1).with_columns(team=pl.int_range(pl.len()) % 100)
    fit = bh.logit("I(count > 1) ~ x + g", rows)
    bh.marginal_effects(fit, rows[:50]).tidy()  # which imports what it needs
    tracemalloc.start()
    effects = bh.marginal_effects(fit, rows, by="team")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 400**2 * 8 / 5

    x = rows.filter(team=7)["x"].to_numpy()
    sides = []
    for column in (None, 250):  # the baseline, and the level with this coefficient
        design = np.zeros((len(x), len(fit.coef)))
        design[:, 0], design[:, 1] = 1.0, x
        if column:
            design[:, column] = 1.0
        means = 1 / (1 + np.exp(-design @ fit.coef))
        sides.append(np.append(means.mean(), means * (1 - means) @ design / len(x)))
    change = sides[1] - sides[0]
    found = effects.tidy().filter(team=7).row(249, named=True)
    assert_allclose(found["estimate"], change[0], rtol=1e-9)
    assert_allclose(found["std_error"] ** 2, change[1:] @ fit.vcov @ change[1:], rtol=1e-9)
    with pytest.raises(bh.BetahatError, match="vcov takes up to 20,000 effects"):
        _ = effects.vcov


def test_too_many_averages_are_refused_before_they_are_made(monkeypatch):
    rows = made(60, 1000).with_columns(team=pl.int_range(pl.len()) % 200)
    fit = bh.ols("y ~ x + g + h", rows)
    with monkeypatch.context() as patch:
        patch.setattr(EachLevel, "suits", None)  # which any sum would call
        patch.setattr(limits, "EFFECTS", 1_000)
        for by in ("team", "h", ["h", "region"]):
            with pytest.raises(bh.BetahatError, match="84 effects in each group"):
                bh.marginal_effects(fit, rows, by=by)
        with pytest.raises(bh.BetahatError, match="12,000 means"):
            bh.means(fit, rows, "g", by="team", average="observed")
    monkeypatch.setattr(limits, "GRADIENT_VALUES", 10_000)
    with pytest.raises(bh.BetahatError, match="more than 10,000 derivatives"):
        bh.marginal_effects(fit, rows, by="h")


@pytest.mark.parametrize("options", [{"vcov": "HC1"}, {"cluster": "team"}])
def test_a_robust_test_of_the_factor_rotates_nothing_large(options, monkeypatch):
    rows = made(250).filter(pl.col("w") > 1).with_columns(team=pl.int_range(pl.len()) // 3)
    fit, rotate = bh.ols("y ~ x + g + year", rows, **options), Wald.orthogonalize
    own = np.char.startswith(fit.terms, "g[")
    chi_squared = fit.coef[own] @ np.linalg.solve(fit.vcov[np.ix_(own, own)], fit.coef[own])

    def only_few(wald, contrasts):
        assert len(contrasts) == 1
        return rotate(wald, contrasts)

    monkeypatch.setattr(Wald, "orthogonalize", only_few)
    found = [fit.test("g").statistic, bh.anova(fit, kind="II")["statistic"][1]]
    assert_allclose(found, chi_squared / fit._model.wald.divisor(own.sum()), rtol=1e-9)
    # The sequential test is of the coefficients as they would be without the last term.
    classical, shorter = bh.ols(fit.formula, rows).vcov, np.eye(len(own))[own]
    shorter[:, -1] = -classical[own, -1] / classical[-1, -1]
    coef = shorter @ fit.coef
    ratio = coef @ np.linalg.solve(shorter @ fit.vcov @ shorter.T, coef) / chi_squared
    assert_allclose(bh.anova(fit)["statistic"][1], found[0] * ratio, rtol=1e-9)


def test_blas_keeps_to_one_thread(monkeypatch):
    seen, extend = set(), Levels.extend

    def watched(levels, coef):
        seen.update(own["num_threads"] for own in blas.info())
        return extend(levels, coef)

    monkeypatch.setattr(Levels, "extend", watched)
    monkeypatch.setattr(tuning, "BLAS_THREADED_WIDTH", 100)
    rows, blas = made(250), ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        fit = bh.ols("y ~ x + g", rows)
        fit.tidy()
    assert seen == {1}
