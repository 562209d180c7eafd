"""Smooths have mgcv's columns and penalties, however the rows arrive."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import in_batches, r_answers

import betahat as bh
from betahat.base import tolerances
from betahat.design import Roles, Scorer, prepare

MGCV = r_answers("smooth_bases")
DATA = pl.DataFrame(MGCV["data"]).with_columns(y=pl.int_range(pl.len()) % 7)


def design_of(terms, data=DATA, **roles):
    with prepare(f"y ~ 0 + {terms}", data, Roles(**roles), reml=True) as rows:
        return rows.uncentred().design


def columns(design, data):
    return Scorer(design, lambda block: block.to_dense(), design.width).run(data).T


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("case", MGCV["cases"], ids=lambda case: case["term"])
def test_columns_and_penalties_are_those_of_mgcv_within_the_data_and_beyond(case):
    design = design_of(case["term"], in_batches(DATA, 7))
    assert_allclose(columns(design, DATA), case["columns"], atol=1e-11)
    assert_allclose(columns(design, MGCV["new"]), case["new"], atol=1e-10)
    theirs = np.array(case["penalty"])
    for smooth in design.smooths:
        ours = smooth.root.T @ smooth.root
        assert_allclose(ours / ours.trace(), theirs / theirs.trace(), atol=1e-11)
        assert smooth.rank == case["rank"] == np.linalg.matrix_rank(smooth.root)


def test_each_level_has_its_own_columns_whichever_is_written_first():
    design = design_of("g + s(x, k=4, by=g)")
    found = [(smooth.name, smooth.columns, smooth.level) for smooth in design.smooths]
    assert found == [("s(x):g[a]", range(2, 5), 0), ("s(x):g[b]", range(5, 8), 1)]
    assert not columns(design, DATA.filter(g="a"))[:, 5:].any()


def test_a_smooth_by_a_number_spans_the_constant_slope_too():
    for terms in ("s(x, k=3, by=hour)", "hour + s(x, k=3, by=hour)"):
        assert design_of(terms).names == ["hour", "s(x, k = 3)[1]:hour", "s(x, k = 3)[2]:hour"]


def test_counts_are_repeated_rows_and_units_change_nothing():
    counted = DATA.with_columns(n=pl.int_range(pl.len()) % 3 + 1)
    repeated = counted[np.repeat(np.arange(len(DATA)), counted["n"])]
    design, moved = design_of("s(x)", counted, counts="n"), design_of("s(1e6 * x - 5)", repeated)
    assert_allclose(columns(design, DATA), columns(moved, DATA), atol=1e-12)
    roots = (own.smooths[0].root for own in (design, moved))
    assert_allclose(*(root.T @ root for root in roots), atol=1e-12)


def test_sampled_knots_depend_on_neither_the_order_nor_the_batches(monkeypatch):
    monkeypatch.setattr(tolerances, "KNOT_VALUES", 500)
    data = pl.DataFrame({"x": np.arange(6000.0), "y": 1.0})
    sources = data, in_batches(data.sample(fraction=1, shuffle=True, seed=0), 170)
    first, second = (design_of("s(x)", source).state["s(x)"][:10] for source in sources)
    assert_array_equal(first, second)
    assert (first[0], first[-1]) == (0, 5999)
    assert 0 < np.abs(first - np.linspace(0, 5999, 10)).max() < 450


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("s(y)", r"only 7 distinct values. Write s\(y, k=7\)"),
        ("s(y %% 2)", "as an ordinary term"),
        ("s(g)", "needs numbers"),
        ("s(x, hour)", "takes one column"),
        ("s(x, bs='cc')", "cyclic=TRUE"),
        ("s(x, k=2)", "from 3 to"),
        ("s(x, k=3, cyclic=TRUE)", "at least 4"),
        ("s(x, by='g')", "no quotes"),
        ("s(x, by=poly(hour, 2))", "by one column"),
        ("s(x):s(hour)", "not a smooth that can be fitted"),
        ("I(s(x))", "term of its own"),
        ("s(hour, Boundary.knots=c(0, 12))", "beyond its boundary"),
        ("s(ifelse(hour > 20, 1e300, x))", "tiny part of its range"),
        ("s(x) | g", "fixed effects"),
    ],
)
def test_a_smooth_that_cannot_be_made_is_refused(terms, message):
    with pytest.raises(bh.BetahatError, match=message):
        design_of(terms)
