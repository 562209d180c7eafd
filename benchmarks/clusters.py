"""Fits on Dask and Spark, beside each one's own library or else the same fit in memory."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

import betahat as bh
from benchmarks.data import estimates, make
from benchmarks.files import scratch
from benchmarks.harness import Peer, Race, workload

LOOPBACK = "127.0.0.1"
PENALTY = 0.02
# The fits that neither engine's library has.
UNRIVALLED: dict[str, tuple[str, dict[str, Any]]] = {
    "Mixed (x | g)": ("y ~ x + z + (x | g)", {}),
    "Mixed logit (1 | g)": ("event ~ x + z + (1 | g)", {"family": "binomial"}),
    "GAM": ("y ~ x + s(z)", {}),
    "GAM logit": ("event ~ x + s(z)", {"family": "binomial"}),
    "IV": ("y ~ x | dose ~ z", {}),
    "Quantile": ("y ~ x + z + dose", {"model": "quantile"}),
    "OLS by 1,000 groups": ("y ~ x + z", {"by": "g"}),
}
cluster = partial(workload, "clusters")


def cached_in_dask(rows: pl.DataFrame) -> Any:
    import dask.dataframe as dd
    from distributed import Client, LocalCluster, wait

    Client(LocalCluster(n_workers=2, threads_per_worker=1, host=LOOPBACK, dashboard_address=None))
    frame = dd.from_pandas(rows.to_pandas(), npartitions=4).persist()
    wait(frame)
    return frame


@cluster("Logit 1M x 20, two Dask workers")
def on_dask() -> Race:
    import dask.array as da
    from dask_glm import algorithms
    from distributed import wait

    made = make(1_000_000, 20)
    frame = cached_in_dask(made.polars(made.event()))
    # The peer's arrays are made ready outside the timing.
    x = frame[list(made.columns)].to_dask_array(lengths=True)
    x = da.hstack([da.ones((len(x), 1), chunks=(x.chunks[0], 1)), x]).rechunk({1: -1}).persist()
    y = frame["y"].to_dask_array(lengths=True).persist()
    wait([x, y])
    peer = Peer("dask-glm newton (no errors)", lambda: algorithms.newton(x, y), 2, 1e-4)
    return Race(lambda: estimates(bh.logit("y ~ .", frame)), [peer])


def cached_in_spark(rows: pl.DataFrame) -> Any:
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": LOOPBACK}
    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "3g")
    spark = builder.config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    folder = scratch()
    for place, part in enumerate(rows.iter_slices(250_000)):
        part.write_parquet(folder / f"{place}.parquet")
    frame = spark.read.parquet(str(folder)).cache()
    frame.count()
    return frame


def spark_race(model: str) -> Race:
    from pyspark.ml.classification import LogisticRegression
    from pyspark.ml.feature import VectorAssembler
    from pyspark.ml.regression import GeneralizedLinearRegression, LinearRegression

    made = make(1_000_000, 20)
    draws = {"logit": made.event, "poisson": lambda: made.rng.poisson(np.exp(0.4 * made.signal))}
    frame = cached_in_spark(made.polars(draws.get(model, made.number)()))
    estimator = {
        "logit": LogisticRegression(tol=1e-10),
        "poisson": GeneralizedLinearRegression(family="poisson"),
        "ols": LinearRegression(),
        "lasso": LinearRegression(regParam=PENALTY, elasticNetParam=1, tol=1e-10),
    }[model].setLabelCol("y")

    def spark_ml() -> np.ndarray:
        assembler = VectorAssembler(inputCols=list(made.columns), outputCol="features")
        fit = estimator.fit(assembler.transform(frame))
        return np.append(fit.intercept, fit.coefficients.toArray())

    def ours() -> np.ndarray:
        if model == "lasso":
            return bh.lasso("y ~ .", frame, penalty=PENALTY).coef
        return estimates(bh.fit("y ~ .", frame, model))

    # Each may be timed only once, so neither should pay for Java's compiler or Python's workers.
    for _ in range(2):
        spark_ml(), ours()
    name, target = ("Spark ML (no errors)", 1.2) if model == "logit" else ("Spark ML", None)
    return Race(ours, [Peer(name, spark_ml, target, 1e-3)])


cluster("Logit 1M x 20, Spark local[2]")(partial(spark_race, "logit"))
cluster("Poisson 1M x 20, Spark local[2]")(partial(spark_race, "poisson"))
cluster("OLS 1M x 20, Spark local[2]")(partial(spark_race, "ols"))
cluster("Lasso 1M x 20, one penalty, Spark local[2]")(partial(spark_race, "lasso"))


def against_memory(cached: Callable[[pl.DataFrame], Any], formula: str, **options: Any) -> Race:
    """Show what the cluster's jobs add to a fit."""
    rng, n_rows = np.random.default_rng(0), 1_000_000
    (x, z, noise), g = rng.normal(size=(3, n_rows)), rng.integers(1000, size=n_rows)
    intercepts, slopes = rng.normal(0.5, 0.5, (2, 1000))
    y = intercepts[g] + slopes[g] * x + np.sin(2 * z) + rng.logistic(size=n_rows)
    rows = pl.DataFrame({"y": y, "event": y > 0, "x": x, "z": z, "dose": z + noise, "g": g})

    def fit(data: Any) -> np.ndarray:
        return bh.fit(formula, data, **options).tidy().select("estimate", "std_error").to_numpy()

    return Race(
        partial(fit, cached(rows)), [Peer("betahat in memory", partial(fit, rows), None, 1e-5)]
    )


for name, (formula, options) in UNRIVALLED.items():
    for engine, cached in ("two Dask workers", cached_in_dask), ("Spark local[2]", cached_in_spark):
        cluster(f"{name} 1M, {engine}")(partial(against_memory, cached, formula, **options))
