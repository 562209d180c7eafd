"""A setting that varies: an option of the model, or a name that the formula has in braces."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from betahat.base.arrays import as_python
from betahat.base.errors import BetahatError
from betahat.base.keywords import at_most

MOST_VALUES = 1_000


def in_braces(formula: object, name: str) -> bool:
    """Whether a formula has a place for the setting, as "y ~ poly(x, {degree})" has."""
    return isinstance(formula, str) and f"{{{name}}}" in formula


def with_setting(formula: str, name: str, value: object) -> tuple[str, dict[str, Any]]:
    """Return the formula and the options that give a setting one value."""
    if in_braces(formula, name):
        return formula.replace(f"{{{name}}}", str(value)), {}
    return formula, {name: value}


def varied_setting(settings: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """Return the one setting that has a list of values, and those values."""
    lists = [name for name, value in settings.items() if _is_list(value)]
    if len(lists) != 1:
        raise BetahatError(
            "Give one setting a list of values, such as k=[1, 5, 25], shrinkage=[0, 0.5, 1], or "
            "degree=[1, 2, 3] with 'y ~ poly(x, {degree})'."
        )
    return lists[0], distinct_values(lists[0], settings[lists[0]])


def distinct_values(name: str, given: Any) -> tuple[Any, ...]:
    """Return distinct values as plain Python ones."""
    values = list(islice(given, MOST_VALUES + 1)) if _is_list(given) else []
    if not 0 < len(values) <= MOST_VALUES or not all(map(np.isscalar, values)):
        raise BetahatError(f"{name} must be a list of 1 to {MOST_VALUES:,} single values.")
    return tuple(dict.fromkeys(map(as_python, values)))


def one_or_more(given: Any, option: str) -> list[Any]:
    """Return a value, or each of a list of them, as plain Python ones."""
    many = isinstance(given, list | tuple | range) or np.ndim(given) == 1
    items = [as_python(x) for x in at_most(MOST_VALUES, option, given if many else [given])]
    if not items:
        raise BetahatError(f"{option} is empty. Give at least one.")
    return items


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)
