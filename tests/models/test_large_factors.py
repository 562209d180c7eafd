"""Solving for a large factor's levels apart gives what the dense algorithm does."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController

import betahat as bh
from betahat.base import tuning
from betahat.base.display import p_text
from betahat.linalg.inverse import Levels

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
@pytest.mark.parametrize("terms", ["x + g", "x * h + g + offset(year)", "0 + g + size + h"])
def test_marginal_effects_are_those_of_changing_every_row(terms, scale, monkeypatch):
    rows = made(60, 1000)
    fit = bh.ols(f"I(count + 3000) ~ {terms}", rows, sampling_weights="w")
    found = []
    for values in (1, 10**9):
        monkeypatch.setattr(tuning, "EFFECT_STACKED_VALUES", values)
        table = bh.marginal_effects(fit, rows, scale=scale).tidy()
        found.append(table.select("estimate", "std_error").to_numpy())
    assert_allclose(*found, rtol=1e-6)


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
