"""Arguments and columns of another type than expected."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import mixed

import betahat as bh


@pytest.mark.parametrize("value", ["no", None, np.arange(3)])
def test_a_flag_must_be_true_or_false(value):
    fit = bh.logit("b ~ x", mixed())
    for call in (
        lambda: bh.logit("b ~ x", mixed(), firth=value),
        lambda: fit.tidy(exponentiate=value),
        lambda: bh.profile_intervals(fit, mixed(), exponentiate=value),
        lambda: bh.cross_validate("b ~ x", mixed(), predictions=value),
    ):
        with pytest.raises(bh.BetahatError, match="True or False"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: bh.logit("b ~ x", mixed(), positive=np.arange(3)),
        lambda: bh.cross_validate(["b ~ x"], mixed()),
        lambda: bh.cross_validate("b ~ x", mixed(), time=np.arange(3)),
        lambda: bh.lda("b ~ x", mixed()).tidy(level=95),
    ],
)
def test_other_wrong_arguments_are_refused(call):
    with pytest.raises(bh.BetahatError):
        call()


@pytest.mark.parametrize("codes", [["3", "1"], pd.Categorical([3, 1], [3, 9, 1])])
def test_numbers_that_are_only_labels_may_come_back_as_text_or_categories(codes):
    data = {"y": [1, 2, 4, 3, 5, 9], "g": [1, 1, 2, 2, 3, 3]}
    fit, new = bh.ols("y ~ C(g)", data), pd.DataFrame({"g": codes})
    assert_array_equal(fit.predict(new), fit.predict({"g": [3, 1]}))
    for right in ("g", "C(g > 1)", "C(g) + offset(g)"):
        with pytest.raises(bh.BetahatError, match="fitted with numbers"):
            bh.ols(f"y ~ {right}", data).predict(new)
