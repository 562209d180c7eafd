"""Stata, SPSS and SAS files."""

import datetime as dt
import io
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base import tuning
from betahat.sources import as_source, with_columns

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
    monkeypatch.setattr(tuning, "STAT_FILE_CHUNK_CELLS", cells)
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


COUNTIES = {10: "Washington", 20: "Washington", 30: "Adams", 40: "Clay"}


@pytest.fixture(params=["dta", "sav"])
def counties(request, tmp_path):
    """A file with labelled codes, and the frame of those codes."""
    rng = np.random.default_rng(2)
    codes = pd.DataFrame({"y": rng.normal(size=80), "c": rng.choice([10.0, 20, 30, 40], 80)})
    codes.loc[0, "c"] = np.nan
    WRITERS[request.param](codes, str(tmp_path / "rows"), variable_value_labels={"c": COUNTIES})
    return tmp_path / "rows", codes


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("c != 30", [10, 20, 40]),
        ("c < 30", [10, 20]),
        ("c %in% c(10, 40)", [10, 40]),
        ('c %in% c(10, "Clay")', [10, 40]),
        ('c == "Washington"', [10, 20]),
        ('c == "Washington (20)"', [20]),
        ("as.numeric(c) / 10 == 3", [30]),
        ("as.numeric(factor(c)) == 3", [30]),
        ("c > y + 25", [30, 40]),
    ],
)
def test_a_number_in_a_condition_is_the_code(counties, condition, kept):
    path, codes = counties
    assert column(bh.source(path, where=condition), "y") == list(codes["y"][codes["c"].isin(kept)])


def test_arithmetic_on_labelled_codes_names_the_way_to_them(counties):
    with pytest.raises(bh.BetahatError, match=r"labelled codes.*as\.numeric\(c\)"):
        bh.ols("y ~ log(c)", counties[0])


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("impute", [False, True])
@pytest.mark.parametrize(
    ("terms", "on_codes"),
    [
        ("c", "C(c)"),
        ("C(c, ref=30)", "C(c, ref=30)"),
        ("factor(c, levels=c(40, 30, 20, 10))", "factor(c, levels=c(40, 30, 20, 10))"),
        ("as.numeric(c)", "c"),
        ("1 | c", "1 | c"),
    ],
)
def test_a_saved_model_scores_codes_and_labels_alike(counties, terms, on_codes, impute, tmp_path):
    path, codes = counties
    bh.save(bh.ols(f"y ~ {terms}", path, impute=impute), tmp_path / "model")
    fit, plain = bh.load(tmp_path / "model"), bh.ols(f"y ~ {on_codes}", codes, impute=impute)
    assert_allclose(fit.coef, plain.coef)
    codes.to_csv(tmp_path / "codes.csv", index=False)
    for rows in (path, codes, tmp_path / "codes.csv", {"c": column(path, "c")}):
        assert_allclose(fit.predict(rows), plain.predict(codes))
    assert_allclose(fit.predict({"c": "Adams"}), plain.predict({"c": 30}))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_codes_serve_in_terms_means_and_options(counties):
    path, codes = counties
    fit = bh.ols("y ~ c", path)
    assert list(fit.terms[1:]) == ["c[Washington (20)]", "c[Adams]", "c[Clay]"]
    for rows in (path, codes):
        means = bh.means(fit, rows, "c").tidy()["estimate"]
        assert_allclose(means, codes.groupby("c")["y"].mean())
    fit = bh.ols('y ~ I(c > 15) + I(c == "Clay")', path)
    expected = bh.ols("y ~ I(c > 15) + I(c == 40)", codes).predict(codes)
    for rows in (path, codes, {"c": column(path, "c")}):
        assert_allclose(fit.predict(rows), expected)
    with pytest.raises(bh.BetahatError, match="meets 'Elsewhere'"):
        fit.predict({"c": "Elsewhere"})


@pytest.mark.parametrize(
    ("labels", "like"),
    [({1: "Süd", 2: "Nord"}, ["south", "north"]), ({1: "east", 2: "north"}, ["east", "north"])],
)
def test_another_file_is_matched_by_code_unless_it_was_renumbered(frame, labels, like, tmp_path):
    old, new = str(tmp_path / "old"), str(tmp_path / "new")
    pyreadstat.write_dta(frame, old, variable_value_labels={"region": REGIONS})
    rows = pd.DataFrame({"region": [1.0, 2]})
    pyreadstat.write_dta(rows, new, variable_value_labels={"region": labels})
    fit = bh.ols("y ~ region", old)
    assert_allclose(fit.predict(new), fit.predict({"region": like}))


@pytest.mark.parametrize(
    ("labels", "dropped"),
    [
        ({1: "declined a lot", 7: "grew a lot"}, []),
        ({1: "not sure", 7: "certain"}, []),
        ({1: "all gone", 7: "no teeth missing"}, []),
        ({1: "refused all treatment"}, []),
        ({1: "never", 7: "Don't know / not sure"}, [7]),
        ({1: "never", 6: "always", 7: "not sure"}, [7]),
    ],
)
def test_the_end_of_a_scale_is_a_value(labels, dropped, tmp_path):
    path, scale = str(tmp_path / "rows"), [1.0, 2, 3, 4, 5, 6, 7]
    pyreadstat.write_sav(pd.DataFrame({"v": scale}), path, variable_value_labels={"v": labels})
    assert column(path, "v") == [None if value in dropped else value for value in scale]


NOON = dt.datetime(2020, 1, 1, 12)
SINCE_1960, SINCE_1582 = (NOON - dt.datetime(*day) for day in [(1960, 1, 1), (1582, 10, 14)])


@pytest.mark.parametrize(
    ("form", "displays", "stored", "read"),
    [
        ("dta", ["%td", "%tdDD/NN/CCYY", "%-tdMon_CCYY", "%dD_m_Y"], SINCE_1960.days, NOON.date()),
        ("dta", ["%tc", "%tcHH:MM", "%tcDDmonCCYY"], SINCE_1960.total_seconds() * 1000, NOON),
        ("dta", ["%tm", "%ty", "%9.0g"], 720, 720),
        ("sav", ["DATETIME20", "ADATE10", "MOYR8", "QYR8"], SINCE_1582.total_seconds(), NOON),
        ("sav", ["TIME8", "DTIME11"], 180_000, dt.timedelta(hours=50)),
        ("xpt", ["DATE9.", "MONYY7.", "YYQ6.", "WORDDATE18."], SINCE_1960.days, NOON.date()),
        ("xpt", ["DATETIME20.", "DTDATE9."], SINCE_1960.total_seconds(), NOON),
        ("xpt", ["TIME8.", "MMSS5."], 180_000, dt.timedelta(hours=50)),
    ],
)
def test_times_do_not_depend_on_their_display(form, displays, stored, read, tmp_path):
    path, rows = str(tmp_path / "rows"), pd.DataFrame({"t": [np.nan, stored], "y": 1.0})
    for display in displays:
        WRITERS[form](rows, path, variable_format={"t": display})
        assert column(path, "t") == [None, read], display


def test_types_come_from_the_header(frame, tmp_path):
    rows = pd.DataFrame({"dose": np.float32([0.1, 0.2, 0.3]), "note": "", "y": [1.0, 2, 4]})
    rows.to_stata(path := tmp_path / "rows.dta", write_index=False)
    with as_source(path).open(["dose", "note"]) as table:
        assert table.fields["dose"].single and table.fields["note"].kind == "text"
    assert column(bh.source(path, where="dose <= 0.2"), "y") == [1, 2]
    assert column(bh.source(path, missing=0.2), "dose")[1] is None
    assert column(bh.source(path, text="dose"), "dose") == ["0.1", "0.2", "0.3"]
    assert column(path, "note") == [None] * 3


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_must_be_one_whole_table(frame, version, tmp_path):
    path = tmp_path / "rows.xpt"
    pyreadstat.write_xport(frame[["y", "age", "region"]], str(path), file_format_version=version)
    whole = path.read_bytes()
    for damaged, why in [
        (whole[:-7], "cut"),
        (whole[:-80], "cut"),
        (whole + whole[240:], "2 tables"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(bh.BetahatError, match=why):
            bh.ols("y ~ age", path)


@pytest.mark.parametrize("encoding", ["latin-1", "mac_roman", "euc_jp"])
@pytest.mark.parametrize("form", ["xpt", "sav", "dta"])
def test_text_is_decoded_by_pythons_codecs(frame, form, encoding, tmp_path):
    path, word = tmp_path / "rows", "§§".encode(encoding)
    WRITERS[form](frame.assign(word="Q" * len(word)), str(path))
    path.write_bytes(path.read_bytes().replace(b"Q" * len(word), word))
    assert set(column(bh.source(path, encoding=encoding), "word")) == {"§§"}
    with pytest.raises(bh.BetahatError, match="encoding="):
        column(path, "word")


def test_only_the_labels_in_use_must_be_decoded(frame, tmp_path):
    path = tmp_path / "rows"
    pyreadstat.write_xport(frame, str(path), column_labels={"y": "QQg/L"})
    path.write_bytes(path.read_bytes().replace(b"QQg", b" \xb5g"))
    assert bh.ols("y ~ word", path).nobs == 100
    labels = {"region": {1: "aQQQ", 2: "b", 3: "c"}}
    pyreadstat.write_dta(frame, str(path), version=10, variable_value_labels=labels)
    path.write_bytes(path.read_bytes().replace(b"QQQ", "\u201d".encode()))
    assert bh.ols("y ~ word", path).nobs == 100
    with pytest.raises(bh.BetahatError, match="encoding='utf-8'"):
        bh.ols("y ~ region", path)
    assert "a\u201d" in column(bh.source(path, encoding="utf-8"), "region")


def test_a_model_file_leaves_out_the_labels_that_no_row_had(frame, tmp_path):
    path = str(tmp_path / "rows")
    pyreadstat.write_dta(frame, path, variable_value_labels={"region": REGIONS})
    bh.save(bh.ols("y ~ region", path), tmp_path / "model")
    assert '"unused"' not in (tmp_path / "model").read_text()


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_a_model_of_partly_labelled_numbers_scores_codes_and_labels(frame, tmp_path):
    path, labels = str(tmp_path / "rows"), {"age": {20: "youngest", 99: "Refused"}}
    frame.loc[0, "age"] = 99
    pyreadstat.write_sav(frame, path, variable_value_labels=labels)
    bh.save(bh.ols("y ~ age", path), tmp_path / "model")
    fit, line = bh.load(tmp_path / "model"), np.polyfit(frame["age"][1:], frame["y"][1:], 1)
    for ages in ([20, 99, 35], pd.Categorical(["youngest", "Refused", 35.0])):
        assert_allclose(fit.predict({"age": ages}), np.polyval(line, [20, np.nan, 35]))
    assert_allclose(fit.predict(bh.source(path, missing=[]))[0], np.polyval(line, 99))
    with pytest.raises(bh.BetahatError, match="'oldest', which is none of their labels"):
        fit.predict({"age": "oldest"})


def test_codes_may_be_text(frame, tmp_path):
    path, labels = str(tmp_path / "rows"), {"word": {"p": "pea", "qq": "queue"}}
    pyreadstat.write_sav(frame, path, variable_value_labels=labels)
    means = frame.groupby("word")["y"].transform("mean")
    assert_allclose(bh.ols("y ~ word", path).predict(frame), means)
    assert_allclose(bh.ols("y ~ word", frame).predict(path), means)
    assert set(column(bh.source(path, where='word == "p"'), "word")) == {"pea"}


@pytest.mark.parametrize(
    ("values", "labels", "dropped"),
    [
        (range(7), {-1: "Item not applicable", -8: "Don't know"}, [-1, -8]),
        (range(7), {-1: "Refused to respond", 7: "seven or more"}, [-1]),
        (range(7), {-1: "Not eligible", 7: "7 or more"}, [-1]),
        (range(1, 7), {0: "Question not asked", 7: "every day"}, [0]),
        (range(18, 90), {998: "Missing age", 999: "Not eligible"}, [998, 999]),
        (range(18, 98), {98: "Refused to respond"}, [98]),
        (range(5), {-1: "against", 5: "in favour"}, []),
        (range(-2, 3), {-3: "declined a lot", 3: "grew a lot"}, []),
    ],
)
def test_a_code_for_no_answer_may_lie_next_to_the_values(values, labels, dropped, tmp_path):
    path, codes = str(tmp_path / "rows"), [*map(float, values), *labels]
    pyreadstat.write_sav(pd.DataFrame({"v": codes}), path, variable_value_labels={"v": labels})
    assert column(path, "v") == [None if code in dropped else code for code in codes]
