"""The ways by which the same rows can reach betahat."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from invariance.tables import MATRIX
from scipy import sparse
from support import in_batches

from betahat.models import registry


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
