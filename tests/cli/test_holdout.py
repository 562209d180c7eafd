"""`--test` holds out the rows that `split` does."""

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
