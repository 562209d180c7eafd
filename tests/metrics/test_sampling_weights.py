"""Sampling weights in the metrics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import betahat as bh


def sample(seed, n=300):
    rng = np.random.default_rng(seed)
    probability = rng.uniform(0.05, 0.95, n).round(2)
    return rng.random(n) < probability, probability, rng.lognormal(0, 0.8, n)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_weighted_metrics_match_scikit_learn_at_any_scale(scale):
    truth, probability, weights = sample(0)
    ours, theirs = {"weights": weights * scale}, {"sample_weight": weights}
    roc = bh.roc(truth, probability, **ours)
    for found, reference in [
        (roc.auc, metrics.roc_auc_score),
        (roc.average_precision, metrics.average_precision_score),
        (bh.log_loss(truth, probability, **ours), metrics.log_loss),
        (bh.brier_score(truth, probability, **ours), metrics.brier_score_loss),
        (bh.regression_metrics(truth, probability, **ours).r_squared, metrics.r2_score),
    ]:
        assert_allclose(found, reference(truth, probability, **theirs))
    expected = metrics.confusion_matrix(truth, probability > 0.5, **theirs) / weights.mean()
    assert_allclose(bh.confusion(truth, probability, 0.5, **ours).matrix, expected)
    assert_allclose(roc.confusion(0.5).matrix, expected)


def test_counts_beside_weights_repeat_rows():
    truth, probability, weights = sample(1)
    counts = np.arange(300) % 3

    def measures(truth, probability, **amounts):
        return [
            bh.roc(truth, probability, **amounts).auc_std_error,
            bh.roc_test(truth, probability, probability.round(1), **amounts).std_error,
            *bh.calibration(truth, probability, **amounts).table().to_numpy().ravel(),
        ]

    repeated = [np.repeat(x, counts) for x in (truth, probability, weights)]
    assert_allclose(
        measures(truth, probability, counts=counts, weights=weights),
        measures(*repeated[:2], weights=repeated[2]),
    )


def test_intervals_allow_for_the_weights():
    samples = [sample(seed) for seed in range(400)]
    rocs = [bh.roc(t, p, weights=w) for t, p, w in samples]
    spread = np.std([roc.auc for roc in rocs])
    assert_allclose(np.mean([roc.auc_std_error for roc in rocs]), spread, rtol=0.12)
    tables = [bh.calibration(t, p, bins=1, weights=w).table() for t, p, w in samples]
    assert 0.92 < np.mean([x["conf_low"][0] < 0.5 < x["conf_high"][0] for x in tables]) < 0.98


@pytest.mark.parametrize("weights", [[1, -1], [1, np.inf], [0, 0]])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(bh.BetahatError, match=r"'weights'|no rows"):
        bh.confusion([0, 1], [0, 1], weights=weights)
