"""Fit models to a billion generated rows of Parquet, and check their memory and their estimates.

The files take 22 bytes a row in a temporary folder, which is removed afterwards.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import betahat as bh
from betahat import engine

FILE_ROWS, GROUP_ROWS = 10_000_000, 500_000
MOST_MEGABYTES = 700
MOST_ERRORS = 4.5  # by chance, one of 35 estimates is further off about once in 4,000 runs

NUMBERS, LEVELS = ["x1", "x2", "x3", "x4"], ["a", "b", "c", "d", "e"]
CORRELATION = 0.4
SPREADS, MEANS = np.array([1, 20, 0.1, 5]), np.array([0, 100, -3, 40])
SLOPES = np.array([0.3, -0.2, 0.1, 0.15]) / SPREADS
# The baseline's effect is the median, so a lasso, which has a column for it, leaves it at zero.
EFFECTS = np.array([0, -0.4, -0.2, 0.1, 0.3])
TERMS = ["Intercept", *NUMBERS, *(f"g[{level}]" for level in LEVELS[1:])]
KNOWN = np.array([0.5 - SLOPES @ MEANS, *SLOPES, *EFFECTS[1:]])
LINEAR = " + ".join([*NUMBERS, "g"])
FORMULAS = {
    "ols": f"y ~ {LINEAR}",
    "poisson": f"count ~ {LINEAR}",
    "lasso": f"y ~ {LINEAR}",
    # The curve in x1 averages zero, so the other coefficients are still the known ones.
    "gam": f"I(y + sin(x1)) ~ {LINEAR.replace('x1', 's(x1)')}",
}


def draw(n_rows: int, rng: np.random.Generator) -> pa.Table:
    """Make rows whose `y` and log of the mean of `count` have the `KNOWN` coefficients."""
    common, *own, noise = rng.standard_normal((len(NUMBERS) + 2, n_rows), np.float32)
    scores = CORRELATION**0.5 * common + (1 - CORRELATION) ** 0.5 * np.array(own)
    x = (scores * SPREADS[:, None] + MEANS[:, None]).astype(np.float32)
    codes = rng.integers(len(LEVELS), size=n_rows, dtype=np.int8)
    signal = KNOWN[0] + (SLOPES[:, None] * x).sum(axis=0) + EFFECTS[codes]
    return pa.table(
        dict(zip(NUMBERS, x, strict=True))
        | {
            "g": pa.DictionaryArray.from_arrays(codes, LEVELS),
            "y": (signal + noise).astype(np.float32),
            "count": rng.poisson(np.exp(signal)).astype(np.int16),
        }
    )


def write(folder: Path, n_rows: int, start: int) -> None:
    """Write the file whose first row is `start`."""
    rng, stop = np.random.default_rng(start), min(start + FILE_ROWS, n_rows)
    options = {"compression": "none", "use_dictionary": ["g", "count"], "write_statistics": False}
    with parquet.ParquetWriter(folder / f"{start}.parquet", draw(0, rng).schema, **options) as file:
        for first in range(start, stop, GROUP_ROWS):
            file.write_table(draw(min(GROUP_ROWS, stop - first), rng))


class Run(NamedTuple):
    """A fit and what it cost."""

    fit: Any
    seconds: float
    passes: list[float]  # the seconds of each one over all the rows
    megabytes: float


def run(model: str, folder: Path) -> Run:
    """Fit a model. This needs a process of its own."""
    passes, reduce = [], engine.reduce

    def timed_reduce(table: Any, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        summary = reduce(table, *arguments, **options)
        if not table.store.in_memory:
            passes.append(time.perf_counter() - start)
        return summary

    engine.reduce = timed_reduce
    function, start = getattr(bh, model), time.perf_counter()
    fit = function(FORMULAS[model], folder)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Run(fit, seconds, passes, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def errors_off(fit: Any, least_squares: Any) -> float:
    """Return the largest distance of an estimate from its known value, in standard errors."""
    shared = [term for term in TERMS if term != "x1" or fit.model != "gam"]
    places = [fit.terms.index(term) for term in shared]
    misses = fit.coef[places] - KNOWN[np.isin(TERMS, shared)]
    if fit.model != "lasso":
        return float(np.abs(misses / fit.std_error[places]).max())
    # With its signs settled, a lasso is least squares less a known shrinkage, and varies as much.
    charges = np.sign(KNOWN) * [0, *SPREADS, *[0.5] * len(LEVELS[1:])]
    inverse_products = least_squares.vcov * least_squares.nobs / least_squares.sigma**2
    misses += fit.penalty * inverse_products @ charges
    return float(np.abs(misses / least_squares.std_error).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="?", type=float, default=1e9, help="at least 2e6")
    n_rows = int(parser.parse_args().rows)
    pool = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))
    runs, failures = {}, []
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        with pool() as writers:
            list(writers.map(partial(write, folder, n_rows), range(0, n_rows, FILE_ROWS)))
        size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
        print(f"Wrote {n_rows:,} rows, {size:.1f} GB, in {time.perf_counter() - start:.0f} s.\n")
        print(
            "| Fit | Time, s | Passes | A pass, s | Peak memory, MB | Worst estimate, errors off |"
        )
        print("|---|--:|--:|--:|--:|--:|", flush=True)
        for model in FORMULAS:
            with pool(1) as process:
                fit, seconds, passes, peak = runs[model] = process.submit(
                    run, model, folder
                ).result()
            off = errors_off(fit, runs["ols"].fit)
            cells = (
                f"{seconds:.1f} | {len(passes)} | {np.mean(passes):.2f} | {peak:.0f} | {off:.1f}"
            )
            print(f"| `{model}` | {cells} |", flush=True)
            if not (fit.nobs == n_rows and off < MOST_ERRORS and peak < MOST_MEGABYTES):
                failures.append(model)
    print()
    for model, each in runs.items():
        print(f"Passes of {model}, s:", *(f"{seconds:.2f}" for seconds in each.passes))
    if failures:
        sys.exit(f"Rows were lost, estimates are off or memory is over in {', '.join(failures)}.")


if __name__ == "__main__":
    main()
