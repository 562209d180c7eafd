"""A fit's arrays, which tell someone who indexes them by a term's name what to write."""

from typing import Any

import numpy as np

from betahat.base.arrays import Floats


class _ByPosition(np.ndarray[Any, Any]):
    """An ordinary array but for that error. Whatever is computed from it is a plain one."""

    def __getitem__(self, key: Any) -> Any:
        try:
            return np.asarray(self)[key]
        except IndexError:
            name = key
            while isinstance(name, list | tuple) and name:
                name = name[0]
            if not isinstance(name, str):
                raise
        raise IndexError(
            f"This array has no names: it is in the order of fit.terms. Use fit[{name!r}] for that "
            f"term's estimate, std_error and interval, or fit.terms.index({name!r}) for its place."
        )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def by_position(values: Floats) -> Floats:
    """Return a view of `values`, which are in the order of a fit's terms."""
    return values.view(_ByPosition)
