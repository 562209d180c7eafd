"""Helpers shared by the tests."""

import json
import os
import shutil
import sys
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from betahat import BetahatWarning
from betahat.sources import Batch, LocalRows, Table, as_source, concatenate

HERE = Path(__file__).parent
LOOPBACK = "127.0.0.1"


@cache
def r_answers(name):
    """Load what `tests/r/<name>.R` computed."""
    return json.loads((HERE / "r" / f"{name}.json").read_text(encoding="utf-8"))


@cache
def textbook():
    """Load the figures of An Introduction to Statistical Learning, recomputed in R."""
    return json.loads((HERE / "figures" / "textbook.json").read_text(encoding="utf-8"))


def fuzz_examples(quick):
    """Say how many examples a fuzz test tries. Set BETAHAT_FUZZ for a long run."""
    return int(os.environ.get("BETAHAT_FUZZ", quick))


def reference_file(name):
    """Find a data file that cannot be shipped, or skip the test."""
    folder = os.environ.get("BETAHAT_REFERENCE_DATA")
    if not folder:
        pytest.skip("BETAHAT_REFERENCE_DATA is not set")
    return Path(folder) / name


@cache
def mixed():
    """Load the made-up table that `tests/r/regression.R` writes."""
    return pl.read_csv(HERE / "data" / "mixed.csv")


@cache
def standard_table(name):
    """Load one of the tables that `tests/r/standard_tables.R` writes."""
    return pl.read_csv(HERE / "data" / "standard" / f"{name}.csv", infer_schema_length=None)


def for_model(formula, model, group="firm", curve="u"):
    """Add to a formula the kind of term without which a model would refuse it."""
    own = {"mixed": f" + (1 | {group})", "gam": f" + s({curve})"}
    own["iv"] = f" | sqrt(abs({curve})) ~ log1p(abs({curve}))"
    return formula + own.get(model, "")


def in_batches(frame, size):
    """Serve a Polars frame as a file would: in separate runs of rows, the first one empty."""
    pieces = [frame[:0], *frame.iter_slices(size)]
    opened = [as_source(piece).open(frame.columns) for piece in pieces]
    starts = np.cumsum([0, *map(len, pieces)])

    def loader(table, start, stop):
        batches = [load() for load in table.store.loaders]
        columns = concatenate(batches).columns if batches else {}
        return lambda: Batch(columns, range(start, stop))

    loaders = list(map(loader, opened, starts[:-1], starts[1:]))
    return Table(opened[-1].fields, LocalRows(loaders, len(frame), in_memory=False))


def design_matrix(rows):
    """Write out the whole design matrix, uncentred."""
    return np.vstack(list(rows.uncentred().map(lambda block: block.toarray())))


@contextmanager
def quietly():
    """Ignore betahat's warnings, in a test that is about something else."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BetahatWarning)
        yield


@contextmanager
def local_spark(warehouse, settings=None):
    """Start Spark on the loopback address, or skip the test."""
    sql = pytest.importorskip("pyspark.sql")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("Spark needs Java")
    settings = {
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.maxResultSize": "40m",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(warehouse),
        **(settings or {}),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", LOOPBACK)
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with sql.SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as own:
            own.sparkContext.setLogLevel("OFF")
            yield own
