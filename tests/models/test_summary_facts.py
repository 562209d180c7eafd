"""The lines above a summary's tables."""

import betahat as bh


def test_a_factor_with_sum_contrasts_has_no_baseline():
    def baselines(terms):
        facts = bh.ols(f"Sales ~ {terms}", "example:carseats").summary().facts
        return dict(facts).get("Baselines")

    assert baselines("ShelveLoc + US") == "ShelveLoc = Bad, US = No"
    assert baselines("C(ShelveLoc, contr.sum) + US") == "US = No"
    assert baselines("C(ShelveLoc, contr.sum)") is None
