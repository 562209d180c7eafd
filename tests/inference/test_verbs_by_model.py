"""Verbs on robust, penalised and discriminant fits, and fits of several classes, against R."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support import quietly, r_answers

import betahat as bh

R = r_answers("verbs")
SEATS = bh.example("carseats")


def assert_tests(table, expected):
    assert table["df"].to_list() == expected["df"]
    assert_allclose(table["statistic"], expected["statistic"], rtol=1e-7)
    assert_allclose(table["p_value"], expected["p_value"], rtol=1e-5)
    assert "deviance" not in table.columns


@pytest.mark.parametrize("kind", ["II", "III"])
def test_anova_of_a_robust_fit_is_cars(kind):
    fit = bh.robust("Sales ~ ShelveLoc * Price + US", SEATS)
    assert_tests(bh.anova(fit, data=SEATS, kind=kind), R["robust"][kind])


@pytest.mark.parametrize("data", [None, SEATS], ids=["by names", "by columns"])
def test_anova_of_nested_robust_fits_is_walds_test(data):
    small = bh.robust("Sales ~ ShelveLoc + Price", SEATS)
    big = bh.robust("Sales ~ ShelveLoc * Price + US", SEATS)
    assert_tests(bh.anova(small, big, data=data)[1:], R["robust"]["nested"])


def test_anova_refuses_to_compare_a_robust_fit_with_least_squares():
    with pytest.raises(bh.BetahatError, match="different models"):
        bh.anova(bh.ols("Sales ~ US", SEATS), bh.robust("Sales ~ US + Price", SEATS))


@pytest.mark.parametrize(
    ("model", "response"),
    [
        *((name, "Age") for name in ("ridge", "lasso", "knn_regression")),
        *((name, "US") for name in ("elastic_net", "lda", "qda", "naive_bayes", "knn")),
    ],
)
def test_vif_without_standard_errors_is_that_of_least_squares(model, response):
    with quietly():
        fit = bh.fit(f"{response} ~ Sales + poly(Price, 2) + ShelveLoc + CompPrice", SEATS, model)
    found = bh.vif(fit, SEATS)
    assert_allclose(found["vif"], R["vif"], rtol=1e-9)
    assert found["df"].to_list() == [1, 2, 2, 1]
    with pytest.raises(bh.BetahatError, match=r"vif\(fit, data\)"):
        bh.vif(fit)
    with pytest.raises(bh.BetahatError, match="fitted on"):
        bh.vif(fit, SEATS.head(100))


def test_vif_of_a_penalised_fit_allows_for_weights_and_repeated_columns():
    formula = "Sales ~ Price + CompPrice + ShelveLoc + I(2 * Price)"
    with quietly():
        expected = bh.vif(bh.ols(formula, SEATS, weights="Age"))["vif"]
        fit = bh.ridge(formula, SEATS, weights="Age", penalty=1)
    assert_allclose(bh.vif(fit, SEATS)["vif"], expected)
    assert np.isinf(expected[-1])


def test_vif_refuses_more_columns_than_rows():
    few = SEATS.head(4)
    fit = bh.ridge("Sales ~ Price + CompPrice + Income + Age + Population", few, penalty=1)
    with pytest.raises(bh.BetahatError, match="6 columns and 4 rows"):
        bh.vif(fit, few)


def test_selection_for_several_classes_takes_the_steps_that_r_does():
    path = bh.selection_path("ShelveLoc ~ Sales + Price + Urban + Education + US", SEATS)
    expected = R["selection"]["multinomial"]
    assert path.fit.model == "multinomial"
    assert path.tidy()["term"].to_list()[1:] == expected["terms"]
    assert_allclose(path.tidy()["aic"], expected["aic"], rtol=1e-8)


@pytest.mark.parametrize(
    ("case", "formula", "options"),
    [
        ("weighted", "Sales ~ Price + US", {"weights": "Age"}),
        ("logged", "Price ~ Sales + US", {"link": "log"}),
    ],
)
def test_a_gaussian_glm_has_prediction_intervals(case, formula, options):
    found = bh.glm(formula, SEATS, **options).predict_interval(SEATS.head(5), "prediction", 0.9)
    assert_allclose(found.to_numpy(), R["intervals"][case], rtol=1e-7)


def test_a_gaussian_glm_takes_a_prediction_interval_back_to_the_original_scale():
    found, expected = (
        model("log(Price) ~ Sales", SEATS).predict_interval(SEATS, "prediction", scale="original")
        for model in (bh.glm, bh.ols)
    )
    assert_allclose(found.to_numpy(), expected.to_numpy(), rtol=1e-9)


def class_intervals(fit, data, level=0.95):
    table = fit.predict_interval(data, level=level)
    names = ("estimate", "low", "high")
    return np.array([[table[f"{name}_{label}"] for label in fit.classes] for name in names]).mT


@pytest.mark.parametrize("case", ["multinomial", "logit", "probit", "cloglog"])
def test_intervals_for_class_probabilities_are_rs(case):
    options = {"order": ["Bad", "Medium", "Good"], "link": case}
    if case == "multinomial":
        options = {"model": case, "baseline": "Good"}
    found = class_intervals(bh.fit("ShelveLoc ~ Sales + US", SEATS, **options), SEATS.head(5), 0.9)
    expected = [R["intervals"][case][name] for name in ("fit", "lwr", "upr")]
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{"model": "multinomial"}, {"order": ["No", "Yes"]}])
def test_intervals_for_two_classes_are_logits_however_far_out(options):
    # So few rows leave a probability that rounds to one with a lower end near zero.
    data = {"x": [1, 2, 3, 4, 5, 6], "y": ["No", "No", "Yes", "No", "Yes", "Yes"]}
    new = {"x": [-100.0, 0.0, np.nan, 5.0, 100.0]}
    with quietly():
        expected = bh.logit("y ~ x", data).predict_interval(new)
        found = class_intervals(bh.fit("y ~ x", data, **options), new)
    assert expected["estimate"][-1] == 1 and expected["low"][-1] < 0.01
    assert_allclose(found[..., 1].T, expected.to_numpy(), rtol=1e-4)


@pytest.mark.parametrize("options", [{"model": "multinomial"}, {"order": ["No", "Yes"]}])
def test_clustered_intervals_for_two_classes_are_logits(options):
    expected = bh.logit("US ~ Advertising", SEATS, cluster="Age").predict_interval(SEATS)
    fit = bh.fit("US ~ Advertising", SEATS, cluster="Age", **options)
    assert_allclose(class_intervals(fit, SEATS)[..., 1].T, expected.to_numpy(), rtol=1e-6)


def test_intervals_for_classes_do_not_depend_on_how_many_rows_come_together():
    fit = bh.multinomial("ShelveLoc ~ Sales + C(Education)", SEATS)
    found = fit.predict_interval(pl.concat([SEATS] * 50)).tail(400)
    assert_allclose(found.to_numpy(), fit.predict_interval(SEATS).to_numpy())


@pytest.mark.parametrize(
    ("response", "family"),
    [("Advertising", "poisson"), ("US", "binomial"), ("ShelveLoc", "multinomial")],
)
def test_a_penalised_fit_has_glmnets_effects_and_no_errors(response, family):
    fit = bh.elastic_net(f"{response} ~ Sales + Price + Urban", SEATS, family=family, penalty=0.01)
    slope, no, yes = (np.array(R["penalized"][response][name]) for name in ("slope", "no", "yes"))
    effects = bh.marginal_effects(fit, SEATS)
    assert_allclose(effects.tidy().filter(term="Price")["estimate"], slope, rtol=1e-5)
    assert_allclose(effects.tidy().filter(term="Urban")["estimate"], yes - no, rtol=1e-5)
    means = bh.means(fit, SEATS, "Urban", average="observed")
    assert_allclose(means.estimate, np.column_stack([no, yes]).ravel(), rtol=1e-6)
    assert_allclose(means.pairs(scale="ratio").estimate, no / yes, rtol=1e-6)
    for result in (effects, means, means.pairs()):
        assert result.tidy().columns[-1] == "estimate"
        assert "Std. errors:" in str(result) and "p_value" not in str(result)
    assert "interval" not in " ".join(x.get_text() for x in drawn(bh.plot.means, means)[0].texts)


def test_balanced_means_of_a_penalised_fit_average_its_predictions():
    fit = bh.lasso("Sales ~ ShelveLoc + US + Price + Population", SEATS, penalty=0.2)
    cells = SEATS.select("US", "ShelveLoc").unique().sort("ShelveLoc")
    grid = cells.join(SEATS.select("Price", "Population").mean(), how="cross")
    expected = fit.predict(grid.sort("ShelveLoc")).reshape(3, 2).mean(axis=1)
    assert_allclose(bh.means(fit, SEATS, "ShelveLoc").estimate, expected)
    assert bh.marginal_effects(fit, SEATS).estimate[-1] == fit["Population"]["estimate"] == 0


def drawn(plot, *given):
    axes = Figure().subplots(1, 4)
    plot(*given, **({"axes": axes} if plot is bh.plot.diagnostics else {"ax": axes[0]}))
    return axes


@pytest.mark.parametrize(
    "options",
    [
        {"model": "lasso", "weights": "Age"},
        {"model": "ridge", "weights": "Age", "unpenalized": "US"},
        {"model": "elastic_net", "standardize": False},
        {"model": "ridge", "family": "poisson"},
    ],
    ids=str,
)
def test_a_penalised_fits_leverage_is_how_far_a_refit_follows_the_response(options):
    rows = SEATS.head(40).with_columns(y=pl.col("Sales") + 1)

    def fit_to(data):
        with quietly():
            return bh.fit("y ~ Price + Income + ShelveLoc + US", data, penalty=0.3, **options)

    fit = fit_to(rows)
    leverages = drawn(bh.plot.diagnostics, fit, rows)[3].collections[0].get_offsets()[:, 0]
    # A ridge's penalty is in units of the response's spread, which a row at the mean hardly moves.
    centre = np.average(rows["y"], weights=rows["Age"] if "weights" in options else None)
    row = int((rows["y"] - centre).abs().arg_min())
    nudged = rows.with_columns(y=pl.col("y") + 0.001 * (pl.int_range(40) == row))
    moved = fit_to(nudged).predict(rows)[row] - fit.predict(rows)[row]
    assert_allclose(leverages[row], moved / 0.001, rtol=2e-3)


@pytest.mark.parametrize(("response", "plain"), [("Sales", bh.ols), ("US", bh.logit)])
def test_with_no_penalty_the_diagnostics_are_those_of_the_plain_fit(response, plain):
    formula = f"{response} ~ Price + ShelveLoc"
    fits = bh.ridge(formula, SEATS, weights="Age", penalty=0), plain(formula, SEATS, weights="Age")
    found, expected = (
        [ax.collections[0].get_offsets() for ax in drawn(bh.plot.diagnostics, fit, SEATS)[1:]]
        for fit in fits
    )
    assert_allclose(found, expected, atol=1e-6)


def test_diagnostics_of_a_very_wide_ridge_say_that_they_have_no_leverages():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=(30, 2100)), "y": rng.normal(size=30)}
    fit = bh.ridge("y ~ x", data, penalty=100)
    assert "Leverages" in drawn(bh.plot.diagnostics, fit, data)[3].texts[-1].get_text()
    assert bh.check(fit, data).checked == ("dropped_rows",)


def made_up_rows(seed, n=400):
    rng = np.random.default_rng(seed)
    x, z, noise = np.sort(rng.normal(size=n)), rng.normal(size=n), rng.normal(size=n)
    return {"x": x, "z": z, "y": 3 * x + z + noise, "k": rng.poisson(np.exp(1 + x / 2))}


@pytest.mark.parametrize("seed", range(3))
def test_shrinkage_is_not_taken_for_a_fault(seed):
    data = made_up_rows(seed)
    for fit in (
        bh.lasso("y ~ x + z", data, penalty=2),
        bh.ridge("k ~ x + z", data, family="poisson", penalty=3),
    ):
        found = bh.check(fit, data)
        assert {"curvature", "influential_rows", "serial_correlation"} <= set(found.checked)
        assert not found.kinds


def test_the_faults_of_a_penalised_fit_are_found_without_advice_on_standard_errors():
    data = made_up_rows(0)
    data["y"] = data["y"] + np.abs(data["z"]) + 30 * (np.arange(400) == 7)
    found = bh.check(bh.lasso("y ~ x + z", data), data)
    assert {"curvature", "outliers"} <= set(found.kinds)
    data["k"] = data["k"] * np.random.default_rng(1).poisson(2, 400)
    counts = bh.check(bh.lasso("k ~ x + z", data, family="poisson"), data)
    assert "overdispersion" in counts.kinds
    assert "standard errors" not in str(found) + str(counts)


def test_a_wide_lasso_is_checked_for_unusual_rows_alone():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 300))
    data = {"x": x, "y": 5 * x[:, 0] + rng.normal(size=100) + 12 * (np.arange(100) == 7)}
    found = bh.check(bh.lasso("y ~ x", data, penalty=0.5), data)
    assert found.checked == ("outliers", "influential_rows", "dropped_rows")
    assert found.findings[0].rows == (7,)
    assert "too few rows for each column" in found.notes[0]
