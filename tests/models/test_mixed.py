"""What a mixed fit does with its estimates, against dense algebra. R's answers are tested apart."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from support import in_batches, standard_table

import betahat as bh


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(4)
    a, c, x = rng.integers(0, 9, 200), rng.integers(0, 6, 200), rng.normal(3, 1, 200)
    b = 3 * a + rng.integers(0, 3, 200)
    effects = rng.normal(size=(4, 27))
    eta = 2 * effects[0, a] + effects[1, a] * x + effects[2, b] + effects[3, c]
    columns = {"a": a, "b": b, "c": c, "x": x, "y": x + eta + rng.normal(size=200)}
    columns |= {"w": rng.integers(1, 4, 200), "won": rng.logistic(size=200) < effects[0, a] * 2}
    return pl.DataFrame(
        columns | {"id": np.arange(200), "one": 1, "alias": -a, "of_a": a % 4 * 0.5}
    )


def henderson(fit, rows):
    """Return [X Z], the solution of the mixed model equations, and its errors' covariance."""
    model, x = fit._model, rows["x"].to_numpy()
    columns, precisions = [np.c_[np.ones(len(x)), x]], [np.zeros((2, 2))]
    for term, own in zip(model.design.random, model.random.terms, strict=True):
        levels = rows[term.grouping.name].to_numpy()
        marks = levels[:, None] == np.unique(levels)
        names = model.design.effect_names(term)
        columns += [marks * (x[:, None] if name == "x" else 1.0) for name in names]
        precisions.append(np.kron(np.linalg.inv(own.covariance), np.eye(marks.shape[1])))
    matrix = np.hstack(columns)
    covariance = np.linalg.inv(matrix.T @ matrix / fit.sigma**2 + linalg.block_diag(*precisions))
    return matrix, covariance @ matrix.T @ rows["y"].to_numpy() / fit.sigma**2, covariance


@pytest.mark.parametrize(
    "random",
    [
        "(1 | a)",
        "(x | a)",
        "(x || a)",
        "(1 | a) + (1 | b)",
        "(1 | a) + (1 | c)",
        "(x | a) + (1 | b) + (1 | c)",
    ],
)
def test_predictions_and_their_errors_solve_hendersons_equations(rows, random):
    fit = bh.mixed(f"y ~ x + {random}", rows)
    matrix, solution, covariance = henderson(fit, rows)
    assert_allclose(fit.predict(rows), matrix @ solution, atol=1e-8)
    assert_allclose(fit.random_effects()["estimate"], solution[2:], atol=1e-8)
    assert_allclose(fit.residuals(rows), rows["y"] - matrix @ solution, atol=1e-8)
    with fit._model.training_rows(rows) as used:
        variances = np.concatenate(list(used.map(fit._model.row_variances)))
    assert_allclose(variances, (matrix @ covariance * matrix).sum(axis=1), rtol=1e-7)


def test_a_new_level_is_predicted_as_the_population_with_a_wider_interval(rows):
    fit = bh.mixed("y ~ x + (x | a)", rows)
    new, plain = {"x": [2.0], "a": [99]}, {"x": [2.0]}
    mean = fit.coef @ [1, 2]
    assert_allclose([fit.predict(new), fit.predict(plain, population=True)], mean)
    of_mean, spread = (
        [1, 2] @ own @ [1, 2] for own in (fit.vcov, fit._model.random.terms[0].covariance)
    )
    margin = fit.predict_interval(plain, population=True)["high"][0] - mean
    test = fit.test("Intercept + 2*x = 0")
    assert_allclose(margin, stats.t.isf(0.025, test.df_residual) * of_mean**0.5)
    of_level = fit.predict_interval(new)["high"][0] - mean
    assert_allclose(of_level**2, margin**2 + stats.t.isf(0.025, 8) ** 2 * spread)
    response = fit.predict_interval(new, "prediction")
    assert_allclose(
        (response["high"][0] - mean) ** 2, of_level**2 + (stats.t.isf(0.025, 198) * fit.sigma) ** 2
    )
    assert response.equals(fit.predict_interval(plain, "prediction", population=True))
    assert response.equals(fit.predict_interval(new, "prediction", unseen="missing"))


@pytest.mark.parametrize("level", [1, 99])
def test_intervals_do_not_depend_on_a_slopes_origin_or_the_units(rows, level):
    fit = bh.mixed("y ~ x + (x | a)", rows)
    far = bh.mixed("I(y * 1e90) ~ I(x + 1e8) + (I(x + 1e8) | a)", rows)
    new = {"x": [2.0], "a": [level]}
    assert_allclose(far.predict_interval(new) / 1e90, fit.predict_interval(new), rtol=1e-4)


def test_a_binomial_fit_predicts_probabilities_and_classes(rows):
    fit = bh.mixed("won ~ x + (1 | a)", rows, "binomial")
    effects = fit.random_effects()["estimate"].to_numpy()[rows["a"]]
    eta = fit.coef[0] + fit.coef[1] * rows["x"].to_numpy()
    assert_allclose(fit.predict(rows), stats.logistic.cdf(eta + effects))
    assert_allclose(fit.predict(rows.select("x"), population=True), stats.logistic.cdf(eta))
    assert fit.predict(rows, 0.5).tolist() == (eta + effects > 0).tolist()
    variance = fit.variances()["std_dev"].item() ** 2
    assert_allclose(fit.icc, variance / (variance + np.pi**2 / 3))
    assert np.isinf(fit.tidy()["df"].to_numpy()).all()


def test_the_intraclass_correlation_of_balanced_groups_is_that_of_their_anova():
    dyes = standard_table("dyestuff")
    f = bh.ols("yield ~ batch", dyes).statistic
    assert_allclose(bh.mixed("yield ~ 1 + (1 | batch)", dyes).icc, (f - 1) / (f + 4), rtol=1e-6)


def test_a_variance_of_zero_is_a_result_with_a_note():
    dyes = standard_table("dyestuff2")
    fit = bh.mixed("yield ~ 1 + (1 | batch)", dyes)
    assert fit.variances()["std_dev"][0] == 0
    assert "estimated as zero" in fit.notes[0]
    assert_allclose(fit.std_error, bh.ols("yield ~ 1", dyes).std_error)


@pytest.mark.parametrize("weights", [None, "precision"])
def test_counts_stand_for_repeated_rows(rows, weights):
    rows = rows.with_columns(precision=pl.col("c") + 0.5)
    copies = rows[np.repeat(np.arange(200), rows["w"])]
    counted = bh.mixed("y ~ x + (x | a)", rows, counts="w", weights=weights)
    repeated = bh.mixed("y ~ x + (x | a)", copies, weights=weights)
    assert_allclose(counted.tidy().drop("term"), repeated.tidy().drop("term"), rtol=1e-4)
    assert_allclose(counted.glance(), repeated.glance(), rtol=1e-6)


def test_anova_compares_reml_fits_and_plain_ones_by_ml(rows):
    formulas = ["y ~ x + (1 | a)", "y ~ x + w + (x | a)"]
    plain, (small, big) = bh.ols("y ~ x", rows), (bh.mixed(own, rows) for own in formulas)
    table = bh.anova(big, plain, small)
    maxima = [plain.log_likelihood]
    maxima += [bh.mixed(own, rows, method="ML").log_likelihood for own in formulas]
    assert table["df"].to_list() == [None, 1, 3]
    assert_allclose(table["log_likelihood"], maxima, atol=1e-4)
    assert_allclose(table["p_value"][2], stats.chi2.sf(2 * (maxima[2] - maxima[1]), 3), rtol=1e-3)
    assert table.equals(bh.anova(big, plain, small, data=rows))


@pytest.mark.parametrize("other", ["y ~ x + w + (1 | c)", "y ~ w + (x | a)"])
def test_anova_refuses_mixed_fits_that_are_not_nested(rows, other):
    with pytest.raises(bh.BetahatError, match="not nested"):
        bh.anova(bh.mixed("y ~ x + (1 | a)", rows), bh.mixed(other, rows))


def test_intercepts_for_cells_are_nested_in_the_slopes_of_a_factor():
    table = standard_table("machines")
    terms = ("(1 | worker/machine)", "(machine | worker)")
    fits = [bh.mixed(f"score ~ machine + {own}", table) for own in terms]
    assert bh.anova(*fits)["df"][1] == 4


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ x", {}, "needs a random term"),
        ("y ~ x + (1 | one)", {}, "only one level"),
        ("y ~ x + (1 | id)", {}, "a level for every row"),
        ("won ~ x + (1 | id)", {"family": "binomial"}, "a level for every row"),
        ("y ~ x + (x + w | b:c)", {}, "can fit all 200 rows"),
        ("y ~ x + (x + of_a | a)", {}, "'of_a' is constant within each level of 'a'"),
        ("y ~ x + (of_a || a)", {}, "'of_a' is constant within"),
        ("y ~ C(a) + (1 | a)", {}, "already give each level of 'a'"),
        ("y ~ C(b) + (1 | a)", {}, "already give each level of 'a'"),
        ("y ~ x + (1 | a) + (1 | alias)", {}, "the same groups"),
        ("y ~ x + (1 | a/one)", {}, "the same groups"),
        ("y ~ x + (1 | a)", {"family": "poisson"}, "needs a response that is"),
        ("y ~ x + (1 | a)", {"family": "tweedie"}, "family"),
        ("y ~ x + (1 | a)", {"method": "OLS"}, "method"),
        ("won ~ x + (1 | a)", {"family": "binomial", "weights": "w"}, "sampling weights"),
        ("I(x > 3) ~ x + (1 | a)", {"family": "binomial"}, "[Ss]eparat"),
    ],
)
def test_bad_input_is_refused_with_its_cause(rows, formula, options, cause):
    with pytest.raises(bh.BetahatError, match=cause):
        bh.mixed(formula, rows, **options)


def test_a_slope_may_vary_only_between_the_batches_of_a_file(rows, monkeypatch):
    monkeypatch.setattr("betahat.base.tuning.BLOCK_ROWS", 100)
    monkeypatch.setattr("betahat.base.tuning.NARROW_BLOCK_ROWS", 100)
    halves = rows.with_columns(late=pl.col("id") // 100)
    assert bh.mixed("y ~ x + (late | a)", in_batches(halves, 100)).variances().height == 3
    with pytest.raises(bh.BetahatError, match="constant within"):
        bh.mixed("y ~ x + (of_a | a)", in_batches(halves, 100))


def test_a_lone_slope_may_say_which_levels_have_an_effect(rows):
    assert bh.mixed("y ~ x + (0 + of_a | a)", rows).variances()["std_dev"][0] > 0


@pytest.mark.slow
def test_intervals_for_known_and_new_levels_hold_the_truth():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(10), 6)
    new, hits = {"x": [1.0, 1.0], "g": [0, 10]}, []
    for _ in range(600):
        x, effects = rng.normal(size=60), rng.normal(size=11)
        fit = bh.mixed("y ~ x + (1 | g)", {"g": g, "x": x, "y": rng.normal(x + effects[g])})
        means = 1 + effects[new["g"]]
        for kind, truth in (("confidence", means), ("prediction", rng.normal(means))):
            _, low, high = fit.predict_interval(new, kind).to_numpy().T
            hits += [*((low < truth) & (truth < high))]
    assert_allclose(np.reshape(hits, (-1, 4)).mean(axis=0), 0.95, atol=0.025)
