"""The promises that every model in the registry keeps."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import for_model, in_batches, mixed, quietly

import betahat as bh
from betahat.base.errors import UnseenLevelError
from betahat.models.registry import MODELS, option_names
from betahat.models.specs import response_of

pytestmark = pytest.mark.parametrize("model", MODELS)

FORMULA = "target ~ x + z + g"
KINDS = {
    "pandas": lambda frame: frame.to_pandas(),
    "arrow": lambda frame: frame.to_arrow(),
    "lazy": lambda frame: frame.lazy(),
    "arrays": lambda frame: {column.name: column.to_numpy() for column in frame},
    "lists": lambda frame: frame.to_dict(as_series=False),
}


PENALIZED = ("ridge", "lasso", "elastic_net")


def classifies(model):
    return response_of(bh.spec(model)) == "classes"


def rows_for(model):
    target = pl.col("three" if classifies(model) else "y")
    if model == "poisson":
        target = pl.col("y").abs().floor()
    if model == "ordinal":
        target = target.rank("dense")
    if model == "logit":
        target = pl.col("b").replace_strict({0: "no", 1: "yes"})
    return mixed().select("x", "z", "g", "h", "k", "firm", "u", target=target)


def fit_of(formula, data, model, **options):
    return bh.fit(for_model(formula, model), data, model, **options)


@cache
def fitted(model):
    return fit_of(FORMULA, rows_for(model), model)


def scores(fit, data, **options):
    """Return (rows, values): probabilities, or the one prediction."""
    if classifies(fit.model):
        return fit.predict_proba(data, **options)
    return fit.predict(data, **options)[:, None]


def assert_same_as_plain(fit, data, rtol=1e-7):
    model = fit.model
    assert_allclose(scores(fit, data), scores(fitted(model), rows_for(model)), rtol=rtol)


def test_describes_itself(model):
    fit = fitted(model)
    assert (fit.model, fit.formula) == (model, for_model(FORMULA, model))
    assert FORMULA in str(fit) and "400 used" in str(fit)
    assert {"x", "z"} <= set(fit.tidy()["term"])
    assert fit.glance()["nobs", "n_dropped"].rows() == [(400, 0)]


def test_predicts_a_value_for_each_row(model):
    fit, data = fitted(model), rows_for(model).drop("target")
    predicted, values = fit.predict(data), scores(fit, data)
    assert predicted.shape == (400,) and np.isfinite(values).all()
    assert_allclose(scores(fit, data[7]), values[7:8])
    assert fit.predict(data[:0]).shape == (0,)
    if classifies(model):
        assert values.shape == (400, len(fit.classes)) and values.min() >= 0
        assert_allclose(values.sum(axis=1), 1)
        chosen = [fit.classes.index(label) for label in predicted]
        assert_array_equal(values[np.arange(400), chosen], values.max(axis=1))


def test_survives_pickling_and_refits_from_its_options(model):
    fit, data = fitted(model), rows_for(model)
    for copy in (
        pickle.loads(pickle.dumps(fit)),
        bh.fit(fit.formula, data, model, **fit._model.options),
    ):
        assert_array_equal(scores(copy, data), scores(fit, data))
        assert str(copy) == str(fit)


def test_names_and_labels_stay_text(model):
    data = rows_for(model).rename({"x": "<img src=x>"}).with_columns(g="<b>\x1b[2J" + pl.col("g"))
    if classifies(model):
        labels = "<script>\x1b" + data["target"].cast(pl.String)
        data = data.with_columns(target=labels.cast(pl.Enum(labels.unique().sort())))
    fit = fit_of("target ~ `<img src=x>` + g", data, model)
    page = fit._repr_html_()
    assert "&lt;img" in page
    assert not any(tag in page for tag in ("<img", "<b>", "<script"))
    assert "\x1b" not in str(fit)


def test_missing_values_drop_rows_in_a_fit_and_keep_them_in_a_prediction(model):
    row = pl.int_range(400)
    data = rows_for(model).with_columns(pl.when(row != 3).then("x"), pl.when(row != 5).then("g"))
    with pytest.warns(bh.BetahatWarning, match="Dropped 2 rows"):
        fit = fit_of(FORMULA, data, model)
    with pytest.warns(bh.BetahatWarning, match="Left 2 rows without a prediction"):
        predicted, values, complete = fit.predict(data), scores(fit, data), data.drop_nulls()
    assert np.flatnonzero(pd.isna(predicted)).tolist() == [3, 5]
    assert np.isnan(values[[3, 5]]).all()
    assert_allclose(
        np.delete(values, [3, 5], 0), scores(fit_of(FORMULA, complete, model), complete)
    )
    with quietly():
        assert np.isnan(scores(fit, data[3])).all()


def test_unseen_levels_and_unusable_columns_at_prediction(model):
    fit, new = fitted(model), {"x": [50, 50], "z": [1, 1], "g": ["a", "bb"]}
    new |= {"firm": [1, 1], "u": [0, 0]}
    if model not in PENALIZED:  # which give such a level no effect
        with pytest.raises(UnseenLevelError, match=r"'bb'.*'b'"):
            fit.predict(new)
    with pytest.warns(bh.BetahatWarning, match="unseen levels"):
        blank = np.isnan(scores(fit, new, unseen="missing")[:, 0])
    assert blank.tolist() == [False, True]
    with pytest.raises(UnseenLevelError, match="'bb'"):
        fit.predict(new, unseen="error")
    for broken in ({"z": [1]}, {"x": [np.inf], "z": [1]}, {"x": ["many"], "z": [1]}):
        with pytest.raises(bh.BetahatError, match="'x'"):
            fit.predict({"g": ["a"], "firm": [1], "u": [0], **broken})


@pytest.mark.parametrize("size", [3, 77])
def test_splitting_and_ordering_the_rows_changes_nothing(model, size):
    data = rows_for(model)
    # Shuffled folds follow the order of the rows.
    options = {"penalty": fitted(model).penalty} if model in PENALIZED else {}
    ordered = in_batches(data.sort("target", "g", descending=True), size)
    fit = fit_of(FORMULA, ordered, model, **options)
    assert_same_as_plain(fit, in_batches(data, size))


@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1), (0, 1e-100), (0, 1e100), (-1e12, 1e6)])
def test_offsets_and_units_change_nothing(model, shift, scale):
    data = rows_for(model).with_columns(pl.col("x") * scale + shift)
    assert_same_as_plain(fit_of(FORMULA, data, model), data, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_frame_gives_the_same_answer(model, kind):
    data = KINDS[kind](rows_for(model))
    assert_same_as_plain(fit_of(FORMULA, data, model), data)


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_callers_data_is_neither_changed_nor_kept(model, order):
    frame = rows_for(model)
    matrix = np.random.default_rng(0).normal(size=(400, 6)).copy(order)
    data = {"m": matrix, "target": frame["target"].to_numpy().copy()}
    data |= {name: frame[name].to_numpy().copy() for name in ("firm", "u")}
    before = {name: column.copy() for name, column in data.items()}
    fit = fit_of("target ~ m", data, model)
    for name, column in data.items():
        assert_array_equal(column, before[name])
    expected = scores(pickle.loads(pickle.dumps(fit)), data)
    assert_array_equal(matrix, before["m"])
    for column in data.values():
        column[:] = column[0]
    assert_allclose(scores(fit, before), expected)


def test_counts_act_as_repeated_rows(model):
    data = rows_for(model).with_columns(pl.col("k") - 1)
    if "counts" not in option_names(model):
        with pytest.raises(bh.BetahatError, match="counts"):
            fit_of(FORMULA, data, model, counts="k")
        return
    repeated = fit_of("target ~ x + z + h", data[np.repeat(np.arange(400), data["k"])], model)
    fit = fit_of("target ~ x + z + h", data, model, counts="k")
    assert fit.nobs == repeated.nobs
    assert_allclose(scores(fit, data), scores(repeated, data), rtol=1e-7)


def test_an_offset_is_used_or_refused(model):
    data = rows_for(model)
    try:
        fit = fit_of(FORMULA + " + offset(k)", data, model)
    except bh.BetahatError as error:
        assert "offset" in str(error)
    else:
        assert (scores(fit, data) != scores(fit, data.with_columns(pl.col("k") + 0.1))).all()


def test_a_model_with_no_predictors_predicts_a_constant(model):
    if for_model("", model):
        with pytest.raises(bh.BetahatError, match=f"{model} needs"):
            bh.fit("target ~ 1", rows_for(model), model)
        return
    data = rows_for(model)
    fit = fit_of("target ~ 1", data, model)
    values = scores(fit, data)
    assert "400 used" in str(fit) and fit.tidy().width and fit.glance().height == 1
    assert_allclose(values, values[[0] * 400])
    if classifies(model):
        assert_allclose(values[0], [(data["target"] == label).mean() for label in fit.classes])
    else:
        centre = data["target"].median() if model == "quantile" else data["target"].mean()
        assert values[0, 0] == pytest.approx(centre, rel=0.02)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:0], "no rows"),
        (lambda data: data.with_columns(x=pl.lit(None, pl.Float64)), "x: 400"),
        (lambda data: data.with_columns(x=None), "x: 400"),
        (lambda data: data.with_columns(x=np.inf), "'x' is infinite"),
        (lambda data: data.to_pandas().rename(columns={"h": "x"}), "duplicate"),
    ],
)
def test_hopeless_data_is_refused(model, spoil, words):
    with pytest.raises(bh.BetahatError, match=words):
        fit_of(FORMULA, spoil(rows_for(model)), model)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize("offset", [0, 30])
def test_a_rounded_sum_is_named_as_collinear_where_that_matters(model, dtype, unit, offset):
    data = rows_for(model).with_columns(((pl.col("x", "z") + offset) * unit).cast(dtype))
    data = data.with_columns(total=pl.col("x") + pl.col("z"))
    with quietly():
        fit = fit_of(FORMULA + " + total", data, model)
    if model in ("naive_bayes", "knn", "knn_regression", *PENALIZED):
        assert not fit.notes
    else:
        assert "No estimate for 'total'" in fit.notes[0]
        assert_same_as_plain(fit, data, rtol=1e-3)


def wide(data):
    noise = np.random.default_rng(0).normal(size=(12, 30))
    return data[:12].hstack(pl.DataFrame(noise))


AWKWARD = {
    "one row": (FORMULA, lambda data: data[:1]),
    "a row a class": ("target ~ x", lambda data: data.unique("target", maintain_order=True)[:3]),
    "more columns than rows": ("target ~ . - h", wide),
    "constant response": (FORMULA, lambda data: data.with_columns(pl.col("target").first())),
    "constant predictors": (FORMULA, lambda data: data.with_columns(x=0.1, z=0, g=pl.lit("a"))),
    "repeated column": (FORMULA, lambda data: data.with_columns(z="x")),
    "no intercept": ("target ~ 0 + g + x", lambda data: data),
    "no columns": ("target ~ 0", lambda data: data),
    "transforms": ("target ~ poly(x, 2) + z:g + I(k > 2)", lambda data: data),
    "huge terms": ("target ~ x:z + I(x^2)", lambda d: d.with_columns(pl.col("x", "z") * 1e130)),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_gives_a_usable_fit_or_a_refusal(model, case):
    formula, change = AWKWARD[case]
    data = change(rows_for(model))
    with quietly():
        try:
            fit = fit_of(formula, data, model)
        except bh.BetahatError as error:
            assert case not in ("constant predictors", "repeated column", "no intercept"), error
            return
        assert np.isfinite(scores(fit, data)).all()
    assert formula in str(fit) and fit._repr_html_()
    assert "term" in fit.tidy().columns and fit.glance()["nobs"][0] == len(data)
