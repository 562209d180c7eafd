"""Judging a fit in one call."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, mixed

import betahat as bh
from betahat.base.errors import UnseenLevelError


@pytest.mark.parametrize(
    ("threshold", "matrix"), [(None, [[9644, 23], [252, 81]]), (0.2, [[9432, 235], [138, 195]])]
)
def test_the_books_lda_tables(threshold, matrix):
    fit = bh.lda("default ~ balance + student", "example:default")
    found = bh.evaluate(fit, "example:default", threshold=threshold)
    assert found.confusion.matrix.tolist() == matrix
    assert round(found.roc.auc, 4) == 0.9496
    assert found.on_training_rows


@pytest.mark.parametrize("size", [7, 400])
@pytest.mark.parametrize(("response", "model"), [("b", "logit"), ("three", "qda"), ("b", "knn")])
def test_classifiers_agree_with_the_metrics_of_their_predictions(response, model, size):
    fit, test = bh.fit(f"{response} ~ x + z", mixed()[:200], model), mixed()[200:]
    found = bh.evaluate(fit, in_batches(test, size))
    truth, chances = test[response], fit.predict_proba(test)
    assert found.confusion.matrix.tolist() == bh.confusion(truth, fit.predict(test)).matrix.tolist()
    assert_allclose(found.metrics["brier_score"], bh.brier_score(truth, chances))
    assert_allclose(found.metrics["auc"], bh.auc_by_class(truth, chances).macro)
    assert not found.on_training_rows
    assert "AUC" in str(found)


def test_weights_are_used_where_the_data_has_them():
    fit = bh.ols("y ~ x + g", mixed(), weights="w")
    assert_allclose(bh.evaluate(fit, mixed()).metrics["r_squared"], fit.glance()["r_squared"][0])
    squares = (mixed()["y"].to_numpy() - fit.predict(mixed())) ** 2
    assert_allclose(bh.evaluate(fit, mixed().drop("w")).metrics["mse"], squares.mean())


def test_trials_are_judged_one_by_one():
    data = mixed()
    each = data[np.repeat(np.arange(400), data["m"])].with_columns(
        s=np.concatenate([np.arange(m) < s for s, m in data["s", "m"].rows()])
    )
    grouped = bh.evaluate(bh.logit("s ~ x", data, trials="m"), data)
    assert grouped.metrics == pytest.approx(bh.evaluate(bh.logit("s ~ x", each), each).metrics)


def test_unseen_levels_are_refused_or_counted():
    fit = bh.ols("y ~ g", mixed().filter(pl.col("g") != "c"))
    with pytest.raises(UnseenLevelError):
        bh.evaluate(fit, mixed())
    with pytest.warns(bh.BetahatWarning, match="unseen levels"):
        found = bh.evaluate(fit, mixed(), unseen="missing")
    assert found.n_dropped == (mixed()["g"] == "c").sum()


def test_one_class_has_rates_but_no_auc():
    found = bh.evaluate(bh.logit("b ~ x", mixed()), mixed().filter(b=1))
    assert found.roc is None
    assert found.metrics["sensitivity"] == pytest.approx(1 - found.metrics["error_rate"])


def test_refusals():
    with pytest.raises(bh.BetahatError, match="threshold needs a fit with predicted classes"):
        bh.evaluate(bh.ols("y ~ x", mixed()), mixed(), threshold=0.2)
    with pytest.raises(bh.BetahatError, match="fitted model"):
        bh.evaluate("y ~ x", mixed())


@pytest.mark.filterwarnings("ignore:Most values")
@pytest.mark.parametrize("model", ["logit", "lda", "qda", "naive_bayes"])
def test_log_loss_survives_a_probability_that_underflows(model):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    fit = bh.fit("y ~ x", {"y": y, "x": rng.normal(y, 1)}, model)
    far = {"y": [0, 1], "x": [3000.0, 3000.0]}
    assert fit.predict_proba(far).min() == 0
    gap = fit.coef @ [1, 3000] if model == "logit" else np.ptp(fit.discriminant_scores(far)[0])
    found = bh.evaluate(fit, far).metrics
    assert_allclose([found["log_loss"], found["brier_score"]], [gap / 2, 0.5])


@pytest.mark.parametrize("model", ["logit", "lda"])
def test_held_out_log_loss_survives_it_too(model):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    rows = pl.DataFrame({"y": y, "x": rng.normal(y, 1), "fold": np.arange(200) // 100})
    rows[0, "x"] = 3000.0
    found = bh.cross_validate("y ~ x", rows, model, folds="fold", predictions=True)
    halves = rows.partition_by("fold")
    losses = [
        bh.evaluate(bh.fit("y ~ x", train, model), test).metrics["log_loss"]
        for train, test in (halves, halves[::-1])
    ]
    assert 10 < np.mean(losses) < np.inf
    assert_allclose(found.tidy().filter(metric="log_loss")["estimate"][0], np.mean(losses))
    assert found.predictions["p_0"].min() == 0


def test_subnormal_probabilities_still_rank():
    fit = bh.logit("default ~ balance", "example:default")
    balance = (np.array([-740, -730, -720, -715]) - fit.coef[0]) / fit.coef[1]
    assert (
        bh.evaluate(fit, {"balance": balance, "default": ["No", "No", "Yes", "Yes"]}).roc.auc == 1
    )
