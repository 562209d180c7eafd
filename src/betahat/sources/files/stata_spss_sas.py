"""Stata, SPSS and SAS files, read a chunk at a time by pyreadstat."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from betahat.base import limits, tuning
from betahat.base.errors import DataError, listing
from betahat.base.levels import Code, Label, label_text
from betahat.sources.batch import Batch, Convention, Kind, Use
from betahat.sources.files.options import Options, how_to_set
from betahat.sources.files.paths import File
from betahat.sources.files.stat_columns import (
    Coding,
    TimeUnit,
    coding_of,
    named_codes,
    time_unit_of,
)
from betahat.sources.files.streams import ArrowSource
from betahat.sources.table import Source, Table

_READERS = {
    "Stata": "read_dta",
    "SPSS": "read_sav",
    "SPSS portable": "read_por",
    "SAS": "read_sas7bdat",
    "SAS transport": "read_xport",
}
_TYPES = {
    "string": pa.string(),
    "float": pa.float32(),
    **dict.fromkeys(("int8", "int16", "int32"), pa.int64()),
}
# Asked for this encoding, pyreadstat hands over each byte as a character. Text is then decoded
# only where it is used, and by any codec that Python has.
_BYTES = "ISO-8859-1"
_UNICODE_STATA = b"<stata_dta><header><release>118"  # and later releases

_CARD = 80  # bytes in a record of a SAS transport file; the last is padded with blanks
_HEADER = re.compile(rb"HEADER RECORD\*{7}(MEMB|OBS)")


@dataclass(eq=False)
class _StatColumn:
    """A column's type and value labels, and the codes that occur in it if it has labels."""

    dtype: pa.DataType
    time_unit: TimeUnit | None
    labels: Mapping[Code, str]
    undecodable: Mapping[Code, DataError]  # the labels that cannot serve as names
    seen: set[Code] = field(default_factory=set)


class _StatFile:
    """One file, with its columns' names and its text decoded."""

    def __init__(self, file: File, form: str, encoding: str | None) -> None:
        self.file, self._form = file, form
        self._encoding = encoding or _undeclared_encoding(file, form)
        self.header = self._call(metadataonly=True)[1]
        self.names = {self._decoded(raw, "replace"): raw for raw in self.header.column_names}
        if form == "SAS transport":
            _require_one_whole_table(file, sum(self.header.variable_storage_width.values()))

    def type_of(self, name: str) -> tuple[pa.DataType, TimeUnit | None]:
        """Return how a column is stored, and what its numbers count if they are times."""
        raw = self.names[name]
        dtype = _TYPES.get(self.header.readstat_variable_types[raw], pa.float64())
        display = self.header.original_variable_types[raw] or ""
        return dtype, None if dtype == pa.string() else time_unit_of(self._form, display)

    def labels(self, name: str) -> Iterator[tuple[Code, str, DataError | None]]:
        """Yield each labelled code of a column, its label, and any refusal to decode that."""
        dtype = self.type_of(name)[0]
        for code, raw in self.header.variable_value_labels.get(self.names[name], {}).items():
            # Among numbers, a letter is one of Stata's or SAS's missing values, such as .a.
            if isinstance(code, str) == (dtype == pa.string()):
                code = self._decoded(code, "replace") if isinstance(code, str) else code
                try:
                    yield _code(code, dtype), self._decoded(raw), None
                except DataError as refusal:
                    yield _code(code, dtype), self._decoded(raw, "replace"), refusal

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
        """Yield the cells of some columns."""
        size = max(tuning.STAT_FILE_CHUNK_CELLS // max(len(names), 2), 1)
        raws = [self.names[name] for name in names]
        for start in count(0, size):
            chunk = self._call(usecols=raws, row_offset=start, row_limit=size)[0]
            n_rows = len(chunk[raws[0]])
            if n_rows:
                yield {name: self._cells(name, chunk.pop(self.names[name])) for name in names}
            if n_rows < size or start + size == self.header.number_rows:
                break

    def _cells(self, name: str, cells: list[Any]) -> list[Any]:
        # Stata's long strings have no width, and pyreadstat always takes them for UTF-8.
        has_width = self.header.variable_storage_width[self.names[name]]
        if not (self._encoding and has_width and self.type_of(name)[0] == pa.string()):
            return cells
        texts = {cell: cell and self._decoded(cell) for cell in set(cells)}
        return list(map(texts.__getitem__, cells))

    def _decoded(self, raw: str, errors: str = "strict") -> str:
        try:
            return raw.encode(_BYTES).decode(self._encoding, errors) if self._encoding else raw
        except UnicodeError:
            raise self._wrong_encoding() from None

    def _wrong_encoding(self) -> DataError:
        other = "utf-8" if self._encoding == "cp1252" else "cp1252"
        return DataError(
            f"{self.file.name} has text that is not in {self._encoding or 'its stated encoding'}. "
            f"Name the right one, as in {how_to_set('encoding', other)}."
        )

    def _call(self, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        file = self.file
        try:
            import pyreadstat
        except ImportError:
            raise DataError(
                f"{file.name} is a {self._form} file, and reading it needs the stats extra: "
                'pip install "betahat[stats]".'
            ) from None
        if self._encoding:
            options["encoding"] = _BYTES
        read = partial(getattr(pyreadstat, _READERS[self._form]), disable_datetime_conversion=True)
        errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError
        with file.watched(*errors), file.open() as stream:
            try:
                values, header = read(file.path or stream, output_format="dict", **options)
            except errors as error:
                if isinstance(error, UnicodeError) or "encoding" in str(error):
                    raise self._wrong_encoding() from None
                raise
        return values, header


def _undeclared_encoding(file: File, form: str) -> str | None:
    """Give the usual encoding of a format whose files do not state theirs."""
    if form == "Stata":
        with file.open() as stream:
            start = stream.read(len(_UNICODE_STATA))
        return None if start.startswith(b"<") and start >= _UNICODE_STATA else "cp1252"
    return "utf-8" if form == "SAS transport" else None


class StatFiles(Source):
    """One table in one or more files of a statistics package."""

    loose_names = True

    def __init__(self, files: Sequence[File], form: str, options: Options) -> None:
        self._readers = [_StatFile(file, form, options.encoding) for file in files]
        self._options, self.names = options, list(self._readers[0].names)
        for file, reader in zip(files, self._readers, strict=True):
            if differing := set(reader.names) ^ set(self.names):
                raise DataError(
                    f"{file.name} and {files[0].name} differ in the columns "
                    f"{listing(sorted(differing))}. Give files that have the same columns."
                )
        self._as_text = set(map(self.resolve, options.text))
        self._columns: dict[str, _StatColumn] = {}

    def for_model(self, uses: Mapping[str, Use]) -> Source:
        # New rows have the missing codes that were given for the model's, unless told otherwise.
        before = (use.convention.missing for use in uses.values() if use.convention)
        source = copy(self)
        if self._options.missing is None:
            source._options = replace(self._options, missing=next(before, None))
        return source

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        # One column is needed even to count rows.
        kinds = {own: expect.get(name) for name, own in columns.items()} or {self.names[0]: None}
        codings = self._codings(kinds)
        table = self._as_arrow(codings).read(columns, expect)
        fields, notes, first = dict(table.fields), [], self._readers[0]
        labelled: dict[str, dict[Label, Label]] = {}
        for name, own in columns.items():
            levels, missing = codings[own].levels, codings[own].missing
            if levels and fields[name].kind == "text":
                labelled[name] = {level: level for level in levels.values()}
                fields[name] = replace(
                    fields[name],
                    declared=tuple(levels.values()),
                    ordered=first.header.variable_measure.get(first.names[own]) == "ordinal",
                    numbered=self._columns[own].dtype != pa.string(),
                )
            elif fields[name].kind == "number":
                labels = self._columns[own].labels
                named = tuple(named_codes(sorted(labels), labels).values())
                no_answers = tuple(float(code) for code in missing if code in labels)
                fields[name] = replace(fields[name], value_labels=named, no_answers=no_answers)
            if self._options.missing is not None:
                fields[name] = replace(fields[name], convention=Convention(self._options.missing))
            elif missing:
                codes = ", ".join(f"{label_text(code)} ({text})" for code, text in missing.items())
                notes.append(f"Read as missing in {name!r}: {codes}.")

        def with_codes(batch: Batch) -> Batch:
            """Give labels back their codes, which Arrow does not carry."""
            columns = dict(batch.columns)
            for name, known in labelled.items():
                text = batch.labels(name)
                columns[name] = text.renamed(map(known.__getitem__, text.labels))
            return Batch(columns, batch.rows)

        return replace(table, fields=fields, store=table.local.map(with_codes), notes=tuple(notes))

    def originals(self) -> Iterator[pa.RecordBatch]:
        codings = self._codings(dict.fromkeys(self.names))
        units = {name: self._columns[name].time_unit for name in self.names}
        dates = {name: unit for name, unit in units.items() if unit and unit.shows_dates}
        for chunk in self._chunks(list(dates)):  # a date may hide a time of day
            dates = {name: own for name, own in dates.items() if own.are_whole_days(chunk[name])}
        return self._as_arrow(codings, dates).originals()

    def _codings(self, kinds: Mapping[str, Kind | None]) -> dict[str, Coding]:
        """Choose how to read each column, as the kind that a model expects if there is one."""
        self._load_metadata([name for name in kinds if name not in self._columns])
        codings = {}
        for name, kind in kinds.items():
            column = self._columns[name]
            as_levels = None if kind is None else kind == "text"
            if name in self._as_text or column.dtype == pa.string():
                as_levels = True
            if not self._is_coded(name, column):
                as_levels = False
            if as_levels and len(column.seen) > limits.STAT_FILE_LEVELS:
                raise DataError(
                    f"{name!r} has more than {limits.STAT_FILE_LEVELS:,} levels. Leave it out."
                )
            missing = _stated_codes(self._options.missing, column)
            codings[name] = coding_of(column.labels, column.seen, as_levels, missing)
            for code in column.seen.intersection(column.undecodable, codings[name].levels or ()):
                raise column.undecodable[code]
        return codings

    def _is_coded(self, name: str, column: _StatColumn) -> bool:
        as_text = name in self._as_text and column.dtype != pa.string()
        return not column.time_unit and (bool(column.labels) or as_text)

    def _load_metadata(self, names: Sequence[str]) -> None:
        """Describe columns, and read those with labels to find the codes in use."""
        columns = {name: self._described(name) for name in names}
        for chunk in self._chunks([n for n, c in columns.items() if self._is_coded(n, c)]):
            for name, cells in chunk.items():
                column = columns[name]
                if len(column.seen) <= limits.STAT_FILE_LEVELS:
                    column.seen.update(_code(x, column.dtype) for x in set(cells) if _is_value(x))
        self._columns |= columns

    def _described(self, name: str) -> _StatColumn:
        """Gather a column's type and value labels, refusing files that disagree on them."""
        dtype, time_unit = self._readers[0].type_of(name)
        labels: dict[Code, str] = {}
        undecodable = {}
        for reader in self._readers:
            own_type, own_unit = reader.type_of(name)
            alike = (own_type == pa.string()) == (dtype == pa.string()) and own_unit == time_unit
            for code, label, refusal in reader.labels(name):
                alike &= labels.setdefault(code, label) == label
                if refusal:
                    undecodable[code] = refusal
            if not alike:
                raise DataError(
                    f"Column {name!r} has another type or other value labels in "
                    f"{reader.file.name} than in the files before it. Save them alike."
                )
            dtype = dtype if own_type == dtype else pa.float64()
        return _StatColumn(dtype, time_unit, labels, undecodable)

    def _as_arrow(self, codings: Mapping[str, Coding], dates: Iterable[str] = ()) -> ArrowSource:
        names = list(codings)

        def converted(name: str, cells: list[Any]) -> pa.Array:
            column = self._columns[name]
            if not column.time_unit:
                return _converted(column.dtype, codings[name], cells)
            times = column.time_unit.times(cells, name)
            return times.cast(pa.date32()) if name in dates else times

        def scan(indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
            wanted = [names[index] for index in indices]
            for chunk in self._chunks(wanted):
                yield pa.record_batch({name: converted(name, chunk.pop(name)) for name in wanted})

        return ArrowSource(pa.schema({name: converted(name, []).type for name in names}), scan)

    def _chunks(self, names: Sequence[str]) -> Iterator[dict[str, list[Any]]]:
        return (chunk for reader in self._readers if names for chunk in reader.chunks(names))


def _is_value(cell: Any) -> bool:
    return cell is not None and cell == cell and cell != ""


def _code(cell: Code, dtype: pa.DataType) -> Code:
    """Write a code as it was typed: 2 for 2.0, and 0.1 for the float32 nearest to that."""
    if not isinstance(cell, float):
        return cell
    if cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return float(str(np.float32(cell))) if dtype == pa.float32() else cell


def _stated_codes(spellings: Sequence[str] | None, column: _StatColumn) -> list[Code] | None:
    """Turn the option `missing` into the codes that a column could hold."""
    if spellings is None or column.dtype == pa.string():
        return None if spellings is None else list(spellings)
    codes: list[Code] = []
    for spelling in spellings:
        with suppress(ValueError):
            codes.append(float(spelling))
    return codes


def _converted(dtype: pa.DataType, coding: Coding, cells: list[Any]) -> pa.Array:
    """Make a column of cells. These packages write missing text as empty."""
    values = pa.array(cells, dtype, from_pandas=True)
    comparable = values.cast(pa.float64()) if dtype == pa.int64() else values

    def listed(codes: Iterable[Code]) -> pa.Array:
        given = [code if isinstance(code, str) else float(code) for code in codes]
        return pa.array(given, comparable.type)

    if missing := [*coding.missing, ""] if dtype == pa.string() else list(coding.missing):
        is_missing = compute.is_in(comparable, listed(missing))
        values, comparable = (compute.if_else(is_missing, None, x) for x in (values, comparable))
    if coding.levels is None:
        return values
    names = pa.array(list(map(str, coding.levels.values())), pa.string())
    return pa.DictionaryArray.from_arrays(
        compute.index_in(comparable, listed(coding.levels)), names
    )


def _require_one_whole_table(file: File, row_bytes: int) -> None:
    """Refuse a SAS transport file that has a second table, or is truncated.

    The format states neither count, so a second table would be read as rows of the first.
    """
    size = n_tables = first_row = 0
    end = b""
    with file.open() as stream:
        while cards := stream.read(_CARD << 16):
            for found in (x for x in _HEADER.finditer(cards) if not x.start() % _CARD):
                n_tables += found[1] == b"MEMB"
                first_row = size + found.start() + _CARD
            size, end = size + len(cards), cards[-_CARD:]
    if n_tables > 1:
        raise DataError(f"{file.name} holds {n_tables} tables. Save each in a file of its own.")
    spare = (size - first_row) % max(row_bytes, 1)
    if size % _CARD or spare >= _CARD or end[_CARD - spare :].strip(b" \0"):
        raise DataError(f"{file.name} ends inside a row, so it was cut short. Copy it again.")
