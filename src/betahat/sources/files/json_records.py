"""JSON records and JSON Lines, read as a list of records in memory would be."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from betahat.base import tuning
from betahat.base.errors import DataError
from betahat.base.progress import track
from betahat.sources.batch import Field
from betahat.sources.files.common_types import common_types
from betahat.sources.files.paths import File, utf8_blocks
from betahat.sources.files.spool import TempFile, closing_on_error
from betahat.sources.files.streams import ArrowSource
from betahat.sources.frames.arrow_columns import checked_cast

_JSON_TYPES = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


@dataclass(eq=False, repr=False)
class _Records(ArrowSource):
    """Records in a temporary file. A key that a model cannot use is carried as text."""

    # For each key, where each JSON type first occurs.
    json_types: Mapping[str, Mapping[str, str]]

    def fields(self, columns: Mapping[str, str]) -> dict[str, Field]:
        for name, own in columns.items():
            json_types = self.json_types[own]
            found = ", and ".join(f"{kind} in {record}" for kind, record in json_types.items())
            if json_types.keys() & {_JSON_TYPES[list], _JSON_TYPES[dict]}:
                raise DataError(
                    f"Column {name!r} has {found}. Save a record for each row, with one value for "
                    "each key, as pandas does with to_json(orient='records')."
                )
            if len(json_types) > 1:
                raise DataError(
                    f"Column {name!r} has {found}. Give it one type, with null where it is missing."
                )
        return super().fields(columns)


def json_source(files: Sequence[File], encoding: str | None) -> ArrowSource:
    """Parse files once, into a temporary file, since any record may add a column."""
    temp, batches = TempFile(), []
    types: dict[str, list[pa.DataType]] = {}
    json_types: dict[str, dict[str, str]] = {}
    with closing_on_error(temp.close):
        for file in files:
            n_before = 0
            for records in track(_record_batches(file, encoding), None, "Reading"):
                columns = _columns(records, json_types, n_before, file.name)
                for key, column in columns.items():
                    types.setdefault(key, []).append(column.type)
                loaders = {key: temp.dump(x) for key, x in columns.items()}
                batches.append((len(records), loaders))
                n_before += len(records)
        if not types:
            raise DataError(f"{files[0].name} is empty: it has no records with a value.")
    schema = pa.schema(
        {key: (common_types(own) or [pa.string()])[-1] for key, own in types.items()}
    )

    def scan(indices: Sequence[int]) -> Iterator[pa.RecordBatch]:
        wanted = pa.schema(map(schema.field, indices))
        for n_rows, loaders in batches:
            columns = [
                checked_cast(loaders[field.name](), field.type)
                if field.name in loaders
                else pa.nulls(n_rows, field.type)
                for field in wanted
            ]
            yield pa.record_batch(columns, schema=wanted)

    return _Records(schema, scan, json_types)


def _record_batches(file: File, encoding: str | None) -> Iterator[list[Any]]:
    """Yield records: a block at a time if each has a line, and otherwise from the whole text."""
    blocks = _whole_lines(utf8_blocks(file, encoding, tuning.JSON_BLOCK_BYTES))
    start = next(blocks, b"") + next(blocks, b"")
    first, _, rest = start.strip().partition(b"\n")
    if rest and first.startswith(b"{") and first.rstrip().endswith(b"}"):
        line = 1
        for block in chain([start], blocks):
            if records := _parse_lines(block, line, file.name):
                yield records
            line += block.count(b"\n")
    elif first:
        records = _records_in(_parse(b"".join([start, *blocks]), 1, file.name))
        yield from (
            records[k : k + tuning.JSON_RUN_RECORDS]
            for k in range(0, len(records), tuning.JSON_RUN_RECORDS)
        )


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    pending = []
    for block in blocks:
        pending.append(block)
        if block.endswith(b"\n"):
            yield b"".join(pending)
            pending = []
    yield b"".join(pending)


def _parse_lines(block: bytes, first_line: int, name: str) -> list[Any]:
    lines = {k: text for k, text in enumerate(block.split(b"\n"), first_line) if text.strip()}
    # They parse twice as fast as one list, but an error would then not name its line.
    with suppress(ValueError, RecursionError):
        return list(json.loads(b"[" + b",".join(lines.values()) + b"]"))
    return [_parse(text, line, name) for line, text in lines.items()]


def _parse(text: bytes, first_line: int, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} in line {first_line + error.lineno - 1:,}, column {error.colno:,}"
    except (ValueError, RecursionError):
        problem = "a number is too long, or values are nested too deeply"
    raise DataError(f"{name} is not valid JSON ({problem}). Check that it is whole, or correct it.")


def _records_in(document: Any) -> list[Any]:
    """Find the rows of a list of records, of an object that wraps one, or of a dict of columns."""
    if isinstance(document, list):
        return document
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    tables = [value for value in lists.values() if value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if len(lists) == len(document) and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]


def _columns(
    records: Sequence[Any], json_types: dict[str, dict[str, str]], n_before: int, name: str
) -> dict[str, pa.Array]:
    """Turn records into columns, and note in `json_types` the JSON types that each holds."""
    for number, record in enumerate(records, n_before + 1):
        if not isinstance(record, dict):
            raise DataError(
                f"Record {number:,} of {name} is {_JSON_TYPES.get(type(record), 'null')}. Give an "
                'object for each row, such as {"x": 1, "y": 2}.'
            )
    columns = {}
    for key in dict.fromkeys(chain.from_iterable(records)):
        values = [record.get(key) for record in records]
        # Python writes NaN for whatever is missing, text too.
        values = [x if x == x else None for x in values]
        known, types = json_types.setdefault(key, {}), list(map(type, values))
        present = [each for each in dict.fromkeys(types) if each in _JSON_TYPES]
        for each in present:
            known.setdefault(
                _JSON_TYPES[each], f"record {n_before + types.index(each) + 1:,} of {name}"
            )
        columns[key] = _column(values, set(present))
    return columns


def _column(values: list[Any], types: set[type]) -> pa.Array:
    if types <= {int, float} or types == {bool} or types == {str}:
        # Long integers keep their digits: unsigned, or else as text.
        for dtype in (None, pa.uint64()) if types == {int} else (None,):
            with suppress(OverflowError, pa.ArrowException, UnicodeError):
                return pa.array(values, dtype)
        if float in types:
            return pa.array([None if x is None else float(str(x)) for x in values])
    texts = (x if x is None or isinstance(x, str) else json.dumps(x) for x in values)
    return pa.array([x and x.encode(errors="replace") for x in texts], pa.string())
