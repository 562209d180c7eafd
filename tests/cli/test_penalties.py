"""Ridge, lasso and elastic net from the command line."""

import numpy as np
import pytest

import betahat as bh

SEATS = '"Sales ~ ." example:carseats'


def test_fit_and_show_give_the_librarys_answer(shell):
    flags = "--mix 0.8 --penalty 1,0.1,0.01 --rule 1se --unpenalized Age --folds 4 --seed 2"
    result = shell(f"fit {SEATS} {flags} --save m.json --json").json
    options = {"rule": "1se", "unpenalized": "Age", "folds": 4, "rng": 2}
    fit = bh.elastic_net(
        "Sales ~ .", "example:carseats", mix=0.8, penalty=[1, 0.1, 0.01], **options
    )
    assert result["tidy"] == fit.tidy().to_dicts()
    assert result["tuning"] == fit.tuning().to_dicts()
    assert result["glance"]["penalty"] == fit.penalty
    assert shell("show m.json --json").json == result


def test_a_family_gives_ratios(shell):
    line = 'fit "mpg ~ weight + year" example:auto -m ridge --family gamma --penalty 0.1'
    fit = bh.ridge("mpg ~ weight + year", "example:auto", family="gamma", penalty=0.1)
    rows = shell(f"{line} --exponentiate --json").json["tidy"]
    assert [row["estimate"] for row in rows] == pytest.approx(np.exp(fit.coef))
    assert "Exponentiated" in shell(f"{line} --exponentiate").out


def test_compare_gives_the_flags_to_the_models_that_take_them(shell):
    models = "ols, lasso, select(steps=1)"
    rows = shell(f'compare {SEATS} -m "{models}" --penalty 0.5 --folds 3 --json').json["tidy"]
    names = {"ols", "lasso(penalty=0.5)", "select(steps=1)", "baseline"}
    assert {row["model"] for row in rows if row["reason"] is None} == names


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--penalty 1", "--penalty is for ridge, lasso"),
        ("-m lasso --penalty much", "--penalty takes a number"),
        ("-m lasso --penalty -1", "not negative"),
        ("-m lasso --mix 0.5", "elastic_net"),
    ],
)
def test_bad_flags_are_refused(shell, flags, words):
    assert words in shell(f"fit {SEATS} {flags}").refusal


def test_predict_warns_of_rows_that_separation_makes_certain(shell, tmp_path):
    (tmp_path / "d.csv").write_text("y,g\n0,a\n0,a\n0,b\n1,b\n1,b\n")
    shell('fit "y ~ g" d.csv --save m.json')
    assert "2 rows a probability of exactly 0 or 1" in shell("predict m.json d.csv").err


def test_json_has_the_tuning_of_k_too(shell):
    result = shell('fit "Species ~ ." example:iris --model knn --k 1,5 --json').json
    assert result["tuning"] == bh.knn("Species ~ .", "example:iris", k=[1, 5]).tuning().to_dicts()
