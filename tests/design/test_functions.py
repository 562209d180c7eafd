"""The functions of R's formulas, on rows with gaps: R's columns, frozen, replayed and saved."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import design_matrix, in_batches, r_answers

import betahat as bh
from betahat.base.errors import BetahatError, DataError, FormulaError
from betahat.base.levels import label_text
from betahat.design import prepare
from betahat.design.expressions import evaluate
from betahat.formula import parse_expression
from betahat.sources.batch import Batch

pytestmark = pytest.mark.filterwarnings("ignore::betahat.base.errors.BetahatWarning")

R = r_answers("model_matrix")
ROWS = pl.DataFrame(R["untidy"], strict=False).with_columns(pl.col("day").str.to_datetime())


@pytest.mark.parametrize("size", [5, 24])
@pytest.mark.parametrize("formula", R["functions"])
def test_rows_columns_and_levels_match_r(formula, size):
    expected = R["functions"][formula]
    with prepare(formula, in_batches(ROWS, size)) as rows:
        assert rows.reduce_batches(lambda batch: batch.row_numbers().tolist()) == expected["rows"]
        assert rows.census.n_dropped == len(ROWS) - len(expected["rows"])
        assert_allclose(design_matrix(rows).T, expected["columns"], rtol=1e-10, atol=1e-12)
        if expected["levels"]:
            assert list(map(label_text, rows.design.variables[0].levels)) == expected["levels"]


@pytest.mark.parametrize("formula", R["functions"])
def test_a_saved_fit_gives_a_few_rows_the_fitted_values_of_r(formula, tmp_path):
    expected = R["functions"][formula]
    x, used = np.array(expected["columns"], float).T, expected["rows"]
    fitted = np.full(len(ROWS), np.nan)
    fitted[used] = x @ np.linalg.lstsq(x, ROWS["y"].to_numpy()[used])[0]
    bh.save(bh.ols(formula, ROWS), tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    assert_allclose(np.hstack([fit.predict(few) for few in ROWS.iter_slices(3)]), fitted, atol=1e-8)
    # These columns need the training rows, which must be known again with their gaps.
    leverage = fit.augment(ROWS)["hat"].to_numpy()
    assert_allclose(np.nansum(leverage), np.linalg.matrix_rank(x))


def test_a_file_gives_the_same_fit_as_a_frame(tmp_path):
    ROWS.write_csv(tmp_path / "rows.csv")
    formula = "y ~ is.na(m) + month(day) + factor(k, c(10, 1)) + cut(x, 2) + interaction(h, flag)"
    assert_allclose(bh.ols(formula, tmp_path / "rows.csv").coef, bh.ols(formula, ROWS).coef)


def test_values_outside_the_breaks_are_counted():
    outside = int(((ROWS["x"] <= 2) | (ROWS["x"] > 8)).sum())
    cause = rf"missing values \(cut\(x, c\(2, 4, 8\)\): {outside}\)"
    with pytest.warns(bh.BetahatWarning, match=f"Dropped {outside} rows with {cause}"):
        fit = bh.ols("y ~ cut(x, c(2, 4, 8))", ROWS)
    with pytest.warns(bh.BetahatWarning, match=cause):
        fit.predict(ROWS)


def test_a_column_named_pi_is_not_the_constant():
    fit = bh.ols("y ~ I(pi * x)", ROWS.rename({"z": "pi"}))
    assert_allclose(fit.coef, bh.ols("y ~ x:z", ROWS).coef)
    assert list(bh.ols("y ~ I(pi * x)", ROWS).terms) == ["Intercept", "I(pi * x)"]


def test_logic_has_three_values():
    a, b = np.meshgrid([0, np.nan, 1], [0, np.nan, 1])
    batch = Batch({"a": a.ravel(), "b": b.ravel()}, range(9))
    a, b = (np.nan_to_num(side.ravel(), nan=0.5) for side in (a, b))
    answers = {"a & b": np.minimum(a, b), "a | b": np.maximum(a, b), "!a > 0": 1 - a}
    for text, expected in answers.items():
        codes = evaluate(parse_expression(text), batch, {}).codes
        assert_array_equal(np.where(codes < 0, 0.5, codes), expected)


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        ("ifelse(z > -1, log(z), 0)", DataError, r"log\(z\) is undefined in row"),
        ("ifelse(is.na(a), 0, log(a - 5))", DataError, "is undefined in row"),
        ("cut(k, quantile(k))", DataError, "breaks that all differ"),
        ("cut(x, 3, c('low', 'high'))", FormulaError, "3 intervals"),
        ("cut(x, c(20, 30))", DataError, "No rows are left"),
        ("I(x - quantile(x))", FormulaError, "several numbers"),
        ("as.numeric(cut(x, 3))", FormulaError, "labels=FALSE"),
        ("relevel(factor(k), 10)", DataError, 'ref="10"'),
        ("year(x)", FormulaError, "needs dates"),
        ("I(x %in% c('a'))", FormulaError, "without quotes"),
    ],
)
def test_refusals(term, error, message):
    with pytest.raises(error, match=message):
        bh.ols(f"y ~ {term}", ROWS)


COUNTS = ROWS.with_columns(s=pl.col("x").floor(), n=pl.col("x").floor() + pl.col("k"))


@pytest.mark.parametrize(
    "options", [{}, {"model": "logit"}, {"model": "glm", "family": "binomial", "link": "probit"}]
)
def test_successes_and_failures_are_trials(options, tmp_path):
    bh.save(bh.fit("cbind(s, n - s) ~ b + g", COUNTS, **options), tmp_path / "fit.json")
    paired = bh.load(tmp_path / "fit.json")
    totalled = bh.fit("s ~ b + g", COUNTS, trials="n", **options)
    assert paired.model == totalled.model
    assert_allclose(paired.vcov, totalled.vcov)
    assert_allclose(paired.residuals(COUNTS), totalled.residuals(COUNTS))


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("cbind(s, k)", {"model": "ols"}, "only logit"),
        ("cbind(s, k)", {"model": "lda"}, "only logit"),
        ("cbind(s, k)", {"model": "glm", "family": "poisson"}, "only logit"),
        ("cbind(s, k)", {"trials": "n"}, "Leave out trials="),
        ("cbind(s, k - 2)", {}, "not negative"),
    ],
)
def test_successes_and_failures_are_refused_elsewhere(response, options, message):
    with pytest.raises(BetahatError, match=message):
        bh.fit(f"{response} ~ z", COUNTS, **options)


@pytest.mark.parametrize("term", ["floor(k)", "I(k %% 4)", "month(day)"])
def test_a_step_function_has_the_effect_of_one_unit_of_itself(term):
    fit = bh.ols(f"y ~ {term}", ROWS)
    assert_allclose(bh.marginal_effects(fit, ROWS).tidy()["estimate"], fit.coef[1:], rtol=1e-6)


def test_a_filled_value_adds_nothing_to_the_average_slope():
    fit = bh.ols("y ~ ifelse(is.na(a), 0, a) + is.na(a)", ROWS)
    expected = fit.coef[1:] * [ROWS["a"].is_not_null().mean(), 1]
    assert_allclose(bh.marginal_effects(fit, ROWS).tidy()["estimate"], expected, rtol=1e-6)


@pytest.mark.parametrize("response", ["cbind(f, max(f) - f)", "cbind(as.numeric(s), f)"])
def test_successes_and_failures_may_not_learn(response):
    s = pl.Series(["10", "20", "10", "30"], dtype=pl.Enum(["30", "20", "10"]))
    with pytest.raises(bh.BetahatError, match="from that row alone"):
        bh.logit(f"{response} ~ x", pl.DataFrame({"s": s, "f": [1, 2, 3, 4], "x": [1, 2, 3, 5]}))
