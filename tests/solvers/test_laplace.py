"""Laplace's approximation: its derivatives, its limits, its routes and its refusals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base import tolerances, tuning
from betahat.base.errors import ConvergenceError, DataError
from betahat.models.mixed import fitting
from betahat.solvers.reml import laplace, search
from betahat.solvers.reml.laplace_criterion import Criterion
from betahat.solvers.reml.laplace_hessian import hessian


def table(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    g, h = rng.integers(25, size=n_rows), rng.integers(8, size=n_rows)
    x, z = rng.normal(size=n_rows), rng.random(n_rows)
    eta = np.sin(5 * z) + 0.7 * rng.normal(size=25)[g] + 0.5 * rng.normal(size=8)[h]
    eta += x * rng.normal(0.3, 0.4, 25)[g]
    cost = np.exp(eta) * rng.gamma(4, 1 / 4, n_rows)
    responses = {"won": (rng.logistic(size=n_rows) < eta) * 1, "count": rng.poisson(3 * cost)}
    columns = {"g": g, "h": h, "x": x, "z": z, "w": rng.integers(1, 4, n_rows), "cost": cost}
    return pd.DataFrame(columns | responses)


@pytest.fixture
def solved(monkeypatch):
    """Fit a formula, and return the solver's own estimate."""
    found, estimate = [], fitting.estimate

    def keep(*args, **options):
        found.append(estimate(*args, **options))
        return found[-1]

    def solve(formula, family, **options):
        (bh.gam if "s(" in formula else bh.mixed)(formula, table(), family, **options)
        return found[-1]

    monkeypatch.setattr(fitting, "estimate", keep)
    return solve


ONE_FACTOR = [
    ("won ~ x + z + (x | g)", "binomial", {"link": "cloglog"}),
    ("count ~ x + offset(z) + (1 | g)", "negative_binomial", {"counts": "w"}),
    ("cost ~ x + (x || g)", "gamma", {"weights": "w"}),
]
OTHERS = [
    ("cost ~ 0 + (1 | g)", "gamma", {}),
    ("won ~ x + (x | g) + (1 | h)", "binomial", {}),
    ("count ~ x + (1 | h/g)", "poisson", {}),
    ("count ~ s(z) + (1 | g) + (1 | h)", "negative_binomial", {}),
    ("cost ~ s(z) + s(x)", "gaussian", {"link": "log"}),
    ("count ~ s(z) + (x | g)", "tweedie", {"power": 1.3, "weights": "w"}),
]


@pytest.mark.parametrize(("formula", "family", "options"), ONE_FACTOR + OTHERS)
def test_the_gradient_is_that_of_the_criterion(solved, formula, family, options):
    surface = solved(formula, family, **options).surface
    criterion, point = surface.objective, surface.point + 0.1
    steps = 1e-4 * np.eye(len(point))
    slopes = [(criterion(point + h).value - criterion(point - h).value) / 2e-4 for h in steps]
    assert_allclose(criterion(point).gradient, slopes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("formula", "family", "options"), ONE_FACTOR)
def test_the_closed_form_hessian_is_that_of_the_criterion(solved, formula, family, options):
    found = solved(formula, family, **options)
    criterion, point = found.surface.objective, found.surface.point
    optimum = search.Optimum(point, criterion(point), 0)
    expected = search.hessian(criterion, optimum)
    sizes = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    assert_allclose(hessian(criterion, optimum) / sizes, expected / sizes, atol=3e-4)


def assert_same_fit(fit, expected, rtol=1e-6):
    assert_allclose((fit.coef - expected.coef) / expected.std_error, 0, atol=rtol)
    assert_allclose(fit.std_error, expected.std_error, rtol, 1e-7)


@pytest.mark.filterwarnings("ignore:.*(variance|theta)")
def test_groups_that_do_not_differ_give_the_glm():
    copies = pd.concat([table(60).assign(g=level) for level in range(5)])
    fit = bh.mixed("count ~ x + (1 | g)", copies, "poisson")
    assert fit.variances()["std_dev"][0] == 0
    assert_same_fit(fit, bh.glm("count ~ x", copies, "poisson"))


@pytest.mark.filterwarnings("ignore:.*theta")
@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ s(z)"])
def test_counts_that_vary_less_than_poissons_give_poissons_fit(formula):
    data = table().assign(y=lambda d: 2 + d.g % 5 + d.won + (d.z > 0.5))
    model = bh.gam if "s(" in formula else bh.mixed
    assert_same_fit(model(formula, data, "negative_binomial"), model(formula, data, "poisson"))


@pytest.mark.parametrize("unit", [1e-8, 1e8])
@pytest.mark.parametrize(("family", "link"), [("gaussian", "log"), ("gamma", "identity")])
def test_units_of_the_response_and_the_weights_do_not_matter(family, link, unit):
    data = table().assign(cost=lambda d: d.cost**0.3)
    scaled = data.assign(cost=data.cost * unit, w=data.w / unit)
    fits = [
        bh.gam("cost ~ s(z) + (1 | g)", d, family, link=link, weights="w") for d in (data, scaled)
    ]
    assert_allclose(fits[1].predict(data) / unit, fits[0].predict(data), rtol=1e-4)


def test_a_file_read_for_each_step_gives_the_same_fit(tmp_path, monkeypatch):
    data, formula = table(1500), "won ~ x + z + (x | g)"
    expected = bh.mixed(formula, data, "binomial")
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=400)
    monkeypatch.setattr(tuning, "CACHED_BLOCK_VALUES", 0)
    monkeypatch.setattr(tuning, "BLOCK_VALUES", 1000)
    assert_same_fit(bh.mixed(formula, tmp_path / "rows.parquet", "binomial"), expected)


@pytest.mark.parametrize(("response", "family"), [("won", "binomial"), ("cost", "gamma")])
@pytest.mark.parametrize("large", [0, 10_500, 18_000, 20_000])
def test_the_route_for_large_data_gives_the_same_curves(monkeypatch, response, family, large):
    data, formula = table(10_000), f"{response} ~ s(z) + s(x)"
    expected = bh.gam(formula, data, family)
    monkeypatch.setattr(tolerances, "LARGE_FIT_ROWS", large)
    monkeypatch.setattr(tuning, "START_FEWEST_ROWS", 2000)
    monkeypatch.setattr(tuning, "START_ROWS_A_COLUMN", 1)
    assert_same_fit(bh.gam(formula, data, family), expected, rtol=1e-4)


@pytest.mark.parametrize("terms", ["x + (1 | g)", "s(x)"])
@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize(
    ("family", "link", "value"),
    [
        ("binomial", "logit", 1),
        ("binomial", "probit", 0),
        ("binomial", "cloglog", 1),
        ("poisson", "log", 0),
    ],
)
def test_a_level_with_one_outcome_is_named(terms, level, family, link, value):
    data = table().assign(arm=np.resize(["a", "b", "c"], 400))
    data.loc[data.arm == level, "won"] = value
    with pytest.raises(DataError, match=r"Separation: '?arm'? can predict 13[34] rows"):
        bh.fit(f"won ~ arm + {terms}", data, family=family, link=link)


@pytest.mark.parametrize(
    ("terms", "outcome", "named"),
    [
        ("x + (1 | g)", "x > 0", "x"),
        ("s(x) + s(z)", "x > 0", r"s\(x\)"),
        ("s(x)", "abs(x) > 1", r"s\(x\)"),
        ("x + (1 | g)", "g % 2 == 0", "g"),
    ],
)
def test_complete_separation_is_refused(terms, outcome, named):
    data = table().assign(won=lambda d: d.eval(outcome))
    with pytest.raises(DataError, match=f"Separation: (with )?'?{named}"):
        bh.fit(f"won ~ {terms}", data, family="binomial")


def test_a_curve_that_isolates_a_tied_event_is_refused():
    data = table().assign(won=0)
    data = pd.concat([data, data.loc[[np.argmin(abs(data.z - 0.5))]].assign(won=1)])
    with pytest.raises(DataError, match=r"Separation: .*s\(z\)"):
        bh.gam("won ~ s(z)", data, "binomial")


@pytest.mark.parametrize("terms", ["poly(h, 7) + (1 | h)", "x:C(h) + (x | h)"])
@pytest.mark.parametrize(("response", "family"), [("won", "binomial"), ("cost", "gamma")])
def test_a_variance_that_the_fixed_terms_leave_nothing_of_is_refused(terms, response, family):
    with pytest.raises(DataError, match="already give each level of 'h'"):
        bh.mixed(f"{response} ~ {terms}", table(), family)


def test_an_exact_fit_is_refused_and_a_nearly_exact_one_is_not():
    data = table()
    with pytest.raises(DataError, match="fit the response exactly"):
        bh.gam("y ~ s(z) + x", data.assign(y=np.exp(data.x)), "gamma")
    noise = 1e-5 * np.random.default_rng(1).normal(size=len(data))
    fit = bh.mixed("y ~ x + (1 | g)", data.assign(y=np.exp(data.x + noise)), "gamma")
    assert_allclose(fit.std_error[1], 1e-5 / 20, rtol=0.2)


def test_a_mode_on_the_boundary_names_the_link():
    data = table().assign(count=lambda d: d["count"] * (d.z < 0.6))
    with pytest.raises(ConvergenceError, match=r"identity link .* Use the log link"):
        bh.gam("count ~ s(z)", data, "poisson", link="identity")


@pytest.mark.parametrize("is_small", [True, False])
def test_a_slope_that_differs_between_levels_reaches_the_lower_minimum(is_small, monkeypatch):
    monkeypatch.setattr(tolerances, "SMALL_DATA_VALUES", 100_000 * is_small)
    rng, g = np.random.default_rng(0), np.arange(400) // 3
    within = rng.uniform(0, 2, 400)
    x, y = (
        rng.normal(0, 1.5, 400)[g] + within,
        rng.negative_binomial(20, 20 / (20 + np.exp(3 + within))),
    )
    fit = bh.mixed("y ~ x + (1 | g)", {"g": g, "x": x, "y": y}, family="negative_binomial")
    # glmmTMB's answer. Another minimum, with a slope of 0.16, is 54 higher.
    assert_allclose([-2 * fit.log_likelihood, fit.coef[1]], [3894.3094, 0.841605], rtol=1e-5)


def test_a_restart_whose_information_is_indefinite_leaves_the_first_fit():
    # Under this link some rows have negative information, which large variances cannot outweigh.
    rng, g = np.random.default_rng(1), np.arange(40) // 2
    x = rng.normal(size=40)
    data = {"g": g, "x": x, "y": rng.wald(np.exp(0.2 * x), 3)}
    fit = bh.mixed("y ~ x + (1 | g)", data, family="gamma", link="identity")
    plain = bh.glm("y ~ x", data, family="gamma", link="identity")
    assert 0 <= fit.log_likelihood - plain.log_likelihood < 0.1


def test_a_restart_that_runs_off_to_a_perfect_fit_leaves_the_first():
    low = [-0.92, -0.85, -0.68, -0.64, -0.61, -0.51, -0.45, -0.39, -0.22, -0.2]
    high = [-0.19, -0.18, 0.19, 0.39, 0.52, 0.77, 0.96, 1.24, 1.32, 1.43]
    data = {"x": low + high, "y": [0, 1, 1, 0, 0] + [1] * 15}
    fit = bh.gam("y ~ s(x)", data, "binomial", link="cloglog")
    line = bh.glm("y ~ x", data, "binomial", link="cloglog")
    assert 0.9 * line.deviance < fit.deviance < line.deviance  # so the curve is gentle


def test_a_search_that_crawls_along_a_boundary_is_soon_refused(monkeypatch):
    rng, points, evaluate = np.random.default_rng(6), [], Criterion.__call__
    monkeypatch.setattr(
        Criterion, "__call__", lambda own, at: points.append(at) or evaluate(own, at)
    )
    x = rng.random(120)
    data = {"x": x, "y": rng.poisson(np.exp(2 * np.sin(6 * x) - 0.5))}
    with pytest.raises(ConvergenceError, match="Use the log link"):
        bh.gam("y ~ s(x)", data, family="poisson", link="identity")
    assert len(points) < 100


def test_a_sound_logit_is_searched_once(monkeypatch):
    rng, g, searches = np.random.default_rng(0), np.arange(60_000) // 20, []
    once = laplace._search
    monkeypatch.setattr(laplace, "_search", lambda *given: searches.append(1) or once(*given))
    x = rng.normal(size=len(g))
    data = {"g": g, "x": x, "y": rng.logistic(size=len(g)) < x + rng.normal(size=3000)[g]}
    bh.mixed("y ~ x + (1 | g)", data, family="binomial")
    assert len(searches) == 1


def test_a_search_that_crawls_takes_few_hessians_by_differences(monkeypatch):
    rng = np.random.default_rng(2)
    g, f, x = rng.integers(6, size=40), rng.choice([*"abcde"], 40), rng.normal(size=40)
    eta = x + rng.normal(size=6)[g]
    data = {"g": g, "f": f, "x": x, "y": rng.logistic(size=40) < eta}
    calls, whole = [], search.hessian
    monkeypatch.setattr(search, "hessian", lambda *args: calls.append(1) or whole(*args))
    fit = bh.mixed("y ~ x + (f | g)", data, "binomial")
    assert 0 < len(calls) < 12  # one at each step of Newton's method would be about 80
    assert -2 * fit.log_likelihood < 37.2827  # which those steps reach


@pytest.mark.parametrize(("size", "tolerance"), [(1, 1e-10), (1000, 2e-9)])
def test_the_order_of_rows_leaves_standard_errors_their_digits(size, tolerance):
    rows = table()
    rows["count"] *= size
    first, *others = (
        bh.mixed("count ~ x + z + (1 | g) + (1 | h)", own, "poisson").tidy()["std_error"]
        for own in (rows.sample(frac=1, random_state=seed) for seed in range(5))
    )
    assert_allclose(others, [first] * 4, rtol=tolerance)
