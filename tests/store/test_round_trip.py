"""What is loaded is what was saved, and the file holds nothing more."""

import dataclasses
import json
import os
import pickle
import stat

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from store.make_fixtures import CASES, figures, fitted
from support import HERE

import betahat as bh
from betahat.store.destinations import replacing
from betahat.store.records import read_array, write_array


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def reloaded(fit, path):
    bh.save(fit, path)
    return bh.load(path)


def assert_identical(one, other):
    if isinstance(one, np.ndarray):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        np.testing.assert_array_equal(one, other)
    elif dataclasses.is_dataclass(one):
        assert type(one) is type(other)
        for field in dataclasses.fields(one):
            if field.name == "saved_profile":
                assert_identical(one.profile, other.profile)
            elif field.name not in ("cluster_products", "sample"):  # which could reveal rows
                assert_identical(getattr(one, field.name), getattr(other, field.name))
    elif isinstance(one, dict):
        assert_identical(list(one.items()), list(other.items()))
    elif isinstance(one, tuple | list):
        for pair in zip(one, other, strict=True):
            assert_identical(*pair)
    else:
        np.testing.assert_equal(one, other)


@pytest.mark.parametrize("name", CASES)
def test_every_field_and_prediction_comes_back_exactly(name, path):
    fit = fitted(name)
    loaded = reloaded(fit, path)
    assert_identical(fit, loaded)
    assert repr(figures(loaded)) == repr(figures(fit))
    assert str(loaded) == str(fit) == str(pickle.loads(pickle.dumps(loaded)))
    document = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert list(document.items())[:4] == [
        ("format", "betahat-model"),
        ("version", 5),
        ("model", fit.model),
        ("formula", fit.formula),
    ]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        st.sampled_from(["f8", "f4", "i8", "u1", "?"]),
        st.sampled_from([(0,), (0, 3), (5,), (3, 2), (30, 30), (40, 20), (2, 20, 20)]),
    ),
    st.booleans(),
)
def test_arrays_keep_their_values_signs_and_order(array, transposed):
    array = array.T if transposed else array
    back = read_array(json.loads(json.dumps(write_array(array), allow_nan=False)), "biuf")
    assert_identical(array, back)
    assert (np.signbit(back) == np.signbit(array))[array == array].all()
    assert back.flags.fnc == array.flags.fnc
    assert back.flags.writeable


@pytest.mark.parametrize(
    "labels", [["NaN", "Infinity"], [0.5, 2.5], [False, True], ['a"\n', "日本"], [2**60, 2**60 + 1]]
)
def test_labels_keep_their_type(labels, path):
    data = {"x": [1, 2, 3, 4, 5, 6], "y": labels * 3}
    classes = reloaded(bh.logit("y ~ x", data), path).classes
    assert sorted(map(repr, classes)) == sorted(map(repr, labels))


def test_odd_names_arrays_and_dates_come_back(path):
    rng = np.random.default_rng(0)
    data = {
        "a `b`": rng.normal(size=30),
        "X": rng.normal(size=(30, 3)).astype(np.float32),
        "day": np.datetime64("2024-01-01") + rng.permutation(30).astype("timedelta64[D]"),
        "y": rng.uniform(1, 2, 30),
    }
    formula = r"log(y) ~ ns(`a \`b\``, knots=c(-0.5, 0.5)) + scale(X) + I(day > '2024-01-09') + day"
    fit = bh.ols(formula, data)
    np.testing.assert_array_equal(reloaded(fit, path).predict(data), fit.predict(data))


def test_a_wide_model_is_packed(path):
    rng = np.random.default_rng(0)
    data = {"g": np.arange(3000) % 300, "x": rng.normal(size=3000), "y": rng.normal(size=3000)}
    fit = bh.ols("y ~ x + C(g)", data)
    assert_identical(fit, reloaded(fit, path))
    assert path.stat().st_size < 2 * fit.vcov.nbytes


def test_no_training_row_is_saved(path):
    (data,) = (
        p for p in (HERE / "cases/saved-model-holds-data").glob("*.csv") if "new" not in p.name
    )
    assert "CANARY" in data.read_text()
    bh.save(bh.ols("y ~ x", data), path)
    assert "CANARY" not in path.read_text()
    assert "13.763" not in path.read_text()


@pytest.mark.parametrize(
    ("model", "terms", "options"),
    [
        *((model, "x + g", {"cluster": "who"}) for model in ("ols", "logit")),
        *((model, "x + g", {}) for model in ("lda", "naive_bayes", "knn")),
        ("quantile", "x + g", {"tau": [0.25, 0.75]}),
        ("ols", "x + g", {"by": "half"}),
        ("mixed", "x + (1 | g)", {}),
        ("gam", "s(x, by=g)", {}),
        ("iv", "1 | x ~ g", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_labels_of_unused_rows_and_clusters_are_not_saved(model, terms, options, path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "y": rng.integers(0, 2, 40)})
    data["g"] = pd.Categorical(["b", "a"] * 20, ["CANARY1", "b", "a", "CANARY2"])
    data["who"] = pd.Categorical([f"CANARY-{n}" for n in range(40)])
    data["half"] = data.index < 20
    data.loc[0, ["x", "g"]] = np.nan, "CANARY2"
    with pytest.warns(bh.BetahatWarning, match="missing"):
        fit = bh.fit(f"y ~ {terms}", data, model, **options)
    assert reloaded(fit, path).terms == fit.terms
    assert "CANARY" not in path.read_text()


def test_knn_says_that_it_holds_rows(path):
    assert "holds the training rows" in str(reloaded(fitted("knn"), path))
    assert "holds the training rows" in "".join(path.read_text().splitlines()[:8])


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_draft(path, fault):
    path.write_text("old")
    with pytest.raises((bh.BetahatError, KeyboardInterrupt)), replacing(path) as stream:
        stream.write(b"half")
        raise fault
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="modes and links")
def test_permissions_and_links_are_kept(path):
    plain, link = path.with_name("plain"), path.with_name("link.json")
    plain.touch()
    bh.save(fitted("ols"), path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    bh.save(fitted("logit"), link)
    assert link.is_symlink()
    assert (stat.S_IMODE(path.stat().st_mode), bh.load(path).model) == (0o640, "logit")


def test_bad_arguments_are_refused(path):
    fit = fitted("ols")
    for call, phrase in [
        (lambda: bh.save(path, fit), "fitted model and then a path"),
        (lambda: bh.save(fit, 3), "path of a file"),
        (lambda: bh.save(fit, path / "deeper.json"), "cannot be written"),
        (lambda: bh.save(fit, path.parent), "cannot be written"),
        (lambda: bh.load(path), "cannot be read"),
        (lambda: bh.load(path.parent), "cannot be read"),
        (lambda: bh.load(None), "path of a file"),
    ]:
        with pytest.raises(bh.BetahatError, match=phrase):
            call()
