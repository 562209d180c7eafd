"""Stata, SPSS and SAS files."""

import datetime as dt
import io
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.sources import as_source, stat_files, with_columns

pyreadstat = pytest.importorskip("pyreadstat")

WRITERS = {
    "dta": pyreadstat.write_dta,
    "old dta": lambda frame, path: pyreadstat.write_dta(frame, path, version=10),
    "sav": pyreadstat.write_sav,
    "zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "por": pyreadstat.write_por,
    "xpt": pyreadstat.write_xport,
}
REGIONS = {1: "south", 2: "north", 3: "east", 4: "unused"}


@pytest.fixture
def frame():
    rng, n = np.random.default_rng(1), 100
    return pd.DataFrame(
        {
            "y": rng.normal(size=n).round(3),
            "age": rng.integers(20, 70, n).astype(float),
            "region": rng.integers(1, 4, n).astype(float),
            "word": rng.choice(["p", "qq"], n),
            "day": [dt.date(2024, 1, 1) + dt.timedelta(int(d)) for d in rng.integers(0, 99, n)],
        }
    )


def column(data, name):
    return with_columns(as_source(data), {})[name].to_list()


@pytest.mark.parametrize("cells", [35, 100, 1 << 20])
@pytest.mark.parametrize("form", WRITERS)
def test_a_file_gives_the_fit_of_its_frame(frame, form, cells, tmp_path, monkeypatch):
    monkeypatch.setattr(stat_files, "CHUNK_CELLS", cells)
    path, formula = tmp_path / "rows", "y ~ age + word + day"
    WRITERS[form](frame, str(path))
    expected = bh.ols(formula, frame).predict(frame)
    for data in (path, bh.source(io.BytesIO(path.read_bytes()))):
        assert_allclose(bh.ols(formula, data).predict(data), expected, rtol=1e-8)
    assert column(path, "DAY" if form == "por" else "day") == list(frame["day"])


@pytest.mark.parametrize("form", ["dta", "sav"])
def test_value_labels_are_levels_in_the_order_of_their_codes(frame, form, tmp_path):
    path = str(tmp_path / "rows")
    WRITERS[form](frame, path, variable_value_labels={"region": REGIONS})
    fit = bh.ols("y ~ region", path)
    assert list(fit.tidy()["term"]) == ["Intercept", "region[north]", "region[east]"]
    assert_allclose(fit.predict(path), frame.groupby("region")["y"].transform("mean"))
    north = bh.source(path, where='region == "north"')
    assert column(north, "y") == list(frame["y"][frame["region"] == 2])


@pytest.mark.parametrize("measure", ["ordinal", "nominal"])
def test_spss_says_whether_levels_are_ordered(frame, measure, tmp_path):
    path, labels = str(tmp_path / "rows"), {"region": REGIONS}
    pyreadstat.write_sav(
        frame, path, variable_value_labels=labels, variable_measure={"region": measure}
    )
    with as_source(path).open(["region"]) as table:
        assert table.fields["region"].ordered == (measure == "ordinal")


def test_declared_missing_codes_are_missing(frame, tmp_path):
    path = str(tmp_path / "rows")
    frame.loc[:69, "age"], frame.loc[0, "word"] = -5, ""
    pyreadstat.write_sav(frame, path, missing_ranges={"age": [{"lo": -9, "hi": -1}]})
    assert column(path, "age") == [None] * 70 + list(frame["age"][70:])
    assert column(path, "word")[0] is None
    tagged = pd.DataFrame({"x": np.array([1.0, "a", 2.0], object)})
    labels = {"x": {1: "one", 2: "two", "a": "refused"}}
    pyreadstat.write_dta(
        tagged, path, missing_user_values={"x": ["a"]}, variable_value_labels=labels
    )
    assert column(path, "x") == ["one", None, "two"]


@pytest.mark.parametrize(
    ("code", "label", "read"),
    [
        (99, "Refused", None),
        (70, "Don't know", None),
        (-1, "keine Angabe", None),
        (999, "weiß nicht", None),
        (99, "99 or older", 99),
        (0, "newborn", 0),
    ],
)
def test_numbers_with_a_few_labels_stay_numbers(frame, code, label, read, tmp_path):
    path = str(tmp_path / "rows")
    frame.loc[99, "age"] = code
    pyreadstat.write_sav(frame, path, variable_value_labels={"age": {code: label}})
    assert column(path, "age") == [*frame["age"][:99], read]
    assert column(bh.source(path, missing=[]), "age")[-1] == code
    with as_source(path).open(["age"]) as table:
        assert any(label in note for note in table.notes) == (read is None)


def test_new_rows_are_read_as_the_model_was_fitted(frame, tmp_path):
    old, new, labels = str(tmp_path / "old"), str(tmp_path / "new"), {"age": {20: "youngest"}}
    pyreadstat.write_sav(frame, old, variable_value_labels=labels)
    pyreadstat.write_sav(frame[:1].assign(age=20.0), new, variable_value_labels=labels)
    fit = bh.ols("y ~ age", old)
    assert_allclose(fit.predict(new), fit.predict({"age": 20}))


def test_a_model_remembers_the_missing_codes_it_was_given(frame, tmp_path):
    path = str(tmp_path / "rows")
    frame.loc[0, "age"] = -999
    pyreadstat.write_dta(frame, path)
    with pytest.warns(bh.BetahatWarning, match="1 row"):
        predicted = bh.ols("y ~ age", bh.source(path, missing=-999)).predict(path)
    assert np.flatnonzero(np.isnan(predicted)).tolist() == [0]


def test_a_cut_file_and_a_lacking_extra_are_refused(frame, tmp_path, monkeypatch):
    path = tmp_path / "rows.dta"
    pyreadstat.write_dta(frame, str(path))
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(bh.BetahatError, match="cannot be read"):
        bh.ols("y ~ age", path)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(bh.BetahatError, match=r"betahat\[stats\]"):
        bh.ols("y ~ age", path)
