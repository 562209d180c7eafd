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
    "base.tuning": {
        "RANKING_PIECE_ROWS": 50,
        "RANKING_THREADED_ROWS": 100,
        "RANKING_WINDOW": 16,
        "DENSE_CROSSTAB_CELLS": 64,
        "SPARSE_PRODUCT_VALUES": 10,
        "UNWRITTEN_GRAM_LEVELS": 2,
        "CENSUS_STACKED_VALUES": 700,
        "CHECKSUM_CACHED_LABELS": 1,
        "IMPUTATION_SAMPLE": 32,
        "BLOCK_ROWS": 110,
        "NARROW_BLOCK_ROWS": 110,
        "PENDING_GROUP_PAIRS": 10,
        "PENDING_GROUP_LABELS": 10,
        "HEAD_START_ROWS": 100,
        "BATCH_ROWS": 150,
        "WRITTEN_INDICATORS": 1,
        "KEPT_BLOCKS": 0,
        "CACHED_BLOCK_VALUES": 10,
        "BLAS_UNTHREADED_VALUES": 10,
        "SHARED_PREDICTION_ROWS": 8,
        "GLANCE_ROWS": 128,
        "QUANTILE_LATER_CELLS": 8,
        "MEDIAN_KEPT_PER_SAMPLED": 1,
        "SCANNED_KNOTS": 1,
        "COUNTED_RANGE": 1,
        "ELIMINATED_LEVELS": 2,
        "CHOLESKY_PANEL": 3,
        "INDICATOR_SUM_CLASSES": 1,
        "COVARIANCE_SLICE_ROWS": 2,
        "FOLD_SHORTCUT_VALUES": 10,
        "SUBMODEL_HESSIAN_VALUES": 10,
        "KNN_TREE_QUERIES": 90,
        "KNN_SCAN_QUERIES": 90,
        "KNN_DENSE_VOTE_CLASSES": 1,
        "KNN_TREE_COLUMNS": 0,
        "KNN_PAIRS": 500,
        "KNN_INDICATORS": 2,
        "KNN_TILE_POINTS": 64,
        "PENALIZED_GLADLY_HELD_VALUES": 10,
        "STACKED_COEFFICIENTS": 1,
        "QDA_COORDINATES": 4,
        "ABSORB_CELLS_AT_ONCE": 10,
        "ROBUST_BRACKET_CELLS": 16,
        "DEAR_HESSIAN_PRODUCTS": 10,
        "HELD_VALUES_AT_ONCE": 600,
        "TRANSPOSED_ROWS": 70,
        "TABULATED_COLUMNS": 2,
        "SOFTMAX_PAIRED_CLASSES": 1,
        "SPOOL_MEMORY_BYTES": 1000,
        "SPOOL_PART_BYTES": 20000,
        "STAT_FILE_CHUNK_CELLS": 1500,
        "FRAME_PART_VALUES": 400,
        "PYTHON_CODED_TEXTS": 0,
        "EFFECT_STACKED_VALUES": 5000,
        "CSV_CHUNK_BYTES": 30000,
        "MODEL_FILE_LISTED_VALUES": 1,
    },
    "base.tolerances": {"SMALL_DATA_VALUES": 10},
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
        patch("betahat.base.tuning.SUBMODEL_PARAMETERS", 0),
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
