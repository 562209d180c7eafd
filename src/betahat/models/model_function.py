"""What every model's public function does besides fitting: checks before, and smearing after."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar, cast

from betahat.base.keywords import checks_keywords
from betahat.base.options import takes_options
from betahat.design import Roles
from betahat.design.census import usable
from betahat.design.learn.opening import opened_for
from betahat.formula import ABSORBING, parse
from betahat.models.registry import entry, whose_option
from betahat.resampling.splitting import Splitting
from betahat.results.back_transform import needs_smearing, smeared
from betahat.results.fit import Fit

P = ParamSpec("P")
T = TypeVar("T")


def model_function(function: Callable[P, T]) -> Callable[P, T]:
    """Make a model's public function list and check its options, and learn any smearing factor."""
    return _with_checks(_with_smearing(takes_options(function)))


@cache
def without_smearing(name: str) -> Callable[..., Fit]:
    """Return a model's function for folds judged on the transformed scale, which saves a pass."""
    return _with_checks(inspect.unwrap(entry(name).function))


def _with_checks(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse syntax that a model does not take, and a keyword that it lacks."""

    @wraps(function)
    def refusing_syntax(*args: P.args, **keywords: P.kwargs) -> T:
        if isinstance(formula := args[0] if args else keywords.get("formula"), str):
            parse(formula).require_suits(function.__name__)
            if function.__name__ not in ABSORBING:
                parse(formula).require_no_effects(function.__name__)
        return function(*args, **keywords)

    return checks_keywords(refusing_syntax, whose_option)


def _with_smearing(function: Callable[P, T]) -> Callable[P, T]:
    """After a fit to log(y) and the like, learn what takes its predictions back to y."""

    @wraps(function)
    def fitting(*args: P.args, **keywords: P.kwargs) -> T:
        formula = args[0] if args else keywords.get("formula")
        if keywords.get("by") is not None or not (
            isinstance(formula, str) and needs_smearing(parse(formula).response)
        ):
            return function(*args, **keywords)
        call = inspect.signature(function).bind(*args, **keywords)
        given = call.arguments
        roles = Roles.of(given)
        # A model that tunes itself may read columns that split its rows.
        splitting = Splitting.of(given)
        splits = splitting.columns
        labels = [*roles.labels(), *splitting.label_columns]
        reserved = [*roles.named().values(), *splits]
        with opened_for([formula], given["data"], reserved, labels=labels) as table:
            given["data"] = table
            fit = cast("Fit", function(*call.args, **call.kwargs))
            used = table.where(lambda batch: usable(batch, splits)) if splits else table
            return cast("T", type(fit)(smeared(fit._model, used)))

    return fitting
