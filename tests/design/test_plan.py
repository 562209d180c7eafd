"""Plans are shared between fits only where nothing differs, and group terms reach blocks."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import quietly

import betahat as bh
from betahat.design import Encoding, Roles, prepare
from betahat.design.subsets import with_terms

Y = [1.0, 4.0, 2.0, 6.0, 3.0, 9.0]


def test_a_plan_is_not_reused_for_columns_of_other_types():
    numbers, words = {"y": Y, "g": [1, 2, 3] * 2}, {"y": Y, "g": ["1", "2", "3"] * 2}
    for _ in range(2):
        assert bh.ols("y ~ g", numbers).terms == ["Intercept", "g"]
        assert bh.ols("y ~ g", words).terms == ["Intercept", "g[2]", "g[3]"]
        assert bh.ols("y ~ .", numbers | {"x": [0, 1] * 3}).terms == ["Intercept", "g", "x"]
        assert bh.ols("y ~ .", numbers).terms == ["Intercept", "g"]


def test_levels_that_are_equal_but_of_other_types_are_not_shared():
    for values in ([0, 1], [False, True]):
        frame = pd.DataFrame({"y": Y, "g": pd.Categorical(values * 3)})
        assert bh.ols("y ~ g", frame).terms[1] == f"g[{values[1]}]"


def test_a_declared_order_belongs_to_its_own_fit():
    for order in (["a", "b", "c"], ["c", "a", "b"]):
        frame = pl.DataFrame({"y": Y, "g": pl.Series(["a", "b", "c"] * 2, dtype=pl.Enum(order))})
        assert bh.ols("y ~ g", frame).terms[1:] == [f"g[{level}]" for level in order[1:]]
        numbered = [order.index(level) + 1 for level in frame["g"]]
        assert_allclose(bh.ols("y ~ as.numeric(g)", frame).coef, np.polyfit(numbered, Y, 1)[::-1])


ROWS = {
    "y": [*Y, 5.0],
    "x": [3.0, 1, 4, 1, 5, 9, 2],
    "t": [10.0, 20, 30, 10, 20, 10, 10],
    "dose": list("lhlhlhl"),
    "site": ["b", "b", "a", "a", "a", "alone", None],
}


@pytest.mark.parametrize(("term", "by"), [("", ("site",)), ("+ (1 | site)", ())])
def test_groups_other_than_fixed_effects_keep_the_intercept_and_their_singletons(term, by):
    with quietly(), prepare(f"y ~ . - t {term}", ROWS, Roles(by=by), reml=True) as rows:
        (block,) = rows.map(lambda block: block)
    assert rows.design.names == ["Intercept", "x", "dose[l]"]
    assert (rows.census.n_rows, rows.census.missing) == (6, {"site": 1})
    assert not rows.design.absorbed and not block.absorbed
    assert_array_equal(block.groups[0].codes, [2, 2, 0, 0, 0, 1])


def test_random_slopes_reach_a_block_whatever_the_terms():
    with quietly(), prepare("y ~ x + (log(t) + dose | site)", ROWS, reml=True) as rows:
        (block,) = rows.map(lambda block: block)
    assert rows.design.names == ["Intercept", "x"]
    expected = np.array([np.log(ROWS["t"][:6]), [1, 0, 1, 0, 1, 0]])
    assert_allclose(block.groups[0].slopes, expected)
    assert_allclose(block.take(np.array([4, 1])).groups[0].slopes, expected[:, [4, 1]])
    assert_allclose(with_terms(rows.design, ()).encode(block.batch).groups[0].slopes, expected)


def test_a_small_least_squares_fit_encodes_its_rows_once(monkeypatch):
    rng = np.random.default_rng(0)
    x, y, encoded = rng.normal(1e6, size=200), rng.normal(size=200), []
    encode = Encoding.encode
    monkeypatch.setattr(Encoding, "encode", lambda *args: encoded.append(1) or encode(*args))
    assert_allclose(bh.ols("y ~ x", {"x": x, "y": y}).coef[1], np.polyfit(x - 1e6, y, 1)[0], 1e-10)
    assert len(encoded) == 1


@pytest.mark.parametrize("option", ["weights", "counts", "cluster", "groups", "time"])
def test_an_option_that_names_a_column_refuses_its_values(option):
    frame = pd.DataFrame({"y": Y, "x": range(6), "g": [1, 2, 3] * 2})
    with pytest.raises(bh.BetahatError, match=f"{option}= takes the name of a column"):
        bh.cross_validate("y ~ x", frame, folds=2, **{option: frame["g"]})
