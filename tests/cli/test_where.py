"""`--where` on each command that reads data."""

import polars as pl
from numpy.testing import assert_allclose

import betahat as bh


def test_every_command_uses_only_the_rows_kept(shell):
    market, formula = bh.example("smarket"), "Direction ~ Lag1"
    market.write_csv("market.csv")
    early, late = market.filter(pl.col("Year") < 2005), market.filter(pl.col("Year") == 2005)
    fitted = shell(f'fit "{formula}" market.csv --where "Year < 2005" --save m.json --json').json
    assert fitted["glance"]["nobs"] == len(early)
    judged = shell('evaluate m.json market.csv --where "Year == 2005" --json').json
    assert judged["glance"]["nobs"] == len(late)
    compared = shell(f'compare "{formula}" market.csv -m lda --where "Year == 2005" --json').json
    assert compared["glance"] == bh.compare(formula, late, ["lda"]).results["lda"].metrics
    for path, read in (("out.csv", pl.read_csv), ("out.parquet", pl.read_parquet)):
        assert (
            shell(f'predict m.json - --where "Year == 2005" -o {path}', market.write_csv()).status
            == 0
        )
        scored = read(path)
        assert scored["Today"].to_list() == late["Today"].to_list()
        assert_allclose(scored[:, -1], bh.logit(formula, early).probability(late))


def test_a_condition_that_leaves_no_rows_is_refused(shell):
    assert "No row is left" in shell('fit "mpg ~ year" example:auto --where "year > 99"').refusal
