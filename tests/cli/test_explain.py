"""predict --reasons and show --rating-table give what the library does."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


@pytest.mark.parametrize(
    ("model", "formula", "direction", "written"),
    [
        ("logit", "I(mpg > 25) ~ weight + C(origin)", "up", "out.csv"),
        ("ols", "log(mpg) ~ weight + year | origin", "down", "out.parquet"),
        ("ordinal", "origin ~ weight + year", "up", "out.csv"),
    ],
)
def test_reasons_stand_beside_the_link(shell, model, formula, direction, written):
    fit = bh.fit(formula, "example:auto", model)
    bh.save(fit, "m.json")
    new = bh.example("auto")[::9].with_columns(weight=pl.when(pl.col("year") > 70).then("weight"))
    new.write_csv("new.csv")
    command = f"predict m.json new.csv --reasons 2 --direction {direction} -o {written}"
    assert shell(command).status == 0
    found = (pl.read_csv if written.endswith("csv") else pl.read_parquet)(written)
    expected = fit.reasons(new, 2, direction=direction)
    assert_frame_equal(found.select(expected.columns), expected)
    assert found["link"].to_numpy() == pytest.approx(fit.predict(new, scale="link"), nan_ok=True)


def test_a_rating_table_is_shown_as_text_or_json(shell):
    fit = bh.logit("default ~ balance + student", "example:default")
    bh.save(fit, "m.json")
    shown = shell("show m.json --rating-table --json").json["rating_table"]
    assert shown == fit.rating_table().to_dicts()
    *words, relativity, n_rows = shell("show m.json --rating-table").out.splitlines()[-1].split()
    assert (words[:2], n_rows) == (["student", "Yes"], "2944")
    assert float(relativity) == pytest.approx(shown[-1]["relativity"], rel=1e-3)


@pytest.mark.parametrize(
    "command", ["predict m.json example:auto --reasons 1", "show m.json --rating-table"]
)
def test_a_model_without_one_equation_is_refused(shell, command):
    bh.save(bh.qda("C(origin) ~ weight", "example:auto"), "m.json")
    assert "coefficients" in shell(command).refusal
    bh.save(bh.ols("mpg ~ weight", "example:auto", by="origin"), "m.json")
    assert "one for each group" in shell(command).refusal
