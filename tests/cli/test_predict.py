"""predict copies every row and cell, adds the library's predictions, and harms no file."""

import datetime
import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import betahat as bh
from betahat.base.errors import BetahatWarning
from betahat.sources.originals import side_by_side

TRAINING = {"x": [1, 2, 3, 4, 5, 6], "g": list("ababab"), "y": [3, 14, 4, 18, 11, 22]}


@pytest.fixture(autouse=True)
def model(shell):
    bh.save(bh.ols("y ~ x + g", TRAINING), "m.json")


@pytest.mark.parametrize(
    ("header", "names"), [(",x,g", ["column1", "x", "g"]), (" id , x ,g", ["id", "x", "g"])]
)
def test_parquet_takes_a_file_whose_headings_are_not_its_names(shell, header, names):
    assert shell("predict m.json - -o o.parquet", f"{header}\n0,1.5,a\n1,2,b\n").status == 0
    written = pl.read_parquet("o.parquet")
    assert written.select(names).rows() == [(0, 1.5, "a"), (1, 2, "b")]
    assert written["fitted"].to_list() == pytest.approx([3, 14])


def test_long_whole_classes_stay_apart_beside_a_row_with_no_prediction(shell):
    fit = bh.lda("y ~ x", {"x": [1, 2, 3, 7, 8, 9], "y": [2**60 + k // 3 for k in range(6)]})
    bh.save(fit, "c.json")
    written = [row[2] for row in shell("predict c.json -", "id,x\na,1\nb,9\nc,\n").rows[1:]]
    assert written == [str(2**60), str(2**60 + 1), ""]
    with pytest.warns(BetahatWarning):
        assert fit.predict({"x": [1, 9, None]}).tolist() == [2**60, 2**60 + 1, None]
        added = fit.augment(pl.DataFrame({"x": [1, 9, None]}))
    assert added["predicted"].to_list() == [2**60, 2**60 + 1, None]


def test_cells_stay_as_written_and_incomplete_rows_stay(shell):
    text = ',id,x,g,note,note\n1,007,1.50,a,"p, ""q""\nr",NA\n2,008,,b,,é\n3,1e3,2,b,-,\n'
    rows = shell("predict m.json -", text).rows
    assert [row[:-1] for row in rows] == [
        ["", "id", "x", "g", "note", "note"],
        ["1", "007", "1.50", "a", 'p, "q"\nr', "NA"],
        ["2", "008", "", "b", "", "é"],
        ["3", "1e3", "2", "b", "-", ""],
    ]
    assert [rows[0][-1], rows[2][-1]] == ["fitted", ""]
    assert [float(rows[1][-1]), float(rows[3][-1])] == pytest.approx([3, 14])


@pytest.mark.parametrize("given", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("written", ["out.csv", "out.tsv", "out.parquet"])
def test_many_batches_stay_aligned(shell, given, written):
    rng, n = np.random.default_rng(0), 70_000
    x = pl.Series(rng.uniform(1, 6, n)).scatter(range(0, n, 997), None)
    data = pl.DataFrame({"row": range(n), "x": x, "g": rng.choice(["a", "b"], n)})
    data.write_csv("in.csv")
    data.write_parquet("in.parquet", row_group_size=9_999)
    status, out, err = shell(f"predict m.json {given} -o {written}")
    assert (status, out, "Left 71 rows" in err) == (0, "", True)
    if written.endswith("parquet"):
        found = pl.read_parquet(written)
    else:
        found = pl.read_csv(written, separator="\t" if written.endswith("tsv") else ",")
    assert found.drop("fitted").equals(data)
    with pytest.warns(BetahatWarning, match="71 rows"):
        expected = bh.load("m.json").predict(data)
    np.testing.assert_allclose(found["fitted"], expected, rtol=1e-14)


def test_parquet_keeps_codes_as_text_and_formulas_unmarked(shell):
    shell("predict m.json - -o o.parquet", "zip,id,x,g,f\n007,123456789012345678901,2,a,=1\n")
    assert pl.read_parquet("o.parquet").row(0)[:-1] == (
        "007",
        "123456789012345678901",
        2,
        "a",
        "=1",
    )


def test_typed_columns_survive_and_lists_need_parquet(shell):
    data = pl.DataFrame(
        {"x": [2], "g": ["a"], "day": [datetime.date(2024, 1, 2)], "f": ["=1"], "n": [-1.5]},
        schema_overrides={"f": pl.Categorical},
    )
    data.write_parquet("d.parquet")
    assert shell("predict m.json d.parquet").rows[1][:-1] == ["2", "a", "2024-01-02", "'=1", "-1.5"]
    data[:0].write_parquet("d.parquet")
    assert shell("predict m.json d.parquet").rows == [[*data.columns, "fitted"]]
    data.with_columns(many=[1, 2]).write_parquet("d.parquet")
    assert "'many' holds" in shell("predict m.json d.parquet").refusal
    shell("predict m.json d.parquet -o o.parquet")
    assert pl.read_parquet("o.parquet")["many"].to_list() == [[1, 2]]


def test_formulas_stay_text_and_numbers_stay_numbers(shell):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", " =1", "\tx", "-cmd|x", "-e1"]
    harmless = ["-5", "+3.5", "-1e-3", "-1,5", "-5%", "-$1,200", "a=b", "x-1"]
    pl.DataFrame({"=h": formulas + harmless}).with_columns(x=2, g=pl.lit("a")).write_parquet("d.pq")
    cells = [row[0] for row in shell("predict m.json d.pq").rows]
    assert cells == [*(f"'{text}" for text in ["=h", *formulas]), *harmless]


def test_classes_probabilities_and_thresholds(shell):
    fit = bh.logit("y ~ x", {"x": [1, 2, 3, 4], "y": ["-1", "=a", "-1", "=a"]}, positive="=a")
    bh.save(fit.with_threshold(0.9), "m.json")
    text = "x,id\n4,a\n,b\n"
    headings, first, second = shell("predict m.json -", text).rows
    assert headings == ["x", "id", "predicted", "prob_-1", "prob_=a"]
    assert (first[2], second[2:]) == ("-1", ["", "", ""])
    assert list(map(float, first[3:])) == fit.predict_proba({"x": [4]})[0].tolist()
    assert shell("predict m.json - --threshold 0.5", text).rows[1][2] == "'=a"


def test_a_clash_renames_the_new_column(shell):
    outcome = shell("predict m.json -", "x,g,Fitted,ols_fitted\n2,a,7,8\n")
    assert outcome.rows[0] == ["x", "g", "Fitted", "ols_fitted", "ols2_fitted"]
    assert outcome.rows[1][2:4] == ["7", "8"]
    assert "already has 'fitted'" in outcome.err


def test_other_units_are_warned_of(shell):
    assert "outside the training range" in shell("predict m.json -", "x,g\n" + "900,a\n" * 20).err


@pytest.mark.parametrize("written", ["o.csv", "o.parquet"])
def test_a_late_failure_leaves_the_old_output(shell, written):
    Path("d.csv").write_text("x,g\n" + "2,a\n" * 50_000 + "2,c\n")
    Path(written).write_text("old")
    refusal = shell(f"predict m.json d.csv -o {written}").refusal
    assert "'c'" in refusal and "--unseen 'missing'" in refusal
    assert Path(written).read_text() == "old"
    assert sorted(os.listdir()) == ["d.csv", "m.json", written]
    assert shell("predict m.json d.csv --unseen missing").rows[-1] == ["2", "c", ""]


@pytest.mark.parametrize(
    "arguments",
    ["in/d.csv -o in/../in/d.csv", "'in/*.csv' -o in/d.csv", "in -o link.csv", "in -o m.json"],
)
def test_inputs_are_never_overwritten(shell, arguments):
    os.mkdir("in")
    Path("in/d.csv").write_text("x,g\n2,a\n")
    os.link("in/d.csv", "link.csv")
    assert "would overwrite" in shell(f"predict m.json {arguments}").refusal
    assert Path("in/d.csv").read_text() == "x,g\n2,a\n"
    assert bh.load("m.json").model == "ols"


@pytest.mark.parametrize("name", ["a.dta", "a.SAV", "a.sas7bdat", "a.jsonl", "a.csv.xz", "a.db"])
def test_no_output_replaces_another_kind_of_data_file(shell, name):
    Path("d.csv").write_text("x,g\n2,a\n")
    Path(name).write_text("rows")
    for line in (
        "predict m.json d.csv -o",
        "export m.json -o",
        "fit mpg~year example:auto --report",
    ):
        assert "Choose another name" in shell(f"{line} {name}").refusal
    assert Path(name).read_text() == "rows"


def test_other_mistakes_are_refused(shell):
    Path("d.csv").write_text("x,g\n2,a\n")
    assert "not a betahat model" in shell("predict d.csv m.json").refusal
    assert "writes CSV, TSV or Parquet" in shell("predict m.json d.csv -o o.xlsx").refusal
    assert "--unseen 'drop' is not known" in shell("predict m.json d.csv --unseen drop").refusal
    assert "no column 'g'" in shell("predict m.json -", "x,h\n2,a\n").refusal


@pytest.mark.parametrize("n_values", [2, 4])
def test_rows_that_do_not_pair_up_are_refused(n_values):
    with pytest.raises(bh.BetahatError, match="changed"):
        list(side_by_side([pa.record_batch({"x": [1, 2, 3]})], iter([range(n_values)])))


@pytest.mark.parametrize("flags", ["", "-o o.csv", "-o o.parquet"])
def test_scoring_no_row_fails_and_says_why(shell, flags):
    outcome = shell(f"predict m.json - {flags}", "x,g,id\n,a,1\n,,2\n")
    assert "'x' is missing in 2 rows; 'g' is missing in 1 row" in outcome.refusal
    assert "Warning" not in outcome.err
    assert os.listdir() == ["m.json"]


def test_scoring_no_row_names_the_term_that_has_no_value(shell):
    rows = {"y": [1, 2, 4, 3], "x": [1, 2, 3, 4]}
    bh.save(bh.ols("y ~ cut(x, c(0, 2, 4))", rows), "cut.json")
    refusal = shell("predict cut.json -", "x\n7\n8\n").refusal
    assert "'cut(x, c(0, 2, 4))' is missing in 2 rows. Check" in refusal


def test_scoring_only_new_levels_fails(shell):
    refusal = shell("predict m.json - --unseen missing", "x,g\n2,c\n3,d\n").refusal
    assert "2 rows had a new level of 'g'" in refusal


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["2.10", "2.1"], None),
        (["1", "NA"], None),
        (["3", "3.0"], None),
        (["$5", "6%"], None),
        (["0.1234567890123456789", "1"], None),
        (["3.0", "-0.25"], [3, -0.25]),
        (["1e-05", ""], [1e-5, None]),
    ],
)
def test_an_unused_column_becomes_numbers_only_if_nothing_is_lost(shell, cells, kept):
    shell("predict m.json - -o o.parquet", "x,g,u\n2.50,a,{}\nNA,b,{}\n".format(*cells))
    found = pl.read_parquet("o.parquet")
    assert (found["x"].to_list(), found["u"].to_list()) == ([2.5, None], kept or cells)


def test_unused_periods_and_categories_stay_so(shell):
    quarters = pd.PeriodIndex(["2024Q1", None], freq="Q")
    data = pd.DataFrame({"x": 2, "g": "a", "q": quarters, "c": pd.Categorical(["z", "b"])})
    data.to_parquet("d.parquet")
    assert [row[2] for row in shell("predict m.json d.parquet").rows] == ["q", "2024Q1", ""]
    shell("predict m.json d.parquet -o o.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("o.parquet").drop(columns="fitted"), data)


@pytest.mark.parametrize(
    ("arguments", "refused"),
    [
        ("in -o in/new.csv", True),
        ("in -o link/sub/new.csv", True),
        ("'in/*.csv' -o in/new.csv", True),
        ("'i*' -o in/sub/new.csv", True),
        ("'in/**/*.csv' -o in/sub/new.csv", True),
        ("'in/*.csv' -o in/new.tsv", False),
        ("'in/*.csv' -o in/sub/new.csv", False),
        ("in/d.csv -o in/new.csv", False),
        ("in -o in/_new.csv", False),
        ("in -o new.csv", False),
    ],
)
def test_scores_never_join_the_data(shell, arguments, refused):
    os.makedirs("in/sub")
    os.symlink("in", "link")
    Path("in/d.csv").write_text("x,g\n2,a\n")
    outcome = shell(f"predict m.json {arguments}")
    assert (outcome.status, "read twice" in outcome.err) == (refused, refused)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="no /dev/fd")
def test_a_descriptor_is_written_to_and_its_file_not_replaced(shell):
    with open("log.txt", "ab", buffering=0) as log:
        log.write(b"before\n")
        os.symlink(f"/dev/fd/{log.fileno()}", "out")  # as /dev/stdout is
        assert shell("predict m.json - -o out", "x,g\n2,a\n").status == 0
        log.write(b"after\n")
    before, heading, _, after = Path("log.txt").read_text().splitlines()
    assert (before, heading, after) == ("before", "x,g,fitted", "after")


@pytest.mark.parametrize("content", ["x,y\n1,2\n", '{"x": [1, 2]}', "PAR1"])
def test_save_overwrites_only_a_model(shell, content):
    Path("other.dat").write_text(content)
    assert "not a saved model" in shell("fit mpg~year example:auto --save other.dat").refusal
    assert Path("other.dat").read_text() == content
    assert shell("fit mpg~year example:auto --save m.json").status == 0
    assert bh.load("m.json").formula.startswith("mpg")


def test_blank_rows_are_counted_once(shell):
    outcome = shell("predict m.json -", "x,g\n,a\n2,b\n")
    assert (outcome.status, outcome.err.count("Warning"), "1 row" in outcome.err) == (0, 1, True)


def test_times_in_a_zone_that_does_not_exist_are_copied_in_utc(shell):
    from pyarrow import parquet

    times = pa.array([0], pa.timestamp("ms", "Mars/Olympus"))
    parquet.write_table(pa.table({"x": [1], "g": ["a"], "t": times}), "new.parquet")
    assert shell("predict m.json new.parquet").rows[1][2].startswith("1970-01-01T00:00:00")
    copied = bh.load("m.json").augment("new.parquet")["t"][0]
    assert copied == datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    nested = pa.ListArray.from_arrays([0, 1], times)
    parquet.write_table(pa.table({"x": [1], "g": ["a"], "t": nested}), "new.parquet")
    assert "Correct any time zone" in shell("predict m.json new.parquet").refusal


@pytest.mark.parametrize("response", ["mpg", "mpg > 25"])
def test_the_population_needs_no_groups(shell, response):
    fit = bh.fit(f"{response} ~ weight + (1 | year)", "example:auto")
    bh.save(fit, "mixed.json")
    Path("new.csv").write_text("weight\n2000\n3000\n")
    shell("predict mixed.json new.csv --population -o scored.csv")
    scored = pl.read_csv("scored.csv")
    found = scored["prob_True" if ">" in response else "fitted"]
    assert found.to_list() == pytest.approx(fit.predict("new.csv", population=True))


@pytest.mark.parametrize("written", ["out.csv", "out.parquet"])
def test_keep_chooses_the_columns_copied(shell, written):
    Path("in.csv").write_text('id,"a,b",x,g,fitted\nk7,1,1.5,a,0\n')
    read = pl.read_csv if written.endswith("csv") else pl.read_parquet
    for flags, names in {"--keep g,id --keep a,b": ["g", "id", "a,b"], "--keep ''": []}.items():
        assert shell(f"predict m.json in.csv -o {written} {flags}") == (0, "", "")
        assert read(written).columns == [*names, "fitted"]
        assert read(written)["fitted"].to_list() == pytest.approx([3])
    assert "no column 'idd'" in shell("predict m.json in.csv --keep idd").refusal


def test_strict_passes_a_healthy_file_and_writes_nothing_of_another(shell):
    rows = [f"{k % 7},{k % 20}%,{'' if k % 10 == 0 else k % 9},{'ab'[k % 2]}\n" for k in range(200)]
    text = "Loans\n\ny,rate,x,g\n" + "".join(rows)
    Path("train.csv").write_text(text)
    assert shell('fit "y ~ rate + x + g" train.csv --impute --save i.json').status == 0
    healthy = shell("predict i.json train.csv --strict")
    assert (len(healthy.rows), healthy.err) == (201, "")
    Path("new.csv").write_text(text + "1,5%,1,z\n")
    Path("out.csv").write_text("earlier")
    for flags in ("", "-o out.csv"):
        assert (
            "'z'. They were scored as" in shell(f"predict i.json new.csv --strict {flags}").refusal
        )
    assert Path("out.csv").read_text() == "earlier"
    assert shell("predict i.json new.csv").err.count("Warning") == 1


def test_strict_passes_as_many_pooled_labels_as_training_had(shell):
    rows = "".join(f"{k % 7},{'ab'[k % 2] if k % 20 else k}x\n" for k in range(200))
    Path("train.csv").write_text(f"y,g\n{rows}")
    assert shell("fit y~g train.csv --lump 5 --save l.json").status == 0
    assert len(shell("predict l.json train.csv --strict").rows) == 201
    assert "count as unseen" in shell("predict l.json train.csv --unseen error").refusal
    assert "'z'" in shell("predict l.json - --strict", f"y,g\n{rows}" + "1,z\n" * 50).refusal


def test_strict_takes_chosen_rows(shell):
    assert shell('fit "mpg ~ weight" example:auto --save w.json').status == 0
    chosen = shell('predict w.json example:auto --where "weight > 5000" --strict')
    assert (chosen.status, len(chosen.rows), chosen.err) == (0, 2, "")


@pytest.mark.parametrize("flag", ["--strict", "--unseen error"])
def test_a_new_group_of_a_random_term_is_refused_on_request(shell, flag):
    bh.save(bh.mixed("y ~ x + (1 | g)", TRAINING), "m.json")
    known, new = "x,g\n2,a\n", "x,g\n2,a\n3,c\n"
    assert shell(f"predict m.json - {flag}", known).rows == shell("predict m.json -", new).rows[:2]
    refusal = shell(f"predict m.json - {flag} -o o.csv", new).refusal
    assert "level 'c' in row 2" in refusal and f"leave {flag.split()[0]}" in refusal
    assert not Path("o.csv").exists()
    assert len(shell(f"predict m.json - {flag} --population", new).rows) == 3
