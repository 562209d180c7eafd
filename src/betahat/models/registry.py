"""The models by name: how each is fitted and refitted, and which suits a response."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache, wraps
from importlib import import_module
from itertools import starmap
from typing import Any, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, require_choice
from betahat.base.keywords import checks_keywords, unknown_keyword
from betahat.base.options import OPTIONS, takes_options
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.census import usable
from betahat.design.layout import MAX_COEFFICIENTS, MAX_PENALIZED
from betahat.design.learn.opening import opened, opened_for
from betahat.design.trials import is_pair, refuse_pair, with_trials
from betahat.families.family import Family
from betahat.formula import ABSORBING, parse
from betahat.models.responses import choose_model, holds_shares
from betahat.resampling.interfaces import FoldSolver, SubsetScoring, Tuning
from betahat.resampling.splitting import Splitting
from betahat.results.back_transform import needs_smearing, smeared
from betahat.results.fit import Fit, as_fit
from betahat.results.model import Model
from betahat.sources import Table

P = ParamSpec("P")
T = TypeVar("T")
# "either" is numbers if the response holds more than two of them, and otherwise classes.
Response: TypeAlias = Literal["numbers", "classes", "either"]

# Each model's module, which holds its `Entry` under its name in capitals.
MODELS = {
    "ols": "ols",
    "robust": "robust",
    "glm": "glm.glm",
    "poisson": "glm.glm",
    "logit": "logit",
    "multinomial": "multinomial",
    "ordinal": "ordinal",
    "ridge": "penalized.penalized",
    "lasso": "penalized.penalized",
    "elastic_net": "penalized.penalized",
    "lda": "discriminant.lda",
    "qda": "discriminant.qda",
    "naive_bayes": "discriminant.naive_bayes",
    "knn": "knn.knn",
    "knn_regression": "knn.knn",
}

# Not models of betahat's own: a search by `select`, and any scikit-learn estimator.
SELECT, ESTIMATOR = "select", "sklearn"
_SEARCH_OPTIONS = ("direction", "criterion", "keep", "start", "steps")
_LONGEST_NAME = 60

# The options that say how the response is distributed about its linear predictor.
DISTRIBUTION_OPTIONS = ("family", "link", "power", "order")
# The model that each of these options calls for, where none is named. The first given counts.
_IMPLIED = {"mix": "elastic_net", "family": "glm", "order": "ordinal"}


@dataclass(frozen=True)
class Entry:
    """What the other layers know of a kind of model."""

    function: Callable[..., Fit]  # the public one
    fit_rows: Callable[..., Model]  # takes prepared rows, then the options that name no column
    response: Response | Callable[[Mapping[str, Any]], Response]  # which may depend on the options
    family: Callable[[Mapping[str, Any]], Family] | None = None  # where the options choose one
    holds_rows: bool = False  # as `Model.holds_rows`
    is_penalized: bool = False  # so it takes far more columns, and gives no standard errors
    tuning: Tuning | None = None
    # Shortcuts, without which the model is refitted for each fold or row:
    solve_folds: FoldSolver | None = None
    leave_one_out: Callable[[Any, Block], Floats] | None = None  # errors, from the fit to all rows
    score_subsets: SubsetScoring | None = None  # without this or a link, `select` refuses the model


def entry(name: str) -> Entry:
    """Look up the model called `name`, loading its module only now."""
    if name != ESTIMATOR:
        require_choice("model", name, MODELS)
    module = import_module(f"betahat.models.{MODELS.get(name, 'sklearn_model')}")
    found: Entry = getattr(module, name.upper())
    return found


def option_names(name: str) -> list[str]:
    """List the keywords that a model takes."""
    return list(inspect.signature(entry(name).function).parameters)[2:]


def model_function(function: Callable[P, T]) -> Callable[P, T]:
    """Make a model's public function list and check its options, and learn any smearing factor."""
    return _with_checks(_with_smearing(takes_options(function)))


@cache
def _without_smearing(name: str) -> Callable[..., Fit]:
    """Return a model's function for folds judged on the transformed scale, which saves a pass."""
    return _with_checks(inspect.unwrap(entry(name).function))


def _with_checks(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse fixed effects that a model cannot absorb, and a keyword that it lacks."""
    checked = checks_keywords(function, _whose_option)

    @wraps(function)
    def refusing_effects(*args: P.args, **keywords: P.kwargs) -> T:
        if isinstance(formula := args[0] if args else keywords.get("formula"), str):
            parse(formula).require_no_effects(function.__name__)
        return checked(*args, **keywords)

    return checked if function.__name__ in ABSORBING else refusing_effects


def _with_smearing(function: Callable[P, T]) -> Callable[P, T]:
    """After a fit to log(y) and the like, learn what takes its predictions back to y."""

    @wraps(function)
    def fitting(*args: P.args, **keywords: P.kwargs) -> T:
        formula = args[0] if args else keywords.get("formula")
        if not (isinstance(formula, str) and needs_smearing(parse(formula).response)):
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


def _whose_option(name: str) -> str:
    owners = ", ".join(model for model in MODELS if name in option_names(model))
    return f" {name}= is for {owners}." if owners else ""


class Estimator(Protocol):
    """A scikit-learn estimator or pipeline."""

    def get_params(self) -> Mapping[str, Any]:
        """Return its settings."""


def _estimator_name(estimator: Any) -> str:
    """Name an estimator on one short line, and a pipeline by its steps."""
    if steps := getattr(estimator, "steps", None):
        return " + ".join(_estimator_name(step) for _, step in steps)
    text = repr(estimator).removesuffix("()")
    return text if len(text) <= _LONGEST_NAME and "\n" not in text else type(estimator).__name__


@dataclass(frozen=True, repr=False)
class Spec:
    """A model and its options, not yet fitted; see `spec`."""

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)
    search: Mapping[str, Any] | None = None  # the options of `select`, if that chooses the terms

    @property
    def roles(self) -> Roles:
        """How the options take the rows."""
        return Roles.of(self.options)

    def __repr__(self) -> str:
        name, options = self.model, dict(self.options)
        if self.search is not None:
            inner = {} if name == "auto" else {"model": name}
            name, options = SELECT, {**inner, **self.search, **options}
        elif name == ESTIMATOR:
            name = _estimator_name(options.pop("estimator"))
        listed = ", ".join(f"{option}={value!r}" for option, value in options.items())
        return f"{name}({listed})" if listed else name


def spec(name: str | Spec | Estimator = "auto", /, **options: Any) -> Spec:
    """Name a model and its options, for `fit`, `cross_validate` or `compare`.

    The model may be a scikit-learn estimator. It may also be "select", with the `model` and other
    options of `select`, to cross-validate that whole search.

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
        name = Spec(ESTIMATOR, {"estimator": name})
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
            raise unknown_keyword(name.model, option, known, _whose_option(option))
    return Spec(name.model, options, search)


def implied_model(options: Mapping[str, Any]) -> str:
    """Name the model that some options call for, whatever the response; else "auto"."""
    implied = (model for option, model in _IMPLIED.items() if options.get(option) is not None)
    return next(implied, "auto")


def _with_family(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the binomial family, if only a link of probabilities says how to model the response."""
    if implied_model(options) == "auto" and options.get("link") in ("logit", "probit", "cloglog"):
        return {**options, "family": "binomial"}
    return dict(options)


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
        `ordinal`, and with `mix` `elastic_net`.
    **options
        Passed to that function.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.fit("default ~ balance", "example:default").model
    'logit'
    """
    return as_fit(fit_model(formula, data, spec(model, **options)))


def fit_model(formula: str, data: object, wanted: Spec, *, smear: bool = True) -> Model:
    """Fit a model from its formula, learning levels and transforms afresh."""
    if wanted.search is not None:
        raise BetahatError(
            "The model 'select' is for cross_validate and compare. To run one search, call select."
        )
    if wanted.model != "auto":
        function = entry(wanted.model).function if smear else _without_smearing(wanted.model)
        return function(formula, data, **wanted.options)._model
    with opened(formula, data, wanted.roles) as table:
        name, reason = choose_model(formula, table, wanted.roles)
        model = fit_model(formula, table, spec(name, **wanted.options), smear=smear)
    return model.with_note(f"Chose {name} because {reason}.")


def spec_of(model: Model) -> Spec:
    """Return what fits the same model to another formula or other data."""
    return Spec(model.name, {**model.options, **model.design.roles.options()})


def refit(wanted: Spec, rows: Rows) -> Model:
    """Fit a model to prepared rows, such as a resample or fewer terms, for its estimates alone.

    Robust and clustered errors are left out.
    """
    options = {name: x for name, x in wanted.options.items() if name not in OPTIONS}
    if (roles := rows.design.roles.for_estimates()) != rows.design.roles:
        rows = replace(rows, design=replace(rows.design, roles=roles))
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


def prepared(
    formula: str, table: Table, roles: Roles, *, classifies: bool, penalized: bool = False
) -> AbstractContextManager[Rows]:
    """Prepare rows for `refit`. A classifier of trials takes its response as a number."""
    if classifies:
        roles = with_trials(parse(formula).response, roles)
    classes = classifies and not roles.trials
    most = MAX_PENALIZED if penalized else MAX_COEFFICIENTS
    return prepare(
        formula, table, roles, most=most, response="classes" if classes else "number", absorbs=True
    )


def has_link(wanted: Spec) -> bool:
    """Whether the user chooses how the model's response is distributed."""
    if entry(wanted.model).is_penalized:
        return wanted.options.get("family", "auto") not in ("auto", "multinomial")
    return "link" in option_names(wanted.model)


def plain_model(n_classes: int) -> str:
    """Name the linear model of a response with so many classes; none for a number."""
    return "ols" if not n_classes else "logit" if n_classes == 2 else "multinomial"


def null_spec(wanted: Spec, n_classes: int) -> Spec:
    """Return the model that stands for `wanted` when there are no predictors."""
    shared = wanted.roles.for_estimates().options()
    if not has_link(wanted):
        return Spec(plain_model(n_classes), shared)
    own = {name: x for name, x in wanted.options.items() if name in DISTRIBUTION_OPTIONS}
    return Spec(wanted.model, own | shared)


def takes_many_columns(model: str) -> bool:
    """Whether a model takes more columns than the usual limit on coefficients."""
    return model == ESTIMATOR or entry(model).is_penalized


def takes_columns_singly(model: str) -> bool:
    """Whether a model needs no covariance of the columns, so that they may outnumber the rows."""
    return model == "naive_bayes" or entry(model).holds_rows


def penalized_rivals(model: str) -> list[Spec]:
    """List a ridge and a lasso for the same response as a model that "auto" chose."""
    if model == "ols":
        return [Spec("ridge"), Spec("lasso")]
    # Each penalty costs an iterative fit in every inner fold of every outer one, so few are tried.
    # On standardised columns, those that matter lie in a known range, which is wider for counts.
    ridge = [100, 10, 1, 0.1, 0.01, 0.001, 0.0001]
    lasso = [0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001, 0.0001]
    shared: dict[str, Any] = {"folds": 5}
    if model == "poisson":
        ridge, lasso, shared = [1000, *ridge], [10, 2, *lasso], shared | {"family": model}
    return [Spec("ridge", {"penalty": ridge} | shared), Spec("lasso", {"penalty": lasso} | shared)]


def rivals(model: str) -> list[Spec]:
    """List the models worth comparing with one that "auto" chose."""
    if model == "poisson":
        return [Spec("glm", {"family": "negative_binomial"})]
    if model == "ols":
        return [Spec("robust"), Spec("knn_regression")]
    return [Spec(name) for name in ("lda", "qda", "naive_bayes", "knn")]
