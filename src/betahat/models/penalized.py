"""Ridge, lasso and elastic net regression, with the penalty chosen by cross-validation."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeAlias

from betahat.design import Roles, Rows
from betahat.design.opening import complete_rows, opened_for
from betahat.errors import BetahatError, DataError, require_choice, require_flag, require_share
from betahat.keywords import as_list
from betahat.levels import Label
from betahat.models.fit import as_fit
from betahat.models.folds.seeds import Rng
from betahat.models.folds.splitting import Splitting
from betahat.models.glm import make_family
from betahat.models.linear.families import FAMILIES, Binomial
from betahat.models.linear.family import Family
from betahat.models.linear.fitting.glm_fitting import require_one_outcome
from betahat.models.penalization.fitting import Plan, fit_penalized
from betahat.models.penalization.records import Penalized, PenalizedFit
from betahat.models.registry import (
    Entry,
    Response,
    Spec,
    model_function,
    predicts_classes,
    prepared,
)
from betahat.models.responses import choose_model
from betahat.models.shortcuts import Tuning

Penalties: TypeAlias = float | Sequence[float] | None
Names: TypeAlias = str | Sequence[str] | None

_ROLES = ("weights", "counts", "trials", "impute", "lump")
_GAUSSIAN = make_family("gaussian")
_MIXES = {"ridge": 0.0, "lasso": 1.0}


@model_function
def elastic_net(
    formula: str,
    data: object,
    *,
    mix: float = 0.5,
    penalty: Penalties = None,
    rule: str = "min",
    family: str = "auto",
    link: str | None = None,
    power: float | None = None,
    standardize: bool = True,
    unpenalized: Names = None,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
    weights: str | None = None,
    counts: str | None = None,
    trials: str | None = None,
    positive: Label | None = None,
    impute: bool = False,
    lump: int | None = None,
) -> PenalizedFit:
    """Fit a linear model under a mix of the lasso and ridge penalties, as glmnet does.

    It minimises deviance / 2n + penalty * (mix * sum|b| + (1 - mix) * sum(b²) / 2), where b are the
    slopes of standardised columns. For least squares, the ridge part is divided by the response's
    standard deviation.

    Parameters
    ----------
    formula : str
        Such as ``"Sales ~ ."``. A 2-D array or a SciPy sparse matrix is one term.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    mix : float
        From 0, which is `ridge`, to 1, which is `lasso`.
    penalty : float or list of floats, optional
        One penalty, or several to choose from by cross-validation. By default a path of 100 is
        tried, and extended if the best is at its end.
    rule : {"min", "1se"}
        Keep the penalty of least error, or the largest within a standard error of that.
    family : str
        Any of `glm`'s, or "multinomial". "auto" is "binomial" for two values, "multinomial" for
        other text, "poisson" for counts with ``offset(log(...))`` and otherwise "gaussian".
    link, power : optional
        As in `glm`.
    standardize : bool
        With False, slopes are penalised in the columns' own units.
    unpenalized : str or list of str, optional
        Terms of the formula that are free of the penalty, as the intercept is.
    folds, groups, time, rng : optional
        How rows are split to choose the penalty, as in `cross_validate`.
    weights, counts, trials, positive : optional
        As in `glm`. The scale of the weights does not matter.
    impute, lump
        As in `ols`.

    Returns
    -------
    PenalizedFit
        It has `penalty`, `tuning` and `path`, and no standard errors.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.elastic_net("Sales ~ .", "example:carseats", mix=0.9, penalty=1).n_nonzero
    2
    """
    return _fit("elastic_net", **locals())


@model_function
def lasso(
    formula: str,
    data: object,
    *,
    penalty: Penalties = None,
    rule: str = "min",
    family: str = "auto",
    link: str | None = None,
    power: float | None = None,
    standardize: bool = True,
    unpenalized: Names = None,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
    weights: str | None = None,
    counts: str | None = None,
    trials: str | None = None,
    positive: Label | None = None,
    impute: bool = False,
    lump: int | None = None,
) -> PenalizedFit:
    """Fit a linear model whose penalty, on the slopes' sizes, sets many of them to zero.

    This is `elastic_net` with ``mix=1``, and takes its other options.

    Returns
    -------
    PenalizedFit

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.lasso("default ~ .", "example:default", penalty=0.01)
    >>> fit.tidy().filter(estimate=0)["term"].to_list()
    ['student[Yes]', 'income']
    """
    return _fit("lasso", **locals())


@model_function
def ridge(
    formula: str,
    data: object,
    *,
    penalty: Penalties = None,
    rule: str = "min",
    family: str = "auto",
    link: str | None = None,
    power: float | None = None,
    standardize: bool = True,
    unpenalized: Names = None,
    folds: int | str = 10,
    groups: str | None = None,
    time: str | None = None,
    rng: Rng = 0,
    weights: str | None = None,
    counts: str | None = None,
    trials: str | None = None,
    positive: Label | None = None,
    impute: bool = False,
    lump: int | None = None,
) -> PenalizedFit:
    """Fit a linear model whose penalty, on the slopes' squares, shrinks all of them.

    This is `elastic_net` with ``mix=0``, and takes its other options.

    Returns
    -------
    PenalizedFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.ridge("Sales ~ .", "example:carseats").tuning().columns
    ['penalty', 'estimate', 'std_error', 'n_nonzero']
    """
    return _fit("ridge", **locals())


def _fit(name: str, formula: str, data: object, **options: Any) -> PenalizedFit:
    roles = Roles.of(**{role: options.pop(role) for role in _ROLES})
    require_one_outcome(options["positive"], roles.trials)
    plan = _plan(name, options)
    splits, labels = plan.splitting.columns, plan.splitting.label_columns
    reserved, classes = [*roles.named().values(), *splits], _response(options) == "classes"
    with opened_for([formula], data, reserved, labels=labels, classes=classes) as table:
        notes: tuple[str, ...] = ()
        if splits:
            table, notes = complete_rows(
                table, [formula], reserved, [formula] if roles.impute else []
            )
        classifies = predicts_classes(
            Spec(name, options | roles.named() | roles.stand_ins()), formula, table
        )
        if options["family"] == "auto" and not classifies:
            counted = choose_model(formula, table, roles)[0] == "poisson"
            options["family"] = "poisson" if counted else "gaussian"
        with prepared(formula, table, roles, classifies=classifies, penalized=True) as rows:
            model = fit_rows(name, rows, **options)
    for note in notes:
        model = model.with_note(note)
    fit = as_fit(model)
    assert isinstance(fit, PenalizedFit)
    return fit


def fit_rows(name: str, rows: Rows, **given: Any) -> Penalized:
    """Fit the model called `name` to rows already prepared."""
    defaults = list(inspect.signature(lasso).parameters.values())[2:]
    design = rows.design
    options = {x.name: x.default for x in defaults if x.name not in _ROLES} | given
    n_classes = 2 if design.roles.trials else len(design.class_totals)
    if options["family"] == "auto":
        options["family"] = {0: "gaussian", 2: "binomial"}.get(n_classes, "multinomial")
    plan, family = _plan(name, options), _family(options)
    if design.roles.trials and not isinstance(family, Binomial):
        raise BetahatError(f"trials= is for the binomial families, not {options['family']}.")
    if options["positive"] is not None and not (n_classes and isinstance(family, Binomial)):
        raise DataError("positive= is for a binomial fit of two classes. Leave it out.")
    return fit_penalized(rows, plan, family)


def _plan(name: str, given: Mapping[str, Any]) -> Plan:
    """Check the options, and keep them in a form that can be saved."""
    options = dict(given)
    mix = _MIXES.get(name, options.get("mix", 0.5))
    require_share("mix", mix, ends=True)
    require_choice("rule", options["rule"], ("min", "1se"))
    require_choice("family", options["family"], ["auto", *FAMILIES, "multinomial"])
    require_flag("standardize", options["standardize"])
    splitting = Splitting(options["folds"], 1, options["groups"], options["time"], options["rng"])
    if not isinstance(options["rng"], Integral):
        options["rng"] = None
    if penalties := _penalties(options["penalty"]):
        options["penalty"] = penalties if len(penalties) > 1 else penalties[0]
    free = [] if options["unpenalized"] is None else as_list(options["unpenalized"])
    if not all(isinstance(term, str) for term in free):
        raise BetahatError(f"unpenalized must name terms of the formula, not {free!r}.")
    options["unpenalized"] = free or None
    return Plan(name, options, float(mix), penalties, splitting)


def _penalties(given: Penalties) -> list[float] | None:
    """Return the distinct penalties, from the largest down."""
    if given is None:
        return None
    values = as_list(given)
    for value in values or [values]:
        if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < 1e100:
            raise BetahatError(
                f"penalty must be a finite number that is not negative, or a list of them, not "
                f"{value!r}. Leave it out to choose one by cross-validation."
            )
    return sorted(set(map(float, values)), reverse=True)


def _family(options: Mapping[str, Any]) -> Family | None:
    """Return the family that options ask for; None for several classes."""
    if options["family"] != "multinomial":
        return make_family(options["family"], options.get("link"), options.get("power"))
    if options.get("link") is not None or options.get("power") is not None:
        raise BetahatError("The multinomial family takes no link= or power=. Leave them out.")
    return None


def _chosen_family(options: Mapping[str, Any]) -> Family:
    """Return the family that options name, or least squares' where they name none."""
    return (_family(options) if options.get("family", "auto") != "auto" else None) or _GAUSSIAN


def _response(options: Mapping[str, Any]) -> Response:
    name = options.get("family", "auto")
    if name == "multinomial":
        return "classes"
    return (
        "either"
        if name == "auto" or issubclass(FAMILIES.get(name, Family), Binomial)
        else "numbers"
    )


def _entry(function: Callable[..., PenalizedFit]) -> Entry:
    return Entry(
        function,
        partial(fit_rows, function.__name__),
        _response,
        _chosen_family,
        is_penalized=True,
        tuning=Tuning("penalty", larger_is_simpler=True),
    )


RIDGE, LASSO, ELASTIC_NET = map(_entry, (ridge, lasso, elastic_net))
