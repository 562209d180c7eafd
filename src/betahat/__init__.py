"""Linear regression and classification with R's answers, on data of any size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from betahat.errors import BetahatError, BetahatWarning

__version__ = "0.1.0"

# Each name is imported on first use, so that the command line starts quickly.
_HOMES = {
    "example": "sources.examples",
    "ols": "models.least_squares",
}

if TYPE_CHECKING:
    from betahat.models.least_squares import ols
    from betahat.sources.examples import example

__all__ = [
    "BetahatError",
    "BetahatWarning",
    "example",
    "ols",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'betahat' has no attribute {name!r}")
    module = import_module(f"betahat.{_HOMES[name]}")
    value = module if _HOMES[name] == name else getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
