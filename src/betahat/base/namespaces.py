"""What `dir` shows of public modules and results, and the error for a name that they lack."""

import inspect
import re
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn, TypeVar

from betahat.base import habits
from betahat.base.errors import suggestion
from betahat.base.keywords import CallError, checks_keywords

# Members of results that only betahat's own layers use.
_INTERNAL = re.compile(
    r"_.*|of|merge|facts|lead|\w+_(columns|grids|is_guess)|root|negatives|positives|sums|origin"
    r"|spread|(squared|absolute)_error|repeat_results|as_evaluation|reserved|row_facts|mixture"
)

T = TypeVar("T")


def checks_methods(cls: type[T]) -> type[T]:
    """Give `checks_keywords` to a class's own public methods. It must define `_features`."""
    for name, member in list(vars(cls).items()):
        is_plain = inspect.isfunction(member) and not hasattr(member, "__wrapped__")
        if is_plain and not _INTERNAL.fullmatch(name):
            setattr(cls, name, checks_keywords(member))
    return cls


def public_names(result: object) -> set[str]:
    """List the attributes that are meant for users."""
    return {name for name in object.__dir__(result) if not _INTERNAL.fullmatch(name)}


def features_of(result: object) -> set[str]:
    """List a result's classes, attributes and columns, as `habits` writes them."""
    features = {kind.__name__ for kind in type(result).__mro__} | {f".{x}" for x in dir(result)}
    if tidy := getattr(type(result), "tidy", None):
        features |= {f"[{column!r}]" for column in tidy(result).columns}
    return features


def not_in_result(result: Any, name: str, owner: str, variable: str) -> AttributeError:
    """Make the error for an attribute that a result lacks. Its hint calls the result `variable`."""
    if name.startswith("_"):
        return AttributeError(name)
    if habits.hint(habits.ATTRIBUTES, name):  # so one spelled alike would mislead
        hint = habits.hint(habits.ATTRIBUTES, name, result._features)
        hint = re.sub(r"(?<=[`(])fit\b", variable, hint)
    else:
        hint = suggestion(name, dir(result))
    return _no_attribute(owner, name, hint or f" dir({variable}) lists what it has.")


def _no_attribute(owner: str, name: str, hint: str) -> AttributeError:
    # Without a name, Python adds no guess of its own, such as p_value for pvalues.
    return AttributeError(f"{owner} has no attribute {name!r}.{hint}", name=None)


def not_in_module(module: str, name: str, public: Iterable[str], table: habits.Table) -> Exception:
    """Make the error for a module's `__getattr__`, which must be the caller, to raise."""
    hint = habits.hint(table, name) or suggestion(name, public)
    # `from betahat import lm` would replace an AttributeError with a message of its own.
    is_import = sys._getframe(1).f_back.f_code.co_name == "_handle_fromlist"  # type: ignore[union-attr]
    if hint and is_import and not find_spec(f"{module}.{name}"):
        return ImportError(f"{module} has no {name!r}.{hint}")
    return _no_attribute(module, name, hint or f" dir({module}) lists what it has.")


def guide(name: str, table: habits.Table) -> None:
    """Make a package show only `__all__`, and answer other names and calls from a table."""

    class Uncallable(ModuleType):
        def __call__(self, *args: object, **keywords: object) -> NoReturn:
            hint = habits.hint(table, self.__name__.rpartition(".")[2])
            raise CallError(f"{self.__name__} is a module.{hint} dir({name}) lists the functions.")

    class Package(Uncallable):
        def __dir__(self) -> list[str]:
            return list(self.__all__)

        def __getattr__(self, missing: str) -> Any:
            raise not_in_module(name, missing, vars(self)["__all__"], table)

    package = sys.modules[name]
    for own, member in vars(package).items():
        if type(member) is ModuleType and habits.hint(table, own):  # as in plot.residuals(fit)
            member.__class__ = Uncallable
    package.__class__ = Package
