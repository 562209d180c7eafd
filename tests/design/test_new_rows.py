"""New rows: unseen labels, no exposure, a lasso's dropped columns, and when to warn."""

import re
import warnings

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh
from betahat.base.errors import UnseenLevelError


def loans(seed=0, n=3000):
    rng = np.random.default_rng(seed)
    x, e = rng.normal(size=n), rng.uniform(0.1, 1, n)
    term = rng.choice(["short", "long", "seldom"], n, p=[0.697, 0.3, 0.003])
    return pl.DataFrame(
        {
            "y": rng.poisson(e * np.exp(0.5 * x + (term == "long"))),
            "x": np.where(rng.random(n) < 0.1, np.nan, x),
            "e": e,
            "term": term,
            "job": [f"job {k}" for k in rng.zipf(1.7, n)],
            "noise": rng.normal(size=n),
            "day": np.datetime64("2020-01-01") + 400 * seed + rng.integers(0, 365, n),
        }
    )


def said(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments)
    return [str(warning.message) for warning in caught]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        ("ols", "y ~ e + term", {"impute": True}),
        ("poisson", "y ~ e + term", {"lump": 30}),
        ("ols", "y ~ e | term", {"impute": True}),
        ("ridge", "y ~ e + term", {"penalty": 0.1}),
        ("mixed", "y ~ e + term + (1 | job)", {"impute": True, "lump": 30}),
    ],
)
def test_an_explicit_unseen_is_obeyed(model, formula, options, tmp_path):
    bh.save(getattr(bh, model)(formula, loans(), **options), tmp_path / "m.json")
    fit = bh.load(tmp_path / "m.json")
    new = {"y": [0, 1, 2], "e": 0.5, "job": "job 1", "term": ["long", "short", "new"]}
    usual = fit.predict(new)
    assert np.isfinite(usual).all()
    assert_allclose(fit.predict(new, unseen="missing"), [*usual[:2], np.nan])
    assert bh.evaluate(fit, new).nobs == 3
    assert bh.evaluate(fit, new, unseen="missing").nobs == 2
    for verb in (fit.predict, fit.augment, lambda *x, **k: bh.evaluate(fit, *x, **k)):
        with pytest.raises(UnseenLevelError, match="'new' in row 3"):
            verb(new, unseen="error")
    assert '"seldom"' not in (tmp_path / "m.json").read_text() or "lump" not in options


@pytest.mark.filterwarnings("ignore")
def test_a_filled_gap_is_no_unseen_level():
    fit = bh.ols("y ~ term", loans(), impute=True)
    assert_allclose(*fit.predict({"term": [None, "short"]}, unseen="error"))


def test_healthy_rows_are_quiet_and_ruined_ones_are_not():
    fit = bh.poisson("y ~ x + term + job + day", loans(), impute=True, lump=30)
    for seed in range(1, 6):
        assert said(fit.predict, loans(seed)) == said(fit.predict, loans(seed, 50)) == []
    new = loans(1)
    (gaps,) = said(fit.predict, new.with_columns(x=pl.when(pl.col("e") > 0.5).then("x")))
    assert gaps.startswith("Filled in 'x' with its median in 1,")
    (labels,) = said(fit.predict, new.with_columns(pl.col("term").str.to_uppercase()))
    assert labels == (
        "'term' has rare or unseen levels in 3,000 of 3,000 rows: 'LONG', 'SELDOM', 'SHORT'. They "
        "were scored as '(other)', with the rare levels."
    )
    (tail,) = said(fit.predict, new.with_columns(pl.col("job") + "!"))
    assert "'job 1!'" in tail and "and more" in tail
    # One common new label stands out, though all the rare ones together are not too many.
    (one,) = said(fit.predict, new.with_columns(pl.col("job").replace("job 5", "new job")))
    assert "'new job'" in one


def test_a_saved_model_holds_no_trace_of_a_pooled_label(tmp_path):
    saved = []
    for label in ("t 1", "t 2"):
        fit = bh.ols(
            "y ~ term", loans().with_columns(pl.col("term").replace("seldom", label)), lump=30
        )
        bh.save(fit, tmp_path / "m.json")
        saved.append(re.findall('"design": .*', (tmp_path / "m.json").read_text()))
    assert saved[0] == saved[1] != []
    with pytest.raises(UnseenLevelError, match=r"rare or unseen level .* pooled count as unseen"):
        fit.predict({"term": ["t 2"]}, unseen="error")
    with pytest.warns(bh.BetahatWarning, match=r"Rare or new in 'term'.* pooled count as unseen"):
        fit.predict({"term": ["t 2"]}, unseen="missing")


@pytest.mark.parametrize("offset", ["log(e)", "log(e / 12)", "log(e) - log(12)", "noise + log(e)"])
def test_no_exposure_predicts_zero(offset):
    fit = bh.poisson(f"y ~ term + offset({offset})", loans())
    new = pl.DataFrame({"y": 0, "term": "long", "noise": 0.0, "e": [0.0, 0.5]})
    assert_allclose(fit.predict(new), [0, *fit.predict(new[1:])])
    assert fit.predict_interval(new).row(0) == (0, 0, 0)
    assert_allclose(fit.augment(new).select("fitted", "resid").row(0), 0, atol=1e-40)
    with pytest.raises(bh.BetahatError, match="undefined in row 2"):
        fit.predict(new.with_columns(e=pl.Series([0.0, -1.0])))
    with pytest.raises(bh.BetahatError, match="infinite in row"):
        bh.poisson(f"y ~ offset({offset})", new.with_columns(y=1))


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [("ols", {}), ("ols", {"by": "term"}), ("quantile", {}), ("ridge", {"family": "gaussian"})],
)
def test_no_exposure_is_refused_where_the_mean_would_be_infinite(model, options):
    fit = bh.fit("y ~ noise + offset(log(e))", loans(), model, **options)
    new = pl.DataFrame({"term": "long", "noise": 0.0, "e": [0.5, 0.0]})
    for verb in (fit.predict, fit.augment):
        with pytest.raises(bh.BetahatError, match=r"log\(e\) is infinite in row 2"):
            verb(new)


@pytest.mark.parametrize("source", ["frame", "file", "dask"])
def test_a_lasso_reads_only_what_it_uses(source, tmp_path):
    data = loans().drop_nans()
    fit = bh.lasso("y ~ x + poly(noise, 2) + job + x:noise", data, penalty=0.15)
    assert np.flatnonzero(fit.coef).tolist() == [0, 1]
    new = data.select("x")
    if source == "file":
        new.write_csv(new := tmp_path / "new.csv")
    elif source == "dask":
        new = pytest.importorskip("dask.dataframe").from_pandas(new.to_pandas(), npartitions=2)
    expected = fit.coef[0] + fit.coef[1] * data["x"].to_numpy()
    assert_allclose(np.asarray(fit.augment(new)["fitted"]), expected)
    spoilt = data.with_columns(noise=None, job=pl.lit("new"))
    assert said(fit.predict, spoilt) == []
    assert_allclose(fit.predict(spoilt, unseen="error"), expected)


@pytest.mark.parametrize(
    "verb",
    [bh.evaluate, bh.marginal_effects, lambda fit, rows, **how: fit.recalibrate(rows, **how)],
)
def test_rows_that_all_have_new_levels_are_not_called_none(verb):
    fit = bh.poisson("y ~ noise + term", loans())
    with pytest.raises(bh.BetahatError, match="every complete row has a level"):
        verb(fit, loans().with_columns(term=pl.lit("other")), unseen="missing")
