"""Tails of weighted sums of chi-squared variables, against the cases that have a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from betahat.vcov.chi_squared_sums import chi_squared_sum_tail


@pytest.mark.parametrize("size", [1, 2, 9, 150])
@pytest.mark.parametrize("df", [1, 30, 1e8, np.inf])
def test_equal_weights_give_chi_squared_and_f_far_into_the_tail(size, df):
    ratios = np.array([1e-9, 0.3, 1, 8])
    expected = (
        special.chdtrc(size, ratios * size) if np.isinf(df) else special.fdtrc(size, df, ratios)
    )
    found = [chi_squared_sum_tail(3 * size * ratio, np.full(size, 3.0), df) for ratio in ratios]
    assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.parametrize("small", [0.5, 1e-3, 1e-12])
@pytest.mark.parametrize("value", [0.01, 3, 400])
def test_weights_in_pairs_give_a_sum_of_exponentials(small, value):
    expected = (np.exp(-value / 2) - small * np.exp(-value / 2 / small)) / (1 - small)
    assert_allclose(chi_squared_sum_tail(value, np.repeat([1, small], 2)), expected, rtol=1e-8)


def test_the_ends_of_the_range():
    found = [chi_squared_sum_tail(value, np.ones(2)) for value in (0.0, np.inf, np.nan)]
    assert_allclose(found, [1, 0, np.nan])
