"""fit, evaluate, compare and examples say what the library says."""

import inspect
import math
import re
from pathlib import Path

import pytest

import betahat as bh
from betahat.assess.cross_validation.compare import Comparison
from betahat.base.options import OPTIONS, DataOptions
from betahat.cli import output
from betahat.cli.flags import FamilyFlags, FileFlags, ModelFlags, StudyFlags
from betahat.cli.values import model_list, read_order, read_priors
from betahat.models.registry import MODELS, option_names

SEPARATED = "x,y\n1,0\n2,0\n3,1\n4,1\n"
LINE = "x,y\n1,1.1\n2,1.9\n3,3.2\n4,3.9\n5,5.1\n6,5.8\n"


def test_fit_gives_the_textbooks_table(shell):
    line = "fit 'default ~ balance + income + student' example:default"
    result = shell(f"{line} --json").json
    assert (result["model"], result["positive"], result["glance"]["nobs"]) == (
        "logit",
        "Yes",
        10000,
    )
    student = result["tidy"][-1]
    assert student["term"] == "student[Yes]"
    assert [student["estimate"], student["std_error"]] == pytest.approx([-0.6468, 0.2363], abs=1e-4)
    fit = bh.fit("default ~ balance + income + student", "example:default")
    assert shell(line) == (0, f"{fit}\n", "")


@pytest.mark.parametrize(
    ("response", "flags", "options"),
    [
        ("Sales", "ols --weights Age --vcov HC1", {"weights": "Age", "vcov": "HC1"}),
        ("Sales", "ols --cluster Age --counts Income", {"cluster": "Age", "counts": "Income"}),
        ("Sales", "robust --psi bisquare", {"psi": "bisquare"}),
        ("US", "logit --firth --positive No", {"firth": True, "positive": "No"}),
        ("US", "logit --solver gradient", {"solver": "gradient"}),
        ("ShelveLoc", "multinomial --baseline Good", {"baseline": "Good"}),
        ("US", "lda --priors 'No=0.9, Yes=0.1'", {"priors": {"No": 0.9, "Yes": 0.1}}),
        ("US", "qda --shrinkage 0.5", {"shrinkage": 0.5}),
        ("US", "logit --weights Age", {"weights": "Age"}),
        ("US", "glm --family binomial --link probit", {"family": "binomial", "link": "probit"}),
        ("Sales", "glm --family tweedie --power 1.5", {"family": "tweedie", "power": 1.5}),
        ("Advertising", "poisson --link sqrt --vcov HC0", {"link": "sqrt", "vcov": "HC0"}),
        (
            "ShelveLoc",
            "ordinal --order 'Bad, Medium, Good' --cluster Age",
            {"order": ["Bad", "Medium", "Good"], "cluster": "Age"},
        ),
        ("US", "naive_bayes", {}),
        ("US", "knn --k 9 --no-standardize", {"k": 9, "standardize": False}),
        ("Sales", "knn_regression -k 3", {"k": 3}),
    ],
)
def test_each_model_takes_its_options_and_saves(shell, response, flags, options):
    formula, model = f"{response} ~ Price + Urban", flags.split()[0]
    result = shell(f"fit '{formula}' example:carseats --model {flags} --save m.json --json").json
    assert result["model"] == model
    assert str(bh.load("m.json")) == str(bh.fit(formula, "example:carseats", model, **options))


def test_every_keyword_has_a_flag(shell):
    flags = {*ModelFlags.__annotations__, *FamilyFlags.__annotations__, *OPTIONS}
    assert {name for m in MODELS for name in option_names(m)} == flags
    assert set(list(inspect.signature(bh.source).parameters)[1:]) == set(FileFlags.__annotations__)
    assert set(list(inspect.signature(bh.compare).parameters)[3:]) == {
        *StudyFlags.__annotations__,
        *DataOptions.__annotations__,
        "scale",
    }
    assert set(MODELS) <= set(re.findall(r"\w+", shell("fit --help").out))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (
            "--model ols --firth",
            "ols has no option 'firth'. --firth is for logit. ols takes --weights",
        ),
        ("--exponentiate --save m.json", "no ratio under the identity link"),
        ("--model knn_regression --exponentiate", "--exponentiate needs a fit with coefficients"),
        ("--link log", "--link is for glm, poisson, ordinal"),
        ("--family tweedie", "try --power 1.5"),
        ("--order '1,\"2'", "--order lists the classes"),
        ("--k 3", "--k is for knn, knn_regression"),
        ("--model old", "Did you mean 'ols'?"),
        ("--threshold 0.2", "A threshold needs a fit with predicted classes"),
        ("--vcov HC9", "--vcov 'HC9' is not known"),
        ("--model lda --priors a", "--priors lists each class once"),
        ("--save d.csv", "would overwrite a file that this command reads"),
        ("--save other.csv", "writes a JSON file"),
        ("--save nowhere/m.json", "no folder 'nowhere'"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(shell, flags, phrase):
    Path("d.csv").write_text(LINE)
    assert phrase in shell(f"fit 'y ~ x' d.csv {flags}").refusal
    assert Path("d.csv").read_text() == LINE
    assert not Path("m.json").exists()


def test_misuse_points_to_the_help(shell):
    status, out, err = shell("fit 'y ~ x' d.csv --lags three")
    assert (status, out) == (2, "")
    assert "--lags" in err and "betahat fit --help" in err


def test_warnings_go_to_stderr_and_infinities_are_null(shell):
    outcome = shell("fit 'y ~ x' - --json", SEPARATED)
    assert [row["estimate"] for row in outcome.json["tidy"]] == [None, None]
    assert outcome.err.startswith("Warning: Separation") and "Use --firth " in outcome.err
    assert any("Use --firth " in note for note in outcome.json["notes"])


def test_file_options_and_check_work_on_standard_input(shell):
    text = "title\n" + LINE.replace(",", ";").replace(".", ",") + "7;?\n"
    flags = "--separator ';' --decimal , --header 2 --missing '?' --check"
    result = shell(f"fit 'y ~ x' - {flags} --json", text).json
    assert (result["glance"]["nobs"], result["glance"]["n_dropped"]) == (6, 1)
    assert result["tidy"][1]["estimate"] == pytest.approx(16.9 / 17.5)
    assert isinstance(result["check"], list)


def test_check_reports_curvature(shell):
    line = "fit 'mpg ~ horsepower' example:auto --check"
    assert "curvature" in [finding["kind"] for finding in shell(f"{line} --json").json["check"]]
    assert "Checks: mpg ~ horsepower" in shell(line).out


def test_users_text_is_neither_markup_nor_escapes(shell):
    Path("d.csv").write_text("g,y\n" + "a,1\na,2\n[/b]\x1b[2J,3\n[/b]\x1b[2J,5\n")
    shown = shell("fit 'y ~ g' d.csv").out
    assert r"g[a]" in shown and r"[/b]\x1b[2J" in shown
    for line in ("fit 'y ~ \x1b[2J' d.csv", "fit 'y ~ g' '\x1b[2J*'", "fit '--\x1b[2J'"):
        outcome = shell(line)
        assert outcome.status and "\x1b" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use firth=True for Firth's, or k=9.", "Use --firth for Firth's, or --k 9."),
        ("Pass unseen='missing', not firth=False.", "Pass --unseen 'missing', not --no-firth."),
        ("Give cost_fn=.", "Give --cost-fn."),
        ("Set bh.source(path, k='(') or --k '('.", "Set --k '('."),
        ("The level 'k=9' of `k=1` in knn(j=1, k=9) and I(k==2), ref=a", None),
    ],
)
def test_keywords_become_flags_and_users_text_stays(message, expected):
    flags = {name: f"--{name}".replace("_", "-") for name in ("firth", "k", "unseen", "cost_fn")}
    with output.using_flags(flags):
        assert output.with_flags(message) == (expected or message)


def test_values_are_parsed_and_never_run():
    assert read_priors("a, b=0.25,<=5=.75") == {"a, b": 0.25, "<=5": 0.75}
    found = model_list("ols, robust(psi=bisquare), knn(k=9, standardize=false)")
    assert repr(found) == "[ols, robust(psi='bisquare'), knn(k=9, standardize=False)]"
    for text in ("knn(k=print(1))", "knn(9)", "a.b", "knn(", "knn(**{})", "ols] + [ols"):
        with pytest.raises(bh.BetahatError):
            model_list(text)


def test_evaluate_gives_the_textbooks_tables(shell):
    shell("fit 'default ~ balance + student' example:default -m lda --threshold 0.2 --save m.json")
    saved = shell("evaluate m.json example:default --json").json
    assert saved["confusion"] == [[9432, 235], [138, 195]]
    assert saved["glance"]["auc"] == pytest.approx(0.9496, abs=5e-5)
    assert "9644" in shell("evaluate m.json example:default --threshold 0.5").out


@pytest.mark.parametrize(("model", "holds_rows"), [("knn", True), ("lda", False)])
def test_compare_warns_if_the_file_that_it_saves_holds_rows(shell, model, holds_rows):
    done = shell(f"compare Species~. example:iris -m {model} --folds 3 --save best.json")
    assert done.status == 0
    assert ("'best.json' holds the training rows" in done.err) == holds_rows


def test_compare_saves_the_winner_with_its_threshold(shell):
    data = bh.example("default")[:2000]
    flags = "-m logit,lda -m 'default ~ income' --folds 4 --seed 3 --cost-fp 1 --cost-fn 9"
    result = shell(f"compare 'default ~ balance' - {flags} --save m.json --json", data.write_csv())
    models = ["logit", "lda", "default ~ income"]
    expected = bh.compare("default ~ balance", data, models, folds=4, rng=3)
    assert result.json["tidy"] == expected.tidy().to_dicts()
    saved = bh.load("m.json")
    assert saved.model == result.json["model"] == expected.best
    assert saved.threshold == result.json["threshold"] == expected.threshold(cost_fp=1, cost_fn=9)


def test_a_family_implies_glm_and_exponentiate_gives_ratios(shell):
    Path("d.csv").write_text("cases,years,arm\n12,400,control\n30,500,exposed\n")
    line = "fit 'cases ~ arm + offset(log(years))' d.csv --family poisson --exponentiate"
    result = shell(f"{line} --json").json
    assert (result["model"], result["ratio"]) == ("glm", "rate ratio")
    row, error = result["tidy"][1], math.sqrt(1 / 12 + 1 / 30)
    expected = [2, error, 2 * math.exp(-1.959964 * error)]
    assert [row["estimate"], row["std_error"], row["conf_low"]] == pytest.approx(expected)
    assert re.search(r"its rate ratio.*arm\[exposed\] +2(\.0+)? ", shell(line).out, re.DOTALL)


def test_new_models_predict_and_are_evaluated_from_their_files(shell):
    seats = bh.example("carseats")
    shell("fit 'Advertising ~ Price' example:carseats --family negative_binomial --save m.json")
    fitted = [float(row[-1]) for row in shell("predict m.json example:carseats").rows[1:]]
    assert fitted == pytest.approx(bh.load("m.json").predict(seats))
    shell("fit 'ShelveLoc ~ Sales' example:carseats --order Bad,Medium,Good --save m.json")
    headings = shell("predict m.json example:carseats").rows[0]
    assert headings[-3:] == ["prob_Bad", "prob_Medium", "prob_Good"]
    assert shell("evaluate m.json example:carseats --json").json["model"] == "ordinal"


def test_an_order_may_have_numbers_and_quoted_commas(shell):
    assert read_order('low, "1,000 or more"') == ["low", "1,000 or more"]
    result = shell("fit 'origin ~ weight' example:auto --order 3,2,1 --json").json
    assert [row["term"] for row in result["tidy"]] == ["weight", "3|2", "2|1"]


def test_compare_gives_family_flags_to_the_models_that_take_them(shell):
    line = "compare 'mpg ~ weight' example:auto --folds 3 --family gamma --json"
    assert shell(line).json["model"] == "glm(family='gamma')"
    models = "-m 'ols, glm, glm(family=gaussian, link=log)' -m 'mpg ~ weight + year'"
    rows = {row["model"]: row for row in shell(f"{line} {models} --save m.json").json["tidy"]}
    assert {"ols", "glm(family='gamma')", "glm(family='gaussian', link='log')"} < set(rows)
    assert str(bh.load("m.json")) == str(bh.glm("mpg ~ weight + year", "example:auto", "gamma"))
    assert "--family applies to none" in shell(f"{line} -m ols").refusal


def test_evaluate_takes_the_other_class_as_positive(shell):
    shell("fit 'US ~ Advertising' example:carseats --save m.json")
    own, other = (
        shell(f"evaluate m.json example:carseats --json {flags}").json
        for flags in ("", "--positive No --report r.html")
    )
    assert (own["positive"], other["positive"]) == ("Yes", "No")
    assert other["glance"]["sensitivity"] == own["glance"]["specificity"]
    assert "Predict No when" in Path("r.html").read_text(encoding="utf-8")


def test_compare_prints_a_table(shell):
    assert "baseline" in shell("compare 'mpg ~ weight' example:auto --folds origin").out
    assert "two classes" in shell("compare 'mpg ~ weight' example:auto -m ols --cost-fn 2").refusal


def test_compare_refits_once_for_its_file_and_its_report(shell, monkeypatch):
    refits, refit = [], Comparison.refit
    monkeypatch.setattr(Comparison, "refit", lambda *a, **k: refits.append(a) or refit(*a, **k))
    formula, data = "default ~ balance", "example:default"
    shell(f"compare '{formula}' {data} -m lda --cost-fn 9 --save m.json --report r.html")
    assert len(refits) == 1
    expected = bh.report(bh.compare(formula, data, ["lda"]), data, cost_fn=9.0)
    assert Path("r.html").read_text(encoding="utf-8") == expected.html


def test_examples_version_and_the_lines_in_the_help_run(shell):
    assert shell("--version").out == f"betahat {bh.__version__}\n"
    for entry in shell("examples --json").json["examples"]:
        assert entry["name"] in shell("examples").out
        fitted = shell(f"fit '{entry['formula']}' {entry['name']} --json").json
        assert fitted["glance"]["nobs"] + fitted["glance"]["n_dropped"] == entry["rows"]
    for command in ("", "fit", "predict", "evaluate", "compare"):
        lines = re.findall(r"^ +betahat (.+)", shell(f"{command} --help").out, re.MULTILINE)
        assert lines and [shell(line).status for line in lines] == [0] * len(lines)


def test_a_refused_report_leaves_the_saved_model(shell):
    assert shell('fit "mpg ~ year" example:auto --save m.json').status == 0
    before = Path("m.json").read_bytes()
    failed = shell('fit "mpg ~ weight" example:auto --by origin --save m.json --report r.html')
    assert "is for one fit" in failed.refusal
    assert Path("m.json").read_bytes() == before
