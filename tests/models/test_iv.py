"""Two-stage least squares, against fixest and against the regressions that define its tests."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import HERE, in_batches, r_answers, standard_table

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

R = r_answers("iv")
SCHOOLING = pl.read_csv(HERE.parent / "examples" / "data" / "schooling.csv")
ERRORS = [
    {},
    {"vcov": "HC1"},
    {"cluster": "firm"},
    {"vcov": "HAC", "lags": 3},
    {"weights": "p", "counts": "k"},
    {"sampling_weights": "p", "strata": "g"},
]


def made(strength=1.0, n=400, seed=0):
    rng = np.random.default_rng(seed)
    w, z1, z2, z3, u, v = rng.normal(size=(6, n))
    x = strength * (z1 + z2 / 2) + w + u + rng.normal(size=n)
    columns = {"w": w, "z1": z1, "z2": z2, "z3": z3, "x": x, "x2": z3 - z2 + u + v}
    return pl.DataFrame(columns).with_columns(
        y=1 + 2 * x - w + u * (1 + np.abs(z1)),
        firm=rng.integers(40, size=n),
        g=rng.choice(list("abcdef"), n),
        p=rng.uniform(0.5, 2, n),
        k=rng.integers(1, 4, n),
    )


@pytest.mark.parametrize("case", R["cases"], ids=lambda case: f"{case['table']} {case['options']}")
def test_matches_fixest(case):
    data = SCHOOLING if case["table"] == "schooling" else standard_table(case["table"])
    fit = bh.iv(case["formula"], in_batches(data, 250), **case["options"])
    n_endogenous, has_intercept = len(fit.first_stage()), fit.terms[0] == "Intercept"
    places = np.arange(len(fit.terms))  # fixest puts the endogenous columns after the intercept
    order = np.r_[places[: int(has_intercept)], np.roll(places[has_intercept:], n_endogenous)]
    assert_allclose(fit.coef[order], case["estimate"], rtol=1e-7)
    assert_allclose(fit.std_error[order], case["std_error"], rtol=1e-7)
    assert_allclose(fit.augment(data)["resid"][:20], case["resid"], atol=1e-7)
    if case["options"].keys() <= {"weights"}:
        found = fit.glance().row(0, named=True)
        assert_allclose(found["endogeneity_statistic"], case["wu_hausman"], rtol=1e-6)
        if case["sargan"] and has_intercept and not case["options"]:
            assert_allclose(found["overidentification_statistic"], case["sargan"], rtol=1e-7)
    if "cluster" not in case["options"] and "lags" not in case["options"]:
        assert_allclose(fit.first_stage()["statistic"], case["first_stage"], rtol=1e-7)


def test_first_stages_whose_residuals_are_collinear():
    fit = bh.iv("log(wage) ~ black | educ + exper ~ nearc4 + age", SCHOOLING)
    assert_allclose(fit.coef, R["collinear"]["estimate"], rtol=1e-8)
    assert_allclose(fit.std_error, R["collinear"]["std_error"], rtol=1e-8)
    assert "on 1 and" in str(fit) and np.isfinite(fit.predict(SCHOOLING.drop("age"))).all()


def test_follows_a_survey_design():
    design = {"sampling_weights": "pw", "strata": "stype"}
    fit = bh.iv("api00 ~ enroll | meals ~ ell", standard_table("apistrat"), **design)
    assert_allclose(fit.coef, R["survey"]["estimate"], rtol=1e-9)
    assert_allclose(fit.std_error, R["survey"]["std_error"], rtol=1e-8)
    assert_allclose(fit.first_stage()["statistic"], R["survey"]["first_stage"], rtol=1e-8)


@pytest.mark.parametrize(
    ("errors", "effects"),
    [(own, effects) for own in ERRORS for effects in ["", " | g"][: 2 - ("lags" in own)]],
    ids=str,
)
def test_diagnostics_are_the_regressions_that_define_them(errors, effects):
    data = made()
    fit = bh.iv(f"y ~ w{effects} | x + x2 ~ z1 + z2 + z3", data, **errors)
    for name, row in zip(("x", "x2"), fit.first_stage().iter_rows(named=True), strict=True):
        first = bh.ols(f"{name} ~ w + z1 + z2 + z3{effects}", data, **errors)
        test = first.test("z1", "z2", "z3")
        assert_allclose([row["statistic"], row["p_value"]], [test.statistic, test.p_value], 1e-7)
        data = data.with_columns(pl.Series(f"v_{name}", data[name] - first.predict(data)))
    control = bh.ols(f"y ~ w + x + x2 + v_x + v_x2{effects}", data, **errors)
    assert_allclose(control.coef[:-2], fit.coef, rtol=1e-8)
    assert_allclose(fit.glance()["endogeneity_p_value"], control.test("v_x", "v_x2").p_value, 1e-6)


def test_absorbed_effects_cost_a_design_of_clusters_no_degrees_of_freedom():
    design = {"sampling_weights": "p", "cluster": "firm"}
    absorbed, indicators = (
        bh.iv(f"y ~ w {sign} g | x ~ z1 + z2", made(), **design).glance().row(0, named=True)
        for sign in "|+"
    )
    statistic = indicators["overidentification_statistic"]
    assert_allclose(absorbed["overidentification_statistic"], statistic, rtol=1e-9)
    # Of 40 clusters, the intercept, w and two instruments take four, and the indicators five more.
    assert_allclose(absorbed["overidentification_p_value"], stats.f.sf(statistic, 1, 36), 1e-9)
    assert_allclose(indicators["overidentification_p_value"], stats.f.sf(statistic, 1, 31), 1e-9)


def test_conditional_f_sees_instruments_that_move_two_columns_alike():
    data = made().with_columns(x2=pl.col("z1") + pl.col("z2") / 2 + pl.col("p"))
    with pytest.warns(bh.BetahatWarning, match="weak.*conditional F"):
        stages = bh.iv("y ~ w | x + x2 ~ z1 + z2 + z3", data).first_stage()
    assert stages["statistic"].min() > 50
    left = data["x"] - bh.iv("x ~ w | x2 ~ z1 + z2 + z3", data).predict(data)
    test = bh.ols("left ~ w + z1 + z2 + z3", data.with_columns(left=left)).test("z1", "z2", "z3")
    assert_allclose(stages["conditional_f"][0], test.statistic * 3 / 2)


@pytest.mark.parametrize("instruments", ["z1", "z1 + z2 + z3"])
@pytest.mark.parametrize("errors", ERRORS[:4] + ERRORS[5:], ids=str)
def test_weak_instruments_get_anderson_and_rubin(errors, instruments):
    data = made(0.11, seed=3)
    fit = bh.iv(f"y ~ w | x ~ {instruments}", data, **errors)
    assert "Anderson-Rubin" in str(fit)

    def p_value(value):
        reduced = bh.ols(f"I(y - {value:.14f} * x) ~ w + {instruments}", data, **errors)
        return reduced.test(*instruments.split(" + ")).p_value

    row = fit.tidy(0.8).row(-1, named=True)
    assert_allclose(row["p_value"], p_value(0), rtol=1e-7)
    assert_allclose([p_value(row["conf_low"]), p_value(row["conf_high"])], 0.2, rtol=1e-6)
    assert_allclose(fit.test("2*x = 3").p_value, p_value(1.5), rtol=1e-7)
    assert_allclose(fit.test("2*x = 3", "x = 1.5").tidy()["p_value"], p_value(1.5), rtol=1e-7)


@pytest.mark.parametrize("sign", ["+", "-"])
def test_anderson_and_rubins_statistic_is_the_t_of_one_instruments_reduced_form(sign):
    data = made(0.11, seed=3)
    fit, reduced = bh.iv(f"I({sign}y) ~ w | x ~ z1", data), bh.ols(f"I({sign}y) ~ w + z1", data)
    assert "Anderson-Rubin" in str(fit)
    assert_allclose(fit["x"]["statistic"], reduced["z1"]["statistic"], rtol=1e-8)


def test_a_table_says_when_no_value_suits_the_instruments():
    data = made(0.11, seed=3).with_columns(pl.col("y") + 3 * pl.col("z3"))
    assert "[empty]" in str(bh.table(bh.iv("y ~ w | x ~ z1 + z3", data)))


def test_useless_instruments_bound_nothing_and_strong_ones_keep_wald():
    useless = bh.iv("y ~ w | x ~ z3", made()).tidy().row(-1, named=True)
    assert (useless["conf_low"], useless["conf_high"]) == (-np.inf, np.inf)
    row = bh.iv("y ~ w | x ~ z1", made()).tidy().row(-1, named=True)
    assert_allclose(row["conf_high"] - row["estimate"], stats.t.ppf(0.975, 397) * row["std_error"])


def test_large_offsets_and_near_collinearity_cost_no_digits():
    data = made()
    plain = bh.iv("y ~ w + z3 | x ~ z1 + z2", data, vcov="HC1")
    formula = "y ~ w + I(w + z3 / 1e6) | I(x + 1e4 * w + 1e6) ~ z1 + I(z1 + z2 / 1e6)"
    hard = bh.iv(formula, data, vcov="HC1")
    assert_allclose(
        [hard.coef[-1], hard.std_error[-1]], [plain.coef[-1], plain.std_error[-1]], 1e-7
    )
    assert_allclose(hard.glance().row(0), plain.glance().row(0), rtol=1e-6)


def test_instruments_that_repeat_the_terms_give_least_squares():
    data = made()
    fit, plain = bh.iv("y ~ w | x ~ I(2 * x)", data), bh.ols("y ~ w + x", data)
    assert_allclose([fit.coef, fit.std_error], [plain.coef, plain.std_error])
    assert fit.first_stage()["statistic"][0] == np.inf


def test_as_many_instruments_as_rows_are_not_called_strong():
    fit = bh.iv("y ~ w | x ~ z1 + z2", made()[:4])
    assert np.isnan([fit.first_stage_f, fit.overidentification_p_value]).all()
    assert "Too few rows" in str(fit)


@pytest.mark.parametrize("errors", ERRORS[:3] + ERRORS[4:], ids=str)
def test_means_with_absorbed_effects_have_the_errors_of_indicators(errors):
    data = made().with_columns(h=pl.col("k").cast(pl.String))
    absorbed, written = (
        bh.means(bh.iv(f"y ~ h {joint} g | x ~ z1 + z2", data, **errors), data, "h")
        for joint in "|+"
    )
    assert np.isfinite(written.vcov).all()
    assert_allclose(absorbed.vcov, written.vcov)


@pytest.mark.parametrize("kind", ["I", "II", "III"])
@pytest.mark.parametrize("errors", [{}, {"cluster": "firm"}], ids=str)
def test_anova_gives_a_weak_term_its_own_test(errors, kind):
    fit = bh.iv("y ~ w | x ~ z1 + z2", made(0.11, seed=3), **errors)
    with pytest.warns(bh.BetahatWarning, match="instruments are weak"):
        row = bh.anova(fit, kind=kind).row(-1, named=True)
    test = fit.test("x")
    assert_allclose(
        [row["statistic"], row["df"], row["p_value"]], [test.statistic, 2, test.p_value]
    )


def test_plots_say_that_instruments_are_weak_and_show_an_endless_interval():
    data = made()
    fit = bh.iv("y ~ g | x ~ z3", data)
    for plot, arguments in [
        (bh.plot.fitted, (fit, data)),
        (bh.plot.terms, (fit, data)),
        (bh.plot.means, (bh.means(fit, data, "g"),)),
        (bh.plot.coefficients, (fit, "x")),
    ]:
        texts = plot(*arguments).axes[0].texts
        assert "instruments are weak" in " ".join(texts[-1].get_text().split())
    assert [own.xy for own in texts if getattr(own, "arrow_patch", None)] == [(0, 0), (1, 0)]


@pytest.mark.filterwarnings("error::betahat.BetahatWarning")
def test_walds_intervals_say_that_instruments_are_weak():
    data = made()
    strong = bh.iv("y ~ w | x ~ z1", data)
    strong.predict_interval(data)
    assert "weak" not in str(bh.confidence_region(strong, "w", "x"))
    with pytest.warns(bh.BetahatWarning):
        weak = bh.iv("y ~ w | x ~ z3", data)
    with pytest.warns(bh.BetahatWarning, match="instruments are weak"):
        weak.predict_interval(data)
    region = bh.confidence_region(weak, "w", "x")
    assert "instruments are weak" in str(region)
    assert "weak" in bh.plot.confidence_region(region).axes[0].texts[-1].get_text()


def test_a_report_shows_the_first_stage_and_what_the_estimate_assumes():
    page = bh.report(bh.iv("y ~ w | x ~ z1", made())).html
    assert "First stage" in page and "no other way" in page and "an association" not in page


def test_the_wild_bootstrap_is_refused():
    with pytest.raises(bh.BetahatError, match="ols"):
        bh.iv("y ~ w | x ~ z1", made(), cluster="firm").test("x", bootstrap="wild")


def test_only_fitting_needs_the_instruments(tmp_path):
    data = made().with_columns(z1=pl.when(pl.col("p") > 0.6).then("z1"))
    fit = bh.fit("y ~ . - x2 - z2 - z3 - firm - p - k | x ~ z1 + I(2 * z1)", data)
    assert fit.model == "iv" and fit.terms[-2:] == ["g[f]", "x"] and "Left out of" in str(fit)
    bh.save(fit, tmp_path / "fit.json")
    loaded, bare = bh.load(tmp_path / "fit.json"), data.select("y", "w", "g", "x")
    assert str(loaded) == str(fit) and np.isfinite(loaded.predict(bare)).all()
    assert str(bh.evaluate(loaded, bare)) == str(bh.evaluate(fit, data))
    errors = bh.bootstrap(loaded, data, replicates=100).estimates[:, -1].std()
    assert 0.7 < errors / bh.iv(fit.formula, data, vcov="HC1").std_error[-1] < 1.3


def test_imputed_instruments_are_saved(tmp_path):
    data = made().with_columns(z1=pl.when(pl.col("p") > 0.6).then("z1"))
    fit = bh.iv("y ~ w | x ~ z1", data, impute=True)
    bh.save(fit, tmp_path / "fit.json")
    assert_allclose(bh.load(tmp_path / "fit.json").predict(data), fit.predict(data))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ w | x + x2 ~ z1", "Too few instruments: 1 column for the 2 of 'x', 'x2'"),
        ("y ~ w | x ~ I(2 * w)", r"Too few instruments.*determine 'I\(2 \* w\)'"),
        ("y ~ w | x ~ w", "Too few instruments"),
        ("y ~ w | firm | x ~ z1 + sqrt(firm)", r"absorb the instrument 'sqrt\(firm\)'"),
        ("y ~ w | firm | sqrt(firm) ~ z1", r"Nothing of 'sqrt\(firm\)'"),
        ("y ~ w | x + I(x + idle) ~ z1 + z2", "explain nothing of"),
        ("y ~ x | x ~ z1", "x is endogenous"),
        ("y ~ w | x ~ x + z1", "x is endogenous"),
        ("y ~ w | x ~ z1 | firm", r"Another \|"),
        ("y ~ w | x ~ 0 + z1", "before the first"),
        ("y ~ w | x ~ .", "dot"),
        ("y ~ s(w) | x ~ z1", "smooths"),
        ("y ~ w + x", "needs instruments"),
    ],
)
def test_refusals_name_the_cause(formula, message):
    data = made()
    data = data.with_columns(idle=data["p"] - bh.ols("p ~ w + z1 + z2", data).predict(data))
    with pytest.raises(bh.BetahatError, match=message):
        bh.iv(formula, data)


@pytest.mark.parametrize("effects", ["firm", "firm + g"])
@pytest.mark.parametrize("slope", [0, 1e-7])
def test_a_response_that_the_effects_leave_only_rounding_of_is_an_exact_fit(effects, slope):
    data = made().with_columns(y=100 * pl.col("firm").sqrt() + slope * pl.col("x"))
    with pytest.warns(bh.BetahatWarning, match="The fit is exact"):
        fit = bh.iv(f"y ~ w | {effects} | x ~ z1", data)
    assert "Wu-Hausman" not in str(fit)


@pytest.mark.parametrize("options", ERRORS)
def test_an_exact_first_stage_has_the_degrees_of_freedom_of_any_other(options):
    formula, data = "y ~ w | x ~ z1 + z2 + z3", made()
    usual = bh.iv(formula, data, **options).first_stage()
    exact = bh.iv(formula, data.with_columns(x=pl.col("z1") - pl.col("z2")), **options)
    assert exact.first_stage()["statistic"][0] == np.inf
    assert exact.first_stage()["df_denominator"][0] == usual["df_denominator"][0]
