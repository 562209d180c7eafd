"""The names, order and values of a design's columns, against R's model.matrix."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import design_matrix, r_answers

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
