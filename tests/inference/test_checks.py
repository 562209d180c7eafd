"""`check` finds planted faults and stays quiet without them.

Run this file as a script for the rates in docs/accuracy-and-speed.md.
"""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.special import expit
from support import for_model, in_batches, mixed, quietly

import betahat as bh
from betahat.models.registry import MODELS
from betahat.models.specs import response_of

SETTINGS = ["ols", "weighted", "robust", "logit", "rare", "trials", "0/1", "multinomial", "lda"]
FAULTS = ["curvature", "unequal_variance", "outliers", "influential_rows", "dropped_rows"]
FAULTS += ["serial_correlation"]
# Facts about the rows at hand, which are reported without a test.
FACTS = {"few_events", "separation", "cooks_over_1"}


def simulate(setting, n, seed, fault=None):
    """Fit a true model with a skewed predictor, a factor and gaps at random, or plant a fault."""
    rng = np.random.default_rng([seed, n])
    x, skewed, g = rng.normal(size=n), rng.lognormal(size=n), rng.permutation(n) % 3
    mean = x + 0.2 * skewed + 0.5 * (g == 1) + 0.7 * (x**2 - 1) * (fault == "curvature")
    w = rng.lognormal(size=n) if setting == "weighted" else np.ones(n)
    noise = rng.standard_t(5, n) if setting == "t5" else rng.normal(size=n)
    if fault == "serial_correlation":
        noise = lfilter([0.8], [1, -0.6], noise)
    y = mean + noise / np.sqrt(w) * np.exp(0.6 * x * (fault == "unequal_variance"))
    model, options = {"weighted": ("ols", {"weights": "w"}), "t5": ("ols", {})}.get(
        setting, (setting, {})
    )
    if setting in ("logit", "rare"):
        model, y = "logit", 1.0 * (rng.random(n) < expit(mean - 4.5 * (setting == "rare")))
    elif setting == "trials":
        w = rng.integers(1, 12, n)
        model, options, y = "logit", {"trials": "w"}, rng.binomial(w, expit(mean - 1))
    elif setting == "0/1":
        model, options, y = "ols", {"vcov": "HC3"}, 1.0 * (rng.random(n) < 0.1 + 0.1 * (g == 1))
        y[:2] = 0, 1
    elif setting == "multinomial":
        y = (np.array([0 * x, mean - 1, -x]) + rng.gumbel(size=(3, n))).argmax(axis=0)
    elif setting == "lda":
        y = rng.permutation(n) % 3
        x = x * (1 + (y == 2) * (fault == "unequal_variance")) + y
    if fault == "outliers":
        y[3] += 10
    elif fault == "influential_rows":
        x[3], y[3] = 2 * n**0.25 + 3, 0 if model == "logit" else -10
    high = fault == "dropped_rows" and y > np.mean(y)
    skewed[(rng.random(n) < 0.05 + 0.3 * high) & (np.arange(n) != 3)] = np.nan
    data = {"y": y, "x": x, "skewed": skewed, "g": np.array(["a", "b", "c"])[g], "w": w}
    with quietly():
        return bh.fit("y ~ x + skewed + g", data, model, **options), data


def classifies(model):
    return response_of(bh.spec(model)) == "classes"


def kinds(setting, n, seed, fault=None):
    """Name what is found. In a true model, the finding that alleges no fault is told apart."""
    return {
        "cooks_over_1" if "rest heavily" in own.message and not fault else own.kind
        for own in bh.check(*simulate(setting, n, seed, fault)).findings
    }


def mismeasured(seed):
    """Return the largest Cook's distance, by refitting, and whether `check` names its row.

    One row breaks the tie between two predictors, as in exercise 3.14 of the textbook.
    """
    rng = np.random.default_rng(seed)
    a = rng.uniform(size=101)
    b = 0.5 * a + rng.normal(size=101) / 10
    y = 2 + 2 * a + 0.3 * b + rng.normal(size=101)
    a[-1], b[-1], y[-1] = 0.1, 0.8, 6
    x = np.column_stack([np.ones(101), a, b])
    (whole, squares, *_), (rest, *_) = np.linalg.lstsq(x, y), np.linalg.lstsq(x[:-1], y[:-1])
    cooks = np.sum((x @ (whole - rest)) ** 2) / 3 / (squares[0] / 98)
    data = {"a": a, "b": b, "y": y}
    found = bh.check(bh.ols("y ~ a + b", data), data).findings
    return cooks, any(f.kind == "influential_rows" and 100 in f.rows for f in found)


def test_a_cooks_distance_over_one_is_always_found():
    found = [is_named for cooks, is_named in map(mismeasured, range(30)) if cooks > 1]
    assert len(found) > 15
    assert all(found)


def test_false_alarms_are_rare():
    runs = [(s, n, seed) for s in SETTINGS for n in (30, 200, 2_000) for seed in range(16)]
    found = {run: kinds(*run) for run in runs if run[0] != "rare" or run[1] > 200}
    assert np.mean([bool(own - FACTS) for own in found.values()]) < 0.02
    for n, most in {30: 0.12, 200: 0.02, 2_000: 0.0}.items():
        told = ["cooks_over_1" in own for run, own in found.items() if run[1] == n]
        assert np.mean(told) <= most


def test_a_far_row_that_agrees_with_the_rest_is_not_called_discordant():
    x = np.append(np.linspace(-1, 1, 30), 15)
    data = {"x": x, "y": x + np.append(np.tile([1.0, -1.0], 15), 3)}
    [finding] = [f for f in bh.check(bh.ols("y ~ x", data), data).findings if f.rows]
    assert (finding.kind, finding.rows) == ("influential_rows", (30,))
    assert "rest heavily" in finding.message
    assert "no sign of an error" in finding.advice


@pytest.mark.parametrize("setting", ["ols", "robust", "logit"])
def test_a_bend_too_slight_to_matter_is_not_reported(setting):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200_000)
    mean = x + 0.05 * x**2
    y = mean + rng.normal(size=len(x)) * np.exp(0.05 * x)
    data = {"x": x, "y": rng.random(len(x)) < expit(mean) if setting == "logit" else y}
    assert bh.fit("y ~ x + I(x^2)", data, setting).tidy()["p_value"][2] < 1e-10
    assert bh.check(bh.fit("y ~ x", data, setting), data).findings == ()


@pytest.mark.parametrize(
    ("setting", "fault"),
    [(setting, fault) for setting in ("ols", "weighted") for fault in FAULTS]
    + [("robust", fault) for fault in FAULTS if fault != "influential_rows"]
    + [("logit", fault) for fault in ("curvature", "influential_rows", "dropped_rows")]
    + [("multinomial", "curvature"), ("lda", "unequal_variance")],
)
def test_a_planted_fault_is_found_and_named(setting, fault):
    found = next(
        f for f in bh.check(*simulate(setting, 1_000, 0, fault)).findings if f.kind == fault
    )
    if fault in ("outliers", "influential_rows"):
        assert found.rows == (3,)
        assert "row 4" in found.message
    else:
        named = {"dropped_rows": ("skewed",), "serial_correlation": ()}
        assert found.columns == named.get(fault, ("x",))


def test_unequal_variance_is_not_taken_for_curvature():
    assert sum("curvature" in kinds("ols", 300, s, "unequal_variance") for s in range(30)) <= 1


def clustered(model, seed, bend=0.0, fan=0.0):
    rng = np.random.default_rng(seed)
    firm = np.repeat(np.arange(60), 30)
    x, shared = rng.normal(size=(2, 60))[:, firm]
    z, noise = rng.normal(size=(2, len(firm)))
    mean = x + z + shared + bend * x**2
    y = mean + noise * np.exp(fan * z) if model == "ols" else rng.random(len(z)) < expit(mean)
    data = {"y": y, "x": x, "z": z, "firm": firm}
    return set(bh.check(bh.fit("y ~ x + z", data, model, cluster="firm"), data).kinds)


@pytest.mark.parametrize("model", ["ols", "logit"])
def test_what_clusters_share_is_not_taken_for_a_pattern(model):
    assert sum(bool(clustered(model, seed)) for seed in range(30)) <= 2
    assert "curvature" in clustered(model, 0, bend=1.0)


def test_unequal_variance_is_found_in_clusters():
    assert "unequal_variance" in clustered("ols", 0, fan=0.6)


def test_horsepower_curves_until_the_advice_is_taken():
    found = bh.check(bh.ols("mpg ~ horsepower", "example:auto"), "example:auto")
    assert found.tidy().row(0)[:2] == ("curvature", ["horsepower"])
    assert "ns(horsepower, df = 4)" in found.findings[0].advice
    bent = bh.ols("mpg ~ ns(horsepower, df = 4)", "example:auto")
    assert "curvature" not in bh.check(bent, "example:auto").kinds


def test_outliers_cannot_hide_each_other():
    rng = np.random.default_rng(1)
    data = {"x": rng.normal(size=200), "y": rng.normal(size=200)}
    data["y"][:16] += 15
    (found,) = (f for f in bh.check(bh.ols("y ~ x", data), data).findings if f.kind == "outliers")
    assert sorted(found.rows) == list(range(16))


def test_collinearity_is_reported_but_not_between_a_term_and_its_powers():
    data = mixed().with_columns(near=pl.col("x") + pl.col("u"), same=2 * pl.col("z"))
    with quietly():
        found = bh.check(bh.ols("y ~ x + near + z + same", data), data).findings
    assert [f.columns for f in found if f.kind == "collinearity"] == [("same",), ("x", "near")]
    assert "collinearity" not in bh.check(bh.ols("y ~ x * g + I(x^2)", data), data).kinds


def test_few_events_separation_and_overdispersion():
    assert bh.check(bh.logit("b ~ x + z + h", mixed()[:150]), mixed()[:150]).kinds == ["few_events"]
    data = mixed().with_columns(b=pl.col("b") * (pl.col("g") != "b"), s=pl.col("b") * pl.col("m"))
    with quietly():
        assert bh.check(bh.logit("b ~ x + g", data), data).kinds == ["separation"]
    assert "overdispersion" in bh.check(bh.logit("s ~ x", data, trials="m"), data).kinds


@pytest.mark.parametrize("fault", FAULTS)
def test_batching_does_not_matter(fault):
    fit, data = simulate("ols", 500, 1, fault)
    split = in_batches(pl.DataFrame(data), 70)
    assert bh.check(fit, split).findings == bh.check(fit, data).findings


def test_counts_act_as_repeated_rows():
    repeated = mixed()[np.repeat(np.arange(400), mixed()["k"])]
    counted = bh.check(bh.ols("y ~ log(z + 0.01) + g", mixed(), counts="k"), mixed())
    expanded = bh.check(bh.ols("y ~ log(z + 0.01) + g", repeated), repeated)
    assert counted.findings[0].kind == "curvature"
    assert counted.findings[:2] == expanded.findings[:2]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_is_checked_for_dropped_rows(model):
    data = mixed().with_columns(x=pl.when((pl.col("b") == 0) | (pl.col("u") < 0)).then("x"))
    with quietly():
        fit = bh.fit(for_model("b ~ x" if classifies(model) else "s ~ x", model), data, model)
    found = bh.check(fit, data)
    assert "dropped_rows" in (found.kinds if classifies(model) else found.checked)


@pytest.mark.parametrize("model", ["ols", "robust", "logit", "multinomial"])
@pytest.mark.parametrize("right", ["1", "0", "0 + x", "0 + g", "x + I(2 * x)", "C(firm)", "copy"])
@pytest.mark.parametrize("n", [4, 40])
def test_degenerate_fits_can_be_checked(model, right, n):
    name = "b" if classifies(model) else "y"
    data = mixed()[-n:].with_columns(b=np.arange(n) % 2).with_columns(copy=name)
    with quietly():
        fit = bh.fit(f"{name} ~ {right}", data, model)
    found = bh.check(fit, data)
    assert len(found.tidy()) == len(found.findings)
    assert "curvature" not in found.kinds


def test_rows_off_an_exact_robust_fit_are_outliers():
    data = {"x": np.arange(30.0), "y": np.arange(30.0) + 9 * (np.arange(30) == 5)}
    with quietly():
        fit = bh.robust("y ~ x", data)
    assert [(f.kind, f.rows) for f in bh.check(fit, data).findings] == [("outliers", (5,))]


def test_robust_residuals_are_over_the_scale_and_pull_by_their_weights():
    fit = bh.robust("y ~ x + z", mixed())
    with fit._model.training_rows(mixed()) as rows:
        hat, standard, student, cooks = np.hstack(list(rows.map(fit._model.influence)))
    added = fit.augment(mixed())
    assert_allclose(hat, bh.ols("y ~ x + z", mixed()).augment(mixed())["hat"])
    assert_allclose([standard, student], [added["resid"] / fit.sigma / np.sqrt(1 - hat)] * 2)
    assert_allclose(
        cooks, (standard * added["robust_weight"].to_numpy()) ** 2 * hat / (1 - hat) / 3
    )


def test_other_rows_are_refused():
    with pytest.raises(bh.BetahatError, match="training data"):
        bh.check(bh.ols("y ~ x", mixed()), mixed()[:100])


@pytest.mark.parametrize("right", ["m", "0 + m", "0 + g + m", "0 + m + g"])
def test_collinearity_is_found_within_an_array_and_without_an_intercept(right):
    rng = np.random.default_rng(0)
    m = rng.normal(size=(200, 3))
    m[:, 1] += 50  # a large mean alone is no fault
    data = {"y": rng.normal(size=200), "m": m, "g": rng.choice(["a", "b"], 200)}
    assert "collinearity" not in bh.check(bh.ols(f"y ~ {right}", data), data).kinds
    m[:, 2] = m[:, 0] + m[:, 2] / 20
    found = bh.check(bh.ols(f"y ~ {right}", data), data).findings
    assert [f.columns for f in found if f.kind == "collinearity"] == [("m[1]", "m[3]")]


def checked(formula, data, model="ols", **options):
    with quietly():
        return bh.check(bh.fit(formula, data, model, **options), data)


def words(result):
    return " ".join(str(result).split())


def test_a_clean_result_says_what_was_looked_at():
    shown = words(checked("b ~ x", mixed(), "knn"))
    assert shown.endswith("Looked at: dropped rows Not checked: the model itself")
    assert "serial correlation" in words(checked("y ~ x", mixed()))


@pytest.mark.parametrize("right", ["arm", "C(arm)", "name", "m"])
@pytest.mark.parametrize("lost", ["y", "x"])
def test_attrition_from_one_arm_is_seen(right, lost):
    rng = np.random.default_rng(2)
    arm, (x, y, z) = rng.integers(0, 2, 800), rng.normal(size=(3, 800))
    data = {"arm": arm, "name": np.array(["old", "new"])[arm], "m": np.c_[z, arm], "x": x, "y": y}
    data[lost][rng.random(800) < 0.05 + 0.25 * arm] = np.nan
    (found,) = checked(f"y ~ {right} + x", data).findings
    assert (found.kind, found.columns) == ("dropped_rows", ("m[2]" if right == "m" else right,))
    assert f"missing '{lost}'" in found.message


def test_a_level_that_only_dropped_rows_have_is_judged_like_any_other():
    rng = np.random.default_rng(3)
    data = {"unit": np.arange(600) // 3, "y": rng.normal(size=600)}
    data["y"][rng.random(600) < 0.4] = np.nan
    assert "dropped_rows" not in checked("y ~ C(unit)", data).kinds
    data["unit"][:60], data["y"][:60] = -1, np.nan
    assert "C(unit) is -1 in" in words(checked("y ~ C(unit)", data))


def test_a_dropped_row_may_lie_outside_a_transforms_domain():
    rng = np.random.default_rng(4)
    data = {"x": rng.lognormal(size=300), "y": rng.normal(size=300)}
    data["x"][:40], data["y"][:40] = -1, np.nan
    assert "x averages -1 in 40 dropped rows" in words(checked("y ~ log(x)", data))


def test_the_dates_of_dropped_rows_are_given_as_dates():
    days = np.datetime64("2021-01-01") + np.arange(200).astype("timedelta64[D]")
    y = np.where(np.arange(200) < 21, np.nan, np.random.default_rng(4).normal(size=200))
    assert "day averages 2021-01-11 in 21" in words(checked("y ~ day", {"day": days, "y": y}))


def test_a_shared_variance_is_asked_only_of_a_model_that_assumes_it():
    _, data = simulate("lda", 600, 0, "unequal_variance")
    assert "in '2' as in" in words(checked("y ~ x", data, "lda"))
    for model in ("qda", "naive_bayes"):
        assert checked("y ~ x", data, model).checked == ("dropped_rows",)
    data["x"] = 1.0 * (data["x"] > 2)
    assert "unequal_variance" not in checked("y ~ x + g", data, "lda").checked


def test_curvature_in_any_class_is_found_whatever_the_baseline_until_it_is_fitted():
    _, data = simulate("multinomial", 1_500, 1, "curvature")
    found = [checked("y ~ x + skewed + g", data, "multinomial", baseline=k) for k in range(3)]
    assert found[0].kinds == ["curvature"]
    assert found[0].findings == found[1].findings == found[2].findings
    assert checked("y ~ poly(x, 2) + skewed + g", data, "multinomial").kinds == []


def test_two_classes_curve_alike_in_logit_and_multinomial():
    _, data = simulate("logit", 1_000, 0, "curvature")
    both = [checked("y ~ x + g", data, model).findings[0] for model in ("logit", "multinomial")]
    assert both[0].message == both[1].message
    assert ["s(x), in gam" in found.advice for found in both] == [True, False]


@pytest.mark.parametrize("rho", [0.7, -0.5])
def test_serial_correlation_is_that_of_the_residuals_however_rows_are_split(rho):
    x, e = lfilter([1], [1, -rho], np.random.default_rng(5).normal(size=(2, 200)))
    data = pl.DataFrame({"x": x, "y": x + e, "block": np.arange(200) // 10})
    fit = bh.ols("y ~ x", data)
    left = data["y"].to_numpy() - fit.predict(data)
    for source in (data, in_batches(data, 1), in_batches(data, 7)):
        assert f"of {left[1:] @ left[:-1] / (left @ left):.2g}. " in words(bh.check(fit, source))
    assert checked("y ~ x", data.sample(fraction=1.0, shuffle=True, seed=0)).kinds == []
    assert "serial_correlation" not in checked("y ~ x", data, cluster="block").checked


def test_runs_of_events_are_serial_correlation():
    x, e = lfilter([1], [1, -0.9], np.random.default_rng(6).normal(size=(2, 500)))
    assert "serial_correlation" in checked("y ~ x", {"x": x, "y": x + e > 0}, "logit").kinds


@pytest.mark.parametrize("setting", ["ols", "logit"])
def test_rows_sorted_by_the_response_are_not_taken_for_a_series(setting):
    found = checked("y ~ x", pl.DataFrame(simulate(setting, 500, 0)[1]).sort("y"), setting)
    assert "serial_correlation" not in found.checked
    assert "sorted by the response" in words(found)


def test_a_series_that_only_grows_is_still_a_series():
    data = {"t": np.arange(200), "y": np.random.default_rng(7).exponential(size=200).cumsum()}
    assert "serial_correlation" in checked("y ~ t", data).kinds


def test_what_fixed_effects_do_to_neighbours_is_not_serial_correlation():
    data = {"pair": np.arange(400) // 2, "y": np.random.default_rng(8).normal(size=400)}
    assert "serial_correlation" not in checked("y ~ C(pair)", data).kinds


@pytest.mark.parametrize("model", ["ols", "robust", "logit"])
@pytest.mark.parametrize("values", [(0, 1), (1, 2)])
def test_events_are_never_called_recording_errors(model, values):
    rng = np.random.default_rng(9)
    x = rng.normal(size=3_000)
    events = rng.random(3_000) < expit(3 * x - 6)
    x[0], events[0] = -4, True
    found = checked("y ~ x", {"x": x, "y": np.take(values, events)}, model)
    assert "recording" not in words(found)
    assert ("outliers" in found.kinds) == (model == "logit")


@pytest.mark.parametrize("n", [100, 1_000, 10_000])
def test_heavy_tails_are_not_called_recording_errors_but_a_slipped_digit_is(n):
    for seed in range(10):
        fit, data = simulate("t5", n, seed)
        assert "recording" not in words(bh.check(fit, data))
    data["y"][3] += 300
    found = next(f for f in checked("y ~ x + skewed + g", data).findings if f.kind == "outliers")
    assert found.rows[0] == 3
    assert "recording errors" in found.advice


def test_heavy_tails_get_a_note_in_place_of_outliers():
    found = bh.check(*simulate("t5", 5_000, 0))
    assert found.kinds == []
    assert "heavier tails" in words(found)


@pytest.mark.parametrize("model", ["ols", "robust"])
@pytest.mark.parametrize("left", ["y", "log(big)", "log1p(big)", "log_y", "zero", "I(y - 50)"])
def test_a_log_is_advised_only_for_a_positive_response_that_is_not_logged(model, left):
    rng = np.random.default_rng(10)
    a, b = rng.uniform(1, 4, (2, 2_000))
    y = a * b * np.exp(0.1 * rng.normal(size=2_000))
    data = {"a": a, "b": b, "y": y, "big": np.exp(y), "log_y": y, "zero": y - y.min()}
    advice = {f.kind: f.advice for f in checked(f"{left} ~ a + b", data, model).findings}
    for kind in ("curvature", "unequal_variance"):
        assert ("log" in advice[kind]) == (left == "y")


@pytest.mark.parametrize(
    ("model", "formula", "options", "kinds"),
    [
        ("gam", "y ~ s(x)", {}, ["unequal_variance", "serial_correlation"]),
        ("gam", "count ~ s(x)", {"family": "poisson"}, ["excess_zeros"]),
        ("ols", "y ~ x", {"sampling_weights": "w"}, ["unequal_variance", "serial_correlation"]),
        ("robust", "y ~ x", {"sampling_weights": "w"}, ["unequal_variance"]),
        ("logit", "rare ~ x", {"sampling_weights": "w"}, ["few_events"]),
    ],
)
def test_advice_names_no_option_that_the_fit_refuses(model, formula, options, kinds):
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(size=600), lfilter([1], [1, -0.7], rng.normal(size=600))
    data = {"x": x, "y": x + noise * np.exp(2 * x), "w": rng.uniform(1, 2, 600)}
    data |= {"count": rng.poisson(5, 600) * (rng.random(600) < 0.7), "rare": np.arange(600) < 6}
    with quietly():
        found = bh.check(getattr(bh, model)(formula, data, **options), data)
    assert set(kinds) <= set(found.kinds)
    refused = ["vcov=", "firth=", "cluster" if model == "gam" else "weights"]
    assert not [word for word in refused for own in found.findings if word in str(own)]


if __name__ == "__main__":
    SIZES = {30: 300, 100: 300, 1_000: 300, 30_000: 20}
    for setting in [*SETTINGS, "t5"]:
        for n, runs in SIZES.items():
            if setting != "rare" or n >= 1_000:
                found = [kinds(setting, n, s) for s in range(runs)]
                alarms = [own - FACTS for own in found if own - FACTS]
                print(sum("cooks_over_1" in own for own in found), "with Cook's distance over 1;")
                print(setting, n, f"{len(alarms)} of {runs}", *sorted(set().union(*alarms)))
    named = [is_named for cooks, is_named in map(mismeasured, range(300)) if cooks > 1]
    print("Cook's distance over 1:", sum(named), "of", len(named), "found")
    PLANTED = [("ols", fault) for fault in FAULTS]
    for setting, fault in [*PLANTED, ("multinomial", "curvature"), ("lda", "unequal_variance")]:
        found = [
            sum(fault in kinds(setting, n, s, fault) for s in range(100)) for n in (30, 100, 1000)
        ]
        print(setting, fault, "found in 100 runs:", found)
