"""`--test` holds out the rows that `split` does."""

from pathlib import Path

import pytest

import betahat as bh


@pytest.mark.parametrize(
    ("command", "how"),
    [
        ("fit --time year", {"time": "year"}),
        ("fit --seed 3", {"rng": 3}),
        ("compare -m ols --folds 2 --time year", {"time": "year"}),
    ],
)
def test_the_fit_is_judged_on_the_rows_held_out(shell, command, how):
    train, test = bh.split("example:auto", 0.2, **how)
    expected = bh.evaluate(bh.ols("mpg ~ weight", train), test)
    line = f"{command} 'mpg ~ weight' example:auto --test 0.2"
    assert shell(f"{line} --json").json["test"]["glance"]["rmse"] == expected.metrics["rmse"]
    assert str(expected) in shell(line)[1]


@pytest.mark.parametrize(("flags", "nobs"), [("--lump 5", 20), ("--impute", 20), ("", 15)])
def test_new_levels_are_judged_as_they_would_be_scored(shell, flags, nobs):
    rows = [f"{k % 7},{k},{'ab'[k % 2] if k < 95 else 'new'}\n" for k in range(100)]
    Path("rows.csv").write_text("y,t,g\n" + "".join(rows))
    found = shell(f"fit 'y ~ g' rows.csv --test 0.2 --time t {flags} --json").json
    assert found["test"]["glance"]["nobs"] == nobs


@pytest.mark.parametrize("flags", ["--by origin", "--model quantile --tau 0.1,0.9"])
def test_several_fits_are_refused(shell, flags):
    assert "judges one fit" in shell(f"fit 'mpg ~ weight' example:auto --test 0.2 {flags}").refusal


@pytest.mark.parametrize("what", ["'mpg ~ weight' -m ols", "'I(mpg > 25) ~ weight' -m logit"])
def test_a_comparisons_report_shows_the_test_rows(shell, what):
    assert shell(f"compare {what} example:auto --folds 2 --test 0.2 --report a.html").status == 0
    page = Path("a.html").read_text(encoding="utf-8")
    assert "held-out rows" in page and "refitted to all rows" not in page
