"""Columns borrowed from the caller's matrix give the products and fits of copied ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.design import prepare
from betahat.design.in_place import in_place


def made(n_rows, offset=50.0):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(24, n_rows))
    y = (matrix[0] - matrix[3] + rng.logistic(size=n_rows) > 0).astype(int)
    columns = {f"x{j}": column for j, column in enumerate(matrix + offset)}
    return columns | {"g": rng.choice(list("abcdefg"), n_rows), "y": y}


def names(places):
    return " + ".join(f"x{j}" for j in places)


def as_matrix(columns, order):
    matrix = np.array([columns[f"x{j}"] for j in range(24)]).T
    return {"x": np.asarray(matrix, order=order), "y": columns["y"]}


@pytest.mark.parametrize(
    ("formula", "data", "borrows"),
    [
        ("y ~ .", pd.DataFrame(made(70_000)), True),
        ("y ~ x", as_matrix(made(500), "C"), True),
        ("y ~ x - 1", as_matrix(made(500), "F"), True),
        (f"y ~ log(x1) + {names(range(0, 24, 2))} + x3 + x5:g", made(500), True),
        (f"y ~ 0 + g + {names([*range(5), *range(7, 16)])}", made(500), True),
        (f"y ~ {names(range(23, 0, -1))}", made(500), False),
        ("y ~ .", {name: column.copy() for name, column in made(500).items()}, False),
        ("y ~ .", made(500, offset=1e9), False),
    ],
)
def test_products_are_those_of_copied_columns(formula, data, borrows):
    with prepare(formula, data) as rows:
        quick = in_place(rows, np.ones(rows.design.width))
        assert (quick is not None) == borrows
        coef = np.random.default_rng(1).normal(size=(2, rows.design.width))
        for own in (coef, coef[0]) if quick else ():
            found = [each.reduce(lambda b, c=own: b.tdot(b.dot(c))) for each in (quick, rows)]
            assert_allclose(*found, rtol=1e-9)


@pytest.mark.parametrize("model", ["logit", "multinomial"])
def test_a_large_fit_is_the_same_either_way(model):
    shared = made(125_000, offset=5e3)
    apart = {name: column.copy() for name, column in shared.items()}
    one, other = (bh.fit("y ~ .", data, model) for data in (shared, apart))
    assert_allclose([one.coef, one.std_error], [other.coef, other.std_error], rtol=1e-9)
