"""A credit model from a raw file to next month's scores, in three commands."""

import json
from pathlib import Path

import numpy as np
import polars as pl


def applicants(n, seed, jobs):
    rng = np.random.default_rng(seed)
    income, debt = rng.lognormal(3, 0.5, n), rng.uniform(0, 1, n)
    unstated = rng.random(n) < 0.1
    job = np.where(rng.random(n) < 0.03, rng.choice(jobs, n), rng.choice(["staff", "self"], n))
    risk = 3 * debt - np.log(income) + 1.5 * unstated + (job == "self") + rng.logistic(size=n)
    frame = pl.DataFrame({"income": income, "debt": debt, "job": job})
    return frame.with_columns(
        income=pl.when(pl.Series(~unstated)).then("income"),
        job=pl.when(pl.Series(rng.random(n) > 0.05)).then("job"),
        status=np.where(risk > 0, "bad", "good"),
    )


def test_every_applicant_is_scored(shell):
    applicants(1_500, 0, ["pilot", "diver", "actor", "judge"]).write_csv("raw.csv")
    new = applicants(400, 1, ["pilot", "astronaut"])
    new.with_columns(debt=pl.when(pl.int_range(400) >= 7).then("debt")).write_csv("new.csv")
    assert "--impute" in shell("fit 'status ~ .' raw.csv").err

    options = "--impute --lump 20 --positive bad --cost-fn 5 --save model.json"
    compared = shell(f"compare 'status ~ .' raw.csv {options} --json")
    assert compared.status == 0
    assert json.loads(compared.out)["threshold"] < 0.3

    predicted = shell("predict model.json new.csv -o scores.csv")
    assert predicted.status == 0
    assert "'debt' with its median in 7 of 400 rows" in " ".join(predicted.err.split())
    scores = pl.read_csv("scores.csv")
    assert scores["prob_bad"].is_between(0, 1).sum() == 400

    judged = json.loads(shell("evaluate model.json new.csv --json").out)["glance"]
    assert (judged["nobs"], judged["auc"] > 0.7) == (400, True)


def test_a_comparison_says_once_what_the_file_skipped(shell):
    rows = applicants(200, 0, ["pilot"]).select("debt", "status").write_csv()
    Path("raw.csv").write_text(f"Loans of 2020\n\n{rows}")
    compared = shell("compare 'status ~ debt' raw.csv -m logit --test 0.25")
    assert (compared.out + compared.err).count("Loans of 2020") == 1
