"""The keywords of public functions: refusing unknown ones, and reading one value or several."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from betahat.base.errors import BetahatError, LimitError, suggestion

P = ParamSpec("P")
T = TypeVar("T")


class UnknownKeywordError(BetahatError, TypeError):
    """A function was given a keyword that it does not take."""


def unknown_keyword(
    function: str, name: str, known: Collection[str], hint: str = ""
) -> BetahatError:
    """Make the error for an unknown keyword. A `hint` replaces the suggested spelling."""
    takes = f"{function} takes {'=, '.join(known)}=." if known else "It takes no options."
    return UnknownKeywordError(
        f"{function} has no option {name!r}.{hint or suggestion(name, known)} {takes}"
    )


def checks_keywords(
    function: Callable[P, T], hint: Callable[[str], str] = lambda name: ""
) -> Callable[P, T]:
    """Make a function reject an unknown keyword with a suggestion, or with its `hint`."""
    parameters = inspect.signature(function).parameters
    options = [name for name, own in parameters.items() if own.default is not own.empty]

    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        for name in keywords.keys() - parameters:
            raise unknown_keyword(function.__name__, name, options, hint(name))
        return function(*args, **keywords)

    return checked


def at_most(most: int, option: str, given: Iterable[T]) -> list[T]:
    """List some values, refusing too many without reading them all."""
    values = list(islice(given, most + 1))
    if len(values) > most:
        raise LimitError(f"{option} is past the limit of {most:,} values. Give fewer.")
    return values


def as_list(given: Any, option: str = "A list", most: int = 1_000_000) -> list[Any]:
    """Take one value or several. Text is one value, and so is an array with no dimensions."""
    is_single = isinstance(given, str) or getattr(given, "shape", None) == ()
    return [given] if is_single or not isinstance(given, Iterable) else at_most(most, option, given)
