"""Ridge, lasso and elastic net regression, with the penalty chosen by cross-validation."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from betahat.base.errors import BetahatError, DataError, collecting_warnings, listing, warn
from betahat.base.options import OPTIONS
from betahat.design import Roles, Rows
from betahat.design.learn.opening import complete_rows, opened_for
from betahat.design.subsets import with_terms
from betahat.families.families import FAMILIES, Binomial
from betahat.families.family import Family
from betahat.families.response import require_one_outcome
from betahat.models.glm.fitting import fit_generalized
from betahat.models.glm.glm import make_family
from betahat.models.model_function import model_function
from betahat.models.multinomial import fit_multinomial
from betahat.models.penalized.fitting import fit_penalized
from betahat.models.penalized.penalty_factors import named_terms
from betahat.models.penalized.plan import MIXES, PenaltyOptions, Plan
from betahat.models.penalized.records import Penalized, PenalizedFit
from betahat.models.registry import Entry, Response, register
from betahat.models.responses import counts_over_exposure, prepared, refuse_measurement
from betahat.models.specs import Spec, predicts_classes
from betahat.resampling.interfaces import Tuning
from betahat.results.fit import as_fit

_GAUSSIAN = make_family("gaussian")
_MOST_CHECKED = 3_000  # free columns, for separation


@model_function
def elastic_net(
    formula: str,
    data: object,
    *,
    mix: float = 0.5,
    **options: Unpack[PenaltyOptions],
) -> PenalizedFit:
    """Fit a linear model under a mix of the lasso and ridge penalties, as glmnet does.

    It minimises deviance / 2n + penalty * (mix * sum|b| + (1 - mix) * sum(b²) / 2), where b are the
    slopes of standardised columns. For least squares, the ridge part is divided by the response's
    standard deviation. The scale of any weights does not matter.

    Parameters
    ----------
    formula : str
        Such as ``"Sales ~ ."``. A 2-D array or a SciPy sparse matrix is one term.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    mix : float
        From 0, which is `ridge`, to 1, which is `lasso`.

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
    return _fit(formula, data, "elastic_net", mix, options)


@model_function
def lasso(
    formula: str,
    data: object,
    **options: Unpack[PenaltyOptions],
) -> PenalizedFit:
    """Fit a linear model whose penalty, on the slopes' sizes, sets many of them to zero.

    This is `elastic_net` with ``mix=1``.

    Parameters
    ----------
    formula : str
        Such as ``"Sales ~ ."``. A 2-D array or a SciPy sparse matrix is one term.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.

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
    return _fit(formula, data, "lasso", MIXES["lasso"], options)


@model_function
def ridge(
    formula: str,
    data: object,
    **options: Unpack[PenaltyOptions],
) -> PenalizedFit:
    """Fit a linear model whose penalty, on the slopes' squares, shrinks all of them.

    This is `elastic_net` with ``mix=0``.

    Parameters
    ----------
    formula : str
        Such as ``"Sales ~ ."``. A 2-D array or a SciPy sparse matrix is one term.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.

    Returns
    -------
    PenalizedFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.ridge("Sales ~ .", "example:carseats").tuning().columns
    ['penalty', 'estimate', 'std_error', 'n_nonzero']
    """
    return _fit(formula, data, "ridge", MIXES["ridge"], options)


def _fit(
    formula: str, data: object, name: str, mix: float, options: Mapping[str, Any]
) -> PenalizedFit:
    plan = Plan(name, mix, **{key: x for key, x in options.items() if key not in OPTIONS})
    roles = Roles.of(options)
    require_one_outcome(plan.positive, roles.trials)
    wanted = Spec(plan.name, plan.options() | roles.options())
    splits, labels = plan.splitting.columns, plan.splitting.label_columns
    reserved, classes = [*roles.named().values(), *splits], _response(wanted.options) == "classes"
    with opened_for([formula], data, reserved, labels=labels, classes=classes) as table:
        notes: tuple[str, ...] = ()
        if splits:
            table, notes, before = complete_rows(
                table, [formula], reserved, [formula] if roles.impute else [], roles.counts
            )
        classifies = predicts_classes(wanted, formula, table)
        if plan.family == "auto" and not classifies:
            counted = counts_over_exposure(formula, table, roles)
            plan = replace(plan, family="poisson" if counted else "gaussian")
        with prepared(formula, table, roles, classifies=classifies, penalized=True) as rows:
            if plan.family == "multinomial":
                refuse_measurement(rows)
            if notes:
                rows = replace(rows, census=rows.census.with_dropped(before))
            model = _follow(plan, replace(rows, notes=(*rows.notes, *notes)))
    fit = as_fit(model)
    assert isinstance(fit, PenalizedFit)
    return fit


def fit_rows(name: str, rows: Rows, mix: float = Plan.mix, **options: Any) -> Penalized:
    """Fit the model called `name` to rows already prepared."""
    return _follow(Plan(name, MIXES.get(name, mix), **options), rows)


def _follow(plan: Plan, rows: Rows) -> Penalized:
    """Settle the family from the response, and fit it."""
    design = rows.design
    n_classes = 2 if design.roles.trials else design.n_classes
    if plan.family == "auto":
        plan = replace(plan, family={0: "gaussian", 2: "binomial"}.get(n_classes, "multinomial"))
    family = _family(plan.options())
    if design.roles.trials and not isinstance(family, Binomial):
        raise BetahatError(f"trials= is for the binomial families, not {plan.family}.")
    if plan.positive is not None and not (n_classes and isinstance(family, Binomial)):
        raise DataError("positive= is for a binomial fit of two classes. Leave it out.")
    notes = _separation_notes(rows, plan, family)
    return fit_penalized(replace(rows, notes=(*rows.notes, *notes)), plan, family)


def _separation_notes(rows: Rows, plan: Plan, family: Family | None) -> list[str]:
    """Warn of free coefficients that run off to infinity, as they do with no other terms."""
    design = rows.design
    free = named_terms(design, plan.unpenalized or ())
    free = design.layout.terms if plan.penalties == [0] else free
    # Only a response at the end of the range of means can be approached without end.
    can_separate = family is None or (family.means[0] == 0 and family.responses[1](np.zeros(1))[0])
    if not (free and can_separate) or sum(len(item.columns) for item in free) > _MOST_CHECKED:
        return []
    alone = replace(rows, design=with_terms(design, [item.term for item in free]))
    try:
        with collecting_warnings():
            if family is None:
                names = fit_multinomial(alone).coefficients.separated_terms
            else:
                options = {"positive": plan.positive}
                names = fit_generalized(alone, "glm", family, options).coefficients.separated_terms
    except BetahatError:  # the penalised fit says so itself, if it is at fault too
        return []
    if not names:
        return []
    return warn(
        f"Separation: {listing(names, 30)} would be infinite, as for a level with no events, and "
        "no penalty holds them back. Only their signs have meaning. Penalise them, or merge "
        "levels.",
        kind="separation",
    )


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


register(*map(_entry, (ridge, lasso, elastic_net)))
