import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import HERE

import betahat as bh

CASES = sorted([*HERE.glob("cases/roc-*"), *HERE.glob("cases/confusion-*")])
SCORE = [0.1, 0.6, 0.4, 0.9]
TEXT = ["no", "no", "yes", "yes"]


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_cases(folder):
    case = json.loads((folder / "case.json").read_text(encoding="utf-8"))
    data = pd.read_csv(folder / "train.csv")
    vectors = [data[name] for name in case["formula"].split(" ~ ")]
    measure = getattr(bh, case["model"])
    if words := case["expect"].get("refuses"):
        with pytest.raises(bh.BetahatError) as refusal:
            measure(*vectors, **case["options"])
        assert all(word in str(refusal.value).lower() for word in words)
        return
    with pytest.warns(bh.BetahatWarning) if data.isna().any(axis=None) else nullcontext():
        result = measure(*vectors, **case["options"])
    for name, expected in case["expect"].items():
        value = getattr(result, name)
        expected = np.nan if expected is None else expected
        assert_allclose(value() if callable(value) else value, expected, rtol=case["rel_tol"])


@pytest.mark.parametrize(
    ("truth", "positive"),
    [
        (TEXT, "yes"),
        (np.array(TEXT), "yes"),
        (pd.Series(TEXT, index=[3, 2, 1, 0]), "yes"),
        (pa.chunked_array([TEXT[:1], TEXT[1:]]), "yes"),
        (pd.Categorical(TEXT, ["yes", "unused", "no"]), "yes"),
        (pl.Series(["low", "low", "high", "high"], dtype=pl.Enum(["low", "high"])), "high"),
        (pd.Series(pd.Categorical([5, 5, 2, 2], [5, 2])), 2),
        (pl.Series([False, False, True, True]), True),
        (np.array([-128, -128, 127, 127], np.int8), 127),
        (np.array([[0.0], [0], [1], [1]]), 1),
        (pd.DataFrame({"y": TEXT}), "yes"),
        ([-1, -1, 1, 1], 1),
        ([0.25, 0.25, 0.5, 0.5], 0.5),
        ([2**60, 2**60, 2**60 + 1, 2**60 + 1], 2**60 + 1),
    ],
)
def test_labels_of_every_kind(truth, positive):
    roc = bh.roc(truth, pl.Series(SCORE))
    assert (roc.auc, roc.positive) == (0.75, positive)
    assert bh.confusion(truth, SCORE, threshold=0.2).fp == 1
    assert bh.confusion(truth, truth).tp == 2


@pytest.mark.parametrize("predicted", [[False, True, True], [0.0, 1.0, 1.0], ["0", "1", "1"]])
def test_labels_match_across_types(predicted):
    assert bh.confusion([0, 0, 1], predicted).matrix.tolist() == [[1, 1], [0, 1]]


def test_missing_values_are_dropped_with_a_warning():
    with pytest.warns(bh.BetahatWarning, match=r"2 rows .*truth: 1, score: 1"):
        roc = bh.roc([*TEXT, None, "maybe"], pd.array([*SCORE, 0.5, None]))
    assert roc.auc == 0.75
    assert "Dropped 2 rows" in repr(roc)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bh.roc(TEXT, SCORE[:3]), "same length"),
        (lambda: bh.roc([], []), "no rows"),
        (lambda: bh.roc([None, None], [1, 2]), "no rows"),
        (lambda: bh.roc(SCORE, TEXT), "4 classes"),
        (lambda: bh.roc(TEXT, TEXT), "must hold numbers"),
        (lambda: bh.roc(TEXT, SCORE, positive="yse"), "Did you mean 'yes'"),
        (lambda: bh.roc(TEXT, np.ones((4, 3))), "classes="),
        (lambda: bh.roc(np.arange(5000), np.arange(5000)), "limit"),
        (lambda: bh.roc(TEXT, SCORE, counts=[1, 1, 0, 0]), "one class"),
        (lambda: bh.roc(TEXT, SCORE, counts=[1, 1, 0.5, 1]), "whole numbers"),
        (lambda: bh.roc(TEXT, SCORE).auc_interval(95), "between 0 and 1"),
        (lambda: bh.confusion(TEXT, SCORE), "threshold="),
        (lambda: bh.confusion(TEXT, SCORE, threshold=np.nan), "must be a number"),
        (lambda: bh.confusion(TEXT, [0, 0, 1, 1]), "same labels"),
        (lambda: bh.confusion([0, 0], [0.1, 0.2], threshold=0.5), "positive="),
        (lambda: bh.log_loss(TEXT, [-1, 0, 1, 2]), "between 0 and 1"),
        (lambda: bh.log_loss(TEXT, np.ones((4, 2))), "sum to 1"),
        (lambda: bh.log_loss(TEXT, np.full((4, 2), 0.5), classes=["a", "no"]), "does not list"),
        (lambda: bh.calibration(TEXT, SCORE, bins=0), "whole number"),
        (lambda: bh.regression_metrics([1, 2], [1, np.inf]), "infinite"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(bh.BetahatError, match=words):
        call()


@pytest.mark.parametrize("aim", [{"cost_fn": 5}, {"cost_fp": 5}, {"sensitivity": 0.9}])
@pytest.mark.parametrize("hold", [list, pd.Categorical])
def test_an_aim_needs_a_positive_class_that_is_more_than_alphabetical(aim, hold):
    truth = hold(["ill", "ill", "well", "well"])
    with pytest.raises(bh.BetahatError, match="positive="):
        bh.roc(truth, SCORE).best_threshold(**aim)
    expected = bh.roc(TEXT, SCORE).best_threshold(**aim)
    assert bh.roc(truth, SCORE, positive="well").best_threshold(**aim) == expected
    declared = pd.Categorical(["low", "low", "high", "high"], ["low", "high"])
    assert bh.roc(declared, SCORE).best_threshold(**aim) == expected
    assert bh.roc(truth, SCORE).best_threshold() == bh.roc(TEXT, SCORE).best_threshold()


@pytest.mark.parametrize(
    "measure", [bh.log_loss, bh.brier_score, bh.roc, bh.auc_by_class, bh.calibration]
)
@pytest.mark.parametrize(
    "truth", [pd.Categorical([*"llhh"], ["l", "h"]), [*"aaBB"], ["9", "9", "10", "10"]]
)
def test_unnamed_columns_are_refused_where_their_order_is_in_doubt(measure, truth):
    matrix = np.column_stack([1 - np.array(SCORE), SCORE])
    with pytest.raises(bh.BetahatError, match="classes="):
        measure(truth, matrix)
    forward = measure(truth, matrix, classes=[truth[0], truth[-1]])
    backward = measure(truth, matrix[:, ::-1], classes=[truth[-1], truth[0]])
    assert sorted(str(forward).splitlines()) == sorted(str(backward).splitlines())


@pytest.mark.parametrize("headings", ["yes no", "Yes No", "prob_yes prob_no", "p_yes p_no"])
def test_headings_name_the_columns(headings):
    frame = pd.DataFrame(np.column_stack([SCORE, 1 - np.array(SCORE)]), columns=headings.split())
    assert bh.log_loss(TEXT, frame) == pytest.approx(bh.log_loss(TEXT, SCORE))


@pytest.mark.parametrize(
    "call",
    [
        *(bh.roc, bh.calibration, bh.log_loss, bh.brier_score, bh.regression_metrics),
        lambda truth, other: bh.confusion(truth, other.round()),
        lambda truth, other: bh.roc_test(truth, SCORE[::-1], other),
        lambda truth, other: bh.auc_by_class(truth, pd.DataFrame({"0": 1 - other, "1": other})),
        lambda truth, other: bh.roc(truth, SCORE, weights=other),
        lambda truth, other: bh.roc(list(truth), truth, counts=(other * 10).round()),
    ],
)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_series_are_not_paired_against_their_indexes(call):
    truth = pd.Series([0, 0, 1, 1], list("abcd"))
    call(truth, pd.Series(SCORE, list("abcd")))
    with pytest.raises(bh.BetahatError, match="different indexes"):
        call(truth, pd.Series(SCORE, list("dcba")))
