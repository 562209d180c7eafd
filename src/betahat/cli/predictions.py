"""Stream a source's rows, with predictions added, to CSV or Parquet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import IO, TypeAlias

import numpy as np
import polars as pl
import pyarrow as pa

from betahat import engine
from betahat.base.arrays import Floats, Ints
from betahat.base.display import printable
from betahat.base.errors import DataError, collecting_warnings, counted, listing, warn
from betahat.base.notes import unsaid
from betahat.cli import output
from betahat.design import Block, Scorer, Unseen
from betahat.design.missing.complete_cases import either
from betahat.design.predict import require_unseen
from betahat.design.reader import open_for
from betahat.design.unseen import require_known_groups
from betahat.formula import columns_of
from betahat.results.augment import Augmenter
from betahat.results.back_transform import is_transformed, original_columns
from betahat.results.model import Columns, Model, has_classes
from betahat.results.reasons import Reasons
from betahat.sources import Batch, Source, Table
from betahat.sources.originals import as_series, side_by_side
from betahat.store.destinations import PARQUET_ENDINGS

Runs: TypeAlias = Iterator[tuple[pa.RecordBatch, pl.DataFrame]]

_MOST_REASONS = 8
_LIKE_A_FORMULA = r"^[\s\x00-\x1f\x{feff}]*[-=+@＝＋－＠]|^[\t\r]"  # noqa: RUF001
_SIGNED_NUMBER = r"^\s*[-+]?(?:\p{Sc}?[\d.,'’\pZ]*(?:\d[eE][-+]?\d+)?[%\p{Sc}]?|(?i:inf))\s*$"


def write_predictions(
    model: Model,
    source: Source,
    path: str,
    unseen: Unseen,
    *,
    keep: Sequence[str] | None = None,
    strict: bool = False,
    reasons: Reasons | None = None,
) -> None:
    """Write to `path` in the format its name asks for, or to stdout as CSV if it is "-".

    `keep` lists the columns to copy, by default all. With `strict`, a warning is a refusal, and
    so is a new group of a random term.
    """
    require_unseen(unseen)
    kept = None if keep is None else _kept_columns(source, keep)
    predictions = Augmenter(_columns(model, reasons), model.scorer(unseen))
    added = _named_apart(predictions, model.name, source.names if kept is None else kept)
    as_parquet = path.lower().endswith(PARQUET_ENDINGS)
    with open_for(added.base.reads, source, added.columns) as table:
        # Rows that --where leaves out were asked to be, so they are nothing to warn of.
        notes = unsaid(table.notes, [*model.notes, *(rule.note for rule in source.rules)])
        if strict:
            _require_quiet(added.scorer, table, notes)
        warn(*notes)
        scores = (values.T for values in _some_scored(added.scorer, table))
        copied = source.typed_originals(model.design.fields) if as_parquet else source.originals()
        if kept is not None:
            places = [source.name_indices[name][0] for name in kept]
            # pandas' metadata would name columns that are gone.
            copied = (batch.select(places).replace_schema_metadata() for batch in copied)
        pairs = side_by_side(copied, chain(scores, [np.empty((0, len(added.names)))]))
        runs = ((batch, _as_frame(values.T, added.names, model)) for batch, values in pairs)
        if reasons:
            runs = ((batch, reasons.named(new, added.prefix)) for batch, new in runs)
        with output.opened(path) as stream:
            if as_parquet:
                _write_parquet(runs, stream)
            else:
                _write_csv(runs, stream, "\t" if path.lower().endswith(".tsv") else ",")


def _kept_columns(source: Source, keep: Sequence[str]) -> list[str]:
    """Read `--keep`, whose commas part names unless a column has that very name."""
    parts = (name for text in keep for name in ([text] if source.find(text) else text.split(",")))
    names = (name if source.find(name) else name.strip() for name in parts)
    return list(dict.fromkeys(source.resolve(name) for name in names if name))


def _require_quiet(scorer: Scorer, table: Table, notes: Sequence[str]) -> None:
    """Score every row before any is written, and refuse if there is anything to warn of."""

    def in_known_groups(block: Block) -> Floats:
        require_known_groups(scorer.design, block.batch, "Correct it, or leave --strict out")
        return scorer.compute(block)

    with collecting_warnings() as alerts:
        for _ in _some_scored(scorer._replace(compute=in_known_groups), table):
            pass
    if found := [*notes, *alerts]:
        raise DataError(f"Nothing was written, since --strict allows no warning. {' '.join(found)}")


def _columns(model: Model, reasons: Reasons | None) -> tuple[Columns, ...]:
    """Choose the predictions. The file travels without its model, so it says what they are of."""
    groups = [model.row_columns()[0], *original_columns(model)]
    if reasons:
        groups.append(reasons.columns)
    if is_transformed(model):
        groups.append(Columns(["scale_of_fitted"], lambda block: np.zeros((1, len(block)))))
    return tuple(groups)


def _some_scored(scorer: Scorer, table: Table) -> Iterator[Floats]:
    """Yield the scores, but refuse at the last of them if every row is blank."""
    n_blank = 0
    for values in scorer.stream(table):
        n_blank += int(np.isnan(values[0]).sum())
        if n_blank == table.local.n_rows:
            raise DataError(f"No row could be scored: {_why_blank(scorer, table, n_blank)}")
        yield values


def _why_blank(scorer: Scorer, table: Table, n_rows: int) -> str:
    rule, filling = scorer.reads.scorable, scorer.design.filling
    names = [*rule.required, *(call.text for call in rule.computed)]

    def count(batch: Batch) -> Ints:
        """Count the missing values of each input or call, then the rows that have any."""
        absent = rule.absent(filling.fill(batch) if filling else batch)
        gaps = [*(absent.get(name, 0) for name in names), either(absent.values(), len(batch))]
        return np.array(list(map(np.count_nonzero, gaps)))

    *n_missing, n_incomplete = engine.reduce(table, count)  # type: ignore[misc]
    reasons = [
        f"{name!r} is missing in {counted(int(n), 'row')}"
        for name, n in sorted(zip(names, n_missing, strict=False), key=lambda pair: -pair[1])
        if n
    ][:_MOST_REASONS]
    if n_complete := n_rows - int(n_incomplete):
        rows = counted(n_complete, "row")
        factors = (v.expr for v in scorer.reads.variables if v.levels is not None)
        labelled = list(dict.fromkeys(name for expr in factors for name in columns_of(expr)))
        cause = "values that break a dependency among the training columns"
        if labelled and scorer.unseen == "missing":
            cause = f"a new level of {listing(labelled)}, or {cause}"
        reasons.append(f"{rows} had {cause}")
    return f"{'; '.join(reasons)}. Check that this is the data that the model is meant for."


def _named_apart(added: Augmenter, model_name: str, names: Sequence[str]) -> Augmenter:
    """Prefix the new columns if the data has any of their names, in any letter case."""
    taken = {name.casefold() for name in names}
    clashes = [name for name in added.names if name.casefold() in taken]
    prefixes = chain([f"{model_name}_"], (f"{model_name}{number}_" for number in count(2)))
    while any(name.casefold() in taken for name in added.names):
        added = replace(added, prefix=next(prefixes))
    if clashes:
        warn(f"The data already has {listing(clashes)}, so new names start with {added.prefix!r}.")
    return added


def _as_frame(values: Floats, names: Sequence[str], model: Model) -> pl.DataFrame:
    columns = [pl.Series(*column, nan_to_null=True) for column in zip(names, values, strict=True)]
    if has_classes(model):
        labels = pl.Series(names[0], model.classes, strict=False)
        columns[0] = labels.gather(columns[0].cast(pl.UInt32))
    if is_transformed(model):
        scale = pl.Series(names[-1], [model.design.response.expr.text])
        columns[-1] = scale.gather(columns[-1].cast(pl.UInt32))
    return pl.DataFrame(columns)


def _write_parquet(runs: Runs, stream: IO[bytes]) -> None:
    from pyarrow import parquet

    tables = (
        pa.table(
            [*batch.columns, *added.columns],
            # The metadata has pandas' index and types.
            schema=pa.schema([*batch.schema, *added.schema], batch.schema.metadata),
        )
        for batch, new in runs
        for added in [new.to_arrow()]
    )
    first = next(tables)
    try:
        with parquet.ParquetWriter(stream, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
    except pa.ArrowException as error:
        raise DataError(f"These columns cannot be written as Parquet: {error}") from None


def _write_csv(runs: Runs, stream: IO[bytes], separator: str) -> None:
    for number, (batch, new) in enumerate(runs):
        # Headings may be empty or repeated, so they travel as a row.
        headings = [*batch.schema.names, *new.columns]
        columns = [*map(_as_cells, batch.columns, batch.schema), *new]
        frames = [pl.DataFrame({str(place): column for place, column in enumerate(columns)})]
        if not number:
            frames.insert(0, pl.DataFrame([headings], orient="row"))
        for frame in frames:
            inert = frame.with_columns(_inert(pl.col(_wordy_columns(frame))))
            text = inert.write_csv(include_header=False, separator=separator)
            if stream.isatty():
                text = "\n".join(map(printable, text.split("\n")))
            _write_all(stream, text.encode())
    stream.flush()


def _write_all(stream: IO[bytes], data: bytes) -> None:
    # An unbuffered stdout may take only part of what it is given.
    view = memoryview(data)
    while view:
        view = view[stream.write(view) :]


def _as_cells(column: pa.Array, field: pa.Field) -> pl.Series:
    cells = as_series(column, field)
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        raise DataError(
            f"Column {field.name!r} holds {column.type}, which CSV cannot. "
            "Write Parquet, with --output FILE.parquet."
        )
    if cells.dtype == pl.Duration:
        return cells.dt.to_string()
    return cells.cast(pl.String) if cells.dtype in (pl.Categorical, pl.Enum) else cells


def _wordy_columns(frame: pl.DataFrame) -> list[str]:
    """Name the text columns that hold more than plain numbers, which is quick to find out."""
    numbers = frame.select(pl.col(pl.String).cast(pl.Float64, strict=False).is_finite())
    return [column.name for column in numbers if column.sum() < len(column)]


def _inert(text: pl.Expr) -> pl.Expr:
    """Put an apostrophe before text that a spreadsheet would run, and leave empty text unquoted."""
    runs = text.str.contains(_LIKE_A_FORMULA) & ~text.str.contains(_SIGNED_NUMBER)
    return pl.when(runs).then("'" + text).when(text != "").then(text).name.keep()
