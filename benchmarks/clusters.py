"""Logistic regression on Dask and Spark, beside each one's own library."""

import os
import sys
from functools import partial
from typing import Any

import numpy as np

import betahat as bh
from benchmarks.data import estimates, make
from benchmarks.files import scratch
from benchmarks.harness import Peer, Race, workload

LOOPBACK = "127.0.0.1"
cluster = partial(workload, "clusters")


@cluster("Logit 1M x 20, two Dask workers")
def on_dask() -> Race:
    import dask.array as da
    import dask.dataframe as dd
    from dask_glm import algorithms
    from distributed import Client, LocalCluster, wait

    Client(LocalCluster(n_workers=2, threads_per_worker=1, host=LOOPBACK, dashboard_address=None))
    made = make(1_000_000, 20)
    frame = dd.from_pandas(made.pandas(made.event()), npartitions=4).persist()
    # The peer's arrays are made ready outside the timing.
    x = frame[list(made.columns)].to_dask_array(lengths=True)
    x = da.hstack([da.ones((len(x), 1), chunks=(x.chunks[0], 1)), x]).rechunk({1: -1}).persist()
    y = frame["y"].to_dask_array(lengths=True).persist()
    wait([frame, x, y])
    peer = Peer("dask-glm newton (no errors)", lambda: algorithms.newton(x, y), 2, 1e-4)
    return Race(lambda: estimates(bh.logit("y ~ .", frame)), [peer])


@cluster("Logit 1M x 20, Spark local[2]")
def on_spark() -> Race:
    from pyspark.ml.classification import LogisticRegression
    from pyspark.ml.feature import VectorAssembler
    from pyspark.sql import SparkSession

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": LOOPBACK}
    quiet = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "3g")
    spark = builder.config(map=quiet).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    made, folder = make(1_000_000, 20), scratch()
    for place, rows in enumerate(made.polars(made.event()).iter_slices(250_000)):
        rows.write_parquet(folder / f"{place}.parquet")
    frame = spark.read.parquet(str(folder)).cache()
    frame.count()

    def spark_ml(frame: Any = frame) -> np.ndarray:
        assembler = VectorAssembler(inputCols=list(made.columns), outputCol="features")
        model = LogisticRegression(labelCol="y", tol=1e-10).fit(assembler.transform(frame))
        return np.append(model.intercept, model.coefficients.toArray())

    # Each is timed once, so neither should pay for starting Java's compiler or Python's workers.
    few = frame.sample(0.05, 0)
    spark_ml(few), bh.logit("y ~ .", few)
    peer = Peer("Spark ML (no errors)", spark_ml, None, 1e-3)
    return Race(lambda: estimates(bh.logit("y ~ .", frame)), [peer])
