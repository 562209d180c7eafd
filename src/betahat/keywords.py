"""Refuse a keyword that a public function lacks, naming the ones that it has."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import ParamSpec, TypeVar

from betahat.errors import BetahatError, suggestion

P = ParamSpec("P")
T = TypeVar("T")


class UnknownKeywordError(BetahatError, TypeError):
    """A function was given a keyword that it does not take."""


def unknown_keyword(
    function: str, name: str, known: Collection[str], hint: str = ""
) -> BetahatError:
    """Return the refusal, with `hint` in place of the guess at a typo."""
    takes = f"{function} takes {'=, '.join(known)}=." if known else "It takes no options."
    return UnknownKeywordError(
        f"{function} has no option {name!r}.{hint or suggestion(name, known)} {takes}"
    )


def checks_keywords(
    function: Callable[P, T], hint: Callable[[str], str] = lambda name: ""
) -> Callable[P, T]:
    """Make a function refuse unknown keywords in words. `hint` may say where one belongs."""
    parameters = inspect.signature(function).parameters
    options = [name for name, own in parameters.items() if own.default is not own.empty]

    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        for name in keywords.keys() - parameters:
            raise unknown_keyword(function.__name__, name, options, hint(name))
        return function(*args, **keywords)

    return checked
