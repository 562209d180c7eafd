"""betahat export writes a saved model's query."""

from pathlib import Path

import databases
import polars as pl
import pytest

import betahat as bh


@pytest.fixture
def fit(shell):
    fit = bh.logit("default ~ balance + student", "example:default")
    bh.save(fit, "model.json")
    return fit


def test_the_query_scores_as_the_model_does(shell, fit):
    command = "export model.json --table rows --dialect sqlite --keep id,student --threshold 0.2"
    printed = shell(command).out
    shell(f"{command} -o score.sql")
    assert Path("score.sql").read_text(encoding="utf-8") == printed
    new = pl.DataFrame({"id": [1, 2], "balance": [900, 1800], "student": ["No", "No"]})
    scored = databases.in_sqlite(printed, new)
    assert scored.columns[:3] == ["id", "student", "predicted"]
    assert scored["predicted"].to_list() == ["No", "Yes"]
    assert scored["prob_Yes"].to_numpy() == pytest.approx(fit.probability(new), rel=1e-9)


@pytest.mark.parametrize("flags", ["-o model.json", "-o rows.csv", "--dialect oracle -o a.sql"])
def test_a_refusal_writes_nothing(shell, fit, flags):
    assert shell(f"export model.json --table rows {flags}").status == 1
    assert [path.name for path in Path().iterdir()] == ["model.json"]
    assert bh.load("model.json").terms == fit.terms
