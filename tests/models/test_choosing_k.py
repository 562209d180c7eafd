from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import betahat as bh
from betahat.cli.flags import ModelFlags
from betahat.linalg.neighbors import NeighborIndex

KS = [1, 5, 25]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    a, b, noise = rng.standard_t(3, (3, 200))
    return pl.DataFrame({"a": a, "b": 9 * b, "y": a + noise, "won": a + noise > 0}).with_columns(
        part=np.arange(200) % 4, n=rng.integers(1, 4, 200), team=np.arange(200) // 5
    )


@pytest.mark.parametrize("model", ["knn", "knn_regression"])
def test_errors_match_a_grid_search_that_scales_within_folds(data, model):
    response, estimator, scoring = {
        "knn": ("won", KNeighborsClassifier(), "accuracy"),
        "knn_regression": ("y", KNeighborsRegressor(), "neg_mean_squared_error"),
    }[model]
    pipeline = make_pipeline(StandardScaler(), estimator)
    grid = {f"{pipeline.steps[1][0]}__n_neighbors": KS}
    peer = GridSearchCV(pipeline, grid, scoring=scoring, cv=PredefinedSplit(data["part"]))
    peer.fit(data["a", "b"].to_numpy(), data[response].to_numpy())
    fit = bh.fit(f"{response} ~ .", data["a", "b", "part", response], model, k=KS, folds="part")
    assert_allclose(
        fit.tuning()["estimate"], (model == "knn") - peer.cv_results_["mean_test_score"]
    )
    assert fit.k == KS[peer.best_index_]
    assert_allclose(fit.predict(data), peer.predict(data["a", "b"].to_numpy()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rng": 3, "counts": "n"},
        {"groups": "team"},
        {"time": "team", "folds": 3},
        {"folds": "loo"},
    ],
    ids=str,
)
def test_errors_are_those_of_flexibility(data, options):
    curve = bh.flexibility("won ~ a + b", data[:120], "knn", k=KS, **options)
    fit = bh.knn("won ~ a + b", data[:120], k=KS, **options)
    assert_allclose(fit.tuning()["estimate"], curve.held_out)
    assert_allclose(fit.tuning()["std_error"], curve.std_error)
    assert curve.held_out[KS.index(fit.k)] == pytest.approx(curve.held_out.min())


def test_the_brier_score_breaks_a_tie_of_error_rates():
    formula, iris = "Species ~ Petal.Length + Petal.Width", bh.example("iris")
    fit = bh.knn(formula, iris, k="auto")
    tied = fit.tuning().filter(pl.col("estimate") < pl.col("estimate").min() + 1e-12)["k"].to_list()
    assert tied[-1] == 101
    assert fit.k == bh.flexibility(formula, iris, "knn", k=tied, by="brier_score").best < 101


def test_one_search_in_each_fold_serves_every_k(data):
    with patch.object(
        NeighborIndex, "search", autospec=True, side_effect=NeighborIndex.search
    ) as spy:
        fit = bh.knn("won ~ a + b", data, k="auto", folds=4)
    assert spy.call_count == 4
    assert fit.tuning()["k"][-1] == 101  # the next is more than a fold's 150 training rows


def test_an_outer_fold_chooses_k_without_its_held_out_rows(data):
    judged = bh.cross_validate("y ~ a + b", data, "knn_regression", k="auto", folds="part")
    parts = [(data.filter(pl.col("part") != k), data.filter(part=k)) for k in range(4)]
    fits = [bh.knn_regression("y ~ a + b", train, k="auto") for train, _ in parts]
    errors = [bh.evaluate(f, test).metrics["mse"] for f, (_, test) in zip(fits, parts, strict=True)]
    assert len({fit.k for fit in fits}) > 1
    assert judged.tidy().filter(metric="mse")["estimate"][0] == pytest.approx(np.mean(errors))


def test_inner_folds_keep_the_outer_groups_whole(data):
    copies = pl.concat([data.with_row_index("unit")] * 3)
    assert bh.knn_regression("y ~ a + b", copies, k=[1, 45]).k == 1  # which finds a row's copy
    models = {"tuned": bh.spec("knn_regression", k=[1, 45]), "45": bh.spec("knn_regression", k=45)}
    table = bh.compare("y ~ b", copies, models, groups="unit", folds=3).tidy()
    assert table.filter(model="tuned")["rmse"][0] == table.filter(model="45")["rmse"][0]


def test_a_saved_fit_keeps_its_choice_and_curve(data, tmp_path):
    fit = bh.knn("won ~ a + b", data, k=np.array(KS), rng=np.random.default_rng(1))
    bh.save(fit, tmp_path / "knn.json")
    loaded = bh.load(tmp_path / "knn.json")
    assert (loaded.k, str(loaded)) == (fit.k, str(fit))
    assert loaded.tuning().equals(fit.tuning())
    assert_array_equal(loaded.predict(data), fit.predict(data))
    assert_allclose(bh.plot.tuning(loaded).axes[0].lines[0].get_ydata(), fit.tuning()["estimate"])


def test_the_flag_takes_one_k_several_or_auto():
    assert [ModelFlags(k=x).options()["k"] for x in ("9", "1,5", "auto")] == [9, [1, 5], "auto"]
    with pytest.raises(bh.BetahatError, match="--k takes a whole number"):
        ModelFlags(k="1.5").options()


@pytest.mark.parametrize(
    ("k", "words"),
    [([], "list of them"), ("best", "'auto'"), ([1, 0], "k must"), ([1, 190], "180 training rows")],
)
def test_a_bad_k_is_refused(data, k, words):
    with pytest.raises(bh.BetahatError, match=words):
        bh.knn_regression("y ~ a", data, k=k)
