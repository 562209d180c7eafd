"""Cross-validation equals a plain refitting loop, and R."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import for_model, in_batches, mixed, quietly, r_answers

import betahat as bh
from betahat.assess.cross_validation import out_of_fold
from betahat.base.errors import LimitError
from betahat.models.registry import MODELS, entry
from betahat.models.specs import response_of

OPTIONS = {"ordinal": {"order": ["top", "mid", "low"]}}


def response_for(model):
    usual = "three" if response_of(bh.spec(model)) == "classes" else "y"
    return {"logit": "b", "poisson": "s"}.get(model, usual)


def refitting(formula, data, model, folds, forward=False, **options):
    """Predict each fold from the others with nothing but `fit` and `predict`."""
    found = {}
    for fold in np.unique(folds[folds > 0]):
        training = data.filter(folds < fold if forward else folds != fold)
        fit = bh.fit(formula, training, model, **options)
        predict = fit.predict_proba if hasattr(fit, "classes") else fit.predict
        # A penalty gives a new level no effect, unless it is told to leave the row out.
        unseen = None if hasattr(fit, "penalty") else "missing"
        values = predict(data.filter(folds == fold), unseen=unseen)
        if (lost := np.isnan(values.reshape(len(values), -1)[:, 0])).any():
            y = training[formula.split()[0]].to_numpy()
            middle = y.mean() if values.ndim == 1 else [np.mean(y == c) for c in fit.classes]
            if model == "quantile":  # of all the medians, the one nearest the mean
                middle = np.clip(middle, *np.sort(y)[[(len(y) - 1) // 2, len(y) // 2]])
            values[lost] = middle
        found |= zip(np.flatnonzero(folds == fold), values, strict=True)
    return np.array([found[row] for row in sorted(found)])


def assert_equals_refitting(formula, data, model, folds=5, time=None, **options):
    formula = for_model(formula, str(model))
    with quietly():
        cv = bh.cross_validate(
            formula, data, model, folds=folds, time=time, predictions=True, **options
        )
        dealt = np.zeros(len(data), int)
        dealt[cv.predictions["row"]] = cv.predictions["fold"]
        expected = refitting(formula, data, model, dealt, time is not None, **options)
    found = cv.predictions.select("^p_.*$" if cv.classes else "predicted").to_numpy()
    assert_allclose(found.squeeze(), expected, rtol=1e-7, atol=1e-9)
    return cv


@pytest.mark.parametrize("terms", ["x + z + g", "ns(x, 3) + scale(z) + g"])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_equals_a_refitting_loop(model, terms):
    response = response_for(model)
    assert_equals_refitting(f"{response} ~ {terms}", mixed(), model, **OPTIONS.get(model, {}))


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ x * g + h + offset(z)", "ols", {"weights": "w"}),
        ("y ~ 0 + g + g:u", "ols", {}),
        ("y ~ x + g", "ols", {"time": "z"}),
        ("y ~ x + g + offset(z)", "ols", {"folds": "loo", "weights": "w"}),
        ("b ~ x * g + offset(u)", "logit", {"positive": 0}),
        ("s ~ x + g", "logit", {"trials": "m"}),
        ("s ~ x + z", "logit", {"trials": "m", "time": "u"}),
        ("b ~ x + g", "logit", {"weights": "w"}),
        ("s ~ x + g + offset(log(m))", "poisson", {"weights": "w"}),
        ("s ~ x + g", "glm", {"family": "tweedie", "power": 1.5}),
        ("w ~ x + g", "glm", {"family": "gamma", "link": "inverse"}),
        ("w ~ x + g", "glm", {"family": "inverse_gaussian"}),
        ("s ~ x + g", "glm", {"family": "quasibinomial", "link": "probit", "trials": "m"}),
    ],
)
def test_shortcuts_refit_nothing_and_equal_refitting(monkeypatch, formula, model, options):
    monkeypatch.delattr(out_of_fold, "_refit")
    assert_equals_refitting(formula, mixed()[:200], model, **options)


@pytest.mark.parametrize("folds", [5, "loo"])
@pytest.mark.parametrize("level", ["A", "zz"])
def test_a_level_that_a_fold_loses_is_counted(folds, level):
    data = mixed()[:60].with_columns(g=pl.Series([level, *mixed()["g"][1:60]]))
    assert assert_equals_refitting("y ~ x + g", data, "ols", folds).n_unscored == 1
    with pytest.warns(bh.BetahatWarning, match="Judged 1 held-out row") as caught:
        assert np.isfinite(bh.cross_validate("y ~ x + g", data, folds=folds).metrics["mse"])
    assert len([w for w in caught if "Judged" in str(w.message)]) == 1


@pytest.mark.parametrize(
    "formula", ["y ~ x + z + I(x + z)", "y ~ I(x + 1e6) + I((x + 1e6)^2)", "y ~ x + spike"]
)
@pytest.mark.parametrize("folds", [5, "loo"])
def test_lost_rank_and_poor_conditioning_equal_refitting(formula, folds):
    data = mixed()[:60].with_columns(spike=np.arange(60) == 7).cast({"spike": float})
    assert_equals_refitting(formula, data, "ols", folds)


def test_a_fold_that_is_separated_equals_refitting_and_warns_once():
    x = np.linspace(-1, 1, 60)
    data = pl.DataFrame({"x": x, "y": (x > 0) ^ (np.arange(60) == 20)})
    assert_equals_refitting("y ~ x", data, "logit")
    with pytest.warns(bh.BetahatWarning, match="In 3 of 15 fits.*Separation") as caught:
        bh.cross_validate("y ~ x", data, folds=5, repeats=3)
    assert len(caught) == 1


@pytest.mark.parametrize("seed", range(12))
def test_small_logits_with_rare_levels_equal_refitting(seed):
    assert_equals_refitting("b ~ x + h", mixed().sample(120, seed=seed), "logit")


@pytest.mark.parametrize("case", r_answers("validation")["press"], ids=lambda case: case["formula"])
def test_leaving_one_out_is_press_over_n(case):
    cv = bh.cross_validate(case["formula"], mixed(), folds="loo")
    assert_allclose([cv.metrics["mse"], cv.std_errors["mse"]], [case["mse"], case["se"]], 1e-10)


def test_weighted_press():
    case = r_answers("validation")["weighted_press"]
    cv = bh.cross_validate(case["formula"], mixed(), folds="loo", weights="w")
    assert_allclose(cv.metrics["mse"], case["mse"], 1e-10)


@pytest.mark.parametrize(
    ("formula", "model", "case", "metric"),
    [
        ("y ~ ns(x, 4) + g", "ols", "spline_mse", "mse"),
        ("b ~ x + z + g", "logit", "logit_log_loss", "log_loss"),
        ("three ~ x + z + u", "lda", "lda_error_rate", "error_rate"),
    ],
)
def test_folds_from_a_column_match_r(formula, model, case, metric):
    cv, expected = bh.cross_validate(formula, mixed(), model, folds="k"), r_answers("validation")
    assert_allclose(
        [cv.metrics[metric], cv.std_errors[metric]], list(expected[case].values()), 1e-8
    )


@pytest.mark.parametrize("option", ["folds", "groups", "time"])
def test_the_dot_leaves_out_the_splitting_column(option):
    data = mixed().select("y", "x", "firm")
    found = [bh.cross_validate(f, data, **{option: "firm"}).metrics for f in ("y ~ .", "y ~ x")]
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize(
    "options", [{}, {"counts": "k"}, {"groups": "firm"}, {"time": "x"}, {"repeats": 2}]
)
@pytest.mark.parametrize("size", [7, 150])
def test_folds_do_not_depend_on_batches(options, size):
    data = mixed().with_columns(z=pl.when(pl.col("u") < 0.8).then("z"))
    with quietly():
        whole, split = (
            bh.cross_validate("b ~ z", rows, folds=3, predictions=True, **options)
            for rows in (data, in_batches(data, size))
        )
    assert whole.predictions["row", "fold"].equals(split.predictions["row", "fold"])
    assert whole.metrics == pytest.approx(split.metrics)


def test_many_rows_are_balanced_stratified_and_seeded():
    rng = np.random.default_rng(0)
    data = pl.DataFrame({"x": rng.normal(size=70_003), "y": rng.random(70_003) < 0.03})
    one, split, other = (
        bh.cross_validate("y ~ x", rows, predictions=True, rng=seed).predictions
        for rows, seed in [(data, 0), (in_batches(data, 9_999), 0), (data, 1)]
    )
    for rows in (one, one.filter("truth"), one.filter(~pl.col("truth"))):
        assert np.ptp(np.bincount(rows["fold"])[1:]) <= 1
    assert one["fold"].equals(split["fold"])
    assert (one["fold"] == other["fold"]).mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("formula", "model", "folds"),
    [
        ("y ~ x + g", "ols", 4),
        ("y ~ x + g", "ols", "loo"),
        ("b ~ x", "logit", 4),
        ("b ~ x + z", "lda", "loo"),
        ("b ~ x + z", "knn", 4),
    ],
)
def test_counts_act_as_repeated_rows(formula, model, folds):
    data = mixed()[:50]
    repeated = data[np.repeat(np.arange(50), data["k"])]
    counted = bh.cross_validate(formula, data, model, folds=folds, counts="k")
    expected = bh.cross_validate(formula, repeated, model, folds=folds)
    assert counted.metrics == pytest.approx(expected.metrics, nan_ok=True)
    assert counted.std_errors == pytest.approx(expected.std_errors, nan_ok=True)


@pytest.mark.parametrize("most_balanced", [5, 100])
def test_groups_stay_together(monkeypatch, most_balanced):
    monkeypatch.setattr("betahat.resampling.assign_folds._MOST_BALANCED", most_balanced)
    cv = bh.cross_validate(
        "b ~ x", in_batches(mixed(), 90), folds=3, groups="firm", predictions=True
    )
    assert len(set(zip(mixed()["firm"], cv.predictions["fold"], strict=True))) == 25
    assert cv.predictions["fold"].n_unique() == 3


def test_time_folds_follow_one_another_and_keep_ties_together():
    found = bh.cross_validate("y ~ x", mixed(), time="k", predictions=True).predictions
    assert (mixed()["k"][found["row"]] == found["fold"] + 1).all()
    assert len(found) == (mixed()["k"] > 1).sum()


def test_the_metrics_follow_their_definitions():
    cv = bh.cross_validate("y ~ x", mixed(), folds=7, repeats=20, predictions=True)
    squares = cv.predictions.with_columns(square=(pl.col("truth") - pl.col("predicted")) ** 2)
    folds = squares.group_by("repeat", "fold").agg(pl.mean("square"))
    variances = folds.group_by("repeat").agg(pl.var("square") / 7)["square"]
    assert_allclose(cv.metrics["mse"], folds["square"].mean())
    assert_allclose(cv.metrics["rmse"] ** 2, cv.metrics["mse"])
    assert_allclose(cv.std_errors["mse"] ** 2, variances.mean())
    assert_allclose(
        cv.metrics["r_squared"], 1 - squares["square"].mean() / mixed()["y"].var(ddof=0)
    )
    assert len(cv.by_fold()) == 140


def test_the_auc_is_a_mean_over_folds_and_the_curve_says_that_it_is_pooled():
    cv = bh.cross_validate("b ~ x", mixed(), predictions=True)
    rows = cv.predictions
    aucs = [bh.roc(part["truth"], part["p_1"]).auc for part in rows.partition_by("fold")]
    assert_allclose(cv.metrics["auc"], np.mean(aucs))
    assert_allclose(cv.roc.auc, bh.roc(rows["truth"], rows["p_1"]).auc)
    assert "mean over folds" in str(cv) and "pooled" in str(cv.roc)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("b ~ x", {"folds": "loo"}),
        ("b ~ x", {"folds": 38}),
        ("b ~ x", {"folds": "loo", "groups": "u"}),
        ("s ~ x", {"folds": "loo", "trials": "m"}),
        ("three ~ x", {"folds": "loo"}),
    ],
)
def test_tiny_folds_give_no_auc(formula, options):
    cv = bh.cross_validate(formula, mixed()[:40], **options)
    assert np.isnan(cv.metrics["auc"]) and "no AUC" in str(cv)
    assert cv.roc is None or np.isnan([cv.roc.auc, *cv.roc.auc_interval()]).all()


def test_folds_of_one_class_do_not_bias_the_auc_of_noise():
    y, rng = np.arange(60) < 5, np.random.default_rng(3)
    with quietly():
        runs = [bh.cross_validate("y ~ x", {"x": rng.normal(size=60), "y": y}) for _ in range(60)]
    assert np.mean([cv.metrics["auc"] for cv in runs]) == pytest.approx(0.5, abs=0.07)
    own = runs[0].by_fold()["auc"].drop_nans().drop_nulls()
    assert len(own) == 5
    assert_allclose(runs[0].std_errors["auc"], own.std() / 5**0.5)


@pytest.mark.parametrize("model", MODELS)
def test_rows_that_cannot_be_predicted_get_the_training_mean(model):
    response = response_for(model)
    data = mixed().with_columns(g=pl.Series([*"ABCDEF", *mixed()["g"][6:]]))
    options = {"shrinkage": 0.5} if model == "qda" else OPTIONS.get(model, {})
    cv = assert_equals_refitting(f"{response} ~ x + g", data, model, **options)
    if entry(model).is_penalized:  # for which an unseen level has no effect
        assert cv.n_unscored == 0 and "Not predicted" not in dict(cv.facts())
    else:
        assert cv.n_unscored == 6
        assert dict(cv.facts())["Not predicted"].startswith("6 rows")


@pytest.mark.parametrize("folds", [4, "loo"])
def test_rows_that_cannot_be_predicted_count_in_the_error(folds):
    y = np.r_[np.zeros(30), [9.0, -9.0] * 5] + np.arange(40)
    data = {"y": y, "g": [*"ab" * 15, *"ABCDEFGHIJ"], "base": np.arange(40.0)}
    with quietly():
        cv = bh.cross_validate("y ~ g + offset(base)", data, folds=folds, predictions=True)
    errors = (cv.predictions["truth"] - cv.predictions["predicted"]).to_numpy()
    assert_allclose(cv.metrics["mse"], np.mean(errors**2))
    assert cv.metrics["mse"] == pytest.approx(81 / 4, rel=0.2)


def test_the_header_counts_the_rows_that_time_scored():
    cv = bh.cross_validate("y ~ x", mixed(), time="u", folds=3, predictions=True)
    assert cv.n_held_out == len(cv.predictions) == 300
    assert "400, of which 300 scored" in str(cv)
    assert "300 scored" in str(bh.learning_curve("y ~ x", mixed(), time="u", folds=3, sizes=[1]))


def test_a_class_that_a_fold_never_saw_is_an_error():
    data = mixed().with_columns(three=pl.Series(["lone", *mixed()["three"][1:]]))
    first = bh.cross_validate("three ~ x", data, "knn", predictions=True).predictions[0]
    assert first["p_lone"][0] == 0
    assert first["predicted"][0] in ("low", "mid", "high")


def test_a_response_learns_from_the_training_rows_only():
    cv = bh.cross_validate("scale(y) ~ x", mixed(), folds="k", predictions=True)
    y, held = mixed()["y"].to_numpy(), mixed()["k"].to_numpy() == 1
    expected = (y[held] - y[~held].mean()) / y[~held].std(ddof=1)
    assert_allclose(cv.predictions.filter(fold=1)["truth"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "2 or more"),
        ({"folds": 2.5}, "whole number"),
        ({"folds": 401}, "more than the 400 rows"),
        ({"folds": "nope"}, "no column"),
        ({"folds": "loo", "repeats": 2}, "not random"),
        ({"groups": "g"}, "3 groups"),
        ({"time": "g"}, "numbers or dates"),
        ({"rng": "x"}, "rng must"),
        ({"k": 3}, "no option"),
        ({"positive": 1}, "two classes"),
        ({"vcov": "nope"}, "not known"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.cross_validate("y ~ x", mixed(), **options)


def test_too_many_refits_are_refused():
    data = {"x": np.arange(30_000.0), "y": np.arange(30_000) % 2}
    with pytest.raises(LimitError, match="folds=10"):
        bh.cross_validate("y ~ x", data, folds="loo")


def test_an_interrupt_leaves_warnings_working(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(out_of_fold, "score_fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bh.compare("b ~ x", mixed())
    with pytest.warns(bh.BetahatWarning):
        bh.ols("y ~ x + I(2 * x)", mixed())


def test_clusters_stay_whole_unless_the_split_is_given():
    def folds(**options):
        return bh.cross_validate("y ~ x", mixed(), folds=4, predictions=True, **options).predictions

    assert_allclose(folds(cluster="firm"), folds(groups="firm"))
    assert_allclose(folds(cluster="firm", time="u"), folds(time="u"))
