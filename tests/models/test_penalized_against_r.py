"""Ridge, lasso and elastic net against glmnet, at a threshold of 1e-24 and on the same folds."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtri
from support import HERE, r_answers

import betahat as bh

FAMILIES = {"probit": {"family": "binomial", "link": "probit"}}


def normals(seed, rows, columns):
    draws = [seed := 16807 * seed % 2147483647 for _ in range(rows * columns)]
    return ndtri(np.array(draws) / 2147483647).reshape(columns, rows).T


def made(x, seed):
    noise, some = normals(seed, len(x), 2).T, x[:, [2, 39, 89]]
    signal = (some - some.mean(axis=0)) / some.std(axis=0, ddof=1) @ [1, -1, 0.5]
    return {f"x{j}": column for j, column in enumerate(x.T)}, {
        "y": signal + noise[0] / 2,
        "high": signal + noise[0] > 0,
        "level": np.digitize(signal + noise[0], [-0.5, 0.5]),
        "events": np.floor(np.exp(1 + (signal + noise[0]) / 3)),
        "w": np.exp(noise[1] / 2),
    }


@cache
def table(name):
    """Return the predictors, and the other columns."""
    if name == "wide":
        return made(normals(1234567, 60, 150) * np.arange(1, 151) + 100, 7654321)
    if name == "spectra":
        gaps = np.subtract.outer(np.linspace(0, 1, 12), np.linspace(0, 1, 120))
        smooth = normals(2345678, 50, 12) @ np.exp(-((gaps / 0.15) ** 2))
        return made(smooth + normals(3456789, 50, 120) / 50, 8765432)
    hitters = pl.read_csv(HERE / "data" / "hitters.csv")
    salary = hitters["Salary"].to_numpy()
    return hitters.drop("Salary").to_dict(), {
        "y": salary,
        "high": salary > 500,
        "level": np.digitize(salary, [250, 700]),
        "events": np.round(salary / 100),
        "w": hitters["Years"],
    }


def fitted(case, **options):
    predictors, others = table(case["table"])
    terms = ["1" if case["intercept"] else "0", *predictors]
    if case["offset"]:
        terms.append("offset(log(w))")
    if not case["intercept"]:  # so that no factor takes the intercept's place
        predictors = {
            name: x if x.dtype.is_numeric() else x.rank("dense") - 1
            for name, x in predictors.items()
        }
    return bh.elastic_net(
        f"{case['response']} ~ {' + '.join(terms)}",
        predictors | others | {"fold": np.arange(len(others["y"])) % 5},
        mix=case["mix"],
        folds="fold",
        weights="w" if case["weighted"] else None,
        standardize=case["standardize"],
        unpenalized=list(predictors)[: case["free"]],
        **FAMILIES.get(case["family"], {"family": case["family"]}),
        **options,
    )


def name_of(case):
    flags = [name for name in ("weighted", "offset", "free") if case[name]]
    flags += [f"no {name}" for name in ("standardize", "intercept") if not case[name]]
    return " ".join([case["table"], case["family"], str(case["mix"]), *flags])


@pytest.mark.parametrize("case", r_answers("penalized"), ids=name_of)
def test_coefficients_and_curve_are_glmnets(case):
    penalties = case["penalties"]
    fit = fitted(case, penalty=penalties)
    found = fit.path()["estimate"].to_numpy().reshape(len(penalties), -1)[[1, 5]]
    if not case["intercept"]:
        found = np.insert(found, 0, 0.0, axis=1)
    expected = np.zeros_like(found)
    expected[:, case["used"]] = case["coef"]
    assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    assert_allclose(fit.tuning()["estimate"], case["error"], rtol=1e-6)
    assert_allclose(fit.tuning()["std_error"], case["std_error"], rtol=1e-6)
    assert fit.penalty == penalties[case["min"]]
    assert fitted(case, penalty=penalties, rule="1se").penalty == penalties[case["1se"]]
    alone = fitted(case, penalty=penalties[5])
    assert_allclose(alone.coef, expected[1, not case["intercept"] :], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("case", r_answers("penalized")[::4], ids=name_of)
def test_the_path_starts_and_steps_as_glmnets(case):
    penalties = fitted(case).tuning()["penalty"].to_numpy()
    first = np.abs(penalties - case["largest"]).argmin()
    ratio = 1e-4 if case["table"] == "hitters" else 1e-2
    expected = case["largest"] * np.geomspace(1, ratio, 100)
    assert_allclose(penalties[first : first + 100], expected, rtol=1e-3 if case["free"] else 1e-6)
