"""`as.numeric` of a column with declared levels, which numbers them as R does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base.errors import BetahatWarning

pytestmark = pytest.mark.filterwarnings("ignore:The fit is exact")
SIZES = ["small", "unused", "large", "10"]
DATA = pd.DataFrame(
    {"size": pd.Categorical(["large", "small", "10", "small"], SIZES), "y": [3.0, 1, 4, 1]}
)


def test_unused_levels_count_and_labels_are_not_read_as_numbers():
    assert bh.model_matrix("~ as.numeric(size)", DATA)["as.numeric(size)"].to_list() == [3, 1, 4, 1]
    assert_allclose(bh.fit("as.integer(size) ~ y", DATA).coef, [0, 1], atol=1e-12)
    assert bh.ols("y ~ 1", bh.source(DATA, where="as.numeric(size) > 2")).coef == [3.5]


def test_new_rows_get_the_numbers_of_training(tmp_path):
    bh.save(bh.ols("y ~ as.numeric(size)", DATA), tmp_path / "model.json")
    fit, labels = bh.load(tmp_path / "model.json"), ["10", "unused", "small"]
    for column in (labels, pd.Categorical(labels, labels)):
        assert_allclose(fit.predict(pd.DataFrame({"size": column})), [4, 2, 1])
    with pytest.warns(BetahatWarning, match="without a prediction"):
        assert np.isnan(fit.predict({"size": ["huge"]})).all()


@pytest.mark.parametrize(
    ("term", "expected"),
    [  # as R numbers them
        ("factor(size)", [2, 1, 3, 1]),
        ("as.factor(size)", [3, 1, 4, 1]),
        ("factor(y)", [2, 1, 3, 1]),
        ("factor(y, levels=c(9, 4, 3, 1))", [3, 4, 2, 4]),
        ("factor(as.character(size))", [2, 3, 1, 3]),
    ],
)
def test_a_factor_that_the_formula_makes_keeps_its_training_numbers(term, expected, tmp_path):
    assert bh.model_matrix(f"~ as.numeric({term})", DATA).to_series(1).to_list() == expected
    data = DATA.assign(number=expected)
    bh.save(bh.ols(f"number ~ as.numeric({term})", data), tmp_path / "model.json")
    assert_allclose(bh.load(tmp_path / "model.json").predict(data[2:3]), expected[2:3])
    kept = bh.source(data, where=f"as.numeric({term}) == number")
    assert bh.ols("y ~ 1", kept).nobs == 4
