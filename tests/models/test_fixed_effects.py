"""Absorbed fixed effects give fixest's answers, and those of fitting their indicators."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import HERE, in_batches, quietly, r_answers

import betahat as bh
from betahat.base import limits, tuning
from betahat.models.glm import conditional_logit
from betahat.solvers.absorb import fixed_effects, within
from betahat.store.soundness import require_sound

R = r_answers("panels")
PANEL = pl.read_csv(HERE / "data" / "panel.csv")
TWO_WAY = "y ~ x + z | firm + year"

pytestmark = pytest.mark.filterwarnings("ignore:Dropped .* fixed effects fit perfectly")


def fitted(formula, data=PANEL, model="ols", **options):
    with quietly():
        return bh.fit(formula, data, model, **options)


def means(fit, data):
    with quietly():
        return fit.augment(data)["fitted"].to_numpy()


def with_indicators(formula):
    terms, factors = formula.split(" | ")
    return " + ".join([terms, *(f"C({name})" for name in factors.split(" + "))])


@pytest.fixture
def short_levels_allowed(monkeypatch):
    """fixest fits binomial models to levels so short that betahat refuses them as biased."""
    monkeypatch.setattr(conditional_logit, "_REFUSED_BELOW", 0)


@pytest.mark.usefixtures("short_levels_allowed")
@pytest.mark.parametrize("name", R["fits"])
def test_estimates_and_rows_are_fixests(name):
    case = R["fits"][name]
    fit = fitted(case["formula"], **dict(case["options"]))
    assert_allclose(fit.coef, case["estimate"], rtol=1e-6)
    assert fit.nobs == case["nobs"]
    with quietly():
        assert fit.fixed_effects()["factor"].unique_counts().to_list() == case["levels"]
    assert {name: getattr(fit, name) for name in case["glance"]} == pytest.approx(case["glance"])
    predicted = means(fit, PANEL)
    assert_allclose(predicted[~np.isnan(predicted)][:20], case["fitted"], rtol=1e-6)


@pytest.mark.usefixtures("short_levels_allowed")
@pytest.mark.parametrize("name", R["fits"])
@pytest.mark.parametrize("kind", R["fits"]["one"]["errors"])
def test_errors_are_fixests(name, kind):
    case = R["fits"][name]
    errors = {"vcov": kind} if kind in ("classical", "HC1") else {"cluster": kind.split()}
    fit = fitted(case["formula"], **dict(case["options"]), **errors)
    table = fit.tidy()
    if kind == "classical" and name in ("quasipoisson", "gamma"):
        # fixest allows for the effects in the dispersion, and then for a second time.
        twice = table["std_error"] * np.sqrt((fit.nobs - 1) / fit.df_residual)
        p_values = 2 * stats.t.sf(np.abs(fit.coef) / twice.to_numpy(), fit.df_residual)
        table = {"std_error": twice, "p_value": p_values}
    assert_allclose(table["std_error"], case["errors"][kind]["std_error"], rtol=1e-6)
    assert_allclose(table["p_value"], case["errors"][kind]["p_value"], rtol=1e-4)


def test_the_effects_are_fixests():
    listed = fitted(TWO_WAY).fixed_effects().iter_rows()
    expected = {(f, level): x for f, own in R["effects"].items() for level, x in own.items()}
    assert {(factor, level): x for factor, level, x in listed} == pytest.approx(expected, abs=1e-7)


def random_panel(seed):
    """Workers at firms, unbalanced, in up to three markets that no one moves between."""
    rng = np.random.default_rng(seed)
    worker = np.repeat(np.arange(40), rng.integers(1, 9, 40))
    n, market = len(worker), worker % rng.integers(1, 4)
    moved = rng.random(n) < rng.choice([0.1, 0.6])
    x, u = rng.normal(size=(2, n)) + rng.normal(size=40)[worker] / 2
    return pl.DataFrame(
        {
            "worker": worker * 10**seed - 7,
            "firm": [f"f{k}" for k in market * 10 + (worker // 3 + moved) % 5],
            "year": rng.integers(0, 3, n) / 2,
            "x": x,
            "u": 1e5 + u,
            "g": rng.choice(list("abcdefg"), n),
            "w": rng.uniform(0.2, 5, n),
            "n": rng.integers(1, 3, n),
            "y": x + rng.normal(size=n),
            "k": 1 + rng.poisson(rng.gamma(2, np.exp(1 + x / 2))),
        }
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"weights": "w", "counts": "n"}),
        ("k", {"model": "poisson", "counts": "n"}),
        ("k", {"model": "glm", "family": "gamma", "weights": "w"}),
        ("k", {"model": "glm", "family": "negative_binomial"}),
        ("k", {"model": "glm", "family": "poisson", "link": "sqrt"}),
    ],
    ids=["ols", "poisson", "gamma", "negative_binomial", "sqrt"],
)
def test_absorbing_equals_fitting_the_indicators(seed, response, options):
    rows, factors = random_panel(seed), " + ".join(["worker", "firm", "year"][: 1 + seed % 3])
    formula = f"{response} ~ x + u + g | {factors}"
    fit = fitted(formula, in_batches(rows, [7, 60, 999][seed // 4]), **options, vcov="HC0")
    rows = rows.filter(~np.isnan(means(fit, rows)))
    full = fitted(with_indicators(formula), rows, **options, vcov="HC0")
    own = slice(1, 1 + len(fit.coef))
    assert fit.nobs == full.nobs
    assert_allclose(fit.coef, full.coef[own], atol=1e-7)
    assert_allclose(fit.std_error, full.std_error[own], rtol=1e-6)
    assert_allclose(fit.log_likelihood, full.log_likelihood)
    # Every worker at every firm: both know the same combinations.
    crossed = rows.drop("firm").join(rows.select("firm").unique(), how="cross")
    assert_allclose(means(fit, crossed), means(full, crossed), rtol=1e-6, atol=1e-6)


def chain(n_firms):
    """Firms in a line, each joined to the next by one worker."""
    rng = np.random.default_rng(0)
    worker = np.repeat(np.arange(3 * n_firms), 3)
    firm = worker // 3 + (np.arange(len(worker)) % 9 == 8)
    x = rng.normal(size=len(worker)) + firm / 10
    return {"worker": worker, "firm": firm, "year": rng.integers(0, 4, len(x)), "x": x}


def test_a_poorly_connected_panel_is_exact_in_few_steps(monkeypatch):
    rows = chain(3000)
    rows["tenure"] = np.sqrt(rows["firm"]) - np.sin(rows["worker"])
    rows["y"] = 2 * rows["x"] + rows["tenure"] + rows["year"] ** 2
    monkeypatch.setattr(limits, "ABSORB_STEPS", 40)
    fit = fitted("y ~ x + tenure | worker + firm + year", rows)
    assert_allclose(fit.coef, [2, np.nan], rtol=1e-12)
    assert_allclose(fit.predict({k: v[:-1] for k, v in rows.items()}), rows["y"][:-1], atol=1e-7)


@pytest.mark.parametrize("between", [1, 1e6])
def test_large_data_spares_a_pass_only_where_that_is_exact(between, monkeypatch):
    rows = PANEL.with_columns(pl.col("x") + between * pl.col("firm").sin())
    expected = fitted(TWO_WAY, rows)
    monkeypatch.setattr(within, "is_small", lambda rows: False)
    fit = fitted(TWO_WAY, rows)
    assert_allclose([fit.coef, fit.std_error], [expected.coef, expected.std_error], rtol=1e-9)


def test_summaries_that_are_added_up_along_the_way_give_the_same_fit(monkeypatch):
    expected = fitted("y ~ x | firm + manager + state:year", cluster=["state", "year"])
    monkeypatch.setattr(tuning, "PENDING_GROUP_LABELS", 10)
    monkeypatch.setattr(tuning, "PENDING_GROUP_PAIRS", 10)
    fit = fitted(expected.formula, in_batches(PANEL, 9), cluster=["state", "year"])
    assert_allclose([fit.coef, fit.std_error], [expected.coef, expected.std_error], rtol=1e-9)


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_columns_that_the_effects_absorb_are_aliased_by_name(model, response):
    formula = f"{response} ~ founded + x + I(year - founded) + I(x + founded / 7) | firm + year"
    with pytest.warns(bh.BetahatWarning, match="'founded', 'I.year - founded.', 'I.x .*absorbed"):
        fit = bh.fit(formula, PANEL, model)
    alone = fitted(f"{response} ~ x | firm + year", model=model)
    assert_allclose(fit.coef, [np.nan, alone.coef[0], np.nan, np.nan])
    assert_allclose(means(fit, PANEL), means(alone, PANEL))
    assert np.isnan(means(fit, PANEL.with_columns(pl.col("founded") + 1))).all()


def test_a_huge_offset_in_a_column_costs_no_digits():
    rows = PANEL.with_columns(pl.col("z").round() + 1e12, pl.col("y") + 1e6)
    expected = fitted(TWO_WAY, PANEL.with_columns(pl.col("z").round()))
    assert_allclose(fitted(TWO_WAY, rows).coef, expected.coef, rtol=1e-7)


def test_dropped_rows_are_counted_by_cause():
    rows = {
        "id": [1, 2, 2, 3, 3, 3, 4, 4, 5, 5],
        "x": [0, 1, 2, 1, 2, 4, 0, 1, 3, 1],
        "k": [4, 0, 0, 1, 2, 1, 3, 5, 0, 2],
    }
    with pytest.warns(bh.BetahatWarning, match=r"Dropped 3 rows .*\(1 singleton.*; 2 in levels"):
        fit = bh.poisson("k ~ x | id", rows)
    assert (fit.nobs, fit.n_singletons, fit.n_separated) == (7, 1, 2)
    assert "id (3 levels)" in str(fit)
    assert fitted("k ~ x | id", rows | {"n": [2] + [1] * 9}, counts="n").nobs == 11
    with pytest.raises(bh.BetahatError, match="No rows are left"):
        bh.ols("k ~ x | id", rows | {"id": range(10)})


def test_a_term_that_separates_has_no_finite_estimate():
    rows = PANEL.with_columns(closed=(pl.col("k") == 0) & (pl.col("z") > 56))
    with pytest.warns(bh.BetahatWarning, match="no finite estimate for 'closed"):
        fit = bh.poisson("k ~ x + closed | firm + year", rows, cluster="firm")
    others = fitted("k ~ x | firm + year", rows.filter(~pl.col("closed")), "poisson")
    assert_allclose(fit.coef, [others.coef[0], -np.inf], rtol=1e-7)
    assert np.isnan(fit.std_error).tolist() == [False, True]


def test_a_saved_model_predicts_what_the_data_identifies(tmp_path):
    rows = {"a": list("ppqqrrss"), "b": [1, 2, 1, 2, 3, 4, 3, 4], "y": [1, 2, 3, 5, 1, 4, 2, 2]}
    bh.save(bh.ols("y ~ 1 | a + b", rows), tmp_path / "fit.json")
    fit = bh.load(tmp_path / "fit.json")
    with pytest.warns(bh.BetahatWarning, match="1 row as missing: .* fixed effects"):
        assert_allclose(fit.predict({"a": ["p", "p"], "b": ["2", "3"]}), [2.25, np.nan])
    with pytest.warns(bh.BetahatWarning, match="not connected"):
        fit.fixed_effects()
    with pytest.raises(bh.BetahatError, match="'b' has the unseen level 9 in row 2"):
        fit.predict({"a": ["p", "p"], "b": [1, 9]})
    with pytest.warns(bh.BetahatWarning, match=r"unseen levels \(b: 1\)"):
        assert np.isnan(fit.predict({"a": ["p"], "b": [9]}, unseen="missing")).all()


def test_ids_may_be_of_any_type(tmp_path):
    expected = fitted(TWO_WAY, cluster="firm")
    firm, year = pl.col("firm"), pl.col("year")
    for rows in (
        PANEL.with_columns(firm + 2**62, pl.date(year, 1, 1).alias("year")),
        PANEL.with_columns(firm.cast(pl.UInt64) + 2**63, year.cast(pl.Float32) / 10),
        PANEL.with_columns(firm.cast(pl.Int8), year.cast(pl.String).cast(pl.Categorical)),
    ):
        rows.write_csv(tmp_path / "rows.csv")
        for data in (rows, tmp_path / "rows.csv"):
            fit = fitted(TWO_WAY, data, cluster="firm")
            assert_allclose(fit.std_error, expected.std_error)
            assert_allclose(means(fit, data), means(expected, PANEL))
            assert fit.fixed_effects()["level"].n_unique() == len(expected.fixed_effects())


def test_a_gap_in_an_absorbed_column_drops_its_row_and_a_dot_leaves_the_column_out():
    rows = PANEL.select("y", "x", "z", "year", firm=pl.when(pl.col("g") != "a").then("firm"))
    fit = fitted("y ~ . | firm + year", rows)
    assert_allclose(fit.coef, fitted(TWO_WAY, rows.drop_nulls()).coef)
    assert fit.n_dropped == rows["firm"].null_count()


def did(n_units, n_years, n_treated, rng):
    unit, year = np.divmod(np.arange(n_units * n_years), n_years)
    treated = 1.0 * ((unit < n_treated) & (year >= n_years // 2))
    y = rng.normal(size=n_units)[unit] + year + rng.normal(size=len(unit))
    return {"unit": unit, "state": unit // 2, "year": year, "d": treated, "y": y}


def test_intervals_cover_with_two_periods():
    rng = np.random.default_rng(0)
    fits = [bh.ols("y ~ d | unit + year", did(80, 2, 40, rng), cluster="state") for _ in range(300)]
    assert 0.92 < np.mean([fit["d"]["p_value"] > 0.05 for fit in fits]) < 0.98


def test_indicators_nested_in_the_clusters_point_to_the_bar():
    rows = did(80, 2, 40, np.random.default_rng(0))
    notes = fitted("y ~ d + C(unit) + C(year)", rows, cluster="state").notes
    assert [note[:7] for note in notes if "42% too large" in note and "|" in note] == ["C(unit)"]
    crossing = fitted("y ~ d + C(unit)", rows | {"other": np.arange(160) % 40}, cluster="other")
    assert not any("nested" in note for note in crossing.notes)
    with pytest.raises(bh.BetahatError, match=r"10,000 levels.* \| "):
        bh.ols("y ~ C(unit)", did(10_001, 2, 1, np.random.default_rng(0)))


def test_one_treated_unit_has_no_test():
    with pytest.warns(bh.BetahatWarning, match="No standard error or test for 'd'"):
        fit = bh.ols("y ~ d | unit + year", did(60, 6, 1, np.random.default_rng(0)), cluster="unit")
    assert np.isnan([fit["d"]["p_value"], fit.p_value]).all()


@pytest.mark.parametrize("factors", ["firm", "year", "firm + year", "firm + manager + year"])
def test_the_jackknife_leaves_out_each_cluster(factors):
    fit = fitted(f"y ~ x + z | {factors}", weights="w", cluster="state", vcov="HC3")
    others = (PANEL.filter(pl.col("state") != state) for state in PANEL["state"].unique())
    shifts = np.array([fitted(fit.formula, rows, weights="w").coef - fit.coef for rows in others])
    assert_allclose(fit.vcov, shifts.T @ shifts, rtol=1e-7)


def test_tests_of_terms_are_those_of_the_indicators():
    rows = PANEL.filter(pl.len().over("firm") > 1)
    fit, small = (fitted(f"y ~ {terms} | firm + year", rows) for terms in ("x + g + z", "x"))
    full, fewer = (fitted(f"y ~ C(firm) + C(year) + {t}", rows) for t in ("x + g + z", "x"))
    for kind in ("sequential", "II"):
        assert_allclose(
            bh.anova(fit, kind=kind)["p_value"], bh.anova(full, kind=kind)["p_value"][2:]
        )
    assert_allclose(bh.anova(small, fit).row(1), bh.anova(fewer, full).row(1))
    assert fit.p_value == pytest.approx(full.test("x", "g", "z").p_value)
    assert_allclose(bh.vif(fit)["vif"] >= 1, True)
    with pytest.raises(bh.BetahatError, match="same fixed effects"):
        bh.anova(fitted("y ~ x | firm", rows), fit)


@pytest.mark.parametrize("data", [None, PANEL], ids=["by terms", "by rows"])
def test_the_effects_hold_the_constant_that_nests_a_line_in_a_curve(data):
    line, curve = (fitted(f"y ~ {terms} | firm", cluster="firm") for terms in ("z", "poly(z, 2)"))
    assert bh.anova(line, curve, data=data)["p_value"][1] == pytest.approx(
        curve.tidy()["p_value"][1]
    )


def test_effects_alone_can_be_fitted_and_checked():
    fit = fitted("y ~ 1 | firm", cluster="state")
    expected = PANEL.select(pl.when(pl.len().over("firm") > 1).then(pl.mean("y").over("firm")))
    assert_allclose(means(fit, PANEL), expected.to_series().to_numpy())
    assert "residuals go unchecked" in str(bh.check(fit, PANEL))


def test_tests_by_refits_keep_the_effects():
    fit, small = (fitted(f"k ~ {terms} | firm + year", model="poisson") for terms in ("x + z", "x"))
    assert bh.anova(fit, data=PANEL)["deviance"][1] == pytest.approx(small.deviance - fit.deviance)
    with pytest.raises(bh.BetahatError, match="other levels"):
        bh.anova(fit, data=PANEL.with_columns(pl.col("year").shuffle(0)))


def test_marginal_effects_are_those_of_the_indicators():
    terms, rows = "poly(x, 2) * g + founded + z:year", PANEL.filter(pl.len().over("firm") > 1)
    full = fitted(f"y ~ C(firm) + C(year) + {terms}".replace("founded + ", ""), rows, vcov="HC0")
    with quietly():
        ours = bh.marginal_effects(fitted(f"y ~ {terms} | firm + year", vcov="HC0"), PANEL).tidy()
        theirs = bh.marginal_effects(full, rows).tidy().filter(pl.col("term").is_in(list("xgz")))
    assert ours["term"].to_list() == ["x", "g", "g", "founded", "z"]
    assert np.isnan(ours["estimate"][3])
    columns = ["estimate", "std_error"]
    assert_allclose(ours[[0, 1, 2, 4], columns], theirs[columns], rtol=1e-6)


def test_resampling_keeps_the_effects():
    fit = fitted(TWO_WAY, cluster="firm")
    spread = bh.bootstrap(fit, PANEL, replicates=200).tidy()["std_error"]
    assert_allclose(spread, fit.std_error, rtol=0.2)
    with quietly():
        results = [bh.cross_validate(f, PANEL) for f in ("y ~ x | year", "y ~ x + C(year)")]
    assert_allclose(*(result.tidy()["estimate"] for result in results))


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("predict_interval", lambda fit: fit.predict_interval(PANEL)),
        ("confounding", lambda fit: bh.confounding(fit, PANEL)),
        ("bootstrap", lambda fit: bh.bootstrap(fit, PANEL)),
        ("marginal_effects", lambda fit: bh.marginal_effects(fit, PANEL, scale="ratio")),
        ("model_matrix", lambda _: bh.model_matrix(TWO_WAY, PANEL)),
        ("HC3", lambda fit: bh.ols(TWO_WAY, PANEL, vcov="HC3")),
        ("firth", lambda fit: bh.logit("b ~ x | firm", PANEL, firth=True)),
        (
            "profile_intervals",
            lambda _: bh.profile_intervals(fitted("k ~ x | firm", model="poisson"), PANEL),
        ),
        *(
            (name, lambda _, name=name: bh.fit("b ~ x | firm", PANEL, name))
            for name in ("robust", "multinomial", "ordinal", "lda", "qda", "naive_bayes", "knn")
        ),
    ],
)
def test_what_cannot_allow_for_the_effects_refuses_by_name(name, action):
    with pytest.raises(bh.BetahatError, match=f"{name}.*fixed effects"):
        action(fitted(TWO_WAY))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ (1 | firm)", "Use mixed"),
        ("y ~ x | state^year", "state:year"),
        ("y ~ x | log(firm)", "columns"),
        ("y ~ x | firm | year", "cannot go here"),
        ("y ~ x |", "belongs here"),
        ("y ~ x | frim", "no column 'frim'"),
    ],
)
def test_only_columns_follow_the_bar(formula, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols(formula, PANEL)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + w | z + w",
        "y ~ x + year | state + year",
        "y ~ x + C(g) | z + C(g)",
        "y ~ x + log(w) | z + log(w)",
        "y ~ x + w | . - x + z",
        "y ~ w | x | z",
        "y ~ w | x ~ z",
        "y ~ 1 | firm | x ~ z",
        "y ~ x | I(z^2)",
    ],
)
def test_instruments_are_refused_by_name(formula):
    with pytest.raises(bh.BetahatError, match="instrument"):
        bh.ols(formula, PANEL)


def test_an_absorbed_column_may_still_be_in_an_interaction():
    assert np.isfinite(fitted("y ~ x * year | firm + year").coef).tolist() == [True, False, True]


@pytest.mark.parametrize("options", [{"impute": True}, {"lump": 2}])
def test_an_unknown_level_gets_the_average_effect_only_where_that_is_identified(options):
    rows = {"a": list("ppqqrrss"), "b": [1, 2, 1, 2, 3, 4, 3, 4], "y": [1, 2, 3, 5, 1, 4, 2, 2]}
    new = pl.DataFrame({"a": ["p", "p", "new"], "b": [2, 3, 2]})
    assert_allclose(means(fitted("y ~ 1 | a + b", rows, **options), new), [2.25, np.nan, np.nan])
    connected = fitted("y ~ 1 | a + b", {name: x[:4] for name, x in rows.items()}, **options)
    assert_allclose(means(connected, new), [2.25, 1.5, 3.5])


def test_marginal_effects_leave_out_the_rows_that_lacked_a_level():
    rows = PANEL.with_columns(firm=pl.when(pl.col("x") < 1).then("firm"))
    with quietly():
        found, expected = (
            bh.marginal_effects(fitted("y ~ poly(x, 2) | firm", data, impute=True), data).estimate
            for data in (rows, rows.drop_nulls())
        )
        fit = fitted("y ~ x | firm", rows, impute=True)
        assert_allclose(bh.marginal_effects(fit, rows[:50]).estimate, fit.coef)
    assert_allclose(found, expected)


@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_the_training_rows_are_known_by_their_levels_too(dtype):
    rows = PANEL.with_columns((pl.col("firm") + 2**62).cast(dtype))
    moved = rows.with_columns(pl.col("firm").shuffle(0))
    small, fit = fitted("y ~ 1 | firm + year", rows), fitted(TWO_WAY, rows)
    assert len(bh.anova(fit, data=rows.reverse())) == 3
    with pytest.raises(bh.BetahatError, match="other levels of 'firm'"):
        bh.anova(fit, data=moved)
    assert not small._model.census.same_rows(fitted(TWO_WAY, moved)._model.census)


@pytest.mark.parametrize(("model", "response"), [("ols", "y"), ("poisson", "k")])
def test_a_float32_column_that_the_effects_explain_to_its_precision_is_aliased(model, response):
    age = pl.col("year") / 7 - pl.col("founded") / 3
    rows = PANEL.with_columns(age=age.cast(pl.Float32), x=(pl.col("x") + 1000).cast(pl.Float32))
    fit = fitted(f"{response} ~ age + x | firm + year", rows, model)
    alone = fitted(f"{response} ~ x | firm + year", model=model)
    assert_allclose(fit.coef, [np.nan, alone.coef[0]], rtol=1e-3)
    assert_allclose(means(fit, rows), means(alone, PANEL), atol=1e-2)


def test_large_data_keeps_the_digits_of_columns_that_are_collinear_within_levels(monkeypatch):
    # Neither the effects nor the other column cancel many digits alone, but together they do.
    x, shared = pl.col("x") - pl.mean("x").over("firm"), 15 * pl.col("firm").sin()
    rows = PANEL.with_columns(x=x + shared, z=x + shared + pl.col("z") / 1000)
    expected = fitted(TWO_WAY, rows)
    monkeypatch.setattr(within, "is_small", lambda rows: False)
    assert_allclose(fitted(TWO_WAY, rows).coef, expected.coef, rtol=1e-11)


def test_dates_in_a_model_file_must_be_numbers():
    model = fitted("y ~ x | state")._model
    [factor] = model.design.absorbed
    dated = replace(factor, keys=(replace(factor.keys[0], dated=True),))
    groups = (replace(model.design.groups[0], grouping=dated),)
    with pytest.raises(Exception, match="dates are not numbers"):
        require_sound(replace(model, design=replace(model.design, groups=groups)))


def test_a_missing_response_is_no_fault_of_the_effects():
    rows = PANEL.with_columns(y=pl.when(pl.col("x") < 1).then("y"))
    residuals = fitted("y ~ x | year").residuals(rows)  # a warning would be an error
    assert np.isnan(residuals).sum() == rows["y"].null_count()


@pytest.mark.parametrize("model", ["ols", "poisson"])
@pytest.mark.parametrize("seed", range(4))
def test_singletons_traced_in_memory_are_those_that_passes_find(model, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = {name: rng.integers(120, size=400) for name in "abc"}
    rows |= {"x": rng.normal(size=400), "k": rng.poisson(9, 400), "n": 1 + (rng.random(400) < 0.1)}
    rows["k"] *= rng.random(400) < (0.6 if seed == 2 else 1)  # which leaves levels of only zeros
    formula, fits = "k ~ x | a + b" + " + c" * (seed % 2), []
    for n_passes, n_rows in [(np.inf, 0), (1, 10_000), (1, 150)]:
        monkeypatch.setattr(tuning, "SINGLETON_PASSES", n_passes)
        monkeypatch.setattr(tuning, "TRACED_ROWS", n_rows)
        monkeypatch.setattr(tuning, "TRACED_ROWS_A_LEVEL", 0)
        with quietly():
            fits.append(bh.fit(formula, rows, model, counts="n"))
    expected, *others = fits
    for traced in others:
        assert (traced.nobs, traced.n_singletons) == (expected.nobs, expected.n_singletons)
        assert_allclose(traced.coef, expected.coef)


@pytest.mark.parametrize("n_copies", [1, 3])
def test_a_chain_of_levels_with_one_outcome_takes_a_few_passes(n_copies, monkeypatch):
    links = np.arange(500).repeat(n_copies)  # each level has both outcomes until a neighbour goes
    firm, year, won, x = np.random.default_rng(0).integers([[20], [5], [2], [9]], size=(4, 6000))
    panel = pl.DataFrame({"x": x, "firm": firm, "year": year, "won": won})
    chain = {"firm": 10_000 + links // 2, "year": 10_000 + (links + 1) // 2, "won": links % 2}
    rows = pl.concat([panel, pl.DataFrame({"x": links / 500, **chain})], how="vertical_relaxed")
    alone = fitted("won ~ x | firm + year", panel, "logit")
    passes, tally = [], fixed_effects._tally
    monkeypatch.setattr(fixed_effects, "_tally", lambda *args: passes.append(1) or tally(*args))
    fit = fitted("won ~ x | firm + year", rows, "logit")
    assert len(passes) <= 4
    assert fit.nobs == alone.nobs
    assert fit.n_singletons - alone.n_singletons == (500 if n_copies == 1 else 0)
    assert_allclose(fit.coef, alone.coef)


def test_a_chain_of_singletons_takes_a_few_passes(monkeypatch):
    links = np.arange(2_000)
    chain = PANEL.sample(2_000, with_replacement=True, seed=0).with_columns(
        firm=10_000 + links // 2, year=10_000 + (links + 1) // 2
    )
    passes, tally = [], fixed_effects._tally
    monkeypatch.setattr(fixed_effects, "_tally", lambda *args: passes.append(1) or tally(*args))
    with quietly():
        fit = bh.ols(TWO_WAY, pl.concat([PANEL, chain], how="vertical_relaxed"))
        assert len(passes) <= 4
        alone = bh.ols(TWO_WAY, PANEL)
    assert fit.nobs == alone.nobs
    assert_allclose(fit.coef, alone.coef)


def test_test_and_check_blame_the_effects_for_a_column_that_they_absorb():
    data = PANEL.with_columns(founded=pl.col("x").mean().over("firm"))
    with quietly():
        fit = bh.ols("y ~ founded + x | firm", data)
    cause = "'founded': absorbed by the fixed effects"
    with pytest.raises(bh.BetahatError, match=cause):
        fit.test("founded")
    assert cause in " ".join(str(bh.check(fit, data)).split())
