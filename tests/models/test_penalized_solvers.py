"""The optimality conditions, checked directly, and the ways of solving against each other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats
from scipy.special import expit, kl_div, softmax
from support import fuzz_examples, in_batches, mixed

import betahat as bh
from betahat import engine
from betahat.base import tuning
from betahat.models.penalized import fitting
from betahat.solvers.elastic_net.active_set import Penalty, worst_violation
from betahat.solvers.elastic_net.columns import Columns
from betahat.solvers.elastic_net.dense_hessian import UpdatedCholesky
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.matrix_free import Curvature, MatrixFreeHessian
from betahat.solvers.elastic_net.streamed import Streamed

MEANS = {"gaussian": lambda eta: eta, "binomial": expit, "poisson": np.exp, "gamma": np.exp}


def awkward(seed, family, n_rows, n_columns, correlation, is_sparse):
    """Make correlated columns of unequal units, with a duplicate, a multiple and a constant."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_columns)) * np.sqrt(1 - correlation)
    x += rng.normal(size=(n_rows, 1)) * np.sqrt(correlation)
    signal = x[:, 0] - x[:, 1]
    x = x * (rng.random(x.shape) < 0.3) if is_sparse else x + rng.normal(0, 30, n_columns)
    x = np.column_stack([x * 10 ** rng.uniform(-3, 3, n_columns), x[:, 0], -2 * x[:, 0]])
    x = np.column_stack([x, np.full(n_rows, 0.1)])
    ranks = signal.argsort().argsort()
    y = {
        "gaussian": signal + rng.normal(size=n_rows),
        "binomial": ranks >= n_rows / 2,  # perfectly separated
        "poisson": rng.poisson(np.exp(signal / 2)) + (ranks == 0),
        "gamma": rng.gamma(3, np.exp(signal / 2)),
        "multinomial": ranks % 3,
    }[family]
    return x, y, rng.uniform(0.2, 3, n_rows)


@settings(max_examples=fuzz_examples(150), deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10_000),
    family=st.sampled_from([*MEANS, "multinomial"]),
    n_rows=st.sampled_from([8, 30, 120]),
    n_columns=st.sampled_from([2, 15, 70, 200]),
    correlation=st.sampled_from([0, 0.8, 0.999]),
    is_sparse=st.booleans(),
    mix=st.sampled_from([0, 0.05, 0.5, 1]),
    penalty=st.sampled_from([1, 0.1, 0.01, 1e-4]),
)
def test_the_optimality_conditions_hold(
    seed, family, n_rows, n_columns, correlation, is_sparse, mix, penalty
):
    x, y, weights = awkward(seed, family, n_rows, n_columns, correlation, is_sparse)
    data = {"x": sparse.csr_array(x) if is_sparse else x, "y": y, "w": weights}
    fit = bh.elastic_net("y ~ x", data, family=family, mix=mix, penalty=penalty, weights="w")
    assert_optimal(fit, x, y, weights / weights.sum(), family, mix)


def assert_optimal(fit, x, y, shares, family, mix):
    coef = fit.coef.reshape(-1, x.shape[1] + 1)
    eta = coef[:, :1] + coef[:, 1:] @ x.T
    if family == "multinomial":
        residuals = (y == np.arange(3)[:, None]) - softmax(eta, axis=0)
    else:
        mean = MEANS[family](eta)
        residuals = (y - mean) / (mean if family == "gamma" else 1)
    varies = np.ptp(x, axis=0) > 0
    assert not coef[:, 1:][:, ~varies].any()
    centred = (x - shares @ x)[:, varies]
    spreads = np.sqrt(shares @ centred**2)
    slopes, unit = coef[:, 1:][:, varies] * spreads, 1
    if family == "gaussian":
        unit = np.sqrt(shares @ (y - shares @ y) ** 2)
    pull = residuals * shares @ centred / spreads - fit.penalty * (1 - mix) * slopes / unit
    assert_allclose(residuals @ shares, 0, atol=1e-8)
    assert_allclose(pull[slopes != 0], fit.penalty * mix * np.sign(slopes[slopes != 0]), atol=1e-8)
    assert (np.abs(pull[slopes == 0]) <= fit.penalty * mix + 1e-8).all()


def streamed(monkeypatch):
    monkeypatch.setattr(fitting, "_data", Streamed)


def in_short_batches(monkeypatch):
    streamed(monkeypatch)
    monkeypatch.setattr(tuning, "PATH_STACKED_VALUES", 2_000)


def in_memory(monkeypatch):
    monkeypatch.setattr(fitting, "_data", InMemory.of)


def one_at_a_time(monkeypatch):
    streamed(monkeypatch)
    monkeypatch.setattr(tuning, "STACKED_COEFFICIENTS", 0)


def by_conjugate_gradients(monkeypatch):
    in_memory(monkeypatch)
    monkeypatch.setattr(tuning, "TABULATED_COLUMNS", 0)


@pytest.mark.parametrize("mix", [0, 0.4, 1])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * z + g + h", {"weights": "w", "unpenalized": "z"}),
        ("y ~ 0 + g + x + offset(z)", {"time": "u", "folds": 3}),
        ("b ~ x + z + h", {"counts": "k", "link": "cloglog"}),
        ("k ~ x + z:h + offset(log(w))", {"family": "poisson"}),
        ("three ~ x + z + h", {"weights": "w"}),
    ],
)
def test_every_way_of_solving_gives_the_same(formula, options, mix, monkeypatch):
    options = {"folds": 3, "penalty": np.geomspace(0.3, 0.002, 12), "mix": mix} | options
    fits = []
    for way in (
        in_memory,
        one_at_a_time,
        streamed,
        in_short_batches,
        by_conjugate_gradients,
    ):
        with monkeypatch.context() as patch:
            way(patch)
            fits.append(bh.elastic_net(formula, in_batches(mixed(), 150), **options))
    method = "predict_proba" if hasattr(fits[0], "classes") else "predict"
    expected = getattr(fits[0], method)(mixed())
    for fit in fits[1:]:
        assert_allclose(fit.tuning()["estimate"], fits[0].tuning()["estimate"], rtol=1e-6)
        assert_allclose(getattr(fit, method)(mixed()), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_wide_ridge_is_the_same_without_its_kernel(family, is_sparse, monkeypatch):
    x, y, weights = awkward(0, family, 30, tuning.KERNEL_COEFFICIENTS, 0.8, is_sparse)
    data = {"x": sparse.csr_array(x) if is_sparse else x, "y": y, "free": weights}
    options = {"family": family, "penalty": [10, 1, 0.1], "unpenalized": "free", "folds": 3}
    in_memory(monkeypatch)
    fit = bh.ridge("y ~ x + free", data, **options)
    monkeypatch.setattr(tuning, "KERNEL_ROWS", 0)
    expected = bh.ridge("y ~ x + free", data, **options)
    assert_allclose(fit.path()["estimate"], expected.path()["estimate"], rtol=1e-6, atol=1e-9)
    assert_allclose(fit.tuning()["estimate"], expected.tuning()["estimate"], rtol=1e-6)


@pytest.mark.parametrize(
    ("seed", "family", "n_rows", "n_columns"),
    [
        (3, "multinomial", 14, 6),
        (7, "multinomial", 14, 6),
        (26, "multinomial", 18, 8),
        (39, "binomial", 14, 15),
    ],
)
def test_a_lasso_settles_where_exact_fits_leave_no_curvature(seed, family, n_rows, n_columns):
    x, y, _ = awkward(seed, family, n_rows, n_columns, 0.0, True)
    fit = bh.lasso("y ~ x", {"x": x, "y": y}, family=family)
    assert_optimal(fit, x, y, np.full(n_rows, 1 / n_rows), family, 1)


@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
def test_a_small_ridge_with_fewer_rows_than_columns_is_the_same_in_memory(family, monkeypatch):
    x, y, _ = awkward(0, family, 12, 9, 0.8, False)
    fit = bh.ridge("y ~ x", {"x": x, "y": y}, family=family, folds=4)
    in_memory(monkeypatch)
    expected = bh.ridge("y ~ x", {"x": x, "y": y}, family=family, folds=4)
    assert_allclose(fit.tuning()["estimate"], expected.tuning()["estimate"], rtol=1e-6)
    assert_allclose(fit.coef, expected.coef, rtol=1e-6, atol=1e-9)


def test_conjugate_gradients_settle_with_more_columns_in_play_than_rows(monkeypatch):
    by_conjugate_gradients(monkeypatch)
    x, y, weights = awkward(643, "poisson", 30, 70, 0.999, True)
    data = {"x": sparse.csr_array(x), "y": y, "w": weights}
    fit = bh.lasso("y ~ x", data, family="poisson", penalty=0.001, weights="w")
    assert_optimal(fit, x, y, weights / weights.sum(), "poisson", 1)


@pytest.mark.parametrize(
    ("coef", "gradient", "expected"),
    [(0, 0.5, 0), (0, -3, 1), (1, -3, 0), (1, -2, 0.5), (1, -1, 1)],
)
def test_only_a_zero_may_have_a_slope_short_of_its_lasso(coef, gradient, expected):
    one = np.ones(1)
    assert worst_violation(coef * one, gradient * one, Penalty(one, 2 * one), 2 * one) == expected


def test_a_preconditioner_is_kept_while_it_serves_and_never_changes_the_solution():
    rng = np.random.default_rng(0)
    x, weights, right = rng.normal(size=(6, 40)), rng.uniform(1, 2, 40), rng.normal(size=6)
    kept = MatrixFreeHessian([Columns(x)], Curvature(weights[None])).preconditioner
    for factor, ridge, n_active in [(1, 1.0, 6), (1.2, 9.0, 6), (0.8, 9.0, 4), (3, 9.0, 4)]:
        hessian = MatrixFreeHessian([Columns(x)], Curvature(factor * weights[None]), kept)
        assert (hessian.preconditioner is kept) == (factor < 3)
        active, expected = np.arange(6) < n_active, np.zeros(6)
        matrix = (x[active] * factor * weights) @ x[active].T + ridge * np.eye(n_active)
        expected[active] = np.linalg.solve(matrix, right[active])
        assert_allclose(hessian.solve(active, np.full(6, ridge), right, 1e-12), expected)


def test_a_tall_logistic_path_takes_few_passes_and_is_optimal(monkeypatch):
    x, _, weights = awkward(0, "binomial", 30_000, 8, 0.5, False)
    y = x[:, 0] / x[:, 0].std() + 2 * weights > (x[:, 0] / x[:, 0].std()).mean() + 3
    passes, reduce = [], engine.reduce
    monkeypatch.setattr(engine, "reduce", lambda *args: passes.append(1) or reduce(*args))
    fit = bh.lasso("y ~ x", {"x": x, "y": y}, folds=3)
    assert len(passes) <= 25 * len(fit.tuning()) / 100 + 10
    assert_optimal(fit, x, y, np.full(len(y), 1 / len(y)), "binomial", 1)


def test_the_updated_factor_solves_as_a_fresh_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 40))
    matrix, factor = x.T @ x, UpdatedCholesky()
    for _ in range(30):
        new = rng.permutation(np.setdiff1d(np.arange(40), factor.order))[: rng.integers(1, 9)]
        assert factor.append(new, matrix[np.ix_([*factor.order, *new], new)])
        factor.keep(np.arange(len(factor.order)) % 5 != rng.integers(min(5, len(factor.order))))
        right = rng.normal(size=len(factor.order))
        assert_allclose(matrix[np.ix_(factor.order, factor.order)] @ factor.solve(right), right)
    assert not UpdatedCholesky().append(np.arange(2), -np.eye(2))


@pytest.mark.parametrize(
    "way", [in_memory, one_at_a_time, streamed, in_short_batches, by_conjugate_gradients]
)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_lasso_gives_an_empty_cell_its_main_effects(way, family, monkeypatch):
    rng = np.random.default_rng(0)
    g, h, fold = rng.integers([3, 2, 3], size=(300, 3)).T
    h[g == 2] = 0
    rows = {"g": g, "h": h, "fold": fold, "y": rng.poisson(np.exp((g == 2) + 0.2 * h))}
    options = {"family": family, "folds": "fold", "penalty": [0.3, 0.1, 0.01]}
    way(monkeypatch)
    fit = bh.lasso("y ~ C(g) * C(h)", rows, **options)
    coef = dict(zip(fit.terms, fit.coef, strict=True))
    assert coef["C(g)[2]"] > 0.5 and coef["C(g)[2]:C(h)[0]"] == 0

    # With one row in another cell, the columns are equal only while that row is held out.
    h[np.flatnonzero(g == 2)[0]] = 1
    errors = bh.lasso("y ~ C(g) * C(h)", rows, **options).tuning()["estimate"]
    for penalty, error in zip(options["penalty"], errors, strict=True):
        mean = np.empty(300)
        for held in fold == np.arange(3)[:, None]:
            training = {name: values[~held] for name, values in rows.items()}
            refit = bh.lasso("y ~ C(g) * C(h)", training, family=family, penalty=penalty)
            mean[held] = refit.predict(rows)[held]
        y = rows["y"]
        losses = (y - mean) ** 2 if family == "gaussian" else 2 * kl_div(y, mean)
        assert_allclose(error, losses.mean(), rtol=1e-7)


@pytest.mark.parametrize("way", [in_memory, streamed])
@pytest.mark.parametrize("standardize", [True, False])
def test_of_columns_that_cost_the_same_a_lasso_keeps_the_first(way, standardize, monkeypatch):
    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    rows = {"x": np.column_stack([x, 5 - 2 * x, 2 * x]), "y": x + noise}
    way(monkeypatch)
    fit = bh.lasso("y ~ x", rows, penalty=0.1, standardize=standardize)
    assert np.flatnonzero(fit.coef[1:]).tolist() == [0 if standardize else 1]


def gappy_table(seed, shape, family):
    """Two crossed factors with an empty cell and a cell of one row; and every pair of levels."""
    rng = np.random.default_rng(seed)
    g, h, fold = rng.integers([*shape, 3], size=(400, 3)).T
    h[(g == 0) & (h == 0)] = 1
    h[np.flatnonzero((g == 1) & (h == 2))[1:]] = 0
    eta = rng.normal(size=shape)[g, h] / 2
    y = rng.poisson(np.exp(1 + eta))
    grid = np.indices(shape).reshape(2, -1)
    y = y % 2 + (y > 3) if family == "multinomial" else y
    return {"g": g, "h": h, "fold": fold, "y": y}, {"g": grid[0], "h": grid[1]}


@pytest.mark.parametrize("family", ["gaussian", "poisson", "multinomial"])
@pytest.mark.parametrize(("seed", "shape"), list(enumerate([(3, 3), (4, 3), (4, 4), (5, 6)])))
def test_a_lasso_has_one_answer_for_an_empty_cell(seed, shape, family, monkeypatch):
    rows, grid = gappy_table(seed, shape, family)
    options = {"family": family, "folds": "fold", "penalty": [0.05, 0.01, 0.002]}
    fits = []
    for way in (in_memory, one_at_a_time, streamed, by_conjugate_gradients):
        with monkeypatch.context() as patch:
            way(patch)
            fits.append(bh.lasso("y ~ C(g) * C(h)", rows, **options))
    relabelled = bh.lasso("y ~ C(9 - h) * C(9 - g)", rows, **options)
    method = "predict_proba" if family == "multinomial" else "predict"
    for fit in [*fits[1:], relabelled]:
        assert_allclose(fit.tuning()["estimate"], fits[0].tuning()["estimate"], rtol=1e-6)
        assert_allclose(getattr(fit, method)(grid), getattr(fits[0], method)(grid), atol=1e-6)
    for fit in fits[1:]:
        assert_allclose(fit.path()["estimate"], fits[0].path()["estimate"], atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_that_answer_is_the_limit_of_an_elastic_net(seed):
    rows, grid = gappy_table(seed, (4, 4), "gaussian")
    found, limit = (
        bh.elastic_net("y ~ C(g) * C(h)", rows, mix=mix, penalty=0.01) for mix in (1, 1 - 1e-5)
    )
    assert_allclose(found.predict(grid), limit.predict(grid), atol=1e-4)


@pytest.mark.parametrize("rule", ["min", "1se"])
@pytest.mark.parametrize("way", [in_memory, streamed, by_conjugate_gradients])
def test_a_ridge_that_skips_penalties_chooses_as_if_it_tried_all(way, rule, monkeypatch):
    rng = np.random.default_rng(0)
    g, x = rng.integers(200, size=1_500), rng.normal(size=1_500)
    rows = {"g": g, "x": x, "y": rng.poisson(np.exp(x / 2 + rng.normal(0, 0.3, 200)[g]))}
    options = {"family": "poisson", "folds": 3, "rule": rule}
    with monkeypatch.context() as patch:
        way(patch)
        fit = bh.ridge("y ~ x + C(g)", rows, **options)
    monkeypatch.setattr(fitting, "ridge_spacing", lambda *_: 1)
    expected = bh.ridge("y ~ x + C(g)", rows, **options)
    assert len(fit.tuning()) < len(expected.tuning()) / 3
    assert fit.penalty == pytest.approx(expected.penalty, rel=1e-9)
    assert_allclose(fit.coef, expected.coef, atol=1e-8)


def test_a_ridge_that_skips_penalties_goes_on_to_a_second_dip(monkeypatch):
    """The error rises as noise is fitted, and falls only once two like columns can differ."""
    rng = np.random.default_rng(0)
    x, gap = rng.normal(size=(800, 300)), rng.normal(size=800)
    x[:, 1] = x[:, 0] + 0.2 * gap
    rows = {"x": x, "y": gap + 0.3 * rng.normal(size=800)}
    fit = bh.ridge("y ~ x", rows, folds=5)
    monkeypatch.setattr(fitting, "ridge_spacing", lambda *_: 1)
    expected = bh.ridge("y ~ x", rows, folds=5)
    errors = expected.tuning()["estimate"]
    assert errors.min() < 0.6 * errors[0]
    assert fit.tuning()["estimate"].min() == pytest.approx(errors.min(), rel=1e-3)


def test_a_negative_binomials_theta_and_coefficients_are_each_best_given_the_other():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = rng.poisson(rng.gamma(0.6, np.exp(1 + x[:, 0]) / 0.6))
    fit = bh.ridge("y ~ x", {"x": x, "y": y}, family="negative_binomial", penalty=0.3)
    mean = fit.predict({"x": x})
    theta = optimize.minimize_scalar(
        lambda theta: -stats.nbinom.logpmf(y, theta, theta / (theta + mean)).sum(),
        bounds=(0.01, 100),
        options={"xatol": 1e-9},
    ).x
    pull = (y - mean) / (1 + mean / theta) @ x / len(y)
    assert_allclose(pull, 0.3 * x.var(axis=0) * fit.coef[1:], rtol=1e-5)


@pytest.mark.parametrize("n_rows", [40, 300])
@pytest.mark.parametrize(("family", "link"), [("binomial", "log"), ("poisson", "identity")])
def test_a_minimum_on_the_boundary_of_possible_means_is_found(family, link, n_rows):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(n_rows, 4))
    columns, eta = np.column_stack([np.ones(n_rows), x]), 1.5 * x[:, 0] + x[:, 1] / 2
    y = 1 * (eta > rng.logistic(size=n_rows)) if link == "log" else rng.poisson(np.exp(eta / 2))
    fit = bh.ridge("y ~ x", {"x": x, "y": y}, family=family, link=link, penalty=0.01)
    eta = columns @ fit.coef
    if link == "log":
        inward, scores = -1, np.where(y, 1.0, np.exp(eta) / np.expm1(eta))
    else:
        inward, scores = 1, y / eta - 1
    gradient = np.append(0.0, 0.01 * x.var(axis=0) * fit.coef[1:]) - scores @ columns / n_rows
    # Karush, Kuhn and Tucker: only the rows on the boundary hold the fit back.
    edge = columns[np.abs(eta) < 1e-5]
    assert len(edge) and (inward * eta > 0).all()
    assert optimize.nnls(inward * edge.T, gradient)[1] < 5e-5
    tuned = bh.lasso("y ~ x", {"x": x, "y": y}, family=family, link=link, folds=3)
    assert len(tuned.tuning()) >= 100
