"""The ways by which the same rows can reach betahat."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from random import Random
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from invariance.tables import MATRIX
from scipy import sparse
from support import in_batches

from betahat.design.layout import lay_out, place_terms
from betahat.models import registry

# Each size at which another route is taken, with a value that small data passes. A name is listed
# under every module that reads it.
SHRUNK = {
    "metrics.ranking": {"_PIECE": 50, "_THREADED": 100, "_WINDOW": 16},
    "design.block": {"_MOST_DENSE_CELLS": 64, "_FEW_VALUES": 10, "_MANY_LEVELS": 2},
    "design.census": {"_STACKED_VALUES": 700},
    "design.checksums": {"_MOST_CACHED_LABELS": 1},
    "design.learn.imputation": {"_SAMPLE": 32},
    "design.encoding": {"_MOST_ROWS": 110, "_MOST_NARROW_ROWS": 110},
    "design.group_sums": {"_PENDING_PAIRS": 10},
    "design.learn.groups": {"_PENDING_VALUES": 10},
    "design.learn.first_pass": {"_LEAST_ROWS": 100, "BATCH_ROWS": 150},
    "design.layout": {"_MOST_INDICATORS": 1},
    "design.rows": {"_KEPT_BLOCKS": 0, "_MOST_CACHED_VALUES": 10, "_FEW_VALUES": 10},
    "design.predict": {"_FEWEST_SHARED": 8},
    "engine.passes": {"_GLANCE_ROWS": 128},
    "engine.quantiles": {"_LATER_CELLS": 8, "_KEPT_PER_SAMPLED": 1},
    "formula.functions.splines": {"_MOST_KNOTS_TO_SCAN": 1},
    "formula.functions.values": {"_WIDEST_COUNTED_RANGE": 1},
    "linalg.cholesky": {"_FEWEST_LEVELS": 2, "_PANEL": 3},
    "solvers.basis": {"_SMALL_VALUES": 10},
    "models.discriminant.class_moments": {"_FEW_CLASSES": 1},
    "vcov.coefficients": {"_SLICE": 2},
    "resampling.shortcuts.fold_solvers": {"_MOST_SUMMARY_VALUES": 10},
    "resampling.shortcuts.submodels": {"_HESSIAN_VALUES": 10},
    "models.knn.records": {"_TREE_QUERIES": 90, "_SCAN_QUERIES": 90, "_FEW_CLASSES": 1},
    "models.knn.search": {"_MOST_TREE_COLUMNS": 0, "_MOST_PAIRS": 500},
    "models.knn.shortlists": {"_MOST_INDICATORS": 2, "_TILE_POINTS": 64},
    "models.penalized.fitting": {"_PREFERRED_MAX_IN_MEMORY": 10, "MOST_STACKED": 1},
    "models.discriminant.qda": {"_COORDINATES": 4},
    "solvers.absorb.absorbing": {"_CELLS_AT_ONCE": 10},
    "solvers.m_estimation": {"_BRACKET_CELLS": 16},
    "solvers.maximum_likelihood": {"_DEAR_HESSIAN": 10},
    "solvers.elastic_net.columns": {"_VALUES_AT_ONCE": 600},
    "solvers.elastic_net.in_memory": {"_ROWS_AT_ONCE": 70},
    "solvers.elastic_net.working_set": {"MOST_TABULATED": 2},
    "families.softmax": {"_FEW_CLASSES": 1},
    "sources.files.spool": {"MEMORY_BYTES": 1_000, "PART_BYTES": 20_000},
    "sources.files.stata_spss_sas": {"CHUNK_CELLS": 1_500},
    "sources.frames.stored": {"PART_VALUES": 400},
    "sources.frames.arrow_columns": {"_FEW_TEXTS": 0},
    "inference.effects.changes": {"_STACKED_VALUES": 5_000},
    "sources.csv.lines": {"CHUNK_BYTES": 30_000},
    "store.records": {"_MOST_LISTED": 1},
}


@contextmanager
def shrunk(sizes, seed):
    """Shrink no sizes, all of them, or half: one route can hide another."""
    rng, share = Random(seed), {"usual": 0, "some shrunk": 0.5, "all shrunk": 1}[sizes]
    with ExitStack() as patches:
        for module, values in SHRUNK.items():
            for name, value in values.items():
                if rng.random() < share:
                    owner = import_module(f"betahat.{module}")
                    patches.enter_context(patch.object(owner, name, value))
        # A cached layout would keep the sizes under which it was made.
        for cached in (lay_out, place_terms):
            cached.cache_clear()
            patches.callback(cached.cache_clear)
        yield


@contextmanager
def without_shortcuts():
    """Have every fold and submodel fitted from scratch."""
    entries = {name: registry.entry(name) for name in registry.MODELS}
    plain = {k: replace(own, solve_folds=None, leave_one_out=None) for k, own in entries.items()}
    with (
        patch.dict(registry._ENTRIES, plain),
        patch("betahat.resampling.shortcuts.submodels._MOST_PARAMETERS", 0),
    ):
        yield


def as_arrays(rows, *, is_sparse=False):
    matrix = rows.select(MATRIX).to_numpy()
    columns = {column.name: column.to_numpy() for column in rows}
    return columns | {"matrix": sparse.csr_array(matrix) if is_sparse else matrix}


def served(rows, source, path, spark):
    """Hand over a Polars frame as `source`, through a file at `path` if it takes one."""
    match source:
        case "pandas":
            return rows.to_pandas().set_axis(np.arange(len(rows))[::-1])
        case "records":
            return rows.to_dicts()
        case "batches":
            return in_batches(rows, 70)
        case "csv":
            rows.write_csv(path := path.with_suffix(".csv"))
        case "parquet":
            rows.write_parquet(path := path.with_suffix(".parquet"), row_group_size=110)
        case "stata":
            pytest.importorskip("pyreadstat")
            labelled = rows.to_pandas()
            if rows["g"].dtype == pl.String:
                labelled = labelled.astype({"g": "category"})
            labelled.to_stata(path := path.with_suffix(".dta"), write_index=False, version=118)
        case "dask":
            dd = pytest.importorskip("dask.dataframe")
            return dd.from_pandas(rows.to_pandas(), npartitions=2)
        case "spark":
            return spark().createDataFrame(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))
    return path


def collected(frame):
    """Bring what `augment` returns into Polars."""
    if hasattr(frame, "toArrow"):
        return pl.from_arrow(frame.toArrow())
    if isinstance(frame, dict):
        return pl.DataFrame(
            {name: x for name, x in frame.items() if name in ("id",) or _is_float(x)}
        )
    frame = frame.compute() if hasattr(frame, "compute") else frame
    return pl.DataFrame(frame, infer_schema_length=None)


def _is_float(column):
    return column.ndim == 1 and column.dtype.kind == "f"
