"""Simulate how often each kind of standard error rejects a true hypothesis at the 5% level.

    python -m benchmarks.coverage [replicates] [a key of TABLES]...

It prints the tables of docs/accuracy-and-speed.md. A 95% interval holds the values that its test
accepts, so its coverage is 100% less the size of the single test. Results that are
withheld count in neither; their share is in brackets, from 1%.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy import special

import betahat as bh

CLUSTERS = (12, 25, 50, 200)
SURVEY_CLUSTERS = (30, 60, 200)
FEW_CLUSTERS = (8, 12, 25)
ROWS = (25, 50, 200)
STRENGTHS = (0.02, 0.1, 0.5)  # of each instrument
GROUPS = (10, 100)
SMOOTH_ROWS = (200, 1000)
QUANTILE_ROWS = (200, 1000)
FAMILIES = ("gaussian", "binomial", "poisson")
Data = dict[str, Any]


def responses(model: str, latent: Any) -> Any:
    """Turn standard normal values into a response that no predictor affects."""
    if model == "poisson":  # counts with a mean of 2, by inverting their distribution
        return np.searchsorted(special.pdtr(np.arange(30), 2.0), special.ndtr(latent))
    if model == "ordinal":
        return np.digitize(latent, [-0.5, 0.5])
    return (latent > 0.5) * 1 if model == "logit" else latent


def independent_rows(rng: np.random.Generator, model: str, n_rows: int, unequal: bool) -> Data:
    """Draw rows of which half are treated. With `unequal`, the variance grows with |x|."""
    x, z, latent = rng.normal(size=(3, n_rows))
    y = responses(model, latent) * (0.5 + np.abs(x) if unequal else 1)
    return {"treated": np.arange(n_rows) % 2, "x": x, "z": z, "y": y}


def clustered_rows(rng: np.random.Generator, model: str, n_clusters: int) -> Data:
    """Draw clusters of 5 to 35 rows, of which half are treated."""
    cluster = np.arange(n_clusters).repeat(rng.integers(5, 36, n_clusters))

    def correlated(share: float) -> Any:
        common, own = rng.normal(size=n_clusters)[cluster], rng.normal(size=len(cluster))
        return share**0.5 * common + (1 - share) ** 0.5 * own

    y = responses(model, correlated(0.2))
    return {"g": cluster, "treated": cluster % 2, "x": correlated(0.3), "z": correlated(0), "y": y}


def panel_rows(rng: np.random.Generator, n_units: int, n_times: int, shocks: float) -> Data:
    """Draw a panel in which half the units are treated midway, and errors wander within units."""
    unit, time = np.indices((n_units, n_times))
    x, z, y = (
        rng.normal(size=unit.shape).cumsum(axis=1) / n_times**0.5
        + rng.normal(size=unit.shape)
        + shocks * rng.normal(size=n_times)
        for _ in range(3)
    )
    treated = unit % 2 * (time >= n_times // 2)
    columns = {"g": unit, "time": time, "treated": treated, "x": x, "z": z, "y": y}
    return {name: values.ravel() for name, values in columns.items()}


def sizes(
    model: str,
    draw: Callable[[], Data],
    tested: str,
    replicates: int,
    absorbed: str = "",
    **options: Any,
) -> str:
    """Give the percentages of intervals that cover, and of joint tests that reject."""
    found = []
    for _ in range(replicates):
        fit = bh.fit(f"y ~ treated + x + z {absorbed}", draw(), model, **options)
        found.append((fit[tested]["p_value"], fit.p_value))
    p_values = np.array(found)
    given = np.isfinite(p_values)
    single, joint = 100 * (p_values < 0.05).sum(axis=0) / given.sum(axis=0)
    lost = 1 - given.mean(axis=0).min()
    return f"{100 - single:.1f} / {joint:.1f}" + (f" ({lost:.0%})" if lost >= 0.01 else "")


def table(heading: str, kind: str, columns: tuple[float, ...], lines: Iterator[list[str]]) -> None:
    """Print a table in Markdown."""
    print(f"| Model | {kind} |", " | ".join(f"{n} {heading}" for n in columns), "|")
    print("|---" * (2 + len(columns)) + "|")
    for cells in lines:
        print("|", " | ".join(cells), "|", flush=True)
    print()


def by_rows(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each kind of error of independent rows."""
    cases = [(model, "classical", False) for model in ("ols", "logit", "poisson")]
    cases += [("ols", vcov, True) for vcov in ("classical", "HC1", "HC3")]
    for model, vcov, unequal in cases:
        cells = [f"`{model}`" + (", unequal variances" if unequal else ""), vcov]
        for n_rows in ROWS:
            draw = partial(independent_rows, np.random.default_rng(n_rows), model, n_rows, unequal)
            cells.append(sizes(model, draw, "x", replicates, vcov=vcov))
        yield cells


def by_clusters(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each kind of clustered error."""
    cases = [(model, "classical") for model in ("ols", "logit", "poisson", "ordinal")]
    for model, vcov in [*cases, ("ols", "HC3"), ("logit", "HC3"), ("poisson", "HC3")]:
        cells = [f"`{model}`", "Jackknife" if vcov == "HC3" else "Default"]
        for count in CLUSTERS:
            draw = partial(clustered_rows, np.random.default_rng(count), model, count)
            cells.append(sizes(model, draw, "treated", replicates, vcov=vcov, cluster="g"))
        yield cells
    fixed, two_way = ["`ols`, fixed effects", "Default"], ["`ols`, 12 periods", "Two-way"]
    for count in CLUSTERS:
        draw = partial(panel_rows, np.random.default_rng(count), count, 12)
        fixed.append(
            sizes("ols", partial(draw, 0), "treated", replicates, "| g + time", cluster="g")
        )
        two_way.append(sizes("ols", partial(draw, 0.5), "x", replicates, cluster=["g", "time"]))
    yield from (fixed, two_way)


def survey_rows(rng: np.random.Generator, model: str, n_clusters: int) -> Data:
    """Draw two clusters from each stratum, with weights that vary between and within them."""
    data = clustered_rows(rng, model, n_clusters)
    cluster = data["g"]
    weights = rng.lognormal(0, 0.3, n_clusters)[cluster] * rng.lognormal(0, 0.5, len(cluster))
    return data | {"stratum": cluster // 2, "w": weights}


def by_surveys(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each model of a stratified sample."""
    design = {"sampling_weights": "w", "strata": "stratum", "cluster": "g"}
    for model in ("ols", "logit", "poisson"):
        cells = [f"`{model}`", "Design"]
        for count in SURVEY_CLUSTERS:
            draw = partial(survey_rows, np.random.default_rng(count), model, count)
            cells.append(sizes(model, draw, "x", replicates, **design))
        yield cells


def by_wild_bootstrap(replicates: int) -> Iterator[list[str]]:
    """Yield a line for the wild cluster bootstrap, of 399 draws."""
    cells = ["`ols`", "Wild bootstrap"]
    for count in FEW_CLUSTERS:
        rng, found = np.random.default_rng(count), []
        for _ in range(replicates):
            fit = bh.ols("y ~ treated + x + z", clustered_rows(rng, "ols", count), cluster="g")
            test = partial(fit.test, bootstrap="wild", replicates=399, rng=rng)
            with suppress(bh.BetahatError):  # what rests on two clusters has no test
                found.append((test("treated").p_value, test("treated", "x", "z").p_value))
        single, joint = 100 * (np.array(found) <= 0.05).mean(axis=0)
        lost = 1 - len(found) / replicates
        cells.append(
            f"{100 - single:.1f} / {joint:.1f}" + (f" ({lost:.0%})" if lost >= 0.01 else "")
        )
    yield cells


def drawn(rng: np.random.Generator, family: str, link: Any) -> Any:
    """Draw a response whose linear predictor is `link`."""
    if family == "gaussian":
        return rng.normal(link)
    return (
        rng.poisson(np.exp(link)) if family == "poisson" else rng.binomial(1, special.expit(link))
    )


def mixed_covers(rng: np.random.Generator, family: str, slopes: bool, n_groups: int) -> list[bool]:
    """Say whether one fit's intervals cover the effects of `treated` and `x`, and the SD."""
    data = clustered_rows(rng, "ols", n_groups)
    spread, group = 0.7, data["g"]
    intercepts, own_slopes = rng.normal(0, [[spread], [0.4 * slopes]], (2, n_groups))
    link = intercepts[group] + 0.3 * data["treated"] + (0.3 + own_slopes[group]) * data["x"]
    formula = f"y ~ treated + x + ({'x' if slopes else 1} | g)"
    data["y"] = drawn(rng, family, link)
    fit = bh.mixed(formula, data, family=family)
    effects, variances = fit.tidy(), fit.variances(data)
    low, high = (
        np.append(effects[end][1:], variances[end][0]) for end in ("conf_low", "conf_high")
    )
    truth = [0.3, 0.3, spread]
    return list((low <= truth) & (truth <= high))


def by_groups(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each mixed model."""
    for family, slopes in [("gaussian", True), *((family, False) for family in FAMILIES)]:
        cells = [family, "Intercepts and slopes" if slopes else "Intercepts"]
        for count in GROUPS:
            rng = np.random.default_rng(count)
            covered = [mixed_covers(rng, family, slopes, count) for _ in range(replicates)]
            cells.append(" / ".join(f"{share:.1f}" for share in 100 * np.mean(covered, axis=0)))
        yield cells


def smooth_covers(rng: np.random.Generator, family: str, n_rows: int) -> tuple[float, bool]:
    """Give the share of rows whose interval covers their mean, and if a flat smooth is rejected."""
    x, z, flat = rng.random((3, n_rows))
    link = np.sin(2 * np.pi * x) + 4 * (z - 0.5) ** 2
    data = {"x": x, "z": z, "flat": flat, "y": drawn(rng, family, link)}
    fit = bh.gam("y ~ s(x) + s(z) + s(flat)", data, family=family)
    mean = {"gaussian": link, "binomial": special.expit(link), "poisson": np.exp(link)}[family]
    _, low, high = fit.predict_interval(data, kind="confidence").to_numpy().T
    return np.mean((low <= mean) & (mean <= high)), fit.smooths()["p_value"][2] < 0.05


def by_smooths(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each family of additive model."""
    for family in FAMILIES:
        cells = ["`gam`", family]
        for n_rows in SMOOTH_ROWS:
            rng = np.random.default_rng(n_rows)
            found = [smooth_covers(rng, family, n_rows) for _ in range(replicates)]
            cells.append(" / ".join(f"{share:.1f}" for share in 100 * np.mean(found, axis=0)))
        yield cells


def instrumented_rows(
    rng: np.random.Generator, strength: float, errors: str, shared: float
) -> Data:
    """Draw 1,000 rows in which x has no effect, and its noise has `shared` correlation with y."""
    cluster = np.arange(1000) % 50
    draws = rng.normal(size=(4, 1000))
    if errors == "clustered":
        draws = 0.9 * draws + 0.19**0.5 * rng.normal(size=(4, 50))[:, cluster]
    z1, z2, y, own = draws
    y = y * (0.5 + np.abs(z1) if errors == "HC1" else 1)
    x = strength * (z1 + z2) + shared * y + (1 - shared**2) ** 0.5 * own
    return {"g": cluster, "z1": z1, "z2": z2, "x": x, "y": y}


def by_instruments(replicates: int) -> Iterator[list[str]]:
    """Yield the coverage for x, then the sizes of the tests of endogeneity and of instruments."""
    kinds: dict[str, Data] = {"classical": {}, "HC1": {"vcov": "HC1"}}
    for errors, options in (kinds | {"clustered": {"cluster": "g"}}).items():
        cells, rng = ["`iv`", errors], np.random.default_rng(0)
        for strength in STRENGTHS:
            found = []
            for _ in range(replicates):
                rows = (instrumented_rows(rng, strength, errors, shared) for shared in (0.5, 0))
                fit, exogenous = (bh.iv("y ~ 1 | x ~ z1 + z2", own, **options) for own in rows)
                tests = exogenous.endogeneity_p_value, fit.overidentification_p_value
                found.append([fit["x"]["p_value"] >= 0.05, *(p < 0.05 for p in tests)])
            cells.append(" / ".join(f"{share:.1f}" for share in 100 * np.mean(found, axis=0)))
        yield cells


def by_quantiles(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each quantile and kind of error. A cluster averages 20 rows."""
    for tau, errors in product((0.5, 0.9), ("Default", "Default, unequal variances", "Clustered")):
        cells = [f"`quantile`, {tau}", errors]
        for n_rows in QUANTILE_ROWS:
            rng, rejected = np.random.default_rng(n_rows), []
            for _ in range(replicates):
                if errors == "Clustered":
                    data, cluster = clustered_rows(rng, "ols", n_rows // 20), "g"
                else:
                    data, cluster = independent_rows(rng, "ols", n_rows, False), None
                if "unequal" in errors:  # whose quantiles are still linear
                    data["y"] = (data["y"] - special.ndtri(tau)) * (1 + data["treated"])
                fit = bh.quantile("y ~ treated + x + z", data, tau=tau, cluster=cluster)
                tests = fit["treated"]["p_value"], fit.test("treated", "x", "z").p_value
                rejected.append(np.less(tests, 0.05))
            single, joint = 100 * np.mean(rejected, axis=0)
            cells.append(f"{100 - single:.1f} / {joint:.1f}")
        yield cells


TABLES = {
    "instruments": ("slope", "Errors", STRENGTHS, by_instruments),
    "quantiles": ("rows", "Errors", QUANTILE_ROWS, by_quantiles),
    "rows": ("rows", "Errors", ROWS, by_rows),
    "clusters": ("clusters", "Errors", CLUSTERS, by_clusters),
    "surveys": ("clusters", "Errors", SURVEY_CLUSTERS, by_surveys),
    "wild": ("clusters", "Test", FEW_CLUSTERS, by_wild_bootstrap),
    "groups": ("groups", "Random", GROUPS, by_groups),
    "smooths": ("rows", "Family", SMOOTH_ROWS, by_smooths),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", bh.BetahatWarning)
    n_replicates = int(sys.argv[1]) if sys.argv[1:] else 1000
    for name in sys.argv[2:] or TABLES:
        heading, kind, columns, lines = TABLES[name]
        table(heading, kind, columns, lines(n_replicates))
