import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, mixed, quietly, r_answers

import betahat as bh
from betahat.design import prepare
from betahat.resampling.shortcuts.likelihood_scores import least_changes
from betahat.resampling.shortcuts.submodels import Submodels


def unordered(term):
    return frozenset(term.split(":"))


def terms_of(fit):
    return {unordered(item.name) for item in fit._model.design.layout.terms}


@pytest.mark.parametrize(
    "case",
    r_answers("selection"),
    ids=lambda case: f"{case['formula']} {' '.join(case['options'].values())}",
)
def test_every_step_matches_r(case):
    with quietly():
        path = bh.selection_path(case["formula"], mixed(), case["model"], **case["options"])
    steps = [
        ("+" if move.action == "add" else "-", unordered(move.term)) for move in path.moves[1:]
    ]
    assert steps == [(step[0], unordered(step[2:])) for step in case["steps"]]
    assert terms_of(path.fit) == set(map(unordered, case["terms"]))
    assert_allclose(path.tidy()["deviance"], case["deviances"], rtol=1e-8)
    assert_allclose(path.moves[-1].criterion, case["value"], rtol=1e-9)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 0 + g + h + region + x + u",
        "y ~ g:h + g:x + z:region + u",
        "y ~ x + I(x^2) + I(x^3) + I(x^4) + I(x^5) + I(x^6) + I(2*x) + z + u",
        "y ~ I(x + 1e9) + I(x + z + 1e9) + z + u + h",
        "b ~ 0 + g + region + x + u",
        "b ~ g:region + g:x + u",
    ],
)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_each_model_on_the_path_is_the_one_its_formula_fits(formula, direction):
    with quietly():
        path = bh.selection_path(formula, mixed(), direction=direction, criterion="bic")
        names = [item.name for item in bh.fit(formula, mixed())._model.design.layout.terms]
        present = set(names if direction == "backward" else ())
        for move in path.moves:
            present ^= {move.term} - {None}
            right = ["0" if "~ 0" in formula else "1", *(n for n in names if n in present)]
            fit = bh.fit(f"{formula[0]} ~ {' + '.join(right)}", mixed())
            assert move.n_coefficients == fit._model.rank
            assert_allclose(move.criterion, fit.bic, rtol=1e-8)


@pytest.mark.parametrize("response", ["y", "b"])
def test_the_choice_ignores_batching(response):
    formula = f"{response} ~ (x + z + g)^2 + h"
    whole, split = (bh.select(formula, d) for d in (mixed(), in_batches(mixed(), 37)))
    assert whole.formula == split.formula
    assert_allclose(whole.coef, split.coef, rtol=1e-8)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("model", ["logit", "poisson"])
def test_bounds_never_exceed_the_fitted_deviances(model, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(6, (6, 150 * (seed + 1))) + rng.normal(size=150 * (seed + 1))
    odds = np.exp(rng.normal(0, 0.2, 6) @ x - 1)
    y = rng.binomial(1, odds / (1 + odds)) if model == "logit" else rng.poisson(odds)
    data = {f"x{k}": x[k] for k in range(6)} | {"y": y}
    others = [[0, 1], [0, 2], [1, 2], [0, 1, 2, 3], [0, 1, 2, 4, 5]]
    fit, *fits = (
        bh.fit("y ~ " + " + ".join(f"x{k}" for k in own), data, model)._model
        for own in [[0, 1, 2], *others]
    )
    with prepare("y ~ .", data, response="classes" if model == "logit" else "numbers") as rows:
        submodels = Submodels.of(rows, fit)
        peak, places = submodels.peak_of(fit, [0, 1, 2]), list(map(submodels.places, others))
        changes = least_changes(rows, *submodels.steps_from(peak, places), np.arange(5) < 3)
    assert (fit.deviance + changes <= np.array([other.deviance for other in fits]) + 1e-9).all()
    assert (changes[:3] > 0).all()


def test_rows_missing_an_unchosen_column_stay_out_but_can_be_predicted():
    holed = mixed().with_columns(u=pl.when(pl.int_range(400) >= 40).then("u"))
    with pytest.warns(bh.BetahatWarning, match="40 rows") as caught:
        fit = bh.select("y ~ poly(x, 2) + z + u", holed, criterion="bic", vcov="HC1")
    assert len(caught) == 1
    direct = bh.ols("y ~ poly(x, 2) + z", holed[40:], vcov="HC1")
    assert fit.formula == direct.formula
    assert_allclose([fit.coef, fit.std_error], [direct.coef, direct.std_error])
    assert fit.glance()["n_dropped"][0] == 40
    assert "ignore the selection" in " ".join(str(fit).split())
    assert np.isfinite(fit.predict(holed.select("x", "z"))).all()
    assert bh.bootstrap(fit, holed, replicates=3).n_failed == 0
    assert "dropped_rows" in bh.check(fit, holed).checked


def test_awkward_names_survive_and_nothing_may_be_chosen():
    data = mixed().select(pl.col("y").alias("the y"), pl.col("x").alias("a + `b"), "u")
    assert bh.select("`the y` ~ .", data, criterion="bic").terms == ["Intercept", "a + `b"]
    assert bh.select("`the y` ~ u", data, criterion="bic").terms == ["Intercept"]


def test_keeping_an_interaction_keeps_its_margins():
    fit = bh.select("y ~ u * m + x", mixed(), keep=["m:u"], direction="forward")
    assert terms_of(fit) == set(map(unordered, ["u", "m", "x", "u:m"]))


def test_an_exact_fit_takes_no_needless_terms():
    data = mixed().with_columns(y=2 * pl.col("x") - pl.col("z"))
    with quietly():
        for direction in ("forward", "backward"):
            assert bh.select("y ~ x + u + z + g", data, direction=direction).formula == "y ~ x + z"


def test_more_columns_than_rows_need_a_forward_search():
    x = np.random.default_rng(0).normal(size=(31, 20))
    data = {f"x{k}": x[k] for k in range(30)} | {"y": 9 * x[25] + x[30]}
    with pytest.raises(bh.BetahatError, match="forward"):
        bh.select("y ~ .", data)
    with quietly():
        path = bh.selection_path("y ~ .", data, direction="forward", steps=2)
    assert path.moves[1].term == "x25"
    assert path.fit._model.rank == len(path.moves) == 3


@pytest.mark.parametrize("search", [{"direction": "forward"}, {"start": "1"}])
@pytest.mark.parametrize("model", ["ols", "logit"])
def test_a_search_that_heads_for_an_exact_fit_of_noise_is_refused(model, search):
    x = np.random.default_rng(1).normal(size=(61, 30))
    data = {f"x{k}": x[k] for k in range(60)} | {"y": x[60] if model == "ols" else x[60] > 0}
    with pytest.raises(bh.BetahatError, match=r"exact fit.*steps="):
        bh.select("y ~ .", data, model, **search)


def test_a_wide_search_that_stops_by_itself_is_kept():
    x = np.random.default_rng(2).normal(size=(60, 30))
    data = {f"x{k}": x[k] for k in range(60)} | {"y": 3 * x[4] - x[9]}
    with quietly():
        assert bh.select("y ~ .", data, direction="forward").formula == "y ~ x4 + x9"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "forwards"}, "'forward'"),
        ({"criterion": "cp"}, "aic"),
        ({"model": "multinomial"}, "looks like a measurement"),
        ({"keep": "u"}, "not a term"),
        ({"steps": 0}, "steps"),
        ({"start": 3}, "as terms"),
        ({"wieghts": "w"}, "weights"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.select("y ~ x + z", mixed(), **options)


def test_a_selection_knows_its_rows_when_a_term_not_chosen_had_gaps():
    cars = bh.example("auto").to_pandas()
    cars.loc[:19, "acceleration"] = np.nan
    with quietly():
        chosen = bh.select("mpg ~ weight + year + acceleration", cars, criterion="bic")
    assert "acceleration" not in chosen.terms
    rows, plain = chosen.augment(cars), bh.ols("mpg ~ weight + year", cars[20:])
    assert_allclose(rows["cooks_d"][20:], plain.augment(cars[20:])["cooks_d"])
    assert rows["hat"][:20].isna().all() and rows["resid"].notna().all()
    assert bh.evaluate(chosen, cars).on_training_rows
    assert not bh.evaluate(chosen, cars[:300]).on_training_rows


@pytest.mark.parametrize("family", ["gamma", "inverse_gaussian", "gaussian"])
@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_the_units_of_precisions_do_not_choose_the_terms(family, unit):
    rng = np.random.default_rng(3)
    rows = dict(zip("abcd", rng.normal(size=(4, 300)), strict=True))
    claims = rng.integers(1, 60, 300)
    rows["y"] = rng.gamma(claims, np.exp(0.2 * rows["a"]) / claims)
    rows |= {"w": claims * unit, "mean_one": claims / claims.mean()}
    options = {"family": family, "link": "log"}
    path = bh.selection_path(
        "y ~ a + b + c + d", rows, "glm", criterion="bic", weights="w", **options
    )
    assert path.fit.formula == "y ~ a"  # the rest are noise
    ends = [bh.glm(f, rows, weights="mean_one", **options) for f in ("y ~ a + b + c + d", "y ~ a")]
    shown = path.tidy()["bic"]
    assert_allclose(shown[0] - shown[-1], ends[0].bic - ends[1].bic, rtol=1e-6)
    assert ("scaled to a mean of one" in " ".join(str(path).split())) == (family != "gaussian")
