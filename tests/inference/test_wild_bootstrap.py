"""The wild cluster bootstrap, against refitting every draw from the rows."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from support import in_batches, quietly

import betahat as bh
from betahat.base import limits

DRAWS = 199


def panel(n_states=9, n=400, seed=0):
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(0, 3 * n_states, n), rng.integers(0, 5, n)
    state, (x, z, noise) = firm // 3, rng.normal(size=(3, n))
    treated = 1.0 * (state % 2 == 0) * (year > 1)
    y = 0.3 * treated + 0.1 * x + rng.normal(size=(n_states, 5))[state, year] + noise
    columns = {"firm": firm, "state": state, "year": year, "trade": rng.integers(0, 4, n)}
    amounts = {"w": rng.uniform(0.5, 3, n), "copies": rng.integers(1, 4, n)}
    return pl.DataFrame(columns | amounts | {"treated": treated, "x": x + 50, "z": z, "y": y})


ROWS = panel()


@pytest.fixture(autouse=True)
def no_warnings():
    with quietly():
        yield


def by_refits(rows, effects, weights, restrictions, targets):
    """Return the p-value from the definition, with every fixed effect written out."""
    state, root = rows["state"].to_numpy(), np.sqrt(weights)
    dummies = [rows[name].to_dummies().to_numpy() for name in effects] or [np.ones((len(rows), 1))]
    x = np.hstack([rows["treated", "x", "z"].to_numpy(), *dummies]) * root[:, None]
    y, solver = rows["y"].to_numpy() * root, np.linalg.pinv(x, rcond=1e-11)
    tested = np.array(restrictions, float) @ solver[:3]
    members = state == np.unique(state)[:, None]

    def statistic(y):
        scores = members @ (tested * (y - x @ (solver @ y))).T
        gap = tested @ y - targets
        return gap @ np.linalg.solve(scores.T @ scores, gap)

    fitted = x @ (solver @ y) - tested.T @ np.linalg.solve(tested @ tested.T, tested @ y - targets)
    rng = np.random.default_rng(np.random.default_rng(0).integers(2**63))
    webb = np.array([-(0.5**0.5), -1, -(1.5**0.5), 0.5**0.5, 1, 1.5**0.5])
    draws = webb[(6 * rng.random((DRAWS, len(members)))).astype(int)]
    drawn = np.array([statistic(fitted + own @ members * (y - fitted)) for own in draws])
    return (1 + (drawn >= statistic(y) * (1 - 1e-9)).sum()) / (1 + DRAWS)


def wild(fit, *hypotheses):
    return fit.test(*hypotheses, bootstrap="wild", replicates=DRAWS)


@pytest.mark.parametrize("n_states", [7, 20])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"counts": "copies", "vcov": "HC3"}])
@pytest.mark.parametrize(
    "effects", ["", "firm", "year", "state year", "firm state year trade", "year trade"]
)
def test_p_values_and_intervals_are_those_of_refits(effects, options, n_states):
    rows, effects = panel(n_states, 600), effects.split()
    formula = "y ~ treated + x + z" + " | " * bool(effects) + " + ".join(effects)
    fit = bh.ols(formula, in_batches(rows, 170), cluster="state", **options)
    weights = rows[next(iter(options.values()))].to_numpy() if options else np.ones(len(rows))
    single = wild(fit, "treated = 0.1")
    assert single.p_value == by_refits(rows, effects, weights, [[1, 0, 0]], 0.1)
    assert single.tidy()["p_value"][0] == single.p_value
    joint = wild(fit, "treated = 0.2", "x = 2*z")
    assert joint.p_value == by_refits(rows, effects, weights, [[1, 0, 0], [0, 1, -2]], [0.2, 0])
    ends = 0.1 + np.array(single.tidy(0.9)["conf_low", "conf_high"].row(0))
    for end, outwards in zip(ends, (-1e-6, 1e-6), strict=True):
        inside, outside = (
            by_refits(rows, effects, weights, [[1, 0, 0]], end + step)
            for step in (-outwards, outwards)
        )
        assert outside <= 0.1 < inside


def test_the_seed_decides_the_draws_and_a_pickle_keeps_the_sums():
    fit = bh.ols("y ~ treated + x | state + year", ROWS, cluster="state")
    test = fit.test("treated = 0", bootstrap="wild")
    assert "Webb's weights, 9,999 draws" in str(test)
    assert pickle.loads(pickle.dumps(fit)).test("treated", bootstrap="wild").p_value == test.p_value
    other = fit.test("treated = 0", bootstrap="wild", rng=1).p_value
    assert 0 < abs(other - test.p_value) < 0.03


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_units_do_not_matter(unit):
    tables = [
        wild(bh.ols("y ~ treated + x | year", rows, cluster="state"), "treated", "x").tidy()
        for rows in (ROWS, ROWS.with_columns(pl.col("y") * unit))
    ]
    assert tables[0]["p_value"].equals(tables[1]["p_value"])
    assert_allclose(tables[0]["conf_low"] * unit, tables[1]["conf_low"], rtol=1e-8)


def test_an_interval_has_no_ends_where_ties_keep_every_value():
    fit = bh.ols("y ~ z", panel(3, 600), cluster="state")
    table = fit.test("z", bootstrap="wild").tidy(0.99)  # one draw in 36 ties with the sample
    assert table["conf_low", "conf_high"].row(0) == (-np.inf, np.inf)


def test_each_group_has_its_own_sums():
    fits = bh.ols("y ~ x + z", ROWS, cluster="state", by="trade")
    alone = bh.ols("y ~ x + z", ROWS.filter(trade=2), cluster="state")
    assert wild(fits[2], "z").p_value == wild(alone, "z").p_value


def test_the_warning_names_it_only_where_it_applies():
    assert "bootstrap='wild'" in str(bh.ols("y ~ treated", ROWS, cluster="state"))
    counts = str(bh.poisson("copies ~ treated", ROWS, cluster="state"))
    assert "few clusters" in counts
    assert "wild" not in counts


def test_a_model_file_leaves_out_the_sums(tmp_path):
    bh.save(bh.ols("y ~ x | year", ROWS, cluster="state"), tmp_path / "fit.json")
    with pytest.raises(bh.BetahatError, match="loaded from a file, fit it again"):
        wild(bh.load(tmp_path / "fit.json"), "x")


@pytest.mark.parametrize(
    ("model", "options", "keywords", "message"),
    [
        ("ols", {"cluster": None}, {}, "needs clusters"),
        ("ols", {"cluster": ["state", "year"]}, {}, "one column of clusters"),
        ("ols", {"sampling_weights": "w"}, {}, "survey's design"),
        ("poisson", {}, {}, "this fit is from poisson"),
        ("ols", {}, {"bootstrap": "pairs"}, "wild"),
        ("ols", {}, {"replicates": 5}, "19 or more"),
        ("ols", {}, {"replicates": 10**9}, "past the limit"),
        ("ols", {}, {"rng": "a"}, "rng must be"),
    ],
)
def test_refusals(model, options, keywords, message):
    fit = bh.fit("copies ~ x", ROWS, model, **{"cluster": "state"} | options)
    with pytest.raises(bh.BetahatError, match=message):
        fit.test("x", **{"bootstrap": "wild"} | keywords)


@pytest.mark.parametrize("limit", ["WILD_CLUSTERS", "WILD_COLUMNS", "WILD_VALUES"])
def test_past_a_limit_only_the_bootstrap_is_refused(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    fit = bh.ols("y ~ x", ROWS, cluster="state")
    assert 0 < fit.test("x").p_value < 1
    with pytest.raises(bh.BetahatError, match=r"takes up to 1 |past the limit"):
        wild(fit, "x")


@pytest.mark.parametrize("terms", ["x + z", "z + C(year) * x + C(trade)", "z + C(year) * C(trade)"])
def test_keeping_the_sums_changes_no_judgement_of_the_clusters(terms, monkeypatch):
    rows = panel(60, 900).with_columns(z=(3 * pl.col("z")).exp())  # which rests on few of them

    def fitted():
        return bh.ols(f"y ~ {terms}", in_batches(rows, 400), cluster="state", weights="w")

    kept = fitted()
    monkeypatch.setattr(limits, "WILD_CLUSTERS", 1)
    plain = fitted()
    assert "clusters" in plain.notes[0]
    assert [note.split(". ")[0] for note in kept.notes] == [x.split(". ")[0] for x in plain.notes]
    assert_allclose(kept.std_error, plain.std_error)


def test_factors_as_terms_give_the_draws_of_absorbed_ones():
    rows = panel(120, 2000).with_columns(month=pl.int_range(2000) % 12)  # enough to stay as codes
    written, absorbed = (
        wild(bh.ols(f"y ~ z + z:C(month) {effects}", rows, cluster="state", weights="w"), "z = 0.1")
        for effects in ("+ C(year) + C(month)", "| year + month")
    )
    assert_allclose(written.tidy()[:, -3:], absorbed.tidy()[:, -3:], rtol=1e-7)


@pytest.mark.parametrize("n_states", [7, 20])
@pytest.mark.parametrize("terms", ["+ C(year)", "| firm + year"])
def test_dask_gives_the_same_draws(terms, n_states):
    rows = panel(n_states)
    remote = pytest.importorskip("dask.dataframe").from_pandas(rows.to_pandas(), npartitions=3)
    tables = (
        wild(bh.ols(f"y ~ treated + x {terms}", data, cluster="state"), "treated", "x").tidy()
        for data in (rows, remote)
    )
    assert_allclose(*(table[:, 1:] for table in tables), rtol=1e-7)
