"""The REML core against the textbook's formulas in n x n matrices, and a general optimiser."""

from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import betahat as bh
from betahat.base import limits, tolerances, tuning
from betahat.base.errors import DataError
from betahat.design.learn.prepare import prepare
from betahat.design.roles import Roles
from betahat.solvers.reml import system
from betahat.solvers.reml.fitting import estimate
from betahat.solvers.reml.profiles import variance_intervals

FORMULAS = [
    "y ~ x + (1 | a)",
    "y ~ x + (x + z | a)",
    "y ~ x + (x || a) + (z | c)",
    "y ~ x + (x | a) + (1 | b) + (z | top)",
    "y ~ x + (x | a) + (z | b) + (1 | top) + (x | c)",
    "y ~ 0 + (1 | a) + (1 | c)",
    "y ~ s(z, k=5) + (x | a) + (1 | c)",
]


def study(seed=0, n=150, sizes=(1.0, 0.7, 0.5, 0.8)):
    """Return rows in which a is nested in b and b in top, and c is crossed with them."""
    rng = np.random.default_rng(seed)
    a, c = rng.integers(24, size=n), rng.integers(9, size=n)
    x, z, y = rng.normal(size=(3, n))
    for codes, size in zip((a, a // 2, a // 6, c), sizes, strict=True):
        effects = size * rng.normal(size=(3, 24))[:, codes]
        y += effects[0] + 0.6 * effects[1] * x + 0.3 * effects[2] * z
    columns = {"x": x, "z": z, "y": y + x + np.sin(2 * z), "w": rng.uniform(0.5, 3, n)}
    return pl.DataFrame({**columns, "a": a, "b": a // 2, "top": a // 6, "c": c})


@contextmanager
def rows_of(formula, data, weights=None):
    with prepare(formula, data, Roles(weights=weights), reml=True) as rows:
        yield rows


def fitted(formula, data, weights=None, restricted=True):
    with rows_of(formula, data, weights) as rows:
        return estimate(rows, restricted=restricted)


@pytest.fixture(params=["crossed", "chained"])
def route(request, monkeypatch):
    if request.param == "chained":
        for name in ("UNCHAINED_EFFECTS", "CROSSED_PAIRS", "LEVEL_RUN_VALUES", "SPARSE_RUN_VALUES"):
            monkeypatch.setattr(tuning, name, 0)


def written_out(rows):
    """Return a block of all rows, X, and each random term's Z in the user's slopes."""
    (block,) = rows.uncentred().map(lambda block: block)
    columns = []
    for term, own in zip(rows.design.groups, block.groups, strict=True):
        slopes = [block.ones] * term.intercept + ([] if own.slopes is None else list(own.slopes))
        indicators = np.eye(len(term.grouping))[own.codes]
        columns.append(np.hstack([indicators * slope[:, None] for slope in slopes]))
    return block, block.toarray(), columns


@pytest.mark.parametrize("formula", FORMULAS[:-1])
@pytest.mark.parametrize("restricted", [True, False])
def test_estimates_are_those_of_generalised_least_squares(route, formula, restricted):
    with rows_of(formula, study(), "w") as rows:
        found, (block, x, zs) = estimate(rows, restricted=restricted), written_out(rows)
    priors = [np.kron(own.covariance, np.eye(own.effects.shape[1])) for own in found.random]
    v = np.diag(found.dispersion / block.weights)
    v += sum(z @ prior @ z.T for z, prior in zip(zs, priors, strict=True))
    precision = np.linalg.inv(v)
    information = x.T @ precision @ x
    coef = np.linalg.solve(information, x.T @ precision @ block.y)
    residuals = block.y - x @ coef
    criterion = np.linalg.slogdet(2 * np.pi * v)[1] + residuals @ precision @ residuals
    criterion += restricted * np.linalg.slogdet(information / (2 * np.pi))[1]
    assert_allclose(found.criterion, criterion, rtol=1e-11)
    assert_allclose(found.coef, coef, rtol=1e-9)
    for own, z, prior in zip(found.random, zs, priors, strict=True):
        assert_allclose(own.effects.ravel(), prior @ z.T @ precision @ residuals, atol=1e-9)
        left = (prior - prior @ z.T @ precision @ z @ prior).reshape(own.effects.shape * 2)
        assert_allclose(own.variances, np.einsum("iljl->ijl", left), atol=1e-9)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("singular", [False, True])
def test_the_gradient_is_the_criterions_slope(route, formula, singular):
    for restricted in [True] if "s(" in formula else [True, False]:
        parameters, objective, point, *_ = fitted(formula, study(), "w", restricted).surface
        point = point + np.random.default_rng(1).normal(0, 0.3, len(point))
        if singular:
            point[[place.stop - 1 for place in parameters.places]] = 0.0
        steps = 1e-5 * np.eye(len(point))
        slopes = [(objective(point + h).value - objective(point - h).value) / 2e-5 for h in steps]
        assert_allclose(objective(point).gradient, slopes, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("formula", FORMULAS)
def test_leverages_add_up_to_the_effective_degrees_of_freedom(route, formula):
    with rows_of(formula, study(), "w") as rows:
        found, (block,) = estimate(rows), rows.map(lambda block: block)
    z = found.system.products.structure.columns(block)
    trace = block.weights @ found.system.leverages(z, found.basis.apply(block), True)
    assert_allclose(trace, np.trace(found.unscaled @ found.information) + found.random_df)


@pytest.mark.parametrize("seed", range(6))
def test_a_general_optimiser_finds_nothing_better_on_boundaries(seed):
    found = fitted("y ~ x + (x | a) + (z | c)", study(seed, 80, (0.2, 0, 0, 0.1)))
    _, objective, point, *_ = found.surface
    start = point + np.random.default_rng(seed).normal(0, 0.05, len(point))
    other = minimize(lambda point: objective(point)[:2], start, jac=True, method="BFGS")
    assert found.criterion <= other.fun + 1e-8


def test_few_uneven_groups_reach_the_lower_of_two_minima_at_any_size(monkeypatch):
    rng, g = np.random.default_rng(17), np.repeat(np.arange(5), [200, 200, 1, 1, 1])
    data = {"y": rng.normal(size=len(g)) + 2 * rng.normal(size=5)[g] * (g > 1), "g": g}
    small = fitted("y ~ 1 + (1 | g)", data)
    monkeypatch.setattr(tolerances, "SMALL_DATA_VALUES", 0)
    assert_allclose(fitted("y ~ 1 + (1 | g)", data).criterion, small.criterion, atol=1e-8)


def test_a_minimum_at_a_correlation_of_one_is_found():
    rng = np.random.default_rng(492)
    g, x = rng.integers(6, size=60), rng.lognormal(size=60)
    data = {"g": g, "x": x, "y": rng.standard_t(4, 60) + 0.5 * rng.normal(size=6)[g]}
    found = fitted("y ~ x + (x | g)", data)
    _, objective, point, *_ = found.surface
    starts = (np.append(rng.normal(0, 0.3, 3), point[-1]) for _ in range(12))
    ends = [minimize(lambda at: objective(at)[:2], own, jac=True).fun for own in starts]
    assert max(ends) > min(ends) + 0.01  # so there are two minima
    assert found.criterion <= min(ends) + 1e-8


def test_smooths_reach_the_lower_of_two_minima_at_any_size(monkeypatch):
    rng = np.random.default_rng(2)
    data = {name: rng.random(300) for name in "abc"}
    data["y"] = 0.25 * np.sin(20 * data["a"]) + rng.normal(size=300)
    small = fitted("y ~ s(a) + s(b) + s(c)", data)
    monkeypatch.setattr(tolerances, "SMALL_DATA_VALUES", 0)
    assert_allclose(fitted("y ~ s(a) + s(b) + s(c)", data).criterion, small.criterion, atol=1e-6)


def conflicting_slopes(rng):
    g = np.repeat(np.arange(150), 4)
    between = rng.normal(size=150)[g]
    x, y = between + 0.1 * rng.normal(size=600), 30 * between + rng.normal(size=600)
    return {"x": x, "y": y, "g": g}


def alike_large_groups(rng):
    g = np.repeat(np.arange(70), [100] * 60 + [1] * 10)
    x, y = rng.normal(size=(2, len(g)))
    return {"x": x, "y": y + 6 * (g >= 60) * (-1.0) ** g, "g": g}


@pytest.mark.parametrize("make", [conflicting_slopes, alike_large_groups])
def test_many_groups_reach_the_lower_of_two_minima(make, monkeypatch):
    monkeypatch.setattr(tolerances, "SMALL_DATA_VALUES", 0)
    monkeypatch.setattr(limits, "RESTARTED_EFFECTS", 0)
    data = make(np.random.default_rng(0))
    g, columns = data["g"], np.column_stack([np.ones_like(data["x"]), data["x"], data["y"]])
    sizes, df = np.bincount(g), len(g) - 2
    sums = np.column_stack([np.bincount(g, column) for column in columns.T])

    def criterion(ratio):
        gram = columns.T @ columns - sums.T * ratio / (1 + ratio * sizes) @ sums
        pivots = np.linalg.cholesky(gram).diagonal() ** 2
        determinants = np.log1p(ratio * sizes).sum() + np.log(pivots[:2]).sum()
        return determinants + df * (1 + np.log(2 * np.pi * pivots[2] / df))

    curve = np.array([criterion(ratio) for ratio in np.geomspace(1e-6, 1e5, 2_000)])
    falls = np.diff(curve, prepend=np.inf, append=np.inf) < 0
    assert (falls[:-1] & ~falls[1:]).sum() == 2
    assert_allclose(fitted("y ~ x + (1 | g)", data).criterion, curve.min(), atol=1e-2)


def test_few_small_groups_with_steep_slopes_do_not_hide_the_lower_minimum(monkeypatch):
    g = np.repeat(np.arange(15), [400] * 5 + [1] * 10)
    for seed in range(25, 40):
        rng = np.random.default_rng(seed)
        x, y = rng.normal(size=(2, len(g)))
        data = {"x": x, "y": y + x * (rng.normal(0, 3, 15) * (np.arange(15) >= 5))[g], "g": g}
        thorough = fitted("y ~ x + (x | g)", data)
        with monkeypatch.context() as patch:
            patch.setattr(tolerances, "SMALL_DATA_VALUES", 0)
            patch.setattr(limits, "RESTARTED_EFFECTS", 0)
            assert_allclose(fitted("y ~ x + (x | g)", data).criterion, thorough.criterion)


def test_a_variance_of_zero_is_exactly_zero():
    data = study().with_columns(pl.col("y") - pl.col("y").mean().over("a"))
    (own,) = fitted("y ~ 1 + (1 | a)", data).random
    assert own.rank == 0
    assert not own.covariance.any()
    assert not own.effects.any()


def test_units_and_origins_do_not_matter():
    data = study()
    moved = data.with_columns(
        x=pl.col("x") * 86_400 + 1.7e9, y=pl.col("y") / 1e6, w=pl.col("w") * 1e9
    )
    one, other = (fitted("y ~ x + (x | a) + (1 | c)", own, "w") for own in (data, moved))
    assert_allclose(other.coef[1] * 86_400e6, one.coef[1], rtol=1e-7)
    slopes = other.random[0].covariance[1, 1] * 86_400e6**2
    assert_allclose(slopes, one.random[0].covariance[1, 1], rtol=1e-7)


def test_a_strong_fixed_effect_costs_no_digits():
    data = study()
    one = fitted("y ~ x + (1 | a)", data)
    other = fitted("y ~ x + (1 | a)", data.with_columns(pl.col("y") + 1e7 * pl.col("x")))
    assert_allclose(other.dispersion, one.dispersion, rtol=1e-7)
    assert_allclose(other.coef[1] - 1e7, one.coef[1], rtol=1e-7)


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6, 1e8])
def test_groups_that_dwarf_the_errors_give_the_balanced_anovas_variances(ratio):
    rng = np.random.default_rng(2)
    y = ratio * rng.normal(size=(12, 1)) + rng.normal(size=(12, 5))
    found = fitted("y ~ 1 + (1 | g)", pl.DataFrame({"y": y.ravel(), "g": np.arange(60) // 5}))
    within = y.var(axis=1, ddof=1).mean()
    assert_allclose(found.dispersion, within, rtol=1e-7)
    assert_allclose(found.random[0].covariance, y.mean(axis=1).var(ddof=1) - within / 5, rtol=1e-7)
    assert_allclose(found.dispersion * found.unscaled, y.mean(axis=1).var(ddof=1) / 12, rtol=1e-7)


def test_huge_groups_beside_a_strong_slope_leave_the_errors_of_absorbed_effects():
    data = study().with_columns(pl.col("y") + 1e7 * (pl.col("a").sin() + pl.col("x")))
    absorbed = bh.ols("y ~ x | a", data)
    assert_allclose(fitted("y ~ x + (1 | a)", data).dispersion, absorbed.sigma**2, rtol=1e-6)


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("restricted", [True, False])
def test_centring_within_levels_changes_only_rounding(route, monkeypatch, formula, restricted):
    restricted |= "s(" in formula
    plain = fitted(formula, study(), "w", restricted)
    monkeypatch.setattr(tolerances, "AMPLIFICATION", 1.01)
    centred = fitted(formula, study(), "w", restricted)
    assert centred.system.products.within and not plain.system.products.within
    for name in ("criterion", "deviance", "dispersion", "coef", "unscaled"):
        assert_allclose(getattr(centred, name), getattr(plain, name), 1e-6, 1e-8, err_msg=name)
    for ours, theirs in zip(centred.random, plain.random, strict=True):
        assert_allclose(ours.effects, theirs.effects, atol=1e-6)


def test_a_penalty_keeps_columns_that_only_the_data_leave_aliased():
    data = study().with_columns(side=(pl.col("z") > 0).cast(pl.String))
    assert not fitted("y ~ side + s(z, by=side)", data).basis.aliased.any()
    twice, once = fitted("y ~ z + s(z)", data), fitted("y ~ s(z)", data)
    assert twice.basis.aliased.sum() == 1
    assert_allclose(twice.deviance, once.deviance, rtol=1e-7)


def test_the_ends_of_a_profile_interval_raise_the_criterion_by_the_critical_value():
    found = fitted("y ~ x + (1 | a)", study())
    ((own,), _), objective = variance_intervals(found.surface, 0.95), found.surface.objective
    for end in own[0, 0]:
        least = minimize(lambda s, end=end: objective(np.append(end / np.exp(s / 2), s)).value, [0])
        assert_allclose(least.fun - found.criterion, 3.841459, atol=1e-3)


def test_a_nested_chain_does_not_count_against_the_limit_on_crossed_effects(monkeypatch):
    monkeypatch.setattr(tuning, "UNCHAINED_EFFECTS", 0)
    monkeypatch.setattr(limits, "CROSSED_RANDOM_EFFECTS", 8)
    assert fitted("y ~ x + (1 | a) + (1 | b) + (1 | top)", study()).random[1].rank == 1
    with pytest.raises(DataError, match="there are 9 random effects, of 'c'"):
        fitted("y ~ x + (1 | a) + (1 | b) + (1 | c)", study())


@pytest.mark.parametrize("response", [2 * pl.col("x"), pl.col("a").sin() + pl.col("x")])
def test_an_exact_fit_is_refused(response):
    with pytest.raises(DataError, match="fit the response exactly"):
        fitted("y ~ x + (1 | a)", study().with_columns(y=response))


@pytest.mark.parametrize("formula", ["y ~ poly(top, 3) + (1 | top)", "y ~ x:C(top) + (x | top)"])
def test_a_variance_that_the_fixed_terms_leave_nothing_of_is_refused(formula):
    with pytest.raises(DataError, match="already give each level of 'top'"):
        fitted(formula, study())
    assert np.isfinite(fitted("y ~ x + z + poly(top, 2) + (1 | top)", study()).criterion)


def test_too_many_effects_for_a_level_are_refused():
    with pytest.raises(DataError, match="would have 32 random effects"):
        fitted("y ~ (C(a) + C(c) | top)", study())


@pytest.mark.parametrize("size", [1, 128, 129, 300])
def test_the_inverse_is_the_same_in_panels(size):
    columns = np.random.default_rng(size).normal(size=(size, 2 * size))
    gram = columns @ columns.T
    found = system._inverse(np.linalg.cholesky(gram))
    assert_allclose(found @ gram, np.eye(size), atol=1e-12)
