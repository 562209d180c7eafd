"""The two stages of reading: a `Source` knows its column names, and a `Table` yields their rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from betahat.base.arrays import Array, Bools
from betahat.base.display import Summary
from betahat.base.errors import DataError, listing, require_count, suggestion
from betahat.sources.batch import Batch, Field, Kind, Use

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

Keep: TypeAlias = Callable[[Batch], Bools]

_SHOWN_COLUMNS = 20


class NoRowsError(DataError):
    """The data has no rows, or a filter keeps none."""


@dataclass(frozen=True, eq=False)
class LocalRows:
    """Rows on this machine, in consecutive parts. Any thread may call a loader."""

    loaders: Sequence[Callable[[], Batch]]
    n_rows: int
    in_memory: bool  # loading costs nothing

    @classmethod
    def of(cls, batches: Iterable[Batch], n_rows: int) -> "LocalRows":
        """Hold batches in memory."""
        return cls([partial(Batch, batch.columns, batch.rows) for batch in batches], n_rows, True)

    def batches(self) -> Iterator[Batch]:
        """Load the parts one by one."""
        return (load() for load in self.loaders)

    def map(self, change: Callable[[Batch], Batch]) -> "LocalRows":
        """Apply a change to each part whenever it is loaded."""
        return replace(self, loaders=[partial(_changed, change, load) for load in self.loaders])


def _changed(change: Callable[[Batch], Batch], load: Callable[[], Batch]) -> Batch:
    return change(load())


@dataclass(frozen=True, eq=False)
class RemoteRows:
    """Rows on a Dask or Spark cluster.

    `run(work, merge)` calls `work` on the batches of each partition, on its worker, and merges the
    results in partition order. A `BetahatError` raised on a worker is raised again here.
    """

    run: Callable[[Callable[[Iterable[Batch]], Any], Callable[[Any, Any], Any]], Any]

    @property
    def n_rows(self) -> int:
        """The number of rows, which takes a job."""
        count = self.run(lambda rows: sum(map(len, rows)), lambda a, b: (a or 0) + (b or 0))
        return int(count or 0)


@dataclass(frozen=True, eq=False)
class RowFilter:
    """A filter on rows, from `where=` or from `split`."""

    uses: Mapping[str, Use]  # the columns that it reads
    # Takes a table of those columns. Returns it with any conversions made, and the test of a batch.
    prepare: Callable[["Table"], tuple["Table", Keep]]
    rows: str  # which it keeps, in words that can follow "Used"
    if_empty: str  # the error message if no row passes

    @property
    def note(self) -> str:
        """What a summary says of it."""
        return f"Used {self.rows}."


def _nothing() -> None:
    pass


class Source:
    """Data whose column names are known, and whose rows are read on request.

    `source` and `split` return these. Printing one reads no rows, and `len` counts them.
    """

    names: Sequence[str]
    # Where the rows come from, in a few words.
    origin: str = "a table in memory"
    # Columns that `.` leaves out, such as an unnamed one of row numbers.
    hidden: Sequence[str] = ()
    # Whether a name may differ from the header in letter case and spacing, as people type them.
    loose_names: bool = False
    # Whether the rows are on a cluster, from which only summaries may come.
    remote: bool = False
    # Added to the error for an unknown column: why the header may have been misread.
    naming_doubt: str = ""
    # The filters that chose these rows from `whole`, in order.
    rules: tuple[RowFilter, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self.names)

    def head(self, n: int = 5) -> "pl.DataFrame":
        """Return the first `n` rows, as a Polars frame."""
        from betahat.sources.originals import polars_frame

        require_count("n", n, least=0)
        return polars_frame(self.typed_originals(n_rows=n), n)

    def to_polars(self) -> "pl.DataFrame":
        """Load every row into memory, even from a cluster.

        A text file's columns have the types that a model would give them. One that a model would
        refuse stays text.
        """
        import polars as pl

        from betahat.sources.originals import polars_frame, with_level_order

        frame = polars_frame(self.typed_originals())
        single = (name for name in self.names if len(self.find(name)) == 1)
        if not (coded := [name for name in single if frame[name].dtype == pl.Categorical]):
            return frame
        with self.open(coded) as table:
            return with_level_order(frame, table.fields)

    def __len__(self) -> int:
        try:
            with self.open([]) as table:
                assert not table.steps  # which only the engine's passes apply
                return table.store.n_rows
        except NoRowsError:
            return 0

    def __bool__(self) -> bool:
        return True  # or Python would count the rows to find out

    def facts(self) -> list[tuple[str, str]]:
        """Say where the rows come from and which are kept, without reading any."""
        if not self.rules:
            return [("From", self.origin)]
        return [*self.whole.facts(), ("Rows", "; of those, ".join(r.rows for r in self.rules))]

    def __repr__(self) -> str:
        title = "Source of rows, read on demand: see len(), .head() and .to_polars()"
        columns = "Columns", listing(self.names, _SHOWN_COLUMNS) or "none"
        return str(Summary(title, [*self.facts(), columns]))

    @property
    def whole(self) -> "Source":
        """The source of all the rows, of which this one may hold only some."""
        return self

    def in_fixed_order(self) -> "Source":
        """Return a source that gives these rows in the same order each time it is read."""
        return self

    def for_model(self, uses: Mapping[str, Use]) -> "Source":
        """Return a source that parses columns as a model needs them, where no option overrides."""
        return self

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> "Table":
        """Open `columns`, which maps the name that the caller uses to the name in the source."""
        raise NotImplementedError

    def open(
        self,
        columns: Iterable[str],
        expect: Mapping[str, Kind] | None = None,
        uses: Mapping[str, Use] | None = None,
    ) -> "Table":
        """Open some columns for passes, as a context manager.

        `expect` gives the kinds that a model was fitted on, and `uses` what it does with them.
        Both are for sources that have no types.
        """
        resolved = {name: self.resolve(name) for name in columns}
        return (self.for_model(uses) if uses else self).read(resolved, expect or {})

    def originals(self) -> "Iterator[pa.RecordBatch]":
        """Yield every column unconverted, with the same rows as `open` gives, in the same order.

        There is at least one batch, and all have one schema.
        """
        raise DataError("This data cannot be copied row by row. Give a data frame or a file.")

    def typed_originals(
        self, used: Mapping[str, Field] | None = None, n_rows: int | None = None
    ) -> "Iterator[pa.RecordBatch]":
        """Yield `originals` under distinct names, with a text file's cells converted.

        Given the columns that a model `used`, its numbers are converted, and any others that lose
        nothing by it. Otherwise each column is as a model would read it. `n_rows` promises that
        the caller will stop after so many.
        """
        from betahat.sources.originals import distinct_names, renamed

        if (names := distinct_names(self.names)) == list(self.names):
            return self.originals()
        return (renamed(batch, names) for batch in self.originals())

    @cached_property
    def name_indices(self) -> Mapping[str, list[int]]:
        """Where each name is in `names`, so that a wide table is not searched for each column."""
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(name, []).append(index)
        return indices

    def find(self, name: str) -> list[str]:
        """Return the columns that a user's name could mean."""
        exact = [name] * len(self.name_indices.get(name, ()))
        if exact or not self.loose_names:
            return exact
        return [known for known in self.names if _loosely(known) == _loosely(name)]

    def resolve(self, name: str) -> str:
        """Return the source's own name for a column, or refuse."""
        if not isinstance(name, str):
            raise DataError(f"Give a column by its name, not as a {type(name).__name__}.")
        matches = self.find(name)
        if len(matches) > 1:
            raise DataError(f"The data has duplicate columns named {name!r}. Rename or drop one.")
        if not matches:
            raise DataError(
                f"The data has no column {name!r}.{suggestion(name, self.names)} "
                f"Its columns are {listing(self.names, 12) or 'none'}. {self.naming_doubt}".strip()
            )
        return matches[0]


def _loosely(name: str) -> str:
    return " ".join(name.split()).casefold()


@dataclass(frozen=True, eq=False, repr=False)
class Table(Source):
    """Typed columns whose rows can be read many times. It is accepted wherever data is."""

    fields: Mapping[str, Field]
    store: LocalRows | RemoteRows
    close: Callable[[], None] = _nothing  # removes a spool, or releases a cluster's copy
    steps: tuple[Callable[[Batch], Batch], ...] = ()  # applied to each batch as it is read
    notes: tuple[str, ...] = ()  # what the reader skipped or decided, for the summary
    hidden: Sequence[str] = ()
    superset: "Table | None" = None  # the same columns before any `RowFilter`

    @property
    def names(self) -> Sequence[str]:  # type: ignore[override]
        return list(self.fields)

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return isinstance(self.store, RemoteRows)

    @property
    def local(self) -> LocalRows:
        """The store of a table that is known to be on this machine."""
        assert isinstance(self.store, LocalRows)
        return self.store

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> "Table":
        # Whoever opened this table closes it.
        return replace(self, close=_nothing)

    def then(self, step: Callable[[Batch], Batch], **added: Field) -> "Table":
        """Return a view whose batches go through `step`, which may add the columns `added`."""
        fields = {**self.fields, **added}
        return replace(self, fields=fields, steps=(*self.steps, step), close=_nothing)

    def with_numbers(self, name: str, compute: Callable[[Batch], Array]) -> "Table":
        """Return a view with one more column, whose numbers are computed from each batch."""

        def added(batch: Batch) -> Batch:
            return Batch({**batch.columns, name: compute(batch)}, batch.rows)

        return self.then(added, **{name: Field("number")})

    def where(self, keep: Callable[[Batch], Bools]) -> "Table":
        """Return a view of the rows that `keep` marks. They keep their numbers."""
        return self.then(lambda batch: batch[keep(batch)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def table_of(batch: Batch, fields: Mapping[str, Field]) -> Table:
    """Make a table of rows that are already in memory."""
    return Table(fields, LocalRows([lambda: batch], len(batch), in_memory=True))
