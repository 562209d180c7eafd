"""Logistic regression of two classes, or of successes in a number of trials."""

from functools import partial
from numbers import Real
from typing import Unpack

from betahat.base.errors import BetahatError, quoted, require_choice, require_flag
from betahat.base.levels import Label
from betahat.base.options import AllOptions, ErrorOptions, error_options
from betahat.design import Roles, Rows, prepare
from betahat.design.roles import with_trials
from betahat.families.families import Binomial
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LOGIT
from betahat.families.response import event_of, require_one_outcome, without_separating
from betahat.formula import parse
from betahat.models.by_group.fitting import fit_by_group
from betahat.models.glm.conditional_logit import for_short_levels
from betahat.models.glm.fitting import fit_generalized
from betahat.models.glm.gradient_descent import with_plain_descent
from betahat.models.glm.records import BinomialModel
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.resampling.shortcuts.fold_solvers import glm_by_fold
from betahat.resampling.shortcuts.likelihood_scores import LikelihoodScorer
from betahat.results.grouped_fit import GroupedFit
from betahat.results.linear_fits import LikelihoodClassifier

_FAMILY = Binomial(LOGIT)  # one for all fits, since it caches its properties


@model_function
def logit(
    formula: str,
    data: object,
    *,
    positive: Label | None = None,
    firth: bool = False,
    solver: str = "newton",
    step_size: float | None = None,
    **options: Unpack[AllOptions],
) -> LikelihoodClassifier | GroupedFit:
    """Fit a logistic regression, as R's `glm` does with the binomial family.

    Parameters
    ----------
    formula : str
        Such as ``"default ~ balance + student"``. The response has two classes. Fixed effects
        follow a bar, as in ``"y ~ x | firm + year"``. With one such factor, whose levels average
        under 30 rows, the likelihood is conditional, as in `survival::clogit`.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    positive : label, optional
        The class whose odds are modelled. By default 1, True or yes; otherwise the last level.
    weights : str, optional
        A column of sampling weights. Their scale does not matter, and errors allow for them.
    firth : bool
        Use Firth's penalty, which gives finite estimates where classes are separated.
    solver : {"newton", "gradient"}
        Newton's method (IRLS), or L-BFGS. Both reach the same answer; `history` shows how.
    step_size : float, optional
        Makes `history` that of plain gradient descent: from zero, each step is this multiple of
        the gradient of the mean log loss. If that has not converged in 10,000 steps there is a
        warning, and the estimates are still the maximum.

    Returns
    -------
    LikelihoodClassifier
        With `by`, a `GroupedFit`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.logit("default ~ balance", "example:default").coef.round(4).tolist()
    [-10.6513, 0.0055]
    """
    require_choice("solver", solver, ("newton", "gradient"))
    require_flag("firth", firth)
    if firth and solver != "newton":
        raise BetahatError("Firth's penalty needs the Hessian at each step. Leave solver out.")
    if step_size is not None:
        _require_step_size(step_size, firth)
    roles = with_trials(parse(formula).response, Roles.of(options))
    require_one_outcome(positive, roles.trials)
    with prepare(
        formula, data, roles, response="classes" if roles.trials is None else "number", absorbs=True
    ) as rows:
        kept = rows if firth else without_separating(for_short_levels(rows, _FAMILY), _FAMILY)
        fit_rows = partial(
            fit_logit,
            positive=positive,
            firth=bool(firth),
            solver=solver,
            errors=options,
            step_size=step_size,
        )
        if not roles.by:
            return LikelihoodClassifier(fit_rows(kept))
        likelihood = FamilyLikelihood(_FAMILY, event_of(kept, positive))
        is_plain = not firth and solver == "newton" and step_size is None
        plain, separable = likelihood if is_plain else None, None if firth else _FAMILY
        return fit_by_group(kept, fit_rows, plain, options, separable=separable)


def fit_logit(
    rows: Rows,
    positive: Label | None = None,
    firth: bool = False,
    solver: str = "newton",
    errors: ErrorOptions | None = None,
    step_size: float | None = None,
) -> BinomialModel:
    """Fit a logistic regression to rows already prepared."""
    options = {"positive": positive, "firth": firth, "solver": solver, **error_options(errors)}
    if step_size is not None:
        rows.design.require_no_effects("step_size=")
        options["solver"] = "newton"  # which finds the minimum that the descent is measured from
    model = fit_generalized(rows, "logit", _FAMILY, options)
    assert isinstance(model, BinomialModel)
    return model if step_size is None else with_plain_descent(model, rows, float(step_size))


def _require_step_size(step_size: object, firth: bool) -> None:
    if (
        isinstance(step_size, bool)
        or not isinstance(step_size, Real)
        or not 0 < float(step_size) < 1e100
    ):
        raise BetahatError(
            f"step_size must be a positive number, such as 0.5, not {quoted(step_size)}."
        )
    if firth:
        raise BetahatError("Firth's penalty needs the Hessian at each step. Leave step_size out.")


register(
    Entry(logit, fit_logit, "classes", solve_folds=glm_by_fold, score_subsets=LikelihoodScorer)
)
