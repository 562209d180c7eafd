"""Fitting by group, saving the fits and scoring with them."""

import numpy as np
from numpy.testing import assert_allclose

import betahat as bh

FIT = 'fit "US ~ Price" example:carseats --by ShelveLoc --by Urban'


def test_fit_show_and_predict(shell):
    fits = bh.logit("US ~ Price", "example:carseats", by=["ShelveLoc", "Urban"])
    result = shell(f"{FIT} --save fits.json --json").json
    assert (result["tidy"], result["groups"]) == (fits.tidy().to_dicts(), fits.glance().to_dicts())
    assert (result["positive"], result["failures"], result["glance"]["n_fits"]) == ("Yes", [], 6)
    assert shell("show fits.json").out.startswith(str(fits))
    ratios = shell("show fits.json --exponentiate --json").json["tidy"]
    assert_allclose([row["estimate"] for row in ratios], np.exp(fits.tidy()["estimate"]))

    names, *rows = shell("predict fits.json example:carseats --threshold 0.7").rows
    assert names[-3:] == ["predicted", "prob_No", "prob_Yes"]
    assert_allclose([float(row[-1]) for row in rows], fits.probability("example:carseats"))
    assert [row[-3] for row in rows] == list(fits.predict("example:carseats", threshold=0.7))


def test_dates_as_groups_are_text_in_json(shell, tmp_path):
    rows = (f"2024-01-0{1 + k % 2},{k},{k * k}" for k in range(8))
    (path := tmp_path / "days.csv").write_text("\n".join(["day,x,y", *rows]))
    groups = shell(f'fit "y ~ x" "{path}" --by day --json').json["groups"]
    assert [row["day"] for row in groups] == ["2024-01-01", "2024-01-02"]


def test_what_takes_one_fit_is_refused(shell):
    assert shell(f"{FIT} --save fits.json").status == 0
    for line in (f"{FIT} --check", f"{FIT} --threshold 0.2", "evaluate fits.json example:carseats"):
        assert "Pick a group" in shell(line).refusal
