"""The arguments of public functions: mending wrong calls, and reading one value or several."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from betahat.base import habits
from betahat.base.errors import BetahatError, LimitError, suggestion
from betahat.base.progress import calling

P = ParamSpec("P")
T = TypeVar("T")


class CallError(BetahatError, TypeError):
    """A function was given arguments that it does not take."""

    def __init__(self, message: str, keyword: str | None = None) -> None:
        super().__init__(message)
        self.keyword = keyword  # the unknown one, if that is the cause


def unknown_keyword(
    function: str, name: str, known: Collection[str], hint: str = "", features: Iterable[str] = ()
) -> CallError:
    """Make the error for an unknown keyword, with our spelling of it, or else with `hint`.

    `features` are any that the function has besides its name and options; see `habits`.
    """
    if ours := _our_keyword(function, name, known, features):
        advice = ours
    else:
        takes = f"{function} takes {'=, '.join(known)}=." if known else "It takes no options."
        advice = f"{hint or suggestion(name, known)} {takes}"
    return CallError(f"{function} has no option {name!r}.{advice}", name)


def _our_keyword(function: str, name: str, known: Iterable[str], features: Iterable[str]) -> str:
    has = {function, *(f"{option}=" for option in known), *features}
    return habits.hint(habits.KEYWORDS, name, lambda: has)


def checks_keywords(
    function: Callable[P, T], hint: Callable[[str], str] = lambda name: ""
) -> Callable[P, T]:
    """Make a function or method answer a wrong call with the right one.

    An unknown keyword gets our spelling of it, or else its `hint`, or else a suggestion. Every
    public call comes through here, so this is also where a long one shows that it is at work.
    """

    @cache  # on first use, since every method of every result comes here on import
    def names() -> frozenset[str] | None:
        parameters = inspect.signature(function).parameters
        is_open = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
        return None if is_open else frozenset(parameters)

    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        if keywords and (known := names()) is not None and not known.issuperset(keywords):
            name = next(name for name in keywords if name not in known)
            options, features = _offered(function, args)
            raise unknown_keyword(function.__name__, name, options, hint(name), features)
        try:
            with calling(function.__name__):
                return function(*args, **keywords)
        except (TypeError, ValueError) as error:
            if advice := _diagnose(function, args, keywords, error):
                # The keyword stays, so that a public function that called this one is named.
                raise CallError(advice, getattr(error, "keyword", None)) from None
            raise

    return checked


def _offered(function: Callable[..., Any], args: Sequence[Any]) -> tuple[list[str], set[str]]:
    """List a function's options, and its other features: for a method, also its owner's."""
    parameters = inspect.signature(function).parameters
    options = [name for name, own in parameters.items() if own.default is not own.empty]
    features = {f"{name}=" for name in parameters}
    if "self" in parameters and args:
        features |= args[0]._features()
    return options, features


def _diagnose(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], error: Exception
) -> str:
    """Say how to mend a call that failed, if it was made as another library would take it."""
    name, signature = function.__name__, inspect.signature(function)
    # One that takes **options has passed on a keyword that may have been meant for itself.
    if isinstance(error, CallError) and (keyword := error.keyword) and keyword in keywords:
        ours = _our_keyword(name, keyword, *_offered(function, args))
        is_own = ours != _our_keyword("", keyword, ["formula", "data"], ())
        return f"{name} has no option {keyword!r}.{ours}" if is_own else ""
    if advice := _misplaced(name, signature.parameters, args):
        return advice
    try:
        signature.bind(*args, **keywords)
    except TypeError as problem:
        return _usage(name, signature, str(problem))
    return ""


def _misplaced(name: str, parameters: Mapping[str, inspect.Parameter], args: Sequence[Any]) -> str:
    """Recognise the order or the kind of arguments that another library takes."""
    first, second, third, *_ = *args, None, None, None
    leading = next(iter(parameters.values()), None)
    if first is None or leading is None:
        return ""
    if leading.name == "formula" and leading.annotation is str:
        usage = f"{name} takes a formula and then the data, as in {name}('y ~ x', data)."
        if _is_fit(first):
            return f"{usage} For a fit's own formula, pass fit.formula."
        if hasattr(first, "get_params") and "model" in parameters:
            return f"{usage} Give an estimator as model=."
        if _is_formula(second) and not _is_formula(first):
            return f"{usage} Swap the two."
        if "models" in parameters and isinstance(first, list) and all(map(_is_formula, first)):
            return f"{usage} Give the formulas to compare as models=."
        if not isinstance(first, str):
            return f"{usage} For arrays, write {name}('y ~ X', {{'y': y, 'X': X}})."
        if "family" in parameters and (isinstance(third, Mapping) or hasattr(third, "columns")):
            return f"{usage} Name the family after them, as in family='binomial'."
    if leading.name == "truth" and _is_fit(first):
        return f"{name} takes true values, then predictions. For a fit, use bh.evaluate(fit, data)."
    if name == "split" and getattr(second, "ndim", 0) > 0:
        return "split takes one table, with the response in it: train, test = bh.split(data)."
    return ""


def _is_fit(value: object) -> bool:
    return hasattr(type(value), "glance")


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and "~" in value[1:]  # a path may start with it


def _usage(name: str, signature: inspect.Signature, problem: str) -> str:
    """Turn Python's reason that arguments do not bind into the call to write."""
    parameters = [own for own in signature.parameters.values() if own.name != "self"]
    required = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    call = f"Write {name}({', '.join(required)})"
    if not problem.startswith("missing"):
        options = ", ".join(f"{own.name}=" for own in parameters if own.default is not own.empty)
        named = f", and name any option: {options}" if options else ""
        return f"{name} was given {problem}. {call}{named}."
    advice = f"{name} is {problem}. {call}."
    if "'data'" in problem and {"self", "fit"} & set(signature.parameters):
        advice += " A fit keeps no rows, so pass them even if they are the training rows."
    return advice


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
