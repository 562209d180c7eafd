import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import betahat as bh
from betahat import BetahatError
from betahat.linalg.neighbors import build_index

N, QUERIES = 3000, 40
METHODS = pytest.mark.parametrize("method", ["tree", "scan"])


def brute_force(numbers, codes, queries, query_codes, k):
    for i, query in enumerate(queries):
        squared = ((numbers - query) ** 2).sum(axis=1)
        if codes is not None:
            squared = squared + 2 * (codes != query_codes[i]).sum(axis=1)
        rows = np.flatnonzero(squared <= np.sort(squared)[k - 1])
        yield rows, np.sort(squared[rows])


def row_sets(found):
    return [sorted(rows.tolist()) for rows in np.split(found.indices, found.offsets[1:-1])]


def sample(kind):
    rng = np.random.default_rng(1)
    n = N + QUERIES
    normal = rng.normal(size=(n, 12))
    outliers = normal.copy()
    outliers[:5] *= np.array([[1e6], [1e12], [1e25], [1e60], [1e140]])
    factors = np.column_stack([rng.integers(levels, size=n) for levels in (2, 5, 900)])
    factors[-3:] = [[-1, 0, 0], [0, 7, 1], [1, 1, 5000]]
    numbers, codes = {
        "one column": (normal[:, :1], None),
        "many columns": (normal, None),
        "sorted": (np.sort(normal, axis=0), None),
        "grid": (rng.integers(5, size=(n, 4)).astype(float), None),
        "binary": (rng.integers(2, size=(n, 20)).astype(float), None),
        "outliers": (outliers, None),
        "wild scales": (normal * np.logspace(-9, 9, 12), None),
        "tiny": (normal * 1e-30, None),
        "huge": (normal * 1e30, None),
        "far clusters": (np.hstack([normal * 1e-4, 1e12 * factors[:, :1].clip(0)]), None),
        "few levels": (normal[:, :2], factors[:, :2]),
        "many levels": (normal[:, :3], factors),
        "one rare factor": (normal[:, :4], factors[:, 2:] % 300),
        "factors alone": (normal[:, :0], factors),
        "no columns": (normal[:, :0], None),
    }[kind]
    if codes is None:
        return numbers[:N], None, numbers[N:], None
    return numbers[:N], codes[:N], numbers[N:], codes[N:]


KINDS = [
    *("one column", "many columns", "sorted", "grid", "binary", "outliers", "wild scales", "tiny"),
    *("huge", "far clusters", "few levels", "many levels", "factors alone", "no columns"),
    "one rare factor",
]


@METHODS
@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_brute_force_for_each_k_and_each_cut(kind, method):
    numbers, codes, queries, query_codes = sample(kind)
    index = build_index(numbers, codes, method=method)
    widest = index.query(queries, query_codes, 60)
    for k in (1, 5, 60):
        rows, squared = zip(*brute_force(numbers, codes, queries, query_codes, k), strict=True)
        for found in (index.query(queries, query_codes, k), widest.cut(k)):
            assert row_sets(found) == [row.tolist() for row in rows]
            assert_allclose(found.squared, np.concatenate(squared), rtol=1e-13)


@METHODS
@pytest.mark.parametrize("n", [1, 2, 3, 9, 40])
def test_every_k_on_few_rows(n, method):
    numbers = np.random.default_rng(n).integers(4, size=(n, 2)).astype(float)
    index = build_index(numbers, method=method)
    for k in range(1, n + 1):
        expected = [rows.tolist() for rows, _ in brute_force(numbers, None, numbers, None, k)]
        assert row_sets(index.query(numbers, None, k)) == expected
    assert index.query(numbers[:0], None, 1).offsets.tolist() == [0]


@METHODS
@pytest.mark.parametrize("offsets", [(0, 0, 0), (1e9, 1e9, 1e9), (0, 1.7e9, -2020)])
def test_ties_survive_offsets_and_standardising(offsets, method):
    grid = np.random.default_rng(2).integers(25, size=(N + 200, 3))
    raw = grid / 10 + offsets
    centre, scale = raw.mean(axis=0), 0.7213
    standard = (raw - centre) / scale
    index = build_index(standard[:N], magnitudes=centre / scale, method=method)
    exact = [rows.tolist() for rows, _ in brute_force(grid[:N], None, grid[N:], None, 5)]
    assert row_sets(index.query(standard[N:], None, 5)) == exact


@METHODS
@pytest.mark.parametrize("kind", ["grid", "binary", "factors alone"])
def test_training_order_changes_nothing(kind, method):
    numbers, codes, queries, query_codes = sample(kind)
    order = np.random.default_rng(3).permutation(N)
    shuffled = build_index(numbers[order], None if codes is None else codes[order], method=method)
    one = build_index(numbers, codes, method=method).query(queries, query_codes, 7)
    other = shuffled.query(queries, query_codes, 7)
    assert_array_equal(one.offsets, other.offsets)
    assert_array_equal(one.squared, other.squared)
    assert_array_equal(numbers[one.indices], numbers[order][other.indices])


def test_votes_among_duplicates_list_each_point_once():
    rng = np.random.default_rng(4)
    which, classes = rng.integers(10, size=200_000), rng.integers(3, size=200_000)
    points = rng.normal(size=(10, 9))
    index = build_index(points[which])
    (found,) = index.search(points, None, 5)
    assert len(found.indices) == 10
    expected = np.bincount(3 * which + classes).reshape(10, 3)
    for indicators in (np.eye(3)[classes], csr_array(np.eye(3)[classes])):
        assert_array_equal(found.total(index.collapse(indicators)), expected[found.queries])


def test_memory_is_bounded_when_thousands_of_levels_tie():
    codes = np.arange(5000)[:, None]
    index = build_index(np.empty((5000, 0)), codes)
    tracemalloc.start()
    pieces = index.search(np.empty((600, 0)), codes[:600], 2)
    entries = sum(len(found.indices) for found in pieces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entries == 600 * 5000
    assert peak < 30e6


@METHODS
def test_threads_and_pickles_give_the_same_answer(method):
    numbers, codes, queries, query_codes = sample("many levels")
    index = build_index(numbers, codes, method=method)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: row_sets(index.query(queries, query_codes, 5)), range(4)))
    restored = pickle.loads(pickle.dumps(index))
    assert answers == [row_sets(restored.query(queries, query_codes, 5))] * 4


def test_refusals():
    index = build_index(np.eye(3))
    with pytest.raises(BetahatError, match="3 training rows"):
        index.query(np.eye(3), None, 4)
    for bad in (np.nan, np.inf, -1e200):
        with pytest.raises(BetahatError, match="Distances cannot be measured"):
            index.query(np.full((1, 3), bad), None, 1)


def test_ties_survive_numbers_written_with_fifteen_digits():
    heights = np.array([[4.63020833333333], [4.796875], [9.0]])  # twelfths of a foot
    fit = bh.knn_regression("y ~ x", {"x": heights, "y": [1.0, 3.0, 50.0]}, k=1)
    assert fit.predict({"x": np.array([[4.71354166666667]])}).tolist() == [2.0]
