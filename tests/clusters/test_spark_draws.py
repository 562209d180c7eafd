"""The invariance suite's draws on Spark."""

import pytest
from invariance import draws, runs


@pytest.mark.parametrize(
    "draw", [draw for draw in draws.covering() if draw.source == "spark"], ids=draws.describe
)
def test_both_runs_give_one_answer(draw, spark, spark_classic, tmp_path):
    runs.require_one_answer(draw, tmp_path, lambda: spark)
    assert spark_classic.holds_nothing()
