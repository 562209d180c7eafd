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
