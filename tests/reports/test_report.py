"""What a report says, for each kind of result."""

import re
import subprocess
import sys
from html import unescape

import numpy as np
import polars as pl
import pytest
from support import for_model, quietly

import betahat as bh
from betahat.models.registry import MODELS, entry
from betahat.reports.meanings import NOT_ALONE, meanings


def text_of(report):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", report.html)).split())


def said(formula, data, model="auto"):
    with quietly():
        return {m.name: m.words for m in meanings(bh.fit(formula, data, model)._model)}


def run(*arguments, cwd):
    command = [sys.executable, "-m", "betahat", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_has_a_report_with_all_its_plots(model):
    iris = bh.example("iris").with_columns(long=pl.col("Sepal.Length") > 6)
    response = "Species" if entry(model).response == "classes" else "Petal.Width"
    response = {"logit": "long", "poisson": "count", "ordinal": "size"}.get(model, response)
    iris = iris.with_columns(count=pl.col("Petal.Length").round(), size=pl.col("Petal.Width") // 1)
    fit = bh.fit(
        for_model(f"{response} ~ Sepal.Width", model, "Species", "Petal.Length"), iris, model
    )
    report = bh.report(fit, iris)
    assert "fitted on 150 rows" in text_of(report)
    is_checked = bh.check(fit, iris).checked != ("dropped_rows",)
    assert ("The checks found" in text_of(report)) == is_checked
    assert ("The model itself was not checked" in text_of(report)) != is_checked
    assert "left out" not in text_of(report)
    assert "held-out" not in text_of(report)
    assert report.html.count("<img") >= 2


def test_odds_ratios_are_the_textbooks():
    found = said("default ~ balance + income + student", "example:default")
    assert f"{np.exp(-0.6468):.3g} times the odds of default = Yes" in found["student[Yes]"]
    assert "consistent with no difference" in found["income"]
    assert "consistent with no difference" not in found["balance"]


@pytest.mark.parametrize(
    "terms",
    ["weight * year", "weight + I(weight^2)", "poly(weight, 2)"],
)
def test_coefficients_that_cannot_be_read_alone_are_not(terms):
    assert set(said(f"mpg ~ {terms}", "example:auto").values()) == {NOT_ALONE}


def test_separated_and_aliased_terms_get_no_number():
    data = {"y": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 4, 5, 6], "c": [1] * 6}
    found = said("y ~ x + c", data)
    assert "no finite estimate" in found["x"]
    assert found["c"].startswith("No estimate")


def test_only_test_rows_are_called_held_out_and_other_rows_are_not_checked():
    auto = bh.example("auto")
    fit = bh.ols("mpg ~ horsepower", auto[::2])
    other = text_of(bh.report(fit, auto[1::2]))
    assert "How well it predicts supplied rows" in other
    assert "was not checked" in other
    for part in (bh.report(fit, auto[::4]), bh.report(bh.evaluate(fit, auto[::4]))):
        assert not re.search("held.out", text_of(part))
    assert "How well it predicts held-out rows" in text_of(bh.report(fit, test=auto[1::2]))
    both = text_of(bh.report(fit, auto[::2], test=auto[1::2]))
    assert "How well it predicts held-out rows" in both
    assert "How well it predicts training rows" in both
    assert "Curvature." in both


@pytest.mark.parametrize("model", [bh.spec("knn", k=4), "lda"], ids=str)
def test_only_a_vote_has_a_note_on_ties(model):
    compared = bh.compare("US ~ Advertising + Price", "example:carseats", [model], folds=3)
    assert ("tied vote" in text_of(bh.report(compared))) == (model != "lda")


def test_the_page_stays_small_on_many_rows():
    x, e = np.random.default_rng(0).normal(size=(2, 300_000))
    data = {"x": x, "y": x + e > 2}
    assert len(bh.report(bh.logit("y ~ x", data), data).html) < 600_000


def test_a_report_uses_no_pyplot_and_leaves_the_settings_alone(tmp_path):
    code = """
import sys, matplotlib, betahat as bh
matplotlib.rcParams["text.usetex"] = True
bh.report(bh.ols("mpg ~ weight", "example:auto"), "page.html")
assert "matplotlib.pyplot" not in sys.modules
assert matplotlib.rcParams["text.usetex"] and matplotlib.rcParams["svg.fonttype"] == "path"
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert "<img" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_report_never_replaces_data(tmp_path):
    path = tmp_path / "rows.csv"
    bh.example("auto").write_csv(path)
    before, fit = path.read_bytes(), bh.ols("mpg ~ weight", path)
    (tmp_path / "link.html").symlink_to(path)
    for data, target in [(path, tmp_path / "link.html"), ("example:auto", path)]:
        with pytest.raises(bh.BetahatError, match="another name"):
            bh.report(fit, data, target)
    for flags in (["--report", "link.html"], ["--report", "same", "--save", "./same"]):
        done = run("fit", "mpg ~ weight", "rows.csv", *flags, cwd=tmp_path)
        assert (done.returncode, "another name" in done.stderr) == (1, True)
    assert path.read_bytes() == before


def test_the_three_commands_write_reports(tmp_path):
    rows = bh.example("default")
    rows[:1500].write_csv(tmp_path / "old.csv")
    rows[1500:3000].write_csv(tmp_path / "new.csv")
    formula = "default ~ balance"
    commands = {
        "training": ["fit", formula, "old.csv", "--save", "m.json"],
        "supplied": ["evaluate", "m.json", "new.csv"],
        "out-of-fold": ["compare", formula, "old.csv", "-m", "lda, qda", "--cost-fn", "5"],
    }
    for kind, command in commands.items():
        done = run(*command, "--report", "r.html", cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        assert f'Choosing a threshold <span class="rows">{kind} rows' in page


def test_a_selected_model_is_reported_on_the_rows_that_the_selection_used():
    # Each row comes with both values of `gap`, which so explains nothing.
    x, e = np.random.default_rng(1).normal(size=(2, 100)).repeat(2, axis=1)
    gap = np.tile([-1.0, 1.0], 100)
    gap[:20] = np.nan
    data = {"y": x + e, "x": x, "gap": gap}
    with quietly():
        fit = bh.select("y ~ x + gap", data)
    page = text_of(bh.report(fit, data))
    assert "gap" not in fit.terms
    assert "held-out" not in page
    assert "The checks found" in page
