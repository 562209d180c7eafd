"""`check` on generalised linear and ordinal models.

Run this file as a script for the rates in docs/accuracy-and-speed.md.
"""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, ndtr
from support import in_batches, quietly

import betahat as bh

FACTS = {"few_events", "separation"}


def overdispersed(rng, mean, theta=2.0):
    return rng.poisson(mean * rng.gamma(theta, 1 / theta, len(mean)))


def compound(rng, mean):
    """Draw Tweedie amounts with a power of 1.5 and a dispersion of 2."""
    return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))


def ordered(rng, eta, noise="logistic"):
    return np.digitize(2 * eta + getattr(rng, noise)(size=len(eta)), [-0.5, 0.7, 1.8])


def glm(family, **options):
    return bh.spec("glm", family=family, **options)


# The model, and what draws its response from a linear predictor and the numbers of trials.
SETTINGS = {
    "poisson": (bh.spec("poisson"), lambda r, eta, m: r.poisson(3 * np.exp(eta))),
    "rare counts": (bh.spec("poisson"), lambda r, eta, m: r.poisson(0.15 * np.exp(eta))),
    "rates": (bh.spec("poisson", weights="m"), lambda r, eta, m: r.poisson(m * np.exp(eta)) / m),
    "poisson, HC3": (
        bh.spec("poisson", vcov="HC3"),
        lambda r, eta, m: overdispersed(r, 3 * np.exp(eta)),
    ),
    "quasipoisson": (
        glm("quasipoisson"),
        lambda r, eta, m: r.negative_binomial(1.5 * np.exp(eta), 1 / 3),
    ),
    "negative binomial": (
        glm("negative_binomial"),
        lambda r, eta, m: overdispersed(r, 3 * np.exp(eta)),
    ),
    "gamma": (glm("gamma"), lambda r, eta, m: r.gamma(2, np.exp(eta))),
    "inverse gaussian": (glm("inverse_gaussian"), lambda r, eta, m: r.wald(np.exp(eta), 5)),
    "tweedie": (glm("tweedie", power=1.5), lambda r, eta, m: compound(r, np.exp(eta))),
    "probit, trials": (
        glm("binomial", link="probit", trials="m"),
        lambda r, eta, m: r.binomial(m, ndtr(eta)),
    ),
    "logit, sampled": (
        bh.spec("logit", weights="w"),
        lambda r, eta, m: r.binomial(1, expit(2 * eta)),
    ),
    "ordinal": (bh.spec("ordinal"), lambda r, eta, m: ordered(r, eta)),
    "ordinal, sampled": (
        bh.spec("ordinal", link="probit", weights="w"),
        lambda r, eta, m: ordered(r, eta, "normal"),
    ),
}


def simulate(setting, n, seed, draw=None, bend=0.0):
    rng = np.random.default_rng([seed, n])
    x, skewed, g = rng.normal(size=n), rng.lognormal(0, 0.5, n), rng.permutation(n) % 3
    m, (model, own) = rng.integers(1, 12, n), SETTINGS[setting]
    eta = 0.5 * x + 0.1 * skewed + 0.3 * (g == 1) + bend * (np.abs(x) - 0.8)
    data = {"y": (draw or own)(rng, eta, m), "x": x, "skewed": skewed, "m": m}
    return model, data | {"g": np.array(["a", "b", "c"])[g], "w": rng.lognormal(size=n)}


def checked(model, data, source=None):
    with quietly():
        fit = bh.fit("y ~ x + skewed + g", data, model)
    return bh.check(fit, data if source is None else source)


def zero_inflated(rng, eta, m):
    return rng.poisson(6 * np.exp(eta)) * (rng.random(len(eta)) > 0.2)


def fanning(rng, eta, m):
    """Draw classes whose top cutpoint has no slopes at all."""
    return np.where(rng.random(len(eta)) < 0.25, 3, np.minimum(ordered(rng, eta), 2))


FAULTS = [
    ("poisson", "overdispersion", SETTINGS["negative binomial"][1]),
    ("rare counts", "overdispersion", lambda r, eta, m: overdispersed(r, 0.15 * np.exp(eta), 0.15)),
    (
        "probit, trials",
        "overdispersion",
        lambda r, eta, m: r.binomial(m, ndtr(eta + 0.6 * r.normal(size=len(m)))),
    ),
    ("poisson", "excess_zeros", zero_inflated),
    ("negative binomial", "excess_zeros", zero_inflated),
    ("ordinal", "proportional_odds", fanning),
    ("ordinal, sampled", "proportional_odds", fanning),
    (
        "gamma",
        "unequal_variance",
        lambda r, eta, m: np.exp(eta) + 5 + r.normal(size=len(m)) * np.exp(-eta).clip(0, 1),
    ),
]


def test_false_alarms_are_rare():
    runs = [(setting, n, seed) for setting in SETTINGS for n in (100, 1_000) for seed in range(10)]
    assert np.mean([bool(set(checked(*simulate(*run)).kinds) - FACTS) for run in runs]) < 0.02


@pytest.mark.parametrize(("setting", "kind", "draw"), FAULTS)
def test_a_planted_fault_is_found_however_rows_are_split(setting, kind, draw):
    model, data = simulate(setting, 2_000, 0, draw)
    found = checked(model, data)
    assert kind in found.kinds
    assert checked(model, data, in_batches(pl.DataFrame(data), 300)).findings == found.findings


@pytest.mark.parametrize("setting", SETTINGS)
def test_curvature_is_found_and_named(setting):
    first = checked(*simulate(setting, 3_000, 0, bend=0.7)).findings[0]
    assert (first.kind, first.columns) == ("curvature", ("x",))


@pytest.mark.parametrize("setting", ["poisson", "gamma", "inverse gaussian"])
def test_one_wild_response_is_an_outlier_and_not_overdispersion(setting):
    model, data = simulate(setting, 1_000, 0)
    data["y"][7] = 150
    found = checked(model, data)
    assert [f.rows for f in found.findings if f.kind == "outliers"] == [(7,)]
    assert "overdispersion" not in found.kinds


def test_the_advice_on_overdispersion_ends_the_alarm():
    _, data = simulate("negative binomial", 1_000, 0)
    (found,) = (f for f in checked("poisson", data).findings if f.kind == "overdispersion")
    dispersion = bh.glm("y ~ x + skewed + g", data, "quasipoisson").dispersion
    assert f"is {dispersion:.2g} times" in found.message
    for option in ({"family": "negative_binomial"}, {"family": "quasipoisson"}, {"vcov": "HC3"}):
        assert repr(*option.values()) in found.advice
        assert checked(bh.spec(glm("poisson"), **option), data).kinds == []


def test_the_term_whose_slopes_differ_is_named():
    rng = np.random.default_rng(1)
    _, data = simulate("ordinal", 2_000, 1)
    spread = np.where(data["g"] == "c", 2.0, 1.0)
    data["y"] = np.digitize(data["x"] + spread * rng.logistic(size=2_000), np.linspace(-2, 2, 7))
    for options in ({}, {"cluster": "firm"}):
        found = checked(bh.spec("ordinal", **options), data | {"firm": np.arange(2_000) % 200})
        assert [(f.kind, f.columns) for f in found.findings] == [("proportional_odds", ("g",))]


@pytest.mark.parametrize(("setting", "kind", "draw"), [FAULTS[0], FAULTS[3], FAULTS[5]])
def test_counts_act_as_repeated_rows(setting, kind, draw):
    model, data = simulate(setting, 300, 0, draw)
    repeated = pl.DataFrame(data)[np.repeat(np.arange(300), data["m"])]
    counted, expanded = (
        [f for f in found.findings if f.kind == kind]
        for found in (checked(bh.spec(model, counts="m"), data), checked(model, repeated))
    )
    assert counted == expanded != []


@pytest.mark.parametrize("model", ["poisson", glm("negative_binomial"), glm("quasipoisson")])
def test_a_level_of_only_zeros_is_separation_and_nothing_else(model):
    _, data = simulate("poisson", 500, 0)
    data["y"][data["g"] == "b"] = 0
    assert checked(model, data).kinds == ["separation"]


def alleged(checks):
    """Name the findings that come from a test, which a Cook's distance over 1 does not."""
    return {own.kind for own in checks.findings if "rest heavily" not in own.message} - FACTS


if __name__ == "__main__":
    for setting in SETTINGS:
        for n in (100, 1_000):
            found = [alleged(checked(*simulate(setting, n, s))) for s in range(100)]
            print(setting, n, sum(map(bool, found)), "of 100", *sorted(set().union(*found)))
    for setting, kind, draw in FAULTS:
        found = [
            sum(kind in checked(*simulate(setting, n, s, draw)).kinds for s in range(50))
            for n in (100, 1_000)
        ]
        print(setting, kind, "found in 50 runs:", found)
