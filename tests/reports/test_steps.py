"""Which predictors a report speaks of, on what steps, and what it says of factors."""

import base64
import re

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from support import quietly

import betahat as bh
from betahat.reports.meanings import TIED
from betahat.reports.sections import estimates


def sentences(fit, data):
    return estimates(fit._model, data).points


def figure(pattern, words):
    found = re.search(pattern, words)
    assert found, words
    return float(found[1].replace("−", "-").replace(",", ""))


def curves(report):
    return re.findall(r'alt="[A-Z][^"]*: (?:y|Probability of y = True) against (\w+)"', report.html)


@pytest.mark.parametrize(
    "term", ["weight", "I(weight/1000)", "I(3 - 2*weight)", "scale(weight)", "center(weight/7)"]
)
def test_a_line_in_a_column_is_said_in_that_columns_units(term):
    auto = bh.example("auto")
    fit = bh.ols(f"mpg ~ {term}", auto)
    ((_, words),) = sentences(fit, auto)
    step = figure(r"An increase of (\S+) in weight goes", words)
    assert step == pytest.approx(auto["weight"].std(), rel=0.01)
    change = np.diff(fit.predict({"weight": [2000, 2000 + step]}))[0]
    assert figure(r"difference of (\S+) in mpg", words) == pytest.approx(change, rel=0.005)
    assert figure(r"interval (\S+) to", words) < change < figure(r" to (\S+)\)", words)


@pytest.mark.parametrize("term", ["log(weight)", "log(weight, 2)", "log10(weight/1000)"])
@pytest.mark.parametrize(("response", "base"), [("log(mpg)", np.e), ("log(mpg, 2)", 2)])
def test_a_logarithm_is_said_in_percent(term, response, base):
    auto = bh.example("auto")
    fit = bh.ols(f"{response} ~ {term}", auto)
    ((_, words),) = sentences(fit, auto)
    more = 1 + figure(r"(\S+)% more weight", words) / 100
    assert np.log(more) == pytest.approx(auto["weight"].log().std(), rel=0.02)
    ratio = base ** np.diff(fit.predict({"weight": [2000, 2000 * more]}))[0]
    assert figure(r"with (\S+) times the typical", words) == pytest.approx(ratio, rel=0.002)


@pytest.mark.parametrize("term", ["sqrt(weight)", "I(weight/horsepower)"])
def test_any_other_single_column_is_said_in_its_own_units(term):
    fit = bh.ols(f"mpg ~ {term}", "example:auto")
    ((name, words),) = sentences(fit, "example:auto")
    step = figure(rf"An increase of (\S+) in {re.escape(name)} goes", words)
    assert figure(r"difference of (\S+) in", words) == pytest.approx(step * fit.coef[1], rel=0.005)


@pytest.mark.parametrize("model", ["ols", "logit", "lda"])
def test_the_strongest_predictors_are_described_and_drawn(model):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(25, 1500))
    y = xs[21:].T @ [0.4, 0.6, 0.9, 1.3] + rng.normal(size=1500)
    data = {f"x{k}": x * 10.0 ** (k % 5) for k, x in enumerate(xs)}
    data["y"] = y if model == "ols" else y > 0
    fit, strongest = bh.fit("y ~ .", data, model), ["x24", "x23", "x22", "x21"]
    report = bh.report(fit, data)
    assert curves(report) == strongest
    if model != "lda":
        said = sentences(fit, data)
        assert [name for name, _ in said[:4]] == strongest
        step = re.search(r"increase of (\S+)", said[0][1])[1]
        image = re.search(r'base64,([^"]*)" alt="What goes with', report.html)[1]
        assert f"x24 +{step}<" in base64.b64decode(image).decode()


def test_a_redundant_column_spoils_only_the_terms_that_it_is_made_of():
    rng = np.random.default_rng(1)
    a, b, age, noise = rng.exponential(size=(4, 200))
    g = rng.choice(["p", "q"], 200)
    data = {"a": a, "b": b, "total": a + b, "age": age, "g": g, "y": a + age + noise}
    data["same"] = np.char.upper(g)
    with quietly():
        fit = bh.ols("y ~ a + b + total + age + g + same", data)
    said, report = dict(sentences(fit, data)), bh.report(fit, data)
    assert said["a"] == said["b"] == said["g"] == TIED
    assert "goes with" in said["age"]
    assert curves(report) == ["age"]
    assert "left out" not in report.html.split("The model and the data")[1].split("<h2>")[0]


def towns(n_levels, baseline_rows, seed=2):
    rng = np.random.default_rng(seed)
    codes = np.append(np.zeros(baseline_rows, int), rng.integers(1, n_levels, 1500))
    effects = np.append(0, np.linspace(-0.5, 0.5, n_levels - 1))
    y = effects[codes] + rng.normal(size=len(codes))
    return pl.DataFrame({"town": [f"t{code:02}" for code in codes], "y": y})


@pytest.mark.parametrize(("n_levels", "baseline_rows"), [(28, 60), (5, 10)])
def test_a_factor_gets_its_joint_test_and_its_extremes(n_levels, baseline_rows):
    data = towns(n_levels, baseline_rows)
    fit = bh.ols("y ~ town", data)
    ((_, words),) = sentences(fit, data)
    assert figure(r"joint test: p (\S+)\)", words) == pytest.approx(fit.p_value, rel=0.005, abs=0)
    means = data.group_by("town").agg(pl.len(), pl.mean("y")).sort("y")
    (low, n_low, least), (high, n_high, most) = means.row(0), means.row(-1)
    assert f"is {high} ({n_high} rows) and the lowest is {low} ({n_low} rows)" in words
    assert figure(r"difference of (\S+) in", words) == pytest.approx(most - least, rel=0.005)


def test_a_separated_baseline_still_has_a_joint_test():
    data = towns(5, 10).with_columns(y=(pl.col("y") > 0) & (pl.col("town") != "t00"))
    with quietly():
        fit = bh.logit("y ~ town", data)
        ((_, words),) = sentences(fit, data)
    assert figure(r"joint test: p (\S+)\)", words) == pytest.approx(fit.p_value, rel=0.005, abs=0)
    assert "is t04" in words
    assert "the lowest is t00 (10 rows)" in words


def test_a_factor_is_described_alike_with_or_without_a_baseline():
    data = towns(28, 60)
    with_one, without = (sentences(bh.ols(f"y ~ {k} + town", data), data) for k in (1, 0))
    assert with_one == without


def test_a_penalised_fit_is_put_into_words_without_intervals():
    seats = bh.example("carseats")
    fit = bh.lasso("Sales ~ Price + ShelveLoc + Population", seats, penalty=0.2)
    said = dict(sentences(fit, seats))
    assert fit["Population"]["estimate"] == 0
    assert said.keys() == {"Price", "ShelveLoc"}
    change = figure(r"increase of (\S+)", said["Price"]) * fit["Price"]["estimate"]
    assert figure(r"difference of (\S+) in", said["Price"]) == pytest.approx(change, rel=0.005)
    assert "is Good (85 rows) and the lowest is Bad (96 rows)" in said["ShelveLoc"]
    assert "interval" not in " ".join(said.values())
    several = bh.report(bh.ridge("ShelveLoc ~ Sales + US", seats, penalty=0.1), seats)
    assert "Each class has its own coefficients" in several.html


def test_fixed_effects_are_named_as_held():
    fit = bh.ols("mpg ~ weight | year + origin", "example:auto")
    assert "have the same year and origin" in bh.report(fit, "example:auto").html


def test_sum_contrasts_are_not_read_as_differences_from_a_baseline():
    data = towns(5, 6)
    ((_, summed),) = sentences(bh.ols("y ~ C(town, contr.sum)", data), data)
    ((_, plain),) = sentences(bh.ols("y ~ town", data), data)
    assert summed == plain


def test_a_filled_column_still_gets_a_sentence():
    auto = bh.example("auto").with_columns(pl.when(pl.col("year") != 75).then("weight"))
    with quietly():
        fit = bh.ols("mpg ~ weight", auto, impute=True)
    words = dict(sentences(fit, auto))["weight"]
    change = figure(r"increase of (\S+)", words) * bh.ols("mpg ~ weight", auto.drop_nulls()).coef[1]
    assert figure(r"difference of (\S+) in", words) == pytest.approx(change, rel=0.005)


@pytest.mark.parametrize("width", [80, 20_000])
def test_a_sparse_matrix_is_described_by_its_strongest_columns(width):
    matrix = sparse.random_array((300, width), density=0.05, format="csr", rng=0)
    data = {"X": matrix, "y": matrix[:, [70, 5]] @ np.array([9.0, 4.0])}
    said = sentences(bh.ridge("y ~ X", data, penalty=0.05), data)
    assert said[0][0] == "X[71]"
    assert len(said) == 20


def test_a_level_of_one_row_is_not_named_the_highest():
    g = np.array(["a", "b", "c"] * 30 + ["lone"])
    y = np.random.default_rng(0).normal(size=91) / 2 + (g == "b") - (g == "c") + 3 * (g == "lone")
    rows = {"y": y, "g": g}
    words = dict(sentences(bh.ols("y ~ g", rows), rows))["g"]
    assert "10 rows or more, the highest level is b (30 rows) and the lowest is c (30" in words
