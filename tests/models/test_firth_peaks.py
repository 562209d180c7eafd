"""Firth's penalised likelihood has several peaks when rows are far out. The highest is found."""

import itertools

import numpy as np
import pytest
from scipy import optimize, special

import betahat as bh


def penalised_loss(coef, design, won):
    eta = design @ coef
    information = design.T * (special.expit(eta) * special.expit(-eta)) @ design
    return np.logaddexp(0, np.where(won, -eta, eta)).sum() - np.linalg.slogdet(information)[1] / 2


@pytest.mark.parametrize("slopes", [(1, 1), (1, 0.2), (0.2, 0.25), (0.15, 1.5)])
def test_no_search_finds_a_higher_peak(slopes):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(400, 2))
    won = x @ slopes + rng.logistic(size=400) > 0
    x[0, 0], x[1, 1], won[:2] = 9999, 5e4, True
    design = np.column_stack([np.ones(400), x])
    fit = bh.logit("won ~ a + b", {"a": x[:, 0], "b": x[:, 1], "won": won}, firth=True)
    searches = [
        optimize.minimize(penalised_loss, [0, a, b], (design, won), "Nelder-Mead").fun
        for a, b in itertools.product([1e-4, 0.5], repeat=2)
    ]
    assert penalised_loss(fit.coef, design, won) <= min(searches) + 1e-6


def far_row_in_each_group(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([24, 40, 60])
    x, z = rng.normal(size=(2, n))
    won = rng.random(n) < special.expit(1.5 * (x + z))
    x[:3] = rng.uniform(5, 40, 3) * rng.choice([-1, 1], 3)
    won[:3] = x[:3] > 0
    return {"won": won, "x": x, "g": np.arange(n) % 3}


@pytest.mark.parametrize("seed", [1, 9, 17, 21, 25, 63, 95, 239])
def test_each_group_is_on_its_own_highest_peak(seed):
    rows = far_row_in_each_group(seed)
    fit = bh.logit("won ~ 0 + C(g) + C(g):x", rows, firth=True)
    for g, coef in enumerate(fit.coef.reshape(2, 3).T):
        x, won = rows["x"][g::3], rows["won"][g::3]
        group = np.column_stack([np.ones(len(x)), x]), won
        searches = [
            optimize.minimize(penalised_loss, [0, slope], group, "Nelder-Mead").fun
            for slope in (1e-4, 0.5, 2)
        ]
        assert penalised_loss(coef, *group) <= min(searches) + 1e-6


@pytest.mark.parametrize("seed", [1, 9, 17, 21, 25, 63])
def test_the_peak_does_not_depend_on_the_coding(seed):
    rows = far_row_in_each_group(seed)
    first, *others = (
        bh.logit(f"won ~ {g} * x", rows, firth=True).predict(rows, scale="link")
        for g in ("C(g)", "C(g, ref=2)", "C(g, sum)")
    )
    assert np.allclose(others, first, atol=1e-4)


@pytest.mark.parametrize("seed", [21, 95])
def test_trials_reach_the_peak_of_repeated_rows(seed):
    rows = far_row_in_each_group(seed)
    n = 1 + (np.arange(len(rows["x"])) % 5 == 0)
    grouped = bh.logit(
        "k ~ C(g) * x", rows | {"k": rows["won"] * n, "n": n}, trials="n", firth=True
    )
    repeated = bh.logit("won ~ C(g) * x", {k: v.repeat(n) for k, v in rows.items()}, firth=True)
    assert np.allclose(grouped.coef, repeated.coef, atol=1e-4)
