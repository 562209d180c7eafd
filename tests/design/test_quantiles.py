"""Streamed quantiles against those of all the rows at once."""

import pickle
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from betahat.base.errors import DataError
from betahat.engine.quantiles import quantiles

SHARES = [0, 0.001, 0.25, 1 / 3, 0.5, 0.9, 1]
DRAWS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.sort(rng.exponential(size=n)),
    "seconds": lambda rng, n: 1.7e9 + rng.random(n),
    "ties": lambda rng, n: rng.integers(-2, 3, n) * -1.0,
    "mostly zero": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.3),
    "every size": lambda rng, n: rng.normal(size=n) * 10 ** rng.uniform(-300, 300, n),
    "outliers": lambda rng, n: np.where(rng.random(n) < 0.9, 1e9, 0) + rng.normal(size=n),
}


def run(values, counts, shares, pieces, **options):
    """Return the quantiles, and the size in bytes of each pass's summary."""
    learner = quantiles(
        lambda rows: (values[rows], counts if counts is None else counts[rows]), shares, **options
    )
    sizes, summary = [], None
    try:
        while True:
            question = learner.send(summary)
            answers = map(question, np.array_split(np.arange(len(values)), pieces))
            summary = reduce(lambda a, b: a.merge(b) if a and b else a or b, answers)
            sizes.append(len(pickle.dumps(summary)))
    except StopIteration as done:
        return done.value, sizes


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("rows", [1, 2, 100, 200_000])
def test_quantiles_are_exact_however_rows_are_split(draw, rows):
    values = DRAWS[draw](np.random.default_rng(rows), rows)
    whole, _ = run(values, None, SHARES, 1)
    split, sizes = run(values, None, SHARES, 13)
    assert_array_equal(whole, split)
    assert_allclose(whole, np.quantile(values, SHARES), rtol=1e-14)
    assert len(sizes) <= (1 if rows <= 100 or draw == "ties" else 3)
    assert max(sizes) < 1_100_000


@pytest.mark.parametrize("draw", DRAWS)
def test_counts_act_as_repeated_rows(draw):
    rng = np.random.default_rng(0)
    values, counts = DRAWS[draw](rng, 30_000), rng.integers(0, 4, 30_000)
    found, _ = run(values, counts.astype(float), SHARES, 5)
    assert_allclose(found, np.quantile(np.repeat(values, counts), SHARES), rtol=1e-14)


def test_many_quantiles_share_their_passes():
    values, shares = np.random.default_rng(0).normal(size=300_000), np.linspace(0, 1, 1_001)
    found, sizes = run(values, None, shares, 4)
    assert_allclose(found, np.quantile(values, shares), rtol=1e-12)
    assert len(sizes) <= 3


def test_no_rows_are_refused():
    with pytest.raises(DataError, match="no rows"):
        run(np.ones(3), np.zeros(3), [0.5], 1)


@pytest.mark.parametrize("draw", ["normal", "sorted", "seconds", "mostly zero"])
@pytest.mark.parametrize(("precision", "most_passes"), [(1e-2, 1), (1e-9, 2)])
def test_a_precision_spares_passes(draw, precision, most_passes):
    values = DRAWS[draw](np.random.default_rng(0), 200_001)
    found, sizes = run(values, None, [0.25, 0.5, 0.9], 3, precision=precision)
    assert_allclose(found, np.quantile(values, [0.25, 0.5, 0.9]), rtol=precision)
    assert len(sizes) <= most_passes
