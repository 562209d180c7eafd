"""The Newton driver: each problem of a batch converges or fails on its own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import betahat as bh
from betahat.base.errors import ConvergenceError
from betahat.families.families import Binomial, Poisson
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LOG, LOGIT
from betahat.families.loss import Outcomes
from betahat.linalg.cholesky import invert_stack
from betahat.solvers.cholesky_steps import Cholesky, StackedCholesky
from betahat.solvers.maximum_likelihood import best_of
from betahat.solvers.newton import Points, minimize

WIDTH = 4
SOLVERS = {
    "stacked": lambda size: StackedCholesky(np.ones((size, WIDTH), bool)),
    "one by one": lambda size: Cholesky(),
    "when stale": lambda size: Cholesky("when_stale"),
}


def groups(size=8, n_rows=80):
    """Return (groups, columns, rows), outcomes, and marks that give groups unequal lengths."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, WIDTH, n_rows))
    x[:, 0] = 1.0
    return x, rng.logistic(size=x[:, 1].shape) < x[:, 1], rng.random(x[:, 1].shape) < 0.9


def batch_of(family, x, y, used):
    likelihood = FamilyLikelihood(family)

    def evaluate(problems, coef, curved):
        columns, mass = x[problems], used[problems]
        eta = (coef[:, None] @ columns)[:, 0]
        loss, score, information = likelihood.terms(Outcomes(y[problems], mass), eta)
        hessians = likelihood.stacked_hessians(columns, information[:, None], mass[:, None])
        return Points(loss, -np.vecdot(columns, (score * mass)[:, None]), hessians[curved])

    return evaluate


@pytest.mark.parametrize("name", SOLVERS)
def test_a_separated_collinear_or_impossible_problem_stops_no_other(name):
    x, y, used = groups()
    start, solver = np.zeros((len(x), WIDTH)), SOLVERS[name](len(x))
    y[1], x[3, 3], start[4], start[6] = x[1, 2] > 0, 2 * x[3, 1], np.nan, 8.0
    ends = minimize(
        batch_of(Binomial(LOGIT), x, y, used), solver, start, np.ones(WIDTH), stall=1e-8
    )
    assert np.flatnonzero(~ends.converged).tolist() == [1, 3, 4]
    for k in np.flatnonzero(ends.converged):
        fit = bh.logit("y ~ x", {"y": y[k, used[k]], "x": x[k, 1:, used[k]]})
        inverse = solver.inverses[k] if name == "stacked" else solver.factors[k].inverse()
        assert_allclose(ends.coef[k], fit.coef, rtol=1e-10)
        assert_allclose(np.sqrt(inverse.diagonal()), fit.std_error, rtol=1e-7)
        assert 2 * ends.loss[k] == pytest.approx(fit.deviance)
    if name == "stacked":
        assert solver.independent[3].tolist() == [True, True, True, False]


def test_steps_that_overshoot_are_halved():
    x, _, used = groups()
    y = np.random.default_rng(1).poisson(np.exp(1 + x[:, 1])) * 10.0 ** np.arange(8)[:, None]
    evaluate, start = batch_of(Poisson(LOG), x, y, used), np.zeros((8, WIDTH))
    ends = minimize(evaluate, SOLVERS["stacked"](8), start, np.ones(WIDTH), watch=falling(8))
    assert ends.converged.all()
    means = np.exp((ends.coef[:, None] @ x)[:, 0])
    assert_allclose(np.vecdot(x, (means * used)[:, None]), np.vecdot(x, (y * used)[:, None]))


def falling(size):
    seen = [np.inf]

    def watch(coef, loss, decrement, fresh):
        if len(loss) == size:
            assert (loss <= seen[-1] * (1 + 1e-10)).all()
            seen.append(loss)

    return watch


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_quadratic_penalty_balances_the_score(name, is_shared):
    x, y, used = groups()
    y[1] = x[1, 2] - x[1, 1] > 0  # separated, but for the penalty
    differences = np.diff(np.eye(WIDTH), axis=0)
    penalty = differences.T @ differences * (1 if is_shared else np.arange(1, 9)[:, None, None])
    evaluate, start = batch_of(Binomial(LOGIT), x, y, used), np.zeros((8, WIDTH))
    ends = minimize(evaluate, SOLVERS[name](8), start, np.ones(WIDTH), penalty=penalty)
    assert ends.converged.all()
    residuals = (y - expit((ends.coef[:, None] @ x)[:, 0])) * used
    pulls = (penalty @ ends.coef[..., None])[..., 0]
    assert_allclose(np.vecdot(x, residuals[:, None]), pulls, atol=1e-10)


def test_a_stack_is_inverted_on_its_free_and_independent_columns():
    x, free = groups(3)[0], np.ones((3, WIDTH), bool)
    x[1, 2], free[2, 1] = x[1, 0] - x[1, 1], False
    inverses, independent = invert_stack(x @ x.mT, free)
    assert np.argwhere(~independent).tolist() == [[1, 2], [2, 1]]
    for columns, inverse in zip(x * independent[..., None], inverses, strict=True):
        assert_allclose(inverse, np.linalg.pinv(columns @ columns.T), atol=1e-14)


def test_the_best_start_must_win_by_a_margin_and_a_failed_one_is_passed_over():
    def fails():
        raise ConvergenceError("It did not.")

    assert best_of(5.0, [fails, lambda: None, lambda: 3.0, lambda: 2.95], float, 0.1) == 3.0
