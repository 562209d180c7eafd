import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import mixed

import betahat as bh
from betahat.assess.simulation.simulate import SCENARIOS

X = np.sort(np.random.default_rng(0).uniform(0, 3, 40))


def wave(rows):
    return np.sin(2 * rows["x"].to_numpy())


def assert_decomposes(result, smoothers, noise):
    """Compare with the closed form for predictions that are a matrix times the responses."""
    signal = np.sin(2 * X)
    bias = np.array([np.mean((matrix @ signal - signal) ** 2) for matrix in smoothers])
    variance = np.array([noise**2 * np.sum(matrix**2) / len(X) for matrix in smoothers])
    assert_allclose(result.bias_squared, bias, rtol=0.05, atol=5e-4)
    assert_allclose(result.variance, variance, rtol=0.15)
    assert (np.abs(result.expected_error - result.test_error) < 3 * result.std_error).all()
    assert (np.abs(bias + variance + noise**2 - result.test_error) < 3 * result.std_error).all()


def test_least_squares_matches_its_closed_form():
    degrees = [1, 3, 7]
    result = bh.bias_variance(
        "y ~ poly(x, {degree})", {"x": X}, truth=wave, noise=0.5, degree=degrees, replicates=400
    )
    designs = [np.vander(X, degree + 1) for degree in degrees]
    assert_decomposes(result, [design @ np.linalg.pinv(design) for design in designs], 0.5)
    assert result.tidy()["degree"].to_list() == degrees


def test_neighbours_match_their_closed_form():
    ks = [1, 5, 20]
    result = bh.bias_variance(
        "y ~ x", {"x": X}, "knn_regression", truth=wave, noise=0.5, k=ks, replicates=400
    )
    ranks = np.abs(X - X[:, None]).argsort(axis=1).argsort(axis=1)
    assert_decomposes(result, [(ranks < k) / k for k in ks], 0.5)
    assert result.best == "knn_regression(k=5)"


def test_random_predictors_add_their_own_variance():
    # For a line through n Gaussian points, the variance at their true mean is (1 + 1/(n - 3))/n.
    result = bh.bias_variance(
        "y ~ x",
        lambda rng: {"x": rng.normal(size=6)},
        truth=lambda rows: rows["x"],
        noise=1,
        test={"x": [0.0]},
        replicates=1500,
    )
    assert_allclose(result.variance, (1 + 1 / 3) / 6, rtol=0.12)


def test_a_reference_fit_gives_the_truth_and_the_noise():
    reference = bh.ols("y ~ x + g", mixed())
    holed = mixed().with_columns(u=pl.when(pl.int_range(400) >= 4).then("u"))
    with pytest.warns(bh.BetahatWarning, match="4 rows"):
        result = bh.bias_variance(["y ~ u", "y ~ x + g"], holed, truth=reference, replicates=50)
    assert result.noise == pytest.approx(reference.sigma**2)
    assert result.bias_squared[1] < 0.01 < 1 < result.bias_squared[0]
    assert "y ~ x + g" in str(result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": None}, "noise"),
        ({"truth": 3}, "truth"),
        ({"truth": lambda rows: [1, 2]}, "each of the 40"),
        ({"model": "logit"}, "squared error"),
        ({"formula": "log(y) ~ x"}, "plain name"),
        ({"degree": [1, 2]}, "no option"),
    ],
)
def test_bias_variance_refusals(changes, message):
    call = {"formula": "y ~ x", "data": {"x": X}, "truth": wave, "noise": 1} | changes
    with pytest.raises(bh.BetahatError, match=message):
        bh.bias_variance(**call)


def error_rate(classifier, rows):
    return np.mean(classifier.predict(rows) != rows["y"].to_numpy())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_bayes_classifier_is_calibrated_and_attains_the_bayes_error(scenario):
    world = bh.simulate(scenario, priors=[0.3, 0.7])
    rows = world.sample(60_000)
    assert error_rate(world.bayes, rows) == pytest.approx(world.bayes_error, abs=0.005)
    chances, events = world.bayes.predict_proba(rows)[:, 1], (rows["y"] == "B").to_numpy()
    assert events.mean() == pytest.approx(0.7, abs=0.01)
    bins = (chances * 4.999).astype(int)
    assert (np.abs(np.bincount(bins, events - chances)) < 2 * np.bincount(bins) ** 0.5).all()


def test_probabilities_follow_bayes_rule():
    means, priors = [[0, 0], [1, 2], [-1, 1]], [0.2, 0.3, 0.5]
    spreads = [np.eye(2), [[2, 1], [1, 3]], [[1, -0.5], [-0.5, 1]]]
    world = bh.simulate(means=means, covariance=spreads, priors=priors)
    points = world.data.drop("y").to_numpy()
    parts = zip(priors, means, spreads, strict=True)
    joint = np.array([p * stats.multivariate_normal(m, s).pdf(points) for p, m, s in parts])
    assert_allclose(world.bayes.predict_proba(world.data), (joint / joint.sum(axis=0)).T)
    assert world.bayes.predict({"x1": [None, 9.0], "x2": [0, 9]}).tolist() == [None, "B"]
    assert world.tidy()["rows"].sum() == 200


def test_lda_approaches_the_bayes_error_under_a_shared_covariance():
    def excess(n):
        worlds = [bh.simulate("shared", n, rng=seed) for seed in range(5)]
        rates = [error_rate(bh.lda(w.formula, w.data), w.sample(40_000)) for w in worlds]
        return np.mean(rates) - worlds[0].bayes_error

    assert abs(excess(5000)) < 0.003 < 0.01 < excess(15)


def test_qda_beats_lda_without_one_and_knn_beats_both_on_curves():
    def rates(scenario):
        world = bh.simulate(scenario, 2000)
        rows, models = world.sample(20_000), ["lda", "qda", bh.spec("knn", k=35)]
        fits = (bh.fit(world.formula, world.data, model) for model in models)
        return [error_rate(fit, rows) - world.bayes_error for fit in fits]

    lda, qda, _ = rates("separate")
    assert abs(qda) < 0.01 < 0.05 < lda
    lda, qda, knn = rates("moons")
    assert abs(knn) < 0.01 < 0.04 < min(lda, qda)


def test_samples_are_seeded_and_fresh():
    world = bh.simulate(rng=3)
    assert world.data.equals(bh.simulate(rng=3).data)
    assert world.sample(200).equals(world.sample(200))
    samples = [world.data, world.sample(200), world.sample(200, rng=3), bh.simulate().data]
    assert pl.concat(samples)["x1"].n_unique() == 800


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "moon"}, "moons"),
        ({"n": 0}, "whole number"),
        ({"n": 10**12}, "limit"),
        ({"means": [[0, 0], [1]]}, "equal length"),
        ({"means": [[0, 0], [1, 1]], "covariance": [[1, 2], [2, 1]]}, "positive definite"),
        ({"covariance": 2}, "either"),
        ({"priors": [0.5, 0.6]}, "add up"),
    ],
)
def test_simulate_refusals(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.simulate(**options)


def test_a_weighted_reference_gives_each_row_its_own_noise():
    weights = np.geomspace(10, 1000, len(X))
    noise = np.random.default_rng(0).normal(size=len(X)) / np.sqrt(weights)
    data = {"x": X, "w": weights, "y": np.exp(X + noise)}
    reference = bh.ols("log(y) ~ x", data, weights="w")
    found = bh.bias_variance("y ~ x", data, truth=reference, replicates=400)
    variances = reference.sigma**2 / weights
    columns = np.column_stack([np.ones(len(X)), X])
    assert_allclose(found.noise, variances.mean())
    expected = ((columns @ np.linalg.pinv(columns)) ** 2 @ variances).mean()
    assert_allclose(found.variance, expected, rtol=0.2)
    assert "log(y)" in found.notes[0]
    with pytest.raises(bh.BetahatError, match="positive 'w'"):
        bh.bias_variance("y ~ x", {"x": X}, truth=reference)
