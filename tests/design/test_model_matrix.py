"""The names, order and values of a design's columns, against R's model.matrix."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import design_matrix, r_answers

import betahat as bh
from betahat.design import prepare

R = r_answers("model_matrix")
TABLES = {
    "arrays": {name: np.array(values) for name, values in R["data"].items()},
    "polars": pl.DataFrame(R["data"]),
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("formula", R["matrices"])
def test_columns_match_r(formula, table):
    expected = R["matrices"][formula]
    with prepare(formula, TABLES[table]) as rows:
        assert list(rows.design.names) == expected["names"]
        assert_allclose(design_matrix(rows).T, expected["columns"], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("formula", ["y ~ y + x", "log(y) ~ x + log(y) + y", "y ~ x + y + ."])
def test_the_response_gives_no_column_even_if_it_is_among_the_terms(formula):
    rows = {"y": [1, 2, 4, 3, 7], "x": [1, 2, 3, 4, 6]}
    assert bh.model_matrix(formula, rows).columns == bh.ols(formula, rows).terms
