"""Turn records into JSON values and back, as their type annotations direct.

The file never names a class: what is built at each place follows from the annotations alone.
"""

import base64
import dataclasses
import inspect
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

from betahat.base import limits, tuning
from betahat.base.arrays import Array, as_python
from betahat.base.levels import Labelled
from betahat.base.soundness import Damage, require
from betahat.families.families import FAMILIES
from betahat.families.family import Family
from betahat.families.links import LINKS
from betahat.formula import Expr, parse_expression

_PLAIN = (NoneType, bool, int, float, str)
_ARRAY_KINDS = {np.floating: "f", np.integer: "iu", np.bool_: "b"}

_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_DTYPES = (
    "bool",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
)


class Misplaced(Damage):
    """Damage whose message begins with the fields that lead to it."""


class Codec(NamedTuple):
    """How one type is saved. `outline` describes the result, to notice a change of format."""

    write: Callable[[Any], Any]
    read: Callable[[Any], Any]
    outline: Any


@cache
def codec(hint: Any) -> Codec:
    """Work out how to save values of an annotated type."""
    origin, args = get_origin(hint), get_args(hint)
    if hint is Any or hint is object:
        return Codec(_write_any, _read_any, "any")
    if hint is float:
        return Codec(lambda value: write_number(as_python(value)), read_number, "float")
    if hint in (bool, int, str):
        return _exactly(hint)
    if origin is Literal:
        return _one_of(args)
    if origin in (Union, UnionType):
        return _union(args)
    if origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray":
        return _array(args[-1])
    if origin is tuple and args[-1] is not Ellipsis:
        return _fixed([codec(arg) for arg in args])
    if origin in (tuple, list, Sequence):
        return _many(codec(args[0]), list if origin is list else tuple)
    if origin in (dict, Mapping):
        return _mapping(*args)
    if hint is Family:
        return _family()
    if hint in get_args(Expr):
        return _expression((hint,))
    if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"):
        return _record(hint)
    raise TypeError(f"a field of type {hint} cannot be saved")


def _exactly(kind: type) -> Codec:
    def read(saved: Any) -> Any:
        require(type(saved) is kind, f"is not of type {kind.__name__}")
        require(kind is not int or abs(saved) < 2**64, "is too large")
        return saved

    return Codec(kind, read, kind.__name__)


def _one_of(choices: Sequence[object]) -> Codec:
    def read(saved: Any) -> Any:
        require(saved in choices, "is not one of its choices")
        return saved

    return Codec(as_python, read, sorted(map(str, choices)))


def _union(members: tuple[Any, ...]) -> Codec:
    others = tuple(member for member in members if member is not NoneType)
    if len(others) < len(members):
        inner = codec(Union[others])  # noqa: UP007
        return Codec(
            lambda value: None if value is None else inner.write(value),
            lambda saved: None if saved is None else inner.read(saved),
            {"optional": inner.outline},
        )
    if set(members) <= set(get_args(Expr)):
        return _expression(members)
    if all(map(dataclasses.is_dataclass, members)):
        return _one_record_of(members)
    if not set(members) <= set(_PLAIN):
        raise TypeError(f"a field that is one of {members} cannot be saved")

    def read(saved: Any) -> Any:
        value = _read_any(saved)
        require(isinstance(value, members), "is of the wrong type")
        return value

    return Codec(_write_any, read, sorted(member.__name__ for member in members))


def _one_record_of(records: tuple[type, ...]) -> Codec:
    """Save one of some records, and tell which by its fields: the first that has them all."""
    codecs = {record: codec(record) for record in records}

    def read(saved: Any) -> Any:
        require(isinstance(saved, dict), "is not an object")
        fitting = (own for own in codecs.values() if saved.keys() <= own.outline.keys())
        return next(fitting, codecs[records[-1]]).read(saved)

    outlines = [own.outline for own in codecs.values()]
    return Codec(lambda value: codecs[type(value)].write(value), read, {"one of": outlines})


def _expression(nodes: tuple[type, ...]) -> Codec:
    def read(saved: Any) -> Expr:
        expr = parse_expression(codec(str).read(saved), smooth=True)
        require(isinstance(expr, nodes), "is the wrong kind of expression")
        return expr

    return Codec(lambda expr: expr.source, read, "expression")


def _family() -> Codec:
    fields = codec(tuple[str, str, float])

    def read(saved: Any) -> Family:
        name, link, parameter = fields.read(saved)
        require(name in FAMILIES and link in LINKS, "is not a known family and link")
        return FAMILIES[name](LINKS[link], parameter)

    return Codec(lambda own: fields.write((own.name, own.link.name, own.parameter)), read, "family")


def _array(element: Any) -> Codec:
    if get_origin(element) is np.dtype:
        (element,) = get_args(element)
    scalar = get_origin(element) or element
    kinds = next((k for base, k in _ARRAY_KINDS.items() if issubclass(scalar, base)), "biuf")
    return Codec(write_array, lambda saved: read_array(saved, kinds), f"array of {kinds}")


def _items(saved: Any) -> list[Any]:
    require(isinstance(saved, list), "is not a list")
    return list(saved)


def _many(item: Codec, build: type) -> Codec:
    return Codec(
        lambda values: list(map(item.write, values)),
        lambda saved: build(map(item.read, _items(saved))),
        {"many": item.outline},
    )


def _fixed(items: Sequence[Codec]) -> Codec:
    def read(saved: Any) -> tuple[Any, ...]:
        require(len(_items(saved)) == len(items), f"does not have {len(items)} items")
        return tuple(item.read(value) for item, value in zip(items, saved, strict=True))

    return Codec(
        lambda values: [item.write(value) for item, value in zip(items, values, strict=True)],
        read,
        [item.outline for item in items],
    )


def _mapping(key: Any, value: Any) -> Codec:
    item = codec(value)
    if key is not str:
        pairs = _many(_fixed([codec(key), item]), dict)
        return pairs._replace(write=lambda mapping: pairs.write(mapping.items()))

    def read(saved: Any) -> dict[str, Any]:
        require(isinstance(saved, dict), "is not an object")
        return {name: item.read(entry) for name, entry in saved.items()}

    return Codec(
        lambda mapping: {name: item.write(entry) for name, entry in mapping.items()},
        read,
        {"by name": item.outline},
    )


def _record(record: Any) -> Codec:
    hints = get_type_hints(record)
    names = getattr(record, "_fields", ()) or [
        f.name for f in dataclasses.fields(record) if f.init and f.metadata.get("saved", True)
    ]
    parts = {name: codec(hints[name]) for name in names}
    # A file from before a field was added lacks it, and the field's default stands in.
    parameters = inspect.signature(record).parameters
    required = {name for name in names if parameters[name].default is inspect.Parameter.empty}

    def read(saved: Any) -> Any:
        require(isinstance(saved, dict), "is not an object")
        require(required <= saved.keys() <= parts.keys(), "does not have the fields it should")
        values = {}
        for name, item in saved.items():
            try:
                values[name] = parts[name].read(item)
            except Misplaced as damage:
                raise Misplaced(f"{name}.{damage}") from None
            except Damage as damage:
                raise Misplaced(f"{name} {damage}") from None
        return record(**values)

    return Codec(
        lambda value: {name: part.write(getattr(value, name)) for name, part in parts.items()},
        read,
        {name: part.outline for name, part in parts.items()},
    )


def _write_any(value: Any) -> Any:
    """Save a value whose type is open, tagging what JSON alone would not bring back."""
    value = as_python(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": write_number(value)}
    if isinstance(value, Labelled):
        return {"label": str(value), "code": _write_any(value.code)}
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_write_any(key), _write_any(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": list(map(_write_any, value))}
    if isinstance(value, list | np.ndarray):
        return list(map(_write_any, value))
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def _read_any(saved: Any) -> Any:
    match saved:
        case {"float": word}:
            return read_number(word)
        case {"label": str(name), "code": str() | int() | float() as code}:
            return Labelled(name, code)
        case {"dict": pairs}:
            return dict(_read_any(_items(pairs)))
        case {"tuple": items}:
            return tuple(_read_any(_items(items)))
        case list():
            return list(map(_read_any, saved))
    require(isinstance(saved, _PLAIN), "is not a plain value")
    return saved


def write_number(value: float) -> float | str:
    """Spell out a number that JSON lacks."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def read_number(saved: Any) -> float:
    """Undo `write_number`. A whole number stays an int."""
    if type(saved) is float or (type(saved) is int and abs(saved) < 1e300):
        return saved
    require(isinstance(saved, str) and saved in _WORDS, "is not a number")
    return _WORDS[saved]


def write_array(array: Array) -> dict[str, Any]:
    """List a small array's values; pack a large one's bytes, or half of them if it is symmetric."""
    if array.dtype.name not in _DTYPES:
        raise TypeError(f"an array of {array.dtype} cannot be saved")
    # BLAS rounds differently by rows and by columns, so the order in memory is kept.
    order = "columns" if array.flags.fnc else "rows"
    values = array.ravel("F" if order == "columns" else "C")
    saved: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape), "order": order}
    if array.size <= tuning.MODEL_FILE_LISTED_VALUES:
        return saved | {"values": list(map(write_number, values.tolist()))}
    bits = array.view(f"u{array.itemsize}")
    if array.ndim == 2 and np.array_equal(bits, bits.T):
        saved["symmetric"] = True
        values = array[np.tri(len(array), dtype=bool)]
    return saved | {"packed": _pack(values.astype(values.dtype.newbyteorder("<")).tobytes())}


def read_array(saved: Any, kinds: str) -> Array:
    """Undo `write_array`, for an array whose `dtype.kind` is one of `kinds`."""
    require(isinstance(saved, dict) and saved.get("dtype") in _DTYPES, "is not an array")
    dtype, shape = np.dtype(saved["dtype"]), saved.get("shape")
    require(dtype.kind in kinds, "holds the wrong type of number")
    require(isinstance(shape, list) and len(shape) <= 4, "has no usable shape")
    require(all(type(n) is int and 0 <= n < 2**31 for n in shape), "has no usable shape")
    require(saved.get("order") in ("rows", "columns"), "has no order")
    size = math.prod(shape)
    if "packed" not in saved:
        values = _listed(saved.get("values"), dtype, size)
    elif saved.get("symmetric"):
        require(len(shape) == 2 and shape[0] == shape[1], "is not square")
        half = _unpack(saved["packed"], dtype, (size + shape[0]) // 2)
        values, lower = np.empty(shape, dtype), np.tri(shape[0], dtype=bool)
        values[lower] = values.T[lower] = half
    else:
        values = _unpack(saved["packed"], dtype, size)
    return values.ravel().reshape(shape, order="F" if saved["order"] == "columns" else "C")


def _listed(values: Any, dtype: np.dtype[Any], size: int) -> Array:
    require(
        isinstance(values, list) and len(values) == size, "has other values than its shape says"
    )
    if dtype.kind == "f":
        return np.array(list(map(read_number, values)), dtype)
    require(all(isinstance(value, int) for value in values), "holds more than whole numbers")
    return np.array(values, dtype)


def _pack(raw: bytes) -> str:
    packed = zlib.compress(raw, 1)
    if len(raw) > limits.MODEL_FILE_COMPRESSION * len(packed):
        gentle = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # at least a bit for each byte
        packed = gentle.compress(raw) + gentle.flush()
    return base64.b64encode(packed).decode("ascii")


def _unpack(text: Any, dtype: np.dtype[Any], size: int) -> Array:
    require(isinstance(text, str), "is not packed as text")
    packed, length = base64.b64decode(text, validate=True), size * dtype.itemsize
    require(
        length <= limits.MODEL_FILE_COMPRESSION * len(packed),
        "claims more values than the file can hold",
    )
    raw = zlib.decompressobj().decompress(packed, length + 1)
    require(len(raw) == length, "has other values than its shape says")
    return np.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype)
