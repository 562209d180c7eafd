"""Adjusted means, their pairs, effects in subgroups and type III tests, against R."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import in_batches, quietly, r_answers

import betahat as bh
from betahat.inference.effects.multiplicity import range_tail

R = r_answers("means")
SEATS = bh.example("carseats").with_columns(town=(pl.col("Urban") == "Yes").cast(float))
TABLES = {name: pl.DataFrame(table, strict=False) for name, table in R["tables"].items()} | {
    "seats": SEATS,
    "gappy": SEATS.filter((pl.col("ShelveLoc") != "Good") | (pl.col("US") != "No")),
}
RISK = "US ~ ShelveLoc * Urban + Sales"


@pytest.fixture(params=R["means"], ids=lambda case: case["name"])
def case(request):
    with quietly():
        yield request.param


def means_of(case):
    data = TABLES[case["table"]]
    fit = bh.fit(data=data, **case["fit"])
    return bh.means(fit, in_batches(data, 150), case["factors"], by=case["by"], at=case["at"])


def assert_like_r(table, expected, case, *, studentized=False):
    # nnet stops early and clm is differentiated numerically; qtukey has four digits.
    rtol = 2e-5 if case["name"] == "multinomial" else 1e-6
    for name in expected.keys() - {"contrast"}:
        values = np.array(expected[name], float)
        atol = 1e-9 if name == "p_value" else 1e-12
        if studentized and name.startswith("conf"):
            atol = 1e-4 * np.nanmax(table["std_error"].to_numpy())
        assert_allclose(table[name], values, rtol=rtol, atol=atol, err_msg=name)


def test_means_match_emmeans(case):
    assert_like_r(means_of(case).tidy(), case["means"], case)


@pytest.mark.parametrize("adjust", ["tukey", "holm", "bonferroni", "none"])
def test_pairs_match_emmeans(case, adjust):
    table = means_of(case).pairs(adjust).tidy()
    assert_like_r(table, case["pairs"][adjust], case, studentized=adjust == "tukey")
    if case["name"] in ("two factors", "by", "logit"):
        assert table["contrast"].to_list() == case["pairs"][adjust]["contrast"]


def test_comparisons_with_a_control_and_of_the_means_themselves_match_emmeans(case):
    found = means_of(case)
    control = found.tidy().select(case["factors"]).row(0)
    assert_like_r(found.pairs(control=control).tidy(), case["control"], case)
    # With no link to undo, emmeans' regrid only loses the differences of undetermined means.
    expected = case["pairs"]["none"] if case["fit"]["model"] == "ols" else case["differences"]
    assert_like_r(found.pairs("none", scale="difference").tidy(), expected, case)


def test_a_logged_response_stays_logged_unless_asked():
    data = TABLES["breaks"]
    found = bh.means(bh.ols("log(breaks) ~ wool + tension", data), data, "tension")
    assert "Mean of:       log(breaks)" in str(found)
    assert_allclose(np.exp(found.estimate), R["geometric"]["means"])
    assert_allclose(found.tidy(exponentiate=True)["estimate"], R["geometric"]["means"])
    ratios = found.pairs().tidy(exponentiate=True)
    assert ratios["contrast"].to_list() == R["geometric"]["pairs"]["contrast"]
    assert_allclose(ratios["conf_low"], R["geometric"]["pairs"]["conf_low"], rtol=1e-5)
    with pytest.raises(bh.BetahatError, match="written as log"):
        bh.means(bh.poisson("breaks ~ wool", data), data, "wool").tidy(exponentiate=True)


@pytest.mark.parametrize("df", [1, 3, 12, 400, np.inf])
@pytest.mark.parametrize("n_means", [2, 3, 40])
def test_the_studentized_range(n_means, df):
    ranges = np.array([0.0, 0.4, 2.5, 5.5, 7.0])
    expected = stats.studentized_range.sf(ranges, n_means, df)
    assert_allclose(range_tail(ranges, n_means, df), expected, rtol=1e-6, atol=1e-10)
    far = np.array([20.0, 45.0])  # the range of two is a t statistic
    assert_allclose(range_tail(far, 2, df), 2 * stats.t.sf(far / np.sqrt(2), df), rtol=1e-7)


def assert_same_rows(table, expected, keys):
    joined = pl.DataFrame(expected).join(table, on=keys, suffix="_ours")
    assert len(joined) == len(expected)
    assert_allclose(joined["estimate_ours"], joined["estimate"], rtol=1e-6)
    assert_allclose(joined["std_error"], joined["std.error"], rtol=1e-6)


def test_observed_averages_match_marginaleffects():
    fit, expected = bh.logit(RISK, SEATS), R["observed"]
    found = bh.means(fit, in_batches(SEATS, 70), "ShelveLoc", by="Urban", average="observed")
    assert_same_rows(found.tidy(), expected["means"], ["Urban", "ShelveLoc"])
    good = SEATS.filter(ShelveLoc="Good").drop("US")
    keys = ["term", "contrast"]
    assert_same_rows(bh.marginal_effects(fit, good).tidy(), expected["subgroup"], keys)
    by = bh.marginal_effects(fit, in_batches(SEATS, 70), by="Urban").tidy()
    assert_same_rows(by, expected["by"], [*keys, "Urban"])


def test_risk_ratios_match_marginaleffects():
    fit = bh.logit(RISK, SEATS)
    table = bh.marginal_effects(fit, SEATS, scale="ratio").tidy().sort("term", "contrast")
    logs = pl.DataFrame(R["observed"]["log_ratios"]).sort("term", "contrast")
    assert table["contrast"].to_list() == ["+1", "Good / Bad", "Medium / Bad", "Yes / No"]
    assert_allclose(table["estimate"].log(), logs["estimate"], rtol=1e-6)
    low = logs["estimate"] - stats.norm.ppf(0.975) * logs["std.error"]
    assert_allclose(table["conf_low"], low.exp(), rtol=1e-6)
    pairs = bh.means(fit, SEATS, "Urban", average="observed").pairs(control="No", scale="ratio")
    assert_allclose(pairs.tidy().drop("contrast"), table[-1].drop("term", "contrast"))


@pytest.mark.parametrize("model", ["multinomial", "ordinal"])
def test_effects_by_group_are_those_of_each_group(model):
    fit = bh.fit("C(Education) ~ Sales + US", SEATS, model)
    by = bh.marginal_effects(fit, SEATS, by=["Urban", "ShelveLoc"]).tidy()
    alone = bh.marginal_effects(fit, SEATS.filter(Urban="No", ShelveLoc="Medium"))
    part = by.filter(Urban="No", ShelveLoc="Medium")
    assert part["class"].to_list() == list(alone.classes)
    assert_allclose(part["estimate"], alone.estimate, rtol=1e-6)
    assert_allclose(part["std_error"] ** 2, alone.vcov.diagonal(), rtol=1e-6)


def test_among_the_treated_an_indicator_still_goes_from_0_to_1():
    fit = bh.ols("Sales ~ town * Price", SEATS)
    treated = SEATS.filter(town=1)
    row = bh.marginal_effects(fit, treated).tidy().row(0, named=True)
    assert row["contrast"] == "1 - 0"
    assert row["estimate"] == pytest.approx(fit.coef[1] + fit.coef[3] * treated["Price"].mean())


def test_training_data_gives_the_rows_of_the_fit_and_other_data_gives_all():
    data = SEATS.with_columns(Sales=pl.when(pl.col("Price") < 130).then("Sales"))
    with quietly():
        fit = bh.ols("Sales ~ US + Price", data)
    for given, used in [(data, data.drop_nulls()), (data.filter(pl.col("Price") > 140),) * 2]:
        expected = fit.coef @ [1, 0, used["Price"].mean()]
        assert bh.means(fit, given, "US").estimate[0] == pytest.approx(expected)


def test_counts_stand_for_rows():
    data = SEATS.with_columns(n=pl.col("Education") % 3)
    repeated = data[np.repeat(np.arange(len(data)), data["n"])]
    for average in ("balanced", "observed"):
        counted = bh.means(bh.logit(RISK, data, counts="n"), data, "Urban", average=average)
        plain = bh.means(bh.logit(RISK, repeated), repeated, "Urban", average=average)
        assert_allclose(counted.tidy().drop("Urban"), plain.tidy().drop("Urban"), rtol=1e-6)


def test_factors_that_do_not_interact_are_balanced_one_at_a_time():
    rng = np.random.default_rng(0)
    data = {f"f{j}": rng.choice(list("abcdef"), 2000) for j in range(30)}
    data |= {"y": rng.normal(size=2000), "k": rng.integers(3, size=2000)}
    fit = bh.ols("y ~ . - k", data)
    expected = fit.coef[0] + fit.coef[6:].sum() / 6 + np.append(0, fit.coef[1:6])
    assert_allclose(bh.means(fit, data, "f0").estimate, expected)
    with pytest.raises(bh.BetahatError, match="limit of 5,000,000"):
        bh.means(bh.ordinal("k ~ . - y", data), data, "f0")


@pytest.mark.parametrize("average", ["balanced", "observed"])
def test_a_level_of_zeros_leaves_the_others_their_errors(average):
    data = {"g": list("aaabbbccc"), "y": [0, 0, 0, 1, 2, 3, 4, 4, 4]}
    with quietly():
        fit = bh.poisson("y ~ g", data)
    with pytest.warns(bh.BetahatWarning, match="Separation"):
        found = bh.means(fit, data, "g", average=average)
        pairs = found.pairs()
    assert_allclose(found.estimate, [0, 2, 4], atol=1e-9)
    assert_allclose(found.std_error, np.sqrt([np.nan, 2 / 3, 4 / 3]), rtol=1e-6)
    assert_allclose(pairs.estimate, [0, 0, 0.5], atol=1e-9)
    assert np.isnan(pairs.p_value).tolist() == [True, True, False]


def test_a_mean_of_one_cluster_has_no_error():
    data = SEATS.with_columns(g=pl.when(pl.col("Education") == 10).then(1).otherwise(0))
    with quietly():
        found = bh.means(bh.ols("Sales ~ 0 + C(g)", data, cluster="Education"), data, "g")
    assert np.isnan(found.std_error).tolist() == [False, True]
    assert "one or two clusters" in found.notes[0]


def test_a_factor_may_share_a_name_with_a_column_of_the_table():
    data = SEATS.rename({"US": "class"})
    table = bh.means(bh.multinomial("ShelveLoc ~ class", data), data, "class").tidy()
    assert table.select("class_", "class").row(1) == ("Yes", "Bad")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factors": "Shelveloc"}, "no predictor 'Shelveloc'.*'ShelveLoc'"),
        ({"factors": "Urban", "by": "Urban"}, "named twice"),
        ({"factors": 3}, "column's name"),
        ({"at": {"Sales": ["a"]}}, "finite numbers"),
        ({"at": {"Sales": []}}, "empty"),
        ({"at": {"Urban": "Maybe"}}, "not among the labels"),
        ({"at": {"Age": 3}}, "no predictor 'Age'"),
        ({"at": {"Sales": range(20_000)}}, "limit of 10,000"),
        ({"at": {"Sales": range(1_000)}}, "limit of 100,000"),
        ({"average": "equal"}, "balanced"),
        ({"factors": "Sales"}, "only one mean"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.means(bh.logit(RISK, SEATS), SEATS, **options).pairs()


@pytest.mark.parametrize("case", R["type_3"], ids=lambda case: str(list(case["fit"].values())))
@pytest.mark.parametrize("baselines", [("Bad", "No"), ("Medium", "Yes")])
def test_type_3_matches_car_whatever_the_baselines(case, baselines):
    data = SEATS
    for name, first in zip(("ShelveLoc", "Urban"), baselines, strict=True):
        levels = [first, *sorted(set(data[name]) - {first})]
        data = data.with_columns(pl.col(name).cast(pl.Enum(levels)))
    found = bh.anova(bh.fit(data=data, **case["fit"]), data=data, kind="III")
    assert_allclose(found["p_value"].drop_nulls(), case["p_value"], rtol=1e-6)


@pytest.mark.parametrize("model", ["ols", "poisson"])
def test_type_3_is_the_same_under_sum_contrasts(model):
    formulas = ["Price ~ ShelveLoc * US * Urban", "Price ~ C(ShelveLoc, contr.sum) * US * Urban"]
    plain, summed = (bh.anova(bh.fit(f, SEATS, model), data=SEATS, kind="III") for f in formulas)
    assert_allclose(plain["statistic"], summed["statistic"], rtol=1e-6)


@pytest.mark.parametrize("n_rows", [300, 160_000])  # large data starts from a sample
def test_type_3_refits_are_those_of_columns_coded_by_hand(n_rows):
    rng = np.random.default_rng(1)
    a, b = rng.choice(7, n_rows), rng.choice([-1, 1, 1], n_rows)
    x = rng.normal(50, 1, n_rows)
    data = {"a": a, "b": b, "x": x, "y": rng.poisson(np.exp(1 + 0.05 * b * (a == 2)))}
    data["s"] = (a[:, None] == np.arange(6)) - 1.0 * (a[:, None] == 6)
    fit = bh.poisson("y ~ C(a) * C(b) + C(b) * x", data)
    data["c"] = x - x.mean()
    smaller = ["b + c + s:b + b:c", "s + c + s:b + b:c", "s + b + s:b + b:c"]
    expected = [bh.poisson(f"y ~ {terms}", data).deviance - fit.deviance for terms in smaller]
    assert_allclose(bh.anova(fit, data=data, kind="III")["deviance"][:3], expected, atol=1e-6)


def test_trials_weight_an_observed_average():
    data = SEATS.with_columns(n=pl.col("Advertising") + pl.col("Age"))
    fits = [
        bh.logit("Advertising ~ US + Price", data, trials="n"),
        bh.logit("cbind(Advertising, Age) ~ US + Price", data),
    ]
    for fit in fits:
        share = data["Advertising"].sum() / data["n"].sum()
        assert_allclose(bh.means(fit, data, average="observed").estimate, share)


def test_a_value_outside_a_domain_is_blamed_on_the_grid():
    with pytest.raises(bh.BetahatError, match=r"log\(Price\).*with at="):
        bh.means(bh.ols("Sales ~ log(Price)", SEATS), SEATS, at={"Price": [-1, 100]})


def test_bins_are_levels_unless_the_number_is_set():
    fit = bh.ols("Sales ~ cut(Age, c(20, 40, 60, 90))", SEATS)
    bins = bh.means(fit, SEATS, "Age").estimate
    assert_allclose(bins, fit.predict({"Age": [30, 50, 70]}))
    assert_allclose(bh.means(fit, SEATS, at={"Age": [70, 30]}).estimate, bins[[2, 0]])
    with pytest.raises(bh.BetahatError, match="with at="):
        bh.means(fit, SEATS, at={"Age": 100})


def test_one_row_sets_the_numbers():
    fit, row = bh.ols("Sales ~ US + Price", SEATS), {"US": ["No"], "Price": [200]}
    assert bh.means(fit, row, "US").estimate[0] == pytest.approx(fit.coef @ [1, 0, 200])


def test_type_3_refuses_an_empty_cell():
    with quietly(), pytest.raises(bh.BetahatError, match=r"empty cells.*kind='II'"):
        bh.anova(bh.ols("Sales ~ ShelveLoc * US", TABLES["gappy"]), kind="III")


@pytest.mark.parametrize("response", ["I(Price / log(10))", "I(Price - log(2))"])
def test_the_logarithm_of_a_constant_does_not_bar_ratios(response):
    shelves = bh.means(bh.ols(f"{response} ~ US", SEATS), SEATS, "US")
    assert_allclose(shelves.pairs(scale="ratio").estimate, np.divide(*shelves.estimate))


@pytest.mark.parametrize(
    "response",
    [
        "log(Price)",
        "log10(Price / Age)",
        "100 * log(Price + 1)",
        "I(log(Price) - log(Age))",
        "I(log(Price / Age) / 2)",
        "I(100 * (Sales - log(Age)))",
    ],
)
def test_ratios_of_logarithms_are_refused(response):
    fit = bh.ols(f"{response} ~ ShelveLoc", SEATS)
    shelves = bh.means(fit, SEATS, "ShelveLoc")
    for ask in (
        lambda: shelves.pairs(scale="ratio"),
        lambda: shelves.contrast("pairwise", scale="ratio"),
        lambda: bh.marginal_effects(fit, SEATS, scale="ratio"),
    ):
        with pytest.raises(bh.BetahatError, match="would change with the units"):
            ask()
    with pytest.raises(bh.BetahatError, match="ratios of geometric means"):
        fit.tidy(exponentiate=True)


def test_an_odds_ratio_within_a_stratum_is_a_coefficient_of_the_nested_fit():
    test = bh.logit(RISK, SEATS).test("Urban[Yes] + ShelveLoc[Good]:Urban[Yes]")
    nested = bh.logit("US ~ ShelveLoc + ShelveLoc:Urban + Sales", SEATS)
    expected = nested.tidy(0.9, exponentiate=True).filter(term="ShelveLoc[Good]:Urban[Yes]")
    assert_allclose(test.tidy(0.9, exponentiate=True).drop("hypothesis"), expected.drop("term"))
    with pytest.raises(bh.BetahatError, match="no ratio"):
        bh.ols("Sales ~ Price", SEATS).test("Price").tidy(exponentiate=True)


@pytest.mark.parametrize("model", ["ols", "poisson"])
def test_a_summary_gives_a_large_factor_one_line(model):
    fit = bh.fit("Price ~ C(Age) + Sales", SEATS, model)
    table, joint = fit.summary().grids
    assert table.columns["term"] == ["Intercept", "Sales"]
    test = fit.test("C(Age)")
    name, *numbers = (column[0] for column in joint.columns.values())
    assert name == "C(Age)"
    assert_allclose(numbers, [55, test.statistic, test.p_value])
    assert len(fit.tidy()) == 57


def test_a_saturated_multinomial_has_the_errors_of_proportions():
    fit = bh.multinomial("C(Education) ~ US", SEATS)  # more classes than columns
    table = bh.means(fit, SEATS, "US").tidy().join(SEATS.group_by("US").len(), on="US")
    expected = (table["estimate"] * (1 - table["estimate"]) / table["len"]).sqrt()
    assert_allclose(table["std_error"], expected, rtol=1e-6)


def test_the_summary_lists_the_values_that_at_averages_over():
    fit = bh.ols("Sales ~ Urban + US + ShelveLoc + Price", SEATS)
    found = bh.means(fit, SEATS, "US", at={"Price": [90, 120], "ShelveLoc": ["Bad", "Good"]})
    facts = dict(found.summary().facts)
    assert facts["Balanced over"] == "Urban, ShelveLoc (Bad, Good), Price (90, 120)"


def test_at_sets_a_date_by_a_date_and_not_by_a_number():
    days = np.arange(len(SEATS))
    data = SEATS.with_columns(opened=np.datetime64("2020-01-01") + days, days=days)
    by_date, by_days = (bh.ols(f"Sales ~ US + {name}", data) for name in ("opened", "days"))
    assert_allclose(
        bh.means(by_date, data, "US", at={"opened": "2020-02-01"}).tidy()["estimate"],
        bh.means(by_days, data, "US", at={"days": 31}).tidy()["estimate"],
    )
    with pytest.raises(bh.BetahatError, match="dates, not 2020"):
        bh.means(by_date, data, "US", at={"opened": 2020})


def test_the_levels_of_a_condition_are_headed_by_it_and_not_by_its_column():
    data = {"y": [1.0, 2, 3, 7, 9, 11], "smokes": [0, 0, 0, 1, 1, 1]}
    fit = bh.ols("y ~ I(smokes == 0)", data)
    for asked in ({"factors": "smokes"}, {"by": "smokes"}):
        table = bh.means(fit, data, **asked).tidy()
        assert list(table["I(smokes == 0)"]) == [False, True]
        assert list(table["estimate"]) == pytest.approx([9, 2])
