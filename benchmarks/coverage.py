"""Simulate how often each kind of standard error rejects a true hypothesis at the 5% level.

    python -m benchmarks.coverage [replicates]

It prints the tables of docs/accuracy-and-speed.md. A 95% interval holds the values that its test
accepts, so its coverage is 100% less the size of the single test. Results that are
withheld count in neither; their share is in brackets, from 1%.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import special

import betahat as bh

CLUSTERS = (12, 25, 50, 200)
ROWS = (25, 50, 200)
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


def table(heading: str, columns: tuple[int, ...], lines: Iterator[list[str]]) -> None:
    """Print a table in Markdown."""
    print("| Model | Errors |", " | ".join(f"{n} {heading}" for n in columns), "|")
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


if __name__ == "__main__":
    warnings.simplefilter("ignore", bh.BetahatWarning)
    n_replicates = int(sys.argv[1]) if sys.argv[1:] else 1000
    table("rows", ROWS, by_rows(n_replicates))
    table("clusters", CLUSTERS, by_clusters(n_replicates))
