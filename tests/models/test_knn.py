"""Nearest-neighbour models against the textbook and exact arithmetic."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import mixed, quietly, textbook

import betahat as bh
from betahat.design import replay
from betahat.sources import as_source
from betahat.sources.table import RemoteRows, Table


def lab(name):
    if name == "smarket":
        data = bh.example(name)["Direction", "Lag1", "Lag2"]
        return "Direction", data[:998], data[998:]
    numbers = pl.exclude("Purchase")
    data = bh.example(name).with_columns((numbers - numbers.mean()) / numbers.std())
    return "Purchase", data[1000:], data[:1000]


@pytest.mark.parametrize(
    ("name", "k"), [("smarket", 1), ("smarket", 3), ("caravan", 1), ("caravan", 3), ("caravan", 5)]
)
def test_textbook_labs(name, k):
    response, train, test = lab(name)
    fit = bh.knn(f"{response} ~ .", train, k=k, standardize=False)
    table = bh.confusion(test[response], fit.predict(test))
    ranges = textbook()[name]["knn"][f"k{k}"]["all_exact_ties_vote_range"]
    for cell in ("tp", "fp", "fn", "tn"):
        assert ranges[cell][0] <= getattr(table, cell) <= ranges[cell][1]


@pytest.mark.parametrize(("n_columns", "n_classes"), [(2, 2), (3, 12), (12, 3)])
@pytest.mark.parametrize("k", [1, 4, 30])
def test_votes_match_integer_arithmetic(n_columns, n_classes, k):
    rng = np.random.default_rng(k)
    x, g = rng.integers(6, size=(400, n_columns)), rng.integers(3, size=400)
    y = rng.integers(n_classes, size=300)
    squared = ((x[300:, None] - x[:300]) ** 2).sum(axis=2) + 200 * (g[300:, None] != g[:300])
    voters = squared <= np.sort(squared)[:, [k - 1]]
    votes = voters @ np.eye(n_classes)[y]
    winners = [
        max(range(n_classes), key=lambda c: (own[c], -far[y == c].min(), (y == c).sum()))
        for own, far in zip(votes, squared, strict=True)
    ]
    train = {"x": x[:300] / 10 + 1000, "g": g[:300], "y": y}
    new = {"x": x[300:] / 10 + 1000, "g": g[300:]}
    options = {"k": k, "standardize": False}
    fit = bh.knn("y ~ x + C(g)", train, **options)
    assert_allclose(fit.predict_proba(new), votes / votes.sum(axis=1, keepdims=True))
    assert fit.predict(new).tolist() == winners
    means = bh.knn_regression("y ~ x + C(g)", train, **options).predict(new)
    assert_allclose(means, voters @ y / voters.sum(axis=1))
    table = fit.neighbors(new).sort("row", "neighbor")
    assert_array_equal(table["row", "neighbor"].to_numpy(), np.argwhere(voters))
    assert_allclose(table["distance"], np.sqrt(squared[voters]) / 10)


def test_numbers_are_standardised_and_constants_ignored():
    data = mixed().with_columns(same=0.1)
    scaled = data.with_columns(pl.col("x", "z") / pl.col("x", "z").std())
    expected = bh.knn("b ~ x + z + g", scaled, standardize=False).predict_proba(scaled)
    with quietly():
        found = bh.knn("b ~ x + same + z + g", data).predict_proba(data.with_columns(same=1e9))
    assert_array_equal(found, expected)


def test_a_threshold_replaces_the_tie_rule():
    fit = bh.knn("y ~ x", {"x": [0, 3], "y": ["yes", "no"]}, k=2)
    assert fit.predict({"x": [1, 2]}).tolist() == ["yes", "no"]
    assert fit.predict({"x": [1, 2]}, threshold=0.5).tolist() == ["no", "no"]


def test_one_search_serves_every_k():
    data, ks = mixed(), [7, 1, 20]
    fit = bh.knn("three ~ m + g", data)
    with replay(fit._model.design, data) as rows:
        ((scores, decided),) = rows.map(
            lambda b: (fit._model.score_each(b, ks), fit._model.decide_each(b, ks))
        )
    for k, shares, (codes, *_) in zip(ks, scores, decided, strict=True):
        alone = bh.knn("three ~ m + g", data, k=k)
        assert_array_equal(shares.T, alone.predict_proba(data))
        assert_array_equal(fit._model.labels(codes), alone.predict(data))


def test_neighbours_are_numbered_as_given_despite_missing_rows():
    with quietly():
        fit = bh.knn("y ~ x", {"x": [None, 1.0, 5.0], "y": ["a", "a", "b"]}, k=1)
    with pytest.warns(bh.BetahatWarning, match="Left 1 row"):
        assert fit.neighbors({"x": [None, 5.0]}).rows() == [(1, 2, 0.0, "b")]
    assert fit.neighbors(pl.DataFrame({"x": [1.0]})[:0]).is_empty()


def test_the_index_stays_out_of_pickles_and_the_summary_owns_up():
    fit = bh.knn("b ~ x + z", mixed())
    fit.predict(mixed())
    assert "index" not in vars(pickle.loads(pickle.dumps(fit))._model)
    assert "holds the training rows" in str(fit)


@pytest.mark.parametrize("options", [{"k": 0}, {"k": 2.5}, {"k": 401}, {"standardize": "no"}])
def test_bad_options_are_refused(options):
    with pytest.raises(bh.BetahatError, match=next(iter(options))):
        bh.knn("b ~ x", mixed(), **options)


def test_fitting_on_a_cluster_is_refused():
    local = as_source(mixed()).open(["b", "x"])
    store = RemoteRows(lambda work, merge: work(load() for load in local.store.loaders))
    with pytest.raises(bh.BetahatError, match="KNN holds every training row"):
        bh.knn("b ~ x", Table(local.fields, store))


def test_a_regression_on_two_classes_says_which_counts_as_one():
    fit = bh.knn_regression("y ~ x", {"x": [1, 2, 3], "y": ["no", "yes", "no"]}, k=1)
    assert "y = yes counts as 1" in str(fit)
