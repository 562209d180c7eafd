"""Type aliases for arrays, and conversion of NumPy's scalars."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Array: TypeAlias = NDArray[Any]


def as_python(value: Any) -> Any:
    """Turn a NumPy scalar into Python's own type, and leave anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def rows_by_code(codes: Ints) -> list[tuple[int, Ints]]:
    """List each code that occurs, in order, with the rows that have it."""
    rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return [(code, own) for code, own in enumerate(rows) if len(own)]
