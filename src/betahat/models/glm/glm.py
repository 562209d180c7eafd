"""Generalised linear models: any family, with any link that suits it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from betahat.base.errors import BetahatError, DataError, listing, quoted, require_choice
from betahat.base.levels import Label
from betahat.base.options import AllOptions, ErrorOptions, GroupedOptions, error_options
from betahat.design import Roles, Rows, prepare
from betahat.design.learn.opening import opened
from betahat.design.roles import with_trials
from betahat.families.families import FAMILIES, Binomial, Tweedie
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.links import LINKS
from betahat.families.response import event_of, require_one_outcome, without_separating
from betahat.formula import parse
from betahat.models.by_group.fitting import fit_by_group
from betahat.models.glm.conditional_logit import for_short_levels
from betahat.models.glm.fitting import fit_generalized
from betahat.models.glm.records import BinomialModel, GlmModel
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, Response, register
from betahat.models.responses import holds_shares
from betahat.resampling.shortcuts.fold_solvers import glm_by_fold
from betahat.results.fit import as_fit
from betahat.results.grouped_fit import GroupedFit
from betahat.results.linear_fits import LikelihoodFit


@model_function
def glm(
    formula: str,
    data: object,
    family: str = "gaussian",
    *,
    link: str | None = None,
    power: float | None = None,
    positive: Label | None = None,
    **options: Unpack[AllOptions],
) -> LikelihoodFit | GroupedFit:
    """Fit a generalised linear model, as R's `glm` and `MASS::glm.nb` do.

    Parameters
    ----------
    formula : str
        Such as ``"claims ~ age + region + offset(log(years))"``. Fixed effects follow a bar, as in
        ``"y ~ x | firm + year"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    family : str
        "gaussian", "binomial", "quasibinomial", "poisson", "quasipoisson", "negative_binomial",
        "gamma", "inverse_gaussian" or "tweedie".
    link : str, optional
        For the binomial families "logit" (the default), "probit", "cloglog", "log" or "identity".
        For the others "log" (the default, but for "gaussian"), "identity", "inverse" or "sqrt".
    power : float, optional
        For "tweedie", the power of the mean that gives the variance: 1 or more.
    positive : label, optional
        For a response of two classes, the one whose probability is modelled.

    Returns
    -------
    LikelihoodFit
        Its `predict` gives the mean. For two classes it also has `predict_proba` and the rest.
        With `by`, a `GroupedFit`.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.glm("mpg ~ weight", "example:auto", "gamma")
    >>> round(1000 * fit["weight"]["estimate"], 3), round(fit.dispersion, 4)
    (-0.353, 0.0284)
    """
    chosen = make_family(family, link, power)
    with prepared(formula, data, Roles.of(options), chosen, positive) as rows:
        return _fitted(
            rows, "glm", chosen, family_options(chosen, positive) | error_options(options)
        )


@model_function
def poisson(
    formula: str,
    data: object,
    *,
    link: str | None = None,
    **options: Unpack[GroupedOptions],
) -> LikelihoodFit | GroupedFit:
    """Fit a Poisson regression of counts. This is `glm` with ``family="poisson"``.

    For rates, add ``offset(log(exposure))`` to the formula. If the counts vary more than Poisson's
    do, which `check` looks for, the classical errors are too small.

    Parameters
    ----------
    formula : str
        Such as ``"claims ~ age + region"``. Fixed effects follow a bar, as in `glm`.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    link : str, optional
        "log" (the default), "identity", "inverse" or "sqrt".

    Returns
    -------
    LikelihoodFit
        With `by`, a `GroupedFit`.

    Examples
    --------
    >>> import betahat as bh
    >>> rows = {"cases": [12, 30], "years": [400, 500], "arm": ["control", "exposed"]}
    >>> fit = bh.poisson("cases ~ arm + offset(log(years))", rows)
    >>> round(fit.tidy(exponentiate=True)["estimate"][1], 6)
    2.0
    """
    family = make_family("poisson", link)
    with prepared(formula, data, Roles.of(options), family) as rows:
        return _fitted(rows, "poisson", family, {"link": family.link.name} | error_options(options))


def fit_glm(
    rows: Rows,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    positive: Label | None = None,
    errors: ErrorOptions | None = None,
) -> GlmModel | BinomialModel:
    """Fit a generalised linear model to rows already prepared."""
    chosen = make_family(family, link, power)
    return fit_generalized(
        rows, "glm", chosen, family_options(chosen, positive) | error_options(errors)
    )


def fit_poisson(
    rows: Rows, link: str | None = None, errors: ErrorOptions | None = None
) -> GlmModel:
    """Fit a Poisson regression to rows already prepared."""
    family = make_family("poisson", link)
    return fit_generalized(
        rows, "poisson", family, {"link": family.link.name} | error_options(errors)
    )


def make_family(name: str, link: str | None = None, power: float | None = None) -> Family:
    """Return a family with its link, refusing options that do not go together."""
    require_choice("family", name, FAMILIES)
    family = FAMILIES[name]
    link = family.links[0] if link is None else link
    require_choice("link", link, LINKS)
    if link not in family.links:
        raise BetahatError(
            f"The {name} family has no {link} link. Choose from {listing(family.links)}."
        )
    if family is not Tweedie:
        if power is not None:
            raise BetahatError(f"power= is for family='tweedie', not {name!r}. Leave it out.")
        return family(LINKS[link])
    if not isinstance(power, Real) or not 1 <= float(power) < np.inf:
        raise BetahatError(
            f"family='tweedie' needs a power of 1 or more, not {quoted(power)}. For amounts with "
            "exact zeros, such as claims, try power=1.5."
        )
    return family(LINKS[link], float(power))


def response_for(options: Mapping[str, Any]) -> Response:
    """Say what a model predicts, given the options that choose its family."""
    family = FAMILIES.get(str(options.get("family")))
    return "either" if family and issubclass(family, Binomial) else "numbers"


def family_of(default: str, options: Mapping[str, Any]) -> Family:
    """Return the family that some options choose."""
    return make_family(options.get("family", default), options.get("link"), options.get("power"))


register(Entry(glm, fit_glm, response_for, partial(family_of, "gaussian"), solve_folds=glm_by_fold))
register(
    Entry(poisson, fit_poisson, "numbers", partial(family_of, "poisson"), solve_folds=glm_by_fold)
)


def family_options(family: Family, positive: Label | None) -> dict[str, Any]:
    """Return the keywords that choose the same family again."""
    options: dict[str, Any] = {"family": family.name, "link": family.link.name}
    if isinstance(family, Tweedie):
        options["power"] = family.parameter
    if isinstance(family, Binomial):
        options["positive"] = positive
    return options


def _fitted(
    rows: Rows, name: str, family: Family, options: dict[str, Any]
) -> LikelihoodFit | GroupedFit:
    # Only classical errors depend on the response's being counts.
    roles = rows.design.roles
    whole_counts = options["vcov"] == "classical" and not (roles.cluster or roles.is_survey)
    rows = without_separating(for_short_levels(rows, family), family)
    fit_rows = partial(
        fit_generalized, name=name, family=family, options=options, whole_counts=whole_counts
    )
    if rows.design.roles.by:
        likelihood = FamilyLikelihood(family, event_of(rows, options.get("positive")))
        return fit_by_group(rows, fit_rows, likelihood, options, separable=family)
    fit = as_fit(fit_rows(rows))
    assert isinstance(fit, LikelihoodFit)
    return fit


@contextmanager
def prepared(
    formula: str,
    data: object,
    roles: Roles,
    family: Family,
    positive: Label | None = None,
    *,
    reml: bool = False,
) -> Iterator[Rows]:
    """Prepare the rows, with the response as classes if the family and the data make it so."""
    if not isinstance(family, Binomial):
        if roles.trials is not None or positive is not None:
            raise BetahatError(
                f"trials= and positive= are for the binomial families, not {family.name}. For an "
                "exposure, add offset(log(...)) to the formula."
            )
        with prepare(formula, data, roles, absorbs=not reml, reml=reml) as rows:
            yield rows
        return
    roles = with_trials(parse(formula).response, roles)
    require_one_outcome(positive, roles.trials)
    with opened(formula, data, roles) as table:
        numbers = roles.trials is not None or holds_shares(formula, table, roles)
        if numbers and positive is not None:
            raise DataError(
                "positive= needs two classes, but in the rows used the response has only 1 class, "
                "or holds shares."
            )
        with prepare(
            formula,
            table,
            roles,
            response="number" if numbers else "classes",
            absorbs=not reml,
            reml=reml,
        ) as rows:
            yield rows
