"""Real engines, started on the loopback address, and a table that is awkward to partition."""

import importlib.util
import socket
import time
import warnings
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import LOOPBACK, local_spark

# The first, a middle and the last partition are empty.
EDGES = (0, 0, 250, 250, 600, 600)


@pytest.fixture(scope="session")
def table():
    """Rows in which the level "rare" and the class "c" occur only after row 250."""
    rng, n = np.random.default_rng(6), EDGES[-1]
    late = np.arange(n) >= 250
    x, z = 1e3 + rng.normal(size=n), rng.gamma(2.0, size=n)
    g = np.where(late & (rng.random(n) < 0.3), "rare", rng.choice(["up", "Down"], n))
    signal = (x - 1e3) - z / 2 + (g == "up")
    k = np.where(signal + rng.logistic(size=n) > 0, "a", "b")
    columns = {
        "x": x,
        "z": z,
        "g": g,
        "y": signal + rng.standard_t(4, n),
        "b": np.where(signal + rng.logistic(size=n) > 0, "yes", "no"),
        "k": np.where(late & (rng.random(n) < 0.3), "c", k),
        "w": rng.integers(1, 4, n),
        "site": rng.integers(0, 25, n),
        "fold": rng.integers(0, 3, n),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="session")
def client():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
            worker_dashboard_address=f"{LOOPBACK}:0",
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="session")
def connect_port():
    """A free port for Spark Connect, or None without the libraries that its client needs."""
    if importlib.util.find_spec("grpc_status") is None:
        return None
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def spark(connect_port, tmp_path_factory):
    connect = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": LOOPBACK,
        "spark.connect.grpc.binding.port": connect_port,
    }
    with local_spark(tmp_path_factory.mktemp("warehouse"), connect if connect_port else {}) as own:
        yield own


class Engine(NamedTuple):
    """What tests ask of an engine."""

    split: object  # (pandas frame, edges) -> a frame with those partitions
    collect: object  # -> a pandas frame
    holds_nothing: object
    jobs: object  # how many have run so far


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def dask_engine(holds_nothing, jobs):
    dd = pytest.importorskip("dask.dataframe")

    def split(rows, edges=EDGES):
        return dd.from_map(lambda span: rows[slice(*span)], list(pairwise(edges)), meta=rows[:0])

    return Engine(split, lambda frame: frame.compute(), holds_nothing, jobs)


@pytest.fixture
def dask_cluster(client):
    from distributed import SchedulerPlugin

    scheduler = client.cluster.scheduler

    def holds_nothing():
        return soon(lambda: not scheduler.tasks)  # releases reach the scheduler in the background

    graphs = []

    class Counter(SchedulerPlugin):
        def update_graph(self, *_, keys, **__):
            graphs.append(keys)

    assert soon(lambda: len(scheduler.running) == 2)  # a killed worker is replaced
    scheduler.add_plugin(Counter(), name="jobs")
    with client.as_current():
        yield dask_engine(holds_nothing, lambda: len(graphs))
    scheduler.remove_plugin("jobs")


@pytest.fixture
def dask_threads():
    return dask_engine(lambda: True, None)


def spark_engine(session, classic):
    def split(rows, edges=EDGES):
        arrow = rows if isinstance(rows, pa.Table) else pa.table(rows)
        plain = arrow.rename_columns([f"c{place}" for place in range(arrow.num_columns)])

        def partitions(batches):
            for batch in batches:
                for place in batch["id"].to_pylist():
                    yield from plain[edges[place] : edges[place + 1]].to_batches()

        count = len(edges) - 1
        renamed = session.createDataFrame(plain[:1]).schema
        frame = session.range(0, count, 1, count).mapInArrow(partitions, renamed)
        return frame.toDF(*arrow.column_names)

    def collect(frame):
        return frame.toArrow().to_pandas()

    context = classic.sparkContext._jsc
    return Engine(
        split,
        collect,
        lambda: context.getPersistentRDDs().isEmpty(),
        lambda: context.sc().dagScheduler().numTotalJobs(),
    )


@pytest.fixture
def spark_classic(spark):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield spark_engine(spark, spark)


@pytest.fixture
def spark_connect(spark, spark_classic, connect_port):
    if not connect_port:
        pytest.skip("Spark Connect needs pyspark[connect]")
    from pyspark.sql.connect.session import SparkSession

    session = SparkSession(f"sc://{LOOPBACK}:{connect_port}")
    yield spark_engine(session, spark)
    session.client.close()


@pytest.fixture
def engine(request):
    """The engine that an indirect parameter names. It must be left holding nothing."""
    chosen = request.getfixturevalue(request.param)
    yield chosen
    assert chosen.holds_nothing()
