"""Simulate how often each kind of standard error rejects a true hypothesis at the 5% level.

    python -m benchmarks.coverage [replicates]

It prints the tables of docs/inference.md. A 95% interval holds the values that its test
accepts, so its coverage is 100% less the size of the single test.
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


def sizes(
    model: str, draw: Callable[[], Data], tested: str, replicates: int, **options: str
) -> str:
    """Give the percentages of intervals that miss, and of joint tests that reject."""
    found = []
    for _ in range(replicates):
        fit = bh.fit("y ~ treated + x + z", draw(), model, **options)
        found.append((fit[tested]["p_value"], fit.p_value))
    p_values = np.array(found)
    given = np.isfinite(p_values)
    single, joint = 100 * (p_values < 0.05).sum(axis=0) / given.sum(axis=0)
    return f"{single:.1f} / {joint:.1f}" + ("" if given.mean(axis=0).min() > 0.99 else " *")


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
    cases += [("ols", vcov, True) for vcov in ("classical", "HC0", "HC1", "HC2", "HC3")]
    cases += [(model, "HC3", False) for model in ("logit", "poisson")]
    for model, vcov, unequal in cases:
        cells = [f"`{model}`" + (", unequal variances" if unequal else ""), vcov]
        for n_rows in ROWS:
            draw = partial(independent_rows, np.random.default_rng(n_rows), model, n_rows, unequal)
            cells.append(sizes(model, draw, "x", replicates, vcov=vcov))
        yield cells


def by_clusters(replicates: int) -> Iterator[list[str]]:
    """Yield a line for each kind of clustered error."""
    for model in ("ols", "logit", "poisson"):
        for name, vcov in (("Default", "classical"), ("Jackknife", "HC3")):
            cells = [f"`{model}`", name]
            for count in CLUSTERS:
                draw = partial(clustered_rows, np.random.default_rng(count), model, count)
                cells.append(sizes(model, draw, "treated", replicates, vcov=vcov, cluster="g"))
            yield cells


if __name__ == "__main__":
    warnings.simplefilter("ignore", bh.BetahatWarning)
    n_replicates = int(sys.argv[1]) if sys.argv[1:] else 1000
    table("rows", ROWS, by_rows(n_replicates))
    table("clusters", CLUSTERS, by_clusters(n_replicates))
