"""Own units, gains, groups and costs on the command line, and `show`."""

import pytest

import betahat as bh


@pytest.mark.parametrize("flags", ["", "--json", "--exponentiate", "--exponentiate --json"])
def test_show_prints_what_fit_did(shell, flags):
    fitted = shell(f'fit "default ~ balance" example:default --save m.json {flags}')
    assert "balance" in fitted.out
    assert shell(f"show m.json {flags}") == fitted


def test_a_scored_file_says_what_fitted_is(shell):
    shell('fit "log(mpg) ~ weight" example:auto --save m.json')
    headings, first, *_ = shell("predict m.json example:auto").rows
    assert headings[-3:] == ["fitted", "fitted_mpg", "scale_of_fitted"]
    mean = bh.load("m.json").predict("example:auto", scale="original")[0]
    assert (float(first[-2]), first[-1]) == (pytest.approx(mean), "log(mpg)")
    judged = shell("evaluate m.json example:auto --scale original --json").json
    assert 4 < judged["glance"]["rmse"] < 4.4
    compared = shell('compare "log(mpg) ~ weight" example:auto -m ols --scale original --json').json
    assert 4 < compared["glance"]["rmse"] < 4.4


def test_gains_groups_and_costs(shell):
    shell('fit "default ~ balance" example:default --save m.json')
    found = shell("evaluate m.json example:default --by student --cost-fn 5 --json").json
    (_, fp), (fn, _) = found["confusion"]
    assert found["glance"]["cost"] == pytest.approx((fp + 5 * fn) / 10_000)
    assert sum(row["events"] for row in found["gains"]) == pytest.approx(333)
    assert [(x["student"], x["nobs"]) for x in found["groups"]] == [("No", 7056), ("Yes", 2944)]
    chosen = shell('compare "default ~ balance" example:default -m logit --cost-fn 5 --json').json
    assert chosen["at_threshold"]["cost"] < found["glance"]["cost"]
