"""A file that is not a whole, sound model is refused at load.

Set BETAHAT_FUZZ to a number of examples for a longer run.
"""

import base64
import copy
import json
import math
import pickle
import warnings
import zlib
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from store.make_fixtures import CASES, NEW_ROWS, SAVED, fitted
from support import fuzz_examples

import betahat as bh
from betahat.models.quantile.records import QuantileFits
from betahat.results.grouped_fit import GroupedFit
from betahat.store.model_file import checksum
from betahat.store.upgrades import VERSION


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "model.json"


def document_of(name, path):
    path.unlink(missing_ok=True)
    bh.save(fitted(name), path)
    return json.loads(path.read_text())


def load_sealed(document, path):
    """Load an edited document with a fresh checksum, so that the deeper checks are reached."""
    path.write_text(json.dumps(document | {"sha256": checksum(document["fit"])}))
    return bh.load(path)


@pytest.mark.parametrize(
    "contents",
    [b"", b"x,y\n1,2\n", b"[]", b'{"a": 1}', b"{\xff\xfe", b'{"a":' * 99_999, pickle.dumps({})],
    ids=lambda contents: repr(contents[:9]),
)
def test_a_foreign_file_is_refused(contents, path):
    path.write_bytes(contents)
    with pytest.raises(bh.BetahatError, match="not a betahat model"):
        bh.load(path)


def test_a_file_cut_anywhere_is_refused(path):
    document_of("ols", path)
    whole = path.read_bytes()
    for length in range(40, len(whole) - 2, 211):
        path.write_bytes(whole[:length])
        with pytest.raises(bh.BetahatError, match="cut short"):
            bh.load(path)


def test_deep_nesting_is_refused(path):
    text = json.dumps(document_of("ols", path))
    path.write_text(text.replace('"classical"', "[" * 100_000 + "]" * 100_000))
    with pytest.raises(bh.BetahatError, match="damaged"):
        bh.load(path)


def test_one_changed_digit_is_noticed_but_respacing_is_harmless(path):
    document = document_of("ols", path)
    path.write_text(json.dumps(document, indent=3, sort_keys=True), encoding="utf-8-sig")
    assert bh.load(path).coef.tolist() == fitted("ols").coef.tolist()
    document["fit"]["centred"]["values"][1] += 0.1
    path.write_text(json.dumps(document))
    with pytest.raises(bh.BetahatError, match="checksum"):
        bh.load(path)


BOMB = base64.b64encode(zlib.compress(bytes(8_000_000))).decode()


@pytest.mark.parametrize(
    ("name", "place", "value", "phrase"),
    [
        ("ols", "version", 99, "newer betahat"),
        ("ols", "version", "1", "no version"),
        ("ols", "model", "os.system", "knows only"),
        ("ols", "model", "logit", "fields"),
        ("ols", "formula", "y ~ 1", "another formula"),
        ("ols", "fit.parts.deviance.residual", "many", "residual is not a number"),
        ("ols", "fit.coef.shape", [10**9, 10**9], "coef has other values"),
        ("ols", "fit.coef.dtype", "object", "coef is not an array"),
        ("ols", "fit.basis.width", 10**12, "wrong width"),
        ("ols", "fit.basis.kept.values.0", -1, "do not exist"),
        ("ols", "fit.design.variables.0.width", 10**12, "wrong width"),
        ("ols", "fit.design.variables.0.expr", "__import__('os').getcwd()", "damaged"),
        ("ols", "fit.design.variables.0.expr", "(" * 5000 + "x" + ")" * 5000, "damaged"),
        ("ols", "fit.design.variables.0.expr", "other", "not described"),
        ("ols", "fit.design.terms.0.variables", [7], "malformed"),
        ("ols_spline", "fit.design.state", {}, "learned nothing"),
        ("ols_levels", "fit.parts.wald.inverse.levels.places.values.0", 99, "do not exist"),
        ("ols_levels", "fit.parts.wald.inverse.levels", None, "core has the wrong shape"),
        ("logit", "fit.event", 2, "positive class"),
        ("logit", "fit.threshold", 7, "between 0 and 1"),
        ("quantile_several", "fit.members.0.census.nobs", 0.5, "of other rows"),
        ("knn", "fit.outcomes.values.59", 2, "no class"),
        ("knn", "fit.k", 10**12, "k is impossible"),
        (
            "ols",
            "fit.parts.wald.inverse.core",
            {"dtype": "float64", "shape": [1000, 1000], "order": "rows", "packed": BOMB},
            "claims more values",
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unsound_file_is_refused_with_the_cause(name, place, value, phrase, path):
    holder = document = document_of(name, path)
    *steps, last = (int(step) if step.isdigit() else step for step in place.split("."))
    for step in steps:
        holder = holder[step]
    holder[last] = value
    with pytest.raises(bh.BetahatError, match=phrase):
        load_sealed(document, path)


def test_damaged_equations_of_random_effects_are_refused_when_first_solved(path):
    document = document_of("mixed", path)
    document["fit"]["parts"]["random"]["joint"]["own"][0]["values"][0] = "NaN"
    with pytest.raises(bh.BetahatError, match="damaged: the equations"):
        load_sealed(document, path).predict_interval(NEW_ROWS, "confidence")


def slots(value):
    """List the places in a JSON value, passing over the middle of long lists."""
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        if isinstance(key, str) or key in (0, 1, len(value) - 1):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from slots(value[key])


ODD = [None, True, False, -1, 0, 1, 2, 3, 10**9, 10**30, 0.5, -1e308, "NaN", "Infinity", "", "x"]
ODD += ["g", "flag", "text", "date", "log(g)", "poly(x, 3)", "int8", [], [0], [[]], {}]


def has_shape(value):
    shape = value.get("shape") if isinstance(value, dict) else None
    return isinstance(shape, list) and all(type(n) is int and 0 <= n < 1000 for n in shape)


@st.composite
def mutations(draw, path, age):
    if age == "current":
        document = document_of(draw(st.sampled_from(list(CASES))), path)
    else:
        old_files = sorted(SAVED.glob(f"{age}/*.model.json"))
        document = json.loads(draw(st.sampled_from(old_files)).read_text())
    return mutated(document, draw(st.randoms(use_true_random=True)))


def mutated(document, rng):
    for _ in range(rng.choice([1, 1, 2])):
        places = list(slots(document["fit"]))
        (holder, key), (donor, donor_key) = rng.choice(places), rng.choice(places)
        alike = [d[k] for d, k in places if type(d[k]) is type(holder[key])]
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, list):
                holder.append(copy.deepcopy(holder[key]))
            case 2:
                holder[key] = copy.deepcopy(rng.choice([donor[donor_key], *alike]))
            case 3 if has_shape(holder[key]):
                shape = [rng.choice([n, n, 1, 0, n + 1]) for n in holder[key]["shape"]]
                shape = rng.choice([shape, shape, shape[1:], [1, *shape]])
                holder[key] |= {"shape": shape, "values": [1] * math.prod(shape)}
            case _:
                holder[key] = copy.deepcopy(rng.choice(ODD))
    return document


@pytest.mark.parametrize("age", ["current", *(f"v{k}" for k in range(1, VERSION))])
@settings(
    max_examples=fuzz_examples(600),
    derandomize=True,
    deadline=None,
    database=None,
)
@given(data=st.data())
def test_whatever_loads_also_prints_and_predicts(path, age, data):
    check_document(data.draw(mutations(path, age)), path)


def check_document(document, path):
    with warnings.catch_warnings(action="ignore"):
        try:
            fit = load_sealed(document, path)
        except bh.BetahatError as refusal:
            assert "is damaged" in str(refusal)
            return
        assert fit.formula in str(fit)
        assert fit._repr_html_().startswith("<div")
        assert fit.tidy().columns == list(fit._model.tidy_columns())
        assert fit.glance().height == 1 or isinstance(fit, GroupedFit | QuantileFits)
        with suppress(bh.BetahatError):
            assert len(fit.predict(NEW_ROWS, unseen="missing")) == len(NEW_ROWS["x"])
        with suppress(bh.BetahatError):
            fit.predict_interval(NEW_ROWS, "confidence", unseen="missing")
        for table in ("variances", "random_effects", "smooths", "first_stage"):
            with suppress(bh.BetahatError):
                getattr(fit, table, dict)()


@pytest.mark.parametrize("model", ["logit", "ols", "multinomial", "lda"])
def test_sum_contrasts_of_many_levels_are_not_taken_for_damage(model, path):
    rows = bh.example("carseats")
    fit = bh.fit("US ~ Price + C(Education, sum)", rows, model)
    path.unlink(missing_ok=True)
    bh.save(fit, path)
    assert bh.load(path).predict(rows).tolist() == fit.predict(rows).tolist()
