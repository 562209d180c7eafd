"""Numbers and arrays in strict JSON, to the last bit."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from betahat.base.arrays import Array
from betahat.base.soundness import require

_WORDS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_DTYPES = (
    "bool",
    "float32",
    "float64",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
)
_MOST_LISTED = 400
# No array is packed more tightly than this, so a small file cannot ask for a lot of memory.
_MOST_COMPRESSION = 50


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
    if array.size <= _MOST_LISTED:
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
    if len(raw) > _MOST_COMPRESSION * len(packed):
        gentle = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # at least a bit for each byte
        packed = gentle.compress(raw) + gentle.flush()
    return base64.b64encode(packed).decode("ascii")


def _unpack(text: Any, dtype: np.dtype[Any], size: int) -> Array:
    require(isinstance(text, str), "is not packed as text")
    packed, length = base64.b64decode(text, validate=True), size * dtype.itemsize
    require(length <= _MOST_COMPRESSION * len(packed), "claims more values than the file can hold")
    raw = zlib.decompressobj().decompress(packed, length + 1)
    require(len(raw) == length, "has other values than its shape says")
    return np.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype)
