"""`betahat describe` shows how each column is read."""

from pathlib import Path

import polars as pl
import pytest

from betahat.base import limits, tuning

HOUSES = (
    "Sales\n\n"
    "area;sold;town;new;size\n"
    "103,9;13.01.2024;Bern;true;1\n"
    "NA;02.03.2024;Chur;false;about 2\n"
    "76,1;;Bern;;3\n"
)


def by_column(outcome):
    return {row.pop("column"): tuple(row.values()) for row in outcome.json["tidy"]}


def test_each_column_has_its_type_gaps_and_values(shell):
    found = shell("describe - --json", HOUSES)
    assert by_column(found) == {
        "area": ("number", 1, 76.1, 103.9, None),
        "sold": ("date", 1, "2024-01-13", "2024-03-02", None),
        "town": ("text", 0, None, None, {"Bern": 2, "Chur": 1}),
        "new": ("boolean", 1, None, None, {"False": 1, "True": 1}),
        "size": ("refused", None, None, None, None),
    }
    assert found.json["nobs"] == 3
    assert "'about 2'" in found.json["notes"][0]
    printed = shell("describe -", HOUSES).out
    for words in ("3 rows of 5", "76.1 to 103.9", "2 levels: Bern (2), Chur (1)", "Skipped"):
        assert words in printed


def test_it_takes_the_flags_of_other_commands(shell):
    found = shell(
        """describe - --json --missing 'about 2' --missing NA --where 'town == "Bern"'""", HOUSES
    )
    assert found.json["nobs"] == 2
    assert by_column(found)["size"] == ("number", 0, 1, 3, None)


@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ndjson"])
def test_pieces_add_up(shell, monkeypatch, writer):
    for name, size in {"CSV_CHUNK_BYTES": 8192, "SPOOL_PART_BYTES": 8192, "BATCH_ROWS": 50}.items():
        monkeypatch.setattr(tuning, name, size)
    monkeypatch.setattr(limits, "DESCRIBED_LEVELS", 100)
    k = pl.int_range(5000)
    rows = pl.select(
        x=pl.when(k > 999).then(k - 2000),
        g=pl.when(k < 4990).then(pl.lit("a")).otherwise(pl.lit("b")),
        id=pl.format("row{}", k),
    )
    getattr(rows, writer)("rows")
    assert by_column(shell("describe rows --json")) == {
        "x": ("number", 1000, -1000, 2999, None),
        "g": ("text", 0, None, None, {"a": 4990, "b": 10}),
        "id": ("text", 0, None, None, None),
    }
    assert "over 100 levels" in shell("describe rows").out


def test_unusable_and_empty_columns_hide_no_others(shell):
    pl.DataFrame({"tags": [[1], [2, 3]], "x": [1.5, float("inf")], "e": None}).write_parquet("t")
    found = by_column(shell("describe t --json"))
    assert (found["tags"][0], found["x"][2], found["e"][0]) == ("refused", 1.5, "empty")
    assert "1.5 to inf" in shell("describe t").out


def test_it_says_what_a_model_would_refuse_or_leave_out(shell):
    notes = " ".join(shell("describe - --json", ",town\n1,Bern\n2,BERN\n3,Chur\n").json["notes"])
    assert "differ only in letter case" in notes
    assert "Left out of `y ~ .`" in notes


def test_a_fault_of_the_whole_file_is_refused(shell):
    Path("t.csv").write_text("a,b\n" + "1,2\n" * 9 + "1,2,a\n" + "1,2\n" * 9)
    assert "11" in shell("describe t.csv").refusal


def test_every_column_is_printed(shell):
    pl.DataFrame({f"v{j}": [1, 2] for j in range(250)}).write_csv("wide.csv")
    assert shell("describe wide.csv").out.count("1 to 2") == 250
