from itertools import combinations
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly, r_answers

import betahat as bh
from betahat.base.errors import DataError, LimitError

CRITERIA = ("aic", "bic", "cp", "adj_r_squared")


def search(formula, data, **options):
    with quietly():
        return bh.selection_path(formula, data, direction="exhaustive", **options)


@pytest.mark.parametrize("case", r_answers("best_subsets"), ids=lambda case: case["formula"])
def test_every_size_matches_leaps(case):
    options = {name: case[name] for name in ("weights", "keep") if name in case}
    table = search(case["formula"], bh.example(case["data"]), **options).tidy()[1:]
    assert list(map(set, table["terms"])) == list(map(set, case["terms"]))
    assert_allclose(table["rss"], case["rss"], rtol=1e-10)
    assert_allclose(table["cp"], case["cp"], rtol=1e-9)
    assert_allclose(np.diff(table["bic"]), np.diff(case["bic"]), atol=1e-8)
    if "keep" not in case:  # leaps then measures R² from the model of the kept terms
        assert_allclose(table["adj_r_squared"], case["adj_r_squared"], rtol=1e-10)


def study(seed, n=60):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4, n)) + rng.normal(size=n)
    g, h = rng.integers(3, size=n), rng.integers(2, size=n)
    y = rng.normal(size=4) @ x / 3 + (g == 1) * x[0] * rng.normal() + h / 2 + rng.normal(size=n)
    return pl.DataFrame(
        {
            **dict(zip("abcd", x, strict=True)),
            "total": x[0] + x[1],
            "twin": x[2],
            "flat": np.ones(n),
            "gappy": np.where(rng.random(n) < 0.2, np.nan, x[3]),
            "g": np.array(list("pqr"))[g],
            "h": np.array(list("uv"))[h],
            "within": np.array(list("klmno"))[np.where(g == 2, 4, 2 * g + h)],
            "firm": np.arange(n) % 5,
            "w": rng.integers(1, 4, n),
            "y": y,
        }
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("frame", "terms", "options"),
    [
        ("y ~ 1 {}", "a b g h a:g g:h", {}),
        ("y ~ 1 {}", "a b total c twin flat", {"weights": "w"}),
        ("y ~ 1 {}", "g h within a poly(b,2)", {"counts": "w"}),
        ("y ~ 0 {}", "a g h b", {}),
        ("y ~ 1 {}", "a b a:g b:h", {}),
        ("y ~ offset(d) {}", "a b g", {}),
        ("y ~ 1 {} | firm", "a b c g flat", {}),
    ],
)
def test_no_subset_that_is_fitted_one_by_one_does_better(seed, frame, terms, options):
    data, terms = study(seed), terms.split()
    parts = {term: set(term.split(":")) for term in terms}
    fits = []
    with quietly():
        for size in range(len(terms) + 1):
            for some in combinations(terms, size):
                if all(a in some for b in some for a in terms if parts[a] < parts[b]):
                    formula = frame.format("".join(f" + {term}" for term in some))
                    fits.append(bh.ols(formula, data, **options))
    found = {name: np.array([getattr(f, name) for f in fits]) for name in ("aic", "bic", "sigma")}
    df = np.array([fit.df_residual for fit in fits])
    rss, nobs = found["sigma"] ** 2 * df, fits[-1].nobs
    found["cp"] = rss / fits[-1].sigma ** 2 + nobs - 2 * df
    for criterion in CRITERIA:
        path = search(fits[-1].formula, data, criterion=criterion, **options)
        table, fit = path.tidy(), path.fit
        if criterion == "adj_r_squared":
            assert fit.sigma == pytest.approx(found["sigma"].min())
            assert table[criterion][path._best_row(criterion)] == pytest.approx(fit.adj_r_squared)
        else:
            assert table[criterion].min() == pytest.approx(found[criterion].min())
    for row in table.iter_rows(named=True):
        with quietly():
            own = bh.ols(frame.format("".join(f" + {x}" for x in row["terms"])), data, **options)
        for name in ("r_squared", "adj_r_squared", "aic", "bic"):
            assert row[name] == pytest.approx(getattr(own, name))
    ranks = df[-1] + table["size"][-1] - df
    for size, least in table.filter(pl.col("size") > 0).select("size", "rss").iter_rows():
        assert least == pytest.approx(rss[ranks == size].min())


@pytest.mark.parametrize("kind", ["noise", "correlated", "equal effects"])
@pytest.mark.parametrize("values", [10, 200_000])
def test_the_bounds_lose_no_model(kind, values):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(25, 10))
        x = x @ rng.normal(size=(10, 10)) if kind == "correlated" else x
        y = rng.normal(size=25) + (kind != "noise") * x.sum(axis=1)
        with patch("betahat.base.tuning.BEST_SUBSETS_VALUES", values):
            table = search("y ~ .", {"y": y, **{f"x{j}": x[:, j] for j in range(10)}}).tidy()
        x, y = x - x.mean(axis=0), y - y.mean()
        least = [
            min(np.linalg.lstsq(x[:, some], y)[1][0] for some in combinations(range(10), size))
            for size in range(1, 11)
        ]
        assert_allclose(table["rss"][1:], least, rtol=1e-9)


def test_a_filled_column_comes_with_its_indicator():
    table = search("d ~ a + gappy + g", study(0), impute=True).tidy()
    with_gappy = [terms for terms in table["terms"].to_list() if "gappy" in terms]
    assert with_gappy and all(sum("gappy" in term for term in own) == 2 for own in with_gappy)


def test_of_equal_columns_the_first_is_chosen():
    data = study(0).with_columns(y=pl.col("y") + 5 * pl.col("c"))
    for first, second in (("c", "twin"), ("twin", "c")):
        terms = search(f"y ~ a + {first} + b + {second}", data).tidy()["terms"][1:]
        assert all(first in own and second not in own for own in terms.to_list())


def test_an_exact_fit_among_many_columns_ends_the_search():
    x = np.random.default_rng(0).normal(size=(40, 100))
    data = {"y": x[3] - x[7], **{f"x{j}": own for j, own in enumerate(x)}}
    for criterion in CRITERIA:
        assert search("y ~ .", data, criterion=criterion).fit.formula == "y ~ x3 + x7"


def test_batches_and_folds_get_the_same_search():
    data, formula = study(1), "y ~ a * g + b + c"
    whole = search(formula, data, criterion="bic")
    assert_allclose(search(formula, in_batches(data, 7)).tidy()["rss"], whole.tidy()["rss"])
    assert "best subset selection on BIC" in " ".join(whole.fit.notes)
    judged = bh.cross_validate(formula, data, "select", folds="firm", direction="exhaustive")
    fits = [search(formula, data.filter(pl.col("firm") != k)).fit for k in range(5)]
    errors = [bh.evaluate(f, data.filter(firm=k)).metrics["mse"] for k, f in enumerate(fits)]
    assert judged.tidy().filter(metric="mse")["estimate"][0] == pytest.approx(np.mean(errors))


def test_the_plot_marks_the_best_size_by_each_criterion():
    path = search("Salary ~ .", "example:hitters")
    table = path.tidy()
    for ax, name in zip(bh.plot.selection(path).axes, CRITERIA[:2] + CRITERIA[3:], strict=True):
        assert_allclose(ax.lines[0].get_ydata(), table[name])
        best = table[name].max() if name == "adj_r_squared" else table[name].min()
        assert ax.lines[1].get_ydata() == [best]


def test_what_cannot_be_searched_is_refused():
    x = np.random.default_rng(0).normal(size=(42, 100))
    wide = {f"x{j}": own for j, own in enumerate(x)}
    with pytest.raises(LimitError, match="at most 40 terms"):
        search("x0 ~ .", wide)
    little = patch("betahat.base.limits.BEST_SUBSETS_WORK", 100)
    with little, pytest.raises(LimitError, match="limit of work"):
        search("x0 ~ .", wide, keep="x1")
    with pytest.raises(DataError, match="more rows than coefficients"):
        search("y ~ a + b + c + d", study(0)[:5])
    with pytest.raises(bh.BetahatError, match="for ols, not logit"):
        search("h ~ a", study(0))
    with pytest.raises(bh.BetahatError, match="needs the term g,"):
        search("y ~ a:g + g:h", study(0))
    with pytest.raises(bh.BetahatError, match="takes no steps"):
        search("y ~ a", study(0), steps=1)
    with pytest.raises(bh.BetahatError, match="is for direction='exhaustive'"):
        bh.select("y ~ a", study(0), criterion="cp")


def test_a_given_size_is_cross_validated_with_a_new_search_in_each_fold():
    names = ["AtBat", "Hits", "Walks", "CRBI", "CHits", "PutOuts"]
    data = bh.example("hitters").drop_nulls()
    folds = np.arange(len(data)) % 3
    data, y = data.with_columns(fold=folds), data["Salary"].to_numpy()

    def residuals(columns, train):
        x = np.column_stack([np.ones(len(y)), data.select(columns).to_numpy()])
        return y - x @ np.linalg.lstsq(x[train], y[train])[0]

    def held_out_error(size):
        errors = np.empty(len(y))
        for train in (folds != k for k in range(3)):
            tried = (residuals(columns, train) for columns in combinations(names, size))
            errors[~train] = min(tried, key=lambda r: r[train] @ r[train])[~train]
        return np.mean([np.mean(errors[folds == k] ** 2) for k in range(3)])

    search, formula = bh.spec("select", direction="exhaustive"), f"Salary ~ {' + '.join(names)}"
    curve = bh.flexibility(formula, data, search, size=[1, 3, 6], folds="fold")
    assert_allclose(curve.held_out, [held_out_error(size) for size in (1, 3, 6)])
    assert "size=" not in curve.summary().title
    path = bh.selection_path(formula, data, direction="exhaustive", size=2)
    assert "RSS at size 2" in path.summary().title
    assert "RSS at size 2" in " ".join(path.fit.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "exhaustive", "size": 1, "keep": "ShelveLoc"}, "more than size=1"),
        ({"direction": "exhaustive", "size": 1.5}, "size"),
        ({"size": 1}, "is for direction='exhaustive'"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.select("Sales ~ Price + ShelveLoc", "example:carseats", **options)


def test_a_size_that_whole_terms_cannot_reach_gets_the_best_smaller_model():
    data, formula = study(0), "y ~ a + within"  # of one coefficient, and of four
    assert search(formula, data, size=3).fit.formula == "y ~ a"
    assert search(formula, data, size=9).fit.formula == formula
    spec = bh.spec("select", direction="exhaustive")
    assert np.isfinite(bh.flexibility(formula, data, spec, size=[1, 2, 3, 4, 5]).held_out).all()
