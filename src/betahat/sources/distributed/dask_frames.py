"""Dask frames, on a distributed client or on whichever scheduler is configured."""

import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

import dask.base
import dask.dataframe as dd
import dask.local
import dask.threaded
import pandas as pd
from dask.dataframe.utils import make_meta  # type: ignore[attr-defined]
from dask.delayed import delayed

from betahat.base import tuning
from betahat.sources.batch import Kind
from betahat.sources.distributed import pieces
from betahat.sources.distributed.partitioned import (
    CachedRows,
    Combine,
    Compute,
    Hashes,
    Partitioned,
    Summarize,
    require_same_rows,
)
from betahat.sources.distributed.pieces import Piece
from betahat.sources.files.spool import Cache
from betahat.sources.frames.columns import is_a

Key: TypeAlias = tuple[str, int]
Graph: TypeAlias = dict[Key, Any]
Get: TypeAlias = Callable[[Graph, list[Key]], Any]  # a scheduler

# These stay the same whether or not a partition has a missing value.
_DTYPES = {float: "float64", int: "Int64", bool: "boolean", str: "string"}


class DaskFrame(Partitioned):
    """A `dask.dataframe.DataFrame`."""

    engine, origin = "Dask", "a Dask frame"

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.names = list(map(str, frame.columns))
        self.untyped = [str(name) for name, dtype in frame.dtypes.items() if dtype == "object"]

    def shuffles(self) -> bool:
        steps = (type(step).__name__ for step in self.frame.optimize(fuse=False).expr.walk())
        return any("Shuffle" in step or "P2P" in step for step in steps)

    def with_fixed_plan(self) -> "DaskFrame":
        return DaskFrame(_rebuilt(self.frame, lambda _, rows: rows))

    def persisted(self) -> "DaskFrame":
        return DaskFrame(self.frame.persist())

    def partition_hashes(self) -> Hashes:
        tasks = map(delayed(_hash_rows), self.frame.to_delayed())
        return dict(enumerate(dask.base.compute(*tasks)))

    def checked_against(self, hashes: Hashes) -> Partitioned:
        fixed = DaskFrame(_rebuilt(self.frame, lambda k, rows: delayed(_checked)(rows, hashes[k])))
        fixed.hashes = hashes
        return fixed

    def template(self, columns: Mapping[str, str]) -> Any:
        return make_meta(self.frame)

    def cache(self, columns: Mapping[str, str]) -> AbstractContextManager[CachedRows]:
        # One column is needed even to count rows.
        indices = sorted(set(map(self.names.index, columns.values()))) or [0]
        chosen = self.frame[list(self.frame.columns[indices])].optimize()
        name = f"convert-{uuid.uuid4().hex}"
        conversions = {
            (name, index): (
                partial(pieces.convert, columns=columns, start=pieces.first_row(index)),
                key,
            )
            for index, key in enumerate(chosen.__dask_keys__())
        }
        graph = {**chosen.__dask_graph__(), **conversions}
        get = dask.base.get_scheduler() or dask.threaded.get
        client = getattr(get, "__self__", None)
        if is_a(client, "distributed", "Client"):
            return _on_workers(graph, list(conversions), client)
        if get in (dask.threaded.get, dask.local.get_sync):
            return _in_this_process(graph, list(conversions), get)
        return _computed_each_pass(graph, list(conversions), get)

    def extend(
        self,
        columns: Mapping[str, str],
        expect: Mapping[str, Kind],
        compute: Compute,
        added: Mapping[str, type],
    ) -> Any:
        def attach(rows: Any, values: Mapping[str, Any]) -> Any:
            new = {name: pd.array(values[name], _DTYPES[kind]) for name, kind in added.items()}
            return rows.assign(**new)

        def extended(rows: Any, partition_info: Mapping[str, Any]) -> Any:
            if not len(rows):
                return attach(rows, dict.fromkeys(added, ()))
            start = pieces.first_row(partition_info["number"])
            return attach(rows, compute(pieces.open_local(rows, columns, expect, start)))

        meta = extended(make_meta(self.frame), {})
        if self.hashes is None:
            return self.frame.map_partitions(extended, meta=meta, enforce_metadata=False)
        # If only some partitions are later asked for, map_partitions numbers those from 0.
        return _rebuilt(self.frame, lambda k, rows: delayed(extended)(rows, {"number": k}), meta)

    def only_flagged(self, frame: Any, flag: str) -> Any:
        def flagged(rows: Any) -> Any:
            return rows[rows[flag].to_numpy(bool)].drop(columns=flag)

        return frame.map_partitions(flagged, meta=flagged(make_meta(frame)), enforce_metadata=False)

    def fetch(self, frame: Any, n_rows: int | None) -> Any:
        # Dask's own head looks in only the first partition, or warns if there are too few rows.
        return frame.map_partitions(lambda rows: rows.iloc[:n_rows]).compute().iloc[:n_rows]


def _rebuilt(frame: Any, change: Callable[[int, Any], Any], meta: Any = None) -> Any:
    """Apply `change` to each delayed partition, making a frame that Dask cannot repartition."""
    optimized = frame.optimize()
    parts = [change(index, rows) for index, rows in enumerate(optimized.to_delayed())]
    divisions = optimized.divisions if optimized.known_divisions else None
    meta = make_meta(frame) if meta is None else meta
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta, divisions, verify_meta=False)


def _hash_rows(rows: Any) -> int:
    digest = len(rows)
    for _, column in rows.items():
        # Cells that cannot be hashed, such as lists, cannot be used by a model either.
        with suppress(TypeError, ValueError, NotImplementedError):
            digest = zlib.crc32(pd.util.hash_pandas_object(column, index=False).to_numpy(), digest)
    return digest


def _checked(rows: Any, digest: int) -> Any:
    require_same_rows(_hash_rows(rows), digest)
    return rows


@contextmanager
def _on_workers(graph: Graph, keys: Sequence[Key], client: Any) -> Iterator[CachedRows]:
    """Keep pieces as futures, which Dask computes again if their worker dies."""
    descriptions = _tasks(attrgetter("contents"), keys, "describe")
    futures = client.get(graph | descriptions, [*keys, *descriptions], sync=False)
    try:
        contents = pieces.gather(client.gather(futures[len(keys) :]))
        yield CachedRows(contents, partial(_reduce, client.get, futures[: len(keys)]))
    finally:
        for future in futures:
            future.release()


@contextmanager
def _computed_each_pass(graph: Graph, keys: Sequence[Key], get: Get) -> Iterator[CachedRows]:
    """Keep nothing, for a scheduler such as "processes", whose workers last for one job."""

    def get_from_frame(tasks: Graph, wanted: list[Key]) -> Any:
        return get(graph | tasks, wanted)

    descriptions = _tasks(attrgetter("contents"), keys, "describe")
    contents = pieces.gather(get_from_frame(descriptions, list(descriptions)))
    yield CachedRows(contents, partial(_reduce, get_from_frame, keys))


@contextmanager
def _in_this_process(graph: Graph, keys: Sequence[Key], get: Get) -> Iterator[CachedRows]:
    """Keep pieces in memory while they are few, then on disk, as Dask's threads cannot spill."""
    cache = Cache()
    loaders: list[Callable[[], Piece]] = []

    def keep(piece: Piece) -> tuple[Any, Callable[[], Piece]]:
        return piece.contents, cache.keep(piece, piece.__sizeof__())

    def reduce(summarize: Summarize, combine: Combine) -> Any:
        def load_and_summarize(loads: Iterable[Any]) -> Any:
            return summarize(load() for load in loads)

        return _reduce(get, loaders, load_and_summarize, combine)

    try:
        tasks = _tasks(keep, keys, "keep")
        contents, loaders[:] = zip(*get(graph | tasks, list(tasks)), strict=True)
        yield CachedRows(pieces.gather(contents), reduce)
    finally:
        loaders.clear()
        cache.close()


def _tasks(function: Callable[[Any], Any], arguments: Iterable[Any], verb: str) -> Graph:
    """Make a task for each argument, under unique keys."""
    name = f"{verb}-{uuid.uuid4().hex}"
    return {(name, index): (function, argument) for index, argument in enumerate(arguments)}


def _reduce(get: Get, cached: Sequence[Any], summarize: Summarize, combine: Combine) -> Any:
    """Summarise each piece and merge up a tree, in one graph."""
    graph = _tasks(summarize, ([piece] for piece in cached), "summarize")
    level = list(graph)
    while len(level) > tuning.MERGE_FAN_IN:
        groups = (
            level[start : start + tuning.MERGE_FAN_IN]
            for start in range(0, len(level), tuning.MERGE_FAN_IN)
        )
        merges = _tasks(combine, groups, "merge")
        graph |= merges
        level = list(merges)
    return combine(get(graph, level))
