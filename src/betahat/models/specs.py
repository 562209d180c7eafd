"""A model given by name with its options: what it predicts, and fitting or refitting it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, Protocol

from betahat.base.errors import BetahatError, DataError, require_choice
from betahat.base.keywords import checks_keywords, unknown_keyword
from betahat.base.options import OPTIONS
from betahat.design import Roles, Rows
from betahat.design.learn.opening import opened
from betahat.design.roles import is_pair, refuse_pair
from betahat.formula import parse
from betahat.models.model_function import without_smearing
from betahat.models.registry import (
    ESTIMATOR,
    MODELS,
    Response,
    entry,
    estimator_name,
    option_names,
    whose_option,
)
from betahat.models.responses import choose_model, holds_shares
from betahat.models.sklearn_model import sklearn
from betahat.results.fit import Fit, as_fit
from betahat.results.model import Model
from betahat.sources import Table

SELECT = "select"  # a search by `select`, in place of a model
_SEARCH_OPTIONS = ("direction", "criterion", "keep", "start", "steps", "size")

# The options that say how the response is distributed about its linear predictor.
DISTRIBUTION_OPTIONS = ("family", "link", "power", "order", "tau")
# The model that each of these options calls for, where none is named. The first given counts.
_IMPLIED = {"mix": "elastic_net", "family": "glm", "order": "ordinal", "tau": "quantile"}
_FAMILIES = {"ols": "gaussian", "logit": "binomial", "poisson": "poisson"}  # of the chosen models


class Estimator(Protocol):
    """A scikit-learn estimator or pipeline."""

    def get_params(self) -> Mapping[str, Any]:
        """Return its settings."""


@dataclass(frozen=True, repr=False)
class Spec:
    """A model and its options, not yet fitted; see `spec`."""

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] | None = None  # the options of `select`, if that chooses the terms

    @property
    def roles(self) -> Roles:
        """How the options take the rows, for a verb that fits one model to them."""
        if self.options.get("by") is not None:
            raise BetahatError(
                "by= gives a fit for each group, and this judges one model. Leave it out, and "
                "pick a group's rows with bh.source(data, where=...)."
            )
        return Roles.of(self.options)

    def __repr__(self) -> str:
        name, options = self.model, dict(self.options)
        if self.search is not None:
            inner = {} if name == "auto" else {"model": name}
            name, options = SELECT, {**inner, **self.search, **options}
        elif name == ESTIMATOR:
            name = estimator_name(options.pop("estimator"))
        listed = ", ".join(f"{option}={value!r}" for option, value in options.items())
        return f"{name}({listed})" if listed else name


def spec(name: str | Spec | Estimator = "auto", /, **options: Any) -> Spec:
    """Name a model and its options, for `fit`, `cross_validate` or `compare`.

    The model may be a scikit-learn estimator. It may also be "select", with the `model` and other
    options of `select`, to cross-validate that whole search.

    Parameters
    ----------
    name : str, Spec or scikit-learn estimator
        The model, such as "ols" or "lasso". With "auto", the response decides, as in `fit`.
    **options
        The model's own options, such as ``k=3`` for "knn".

    Examples
    --------
    >>> import betahat as bh
    >>> bh.spec("logit", firth=True)
    logit(firth=True)
    >>> bh.spec("select", model="ols", direction="forward")
    select(model='ols', direction='forward')
    """
    if name == "auto" and "model" in options:
        return spec(options.pop("model"), **options)
    if name == SELECT:
        name = replace(spec(options.pop("model", "auto")), search={})
    elif hasattr(name, "get_params") and hasattr(name, "fit"):
        if isinstance(name, type):
            raise BetahatError(f"Pass an estimator, as in {name.__name__}(), and not its class.")
        name = Spec(sklearn.__name__, {"estimator": name})
    elif not isinstance(name, Spec):
        require_choice("model", name, ["auto", *MODELS, SELECT])
        name = Spec(str(name))
    search = name.search
    if search is not None:
        search = {**search, **{key: options.pop(key) for key in _SEARCH_OPTIONS if key in options}}
    options = {**name.options, **options}
    if name.model == "auto":
        options = _with_family(options)
        name = replace(name, model=implied_model(options))
    if name.model != "auto":
        known = option_names(name.model)
        for option in options.keys() - known:
            raise unknown_keyword(name.model, option, known, whose_option(option), ["formula="])
    return Spec(name.model, options, search)


def spec_for(formula: str, model: str | Spec | Estimator, options: Mapping[str, Any]) -> Spec:
    """Do as `spec`. Where no model is named, a family goes to any that the formula calls for."""
    if isinstance(model, Spec) and model.model == "auto" and model.search is None:
        options = {**model.options, **options}
        model = "auto"
    if model == "auto" and "model" not in options and (called_for := parse(formula).model):
        options = _with_family(options)
        model = called_for if options.get("family") is not None else model
    return spec(model, **options)


def resolve_auto(wanted: Spec, formula: str, table: Table, roles: Roles) -> tuple[Spec, str]:
    """Choose the model that suits a formula and its response, and say why."""
    if (called_for := parse(formula).model) == "iv":
        return spec(replace(wanted, model=called_for)), "the formula has instruments"
    name, reason = choose_model(formula, table, roles)
    if called_for is None:
        return spec(replace(wanted, model=name)), reason
    syntax = "a smooth" if parse(formula).smoothed else "a random term"
    if name not in _FAMILIES:
        raise DataError(
            f"The formula has {syntax}, which needs a response of numbers or of two classes, and "
            f"{parse(formula).response.text!r} has more classes. Compare one with the rest."
        )
    options = {**wanted.options, "family": _FAMILIES[name]}
    reason = f"the formula has {syntax}, and the {_FAMILIES[name]} family because {reason}"
    return spec(replace(wanted, model=called_for, options=options)), reason


def named_model(formula: str, model: str, options: Mapping[str, Any]) -> str:
    """Return `model`; or for auto, any that the formula or else the options call for."""
    return (parse(formula).model or implied_model(options)) if model == "auto" else model


def implied_model(options: Mapping[str, Any]) -> str:
    """Name the model that some options call for, whatever the response; else "auto"."""
    implied = (model for option, model in _IMPLIED.items() if options.get(option) is not None)
    return next(implied, "auto")


def _with_family(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the binomial family, if only a link of probabilities says how to model the response."""
    if implied_model(options) == "auto" and options.get("link") in ("logit", "probit", "cloglog"):
        return {**options, "family": "binomial"}
    return dict(options)


@checks_keywords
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
        values, `poisson` for counts with ``offset(log(...))``, `ols` for other numbers and
        `multinomial` for other text. With `family` or a probit link it is `glm`, with `order`
        `ordinal`, and with `mix` `elastic_net`. A formula with ``s(x)`` goes to `gam`, and
        one with ``(1 | g)`` to `mixed`, in the family that the response suggests. One with
        instruments, as in ``y ~ w | x ~ z``, goes to `iv`.
    **options
        Passed to that function.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.fit("default ~ balance", "example:default").model
    'logit'
    """
    return as_fit(fit_model(formula, data, spec_for(formula, model, options)))


def fit_model(formula: str, data: object, wanted: Spec, *, smear: bool = True) -> Model:
    """Fit a model from its formula, learning levels and transforms afresh."""
    if wanted.search is not None:
        raise BetahatError(
            "The model 'select' is for cross_validate and compare. To run one search, call select."
        )
    if wanted.model != "auto":
        function = entry(wanted.model).function if smear else without_smearing(wanted.model)
        return function(formula, data, **wanted.options)._model
    with opened(formula, data, roles := Roles.of(wanted.options)) as table:
        chosen, reason = resolve_auto(wanted, formula, table, roles)
        model = fit_model(formula, table, chosen, smear=smear)
    return model.with_note(f"Chose {chosen.model} because {reason}.")


def spec_of(model: Model) -> Spec:
    """Return what fits the same model to another formula or other data."""
    return Spec(model.name, {**model.options, **model.design.roles.options()})


def refit(wanted: Spec, rows: Rows) -> Model:
    """Fit a model to prepared rows, such as a resample or fewer terms, for its estimates alone.

    Robust and clustered errors are left out.
    """
    options = {name: x for name, x in wanted.options.items() if name not in OPTIONS}
    if (roles := rows.design.roles.for_estimates()) != rows.design.roles:
        rows = replace(rows, design=replace(rows.design, roles=roles, sample=None))
    return entry(wanted.model).fit_rows(rows, **options)


def allows_shortcuts(wanted: Spec) -> bool:
    """Whether one design, learned from all the rows, can serve a model's shortcuts in every fold.

    They allow for weights and for the distribution. Any other option must be at its default, or
    have no bearing on the estimates.
    """
    parameters = inspect.signature(entry(wanted.model).function).parameters

    def is_allowed(name: str, value: object) -> bool:
        if name in (*DISTRIBUTION_OPTIONS, "positive"):
            return True
        if (option := OPTIONS.get(name)) and (
            option.column == "amount" or not option.changes_estimates
        ):
            return True
        default = parameters[name].default
        return isinstance(value, type(default)) and value == default

    return wanted.search is None and all(starmap(is_allowed, wanted.options.items()))


def response_of(wanted: Spec) -> Response:
    """Say what a model, with these options, predicts."""
    response = entry(wanted.model).response
    return response(wanted.options) if callable(response) else response


def predicts_classes(wanted: Spec, formula: str, table: Table) -> bool:
    """Whether a model of this formula and data would be a classifier."""
    if "trials" not in option_names(wanted.model):
        refuse_pair(parse(formula).response)
    if is_pair(parse(formula).response):
        return response_of(wanted) != "numbers"
    if (response := response_of(wanted)) == "either":
        return bool(wanted.roles.trials) or not holds_shares(formula, table, wanted.roles)
    return response == "classes"


def has_link(wanted: Spec) -> bool:
    """Whether the user chooses how the model's response is distributed."""
    if entry(wanted.model).is_penalized:
        return wanted.options.get("family", "auto") not in ("auto", "multinomial")
    return "link" in option_names(wanted.model)
