"""Linear predictors, contributions, reasons and rating tables."""

from datetime import date
from functools import cache

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from support import HERE, r_answers

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")

RAW = pl.read_csv(HERE.parent / "examples" / "data" / "claims.csv")
CLAIMS = RAW.drop_nulls()
R = r_answers("explain")


@cache
def frequency():
    return bh.poisson(
        "claims ~ ns(age, 3) + area + log(car_value) * fuel + offset(log(years))", CLAIMS
    )


@cache
def rows(n=600):
    rng = np.random.default_rng(0)
    x, z = rng.normal(2000, 5, n), rng.uniform(1, 3, n)
    g, h, firm = rng.integers(7, size=n), rng.integers(2, size=n), rng.integers(12, size=n)
    y = 0.1 * (x - 2000) * (1 + h) + np.sin(2 * z) + 0.2 * (g + firm) + rng.normal(size=n)
    return pl.DataFrame(
        {"x": x, "z": z, "y": y, "firm": firm, "w": z + rng.normal(size=n)}
    ).with_columns(
        g=pl.Series(np.array(list("abcdefg"))[g]),
        h=pl.Series(np.array(["u", "v"])[h]),
        event=(pl.col("y") > 1.5).cast(int),
        grade=(pl.col("y") > 1).cast(int) + (pl.col("y") > 2.5).cast(int),
    )


FITS = [
    ("ols", "y ~ x * h + poly(z, 2) + g", {}),
    ("ols", "y ~ 0 + g + x + I(z^2) + z", {}),
    ("ols", "y ~ C(g, sum) * z + C(h, poly) + x", {}),
    ("ols", "y ~ g:z + x:z", {}),
    ("ols", "y ~ x + z + h | firm + g", {}),
    ("logit", "event ~ g * h + x + bs(z, df=4)", {}),
    ("ordinal", "grade ~ x + g + z", {}),
    ("mixed", "y ~ x + g + z + (1 | firm)", {}),
    ("gam", "y ~ x + h + s(z, by=h, k=5)", {}),
    ("iv", "y ~ x + g | z ~ w", {}),
    ("quantile", "y ~ x + g + z", {}),
    ("ridge", "y ~ x + g * z", {"penalty": 0.1}),
    ("lasso", "event ~ x + g + z + w", {"penalty": 0.05}),
]


def test_link_columns_and_contributions_match_r():
    fit, some = frequency(), CLAIMS[:5]
    assert_allclose(fit.predict(some, scale="link"), R["link"], rtol=1e-7)
    assert_allclose(bh.model_matrix(fit, some), R["columns"], atol=1e-12)
    parts = fit.contributions(some)
    assert parts.columns[0] == "baseline"
    assert_allclose(parts[:, :-1], R["terms"], atol=1e-6)
    assert_allclose(parts["offset(log(years))"], some["years"].log())


def test_rating_table_matches_r():
    table = frequency().rating_table(at={"age": [40, 18, 70], "car_value": [15000, 30000]})
    for term, expected in {"baseline": R["base"], "age": R["age"], "area": R["area"]}.items():
        assert_allclose(table.filter(term=term)["relativity"], expected, rtol=1e-6)
    assert_allclose(table.filter(term="fuel")["relativity"], [1, R["petrol"]], rtol=1e-6)
    assert table.filter(term="area")["rows"].to_list() == R["rows"]
    assert_allclose(table.filter(term="area")["exposure"], R["exposure"])
    assert_allclose(table["exposure"][0], CLAIMS["years"].sum())


def test_bands_of_a_number_hold_the_rows_that_they_say():
    least, *bands = frequency().rating_table().filter(term="age").to_dicts()
    assert (least["value"], least["rows"]) == (CLAIMS["age"].min(), None)
    totals = np.cumsum([band["rows"] for band in bands])
    assert totals.tolist() == [(CLAIMS["age"] <= band["value"]).sum() for band in bands]
    (baseline,) = [band["value"] for band in bands if band["effect"] == 0]
    assert abs(baseline - CLAIMS["age"].median()) <= 1


@pytest.mark.parametrize(("model", "formula", "options"), FITS)
def test_contributions_and_a_rating_table_both_give_the_link(model, formula, options, tmp_path):
    bh.save(getattr(bh, model)(formula, rows(), **options), tmp_path / "model.json")
    fit, row = bh.load(tmp_path / "model.json"), rows().row(3, named=True)
    link = fit.predict(rows(), scale="link")
    assert_allclose(fit.contributions(rows()).sum_horizontal(), link, atol=1e-8)

    terms = fit.rating_table()["term"]
    table = fit.rating_table(at={x: [row[x] + 0.1, row[x]] for x in "xzw" if x in terms})
    total = table["effect"][0]
    for term in table["term"].unique(maintain_order=True)[1:]:
        names = (name.removeprefix("C(").split(",")[0] for name in term.split(":"))
        cells = (row[name] for name in names)
        level = ":".join(x if isinstance(x, str) else f"{x:.15g}" for x in cells)
        total += table.filter(term=term, level=level)["effect"].item()
    assert_allclose(total, link[3], atol=1e-8)
    assert len(fit.reasons(rows())) == len(rows())


def test_links_of_classes_give_their_probabilities():
    data = rows()
    ordinal = bh.ordinal("grade ~ x + g", data)
    link = ordinal.predict(data, scale="link")
    assert_allclose(expit(ordinal.coef[-2] - link), ordinal.predict_proba(data)[:, 0])
    assert_allclose(bh.model_matrix(ordinal, data).to_numpy() @ ordinal.coef[:-2], link)
    for fit in (bh.multinomial("grade ~ x", data), bh.ridge("C(grade) ~ x", data, penalty=0.1)):
        assert_allclose(softmax(fit.predict(data, scale="link"), axis=1), fit.predict_proba(data))
    for fit in (
        bh.logit("event ~ x", data, by="h"),
        bh.logit("event ~ x", data, positive=0),
        bh.glm("event ~ x", data, "binomial").with_threshold(0.2),
    ):
        assert_allclose(expit(fit.predict(data, scale="link")), fit.probability(data))


def test_a_reason_is_the_fall_in_the_score_if_that_input_were_typical():
    fit, some = frequency(), CLAIMS[:40]
    table = fit.rating_table()

    def link(**changes):
        return fit.predict(some.with_columns(**changes), scale="link")

    effects = {}
    for name in ("age", "car_value"):
        median = table.filter(term=name, effect=0)["value"].item()
        effects[name] = link() - link(**{name: median})
    for name in ("area", "fuel"):
        shares = CLAIMS[name].value_counts(normalize=True).rows()
        effects[name] = link() - sum(p * link(**{name: pl.lit(x)}) for x, p in shares)
    for direction, sign in (("up", 1), ("down", -1)):
        for place, found in enumerate(fit.reasons(some, 4, direction=direction).rows()):
            own = {name: x[place] for name, x in effects.items() if sign * x[place] > 1e-12}
            ranked = sorted(own, key=lambda name: -sign * own[name])
            assert list(found[::2]) == ranked + [None] * (4 - len(ranked))
            assert_allclose(found[1::2][: len(ranked)], [own[name] for name in ranked])


def test_rows_with_gaps_or_new_levels_keep_their_places():
    new = {"x": [2000, None, 2001], "g": ["b", "a", "new"]}
    fit = bh.ols("y ~ x + g", rows())
    blank = fit.contributions(new, unseen="missing").to_numpy()
    assert np.isnan(blank).all(axis=1).tolist() == [False, True, True]
    assert fit.reasons(new, unseen="missing").row(1) == (None,) * 4
    for fit in (
        bh.ols("y ~ x + g", rows(), impute=True),
        bh.ridge("y ~ x + g", rows(), penalty=0.1, impute=True),
    ):
        assert_allclose(fit.contributions(new).sum_horizontal(), fit.predict(new))
        assert_allclose(bh.model_matrix(fit, new).to_numpy() @ fit.coef, fit.predict(new))


def test_an_empty_cell_has_no_effect_to_show():
    fit = bh.ols("y ~ g * h", rows().filter((pl.col("g") != "c") | (pl.col("h") != "v")))
    with pytest.warns(bh.BetahatWarning, match="no estimate for"):
        table = fit.rating_table()
    assert table.filter(pl.col("effect").is_nan())["level"].to_list() == ["c:v"]
    with pytest.raises(bh.BetahatError, match="no estimate for some combinations"):
        fit.reasons(rows())


def test_dates_are_shown_and_chosen_as_dates():
    data = rows().with_columns(day=pl.int_range(18262, 18862).cast(pl.Date))
    fit = bh.ols("y ~ day", data)
    table = fit.rating_table(at={"day": [date(2020, 1, 1), "2020-01-11"]})
    assert table["level"].to_list() == [None, "2020-01-01", "2020-01-11"]
    assert_allclose(table["effect"][2], 10 * fit.coef[1])


def test_a_column_called_baseline_keeps_its_own_contribution():
    fit = bh.ols("y ~ baseline", rows().rename({"z": "baseline"}))
    assert_allclose(fit.contributions({"baseline": [2]}).row(0), fit.coef * [1, 2])


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda d: bh.lda("event ~ x", d).predict(d, scale="link"), "needs a fit with coeff"),
        (lambda d: bh.logit("event ~ x", d).predict(d, 0.2, scale="link"), "threshold"),
        (lambda d: bh.multinomial("grade ~ x", d).contributions(d), "one for each class"),
        (lambda d: bh.logit("event ~ y", d).rating_table(), "separation"),
        (lambda d: bh.ols("y ~ x + g", d).rating_table(at={"g": [1]}), "not a numeric column"),
        (lambda d: bh.ols("y ~ x", d).rating_table(at={"x": ["a"]}), "list of values"),
        (lambda d: bh.ols("y ~ ifelse(h == 'u', x, 0)", d).rating_table(), "single columns"),
        (lambda d: bh.ols("y ~ x:z", d).rating_table(at=dict.fromkeys("xz", range(2000))), "lines"),
        (lambda d: bh.ols("y ~ x", d).reasons(d, top=0), "top must be"),
        (lambda d: bh.ols("y ~ x", d, by="h")["u"].reasons(d), "no profile"),
        (lambda d: bh.model_matrix(bh.ols("y ~ x", d), d, impute=True), "Leave out"),
    ],
)
def test_refusals(ask, words):
    with pytest.raises(bh.BetahatError, match=words):
        ask(rows())


def test_bands_are_listed_by_size_and_keep_their_effects_and_rows():
    bands = {"a": "<25", "b": "25-29", "c": "30-35", "d": ">35"}
    plain = rows().filter(pl.col("g").is_in(list(bands)))
    banded = plain.with_columns(pl.col("g").replace(bands))
    fit, lettered = bh.ols("y ~ g * z", banded), bh.ols("y ~ C(g, ref='b') * z", plain)
    lines = fit.rating_table().filter(term="g")
    assert lines["level"].to_list() == list(bands.values())
    expected = lettered.rating_table().filter(pl.col("level").is_in(list(bands))).sort("level")
    assert_allclose(lines.select("effect", "rows"), expected.select("effect", "rows"), atol=1e-12)
    assert_allclose(fit.reasons(banded)["effect_1"], lettered.reasons(plain)["effect_1"])


@pytest.mark.parametrize("n_below", [0, 40])
def test_a_column_that_seldom_varies_is_measured_from_its_usual_value(n_below, tmp_path):
    rare = np.full(600, 2.0)
    rare[:6], rare[6 : 6 + n_below] = 9.0, 0.0
    data = rows().with_columns(rare=rare)
    bh.save(bh.ols("y ~ rare", data), tmp_path / "model.json")
    fit = bh.load(tmp_path / "model.json")
    assert fit.rating_table().filter(term="rare", effect=0)["value"].to_list() == [2]
    found = fit.reasons({"rare": [2, 9]}, direction="up" if fit.coef[1] > 0 else "down")
    assert found["effect_1"].to_list() == [None, pytest.approx(7 * fit.coef[1])]


def test_a_rating_table_says_known_and_missing():
    fit = bh.ols("y ~ is.na(x)", {"y": [1, 2, 3, 7, 9], "x": [1, 2, 3, None, None]})
    assert fit.rating_table()[1:].select("level", "rows").rows() == [("known", 3), ("missing", 2)]
