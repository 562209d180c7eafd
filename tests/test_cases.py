"""The inputs in `cases`, each of which some other tool gets wrong."""

import json
import re
import warnings
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import HERE, quietly

import betahat as bh

CASES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(HERE.glob("cases/*/case.json"))
}
METRICS = [name for name, case in CASES.items() if case["model"] in ("roc", "confusion")]


def words(expected):
    return "(?is)" + "".join(f"(?=.*{re.escape(word)})" for word in expected)


def check_table(fit, expect, tolerance):
    for column in {"estimate", "std_error", "p_value"} & expect.keys():
        found = dict(zip(fit.terms, fit.tidy()[column], strict=True))
        wanted = expect[column]
        assert {term: found[term] for term in wanted} == pytest.approx(wanted, rel=tolerance, abs=0)


def check_predictions(fit, new, expect, tolerance):
    blanks = None in expect.get("predict", ())
    with pytest.warns(bh.BetahatWarning, match="without a prediction") if blanks else nullcontext():
        compare_predictions(fit, new, expect, tolerance)


def compare_predictions(fit, new, expect, tolerance):
    if "predict_refuses" in expect:
        with pytest.raises(bh.BetahatError, match=words(expect["predict_refuses"])):
            fit.predict(new)
    if "predict" in expect and hasattr(fit, "classes"):
        assert fit.predict(new).tolist() == expect["predict"]
    elif "predict" in expect:
        assert_allclose(fit.predict(new), np.array(expect["predict"], float), rtol=tolerance)
    for label, wanted in expect.get("proba", {}).items():
        column = [str(known) for known in fit.classes].index(label)
        assert_allclose(fit.predict_proba(new)[:, column], wanted, rtol=tolerance)
    for side, wanted in expect.get("prediction_interval", {}).items():
        found = fit.predict_interval(new)[side].to_numpy()
        assert_allclose(found, np.array(wanted, float), rtol=tolerance)


@pytest.mark.parametrize("as_frame", [False, True], ids=["file", "frame"])
@pytest.mark.parametrize("name", [name for name in CASES if name not in METRICS])
def test_model_case(name, as_frame, tmp_path):
    case, folder = CASES[name], HERE / "cases" / name
    expect, tolerance = case["expect"], case["rel_tol"]
    train, new = folder / "train.csv", folder / "new.csv"
    if as_frame:
        train = pl.read_csv(train, null_values=["NA"])
        train = train.cast(pl.Float32) if case.get("read_as") == "float32" else train
        train = train.reverse() if case.get("same_with_rows_reversed") else train

    def fitted(formula=case["formula"], **more):
        return bh.fit(formula, train, case["model"], **case["options"], **more)

    if "refuses" in expect:
        with pytest.raises(bh.BetahatError, match=words(expect["refuses"])):
            fitted()
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", bh.BetahatWarning)
        fit = fitted()
    assert re.match(words(expect.get("warns", [])), " ".join(str(w.message) for w in caught))
    check_table(fit, expect, tolerance)
    glance, wanted = fit.glance().row(0, named=True), expect.get("glance", {})
    assert {key: glance[key] for key in wanted} == pytest.approx(wanted, rel=tolerance)
    for term in expect.get("not_finite", []):
        row = fit.tidy().row(fit.terms.index(term), named=True)
        assert not np.isfinite(row["estimate"])
        assert np.isnan(row["p_value"])
    if "with_firth" in expect:
        check_table(fitted(firth=True), expect["with_firth"], tolerance)

    bh.save(fit, tmp_path / "model.json")
    if "saved_file_lacks" in expect:
        assert expect["saved_file_lacks"] not in (tmp_path / "model.json").read_text()
    check_predictions(fit, new, expect, tolerance)
    check_predictions(bh.load(tmp_path / "model.json"), new, expect, tolerance)
    if "same_with_formula" in case:
        with quietly():
            other = fitted(case["same_with_formula"])
        predict = "predict_proba" if hasattr(fit, "classes") else "predict"
        assert_allclose(getattr(other, predict)(new), getattr(fit, predict)(new), rtol=tolerance)
