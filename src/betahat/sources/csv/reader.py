"""Text files as a source.

Each column is converted to the type that the first chunk suggests, while evidence is gathered from
every chunk. In the rare case that all the evidence favours another type, the text is parsed again.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, repeat
from typing import TypeVar

import numpy as np
import pyarrow as pa

from betahat.base import limits, tuning
from betahat.base.errors import DataError, counted, listing
from betahat.base.progress import track
from betahat.base.workers import in_parallel, worker_count
from betahat.sources.batch import Column, Convention, Field, Kind, Use
from betahat.sources.csv import column_types
from betahat.sources.csv.cells import FileChunk, TextFile, split
from betahat.sources.csv.column_types import TextColumn, final_type
from betahat.sources.csv.evidence import (
    DECIMAL_MARKS,
    THOUSANDS,
    Evidence,
    Examined,
    examine_dates,
    examine_floats,
    examine_ids,
    examine_text,
)
from betahat.sources.csv.footer import Totals, refuse_subtotals
from betahat.sources.csv.lines import block_bytes
from betahat.sources.csv.missing import MISSING, NO_NUMBER, MissingCodes, is_no_number
from betahat.sources.files.paths import ENCODING
from betahat.sources.files.spool import Spool, closing_on_error
from betahat.sources.table import NoRowsError, Source, Table

T = TypeVar("T")

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?P<utc>Z)?)?")
_NUMBERED = re.compile(r"(?i)column[1-9]\d*")


@dataclass(eq=False)
class _Parse:
    """The outcome of parsing every chunk once."""

    columns: dict[str, TextColumn]
    readings: dict[str, str]
    spool: Spool = field(default_factory=Spool)
    totals: Totals = field(default_factory=Totals)
    notes: list[str] = field(default_factory=list)
    n_rows: int = 0
    decimal: str | None = None  # the mark, if the file or the model settles it
    complete: bool = True  # false once a chunk does not allow a column's reading


class TextSource(Source):
    """One table in one or more text files."""

    loose_names = True
    _enough_rows = np.inf

    def __init__(self, files: Sequence[TextFile], notes: Sequence[str]) -> None:
        self._set_files(files, notes)
        self._as_text = {self.resolve(name) for name in self._options.text}
        self._uses: Mapping[str, Use] = {}
        self._fitted_decimal: str | None = None  # of the file that a model was fitted on

    def _set_files(self, files: Sequence[TextFile], notes: Sequence[str]) -> None:
        self._files, self._notes = files, notes
        self._layout, self._options = files[0].layout, files[0].options
        self._missing = MissingCodes.of(self._options.missing, self._layout.decimal)
        self.names, written = self._layout.names, "".join(self._layout.names)
        is_legible = self._layout.from_sheet or (written.isascii() and written.isprintable())
        doubts = self._layout.doubt, "" if is_legible else ENCODING
        self.naming_doubt = " ".join(filter(None, doubts))
        with suppress(AttributeError):
            del self.name_indices  # cached for the names before
        self.hidden = [self.names[index] for index in self._layout.unnamed]
        self._indices: dict[TextFile, list[int]] = {}

    def facts(self) -> list[tuple[str, str]]:
        separator = [] if self._layout.from_sheet else [("Separator", repr(self._layout.separator))]
        return [*super().facts(), *separator]

    def find(self, name: str) -> list[str]:
        # Asking for column1 means that the file has no header, if its first line could be a row.
        doubtful = self._layout.doubt or self._layout.commented
        if doubtful and _NUMBERED.fullmatch(name) and not super().find(name):
            note = "The first line is read as a row, so the columns are named by their places."
            self._set_files([file.without_header() for file in self._files], [*self._notes, note])
        return super().find(name)

    def for_model(self, uses: Mapping[str, Use]) -> Source:
        options, layout = self._options, self._layout
        conventions = [use.convention for use in uses.values() if use.convention]
        source = copy(self)
        if options.missing is None:
            missing = next((c.missing for c in conventions if c.missing is not None), None)
            options, source._uses = replace(options, missing=missing), uses
        else:
            source._uses = {
                name: use._replace(levels=[x for x in use.levels if x not in options.missing])
                for name, use in uses.items()
            }
        alike = (c for c in conventions if c.separator == layout.separator or len(self.names) == 1)
        decimal = next((c.decimal for c in alike if c.decimal in DECIMAL_MARKS), None)
        files = [replace(file, options=options) for file in self._files]
        if decimal and not options.decimal and not layout.from_sheet:
            source._fitted_decimal = decimal  # which the columns in use may yet disprove
            likely = partial(replace, decimal=decimal, decimal_is_sure=False)
            files = [replace(file, layout=likely(file.layout)) for file in files]
        source._set_files(files, self._notes)
        return source

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        return self._read(columns, expect, strict=True)

    def typed_originals(
        self, used: Mapping[str, Field] | None = None, n_rows: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        from betahat.sources.csv.typed_cells import convertible, with_converted
        from betahat.sources.originals import distinct_names, renamed

        names = distinct_names(self.names)
        chosen = [name for name in self.names if len(self.name_indices[name]) == 1]
        if used is not None:
            numbers = {own for n, f in used.items() if f.kind == "number" for own in self.find(n)}
            chosen = convertible((renamed(x, names) for x in self.originals()), chosen, numbers)
        source = copy(self)
        source._enough_rows = np.inf if n_rows is None else max(n_rows, limits.HEAD_TYPED_ROWS)
        # A column that would be refused is taken as text.
        with source._read({name: name for name in chosen}, {}, strict=False) as table:
            yield from with_converted(self.originals(), names, table, only_numbers=used is not None)

    def originals(self) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([(name, pa.string()) for name in self._layout.header])

        def cut(piece: FileChunk) -> tuple[FileChunk, tuple[pa.Table, int] | None]:
            indices = self._indices[piece.text]
            return piece, split(piece.chunk, piece.text.layout, indices, text=pa.string())

        # Text that is kept whole takes more memory, so these blocks do not grow with the file.
        sizes = [block_bytes(file.layout.sample) for file in self._files]
        n_rows = 0
        for piece, cells in _in_parallel(cut, self._chunks([], sizes)):
            if cells is None:
                raise replace(piece, rows_before=n_rows).ragged_error()
            n_rows += cells[0].num_rows
            yield from pa.table(cells[0].columns, schema=schema).to_batches(
                tuning.CSV_BATCH_CELLS // len(schema) + 1
            )
        if not n_rows:
            raise self._no_rows()

    def _chunks(self, notes: list[str], sizes: Sequence[int]) -> Iterator[FileChunk]:
        self._indices = self._indices or {file: self._indices_in(file) for file in self._files}
        return chain.from_iterable(map(TextFile.chunks, self._files, repeat(notes), sizes))

    def _indices_in(self, file: TextFile) -> list[int]:
        """Find each of the first file's columns in a file."""
        own = file.layout.names
        if own == self.names:
            return list(range(len(own)))
        known = [(Source.find(self, name) or [name])[0] for name in own]
        if sorted(known) != sorted(self.names) or len(set(known)) < len(known):
            repeated = [name for name, count in Counter(known).items() if count > 1]
            raise DataError(
                f"{file.file.name} and {self._files[0].file.name} differ in the columns "
                f"{listing(sorted(set(known) ^ set(self.names)) or repeated or known)}. "
                f"Give files that have the same columns. {self.naming_doubt}".strip()
            )
        return [known.index(name) for name in self.names]

    def _read(self, columns: Mapping[str, str], expect: Mapping[str, Kind], strict: bool) -> Table:
        if strict and self._options.footer != 0:
            refuse_subtotals(self._layout, self._files[0].file.name)
        kinds: dict[str, Kind] = {n: "text" for n, own in columns.items() if own in self._as_text}
        kinds |= expect
        readings: dict[str, str] = {}
        typed = list(columns)
        while True:
            parsed = self._parse(columns, kinds, readings, typed)
            with closing_on_error(parsed.spool.close):
                readings = self._choose_readings(parsed, kinds, strict)
            if readings == parsed.readings and parsed.complete:
                break
            parsed.spool.close()
            # All but settled numbers are now parsed as text, so that their evidence is final.
            mark = self._layout.decimal if self._layout.decimal_is_sure else None
            typed = [name for name in typed if readings[name] == mark]
        of_file = Convention(self._options.missing)
        if parsed.decimal and not self._layout.from_sheet:
            of_file = replace(of_file, decimal=parsed.decimal, separator=self._layout.separator)
        types = {n: final_type(parsed.columns[n], readings[n], of_file) for n in columns}
        parts = parsed.spool.parts(lambda part: {n: types[n].apply(part[n]) for n in types})
        notes = [*self._notes, *filter(None, [self._layout.doubt]), *parsed.notes]
        for name, column in parsed.columns.items():
            notes += column_types.reading_notes(column, readings[name])
        fields = {name: own.field for name, own in types.items()}
        return Table(fields, parts, parsed.spool.close, notes=tuple(dict.fromkeys(notes)))

    def _choose_readings(
        self, parsed: _Parse, kinds: dict[str, Kind], strict: bool
    ) -> dict[str, str]:
        """Choose each column's reading. Unless `strict`, one in error joins `kinds` as text."""
        if not parsed.n_rows:
            raise self._no_rows()
        if strict and parsed.complete and self._options.footer is None:
            parsed.totals.refuse_if_at_an_end(self._files[0].file.name, self._files[-1].file.name)
        valued = (column for column in parsed.columns.values() if not column.use.as_labels)
        proven = {column_types.proven_mark(column.evidence) for column in valued} - {None}
        if self._layout.decimal_is_sure:
            proven = {self._layout.decimal}
        proven = proven or {self._fitted_decimal}
        decimal = parsed.decimal = next(iter(proven)) if len(proven) == 1 else None
        readings = {}
        for name, column in parsed.columns.items():
            column = replace(column, decimal=decimal or column.decimal)
            readings[name] = column_types.likeliest_reading(column)
            if error := column_types.reading_error(column, readings[name], decimal is not None):
                if strict:
                    raise error
                readings[name] = kinds[name] = "text"
        return readings

    def _no_rows(self) -> DataError:
        return NoRowsError(f"{self._files[0].file.name} has a header but no rows.")

    def _parse(
        self,
        columns: Mapping[str, str],
        kinds: Mapping[str, Kind],
        readings: Mapping[str, str],
        typed: Sequence[str],
    ) -> _Parse:
        """Parse every chunk once. Arrow may itself convert the columns that are `typed`."""
        of_file = self._options, self._layout.decimal, self._layout.from_sheet
        uses = {name: self._uses.get(name, Use()) for name in columns}
        blank = {n: TextColumn(n, Evidence(), kinds.get(n), uses[n], *of_file) for n in columns}
        parsed = _Parse(blank, dict(readings))
        indices = {name: self.name_indices[own][0] for name, own in columns.items()}
        types = {name: self._plain_type(indices[name], kinds.get(name)) for name in typed}
        plain = {name: dtype for name, dtype in types.items() if dtype}
        # Arrow would read 007 as 7, so labels that look like numbers are parsed as strings.
        plain |= {n: pa.string() for n in plain if uses[n].as_labels and plain[n] == pa.float64()}
        to_the_end = self._enough_rows == np.inf
        sizes = [block_bytes(f.layout.sample, f.n_bytes if to_the_end else 0) for f in self._files]
        n_chunks = sum(f.n_bytes // size + 1 for f, size in zip(self._files, sizes, strict=True))
        examine = partial(self._examine, indices, plain)
        results = _in_parallel(examine, self._chunks(parsed.notes, sizes))
        n_empty = 0
        with closing_on_error(parsed.spool.close):
            for piece, examined in track(results, n_chunks, "Reading"):
                piece.rows_before = parsed.n_rows
                if piece.n_rows is None:
                    raise piece.ragged_error()
                n_empty, piece.held = n_empty + piece.n_empty, None
                if piece.n_rows:
                    _add_chunk(parsed, examined, piece.n_rows)
                if parsed.n_rows >= self._enough_rows:
                    break
        if n_empty:
            parsed.notes.append(f"Skipped {counted(n_empty, 'empty row')}.")
        return parsed

    def _plain_type(self, index: int, kind: Kind | None) -> pa.DataType | None:
        """Find a type to which Arrow itself can convert the first rows of a column, if any."""
        cells = {row[index] for row in self._layout.sample[:50]}
        cells -= self._missing.spellings
        filled = {cell for cell in cells if not is_no_number(cell)} or cells
        number = re.compile(rf"[-+]?\d*[{self._layout.decimal}]?\d+(?:[eE][-+]?\d+)?")
        if kind in (None, "number") and all(map(number.fullmatch, filled)):
            may_group = all(any(re.match(clue, cell) for cell in filled) for clue in THOUSANDS)
            return None if may_group and not self._layout.decimal_is_sure else pa.float64()
        dates = [date for date in map(_ISO_DATE.fullmatch, filled) if date]
        if kind in (None, "date") and dates and len(dates) == len(filled):
            return pa.timestamp("us", "UTC" if dates[0]["utc"] else None)
        return None

    def _examine(
        self, indices: Mapping[str, int], plain: Mapping[str, pa.DataType], piece: FileChunk
    ) -> tuple[FileChunk, dict[str, Examined]]:
        layout = piece.text.layout
        own = {name: self._indices[piece.text][index] for name, index in indices.items()}
        if layout.decimal != self._layout.decimal:
            plain = {}
        # Two names may stand for one column, which is then parsed the way that suits both.
        as_text = {own[name] for name in own if name not in plain}
        typed = {own[name]: dtype for name, dtype in plain.items() if own[name] not in as_text}
        absent = self._missing.spellings | MISSING | NO_NUMBER
        cells = split(piece.chunk, layout, list(own.values()), typed, absent)
        if cells is None:
            return piece, {}
        table, piece.n_empty = cells
        piece.n_rows = table.num_rows
        found = self._examine_table(table, own, piece) if table.num_rows else {}
        examined = {name: each for name, each in found.items() if each}
        if unsettled := found.keys() - examined.keys():
            rest = {name: dtype for name, dtype in plain.items() if name not in unsettled}
            return self._examine(indices, rest, piece)
        return piece, examined

    def _examine_table(
        self, table: pa.Table, indices: Mapping[str, int], piece: FileChunk
    ) -> dict[str, Examined | None]:
        """Examine columns as Arrow parsed them. None if one must be parsed again, as text."""
        mark, missing = self._layout.decimal, self._missing
        types = dict(zip(table.column_names, table.schema.types, strict=True))
        found: dict[str, Examined | None] = dict.fromkeys(indices)
        floats = {}
        for name, index in indices.items():
            if types[str(index)] == pa.float64():
                floats[name] = str(index)
                continue
            cells = table.column(str(index)).chunk(0)
            if pa.types.is_timestamp(cells.type):
                found[name] = examine_dates(cells, piece)
            elif cells.type == pa.string():
                found[name] = examine_ids(cells, missing, mark, piece)
            else:
                found[name] = examine_text(cells, missing, self._uses.get(name, Use()), piece)
        if floats:
            stack = table.select(list(floats.values())).to_tensor(null_to_nan=True, row_major=False)
            columns = missing.blanked(stack.to_numpy().T)
            found.update(zip(floats, examine_floats(columns, mark, piece), strict=True))
        return found


def _add_chunk(parsed: _Parse, examined: Mapping[str, Examined], n_rows: int) -> None:
    """Add one chunk's evidence, and its values under the readings in use."""
    columns: dict[str, Column] = {}
    for name, (evidence, readings) in examined.items():
        column = parsed.columns[name]
        column.evidence.add(evidence)
        if name not in parsed.readings:
            parsed.readings[name] = column_types.likeliest_reading(column)
        if parsed.readings[name] in readings:
            columns[name] = readings[parsed.readings[name]]
        else:
            parsed.complete = False
    parsed.n_rows += n_rows
    if parsed.complete:
        parsed.spool.add(columns, n_rows)
        parsed.totals.add({n: c for n, c in columns.items() if isinstance(c, np.ndarray)})


def _in_parallel(work: Callable[[FileChunk], T], pieces: Iterable[FileChunk]) -> Iterator[T]:
    """Map in order with a few pieces in flight. A lone piece needs no threads."""
    pieces = iter(pieces)
    first = list(islice(pieces, 2))
    if len(first) < 2:
        yield from map(work, first)
        return
    tasks = (partial(work, piece) for piece in chain(first, pieces))
    # The caller both reads and parses, so two spare pieces keep the other threads busy meanwhile.
    yield from in_parallel(tasks, min(worker_count() + 2, tuning.CSV_THREADS))
