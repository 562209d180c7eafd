"""Choose the type of a column that differs between files, or that comes from folder names."""

import re
from collections.abc import Sequence

import pyarrow as pa
from pyarrow import csv

from betahat.sources.files.paths import File

_CODE = re.compile(r"0\d+|\d+\.\d+0")  # no writer spells a number as 007 or 1.10
_PANDAS_TEXT = {"unicode", "str", "string"}
_TIME_UNITS = ("ns", "us", "ms", "s")


def common_types(types: Sequence[pa.DataType]) -> list[pa.DataType]:
    """List the types that could hold a column of all these, the most exact first.

    Some values may overflow any but the last. The list is empty if the types cannot be mixed.
    """
    distinct: list[pa.DataType] = []  # not a set, as an extension type need not be hashable
    for dtype in types:
        if dtype not in distinct and not pa.types.is_null(dtype):
            distinct.append(dtype)
    if len(distinct) < 2:
        return distinct or [pa.null()]
    plain = [dtype.value_type if pa.types.is_dictionary(dtype) else dtype for dtype in distinct]
    if all(map(pa.types.is_dictionary, distinct)):
        ordered = all(dtype.ordered for dtype in distinct)
        return [pa.dictionary(pa.int32(), values, ordered) for values in common_types(plain)]
    plain = [pa.large_string() if dtype == pa.string_view() else dtype for dtype in plain]
    try:
        schemas = [pa.schema([("column", dtype)]) for dtype in plain]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return []
    if pa.types.is_timestamp(common) or pa.types.is_duration(common):
        units = _TIME_UNITS[_TIME_UNITS.index(common.unit) :]
        if pa.types.is_duration(common):
            return [pa.duration(unit) for unit in units]
        return [pa.timestamp(unit, common.tz) for unit in units]
    if pa.types.is_signed_integer(common) and pa.uint64() in plain:
        return [common, pa.uint64(), pa.decimal128(20)]
    if pa.types.is_decimal(common):
        return [common, pa.float64()]
    return [pa.float64() if pa.types.is_floating(common) else common]


def partition_columns(files: Sequence[File], schema: pa.Schema) -> dict[str, pa.Array]:
    """Type the values in folder names, with a row for each file.

    pandas records in each file's `schema` what it had partitioned by: text and categories stay so.
    """
    described = {c.get("name"): c for c in (schema.pandas_metadata or {}).get("columns", ())}
    columns = {}
    for key in dict.fromkeys(key for file in files for key in file.partition):
        values = [file.partition.get(key, "") for file in files]
        text, typed = _parse(values, pa.string()), _parse(values, None)
        merges_values = len(set(typed.to_pylist())) < len(set(text.to_pylist()))
        was = {described.get(key, {}).get(entry) for entry in ("pandas_type", "numpy_type")}
        is_text = was & _PANDAS_TEXT or merges_values or any(map(_CODE.fullmatch, values))
        column = text if is_text else typed
        columns[key] = column.dictionary_encode() if "categorical" in was else column
    return columns


def _parse(values: Sequence[str], dtype: pa.DataType | None) -> pa.Array:
    lines = "".join('"{}"\n'.format(value.replace('"', '""')) for value in values)
    options = csv.ConvertOptions(
        column_types={} if dtype is None else {"value": dtype},
        null_values=["", "__HIVE_DEFAULT_PARTITION__"],
        strings_can_be_null=True,
    )
    names = csv.ReadOptions(column_names=["value"])
    return csv.read_csv(pa.py_buffer(lines.encode()), names, None, options)[0].combine_chunks()
