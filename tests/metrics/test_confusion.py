import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk
from support import textbook

import betahat as bh


@pytest.mark.parametrize("threshold", ["0.5", "0.2"])
def test_rates_of_the_textbook_tables(threshold):
    book = textbook()["default"]["lda_balance_student"][f"confusion_{threshold}"]
    counts = [book[cell] for cell in ("tn", "fp", "fn", "tp")]
    table = bh.confusion(["No", "No", "Yes", "Yes"], ["No", "Yes"] * 2, counts=counts)
    assert table.matrix.ravel().tolist() == counts
    spelled = {"fpr": "false_positive_rate", "fnr": "false_negative_rate"}
    for name in book:
        if not name.endswith("threshold"):
            assert getattr(table, spelled.get(name, name)) == pytest.approx(book[name])
    assert "always guessing No: 0.0333" in repr(table)


def test_many_classes_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth, predicted = rng.choice(list("abcd"), (2, 300), p=[0.5, 0.3, 0.1, 0.1])
    table = bh.confusion(truth, predicted)
    assert_array_equal(table.matrix, sk.confusion_matrix(truth, predicted))
    assert_array_equal(table.table().drop("truth"), table.matrix)
    ours = ["precision", "sensitivity", "f1"]
    by_class = sk.precision_recall_fscore_support(truth, predicted)
    assert_allclose(table.by_class().select(*ours, "n").to_numpy().T, by_class)
    for kind, *rates in table.averages().select("average", *ours).iter_rows():
        assert_allclose(
            rates, sk.precision_recall_fscore_support(truth, predicted, average=kind)[:3]
        )
    assert bh.confusion(truth, predicted, positive="c").f1 == pytest.approx(by_class[2][2])
    with pytest.raises(bh.BetahatError, match="positive="):
        _ = table.sensitivity


def test_a_class_that_is_never_predicted_has_no_precision():
    table = bh.confusion(list("aabc"), list("aabb"))
    assert_allclose(table.by_class()["precision"], [1, 0.5, np.nan])
    assert_allclose(table.averages()["precision"], [np.nan, 0.75, np.nan])


def test_a_score_must_exceed_the_threshold():
    assert bh.confusion([0, 1], [0.5, 0.5], threshold=0.5).matrix.tolist() == [[1, 0], [1, 0]]


def test_the_matrix_keeps_level_order_whichever_class_is_positive():
    table = bh.confusion(["a", "a", "b"], [0.9, 0.1, 0.2], threshold=0.5, positive="a")
    assert table.classes == ("a", "b")
    assert table.matrix.tolist() == [[1, 1], [0, 1]]
    assert (table.tp, table.fn, table.tn) == (1, 1, 1)


@pytest.mark.parametrize(
    ("label", "positive", "classes", "cell"),
    [
        (1, 1, (0, 1), "tp"),
        (True, True, (False, True), "tp"),
        ("No", "Yes", ("No", "Yes"), "tn"),
        ("cat", "cat", ("cat", "not cat"), "tp"),
    ],
)
def test_one_label_still_makes_two_classes(label, positive, classes, cell):
    table = bh.confusion([label] * 3, [label] * 3, positive=positive)
    assert table.classes == classes
    assert getattr(table, cell) == table.nobs == 3


def test_labels_stay_text_when_shown():
    table = bh.confusion(["<b>", "\x1b[2J", "c"], ["<b>", "<b>", "c"])
    assert "<b>" not in table._repr_html_()
    assert "\x1b" not in repr(table)
