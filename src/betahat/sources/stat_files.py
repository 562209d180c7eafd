"""Stata, SPSS and SAS files, read a chunk at a time by pyreadstat."""

import datetime as dt
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import compute

from betahat.errors import DataError, listing
from betahat.levels import label_text
from betahat.sources.batch import Convention, Kind, Use
from betahat.sources.labelled import Code, Coding, coding_of
from betahat.sources.options import Options
from betahat.sources.paths import File
from betahat.sources.streams import Scanned
from betahat.sources.table import Source, Table

# Each cell is a Python object at first. Chunks are large since a compressed file has no index,
# and is skipped through from its start for each.
CHUNK_CELLS = 1 << 22
_PROBE_ROWS = 64
_MOST_CODES = 100_000
_READERS = {
    "Stata": "read_dta",
    "SPSS": "read_sav",
    "SPSS portable": "read_por",
    "SAS": "read_sas7bdat",
    "SAS transport": "read_xport",
}
_TYPES = {
    dt.date: pa.date32(),
    dt.datetime: pa.timestamp("us"),
    dt.time: pa.time64("us"),
    str: pa.string(),
    int: pa.int64(),
}


@dataclass(eq=False)
class _Column:
    """What a file says of a column, and what a look at its values adds."""

    labels: Mapping[Code, str]
    dtype: pa.DataType | None = None  # only values show whether numbers are dates
    seen: set[Code] = field(default_factory=set)


class StatFiles(Source):
    """One table in one or more files of a statistics package."""

    loose_names = True

    def __init__(self, files: Sequence[File], form: str, options: Options) -> None:
        self._files, self._form, self._options = files, form, options
        self._headers = [self._call(file, metadataonly=True)[1] for file in files]
        self.names = self._headers[0].column_names
        for file, header in zip(files, self._headers, strict=True):
            if differing := set(header.column_names) ^ set(self.names):
                raise DataError(
                    f"{file.name} and {files[0].name} differ in the columns "
                    f"{listing(sorted(differing))}. Give files that have the same columns."
                )
        self._as_text = set(map(self.resolve, options.text))
        self._columns: dict[str, _Column] = {}

    def open(
        self,
        columns: Iterable[str],
        expect: Mapping[str, Kind] | None = None,
        uses: Mapping[str, Use] | None = None,
    ) -> Table:
        # New rows have the missing codes that were given for the model's, unless told otherwise.
        before = (use.convention.missing for use in (uses or {}).values() if use.convention)
        source = copy(self)
        if self._options.missing is None:
            source._options = replace(self._options, missing=next(before, None))
        return source.read({name: self.resolve(name) for name in columns}, expect or {})

    def read(self, columns: Mapping[str, str], expect: Mapping[str, Kind]) -> Table:
        # One column is needed even to count rows.
        kinds = {own: expect.get(name) for name, own in columns.items()} or {self.names[0]: None}
        codings = self._codings(kinds)
        table = self._scanned(codings).read(columns, expect)
        fields, notes = dict(table.fields), []
        for name, own in columns.items():
            levels, missing = codings[own].levels, codings[own].missing
            if levels and fields[name].kind == "text":
                ordered = self._headers[0].variable_measure.get(own) == "ordinal"
                declared = tuple(dict.fromkeys(levels.values()))
                fields[name] = replace(fields[name], declared=declared, ordered=ordered)
            if self._options.missing is not None:
                fields[name] = replace(fields[name], convention=Convention(self._options.missing))
            elif missing:
                codes = ", ".join(f"{label_text(code)} ({text})" for code, text in missing.items())
                notes.append(f"Read as missing in {name!r}: {codes}.")
        return replace(table, fields=fields, notes=tuple(notes))

    def originals(self) -> Iterator[pa.RecordBatch]:
        return self._scanned(self._codings(dict.fromkeys(self.names))).originals()

    def _codings(self, kinds: Mapping[str, Kind | None]) -> dict[str, Coding]:
        """Choose how to read each column, as the kind that a model expects if there is one."""
        self._survey([name for name in kinds if name not in self._columns])
        codings = {}
        for name, kind in kinds.items():
            column = self._columns[name]
            as_levels = None if kind is None else kind == "text"
            if name in self._as_text or column.dtype == pa.string():
                as_levels = True
            if not self._is_coded(name, column):
                as_levels = False
            if as_levels and len(column.seen) > _MOST_CODES:
                raise DataError(f"{name!r} has more than {_MOST_CODES:,} levels. Leave it out.")
            missing = _stated_codes(self._options.missing, column.dtype)
            codings[name] = coding_of(column.labels, column.seen, as_levels, missing)
        return codings

    def _is_coded(self, name: str, column: _Column) -> bool:
        is_date = column.dtype is not None and pa.types.is_temporal(column.dtype)
        return not is_date and (bool(column.labels) or name in self._as_text)

    def _survey(self, names: Sequence[str]) -> None:
        """Find the types of columns, and the codes in use, reading no more than that takes."""
        columns = {name: _Column(self._labels(name)) for name in names}

        def look(chunk: Mapping[str, list[Any]]) -> None:
            for name, values in chunk.items():
                column = columns[name]
                if column.dtype is None and (found := [v for v in values if _is_value(v)][:1]):
                    # A later file may hold fractions where this one has only whole numbers.
                    is_mixed = len({h.readstat_variable_types[name] for h in self._headers}) > 1
                    dtype = _TYPES.get(type(found[0]), pa.float64())
                    column.dtype = pa.float64() if is_mixed and dtype == pa.int64() else dtype
                if self._is_coded(name, column) and len(column.seen) <= _MOST_CODES:
                    column.seen.update(filter(_is_value, set(values)))

        if names:
            look(self._call(self._files[0], usecols=list(names), row_limit=_PROBE_ROWS)[0])
        unsettled = [n for n, c in columns.items() if c.dtype is None or self._is_coded(n, c)]
        for chunk in self._chunks(unsettled) if unsettled else ():
            look(chunk)
        self._columns |= columns

    def _labels(self, name: str) -> dict[Code, str]:
        """Gather a column's value labels, refusing files that disagree on them or on its type."""
        labels: dict[Code, str] = {}
        is_text = self._headers[0].readstat_variable_types[name] == "string"
        for file, header in zip(self._files, self._headers, strict=True):
            own = header.variable_value_labels.get(name, {})
            # Among numbers, a letter is one of Stata's or SAS's missing values, such as .a.
            own = {code: text for code, text in own.items() if isinstance(code, str) == is_text}
            same_type = (header.readstat_variable_types[name] == "string") == is_text
            if not same_type or any(labels.setdefault(c, text) != text for c, text in own.items()):
                raise DataError(
                    f"Column {name!r} has another type or other value labels in {file.name} than "
                    "in the files before it. Save them alike."
                )
        return labels

    def _scanned(self, codings: Mapping[str, Coding]) -> Scanned:
        names = list(codings)
        converters = {
            name: partial(_converted, self._columns[name].dtype or pa.float64(), coding)
            for name, coding in codings.items()
        }

        def scan(places: Sequence[int]) -> Iterator[pa.RecordBatch]:
            wanted = [names[place] for place in places]
            for chunk in self._chunks(wanted):
                yield pa.record_batch({name: converters[name](chunk.pop(name)) for name in wanted})

        return Scanned(pa.schema({name: converters[name]([]).type for name in names}), scan)

    def _chunks(self, names: list[str]) -> Iterator[dict[str, list[Any]]]:
        size = max(CHUNK_CELLS // max(len(names), 2), 1)
        for file, header in zip(self._files, self._headers, strict=True):
            for start in count(0, size):
                chunk = self._call(file, usecols=names, row_offset=start, row_limit=size)[0]
                n_rows = len(chunk[names[0]])
                if n_rows:
                    yield chunk
                if n_rows < size or start + size == header.number_rows:
                    break

    def _call(self, file: File, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        try:
            import pyreadstat
        except ImportError:
            raise DataError(
                f"{file.name} is a {self._form} file, and reading it needs the stats extra: "
                'pip install "betahat[stats]".'
            ) from None
        if self._options.encoding:
            options["encoding"] = self._options.encoding
        read = getattr(pyreadstat, _READERS[self._form])
        faults = pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError
        with file.watched(*faults), file.open() as stream:
            values, header = read(file.path or stream, output_format="dict", **options)
        return values, header


def _is_value(cell: Any) -> bool:
    return cell is not None and cell == cell and cell != ""


def _stated_codes(spellings: Sequence[str] | None, dtype: pa.DataType | None) -> list[Code] | None:
    """Turn the option `missing` into the codes that a column of one type could hold."""
    if spellings is None or dtype == pa.string():
        return None if spellings is None else list(spellings)
    codes: list[Code] = []
    for spelling in spellings if dtype in (pa.int64(), pa.float64()) else ():
        with suppress(ValueError):
            codes.append(float(spelling))
    return codes


def _converted(dtype: pa.DataType, coding: Coding, cells: list[Any]) -> pa.Array:
    """Make a column of cells. These packages write missing text as empty."""
    values = pa.array(cells, dtype, from_pandas=True)
    is_text = dtype == pa.string()
    comparable = pa.string() if is_text else pa.float64()
    if coding.levels is not None:
        levels = {text: place for place, text in enumerate(dict.fromkeys(coding.levels.values()))}
        codes = pa.array(list(coding.levels), comparable)
        places = pa.array([levels[text] for text in coding.levels.values()], pa.int32())
        found = places.take(compute.index_in(values.cast(comparable), codes))
        return pa.DictionaryArray.from_arrays(found, pa.array(list(levels), pa.string()))
    if missing := [*coding.missing, ""] if is_text else list(coding.missing):
        is_missing = compute.is_in(values.cast(comparable), pa.array(missing, comparable))
        return compute.if_else(is_missing, None, values)
    return values
