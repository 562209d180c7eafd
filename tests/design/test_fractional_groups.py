"""Groups that are fractions keep every digit that was typed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import betahat as bh


@pytest.mark.parametrize("groups", [[3.5, 1234567.25], [0.00244140625, 0.625]])
def test_groups_that_happen_to_fit_in_float32_are_not_shortened(groups):
    rows = {"y": np.sin(np.arange(8)), "x": np.arange(8), "g": groups * 4}
    fit = bh.ols("y ~ x | g", rows)
    assert [row[1] for row in fit.fixed_effects().rows()] == list(map(str, groups))
    assert_allclose(fit.predict(rows | {"g": list(map(str, rows["g"]))}), fit.predict(rows))


@pytest.mark.parametrize("groups", [[0.1, 0.7], [19999.99, 4999.95]])
def test_float32_groups_match_the_numbers_that_were_typed(groups):
    rows = {"y": np.sin(np.arange(8)), "x": np.arange(8), "g": np.float32(groups * 4)}
    fit = bh.ols("y ~ x | g", rows)
    for typed in (groups * 4, list(map(str, groups * 4))):
        assert_allclose(fit.predict(rows | {"g": typed}), fit.predict(rows))
