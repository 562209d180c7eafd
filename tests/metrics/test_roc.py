import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk
from support import r_answers

import betahat as bh
from betahat.engine import merge
from betahat.metrics.arithmetic import RowWeights
from betahat.metrics.ranking import class_scores
from betahat.metrics.roc_curve import Roc


@pytest.mark.parametrize("name", ["smooth", "tied", "rare"])
def test_matches_proc(name):
    r = r_answers("metrics")[name]
    roc = bh.roc(r["y"], r["first"])
    assert_allclose([roc.auc, roc.auc_std_error**2], [r["auc"], r["variance"]], rtol=1e-12)
    assert_allclose(roc.auc_interval(0.9), r["interval_90"], rtol=1e-12)
    curve = roc.curve()
    assert_allclose(curve["threshold"][1:-1], r["thresholds"], atol=1e-12)
    assert_allclose(curve["sensitivity"], r["sensitivity"], atol=1e-12)
    assert_allclose(curve["specificity"], r["specificity"], atol=1e-12)
    assert roc.best_threshold() == pytest.approx(r["youden"])
    test = bh.roc_test(r["y"], r["first"], r["second"])
    assert_allclose([test.statistic, test.p_value], [r["z"], r["p_value"]], rtol=1e-10)
    assert_allclose(test.interval(), r["difference_interval"], rtol=1e-10)
    assert "p-value" in repr(test)


@pytest.mark.parametrize(("rate", "digits"), [(0.5, 9), (0.9, 1), (0.01, 3)])
def test_large_inputs_match_scikit_learn(rate, digits):
    rng = np.random.default_rng(0)
    y = rng.random(600_000) < rate
    score = (rng.normal(size=len(y)) + y).round(digits)
    roc = bh.roc(y, score)
    assert roc.auc == pytest.approx(sk.roc_auc_score(y, score), rel=1e-12)
    assert roc.average_precision == pytest.approx(sk.average_precision_score(y, score), rel=1e-11)


def test_precision_recall_matches_scikit_learn():
    r = r_answers("metrics")["rare"]
    precision, recall, _ = sk.precision_recall_curve(r["y"], r["first"])
    table = bh.roc(r["y"], r["first"]).precision_recall()
    assert_allclose(table["precision"], precision[-2::-1])
    assert_allclose(table["recall"], recall[-2::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_threshold_reproduces_its_rates(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(1)
    neighbours = 1 + info.eps * np.arange(6)
    extremes = [-np.inf, info.min, 0, info.smallest_subnormal, 0.1, info.max, np.inf]
    score = rng.choice(np.array([*neighbours, *extremes], dtype), 300)
    y = rng.random(300) < 0.4
    roc = bh.roc(y, score)
    *reachable, corner = roc.thresholds().iter_rows(named=True)
    assert len(reachable) == 13
    assert np.isnan(corner["threshold"])
    assert (corner["sensitivity"], corner["specificity"]) == (1, 0)
    for row in reachable:
        called = score > row["threshold"]
        assert (row["tp"], row["fp"]) == ((called & y).sum(), (called & ~y).sum())
        table = bh.confusion(y, score, threshold=row["threshold"])
        assert (table.tp, table.fp, table.error_rate) == (row["tp"], row["fp"], row["error_rate"])
        assert_array_equal(roc.confusion(row["threshold"]).matrix, table.matrix)


@pytest.mark.parametrize("seed", range(10))
def test_best_thresholds_beat_every_other(seed):
    rng = np.random.default_rng(seed)
    y = rng.random(60) < 0.3
    score = (rng.normal(size=60) + y).round(1)
    roc = bh.roc(y, score)
    tables = [bh.confusion(y, score, threshold=t) for t in [-np.inf, *np.unique(score)]]
    best = bh.confusion(y, score, threshold=roc.best_threshold(cost_fn=7))
    assert best.fp + 7 * best.fn == min(t.fp + 7 * t.fn for t in tables)
    for needed in (0, 0.8, 1):
        best = bh.confusion(y, score, threshold=roc.best_threshold(sensitivity=needed))
        assert (best.fp, best.fn) == min((t.fp, t.fn) for t in tables if t.sensitivity >= needed)


def test_counts_and_merged_pieces_act_as_repeated_rows():
    rng = np.random.default_rng(2)
    y, counts = rng.random(90) < 0.4, rng.integers(4, size=90)
    score, other = (rng.normal(size=(2, 90)) + y).round(1)
    repeated = [np.repeat(values, counts) for values in (y, score, other)]
    expected = bh.roc(*repeated[:2])
    merged = class_scores(y[:0], score[:0], RowWeights(counts[:0]))
    for rows in np.array_split(np.argsort(y), 5):
        piece = class_scores(y[rows], score[rows], RowWeights(counts[rows]))
        merged = merge(merged, piece)
    for roc in (bh.roc(y, score, counts=counts), Roc.of(merged, (False, True))):
        assert_allclose(roc.auc_interval(), expected.auc_interval())
        assert roc.thresholds().equals(expected.thresholds())
    weighted = bh.roc_test(y, score, other, counts=counts)
    assert weighted.statistic == pytest.approx(bh.roc_test(*repeated).statistic)


def test_one_against_rest():
    rng = np.random.default_rng(3)
    y = rng.choice(["a", "b", "c"], 200, p=[0.6, 0.3, 0.1])
    p = rng.dirichlet([1, 1, 1], 200)
    result = bh.auc_by_class(y, p)
    assert_allclose(result.aucs, sk.roc_auc_score(y, p, multi_class="ovr", average=None))
    for kind in ("macro", "weighted"):
        expected = sk.roc_auc_score(y, p, multi_class="ovr", average=kind)
        assert getattr(result, kind) == pytest.approx(expected)
    assert bh.roc(y, p, positive="b").auc == bh.roc(y, p[:, 1], positive="b").auc == result.aucs[1]
    absent = bh.auc_by_class(y, np.column_stack([p[:, ::-1], p[:, 0]]), classes=list("cbaz"))
    assert_allclose(absent.by_class()["auc"], [*result.aucs[::-1], np.nan])
    assert absent.macro == pytest.approx(result.macro)
    assert "Macro" in repr(absent)


def test_degenerate_curves():
    assert bh.roc([0, 0, 1, 1], [3, 3, 3, 3]).auc == 0.5
    assert bh.roc([0, 0, 1, 1], [1, 2, 3, 4]).auc_interval() == (1, 1)
    assert np.isnan(bh.roc([0, 0, 1], [1, 3, 2]).auc_interval()).all()
    assert bh.roc_test([0, 0, 1, 1], [1, 3, 2, 4], [2, 6, 4, 8]).p_value == 1
    assert "score lower" in repr(bh.roc([1, 1, 0, 0], [1, 2, 3, 4]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cost_fp": -1}, "positive number"),
        ({"cost_fn": 2, "sensitivity": 0.5}, "not both"),
        ({"sensitivity": 90}, "between 0 and 1"),
        ({"sensitivity": 1}, "No threshold"),
    ],
)
def test_best_threshold_refusals(options, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.roc([1, 0, 1], [-np.inf, 0, 1]).best_threshold(**options)
