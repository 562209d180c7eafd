"""The models by name, and choosing one from the response."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from betahat import engine
from betahat.design.census import Roles, usable
from betahat.design.expressions import as_labels, evaluate, field_of, stateful_calls
from betahat.design.learning import columns_read, expand
from betahat.design.opening import opened as opened
from betahat.design.opening import opened_for as opened_for
from betahat.errors import BetahatError, require_choice, suggestion
from betahat.formula import parse
from betahat.levels import Label
from betahat.models.model import Fit
from betahat.sources import Batch, Table


class Model(NamedTuple):
    """Where a model's function lives, and whether it predicts classes."""

    module: str
    classifies: bool


MODELS = {
    "ols": Model("ols", classifies=False),
    "robust": Model("robust", classifies=False),
    "logit": Model("logit", classifies=True),
    "multinomial": Model("multinomial", classifies=True),
    "lda": Model("lda", classifies=True),
    "qda": Model("qda", classifies=True),
    "naive_bayes": Model("naive_bayes", classifies=True),
    "knn": Model("knn", classifies=True),
    "knn_regression": Model("knn", classifies=False),
}

_ROLES = ("weights", "counts", "trials", "cluster")


def model_function(name: str) -> Callable[..., Fit]:
    """Return the function that fits the model called `name`."""
    require_choice("model", name, MODELS)
    function: Callable[..., Fit] = getattr(
        import_module(f"betahat.models.{MODELS[name].module}"), name
    )
    return function


def option_names(name: str) -> list[str]:
    """List the keywords that a model takes."""
    return list(inspect.signature(model_function(name)).parameters)[2:]


@dataclass(frozen=True, repr=False)
class Spec:
    """A model and its options, not yet fitted; see `spec`."""

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def roles(self) -> Roles:
        """The columns that the options name."""
        return Roles(*map(self.options.get, _ROLES))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.model}({options})" if options else self.model


def spec(model: str | Spec = "auto", **options: Any) -> Spec:
    """Name a model and its options, for `fit`, `cross_validate` or `compare`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.spec("logit", firth=True)
    logit(firth=True)
    """
    if isinstance(model, Spec):
        return spec(model.model, **{**model.options, **options})
    require_choice("model", model, ["auto", *MODELS])
    if model != "auto":
        known = option_names(model)
        for name in options.keys() - known:
            owners = ", ".join(other for other in MODELS if name in option_names(other))
            hint = f" {name}= is for {owners}." if owners else suggestion(name, known)
            raise BetahatError(
                f"{model} has no option {name!r}.{hint} {model} takes {'=, '.join(known)}=."
            )
    return Spec(model, options)


def fit(formula: str, data: object, model: str | Spec = "auto", **options: Any) -> Fit:
    """Fit a model given by name.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``.
    data : frame, dict, path or source
        The rows.
    model : str or Spec
        The name of a model's function, or a `spec`. ``"auto"`` is `logit` for a response with two
        values, `ols` for other numbers and `multinomial` for other text.
    **options
        Passed to that function.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.fit("default ~ balance", "example:default").model
    'logit'
    """
    wanted = spec(model, **options)
    if wanted.model != "auto":
        return model_function(wanted.model)(formula, data, **wanted.options)
    with opened(formula, data, wanted.roles) as table:
        name, reason = choose_model(formula, table, wanted.roles)
        fitted = fit(formula, table, name, **wanted.options)
    return fitted.with_note(f"Chose {name} because {reason}.")


@dataclass(frozen=True)
class _Few:
    """Up to three of the values in a column."""

    values: frozenset[Label]

    def merge(self, other: "_Few") -> "_Few":
        return self if len(self.values) > 2 else _Few(self.values | other.values)


def choose_model(formula: str, table: Table, roles: Roles) -> tuple[str, str]:
    """Return the model that suits the response in the usable rows, and why."""
    if roles.trials:
        return "logit", "trials are given"
    parsed = parse(formula)
    response = parsed.response
    names = columns_read(parsed, expand(parsed, table, list(roles.named().values()))[0], roles)
    numeric = field_of(response, table.fields).kind in ("number", "date")
    amounts = tuple(roles.amounts().values())

    def few(batch: Batch) -> _Few:
        # A measurement shows itself in the first rows, which saves looking at the rest.
        for rows in (batch[:64], batch):
            rows = rows[usable(rows, names, amounts)]
            values: set[Label] = set()
            if len(rows):
                column = as_labels(evaluate(response, rows, {}))
                values = {column.labels[code] for code in np.unique(column.codes)[:3]}
            if len(values) > 2:
                break
        return _Few(frozenset(values))

    if stateful_calls([response]):
        n_values = 3 if numeric else 2
    else:
        n_values = len((engine.reduce(table, few) or _Few(frozenset())).values)
    if n_values == 2:
        return "logit", f"{response.text} has two values"
    if numeric:
        return "ols", f"{response.text} is a number"
    return "multinomial", f"{response.text} has more than two classes"
