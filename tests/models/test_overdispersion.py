"""A summary says when counts vary far more than its errors assume. Run this file for the rates."""

import contextlib
import re

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from support import quietly

import betahat as bh
from betahat.base import tolerances
from betahat.models.glm import fitting
from betahat.results import overdispersion
from betahat.results.overdispersion import pearson_terms


def counts(n=600, seed=0, level=2.0, theta=None):
    """Draw Poisson and binomial counts, which with `theta` share a gamma or beta risk."""
    rng = np.random.default_rng([seed, n])
    x, exposure, g = rng.normal(size=n), rng.uniform(0.5, 2, n), np.arange(n) % 6
    mean, share = exposure * np.exp(level + 0.5 * x), expit(level - 2 + 0.5 * x)
    if theta:
        mean, share = (
            mean * rng.gamma(theta, 1 / theta, n),
            rng.beta(share * theta, (1 - share) * theta),
        )
    trials = rng.integers(1, 40, n)
    drawn = {"y": rng.poisson(mean), "hits": rng.binomial(trials, share), "trials": trials}
    return drawn | {"x": x, "t": exposure, "g": g, "pair": np.arange(n) // 2}


def note_of(fit):
    return " ".join(note for note in fit.notes if "Overdispersion" in note)


RATE = "y ~ x + offset(log(t))"
ROUTES = {
    "poisson": lambda d: bh.poisson(RATE, d),
    "glm": lambda d: bh.glm(RATE, d, "poisson"),
    "auto": lambda d: bh.fit(RATE, d),
    "absorbed": lambda d: bh.poisson(f"{RATE} | g", d),
    "pairs": lambda d: bh.poisson(f"{RATE} | pair", d),
    "gam": lambda d: bh.gam("y ~ s(x) + offset(log(t))", d, "poisson"),
    "mixed": lambda d: bh.mixed(f"{RATE} + (1 | g)", d, "poisson"),
    "by": lambda d: bh.poisson(RATE, d, by="g"),
    "logit": lambda d: bh.logit("hits ~ x", d, trials="trials"),
    "firth": lambda d: bh.logit("hits ~ x", d, trials="trials", firth=True),
    "probit": lambda d: bh.glm("hits ~ x", d, "binomial", link="probit", trials="trials"),
    "shares": lambda d: bh.glm("I(hits / trials) ~ x", d, "binomial", weights="trials"),
    "logit absorbed": lambda d: bh.logit("hits ~ x | g", d, trials="trials"),
    "logit by": lambda d: bh.logit("hits ~ x", d, trials="trials", by="g"),
    "logit gam": lambda d: bh.gam("hits ~ s(x)", d, "binomial", trials="trials"),
    "logit mixed": lambda d: bh.mixed("hits ~ x + (1 | g)", d, "binomial", trials="trials"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_tells_of_gross_overdispersion_and_of_no_other(route):
    with quietly():
        assert "Overdispersion" in str(ROUTES[route](counts(theta=1)))
        assert not note_of(ROUTES[route](counts()))


@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [(RATE, "poisson", {}), ("hits ~ x", "binomial", {"trials": "trials"})],
)
def test_the_factor_is_that_of_the_quasi_family(formula, family, options):
    data = counts(theta=1)
    plain, quasi = (bh.glm(formula, data, name, **options) for name in (family, f"quasi{family}"))
    factor = float(re.search(r"about (\S+) times as large", note_of(plain))[1])
    assert factor == pytest.approx(quasi["x"]["std_error"] / plain["x"]["std_error"], abs=0.05)
    assert not note_of(quasi)


@pytest.mark.parametrize(
    "options",
    [{"vcov": "HC3"}, {"cluster": "pair"}, {"sampling_weights": "t"}, {"vcov": "HC3", "by": "g"}],
)
def test_errors_that_allow_for_it_get_no_note(options):
    assert not note_of(bh.poisson(RATE, counts(theta=1), **options))


def test_a_group_has_the_note_of_its_rows_alone(tmp_path):
    calm, wild = counts(), counts(theta=1)
    data = calm | {"y": np.where(calm["g"] % 2, wild["y"], calm["y"])}
    bh.save(bh.poisson(RATE, data, by="g"), tmp_path / "fits.json")
    fits = bh.load(tmp_path / "fits.json")
    assert note_of(fits).startswith("3 groups")
    for g in range(6):
        alone = bh.poisson(RATE, {name: x[data["g"] == g] for name, x in data.items()})
        assert note_of(fits[g]) == note_of(alone)
        assert bool(note_of(alone)) == g % 2
        assert fits[g].test("x = 0").summary().notes == alone.test("x = 0").summary().notes


@pytest.mark.parametrize("mean", [0.02, 0.3, 0.9])
@pytest.mark.parametrize(("route", "size"), [("poisson", 1), ("logit", 2), ("logit", 9)])
def test_an_adjusted_square_has_mean_one_and_is_uncorrelated_with_its_residual(route, size, mean):
    family = ROUTES[route](counts())._model.family
    law = stats.poisson(mean) if route == "poisson" else stats.binom(size, mean)
    y, chances, ones = np.arange(40) / size, law.pmf(np.arange(40)), np.ones(40)
    _, adjusted = pearson_terms(family, y, mean * ones, size * ones, np.inf)
    assert chances @ adjusted == pytest.approx(1)
    assert chances @ (adjusted * (y - mean)) == pytest.approx(0, abs=1e-12)


def test_rare_counts_in_large_lumps_are_overdispersed_but_one_outlier_is_not():
    data = counts(5_000, level=-6)
    lumps = data | {"y": 10 * data["y"]}
    fit = bh.poisson(RATE, lumps)
    assert fit.deviance < fit.df_residual
    assert note_of(fit)
    assert "overdispersion" in bh.check(fit, lumps).kinds
    data["y"][0] = 12
    assert not note_of(bh.poisson(RATE, data))


@pytest.mark.parametrize("formula", [RATE, f"{RATE} | g", "y ~ s(x)", "y ~ x + (1 | g)"])
def test_the_families_that_the_note_advises_can_be_fitted(formula):
    data = counts(theta=1)
    advised = re.findall(
        r"'(negative_binomial|quasipoisson)'", note_of(bh.fit(formula, data, family="poisson"))
    )
    assert advised
    assert not any(note_of(bh.fit(formula, data, family=family)) for family in advised)


def test_a_large_fit_with_a_small_deviance_gets_the_note_too(monkeypatch):
    monkeypatch.setattr(tolerances, "LARGE_FIT_ROWS", 100)
    rng = np.random.default_rng(0)
    busy = np.arange(5_000) < 200  # whose ordinary counts lift the mean, while the rest are lumpy
    y = np.where(busy, rng.poisson(30, 5_000), 5 * rng.poisson(0.02, 5_000))
    fit = bh.poisson("y ~ busy", {"y": y, "busy": busy})
    assert fit.deviance < fit.df_residual
    assert note_of(fit)


def test_the_note_follows_the_fit_to_whatever_uses_its_errors():
    fit = bh.poisson(RATE, data := counts(theta=1))
    note = note_of(fit)
    assert note in fit.test("x = 0").summary().notes
    assert note in bh.marginal_effects(fit, data).notes
    assert "Overdispersion" in str(bh.table([fit]))
    assert "Overdispersion" in str(bh.anova(fit, data=data))
    assert "Overdispersion" in str(bh.profile_intervals(fit, data))
    caption = bh.plot.coefficients(fit).axes[0].texts[-1].get_text()
    assert note in " ".join(caption.split())
    # The first has a finding of its own, and the second has errors of its own.
    assert note not in bh.check(fit, data).notes
    assert note not in bh.bootstrap(fit, data, replicates=5).notes


def rate(route, n, level, runs, theta=None):
    """Return the number of fits with the note, and the number that were not refused."""
    found = []
    for seed in range(runs):
        with quietly(), contextlib.suppress(bh.BetahatError):
            found.append(bool(note_of(ROUTES[route](counts(n, seed, level, theta)))))
    return sum(found), len(found)


@pytest.mark.parametrize("route", ["poisson", "logit"])
def test_sparse_counts_raise_no_false_alarm(route):
    found = np.sum([rate(route, n, level, 20) for n in (30, 300) for level in (-3, -1)], axis=0)
    assert found[0] == 0 < found[1]


@pytest.mark.parametrize("route", ["poisson", "logit", "probit", "shares"])
@pytest.mark.parametrize("theta", [None, 1.0])
def test_the_solvers_statistic_spares_the_pass_only_where_it_would_find_nothing(
    route, theta, monkeypatch
):
    rough, n_passes, sums = [], [], overdispersion.pearson_sums

    def noted(model, rows, pearson):
        rough.append((pearson, rows.reduce(lambda block: sums(model, block, np.inf))[0]))
        return overdispersion.with_overdispersion_note(model, rows, pearson)

    monkeypatch.setattr(fitting, "with_overdispersion_note", noted)
    monkeypatch.setattr(overdispersion, "pearson_sums", lambda *x: n_passes.append(1) or sums(*x))
    fit = ROUTES[route](counts(theta=theta))
    assert rough[0][0] == pytest.approx(rough[0][1], rel=1e-6)
    assert bool(n_passes) == bool(note_of(fit)) == bool(theta)


if __name__ == "__main__":
    for route in ("poisson", "pairs", "logit"):
        for theta, levels, runs in [(None, (-4, -2, 0, 2), 100), (1, (2,), 50)]:
            found = [
                np.sum([rate(route, n, x, runs, theta) for x in levels], axis=0)
                for n in (12, 30, 100, 1_000)
            ]
            print(route, "overdispersed" if theta else "true", *(f"{a} of {b}," for a, b in found))
