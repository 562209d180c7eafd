"""The two kinds of pass: reduce the batches to one summary, or map them in order."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from functools import reduce as fold
from typing import Any, TypeVar

from betahat.base import tuning
from betahat.base.errors import DataError
from betahat.base.progress import track
from betahat.base.workers import worker_count
from betahat.engine.heap import wide_heap, widen_heap
from betahat.engine.threads import run_in_order, single_threaded_blas
from betahat.sources.batch import Batch
from betahat.sources.table import LocalRows, RemoteRows, Source, Table

S = TypeVar("S")
T = TypeVar("T")


def merge(left: Any, right: Any) -> Any:
    """Combine two summaries.

    None is neutral, tuples merge element by element and plain dicts key by key. An object with a
    `merge` method uses it, and anything else is added, so that lists are joined.
    """
    if left is None or right is None:
        return right if left is None else left
    if hasattr(left, "merge"):
        return left.merge(right)
    if isinstance(left, tuple):
        return getattr(left, "_make", tuple)(map(merge, left, right))
    if type(left) is dict:
        return left | {key: merge(left.get(key), summary) for key, summary in right.items()}
    return left + right


def reduce(table: Table, summarize: Callable[[Batch], T], size: int | None = None) -> T | None:
    """Summarise batches of up to `size` rows and merge the summaries; None if there are no rows."""
    steps, size = table.steps, size or tuning.BATCH_ROWS

    def work(loaded: Iterable[Batch]) -> Any:
        return fold(merge, map(summarize, _batches(loaded, steps, size)), None)

    if isinstance(table.store, RemoteRows):
        summary: T | None = table.store.run(partial(_on_one_thread, work), merge)
    else:
        summary = fold(merge, _run(table.store, work, size), None)
    return summary


def survey_rows(table: Table) -> int:
    """Return the batch size for a pass that does little with each column.

    In short batches its workers would mostly hand each other the interpreter lock. But a table's
    steps may copy every column, and a matrix may be converted whole.
    """
    copied = (field for field in table.fields.values() if table.steps or field.width)
    return rows_to_copy(
        sum(tuning.SPARSE_VALUES_A_ROW if f.sparse else f.width or 1 for f in copied)
    )


def rows_to_copy(values_a_row: int) -> int:
    """Return how many rows a worker may copy at once."""
    return min(
        tuning.GLANCE_ROWS,
        max(tuning.COPIED_BATCH_ROWS, tuning.COPIED_BATCH_VALUES // max(values_a_row, 1)),
    )


def reduce_each(items: Sequence[S], summarize: Callable[[S], T]) -> T:
    """Summarise some things that are already in memory, and merge the summaries."""
    if len(items) == 1:
        return summarize(items[0])
    return fold(merge, run_in_order([partial(summarize, item) for item in items], len(items)))


def in_order(table: Table, compute: Callable[[Batch], T], size: int | None = None) -> Iterator[T]:
    """Yield a result for each batch of up to `size` rows, in the rows' order."""
    require_local(table)
    steps, size = table.steps, size or tuning.BATCH_ROWS

    def work(loaded: Iterable[Batch]) -> list[T]:
        return [compute(batch) for batch in _batches(loaded, steps, size)]

    for results in _run(table.local, work, size):
        yield from results


def inline(table: Table, compute: Callable[[Batch], T], size: int) -> list[T]:
    """Map a local table's batches on this thread alone, as a cluster's worker should."""
    with single_threaded_blas(), wide_heap():
        return [compute(batch) for batch in _batches(table.local.batches(), table.steps, size)]


def after_steps(
    steps: Sequence[Callable[[Batch], Batch]], batches: Iterable[Batch]
) -> Iterator[Batch]:
    """Put batches through a table's steps, and yield those that have rows left."""
    for batch in batches:
        for step in steps:
            batch = step(batch) if len(batch) else batch
        if len(batch):
            yield batch


def require_local(source: Source) -> None:
    """Refuse to fetch a value for each row of a cluster. Ask before opening, which runs a job."""
    if source.remote:
        raise DataError(
            "This would bring a value for every row of a Dask or Spark frame to one machine. "
            "Use fit.augment(data), which scores on the cluster, or collect the rows first."
        )


def _on_one_thread(work: Callable[[Iterable[Batch]], T], loaded: Iterable[Batch]) -> T:
    """Work on a partition. The cluster already runs one on each core."""
    with single_threaded_blas(), wide_heap():
        return work(loaded)


def _batches(
    loaded: Iterable[Batch], steps: Sequence[Callable[[Batch], Batch]], size: int
) -> Iterator[Batch]:
    for part in loaded:
        pieces = (part[start : start + size] for start in range(0, len(part), size))
        yield from after_steps(steps, [part] if len(part) <= size else pieces)


def _run(parts: LocalRows, work: Callable[[Iterable[Batch]], T], size: int) -> Iterable[T]:
    if parts.n_rows <= min(size, tuning.BATCH_ROWS):
        widen_heap()
        return [work(parts.batches())]
    size = min(size, math.ceil(parts.n_rows / 2))  # so that a second worker has something to do
    tasks: list[Callable[[], T]]
    if parts.in_memory:
        span = size * min(
            tuning.BATCHES_A_TASK, max(1, parts.n_rows // (size * tuning.TASKS_A_PASS))
        )
        loaded = list(parts.batches())
        tasks = [
            partial(_work_on_slice, work, part, slice(start, start + step))
            for part in loaded
            for step in [_even_step(len(part), span)]
            for start in range(0, len(part), step)
        ]
        in_flight = 2 * worker_count() + 1
    else:
        tasks = [partial(_load_and_work, work, load) for load in parts.loaders]
        in_flight = min(worker_count() + 1, tuning.PARTS_IN_FLIGHT)
    return track(run_in_order(tasks, in_flight), len(tasks), "Reading rows")


def _even_step(n_rows: int, most: int) -> int:
    """Return the length of equal slices, an even number of them, so that workers end together."""
    n_slices = math.ceil(n_rows / most)
    step = math.ceil(n_rows / max(2, n_slices + n_slices % 2))
    return most if n_slices < 2 else min(most, step + -step % tuning.CACHE_LINE_VALUES)


def _work_on_slice(work: Callable[[Iterable[Batch]], T], part: Batch, rows: slice) -> T:
    return work([part[rows]])


def _load_and_work(work: Callable[[Iterable[Batch]], T], load: Callable[[], Batch]) -> T:
    return work([load()])
