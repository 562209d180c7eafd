"""A logit with short absorbed levels is `survival::clogit`; other binomial fits are refused."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import HERE, in_batches, r_answers

import betahat as bh

R = r_answers("conditional")
PANEL = pl.read_csv(HERE / "data" / "panel.csv").with_columns(
    n=1 + pl.col("year") % 3,
    trials=pl.max_horizontal("k", 1 + pl.col("year") % 4),
    firm_weight=1 + pl.col("firm") % 4,
)
ONE_CASE = PANEL.filter((pl.col("b") == 0) | pl.struct("firm", "b").is_first_distinct())
FORMULA = "b ~ x + z | firm"

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


def is_conditional(fit):
    return str(fit).startswith("Conditional logistic regression")


def levels_of(size, n_levels=40, seed=0):
    rng = np.random.default_rng(seed)
    unit, x = np.arange(size * n_levels) // size, rng.normal(size=size * n_levels)
    y = rng.logistic(size=len(x)) < x + rng.normal(size=n_levels)[unit]
    return pl.DataFrame({"y": y * 1, "x": x, "unit": unit, "half": np.arange(len(x)) % 2})


@pytest.mark.parametrize("name", R["fits"])
@pytest.mark.parametrize("batch_rows", [37, 10_000])
def test_the_fit_is_clogits(name, batch_rows):
    case, rows = R["fits"][name], PANEL.sample(fraction=1, shuffle=True, seed=0)
    if name == "trials":  # a firm of one row adds a constant to the log likelihood
        case = {key: x for key, x in case.items() if key not in ("log_likelihood", "aic")}
    fit = bh.logit(case["formula"], in_batches(rows, batch_rows), **dict(case["options"]))
    assert_allclose(fit.coef, case["estimate"], rtol=1e-8)
    assert_allclose(fit.std_error, case["std_error"], rtol=1e-7)
    for key in case.keys() & {"log_likelihood", "aic", "statistic"}:
        assert getattr(fit, key) == pytest.approx(case[key], rel=1e-9)


def test_the_summary_says_so_and_glm_agrees():
    fit = bh.logit(FORMULA, PANEL)
    assert is_conditional(fit)
    assert "unlike C(firm)" in str(fit)
    assert_allclose(bh.glm(FORMULA, PANEL, "binomial").coef, fit.coef)


@pytest.mark.parametrize(
    ("options", "clusters"),
    [({"cluster": "state"}, "state"), ({"cluster": "firm"}, "firm"), ({"vcov": "HC0"}, "firm")],
)
def test_sandwiches_are_survivals_times_the_usual_correction(options, clusters):
    fit = bh.logit(FORMULA, ONE_CASE, **options)
    n = ONE_CASE.filter(pl.col("b").n_unique().over("firm") == 2)[clusters].n_unique()
    assert_allclose(fit.std_error, np.sqrt(n / (n - 1)) * np.array(R[clusters]), rtol=1e-7)


def test_a_combination_of_columns_is_one_factor():
    rows = ONE_CASE.with_columns(tens=pl.col("firm") // 10, ones=pl.col("firm") % 10)
    fits = [bh.logit(f"b ~ x + z | {f}", rows, vcov="HC1") for f in ("tens:ones", "firm")]
    assert_allclose(*([fit.coef, fit.std_error] for fit in fits))


def test_a_weight_repeats_its_whole_level():
    assert_allclose(bh.logit(FORMULA, PANEL, weights="firm_weight").coef, R["weighted"], rtol=1e-8)


def test_a_level_of_very_many_trials_is_fishers_conditional_odds_ratio():
    rows = {"s": [30_000, 29_000], "n": [50_000, 50_000], "x": [1, 0], "id": [0, 0]}
    empty = {"s": [0] * 4000, "n": [1] * 4000, "x": [0] * 4000, "id": range(1, 4001)}
    fit = bh.logit("s ~ x | id", {k: [*rows[k], *empty[k]] for k in rows}, trials="n")
    support = np.arange(9_000, 50_001)
    logs = stats.binom.logpmf([support, 59_000 - support], 50_000, 0.5).sum(axis=0)
    chances = special.softmax(logs + fit.coef[0] * support)
    assert is_conditional(fit)
    assert chances @ support == pytest.approx(30_000, abs=1e-5)
    assert fit.std_error[0] == pytest.approx((chances @ (support - 30_000) ** 2) ** -0.5, rel=1e-7)


def test_extreme_rows_are_as_by_enumeration():
    rows = levels_of(5).with_columns(
        pl.col("x") * pl.when(pl.col("unit") < 3).then(60).otherwise(1)
    )

    def loss(slope):
        total = 0.0
        for own in rows.partition_by("unit"):
            x, y = own["x"].to_numpy() * slope, own["y"].to_numpy()
            total += special.logsumexp([sum(c) for c in combinations(x, y.sum())]) - x @ y
        return total

    fit, best = bh.logit("y ~ x | unit", rows), optimize.minimize_scalar(loss, (0, 1), tol=1e-10)
    assert_allclose([fit.coef[0], fit.log_likelihood], [best.x, -best.fun], rtol=1e-6)


def test_predictions_add_up_to_each_levels_successes_and_are_saved(tmp_path):
    bh.save(bh.logit("b ~ x + offset(w) | firm", PANEL), tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    rows = PANEL.with_columns(p=fit.probability(PANEL)).drop_nans()
    sums = rows.group_by("firm").agg(pl.sum("p", "b"))
    assert_allclose(sums["p"], sums["b"], rtol=1e-9)
    rest = special.logit(rows["p"].to_numpy()) - rows["w"] - fit.coef[0] * rows["x"]
    effects = dict(fit.fixed_effects().select("level", "estimate").iter_rows())
    assert_allclose(rest, [effects[str(firm)] for firm in rows["firm"]], atol=1e-9)
    assert is_conditional(fit)
    assert bh.evaluate(fit, PANEL).nobs == fit.nobs


def test_anova_refits_conditionally():
    fit, small = bh.logit(FORMULA, PANEL), bh.logit("b ~ x | firm", PANEL)
    gains = [small.statistic, fit.statistic - small.statistic]
    assert_allclose(bh.anova(fit, data=PANEL)["deviance"], gains, rtol=1e-7)
    assert bh.anova(small, fit)["statistic"][1] == pytest.approx(gains[1])


def test_the_bootstrap_draws_whole_levels():
    rows = levels_of(2, 300)
    fit = bh.logit("y ~ x | unit", rows, cluster="unit")
    estimates = np.asarray(bh.bootstrap(fit, rows, replicates=40).estimates)
    assert np.median(estimates) == pytest.approx(fit.coef[0], abs=fit.std_error[0] / 2)
    assert estimates.std() == pytest.approx(fit.std_error[0], rel=0.3)


def test_a_separating_column_leaves_the_fit_of_the_other_rows():
    rows = PANEL.with_columns(sure=(pl.col("b") == 1) & (pl.col("z") > 57), twice=2 * pl.col("x"))
    fit = bh.logit("b ~ x + twice + sure | firm", rows, cluster="state")
    others = bh.logit("b ~ x | firm", rows.filter(~pl.col("sure")), cluster="state")
    assert_allclose(fit.coef, [others.coef[0], np.nan, np.inf])
    assert fit.std_error[0] == pytest.approx(others.std_error[0])


def test_the_rule_counts_rows_before_any_are_dropped_and_however_they_are_written():
    assert is_conditional(bh.logit("y ~ x | unit", levels_of(29)))
    assert not is_conditional(bh.logit("y ~ x | unit", levels_of(30)))
    doubled = levels_of(15).with_columns(two=2)
    assert not is_conditional(bh.logit("y ~ x | unit", doubled, counts="two"))
    assert not is_conditional(bh.logit("y ~ x | unit", doubled, trials="two"))
    assert bh.glm("y ~ x | unit", levels_of(10, 200), "binomial", link="probit").n_separated


@pytest.mark.parametrize(
    ("factors", "options"),
    [
        ("half + unit", {"family": "binomial"}),
        ("unit", {"family": "binomial", "link": "probit"}),
        ("unit", {"family": "quasibinomial"}),
    ],
)
def test_other_binomial_fits_of_short_levels_are_refused(factors, options):
    with pytest.raises(bh.BetahatError, match=r"'unit' average 9 rows.* ols.* mixed"):
        bh.glm(f"y ~ x | {factors}", levels_of(9), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "year"}, "each level of 'firm' to lie in one cluster"),
        ({"weights": "w"}, "'w' varies within levels"),
        ({"vcov": "HC3", "cluster": "state"}, "HC3 .* conditional logit"),
    ],
)
def test_what_would_split_a_level_is_refused(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.logit(FORMULA, PANEL, **options)


@pytest.mark.parametrize("verb", [bh.marginal_effects, bh.profile_intervals])
def test_a_refusal_does_not_advise_the_biased_fit(verb):
    rows = levels_of(4)
    with pytest.raises(bh.BetahatError, match="as terms would bias the fit"):
        verb(bh.logit("y ~ x | unit", rows), rows)


def test_one_cluster_left_after_dropping_levels_is_not_blamed_on_the_column():
    data = {"firm": np.arange(24) // 8, "x": np.arange(24) % 5, "b": [0, 1] * 4 + [0] * 8 + [1] * 8}
    with pytest.raises(bh.BetahatError, match="'firm' has one value in the rows used"):
        bh.logit("b ~ x | firm", data, cluster="firm")
