"""How a record read from a model file says what is wrong with it. `load` makes that a refusal."""

import numpy as np

from betahat.base.arrays import Array


class Damage(Exception):
    """What is wrong with a file's contents."""


def require(condition: object, problem: str) -> None:
    """Raise `Damage` unless the condition holds."""
    if not condition:
        raise Damage(problem)


def require_shapes(record: object, **shapes: tuple[int, ...]) -> None:
    """Check the shapes of a record's arrays, by name. One that is None passes."""
    for name, shape in shapes.items():
        array = getattr(record, name)
        require(array is None or array.shape == shape, f"{name} has the wrong shape")


def require_places(places: Array, size: int, name: str) -> None:
    """Check that indices are distinct and below `size`."""
    distinct = np.unique(places).shape == places.shape
    require(distinct and are_below(places, size), f"{name} names columns that do not exist")


def are_below(places: Array, sizes: int | Array) -> bool:
    """Whether an array holds whole numbers from zero up to, but not including, `sizes`."""
    return places.dtype.kind in "iu" and bool(((places >= 0) & (places < sizes)).all())
