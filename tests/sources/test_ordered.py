"""Levels count as ordered only where the data says that they are."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from betahat.sources import as_source

LEVELS = ("low", "mid", "high")
VALUES = ["mid", "high", "low", "mid"] * 3


def field(data):
    with as_source(data).open(["g"]) as table:
        return table.fields["g"]


def through_parquet(frame, folder):
    (frame.to_parquet if isinstance(frame, pd.DataFrame) else frame.write_parquet)(folder / "a.pq")
    return folder / "a.pq"


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("route", ["pandas", "arrow", "parquet", "dask"])
def test_a_pandas_categorical_is_ordered_only_if_it_says_so(route, ordered, tmp_path):
    frame = pd.DataFrame({"g": pd.Categorical(VALUES, LEVELS, ordered=ordered)})
    routes = {
        "pandas": lambda: frame,
        "arrow": lambda: pa.table(frame),
        "parquet": lambda: through_parquet(frame, tmp_path),
        "dask": lambda: pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3),
    }
    found = field(routes[route]())
    assert (found.declared, found.ordered) == (LEVELS, ordered)


@pytest.mark.parametrize("dtype", [pl.Enum(LEVELS), pl.Categorical, pl.String])
def test_of_polars_types_only_an_enum_is_ordered(dtype, tmp_path):
    frame = pl.DataFrame({"g": pl.Series(VALUES, dtype=dtype)})
    for data in (frame, frame.lazy(), frame.to_arrow(), through_parquet(frame, tmp_path)):
        found = field(data)
        assert (found.declared, found.ordered) == (
            (LEVELS, True) if dtype == pl.Enum else ((), False)
        )
