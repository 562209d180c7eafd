"""Separation, against linear programs over all the rows."""

import warnings

import databases
import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from support import in_batches, quietly

import betahat as bh
from betahat.base import tuning


def limits_by_linear_programs(x, y, n_classes):
    """Give each coefficient 0 if finite, else its infinity, or NaN if it can go either way."""
    own = np.eye(n_classes)[:, 1:]
    cells = [
        np.kron(own[k] - own[j], row) for row, k in zip(x, y, strict=True) for j in range(n_classes)
    ]
    limits = []
    for unit in np.eye(len(cells[0])):
        up, down = (
            -linprog(-sign * unit, -np.array(cells), np.zeros(len(cells)), bounds=(-1, 1)).fun
            > 1e-7
            for sign in (1, -1)
        )
        limits.append(np.nan if up and down else np.inf if up else -np.inf if down else 0.0)
    return limits


def small_table(seed):
    rng = np.random.default_rng(seed)
    n_classes, width = rng.choice([2, 2, 3]), rng.integers(1, 5)
    n = rng.integers(4 + 2 * width, 35)
    x = rng.integers(0, 3, (n, width)).astype(float) if seed % 2 else rng.normal(size=(n, width))
    y = (x @ rng.normal(0, 3, (width, n_classes)) + rng.gumbel(size=(n, n_classes))).argmax(axis=1)
    y[:n_classes] = np.arange(n_classes) if len(set(y)) < n_classes else y[:n_classes]
    return x, np.unique(y, return_inverse=True)[1]


@pytest.mark.parametrize("seed", range(80))
def test_infinite_terms_and_their_signs_match_linear_programs(seed):
    x, y = small_table(seed)
    expected = limits_by_linear_programs(np.column_stack([np.ones(len(x)), x]), y, y.max() + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = bh.fit("y ~ x", {"y": y, "x": x}, "logit" if y.max() == 1 else "multinomial")
    np.testing.assert_array_equal(np.where(np.isfinite(fit.coef), 0.0, fit.coef), expected)
    assert len(caught) == np.any(expected)


@pytest.mark.parametrize("solver", ["newton", "gradient"])
def test_complete_separation_predicts_alike_in_any_order_and_units(solver):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 300))
    data = pl.DataFrame({"y": a + 2 * b > 0.3, "a": a, "b": b})
    grid = pl.DataFrame(rng.normal(size=(5000, 2)), schema=["a", "b"])
    moved = pl.col("a") * 1e4 + 1e6
    with quietly():
        fit = bh.logit("y ~ a + b", data, solver=solver)
        other = bh.logit("y ~ a + b", in_batches(data.sort("b").with_columns(moved), 41))
    assert fit.coef.tolist() == [-np.inf, np.inf, np.inf]
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert (fit.predict(data) == data["y"].to_numpy()).all()
        assert set(fit.predict_proba(grid).ravel()) == {0.0, 1.0}
        assert (fit.predict(grid) == other.predict(grid.with_columns(moved))).all()


@pytest.mark.parametrize("empty", ["l0", "l3"])
def test_a_rare_level_without_events_in_many_rows(empty):
    rng = np.random.default_rng(1)
    n = 200_000
    data = pl.DataFrame(
        {"x": rng.normal(size=n), "g": rng.choice(["l1", "l2", "l4", "l5", "l6"], n)}
    )
    data = data.with_columns(y=rng.logistic(size=n) < data["x"].to_numpy())
    rare = pl.DataFrame({"x": [0.1, 2.0], "g": [empty] * 2, "y": [False] * 2})
    with pytest.warns(bh.BetahatWarning, match="Separation: 2 rows"):
        fit = bh.logit("y ~ x + g", pl.concat([data, rare]))
    rest = bh.logit("y ~ x + g", data)
    assert_allclose([fit.coef[1], fit.std_error[1]], [rest.coef[1], rest.std_error[1]], rtol=1e-8)
    assert_allclose(fit.predict_proba(data[:50]), rest.predict_proba(data[:50]), rtol=1e-8)
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert fit.predict_proba(rare)[:, 1].tolist() == [0.0, 0.0]
    assert np.isinf(fit.coef).sum() == (6 if empty == "l0" else 1)


def test_extreme_rows_and_a_slight_overlap_are_not_separation():
    x = np.append(np.linspace(-50, 50, 200), [-0.001, 0.001, 1e4])
    y = np.append(x[:200] > 0, [True, False, True])
    fit = bh.logit("y ~ x", {"x": x, "y": y})
    residuals = y - fit.predict_proba({"x": x})[:, 1]
    assert_allclose([residuals.sum(), residuals @ x], 0, atol=1e-10)
    assert np.isfinite(fit.std_error).all()


def test_iris_names_the_separated_class_and_another_baseline_leaves_a_finite_equation():
    iris = bh.example("iris")
    response = iris.columns[-1]
    with pytest.warns(bh.BetahatWarning, match="class 'setosa'.*baseline="):
        fit = bh.multinomial(f"{response} ~ .", iris)
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert (fit.predict(iris) == iris[response].to_numpy()).sum() == 148
    with pytest.warns(bh.BetahatWarning, match="class 'setosa'"):
        other = bh.multinomial(f"{response} ~ .", iris, baseline="versicolor")
    pair = bh.logit(f"{response} ~ .", iris[50:])
    assert_allclose(other.coef[5:], pair.coef, rtol=1e-8)
    assert_allclose(other.std_error[5:], pair.std_error, rtol=1e-7)


@pytest.mark.parametrize("origin", [2000, 1e5, 2e7, 1.7e9])
def test_an_interaction_with_a_large_offset_separates_like_any_other(origin):
    x = np.array([-2, -1, -1, 1, 2, 3, -3, -1, -1, 0, 3, 3, -2, 0, 0, 1, 1, 1, 2, 3.0])
    y = np.array([0, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1])
    g = np.repeat(["a", "b", "c"], [6, 6, 8])
    data = {"x": x + origin, "y": y, "g": g}
    with pytest.warns(bh.BetahatWarning, match="Separation: 14 rows"):
        fit = bh.logit("y ~ x * g", data)
    rest, expected = {"x": x[g == "b"], "y": y[g == "b"]}, y.astype(float)
    expected[g == "b"] = bh.logit("y ~ x", rest).predict_proba(rest)[:, 1]
    with pytest.warns(bh.BetahatWarning, match="exactly 0"):
        assert_allclose(fit.predict_proba(data)[:, 1], expected, atol=1e-6)
    assert not np.isfinite(fit.coef).any()


@pytest.mark.parametrize("solver", ["newton", "gradient"])
@pytest.mark.parametrize("far", [1e5, 1e7, 1e9])
def test_a_steep_transition_far_from_most_rows_is_not_separation(far, solver):
    rng = np.random.default_rng(1)
    x = np.round(rng.normal(size=100) * 1024) / 1024
    y = rng.logistic(size=100) < 2 * x
    near = bh.logit("y ~ x", {"x": x, "y": y})
    data = {"x": np.append(-far * rng.uniform(0.5, 1.5, 300), x), "y": np.append([False] * 300, y)}
    fit = bh.logit("y ~ x", data, solver=solver)
    assert_allclose([fit.coef, fit.std_error], [near.coef, near.std_error], rtol=1e-7)


def test_firth_settles_on_separated_rows_with_huge_counts():
    data = {"g": ["a", "b"], "y": [0, 1], "k": [90_000_000, 70_000_000]}
    fit = bh.logit("y ~ 0 + g", data, counts="k", firth=True)
    assert_allclose(fit.coef, np.log([0.5 / 90_000_000.5, 70_000_000.5 / 0.5]), rtol=1e-8)


@pytest.mark.parametrize("firth", [False, True])
def test_a_constant_in_the_offset_moves_only_the_intercept(firth):
    rng = np.random.default_rng(3)
    data = pl.DataFrame({"x": rng.normal(size=12), "o": rng.normal(size=12), "y": [0, 1] * 6})
    fit, moved = (bh.logit(f"y ~ x + offset(o + {c})", data, firth=firth) for c in (0, 900))
    assert_allclose(moved.coef + np.array([900, 0]), fit.coef, atol=1e-6)
    assert_allclose(moved.null_deviance, fit.null_deviance)


@pytest.mark.parametrize("g", ["g", "C(g, poly)", "C(g, sum)"])
@pytest.mark.parametrize("empty", [0, 2])
def test_a_level_with_no_events_has_no_slope_of_its_own(g, empty):
    rng = np.random.default_rng(0)
    levels, (x, z) = np.arange(300) % 3, rng.normal(size=(2, 300))
    y = rng.poisson(np.exp(0.5 + 0.4 * x - 0.3 * z)) * (levels != empty)
    rows = pl.DataFrame({"y": y, "x": x, "z": z, "g": np.array(list("abc"))[levels]})
    others = rows.filter(levels != empty)
    coef = np.asarray(bh.glm("y ~ 0 + g + x:g + z", others, "poisson").coef)
    slopes = np.insert(coef[-2:], empty, np.nan)
    with quietly():
        fit = bh.glm(f"y ~ x * {g} + z", rows, "poisson")

    for name, expected in (("x", slopes), ("z", [coef[2]] * 3)):  # all levels share that of z
        with quietly():
            pairs = bh.means(fit, rows, name, by="g", at={name: [0, 1]}).pairs()
        assert_allclose(-np.log(pairs.estimate), expected)

    bh.plot.event_study(fit, "x:g", reference="b", ax=(ax := Figure().add_subplot()))
    assert_allclose(ax.lines[2].get_ydata(), slopes - slopes[1], atol=1e-9)

    bh.plot.dose_response(fit, rows, "x", exponentiate=False, ax=(ax := Figure().add_subplot()))
    curves = [line.get_ydata() for line in ax.lines[2:-1]]
    assert [np.isfinite(own).any() for own in curves] == np.isfinite(slopes).tolist()


def two_empty_factors(offset=0.0):
    """Return counts with no events where g is 0 or 1, or h is 0, and the other rows."""
    rng, index = np.random.default_rng(0), np.arange(600)
    g, h, x = index % 5, index // 5 % 3, rng.normal(size=600)
    kept, y = (g > 1) & (h > 0), rng.poisson(np.exp(0.3 * x + 0.2 * g))
    rows = pl.DataFrame({"y": y * kept, "g": g, "h": h, "rare": 1.0 * (h == 0), "x": x + offset})
    return rows.with_columns(unit=index // 15 % 4), kept


@pytest.mark.parametrize("g", ["C(g)", "C(g, poly)", "C(g, sum)"])
@pytest.mark.parametrize(
    ("rest", "offset"),
    [(" + C(h) + x", 0), (" + rare + x", 0), (" * x + C(h)", 2000), (" + C(h) + x | unit", 0)],
)
def test_levels_with_events_are_compared_beside_a_second_separated_factor(g, rest, offset):
    rows, kept = two_empty_factors(offset)
    others, at = rows.filter(kept), {"x": offset}
    with quietly():
        fit = bh.poisson(f"y ~ {g}{rest}", rows)
        found = bh.means(fit, rows, "g", at=at).pairs()
        fit = bh.poisson(f"y ~ C(g){rest}", others)
        expected = bh.means(fit, others, "g", at=at).pairs()
    assert_allclose(found.estimate[-3:], expected.estimate, rtol=1e-6, equal_nan=False)
    if "|" not in rest:  # where the rows that are left out change the degrees of freedom
        assert_allclose(found.std_error[-3:], expected.std_error, rtol=1e-6)
    assert np.isnan(found.std_error[:-3]).all()


@pytest.mark.parametrize("g", ["C(g)", "C(g, poly)", "C(g, sum)", "C(g, ref=3)"])
def test_an_event_study_needs_events_in_the_period_and_its_reference(g):
    rows, kept = two_empty_factors()
    slopes = np.asarray(bh.poisson("y ~ C(g) + C(h) + x:C(g)", rows.filter(kept)).coef)[-3:]
    with quietly():
        fit = bh.poisson(f"y ~ x * {g} + C(h)", rows)
    bh.plot.event_study(fit, "x:g", reference=2, ax=(ax := Figure().add_subplot()))
    assert_allclose(ax.lines[2].get_ydata(), [np.nan, np.nan, *slopes - slopes[0]], atol=1e-8)
    for reference in (0, 1):
        with pytest.raises(bh.BetahatError, match="determines no period's effect"):
            bh.plot.event_study(fit, "x:g", reference=reference)


def lone_site(offset=0.0):
    """Return rows in which group c is always of the lowest class, and alone has site s."""
    rng, index = np.random.default_rng(0), np.arange(360)
    g, site = np.array([*"abc"])[index % 3], np.array([*"pqrs"])[index // 3 % 4]
    y = rng.integers(3, size=360) * (g != "c")
    rows = {"y": y, "g": g, "site": site, "x": rng.normal(size=360) + offset, "unit": index // 60}
    return pl.DataFrame(rows).filter((site != "s") | (g == "c"))


@pytest.mark.parametrize("site", ["site", "C(site, ref='s')", "C(site, poly)"])
@pytest.mark.parametrize(
    ("model", "formula", "offset"),
    [
        (bh.logit, "I(y > 0) ~ g + {} + x", 0),
        (bh.logit, "I(y > 0) ~ g + {} + x + I(x**2)", 1e4),
        (bh.poisson, "y ~ g * x + {}", 1e6),
        (bh.poisson, "y ~ g + {} + x | unit", 0),
        (bh.multinomial, "y ~ g + {} + x", 0),
        (bh.ordinal, "y ~ g + {} + x", 0),
    ],
)
def test_a_row_is_predicted_only_if_the_data_determine_it(model, formula, offset, site, tmp_path):
    rows = lone_site(offset)
    new = pl.DataFrame({"g": [*"bbc"], "site": [*"spp"], "x": offset, "unit": 0, "id": range(3)})

    def scores(fit, data):
        return fit.augment(data).select("^(fitted|prob_.*)$").cast(pl.Float64).to_numpy()

    with quietly():
        bh.save(model(formula.format(site), rows), tmp_path / "model.json")
        fit = bh.load(tmp_path / "model.json")
        others = model(formula.format("site"), rows.filter(pl.col("g") != "c"))
        assert np.isfinite(scores(fit, rows)).all()
        found = scores(fit, new)
        assert_allclose(found[1:2], scores(others, new[1:2]), rtol=1e-5, equal_nan=False)
        for dialect, run in (("sqlite", databases.in_sqlite), ("duckdb", databases.in_duckdb)):
            by_sql = run(fit.to_sql("rows", dialect, keep="id"), new).sort("id")
            assert by_sql[:, -1].is_null().to_list() == [True, False, False]
        if "|" not in formula:
            assert np.isnan(fit.predict_interval(new, "confidence").to_numpy()[0]).all()
    assert np.isnan(found[0]).all()
    assert found[2].min() == 0
    with pytest.warns(bh.BetahatWarning, match="1 row as missing.*not separated"):
        scores(fit, new[:2])


def test_means_and_groups_leave_open_what_a_prediction_does():
    rows, new = lone_site(), {"g": [*"bb"], "site": [*"sp"], "x": [0, 0], "unit": [0, 0]}
    with quietly():
        fit = bh.poisson("y ~ g + site + x", rows)
        means = bh.means(fit, rows, "site", at={"g": "b"}).estimate
        by_unit = bh.poisson("y ~ g + site + x", rows, by="unit").predict(new)
    assert np.isnan(means).tolist() == [False, False, False, True]
    assert np.isnan(by_unit).tolist() == [True, False]


@pytest.mark.parametrize("most_stacked", [0, 10**9])
def test_no_effect_is_averaged_over_rows_that_are_left_open(most_stacked, monkeypatch):
    monkeypatch.setattr(tuning, "EFFECT_STACKED_VALUES", most_stacked)
    with quietly():
        fit = bh.poisson("y ~ g + site + x", rows := lone_site())
        effects = bh.marginal_effects(fit, rows).estimate[2:5]
    assert np.isnan(effects).tolist() == [False, False, True]


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("origin", [0, 0.1, 1e6])
def test_a_row_halfway_between_completely_separated_classes_has_even_odds(origin):
    doses = {"dose": origin + np.array([1, 2, 3, 5, 6, 9]), "cured": [0, 0, 0, 1, 1, 1]}
    fit = bh.logit("cured ~ dose", doses)
    found = fit.predict_proba({"dose": origin + np.array([3.5, 4, 4.5])})[:, 1]
    assert found.tolist() == [0, 0.5, 1]


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize("model", [bh.poisson, bh.multinomial, bh.ordinal])
def test_a_distant_row_is_left_open_only_if_a_near_one_is(model):
    fit = model("y ~ C(g, sum) * (x + I((x - 1e5)**3)) + site", rows := lone_site(1e5))
    new = pl.DataFrame({"g": "b", "site": [*"ppss"], "x": [1e5, 1e5 - 1e3, 1e5, 1e5 + 10]})
    found = fit.augment(new).select("^(fitted|prob_0)$").cast(pl.Float64).fill_null(np.nan)
    assert np.isnan(found.to_numpy()[:, -1]).tolist() == [False, False, True, True]
    by_sql = databases.in_duckdb(fit.to_sql("rows", "duckdb", keep="id"), new.with_row_index("id"))
    assert by_sql.sort("id")[:, -1].is_null().to_list() == [False, False, True, True]
    means = bh.means(fit, rows, "site", at={"g": "b", "x": 1e5 - 1e3})
    assert not np.isnan(means.estimate[0])
