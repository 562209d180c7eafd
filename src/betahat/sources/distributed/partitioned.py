"""What Dask and Spark frames, and subsets of their rows, share as sources."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import BetahatError, DataError
from betahat.sources.batch import Batch, Field, Kind, Labels, concatenate
from betahat.sources.distributed import pieces
from betahat.sources.distributed.pieces import Contents, Merge, Piece, or_raise
from betahat.sources.frames.in_memory import frame_source
from betahat.sources.frames.stored import missing_column
from betahat.sources.table import Keep, NoRowsError, RemoteRows, RowFilter, Source, Table, table_of

if TYPE_CHECKING:
    import pyarrow as pa

Summarize: TypeAlias = Callable[[Iterable[Piece]], Any]
Combine: TypeAlias = Callable[[Iterable[Any]], Any]
Reduce: TypeAlias = Callable[[Summarize, Combine], Any]
# Gives new columns for a local table of one or more of a partition's rows.
Compute: TypeAlias = Callable[[Table], Mapping[str, Array]]
Hashes: TypeAlias = Mapping[int, int]  # by partition

_KEPT = "betahat_keeps_this_row"


class CachedRows(NamedTuple):
    """Converted rows, cached on the cluster."""

    contents: Contents | BetahatError
    reduce: Reduce  # one job, which summarises each partition and merges in order


class Partitioned(Source):
    """A frame whose partitions are converted, cached and summarised on the workers."""

    engine: ClassVar[str]
    remote = True
    untyped: Collection[str]  # the columns whose kind only their values can tell
    # If the order is fixed, what each partition must hash to whenever it is computed.
    hashes: Hashes | None = None

    def in_fixed_order(self) -> "Partitioned":
        """Return a source in which each row keeps its partition and position, or reading fails.

        An engine plans each job afresh: it fuses partitions by the columns in use, samples the
        bounds of a sort, and takes shuffled rows as they arrive.
        """
        if self.hashes is not None:
            return self
        with self.reporting_failures():
            if not self.shuffles():
                planned = self.with_fixed_plan()
                if (hashes := planned.partition_hashes()) == planned.partition_hashes():
                    return planned.checked_against(hashes)
            kept = self.persisted()
            return kept.checked_against(kept.partition_hashes())

    def shuffles(self) -> bool:
        """Whether computing the frame moves rows between partitions."""
        raise NotImplementedError

    def with_fixed_plan(self) -> "Partitioned":
        """Return the frame with partitions that do not depend on what a job asks of it."""
        return self

    def persisted(self) -> "Partitioned":
        """Have the engine compute the frame, and keep it while anything refers to it."""
        raise NotImplementedError

    def partition_hashes(self) -> Hashes:
        """Hash each partition's rows in their order, in one job."""
        raise NotImplementedError

    def checked_against(self, hashes: Hashes) -> "Partitioned":
        """Return a source that raises if a partition no longer has its hash."""
        raise NotImplementedError

    def template(self, columns: Mapping[str, str]) -> Any:
        """Return a pandas or Arrow table with the types of `columns` and no rows."""
        raise NotImplementedError

    def cache(self, columns: Mapping[str, str]) -> AbstractContextManager[CachedRows]:
        """Convert `columns` in one job, and keep the result until the block is left."""
        raise NotImplementedError

    def extend(
        self,
        columns: Mapping[str, str],
        expect: Mapping[str, Kind],
        compute: Compute,
        added: Mapping[str, type],
    ) -> Any:
        """Return a lazy frame with what `compute` makes of `columns` at the right.

        `added` gives the type of each new column: float, int, bool or str.
        """
        raise NotImplementedError

    def only_flagged(self, frame: Any, flag: str) -> Any:
        """Keep the rows of a result of `extend` whose column `flag` is true, and drop it."""
        raise NotImplementedError

    def fetch(self, frame: Any, n_rows: int | None) -> Any:
        """Bring a result of `extend`, or its first rows, here as a pandas or Arrow table."""
        raise NotImplementedError

    def typed_originals(
        self, used: Mapping[str, Field] | None = None, n_rows: int | None = None
    ) -> "Iterator[pa.RecordBatch]":
        whole = self.whole
        assert isinstance(whole, Partitioned)
        with whole.reporting_failures():
            rows = frame_source(whole.fetch(self.extend({}, {}, lambda table: {}, {}), n_rows))
        assert rows is not None
        return rows.typed_originals()

    def outline(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        """Describe columns by their types alone, as a table with no rows. No job is run."""
        open_to = {name: kind for name, kind in expect.items() if columns.get(name) in self.untyped}
        return pieces.open_local(self.template(columns), columns, open_to)

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        # This refuses an unusable type before any job starts.
        blank = pieces.open_local(self.template(columns), columns, expect).fields
        with ExitStack() as stack, self.reporting_failures():
            cached = stack.enter_context(self.cache(columns))
            contents = or_raise(cached.contents)
            fields = {**blank, **contents.fields}

            def run(work: Callable[[Iterable[Batch]], Any], merge: Merge) -> Any:
                summarize = partial(pieces.summarize, partial(_with_common_kinds, work, fields))
                with self.reporting_failures():
                    result = or_raise(cached.reduce(summarize, partial(pieces.combine, merge)))
                if result.checksum != contents.checksum:
                    raise DataError(
                        f"The rows changed between passes: {self.engine} lost a partition, and "
                        "computing it again gave other rows or another order. Run again, or write "
                        "the frame to Parquet first and read that."
                    )
                return result.summary

            return Table(fields, RemoteRows(run), stack.pop_all().close)

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Turn a job's failure into a `DataError`. The frame's own code may raise anything."""
        try:
            yield
        except BetahatError:
            raise
        except Exception as error:
            raise DataError(
                f"{self.engine} could not compute the frame ({self.reason(error)}). Check that it "
                "can be computed on its own, and that every worker has betahat installed."
            ) from error

    def reason(self, error: Exception) -> str:
        """Say in a line why a job failed."""
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:300]}"


def require_same_rows(digest: int, expected: int) -> None:
    """Refuse a partition whose rows are not where they were when the frame was split."""
    if digest != expected:
        raise DataError(
            "The frame now gives other rows, or another order, than when it was split, so "
            "training and test rows would mix. Write it to Parquet, and split that."
        )


def _with_common_kinds(
    work: Callable[[Iterable[Batch]], Any], fields: Mapping[str, Field], batches: Iterable[Batch]
) -> Any:
    """Run `work`, first giving a column that is all missing here the kind that it has elsewhere."""

    def conformed(batch: Batch) -> Batch:
        blanks = {
            name: missing_column(field.kind, len(batch))
            for name, field in fields.items()
            if isinstance(batch.columns[name], Labels) != (field.kind in ("text", "boolean"))
        }
        return Batch({**batch.columns, **blanks}, batch.rows) if blanks else batch

    return work(map(conformed, batches))


class PartitionedSubset(Partitioned):
    """The rows of a frame that a rule keeps."""

    def __init__(self, base: Partitioned, rule: RowFilter) -> None:
        self._base, self._rule = base, rule
        self.names, self.untyped, self.rules = base.names, base.untyped, (*base.rules, rule)

    @property
    def whole(self) -> Partitioned:
        return self._base.whole if isinstance(self._base, PartitionedSubset) else self._base

    def in_fixed_order(self) -> Partitioned:
        base = self._base.in_fixed_order()
        return self if base is self._base else PartitionedSubset(base, self._rule)

    def template(self, columns: Mapping[str, str]) -> Any:
        return self.whole.template(columns)

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        kinds, tests = self._prepared
        table = self.whole.read({**{name: name for name in kinds}, **columns}, expect)
        assert isinstance(table.store, RemoteRows)
        run, kept = table.store.run, partial(_kept, tests, list(columns))

        def run_on_kept(work: Callable[[Iterable[Batch]], Any], merge: Any) -> Any:
            return run(lambda batches: work(kept(batches)), merge)

        fields = {name: table.fields[name] for name in columns}
        notes = (*table.notes, *(rule.note for rule in self.rules))
        store = RemoteRows(run_on_kept)
        return replace(table, fields=fields, store=store, notes=notes, superset=table)

    def extend(
        self,
        columns: Mapping[str, str],
        expect: Mapping[str, Kind],
        compute: Compute,
        added: Mapping[str, type],
    ) -> Any:
        kinds, tests = self._prepared

        def compute_on_kept(table: Table) -> dict[str, Array]:
            rows = concatenate(list(table.local.batches()))
            values: dict[str, Array] = {name: np.full(len(rows), None) for name in added}
            values[_KEPT] = np.zeros(len(rows), bool)
            for batch in _kept(tests, columns, [rows]):
                indices = batch.row_numbers() - rows.rows[0]
                fields = {name: table.fields[name] for name in columns}
                for name, own in compute(table_of(batch, fields)).items():
                    values[name][indices] = own
                values[_KEPT][indices] = True
            return values

        read = {**{name: name for name in kinds}, **columns}
        flagged = {**added, _KEPT: bool}
        frame = self.whole.extend(read, {**kinds, **expect}, compute_on_kept, flagged)
        return self.whole.only_flagged(frame, _KEPT)

    @cached_property
    def _prepared(self) -> tuple[dict[str, Kind], list[Keep]]:
        """The kinds of the columns that the filters read, and the test of each filter."""
        base, rule = self._base, self._rule
        kinds, tests = base._prepared if isinstance(base, PartitionedSubset) else ({}, [])
        with base.open(rule.uses) as opened:
            table, keep = rule.prepare(opened)
            assert isinstance(table.store, RemoteRows)
            if not table.store.run(
                lambda batches: any(keep(batch).any() for batch in batches),
                lambda left, right: left or right,
            ):
                raise NoRowsError(rule.if_empty)
        return kinds | {name: field.kind for name, field in table.fields.items()}, [*tests, keep]


def _kept(
    tests: Sequence[Keep], names: Collection[str], batches: Iterable[Batch]
) -> Iterator[Batch]:
    """Yield the columns `names` of the rows that pass every test, where there are any."""
    for batch in batches:
        for keep in tests:
            batch = batch[keep(batch)] if len(batch) else batch
        if len(batch):
            yield Batch({name: batch.columns[name] for name in names}, batch.rows)
