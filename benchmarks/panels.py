"""Absorbed fixed effects, against fixest in R."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd

import betahat as bh
from benchmarks.files import BETAHAT, MEASURED, scratch
from benchmarks.harness import Peer, Race, timed, workload
from benchmarks.in_r import timed_in_r

target = partial(workload, "targets")
FORMULA = "y ~ x1 + x2 + x3 | worker + firm + year"
N_WORKERS, N_FIRMS, N_YEARS = 100_000, 5_000, 10


def workers_at_firms(*, mixing: bool, counts: bool = False) -> pd.DataFrame:
    """Follow workers who move often and anywhere, or else rarely and to a nearby firm."""
    rng, shape = np.random.default_rng(0), (N_WORKERS, N_YEARS)
    steps = rng.integers(N_FIRMS, size=shape) if mixing else rng.integers(-3, 4, shape)
    steps *= rng.random(shape) < (0.5 if mixing else 0.02)
    firm = ((rng.integers(N_FIRMS, size=(N_WORKERS, 1)) + steps.cumsum(axis=1)) % N_FIRMS).ravel()
    worker, year = np.divmod(np.arange(len(firm)), N_YEARS)
    level = rng.normal(size=N_WORKERS)[worker] + rng.normal(size=N_FIRMS)[firm] + year / 10
    x = rng.normal(size=(3, len(firm))) + rng.normal(size=len(firm)) / 2 + level / 2
    signal = [0.3, -0.2, 0.1] @ x + level / 2
    y = rng.poisson(np.exp(signal)) if counts else signal + rng.normal(size=len(firm))
    columns = {"x1": x[0], "x2": 40 + 10 * x[1], "x3": x[2] / 100}
    return pd.DataFrame({"y": y, **columns, "worker": worker, "firm": firm, "year": 2000 + year})


def panel_race(model: str, goal: float, *, mixing: bool) -> Race:
    frame = workers_at_firms(mixing=mixing, counts=model == "poisson")
    function = "fepois" if model == "poisson" else "feols"
    setup = (
        "library(fixest); setFixest_notes(FALSE); setFixest_nthreads(0); "
        "ids <- c('worker', 'firm', 'year'); d[ids] <- lapply(d[ids], as.integer); "
        f"fit <- function(d) {function}({FORMULA}, d, vcov = ~worker); "
        "invisible(fit(head(d, 200)))"  # loads the package's code
    )
    peer = timed_in_r(frame, setup, "coeftable(fit(d))[, 1:2]")

    def ours() -> np.ndarray:
        fit = bh.fit(FORMULA, frame, model, cluster="worker")
        return np.append(fit.coef, fit.std_error)

    return Race(ours, [Peer("R's fixest", peer, goal, 1e-4)])


PANEL = "1M rows, 100k workers, 5k firms, 10 years"
target(f"Fixed effects, {PANEL}")(partial(panel_race, "ols", 1.2, mixing=True))
target("Fixed effects, workers moving rarely")(partial(panel_race, "ols", 30, mixing=False))
target("Fixed effects, Poisson")(partial(panel_race, "poisson", 1.2, mixing=True))


def instrumented_race(cluster: str | None) -> Race:
    rng, n = np.random.default_rng(0), 1_000_000
    firm, year = rng.integers(10_000, size=n), rng.integers(20, size=n)
    w1, w2, z1, z2, shared, own = rng.normal(size=(6, n))
    level = rng.normal(size=10_000)[firm] + year / 10
    x = z1 + z2 / 2 + w1 + shared + own + level
    columns = {"x": x, "w1": w1, "w2": w2, "z1": z1, "z2": z2, "firm": firm, "year": year}
    frame = pd.DataFrame({"y": x + w1 - w2 + shared + level, **columns})
    formula, vcov = "y ~ w1 + w2 | firm + year | x ~ z1 + z2", f"~{cluster}" if cluster else "'iid'"
    setup = (
        "library(fixest); setFixest_notes(FALSE); setFixest_nthreads(0); "
        "ids <- c('firm', 'year'); d[ids] <- lapply(d[ids], as.integer); "
        f"fit <- function(d) feols({formula}, d, vcov = {vcov}); invisible(fit(head(d, 5000)))"
    )
    peer = timed_in_r(frame, setup, "coeftable(fit(d))[c(2, 3, 1), 1:2]")

    def ours() -> np.ndarray:
        fit = bh.iv(formula, frame, cluster=cluster)
        return np.append(fit.coef, fit.std_error)

    return Race(ours, [Peer("R's fixest", peer, 2, 1e-4)])


target("Instruments, 1M rows, 10k firms, 20 years")(partial(instrumented_race, None))
target("Instruments, the same, clustered")(partial(instrumented_race, "firm"))


@workload("memory", "Fixed effects, 50M rows from Parquet")
def _() -> list[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, path, n_units = np.random.default_rng(0), scratch() / "panel.parquet", 1_000_000
    level = rng.normal(size=n_units)

    def one_year(year: int) -> pa.Table:
        unit = rng.permutation(n_units)
        x, z, noise = rng.standard_normal((3, n_units), np.float32)
        y = (x + z / 2 + level[unit] + noise).astype(np.float32)
        return pa.table({"y": y, "x": x, "z": z, "unit": unit, "year": np.full(n_units, year)})

    with pq.ParquetWriter(path, one_year(0).schema, use_dictionary=False) as writer:
        for year in range(50):
            writer.write_table(one_year(year))
    fit = [*BETAHAT, "fit", "y ~ x + z | unit + year", path, "--cluster", "unit"]
    seconds, peak = timed(lambda: subprocess.check_output([sys.executable, "-c", MEASURED, *fit]))
    name = "Fixed effects for 1M units and 50 years, clustered, 50M rows from Parquet"
    return [f"| {name} | {float(peak):,.0f} MB resident, {seconds:.0f} s | 1,500 MB |"]
