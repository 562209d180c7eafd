"""A robust variance that is only rounding gives no error or test; a small true one does."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import quietly

import betahat as bh
from betahat.vcov.covariance import Covariance

REASON = "zero but for rounding"


def table(lone=(0, 1), n=60, n_levels=6, each=1, seed=0):
    """Give the `lone` levels `each` rows with one response, and share `n` among the rest."""
    random = np.random.default_rng(seed)
    g = np.r_[np.repeat(lone, each), np.resize(np.setdiff1d(range(n_levels), lone), n)].astype(int)
    y = np.where(np.isin(g, lone), g + 0.3, random.uniform(1, 9, len(g)))
    labels = pl.Series(g).cast(pl.String).str.zfill(3)
    return pl.DataFrame({"g": labels, "y": y, "w": random.uniform(1, 3, len(g))})


def lost(fit):
    return np.flatnonzero(np.isnan(fit.std_error)).tolist()


@pytest.mark.parametrize("each", [1, 4])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *(("ols", {"vcov": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")),
        ("ols", {"vcov": "HAC", "lags": 2}),
        ("ols", {"sampling_weights": "w"}),
        ("ols", {"sampling_weights": "w", "strata": "half"}),
        ("poisson", {"vcov": "HC0"}),
        ("robust", {"vcov": "HC1"}),
    ],
)
def test_every_sandwich_loses_the_same_errors(model, options, each):
    data = table(each=each).with_columns(half=pl.int_range(pl.len()) % 2)
    with pytest.warns(bh.BetahatWarning) as caught:
        fit = bh.fit("y ~ g", data, model, **options)
    assert any(REASON in str(own.message) for own in caught)
    assert lost(fit) == [0, 1]
    assert bh.anova(fit)["p_value"][0] is None


@pytest.mark.parametrize("n_levels", [6, 300])
@pytest.mark.parametrize("lone", [(0, 1), (0, 5), (2, 4)])
@pytest.mark.parametrize("formula", ["y ~ g", "y ~ C(g, sum)"])
def test_two_lone_levels_leave_no_joint_test_in_any_coding(formula, lone, n_levels):
    with pytest.warns(bh.BetahatWarning, match=REASON):
        fit = bh.ols(formula, table(lone, 5 * n_levels, n_levels), vcov="HC1")
    tests = bh.anova(fit)
    assert np.isnan(fit.p_value)
    assert tests["p_value"][0] is None
    assert REASON in " ".join(str(tests).split())


def test_one_lone_level_keeps_the_joint_test():
    first, last = table((0,)), table((0,)).with_columns(pl.col("g").replace("000", "999"))
    fits = [quietly()(bh.ols)("y ~ g", data, vcov="HC1") for data in (first, last)]
    assert list(map(lost, fits)) == [[0], []]
    assert fits[0].p_value == pytest.approx(fits[1].p_value)


def test_contrasts_and_means_are_judged_in_a_saved_fit_too(tmp_path):
    data = table((2, 4))
    fitted = quietly()(bh.ols)("y ~ g", data, vcov="HC1")
    bh.save(fitted, tmp_path / "fit.betahat")
    for fit in (fitted, bh.load(tmp_path / "fit.betahat")):
        assert lost(fit) == []
        with pytest.raises(bh.BetahatError, match=REASON):
            fit.test("g[002] = g[004]")
        means = quietly()(bh.means)(fit, data, factors="g")
        assert np.flatnonzero(means.tidy()["std_error"].is_nan()).tolist() == [2, 4]
        assert REASON in " ".join(str(means).split())
        assert "cluster" not in str(means)


def test_marginal_effects_give_the_reason():
    fit = quietly()(bh.ols)("y ~ g", data := table(), vcov="HC1")
    with pytest.warns(bh.BetahatWarning, match=REASON):
        effects = bh.marginal_effects(fit, data=data)
    assert np.flatnonzero(effects.tidy()["std_error"].is_nan()).tolist() == [0]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n", [30_000, 1_000_000])
def test_rounding_that_grows_with_the_rows(n, seed):
    random = np.random.default_rng(seed)
    g = np.r_[np.repeat([0, 1], 100), random.integers(2, 6, n)]
    y = np.where(g < 2, g, random.random(len(g)) < 0.3) * 1.0
    fit = quietly()(bh.ols)("y ~ C(g)", {"g": g, "y": y}, vcov="HC1")
    assert lost(fit) == [0, 1]
    assert np.isnan(fit.p_value)


@pytest.mark.parametrize(("n", "ratio"), [(60, 1e4), (60, 1e5), (300_000, 1e4)])
def test_truly_small_variances_are_kept(n, ratio):
    g = np.arange(n) % 3
    y = np.random.default_rng(0).normal(size=n) * np.where(g < 2, 1, ratio)
    fit = bh.ols("y ~ C(g)", {"g": g, "y": y}, vcov="HC0")
    of_means = np.array([y[g == level].var() / (n / 3) for level in range(3)])
    assert_allclose(fit.std_error**2, of_means + np.array([0, 1, 1]) * of_means[0], rtol=1e-4)
    assert np.isfinite(fit.p_value)


def test_offset_columns_keep_their_errors_beside_a_lone_level():
    data = table((5,)).with_columns(far=pl.col("w") + 1e5)
    near, far = (bh.ols(f"y ~ g + {x} + I({x}**2)", data, vcov="HC1") for x in ("w", "far"))
    assert lost(far) == []
    assert far.std_error[-1] == pytest.approx(near.std_error[-1], rel=1e-4)


def test_an_exact_fit_keeps_its_own_warning():
    data = table().with_columns(y=pl.col("g").cast(float) / 7)
    with pytest.warns(bh.BetahatWarning, match="The fit is exact"):
        assert lost(bh.ols("y ~ g", data, vcov="HC1")) == []


@pytest.mark.parametrize("model", ["ols", "poisson"])
def test_groups_get_what_they_would_alone(model):
    parts = [table(lone, seed=k) for k, lone in enumerate([(0, 1), (), (2, 4), *[(0,)] * 8])]
    data = pl.concat(part.with_columns(k=k) for k, part in enumerate(parts))
    fits = quietly()(bh.fit)("y ~ g", data, model, vcov="HC1", by="k")
    alone = [quietly()(bh.fit)("y ~ g", part, model, vcov="HC1") for part in parts]
    assert_allclose(fits.tidy()["std_error"], np.concatenate([own.std_error for own in alone]))
    assert_allclose([fits[k].p_value for k in range(11)], [own.p_value for own in alone], rtol=1e-6)


@pytest.mark.parametrize("vcov", ["HC1", "HC3"])
def test_a_prediction_interval_outlives_a_zero_variance_of_its_mean(vcov):
    data = {"g": list("aaaabbbbcccc"), "y": [1, 2, 4, 7, 0, 3, 4, 9, 5, 5, 5, 5]}
    fit, new = bh.ols("y ~ g", data, vcov=vcov), {"g": ["c"]}
    margin = stats.t.ppf(0.975, 9) * np.sqrt((21 + 42) / 9)
    assert fit.predict_interval(new).row(0) == pytest.approx((5, 5 - margin, 5 + margin))
    with pytest.warns(bh.BetahatWarning, match=f"No interval for 1 row: .*{REASON}"):
        lows = fit.predict_interval({"g": [*"bc"]}, kind="confidence")["low"]
    assert lows.is_nan().to_list() == [False, True]


@pytest.mark.parametrize("lone", [(5,), (2, 4)])
def test_a_fit_searches_once(lone, monkeypatch):
    search, searched = Covariance.is_untestable_jointly, []

    def noting(self, contrasts):
        searched.append("_above_rounding" in vars(self))
        return search(self, contrasts)

    monkeypatch.setattr(Covariance, "is_untestable_jointly", noting)
    quietly()(bh.ols)("y ~ g", table(lone), vcov="HC1")
    assert searched == [True]
