"""`impute` and `lump`, against the same steps done by hand."""

import warnings
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import for_model

import betahat as bh
from betahat.base.errors import BetahatError, BetahatWarning, DataError, UnseenLevelError
from betahat.design import Roles
from betahat.design.learn.survey import run_learners
from betahat.engine.quantiles import sampled_median
from betahat.models.registry import MODELS
from betahat.sources import as_source

pytestmark = pytest.mark.filterwarnings("ignore::betahat.base.errors.BetahatWarning")
TIDY = {"impute": True, "lump": 15}


def untidy(n=400, seed=0):
    rng = np.random.default_rng(seed)
    x, z, v = rng.lognormal(size=n), rng.normal(size=n), rng.normal(size=n)
    g = rng.choice(list("abcdef"), n, p=[0.3, 0.4, 0.24, 0.02, 0.02, 0.02]).astype(object)
    y = np.log(x) + z + (g == "b") + rng.normal(size=n)
    frame = pd.DataFrame({"y": y, "x": x, "z": z, "v": v, "g": g, "w": rng.integers(1, 4, n)})
    frame["won"] = np.where(y + rng.normal(size=n) > 0, "yes", "no")
    frame["grade"], frame["hits"] = np.digitize(y, [-0.5, 1]), rng.poisson(np.exp(y / 4))
    frame["fold"] = np.arange(n) % 4
    for name in "xzg":
        frame.loc[rng.random(n) < 0.15, name] = None
    return frame


def by_hand(train, rows, least=15):
    """Fill and pool `rows` as `train` teaches."""
    labels = train["g"].fillna("(missing)").value_counts()
    g = rows["g"].fillna("(missing)")
    g = g.where(g.isin(labels.index[labels >= least]), "(other)")
    return rows.fillna(train[["x", "z", "v"]].median()).assign(
        g=pd.Categorical(g, [*"abcdef", "(missing)", "(other)"]),
        no_x=rows["x"].isna(),
        no_z=rows["z"].isna(),
    )


def new_rows():
    new = untidy(60, seed=1)
    new.loc[:4, "v"], new.loc[3:8, "g"] = np.nan, "never seen"
    return new


CASES = {
    "glm": ("hits", {"family": "quasipoisson"}),
    "poisson": ("hits", {}),
    "multinomial": ("grade", {}),
    "ordinal": ("grade", {}),
    "qda": ("won", {"shrinkage": 0.1}),
    **dict.fromkeys(("logit", "lda", "naive_bayes", "knn"), ("won", {})),
    **dict.fromkeys(("ridge", "lasso", "elastic_net"), ("y", {"penalty": 0.02})),
}


@pytest.mark.parametrize("model", MODELS)
def test_every_model_equals_the_steps_by_hand_and_saves_them(model, tmp_path):
    response, options = CASES.get(model, ("y", {}))
    train, new, formula = untidy(), new_rows(), f"{response} ~ log(x) + z + g"
    formula += " + v" * (model != "gam")
    formula, marked = (for_model(formula + x, model, "fold", "v") for x in ("", " + no_x + no_z"))
    bh.save(bh.fit(formula, train, model, **options, **TIDY), tmp_path / "model.json")
    fit = bh.load(tmp_path / "model.json")
    manual = bh.fit(marked, by_hand(train, train), model, **options)
    method = "predict_proba" if response in ("won", "grade") else "predict"
    found = getattr(fit, method)(new)
    assert np.isfinite(found).all()
    assert_allclose(found, getattr(manual, method)(by_hand(train, new)), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "terms", ["poly(x, 2) + z * g", "ns(x, 3) + scale(z):g", "cut(x, 3) + z + offset(v)"]
)
def test_transforms_learn_from_the_filled_columns(terms):
    train = untidy()
    fit = bh.ols(f"y ~ {terms}", train, impute=True)
    manual = bh.ols(f"y ~ {terms} + no_x + no_z", by_hand(train, train, least=0))
    assert_allclose(fit.predict(train), manual.predict(by_hand(train, train, least=0)))


def test_names_notes_and_warnings():
    train, new = untidy(), new_rows()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit = bh.ols("y ~ x + is.na(x) + v + g", train, **TIDY)
    levels = ["g[b]", "g[c]", "g[(missing)]", "g[(other)]"]
    assert fit.terms == ["Intercept", "x", "is.na(x)[True]", "v", *levels]
    summary = " ".join(str(fit).split())
    assert f"Filled in {train[['x', 'g']].isna().sum().sum()} missing values" in summary
    assert "treat filled values as known" in summary
    assert "Pooled 3 levels with fewer than 15 rows" in summary
    with pytest.warns(BetahatWarning) as warned:
        fit.predict(new)
    said = " ".join(str(w.message) for w in warned)
    assert "Filled in 'v' with its median in 5 of 60 rows, against 0.0% in training." in said
    with pytest.warns(BetahatWarning, match=r"'never seen'. They were scored as '\(other\)'"):
        fit.predict(train.assign(g="never seen"))
    with pytest.warns(BetahatWarning, match="pass impute=True"):
        plain = bh.ols("y ~ x + g", train)
    with pytest.raises(UnseenLevelError, match="lump="):
        plain.predict(new)


def test_the_commonest_level_takes_what_has_no_other():
    train = untidy().dropna()
    fit = bh.ols("y ~ x + g", train, impute=True, lump=2)
    x = train["x"].median()
    found = fit.predict([{"x": x, "g": "b"}, {"x": None, "g": "new"}, {"x": None, "g": None}])
    assert_allclose(found, found[0])
    assert_allclose(fit.predict({"x": [None], "g": [None]}), found[0])


def test_a_row_that_breaks_a_dependency_is_scored():
    train = untidy().assign(z=lambda d: d["v"].where(d["x"].notna()))
    new = {"x": [None, 1.0], "z": [1.0, None]}
    for model, response in (("ols", "y"), ("logit", "won"), ("lda", "won")):
        fit = bh.fit(f"{response} ~ x + z", train, model, impute=True)
        scores = fit.predict(new) if model == "ols" else fit.predict_proba(new)
        assert np.isfinite(scores).all()


def test_only_rows_that_are_used_teach_and_amounts_are_never_filled():
    train = untidy().astype({"w": float})
    train.loc[:50, "y"], train.loc[51:80, "w"], train.loc[81:120, "w"] = np.nan, np.nan, 0
    fit = bh.ols("y ~ x + z + w + g", train, counts="w", **TIDY)
    used = train.loc[121:]
    repeated = used.loc[used.index.repeat(used["w"].astype(int))]
    assert fit.n_dropped == 81
    assert_allclose(fit.coef, bh.ols("y ~ x + z + w + g", repeated, **TIDY).coef)


def test_dates_booleans_codes_and_intervals(tmp_path):
    rng, n = np.random.default_rng(0), 200
    days = [date(2020, 1, 1) + timedelta(int(k)) for k in rng.integers(0, 900, n)]
    frame = pl.DataFrame(
        {"day": days, "flag": rng.random(n) < 0.7, "zip": rng.choice([2, 10, 30], n), "x": range(n)}
    ).select(
        pl.when(pl.Series(rng.random(n) > 0.1)).then(name) for name in ("day", "flag", "zip", "x")
    )
    frame = frame.with_columns(y=rng.normal(size=n))
    frame.write_csv(tmp_path / "raw.csv")
    formula = "y ~ day + flag + C(zip) + cut(x, c(-1, 50, 150))"
    fit, read = (bh.ols(formula, data, **TIDY) for data in (frame, tmp_path / "raw.csv"))
    assert fit.terms[1:7] == [
        *("day", "flag[True]", "flag[(missing)]"),
        *("C(zip)[10]", "C(zip)[30]", "C(zip)[(missing)]"),
    ]
    assert (fit.nobs, fit.terms[-2:]) == (n, ["is.na(day)[True]", "is.na(x)[True]"])
    assert_allclose(read.predict(tmp_path / "raw.csv"), fit.predict(frame))
    assert np.isfinite(fit.predict(frame.with_columns(zip=77, x=1e3))).all()
    assert bh.marginal_effects(fit, frame).tidy()["estimate"].is_finite().any()
    bh.check(fit, frame)
    bh.report(fit, frame)
    product = bh.ols("y ~ I(2 * flag)", frame, impute=True)
    manual = frame.with_columns(gap=pl.col("flag").is_null(), flag=pl.col("flag").fill_null(True))
    assert_allclose(product.coef, bh.ols("y ~ I(2 * flag) + gap", manual).coef)


def test_arrays_are_filled_column_by_column():
    train = untidy()
    columns = train[["x", "z"]]
    fit = bh.ols("y ~ X", {"y": train["y"].to_numpy(), "X": columns.to_numpy()}, impute=True)
    manual = by_hand(train, train).assign(gap=columns.isna().any(axis=1))
    assert_allclose(fit.coef, bh.ols("y ~ x + z + gap", manual).coef)


def test_absorbed_effects_score_unknown_groups_at_the_average():
    train = untidy()
    fit = bh.ols("y ~ x + g | fold", train, **TIDY)
    manual = bh.ols("y ~ x + g + no_x | fold", by_hand(train, train))
    assert_allclose(fit.coef, manual.coef)
    with pytest.warns(BetahatWarning, match="average effect"):
        found = fit.predict({"x": 1.0, "g": "a", "fold": [0, 1, 2, 3, 9, None]})
    assert_allclose(found[4:], found[:4].mean())


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("logit", "won"), ("lasso", "y")])
def test_cross_validation_equals_refitting_from_scratch(model, response):
    data, formula = untidy(), f"{response} ~ x + z + g"
    errors = []
    for fold in range(4):
        train, test = data[data["fold"] != fold], data[data["fold"] == fold]
        fit = bh.fit(formula, train, model, impute=True, lump=6)
        if model == "logit":
            errors += list(fit.probability(test) - (test["won"] == "yes"))
        else:
            errors += list(fit.predict(test) - test["y"])
    found = bh.cross_validate(formula, data, model, folds="fold", impute=True, lump=6)
    metric = found.metrics["brier_score"] if model == "logit" else found.metrics["rmse"] ** 2
    assert_allclose(metric, np.mean(np.square(errors)))


def test_what_takes_a_model_takes_the_options():
    data, formula = untidy(), "y ~ x + z + g"
    compared = bh.compare(formula, data, **TIDY)
    assert not compared.failures
    assert compared.refit(data).nobs == 400
    assert_allclose(
        compared.results["ols"].metrics["rmse"],
        bh.cross_validate(formula, data, **TIDY).metrics["rmse"],
    )
    assert bh.flexibility(formula, data, "knn_regression", k=[3, 9], **TIDY).tidy().height == 2
    assert bh.learning_curve(formula, data, **TIDY).tidy()["held_out"].is_finite().all()
    matrix = bh.model_matrix(formula, data, **TIDY)
    assert (matrix.columns, matrix.height) == (bh.ols(formula, data, **TIDY).terms, 400)
    assert_allclose(matrix["x"], data["x"].fillna(data["x"].median()))


@pytest.mark.parametrize("direction", ["both", "forward"])
@pytest.mark.parametrize("response", ["y", "won"])
def test_selection_keeps_a_column_with_its_indicator(direction, response):
    data = untidy()
    path = bh.selection_path(f"{response} ~ v + log(x) + z", data, direction=direction, impute=True)
    assert path.fit.formula == f"{response} ~ log(x) + z"
    assert path.fit.nobs == 400
    assert path.tidy()["n_coefficients"][-1] == len(path.fit.coef) == 5
    assert_allclose(path.tidy()["deviance"][-1], path.fit.deviance)


def test_inference_sees_the_filled_rows():
    train = untidy()
    tidied = by_hand(train, train)
    fit = bh.ols("y ~ x + z + g", train, **TIDY)
    manual = bh.ols("y ~ x + z + g + no_x + no_z", tidied)
    effects = dict(bh.marginal_effects(fit, train).tidy().select("term", "estimate").rows())
    assert_allclose(effects["x"], fit["x"]["estimate"])
    assert_allclose(effects["is.na(z)"], fit["is.na(z)[True]"]["estimate"])
    assert_allclose(
        bh.anova(fit, data=train)["statistic"], bh.anova(manual, data=tidied)["statistic"]
    )
    smaller = bh.ols("y ~ x + g", train, **TIDY)
    assert bh.anova(smaller, fit)["df"][-1] == 2
    means = [
        dict(bh.means(*pair, "g", average="observed").tidy().select("g", "estimate").rows())
        for pair in ((fit, train), (manual, tidied))
    ]
    assert means[0] == pytest.approx(means[1])
    assert bh.means(fit, train, "g").tidy()["estimate"].is_finite().all()
    crude = dict(bh.confounding(fit, train).tidy().select("term", "crude").rows())
    assert_allclose(crude["x"], bh.ols("y ~ x", train, impute=True)["x"]["estimate"])
    exposed = bh.ols("y ~ x + g + offset(z)", train, **TIDY)
    assert bh.confounding(exposed, train).tidy()["crude"].head(5).is_finite().all()
    assert_allclose(fit.augment(train)["cooks_d"], manual.augment(tidied)["cooks_d"])
    assert Counter(f.kind for f in bh.check(fit, train).findings)["curvature"]
    assert bh.bootstrap(fit, train).tidy().height == len(fit.coef)
    assert "treat filled values as known" in bh.report(fit, train).html
    with pytest.warns(BetahatWarning, match="unseen levels"):
        assert bh.evaluate(fit, new_rows().assign(g="never seen")).nobs == 60
    with pytest.raises(DataError, match="training data"):
        bh.check(fit, train.assign(x=train["x"].to_numpy()[::-1]))


@pytest.mark.parametrize("name", ["x", "g"])
def test_a_column_with_no_values_is_refused(name):
    data = untidy()
    data.loc[data[name].notna(), "y"] = np.nan
    with pytest.raises(DataError, match=f"no values to impute from in '{name}'"):
        bh.ols("y ~ x + g", data, impute=True)


def test_bad_options_and_no_rows_are_refused():
    for options in ({"impute": "mean"}, {"lump": 0}, {"lump": 0.05}, {"lump": True}):
        with pytest.raises(BetahatError, match=next(iter(options))):
            bh.ols("y ~ x", untidy(), **options)
    with pytest.raises(DataError, match="No rows are left"):
        bh.ols("y ~ x", untidy().assign(y=np.nan), impute=True)


@pytest.mark.parametrize("shape", ["random", "sorted", "tied", "periodic", "sparse"])
@pytest.mark.parametrize("n", [7, 1_000, 150_001])
def test_medians_are_exact(shape, n):
    rng = np.random.default_rng(n)
    x = rng.normal(size=n)
    x = {
        "sorted": np.sort(x),
        "tied": np.round(x),
        "periodic": x + 50 * (np.arange(n) % 3 == 0),
    }.get(shape, x)
    x[1:][rng.random(n - 1) < (0.999 if shape == "sparse" else 0.1)] = np.nan
    with as_source({"x": x}).open(["x"]) as table:
        for n_rows, size in ((n, 64), (0, 64), (n, 16_384)):
            learner = sampled_median(lambda batch, _: (batch.columns["x"], None), n_rows, size)
            found = run_learners(table, Roles(), {"x": learner})["x"]
            assert found == np.nanmedian(x)


def test_text_that_is_taken_as_a_number_gets_its_median():
    train = untidy()
    ranked = train.assign(g=pd.Categorical(train["g"], list("fedcba")))
    places = ranked["g"].cat.codes.replace(-1, np.nan) + 1
    spelled = train.assign(g=places.map(str, na_action="ignore").astype(object))
    for data in (ranked, spelled):
        fit = bh.ols("y ~ as.numeric(g)", data, impute=True)
        assert_allclose(fit.coef, bh.ols("y ~ g", train.assign(g=places), impute=True).coef)
        assert np.isfinite(fit.predict(data)).all()


@pytest.mark.parametrize("model", ["ols", "poisson", "multinomial", "ordinal", "lda"])
@pytest.mark.parametrize("baseline", ["a", "b", "c"])
def test_an_empty_cell_has_no_prediction_but_a_lone_gap_has(model, baseline):
    rng = np.random.default_rng(0)
    columns = {name: rng.choice(list("abc"), 600) for name in "gh"}
    columns |= {"y": rng.integers(3, size=600), "x": rng.normal(size=600), "z": rng.random(600)}
    train = pl.DataFrame(columns).filter((pl.col("g") != "a") | (pl.col("h") != "b"))
    train = train.with_columns(pl.when(pl.col("z") < 0.8).then(pl.col("x", "z")))
    new = {"g": ["a", "a", "b"], "h": ["b", "c", "b"], "x": [0, 0, None], "z": [0.5] * 3}
    fit = bh.fit(f"y ~ C(g, ref='{baseline}') * h + x + z", train, model, impute=True)
    with pytest.warns(BetahatWarning, match="Predicted 1 row as missing"):
        assert pd.isna(fit.predict(new)).tolist() == [True, False, False]
